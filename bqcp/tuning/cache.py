"""What `tune` stores beside its study: which job this is, its split, and fits that were paid for."""

import os
from collections.abc import Callable
from typing import Any

from bqcp.storage.database import Database
from bqcp.storage.state import pack, unpack

VERSION = 1
_SCHEMA = "CREATE TABLE tuning (name TEXT PRIMARY KEY, state BLOB NOT NULL)"


class Cache:
    """States by name. Without a path it keeps nothing. Opening refuses the storage of any other job."""

    def __init__(self, path: str | os.PathLike | None, identity: Callable[[], dict]) -> None:
        self.path = path
        self._database = None if path is None else Database(path, "tuning", VERSION, _SCHEMA, identity())
        if self._database is not None:
            with self._database.transaction() as connection:
                has_study = connection.execute("SELECT 1 FROM formats WHERE kind = 'study'").fetchone()
                if has_study and not connection.execute("SELECT 1 FROM tuning").fetchone():
                    raise ValueError(
                        f"{path} holds a study but no record of its data, so tune cannot resume it: "
                        "its trials may have seen the calibration rows. Use another file"
                    )

    def get(self, name: str) -> Any:
        if self._database is None:
            return None
        with self._database.transaction() as connection:
            row = connection.execute("SELECT state FROM tuning WHERE name = ?", [name]).fetchone()
        return None if row is None else unpack(row[0])

    def put(self, name: str, state: Callable[[], Any]) -> None:
        if self._database is not None:
            data = pack(state())
            with self._database.transaction() as connection:
                connection.execute("INSERT OR IGNORE INTO tuning VALUES (?, ?)", [name, data])
