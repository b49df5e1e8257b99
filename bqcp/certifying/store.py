"""Every call of the pipeline, and every decision that must not change, in SQLite."""

import json
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from bqcp.certifying.job import CertifyJob
from bqcp.search.space import Codes
from bqcp.storage.journal import Format, Journal, RunLocks

VERSION = 1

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

Plain = TypeVar("Plain")  # what JSON can hold


class StoredCall(NamedTuple):
    """One call, on a stretch of the shuffled rows. `outputs` is (rows, 1 + risks), or None if it was lost."""

    codes: Codes
    start: int
    stop: int
    outputs: np.ndarray | None


class CallStore:
    """The records of one job. As a context, it keeps other runs out, and saves the calls if the run fails."""

    def __init__(self, path: str | os.PathLike | None, job: CertifyJob) -> None:
        self._database = Journal(path, Format("certify", VERSION, _SCHEMA), job.identity())
        self.path, self._job = self._database.path, job
        self._locks = RunLocks(self.path)

    def __enter__(self) -> Self:
        with self._database.transaction():
            if self._locks.living():
                raise RuntimeError(f"another run is using {self.path}; wait for it, or choose another file")
            self._check_pipeline()
            self._token = self._locks.enter()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        self._locks.leave(self._token)
        if error is None:
            self._write("finished", True)
        elif self.path is not None:
            error.add_note(f"Every finished call is kept in {self.path}. Call certify again to go on.")
        elif self._has_outputs():
            path = Path(tempfile.mkdtemp(prefix="bqcp-")) / "certify.sqlite"
            path.write_bytes(self._database.snapshot())
            error.add_note(f"Every finished call was saved. To go on, pass storage={str(path)!r}.")

    def frozen(self, name: str, decide: Callable[[], Plain]) -> Plain:
        """What `decide` gave the first time. A resumed run keeps it, even under a later version of bqcp."""
        if self._read(name) is None:
            self._write(name, decide())
        return self._read(name)

    def calls(self) -> list[StoredCall]:
        with self._database.transaction() as connection:
            records = connection.execute("SELECT * FROM pipeline_calls ORDER BY number").fetchall()
        try:
            if records and records[-1][0] != len(records):
                raise ValueError("a call is missing")
            return [_read_call(*record[1:]) for record in records]
        except (TypeError, ValueError) as error:
            raise ValueError(f"{self.path} is damaged ({error})") from error

    def begin_call(self, codes: Codes, start: int, stop: int) -> int:
        """Record a call before it is made, so that it counts against the budget even after a kill."""
        with self._database.transaction() as connection:
            query = "INSERT INTO pipeline_calls (codes, start, stop) VALUES (?, ?, ?)"
            return connection.execute(query, [json.dumps(codes), start, stop]).lastrowid or 0

    def finish_call(self, number: int, outputs: np.ndarray) -> None:
        with self._database.transaction() as connection:
            query = "UPDATE pipeline_calls SET outputs = ? WHERE number = ?"
            connection.execute(query, [outputs.astype("<f8").tobytes(), number])

    def _check_pipeline(self) -> None:
        """A run that broke off may go on with mended code, since otherwise its calls would be lost."""
        current = self._job.pipeline_hash()
        if self._has_outputs() and self._read("pipeline") != current:
            if self._read("finished"):
                raise ValueError(
                    f"{self.path} holds the result for another pipeline: its code, or a value that it reads, "
                    "has changed. Use that pipeline, or another file"
                )
            warnings.warn(
                f"the pipeline's code has changed since the calls in {self.path} were made. The certificate "
                "holds only if those calls would still give the same losses; if not, use another file",
                stacklevel=4,
            )
        self._write("pipeline", current)

    def _has_outputs(self) -> bool:
        with self._database.transaction() as connection:
            return bool(connection.execute("SELECT count(outputs) FROM pipeline_calls").fetchone()[0])

    def _read(self, name: str) -> Any:
        with self._database.transaction() as connection:
            record = connection.execute("SELECT value FROM certify_notes WHERE name = ?", [name]).fetchone()
        try:
            return record and json.loads(record[0])
        except ValueError as error:
            raise ValueError(f"{self.path} is damaged ({error})") from error

    def _write(self, name: str, value: object) -> None:
        with self._database.transaction() as connection:
            connection.execute("REPLACE INTO certify_notes VALUES (?, ?)", [name, json.dumps(value)])


def _read_call(codes: str, start: int, stop: int, data: bytes | None) -> StoredCall:
    outputs = None if data is None else np.frombuffer(data, "<f8").reshape(stop - start, -1)
    if outputs is not None and not ((outputs[:, 1:] >= 0) & (outputs[:, 1:] <= 1)).all():
        raise ValueError("a loss is out of range")
    return StoredCall(tuple(json.loads(codes)), start, stop, outputs)
