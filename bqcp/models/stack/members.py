"""Which model families are fitted to a table."""

from collections.abc import Callable
from concurrent.futures import Executor, Future

from bqcp.models.stack.boosting import Boosting, fit_boosting
from bqcp.models.stack.forest import Forest, fit_forest
from bqcp.models.stack.gp import MAX_ARD_COLUMNS, GPMember, fit_ard_gp, fit_isotropic_gp, fit_rank_gp
from bqcp.models.stack.linear import Linear, fit_centroids, fit_linear
from bqcp.models.stack.network import Networks, fit_networks
from bqcp.models.stack.training import Member, MemberFit, TrainingSet

MEMBER_TYPES: dict[str, Callable[..., Member]] = {
    "forest": Forest,
    "linear": Linear,
    "centroids": Linear,
    "boosting": Boosting,
    "networks": Networks,
    "ard_gp": GPMember,
    "rank_gp": GPMember,
    "isotropic_gp": GPMember,
}

_MIN_NETWORK_ROWS = 2_000
_LARGE_TABLE_ROWS = 10_000
_TREES = 240
_LARGE_TABLE_TREES = 96
# The share of the columns that a tree tries at each split. Classes of wide tables try √columns.
_REGRESSION_FEATURES = 0.7
_CLASSIFICATION_FEATURES = 0.3
_WIDE_TABLE_COLUMNS = 100


def fit_members(data: TrainingSet, executor: Executor | None = None) -> dict[str, MemberFit[Member]]:
    """The members that suit the table's shape, by name.

    With an executor each member is one job, and the result is the same.
    """
    n, width = data.X.shape
    trees = _TREES if n < _LARGE_TABLE_ROWS else _LARGE_TABLE_TREES
    submit: Callable[..., Future] = _run_now if executor is None else executor.submit
    jobs: dict[str, Future] = {}
    try:
        jobs["forest"] = submit(fit_forest, data, trees=trees, features=_feature_share(data))
        if n >= _MIN_NETWORK_ROWS:
            jobs["networks"] = submit(fit_networks, data)
        elif not data.classes and width <= MAX_ARD_COLUMNS:
            jobs["rank_gp"] = submit(fit_rank_gp, data)
        jobs["boosting"] = submit(fit_boosting, data)
        jobs["linear"] = submit(fit_linear, data)
        if data.classes and width >= _WIDE_TABLE_COLUMNS:
            jobs["centroids"] = submit(fit_centroids, data)
        importance = jobs["forest"].result().member.importance
        if not data.classes:
            jobs["ard_gp"] = submit(fit_ard_gp, data, importance)
        if data.classes or width > MAX_ARD_COLUMNS:
            jobs["isotropic_gp"] = submit(fit_isotropic_gp, data, importance)
        return {name: fit for name, job in jobs.items() if (fit := job.result()) is not None}
    finally:
        for job in jobs.values():
            job.cancel()


def members_from_state(state: dict[str, dict]) -> dict[str, Member]:
    """The members whose fields these are."""
    return {name: MEMBER_TYPES[name](**fields) for name, fields in state.items()}


def _feature_share(data: TrainingSet) -> float:
    width = data.X.shape[1]
    if not data.classes:
        return _REGRESSION_FEATURES
    return max(width**-0.5, _CLASSIFICATION_FEATURES if width < _WIDE_TABLE_COLUMNS else 0)


def _run_now(function: Callable[..., object], /, *args: object, **kwargs: object) -> Future:
    done: Future = Future()
    done.set_result(function(*args, **kwargs))
    return done
