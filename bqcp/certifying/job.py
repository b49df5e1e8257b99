"""The checked arguments of `certify`."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from numbers import Number
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from torch.utils.data import DataLoader, IterableDataset

from bqcp.checks import check_count, check_probability
from bqcp.limits import check_limit
from bqcp.search.space import Codes, Dimension, Space
from bqcp.search.trials import as_numbers
from bqcp.storage.fingerprint import fingerprint
from bqcp.tables.containers import TableLike, count_rows, take_rows

Pipeline = Callable[[TableLike, dict[str, Any]], tuple[ArrayLike, ArrayLike]]


@dataclass(frozen=True, eq=False)
class CertifyJob:
    """What is to be certified, and with what. `max_risk` has shape () or (risks,)."""

    pipeline: Pipeline
    rows: TableLike
    row_count: int
    space: Space
    max_risk: np.ndarray
    budget: int
    assurance: float
    start: Codes | None
    seed: int

    @classmethod
    def checked(
        cls,
        pipeline: Pipeline,
        rows: TableLike,
        space: Mapping[str, Dimension],
        max_risk: ArrayLike,
        budget: int,
        assurance: float,
        start: Mapping[str, Any] | None,
        seed: int,
    ) -> Self:
        if not callable(pipeline):
            raise TypeError(f"pipeline must be a function of some rows and params, got {pipeline!r}")
        limits, knobs = as_numbers("max_risk", max_risk), Space(space)
        check_limit("risks", limits.size)
        for limit in limits.ravel().tolist():
            check_probability("max_risk", limit)
        return cls(
            pipeline,
            rows,
            _check_rows(rows),
            knobs,
            limits,
            check_count("budget", budget),
            check_probability("assurance", assurance),
            None if start is None else knobs.encode(start, "start"),
            check_count("seed", seed, minimum=0),
        )

    @cached_property
    def order(self) -> np.ndarray:
        """The rows, shuffled. Stored calls point into this, and only RandomState is fixed across versions."""
        return np.random.RandomState(np.random.PCG64(self.seed)).permutation(self.row_count)

    def take(self, start: int, stop: int) -> TableLike:
        """A stretch of the shuffled rows, in a container of the user's kind."""
        return take_rows(self.rows, self.order[start:stop].copy())

    def limits(self, risks: int) -> np.ndarray:
        """(risks,) the limit on each."""
        return np.broadcast_to(self.max_risk, risks)

    def as_risk(self, values: np.ndarray) -> float | np.ndarray:
        """(risks,) values for the user: a plain number if there is one risk, and no list of limits."""
        return float(values[0]) if len(values) == 1 and self.max_risk.ndim == 0 else values

    def identity(self) -> dict[str, object]:
        """What must stay the same for stored calls to be used, apart from the pipeline."""
        return {
            "rows": {"count": self.row_count, "hash": fingerprint(self.rows)},
            "space": self.space.identity(),
            "max_risk": self.max_risk.tolist(),
            "budget": self.budget,
            "assurance": self.assurance,
            "start": None if self.start is None else list(map(str, self.start)),
            "seed": self.seed,
        }

    def pipeline_hash(self) -> str:
        """A hash of the pipeline's code. An object counts by its class, as it may keep counters or caches."""
        code = self.pipeline.__func__ if inspect.ismethod(self.pipeline) else self.pipeline
        is_function = inspect.isfunction(code) or isinstance(code, partial)
        return fingerprint(code if is_function else type(code), follow_globals=True)


def _check_rows(rows: TableLike) -> int:
    """The number of rows."""
    if isinstance(rows, DataLoader | IterableDataset | set | str) or not (
        hasattr(rows, "__len__") and hasattr(rows, "__getitem__")
    ):
        raise TypeError(
            "rows must be an array, a DataFrame, a list or a torch Dataset, with a length and rows by "
            f"position; got {type(rows).__name__}"
        )
    if isinstance(rows, tuple) and len(rows) == 2 and all(hasattr(part, "shape") for part in rows):
        raise TypeError('rows must be one container; in place of (X, y), pass {"X": X, "y": y}')
    if isinstance(rows, Mapping) and any(isinstance(part, Mapping | str | Number) for part in rows.values()):
        raise TypeError("a dict must hold columns; for one with a row under each key, pass a list of them")
    if isinstance(rows, Mapping) and len(lengths := set(map(count_rows, rows.values()))) > 1:
        raise ValueError(f"the columns of rows must be equally long, got lengths {sorted(lengths)}")
    count = count_rows(rows)
    if count == 0:
        raise ValueError("there are no rows")
    check_limit("rows", count)
    return count
