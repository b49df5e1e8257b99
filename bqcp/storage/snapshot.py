"""A hash of each part of a model: its code, and the objects, weights and files that the code reads.

Unlike a `fingerprint`, which names a job for good, a snapshot may change for harmless reasons, such as a new
version of Python. That only costs a few calls of the model, so it errs on the side of seeing a change.
"""

import dis
import hashlib
import io
import logging
import os
import sys
import threading
import weakref
import zlib
from collections import deque
from collections.abc import Iterable, Mapping, Set
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from importlib.util import find_spec
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from tqdm import tqdm

from bqcp.storage.fingerprint import fingerprint, instructions, is_users_file

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, range, slice, type(...)})
# What a model holds to do its work, and which has no say in its answers.
_RESOURCES = (
    *(
        type(threading.Lock()),
        type(threading.RLock()),
        threading.Thread,
        threading.Condition,
        threading.local,
    ),
    *(logging.Logger, io.IOBase, Executor, tqdm, weakref.ref),
)
# Code that uses these may be answered by another machine, of which no snapshot can be taken.
_REMOTE = {"aiohttp", "boto3", "grpc", "http", "httpx", "openai", "requests", "socket", "sqlite3", "urllib"}
_MOST_PARTS = 500_000  # past which asking the model is the cheaper check
_LONG = 64  # A longer container gets one hash in all, so that a snapshot stays small.
# Before each request, a larger array is known by a sample, and a tensor also by torch's count of its writes.
_WHOLE_BYTES, _SAMPLE = 1 << 20, 4_096
_WHOLE_FILE_BYTES = 1 << 26  # A larger file is known by its size and its time.
_HEAP_TYPE = 1 << 9  # the flag of a class that was defined in Python

Children = Iterable[tuple[Any, Any]]


@dataclass(frozen=True)
class Snapshot:
    """The hash of each part, and the part that holds it, by the path that leads to it."""

    hashes: dict[str, Any] = field(default_factory=dict)
    parents: dict[str, str] = field(default_factory=dict)

    def changes(self, known: "Snapshot", volatile: Set[str]) -> set[str]:
        """The parts that differ, came or went, apart from volatile ones and what those have lost."""
        if self.hashes == known.hashes:
            return set()
        changed = {path for path, _ in self.hashes.items() ^ known.hashes.items()} - volatile
        parents = known.parents | self.parents

        def counts(path: str) -> bool:
            parent = parents[path]
            is_in_both = path in self.hashes and path in known.hashes
            return is_in_both or (parent in self.hashes and parent in known.hashes and parent not in volatile)

        return set(filter(counts, changed))


def take_snapshot(
    subject: object, lasting: bool, volatile: Set[str] = frozenset(), known: Snapshot | None = None
) -> Snapshot | None:
    """The snapshot of a model, or None if some of it cannot be seen.

    Args:
        subject: a model, a function, or a list of them.
        lasting: whether to hash every byte, alike in every process, and to hide the names on each path.
            Otherwise the snapshot takes milliseconds, and is for this process only.
        volatile: the paths of counters and caches. Only those of their items that are `known` are followed.
    """
    walk = _Walk(lasting, volatile, known or Snapshot())
    try:
        walk.visit(subject, "", "")
    except Exception:  # Any object may be met, and may refuse to be read in any way.
        return None
    return walk.snapshot


class _Walk:
    def __init__(self, lasting: bool, volatile: Set[str], known: Snapshot) -> None:
        self.snapshot, self._lasting, self._volatile, self._known = Snapshot(), lasting, volatile, known
        self._seen: dict[int, tuple[str, object]] = {}  # It holds each object, so that no id is reused.

    def visit(self, obj: Any, path: str, parent: str) -> None:
        children: Children = ()
        if type(obj) in _SCALARS:
            summary: Any = repr(obj)
        elif id(obj) in self._seen:
            summary = self._seen[id(obj)][0]
        elif len(self._seen) > _MOST_PARTS:
            raise OverflowError("too many parts")
        else:
            self._seen[id(obj)] = path, obj
            summary, children = self._describe(obj, path)
        self.snapshot.hashes[path], self.snapshot.parents[path] = self._hash(summary), parent
        for name, child in children:
            inner = self._hash(f"{path}/{name}") if self._lasting else f"{path}/{name}"
            if path not in self._volatile or inner in self._known.hashes:
                self.visit(child, inner, path)

    def _hash(self, summary: object) -> Any:
        if not self._lasting:
            return hash(summary)
        return hashlib.blake2b(repr(summary).encode(errors="backslashreplace"), digest_size=8).hexdigest()

    def _describe(self, obj: Any, path: str) -> tuple[object, Children]:
        """What stands for an object itself, and the parts that it holds."""
        kind = type(obj)
        if kind.__module__ in ("builtins", "collections") and isinstance(
            obj, dict | list | tuple | Set | deque
        ):
            return self._container(obj, path)
        if isinstance(obj, np.ndarray | np.generic | pd.DataFrame | pd.Series | pd.Index):
            return self._array(obj), ()
        if "torch" in sys.modules and isinstance(obj, sys.modules["torch"].Tensor):
            return self._tensor(obj), ()
        if isinstance(obj, FunctionType):
            return self._function(obj)
        if isinstance(obj, MethodType):
            return "method", [("function", obj.__func__), ("self", obj.__self__)]
        if isinstance(obj, BuiltinFunctionType | np.ufunc):
            return obj.__name__, [("self", getattr(obj, "__self__", None))]
        if isinstance(obj, ModuleType):
            return _library(obj.__name__), ()
        if isinstance(obj, type):
            return self._class(obj)
        if isinstance(obj, PurePath):
            return self._file(str(obj)), ()
        if isinstance(obj, _RESOURCES) or obj is os.environ:
            return kind.__name__, ()
        return kind.__name__, [("class", kind), *self._with_files(_attributes(obj))]

    def _container(self, obj: Any, path: str) -> tuple[object, Children]:
        if isinstance(obj, Mapping):
            items = [
                (
                    repr(key) if type(key) in _SCALARS else place,
                    value if type(key) in _SCALARS else (key, value),
                )
                for place, (key, value) in enumerate(list(obj.items()))
            ]
        else:
            items = list(enumerate(sorted(obj, key=repr) if isinstance(obj, Set) else list(obj)))
        if len(items) <= _LONG or path in self._volatile:
            return tuple(name for name, _ in items), items
        if {type(value) for _, value in items} <= _SCALARS:
            return repr(items), ()
        outer, self.snapshot = self.snapshot, Snapshot()
        for name, value in items:
            self.visit(value, f"{path}/{name}", path)
        inner, self.snapshot = self.snapshot, outer
        return tuple(inner.hashes.items()), ()

    def _array(self, data: Any) -> object:
        shape = data.shape
        if not isinstance(data, np.ndarray | np.generic):
            return shape, fingerprint(data if self._lasting else data.take(_sample(len(data))))
        if not self._lasting and data.nbytes > _WHOLE_BYTES:
            data = data.flat[_sample(data.size)]
        if data.dtype.hasobject:
            hashes = take_snapshot([data.ravel().tolist()], self._lasting)
            assert hashes is not None, "an item cannot be seen"
            return shape, tuple(hashes.hashes.values())
        if data.dtype.names:  # The padding between its fields holds anything.
            return shape, tuple(self._array(data[name]) for name in data.dtype.names)
        raw = np.ascontiguousarray(data).reshape(-1).view(np.uint8).data
        return shape, data.dtype.str, hashlib.sha256(raw).hexdigest() if self._lasting else zlib.crc32(raw)

    def _tensor(self, tensor: Any) -> object:
        writes = 0 if self._lasting or tensor.is_inference() else tensor._version
        flat = tensor.detach().reshape(-1)
        if not self._lasting:
            flat = flat[:: max(1, len(flat) // _SAMPLE) | 1]
        torch = sys.modules["torch"]
        raw = flat.cpu().clone(memory_format=torch.contiguous_format).view(torch.uint8)
        return tuple(tensor.shape), str(tensor.dtype), writes, self._array(raw.numpy())

    def _function(self, function: FunctionType) -> tuple[object, Children]:
        code = _read_code(function.__code__)
        values = {
            "<defaults>": function.__defaults__,
            "<keywords>": function.__kwdefaults__,
            **vars(function),
        }
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                values[name] = cell.cell_contents
        if not is_users_file(function.__code__.co_filename):
            return (code.digest, _library(function.__module__ or "")), values.items()
        values |= {name: function.__globals__[name] for name in code.names if name in function.__globals__}
        for name, module in list(values.items()):
            if isinstance(module, ModuleType) and is_users_file(getattr(module, "__file__", None)):
                values |= {f"{name}.{key}": vars(module)[key] for key in code.names if key in vars(module)}
        for name in code.imports:  # inside the function, so that the module may not be loaded yet
            origin = getattr(name not in ("", "__main__") and find_spec(name), "origin", None)
            values[f"import {name}"] = (
                PurePath(origin) if origin and is_users_file(origin) else _library(name)[0]
            )
        if not {"environ", "getenv"}.isdisjoint(code.names):
            values |= {f"${text}": os.environ.get(text) for text in code.texts if text.isidentifier()}
        texts = [(f"<text {place}>", text) for place, text in enumerate(code.texts) if _may_be_file(text)]
        return code.digest, self._with_files([*values.items(), *texts])

    def _class(self, kind: type) -> tuple[object, Children]:
        members: dict[str, object] = {}
        for base in _users_bases(kind):
            for name, member in list(vars(base).items()):
                member = member.fget if isinstance(member, property) else member
                member = member.__func__ if isinstance(member, staticmethod | classmethod) else member
                is_data = not name.startswith(("__", "_abc_", "_sklearn_")) and not hasattr(member, "__get__")
                if is_data or isinstance(member, FunctionType):
                    members[f"{base.__name__}.{name}"] = member
        return (kind.__qualname__, None if members else _library(kind.__module__)), members.items()

    def _with_files(self, parts: Children) -> Children:
        """The parts, and the file that any of them names, such as a solver or a file of weights."""
        for name, value in parts:
            yield name, value
            if type(value) is str and _may_be_file(value):
                yield f"{name} as a file", PurePath(value)

    def _file(self, name: str) -> object:
        if not os.path.isfile(name):
            return name
        found = os.stat(name)
        if not self._lasting or found.st_size > _WHOLE_FILE_BYTES:
            return name, found.st_size, found.st_mtime_ns
        with open(name, "rb") as file:
            return name, hashlib.file_digest(file, "sha256").hexdigest()


class _Code(NamedTuple):
    digest: str
    names: tuple[str, ...]  # of the globals and the attributes that it reads
    texts: tuple[str, ...]
    imports: tuple[str, ...]


@lru_cache(maxsize=4_096)
def _read_code(code: CodeType) -> _Code:
    """The steps that run, and not the source, which may have been edited since it was loaded."""
    steps = [step for step in instructions(code) if not isinstance(step.argval, CodeType)]
    listing = [
        (step.opname, sorted(map(repr, step.argval)) if isinstance(step.argval, frozenset) else step.argval)
        for step in steps
    ]
    constants = [step.argval for step in steps if step.opcode in dis.hasconst]
    items = [item for value in constants for item in (value if isinstance(value, tuple) else [value])]
    return _Code(
        hashlib.sha256(ascii(listing).encode()).hexdigest(),
        tuple(dict.fromkeys(step.argval for step in steps if step.opcode in dis.hasname)),
        tuple(item for item in items if isinstance(item, str)),
        tuple(step.argval.partition(".")[0] for step in steps if step.opname == "IMPORT_NAME"),
    )


def _attributes(obj: Any) -> Children:
    """What an object holds. One with parts in compiled code, such as a booster, gives them as for pickle."""
    is_python = all(base is object or base.__flags__ & _HEAP_TYPE for base in type(obj).__mro__)
    if not is_python or type(obj).__new__ is not object.__new__ and not hasattr(obj, "__dict__"):
        made = obj.__reduce_ex__(2)
        made = [made] if isinstance(made, str) else made[1:]
        return enumerate(part if place < 2 or part is None else list(part) for place, part in enumerate(made))
    state: Any = object.__getstate__(obj) or {}
    state = {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else dict(state)
    if any(type(value).__module__ in ("ctypes", "_catboost") for value in state.values()):
        return [("state", obj.__getstate__())]
    return state.items()


@lru_cache(maxsize=4_096)
def _users_bases(kind: type) -> list[type]:
    """A class that was typed at a prompt has a module without a file."""
    modules = [(base, sys.modules.get(base.__module__)) for base in kind.__mro__]
    return [
        base
        for base, module in modules
        if module is None or module.__name__ == "__main__" or is_users_file(getattr(module, "__file__", None))
    ]


def _library(module: str) -> tuple[str, str]:
    """A package's name and version. Raises ConnectionError for one that reaches other machines."""
    package = module.partition(".")[0]
    if package in _REMOTE:
        raise ConnectionError(f"{package} reaches outside this process")
    return package, str(vars(sys.modules.get(package, sys)).get("__version__"))


def _may_be_file(text: str) -> bool:
    return len(text) < 1_000 and ("." in text or os.sep in text) and "\n" not in text


def _sample(count: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, _SAMPLE)).astype(np.intp)
