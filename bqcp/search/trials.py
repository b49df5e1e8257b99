"""What a study records about each evaluation, and the checks on what an evaluation returns."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from bqcp.checks import to_numpy
from bqcp.limits import check_limit
from bqcp.search.space import Codes


@dataclass(frozen=True, eq=False)
class Trial:
    """One evaluation, at one θ and one set of params.

    Attributes:
        number: Its position in the study, from 0.
        params: A dict from each knob's name to its value.
        theta: A vector, or an int under `Indices`.
        size: The size that it gave, or None unless it is done.
        risk: A float, or an array for several risks. None unless it is done and gave a risk.
        state: `"pending"`, `"done"` or `"failed"`.
        error: Why it failed, or None.

    Example:
        >>> import bqcp
        >>> trial = bqcp.Study({"x": bqcp.Real(0, 1)}, bqcp.Indices(1), start={"x": 0.5}).ask()
        >>> trial.number, trial.params, trial.theta, trial.state
        (0, {'x': 0.5}, 0, 'pending')
    """

    number: int
    params: dict[str, Any]
    theta: np.ndarray | int
    size: float | None = None
    risk: float | np.ndarray | None = None
    state: str = "pending"
    error: str | None = None

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Trial)
            and (self.number, self.params, self.size, self.state, self.error)
            == (other.number, other.params, other.size, other.state, other.error)
            and np.array_equal(self.theta, other.theta)
            and np.array_equal(np.asarray(self.risk), np.asarray(other.risk))
        )

    def __hash__(self) -> int:
        return hash((self.number, self.state))


@dataclass(frozen=True, eq=False)
class Best:
    """The params that a study recommends, with its estimates for them.

    Attributes:
        params: A dict from each knob's name to its value.
        size: The estimate of their mean size over θ.
        risk: The estimate of their mean or worst risk, whichever is limited. It is an array for several
            risks, and None without `max_risk`.
        feasible: Whether every estimated risk is within its limit. This is no guarantee.

    Example:
        >>> import bqcp
        >>> study = bqcp.Study({"n": bqcp.Integer(1, 2)}, bqcp.Indices(2))
        >>> study.optimize(lambda fold, params: params["n"] + fold, budget=4).best
        Best(params={'n': 1}, size=1.5, risk=None, feasible=True)
    """

    params: dict[str, Any]
    size: float
    risk: float | np.ndarray | None
    feasible: bool

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Best)
            and (self.params, self.size, self.feasible) == (other.params, other.size, other.feasible)
            and np.array_equal(np.asarray(self.risk), np.asarray(other.risk))
        )


class Evaluation(NamedTuple):
    """What `evaluate` may return to have bytes stored in the same transaction as its trial."""

    size: float
    risk: ArrayLike | None = None
    artifact: bytes | None = None


class TrialResult(NamedTuple):
    """A checked result. With an `error` it is a failure and holds nothing else."""

    size: float | None = None
    risk: float | list[float] | None = None
    error: str | None = None
    artifact: bytes | None = None


class TrialRecord(NamedTuple):
    """A trial as it is stored: params as codes, and θ as a node, in the measure's whitened coordinates.

    `owner` is the token of the run that is evaluating it, if any. `crashes` counts the process pools that
    broke while it was in flight.
    """

    number: int
    codes: Codes
    node: np.ndarray
    state: str
    size: float | None
    risk: float | list[float] | None
    error: str | None
    owner: str | None
    crashes: int


class StoredFit(TypedDict):
    """A GP's hyperparameter `values`, fitted on so many `rows`, and θ's informative `columns`."""

    rows: int
    columns: list[int]
    values: list[float]
    warp: int  # The position of its warp among those on offer. Files of version 1 lack it.


def group_by_codes(records: Iterable[TrialRecord]) -> dict[Codes, list[TrialRecord]]:
    """The trials of each set of params, in the order in which the params were first tried."""
    groups = defaultdict(list)
    for record in records:
        groups[record.codes].append(record)
    return dict(groups)


def as_numbers(name: str, value: object) -> np.ndarray:
    """A number or a flat list of numbers, in float64."""
    if isinstance(value, list | tuple):
        value = [to_numpy(item) for item in value]
    values = to_numpy(value)
    if values.dtype.kind not in "biuf":
        raise TypeError(f"{name} must be numeric, got {values.tolist()!r:.80}")
    if values.ndim > 1 or not values.size:
        raise ValueError(f"{name} must be a number or a flat list of numbers, got shape {values.shape}")
    return values.astype(float)


def check_result(
    size: object, risk: object, max_risk: np.ndarray | None, artifact: bytes | None = None
) -> TrialResult:
    """A value that is not finite makes a failed trial. One of the wrong type or shape is an error."""
    sizes = as_numbers("size", size)
    if sizes.size != 1:
        raise ValueError(f"size must be one number, got shape {sizes.shape}")
    if not np.isfinite(sizes).all():
        return TrialResult(error=f"the size is {sizes.item()}")
    if risk is None:
        if max_risk is not None:
            raise ValueError("this study has a max_risk, so each trial needs a risk as well as a size")
        return TrialResult(sizes.item(), artifact=artifact)
    risks = as_numbers("risk", risk)
    check_limit("risks", risks.size)
    if max_risk is not None and max_risk.ndim and risks.size != max_risk.size:
        raise ValueError(f"expected {max_risk.size} risks, one for each max_risk, got {risks.size}")
    if not np.isfinite(risks).all():
        return TrialResult(error=f"the risk is {risks.tolist()}")
    return TrialResult(sizes.item(), risks.tolist(), artifact=artifact)


def check_returned(value: object, max_risk: np.ndarray | None) -> TrialResult:
    """Check what `evaluate` returned: a size, `(size, risk)` or an `Evaluation`."""
    if isinstance(value, Evaluation):
        return check_result(value.size, value.risk, max_risk, value.artifact)
    if isinstance(value, tuple | list):
        if len(value) != 2:
            raise ValueError(f"evaluate must return size or (size, risk), got {len(value)} values")
        return check_result(value[0], value[1], max_risk)
    return check_result(value, None, max_risk)
