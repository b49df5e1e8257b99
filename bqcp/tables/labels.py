"""Labels of classes, groups and clusters, as integer codes and plain Python values."""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import pandas as pd

from bqcp.checks import to_numpy
from bqcp.tables.spelling import match_labels


def plain(label: Any) -> Hashable:
    """A label that compares alike whichever library made it, and that can be stored. Missing is None."""
    if type(label) in (int, str):
        return label
    if isinstance(label, tuple | list):
        return tuple(plain(part) for part in label)
    if pd.isna(label):
        return None
    if isinstance(label, np.datetime64):
        label = pd.Timestamp(label)
    elif isinstance(label, np.generic):
        label = label.item()
    return label if isinstance(label, str | int | float) else str(label)


def plain_list(labels: Iterable) -> list:
    if isinstance(labels, np.ndarray) and labels.dtype.kind in "iubU":
        return labels.tolist()
    return [plain(label) for label in labels]


def as_labels(name: str, values: Any, rows: int | None = None) -> np.ndarray:
    """(n,) labels by position. A list keeps the type of each item."""
    if isinstance(values, list | tuple) and not any(isinstance(v, list | np.ndarray) for v in values[:1]):
        values = pd.Series(values, dtype=None if values else object)
    labels = to_numpy(values)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim != 1 or rows not in (None, len(labels)):
        raise ValueError(f"{name} must have shape ({'rows' if rows is None else rows},), got {labels.shape}")
    return labels


def factorize(name: str, values: Any, rows: int | None = None) -> tuple[np.ndarray, list]:
    """(n,) codes and the distinct labels that they index, sorted where labels can be compared."""
    codes, distinct = pd.factorize(as_labels(name, values, rows), use_na_sentinel=False)
    found = plain_list(distinct)
    labels = sorted(set(found), key=_sort_key)
    return positions(found, labels)[codes], labels


def positions(labels: list, among: Iterable) -> np.ndarray:
    """Where each plain label stands in `among`, or -1."""
    place = {label: position for position, label in enumerate(plain_list(among))}
    return np.array([place.get(label, -1) for label in labels], dtype=np.intp)


def matching_positions(labels: list, among: Iterable) -> np.ndarray:
    """As `positions`, but a label that is spelt differently, as "NORTH" for "north", is found too."""
    found = positions(labels, among)
    return found if (found >= 0).all() else positions(match_labels(labels, plain_list(among)), among)


def rows_by_code(codes: np.ndarray, count: int) -> list[np.ndarray]:
    """The positions that hold each of the codes 0 to count - 1."""
    order = np.argsort(codes, kind="stable")
    edges = np.searchsorted(codes[order], np.arange(count + 1))
    return [order[start:stop] for start, stop in zip(edges[:-1], edges[1:], strict=True)]


def name_labels(labels: list) -> str:
    """The first few labels, for a message."""
    more = f" and {len(labels) - 5:,} more" if len(labels) > 5 else ""
    return ", ".join(repr(plain(label)) for label in labels[:5]) + more


def _sort_key(label: Any) -> tuple:
    return (0, label) if isinstance(label, int | float) else (1 + (label is None), str(label))
