"""Slices: named parts of the rows, which may overlap, and in which coverage is watched.

They are the user's, or else they are found on the tuning rows. A slice has no threshold of its own, so new
rows need not say which slices they are in.
"""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bqcp.checks import name_rows
from bqcp.limits import check_limit
from bqcp.tables.containers import TableLike, as_frame, column_names
from bqcp.tables.labels import as_labels, factorize

SlicesLike = Mapping[Hashable, ArrayLike] | ArrayLike | None
Masks = dict[str, np.ndarray]  # for each slice's name, (n,) whether each row is in it


def check_slices(slices: SlicesLike, count: int) -> pd.DataFrame | None:
    """The user's slices as an (n, J) frame of booleans, with a column for each name."""
    if slices is None:
        return None
    if isinstance(slices, str) or callable(slices):
        raise TypeError(
            "slices must be a label for each row, such as X['region'], or a dict from a name to True or "
            f"False for each row; got {slices!r}"
        )
    if _is_table(slices):
        named = [(str(name), column) for name, column in _columns(slices)]
        check_limit("slices", len(named))
        masks = {name: _check_mask(name, column, count) for name, column in named}
    else:
        codes, named = factorize("slices", slices, count)
        check_limit("slices", len(named))
        masks = {str(label): codes == code for code, label in enumerate(named)}
    if not masks:
        raise ValueError("slices names no slice; leave it out to have slices found on the tuning rows")
    if len(masks) < len(named):
        raise ValueError("two slices have the same name when written as text")
    return pd.DataFrame(masks)


def masks_of(frame: pd.DataFrame | None) -> Masks:
    """The result of `check_slices`, or some rows of it, by name."""
    return {} if frame is None else {name: column.to_numpy() for name, column in frame.items()}


def _is_table(slices: TableLike) -> bool:
    shape: tuple[int, ...] = getattr(slices, "shape", ())
    has_columns = len(shape) == 2 and (shape[1] > 1 or column_names(slices) is not None)
    return isinstance(slices, Mapping) or has_columns


def _columns(slices: TableLike) -> list[tuple[Hashable, ArrayLike]]:
    return list((slices if isinstance(slices, Mapping) else as_frame(slices)).items())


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
