"""The search for a slab of feature space, low <= direction . x <= high, that sets cover badly."""

import numpy as np
import pandas as pd
from scipy import sparse

from bqcp.conformal.labels import factorize
from bqcp.limits import check_limit
from bqcp.tables.containers import TableLike, as_frame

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
