"""The user's rows, and their split into calibration rows and folds."""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from bqcp.checks import check_count, check_probability, count_rows, name_rows, take_rows
from bqcp.conformal.calibration import Guarantee
from bqcp.conformal.labels import as_labels, factorize
from bqcp.conformal.targets import check_targets
from bqcp.conformal.threshold import check_weights, conformal_rank
from bqcp.limits import check_limit

FOLDS = 5
CALIBRATION = -1  # stands in place of a fold
_ENOUGH = 10_000  # calibration rows past which a marginal threshold barely moves
# The split needs a random stream of its own. On that of `default_rng(seed)`, it would undo a user's shuffle
# with the same seed, and calibrate on the first rows of their sorted table.
_STREAM = int.from_bytes(b"bqcp")


@dataclass(frozen=True)
class Rows:
    """Checked rows. X is in the container that it came in, and `clusters` holds integer codes."""

    X: Any
    y: Any
    groups: np.ndarray | None
    clusters: np.ndarray | None
    weights: np.ndarray | None

    @classmethod
    def check(cls, X: Any, y: Any, task: str, groups: Any, clusters: Any, weights: Any) -> "Rows":
        targets = check_targets(y, task)
        count = count_rows(X)
        if count != len(targets):
            raise ValueError(f"X has {count:,} rows but y has {len(targets):,}")
        if task == "multilabel":
            targets = pd.DataFrame(targets.astype(int), columns=getattr(y, "columns", None))
        elif task == "classification" and targets.dtype == object:  # such as the intervals of `pandas.cut`
            codes, labels = factorize("y", targets)
            targets = pd.Series(labels).to_numpy()[codes]
        if groups is not None:
            groups = as_labels("by", groups, count)
            check_limit("groups", len(pd.unique(groups)))
        if clusters is not None:
            clusters, names = factorize("clusters", clusters, count)
            if None in names:
                raise ValueError(f"the cluster is missing in {name_rows(clusters == names.index(None))}")
        weights = None if weights is None else check_weights("weights", weights, count)
        if weights is not None and not weights.any():
            raise ValueError("weights are all zero")
        return cls(X, targets, groups, clusters, weights)

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: np.ndarray) -> "Rows":
        return Rows(*(None if values is None else take_rows(values, rows) for values in vars(self).values()))

    @property
    def units(self) -> int:
        """How many exchangeable things these rows are: clusters if there are any, or else rows."""
        return len(self) if self.clusters is None else len(np.unique(self.clusters))

    def importance(self) -> np.ndarray:
        """(n,) what each row counts for under the guarantee, which weighs every cluster alike."""
        weights = np.ones(len(self)) if self.weights is None else self.weights
        return weights if self.clusters is None else weights / np.bincount(self.clusters)[self.clusters]


def check_table(X: Any) -> Any:
    """X in a form whose rows can be taken by position."""
    X = pd.DataFrame(X) if isinstance(X, dict) else X.tocsr() if sparse.issparse(X) else X
    if isinstance(X, str) or not (getattr(X, "shape", None) or hasattr(X, "__len__")):
        raise TypeError(f"X must be a table or a sequence of rows, got {type(X).__name__}")
    check_limit("rows", count_rows(X))
    return X


def calibration_count(
    units: int, size: Any, share: float, guarantee: Guarantee, needed: int, grouped: bool
) -> int:
    """How many rows or clusters to set aside. It depends on their number alone, never on their values."""
    if units < 3:
        raise ValueError(f"tune needs at least 3 rows or clusters, and in practice dozens; got {units}")
    if size is not None:
        if isinstance(size, Integral):
            count = check_count("calibration_size", size)
        else:
            count = math.ceil(check_probability("calibration_size", size) * units)
        if count > units - 2:
            raise ValueError(
                f"calibration_size={size} leaves fewer than 2 of {units:,} rows or clusters to tune on"
            )
        return count
    count = min(math.ceil(share * units), units if grouped else _ENOUGH, units - 2)
    if count < needed <= min(3 * units // 4, units - 2):
        return needed
    if guarantee.loss is not None:
        return count
    # The rank is rounded up, which costs size. A few rows more can make it come out even.
    nearby = range(count, min(count + min(count // 10, 100), units - 2) + 1)
    return min(nearby, key=lambda n: conformal_rank(n, guarantee.confidence, guarantee.assurance) / (n + 1))


def assign_folds(rows: Rows, calibration: int, seed: int) -> np.ndarray:
    """(n,) the fold of each row, or CALIBRATION. Uniform, unstratified, and whole clusters together."""
    place = np.random.default_rng([seed, _STREAM]).permutation(rows.units) - calibration
    folds = np.where(place < 0, CALIBRATION, place % FOLDS).astype(np.int8)
    return folds if rows.clusters is None else folds[rows.clusters]
