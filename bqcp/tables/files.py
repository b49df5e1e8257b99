"""Delimited text, workbooks and Parquet files, each read into columns of text."""

import io
import re
import sys
import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc

from bqcp.limits import check_limit
from bqcp.tables.cells import HEADER_ROWS, Cells, Row, gather
from bqcp.tables.delimited import read_delimited
from bqcp.tables.reading import Reading
from bqcp.tables.spelling import fold, quote, quote_all

if TYPE_CHECKING:
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet.worksheet import Worksheet

_BLOCK = 1 << 20  # bytes read at a time
_TICKS_A_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}

# Formats that are not read are named in the error. They are known by their suffix or by how they start.
_OTHER_SUFFIXES = re.compile(
    r"\.(xls|xlsb|ods|numbers|jsonl?|ndjson|feather|arrow|orc|avro|np[yz]|h5|hdf5|pkl|pickle|sav|dta|sas7bdat"
    r"|xpt|rds|rdata|sqlite|libsvm|gz|zip|bz2|xz|zst|7z)"
)
_OTHER_STARTS = {
    "ARFF": rb"(?i)(?:[ \t]*(?:%[^\n]*)?\r?\n)*\s*@relation\s",
    "JSON": rb'\s*(?:\[\s*)?\{\s*"[^"\n]*"\s*:',
    "XML or HTML": rb"(?i)\s*<(?:\?xml|!doctype|html|table)\b",
    "LIBSVM": rb"[-+\d.]+(?: \d+:[-+\d.eE]+){2}",
}


def read_cells(path: Path, reading: Reading, expect: Collection[str], *, version_1: bool = False) -> Cells:
    """The cells of a file, or of standard input for "-". `version_1` leaves times in the file's unit."""
    suffix = path.suffix.lower()
    with _open(path) as file:
        check_limit("bytes", file.seek(0, io.SEEK_END))
        file.seek(0)
        if suffix in (".parquet", ".pq"):
            return _parquet(file, reading.decimal or ".", version_1)
        if suffix in (".xlsx", ".xlsm"):
            return gather(_sheet_rows(file, reading, expect), reading, expect)
        _refuse_other_formats(suffix, file.read(1 << 16))
        file.seek(0)
        with io.TextIOWrapper(file, reading.encoding or "utf-8-sig") as text:
            return read_delimited(text, reading, expect)


def _refuse_other_formats(suffix: str, start: bytes) -> None:
    names = [name for name, pattern in _OTHER_STARTS.items() if re.match(pattern, start)]
    if suffix == ".arff":
        names.append("ARFF")
    if _OTHER_SUFFIXES.fullmatch(suffix):
        names.append(suffix)
    if names:
        raise ValueError(f"{names[0]} files are not read; save the table as CSV, Parquet or xlsx")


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


def _sheet_merit(sheet: "Worksheet", expect: Collection[str]) -> tuple[bool, bool]:
    """Whether a sheet shows anything, and whether its first rows name a column that is wanted."""
    sheet.reset_dimensions()  # the stated extent is often wrong
    rows = islice(sheet.values, HEADER_ROWS)
    top = {fold(str(value)) for row in rows for value in row if value is not None}
    return bool(top) and sheet.sheet_state == "visible", not top.isdisjoint(map(fold, expect))


def _cell_text(cell: "ReadOnlyCell", mark: str) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, float):
        return str(value).replace(".", mark)
    if type(value) is int and set(cell.number_format) == {"0"}:  # 7 shown as 007
        return str(value).zfill(len(cell.number_format))
    return str(value).removesuffix(" 00:00:00") if cell.is_date else str(value)


def _parquet(file: IO[bytes], mark: str, version_1: bool) -> Cells:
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
    columns = [_parquet_text(name, table[i], mark, version_1) for i, name in enumerate(table.column_names)]
    return Cells(names, columns, lines=None)


def _parquet_text(name: str, column: pa.ChunkedArray, mark: str, version_1: bool) -> pa.Array:
    if pa.types.is_duration(column.type) and version_1:
        warnings.warn(
            f"column {quote(name)} holds durations in the unit {column.type.unit!r}, and this predictor did "
            "not record the unit of its own table; if that differed, make the predictor again",
            stacklevel=1,
        )
    elif pa.types.is_duration(column.type):
        ticks = column.cast(pa.int64()).cast(pa.float64(), safe=False)
        column = pc.divide(ticks, _TICKS_A_SECOND[column.type.unit])
    try:
        text = column.cast(pa.large_string()).combine_chunks().fill_null("")
    except pa.ArrowException:
        warnings.warn(f"column {quote(name)} holds {column.type} and is read as empty", stacklevel=1)
        return pa.repeat(pa.scalar("", pa.large_string()), len(column))
    if pa.types.is_floating(column.type) or pa.types.is_decimal(column.type):
        return pc.replace_substring(text, ".", mark)
    if pa.types.is_time(column.type) and not version_1:  # as Python writes it, whatever the file's unit
        return pc.replace_substring_regex(text, r"\.0+$", "")
    return pc.utf8_capitalize(text) if pa.types.is_boolean(column.type) else text
