"""Patterns in a table that reads correctly, but whose sets may mislead. Each is described in a sentence."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bqcp.checks import to_numpy
from bqcp.tables.containers import TableLike, as_frame, column_names
from bqcp.tables.spelling import fold, quote, quote_all
from bqcp.tables.text import MISSING

_FEWEST_ROWS = 20  # below this, every pattern here arises by chance
_SAMPLE = 5000  # rows that are ranked; ranking is slow, and these show a pattern as well as all would
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|index|key|row|uuid)$|^unnamed)|[a-z](Id|ID)$")
_TIME_NAME = re.compile(r"(?i)(^|[\W_])(date|day|week|month|year|yr|time|timestamp|epoch)($|[\W_])")
_NOT_FOR_LATER_ROWS = (
    "the guarantee is for rows drawn like these, and may not hold for later ones; "
    "for those, tune with their time or use a stream"
)


def find_suspects(
    X: TableLike,
    y: ArrayLike,
    task: str,
    *,
    features: bool = True,
    clustered: bool = False,
    timed: bool = False,
) -> list[str]:
    """A warning's text for each suspect pattern in labelled rows.

    Args:
        X: any container. Only columns that have names are examined.
        y: (n,) targets. Messages use the name of a pandas Series.
        task: "regression", "classification" or "multilabel".
        features: False if X holds a model's outputs, which are meant to resemble the target.
        clustered: whether rows come in clusters, within which neighbours are expected to be alike.
        timed: whether the user has given the rows' times, so that their order is no surprise.
    """
    columns, target = _named_columns(X), _as_target(y)
    found = [*_total_row([target, *columns]), *find_two_spellings(target)]
    if task == "classification":
        found += find_missing_marks(target, "class")
    if len(target) >= _FEWEST_ROWS:
        for column in columns if features else ():
            found += [*_row_id(column), *_copy_of_target(column, target, task), *find_two_spellings(column)]
        found += [] if timed else _time_order(columns if features else [], target, task, clustered)
    return found


def find_time_order(X: TableLike, y: ArrayLike, task: str, *, clustered: bool = False) -> list[str]:
    """The one warning of `find_suspects` about rows that are sorted or in time order, if it applies."""
    target = _as_target(y)
    return _time_order(_named_columns(X), target, task, clustered) if len(target) >= _FEWEST_ROWS else []


def find_missing_marks(labels: pd.Series, what: str) -> list[str]:
    """A warning's text if a label, such as NA, usually marks a missing value. It is read as a `what`."""
    if labels.dtype.kind not in "OU":
        return []
    marks = [label for label in labels.unique() if isinstance(label, str) and re.fullmatch(MISSING, label)]
    if not marks:
        return []
    rows = labels.isin(marks).sum()
    return [
        f"{_name(labels)} has {quote_all(marks)} in {rows:,} row{'s' * int(rows > 1)}, which is read as a "
        f"{what} like any other; if it marks a missing value, remove those rows"
    ]


def find_two_spellings(column: pd.Series) -> Iterator[str]:
    """A warning's text if two labels differ only in letter case, spacing or a final full stop."""
    if column.dtype.kind not in "OU":
        return
    first: dict[str, str] = {}
    for label in map(str, column.dropna().unique()[:1000]):
        key = re.sub(r"\.0*$", "", fold(label))
        is_one_letter = len(key) <= 1 and not key.isdigit()  # such as the sizes s and S
        if not is_one_letter and first.setdefault(key, label) != label:
            where = _name(column) if column.name is None else f"column {_name(column)}"
            yield f"{where} has both {quote(first[key])} and {quote(label)}; they differ"
            return


def find_no_usable_feature(X: pd.DataFrame) -> list[str]:
    """The problem's text if every column is constant, or is a category that hardly ever repeats."""
    if len(X) < _FEWEST_ROWS:
        return []
    for _, column in X.items():
        distinct = column.nunique(dropna=False)
        is_free_text = isinstance(column.dtype, pd.CategoricalDtype) and distinct > 0.9 * len(column)
        if distinct > 1 and not is_free_text:
            return []
    return [
        f"there is no usable feature, since every column ({quote_all(list(map(str, X.columns)), 5)}) is free "
        "text, an id or a constant, from which the built-in models learn nothing. Turn text into columns of "
        "numbers, or calibrate the outputs of a model of your own"
    ]


def _named_columns(X: TableLike) -> list[pd.Series]:
    """The columns that hold one value a row. A user's own model may take others, such as tensors."""
    if column_names(X) is None:
        return []
    try:
        frame = as_frame(X)
    except (TypeError, ValueError):
        return []
    return [column for _, column in frame.items() if _is_flat(column)]


def _is_flat(column: pd.Series) -> bool:
    if column.dtype.kind in "biufmM" or isinstance(column.dtype, pd.CategoricalDtype):
        return True
    return pd.api.types.infer_dtype(column) in ("string", "date", "datetime")


def _as_target(y: ArrayLike) -> pd.Series:
    """Targets with several columns become a blank column, in which no pattern is found."""
    values = to_numpy(y)
    if values.size != len(values):
        return pd.Series(np.zeros(len(values)))
    return pd.Series(values.ravel(), name=y.name if isinstance(y, pd.Series) else None)


def _name(column: pd.Series) -> str:
    return "the target" if column.name is None else quote(str(column.name))


def _is_numeric(column: pd.Series) -> bool:
    return column.dtype.kind in "iuf"


def _floats(column: pd.Series) -> np.ndarray:
    return column.to_numpy(float, na_value=np.nan)


def _row_id(column: pd.Series) -> Iterator[str]:
    if _is_numeric(column):
        values = _floats(column)
        if not (values == values.round()).all() or not np.isfinite(values).all():
            return
        could_be = np.ptp(values) < 2 * len(values) or _ID_NAME.search(str(column.name))
    else:
        could_be = isinstance(column.dtype, pd.CategoricalDtype)
    if could_be and column.nunique() > 0.95 * len(column):
        what = "a row id" if _is_numeric(column) else "a row id or free text"
        yield f"column {_name(column)} looks like {what}, which says nothing of new rows; drop it"


def _copy_of_target(column: pd.Series, target: pd.Series, task: str) -> Iterator[str]:
    if task == "regression":
        if not (_is_numeric(column) and _is_numeric(target)):
            return
        step = 1 + len(column) // _SAMPLE
        pair = pd.DataFrame({"column": _floats(column)[::step], "target": _floats(target)[::step]})
        copies = abs(pair.corr("spearman", min_periods=_FEWEST_ROWS).iloc[0, 1]) > 0.9999
    else:
        codes, levels = pd.factorize(column, use_na_sentinel=False)
        classes, labels = pd.factorize(target)
        copies = 1 < len(levels) == len(labels) == len(np.unique(codes * len(labels) + classes))
    if copies:
        yield f"column {_name(column)} looks like a copy of the target; drop it if new rows will not have it"


def _time_order(columns: list[pd.Series], target: pd.Series, task: str, clustered: bool) -> list[str]:
    for column in columns:
        if column.dtype.kind == "M" or (_is_numeric(column) and _TIME_NAME.search(str(column.name))):
            times = column.dropna()
            if (times.is_monotonic_increasing or times.is_monotonic_decreasing) and times.nunique() > 3:
                return [f"the rows look ordered in time, by {_name(column)}: {_NOT_FOR_LATER_ROWS}"]
    if task != "regression" or clustered or not _is_numeric(target):
        return []
    # Pairs of neighbours, spread over the table.
    values, step = _floats(target), 1 + len(target) // _SAMPLE
    pairs = pd.DataFrame({"row": values[:-1:step], "next": values[1::step]})
    correlation = pairs.corr("spearman").iloc[0, 1]
    # Four standard errors above no correlation, and large enough to matter.
    if correlation > max(0.5, 4 / np.sqrt(len(target))) and pairs["row"].nunique() > 2:
        return [
            f"the rows look sorted or ordered in time (neighbours' targets have correlation "
            f"{correlation:.2f}): {_NOT_FOR_LATER_ROWS}"
        ]
    return []


def _total_row(columns: list[pd.Series]) -> Iterator[str]:
    for column in filter(_is_numeric, columns):
        values = _floats(column)
        if len(values) < 5:
            return
        last, others = values[-1], np.nan_to_num(values[:-1])
        is_sum = abs(last) > np.abs(others).max() and np.isclose(last, others.sum(), rtol=1e-4, atol=0)
        if is_sum and column.nunique() > 4:
            yield f"the last row looks like a total of {_name(column)}; if so, remove it"
            return
