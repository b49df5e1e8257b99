"""Calls of the user's simulator: counted, checked, run on an executor, and traced to a row if they fail."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, as_completed
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from bqcp.checks import name_rows
from bqcp.models.precomputed import as_floats
from bqcp.models.simulators.draws import Draw, PosteriorDraws
from bqcp.models.simulators.store import SolveStore
from bqcp.models.simulators.usage import Usage
from bqcp.tables.containers import TableLike, count_rows, take_rows

Simulate = Callable[[Draw, TableLike], Any]
Task = tuple[int, np.ndarray]  # One call: the position of a draw, and those of some rows.

# With workers or a store, a call takes at most this many rows, so that work is shared and little is lost.
_ROWS_PER_TASK = 100
_LOCK = threading.Lock()  # Threads may predict with one posterior at the same time.


class SolveError(ValueError):
    """A solve failed. `theta` is its draw, and `rows` holds the positions in X of the rows at fault."""

    theta: Draw
    rows: np.ndarray


@dataclass(frozen=True)
class ResultLayout:
    """The form of what a simulator returns, which is the form in which the likelihood gets it."""

    row_shape: tuple[int, ...]
    tensor_type: torch.dtype | None  # or None for a NumPy array

    def restore(self, values: np.ndarray) -> np.ndarray | torch.Tensor:
        """(rows, k) -> a copy in the simulator's own form."""
        array = values.reshape(len(values), *self.row_shape).copy()
        return array if self.tensor_type is None else torch.from_numpy(array).to(self.tensor_type)


@dataclass(frozen=True)
class _Failure:
    """The error of a call. Between processes only its text travels, since many errors cannot be unpickled."""

    error: Exception

    def __reduce__(self) -> tuple:
        return _Failure, (RuntimeError(repr(self.error)),)


class Simulator:
    """The user's function with its draws. `layout` is known once it has been called."""

    def __init__(self, simulate: Simulate, draws: PosteriorDraws) -> None:
        self.simulate, self.draws, self.usage = simulate, draws, Usage()
        self.layout: ResultLayout | None = None

    def solve(
        self,
        X: TableLike,
        rows: np.ndarray,
        draws: np.ndarray,
        store: SolveStore | None = None,
        executor: Executor | None = None,
    ) -> np.ndarray:
        """(rows, draws, k) finite solves of some rows of X. Those that the store holds are not run again."""
        found = {} if store is None else {draw: store.get(draw, rows) for draw in draws.tolist()}
        size = len(rows) if store is None and executor is None else _ROWS_PER_TASK
        parts, tasks = [], []
        for draw in draws.tolist():
            stored = found.get(draw, [])
            parts += [(draw, *part) for part in stored]
            missing = np.setdiff1d(rows, np.concatenate([rows[:0], *(part[0] for part in stored)]))
            tasks += [(draw, missing[start : start + size]) for start in range(0, len(missing), size)]

        failures: list[tuple[int, np.ndarray, Exception | None]] = []
        for (draw, some), result in self._run(X, tasks, executor, lambda: bool(failures)):
            if isinstance(result, _Failure):
                failures.append((draw, some, result.error))
                continue
            values = self._check(result, len(some))
            is_finite = np.isfinite(values).all(axis=1)
            if store is not None and is_finite.any():
                store.put(draw, some[is_finite], values[is_finite])
            if not is_finite.all():
                failures.append((draw, some[~is_finite], None))
            parts.append((draw, some, values))
        if failures:
            raise self._explain(X, *failures[0]) from failures[0][2]

        table = np.empty((len(rows), len(draws), parts[0][2].shape[1]))
        columns = {draw: column for column, draw in enumerate(draws.tolist())}
        for draw, some, values in parts:
            table[np.searchsorted(rows, some), columns[draw]] = values
        return table

    def _run(
        self, X: TableLike, tasks: list[Task], executor: Executor | None, has_failed: Callable[[], bool]
    ) -> Iterator[tuple[Task, Any]]:
        """Each task with its result or its error. After a failure, only those already running finish."""
        if executor is None:
            for draw, rows in tasks:
                if not has_failed():
                    self._count(rows)
                    yield (draw, rows), _attempt(self.simulate, self.draws[draw], take_rows(X, rows))
            return
        futures = {
            executor.submit(_attempt, self.simulate, self.draws[draw], take_rows(X, rows)): (draw, rows)
            for draw, rows in tasks
        }
        try:
            for future in as_completed(futures):
                self._count(futures[future][1])
                yield futures.pop(future), future.result()
                if has_failed():
                    break
        finally:
            started = [future for future in futures if not future.cancel()]
        for future in started:
            self._count(futures[future][1])
            yield futures[future], future.result()

    def _count(self, rows: np.ndarray) -> None:
        with _LOCK:
            self.usage.calls += 1
            self.usage.solves += len(rows)

    def _check(self, result: Any, rows: int) -> np.ndarray:
        """One call's result as (rows, k) floats."""
        values = as_floats(result, "what simulate returns")
        if rows == 1 and values.shape == (() if self.layout is None else self.layout.row_shape):
            values = values[None]  # `squeeze` also takes away the axis of a single row.
        if values.shape[:1] != (rows,) or values.ndim > 2 or not values.size:
            raise ValueError(
                f"simulate must return shape ({rows},) or ({rows}, k) for {rows} rows, got {values.shape}"
            )
        if self.layout is None:
            kind = torch.float32 if values.dtype == np.float32 else torch.float64
            self.layout = ResultLayout(values.shape[1:], kind if isinstance(result, torch.Tensor) else None)
        if values.shape[1:] != self.layout.row_shape:
            raise ValueError(
                f"simulate returned shape {values.shape}, but gave {self.layout.row_shape} a row before"
            )
        return np.array(values.reshape(rows, -1), dtype=float)

    def _explain(self, X: TableLike, draw: int, rows: np.ndarray, cause: Exception | None) -> SolveError:
        if cause is not None:
            rows, cause = self._find_failing_row(X, draw, rows, cause)
        what = "returned NaN or an infinity" if cause is None else f"raised {cause!r}"
        named = name_rows(np.isin(np.arange(count_rows(X)), rows))
        error = SolveError(
            f"simulate {what} for {named} of X at theta = {self.draws.describe(draw)}. No row was dropped, "
            "since that would void the guarantee: mend the solve, or let it return a finite guess"
        )
        error.theta, error.rows = self.draws[draw], rows
        return error

    def _find_failing_row(
        self, X: TableLike, draw: int, rows: np.ndarray, cause: Exception
    ) -> tuple[np.ndarray, Exception]:
        """Bisect a call that raised. Rows that fail only together are all named."""
        for half in np.array_split(rows, 2) if len(rows) > 1 else ():
            self._count(half)
            result = _attempt(self.simulate, self.draws[draw], take_rows(X, half))
            if isinstance(result, _Failure):
                return self._find_failing_row(X, draw, half, result.error)
        return rows, cause


def _attempt(simulate: Simulate, theta: Draw, X: TableLike) -> Any:
    """The result, or the simulator's error. An error that is raised past this is the executor's own."""
    try:
        result = simulate(theta, X)
    except Exception as error:
        return _Failure(error)
    # A simulator may reuse its array, and a worker may call it again before this result is read.
    if isinstance(result, torch.Tensor):
        return result.detach().clone()
    return result.copy() if isinstance(result, np.ndarray | list) else result
