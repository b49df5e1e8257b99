"""The stream in a predictor's folder, and the ledger by which a row of a file is recognised when it returns.

A daily job may be run twice, and its labels come in another file than its rows did. So each issued row is
recorded with its time, its group and a hash of its features, in the transaction that issues it.
"""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bqcp.checks import name_rows
from bqcp.cli.answers import set_columns
from bqcp.conformal.outputs import Outputs
from bqcp.predictors.assembly import Predictor
from bqcp.predictors.base import KNOBS_NOTE
from bqcp.storage import STREAM
from bqcp.storage.journal import Format
from bqcp.streaming.store import FileStore
from bqcp.streaming.stream import Stream, stored_labels
from bqcp.tables.spelling import match_labels
from bqcp.tables.table import Table, read_times, time_kind

TIME_NOTE = "time"  # among a predictor's notes: the "column" of `tune --time`, its "kind" and "latest" value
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
    notes = predictor.notes
    column = flag or notes.get(TIME_NOTE, {}).get("column")
    if column is None and (notes.get(KNOBS_NOTE) or (folder / STREAM).exists()):
        raise ValueError(f"the sets of {folder} follow rows in time; name the column of times with --time")
    return column


def forget_time(predictor: Predictor) -> None:
    """From now on its folder gives its own sets, and not those of a stream."""
    notes = predictor.notes.items()
    predictor.notes = {name: {} if name in (KNOBS_NOTE, TIME_NOTE) else value for name, value in notes}


def read_new_times(predictor: Predictor, table: Table, column: str) -> np.ndarray:
    """Dates and numbers have no order between them, so the times must be of the kind that `tune` had."""
    times, kind = read_times(table, column), predictor.notes.get(TIME_NOTE, {}).get("kind")
    if len(times) and kind not in (None, time_kind(table, column)):
        problem = f"is not a {kind}, as the times were that the predictor was made from"
        table.refuse(column, np.ones(len(times), dtype=bool), problem, "write them in the same way")
    return times


class Ledger:
    def __init__(self, predictor: Predictor, folder: Path) -> None:
        try:
            self._state = predictor.parts.open_stream(folder / STREAM, predictor.notes.get(KNOBS_NOTE))
        except ValueError as error:
            if "for another job" not in str(error):
                raise
            raise ValueError(
                f"{folder / STREAM} was begun with another predictor than the one in {folder}; move it away "
                "to begin a new stream"
            ) from error
        self.stream = Stream(self._state)
        assert isinstance(self._state.store, FileStore)
        self._database = self._state.store.database
        self._database.open(Format("ledger", VERSION, _SCHEMA), {})

    def predict(self, rows: TimedRows) -> tuple[list[int], list[list]]:
        """Each row's number, and the cells that describe its set. A row that was issued before keeps both."""
        with self._state.store.transaction():
            rows = self._respell_groups(rows)
            keys = rows.keys()
            numbers = self._recognise(keys, [None] * len(keys))[0]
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
        targets = self._state.scoring.encode(y[labelled]) if labelled.any() else y[:0]
        position, stored = np.cumsum(labelled) - 1, stored_labels(targets)
        labels = [stored[at] if has else None for at, has in zip(position, labelled, strict=True)]
        with self._state.store.transaction():
            rows = self._respell_groups(rows)
            keys = rows.keys()
            numbers, others = self._recognise(keys, labels)
            self._match_by_time(keys, labels, numbers, others)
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

    def _respell_groups(self, rows: TimedRows) -> TimedRows:
        """A group that came after calibration is spelt as it was when it first came."""
        if rows.groups is None:
            return rows
        known = self._state.setup.labels + self._state.store.head.new_groups
        return replace(rows, groups=np.fromiter(match_labels(rows.groups, known), object, len(rows)))

    def _recognise(
        self, keys: list[RowKey], labels: list[bytes | None]
    ) -> tuple[np.ndarray, dict[tuple, list[int]]]:
        """(n,) each row's number or -1, and by time and group, the issued rows that matched none of them."""
        issued: dict[RowKey, list[int]] = defaultdict(list)
        with self._database.transaction() as connection:
            query = 'SELECT "row", time, "group", features FROM ledger WHERE time = ? ORDER BY "row"'
            for time in {key.time for key in keys}:
                for row, *key in connection.execute(query, [time]):
                    issued[RowKey(*key)].append(row)
        had = self._labels_of(issued)
        positions: dict[RowKey, list[int]] = defaultdict(list)
        for at, key in enumerate(keys):
            positions[key].append(at)
        numbers = np.full(len(keys), -1, dtype=np.int64)
        others: dict[tuple, list[int]] = defaultdict(list)
        for key, rows in issued.items():
            pairs = _pair(positions[key], labels, rows, had)
            numbers[list(pairs)] = list(pairs.values())
            others[key[:2]] += sorted(set(rows) - set(pairs.values()))
        return numbers, others

    def _labels_of(self, issued: Mapping[Any, list[int]]) -> dict[int, bytes | None]:
        """None for a row that is waiting."""
        numbers = [row for rows in issued.values() for row in rows]
        return dict(zip(numbers, self._state.store.labels(numbers), strict=True))

    def _match_by_time(
        self,
        keys: list[RowKey],
        labels: list[bytes | None],
        numbers: np.ndarray,
        others: dict[tuple, list[int]],
    ) -> None:
        """Number the rows whose features are absent or were revised, if their time and group suffice.

        They do for one row alone, and for rows that bring the very labels that the issued ones have had.
        Classes agree too often by chance to overrule features that differ.
        """
        unmatched: dict[tuple, list[int]] = defaultdict(list)
        for at in np.flatnonzero(numbers < 0).tolist():
            if labels[at] is not None:
                unmatched[keys[at][:2]].append(at)
        had, unclear = self._labels_of(others), np.zeros(len(keys), dtype=bool)
        for key, positions in unmatched.items():
            rows = others.get(key, [])
            given, known = Counter(labels[at] for at in positions), Counter(had[row] for row in rows)
            lacks_features = keys[positions[0]].features is None
            is_repetition = given == known and (lacks_features or self._state.setup.task == "regression")
            if len(rows) == len(positions) == 1 or is_repetition:
                pairs = _pair(positions, labels, rows, had)
                numbers[list(pairs)] = list(pairs.values())
            elif rows:
                unclear[positions] = lacks_features or None in known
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


def _pair(
    positions: list[int], labels: list[bytes | None], rows: list[int], had: Mapping[int, bytes | None]
) -> dict[int, int]:
    """The issued row for each position in a file, as far as they go, where all of them look alike.

    A label that one of the rows has had is a repetition. Any other goes to a waiting row if there is one.
    """
    if all(labels[at] is None for at in positions):
        return dict(zip(positions, rows, strict=False))
    answered: dict[bytes | None, list[int]] = defaultdict(list)
    for row in reversed(rows):
        if had[row] is not None:
            answered[had[row]].append(row)
    pairs = {at: answered[labels[at]].pop() for at in positions if answered[labels[at]]}
    rest = [at for at in positions if at not in pairs and labels[at] is not None]
    free = sorted(set(rows) - set(pairs.values()), key=lambda row: (had[row] is not None, row))
    rest += [at for at in positions if labels[at] is None]
    return pairs | dict(zip(rest, free, strict=False))


def _oldest_first(rows: TimedRows, chosen: np.ndarray) -> np.ndarray:
    positions = np.flatnonzero(chosen)
    return positions[np.argsort(rows.times[positions], kind="stable")]


def _hash(values: Sequence) -> str:
    return hashlib.sha256(json.dumps(values, default=str).encode()).hexdigest()[:24]
