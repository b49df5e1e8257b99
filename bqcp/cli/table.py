"""A user's table: cells stay text until a command asks for a column as numbers, dates or labels."""

import unicodedata
import warnings
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bqcp.cli.cells import Cells, fold
from bqcp.cli.dates import look_like_dates, need_order, parse_dates, possible_orders
from bqcp.cli.formats import read_cells
from bqcp.cli.messages import quote, quote_all
from bqcp.cli.numbers import Numerals, matches
from bqcp.cli.options import Reading


def read_table(
    path: Path, reading: Reading, expect: Collection[str] = (), habits: Mapping | None = None
) -> "Table":
    """Read a CSV, Parquet or xlsx file.

    `expect` holds names that tell the header from a title above it. `habits` is the `Table.habits` of an
    earlier file, and settles what this one is too short to show.
    """
    source = "standard input" if str(path) == "-" else str(path)
    try:
        cells = read_cells(path, reading, expect)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from error
    return Table(source, cells, reading, habits or {})


def _tidy(text: pa.Array) -> pa.Array:
    text = pc.utf8_trim_whitespace(text)
    if pc.all(pc.string_is_ascii(text), min_count=0).as_py():
        return text
    return pa.array(map(_compose, text.to_pylist()), pa.large_string())


def _compose(text: str) -> str:
    return unicodedata.normalize("NFC", text.lstrip("\ufeff"))


class Table:
    """Rows count from 0 and leave out wholly empty ones. Methods take a name as the user would type it."""

    def __init__(self, source: str, cells: Cells, reading: Reading, habits: Mapping) -> None:
        self.source = source
        self._reading, self._lines, self._earlier = reading, cells.lines, habits
        self.habits: dict = {"separator": cells.separator, "decimal": {}, "date_order": {}}
        self._columns: dict[str, Numerals] = {}
        self._spellings: dict[str, list[str]] = {}
        self._count = len(cells.columns[0]) if cells.columns else 0
        for position, (typed, column) in enumerate(zip(cells.names, cells.columns, strict=True), 1):
            if name := _compose(typed).strip():
                self._columns[name] = Numerals(_tidy(column))
                self._spellings.setdefault(fold(name), []).append(name)
            elif not matches(column, r"\s*").all():
                warnings.warn(f"{source}: column {position} has no name and is left out", stacklevel=1)
        self.names = list(self._columns)

    def __len__(self) -> int:
        return self._count

    def __contains__(self, name: str) -> bool:
        return fold(name) in self._spellings

    def find(self, name: str) -> str:
        """The file's own spelling of a column's name."""
        found = self._spellings.get(fold(name), [])
        if found.count(name) == 1 or len(found) == 1:
            return name if name in found else found[0]
        if found:
            raise ValueError(f"{self.source} has {len(found)} columns named {quote(name)}; rename one")
        close = get_close_matches(fold(name), self._spellings, n=1, cutoff=0.75)
        hint = f" Did you mean {quote(self._spellings[close[0]][0])}?" if close else ""
        if not hint and len(self.names) == 1 and self.habits["separator"]:
            hint = " If that is several names, give the --separator."
        raise ValueError(
            f"{self.source} has no column {quote(name)}; it has {quote_all(self.names) or 'none'}.{hint}"
        )

    def refuse(self, name: str, bad: np.ndarray, problem: str, advice: str = "") -> NoReturn:
        """Raise an error that points at the first bad cell of a column."""
        row, others = int(bad.argmax()), int(bad.sum()) - 1
        line = "" if self._lines is None else f" (line {self._lines[row]})"
        cell = self._column(name).text[row].as_py()
        more = f", like {others:,} more row{'s' * (others > 1)}" if others else ""
        raise ValueError(
            f"{self.source}, row {row}{line}, column {quote(self.find(name))}: "
            f"{quote(cell) if cell else 'the empty cell'} {problem}{more}{advice and '; ' + advice}"
        )

    def kind(self, name: str, advice: str = "") -> str:
        """What most cells are: "number", "date", "category" or "empty". A stray cell changes nothing."""
        column = self._column(name)
        if column.are_numbers():
            return "category" if column.are_codes() else "number"
        if column.most(look_like_dates(column.text)):
            return "date"
        if (found := column.with_units()).any():
            self.refuse(name, found, "is a number with a unit or symbol", _either("remove those", advice))
        return "empty" if column.missing.all() and len(column.text.unique()) <= 1 else "category"

    def text(self, name: str, *, required: bool = False) -> np.ndarray:
        """(n,) objects: each cell as typed, less outer spaces."""
        cells = self._column(name).text.to_numpy(zero_copy_only=False)
        if required and (cells == "").any():
            self.refuse(name, cells == "", "needs a value", "fill it in or remove the row")
        return cells

    def labels(self, name: str) -> np.ndarray:
        """(n,) labels, none missing: integers if that changes no cell's spelling, else text."""
        cells = self.text(name, required=True)
        return cells.astype(np.int64) if matches(self._column(name).text, _INTEGER).all() else cells

    def groups(self, name: str) -> np.ndarray:
        """(n,) text, none missing, in which 2.0 is 2: programs differ in how they write whole numbers."""
        self.text(name, required=True)
        whole = pc.replace_substring_regex(self._column(name).text, r"^(-?\d+)[.,]0$", r"\1")
        return whole.to_numpy(zero_copy_only=False)

    def numbers(self, name: str, *, required: bool = False, advice: str = "") -> np.ndarray:
        """(n,) float64, NaN where a cell is empty or marked as missing."""
        column = self._column(name)
        mark = self._decimal_mark(name)
        if (stray := ~(column.valid[mark] | column.missing)).any():
            other = column.valid["," if mark == "." else "."][stray.argmax()]
            problem = f"is not a number with the decimal mark {mark!r}" if other else "is not a number"
            self.refuse(name, stray, problem, _either("correct it", advice))
        if required and column.missing.any():
            self.refuse(name, column.missing, "needs to be a number", "fill it in or remove the row")
        values = column.values(mark)
        if np.isinf(values).any():
            self.refuse(name, np.isinf(values), "is not a finite number")
        return values

    def dates(self, name: str, *, advice: str = "") -> np.ndarray:
        """(n,) datetime64, NaT where a cell is empty or marked as missing."""
        column = self._column(name)
        values = parse_dates(column.text, self._date_order(name))
        if (stray := np.isnat(values) & ~column.missing).any():
            self.refuse(name, stray, "is not a date", _either("write it like 2024-01-31", advice))
        return values

    def frame(self, kinds: Mapping[str, str], advice: str = "") -> pd.DataFrame:
        """The given columns, each read as its kind and under the given spelling of its name."""
        columns = {}
        for name, kind in kinds.items():
            if kind == "category":
                cells = self.text(name)
                columns[name] = pd.Series(cells, dtype=object).mask(cells == "").astype("category")
            else:
                read = self.numbers if kind == "number" else self.dates
                columns[name] = pd.Series(read(name, advice=advice))
        return pd.DataFrame(columns)

    def _column(self, name: str) -> Numerals:
        return self._columns[self.find(name)]

    @cached_property
    def _marks(self) -> set[str]:
        """The decimal marks that the file's numeric columns prove."""
        return {column.mark for column in self._columns.values() if column.mark and column.are_numbers()}

    def _decimal_mark(self, name: str) -> str:
        column, separator = self._column(name), self.habits["separator"]
        mark = self._reading.decimal or column.mark
        if mark is None:
            if not (marked := column.marked()).any():
                return "."
            if separator == self._earlier.get("separator"):
                mark = self._earlier.get("decimal", {}).get(fold(name))
            # A point needs no proof in a file that is separated by commas, or that stores numbers.
            plain = separator in (",", None) and not matches(column.text, ".*,.*").any()
            if plain and (separator is None or self._marks != {","}):
                mark = mark or "."
            elif len(self._marks) == 1:
                (mark,) = self._marks
            if mark is None:
                advice = "give --decimal . or --decimal ,"
                self.refuse(name, marked, "could hold a decimal mark or a thousands mark", advice)
        self.habits["decimal"][fold(name)] = mark
        return mark

    @cached_property
    def _orders(self) -> dict[str, list[str]]:
        """For each column with dates such as 01/02/2024, the orders that fit it."""
        unsettled = {name: column.text for name, column in self._columns.items() if not column.are_numbers()}
        return {name: possible_orders(text) for name, text in unsettled.items() if need_order(text).any()}

    def _date_order(self, name: str) -> str:
        text = self._column(name).text
        order = self._reading.date_order
        if not need_order(text).any():
            return "mdy"
        if order is None:
            possible = self._orders.get(self.find(name)) or possible_orders(text)
            proven = {orders[0] for orders in self._orders.values() if len(orders) == 1}
            earlier = {self._earlier.get("date_order", {}).get(fold(name))}
            choices = (set(possible), proven.intersection(possible), earlier.intersection(possible))
            order = next((choice.pop() for choice in choices if len(choice) == 1), None)
        if order is None:
            advice = "give " + " or ".join(f"--date-order {order}" for order in possible)
            self.refuse(name, need_order(text), "could have the day or the month first", advice)
        self.habits["date_order"][fold(name)] = order
        return order


_INTEGER = r"0|-?[1-9]\d{0,14}"


def _either(first: str, second: str) -> str:
    return f"{first}, or {second}" if second else first
