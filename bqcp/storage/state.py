"""Nested plain data as bytes: a NumPy ``.npz`` archive that holds no pickle.

The archive has one member ``state.json`` and one member ``<number>.npy`` for each array. In the JSON, an
object whose only key starts with ``$`` stands for a value that JSON lacks.
"""

import io
import json
import math
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np

VERSION = 1

State = Any  # dicts and lists of None, bool, int, float, str, bytes and arrays that hold no objects


def pack(state: State) -> bytes:
    """Equal states give equal bytes. Tuples come back as lists, and NumPy scalars as Python's."""
    arrays: list[np.ndarray] = []
    text = json.dumps({"version": VERSION, "state": _encode(state, arrays)}, allow_nan=False)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo("state.json"), text)
        for number, array in enumerate(arrays):
            with archive.open(zipfile.ZipInfo(f"{number}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
    return buffer.getvalue()


def unpack(data: bytes) -> State:
    """The state that `pack` was given. Raises ValueError if the bytes are damaged or too new."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
                raise ValueError("it holds compressed members")
            header = json.loads(archive.read("state.json"))
            if header["version"] <= VERSION:
                return _decode(header["state"], archive)
    except Exception as error:  # the zip, JSON and array readers raise many kinds on damaged bytes
        raise ValueError(f"the stored data is damaged, or was not written by bqcp ({error})") from error
    raise ValueError(newer_format("the stored data", header["version"], VERSION))


def newer_format(what: str, found: Any, known: int) -> str:
    return (
        f"{what} has format version {found}, which is newer than the version {known} "
        "that this bqcp reads; upgrade bqcp"
    )


def _encode(value: Any, arrays: list[np.ndarray]) -> Any:
    if isinstance(value, np.bool_ | np.number | np.str_):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, bytes):
        arrays.append(np.frombuffer(value, np.uint8))
        return {"$bytes": len(arrays) - 1}
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        arrays.append(value)
        return {"$array": len(arrays) - 1}
    if isinstance(value, list | tuple):
        return [_encode(item, arrays) for item in value]
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: _encode(item, arrays) for key, item in value.items()}
        return {"$items": _encode(list(value.items()), arrays)}
    kind = "an array of objects" if isinstance(value, np.ndarray) else f"a {type(value).__name__}"
    raise TypeError(f"cannot store {kind}: only numbers, text, lists, dicts and plain arrays are stored")


def _decode(value: Any, archive: zipfile.ZipFile) -> Any:
    match value:
        case {"$float": text}:
            return float(text)
        case {"$bytes": number}:
            return _read_array(archive, number).tobytes()
        case {"$array": number}:
            return _read_array(archive, number)
        case {"$items": items}:
            return {_hashable(key): item for key, item in _decode(items, archive)}
        case dict():
            return {key: _decode(item, archive) for key, item in value.items()}
        case list():
            return [_decode(item, archive) for item in value]
    return value


def _read_array(archive: zipfile.ZipFile, number: int) -> np.ndarray:
    # Reading the whole member first verifies its checksum before its header is believed.
    return np.lib.format.read_array(io.BytesIO(archive.read(f"{number}.npy")), allow_pickle=False)


def _hashable(key: Any) -> Any:
    return tuple(map(_hashable, key)) if isinstance(key, list) else key
