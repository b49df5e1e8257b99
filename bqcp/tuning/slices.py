"""Slices: named parts of the rows, which may overlap, and in which coverage is watched.

A slice has no threshold of its own, so new rows need not say which slices they are in. Unless the user gives
some, they are found on held-out tuning rows. Tuning for mean size moves misses to the rows with wide sets,
and a model has rows that it covers badly from the start. So slices are the fifths of rows with the smallest
and the largest sets, and the leaves of two small trees over the features: one predicts a row's set size, and
the other its score.
"""

import copy
import math
import warnings
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from decimal import ROUND_CEILING, Context
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats
from sklearn.tree import DecisionTreeRegressor

from bqcp.checks import name_rows
from bqcp.conformal.diagnostics import read_features
from bqcp.conformal.nested import Score
from bqcp.conformal.outputs import Outputs
from bqcp.limits import check_limit
from bqcp.tables.containers import TableLike, as_frame, column_names
from bqcp.tables.labels import as_labels, factorize, name_labels
from bqcp.tuning.objective import Objective

SlicesLike = Mapping[Hashable, ArrayLike] | ArrayLike | None

SLACK = 0.01  # Worst slices whose coverages are this close count as equal.
_NOTABLE_FALL = 0.03
_FEWEST_WATCHED_ROWS = 20  # In a smaller slice, a floor would chase single rows.
_SMALLEST_SHARE, _FEWEST_ROWS = 0.1, 50  # of a slice that is found
_LEAVES = 5
_MOST_COLUMNS = 200  # A wider table holds pixels, words or embeddings, whose ranges tell a reader nothing.
# Among many splits of pure noise, some leaf is covered badly. This is the chance that a tree makes one.
_FALSE_SPLIT_RATE, _CUTS_PER_FEATURE = 0.05, 20


def check_slices(slices: SlicesLike, count: int) -> pd.DataFrame | None:
    """The user's slices as an (n, J) frame of booleans, with a column for each name."""
    if slices is None:
        return None
    if isinstance(slices, str) or callable(slices):
        raise TypeError(
            "slices must be a label for each row, such as X['region'], or a dict from a name to True or "
            f"False for each row; got {slices!r}"
        )
    shape: tuple[int, ...] = getattr(slices, "shape", ())
    if isinstance(slices, Mapping) or (len(shape) == 2 and (shape[1] > 1 or column_names(slices))):
        named = list((slices if isinstance(slices, Mapping) else as_frame(slices)).items())
        check_limit("slices", len(named))
        masks = {str(name): _check_mask(str(name), column, count) for name, column in named}
    else:
        codes, named = factorize("slices", slices, count)
        check_limit("slices", len(named))
        masks = {str(label): codes == code for code, label in enumerate(named)}
    if not masks:
        raise ValueError("slices names no slice; leave it out to have slices found on the tuning rows")
    if len(masks) < len(named):
        raise ValueError("two slices have the same name when written as text")
    return pd.DataFrame(masks)


def _check_mask(name: str, values: ArrayLike, count: int) -> np.ndarray:
    mask = pd.Series(as_labels(f"the slice {name!r}", values, count))
    if not (is_boolean := mask.isin([True, False, 0, 1]).to_numpy()).all():
        raise ValueError(
            f"the slice {name!r} must be True or False in every row, but is not in {name_rows(~is_boolean)}; "
            f"for a slice of each label, give that column alone, as in slices=X[{name!r}]"
        )
    if not mask.any():
        raise ValueError(f"the slice {name!r} has no rows")
    return mask.to_numpy(bool)


@dataclass(frozen=True)
class Range:
    """The values of one feature that are above `low` and at most `high`. A missing value is in no range."""

    feature: str
    low: float = -math.inf
    high: float = math.inf
    is_category: bool = False  # The feature is then named "column=label", and is 0 or 1.

    def contains(self, values: np.ndarray) -> np.ndarray:
        return (self.low < values) & (values <= self.high)

    def __str__(self) -> str:
        if self.is_category:
            return self.feature if self.high == math.inf else f"not {self.feature}"
        ends = [f"above {self.low:.15g}"] * (self.low > -math.inf)
        ends += [f"up to {self.high:.15g}"] * (self.high < math.inf)
        return f"{self.feature} {' and '.join(ends)}"


@dataclass(frozen=True)
class SliceRules:
    """Says which slices some rows are in. The user's slices come with the rows, and need no rule."""

    by_features: dict[str, list[Range]] = field(default_factory=dict)
    by_size: dict[str, Range] = field(default_factory=dict)  # of the sets that this score and thresholds give
    score: Score | None = None
    thresholds: dict = field(default_factory=dict)

    def masks(self, objective: Objective) -> dict[str, np.ndarray]:
        """For each slice that has any of the objective's rows, (n,) whether each row is in it."""
        given = objective.rows.slices
        masks = {} if given is None else {name: column.to_numpy() for name, column in given.items()}
        if self.by_size and self.score is not None:
            thresholds = [self.thresholds.get(label, np.inf) for label in objective.labels or [None]]
            sizes = _sizes(objective, self.score, np.array(thresholds))
            masks |= {name: limits.contains(sizes) for name, limits in self.by_size.items()}
        features, absent = _features(objective) if self.by_features else {}, np.zeros(len(objective.rows))
        for name, ranges in self.by_features.items():
            masks[name] = np.all([own.contains(features.get(own.feature, absent)) for own in ranges], axis=0)
        return {name: mask for name, mask in masks.items() if objective.weights[mask].any()}


class SlicedObjective(Objective):
    """An objective that knows the slices of its rows. Its sizes are those of sets that meet the floor.

    Coverage only grows with the threshold, so each trial solves for the least one that meets the floor in
    every slice. The correction gets it as a raised confidence, which means the same for the final model as
    for those of the folds. The floor "untuned" raises nothing: it only passes over knobs that do harm.
    """

    def __init__(self, objective: Objective, default: Score, rules: SliceRules | None = None) -> None:
        vars(self).update(vars(objective))
        self.rules = rules or _find_slices(objective, default)
        masks = self.rules.masks(objective).items()
        self.masks = {name: mask for name, mask in masks if mask.sum() >= _FEWEST_WATCHED_ROWS}
        self._untuned = objective, default

    def with_outputs(self, outputs: Outputs) -> Self:
        """The same rows and slices under other outputs."""
        other = copy.copy(self)
        vars(other).update(vars(self.on(replace(self.rows, outputs=outputs))))
        return other

    def expected_size(self, score: Score) -> float:
        raised = copy.copy(self)
        if (confidence := self.raised_confidence(score)) is not None:
            raised.guarantee = replace(self.guarantee, confidence=confidence, assurance=None)
        return Objective.expected_size(raised, score)

    def raised_confidence(self, score: Score) -> float | None:
        """The overall coverage at which every slice meets the floor; None if the guarantee's is enough."""
        # Past the second of these, the calibration rows would give an infinite threshold.
        needed = min(self._needed_coverage(score), 1 - 1 / self.calibration_count)
        return needed if needed and needed > 1 - self.risk_targets(score).max() else None

    def is_fair(self, score: Score) -> bool:
        """Whether the score meets the floor "untuned", if that was asked for."""
        if self.settings.min_slice_coverage != "untuned":
            return True
        return self._worst_coverage(self, score) >= self._worst_coverage(*self._untuned) - SLACK

    def warn_of_unwatched_slices(self) -> None:
        """Say so if the user's floor cannot be applied to a slice, or to any."""
        given = [] if self.rows.slices is None else self.rows.slices
        problem = "has no effect, since no slice of the tuning rows stands out; give slices"
        if small := [name for name in given if name not in self.masks]:
            few = f"fewer than {_FEWEST_WATCHED_ROWS} held-out tuning rows"
            problem = f"is not applied to slices with {few}: {name_labels(small)}"
        if self.settings.floor and (small or not self.masks):
            warnings.warn(f"min_slice_coverage {problem}", stacklevel=1)

    def notes(self, score: Score, is_held_back: bool) -> list[str]:
        """What the slices did to the choice of this score, and what it does to them."""
        notes, floor = [], self.settings.floor
        if (raised := self.raised_confidence(score)) is not None:
            notes.append(
                f"To bring every slice up to the floor, all sets were made larger: they aim to cover "
                f"{raised:.1%} of all rows. Giving the slices as by= may cost less."
            )
        if self._needed_coverage(score) > (highest := 1 - 1 / self.calibration_count):
            warnings.warn(
                f"min_slice_coverage={floor:g} may not be met: it takes sets that cover more than "
                f"{highest:.1%} of all rows, for which there are too few calibration rows; "
                "the guarantee still holds",
                stacklevel=1,
            )
        if is_held_back:
            notes.append(
                "Knobs with smaller sets were passed over, because they covered the worst slice less often "
                "than the defaults do. A number for min_slice_coverage may allow them."
            )
        if not floor and self.guarantee.loss is None and self.masks:
            before, after = self._worst_coverage(*self._untuned), self._worst_coverage(self, score)
            if after < before - _NOTABLE_FALL:
                notes.append(
                    f"On the tuning rows, the smaller sets took the worst slice from {before:.0%} to "
                    f'{after:.0%} coverage. min_slice_coverage="untuned" prevents that, as a floor does.'
                )
        return notes

    def _needed_coverage(self, score: Score) -> float:
        """0 if there is no floor to meet."""
        if not (floor := self.settings.floor) or not self.masks:
            return 0.0
        needed = max(
            np.quantile(ranks, floor, weights=weights, method="inverted_cdf")
            for ranks, weights in self._ranks_by_slice(self, score)
        )
        return float(needed) + 1 / len(self.rows)

    def _worst_coverage(self, objective: Objective, score: Score) -> float:
        """The lowest coverage of a slice when all rows together are covered as the guarantee asks."""
        level, by_slice = 1 - objective.risk_targets(score).max(), self._ranks_by_slice(objective, score)
        return min([level, *(np.average(ranks < level, weights=weights) for ranks, weights in by_slice)])

    def _ranks_by_slice(self, objective: Objective, score: Score) -> list[tuple[np.ndarray, np.ndarray]]:
        ranks, weights = objective.ranks(score), self.weights[self.entry_rows]
        masks = (mask[self.entry_rows] for mask in self.masks.values())
        return [(ranks[mask], weights[mask]) for mask in masks if mask.any()] or [(ranks, weights)]


def _find_slices(objective: Objective, default: Score) -> SliceRules:
    rows, entries = objective.rows, objective.entry_rows
    fewest = max(_FEWEST_ROWS, math.ceil(_SMALLEST_SHARE * len(rows)))
    if rows.slices is not None or len(rows) < 2 * fewest:
        return SliceRules()
    thresholds = objective.thresholds(default)
    sizes, features = _sizes(objective, default, thresholds), _features(objective)
    small, large = np.quantile(sizes, [0.2, 0.8], method="inverted_cdf").tolist()
    if np.sum(sizes > large) < fewest:  # as when many rows share the largest size
        large = math.nextafter(large, -math.inf)
    ends = {
        "rows with the smallest sets": Range("set size", high=small),
        "rows with the largest sets": Range("set size", low=large),
    }
    by_size = {
        name: end for name, end in ends.items() if fewest <= end.contains(sizes).sum() <= len(rows) - fewest
    }
    counts = np.maximum(np.bincount(entries, minlength=len(rows)), 1)
    ranks = np.bincount(entries, objective.ranks(default), len(rows)) / counts
    leaves = [leaf for target in (sizes, ranks) for leaf in _leaves(features, target, fewest)]
    by_label = dict(zip(objective.labels or [None], thresholds.tolist(), strict=True))
    return SliceRules({", ".join(map(str, leaf)): leaf for leaf in leaves}, by_size, default, by_label)


def _sizes(objective: Objective, score: Score, thresholds: np.ndarray) -> np.ndarray:
    """(n,) sizes to 10 binary digits, since equal widths differ by their rounding."""
    mantissa, exponent = np.frexp(objective.sets(score, thresholds).size.astype(float))
    return np.ldexp(np.round(mantissa * 2**10), exponent - 10)


def _features(objective: Objective) -> dict[str, np.ndarray]:
    """What a tree may split on: the columns of X, or the prediction where X is no table of features."""
    rows, prediction = objective.rows, objective.outputs.prediction
    columns = {} if objective.settings.candidates.model.is_precomputed else _columns(rows.X, len(rows))
    return columns if columns or prediction is None or prediction.ndim > 1 else {"prediction": prediction}


def _columns(X: TableLike, count: int) -> dict[str, np.ndarray]:
    """The numbers and categories of a table, by name. Text, images and wide tables have none."""
    if _width(X) > _MOST_COLUMNS:
        return {}
    try:
        frame = as_frame(X).infer_objects().select_dtypes(exclude=["datetime", "datetimetz", "timedelta"])
        values, names = read_features(frame.add_prefix("column " if column_names(X) is None else ""), count)
    except (TypeError, ValueError):  # The cells are the model's business, and may be anything.
        return {}
    columns = dict(zip(names, values.T, strict=True))
    # A missing number is in no range, and such rows are often the hardest.
    gaps = {f"{name}=missing": np.isnan(column) for name, column in columns.items()}
    return columns | {name: gap.astype(float) for name, gap in gaps.items() if gap.any()}


def _width(X: TableLike) -> float:
    """The number of columns, which is infinite for what is no table."""
    if (names := column_names(X)) is not None:
        return len(names)
    if isinstance(X, list | tuple):
        is_row = isinstance(X[0], list | tuple | np.ndarray)
        return len(X[0]) if is_row else 1 if np.isscalar(X[0]) else math.inf
    shape = getattr(X, "shape", ())
    return math.prod(shape[1:]) if len(shape) in (1, 2) else math.inf


def _leaves(features: dict[str, np.ndarray], target: np.ndarray, fewest: int) -> list[list[Range]]:
    """The leaves of a tree that predicts the rank of the (n,) target, if any split is more than noise."""
    features = {name: values for name, values in features.items() if not np.isnan(values).all()}
    ranks = stats.rankdata(target)
    if not features or not ranks.std():
        return []
    # The tree sees each value's place among the distinct ones, since it would round them to single precision.
    filled = (np.nan_to_num(values, nan=np.nanmedian(values)) for values in features.values())
    distinct, places = zip(*(np.unique(values, return_inverse=True) for values in filled), strict=True)
    least_gain = stats.chi2.isf(_FALSE_SPLIT_RATE / (_CUTS_PER_FEATURE * len(features)), 1) / len(ranks)
    fitted = DecisionTreeRegressor(
        max_leaf_nodes=_LEAVES, min_samples_leaf=fewest, min_impurity_decrease=least_gain, random_state=0
    ).fit(np.column_stack(places), ranks / ranks.std())
    tree, names = fitted.tree_, list(features)

    def below(node: int, ranges: dict[str, Range]) -> list[list[Range]]:
        if tree.children_left[node] < 0:
            return [list(ranges.values())] if ranges else []
        name, values = names[tree.feature[node]], distinct[tree.feature[node]]
        place = int(tree.threshold[node])
        cut = _round_cut(*values[place : place + 2].tolist())
        so_far = ranges.get(name, Range(name, is_category="=" in name and values.tolist() == [0, 1]))
        left = below(tree.children_left[node], ranges | {name: replace(so_far, high=cut)})
        return left + below(tree.children_right[node], ranges | {name: replace(so_far, low=cut)})

    return below(0, {})


def _round_cut(low: float, high: float) -> float:
    """The number of fewest digits from `low` to halfway to `high`, so that a short name can be exact."""
    rounded = (float(Context(digits, ROUND_CEILING).create_decimal(repr(low))) for digits in range(1, 16))
    return next((cut for cut in rounded if cut - low < high - cut), low)
