"""The only place that calls the user's pipeline: within the budget, and once for each row and setting."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from bqcp.certifying.job import CertifyJob
from bqcp.checks import to_numpy
from bqcp.limits import check_limit
from bqcp.runner import Call, Runner
from bqcp.search.space import Codes
from bqcp.storage.identity import Identity, stored_difference
from bqcp.storage.journal import Format, Journal, Notes, RunLocks, from_blob, to_blob
from bqcp.tables.containers import take_rows

_SCHEMA = """
CREATE TABLE pipeline_calls (
    number INTEGER PRIMARY KEY,
    codes TEXT NOT NULL,
    start INTEGER NOT NULL,
    stop INTEGER NOT NULL,
    outputs BLOB
);
CREATE TABLE certify_notes (name TEXT PRIMARY KEY, value TEXT NOT NULL);
"""
_FORMAT = Format("certify", 1, _SCHEMA)
# A pipeline is checked on runs of rows that expect this many losses at the limit. `Identity` notices a change
# in a tenth of the runs, and so one that moves a risk by a fifth of its limit.
_LOSSES_PER_CHECK = 0.5
CHECKING_CALLS = "checking calls"  # the note that counts the rows of those checks


class PipelineCalls:
    """The pipeline's outputs for stretches of the shuffled rows, as (rows, 1 + risks) sizes and losses.

    Attributes:
        runner: Its `spent` counts the rows that were ever given to the pipeline, in failed calls too.
        risks: The number of losses for each row, or None before the first call.
        notes: The decisions that a resumed run must keep.
    """

    def __init__(self, job: CertifyJob, runner: Runner, storage: str | os.PathLike | None = None) -> None:
        self._job, self.runner, self.journal = job, runner, Journal(storage, _FORMAT, job.identity())
        self.notes = Notes(self.journal, "certify_notes", json.dumps, json.loads)
        self._identity = Identity(self.journal, "pipeline")
        self._finished: dict[Codes, list[tuple[int, np.ndarray]]] = defaultdict(list)
        self.risks: int | None = job.max_risk.size if job.max_risk.ndim else None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Keep other runs out, read the stored calls, show progress, and save the calls if the run fails."""
        journal, locks, runner = self.journal, RunLocks(self.journal.path), self.runner
        with journal.transaction():
            if locks.living():
                raise RuntimeError(
                    f"another run is using {journal.path}; wait for it, or choose another file"
                )
            token = locks.enter()
        try:
            self._read_calls()
            if difference := self._identity.check(self._job.pipeline, self._difference):
                raise ValueError(
                    f"{journal.path} holds the calls of another pipeline: {difference}. "
                    "Use that pipeline, or another file"
                )
            try:
                with runner.progress("certify", runner.budget, runner.spent, "row"):
                    yield
            except BaseException as error:
                # After Ctrl-C, calls that are still running on the executor go to the same file.
                if self._finished or (runner.executor is not None and runner.calls):
                    error.add_note(
                        f"Every finished call is kept. To go on, pass storage={str(journal.rescue())!r}."
                    )
                raise
        finally:
            locks.leave(token)
            self._identity.note_call(self._job.pipeline, is_last=True)

    def say(self, message: str) -> None:
        self.runner.say(f"{message} ({self.runner.spent:,} of {self._job.budget:,} calls spent)")

    def outputs(self, codes: Codes, start: int, stop: int) -> np.ndarray | None:
        """The outputs of a stretch of rows, or None if the budget cannot pay for those that are missing."""
        missing = start + np.flatnonzero(np.isnan(self._known(codes, start, stop)[:, 0]))
        if not self.runner.affords(len(missing)):
            return None
        if len(missing):
            self._call(codes, missing)
        return self._known(codes, start, stop)

    def _known(self, codes: Codes, start: int, stop: int) -> np.ndarray:
        """The outputs that were paid for, with NaN for the others."""
        known = np.full((stop - start, 1 + (self.risks or 1)), np.nan)
        for first, outputs in self._finished.get(codes, ()):
            low, high = max(first, start), min(first + len(outputs), stop)
            if low < high:
                known[low - start : high - start] = outputs[low - first : high - first]
        return known

    def _call(self, codes: Codes, positions: np.ndarray) -> None:
        """Give each worker a share of the positions. An error is raised once the other calls have ended."""
        calls, errors = [], []
        for share in np.array_split(positions, min(self.runner.workers, len(positions))):
            for run in np.split(share, np.flatnonzero(np.diff(share) > 1) + 1):
                # A call is recorded before it is made, so that it counts against the budget after a kill too.
                with self.journal.transaction() as connection:
                    query = "INSERT INTO pipeline_calls (codes, start, stop) VALUES (?, ?, ?)"
                    cursor = connection.execute(query, [json.dumps(codes), int(run[0]), int(run[-1]) + 1])
                calls.append(self._as_call(codes, run, cursor.lastrowid))

        def keep(call: Call, returned: object) -> None:
            outputs, (_, run, number) = self._checked(call, returned), call.key
            self.journal.write(
                "UPDATE pipeline_calls SET outputs = ? WHERE number = ?", [(to_blob(outputs), number)]
            )
            self._remember(codes, int(run[0]), outputs)

        self.runner.run(calls, keep, lambda call, error: errors.append((call, error)))
        self._identity.note_call(self._job.pipeline)
        if errors:
            self._fail(*errors[0])

    def _as_call(self, codes: Codes, positions: np.ndarray, number: int | None = None) -> Call:
        job = self._job
        function = partial(job.pipeline, take_rows(job.rows, job.order[positions]), job.space.decode(codes))
        return Call(function, (codes, positions, number), len(positions))

    def _checked(self, call: Call, returned: object) -> np.ndarray:
        try:
            return check_outputs(returned, self._job.order[call.key[1]], self.risks)
        except (TypeError, ValueError) as error:
            params = self._job.space.decode(call.key[0])
            raise ValueError(f"with params {params}, the pipeline returned a wrong value: {error}") from None

    def _fail(self, call: Call, error: Exception) -> None:
        raise RuntimeError(
            f"the pipeline failed on {call.cost:,} rows with params {self._job.space.decode(call.key[0])}: "
            f"{type(error).__name__}: {error}. These rows will be tried again, never skipped; give a row "
            "that cannot be done a loss of 1"
        ) from error

    def _remember(self, codes: Codes, start: int, outputs: np.ndarray) -> None:
        self._finished[codes].append((start, outputs))
        self.risks = outputs.shape[1] - 1

    def _read_calls(self) -> None:
        rows = self.journal.read("SELECT * FROM pipeline_calls ORDER BY number")
        with self.journal.decoding():
            if rows and rows[-1][0] != len(rows):
                raise ValueError("a call is missing")
            for _, codes, start, stop, blob in rows:
                self.runner.spent += stop - start
                if blob is not None:
                    outputs = from_blob(blob).reshape(stop - start, -1)
                    if not ((outputs[:, 1:] >= 0) & (outputs[:, 1:] <= 1)).all():
                        raise ValueError("a loss is out of range")
                    self._remember(tuple(json.loads(codes)), start, outputs)

    def _difference(self) -> str | None:
        """How the pipeline's outputs differ from the stored ones. These calls are beside the budget."""
        length, runner = math.ceil(_LOSSES_PER_CHECK / self._job.max_risk.min()), Runner(self.runner.executor)
        runs = [
            (codes, start + part, outputs[part].mean(axis=0))
            for codes, calls in self._finished.items()
            for start, outputs in calls
            for part in np.array_split(np.arange(len(outputs)), math.ceil(len(outputs) / length))
        ]

        def again(chosen: np.ndarray) -> list[np.ndarray]:
            calls, found = [self._as_call(*runs[at][:2]) for at in chosen], {}
            runner.run(
                calls, lambda call, value: found.update({call: self._checked(call, value)}), self._fail
            )
            return [found[call].mean(axis=0) for call in calls]

        try:
            return stored_difference(len(runs), lambda chosen: [runs[at][2] for at in chosen], again)
        finally:
            self.notes.put(CHECKING_CALLS, (self.notes.get(CHECKING_CALLS) or 0) + runner.spent)


def check_outputs(returned: object, rows: np.ndarray, risks: int | None) -> np.ndarray:
    """What the pipeline returned for these positions in the user's rows, as (rows, 1 + risks) floats."""
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        length = f" of {len(returned)}" if isinstance(returned, tuple | list) else ""
        raise ValueError(f"expected a pair (size, loss), got {type(returned).__name__}{length}")
    size, loss = (to_numpy(part).astype(float) for part in returned)
    count = len(rows)
    if size.shape != (count,):
        raise ValueError(f"the size must have shape ({count},), one for each row, but has shape {size.shape}")
    losses = loss[:, None] if loss.ndim == 1 else loss
    if losses.ndim != 2 or not losses.size or losses.shape != (count, risks or losses.shape[1]):
        wanted = (
            f"({count},)" if risks == 1 else f"({count}, {risks})" if risks else f"({count},) or ({count}, k)"
        )
        raise ValueError(f"the loss must have shape {wanted}, but has shape {loss.shape}")
    check_limit("risks", losses.shape[1])
    if (bad := ~np.isfinite(size)).any():
        raise ValueError(f"the size must be finite, but is {size[bad][0]} for row {rows[bad][0]}")
    if (bad := ~((losses >= 0) & (losses <= 1))).any():
        raise ValueError(
            f"the loss must lie between 0 and 1, but is {losses[bad][0]} for row {rows[bad.any(axis=1)][0]}; "
            "give a row that has no result a loss of 1, and divide a larger loss and its max_risk by the "
            "largest value that it can take"
        )
    return np.column_stack([size, losses])
