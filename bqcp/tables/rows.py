"""`Rows`: X, y and all else that has a value for each row, checked once and divided together."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from bqcp.checks import name_rows
from bqcp.limits import check_limit
from bqcp.tables.containers import TableLike, count_rows, take_rows
from bqcp.tables.labels import as_labels, factorize


@dataclass(frozen=True, eq=False)
class Rows:
    """n rows. `take` takes the same ones of every column, so a new column follows every split.

    A unit is what is exchangeable, and what no split divides: a cluster if there are any, or else a row.
    """

    X: TableLike  # in the container that it came in
    y: Any = None  # (n,) targets, or a frame if a row has several; None for new rows
    groups: np.ndarray | None = None
    clusters: np.ndarray | None = None  # integer codes
    weights: np.ndarray | None = None
    outputs: Any = None  # the `Outputs` of a frozen model, which is asked only once
    fit_params: dict[str, Any] | None = None  # those arguments of the model's `fit` that are columns
    schedule: np.ndarray | None = None  # (n, 2) for rows in time: when each is predicted, and labelled
    slices: pd.DataFrame | None = None  # the user's, as a column of booleans for each
    by_class: bool = False  # whether each row's group is its true class

    @classmethod
    def checked(
        cls, X: TableLike, y: Any = None, *, by: Any = None, clusters: Any = None, weights: Any = None
    ) -> Self:
        """The rows, if all these have one length. A `Task` checks the values of y and the weights first."""
        count = count_rows(X)
        check_limit("rows", count)
        if y is not None and count != len(y):
            raise ValueError(f"X has {count:,} rows but y has {len(y):,}")
        by_class = isinstance(by, str)
        return cls(
            X,
            y,
            groups=None if by is None or by_class else as_labels("by", by, count),
            clusters=None if clusters is None else _cluster_codes(clusters, count),
            weights=None if weights is None else as_labels("weights", weights, count),
            by_class=by_class,
        )

    def __len__(self) -> int:
        return count_rows(self.X) if self.y is None else len(self.y)

    @property
    def by(self) -> str | None:
        """What has a threshold of its own: each "group", each "class", or None."""
        return "class" if self.by_class else None if self.groups is None else "group"

    @property
    def targets(self) -> np.ndarray:
        """y as an array."""
        return np.asarray(self.y)

    @cached_property
    def units(self) -> np.ndarray:
        """(n,) the unit of each row, numbered from 0 without gaps."""
        if self.clusters is None:
            return np.arange(len(self))
        return np.unique(self.clusters, return_inverse=True)[1]

    @property
    def unit_count(self) -> int:
        return int(self.units.max(initial=-1)) + 1

    def importance(self) -> np.ndarray:
        """(n,) what each row counts for under the guarantee, which weighs every unit alike."""
        weights = np.ones(len(self)) if self.weights is None else self.weights
        return weights / np.bincount(self.units)[self.units]

    def take(self, rows: np.ndarray | slice) -> Self:
        """The rows at some positions, or under a mask."""
        columns = {field.name: getattr(self, field.name) for field in fields(self)}
        given = {name: column for name, column in columns.items() if not isinstance(column, bool | None)}
        return replace(self, **{name: take_rows(column, rows) for name, column in given.items()})

    def split(self, count: int, seed: int | list[int]) -> np.ndarray:
        """(n,) whether each row is among `count` units that are drawn uniformly."""
        return np.isin(self.units, np.random.default_rng(seed).permutation(self.unit_count)[:count])

    def scored(self, seed: int) -> np.ndarray:
        """The sorted positions of the rows that calibration scores: one of each unit."""
        return self.units if self.clusters is None else one_per_cluster(self.clusters, seed)


def one_per_cluster(clusters: Any, seed: int) -> np.ndarray:
    """Sorted positions of one row from each cluster, drawn uniformly."""
    codes = _cluster_codes(clusters)
    order = np.random.default_rng(seed).permutation(len(codes))
    return np.sort(order[np.unique(codes[order], return_index=True)[1]])


def _cluster_codes(clusters: Any, count: int | None = None) -> np.ndarray:
    codes, labels = factorize("clusters", clusters, count)
    if None in labels:
        raise ValueError(f"the cluster is missing in {name_rows(codes == labels.index(None))}")
    return codes
