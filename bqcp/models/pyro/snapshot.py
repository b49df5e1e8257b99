"""Copy everything that a Pyro model has learned, so that it can run later exactly as it is now."""

import copy
import dis
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Self

import pyro
import torch
from pyro.infer.autoguide import AutoGuide
from torch import Tensor, nn

from bqcp.models.torch_state import LOCK, seeded
from bqcp.storage.fingerprint import instructions

# The search for a model's modules does not enter the code or the objects of these packages.
_LIBRARIES = {*sys.stdlib_module_names, "bqcp", "numpy", "pandas", "pyro", "scipy", "sklearn", "torch"}
_MAX_ITEMS = 1_000  # A longer list or dict is taken to hold data, and is not searched for modules.


class FrozenModel:
    """Copies of Pyro's parameter store and of every torch module that some functions refer to."""

    def __init__(self, *functions: Callable) -> None:
        self._functions = functions
        with LOCK:
            self._store = _copy_store(pyro.get_param_store().get_state())
            self._modules = {path: _ModuleState.of(module).copy() for path, module in _modules(functions)}

    def example_parameters(self) -> list[Tensor]:
        """The newest parameter, if there is any, which shows the dtype and device that the model uses."""
        of_modules = [tensor for state in self._modules.values() for tensor in state.tensors.values()]
        return list(self._store["params"].values())[-1:] or of_modules[:1]

    @contextmanager
    def restored(self, seed: int) -> Iterator[None]:
        """Run with the copied values and a seeded generator, and leave the user's own values untouched.

        A `PyroModule` adopts whatever tensors the store holds, so its own must be put back afterwards.
        """
        with seeded(seed), pyro.get_param_store().scope(_copy_store(self._store)), torch.no_grad():
            found = [(path, module, _ModuleState.of(module)) for path, module in _modules(self._functions)]
            try:
                for path, module, own in found:
                    self._modules.get(path, own).copy().assign_to(module)
                yield
            finally:
                for _, module, own in found:
                    own.assign_to(module)


def copy_for_evaluation(function: Callable) -> Callable:
    """A module is copied into evaluation mode, so that dropout and batch norm treat rows independently."""
    module = getattr(function, "__self__", function)
    if not isinstance(module, nn.Module):
        return function
    # Copying an autoguide erases the original's reference to its model, which must be put back.
    guides = [(part, dict(vars(part))) for part in module.modules() if isinstance(part, AutoGuide)]
    with LOCK:
        try:
            function = copy.deepcopy(function)
        finally:
            for guide, attributes in guides:
                vars(guide).update(attributes)
    copied: nn.Module = getattr(function, "__self__", function)
    copied.eval()
    return function


@dataclass(frozen=True)
class _ModuleState:
    """The parameters, buffers and mode of one module, without those of its children."""

    tensors: dict[str, Tensor]
    training: bool

    @classmethod
    def of(cls, module: nn.Module) -> Self:
        parameters = dict(module.named_parameters(recurse=False, remove_duplicate=False))
        return cls(parameters | dict(module.named_buffers(recurse=False)), module.training)

    def copy(self) -> Self:
        return type(self)({name: _copy_tensor(value) for name, value in self.tensors.items()}, self.training)

    def assign_to(self, module: nn.Module) -> None:
        for name, tensor in self.tensors.items():
            nn.Module.__setattr__(module, name, tensor)  # A PyroModule's own method would reorder them.
        module.training = self.training


def _copy_tensor(tensor: Tensor) -> Tensor:
    values = tensor.detach().clone()
    return nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values


def _copy_store(state: dict) -> dict:
    params = {name: value.detach().clone().requires_grad_() for name, value in state["params"].items()}
    return {"params": params, "constraints": dict(state["constraints"])}


def _modules(root: object) -> Iterator[tuple[str, nn.Module]]:
    """Every module that can be reached from `root`, once, with the names that lead to it."""
    seen: dict[int, object] = {}
    pending: list[tuple[str, object]] = [("", root)]
    while pending:
        path, item = pending.pop()
        if id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, nn.Module):
            yield path, item
        pending.extend((f"{path}.{name}", value) for name, value in _references(item).items())


def _references(item: object) -> dict:
    """What a container, a function or an object refers to, by name."""
    if isinstance(item, list | tuple | dict):
        return {} if len(item) > _MAX_ITEMS else item if isinstance(item, dict) else dict(enumerate(item))
    if isinstance(item, partial):
        return {"func": item.func, "args": item.args, "keywords": item.keywords}
    if inspect.ismethod(item):
        return {"self": item.__self__, "func": item.__func__}
    if isinstance(item, FunctionType):
        return _references_of_function(item)
    if isinstance(item, type):
        return {} if _is_library(item.__module__) else {**vars(item), "bases": item.__bases__}
    if isinstance(item, nn.Module) or not _is_library(type(item).__module__):
        return {**getattr(item, "__dict__", {}), "class": type(item)}
    return {}


def _references_of_function(function: FunctionType) -> dict:
    found = {"defaults": function.__defaults__, "keyword defaults": function.__kwdefaults__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # The variable has not been assigned yet.
            continue
    if _is_library(function.__globals__.get("__name__", "")):
        return found
    names = [step.argval for step in instructions(function.__code__) if step.opcode in dis.hasname]
    for name in names:
        value = function.__globals__.get(name)
        if inspect.ismodule(value) and not _is_library(value.__name__):
            value = {key: vars(value).get(key) for key in names}
        found.setdefault(name, value)
    return found


def _is_library(module_name: str | None) -> bool:
    package = (module_name or "").partition(".")[0]
    return package in _LIBRARIES and package != "__main__"
