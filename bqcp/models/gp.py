"""A Matérn GP of a table: the built-in model "gp", and the GP members of "auto".

`bqcp.gp` does all the fitting, and is loaded only then. Predictions repeat the Matérn formula in NumPy,
because importing torch and GPyTorch takes longer than all the rest of `bqcp predict`. A test holds them equal
to the engine's.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.linalg import cholesky, lapack
from scipy.optimize import minimize
from scipy.spatial.distance import cdist
from scipy.special import log_softmax, softmax
from sklearn.utils.metaestimators import available_if

from bqcp.checks import check_count
from bqcp.conformal.outputs import Outputs
from bqcp.limits import check_limit
from bqcp.models.base import BayesianModel, in_blocks, is_regression
from bqcp.models.protocols import check_theta
from bqcp.tables.containers import TableLike

if TYPE_CHECKING:
    from bqcp.gp.kernels import RegressionKernel
    from bqcp.quadrature.measures import Gaussian

_STORED_PARAMETERS = ("lengthscales", "variance", "noise", "smoothness")
_PREDICTED_ROWS = 512  # at a time

# Most steps of the optimiser are taken on a few rows, where they are cheap, and the last ones on full blocks.
# Detail too fine to show in a block of random rows is taken for noise.
_WARM_UP_ROWS = 300
_WARM_UP_ITERATIONS = 40
_BLOCK_ROWS = 1_000
_BLOCK_ITERATIONS = 12
_MAX_BLOCKS = 3
_ROWS_PER_BLOCK = 4_000  # A table gets one block for each this many rows.
_TOLERANCE = 2e-5  # The least gain in log posterior, for each target, that is worth another step.

# Normal priors on the logs of the kernel's variance and of the noise's, for standardised targets.
_LOG_VARIANCE_MEANS = (0.0, -2.0)
_LOG_VARIANCE_STDS = (2.0, 3.0)
_MIN_NOISE = 1e-6
_MAX_LOG_LENGTHSCALE_STD = 1.5

_CANDIDATES_PER_INDUCING_POINT = 2
_MIN_CANDIDATES = 2_048

# θ holds this many principal components of the posterior over functions, found at this many training rows.
_THETA_SIZE = 8
_ANCHOR_ROWS = 128
_MIN_EIGENVALUE = 1e-9  # relative to the kernel's variance

# The link turns estimated class indicators into probabilities.
_MAX_LINK_CELLS = 500_000  # It is fitted on at most this many rows × classes.
_LINK_SMOOTHING = 0.05  # The width of the rounded corner in an indicator's positive part.
_LINK_PRIOR_MEAN = np.array([0.0, 1.0])  # These weights read each indicator as a probability.
_LINK_PRIOR_PRECISION = 0.1
_LINK_BOUNDS = [(0, None), (0.05, None)]  # The link rises, so it keeps the order of the classes.


@dataclass(frozen=True, eq=False)
class MaternParameters:
    """The fitted hyperparameters of a Matérn kernel with noise."""

    lengthscales: np.ndarray  # (d,)
    variance: float
    noise: float
    smoothness: float  # 0.5, 1.5 or 2.5
    manhattan: bool = False  # whether distances are summed over the columns, for smoothness 0.5

    def covariance(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """(n, d), (m, d) -> (n, m) prior covariances, without the noise."""
        left, right = (rows * (np.sqrt(2 * self.smoothness) / self.lengthscales) for rows in (left, right))
        if self.manhattan:
            return self.variance * np.exp(-cdist(left, right, "cityblock"))
        squares = left @ (-2 * right.T)
        squares += (left**2).sum(axis=1)[:, None]
        squares += (right**2).sum(axis=1)
        distance = np.sqrt(np.maximum(squares, 0, out=squares))
        result = np.exp(np.log(self.variance) - distance)
        if self.smoothness > 1:
            result *= 1 + distance + (squares / 3 if self.smoothness > 2 else 0)
        return result


@dataclass(frozen=True, eq=False)
class FittedGP:
    """A zero-mean GP posterior. The centres are its training rows or, if sparse, its inducing points."""

    kernel: MaternParameters
    centres: np.ndarray  # (m, d)
    weights: np.ndarray  # (m, K)
    sparse_root: np.ndarray | None = None  # (m, m) from `SparseGP.variance_root`

    def mean(self, rows: np.ndarray) -> np.ndarray:
        """(n, d) -> (n, K)."""
        return self._project(rows, self.weights)

    def mean_and_variance(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The means (n, K) and variances (n,) of new targets, noise included."""

        def moments(block: np.ndarray) -> np.ndarray:
            cross = self.kernel.covariance(block, self.centres)
            return np.column_stack([cross @ self.weights, np.square(cross @ self._root).sum(axis=1)])

        found = in_blocks(moments, rows, _PREDICTED_ROWS)
        return found[:, :-1], np.maximum(self.kernel.variance - found[:, -1], 0) + self.kernel.noise

    def covariance(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """(n, d), (r, d) -> (n, r) posterior covariances of the function's values. Keep r small."""
        explained = self._root @ self._project(right, self._root).T
        return self.kernel.covariance(left, right) - self._project(left, explained)

    @cached_property
    def _root(self) -> np.ndarray:
        """R (m, m), such that the data lower the variance at a row with covariances k (m,) by |k·R|².

        An exact GP's R is not stored, because it is large and follows from the centres.
        """
        if self.sparse_root is not None:
            return self.sparse_root
        covariance = self.kernel.covariance(self.centres, self.centres)
        np.fill_diagonal(covariance, self.kernel.variance + self.kernel.noise)
        return lapack.dtrtri(cholesky(covariance, lower=True), lower=True)[0].T

    def _project(self, rows: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        """The rows' covariances with the centres, times a matrix (m, r)."""
        return in_blocks(
            lambda block: self.kernel.covariance(block, self.centres) @ matrix, rows, _PREDICTED_ROWS
        )


class GPFit(NamedTuple):
    """A fitted GP, and what it predicts for each training row from the other rows."""

    gp: FittedGP
    held_out_means: np.ndarray  # (n, K)
    held_out_variances: np.ndarray  # (n,)


def fit_kernel(
    rows: np.ndarray,
    targets: np.ndarray,
    smoothness: float,
    rng: np.random.Generator,
    *,
    ard: bool = True,
    manhattan: bool = False,
) -> "RegressionKernel":
    """The kernel at its posterior mode, given rows (n, d) and standardised targets (n, K) that share it.

    With `ard` each column has its own lengthscale, and otherwise all have the same. With `manhattan` the
    kernel is a `ManhattanKernel`, whose smoothness is 0.5.
    """
    import torch

    from bqcp.gp.fitting import fit, gp_mode
    from bqcp.gp.kernels import ARDKernel, ManhattanKernel, RegressionKernel, normal_prior

    # A row that repeats along with its target would be taken as proof that there is no noise at all.
    order = rng.permutation(len(rows))[: 2 * _MAX_BLOCKS * _ROWS_PER_BLOCK]
    order = order[~pd.DataFrame(np.hstack([rows[order], targets[order]])).duplicated().to_numpy()]
    n, d = len(order), rows.shape[1]
    count = d if ard else 1
    # Distances between standardised rows grow as the root of d, and Manhattan distances as d. With few rows
    # for each lengthscale, a narrower prior keeps the lengthscales from fitting noise.
    log_lengthscales = np.full(count, np.log(4 * d if manhattan else 2 * np.sqrt(d)))
    spread = min(_MAX_LOG_LENGTHSCALE_STD, 0.5 * np.sqrt(min(n, _BLOCK_ROWS) / count))
    block_count = int(np.clip(n // _ROWS_PER_BLOCK, 1, _MAX_BLOCKS))
    stages = [([order[:_WARM_UP_ROWS]], _WARM_UP_ITERATIONS)]
    if n > _WARM_UP_ROWS:
        stages.append((np.split(order[: block_count * _BLOCK_ROWS], block_count), _BLOCK_ITERATIONS))
    with gp_mode():
        prior, groups = normal_prior(log_lengthscales, spread), torch.arange(d) % count
        kernel = RegressionKernel(
            ManhattanKernel(prior, groups) if manhattan else ARDKernel(smoothness, prior, groups),
            normal_prior(_LOG_VARIANCE_MEANS, _LOG_VARIANCE_STDS),
            min_noise=_MIN_NOISE,
        )
        for parts, iterations in stages:
            blocks = [(torch.from_numpy(rows[part]), torch.from_numpy(targets[part])) for part in parts]
            fit(kernel, blocks, iterations=iterations, tolerance=_TOLERANCE)
    return kernel


def condition(
    kernel: "RegressionKernel",
    rows: np.ndarray,
    targets: np.ndarray,
    inducing: int | None,
    rng: np.random.Generator,
    *,
    with_variance: bool = True,
) -> GPFit:
    """The posterior given rows (n, d) and targets (n, K): exact, or through at most `inducing` points.

    A sparse posterior can give the variances of new rows only `with_variance`.
    """
    import torch

    from bqcp.gp.fitting import gp_mode
    from bqcp.gp.posterior import ExactGP, ExactPosterior
    from bqcp.gp.sparse import SparseGP, select_inducing_points

    x, y, root = torch.from_numpy(rows), torch.from_numpy(targets), None
    posterior: ExactPosterior | SparseGP
    with gp_mode():
        if inducing is None:
            centres, posterior = x, ExactGP(kernel, x, y).posterior
        else:
            count = max(_CANDIDATES_PER_INDUCING_POINT * inducing, _MIN_CANDIDATES)
            centres = select_inducing_points(kernel, x[rng.permutation(len(x))[:count]], inducing)
            posterior = SparseGP(kernel, x, y, centres)
            root = np.ascontiguousarray(posterior.variance_root().numpy()) if with_variance else None
        errors, variances = posterior.leave_one_out()
        stationary, variance, noise = kernel.stationary, float(kernel.outputscale), float(kernel.noise)
        lengthscales = 1 / stationary.scaling.numpy()
        parameters = MaternParameters(
            lengthscales, variance, noise, stationary.smoothness, stationary.product
        )
        gp = FittedGP(parameters, centres.numpy(), np.ascontiguousarray(posterior.weights.numpy()), root)
    return GPFit(gp, targets - errors.numpy(), variances.numpy())


class GPModel(BayesianModel):
    """A Matérn GP with a lengthscale for each column: exact up to 2·`inducing_points` rows, sparse beyond.

    Classes are regressed as indicators that share the kernel, so all of them cost one factorisation. A
    softmax fitted to the leave-one-out means turns those into probabilities.
    """

    def __init__(
        self, task: str = "regression", *, smoothness: float = 2.5, inducing_points: int = 1024, seed: int = 0
    ) -> None:
        self.task = task
        self.smoothness = smoothness
        self.inducing_points = inducing_points
        self.seed = seed

    def fit_posterior(self, rows: np.ndarray, targets: np.ndarray) -> Outputs:
        if self.smoothness not in (0.5, 1.5, 2.5):
            raise ValueError(f"smoothness must be 0.5, 1.5 or 2.5, got {self.smoothness!r}")
        count = check_count("inducing_points", self.inducing_points)
        check_limit("inducing points", count)
        rng = np.random.default_rng(self.seed)
        fitted: dict[str, Any] = {}
        if self.task == "regression":
            table = targets[:, None]
        else:
            shares = np.bincount(targets) / len(targets)
            fitted = {"shares": shares, "unit": float(np.sqrt(np.mean(shares * (1 - shares)))) or 1.0}
            table = ((targets[:, None] == np.arange(len(shares))) - shares) / fitted["unit"]

        kernel = fit_kernel(rows, table, float(self.smoothness), rng)
        is_sparse = len(rows) > 2 * count
        self._gp, means, variances = condition(kernel, rows, table, count if is_sparse else None, rng)
        if is_sparse:
            fitted["root"] = self._gp.sparse_root
        fitted |= {
            "kernel": {name: getattr(self._gp.kernel, name) for name in _STORED_PARAMETERS},
            "centres": self._gp.centres,
            "weights": self._gp.weights,
        }

        if self.task == "regression":
            fitted["anchors"] = rows[rng.permutation(len(rows))[:_ANCHOR_ROWS]]
            # Variances are rescaled to fit the leave-one-out errors, because a sparse GP overstates them. A
            # prior worth one row keeps the factor positive.
            squared_errors = (targets - means[:, 0]) ** 2 / variances
            fitted["inflation"] = float((squared_errors.sum() + 1) / (len(rows) + 1))
        else:
            some = rng.permutation(len(rows))[: _MAX_LINK_CELLS // table.shape[1]]
            fitted["link"] = _fit_link(fitted["shares"] + fitted["unit"] * means[some], targets[some])
        self.posterior_ = fitted
        return (
            self._regression_outputs(means, variances) if is_regression(self) else self._class_outputs(means)
        )

    def predict_outputs(self, X: TableLike) -> Outputs:
        rows = self.encode(X)
        if self.task == "regression":
            return self._regression_outputs(*self._gp.mean_and_variance(rows))
        return self._class_outputs(self._gp.mean(rows))

    @available_if(is_regression)
    def theta_measure(self) -> "Gaussian":
        """θ holds the few directions in which the posterior over functions is least sure."""
        from bqcp.quadrature.measures import Gaussian

        count = self._directions().shape[1]
        return Gaussian(np.zeros(count), np.eye(count))

    @available_if(is_regression)
    def outputs_at(self, theta: np.ndarray, X: TableLike) -> Outputs:
        """p(y | x, θ). The other directions are integrated out, so its mean over θ is the predictive."""
        rows, directions = self.encode(X), self._directions()
        means, variances = self._gp.mean_and_variance(rows)
        loadings = self._gp.covariance(rows, self.posterior_["anchors"]) @ directions
        shift = loadings @ check_theta(theta, directions.shape[1]) * np.sqrt(self.posterior_["inflation"])
        remaining = np.maximum(variances - (loadings**2).sum(axis=1), self._gp.kernel.noise)
        return self._regression_outputs(means + shift[:, None], remaining)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        model = super().from_state(state)
        fitted = model.posterior_
        kernel = MaternParameters(**fitted["kernel"])
        model._gp = FittedGP(kernel, fitted["centres"], fitted["weights"], fitted.get("root"))
        return model

    def _regression_outputs(self, means: np.ndarray, variances: np.ndarray) -> Outputs:
        return self.normal_outputs(means[:, 0], variances * self.posterior_["inflation"])

    def _class_outputs(self, means: np.ndarray) -> Outputs:
        fitted = self.posterior_
        logits = _link_features(fitted["shares"] + fitted["unit"] * means) @ fitted["link"]
        return Outputs(probabilities=softmax(logits, axis=1), classes=self.classes_)

    def _directions(self) -> np.ndarray:
        """Weights (anchors, r) that turn the function's values at the anchors into independent N(0, 1)."""
        anchors = self.posterior_["anchors"]
        values, vectors = np.linalg.eigh(self._gp.covariance(anchors, anchors))
        values = np.maximum(values[::-1][:_THETA_SIZE], _MIN_EIGENVALUE * self._gp.kernel.variance)
        return vectors[:, ::-1][:, :_THETA_SIZE] / np.sqrt(values)


def _link_features(indicators: np.ndarray) -> np.ndarray:
    """Estimated indicators (n, K) -> (n, K, 2): each one, and the log of its smoothed positive part."""
    return np.stack([indicators, np.log((indicators + np.hypot(indicators, _LINK_SMOOTHING)) / 2)], axis=2)


def _fit_link(indicators: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The weights (2,) of the link's features, at their posterior mode."""
    features, truth = _link_features(indicators), (np.arange(len(labels)), labels)
    observed = features[truth].sum(axis=0)

    def loss(link: np.ndarray) -> tuple[float, np.ndarray]:
        logs, offset = log_softmax(features @ link, axis=1), link - _LINK_PRIOR_MEAN
        value = 0.5 * _LINK_PRIOR_PRECISION * offset @ offset - logs[truth].sum()
        expected = np.einsum("nk,nkf->f", np.exp(logs), features)
        return value, _LINK_PRIOR_PRECISION * offset + expected - observed

    return minimize(loss, _LINK_PRIOR_MEAN, jac=True, method="L-BFGS-B", bounds=_LINK_BOUNDS).x
