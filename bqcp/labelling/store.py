"""Draws and answers in SQLite. Both are only ever added to, so what is read once stays true."""

import json
import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from bqcp.labelling.draws import LoopSettings, RowDraws
from bqcp.storage.journal import Format, Journal

Label = float | int | str | bool | list[int]  # a target, a class, or a 0 or 1 for each of several classes

VERSION = PROXY_VERSION = 1

_SCHEMA = """
CREATE TABLE label_draws (
    number INTEGER PRIMARY KEY,
    "row" INTEGER NOT NULL UNIQUE,
    seen INTEGER NOT NULL,
    "offset" REAL NOT NULL,
    weight REAL NOT NULL,
    ceiling REAL NOT NULL,
    saving REAL NOT NULL
);
CREATE TABLE label_answers (arrival INTEGER PRIMARY KEY, "row" INTEGER NOT NULL UNIQUE, label TEXT);
CREATE TABLE label_probe (outputs TEXT NOT NULL);
"""
_PROXY_SCHEMA = """
CREATE TABLE proxy_estimates (
    number INTEGER PRIMARY KEY, "offset" REAL NOT NULL, ceiling REAL NOT NULL, saving REAL NOT NULL
);
CREATE TABLE proxy_labels (arrival INTEGER PRIMARY KEY, "row" INTEGER NOT NULL UNIQUE, target TEXT NOT NULL);
"""
_ADJUSTED_DRAWS = """
SELECT number, "row", seen, proxy."offset", weight, proxy.ceiling, proxy.saving
FROM proxy_estimates AS proxy JOIN label_draws USING (number) WHERE number >= ? ORDER BY number
"""


class LabelStore:
    """One job's records, as of the start of the last `current` block.

    Attributes:
        draws: every row asked for, in order.
        numbers: the place of each of those rows in `draws`.
        answers: each answered row's label, or None if it was skipped.
        adjusted: with a proxy, the draws that count, each with the control variate that it was given.
        proxy_labels: each row that a proxy function was asked about, with its encoded answer.
    """

    def __init__(self, path: str | os.PathLike | None, identity: dict, settings: LoopSettings) -> None:
        self._database, self._settings = (
            Journal(path, Format("labelling", VERSION, _SCHEMA), identity),
            settings,
        )
        if settings.has_proxy:
            self._database.open(Format("proxy", PROXY_VERSION, _PROXY_SCHEMA), {})
        self.path = self._database.path
        self.draws = self.adjusted = RowDraws.none()
        self.numbers: dict[int, int] = {}
        self.answers: dict[int, Label | None] = {}
        self.proxy_labels: list[tuple[int, np.ndarray]] = []

    def model_summary(self, summarise: Callable[[], np.ndarray]) -> np.ndarray:
        """The summary of the model that the job began with. A new job stores what `summarise` gives."""
        with self.current(), self._database.transaction() as connection:
            stored = connection.execute("SELECT outputs FROM label_probe").fetchone()
            if stored is None:
                stored = [json.dumps(summarise().tolist())]
                connection.execute("INSERT INTO label_probe VALUES (?)", stored)
            with self._reading():
                return np.array(json.loads(stored[0]), dtype=float, ndmin=2)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Catch up with the file, and keep every other thread and process out until the block ends."""
        with self._database.transaction() as connection:
            query = "SELECT * FROM label_draws WHERE number >= ? ORDER BY number"
            draws = connection.execute(query, [len(self.draws)]).fetchall()
            query = 'SELECT arrival, "row", label FROM label_answers WHERE arrival > ? ORDER BY arrival'
            answers = connection.execute(query, [len(self.answers)]).fetchall()
            with self._reading():
                if draws:
                    self.draws += self._checked_draws(draws, len(self.draws))
                    self.numbers.update({row: number for number, row, *_ in draws})
                self._take_answers(answers)
                if self._settings.has_proxy:
                    self._take_proxy_records(connection)
            yield

    def add_draws(self, draws: RowDraws) -> None:
        numbers = range(len(self.draws), len(self.draws) + len(draws))
        records = zip(numbers, *(column.tolist() for column in draws.columns()), strict=True)
        with self._database.transaction() as connection:
            connection.executemany("INSERT INTO label_draws VALUES (?, ?, ?, ?, ?, ?, ?)", records)

    def add_answers(self, answers: dict[int, Label | None]) -> None:
        records = [(row, None if label is None else json.dumps(label)) for row, label in answers.items()]
        with self._database.transaction() as connection:
            connection.executemany('INSERT INTO label_answers ("row", label) VALUES (?, ?)', records)

    def add_adjusted(self, draws: RowDraws) -> None:
        numbers = range(len(self.adjusted), len(self.adjusted) + len(draws))
        columns = (column.tolist() for column in (draws.offset, draws.max_estimate, draws.variance_ratio))
        with self._database.transaction() as connection:
            records = zip(numbers, *columns, strict=True)
            connection.executemany("INSERT INTO proxy_estimates VALUES (?, ?, ?, ?)", records)

    def add_proxy_labels(self, rows: np.ndarray, targets: np.ndarray) -> None:
        records = zip(rows.tolist(), map(json.dumps, targets.tolist()), strict=True)
        with self._database.transaction() as connection:
            connection.executemany('INSERT INTO proxy_labels ("row", target) VALUES (?, ?)', records)

    def _take_proxy_records(self, connection: sqlite3.Connection) -> None:
        if adjusted := connection.execute(_ADJUSTED_DRAWS, [len(self.adjusted)]).fetchall():
            self.adjusted += self._checked_draws(adjusted, len(self.adjusted))
        query = 'SELECT arrival, "row", target FROM proxy_labels WHERE arrival > ? ORDER BY arrival'
        for arrival, row, text in connection.execute(query, [len(self.proxy_labels)]).fetchall():
            if arrival != len(self.proxy_labels) + 1 or not 0 <= row < self._settings.pool_size:
                raise ValueError("a proxy's label is missing or out of range")
            self.proxy_labels.append((row, np.array(json.loads(text), dtype=float)))

    def _checked_draws(self, records: list[tuple], first_number: int) -> RowDraws:
        numbers, *columns = map(np.array, zip(*records, strict=True))
        draws, pool_size = RowDraws(*columns), self._settings.pool_size
        if numbers[-1] != first_number + len(draws) - 1:
            raise ValueError("a draw is missing")
        if draws.row.dtype.kind != "i" or draws.seen.dtype.kind != "i":
            raise ValueError("a draw's position is not a whole number")
        in_pool = (draws.row >= 0) & (draws.row < pool_size) & (draws.seen >= 0) & (draws.seen <= pool_size)
        bounded = (draws.weight > 0) & (draws.offset + draws.weight <= draws.max_estimate * (1 + 1e-9))
        if not (in_pool & bounded & (draws.variance_ratio > 0) & np.isfinite(columns).all(axis=0)).all():
            raise ValueError("a draw is out of range")
        return draws

    def _take_answers(self, records: list[tuple]) -> None:
        if records and records[-1][0] != len(self.answers) + len(records):
            raise ValueError("an answer is missing")
        if any(row not in self.numbers for _, row, _ in records):
            raise ValueError("an answer has no draw")
        self.answers.update({row: None if text is None else json.loads(text) for _, row, text in records})

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError) as error:
            raise ValueError(f"{self.path} is damaged ({error})") from error
