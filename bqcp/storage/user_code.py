"""Read a user's functions and classes: their source, and the global values that they depend on."""

import ast
import dis
import inspect
import site
import sysconfig
import textwrap
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import is_dataclass
from enum import Enum
from functools import partial
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType, SimpleNamespace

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
    steps = list(_instructions(function.__code__))
    read = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    changed = {step.argval for step in steps if step.opname == "STORE_GLOBAL"} | _mutated(function.__code__)
    values = {name: function.__globals__[name] for name in (read - changed) & function.__globals__.keys()}
    # Of a user's module of settings, the function depends on the attributes that it names.
    attributes = {step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")} - changed
    for name, module in list(values.items()):
        if isinstance(module, ModuleType) and _is_users_file(getattr(module, "__file__", None)):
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
    return _is_users_file(function.__code__.co_filename)


def _is_users_file(path: str | None) -> bool:
    return (
        path is not None
        and not path.startswith((*_LIBRARIES, "<frozen"))
        and not Path(path).is_relative_to(Path(__file__).parents[1])
    )


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Those of inner functions and comprehensions too."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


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
