"""Notice a row whose group the model was not fitted on, and name it."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bqcp.models.families import UnsupportedModel
from bqcp.models.pyro.rows import ModelRows


class RefuseNegativeIndices(TorchFunctionMode):
    """pandas codes an unknown category as -1, which torch would silently read as the last group."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self._rows = rows

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if function is Tensor.__getitem__:
            for index in args[1] if isinstance(args[1], tuple) else args[1:]:
                if isinstance(index, str):  # torch would take it for a sequence, and warn before it fails.
                    raise TypeError(f"a tensor has no column named {index!r}")
                if self._is_negative(index):
                    raise IndexError("a group's index is negative")
        return function(*args, **(kwargs or {}))

    def _is_negative(self, index: object) -> bool:
        if isinstance(index, Tensor | np.ndarray) and index.shape[:1] == (self._rows,):
            with suppress(RuntimeError):  # An index that differs between draws is a latent, and not a group.
                return bool(torch.as_tensor(index).lt(0).any())
        return False


def refuse_unseen_group(run: Callable[[ModelRows], object], rows: ModelRows, error: Exception) -> None:
    """If a failed lookup is the fault of some rows and not of all, raise an error that names the first."""

    def fails(some: np.ndarray) -> bool:
        try:
            run(rows[np.resize(some, len(rows))])  # A model may insist on its number of rows.
        except LookupError:
            return True
        return False

    suspects = every = np.arange(len(rows))
    while len(suspects) > 1:
        first, second = np.array_split(suspects, 2)
        suspects = first if fails(first) else second
    if fails(suspects):
        raise UnsupportedModel(
            f"the model cannot look up {rows.name(every == suspects[0])} of X ({error!r}). If the row has a "
            "group that the fit never saw, the posterior has no draws for it: fit with a spare group for new "
            "ones. Otherwise check X's columns"
        ) from error
