"""From a stream of rows to named columns of text: the header, ragged rows and the limits."""

import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from statistics import median_high

import numpy as np
import pyarrow as pa

from bqcp.limits import LIMITS, check_limit
from bqcp.tables.reading import Reading
from bqcp.tables.spelling import fold

Row = tuple[int, list[str]]  # the line on which it starts, and its cells

HEADER_ROWS = 50  # rows among which the header is looked for
_BLOCK_CELLS = 200_000  # held as Python strings at one time


@dataclass(frozen=True)
class Cells:
    """A file's contents, with every cell still text."""

    names: list[str]
    columns: list[pa.Array]  # text, (n,) each
    lines: np.ndarray | None  # (n,) where each row starts, in a format that has lines
    separator: str | None = None


def unnamed_columns(count: int) -> list[str]:
    """The names that the columns of a file without a header get."""
    return [f"column{position}" for position in range(1, count + 1)]


def gather(
    rows: Iterator[Row],
    reading: Reading,
    expect: Collection[str],
    separator: str | None = None,
    line_count: int = 0,
) -> Cells:
    """Find the header among rows of text, and collect the rows below it into columns.

    Rows of delimited text, which has a `separator`, must be whole. A sheet's rows end at their last value.
    `line_count`, if known, lets a file with too many cells be refused before they are read.
    """
    first_line = reading.header_line or 1
    rows = (row for row in rows if row[0] >= first_line and any(map(str.strip, row[1])))
    head = []
    for line, cells in islice(rows, HEADER_ROWS):
        check_limit("columns", _extent(cells))
        head.append((line, cells[: LIMITS["columns"]]))
    if not head:
        raise ValueError(f"there is nothing from line {first_line} on" if first_line > 1 else "it is empty")
    if reading.no_header:
        top_line, names = head[0][0], unnamed_columns(max(_extent(cells) for _, cells in head))
    else:
        position = 0 if reading.header_line else _find_header(head, expect)
        (top_line, names), head = head[position], head[position + 1 :]
        if position:
            warnings.warn(
                f"the column names are taken from line {top_line}, and the text above is skipped; "
                "if that is wrong, give --header-line",
                stacklevel=1,
            )
    width = _extent(names)
    check_limit("cells", (line_count - top_line) * width)

    def to_width(line: int, cells: list[str]) -> list[str]:
        if any(map(str.strip, cells[width:])) or (separator and len(cells) < width):
            expected = "other lines have" if reading.no_header else f"line {top_line} names"
            hint = f" or the --separator {separator!r}" if separator else ""
            raise ValueError(
                f"line {line} has {len(cells):,} cell{'s' * (len(cells) > 1)}, but {expected} "
                f"{width:,} column{'s' * (width > 1)}; correct the line, unless the --header-line{hint} "
                "is what is wrong"
            )
        return cells[:width] + [""] * (width - len(cells))

    body = (row if len(row[1]) == width else (row[0], to_width(*row)) for row in chain(head, rows))
    return Cells(names[:width], *_to_columns(body, width), separator)


def _to_columns(rows: Iterator[Row], width: int) -> tuple[list[pa.Array], np.ndarray]:
    """The columns of rows of equal width, and each row's line. Blocks keep few cells as Python strings."""
    parts: list[list[pa.Array]] = [[] for _ in range(width)]
    lines, count = [np.empty(0, int)], 0
    while block := list(islice(rows, max(200, _BLOCK_CELLS // width))):
        count += len(block)
        check_limit("rows", count)
        check_limit("cells", count * width)
        lines.append(np.array([line for line, _ in block]))
        for part, column in zip(parts, zip(*(cells for _, cells in block), strict=True), strict=True):
            part.append(pa.array(column, pa.large_string()))
    columns = [pa.chunked_array(parts.pop(0), pa.large_string()).combine_chunks() for _ in range(width)]
    return columns, np.concatenate(lines)


def _extent(cells: list[str]) -> int:
    """The number of cells up to the last that holds something."""
    return next(i for i in range(len(cells), 0, -1) if cells[i - 1].strip())


def _find_header(head: list[Row], expect: Collection[str]) -> int:
    """The first row that names the most of the expected columns and is about as full as the rest."""
    wanted = set(map(fold, expect))
    filled = [[fold(cell) for cell in cells if cell.strip()] for _, cells in head]
    usual = median_high(map(len, filled[len(filled) // 2 :]))
    merit = [(len(wanted.intersection(cells)), 2 * len(cells) > usual) for cells in filled]
    return merit.index(max(merit))
