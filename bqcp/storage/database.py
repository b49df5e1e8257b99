"""A versioned SQLite file that belongs to one job, and that threads and processes can share."""

import errno
import json
import os
import reprlib
import sqlite3
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from bqcp.storage.state import newer_format

_WAIT_SECONDS = 60
_FORMATS = "CREATE TABLE formats (kind TEXT PRIMARY KEY, version INTEGER NOT NULL, identity TEXT NOT NULL)"
_SYSTEM_ERRORS = {
    sqlite3.SQLITE_FULL: errno.ENOSPC,
    sqlite3.SQLITE_IOERR: errno.EIO,
    sqlite3.SQLITE_CANTOPEN: errno.EIO,
    sqlite3.SQLITE_READONLY: errno.EACCES,
    sqlite3.SQLITE_PERM: errno.EACCES,
    sqlite3.SQLITE_BUSY: errno.ETIMEDOUT,
}
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


class Database:
    """The tables of one `kind` in the file at `path`, or in memory if that is None.

    `schema` is the SQL that creates them, and `identity` a JSON dict that describes the job. Opening
    refuses a damaged file, a newer version and another identity, and then changes nothing. A kind that
    `is_first` is never added to a file that holds another.
    """

    path: Path | None
    _open: sqlite3.Connection | None

    def __init__(
        self,
        path: str | os.PathLike | None,
        kind: str,
        version: int,
        schema: str,
        identity: dict,
        *,
        is_first: bool = False,
    ) -> None:
        self._attach(None if path is None else Path(path).resolve())
        if self.path is not None:
            if self.path.is_dir():
                raise ValueError(f"storage must be a file, but {self.path} is a folder")
            self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._connect(mode="rwc") as connection:
            problem = connection.execute("PRAGMA quick_check(1)").fetchone()[0]
            if problem != "ok":
                raise ValueError(f"{self._name} is damaged ({problem})")
        self.open_kind(kind, version, schema, identity, is_first=is_first)

    def open_kind(
        self, kind: str, version: int, schema: str, identity: dict, *, is_first: bool = False
    ) -> None:
        """Create the tables of a kind, or check those that are there. One file can hold several kinds."""
        identity_text = json.dumps(identity, default=lambda value: value.tolist())
        with self.transaction() as connection:
            tables = [name for (name,) in connection.execute("SELECT name FROM sqlite_master")]
            if not tables:
                connection.execute(_FORMATS)
            elif "formats" not in tables:
                raise ValueError(f"{self._name} is a database that bqcp did not write")
            row = connection.execute(
                "SELECT version, identity FROM formats WHERE kind = ?", [kind]
            ).fetchone()
            if row is None and is_first and connection.execute("SELECT 1 FROM formats").fetchone():
                raise ValueError(
                    f"{self._name} holds storage for another job, with no {kind}; use another file"
                )
            if row is None:
                for statement in _statements(schema):
                    connection.execute(statement)
                connection.execute("INSERT INTO formats VALUES (?, ?, ?)", [kind, version, identity_text])
            else:
                self._check(kind, row[0], row[1], version, json.loads(identity_text))

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """The only writer until the block ends; all of it is stored or none. Inner blocks join the outer."""
        with self._lock:
            if self._open is not None:
                yield self._open
                return
            with self._connect() as connection:
                try:
                    self._open = connection
                    connection.execute("BEGIN IMMEDIATE")
                    yield connection
                    connection.commit()
                finally:
                    self._open = None
                    connection.rollback()

    def snapshot(self) -> bytes:
        """The bytes of a file with everything that is stored, of every kind."""
        with self._lock, self._connect() as connection, _temporary_database() as (path, copy):
            if self._open is not None:  # SQLite would wait for ever
                raise RuntimeError("a database cannot be copied in the middle of a transaction")
            connection.backup(copy)
            return path.read_bytes()

    def __getstate__(self) -> tuple[Path | None, bytes | None]:
        return self.path, self.snapshot() if self.path is None else None

    def __setstate__(self, state: tuple[Path | None, bytes | None]) -> None:
        self._attach(*state)

    def _attach(self, path: Path | None, contents: bytes | None = None) -> None:
        self.path = path
        self._name = "the storage in memory" if path is None else str(path)
        self._lock = threading.RLock()
        self._open = None
        if path is None:
            self._memory = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
            weakref.finalize(self, self._memory.close)
            if contents is not None:
                with _temporary_database(contents) as (_, copy):
                    copy.backup(self._memory)

    @contextmanager
    def _connect(self, mode: str = "rw") -> Iterator[sqlite3.Connection]:
        """A file is open only while in use, so there is nothing to close and nothing that a fork shares."""
        try:
            if self.path is None:
                yield self._memory
                return
            address = f"{self.path.as_uri()}?mode={mode}"
            with closing(
                sqlite3.connect(address, timeout=_WAIT_SECONDS, isolation_level=None, uri=True)
            ) as connection:
                yield connection
        except sqlite3.DatabaseError as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code in _SYSTEM_ERRORS:
                raise OSError(_SYSTEM_ERRORS[code], str(error), self._name) from error
            if "STRICT" in str(error) and sqlite3.sqlite_version_info < (3, 37):
                raise ValueError(
                    f"{self._name} needs SQLite 3.37 or newer, and this Python has {sqlite3.sqlite_version}"
                ) from error
            if code in _DAMAGE or "decode" in str(error):
                raise ValueError(f"{self._name} is damaged, or was not written by bqcp ({error})") from error
            raise

    def _check(self, kind: str, stored_version: int, stored: str, version: int, identity: dict) -> None:
        try:
            is_newer, stored_identity = stored_version > version, dict(json.loads(stored))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{self._name} is damaged ({error})") from error
        if is_newer:
            raise ValueError(newer_format(f"the {kind} storage in {self._name}", stored_version, version))
        differences = list(_differences(stored_identity, identity, ""))
        if differences:
            raise ValueError(
                f"{self._name} holds {kind} storage for another job: {'; '.join(differences[:5])}. "
                "Use the same settings, or another file"
            )


def stored_version(path: Path, kind: str) -> int | None:
    """The format version of a kind, or None if the file lacks it. Opening the file reports any damage."""
    with (
        suppress(sqlite3.DatabaseError),
        closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=rw", uri=True)) as connection,
    ):
        return dict(connection.execute("SELECT kind, version FROM formats")).get(kind)
    return None


@contextmanager
def _temporary_database(contents: bytes = b"") -> Iterator[tuple[Path, sqlite3.Connection]]:
    """A file through which to copy a database, because `Connection.serialize` needs SQLite 3.36."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "copy.sqlite"
        path.write_bytes(contents)
        with closing(sqlite3.connect(path)) as connection:
            yield path, connection


def _statements(script: str) -> Iterator[str]:
    """One at a time, because `executescript` would end the transaction."""
    statement = ""
    for piece in script.split(";"):
        statement += piece + ";"
        if sqlite3.complete_statement(statement):
            yield statement
            statement = ""


def _differences(stored: object, given: object, name: str) -> Iterator[str]:
    if isinstance(stored, dict) and isinstance(given, dict):
        for key in {**stored, **given}:
            inner = f"{name}.{key}" if name else key
            yield from _differences(stored.get(key), given.get(key), inner)
    elif stored != given and json.dumps(stored) != json.dumps(given):  # the second test equates NaNs
        show = reprlib.Repr()
        show.maxstring, show.maxlist, show.maxdict = 80, 12, 12
        yield f"{name} was {show.repr(stored)} and is now {show.repr(given)}"
