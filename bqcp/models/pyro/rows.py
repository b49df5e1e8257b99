"""A user's table as the arguments of their Pyro model: one tensor, a tensor for each name, or the table."""

import inspect
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bqcp.checks import name_rows, to_numpy
from bqcp.limits import check_limit
from bqcp.tables.containers import TableLike, as_frame, column_names, count_rows

Form = Literal["tensor", "arguments", "dict", "frame"]

_TARGET = "y"


@dataclass(frozen=True, eq=False)
class ModelRows:
    """Some rows, ready for the model. `positions` are their places in the user's X, for messages."""

    values: Tensor | pd.DataFrame | dict[Hashable, Tensor]
    positions: np.ndarray
    signature: inspect.Signature | None = None  # If given, `values` is a dict of its arguments.

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        rows = np.arange(len(self))[rows]
        if isinstance(self.values, pd.DataFrame):
            values = self.values.iloc[rows].reset_index(drop=True)
        elif isinstance(self.values, dict):
            values = {name: column[rows] for name, column in self.values.items()}
        else:
            values = self.values[rows]
        return replace(self, values=values, positions=self.positions[rows])

    def __str__(self) -> str:
        if isinstance(self.values, pd.DataFrame):
            return f"X as a DataFrame with the columns {list(self.values)[:10]}"
        tensors = self.values if isinstance(self.values, dict) else {"X": self.values}
        return ", ".join(f"{key} of shape {tuple(t.shape)} and dtype {t.dtype}" for key, t in tensors.items())

    @property
    def is_one_column(self) -> bool:
        return isinstance(self.values, Tensor) and self.values.shape[1:] == (1,)

    def name(self, mask: np.ndarray) -> str:
        """The user's numbers for some of these rows."""
        return name_rows(np.isin(np.arange(self.positions.max() + 1), self.positions[mask]))

    def call(self, function: Callable) -> None:
        """Run a model or a guide on these rows, with no targets."""
        if self.signature is not None:
            parameters = self.signature.parameters.values()
            unset = {item.name: None for item in parameters if _is_required(item)}
            bound = self.signature.bind(**(unset | {str(name): value for name, value in self.values.items()}))
            function(*bound.args, **bound.kwargs)
            return
        values = self.values.copy() if isinstance(self.values, pd.DataFrame | dict) else self.values
        try:
            _signature(function).bind(values)
        except TypeError:
            function(values, None)
        else:
            function(values)


class RowReader:
    """Reads every table in the way that was settled on the first one, X."""

    def __init__(self, model: Callable, site: str, X: TableLike, form: Form) -> None:
        self._form, self._signature = form, _signature(model)
        self._columns = column_names(X) or []
        self._shapes: dict[Hashable, torch.Size] = {}
        self._is_whole: dict[Hashable, bool] = {}
        # For each tensor, the column that it holds, or the list of those that it holds side by side.
        self._sources: dict[Hashable, Hashable | list[Hashable]] = {name: name for name in self._columns}
        if form == "arguments":
            self._sources = _match_arguments(self._signature, site, self._columns)

    def read(self, X: TableLike, like: Tensor) -> ModelRows:
        """Checked rows, whose real numbers have the dtype and device of `like`."""
        if not count_rows(X):
            raise ValueError("X must have at least one row")
        check_limit("rows", count_rows(X))
        positions, columns = np.arange(count_rows(X)), column_names(X) or []
        if self._form == "tensor":
            if columns != self._columns and set(columns) == set(self._columns):
                raise ValueError(f"the model takes X's columns by position, and they came as {self._columns}")
            self._columns = self._columns or columns
            return ModelRows(self._tensor("X", as_frame(X) if columns else X, like, False), positions)
        table = X if isinstance(X, Mapping) else as_frame(X)
        wanted = [s if isinstance(s, list) else [s] for s in self._sources.values()]
        if missing := [name for names in wanted for name in names if name not in columns]:
            raise ValueError(f"X has no column {missing[0]!r}, which it had before")
        if self._form == "frame":
            return ModelRows(as_frame(table)[self._columns], positions)[:]
        tensors = {}
        for name, source in self._sources.items():
            if isinstance(source, list):
                matrix = np.column_stack([to_numpy(table[key]) for key in source])
                tensors[name] = self._tensor(name, matrix, like, keeps_integers=False)
            else:
                tensors[name] = self._tensor(name, table[source], like, keeps_integers=True)
        return ModelRows(tensors, positions, self._signature if self._form == "arguments" else None)

    def _tensor(self, name: Hashable, values: TableLike, like: Tensor, keeps_integers: bool) -> Tensor:
        try:
            array = to_numpy(values)
            numbers = torch.from_numpy(np.array(array, dtype=np.float64, order="C"))
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{name} reaches a Pyro model as one tensor, so must hold only numbers; number any groups as "
                f"they were numbered for the fit: {error}"
            ) from None
        if numbers.shape[1:] != self._shapes.setdefault(name, numbers.shape[1:]):
            raise ValueError(
                f"{name} has rows of shape {tuple(numbers.shape[1:])}, but had {tuple(self._shapes[name])}"
            )
        tensor = numbers.to(like)
        if (bad := to_numpy(~tensor.isfinite().reshape(len(tensor), -1).all(dim=1))).any():
            raise ValueError(f"{name} is missing or too large for {tensor.dtype} in {name_rows(bad)}")
        is_whole = self._is_whole.setdefault(name, keeps_integers and array.dtype.kind in "iu")
        return numbers.to(like.device).long() if is_whole and (numbers % 1 == 0).all() else tensor


def likely_forms(model: Callable, site: str, X: TableLike) -> list[Form]:
    """The forms in which the model may take X, the likeliest first."""
    columns, parameters = column_names(X) or [], list(_signature(model).parameters.values())
    others = [item for item in parameters[1:] if item.name not in (_TARGET, site)]
    if any(item.name in columns for item in others) or sum(map(_is_required, parameters)) > 2:
        return ["arguments"]
    if any(map(_is_required, others)) and len(others) < len(parameters) - 1:  # One of them is not the target.
        return ["arguments"]
    return ["tensor", "dict", "frame"] if columns else ["tensor"]


def _match_arguments(
    signature: inspect.Signature, site: str, columns: list[Hashable]
) -> dict[Hashable, Hashable | list[Hashable]]:
    """Each argument takes the column of its name. If the first has none, it takes all that are left."""
    names = list(signature.parameters)
    targets = [name for name in names[1:] if name in (_TARGET, site)] or sorted({names[-1]} - set(columns))
    sources: dict[Hashable, Hashable | list[Hashable]] = {
        name: name for name in names if name in columns and name not in targets
    }
    if names[0] not in sources and (left := [name for name in columns if name not in sources]):
        sources[names[0]] = left
    required = [name for name in names if _is_required(signature.parameters[name]) and name not in targets]
    if missing := [name for name in required if name not in sources]:
        raise ValueError(
            f"the model takes the arguments {', '.join(required)}, so X must be a table or a dict with a "
            f"column named {missing[-1]!r}; bind a constant argument with functools.partial"
        )
    return sources


def _signature(function: Callable) -> inspect.Signature:
    return inspect.signature(getattr(function, "forward", function))


def _is_required(parameter: inspect.Parameter) -> bool:
    is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return parameter.default is parameter.empty and not is_variadic
