"""Tell at once whether the run that started a trial is still alive.

A run holds a lock on an empty file beside the study, and the operating system frees it when the process
dies. The lock is SQLite's: unlike `flock`, a forked worker that outlives its parent does not inherit it.
"""

import glob
import secrets
import sqlite3
from contextlib import closing
from pathlib import Path


class RunLocks:
    """The runs of one study. Call `enter` and `living` inside one of the study's transactions."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._held: dict[str, sqlite3.Connection | None] = {}

    def __reduce__(self) -> tuple[type, tuple[Path | None]]:
        return RunLocks, (self._path,)

    def enter(self) -> str:
        """Take a lock for a new run, and return the run's token."""
        token = secrets.token_hex(8)
        self._held[token] = None if self._path is None else _lock(Path(f"{self._path}-run-{token}"))
        return token

    def leave(self, token: str) -> None:
        """Free a run's lock and remove its file."""
        lock = self._held.pop(token)
        if lock is not None:
            lock.close()
            Path(f"{self._path}-run-{token}").unlink(missing_ok=True)

    def living(self) -> set[str]:
        """The tokens of the runs that are alive. The files of dead ones are removed."""
        tokens = set(self._held)
        if self._path is None:
            return tokens
        for file in self._path.parent.glob(f"{glob.escape(self._path.name)}-run-{'[0-9a-f]' * 16}"):
            if file.name[-16:] in tokens:
                continue
            try:
                with closing(_lock(file)):
                    pass
            except sqlite3.OperationalError:
                tokens.add(file.name[-16:])
            else:
                file.unlink(missing_ok=True)
        return tokens


def _lock(file: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(file, timeout=0, isolation_level=None, check_same_thread=False)
    try:
        connection.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
    except sqlite3.Error:
        connection.close()
        raise
    return connection
