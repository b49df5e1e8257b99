"""The score of several real targets at once, whose set is a box."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from bqcp.checks import check_option
from bqcp.conformal.interval_scores import IntervalScore
from bqcp.conformal.nested import Knobs, Score, Thresholds, raise_until
from bqcp.conformal.outputs import Outputs
from bqcp.conformal.sets import BoxSets, volumes
from bqcp.conformal.support import REALS, Support

BOX_SCORES = ("absolute", "normalized", "quantile")
BOX_FIELDS = ("prediction", "scale", "lower", "upper")  # of the outputs; each is (n, k) for k targets

_RATIO_RANGE = (0.5, 2.0, True)
# A target's unit is the root mean square of its scores, once they are capped at twice their 0.9 quantile.
# Normal errors hardly reach that cap, and without it a few outliers would decide the unit.
_CAP_FACTOR, _CAP_QUANTILE = 2, 0.9


class BoxScore(Score):
    """The largest of the targets' own scores, each divided by its unit and its ratio.

    At the threshold t, target j has its own interval at the threshold t * unit_j * ratio_j. Anchoring finds
    the units. The ratios are knobs, except the first target's, which t stands in for.
    """

    def __init__(self, sides: Sequence[IntervalScore]) -> None:
        self._sides, self._ratios = [copy.deepcopy(side) for side in sides], np.ones(len(sides))
        self._anchor = {}
        self.name = sides[0].name  # type: ignore[misc]

    @property
    def target_count(self) -> int:
        return len(self._sides)

    @property
    def is_anchored(self) -> bool:
        return bool(self._anchor)

    @property
    def knobs(self) -> Knobs:
        return self._sides[0].knobs | dict.fromkeys(self._ratio_names(), _RATIO_RANGE)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return self._sides[0].get_params() | dict(
            zip(self._ratio_names(), self._ratios[1:].tolist(), strict=True)
        )

    def set_params(self, **params: Any) -> Self:
        names, current = self._ratio_names(), self.get_params() | params
        ratios = [
            self._check(name, current.pop(name), {"range": _RATIO_RANGE, "most": np.inf}) for name in names
        ]
        for side in self._sides:
            side.set_params(**current)
        self._ratios = np.array([1.0, *ratios])
        return self

    def anchored(self, outputs: Outputs, y: np.ndarray | None = None) -> Self:
        assert y is not None
        score = copy.copy(self)
        score._sides = [side.anchored(own, y[:, j]) for j, side, own in self._each(outputs)]
        units = [_unit(side.scores(own, y[:, j])) for j, side, own in score._each(outputs)]
        score._anchor = {"units": np.array(units)}
        return score

    def unanchored(self) -> Self:
        """A copy with the same knobs, and without what anchoring took from its rows."""
        score = copy.deepcopy(self)
        parts: list[Score] = [score, *score._sides]
        for part in parts:
            part._anchor = {}
        return score

    def scores(self, outputs: Outputs, y: np.ndarray, seed: int = 0) -> np.ndarray:
        table = np.column_stack([side.scores(own, y[:, j]) for j, side, own in self._each(outputs)])
        factors = self._factors()
        return raise_until(
            (table / factors).max(axis=1), lambda t: (t[:, None] * factors < table).any(axis=1)
        )

    def sets(self, outputs: Outputs, thresholds: Thresholds, seed: int = 0) -> BoxSets:
        factors = self._factors()
        sides = [side.sets(own, thresholds * factors[j]) for j, side, own in self._each(outputs)]
        return BoxSets(sides, outputs.labels)

    def best(self, outputs: Outputs, seed: int = 0) -> np.ndarray:
        return np.column_stack([side.best(own) for _, side, own in self._each(outputs)])

    def sizes(
        self, outputs: Outputs, thresholds: np.ndarray, seed: int = 0, support: Support = REALS
    ) -> np.ndarray:
        factors = self._factors()
        return volumes(
            [side.sizes(own, thresholds * factors[j], seed, support) for j, side, own in self._each(outputs)]
        )

    def to_state(self) -> dict[str, Any]:
        sides = [side.to_state() for side in self._sides]
        return {"name": self.name, "params": self.get_params(), "anchor": dict(self._anchor), "sides": sides}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BoxScore) and (self.name, self.get_params()) == (
            other.name,
            other.get_params(),
        )

    def __repr__(self) -> str:
        return f"BoxScore({self._sides[0]!r}, ratios={self._ratios.round(3).tolist()})"

    def _each(self, outputs: Outputs) -> Iterator[tuple[int, IntervalScore, Outputs]]:
        return ((j, side, of_target(outputs, j)) for j, side in enumerate(self._sides))

    def _factors(self) -> np.ndarray:
        return self._anchor.get("units", 1.0) * self._ratios

    def _ratio_names(self) -> list[str]:
        return [f"ratio_{j}" for j in range(1, len(self._sides))]


def check_box_score(name: str | None) -> None:
    if name is not None:
        check_option("with several targets, conformity_score", name, BOX_SCORES)


def of_target(outputs: Outputs, column: int) -> Outputs:
    """The outputs for one of several targets."""
    tables = {name: getattr(outputs, name) for name in BOX_FIELDS}
    return Outputs(**{name: table[:, column] for name, table in tables.items() if table is not None})


def _unit(scores: np.ndarray) -> float:
    """The size of a target's scores. If nearly all are 0 there is no cap, and if all are, the unit is 1."""
    sizes = np.abs(scores)
    cap = _CAP_FACTOR * np.quantile(sizes, _CAP_QUANTILE) or sizes.max()
    return float(cap * np.sqrt(np.mean(np.minimum(sizes / cap, 1) ** 2))) if cap else 1.0
