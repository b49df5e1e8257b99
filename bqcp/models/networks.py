"""Read the outputs of a trained `torch.nn.Module`: in batches, without gradients, on its own device."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bqcp.checks import to_numpy
from bqcp.conformal.box_score import BOX_FIELDS
from bqcp.conformal.outputs import Outputs
from bqcp.models.precomputed import as_floats, finite, read_logits, read_predictions, read_probabilities
from bqcp.models.torch_state import LOCK
from bqcp.tables.containers import (
    TableLike,
    as_frame,
    column_names,
    count_rows,
    input_batches,
    is_dataset,
    take_rows,
)

_DATASET_BATCH = 64  # rows, where their size is not known before they are read
_BATCH_CELLS, _MOST_ROWS = 2**22, 1024  # A batch of a tensor holds 27 colour images of 224 by 224 pixels.


def real_outputs(module: nn.Module, X: TableLike, width: int) -> Outputs:
    """A regressor's outputs, for one target or for `width` of them."""
    found = _run(module, X)
    fields: dict = found if isinstance(found, dict) else {"prediction": found}
    fields = {name: finite(values, f"the module's {name}", width) for name, values in fields.items()}
    return Outputs(**fields) if width else read_predictions(fields)


def _run(module: nn.Module, X: TableLike) -> np.ndarray | dict[str, np.ndarray]:
    """The module's output for all rows: an array, or a dict of the named outputs of a regressor."""
    if count_rows(X) == 0:
        raise ValueError("X has no rows")
    tensors = list(itertools.chain(module.parameters(), module.buffers()))
    device = tensors[0].device if tensors else None
    dtype = next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), None)

    def moved(values: Any) -> Tensor:
        """Whole numbers, such as token ids, keep their type."""
        tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, order="C"))
        return tensor.to(device, dtype if tensor.is_floating_point() else None, copy=True)

    results: list = []
    with _evaluating(module), torch.no_grad():
        for batch in _batches(X):
            if isinstance(batch, Mapping):
                results.append(_read(module(**{name: moved(values) for name, values in batch.items()})))
            else:
                results.append(_read(module(moved(batch))))
    if isinstance(results[0], dict):
        return {name: np.concatenate([each[name] for each in results]) for name in results[0]}
    return np.concatenate(results)


def class_outputs(module: nn.Module, X: TableLike, multilabel: bool) -> Outputs:
    """Probabilities from logits or log probabilities, or as they are after a last Softmax or Sigmoid."""
    table = _run(module, X)
    if isinstance(table, dict):
        raise TypeError(f"a classifier must return logits, but the module returned {list(table)}")
    last = module
    while isinstance(last, nn.Sequential) and len(last):
        last = last[-1]
    is_probability = isinstance(last, nn.Softmax | nn.Sigmoid)
    table = table[:, None] if table.ndim == 1 else table
    if table.shape[1:] == (1,) and not multilabel:  # One output stands for the second of two classes.
        table = np.hstack([1 - table if is_probability else np.zeros_like(table), table])
    return (read_probabilities if is_probability else read_logits)(table, multilabel=multilabel)


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    """Switch off dropout and batch statistics, then give each layer back the mode that it had."""
    with LOCK:
        modes = {layer: layer.training for layer in module.modules()}
        module.eval()
        try:
            yield
        finally:
            for layer, mode in modes.items():
                layer.training = mode


def _batches(X: TableLike) -> Iterator[Any]:
    if is_dataset(X) or (isinstance(X, list) and isinstance(X[0], Tensor | tuple | Mapping)):
        yield from input_batches(X, _DATASET_BATCH)
        return
    if not isinstance(X, Tensor | Mapping):
        is_array = isinstance(X, np.ndarray | list) and column_names(X) is None
        X = np.asarray(X) if is_array else as_floats(as_frame(X), "the columns of X")
    cells = sum(np.prod(np.shape(part)[1:]) for part in (X.values() if isinstance(X, Mapping) else [X]))
    step = int(np.clip(_BATCH_CELLS // max(cells, 1), 1, _MOST_ROWS))
    for start in range(0, count_rows(X), step):
        yield take_rows(X, slice(start, start + step))


def _read(output: Any) -> np.ndarray | dict[str, np.ndarray]:
    if isinstance(output, torch.distributions.Distribution) and not hasattr(output, "logits"):
        output = {"prediction": output.mean, "scale": output.stddev}
    output = getattr(output, "logits", output)
    if isinstance(output, Mapping) and not output.keys().isdisjoint(BOX_FIELDS):
        return {name: _as_array(output[name]) for name in BOX_FIELDS if name in output}
    if not isinstance(output, Tensor):
        raise TypeError(
            f"the module must return a tensor, a distribution, an object with logits, or a dict with some of "
            f"{', '.join(BOX_FIELDS)}; got a {type(output).__name__}"
        )
    return _as_array(output)


def _as_array(tensor: Tensor) -> np.ndarray:
    """A module that ends in `squeeze()` gives a scalar for a batch of one row."""
    return np.atleast_1d(to_numpy(tensor.cpu().double()))
