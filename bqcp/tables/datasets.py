"""torch's Dataset and DataLoader as containers of rows. Nothing here loads torch unless the user has."""

import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from torch.utils.data import DataLoader, Dataset


def is_dataset(X: object) -> bool:
    """Whether X is a Dataset or a DataLoader."""
    data = sys.modules.get("torch.utils.data")
    return data is not None and isinstance(X, data.Dataset | data.DataLoader)


def dataset_of(X: "Dataset | DataLoader") -> "Dataset":
    """The rows of X in their own order, which is the order of y even if a loader shuffles them."""
    from torch.utils import data

    dataset = X.dataset if isinstance(X, data.DataLoader) else X
    if isinstance(dataset, data.IterableDataset) or not hasattr(dataset, "__len__"):
        raise TypeError("a Dataset needs a length and rows by position; read this one into a list first")
    if isinstance(X, data.DataLoader):
        sampler = X.sampler
        is_shuffle = type(sampler) is data.RandomSampler and not sampler.replacement
        is_plain = X.batch_size and (is_shuffle or type(sampler) is data.SequentialSampler)
        if not is_plain or len(sampler) != len(dataset):
            raise ValueError(
                "this DataLoader has a sampler of its own, or no batch_size, so its rows cannot be matched "
                "with y; choose the rows with torch.utils.data.Subset, and load that"
            )
    return dataset


def subset(X: "Dataset | DataLoader", rows: np.ndarray | slice) -> "Dataset | DataLoader":
    """Some rows of X, in order, without reading any. A loader keeps its batch size and its workers."""
    from torch.utils.data import DataLoader, Subset

    dataset = dataset_of(X)
    chosen = Subset(dataset, np.arange(len(dataset))[rows].tolist())
    if not isinstance(X, DataLoader):
        return chosen
    kept = ("batch_size", "collate_fn", "num_workers", "pin_memory", "worker_init_fn")
    return DataLoader(chosen, **{name: getattr(X, name) for name in kept}, generator=_own_generator())


def read_rows(X: "Dataset | DataLoader") -> Any:
    """A few rows, read into memory: a Dataset's as a list, and a loader's inputs as one batch."""
    dataset = dataset_of(X)
    items = [dataset[row] for row in range(len(dataset))]
    return items if X is dataset else _inputs(X.collate_fn(items))


def input_batches(X: "Dataset | DataLoader | list", batch_size: int) -> Iterator[Any]:
    """The model's input for each batch of rows, in order. A loader keeps its own batch size."""
    from torch.utils.data import DataLoader

    if not isinstance(X, DataLoader):
        X = DataLoader(X, batch_size=batch_size)
    return map(_inputs, subset(X, slice(None)))


def _inputs(batch: Any) -> Any:
    """A batch is the input, or a pair of the input and its labels, or a dict of named inputs."""
    batch = batch[0] if isinstance(batch, list | tuple) else batch
    if isinstance(batch, Mapping):
        return {name: values for name, values in batch.items() if name not in ("label", "labels")}
    return batch


def _own_generator() -> Any:
    """Without one, a loader draws from torch's global generator even when it does not shuffle."""
    import torch

    return torch.Generator()
