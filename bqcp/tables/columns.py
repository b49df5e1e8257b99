"""Reading a table's columns of text as numbers or dates, by rules that files and frames share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property
from typing import NoReturn

import numpy as np

from bqcp.tables.reading import HABITS_VERSION, Habits, Reading, is_version_1
from bqcp.tables.spelling import fold
from bqcp.tables.text import TextColumn, matches, need_order, other_mark, parse_dates, possible_orders


class ColumnReader(ABC):
    """Settles each column's decimal mark and date order, and records them in `habits`.

    The evidence is the user's `reading`, the column's own cells, the table's other columns, and the habits of
    an earlier table. A subclass says where the cells are, how to point at one, and what to do in doubt.
    """

    def __init__(self, reading: Reading, earlier: Habits, separator: str | None = None) -> None:
        self.reading, self.earlier = reading, earlier
        self.habits = Habits(version=HABITS_VERSION, separator=separator, decimal={}, date_order={})

    @abstractmethod
    def column(self, name: str) -> TextColumn:
        """The cells of one column."""

    @abstractmethod
    def text_columns(self) -> Iterable[TextColumn]:
        """The columns that may show the table's decimal mark or date order."""

    @abstractmethod
    def refuse(self, name: str, bad: np.ndarray, problem: str, advice: str = "") -> NoReturn:
        """Raise a ValueError that points at the first of the (n,) bad cells of a column."""

    @abstractmethod
    def choose_decimal_mark(self, name: str) -> str:
        """Refuse or choose, where nothing settles the decimal mark of a column."""

    @abstractmethod
    def choose_date_order(self, name: str, possible: list[str]) -> str:
        """Refuse or choose, where nothing settles the order of day and month in a column."""

    def numbers(self, name: str, *, required: bool = False, advice: str = "") -> np.ndarray:
        """(n,) float64, NaN where a value is missing. True is 1, false is 0, and durations are seconds."""
        column = self.column(name)
        values = None if column.numeric.any() else column.truth_values()
        if values is None and not column.are_numbers():
            values = column.seconds()
        problem = "is not a number"
        if values is None:
            mark = self.decimal_mark(name)
            values = column.values(mark)
            if (column.valid[other_mark(mark)] & np.isnan(values)).any() and (
                column.numeric | column.missing
            ).all():
                problem += f" with the decimal mark {mark!r}"
        if (stray := np.isnan(values) & ~column.missing).any():
            self.refuse(name, stray, problem, either("correct it", advice))
        if required and column.missing.any():
            self.refuse(name, column.missing, "needs to be a number", "fill it in or remove the row")
        if np.isinf(values).any():
            self.refuse(name, np.isinf(values), "is not a finite number")
        return values

    def dates(self, name: str, *, advice: str = "") -> np.ndarray:
        """(n,) datetime64 in UTC, NaT where a value is missing."""
        column = self.column(name)
        values = parse_dates(column.text, self.date_order(name), version_1=is_version_1(self.earlier))
        if (stray := np.isnat(values) & ~column.missing).any():
            self.refuse(name, stray, "is not a date", either("write it like 2024-01-31", advice))
        return values

    def date_order(self, name: str) -> str:
        """Whether a column's dates such as 01/02/03 are "dmy", "mdy" or "ymd"."""
        text = self.column(name).text
        if not need_order(text).any():
            return "ymd"
        order = self.reading.date_order
        if order is None:
            possible = possible_orders(text)
            order = possible[0] if len(possible) == 1 else self._borrow_date_order(name, possible)
        self.habits["date_order"][fold(name)] = order
        return order

    def _borrow_date_order(self, name: str, possible: list[str]) -> str:
        if len(proven := self._proven_orders.intersection(possible)) == 1:
            return proven.pop()
        earlier = self.earlier.get("date_order", {}).get(fold(name), "")
        return earlier if earlier in possible else self.choose_date_order(name, possible)

    @cached_property
    def _proven_orders(self) -> set[str]:
        """The date orders that some column of the table proves."""
        texts = [column.text for column in self.text_columns() if not column.are_numbers()]
        found = [possible_orders(text) for text in texts if need_order(text).any()]
        return {orders[0] for orders in found if len(orders) == 1}

    def decimal_mark(self, name: str) -> str:
        """Whether a column's numbers have a decimal point or a decimal comma."""
        column = self.column(name)
        mark = self.reading.decimal or column.mark
        if mark is None:
            if not column.marked().any():
                return "."
            mark = self._borrow_decimal_mark(name) or self.choose_decimal_mark(name)
        self.habits["decimal"][fold(name)] = mark
        return mark

    def _borrow_decimal_mark(self, name: str) -> str | None:
        separator = self.habits["separator"]
        same_program = separator == self.earlier.get("separator")
        earlier = self.earlier.get("decimal", {}).get(fold(name)) if same_program else None
        # A point needs no proof in a table that stores numbers, or in a file that is separated by commas.
        has_comma = matches(self.column(name).text, ".*,.*").any()
        if not has_comma and (separator is None or (separator in ", " and self._proven_marks != {","})):
            return earlier or "."
        return next(iter(self._proven_marks)) if len(self._proven_marks) == 1 else earlier

    @cached_property
    def _proven_marks(self) -> set[str]:
        """The decimal marks that the table's numeric columns prove."""
        return {column.mark for column in self.text_columns() if column.mark and column.are_numbers()}


def either(first: str, second: str) -> str:
    """One or two pieces of advice."""
    return f"{first}, or {second}" if second else first
