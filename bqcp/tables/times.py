"""The column of a file that puts its rows in time order."""

import numpy as np

from bqcp.tables.table import Table

_ADVICE = "give --time a column of dates or numbers, by which the rows can be put in order"


def time_kind(table: Table, name: str) -> str:
    """Either "number" or "date". Months such as 2024-01 are dates here, and elsewhere categories."""
    return "number" if table.kind(name, _ADVICE) == "number" else "date"


def read_times(table: Table, name: str) -> np.ndarray:
    """(n,) numbers that rise with time: the column's own, or the seconds from 1970 to its dates."""
    column = table.column(name)
    if column.missing.any():
        table.refuse(
            name, column.missing, "needs a time, to put the rows in order", "fill it in or remove the row"
        )
    if time_kind(table, name) == "number":
        return table.numbers(name, advice=_ADVICE)
    return table.dates(name, advice=_ADVICE).astype("datetime64[us]").astype(np.int64) / 1e6
