"""An integral's nodes and values in SQLite. Each change is one transaction, so a kill loses none of them."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bqcp.storage.journal import Format, Journal

VERSION = 1

# Arrays are little-endian float64. `node` is θ in the measure's own coordinates. `sampled` says that it comes
# from the measure's sequence, and was neither chosen nor given. `value` is NULL while the node is pending.
_SCHEMA = """
CREATE TABLE integral_nodes (
    number INTEGER PRIMARY KEY,
    node BLOB NOT NULL,
    theta BLOB NOT NULL,
    sampled INTEGER NOT NULL,
    value BLOB,
    is_vector INTEGER
);
"""


class NodeRecord(NamedTuple):
    node: np.ndarray
    theta: np.ndarray
    sampled: bool
    value: np.ndarray | None  # It has the shape () or (m,).


def _blob(array: np.ndarray) -> bytes:
    return np.asarray(array, "<f8").tobytes()


class NodeStore:
    """The nodes of the integral that `identity` describes, in the file at `path` or else in memory.

    A node has `dimension` coordinates and a θ has `size`.
    """

    def __init__(
        self, path: str | os.PathLike | None, identity: dict[str, object], dimension: int, size: int
    ) -> None:
        self.database = Journal(path, Format("integral", VERSION, _SCHEMA), identity)
        self._dimension, self._size = dimension, size

    def records(self) -> list[NodeRecord]:
        """Every node, in the order in which it was asked for or given. Its place is its number."""
        with self.database.transaction() as connection:
            rows = connection.execute("SELECT * FROM integral_nodes ORDER BY number").fetchall()
        records = [self._read(number, row) for number, row in enumerate(rows)]
        if len({record.value.shape for record in records if record.value is not None}) > 1:
            raise ValueError(f"{self.database.path} is damaged: its values differ in shape")
        return records

    def value_shape(self) -> tuple[int, ...] | None:
        """The shape of one value, once there is one."""
        query = "SELECT length(value) / 8, is_vector FROM integral_nodes WHERE value IS NOT NULL LIMIT 1"
        with self.database.transaction() as connection:
            row = connection.execute(query).fetchone()
        return row and row[:1] * row[1]

    def add(self, nodes: np.ndarray, thetas: np.ndarray, sampled: bool) -> list[int]:
        """Store pending nodes (n, d) with their θ, and give their numbers."""
        with self.database.transaction() as connection:
            (first,) = connection.execute("SELECT count(*) FROM integral_nodes").fetchone()
            numbers = list(range(first, first + len(nodes)))
            connection.executemany(
                "INSERT INTO integral_nodes (number, node, theta, sampled) VALUES (?, ?, ?, ?)",
                [(first + i, _blob(nodes[i]), _blob(thetas[i]), sampled) for i in range(len(nodes))],
            )
        return numbers

    def move(self, number: int, node: np.ndarray, theta: np.ndarray) -> None:
        """Put a node where it was really evaluated."""
        with self.database.transaction() as connection:
            query = "UPDATE integral_nodes SET node = ?, theta = ? WHERE number = ?"
            connection.execute(query, [_blob(node), _blob(theta), number])

    def finish(self, numbers: Sequence[int], values: np.ndarray) -> None:
        """Store values (n,) or (n, m). A node that already has one keeps it."""
        with self.database.transaction() as connection:
            connection.executemany(
                "UPDATE integral_nodes SET value = ?, is_vector = ? WHERE number = ? AND value IS NULL",
                [
                    (_blob(value), values.ndim - 1, number)
                    for number, value in zip(numbers, values, strict=True)
                ],
            )

    def _read(self, expected: int, row: tuple) -> NodeRecord:
        try:
            number, node, theta, sampled, value, is_vector = row
            node, theta = np.frombuffer(node, "<f8"), np.frombuffer(theta, "<f8")
            if number != expected or (len(node), len(theta)) != (self._dimension, self._size):
                raise ValueError("it is missing or does not fit the measure")
            if value is not None:
                value = np.frombuffer(value, "<f8").reshape((-1,) if is_vector else ())
            if not np.isfinite(node).all() or (value is not None and not (value < np.inf).all()):
                raise ValueError("it holds NaN or an infinite number")
        except (TypeError, ValueError) as cause:
            raise ValueError(f"{self.database.path} is damaged at node {expected} ({cause})") from cause
        return NodeRecord(node, theta, bool(sampled), value)
