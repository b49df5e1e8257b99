"""Writing files so that a full disk or a kill leaves what was there before."""

import os
import uuid
from collections.abc import Mapping
from pathlib import Path


def write_atomic(path: str | os.PathLike, data: bytes) -> None:
    """Afterwards the file holds all of `data`, or what it held before."""
    write_together({Path(path): data})


def write_together(files: Mapping[Path, bytes]) -> None:
    """Put every file on disk under a hidden name, and only then rename each into place, in order."""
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
