"""A stream's tracks and waiting rows: in memory, or in SQLite. docs/formats.md describes the file."""

import json
import os
import sqlite3
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Protocol

from bqcp.storage.journal import Format, Journal
from bqcp.storage.state import pack, unpack
from bqcp.streaming.scoring import StreamSetup
from bqcp.streaming.status import History
from bqcp.streaming.track import Track
from bqcp.tables.labels import plain

VERSION = 1
_SCHEMA = """
CREATE TABLE stream_head (id INTEGER PRIMARY KEY, state BLOB NOT NULL);
CREATE TABLE stream_tracks (place INTEGER PRIMARY KEY, state BLOB NOT NULL);
CREATE TABLE stream_waiting ("row" INTEGER PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE stream_labels ("row" INTEGER PRIMARY KEY, label BLOB NOT NULL);
"""
_LABELS_IN_MEMORY = 10_000  # the latest, with which a repeated label can be compared


@dataclass
class Head:
    """What belongs to no one track."""

    issued: int = 0
    new_groups: list = field(default_factory=list)  # those that calibration did not have, as they came
    last_update: str = ""  # a hash of the latest labels that came without their rows
    history: History = field(default_factory=History)


class StreamStore(Protocol):
    """Everything else here may be used only inside a `transaction`, which keeps other threads out."""

    head: Head

    def transaction(self, write: bool = True) -> AbstractContextManager: ...

    def track(self, place: int) -> Track:
        """The track at a place, which is started if need be. Changes to it are kept."""

    def tracks(self) -> list[Track]:
        """Those that have been started."""

    def add(self, rows: range, records: list[bytes]) -> None: ...

    def oldest(self, count: int) -> list[int]:
        """Up to so many of the rows that are waiting."""

    def records(self, rows: list[int]) -> list[bytes | None]:
        """None for a row that is not waiting."""

    def labels(self, rows: list[int]) -> list[bytes | None]:
        """None for a row whose label is not known, or no longer."""

    def close(self, rows: list[int], labels: list[bytes]) -> None:
        """Replace the records of waiting rows with their labels."""


class MemoryStore:
    def __init__(self, setup: StreamSetup) -> None:
        self.head, self._setup, self._lock = Head(), setup, threading.RLock()
        self._tracks: dict[int, Track] = {}
        # Unlike a dict, these find their first entry at once, however many have been removed.
        self._waiting: OrderedDict[int, bytes] = OrderedDict()
        self._labels: OrderedDict[int, bytes] = OrderedDict()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    def transaction(self, write: bool = True) -> AbstractContextManager:
        return self._lock

    def track(self, place: int) -> Track:
        if place not in self._tracks:
            self._tracks[place] = self._setup.start_track(place)
        return self._tracks[place]

    def tracks(self) -> list[Track]:
        return [self._tracks[place] for place in sorted(self._tracks)]

    def add(self, rows: range, records: list[bytes]) -> None:
        self._waiting.update(zip(rows, records, strict=True))

    def oldest(self, count: int) -> list[int]:
        return list(islice(self._waiting, count))

    def records(self, rows: list[int]) -> list[bytes | None]:
        return list(map(self._waiting.get, rows))

    def labels(self, rows: list[int]) -> list[bytes | None]:
        return list(map(self._labels.get, rows))

    def close(self, rows: list[int], labels: list[bytes]) -> None:
        for row, label in zip(rows, labels, strict=True):
            del self._waiting[row]
            self._labels[row] = label
        while len(self._labels) > _LABELS_IN_MEMORY:
            self._labels.popitem(last=False)


class FileStore:
    """Each transaction reads what it needs from the file, so that processes can share a stream."""

    def __init__(self, setup: StreamSetup, path: str | os.PathLike) -> None:
        self.database = Journal(path, Format("stream", VERSION, _SCHEMA), setup.identity())
        self.head, self._setup = Head(), setup
        self._tracks: dict[int, Track] = {}
        self._connection: sqlite3.Connection | None = None

    @contextmanager
    def transaction(self, write: bool = True) -> Iterator[None]:
        """All of the block's changes are stored, or none. Inner blocks join the outer."""
        with self.database.transaction() as connection:
            if self._connection is not None:
                yield
                return
            self._connection = connection
            try:
                self._read_head()
                yield
                if write:
                    self._write()
            finally:
                self._connection, self._tracks = None, {}

    def track(self, place: int) -> Track:
        if place not in self._tracks:
            stored = self._sql.execute("SELECT state FROM stream_tracks WHERE place = ?", [place]).fetchone()
            track = self._setup.start_track(place) if stored is None else self._setup.blank_track(place)
            if stored is not None:
                with self._reading():
                    track.restore(unpack(stored[0]))
            self._tracks[place] = track
        return self._tracks[place]

    def tracks(self) -> list[Track]:
        stored = {place for (place,) in self._sql.execute("SELECT place FROM stream_tracks")}
        return [self.track(place) for place in sorted(stored | set(self._tracks))]

    def add(self, rows: range, records: list[bytes]) -> None:
        self._sql.executemany("INSERT INTO stream_waiting VALUES (?, ?)", zip(rows, records, strict=True))

    def oldest(self, count: int) -> list[int]:
        query = 'SELECT "row" FROM stream_waiting ORDER BY "row" LIMIT ?'
        return [row for (row,) in self._sql.execute(query, [count])]

    def records(self, rows: list[int]) -> list[bytes | None]:
        return self._look_up("stream_waiting", rows)

    def labels(self, rows: list[int]) -> list[bytes | None]:
        return self._look_up("stream_labels", rows)

    def close(self, rows: list[int], labels: list[bytes]) -> None:
        self._sql.executemany('DELETE FROM stream_waiting WHERE "row" = ?', zip(rows))
        self._sql.executemany("INSERT INTO stream_labels VALUES (?, ?)", zip(rows, labels, strict=True))

    @property
    def _sql(self) -> sqlite3.Connection:
        assert self._connection is not None, "the store is used only in a transaction"
        return self._connection

    def _look_up(self, table: str, rows: list[int]) -> list[bytes | None]:
        query = f'SELECT * FROM {table} WHERE "row" IN (SELECT value FROM json_each(?))'
        return list(map(dict(self._sql.execute(query, [json.dumps(rows)])).get, rows))

    def _read_head(self) -> None:
        self.head = Head()
        if stored := self._sql.execute("SELECT state FROM stream_head").fetchone():
            with self._reading():
                state = unpack(stored[0])
                self.head = Head(state["issued"], list(map(plain, state["new_groups"])), state["last_update"])
                self.head.history.restore(state["history"])

    def _write(self) -> None:
        head = pack(vars(self.head) | {"history": self.head.history.to_state()})
        self._sql.execute("INSERT OR REPLACE INTO stream_head VALUES (0, ?)", [head])
        tracks = ((place, pack(track.to_state())) for place, track in self._tracks.items())
        self._sql.executemany("INSERT OR REPLACE INTO stream_tracks VALUES (?, ?)", tracks)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise ValueError(f"{self.database.path} is damaged ({error})") from error
