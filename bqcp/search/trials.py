"""What a study records about each evaluation, and the checks on what an evaluation returns."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bqcp.checks import to_numpy
from bqcp.limits import check_limit
from bqcp.search.space import Codes


@dataclass(frozen=True, eq=False)
class Trial:
    """One evaluation at one (θ, params). `state` is "pending", "done" or "failed".

    `size` and `risk` are None unless it is done. `risk` is a float, or an array for several risks.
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
    """The recommended params, with the posterior means of their size and of what the constraints bound."""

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
    risk: Any = None
    artifact: bytes | None = None


class TrialResult(NamedTuple):
    """A checked result. With an `error` it is a failure and holds nothing else."""

    size: float | None = None
    risk: float | list[float] | None = None
    error: str | None = None
    artifact: bytes | None = None


class TrialRecord(NamedTuple):
    """A trial in the search's own terms. `owner` is the run that is evaluating it, if any."""

    number: int
    codes: Codes
    node: np.ndarray
    state: str
    size: float | None
    risk: Any  # a float or a list of them; None unless it is done and has a risk
    error: str | None
    owner: str | None
    crashes: int


def as_numbers(name: str, value: Any) -> np.ndarray:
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
    size: Any, risk: Any, max_risk: np.ndarray | None, artifact: bytes | None = None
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


def check_returned(value: Any, max_risk: np.ndarray | None) -> TrialResult:
    if isinstance(value, Evaluation):
        return check_result(value.size, value.risk, max_risk, value.artifact)
    if isinstance(value, tuple | list):
        if len(value) != 2:
            raise ValueError(f"evaluate must return size or (size, risk), got {len(value)} values")
        return check_result(value[0], value[1], max_risk)
    return check_result(value, None, max_risk)
