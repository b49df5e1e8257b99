"""Calibrated class probabilities by inductive Venn-Abers predictors (Vovk, Petej and Fedorova 2015).

For one class, isotonic regression of "the row has this class" on the model's probability is run twice: with
the new row added as a no, which gives p0, and as a yes, which gives p1. One of the two is perfectly
calibrated. They are merged into p1 / (1 - p0 + p1), which has the least worst-case regret in log loss.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from bqcp.conformal.outputs import Outputs

# Every calibration keeps its probabilities, so a large table is thinned to 4 MB. Its rows stay exchangeable.
KEPT_PROBABILITIES = 1 << 19
_FEWEST_ROWS_A_CLASS = 50  # below which a thinned table would give worse probabilities than the model's

Point = tuple[int, int]


@dataclass(frozen=True, eq=False)
class VennAbers:
    """The calibration rows' probabilities and targets. The regressions are run when first needed."""

    probabilities: np.ndarray  # (n, K)
    targets: np.ndarray  # (n,) columns, or the (n, K) table of a multilabel task

    @classmethod
    def of(cls, outputs: Outputs, y: np.ndarray) -> Self | None:
        """None if there are no probabilities, or too many to keep."""
        if outputs.probabilities is None:
            return None
        count, classes = outputs.probabilities.shape
        kept = min(count, KEPT_PROBABILITIES // classes)
        if kept < min(count, _FEWEST_ROWS_A_CLASS * classes):
            return None
        rows = np.sort(np.random.default_rng(0).choice(count, kept, replace=False))
        return cls(outputs.probabilities[rows], y[rows])

    def to_state(self) -> dict[str, Any]:
        return {"probabilities": self.probabilities, "targets": self.targets}

    def bounds(self, column: int, p: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(m,) p0 and p1 of one class, for new rows to which the model gives it these (m,) probabilities."""
        distinct, lows, highs = self._tables[column]
        return lows[np.searchsorted(distinct, p, side="right")], highs[np.searchsorted(distinct, p)]

    def predict(self, probabilities: np.ndarray) -> np.ndarray:
        """(m, K) calibrated probabilities: each class against the rest, then scaled to sum to 1."""
        merged = np.empty(probabilities.shape)
        for column, p in enumerate(probabilities.T):
            low, high = self.bounds(column, p)
            merged[:, column] = high / (1 - low + high)
        is_multilabel = self.targets.ndim == 2
        return merged if is_multilabel else merged / merged.sum(axis=1, keepdims=True)

    @cached_property
    def _tables(self) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """For each class, its d distinct probabilities, and p0 and p1 in each of the d + 1 gaps."""
        tables = []
        for column, p in enumerate(self.probabilities.T):
            is_class = self.targets[:, column] if self.targets.ndim == 2 else self.targets == column
            distinct, places, rows = np.unique(p, return_inverse=True, return_counts=True)
            hits = np.bincount(places[is_class], minlength=len(distinct))
            # Adding a no is adding a yes to the mirror image, in which the order and the labels are reversed.
            lows = 1 - _fits_with_a_yes(rows[::-1], (rows - hits)[::-1])[::-1]
            tables.append((distinct, lows, _fits_with_a_yes(rows, hits)))
        return tables


def _fits_with_a_yes(rows: np.ndarray, hits: np.ndarray) -> np.ndarray:
    """(d + 1,) the isotonic fit at one more row, labelled yes, in each gap between d groups of rows.

    The fit is a slope of the lower convex hull of the cumulative counts. The new row moves the points on its
    left by (-1, -1), so the slope is that of the bridge between those and the unmoved points on its right.
    As the row moves right, so do both ends of the bridge, and all the fits take linear time.
    """
    points = [(0, 0), *zip(np.cumsum(rows).tolist(), np.cumsum(hits).tolist(), strict=True)]
    hull: list[Point] = []  # from right to left
    for point in reversed(points):
        _drop_hidden(hull, point)
        hull.append(point)
    fits, left = np.empty(len(points)), (-1, -1)
    for gap, (x, y) in enumerate(points):
        if _turn(left, hull[-1], (x - 1, y - 1)) < 0:
            left = (x - 1, y - 1)
        _drop_hidden(hull, left)
        fits[gap] = (hull[-1][1] - left[1]) / (hull[-1][0] - left[0])
    return fits


def _drop_hidden(hull: list[Point], point: Point) -> None:
    """Remove the corners that are no longer on the lower hull once it starts at a point on their left."""
    while len(hull) > 1 and _turn(point, hull[-1], hull[-2]) <= 0:
        hull.pop()


def _turn(a: Point, b: Point, c: Point) -> int:
    """Positive if c lies above the line from a to b, and negative if below."""
    return (b[0] - a[0]) * (c[1] - a[1]) - (b[1] - a[1]) * (c[0] - a[0])
