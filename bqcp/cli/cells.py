"""From a stream of rows to named columns of text: the header, ragged rows and the limits."""

import unicodedata
import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from statistics import median_high

import numpy as np
import pyarrow as pa

from bqcp.limits import LIMITS, check_limit

Row = tuple[int, list[str]]  # the line on which it starts, and its cells

HEAD = 50  # rows among which the header is looked for
_BLOCK_CELLS = 200_000  # held as Python strings at one time


@dataclass(frozen=True)
class Cells:
    names: list[str]
    columns: list[pa.Array]  # text, (n,) each
    lines: np.ndarray | None  # (n,) where each row starts, in a format that has lines
    separator: str | None = None


def fold(name: str) -> str:
    """What is left of a name when letter case, spacing and the coding of accents are set aside."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def gather(
    rows: Iterator[Row],
    header_line: int | None,
    expect: Collection[str],
    separator: str | None = None,
    line_count: int = 0,
) -> Cells:
    """Rows of delimited text (with a `separator`) must be whole; a sheet's rows end at their last value."""
    rows = (row for row in rows if row[0] >= (header_line or 1) and any(map(str.strip, row[1])))
    head = []
    for row in islice(rows, HEAD):
        check_limit("columns", _extent(row[1]))
        head.append((row[0], row[1][: LIMITS["columns"]]))
    if not head:
        raise ValueError(f"there is nothing from line {header_line} on" if header_line else "it is empty")
    start = 0 if header_line else _find_header(head, expect)
    header, names = head[start]
    if start:
        warnings.warn(
            f"the column names are taken from line {header}, and the text above is skipped; "
            "if that is wrong, give --header-line",
            stacklevel=1,
        )
    width = _extent(names)
    check_limit("cells", (line_count - header) * width)

    def whole(line: int, cells: list[str]) -> list[str]:
        if any(map(str.strip, cells[width:])) or (separator and len(cells) < width):
            hint = f" or the --separator {separator!r}" if separator else ""
            raise ValueError(
                f"line {line} has {len(cells):,} cell{'s' * (len(cells) > 1)}, but line {header} names "
                f"{width:,} column{'s' * (width > 1)}; correct the line, unless the --header-line{hint} "
                "is what is wrong"
            )
        return cells[:width] + [""] * (width - len(cells))

    below = chain(head[start + 1 :], rows)
    body = (row if len(row[1]) == width else (row[0], whole(*row)) for row in below)
    parts: list[list[pa.Array]] = [[] for _ in range(width)]
    lines, count = [np.empty(0, int)], 0
    while block := list(islice(body, max(200, _BLOCK_CELLS // width))):
        count += len(block)
        check_limit("rows", count)
        check_limit("cells", count * width)
        lines.append(np.array([line for line, _ in block]))
        for part, column in zip(parts, zip(*(cells for _, cells in block), strict=True), strict=True):
            part.append(pa.array(column, pa.large_string()))
    columns = [pa.chunked_array(parts.pop(0), pa.large_string()).combine_chunks() for _ in range(width)]
    return Cells(names[:width], columns, np.concatenate(lines), separator)


def _extent(cells: list[str]) -> int:
    return next(i for i in range(len(cells), 0, -1) if cells[i - 1].strip())


def _find_header(head: list[Row], expect: Collection[str]) -> int:
    """The first row that names the most of the expected columns and is about as full as the rest."""
    wanted = set(map(fold, expect))
    filled = [[fold(cell) for cell in cells if cell.strip()] for _, cells in head]
    usual = median_high(map(len, filled[len(filled) // 2 :]))
    merit = [(len(wanted.intersection(cells)), 2 * len(cells) > usual) for cells in filled]
    return merit.index(max(merit))
