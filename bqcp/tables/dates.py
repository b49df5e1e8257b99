"""Dates as people write them: year first, with a month's name, or as three numbers in a settled order."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bqcp.tables.patterns import matches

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
