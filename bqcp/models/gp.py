"""The built-in Gaussian process. Fitting loads GPyTorch; loading and predicting need only NumPy."""

from typing import TYPE_CHECKING, Any, Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from sklearn.utils.metaestimators import available_if

from bqcp.checks import check_count
from bqcp.conformal.outputs import Outputs
from bqcp.limits import check_limit
from bqcp.models.base import BayesianModel, is_regression
from bqcp.models.gp_predict import FittedGP, MaternParameters
from bqcp.models.protocols import check_theta
from bqcp.tables.containers import TableLike

if TYPE_CHECKING:
    from bqcp.quadrature.measures import Gaussian

_STORED_PARAMETERS = ("lengthscales", "variance", "noise", "smoothness")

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
        from bqcp.models.gp_fit import condition_exact, condition_sparse, fit_kernel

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
        if len(rows) <= 2 * count:
            self._gp, means, variances = condition_exact(kernel, rows, table)
        else:
            self._gp, means, variances = condition_sparse(kernel, rows, table, count, rng, with_variance=True)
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
        return value, _LINK_PRIOR_PRECISION * offset + np.einsum(
            "nk,nkf->f", np.exp(logs), features
        ) - observed

    return minimize(loss, _LINK_PRIOR_MEAN, jac=True, method="L-BFGS-B", bounds=_LINK_BOUNDS).x
