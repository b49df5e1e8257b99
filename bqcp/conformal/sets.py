"""Prediction sets for many rows: unions of intervals, or subsets of the classes."""

import operator
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from bqcp.conformal import plots
from bqcp.conformal.labels import factorize, positions
from bqcp.conformal.targets import check_targets, label_table

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class IntervalSets:
    """A union of closed intervals for each row. `sets[i]` is a list of (low, high) pairs, in order.

    Built from (m, 2) bounds, ordered by row and then by position, and the (m,) row that each belongs to
    among `count` rows. Without `rows`, there is one interval a row. A crossed interval is no interval.
    """

    def __init__(self, bounds: np.ndarray, rows: np.ndarray | None = None, count: int = 0) -> None:
        self._count = len(bounds) if rows is None else count
        proper = bounds[:, 0] <= bounds[:, 1]
        if not proper.all():
            bounds, rows = bounds[proper], np.flatnonzero(proper) if rows is None else rows[proper]
        self._bounds, self._owners = bounds, rows

    @cached_property
    def _rows(self) -> np.ndarray:
        return np.arange(self._count) if self._owners is None else self._owners

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.searchsorted(self._rows, np.arange(self._count + 1))

    @cached_property
    def size(self) -> np.ndarray:
        """(n,) total lengths."""
        lengths = self._bounds[:, 1] - self._bounds[:, 0]
        return (
            lengths if self._owners is None else np.bincount(self._rows, lengths, self._count).astype(float)
        )

    @property
    def empty(self) -> np.ndarray:
        """(n,) whether each set holds nothing. A single point has size 0 but is not empty."""
        return np.diff(self._starts) == 0

    def contains(self, y: Any) -> np.ndarray:
        """(n,) whether each row's set holds its target."""
        y = _one_a_row(check_targets(y, "regression"), len(self))
        values = y if self._owners is None else y[self._rows]
        inside = (self._bounds[:, 0] <= values) & (values <= self._bounds[:, 1])
        return inside if self._owners is None else np.bincount(self._rows[inside], minlength=len(self)) > 0

    def hull(self) -> np.ndarray:
        """(n, 2) lowest and highest points; NaN for an empty set."""
        if self._owners is None:
            return self._bounds.copy(order="K")
        hull, held = np.full((len(self), 2), np.nan), ~self.empty
        hull[held, 0] = self._bounds[self._starts[:-1][held], 0]
        hull[held, 1] = self._bounds[self._starts[1:][held] - 1, 1]
        return hull

    def plot(self, ax: "Axes | None" = None, *, x: Any = None, y: Any = None) -> "Figure":
        """Each set as bars, against the feature `x` if given, with the targets `y` if given."""
        return plots.interval_sets(self, ax, x, y)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[list[tuple[float, float]]]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, rows: Any) -> Any:
        """One row's intervals, or the sets of several rows."""
        if _is_one(rows):
            row = range(len(self))[operator.index(rows)]
            return [tuple(pair) for pair in self._bounds[self._starts[row] : self._starts[row + 1]].tolist()]
        chosen = np.arange(len(self))[rows]
        counts = np.diff(self._starts)[chosen]
        owners = np.repeat(np.arange(len(chosen)), counts)
        shifts = self._starts[chosen] - (np.cumsum(counts) - counts)
        return IntervalSets(self._bounds[np.arange(len(owners)) + shifts[owners]], owners, len(chosen))

    def __repr__(self) -> str:
        return _describe(self)


class LabelSets:
    """A subset of the classes for each row. `sets[i]` is a list of labels, in the order of `classes`.

    Attributes:
        mask: (n, K) whether each class is in each row's set.
        classes: (K,) the label of each column.
    """

    def __init__(self, mask: np.ndarray, classes: np.ndarray, multilabel: bool = False) -> None:
        self.mask, self.classes, self._multilabel = mask, np.asarray(classes), multilabel

    @cached_property
    def size(self) -> np.ndarray:
        """(n,) numbers of labels."""
        return np.count_nonzero(self.mask, axis=1)

    @property
    def empty(self) -> np.ndarray:
        """(n,) whether each set holds nothing."""
        return self.size == 0

    def contains(self, y: Any) -> np.ndarray:
        """(n,) whether each row's set holds its label, or all its labels. An unknown label is in no set."""
        if self._multilabel:
            return ~(_one_a_row(label_table(y, self.classes), len(self)) & ~self.mask).any(axis=1)
        codes, labels = factorize("y", _one_a_row(check_targets(y, "classification"), len(self)))
        columns = positions(labels, self.classes)[codes]
        return self.mask[np.arange(len(self)), columns] & (columns >= 0)

    def plot(self, ax: "Axes | None" = None, *, y: Any = None) -> "Figure":
        """Which classes are in which sets, with the true labels `y` if given."""
        return plots.label_sets(self, ax, y)

    def __len__(self) -> int:
        return len(self.mask)

    def __iter__(self) -> Iterator[list]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, rows: Any) -> Any:
        """One row's labels, or the sets of several rows."""
        if _is_one(rows):
            return self.classes[self.mask[operator.index(rows)]].tolist()
        return LabelSets(self.mask[rows], self.classes, self._multilabel)

    def __repr__(self) -> str:
        return _describe(self)


Sets = IntervalSets | LabelSets


def join_intervals(parts: Sequence[IntervalSets]) -> IntervalSets:
    """The rows of several interval sets, in order."""
    starts = np.cumsum([0, *map(len, parts)])
    bounds = np.concatenate([np.empty((0, 2)), *(part._bounds for part in parts)])
    rows = [part._rows + start for part, start in zip(parts, starts, strict=False)]
    return IntervalSets(bounds, np.concatenate([np.empty(0, np.intp), *rows]), int(starts[-1]))


def fill_empty(sets: Sets, rows: np.ndarray, targets: np.ndarray) -> Sets:
    """The same sets, with one point or the column of one class put into each of these empty rows."""
    if isinstance(sets, LabelSets):
        mask = sets.mask.copy()
        mask[rows, targets] = True
        return LabelSets(mask, sets.classes, sets._multilabel)
    places = sets._starts[rows]
    bounds = np.insert(sets._bounds, places, targets[:, None], axis=0)
    return IntervalSets(bounds, np.insert(sets._rows, places, rows), len(sets))


def _is_one(rows: Any) -> bool:
    return not isinstance(rows, slice) and np.ndim(rows) == 0


def _one_a_row(y: np.ndarray, rows: int) -> np.ndarray:
    if len(y) != rows:
        raise ValueError(f"there are {rows:,} sets but y has {len(y):,} rows")
    return y


def _describe(sets: Sets) -> str:
    size = f", mean size {sets.size.mean():.4g}" if len(sets) else ""
    return f"<{type(sets).__name__}: {len(sets):,} rows{size}>"
