"""Gaussian processes as members of a stack. They predict a mean, and their held-out outputs are leave-one-out."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bqcp.models.gp_predict import FittedGP, MaternParameters
from bqcp.models.stack.training import MemberFit, TrainingSet

MAX_ARD_COLUMNS = 30
_MAX_EXACT_ROWS = 7_500  # An exact fit then holds two matrices of 450 MB.
_INDUCING_POINTS = 2_000
_CLUSTER_FOLDS = 4


@dataclass(frozen=True, eq=False)
class GPMember:
    """The posterior mean of a GP on some of the columns, each multiplied by a weight."""

    columns: np.ndarray  # (c,)
    column_weights: np.ndarray  # (c,)
    kernel: dict  # the fields of `MaternParameters`
    centres: np.ndarray  # (m, c)
    weights: np.ndarray  # (m, outputs)
    prior_mean: np.ndarray  # (outputs,)

    @cached_property
    def _gp(self) -> FittedGP:
        return FittedGP(MaternParameters(**self.kernel), self.centres, self.weights)

    def predict(self, X: np.ndarray) -> np.ndarray:
        """(n, 1) predictions, or (n, K) estimates of the class indicators."""
        return self.prior_mean + self._gp.mean(X[:, self.columns] * self.column_weights)


def fit_ard_gp(data: TrainingSet, importance: np.ndarray) -> MemberFit[GPMember]:
    """A GP on the most important columns, with a lengthscale for each."""
    columns = np.sort(np.argsort(-importance, kind="stable")[:MAX_ARD_COLUMNS])
    return _fit(data, columns, np.ones(len(columns)), smoothness=2.5, ard=True)


def fit_isotropic_gp(data: TrainingSet, importance: np.ndarray) -> MemberFit[GPMember]:
    """A GP with one lengthscale, on all the columns weighted by their importance.

    It suits embeddings and images, whose signal is spread over many columns. For classes it also gives smaller
    sets than a lengthscale for each column does.
    """
    weights = importance if importance.any() else np.ones(len(importance))
    weights = weights / (np.sqrt(np.mean(data.X.var(axis=0) * weights**2)) or 1.0)
    return _fit(data, np.arange(len(weights)), weights, smoothness=1.5, ard=False)


def _fit(
    data: TrainingSet, columns: np.ndarray, column_weights: np.ndarray, *, smoothness: float, ard: bool
) -> MemberFit[GPMember]:
    from bqcp.models.gp_fit import condition_exact, condition_sparse, fit_kernel  # This loads torch.

    rng, rows, targets = (
        np.random.default_rng(data.seed),
        data.X[:, columns] * column_weights,
        data.target_matrix(),
    )
    prior_mean = targets.mean(axis=0)
    spread = (targets - prior_mean).std() or 1.0
    targets = (targets - prior_mean) / spread
    kernel = fit_kernel(rows, targets, smoothness, rng, ard=ard)

    def condition(used: np.ndarray | slice) -> tuple[FittedGP, np.ndarray]:
        if len(rows) <= _MAX_EXACT_ROWS:
            return condition_exact(kernel, rows[used], targets[used])[:2]
        return condition_sparse(
            kernel, rows[used], targets[used], _INDUCING_POINTS, rng, with_variance=False
        )[:2]

    gp, held_out = condition(slice(None))
    if data.clusters is not None:
        # Leaving out one row hides nothing while the rest of its cluster stays in.
        for fitting, held in data.folds(_CLUSTER_FOLDS):
            held_out[held] = condition(fitting)[0].mean(rows[held])
    member = GPMember(columns, column_weights, vars(gp.kernel), gp.centres, spread * gp.weights, prior_mean)
    return MemberFit(member, prior_mean + spread * held_out)
