"""A hash of data and settings that is the same in every process and library version.

It tells whether a stored job is the one that was asked for. Whether a fitted model has changed is judged by
`Identity` instead.
"""

import ast
import dis
import functools
import hashlib
import inspect
import json
import site
import sysconfig
import textwrap
from argparse import Namespace
from collections.abc import Iterator, Mapping, Set, Sized
from dataclasses import is_dataclass
from enum import Enum
from functools import partial
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from bqcp.checks import to_numpy, without_string_views

PLAIN = (type(None), bool, int, float, str)

_LIBRARIES = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
_SETTINGS = (*PLAIN, tuple, list, dict, set, frozenset, range, Namespace, SimpleNamespace, PurePath, Enum)
_MUTATING_METHODS = {"add", "append", "clear", "extend", "insert", "pop", "remove", "setdefault", "update"}


def is_library(code: CodeType) -> bool:
    """Whether this code was installed, as opposed to written by the user."""
    return code.co_filename.startswith(_LIBRARIES)


def normalised_source(code: CodeType) -> str | list:
    """The text without comments or layout; of a lambda, without the statement that it stands in."""
    outline = [code.co_names, [value for value in code.co_consts if isinstance(value, PLAIN)]]
    try:
        if code.co_name != "<lambda>":
            return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(code))))
        nodes = ast.walk(ast.parse("".join(inspect.findsource(code)[0])))
    except (OSError, SyntaxError):  # typed at a prompt
        return outline
    lambdas = [node for node in nodes if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno]
    return [code.co_names, *map(ast.unparse, lambdas)]


def used_by(owner: FunctionType | type) -> dict[str, object]:
    """The methods of a user's class, or the global settings and functions that a user's function reads.

    A global that the function itself changes, such as a counter or a cache, is left out.
    """
    if isinstance(owner, type):
        members = {name: member for base in owner.__mro__[::-1] for name, member in vars(base).items()}
        functions = {
            name: inspect.unwrap(member if isinstance(member, FunctionType) else member.__func__)
            for name, member in members.items()
            if isinstance(member, FunctionType | staticmethod | classmethod)
        }
        return {name: function for name, function in functions.items() if _is_users(function)}
    function = inspect.unwrap(owner)
    if not _is_users(function):
        return {}
    steps = list(instructions(function.__code__))
    read = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    changed = {step.argval for step in steps if step.opname == "STORE_GLOBAL"} | _mutated(function.__code__)
    values = {name: function.__globals__[name] for name in (read - changed) & function.__globals__.keys()}
    # Of a user's module of settings, the function depends on the attributes that it names.
    attributes = {step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")} - changed
    for name, module in list(values.items()):
        if isinstance(module, ModuleType) and is_users_file(getattr(module, "__file__", None)):
            values |= {f"{name}.{key}": vars(module)[key] for key in attributes & vars(module).keys()}
    return {name: value for name, value in values.items() if _is_setting(value)}


def _is_setting(value: object) -> bool:
    """Whether a value is data or code, and not a resource such as a lock, a logger or a connection."""
    is_array_or_estimator = hasattr(type(value), "__array__") or hasattr(type(value), "get_params")
    return (
        isinstance(value, (*_SETTINGS, FunctionType, partial, type))
        or is_dataclass(value)
        or is_array_or_estimator
    )


def _is_users(function: object) -> bool:
    """Generated methods, such as those of a dataclass, are not: they differ between Python versions."""
    if not isinstance(function, FunctionType) or "__create_fn__" in function.__code__.co_qualname:
        return False
    return is_users_file(function.__code__.co_filename)


def is_users_file(path: str | None) -> bool:
    return (
        path is not None
        and not path.startswith((*_LIBRARIES, "<frozen"))
        and not Path(path).is_relative_to(Path(__file__).parents[1])
    )


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Those of inner functions and comprehensions too."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from instructions(constant)


def _mutated(code: CodeType) -> set[str]:
    """The names in statements such as `name[key] = value`, `name.count += 1` and `name.append(value)`."""
    source = normalised_source(code)
    texts = [source] if isinstance(source, str) else [part for part in source if isinstance(part, str)]
    if not texts:  # without source, an attribute's name is the only sign
        return set(code.co_names) if _MUTATING_METHODS.intersection(code.co_names) else set()
    names = set()
    for node in ast.walk(ast.parse("\n".join(texts))):
        if isinstance(node, ast.Attribute | ast.Subscript) and (
            isinstance(node.ctx, ast.Store) or getattr(node, "attr", None) in _MUTATING_METHODS
        ):
            names |= {inner.id for inner in ast.walk(node.value) if isinstance(inner, ast.Name)}
    return names


_BLOCK = 1 << 20  # values that are converted and hashed at a time


def fingerprint(obj: object, *, follow_globals: bool = False) -> str:
    """32 hex digits that depend on what `obj` holds, and not on how it is laid out in memory.

    A frame counts by its column names and values, without its index. An estimator counts by its class and
    the parameters that differ from their defaults, without what it has learned. A user's function counts
    by its source, defaults and captured constants, and a library's by its name. Stored files hold these
    hashes, so they must never change.

    With `follow_globals`, the methods of a user's classes count too, and so do the global settings and
    functions that a user's code reads, however indirectly.
    """
    code: list[FunctionType | type] = []
    description = _describe(obj, (), code)
    if follow_globals:
        # Describing what one function uses appends to `code`, so this also visits what that uses.
        used = [_describe(values, (), code) for owner in code if (values := used_by(owner))]
        description = [description, sorted(used, key=json.dumps)] if used else description
    return hashlib.sha256(json.dumps(description).encode()).hexdigest()[:32]


def _describe(obj: object, parents: tuple[int, ...], code: list[FunctionType | type]) -> object:
    """Plain values for JSON. Each function and class that is met on the way is appended to `code`, once."""
    if isinstance(obj, np.bool_ | np.number):
        return obj.item()
    if isinstance(obj, PLAIN):
        return obj
    if id(obj) in parents:
        return ["cycle"]
    inner = functools.partial(_describe, parents=(*parents, id(obj)), code=code)
    if (owner := obj if isinstance(obj, FunctionType | type) else type(obj)) not in code:
        code.append(owner)
    if isinstance(obj, list | tuple | range):
        return [item if type(item) in PLAIN else inner(item) for item in obj]
    if isinstance(obj, Mapping):
        return {"dict": sorted(([inner(key), inner(item)] for key, item in obj.items()), key=json.dumps)}
    if isinstance(obj, Set):
        return {"set": sorted(map(inner, obj), key=json.dumps)}
    if isinstance(obj, np.ndarray):
        if obj.dtype.kind in "biufmM":
            return {"array": [obj.shape, _digest(obj)]}
        flat = obj.astype(object).ravel()
        flat[pd.isna(flat)] = None
        return {"array": [obj.shape, inner(flat.tolist())]}
    if isinstance(obj, type):
        return {"class": _name(obj)}
    if isinstance(obj, FunctionType):
        return {"function": inner(_function(obj))}
    return {_name(type(obj)) if not _is_data(obj) else "data": inner(_contents(obj))}


def _is_data(obj: object) -> bool:
    return isinstance(obj, pd.DataFrame) or sparse.issparse(obj) or hasattr(type(obj), "__array__")


def _contents(obj: Any) -> object:
    if isinstance(obj, pd.DataFrame):
        return [[name, np.asarray(without_string_views(column))] for name, column in obj.items()]
    if sparse.issparse(obj):
        matrix = sparse.csr_array(obj, copy=True)
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
        return [matrix.shape, matrix.indptr, matrix.indices, matrix.data]
    if _is_data(obj):
        return to_numpy(obj)
    if isinstance(obj, functools.partial):
        return [obj.func, obj.args, obj.keywords]
    if inspect.ismethod(obj):
        return [obj.__func__, obj.__self__]
    if inspect.ismodule(obj) or inspect.isbuiltin(obj) or isinstance(obj, np.ufunc):
        return obj.__name__
    if isinstance(obj, np.random.RandomState):
        return obj.get_state()
    if isinstance(obj, np.random.Generator):
        return obj.bit_generator.state
    if hasattr(type(obj), "get_params"):
        return _chosen_parameters(obj)
    if hasattr(type(obj), "state_dict"):
        return obj.state_dict()
    # A Dataset may keep its rows under a private name.
    rows = len(obj) if isinstance(obj, Sized) and hasattr(obj, "__getitem__") else 0
    attributes = getattr(obj, "__dict__", {}).items()
    kept = {name: value for name, value in attributes if name[0] != "_" or (rows and _has_rows(value, rows))}
    return kept or (None if " at 0x" in repr(obj) else repr(obj))


def _has_rows(value: Any, rows: int) -> bool:
    """Whether this holds an item for each row, or is a dict or a tuple of columns that do."""
    if isinstance(value, Mapping | tuple) and value:
        columns = value.values() if isinstance(value, Mapping) else value
        if all(_has_rows(column, rows) for column in columns):
            return True
    if hasattr(value, "shape"):
        return tuple(value.shape[:1]) == (rows,)
    return isinstance(value, list | tuple) and len(value) == rows


def _digest(array: np.ndarray) -> str:
    """Whole numbers, reals and times each hash alike at any width, byte order or memory order."""
    kind = {"b": "?", "i": "<i8", "u": "<i8", "f": "<f8", "m": "<m8[us]", "M": "<M8[us]"}[array.dtype.kind]
    digest = hashlib.sha256(kind.encode())
    array = np.atleast_1d(array)
    step = max(1, _BLOCK * len(array) // max(1, array.size))
    for start in range(0, len(array), step):
        block = array[start : start + step].astype(kind, order="C")
        if array.dtype.kind == "f":
            block[np.isnan(block)] = np.nan
        digest.update(block.tobytes())
    return digest.hexdigest()


def _name(obj: FunctionType | type) -> str:
    """Without the module, which changes when a library moves a class or a script is imported."""
    return obj.__qualname__


def _chosen_parameters(estimator: Any) -> dict[str, object]:
    """Leaving defaults out keeps the hash when a library gives a class one more parameter."""
    declared = inspect.signature(type(estimator).__init__).parameters
    return {
        name: value
        for name, value in estimator.get_params(deep=False).items()
        if name not in declared or _describe(value, (), []) != _describe(declared[name].default, (), [])
    }


def _function(function: FunctionType) -> list:
    code = function.__code__
    if is_library(code):
        wrapped = getattr(function, "__wrapped__", None)
        return _function(wrapped) if isinstance(wrapped, FunctionType) else [_name(function)]
    # What a function counts or collects as it runs is no part of what it is.
    rebound = {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_DEREF"}
    captured = {
        name: value
        for name, value in inspect.getclosurevars(function).nonlocals.items()
        if name not in rebound and (isinstance(value, (*PLAIN, tuple, FunctionType, type)) or _is_data(value))
    }
    return [
        _name(function),
        normalised_source(code),
        function.__defaults__,
        function.__kwdefaults__,
        captured,
    ]
