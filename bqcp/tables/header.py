"""Noticing that the row which was taken for a file's header is a row of values."""

import re
from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc

from bqcp.tables.cells import Cells
from bqcp.tables.patterns import MISSING, NUMBER, matches
from bqcp.tables.spelling import fold
from bqcp.tables.text import TextColumn

_SAMPLE = 2000  # rows that the names are compared with
_RARELY_NEW = 0.05  # if fewer of a column's cells are one of a kind, a text that is not among them is a name


def lacks_header(cells: Cells, expect: Collection[str]) -> bool:
    """Whether some of the names look like values of their columns, and none looks like a name."""
    names = [name.strip() for name in cells.names]
    if len(set(map(fold, names)) & set(map(fold, expect))) > 1:
        return False
    counting = [[str(start + position) for position in range(len(names))] for start in (0, 1)]
    if names in counting:  # pandas' default names, or classes
        return False
    verdicts = set()
    for name, column in zip(names, cells.columns, strict=True):
        verdicts.add(_is_a_value(name, pc.utf8_trim_whitespace(column[:_SAMPLE])))
        if False in verdicts:
            return False
    return True in verdicts


def _is_a_value(name: str, column: pa.Array) -> bool | None:
    """Whether a name is like the cells below it; None where that cannot be told."""
    if not len(column) or re.fullmatch(MISSING, name):
        return None
    if TextColumn(column).are_numbers():
        if not re.fullmatch(NUMBER, name):
            return False
        # Whole numbers above fractions may well be names, such as the classes above their probabilities.
        is_whole = name.lstrip("-").isdecimal()
        return None if is_whole and not matches(column, rf"-?\d+|{MISSING}").all() else True
    counts = column.value_counts()
    if name in counts.field("values").to_pylist():
        return True
    one_of_a_kind = (counts.field("counts").to_numpy() == 1).sum()
    return False if one_of_a_kind < _RARELY_NEW * len(column) else None
