"""What `tune` stores beside its study: which call this is, its split, and the fits that were paid for."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from bqcp.storage.journal import Format, Journal
from bqcp.storage.state import pack, unpack
from bqcp.tables.rows import Rows
from bqcp.tuning import identity
from bqcp.tuning.cross_validation import Fold
from bqcp.tuning.settings import Settings
from bqcp.tuning.split import CALIBRATION, assign_folds, calibration_count, make_folds

VERSION = 2
_SCHEMA = "CREATE TABLE tuning (name TEXT PRIMARY KEY, state BLOB NOT NULL)"


class TuningStore:
    """States by name, in the file `settings.storage`. Without a file it keeps nothing.

    Opening refuses the file of any other call. A resumed run never draws the split or the folds anew.

    Attributes:
        assigned: (n,) the result of `assign_folds`, which says which rows calibrate.
        folds: the folds of the other rows.
        origin: the hash that a study must have for its trials to be reused; None without knobs of the model.
    """

    def __init__(self, settings: Settings, rows: Rows, assigned: np.ndarray | None = None) -> None:
        self.path = settings.storage
        if assigned is None:
            count, folds = (
                calibration_count(settings, rows),
                settings.cv if isinstance(settings.cv, int) else 1,
            )
            assigned = assign_folds(rows, count, settings.seed, folds)
        else:  # a split that follows time
            count = int(np.sum(assigned == CALIBRATION))
        self.folds = make_folds(settings, rows, assigned)  # before the file is made, since it may refuse `cv`
        self._database = None if self.path is None else _open_database(self.path, settings, rows, count)
        self.assigned: np.ndarray = self._first_stored("folds", assigned)
        if isinstance(settings.cv, int):
            self.folds = make_folds(settings, rows, self.assigned)
        else:
            self.folds = [Fold(*pair) for pair in self._first_stored("cv", list(map(list, self.folds)))]
        self.origin = (
            identity.origin(settings, rows, self.assigned) if settings.candidates.model_space else None
        )
        if self.path is not None:
            behaviour = identity.behaviour(settings, rows.take(np.flatnonzero(self.assigned != CALIBRATION)))
            identity.check_behaviour(self._first_stored("behaviour", behaviour), behaviour, self.path)

    def get(self, name: str) -> Any:
        """The state of that name, or None."""
        if self._database is None:
            return None
        with self._database.transaction() as connection:
            row = connection.execute("SELECT state FROM tuning WHERE name = ?", [name]).fetchone()
        return None if row is None else unpack(row[0])

    def put(self, name: str, make_state: Callable[[], Any]) -> None:
        """Store a state, unless there is one of that name. It is only made if there is a file."""
        if self._database is not None:
            data = pack(make_state())
            with self._database.transaction() as connection:
                connection.execute("INSERT OR IGNORE INTO tuning VALUES (?, ?)", [name, data])

    def delete_if_no_work(self) -> None:
        """Remove a file that holds no fit and no successful trial, since it could only block another call."""
        if self._database is None or self._database.path is None or not self._database.path.exists():
            return
        with self._database.transaction() as connection:
            kinds = {kind for (kind,) in connection.execute("SELECT kind FROM formats")}
            names = {name for (name,) in connection.execute("SELECT name FROM tuning")}
            if kinds - {"tuning", "study"} or names - {"folds", "cv", "behaviour"}:
                return
            if (
                "study" in kinds
                and connection.execute("SELECT 1 FROM trials WHERE state = 'done'").fetchone()
            ):
                return
        self._database.path.unlink()

    def _first_stored(self, name: str, state: Any) -> Any:
        """What the first run stored under the name. If this is the first run, that is `state`."""
        self.put(name, lambda: state)
        return state if self._database is None else self.get(name)


@contextmanager
def open_store(settings: Settings, rows: Rows, assigned: np.ndarray | None = None) -> Iterator[TuningStore]:
    """The store of this call. A failure before any paid work leaves no file behind."""
    store = TuningStore(settings, rows, assigned)
    try:
        yield store
    except BaseException:
        store.delete_if_no_work()
        raise


def _open_database(path: str | os.PathLike, settings: Settings, rows: Rows, count: int) -> Journal:
    description = identity.describe_call(settings, rows, count)
    try:
        database = Journal(path, Format("tuning", VERSION, _SCHEMA), description)
    except ValueError as refusal:
        if rows.outputs is None or not Path(path).is_file():
            raise
        try:
            database = Journal(
                path, Format("tuning", VERSION, _SCHEMA), description | identity.version_1(settings, rows)
            )
        except ValueError:
            raise refusal from None
    with database.transaction() as connection:
        has_study = connection.execute("SELECT 1 FROM formats WHERE kind = 'study'").fetchone()
        if has_study and not connection.execute("SELECT 1 FROM tuning").fetchone():
            raise ValueError(
                f"{path} holds a study but no record of its data, so tune cannot resume it: "
                "its trials may have seen the calibration rows. Use another file"
            )
    return database
