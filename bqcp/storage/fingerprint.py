"""A hash of data, estimators and functions that is the same in every process and library version."""

import ast
import dis
import functools
import hashlib
import inspect
import json
import site
import sysconfig
import textwrap
from collections.abc import Mapping, Set
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from bqcp.checks import to_numpy

_LIBRARIES = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
_PLAIN = (type(None), bool, int, float, str)
_BLOCK = 1 << 20


def fingerprint(obj: Any) -> str:
    """32 hex digits that depend on what `obj` holds, and not on how it is laid out in memory.

    A frame counts by its column names and values, without its index. An estimator counts by its class and
    the parameters that differ from their defaults, without what it has learned. A user's function counts
    by its source, defaults and captured constants, and a library's by its name.
    """
    return hashlib.sha256(json.dumps(_describe(obj, ())).encode()).hexdigest()[:32]


def _describe(obj: Any, parents: tuple[int, ...]) -> Any:
    if isinstance(obj, np.bool_ | np.number):
        return obj.item()
    if isinstance(obj, _PLAIN):
        return obj
    if id(obj) in parents:
        return ["cycle"]
    inner = functools.partial(_describe, parents=(*parents, id(obj)))
    if isinstance(obj, list | tuple | range):
        return [item if type(item) in _PLAIN else inner(item) for item in obj]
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


def _is_data(obj: Any) -> bool:
    return isinstance(obj, pd.DataFrame) or sparse.issparse(obj) or hasattr(type(obj), "__array__")


def _contents(obj: Any) -> Any:
    if isinstance(obj, pd.DataFrame):
        return [[name, np.asarray(column)] for name, column in obj.items()]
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
    public = {name: value for name, value in getattr(obj, "__dict__", {}).items() if name[0] != "_"}
    return public or (None if " at 0x" in repr(obj) else repr(obj))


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


def _name(obj: Any) -> str:
    """Without the module, which changes when a library moves a class or a script is imported."""
    return obj.__qualname__


def _chosen_parameters(estimator: Any) -> dict[str, Any]:
    """Leaving defaults out keeps the hash when a library gives a class one more parameter."""
    declared = inspect.signature(type(estimator).__init__).parameters
    return {
        name: value
        for name, value in estimator.get_params(deep=False).items()
        if name not in declared or _describe(value, ()) != _describe(declared[name].default, ())
    }


def _function(function: FunctionType) -> list:
    code = function.__code__
    if code.co_filename.startswith(_LIBRARIES):
        wrapped = getattr(function, "__wrapped__", None)
        return _function(wrapped) if isinstance(wrapped, FunctionType) else [_name(function)]
    # What a function counts or collects as it runs is no part of what it is.
    rebound = {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_DEREF"}
    captured = {
        name: value
        for name, value in inspect.getclosurevars(function).nonlocals.items()
        if name not in rebound
        and (isinstance(value, (*_PLAIN, tuple, FunctionType, type)) or _is_data(value))
    }
    return [_name(function), _source(code), function.__defaults__, function.__kwdefaults__, captured]


def _source(code: CodeType) -> Any:
    """The text without comments or layout; of a lambda, without the statement that it stands in."""
    outline = [code.co_names, [value for value in code.co_consts if isinstance(value, _PLAIN)]]
    try:
        if code.co_name != "<lambda>":
            return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(code))))
        nodes = ast.walk(ast.parse("".join(inspect.findsource(code)[0])))
    except (OSError, SyntaxError):  # typed at a prompt
        return outline
    lambdas = [node for node in nodes if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno]
    return [code.co_names, *map(ast.unparse, lambdas)]
