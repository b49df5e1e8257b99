"""Dates as people write them: year first, with a month's name, or as three numbers in a settled order."""

import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bqcp.cli.numbers import matches

_TIME = r"(?:(?:T|,? +)\d{1,2}:\d\d[\d:.,+\- APMZUTCGapm]*)?"
_MONTH = r"(?i:(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?)"
_DAY = r"\d{1,2}(?:st|nd|rd|th|\.)?"
_NAMED = rf"(?:[A-Za-z]{{3,9}},? )?(?:{_DAY}[ /-]{_MONTH}|{_MONTH}[ /-]{_DAY}),?[ /-](?:\d\d){{1,2}}"
_YEAR_FIRST = r"\d{4}[-/.]\d{1,2}[-/.]\d{1,2}"
_THREE_NUMBERS = r"\d{1,2}[-/]\d{1,2}[-/](?:\d\d){1,2}|\d{1,2}\.\d{1,2}\.\d{4}|\d\d\.\d\d\.\d\d"
_AS_MONTH_FIRST = {"mdy": r"\1/\2/\3", "dmy": r"\2/\1/\3", "ymd": r"\2/\3/\1"}


def look_like_dates(text: pa.Array) -> np.ndarray:
    return matches(text, f"(?:{_YEAR_FIRST}|{_NAMED}|{_THREE_NUMBERS}){_TIME}")


def need_order(text: pa.Array) -> np.ndarray:
    """(n,) dates such as 01/02/2024."""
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


def parse_dates(text: pa.Array, order: str) -> np.ndarray:
    """(n,) datetime64, NaT where a cell is not a date. A time with an offset is moved to UTC."""
    coded = text.dictionary_encode()
    distinct = coded.dictionary
    three = need_order(distinct)
    turned = pc.replace_substring_regex(distinct, r"^(\d+)\D(\d+)\D(\d+)", _AS_MONTH_FIRST[order])
    # pandas would swap an impossible month with the day.
    valid = np.where(three, matches(turned, r"(?:0?[1-9]|1[0-2])/\d\d?/.*"), look_like_dates(distinct))
    spelled = pc.if_else(valid, pc.if_else(three, turned, distinct), None).to_pandas()
    with warnings.catch_warnings(action="ignore"):
        dates = pd.to_datetime(spelled, format="mixed", errors="coerce", utc=True)
    return dates.dt.tz_localize(None).to_numpy("datetime64[us]")[coded.indices.to_numpy()]
