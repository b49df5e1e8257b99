"""Write files so that a full disk, a kill or a second process never loses what was there before."""

import errno
import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

LOCK_FILE = ".bqcp.lock"


@contextmanager
def lock_folder(folder: Path, *, wait_seconds: float = 60) -> Iterator[None]:
    """Create the folder, and keep other threads and processes from locking it until the block ends.

    The thread that holds the lock may take it again. The operating system frees it when a process dies, so
    the empty file `LOCK_FILE`, which may stay in the folder, never needs deleting.

    Raises:
        TimeoutError: if the folder is still locked after `wait_seconds`.
    """
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.resolve() / LOCK_FILE, is_singleton=True)
    try:
        lock.acquire(timeout=wait_seconds)
    except Timeout:
        advice = "another bqcp is writing to this folder; wait for it to finish, or choose another folder"
        raise TimeoutError(errno.ETIMEDOUT, advice, str(folder)) from None
    try:
        yield
    finally:
        lock.release()


def is_free(path: Path) -> bool:
    """Whether writing to this path can lose nothing, because no file or an empty one is there."""
    return not path.exists() or (path.is_file() and path.stat().st_size == 0)


def write_safely(files: Mapping[Path, bytes], *, is_ours: Callable[[Path], bool]) -> None:
    """Put every file on disk under a hidden name, and only then rename each into place, in order.

    Args:
        files: the contents for each path.
        is_ours: says whether the file now at a path may be replaced. It is not asked about a free path.

    Raises:
        FileExistsError: if a file may not be replaced. Nothing has then been written.
    """
    for path in files:
        if not (is_free(path) or is_ours(path)):
            advice = "bqcp did not write this file, or it has changed since; move it, or choose another place"
            raise FileExistsError(errno.EEXIST, advice, str(path))
    drafts = {path: path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.part") for path in files}
    try:
        for path, data in files.items():
            try:
                _write_through(drafts[path], data)
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(path)) from error
        for path, draft in drafts.items():
            os.replace(draft, path)
    finally:
        for draft in drafts.values():
            if draft.exists():
                draft.unlink()


def _write_through(path: Path, data: bytes) -> None:
    with open(path, "xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
