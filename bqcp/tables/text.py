"""A column of text: what kind of values it holds, and the numbers that it spells."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

# Regular expressions for cells as people write them, in the syntax that both Python and Arrow accept.

MISSING = r"|(?i:na|n/a|#n/a|<na>|[-+]?nan|nat|null|none|\\N|\?|-|\.)"
INTEGER = r"0|-?[1-9][0-9]{0,14}"  # written as Python would, and short enough to be exact as a float
THOUSANDS_MARKS = " '’\u00a0\u202f\u2009"  # besides the point or comma that is not the decimal mark


def other_mark(mark: str) -> str:
    return "," if mark == "." else "."


def number_pattern(mark: str) -> str:
    """A number with this decimal mark, perhaps with a sign, grouped thousands or an exponent."""
    grouped = rf"[1-9]\d{{0,2}}(?:[{other_mark(mark)}{THOUSANDS_MARKS}]\d{{3}})+"
    return rf"[-+−]?(?:(?:(?:\d+|{grouped})(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?|(?i:inf|infinity))"


NUMBER = f"(?:{number_pattern('.')}|{number_pattern(',')})"


def matches(text: pa.Array, pattern: str) -> np.ndarray:
    """(n,) which cells the pattern describes in full."""
    return pc.match_substring_regex(text, f"^(?:{pattern})$").to_numpy(zero_copy_only=False)


# Dates as people write them: year first, with a month's name, or as three numbers in a settled order.

_ZONE_NAME = r" \([^()]*\)"  # JavaScript ends a date like this: GMT+0200 (Central European Summer Time)
_TIME = rf"(?:(?:T|,? +)\d{{1,2}}:\d\d[\d:.,+\- APMZUTCGapm]*(?:{_ZONE_NAME})?)?"
_MONTH = r"(?i:(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?)"
_DAY = r"\d{1,2}(?:st|nd|rd|th|\.)?"
_DAY_AND_MONTH = rf"(?:[A-Za-z]{{3,9}},? )?(?:{_DAY}[ /-]{_MONTH}|{_MONTH}[ /-]{_DAY}),?[ /-]"
_NAMED = rf"{_DAY_AND_MONTH}(?:\d\d){{1,2}}"
_YEAR_FIRST = r"\d{4}[-/.]\d{1,2}[-/.]\d{1,2}"
_THREE_NUMBERS = r"\d{1,2}[-/]\d{1,2}[-/](?:\d\d){1,2}|\d{1,2}\.\d{1,2}\.\d{4}|\d\d\.\d\d\.\d\d"
_TO_YEAR_FIRST = {"mdy": r"\3-\1-\2", "dmy": r"\3-\2-\1", "ymd": r"\1-\2-\3"}

# Two-digit years from this one on are in the 1900s, as in POSIX. Left to pandas, that moves with the clock.
PIVOT_YEAR = 69
_PIVOT_YEAR_OF_VERSION_1 = 76  # where pandas had it when version 1 was released


def look_like_dates(text: pa.Array) -> np.ndarray:
    """(n,) cells in the shape of a date, whether or not there is such a day."""
    return matches(text, f"(?:{_YEAR_FIRST}|{_NAMED}|{_THREE_NUMBERS}){_TIME}")


def need_order(text: pa.Array) -> np.ndarray:
    """(n,) dates such as 01/02/2024, whose meaning depends on the order of day, month and year."""
    return matches(text, f"(?:{_THREE_NUMBERS}){_TIME}")


def possible_orders(text: pa.Array) -> list[str]:
    """The orders under which the most cells are dates; only one, if they all give the same dates."""
    text = text.filter(need_order(text)).unique()
    orders = ["dmy", "mdy", "ymd"] if matches(text, r"\d\d-\d\d-\d\d(?:\D.*)?").all() else ["dmy", "mdy"]
    read = {order: parse_dates(text, order) for order in orders}
    failures = {order: np.isnat(dates).sum() for order, dates in read.items()}
    best = [order for order in orders if failures[order] == min(failures.values())]
    same = all(np.array_equal(read[order], read[best[0]], equal_nan=True) for order in best)
    return best[:1] if same else best


def parse_dates(text: pa.Array, order: str, *, version_1: bool = False) -> np.ndarray:
    """(n,) datetime64, NaT where a cell is not a date. A time with an offset is moved to UTC.

    `version_1` reads centuries and GMT+0200 as the predictors saved in that format were calibrated on them.
    """
    coded = text.dictionary_encode()
    distinct = coded.dictionary
    turned = pc.replace_substring_regex(distinct, r"^(\d+)\D(\d+)\D(\d+)", _TO_YEAR_FIRST[order])
    spelt = pc.if_else(need_order(distinct), turned, distinct)
    spelt = _with_century(spelt, _PIVOT_YEAR_OF_VERSION_1 if version_1 else PIVOT_YEAR)
    spelt = pc.replace_substring_regex(spelt, f"{_ZONE_NAME}$", "")
    if not version_1:  # pandas follows POSIX, in which GMT+2 is two hours behind
        spelt = pc.replace_substring_regex(spelt, r"(?:GMT|UTC) ?([-+]\d)", r"\1")

    # pandas would swap an impossible month with the day.
    well_formed = matches(spelt, rf"(?:\d{{4}}[-/.](?:0?[1-9]|1[0-2])[-/.]\d\d?|{_NAMED}){_TIME}")
    dates = to_utc(pc.if_else(well_formed & look_like_dates(distinct), spelt, None).to_pandas(), "mixed")
    # A column of dates may also hold the shorter forms of ISO 8601, such as 2024-01 and 20240131.
    if (short := np.isnat(dates) & matches(distinct, r"[12]\d{3}.*")).any():
        dates[short] = to_utc(distinct.filter(short).to_pandas(), "ISO8601")
    return dates[coded.indices.to_numpy()]


def to_utc(values: pd.Series, date_format: str | None = None) -> np.ndarray:
    """(n,) datetime64 in UTC, NaT where a value is not a date. A time without a zone is taken as it is."""
    dates = pd.to_datetime(values, format=date_format, errors="coerce", utc=True)
    return dates.dt.tz_localize(None).to_numpy("datetime64[us]", copy=True)


def _with_century(text: pa.Array, pivot: int) -> pa.Array:
    """Write out the two-digit years of dates that start with the year or have a month's name."""
    for century, years in (("19", range(pivot, 100)), ("20", range(pivot))):
        year = "|".join(f"{year:02}" for year in years)
        text = pc.replace_substring_regex(text, rf"^((?:{year})-\d)", rf"{century}\1")
        text = pc.replace_substring_regex(
            text, rf"^({_DAY_AND_MONTH})((?:{year}){_TIME})$", rf"\1{century}\2"
        )
    return text


FEW_VALUES = 20  # a column with no more different whole numbers than this could hold codes or classes

_WITH_UNIT = r"[^\pL\d]{0,3}\d[\d.,\s]*[^\d]{0,8}"
_CLOCK = r"\+?\d+:\d\d:\d\d(?:\.\d+)?"
_DAYS = r"-?\d+ days?"


@dataclass(frozen=True, eq=False)
class TextColumn:
    """(n,) cells without outer spaces or nulls. Files and tables in memory are both typed by this class."""

    text: pa.Array

    def kind(self) -> str:
        """What most cells hold: "number", "date", "amount" (numbers with a unit), "category" or "empty"."""
        if self.are_numbers():
            return "category" if self.have_leading_zeros() or self._are_few_codes() else "number"
        if self._most(look_like_dates(self.text)):
            return "date"
        if self._most(matches(self.text, f"{_DAYS},? {_CLOCK}")):
            return "number"
        if self._are_amounts():
            return "amount"
        return "empty" if self.missing.all() and len(self.text.unique()) <= 1 else "category"

    @cached_property
    def missing(self) -> np.ndarray:
        """(n,) cells that are empty, or hold a usual mark for a missing number such as NA."""
        return matches(self.text, MISSING)

    @cached_property
    def valid(self) -> dict[str, np.ndarray]:
        """For each decimal mark, the (n,) cells that are numbers under it."""
        return {mark: matches(self.text, number_pattern(mark)) for mark in ".,"}

    @cached_property
    def numeric(self) -> np.ndarray:
        """(n,) cells that are numbers under either decimal mark."""
        return self.valid["."] | self.valid[","]

    @cached_property
    def mark(self) -> str | None:
        """The decimal mark under which more cells are numbers, unless a few would overrule many."""
        point, comma = (np.count_nonzero(self.valid[mark]) for mark in ".,")
        if point == comma:
            return None
        mark = "." if point > comma else ","
        return None if self.overruled_by(mark).sum() > abs(point - comma) else mark

    def overruled_by(self, mark: str) -> np.ndarray:
        """(n,) cells such as 1.250 that could be fractions, but are thousands under this decimal mark."""
        return self.valid["."] & self.valid[","] & matches(self.text, f".*[{other_mark(mark)}].*")

    def marked(self) -> np.ndarray:
        """(n,) numbers whose value depends on the decimal mark."""
        return matches(self.text, r".*[.,].*") & self.numeric

    def with_units(self) -> np.ndarray:
        """(n,) cells such as 12 kg or $5."""
        return matches(self.text, _WITH_UNIT) & ~self.numeric

    def are_numbers(self) -> bool:
        return self._most(self.numeric)

    def have_leading_zeros(self) -> bool:
        """Whether the numbers are codes such as 007: some start with a zero, and none has a fraction."""
        return matches(self.text, r"0\d+").sum() > 1 and bool(matches(self.text, r"\d+")[self.numeric].all())

    def values(self, mark: str) -> np.ndarray:
        """(n,) float64, NaN where a cell is not a number."""
        text = pc.if_else(self.valid[mark], self.text, None)
        if not matches(text.drop_null(), r"[-+\d.eE]*" if mark == "." else r"[-+\d]*").all():
            text = pc.replace_substring_regex(text, f"[{other_mark(mark)}{THOUSANDS_MARKS}]", "")
            text = pc.replace_substring(pc.replace_substring(text, ",", "."), "−", "-")
        return text.cast(pa.float64()).to_numpy(zero_copy_only=False, writable=True)

    def truth_values(self) -> np.ndarray | None:
        """(n,) ones, zeros and NaN if the column holds nothing but true and false; otherwise None."""
        true, false = matches(self.text, "(?i:true)"), matches(self.text, "(?i:false)")
        if not (true | false).any() or not (true | false | self.missing).all():
            return None
        return np.where(self.missing, np.nan, true)

    def seconds(self) -> np.ndarray | None:
        """(n,) seconds, NaN in other cells, if most are durations such as 1 days 02:30:00; otherwise None."""
        found = matches(self.text, f"{_DAYS}(?:,? {_CLOCK})?|{_CLOCK}")
        if not self._most(found):
            return None
        durations = pd.to_timedelta(pc.if_else(found, self.text, None).to_pandas(), errors="coerce")
        return durations.dt.total_seconds().to_numpy()

    def _most(self, found: np.ndarray) -> bool:
        """Whether these are at least half of the cells that hold a value."""
        return bool(found.any() and 2 * found.sum() >= np.count_nonzero(~self.missing))

    def _are_few_codes(self) -> bool:
        """Whether a few whole numbers stand beside words that are too frequent for typos: 1, 2, 3, 4+."""
        words = self.text.filter(~(self.numeric | self.missing))
        if len(words) <= len(words.unique()):
            return False
        numbers = self.text.filter(self.numeric).unique()
        return len(numbers) <= FEW_VALUES and bool(matches(numbers, r"-?\d+").all())

    def _are_amounts(self) -> bool:
        """Whether many different numbers share a unit. A few repeated names, such as 1.5Fin, do not."""
        found = self.with_units()
        if not self._most(found):
            return False
        cells = self.text.filter(found)
        units = pc.replace_substring_regex(cells, r"[-+−\d.,\s]", "").value_counts().field("counts")
        distinct, has_fraction = len(cells.unique()), matches(cells, r"\D*\d+[.,]\d+\D*").any()
        varied = distinct > FEW_VALUES or (has_fraction and 2 * distinct > len(cells))
        return bool(varied and 2 * pc.max(units).as_py() > len(cells))
