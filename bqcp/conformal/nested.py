"""What every score has: sets that are nested in one threshold, knobs, and signed residuals."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any, ClassVar, Protocol, Self

import numpy as np
from scipy.optimize.elementwise import find_root
from scipy.special import log_ndtr, logsumexp, ndtri_exp

from bqcp.conformal.outputs import NormalMixture, Outputs, given_fields, row_blocks
from bqcp.conformal.sets import Sets
from bqcp.conformal.support import REALS, Support

Thresholds = float | np.ndarray
Knobs = dict[str, tuple[float, float, bool]]


def knob(default: float, low: float, high: float, *, log: bool = False, most: float = math.inf) -> Any:
    """A parameter that is searched between `low` and `high`, and may be set from 0 to `most`.

    One that is searched on a log scale must be positive.
    """
    return field(default=default, metadata={"range": (low, high, log), "most": most})


@dataclass(kw_only=True)
class Score(ABC):
    """A conformity score s(x, y), whose set at a threshold t is {y : s(x, y) <= t}.

    A row's score and set depend on that row alone. Targets are encoded as in `targets.py`.
    """

    name: ClassVar[str]

    def __post_init__(self) -> None:
        self._anchor: dict[str, Any] = {}
        self.set_params(**self.get_params())

    @property
    def knobs(self) -> Knobs:
        """The default search range of each tunable parameter, as (low, high, is_log)."""
        return {item.name: item.metadata["range"] for item in fields(self) if "range" in item.metadata}

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The score's parameters.

        Args:
            deep: ignored; scikit-learn passes it.

        Returns:
            The value of each parameter, by name.

        Example:
            >>> from bqcp import make_score
            >>> make_score("lac").get_params()
            {'temperature': 1.0}
        """
        return {item.name: getattr(self, item.name) for item in fields(self)}

    def set_params(self, **params: Any) -> Self:
        """Check some parameters, and set them in place.

        Args:
            params: new values, by name.

        Returns:
            This score.

        Example:
            >>> from bqcp import make_score
            >>> make_score("lac").set_params(temperature=2)
            LAC(temperature=2.0)
        """
        known = {item.name: item for item in fields(self)}
        checked = {}
        for key, value in params.items():
            if key not in known:
                raise ValueError(
                    f"the score {self.name!r} has no parameter {key!r}; it has {', '.join(known) or 'none'}"
                )
            checked[key] = self._check(key, value, known[key].metadata)
        vars(self).update(checked)
        return self

    def anchored(self, outputs: Outputs, y: np.ndarray | None = None) -> Self:
        """A copy whose knobs are free of units, by a reference frozen from these rows.

        The rows count as tuning rows: they must not be used to calibrate.
        """
        score = copy.deepcopy(self)
        score._anchor = self._reference(outputs, y)
        return score

    @abstractmethod
    def scores(self, outputs: Outputs, y: np.ndarray, seed: int = 0) -> np.ndarray:
        """(n,) scores of the true targets."""

    @abstractmethod
    def sets(self, outputs: Outputs, thresholds: Thresholds, seed: int = 0) -> Sets:
        """The sets at one threshold, at (n,) of them, or at (1, K) or (n, K) for K classes or two tails."""

    @abstractmethod
    def best(self, outputs: Outputs, seed: int = 0) -> np.ndarray:
        """(n,) targets with the lowest score, which are the last to leave a shrinking set."""

    def nested_sets(self, outputs: Outputs, levels: Sequence[Thresholds], seed: int = 0) -> Sequence[Sets]:
        """The `sets` at each of several levels. A score overrides this if the levels can share work."""
        return [self.sets(outputs, thresholds, seed) for thresholds in levels]

    def sizes(
        self, outputs: Outputs, thresholds: np.ndarray, seed: int = 0, support: Support = REALS
    ) -> np.ndarray:
        """(n, T) sizes of the sets at each of (T,) thresholds, counting only what is in the support."""
        return np.column_stack(
            [support.cut(sets).size for sets in self.nested_sets(outputs, [*thresholds], seed)]
        )

    def residual_map(self, outputs: Outputs) -> "ResidualMap":
        """The signed residuals behind the predictive distributions that go with this score."""
        centre = self._output(outputs, "prediction")
        return ScaledResiduals(centre, 1.0 if outputs.scale is None else np.maximum(outputs.scale, 1e-100))

    def to_state(self) -> dict[str, Any]:
        return {"name": self.name, "params": self.get_params(), "anchor": dict(self._anchor)}

    def restore(self, state: dict[str, Any]) -> Self:
        """Take from the result of `to_state` what the parameters do not hold."""
        self._anchor = dict(state["anchor"])
        return self

    def shown(self, threshold: float) -> float:
        """A threshold as users see it, on the scale of the score's documented formula."""
        return threshold

    def __sklearn_clone__(self) -> Self:
        """A clone keeps its anchor, without which its knobs would mean something else."""
        return copy.deepcopy(self)

    def _reference(self, outputs: Outputs, y: np.ndarray | None) -> dict[str, Any]:
        return {}

    def _output(self, outputs: Outputs, name: str) -> Any:
        values = getattr(outputs, name)
        if values is None:
            raise ValueError(
                f"the score {self.name!r} needs the model's {name}, but the model gives only "
                f"{', '.join(given_fields(outputs))}"
            )
        return values

    def _check(self, key: str, value: Any, metadata: Mapping) -> Any:
        if "range" not in metadata:
            if not isinstance(value, bool | np.bool_):
                raise TypeError(f"{key} must be True or False, got {value!r}")
            return bool(value)
        if isinstance(value, bool) or not isinstance(value, Real):
            raise TypeError(f"{key} must be a number, got {value!r}")
        number, positive, most = float(value), metadata["range"][2], metadata["most"]
        if not (math.isfinite(number) and 0 <= number <= most) or (positive and number == 0):
            limit = f" and at most {most:g}" if most < math.inf else " and finite"
            raise ValueError(f"{key} must be {'above' if positive else 'at least'} 0{limit}, got {value}")
        return number


class ResidualMap(Protocol):
    """For each row, a rising map from its target to a number that is comparable across rows.

    A score only says how badly a target fits. A distribution or a stream also needs its side.
    """

    def residuals(self, y: np.ndarray) -> np.ndarray:
        """(n,) targets -> (n,) residuals."""

    def targets(self, residuals: np.ndarray) -> np.ndarray:
        """The inverse of `residuals`."""


@dataclass(frozen=True, eq=False)
class ScaledResiduals:
    """(y - centre) / unit."""

    centre: np.ndarray
    unit: np.ndarray | float = 1.0

    def residuals(self, y: np.ndarray) -> np.ndarray:
        residuals = y - self.centre
        residuals /= self.unit
        return residuals

    def targets(self, residuals: np.ndarray) -> np.ndarray:
        return self.centre + residuals * self.unit


@dataclass(frozen=True, eq=False)
class BandResiduals:
    """From -1 to 1 across the band between two quantiles, and beyond that the distance from the band.

    Dividing that distance by the band's width would fail for the bands of no width that trees often give.
    """

    centre: np.ndarray
    half_width: np.ndarray

    def residuals(self, y: np.ndarray) -> np.ndarray:
        offset = y - self.centre
        inside = np.clip(offset, -self.half_width, self.half_width)
        position = np.divide(inside, self.half_width, out=np.sign(offset), where=self.half_width > 0)
        return position + (offset - inside)

    def targets(self, residuals: np.ndarray) -> np.ndarray:
        position = np.clip(residuals, -1, 1)
        return self.centre + position * self.half_width + (residuals - position)


@dataclass(frozen=True, eq=False)
class MixtureResiduals:
    """The standard normal quantile of the mixture's own CDF at y, which keeps its modes and its skew."""

    mixture: NormalMixture

    def residuals(self, y: np.ndarray) -> np.ndarray:
        residuals = np.empty(len(y))
        for rows in row_blocks(*self.mixture.means.shape):
            part = self.mixture[rows]
            z = (y[rows, None] - part.means) / part.scales
            # Each tail is precise only when it is summed from its own side.
            below, above = (logsumexp(log_ndtr(side), b=part.weights, axis=1) for side in (z, -z))
            residuals[rows] = np.sign(above - below) * ndtri_exp(np.minimum(below, above))
        return residuals

    def targets(self, residuals: np.ndarray) -> np.ndarray:
        # The mixture's quantile lies between the lowest and the highest of its components' quantiles.
        ends = self.mixture.means + residuals[:, None] * self.mixture.scales
        low, high = ends.min(axis=1), ends.max(axis=1)
        rows = np.flatnonzero(low < high)

        def excess(share: np.ndarray, which: np.ndarray) -> np.ndarray:
            y = low[which] + share * (high[which] - low[which])
            return MixtureResiduals(self.mixture[which]).residuals(y) - residuals[which]

        if len(rows):
            found = find_root(excess, (-0.01, 1.01), args=(rows,), tolerances={"xatol": 1e-12})
            # The search fails only where the components agree to within rounding.
            low[rows] += np.where(found.success, found.x, 0.5) * (high[rows] - low[rows])
        return low


def raise_until(values: np.ndarray, falls_short: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Raise values, in place, by the rounding error that makes them fall short of an inequality.

    Where scores tie, a target lost to the last bit would be lost for every row that ties with it.
    """
    short = np.flatnonzero(falls_short(values))
    step = 2 * np.spacing(np.abs(values[short]))
    while len(short):
        values[short] += step
        still = falls_short(values)[short] & np.isfinite(values[short])
        short, step = short[still], 16 * step[still]
    return values
