"""A study's trials in SQLite. Each change is one transaction, so a kill loses only trials in flight."""

import json
import os
from typing import Any

import numpy as np

from bqcp.search.space import OMITTED, Codes
from bqcp.search.trials import StoredFit, TrialRecord, TrialResult
from bqcp.storage.journal import Format, Journal, RunLocks

# Version 2 added conditional knobs. A file of version 1 has none, and is read and extended as it is.
VERSION = 2

# `codes` is a JSON list with one number a knob, in order of name, and null for one without a value. `node`
# is θ in the measure's own coordinates, as little-endian float64. `fits` holds, as JSON, the hyperparameters
# that chose the latest trial. They only save time, and are ignored if they do not suit the surrogate.
_SCHEMA = """
CREATE TABLE trials (
    number INTEGER PRIMARY KEY,
    codes TEXT NOT NULL,
    node BLOB NOT NULL,
    state TEXT NOT NULL DEFAULT 'pending' CHECK (state IN ('pending', 'done', 'failed')),
    size REAL,
    risk TEXT NOT NULL DEFAULT 'null',
    error TEXT,
    owner TEXT,
    crashes INTEGER NOT NULL DEFAULT 0
);
CREATE TABLE artifacts (number INTEGER PRIMARY KEY, artifact BLOB NOT NULL);
CREATE TABLE fits (number INTEGER PRIMARY KEY, fit TEXT NOT NULL);
"""


class TrialStore:
    """The trials of the study that `identity` describes, in the file at `path` or else in memory."""

    def __init__(self, path: str | os.PathLike | None, identity: dict[str, Any]) -> None:
        self.database = Journal(path, Format("study", VERSION, _SCHEMA), identity)
        self.locks = RunLocks(self.database.path)
        self._knobs = len(identity["space"])
        self._settled: list[TrialRecord] = []

    def records(self) -> list[TrialRecord]:
        """Every trial, in order. A finished trial never changes, so the leading ones are read once."""
        with self.database.transaction() as connection:
            records = list(self._settled)
            rows = connection.execute("SELECT * FROM trials WHERE number >= ? ORDER BY 1", [len(records)])
            for row in rows.fetchall():
                records.append(self._read(len(records), row))
            waiting = (record.number for record in records if record.state == "pending")
            self._settled = records[: next(waiting, len(records))]
        return records

    def add(
        self, number: int, codes: Codes, node: np.ndarray, owner: str | None, fit: dict[str, StoredFit] | None
    ) -> TrialRecord:
        """Store a pending trial, and the hyperparameters that chose it."""
        text = json.dumps([None if code == OMITTED else code for code in codes])
        with self.database.transaction() as connection:
            connection.execute(
                "INSERT INTO trials (number, codes, node, owner) VALUES (?, ?, ?, ?)",
                [number, text, node.astype("<f8").tobytes(), owner],
            )
            if fit is not None:
                connection.execute("DELETE FROM fits")
                connection.execute("INSERT INTO fits VALUES (?, ?)", [number, json.dumps(fit)])
        return TrialRecord(number, codes, node, "pending", None, None, None, owner, 0)

    def finish(self, number: int, result: TrialResult) -> None:
        """Store a result with its artifact. A trial that is already finished is left as it is."""
        state = "done" if result.error is None else "failed"
        with self.database.transaction() as connection:
            changed = connection.execute(
                "UPDATE trials SET state = ?, size = ?, risk = ?, error = ?, owner = NULL "
                "WHERE number = ? AND state = 'pending'",
                [state, result.size, json.dumps(result.risk), result.error, number],
            ).rowcount
            if changed and result.artifact is not None:
                connection.execute("INSERT INTO artifacts VALUES (?, ?)", [number, result.artifact])

    def claim(self, number: int, owner: str) -> None:
        """Hand a pending trial to another run."""
        with self.database.transaction() as connection:
            connection.execute("UPDATE trials SET owner = ? WHERE number = ?", [owner, number])

    def count_crash(self, number: int) -> None:
        """Note that a process pool broke while this trial was in flight."""
        with self.database.transaction() as connection:
            connection.execute("UPDATE trials SET crashes = crashes + 1 WHERE number = ?", [number])

    def artifact(self, number: int) -> bytes | None:
        """The bytes that were stored with a trial's result, if any."""
        with self.database.transaction() as connection:
            row = connection.execute("SELECT artifact FROM artifacts WHERE number = ?", [number]).fetchone()
        return row and row[0]

    def last_fit(self) -> dict[str, StoredFit]:
        """The hyperparameters that chose the latest trial, by the name of each GP."""
        with self.database.transaction() as connection:
            row = connection.execute("SELECT fit FROM fits").fetchone()
        try:
            return dict(json.loads(row[0])) if row else {}
        except (TypeError, ValueError) as cause:
            raise ValueError(f"{self.database.path} is damaged in its table of fits ({cause})") from cause

    def _read(self, expected: int, row: tuple[Any, ...]) -> TrialRecord:
        try:
            number, text, node, state, size, risk, error, owner, crashes = row
            codes = tuple(OMITTED if code is None else float(code) for code in json.loads(text))
            if number != expected or len(codes) != self._knobs:
                raise ValueError("it is missing or does not fit the space")
            if state == "done" and not np.isfinite(np.append(size, json.loads(risk) or 0.0)).all():
                raise ValueError(f"its size is {size} and its risk {risk}")
            return TrialRecord(
                number,
                codes,
                np.frombuffer(node, "<f8"),
                state,
                size,
                json.loads(risk),
                error,
                owner,
                crashes,
            )
        except (TypeError, ValueError) as cause:
            raise ValueError(f"{self.database.path} is damaged at trial {expected} ({cause})") from cause
