"""Paying for solves: calls of the user's simulator are counted, checked, stored, and traced to a row."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from bqcp.checks import name_rows
from bqcp.models.precomputed import as_floats
from bqcp.models.simulators.draws import Draw, PosteriorDraws
from bqcp.models.simulators.usage import Usage
from bqcp.runner import Call, Runner
from bqcp.storage.identity import Identity, agree, stored_difference
from bqcp.storage.journal import Format, Journal, from_blob, to_blob
from bqcp.tables.containers import TableLike, count_rows, take_rows

Simulate = Callable[[Draw, TableLike], Any]
Task = tuple[int, np.ndarray]  # One call: the position of a draw, and those of some rows.

# docs/formats.md describes the tables. `solve_check` belongs to this version, and is neither filled nor read.
_FORMAT = Format(
    "solves",
    1,
    """
CREATE TABLE solves (draw INTEGER NOT NULL, rows BLOB NOT NULL, results BLOB NOT NULL);
CREATE INDEX solves_by_draw ON solves (draw);
CREATE TABLE solve_check (results BLOB NOT NULL);
""",
)
# With workers or a store, a call takes at most this many rows, so that work is shared and little is lost.
_ROWS_PER_TASK = 100
_LOCK = threading.Lock()  # Threads may predict with one posterior at the same time.


class SolveError(ValueError):
    """A solve failed. `theta` is its draw, and `rows` holds the positions in X of the rows at fault."""

    theta: Draw
    rows: np.ndarray


class Solved(NamedTuple):
    """What one call gave."""

    draw: int
    rows: np.ndarray
    values: np.ndarray  # (rows, k)


class SolveStore:
    """The solves of one table under one set of draws, which `job` describes, in the file of a tuning run."""

    def __init__(self, path: str | os.PathLike, job: dict[str, Any]) -> None:
        self._journal = Journal(path, _FORMAT, job, is_first=True)
        self.identity = Identity(self._journal, "simulate")

    def read(self) -> list[Solved]:
        def decode(draw: int, rows: bytes, results: bytes) -> Solved:
            positions = from_blob(rows, "<i8")
            return Solved(draw, positions, from_blob(results).reshape(len(positions), -1))

        return self._journal.read("SELECT draw, rows, results FROM solves ORDER BY rowid", decode=decode)

    def add(self, solved: Solved) -> None:
        record = solved.draw, to_blob(solved.rows, "<i8"), to_blob(solved.values)
        self._journal.write("INSERT INTO solves VALUES (?, ?, ?)", [record])


class Simulator:
    """The user's function with its draws.

    Attributes:
        row_shape: the shape of one row's result; None until the function has been called.
    """

    def __init__(self, simulate: Simulate, draws: PosteriorDraws) -> None:
        self.simulate, self.draws, self.usage = simulate, draws, Usage()
        self.row_shape: tuple[int, ...] | None = None
        self._tensor_type: torch.dtype | None = None  # if it returns tensors

    def solve(
        self,
        X: TableLike,
        rows: np.ndarray,
        draws: np.ndarray,
        store: SolveStore | None = None,
        executor: Executor | None = None,
    ) -> np.ndarray:
        """(rows, draws, k) finite solves of some rows of X. Those that the store holds are not run again."""
        missing = dict.fromkeys(draws.tolist(), rows)
        stored = [] if store is None else [part for part in store.read() if part.draw in missing]
        for part in stored:
            missing[part.draw] = np.setdiff1d(missing[part.draw], part.rows)
        size = len(rows) if store is None and executor is None else _ROWS_PER_TASK
        tasks = [
            (draw, some[start : start + size])
            for draw, some in missing.items()
            for start in range(0, len(some), size)
        ]
        parts = stored + self._run(X, tasks, store, executor)

        table = np.empty((len(rows), len(draws), parts[0].values.shape[1]))
        columns = {draw: column for column, draw in enumerate(missing)}
        for draw, some, values in parts:
            wanted = np.isin(some, rows)
            table[np.searchsorted(rows, some[wanted]), columns[draw]] = values[wanted]
        return table

    def difference(self, X: TableLike, stored: list[Solved], executor: Executor | None) -> str | None:
        """How its solves of X differ from stored ones, judged by solving some of them again."""
        places = [(part, place) for part in stored for place in range(len(part.rows))]
        gaps: dict[int, float] = {}

        def before(chosen: np.ndarray) -> np.ndarray:
            return np.array([part.values[place] for part, place in map(places.__getitem__, chosen)])

        def now(chosen: np.ndarray) -> np.ndarray:
            tasks = [(part.draw, part.rows[[place]]) for part, place in map(places.__getitem__, chosen)]
            found = {(draw, rows[0]): values[0] for draw, rows, values in self._run(X, tasks, None, executor)}
            fresh = np.array([found[draw, rows[0]] for draw, rows in tasks])
            if fresh.shape == before(chosen).shape:
                gaps.update(zip(chosen, np.abs(fresh - before(chosen)).max(axis=1), strict=True))
            return fresh

        difference = stored_difference(len(places), before, now, "solves")
        if difference is None or not gaps:
            return difference
        # An adaptive solver's steps depend a little on the batch, so the worst row gets its own batch back.
        draw, rows, values = places[max(gaps, key=gaps.__getitem__)][0]
        return None if agree(values, self._run(X, [(draw, rows)], None, executor)[0].values) else difference

    def as_result(self, values: np.ndarray) -> np.ndarray | torch.Tensor:
        """(rows, k) -> a copy in the form that `simulate` returns, which is how the likelihood gets it."""
        assert self.row_shape is not None
        array = values.reshape(len(values), *self.row_shape).copy()
        return array if self._tensor_type is None else torch.from_numpy(array).to(self._tensor_type)

    def _run(
        self, X: TableLike, tasks: list[Task], store: SolveStore | None, executor: Executor | None
    ) -> list[Solved]:
        """The results in the order in which they arrive. Whatever fails, finite solves reach the store."""
        runner, results = Runner(executor), []

        def keep(call: Call, result: Any) -> None:
            draw, rows = call.key
            values = self._check(result, len(rows))
            is_finite = np.isfinite(values).all(axis=1)
            if store is not None and is_finite.any():
                store.add(Solved(draw, rows[is_finite], values[is_finite]))
                store.identity.note_call(self.simulate)
            if not is_finite.all():
                raise self._error(X, draw, rows[~is_finite], "returned NaN or an infinity")
            results.append(Solved(draw, rows, values))

        def trace(call: Call, error: Exception) -> None:
            """Bisect a call that raised. Rows that fail only together are all named."""
            if not isinstance(error, SolveError):  # It is the executor's own.
                raise error
            draw, rows = call.key
            if len(rows) > 1:
                self._run(X, [(draw, half) for half in np.array_split(rows, 2)], store, None)
            raise self._error(X, draw, rows, str(error)) from error.__cause__ or error

        calls = (
            Call(partial(_call, self.simulate, self.draws[draw], take_rows(X, rows)), (draw, rows), len(rows))
            for draw, rows in tasks
        )
        try:
            runner.run(calls if executor is None else list(calls), keep, trace)
        finally:
            with _LOCK:
                self.usage.calls += runner.calls
                self.usage.solves += int(runner.spent)
        return results

    def _check(self, result: Any, rows: int) -> np.ndarray:
        """One call's result as (rows, k) floats."""
        values = as_floats(result, "what simulate returns")
        if rows == 1 and values.shape == (self.row_shape or ()):
            values = values[None]  # `squeeze` also takes away the axis of a single row.
        if values.shape[:1] != (rows,) or values.ndim > 2 or not values.size:
            raise ValueError(
                f"simulate must return shape ({rows},) or ({rows}, k) for {rows} rows, got {values.shape}"
            )
        if self.row_shape is None:
            if isinstance(result, torch.Tensor):
                self._tensor_type = torch.float32 if values.dtype == np.float32 else torch.float64
            self.row_shape = values.shape[1:]
        if values.shape[1:] != self.row_shape:
            raise ValueError(
                f"simulate returned shape {values.shape}, but gave {self.row_shape} a row before"
            )
        return np.array(values.reshape(rows, -1), dtype=float)

    def _error(self, X: TableLike, draw: int, rows: np.ndarray, what: str) -> SolveError:
        named = name_rows(np.isin(np.arange(count_rows(X)), rows))
        error = SolveError(
            f"simulate {what} for {named} of X at theta = {self.draws.describe(draw)}. No row was dropped, "
            "since that would void the guarantee: mend the solve, or let it return a finite guess"
        )
        error.theta, error.rows = self.draws[draw], rows
        return error


def _call(simulate: Simulate, theta: Draw, X: TableLike) -> Any:
    try:
        result = simulate(theta, X)
    except Exception as error:
        raise SolveError(f"raised {error!r}") from error
    # A simulator may reuse its array, and a worker may call it again before this result is read.
    if isinstance(result, torch.Tensor):
        return result.detach().clone()
    return result.copy() if isinstance(result, np.ndarray | list) else result
