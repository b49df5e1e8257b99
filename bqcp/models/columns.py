"""Read a table's columns as numbers, dates or categories, and name the cells that are none of these."""

import math
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types
from scipy import sparse

from bqcp.checks import name_rows, to_numpy
from bqcp.limits import check_limit

DATE_FORMATS = ["ISO8601"] + [
    day + time for day in ("%m/%d/%Y", "%d/%m/%Y", "%d.%m.%Y") for time in ("", " %H:%M", " %H:%M:%S")
]
_DATE_START = r"\d{4}[-/]\d{1,2}[-/]\d{1,2}|\d{1,2}[/.]\d{1,2}[/.]\d{4}"
_TRUTH = {"true": "1", "false": "0"}


def as_frame(X: Any) -> pd.DataFrame:
    """Any table as a frame with text for column names. A vector is one column."""
    if not isinstance(X, pd.DataFrame) and not sparse.issparse(X):
        X = pd.DataFrame(X) if isinstance(X, dict | list | tuple | pd.Series) else to_numpy(X)
    if X.ndim not in (1, 2):
        raise ValueError(f"X must be a table of rows and columns, got shape {X.shape}")
    check_limit("rows", X.shape[0])
    check_limit("columns", X.shape[1] if X.ndim == 2 else 1)
    check_limit("table cells", math.prod(X.shape))
    frame = pd.DataFrame(X.toarray() if sparse.issparse(X) else X, copy=False)
    return frame.set_axis([str(name) for name in frame.columns], axis=1)


def is_number_type(dtype: Any) -> bool:
    return types.is_numeric_dtype(dtype) and not types.is_complex_dtype(dtype)


def read_labels(column: pd.Series) -> tuple[np.ndarray, pd.Series]:
    """(n,) codes, and the text of each code. Missing is "", and 1, 1.0 and " 1" are all "1"."""
    try:
        codes, values = pd.factorize(column, use_na_sentinel=False)
    except TypeError as error:
        raise TypeError(f"column {column.name!r} must hold one value a cell: {error}") from None
    merged, labels = pd.factorize(np.array([_label(value) for value in values], dtype=object))
    return merged[codes], pd.Series(labels, dtype=object)


def _label(value: Any) -> str:
    if pd.isna(value):
        return ""
    whole = isinstance(value, float | np.floating) and float(value).is_integer()
    return str(int(value)) if whole else str(value).strip()


def _parse_numbers(labels: pd.Series) -> np.ndarray:
    text = labels.map(lambda label: _TRUTH.get(label.lower(), label))
    return pd.to_numeric(text, errors="coerce").to_numpy(float, na_value=np.nan)


def _parse_dates(values: pd.Series, date_format: str) -> np.ndarray:
    dates = pd.to_datetime(values, format=date_format, errors="coerce", utc=True)
    return dates.dt.tz_localize(None).to_numpy("datetime64[s]")


def _present(labels: pd.Series) -> np.ndarray:
    return ~labels.isin(["", "nan", "NaN", "NaT"]).to_numpy()


def find_kind(column: pd.Series) -> tuple[str, str | None]:
    """The kind of a column, and the format of a date column.

    Text that is nearly all numbers, or dates, is taken as such, so that reading it names the stray word.
    A few repeated codes such as 1, 2, 3 and "4+" are a category.
    """
    if isinstance(column.dtype, pd.CategoricalDtype):
        return "category", None
    if is_number_type(column.dtype) or types.is_timedelta64_dtype(column.dtype):
        return "number", None
    if types.is_datetime64_any_dtype(column.dtype):
        return "date", "ISO8601"
    if types.is_complex_dtype(column.dtype):
        raise TypeError(f"column {column.name!r} holds complex numbers")
    codes, labels = read_labels(column)
    present = _present(labels)
    labels, counts = labels[present], np.bincount(codes, minlength=len(labels))[present]
    if not present.any():
        return "category", None

    def nearly_all(parsed: np.ndarray) -> bool:
        strays = counts[~parsed].sum()
        return strays <= 0.1 * counts.sum() and (strays <= 1 or parsed.sum() > 20)

    if nearly_all(~np.isnan(_parse_numbers(labels))):
        return "number", None
    if nearly_all(labels.str.match(_DATE_START).to_numpy(bool)):
        parsed = {name: ~np.isnat(_parse_dates(labels, name)) for name in DATE_FORMATS}
        best = max(parsed, key=lambda name: counts[parsed[name]].sum())
        if nearly_all(parsed[best]):
            return "date", best
    return "category", None


def _refuse_strays(column: pd.Series, stray: np.ndarray, what: str) -> None:
    if stray.any():
        word = str(column.iloc[int(stray.argmax())])[:60]
        raise ValueError(
            f"column {column.name!r} holds {what}, but has {word!r} in {name_rows(stray)} (counting from 0); "
            "correct it, or leave the cell empty if the value is missing"
        )


def read_numbers(frame: pd.DataFrame) -> np.ndarray:
    """(n, d) float64 with NaN for missing values. Durations are in seconds."""
    if all(map(is_number_type, set(frame.dtypes))):
        values = frame.to_numpy(float, na_value=np.nan)
    else:
        values = np.column_stack([_read_number(column) for _, column in frame.items()])
    for position in np.flatnonzero(np.isinf(values).any(axis=0)):
        _refuse_strays(frame.iloc[:, position], np.isinf(values[:, position]), "finite numbers")
    return values


def _read_number(column: pd.Series) -> np.ndarray:
    if types.is_timedelta64_dtype(column.dtype):
        column = column.dt.total_seconds()
    if is_number_type(column.dtype):
        return column.to_numpy(float, na_value=np.nan)
    codes, labels = read_labels(column)
    numbers = _parse_numbers(labels)
    _refuse_strays(column, (np.isnan(numbers) & _present(labels))[codes], "numbers")
    return numbers[codes]


def read_dates(column: pd.Series, date_format: str) -> np.ndarray:
    """(n,) datetime64[s] with NaT for missing values. Times with a zone are taken in UTC."""
    if types.is_datetime64_any_dtype(column.dtype):
        return _parse_dates(column, date_format)
    codes, labels = read_labels(column)
    dates = _parse_dates(labels, date_format)
    _refuse_strays(column, (np.isnat(dates) & _present(labels))[codes], "dates")
    return dates[codes]
