"""Regression scores whose set is one interval."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from bqcp.conformal.nested import (
    BandResiduals,
    Knobs,
    ResidualMap,
    ScaledResiduals,
    Score,
    Thresholds,
    knob,
    raise_until,
)
from bqcp.conformal.outputs import Outputs, row_blocks
from bqcp.conformal.sets import IntervalSets
from bqcp.conformal.support import REALS, Support

Band = tuple[np.ndarray, np.ndarray, np.ndarray | float]


class IntervalScore(Score):
    """The distance of y outside a band from `low` to `high`, in some unit."""

    @abstractmethod
    def _band(self, outputs: Outputs) -> Band:
        """(n,) low and high ends of the set at threshold 0, and the unit that it grows by: 1, or (n,)."""

    def scores(self, outputs: Outputs, y: np.ndarray, seed: int = 0) -> np.ndarray:
        scores = np.empty(len(y))
        for rows in row_blocks(len(y), 4):
            scores[rows] = _distance(self._band(outputs[rows]), y[rows])
        return scores

    def sets(self, outputs: Outputs, thresholds: Thresholds, seed: int = 0) -> IntervalSets:
        low, high, unit = self._band(outputs)
        below, above = self._margins(np.asarray(thresholds, dtype=np.float64))
        bounds = np.empty((2, len(low))).T
        np.subtract(low, below * unit, out=bounds[:, 0])
        np.add(high, above * unit, out=bounds[:, 1])
        return IntervalSets(bounds)

    def best(self, outputs: Outputs, seed: int = 0) -> np.ndarray:
        low, high, _ = self._band(outputs)
        return (low + high) / 2

    def sizes(
        self, outputs: Outputs, thresholds: np.ndarray, seed: int = 0, support: Support = REALS
    ) -> np.ndarray:
        low, high, unit = self._band(outputs)
        below, above = self._margins(np.asarray(thresholds, dtype=np.float64))
        if support == REALS:
            return np.maximum((high - low)[:, None] + np.multiply.outer(unit, below + above), 0)
        starts = support.edges(low[:, None] - np.multiply.outer(unit, below), is_upper=False)
        return np.maximum(support.edges(high[:, None] + np.multiply.outer(unit, above), True) - starts, 0)

    def residual_map(self, outputs: Outputs) -> ResidualMap:
        low, high, unit = self._band(outputs)
        if low is high:
            return ScaledResiduals(low, unit)
        return BandResiduals(low / 2 + high / 2, np.maximum(high - low, 0) / 2)

    def _margins(self, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return thresholds, thresholds

    def _floats(self, outputs: Outputs, name: str) -> np.ndarray:
        return np.asarray(self._output(outputs, name), dtype=np.float64)


@dataclass(kw_only=True)
class Absolute(IntervalScore):
    """|y - prediction|: the same width for every row."""

    name = "absolute"

    def _band(self, outputs: Outputs) -> Band:
        prediction = self._floats(outputs, "prediction")
        return prediction, prediction, 1.0


@dataclass(kw_only=True)
class Normalized(IntervalScore):
    """|y - prediction| / scale, where the scale is raised by a floor and then to a power."""

    name = "normalized"
    scale_power: float = knob(1.0, 0.0, 2.0, most=8.0)
    scale_floor: float = knob(0.0, 0.0, 1.0)

    def _reference(self, outputs: Outputs, y: np.ndarray | None) -> dict[str, Any]:
        scale = self._scale(outputs)
        return {"scale": float(np.median(scale[scale > 0]))} if (scale > 0).any() else {}

    def _band(self, outputs: Outputs) -> Band:
        prediction, unit = self._floats(outputs, "prediction"), np.maximum(self._scale(outputs), 0)
        typical = self._anchor.get("scale", 1.0)
        if (self.scale_power, self.scale_floor) != (1, 0):
            unit = (
                typical * ((unit / typical + self.scale_floor) / (1 + self.scale_floor)) ** self.scale_power
            )
        return prediction, prediction, np.maximum(unit, 1e-30 * typical)

    def _scale(self, outputs: Outputs) -> np.ndarray:
        return self._floats(outputs, "scale")


@dataclass(kw_only=True)
class Relative(Normalized):
    """The normalized score with |prediction| as its scale, for errors that grow with what is predicted."""

    name = "relative"
    scale_power: float = knob(1.0, 0.0, 1.5, most=8.0)
    scale_floor: float = knob(0.25, 0.02, 2.0, log=True)

    def _scale(self, outputs: Outputs) -> np.ndarray:
        return np.abs(self._floats(outputs, "prediction"))


@dataclass(kw_only=True)
class Quantile(IntervalScore):
    """max(lower - y, y - upper), after the band between the quantiles is stretched about its middle."""

    name = "quantile"
    stretch: float = knob(1.0, 0.0, 2.0)

    def _band(self, outputs: Outputs) -> Band:
        lower, upper = self._floats(outputs, "lower"), self._floats(outputs, "upper")
        extra = (self.stretch - 1) * (upper - lower) / 2
        return lower - extra, upper + extra, 1.0


@dataclass(kw_only=True)
class TwoTailed(IntervalScore):
    """A margin below and a margin above, calibrated apart; `lower_share` of the misses fall below.

    The band is the model's quantiles if it has them, and otherwise its prediction. To be searched, the two
    margins must follow one scalar. Anchored on targets, that scalar is their mean, and the margins are
    those that split the anchor's misses as asked. Otherwise they are equal.
    """

    name = "two_tailed"
    lower_share: float = knob(0.5, 0.1, 0.9, most=1.0)

    @property
    def knobs(self) -> Knobs:
        return super().knobs if self._anchor else {}

    def tail_confidences(self, confidence: float) -> list[Fraction]:
        """The confidence of the lower and of the upper tail."""
        misses, share = 1 - Fraction(str(confidence)), Fraction(str(self.lower_share))
        return [1 - misses * share, 1 - misses * (1 - share)]

    def tail_scores(self, outputs: Outputs, y: np.ndarray) -> np.ndarray:
        """(n, 2) thresholds at which the lower and the upper end reach y."""
        low, high, _ = self._band(outputs)
        return np.column_stack([self._reach(0, -low, -y), self._reach(1, high, y)])

    def scores(self, outputs: Outputs, y: np.ndarray, seed: int = 0) -> np.ndarray:
        return self.tail_scores(outputs, y).max(axis=1)

    def best(self, outputs: Outputs, seed: int = 0) -> np.ndarray:
        low, high, _ = self._band(outputs)
        return high + self._margins((low - high) / 2)[1]

    def _check(self, key: str, value: Any, metadata: Mapping) -> Any:
        share = super()._check(key, value, metadata)
        if share in (0, 1):
            raise ValueError(f"{key} must be strictly between 0 and 1, got {value}")
        return share

    def _band(self, outputs: Outputs) -> Band:
        if outputs.lower is not None:
            return self._floats(outputs, "lower"), self._floats(outputs, "upper"), 1.0
        prediction = self._floats(outputs, "prediction")
        return prediction, prediction, 1.0

    def _reference(self, outputs: Outputs, y: np.ndarray | None) -> dict[str, Any]:
        if y is None or len(y) < 2:
            return {}
        low, high, _ = self._band(outputs)
        levels = np.linspace(0, 1, 201)
        margins = np.stack([np.quantile(low - y, 1 - levels), np.quantile(y - high, 1 - levels)])
        spread = np.ptp(margins, axis=1, keepdims=True)
        # The slight slope keeps each margin strictly monotone where residuals tie.
        return {"margins": margins - 1e-6 * spread * levels} if spread.all() else {}

    def _curve(self) -> tuple[np.ndarray, np.ndarray]:
        """(m,) rising thresholds, and the (2, m) margins at them."""
        if not self._anchor:
            return np.zeros(1), np.zeros((2, 1))
        table = self._anchor["margins"]
        levels = np.linspace(0, 1, table.shape[1])
        shares = (self.lower_share, 1 - self.lower_share)
        margins = np.stack([np.interp(levels[::-1] * shares[tail], levels, table[tail]) for tail in (0, 1)])
        return margins.mean(axis=0), margins

    def _margins(self, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        below, above = thresholds.T if thresholds.ndim == 2 else (thresholds, thresholds)
        means, margins = self._curve()
        return _follow(below, means, margins[0]), _follow(above, means, margins[1])

    def _reach(self, tail: int, end: np.ndarray, y: np.ndarray) -> np.ndarray:
        means, margins = self._curve()
        guess = _follow(y - end, margins[tail], means)
        return raise_until(guess, lambda t: end + _follow(t, means, margins[tail]) < y)


def _distance(band: Band, y: np.ndarray) -> np.ndarray:
    """The threshold at which the set, as it is computed, first holds y."""
    low, high, unit = band
    scaled = isinstance(unit, np.ndarray)

    def misses(threshold: np.ndarray) -> np.ndarray:
        margin = threshold * unit if scaled else threshold
        return (y < low - margin) | (y > high + margin)

    gap = np.abs(y - low) if low is high else np.maximum(low - y, y - high)
    return raise_until(gap / unit if scaled else gap, misses)


def _follow(x: np.ndarray, known_x: np.ndarray, known_y: np.ndarray) -> np.ndarray:
    """Linear interpolation that goes on past both ends with slope 1."""
    return np.interp(x, known_x, known_y) + (x - np.clip(x, known_x[0], known_x[-1]))
