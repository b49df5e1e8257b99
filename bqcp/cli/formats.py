"""Delimited text, workbooks and Parquet files, each read into columns of text."""

import csv
import io
import sys
import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc

from bqcp.cli.cells import HEAD, Cells, Row, fold, gather
from bqcp.cli.messages import quote, quote_all
from bqcp.cli.options import Reading
from bqcp.limits import LIMITS, check_limit

_BLOCK = 1 << 20
_OTHER_FORMATS = {".xls", ".xlsb", ".ods", ".numbers", ".json", ".jsonl", ".gz", ".zip", ".feather", ".npy"}


def read_cells(path: Path, reading: Reading, expect: Collection[str]) -> Cells:
    suffix = path.suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise ValueError(f"{suffix} files are not read; save the table as CSV, Parquet or xlsx")
    with _open(path) as file:
        check_limit("bytes", file.seek(0, io.SEEK_END))
        file.seek(0)
        if suffix in (".parquet", ".pq"):
            return _parquet(file, reading.decimal or ".")
        if suffix in (".xlsx", ".xlsm"):
            return gather(_sheet_rows(file, reading, expect), reading.header_line, expect)
        with io.TextIOWrapper(file, reading.encoding or "utf-8-sig") as text:
            return _delimited(text, reading, expect)


@contextmanager
def _open(path: Path) -> Iterator[IO[bytes]]:
    """The file, or a copy of a pipe, since limits are checked in a pass of their own."""
    with open(sys.stdin.fileno(), "rb", closefd=False) if str(path) == "-" else path.open("rb") as file:
        if file.seekable():
            yield file
            return
        with TemporaryFile() as copy:
            while block := file.read(_BLOCK):
                copy.write(block)
                check_limit("bytes", copy.tell())
            yield copy


def _delimited(text: IO[str], reading: Reading, expect: Collection[str]) -> Cells:
    import clevercsv

    try:
        lines = sum(block.count("\n") for block in iter(lambda: text.read(_BLOCK), ""))
    except UnicodeError as error:
        raise ValueError(
            f"this is not {reading.encoding or 'UTF-8'} text ({error}); give its --encoding, such as cp1252 "
            "(Excel's CSV in Western Europe and the Americas) or utf-16 (Excel's Unicode text)"
        ) from None
    check_limit("rows", lines - 1)
    text.seek(0)
    sample = "".join(islice(io.StringIO(text.read(1 << 15)), (reading.header_line or 1) - 1, 100))
    if "\0" in sample:
        raise ValueError("it holds NUL characters; if it is UTF-16 text, give --encoding utf-16-le")
    separator = reading.separator
    if separator is None:
        dialect = clevercsv.Sniffer().sniff(sample, delimiters=[",", ";", "\t", "|"])
        separator = (dialect and dialect.delimiter) or ","
    text.seek(0)
    return gather(_text_rows(text, separator), reading.header_line, expect, separator, lines)


def _text_rows(text: IO[str], separator: str) -> Iterator[Row]:
    def lines() -> Iterator[str]:
        while line := text.readline(LIMITS["characters a line"] + 1):
            check_limit("characters a line", len(line))
            yield line

    csv.field_size_limit(LIMITS["characters a line"])
    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=True, strict=True)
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


@contextmanager
def _damage(kind: str) -> Iterator[None]:
    """Zip, XML and Parquet libraries have no common error for a damaged file."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"this is not a readable {kind} file ({error})") from error


def _sheet_rows(file: IO[bytes], reading: Reading, expect: Collection[str]) -> Iterator[Row]:
    import openpyxl

    with _damage("xlsx"):
        unpacked = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
    check_limit("bytes", unpacked)
    with _damage("xlsx"), warnings.catch_warnings(action="ignore"):  # about styles and extensions
        sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
        merit = {sheet: _sheet_merit(sheet, expect) for sheet in sheets}
    if reading.sheet is None:
        chosen = [sheet for sheet in sheets if merit[sheet] == max(merit.values())]
    else:
        chosen = [sheet for sheet in sheets if fold(sheet.title) == fold(reading.sheet)]
    if len(chosen) != 1:
        raise ValueError(f"choose a sheet with --sheet: {quote_all([sheet.title for sheet in sheets])}")
    with _damage("xlsx"):
        for line, row in enumerate(chosen[0].iter_rows(), 1):
            yield line, [_cell_text(cell, reading.decimal or ".") for cell in row]


def _sheet_merit(sheet: Any, expect: Collection[str]) -> tuple[bool, bool]:
    """Whether a sheet shows anything, and whether its first rows name a column that is wanted."""
    sheet.reset_dimensions()  # the stated extent is often wrong
    top = {fold(str(value)) for row in islice(sheet.values, HEAD) for value in row if value is not None}
    return bool(top) and sheet.sheet_state == "visible", not top.isdisjoint(map(fold, expect))


def _cell_text(cell: Any, mark: str) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, float):
        return str(value).replace(".", mark)
    if type(value) is int and set(cell.number_format) == {"0"}:  # 7 shown as 007
        return str(value).zfill(len(cell.number_format))
    return str(value).removesuffix(" 00:00:00") if cell.is_date else str(value)


def _parquet(file: IO[bytes], mark: str) -> Cells:
    import pyarrow.parquet as pq

    with _damage("Parquet"):
        source = pq.ParquetFile(file, pre_buffer=False)
    stated = source.metadata
    check_limit("rows", stated.num_rows)
    check_limit("columns", stated.num_columns)
    check_limit("cells", stated.num_rows * stated.num_columns)
    check_limit("bytes", sum(stated.row_group(i).total_byte_size for i in range(stated.num_row_groups)))
    with _damage("Parquet"):
        table = source.read(use_threads=False)
    names = ["" if name.startswith("__index_level_") else name for name in table.column_names]
    columns = [_parquet_text(name, table[i], mark) for i, name in enumerate(table.column_names)]
    return Cells(names, columns, lines=None)


def _parquet_text(name: str, column: pa.ChunkedArray, mark: str) -> pa.Array:
    try:
        text = column.cast(pa.large_string()).combine_chunks().fill_null("")
    except pa.ArrowException:
        warnings.warn(f"column {quote(name)} holds {column.type} and is read as empty", stacklevel=1)
        return pa.repeat(pa.scalar("", pa.large_string()), len(column))
    if pa.types.is_floating(column.type) or pa.types.is_decimal(column.type):
        return pc.replace_substring(text, ".", mark)
    return pc.utf8_capitalize(text) if pa.types.is_boolean(column.type) else text
