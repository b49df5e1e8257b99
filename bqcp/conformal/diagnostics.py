"""How sets did on labelled rows that neither fitting nor calibration saw."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.special import bdtr, betaincinv

from bqcp.checks import check_count, check_probability
from bqcp.conformal import plots
from bqcp.conformal.sets import (
    IntervalSets,
    LabelSets,
    Sets,
    distances,
    false_negative_rates,
    multilabel_truth,
    true_columns,
)
from bqcp.conformal.targets import check_targets
from bqcp.limits import check_limit
from bqcp.tables.containers import TableLike, as_frame
from bqcp.tables.labels import factorize, plain, rows_by_code

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# The search for a slab of feature space, low <= direction . x <= high, that sets cover badly.

_SEARCH_ROWS = 5_000  # the most that the search looks at; all others measure the slab
_DIRECTIONS = 200  # single features that are tried, and as many random directions
_MOST_CATEGORIES = 30  # a column with more distinct texts is taken for free text
_SMALLEST_SHARE = 0.1  # of the rows, in a slab
_CUTS = 40  # quantiles along a direction at which a slab may end


def read_features(X: TableLike, rows: int) -> tuple[np.ndarray, list[str]]:
    """(n, d) floats, NaN where missing, and their names. Categories become 0/1; free text is left out."""
    if sparse.issparse(X):
        raise TypeError("X must be dense to search for a slab; pass a few of its columns, or an embedding")
    frame = as_frame(X).infer_objects()
    if len(frame) != rows:
        raise ValueError(f"there are {rows:,} sets but X has {len(frame):,} rows")
    check_limit("columns", frame.shape[1])
    columns = []
    for name, column in frame.items():
        if column.dtype.kind in "mM":
            days = (column - column.min()) / pd.Timedelta(days=1)
            columns.append((str(name), days.to_numpy(float, na_value=np.nan)))
        elif pd.api.types.is_numeric_dtype(column):
            columns.append((str(name), column.to_numpy(float, na_value=np.nan)))
        elif column.nunique() <= _MOST_CATEGORIES:
            codes, labels = factorize("X", column)
            columns += [(f"{name}={label}", codes == code) for code, label in enumerate(labels)]
    if not columns:
        raise ValueError("X has no column of numbers, dates or categories to search for a slab")
    features = np.column_stack([values for _, values in columns]).astype(np.float64, copy=False)
    features[np.isinf(features)] = np.nan
    return features, [name for name, _ in columns]


def worst_slab(
    features: np.ndarray, covered: np.ndarray, seed: int
) -> tuple[np.ndarray, tuple[float, float], np.ndarray]:
    """A (d,) direction, its bounds, and the rows in that slab which the search did not see.

    The search sees at most half the rows. Coverage on those would be low by selection alone.
    """
    rng = np.random.default_rng(seed)
    search, held_out = np.split(rng.permutation(len(covered)), [min(len(covered) // 2, _SEARCH_ROWS)])
    seen = np.ma.masked_invalid(features[search])
    centre, spread = seen.mean(axis=0).filled(0), seen.std(axis=0).filled(0)
    spread[spread <= 1e-12 * np.abs(centre)] = np.inf
    spread[spread == 0] = np.inf
    standard = ((seen - centre) / spread).filled(0)

    misses = 1.0 - covered[search]
    trend = standard.T @ (misses - misses.mean())
    strongest = np.argsort(-np.abs(trend))[:_DIRECTIONS]
    axes = (strongest[:, None] == np.arange(len(trend))).astype(float)
    random = rng.standard_normal((_DIRECTIONS if len(trend) > 1 else 0, len(trend)))
    directions = np.vstack([axes, trend, random])
    found = [_worst_range(standard @ direction, misses) for direction in directions]
    best = min(range(len(found)), key=lambda index: found[index][0])

    direction = directions[best] / spread
    length = np.linalg.norm(direction) or 1.0
    low, high = ((bound + direction @ centre) / length for bound in found[best][1:])
    position = np.where(np.isnan(features[held_out]), centre, features[held_out]) @ (direction / length)
    return direction / length, (float(low), float(high)), held_out[(low <= position) & (position <= high)]


def _worst_range(position: np.ndarray, misses: np.ndarray) -> tuple[float, float, float]:
    """The range whose coverage is most surely low: that upper bound on its coverage, and its two ends."""
    order = np.argsort(position)
    ordered, n = position[order], len(position)
    cuts = np.unique(
        np.searchsorted(ordered, ordered[np.linspace(0, n - 1, _CUTS).astype(int)], side="right")
    )
    cuts = np.union1d(cuts, [0, n])
    ends = np.concatenate([[-np.inf], (ordered[:-1] + ordered[1:]) / 2, [np.inf]])[cuts]
    missed = np.concatenate([[0], np.cumsum(misses[order])])[cuts]
    start, stop = np.nonzero(cuts - cuts[:, None] >= _SMALLEST_SHARE * n)
    counts = cuts[stop] - cuts[start]
    bound = 1 - (missed[stop] - missed[start]) / counts + 2 * misses.std() / np.sqrt(counts)
    worst = bound.argmin()
    return bound[worst], ends[start[worst]], ends[stop[worst]]


_SIZE_BINS = 5
_SLAB_ROWS = 40  # half find the slab, and half measure it
_PRINTED_GROUPS = 20
_CLASS_SHORTFALL = 0.1  # classes always differ a little; a note is for one this far below the confidence
_CLASS_TEST_LEVEL = 0.05


@dataclass(frozen=True)
class Coverage:
    """The share of some rows that were covered, with its exact 95% interval."""

    rows: int
    coverage: float
    interval: tuple[float, float]
    mean_size: float


@dataclass(frozen=True)
class Slab(Coverage):
    """Coverage where the features, weighted by `direction` and summed, lie within `bounds`."""

    direction: dict[str, float]
    bounds: tuple[float, float]


@dataclass(frozen=True, repr=False)
class Diagnostics(Coverage):
    """Coverage over all rows and in parts of them. What was not asked for, or does not apply, is None."""

    confidence: float
    median_size: float
    empty_share: float
    interval_score: float | None
    false_negative_rate: float | None
    by_size: dict[str, Coverage]
    by_group: dict[Any, Coverage] | None
    worst_slab: Slab | None
    _class_note: str | None = None

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """Draw each coverage with its interval against the confidence, and beside it each mean size.

        Args:
            ax: where to draw the coverages alone; a new figure with both panels by default.

        Returns:
            The figure.

        Example:
            >>> figure = diagnose(IntervalSets(np.array([[0.0, 2.0]] * 4)), [1, 1, 1, 3]).plot()
        """
        return plots.diagnostics(self, self._parts(), ax)

    def _parts(self) -> list[tuple[str, Coverage]]:
        """Everything to show, by name. Of many groups, those that are most surely short."""
        groups = list((self.by_group or {}).items())
        if len(groups) > _PRINTED_GROUPS:
            groups = sorted(groups, key=lambda item: item[1].interval[1])[:_PRINTED_GROUPS]
        return [
            ("all rows", self),
            *((f"group {label}", part) for label, part in groups),
            *((f"size {label}", part) for label, part in self.by_size.items()),
            *([("worst slab", self.worst_slab)] if self.worst_slab else []),
        ]

    def __repr__(self) -> str:
        parts = [
            (ascii(name)[1:-1] if not name.isprintable() else name, part) for name, part in self._parts()
        ]
        width = max(len(name) for name, _ in parts)
        lines = [f"{'':{width}}       rows  coverage    95% interval  mean size"]
        for name, part in parts:
            low, high = part.interval
            flag = f"  below {self.confidence:g}" * (high < self.confidence)
            numbers = f"{part.rows:9,}  {part.coverage:8.3f}  {low:.3f} to {high:.3f}  {part.mean_size:9.4g}"
            lines.append(f"{name:{width}}  {numbers}{flag}")
        if len(self.by_group or ()) > _PRINTED_GROUPS:
            lines.append(f"shown: the {_PRINTED_GROUPS} worst of {len(self.by_group or ()):,} groups")
        totals = {
            "median size": self.median_size,
            "share of empty sets": self.empty_share,
            "interval score": self.interval_score,
            "false-negative rate": self.false_negative_rate,
        }
        lines.append(", ".join(f"{name} {value:.4g}" for name, value in totals.items() if value is not None))
        lines += [self._class_note] if self._class_note else []
        return "\n".join(lines)


def diagnose(
    sets: Sets,
    y: ArrayLike,
    *,
    by: ArrayLike | str | None = None,
    X: TableLike = None,
    confidence: float = 0.9,
    seed: int = 0,
) -> Diagnostics:
    """Measure the coverage and size of sets.

    Args:
        sets: what `predict_set` gave for n rows.
        y: their targets.
        by: (n,) groups to measure apart, or "class" for each true class.
        X: (n, d) features, to search for the slab with the worst coverage.
        confidence: the coverage that was asked for; it also sets the interval score's penalty.
        seed: for the slab's search.

    Returns:
        `Diagnostics`, which print as a table, with a note if some class is covered badly.

    Example:
        >>> from bqcp import ConformalRegressor
        >>> predictor = ConformalRegressor("precomputed").conformalize([0] * 9, range(1, 10))
        >>> diagnose(predictor.predict_set([0, 0, 0, 0]), [1, -5, 8, 12]).coverage
        0.75
    """
    if not isinstance(sets, Sets):
        raise TypeError(f"sets must be a result of predict_set, got {type(sets).__name__}")
    confidence, seed = check_probability("confidence", confidence), check_count("seed", seed, 0)
    covered, size = sets.contains(y), sets.size.astype(np.float64)
    if not len(sets):
        raise ValueError("there are no sets to diagnose")
    truth, missed_share, class_note = multilabel_truth(sets, y), None, None
    if isinstance(sets, LabelSets) and truth is not None:
        missed_share = float(false_negative_rates(sets, truth).mean())
    elif isinstance(sets, LabelSets):
        class_note = note_on_classes(sets.classes, true_columns(sets, y), covered, confidence)
    return Diagnostics(
        **vars(_measure(covered, size)),
        confidence=confidence,
        median_size=float(np.median(size)),
        empty_share=float(sets.empty.mean()),
        interval_score=_interval_score(sets, y, confidence) if isinstance(sets, IntervalSets) else None,
        false_negative_rate=missed_share,
        by_size=_by_size(covered, size),
        by_group=None if by is None else _by_group(sets, y, truth, by, covered),
        worst_slab=None if X is None else _slab(X, covered, size, seed),
        _class_note=class_note,
    )


def note_on_classes(
    classes: np.ndarray, columns: np.ndarray, covered: np.ndarray, confidence: float
) -> str | None:
    """A sentence on the classes that are covered far less often than asked, and not by chance; or None.

    `columns` holds each row's true column, which is -1 for a label that is not among the classes.
    """
    known = columns >= 0
    rows = np.bincount(columns[known], minlength=len(classes))
    hits = np.bincount(columns[known & covered], minlength=len(classes))
    coverage = hits / np.maximum(rows, 1)
    # A binomial test of each class that has rows, with Bonferroni's correction.
    is_sure = bdtr(hits, rows, confidence) * np.count_nonzero(rows) < _CLASS_TEST_LEVEL
    short = np.flatnonzero((rows > 0) & is_sure & (coverage < confidence - _CLASS_SHORTFALL))
    if not len(short):
        return None
    worst = short[coverage[short].argmin()]
    others = f" (one of {len(short):,} classes that fall short)" * (len(short) > 1)
    return (
        f"class {plain(classes[worst])!r} is covered in {coverage[worst]:.0%} of its {rows[worst]:,} rows"
        f'{others}; the guarantee is an average over classes, and by="class" gives it to each'
    )


def coverage_interval(hits: float, rows: float, tail: float = 0.025) -> tuple[float, float]:
    """Clopper and Pearson's interval for a share, each of whose ends is wrong with probability `tail`."""
    low = betaincinv(hits, rows - hits + 1, tail) if hits else 0.0
    high = betaincinv(hits + 1, rows - hits, 1 - tail) if hits < rows else 1.0
    return float(low), float(high)


def _measure(covered: np.ndarray, size: np.ndarray) -> Coverage:
    n, hits = len(covered), int(covered.sum())
    if not n:
        return Coverage(0, np.nan, (0.0, 1.0), np.nan)
    return Coverage(n, hits / n, coverage_interval(hits, n), float(size.mean()))


def _by_group(sets: Sets, y: ArrayLike, truth: np.ndarray | None, by: ArrayLike, covered: np.ndarray) -> dict:
    if isinstance(by, str):
        if by != "class" or not isinstance(sets, LabelSets):
            raise ValueError(f"by must hold one group a row, or be 'class' for sets of labels; got {by!r}")
        if truth is not None:
            columns = zip(sets.classes, sets.mask.T, truth.T, strict=True)
            return {plain(label): _measure(held[true], sets.size[true]) for label, held, true in columns}
        by = y
    codes, labels = factorize("by", by, len(sets))
    check_limit("groups", len(labels))
    members = zip(labels, rows_by_code(codes, len(labels)), strict=True)
    return {label: _measure(covered[rows], sets.size[rows]) for label, rows in members}


def _by_size(covered: np.ndarray, size: np.ndarray) -> dict[str, Coverage]:
    """A bin for each size if there are few, and otherwise bins of about equal counts."""
    # Equal widths differ in their last bits, in a way that says nothing about the set.
    mantissa, exponent = np.frexp(size)
    rounded = np.ldexp(np.round(mantissa, 5), exponent)
    tops = np.unique(rounded)
    if len(tops) > _SIZE_BINS + 1:
        tops = np.unique(np.quantile(rounded, np.linspace(0, 1, _SIZE_BINS + 1)[1:], method="lower"))
        tops = np.union1d(tops, rounded[rounded == 0][:1])
    bins: dict[str, np.ndarray] = {}
    for rows in rows_by_code(np.digitize(rounded, tops, right=True), len(tops)):
        name = " to ".join(dict.fromkeys(f"{end:.4g}" for end in (size[rows].min(), size[rows].max())))
        bins[name] = np.append(bins[name], rows) if name in bins else rows
    return {name: _measure(covered[rows], size[rows]) for name, rows in bins.items()}


def _interval_score(sets: IntervalSets, y: ArrayLike, confidence: float) -> float:
    """Winkler's score, with the distance to the nearest interval. Empty sets have none and are left out."""
    held = ~sets.empty
    if not held.any():
        return np.nan
    distance = distances(sets, check_targets(y, "regression"))
    return float((sets.size[held] + 2 / (1 - confidence) * distance).mean())


def _slab(X: TableLike, covered: np.ndarray, size: np.ndarray, seed: int) -> Slab:
    if len(covered) < _SLAB_ROWS:
        raise ValueError(f"the search for a slab needs at least {_SLAB_ROWS} rows, got {len(covered)}")
    features, names = read_features(X, len(covered))
    direction, bounds, rows = worst_slab(features, covered, seed)
    weights = {name: weight for name, weight in zip(names, direction.tolist(), strict=True) if weight}
    return Slab(**vars(_measure(covered[rows], size[rows])), direction=weights, bounds=bounds)
