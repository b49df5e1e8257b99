"""The built-in Bayesian linear or logistic model. Fitting loads Pyro; loading and predicting do not."""

from typing import TYPE_CHECKING

import numpy as np
from scipy.special import log_softmax
from scipy.stats import norm
from sklearn.utils.metaestimators import available_if

from bqcp.conformal.outputs import Outputs
from bqcp.models.base import BayesianModel, check_class_cells, check_prior_scale, is_regression
from bqcp.models.protocols import DrawLikelihoods, LogProb, check_theta, class_log_prob
from bqcp.tables.containers import TableLike

if TYPE_CHECKING:
    from bqcp.quadrature.measures import Gaussian

_MAX_THETA = 256  # θ holds at most this many coefficients, and any others are integrated out.
_DRAWS = 1_000  # posterior draws for full conformal Bayes, in antithetic pairs


class BayesModel(BayesianModel):
    """Linear or multinomial logistic regression with a Gaussian posterior.

    `prior_scale` is the prior standard deviation of a coefficient, for standardised columns and targets.
    None learns it from the data, by the evidence.
    """

    def __init__(self, task: str = "regression", *, prior_scale: float | None = None, seed: int = 0) -> None:
        self.task = task
        self.prior_scale = prior_scale
        self.seed = seed

    def fit_posterior(self, rows: np.ndarray, targets: np.ndarray) -> Outputs | None:
        from bqcp.models.gaussian_fit import fit_gaussian

        scale = None if self.prior_scale is None else check_prior_scale(self.prior_scale)
        classes = 0 if self.task == "regression" else len(self.classes_)
        # The fit also holds matrices of classes × classes and of columns × classes.
        check_class_cells(max(classes, rows.shape[1]), classes)
        self.posterior_ = fitted = fit_gaussian(rows, targets, classes, scale, self.seed)
        if classes:
            return None
        features, outside = self._features(rows)
        # A linear model's leave-one-out residual is its residual divided by 1 − leverage.
        leverage = features**2 @ fitted["variances"][:, 0] / fitted["noise"] ** 2
        remainder = np.maximum(1 - leverage, 1e-14)
        residuals = targets - features @ fitted["means"][:, 0]
        return self.normal_outputs(
            targets - residuals / remainder, fitted["noise"] ** 2 / remainder + outside
        )

    @available_if(is_regression)
    def held_out_outputs(self) -> Outputs:
        return super().held_out_outputs()

    def predict_outputs(self, X: TableLike) -> Outputs:
        rows, fitted = self.encode(X), self.posterior_
        # Adding the variance of the log gives the posterior mean of σ².
        log_noise = np.log(fitted["noise"] or 1.0) + fitted["log_noise_variance"]
        return self._outputs(rows, fitted["means"], fitted["variances"], log_noise)

    def theta_measure(self) -> "Gaussian":
        """θ holds the coefficients along the posterior's principal axes and, for regression, log noise."""
        from bqcp.quadrature.measures import Gaussian

        return Gaussian(*self._theta_moments())

    def outputs_at(self, theta: np.ndarray, X: TableLike) -> Outputs:
        """p(y | x, θ) for one θ of `theta_measure()`."""
        rows = self.encode(X)
        return self._outputs(rows, *self._conditional(check_theta(theta, len(self._theta_moments()[0]))))

    def likelihoods(self, X: TableLike) -> DrawLikelihoods:
        """Each row's likelihood under draws of θ. They are not exact: the posterior is approximate."""
        rows, (mean, variance) = self.encode(X), self._theta_moments()
        normals = np.random.default_rng(self.seed).standard_normal((_DRAWS // 2, len(mean)))
        given = self._conditional(mean + np.sqrt(variance) * np.vstack([normals, -normals]))

        def evaluate(block: np.ndarray) -> LogProb:
            if self.task != "regression":
                return class_log_prob(self._class_log_probs(block, *given[:2]))
            means, variances = self._moments(block, *given)
            centres, scales = (
                self.target_mean_ + self.target_std_ * means,
                self.target_std_ * np.sqrt(variances),
            )
            return lambda y: norm.logpdf(y, centres[:, :, None], scales[:, :, None])

        return DrawLikelihoods(rows, evaluate, exact=False)

    def _outputs(
        self, rows: np.ndarray, means: np.ndarray, variances: np.ndarray, log_noise: np.ndarray
    ) -> Outputs:
        if self.task == "regression":
            return self.normal_outputs(*self._moments(rows, means, variances, log_noise))
        return Outputs(
            probabilities=np.exp(self._class_log_probs(rows, means, variances)), classes=self.classes_
        )

    def _moments(
        self, rows: np.ndarray, means: np.ndarray, variances: np.ndarray, log_noise: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """(..., n) standardised moments of the target, from (..., r, 1) coefficients."""
        features, outside = self._features(rows)
        noise = np.exp(2 * np.asarray(log_noise))[..., None]
        return means[..., 0] @ features.T, features**2 @ variances[:, 0] + outside + noise

    def _class_log_probs(self, rows: np.ndarray, means: np.ndarray, variances: np.ndarray) -> np.ndarray:
        """(..., n, K) log probabilities, softened by the variance of the top two logits' difference.

        For two classes this is the probit approximation of the posterior predictive.
        """
        (features, outside), axes = self._features(rows), self.posterior_["axes"]
        logits = features @ means @ axes.T
        top = np.argpartition(logits, -min(2, len(axes)), axis=-1)[..., -2:]
        contrast = (axes[top[..., 0]] - axes[top[..., -1]]) ** 2
        gap_variance = (contrast * (features**2 @ variances + outside[:, None])).sum(axis=-1, keepdims=True)
        return log_softmax(logits / np.sqrt(1 + np.pi / 8 * gap_variance), axis=-1)

    def _features(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(n, r) features, and the (n,) prior variance of the directions that the fit left out."""
        centred, basis = rows - self.posterior_["centre"], self.posterior_["basis"]
        rotated, outside = centred @ basis, np.zeros(len(rows))
        if basis.shape[1] < len(basis):
            outside = ((centred - rotated @ basis.T) ** 2).sum(axis=1) * self.posterior_["prior_scale"] ** 2
        return np.column_stack([rotated, np.ones(len(rows))]), outside

    def _theta_positions(self) -> np.ndarray:
        """Flat positions of the coefficients that move the outputs most."""
        fitted = self.posterior_
        return np.sort(
            np.argsort(-fitted["variances"] * fitted["squares"][:, None], None, "stable")[:_MAX_THETA]
        )

    def _theta_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The posterior means and variances (D,) of θ, whose entries are independent."""
        fitted, positions = self.posterior_, self._theta_positions()
        mean, variance = fitted["means"].ravel()[positions], fitted["variances"].ravel()[positions]
        if self.task != "regression":
            return mean, variance
        return np.append(mean, np.log(fitted["noise"])), np.append(variance, fitted["log_noise_variance"])

    def _conditional(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The coefficients' means and remaining variances, and the log noise, once (..., D) θ is known."""
        fitted, positions = self.posterior_, self._theta_positions()
        means = np.tile(fitted["means"].ravel(), (*theta.shape[:-1], 1))
        variances = fitted["variances"].copy()
        means[..., positions], variances.flat[positions] = theta[..., : len(positions)], 0
        return means.reshape(*theta.shape[:-1], *variances.shape), variances, theta[..., -1]
