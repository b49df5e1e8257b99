"""Text with a row on each line: which separator it has, and its rows."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from itertools import islice
from typing import IO

from bqcp.limits import LIMITS, check_limit
from bqcp.tables.cells import Cells, Row, gather
from bqcp.tables.patterns import NUMBER
from bqcp.tables.reading import Reading

_BLOCK = 1 << 20  # characters read at a time
_SAMPLE_CHARACTERS, _SAMPLE_LINES = 1 << 15, 100  # the most that the separator is judged on
_QUOTED = r'"[^"]*"'
_NUMBER = re.compile(NUMBER)
_TWO_NUMBERS = re.compile(rf"(?<!\S){NUMBER} +{NUMBER}(?!\S)")


def read_delimited(text: IO[str], reading: Reading, expect: Collection[str]) -> Cells:
    """The cells of a text that can be read more than once. Its lines are counted before any is kept."""
    try:
        line_count = _count_lines(text)
    except UnicodeError as error:
        raise ValueError(
            f"this is not {reading.encoding or 'UTF-8'} text ({error}); give its --encoding, such as cp1252 "
            "(Excel's CSV in Western Europe and the Americas) or utf-16 (Excel's Unicode text)"
        ) from None
    check_limit("rows", line_count - (not reading.no_header))
    text.seek(0)
    separator = reading.separator or _find_separator(text.read(_SAMPLE_CHARACTERS), reading.header_line or 1)
    text.seek(0)
    return gather(_rows(text, separator), reading, expect, separator, line_count)


def _count_lines(text: IO[str]) -> int:
    count = 0
    while block := text.read(_BLOCK):
        if "\0" in block:
            line = count + block.count("\n", 0, block.index("\0")) + 1
            raise ValueError(
                f"line {line} holds a NUL character; remove it or, if the text is UTF-16, give "
                "--encoding utf-16-le"
            )
        count += block.count("\n")
    return count


def _find_separator(start: str, first_line: int) -> str:
    import clevercsv

    lines = list(islice(io.StringIO(start), first_line - 1, _SAMPLE_LINES))
    dialect = clevercsv.Sniffer().sniff("".join(lines), delimiters=[",", ";", "\t", "|"])
    separator = (dialect and dialect.delimiter) or ","
    if len(start) == _SAMPLE_CHARACTERS:
        lines = lines[:-1]  # it may be cut short
    return " " if _is_spaced(lines, separator) else separator


def _is_spaced(lines: list[str], separator: str) -> bool:
    """Whether runs of spaces and tabs divide these lines into numbers, and `separator` does not."""
    lines = [re.sub(_QUOTED, "quoted", line) for line in lines if line.strip()]
    rows = [line.split() for line in lines]
    if len(rows) < 2 or len(rows[-1]) < 2:
        return False
    top = next(position for position, row in enumerate(rows) if len(row) == len(rows[-1]))
    has_number = [any(map(_NUMBER.fullmatch, row)) for row in rows]
    if any(len(row) != len(rows[top]) for row in rows[top:]) or not all(has_number[top + 1 :]):
        return False
    if top and has_number[top]:  # the shorter line above is no title, but the header of fewer columns
        return False
    if separator != "\t":
        return separator not in lines[top]
    is_ragged = len({line.rstrip().count("\t") for line in lines[top:]}) > 1
    return is_ragged or all(_TWO_NUMBERS.search(line) for line in lines[top + 1 :])


def _rows(text: IO[str], separator: str) -> Iterator[Row]:
    csv.field_size_limit(LIMITS["characters a line"])
    lines = map(_tabs_to_spaces, _lines(text)) if separator == " " else _lines(text)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"the quotation marks from line {line} on do not pair up ({error}); "
            'inside a quoted cell, a mark is written twice: "a ""b"" c"'
        ) from None


def _lines(text: IO[str]) -> Iterator[str]:
    while line := text.readline(LIMITS["characters a line"] + 1):
        check_limit("characters a line", len(line))
        yield line


def _tabs_to_spaces(line: str) -> str:
    """A tab inside quotes is kept."""
    return re.sub(rf"({_QUOTED})|\t", lambda found: found[1] or " ", line) if "\t" in line else line
