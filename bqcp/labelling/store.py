"""Draws and answers in SQLite. Both are only ever added to, so what is read once stays true."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from bqcp.labelling.draws import Draws
from bqcp.storage.database import Database

VERSION = 1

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


class Store:
    """One job's records, as of the start of the last `current` block.

    Attributes:
        draws: every row asked for, in order.
        numbers: the place of each of those rows in `draws`.
        answers: each answered row's label, or None if it was skipped.
        probe: the outputs of the model that the job began with.
    """

    def __init__(self, path: str | os.PathLike | None, identity: dict, probe: np.ndarray, pool: int) -> None:
        self._database, self._pool = Database(path, "labelling", VERSION, _SCHEMA, identity), pool
        self.path = self._database.path
        self.draws = Draws.none()
        self.numbers: dict[int, int] = {}
        self.answers: dict[int, Any] = {}
        with self.current(), self._database.transaction() as connection:
            stored = connection.execute("SELECT outputs FROM label_probe").fetchone()
            if stored is None:
                connection.execute("INSERT INTO label_probe VALUES (?)", [json.dumps(probe.tolist())])
            with self._reading():
                self.probe = (
                    probe if stored is None else np.array(json.loads(stored[0]), dtype=float, ndmin=2)
                )

    @contextmanager
    def current(self) -> Iterator[None]:
        """Catch up with the file, and keep every other thread and process out until the block ends."""
        with self._database.transaction() as connection:
            query = "SELECT * FROM label_draws WHERE number >= ? ORDER BY number"
            draws = connection.execute(query, [len(self.draws)]).fetchall()
            query = 'SELECT arrival, "row", label FROM label_answers WHERE arrival > ? ORDER BY arrival'
            answers = connection.execute(query, [len(self.answers)]).fetchall()
            with self._reading():
                self._take_draws(draws)
                self._take_answers(answers)
            yield

    def add_draws(self, draws: Draws) -> None:
        numbers = range(len(self.draws), len(self.draws) + len(draws))
        records = zip(numbers, *(column.tolist() for column in draws.columns()), strict=True)
        with self._database.transaction() as connection:
            connection.executemany("INSERT INTO label_draws VALUES (?, ?, ?, ?, ?, ?, ?)", records)

    def add_answers(self, answers: dict[int, Any]) -> None:
        records = [(row, None if label is None else json.dumps(label)) for row, label in answers.items()]
        with self._database.transaction() as connection:
            connection.executemany('INSERT INTO label_answers ("row", label) VALUES (?, ?)', records)

    def _take_draws(self, records: list[tuple]) -> None:
        if not records:
            return
        numbers, *columns = map(np.array, zip(*records, strict=True))
        draws = Draws(*columns)
        if numbers[-1] != len(self.draws) + len(draws) - 1:
            raise ValueError("a draw is missing")
        in_pool = (draws.row >= 0) & (draws.row < self._pool) & (draws.seen >= 0) & (draws.seen <= self._pool)
        bounded = (draws.weight > 0) & (draws.offset + draws.weight <= draws.ceiling * (1 + 1e-9))
        if not (in_pool & bounded & (draws.saving > 0) & np.isfinite(columns).all(axis=0)).all():
            raise ValueError("a draw is out of range")
        self.numbers.update(zip(draws.row.tolist(), numbers.tolist(), strict=True))
        self.draws += draws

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
