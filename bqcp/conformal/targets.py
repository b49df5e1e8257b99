"""A user's targets in the form that scores use: floats, column indices, or a table of booleans."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bqcp.checks import name_rows, to_numpy
from bqcp.conformal.labels import as_labels, factorize, matching_positions, name_labels, plain, plain_list
from bqcp.conformal.outputs import Outputs
from bqcp.limits import check_limit
from bqcp.tables.containers import column_names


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


def encode_targets(y: ArrayLike, outputs: Outputs) -> np.ndarray:
    """Checked targets for these outputs, with labels replaced by the columns of their classes."""
    if outputs.probabilities is None:
        encoded = check_targets(y, "regression")
    elif outputs.multilabel:
        encoded = label_table(y, outputs.labels)
    else:
        codes, labels = factorize("y", check_targets(y, "classification"))
        columns = matching_positions(labels, outputs.labels)
        if (columns < 0).any():
            unknown = [label for label, column in zip(labels, columns, strict=True) if column < 0]
            raise ValueError(
                f"y holds {name_labels(unknown)} in {name_rows(columns[codes] < 0)}, which the model does "
                f"not know; its classes are {name_labels(list(outputs.labels))}"
            )
        encoded = columns[codes]
    if len(encoded) != len(outputs):
        raise ValueError(f"X has {len(outputs):,} rows but y has {len(encoded):,}")
    return encoded


def label_table(y: ArrayLike, classes: np.ndarray) -> np.ndarray:
    """(n, K) booleans. A frame whose columns are the classes is matched by name, any other by position."""
    table = check_targets(y, "multilabel")
    if table.shape[1] != len(classes):
        raise ValueError(f"y has {table.shape[1]} columns but the model has {len(classes)} labels")
    columns = matching_positions(
        plain_list(classes), y.columns if isinstance(y, pd.DataFrame) else column_names(y) or ()
    )
    return table[:, columns] if (columns >= 0).all() and len(set(columns)) == len(columns) else table


def _numbers(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind in "mMc":
        raise TypeError(f"a regression target must hold real numbers, got {values.dtype}")
    numbers = np.asarray(pd.to_numeric(values.astype(object), errors="coerce"), dtype=np.float64)
    bad = np.isnan(numbers)
    if bad.any():
        raise ValueError(f"y must hold numbers, but has {plain(values[bad][0])!r} in {name_rows(bad)}")
    return numbers
