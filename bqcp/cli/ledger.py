"""The stream in a predictor's folder, and the ledger by which a row of a file is recognised when it returns.

A daily job may be run twice, and its labels come in another file than its rows did. So each issued row is
recorded with its time, its group and a hash of its features, in the transaction that issues it.
"""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from bqcp.checks import name_rows
from bqcp.cli.answers import set_columns
from bqcp.conformal.outputs import Outputs
from bqcp.predictors.assembly import Predictor
from bqcp.predictors.base import parts_of
from bqcp.predictors.streams import KNOBS_NOTE
from bqcp.streaming.store import FileStore
from bqcp.streaming.stream import stream_state

STREAM = "stream.sqlite"
TIME_NOTE = "time"  # among a predictor's notes: the "column" of `tune --time`, and its "latest" value
VERSION = 1
_SCHEMA = """
CREATE TABLE ledger (
    "row" INTEGER PRIMARY KEY,
    time REAL NOT NULL,
    "group" TEXT NOT NULL,
    features TEXT NOT NULL,
    cells TEXT NOT NULL
);
CREATE INDEX ledger_by_time ON ledger (time);
"""


class RowKey(NamedTuple):
    time: float
    group: str
    features: str | None  # None if the file lacks them


@dataclass(frozen=True)
class TimedRows:
    """The rows of a file. X is None if it does not have every feature."""

    times: np.ndarray
    groups: np.ndarray | None
    X: pd.DataFrame | None

    def __len__(self) -> int:
        return len(self.times)

    def keys(self) -> list[RowKey]:
        groups = [""] * len(self) if self.groups is None else map(str, self.groups)
        features = (
            [None] * len(self) if self.X is None else map(_hash, self.X.itertuples(index=False, name=None))
        )
        return list(map(RowKey, self.times.tolist(), groups, features))


def time_column(predictor: Predictor, folder: Path, flag: str | None) -> str | None:
    """The column that orders new rows, or None if this folder's sets do not come from a stream."""
    notes = parts_of(predictor).notes
    column = flag or notes.get(TIME_NOTE, {}).get("column")
    if column is None and (KNOBS_NOTE in notes or (folder / STREAM).exists()):
        raise ValueError(f"the sets of {folder} follow rows in time; name the column of times with --time")
    return column


class Ledger:
    def __init__(self, predictor: Predictor, folder: Path) -> None:
        try:
            self.stream = predictor.stream(folder / STREAM)
        except ValueError as error:
            if "for another job" not in str(error):
                raise
            raise ValueError(
                f"{folder / STREAM} was begun with another predictor than the one in {folder}; move it away "
                "to begin a new stream"
            ) from error
        self._state = stream_state(self.stream)
        assert isinstance(self._state.store, FileStore)
        self._database = self._state.store.database
        self._database.open_kind("ledger", VERSION, _SCHEMA, {})

    def predict(self, rows: TimedRows) -> tuple[list[int], list[list]]:
        """Each row's number, and the cells that describe its set. A row that was issued before keeps both."""
        keys = rows.keys()
        with self._state.store.transaction():
            numbers = self._recognise(keys)[0]
            new = _oldest_first(rows, numbers < 0)
            if len(new):
                numbers[new] = self._issue(self._outputs(rows, new), rows, keys, new)
            with self._database.transaction() as connection:
                query = 'SELECT cells FROM ledger WHERE "row" = ?'
                cells = [
                    json.loads(connection.execute(query, [row]).fetchone()[0]) for row in numbers.tolist()
                ]
        return numbers.tolist(), cells

    def update(self, rows: TimedRows, y: np.ndarray, labelled: np.ndarray, after: float) -> dict[str, int]:
        """Give labels to their rows, and count the rows by what became of them.

        Rows that were never predicted get their sets first, one time after the other, unless their time is
        not `after` that of the rows that the predictor was made from.
        """
        keys = rows.keys()
        targets = self._state.scoring.encode(y[labelled]) if labelled.any() else y[:0]
        position = np.cumsum(labelled) - 1
        with self._state.store.transaction():
            numbers, others = self._recognise(keys)
            self._match_by_time(keys, numbers, others, labelled)
            known = labelled & (numbers >= 0)
            new = self._state.answer(targets[position[known]], numbers[known].tolist()) if known.any() else 0
            unseen = labelled & (numbers < 0) & (rows.times > after)
            if unseen.any():
                if rows.X is None:
                    raise ValueError(
                        f"no set was issued at the time of {name_rows(unseen)} (counting from 0), and the "
                        "table lacks features to issue one from"
                    )
                order = _oldest_first(rows, unseen)
                outputs = self._outputs(rows, order)
                for batch in np.split(np.arange(len(order)), 1 + np.flatnonzero(np.diff(rows.times[order]))):
                    issued = self._issue(outputs[batch], rows, keys, order[batch])
                    self._state.answer(targets[position[order[batch]]], issued)
        return {
            "new_labels": new + int(unseen.sum()),
            "predicted_now": int(unseen.sum()),
            "passed_over": int(labelled.sum() - unseen.sum()) - new,
        }

    def update_by_number(self, numbers: np.ndarray, y: np.ndarray) -> dict[str, int]:
        new = self._state.answer(self._state.scoring.encode(y), numbers.tolist()) if len(y) else 0
        return {"new_labels": new, "predicted_now": 0, "passed_over": len(y) - new}

    def _outputs(self, rows: TimedRows, positions: np.ndarray) -> Outputs:
        assert rows.X is not None
        return self._state.outputs(rows.X.iloc[positions])

    def _issue(
        self, outputs: Outputs, rows: TimedRows, keys: list[RowKey], positions: np.ndarray
    ) -> list[int]:
        sets = self._state.issue(outputs, None if rows.groups is None else rows.groups[positions])
        assert sets.rows is not None
        numbers, lines = sets.rows.tolist(), map(json.dumps, zip(*set_columns(sets), strict=True))
        records = [(row, *keys[at], line) for row, at, line in zip(numbers, positions, lines, strict=True)]
        with self._database.transaction() as connection:
            connection.executemany("INSERT INTO ledger VALUES (?, ?, ?, ?, ?)", records)
        return numbers

    def _recognise(self, keys: list[RowKey]) -> tuple[np.ndarray, dict[tuple, list[int]]]:
        """(n,) each row's number or -1, and by time and group, the issued rows that matched none of them."""
        issued: dict[RowKey, list[int]] = defaultdict(list)
        with self._database.transaction() as connection:
            query = 'SELECT "row", time, "group", features FROM ledger WHERE time = ? ORDER BY "row" DESC'
            for time in {key.time for key in keys}:
                for row, *key in connection.execute(query, [time]):
                    issued[RowKey(*key)].append(row)
        numbers = np.array([issued[key].pop() if issued.get(key) else -1 for key in keys], dtype=np.int64)
        others: dict[tuple, list[int]] = defaultdict(list)
        for key, rows in issued.items():
            others[key[:2]] += rows
        return numbers, others

    def _match_by_time(
        self, keys: list[RowKey], numbers: np.ndarray, others: dict[tuple, list[int]], labelled: np.ndarray
    ) -> None:
        """Number the rows whose features are absent or were revised, if their time and group suffice."""
        unmatched = np.flatnonzero((numbers < 0) & labelled)
        counts, unclear = Counter(keys[at][:2] for at in unmatched), np.zeros(len(keys), dtype=bool)
        has_waiting = {key: any(self._state.store.records(others[key])) for key in counts if others.get(key)}
        for at in unmatched:
            candidates = others.get(keys[at][:2], [])
            if len(candidates) == counts[keys[at][:2]] == 1:
                numbers[at] = candidates[0]
            else:
                unclear[at] = bool(candidates) and (keys[at].features is None or has_waiting[keys[at][:2]])
        if unclear.any():
            raise ValueError(
                f"the features of {name_rows(unclear)} (counting from 0) are not those of a row that was "
                "predicted, and several rows have that time. Keep the column 'row' that predict wrote, and "
                "name it with --rows"
            )


@contextmanager
def open_ledger(predictor: Predictor, folder: Path) -> Iterator[Ledger]:
    """The folder's ledger. A command that fails begins no stream, which `predict` would then insist on."""
    is_new = not (folder / STREAM).exists()
    ledger = Ledger(predictor, folder)
    try:
        yield ledger
    except BaseException:
        if is_new and not ((status := ledger.stream.status).answered or status.waiting):
            (folder / STREAM).unlink()
        raise


def _oldest_first(rows: TimedRows, chosen: np.ndarray) -> np.ndarray:
    positions = np.flatnonzero(chosen)
    return positions[np.argsort(rows.times[positions], kind="stable")]


def _hash(values: Sequence) -> str:
    return hashlib.sha256(json.dumps(values, default=str).encode()).hexdigest()[:24]
