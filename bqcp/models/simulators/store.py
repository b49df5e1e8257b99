"""Solves that were paid for, kept in the SQLite file of a tuning run. docs/formats.md has the tables."""

import os
from typing import Any

import numpy as np

from bqcp.storage.journal import Format, Journal

VERSION = 1
_SCHEMA = """
CREATE TABLE solves (draw INTEGER NOT NULL, rows BLOB NOT NULL, results BLOB NOT NULL);
CREATE INDEX solves_by_draw ON solves (draw);
CREATE TABLE solve_check (results BLOB NOT NULL);
"""
_ROUNDING = 1e-5  # The relative change in a solve that another machine's arithmetic may explain.


class SolveStore:
    """The solves of one table under one set of draws, by the positions of the draw and of the rows.

    `check` is a fresh solve of a few rows. Opening refuses a file whose simulator gave another.
    """

    def __init__(self, path: str | os.PathLike, identity: dict[str, Any], check: np.ndarray) -> None:
        self._database = Journal(path, Format("solves", VERSION, _SCHEMA), identity, is_first=True)
        with self._database.transaction() as connection:
            stored = connection.execute("SELECT results FROM solve_check").fetchone()
            if stored is None:
                connection.execute("INSERT INTO solve_check VALUES (?)", [check.astype("<f8").tobytes()])
                return
        before = np.frombuffer(stored[0], "<f8")
        if before.size != check.size or not np.allclose(before, check.ravel(), rtol=_ROUNDING, atol=0):
            raise ValueError(
                f"{path} holds the solves of another simulator: this one has changed, or is random. "
                "Use the same simulator, or another file"
            )

    def get(self, draw: int, rows: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """What is stored of these rows, as pairs of some positions and their (positions, k) solves."""
        with self._database.transaction() as connection:
            records = connection.execute("SELECT rows, results FROM solves WHERE draw = ?", [draw]).fetchall()
        parts = []
        for stored, results in records:
            positions = np.frombuffer(stored, "<i8")
            wanted = np.isin(positions, rows)
            parts.append((positions[wanted], np.frombuffer(results, "<f8").reshape(len(wanted), -1)[wanted]))
        return parts

    def put(self, draw: int, rows: np.ndarray, values: np.ndarray) -> None:
        record = [draw, rows.astype("<i8").tobytes(), values.astype("<f8").tobytes()]
        with self._database.transaction() as connection:
            connection.execute("INSERT INTO solves VALUES (?, ?, ?)", record)
