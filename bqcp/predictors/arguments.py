"""Checks on what a predictor's methods are given."""

from typing import Any

import numpy as np

from bqcp.checks import check_probability
from bqcp.conformal.guarantee import Guarantee
from bqcp.conformal.support import Support
from bqcp.conformal.targets import check_all_targets
from bqcp.limits import check_limit
from bqcp.models.adapt import adapt
from bqcp.storage.fingerprint import fingerprint
from bqcp.tables.containers import TableLike, count_rows
from bqcp.tables.labels import as_labels


def table_length(X: TableLike) -> int:
    """The number of rows, which must be within the limit."""
    rows = count_rows(X)
    check_limit("rows", rows)
    return rows


def check_labelled(model: Any, X: TableLike, y: Any, task: str, support: Support) -> int:
    """The number of rows, once the model, the rows and their targets fit the task and each other."""
    if isinstance(model, type):
        raise TypeError(f"model must be an estimator, not a class: write {model.__name__}()")
    found = adapt(model).task
    if found is not None and (found == "regression") != (task == "regression"):
        kind = "Regressor" if found == "regression" else "Classifier"
        name = repr(model) if isinstance(model, str) else type(model).__name__
        raise TypeError(f"the model {name} is a {kind.lower()}: use Conformal{kind}")
    rows, targets = table_length(X), check_all_targets(y, task)
    if rows != len(targets):
        raise ValueError(f"X has {rows:,} rows but y has {len(targets):,}")
    if rows == 0:
        raise ValueError("X and y have no rows")
    support.check(targets)
    is_fractional = task == "classification" and targets.dtype.kind == "f" and (targets % 1).any()
    if is_fractional and len(np.unique(targets)) > max(20, rows // 2):
        raise ValueError("y holds continuous numbers that hardly repeat, not classes: use ConformalRegressor")
    return rows


def check_by(by: Any, rows: int, task: str) -> np.ndarray | str | None:
    """(n,) groups, "class" if each class is a group, or None."""
    if not isinstance(by, str):
        return None if by is None else as_labels("by", by, rows)
    if by != "class" or task == "regression":
        raise ValueError(f"by must hold one group a row, or be 'class' for a classifier; got {by!r}")
    return by


def check_confidences(confidence: Any, guarantee: Guarantee) -> tuple[float, ...]:
    """The confidences at which sets are wanted: one, a list, or by default the guarantee's own."""
    if confidence is None:
        return (guarantee.confidence,)
    if guarantee.loss is not None:
        raise ValueError("this predictor controls a loss and not coverage, so it takes no confidence")
    levels = list(confidence) if np.ndim(confidence) else [confidence]
    check_limit("confidences", len(levels))
    return tuple(check_probability("confidence", level) for level in levels)


def rows_hash(X: TableLike, y: Any, task: str) -> str:
    """A hash by which the rows that a model was fitted on are recognised."""
    return fingerprint([X, check_all_targets(y, task)])
