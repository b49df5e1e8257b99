"""A table in memory, read as numbers, dates and categories by the same rules as a file."""

import warnings
from collections.abc import Iterable, Sequence
from typing import NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api import types

from bqcp.checks import name_rows
from bqcp.tables.columns import ColumnReader
from bqcp.tables.dates import need_order, parse_dates, possible_orders, to_utc
from bqcp.tables.patterns import matches
from bqcp.tables.reading import Habits, Reading
from bqcp.tables.spelling import fold, quote
from bqcp.tables.text import FEW_VALUES, TextColumn

_NUMBER_OBJECTS = ("floating", "integer", "mixed-integer-float", "decimal", "boolean")
_MOST_TYPOS = 0.1  # the largest share of a column's cells that are taken for mistakes, not for categories
_AS_CATEGORIES = "give the column pandas' category type if it holds categories"
_EITHER_MARK = "could hold a decimal mark or a thousands mark"
_AS_NUMBERS = "convert the column to numbers"
_ORDER_NAMES = {"dmy": "day", "mdy": "month", "ymd": "year"}


class FrameReader(ColumnReader):
    """Reads a frame whose column names are distinct texts. A column's type counts before its cells do.

    Python has no flags to ask for. So where a file would be refused as ambiguous, a frame that is being
    fitted on gets a warning that says how it is read. New rows are read with the `earlier` habits.
    """

    def __init__(self, frame: pd.DataFrame, earlier: Habits, *, fitting: bool = False) -> None:
        super().__init__(Reading(), earlier)
        self.frame, self._fitting = frame, fitting
        self._columns: dict[str, TextColumn] = {}

    def __len__(self) -> int:
        return len(self.frame)

    def kind(self, name: str) -> str:
        """Whether a column holds a "number", a "date" or a "category"."""
        column = self.frame[name]
        if types.is_complex_dtype(column.dtype):
            raise TypeError(f"column {name!r} holds complex numbers")
        if _stored_numbers(column) is not None:
            return "number"
        if column.dtype.kind == "M":
            return "date"
        if isinstance(column.dtype, pd.CategoricalDtype):  # all its levels count, so that parts of it agree
            column = column.cat.categories.to_series(name=name)
        distinct = TextColumn(pa.array(read_labels(column)[1], pa.large_string()))
        if distinct.truth_values() is not None:
            return "number"
        if _is_categorical(self.frame[name].dtype) or not matches(distinct.text, r"(?s).*\d.*").any():
            return "category"
        return self._kind_of_text(name)

    def matrix(self, names: Sequence[str]) -> np.ndarray:
        """(n, d) float64 from columns of numbers, with NaN for missing values."""
        part = self.frame[list(names)]
        if all(map(_is_number_type, set(part.dtypes))):
            values = part.to_numpy(float, na_value=np.nan)
        else:
            stored = {name: _stored_numbers(part[name]) for name in names}
            advice = _AS_CATEGORIES if self._fitting else ""
            values = np.column_stack(
                [
                    self.numbers(name, advice=advice) if found is None else found
                    for name, found in stored.items()
                ]
            )
        for position in np.flatnonzero(np.isinf(values).any(axis=0)).tolist():
            self.refuse(names[position], np.isinf(values[:, position]), "is not a finite number")
        return values

    def dates(self, name: str, *, advice: str = "") -> np.ndarray:
        column = self.frame[name]
        return to_utc(column) if column.dtype.kind == "M" else super().dates(name, advice=advice)

    def date_order(self, name: str) -> str:
        """A known order stands, so that a row is read alike in every batch."""
        if order := self.earlier.get("date_order", {}).get(fold(name)):
            self.habits["date_order"][fold(name)] = order
            return order
        return super().date_order(name)

    def decimal_mark(self, name: str) -> str:
        """A known mark stands too. Without one, a new row's batch may not turn 1.250 into a thousand."""
        if mark := self.earlier.get("decimal", {}).get(fold(name)):
            self.habits["decimal"][fold(name)] = mark
            return mark
        mark = super().decimal_mark(name)
        if not self._fitting and (overruled := self.column(name).overruled_by(mark)).any():
            self.refuse(name, overruled, _EITHER_MARK, _AS_NUMBERS)
        return mark

    def column(self, name: str) -> TextColumn:
        if name not in self._columns:
            codes, labels = read_labels(self.frame[name])
            self._columns[name] = TextColumn(pa.array(labels, pa.large_string()).take(codes))
        return self._columns[name]

    def text_columns(self) -> Iterable[TextColumn]:
        return (
            self.column(str(name))
            for name, cells in self.frame.items()
            if types.infer_dtype(cells) == "string"
        )

    def refuse(self, name: str, bad: np.ndarray, problem: str, advice: str = "") -> NoReturn:
        raise ValueError(f"{self._point_at(name, bad)}, which {problem}{advice and '; ' + advice}")

    def choose_decimal_mark(self, name: str) -> str:
        self._doubt(name, self.column(name).marked(), _EITHER_MARK, "with a decimal point", _AS_NUMBERS)
        return "."

    def choose_date_order(self, name: str, possible: list[str]) -> str:
        text = self.column(name).text
        dotted = matches(text, r"\d+\.\d+\..*").any()  # nobody writes the month first with dots
        order = "mdy" if "mdy" in possible and not dotted else possible[0]
        problem, choice = "could have the day or the month first", f"with the {_ORDER_NAMES[order]} first"
        self._doubt(name, need_order(text), problem, choice, "convert the column with pandas.to_datetime")
        return order

    def _kind_of_text(self, name: str) -> str:
        column = self.column(name)
        kind = column.kind()
        if kind == "amount":
            problem = "is a number with a unit or symbol"
            self._doubt(name, column.with_units(), problem, "as categories", "remove the units")
        if kind not in ("number", "date"):
            return "category"
        if kind == "date":
            fits = ~np.isnat(parse_dates(column.text, possible_orders(column.text)[0]))
        else:
            seconds = None if column.are_numbers() else column.seconds()
            fits = column.numeric if seconds is None else ~np.isnan(seconds)
        strays = ~(fits | column.missing)
        is_varied = strays.sum() <= 1 or len(column.text.filter(fits).unique()) > FEW_VALUES
        if is_varied and strays.sum() <= _MOST_TYPOS * np.count_nonzero(~column.missing):
            return kind  # reading the column will name any stray cell
        advice = f"correct such cells, or {_AS_CATEGORIES}"
        self._doubt(name, strays, f"is not a {kind}, as most cells are", "as categories", advice)
        return "category"

    def _doubt(self, name: str, cells: np.ndarray, problem: str, choice: str, advice: str) -> None:
        if not self._fitting:
            self.refuse(name, cells, problem, advice)
        warnings.warn(
            f"{self._point_at(name, cells)}, which {problem}; the column is read {choice}. "
            f"To settle it, {advice}",
            stacklevel=1,
        )

    def _point_at(self, name: str, cells: np.ndarray) -> str:
        first = quote(str(self.frame[name].iloc[int(cells.argmax())]))
        return f"column {name!r} has {first} in {name_rows(cells)} (counting from 0)"


def read_labels(column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """(n,) codes, and the text of each code. Missing is "", and 1, 1.0 and " 1" are all "1"."""
    try:
        codes, values = pd.factorize(column, use_na_sentinel=False)
    except (TypeError, pa.ArrowNotImplementedError) as error:
        raise TypeError(f"column {column.name!r} must hold one value a cell: {error}") from None
    merged, labels = pd.factorize(np.array([_label(value) for value in values], dtype=object))
    return merged[codes], labels


def _label(value: object) -> str:
    if pd.isna(value):
        return ""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return str(value).strip()


def _is_number_type(dtype: object) -> bool:
    # pandas counts its own booleans as numeric, but not Arrow's.
    is_arrow_bool = isinstance(dtype, pd.ArrowDtype) and dtype.kind == "b"
    return is_arrow_bool or (types.is_numeric_dtype(dtype) and not types.is_complex_dtype(dtype))


def _is_categorical(dtype: object) -> bool:
    if isinstance(dtype, pd.ArrowDtype):
        return pa.types.is_dictionary(dtype.pyarrow_dtype)
    return isinstance(dtype, pd.CategoricalDtype)


def _stored_numbers(column: pd.Series) -> np.ndarray | None:
    """(n,) float64 if the column stores numbers or durations, which become seconds; otherwise None."""
    objects = types.infer_dtype(column) if column.dtype == object else None
    if column.dtype.kind == "m" or objects in ("timedelta", "timedelta64"):
        if isinstance(column.dtype, pd.ArrowDtype):
            column = pa.array(column).to_pandas()
        return pd.to_timedelta(column).dt.total_seconds().to_numpy()
    if _is_number_type(column.dtype) or objects in _NUMBER_OBJECTS:
        return column.to_numpy(float, na_value=np.nan)
    return None
