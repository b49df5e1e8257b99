"""Find slices on held-out tuning rows, as rules that can be read, and applied to other rows.

Tuning for mean size moves misses to the rows with wide sets. A model also has rows that it covers badly from
the start. So slices are the fifths of rows with the smallest and the largest sets, and the leaves of two
small trees over the features: one predicts a row's set size, and the other its score.
"""

import math
from dataclasses import dataclass, replace
from decimal import ROUND_CEILING, Context

import numpy as np
from scipy import stats
from sklearn.tree import DecisionTreeRegressor

from bqcp.conformal.diagnostics import read_features
from bqcp.conformal.nested import Score
from bqcp.tables.containers import TableLike, as_frame, column_names
from bqcp.tables.rows import Rows
from bqcp.tuning.objective import Objective
from bqcp.tuning.slices import Masks, Range, masks_of

_SMALLEST_SHARE, _FEWEST_ROWS = 0.1, 50  # of a slice that is found
_LEAVES = 5
_MOST_COLUMNS = 200  # A wider table holds pixels, words or embeddings, whose ranges tell a reader nothing.
# Among many splits of pure noise, some leaf is covered badly. This is the chance that a tree makes one.
_FALSE_SPLIT_RATE, _CUTS_PER_FEATURE = 0.05, 20
_SIZE = "set size"


@dataclass(frozen=True)
class SliceRules:
    """Says which slices some rows are in. The user's slices come with the rows, and need no rule.

    Attributes:
        score, thresholds: the default score and its searched thresholds, which give the untuned sets.
        by_size, by_features: each slice by name, as a range of the untuned size or as ranges of features.
    """

    score: Score
    thresholds: dict
    by_size: dict[str, Range]
    by_features: dict[str, list[Range]]

    def masks(self, rows: Rows, objective: Objective) -> Masks:
        """The slices that have any of the rows. `objective` holds the model's outputs for the same rows."""
        masks = masks_of(rows.slices)
        if self.by_size:
            thresholds = np.array(
                [self.thresholds.get(label, np.inf) for label in objective.labels or [None]]
            )
            sizes = _sizes(objective, self.score, thresholds)
            masks |= {name: limits.contains(sizes) for name, limits in self.by_size.items()}
        features, absent = _features(rows, objective) if self.by_features else {}, np.zeros(len(rows))
        for name, ranges in self.by_features.items():
            masks[name] = np.all(
                [each.contains(features.get(each.feature, absent)) for each in ranges], axis=0
            )
        return {name: mask for name, mask in masks.items() if objective.sample.weights[mask].any()}


def find_slices(rows: Rows, objective: Objective, default: Score) -> SliceRules:
    """The rules for these tuning rows, whose held-out outputs are in `objective`."""
    fewest = max(_FEWEST_ROWS, math.ceil(_SMALLEST_SHARE * len(rows)))
    if rows.slices is not None or len(rows) < 2 * fewest:
        return SliceRules(default, {}, {}, {})
    thresholds = objective.thresholds(default)
    sizes, features = _sizes(objective, default, thresholds), _features(rows, objective)
    small, large = np.quantile(sizes, [0.2, 0.8], method="inverted_cdf").tolist()
    if np.sum(sizes > large) < fewest:  # as when many rows share the largest size
        large = math.nextafter(large, -math.inf)
    ends = {
        "rows with the smallest sets": Range(_SIZE, high=small),
        "rows with the largest sets": Range(_SIZE, low=large),
    }
    by_size = {
        name: end for name, end in ends.items() if fewest <= end.contains(sizes).sum() <= len(rows) - fewest
    }
    targets = (sizes, objective.ranks(default).mean(axis=0))
    leaves = [leaf for target in targets for leaf in _leaves(features, target, fewest)]
    by_label = dict(zip(objective.labels or [None], thresholds.tolist(), strict=True))
    return SliceRules(default, by_label, by_size, {", ".join(map(str, leaf)): leaf for leaf in leaves})


def _sizes(objective: Objective, score: Score, thresholds: np.ndarray) -> np.ndarray:
    """(n,) sizes to 10 binary digits, since equal widths differ by their rounding."""
    mantissa, exponent = np.frexp(objective.sets(score, thresholds).size.astype(float))
    return np.ldexp(np.round(mantissa * 2**10), exponent - 10)


def _features(rows: Rows, objective: Objective) -> dict[str, np.ndarray]:
    """What a tree may split on: the columns of X, or the prediction where X is no table of features."""
    is_precomputed = objective.settings.candidates.model.is_precomputed
    columns, prediction = (
        {} if is_precomputed else _columns(rows.X, len(rows)),
        objective.sample.outputs.prediction,
    )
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
