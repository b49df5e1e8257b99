"""A user's targets in the form that scores use: floats, column indices, or a table of booleans."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bqcp.checks import name_rows, to_numpy
from bqcp.conformal.outputs import Outputs
from bqcp.limits import check_limit
from bqcp.tables.containers import as_frame, column_names, count_rows
from bqcp.tables.labels import (
    as_labels,
    factorize,
    matching_positions,
    name_labels,
    plain,
    plain_list,
    positions,
)


def check_targets(y: ArrayLike, task: str) -> np.ndarray:
    """Finite float64 (n,) for regression, labels (n,) for classification, bool (n, K) for multilabel."""
    if y is None:
        raise TypeError("y is required, got None")
    values = to_numpy(y) if task == "multilabel" else as_labels("y", y)
    if task == "multilabel" and values.ndim != 2:
        raise ValueError(f"a multilabel y must have shape (rows, labels), got {values.shape}")
    check_limit("rows", len(values))
    if task == "regression" and values.dtype.kind in "fiub" and np.isfinite(values).all():
        return values.astype(np.float64, copy=False)
    missing = pd.isna(values)
    if missing.any():
        raise ValueError(f"y is missing (NaN) in {name_rows(missing.reshape(len(values), -1).any(axis=1))}")
    if task == "multilabel":
        other = ((values != 0) & (values != 1)).any(axis=1)
        if other.any():
            raise ValueError(f"a multilabel y must hold only 0 and 1, but does not in {name_rows(other)}")
        return values.astype(bool)
    if task == "regression":
        values = _numbers(values)
    if values.dtype.kind == "f" and np.isinf(values).any():
        raise ValueError(f"y is infinite in {name_rows(np.isinf(values))}")
    return values


def has_several_targets(outputs: Outputs) -> bool:
    """Whether these are outputs for several real targets, whose names are then in `classes`."""
    return outputs.prediction is not None and outputs.prediction.ndim == 2


def target_names(y: ArrayLike, task: str) -> np.ndarray | None:
    """(k,) the names of several real targets, which are 0 to k - 1 unless y has some. Otherwise None."""
    if task != "regression" or y is None or (shape := _shape(y))[1:] in ((), (1,)):
        return None
    if len(shape) > 2:
        raise ValueError(f"y must have shape (rows,) or (rows, targets), got {shape}")
    check_limit("targets", shape[1])
    names = plain_list(column_names(y) or range(shape[1]))
    if len(set(names)) < len(names):
        raise ValueError(f"the columns of y need different names, got {name_labels(names)}")
    return np.fromiter(names, dtype=object)


def target_table(y: ArrayLike, names: np.ndarray) -> np.ndarray:
    """(n, k) finite float64 targets. Their columns are matched by name if both sides have names."""
    if _shape(y)[1:] != (len(names),):
        raise ValueError(f"y must have a column for each of {len(names)} targets, got shape {_shape(y)}")
    frame, given, wanted = as_frame(y), column_names(y), plain_list(names)
    if given is not None and wanted != list(range(len(names))):
        columns = positions(wanted, given)
        if (columns < 0).any():
            raise ValueError(
                f"y has the columns {name_labels(given)}, but the targets are {name_labels(wanted)}"
            )
        frame = frame.iloc[:, columns]
    return np.column_stack([check_targets(column, "regression") for _, column in frame.items()])


def check_all_targets(y: ArrayLike, task: str) -> np.ndarray:
    """As `check_targets`, but a regression may also have several targets."""
    names = target_names(y, task)
    return check_targets(y, task) if names is None else target_table(y, names)


def encode_targets(y: ArrayLike, outputs: Outputs) -> np.ndarray:
    """Checked targets for these outputs, with labels replaced by the columns of their classes."""
    if has_several_targets(outputs):
        encoded = target_table(y, outputs.labels)
    elif outputs.probabilities is None:
        encoded = check_targets(y, "regression")
    else:
        encoded = label_table(y, outputs.labels) if outputs.multilabel else known_columns(y, outputs.labels)
    if len(encoded) != len(outputs):
        raise ValueError(f"X has {len(outputs):,} rows but y has {len(encoded):,}")
    return encoded


def label_columns(y: ArrayLike, classes: np.ndarray) -> np.ndarray:
    """(n,) the column of each row's label, or -1 for an unknown one."""
    codes, labels = factorize("y", check_targets(y, "classification"))
    return matching_positions(labels, classes)[codes]


def known_columns(y: ArrayLike, classes: np.ndarray) -> np.ndarray:
    """As `label_columns`, but an unknown label is refused."""
    columns = label_columns(y, classes)
    if (columns < 0).any():
        unknown = factorize("y", as_labels("y", y)[columns < 0])[1]
        raise ValueError(
            f"y holds {name_labels(unknown)} in {name_rows(columns < 0)}, which the model does not know; its "
            f"classes are {name_labels(list(classes))}"
        )
    return columns


def label_table(y: ArrayLike, classes: np.ndarray) -> np.ndarray:
    """(n, K) booleans. A frame whose columns are the classes is matched by name, any other by position."""
    table = check_targets(y, "multilabel")
    if table.shape[1] != len(classes):
        raise ValueError(f"y has {table.shape[1]} columns but the model has {len(classes)} labels")
    columns = matching_positions(
        plain_list(classes), y.columns if isinstance(y, pd.DataFrame) else column_names(y) or ()
    )
    return table[:, columns] if (columns >= 0).all() and len(set(columns)) == len(columns) else table


def _shape(y: ArrayLike) -> tuple[int, ...]:
    """The shape of targets in any container, without reading them all."""
    if names := column_names(y):
        return count_rows(y), len(names)
    if isinstance(y, list | tuple):
        return (len(y), *np.shape(y[0])) if y else (0,)
    return tuple(y.shape) if hasattr(y, "shape") else to_numpy(y).shape


def _numbers(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind in "mMc":
        raise TypeError(f"a regression target must hold real numbers, got {values.dtype}")
    numbers = np.asarray(pd.to_numeric(values.astype(object), errors="coerce"), dtype=np.float64)
    bad = np.isnan(numbers)
    if bad.any():
        raise ValueError(f"y must hold numbers, but has {plain(values[bad][0])!r} in {name_rows(bad)}")
    return numbers
