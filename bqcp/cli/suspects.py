"""Warnings about tables that read correctly, but whose sets may mislead."""

import re
import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd

from bqcp.cli.cells import fold
from bqcp.cli.labelled import Labelled
from bqcp.cli.messages import quote

_FEWEST_ROWS = 20  # below this, every pattern here arises by chance
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|index|key|row|uuid)$|^unnamed)|[a-z](Id|ID)$")
_TIME_NAME = re.compile(r"(?i)(^|[\W_])(date|day|week|month|year|yr|time|timestamp|epoch)($|[\W_])")


def warn_of_suspects(data: Labelled, *, features: bool) -> None:
    """With `features`, X is a table to fit on; otherwise it holds a model's outputs."""
    target = pd.Series(data.y, name=data.layout.target)
    found = [*_totals(data.X, target), *_spellings(target)]
    if len(target) >= _FEWEST_ROWS:
        for _, column in data.X.items() if features else ():
            found += [*_row_id(column), *_copy(column, target, data.task), *_spellings(column)]
        found += list(_order(data.X if features else pd.DataFrame(), target, data))[:1]
    for message in found:
        warnings.warn(message, stacklevel=1)


def _name(column: pd.Series) -> str:
    return quote(str(column.name))


def _row_id(column: pd.Series) -> Iterator[str]:
    if column.dtype.kind == "f":
        if not (column == column.round()).all():
            return
        counter = column.max() - column.min() < 2 * len(column) or _ID_NAME.search(str(column.name))
    else:
        counter = isinstance(column.dtype, pd.CategoricalDtype)
    if counter and column.nunique() > 0.95 * len(column):
        what = "a row id" if column.dtype.kind == "f" else "a row id or free text"
        yield f"column {_name(column)} looks like {what}, which says nothing of new rows; consider --drop"


def _copy(column: pd.Series, target: pd.Series, task: str) -> Iterator[str]:
    if task == "regression":
        step = 1 + len(column) // 5000  # ranks are slow, and a sample shows a copy as well
        column, target = column.iloc[::step], target.iloc[::step]
        varies = column.dtype.kind == "f" and column.count() >= _FEWEST_ROWS and column.min() < column.max()
        with np.errstate(all="ignore"):
            copies = varies and target.nunique() > 1 and abs(column.corr(target, method="spearman")) > 0.9999
    else:
        codes, levels = pd.factorize(column, use_na_sentinel=False)
        classes, labels = pd.factorize(target)
        copies = len(levels) == len(labels) == len(np.unique(codes * len(labels) + classes))
    if copies:
        yield (
            f"column {_name(column)} looks like a copy of the target; if new rows will not have it, "
            "give it to --drop"
        )


def _order(X: pd.DataFrame, target: pd.Series, data: Labelled) -> Iterator[str]:
    limit = "the guarantee is for rows drawn like these, and may not hold for later ones"
    for name, column in X.items():
        if column.dtype.kind == "M" or (column.dtype.kind == "f" and _TIME_NAME.search(str(name))):
            times = column.dropna()
            if times.nunique() > 3 and (times.is_monotonic_increasing or times.is_monotonic_decreasing):
                yield f"the rows look ordered in time, by {_name(column)}: {limit}"
    if data.task == "regression" and data.clusters is None and target.nunique() > 2:
        with np.errstate(all="ignore"):
            likeness = target.rank().autocorr()
        if likeness > max(0.5, 4 / np.sqrt(len(target))):
            yield (
                f"the rows look sorted or ordered in time (neighbours' targets have correlation "
                f"{likeness:.2f}): {limit}"
            )


def _spellings(column: pd.Series) -> Iterator[str]:
    if column.dtype.kind != "O":
        return
    first: dict[str, str] = {}
    for label in map(str, column.dropna().unique()[:1000]):
        key = re.sub(r"\.0*$", "", fold(label))
        if len(key) > 1 - key.isdigit() and first.setdefault(key, label) != label:
            yield f"column {_name(column)} has both {quote(first[key])} and {quote(label)}; they differ"
            return


def _totals(X: pd.DataFrame, target: pd.Series) -> Iterator[str]:
    for column in (target, *(X[name] for name in X)):
        if column.dtype.kind == "f" and column.nunique() > 4:
            last, others = column.iloc[-1], column.iloc[:-1]
            if abs(last) > others.abs().max() and np.isclose(last, others.sum(), rtol=1e-4, atol=0):
                yield f"the last row looks like a total of {_name(column)}; if so, remove it"
                return
