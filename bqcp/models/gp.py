"""The built-in Gaussian process. Fitting loads GPyTorch; loading and predicting need only NumPy."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from sklearn.utils.metaestimators import available_if

from bqcp.checks import check_count
from bqcp.conformal.outputs import Outputs
from bqcp.limits import check_limit
from bqcp.models.base import BayesianModel, check_theta, is_regression
from bqcp.models.gp_posterior import Kernel, Posterior, exact_posterior, exact_root, sparse_posterior

if TYPE_CHECKING:
    from bqcp.quadrature.measures import Gaussian

_ANCHORS = 128  # rows at which the posterior's main directions are found
_DIRECTIONS = 8
_LINK_CELLS = 500_000  # rows × classes on which the link is fitted


class GPModel(BayesianModel):
    """A Matérn GP with a lengthscale a column: exact up to 2·`inducing_points` rows, sparse beyond.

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

    def _fit(self, rows: np.ndarray, targets: np.ndarray) -> Outputs:
        from bqcp.models.gp_kernel import fit_kernel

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
            self._gp, means, variances = exact_posterior(kernel, rows, table)
        else:
            self._gp, means, variances = sparse_posterior(kernel, rows, table, count, rng)
            fitted["root"] = self._gp.root  # an exact one is large, and follows from the centres
        fitted |= {"kernel": asdict(kernel), "centres": self._gp.centres, "weights": self._gp.weights}
        if self.task == "regression":
            fitted["anchors"] = rows[rng.permutation(len(rows))[:_ANCHORS]]
            # A sparse GP overstates its variance. One row's worth of prior keeps the factor positive.
            fitted["inflation"] = float(
                (((targets - means[:, 0]) ** 2 / variances).sum() + 1) / (len(rows) + 1)
            )
        else:
            some = rng.permutation(len(rows))[: _LINK_CELLS // table.shape[1]]
            fitted["link"] = _fit_link(fitted["shares"] + fitted["unit"] * means[some], targets[some])
        self.posterior_ = fitted
        return self._outputs(means, variances)

    def predict_outputs(self, X: Any) -> Outputs:
        rows = self._rows(X)
        return self._outputs(*self._gp.moments(rows, variance=self.task == "regression"))

    @available_if(is_regression)
    def theta_measure(self) -> "Gaussian":
        """θ weighs the few directions in which the posterior over functions is least sure."""
        from bqcp.quadrature.measures import Gaussian

        count = self._directions().shape[1]
        return Gaussian(np.zeros(count), np.eye(count))

    @available_if(is_regression)
    def outputs_at(self, theta: np.ndarray, X: Any) -> Outputs:
        """p(y | x, θ). The other directions are integrated out, so its mean over θ is the predictive."""
        rows, directions = self._rows(X), self._directions()
        means, variances = self._gp.moments(rows)
        loadings = self._gp.covariance(rows, self.posterior_["anchors"]) @ directions
        shift = loadings @ check_theta(theta, directions.shape[1]) * np.sqrt(self.posterior_["inflation"])
        left = np.maximum(variances - (loadings**2).sum(axis=1), self._gp.kernel.noise)
        return self._outputs(means + shift[:, None], left)

    @classmethod
    def from_state(cls, state: dict) -> Self:
        model = super().from_state(state)
        fitted = model.posterior_
        kernel = Kernel(**fitted["kernel"])
        root = fitted["root"] if "root" in fitted else exact_root(kernel, fitted["centres"])
        model._gp = Posterior(kernel, fitted["centres"], fitted["weights"], root)
        return model

    def _outputs(self, means: np.ndarray, variances: np.ndarray) -> Outputs:
        fitted = self.posterior_
        if self.task == "regression":
            return self._normal(means[:, 0], variances * fitted["inflation"])
        logits = _link_features(fitted["shares"] + fitted["unit"] * means) @ fitted["link"]
        return Outputs(probabilities=softmax(logits, axis=1), classes=self.classes_)

    def _directions(self) -> np.ndarray:
        """(anchors, r) weights that turn the function's values at the anchors into independent N(0, 1)."""
        anchors = self.posterior_["anchors"]
        values, vectors = np.linalg.eigh(self._gp.covariance(anchors, anchors))
        values = np.maximum(values[::-1][:_DIRECTIONS], 1e-9 * self._gp.kernel.variance)
        return vectors[:, ::-1][:, :_DIRECTIONS] / np.sqrt(values)


def _link_features(indicators: np.ndarray) -> np.ndarray:
    """(n, K) estimated indicators -> (n, K, 2): each, and the log of its smoothed positive part."""
    return np.stack([indicators, np.log((indicators + np.hypot(indicators, 0.05)) / 2)], axis=2)


def _fit_link(indicators: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """(2,) weights of the link's features. The prior centres on reading an indicator as a probability."""
    features, centre = _link_features(indicators), np.array([0.0, 1.0])
    chosen = features[np.arange(len(labels)), labels].sum(axis=0)

    def loss(link: np.ndarray) -> tuple[float, np.ndarray]:
        logs = log_softmax(features @ link, axis=1)
        value = 0.05 * ((link - centre) ** 2).sum() - logs[np.arange(len(labels)), labels].sum()
        return value, 0.1 * (link - centre) + np.einsum("nk,nkf->f", np.exp(logs), features) - chosen

    return minimize(loss, centre, jac=True, method="L-BFGS-B", bounds=[(0, None), (0.05, None)]).x
