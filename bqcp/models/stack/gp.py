"""Gaussian processes as members of a stack. They predict means, and hold out one row at a time."""

from dataclasses import dataclass, replace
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
    rank_tables: list[np.ndarray] | None = None  # If given, they replace each column by its ranks.

    @cached_property
    def _gp(self) -> FittedGP:
        return FittedGP(MaternParameters(**self.kernel), self.centres, self.weights)

    def predict(self, X: np.ndarray) -> np.ndarray:
        """(n, 1) predictions, or (n, K) estimates of the class indicators."""
        X = X if self.rank_tables is None else _to_ranks(X, self.rank_tables)
        return self.prior_mean + self._gp.mean(X[:, self.columns] * self.column_weights)


def fit_ard_gp(data: TrainingSet, importance: np.ndarray) -> MemberFit[GPMember]:
    """A GP on the most important columns, with a lengthscale for each."""
    columns = np.sort(np.argsort(-importance, kind="stable")[:MAX_ARD_COLUMNS])
    return _fit(data, columns, np.ones(len(columns)), smoothness=2.5, ard=True)


def fit_rank_gp(data: TrainingSet) -> MemberFit[GPMember]:
    """A rough GP on the columns' ranks, with a kernel that is a product over the columns.

    Like trees, it ignores the skew of a column and follows steps. With long lengthscales it is nearly a
    sum of one function of each column, which few rows suffice to learn.
    """
    tables, width = [_rank_table(column) for column in data.X.T], data.X.shape[1]
    ranked = replace(data, X=_to_ranks(data.X, tables))
    member, held_out = _fit(
        ranked, np.arange(width), np.ones(width), smoothness=0.5, ard=True, manhattan=True
    )
    return MemberFit(replace(member, rank_tables=tables), held_out)


def _rank_table(column: np.ndarray) -> np.ndarray:
    """(2, v): the distinct values and their mean ranks, scaled to a standard deviation of about 1."""
    values, counts = np.unique(column, return_counts=True)
    return np.stack([values, np.sqrt(12) * (np.cumsum(counts) - counts / 2) / len(column)])


def _to_ranks(X: np.ndarray, tables: list[np.ndarray]) -> np.ndarray:
    return np.column_stack([np.interp(column, *table) for column, table in zip(X.T, tables, strict=True)])


def fit_isotropic_gp(data: TrainingSet, importance: np.ndarray) -> MemberFit[GPMember]:
    """A GP with one lengthscale, on all the columns weighted by their importance.

    It suits embeddings and images, whose signal is spread over many columns.
    """
    weights = importance if importance.any() else np.ones(len(importance))
    weights = weights / (np.sqrt(np.mean(data.X.var(axis=0) * weights**2)) or 1.0)
    return _fit(data, np.arange(len(weights)), weights, smoothness=1.5, ard=False)


def _fit(
    data: TrainingSet,
    columns: np.ndarray,
    column_weights: np.ndarray,
    *,
    smoothness: float,
    ard: bool,
    manhattan: bool = False,
) -> MemberFit[GPMember]:
    from bqcp.models.gp_fit import condition_exact, condition_sparse, fit_kernel  # This loads torch.

    rng = np.random.default_rng(data.seed)
    rows, targets = data.X[:, columns] * column_weights, data.target_matrix()
    prior_mean = targets.mean(axis=0)
    spread = (targets - prior_mean).std() or 1.0
    targets = (targets - prior_mean) / spread
    kernel = fit_kernel(rows, targets, smoothness, rng, ard=ard, manhattan=manhattan)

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
