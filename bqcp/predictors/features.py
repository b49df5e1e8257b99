"""The named columns that a user's model was calibrated on, so that new rows reach it in the same order."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from bqcp.tables.containers import TableLike, as_frame, column_names, reorder_columns
from bqcp.tables.labels import name_labels, plain_list


@dataclass(frozen=True)
class Features:
    names: list
    # "pandas": the model is given a pandas frame, whatever holds the new rows.
    # "records": a list of dicts, whose rows may each have other keys, as a `DictVectorizer` takes them.
    # "other": any other container with names. New rows stay in their own.
    container: str

    @classmethod
    def of(cls, X: TableLike) -> Self | None:
        """None if the columns have no names."""
        names = column_names(X)
        if names is None:
            return None
        is_records = isinstance(X, list | tuple) and isinstance(X[0], Mapping)
        container = "pandas" if isinstance(X, pd.DataFrame) else "records" if is_records else "other"
        return cls(plain_list(names), container)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls(plain_list(state["names"]), state["container"])

    def arrange(self, X: TableLike) -> TableLike:
        """The known columns of X, in the known order. Columns without names stay as they are."""
        present = column_names(X)
        if present is None:
            return X
        X = as_frame(X) if self.container == "pandas" else X
        spelling = dict(zip(plain_list(present), present, strict=True))
        known = [spelling[name] for name in self.names if name in spelling]
        X = reorder_columns(X, known)
        if len(known) >= len(present) or self.container == "records":
            return X
        return _leading_columns(X, known)

    @contextmanager
    def matched(self, X: TableLike) -> Iterator[TableLike]:
        """X as `arrange` gives it, for a call of the model. If columns are missing, that is then said.

        The model is tried all the same, since a pipeline may never read the missing columns.
        """
        present = None if self.container == "records" else column_names(X)
        given = set(self.names if present is None else plain_list(present))
        missing = [name for name in self.names if name not in given]
        if not missing:
            yield self.arrange(X)
            return
        problem = f"X lacks the column {name_labels(missing)}, which the model was calibrated with"
        if unknown := sorted(given - set(self.names), key=str):
            problem += f", and has {name_labels(unknown)} instead"
        try:
            yield self.arrange(X)
        except Exception as error:  # each library has its own errors for a table that is too narrow
            raise ValueError(problem) from error
        warnings.warn(f"{problem}; the sets are right only if the model does not read it", stacklevel=2)


def _leading_columns(X: TableLike, names: list) -> TableLike:
    """X without the columns that follow these."""
    if isinstance(X, pd.DataFrame):
        return X.iloc[:, : len(names)]
    if isinstance(X, Mapping):
        return {name: X[name] for name in names}
    if isinstance(X, np.ndarray):
        return X[names]
    if isinstance(X, list | tuple):
        return [_leading_columns(row, names) if isinstance(row, Mapping) else row[: len(names)] for row in X]
    return X.select(names)  # polars and Arrow
