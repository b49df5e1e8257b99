"""What commands print: CSV and JSON for programs, aligned fields for people."""

import csv
import io
import json
import math
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import IO, Any

import click

_FORMULA = re.compile(r"'*\s*[=+\-@＝＋－＠]|'*[\t\r]")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def guard(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def unguard(text: str) -> str:
    """The text that `guard` was given."""
    return text[1:] if text.startswith("'") and guard(text[1:]) == text else text


def write_csv(header: Sequence[str], rows: Iterable[Sequence[Any]], file: IO[str] | None = None) -> None:
    """Write to a file, or to stdout as UTF-8. None and NaN become empty cells, and text is guarded."""
    if file is None and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    file = file or sys.stdout
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(guard, header))
    writer.writerows(map(_cell, row) for row in rows)
    file.flush()


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return guard(value).replace("\r\n", "\n").replace("\r", "\n")  # a lone CR would not be quoted
    return None if isinstance(value, float) and math.isnan(value) else value


def write_json(result: Any) -> None:
    click.echo(json.dumps(finite(result), indent=2, allow_nan=False))


def finite(value: Any) -> Any:
    """Plain values for strict JSON, with null in place of infinity and NaN."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_fields(fields: Mapping[str, Any]) -> None:
    """Aligned names and values, for people."""
    width = max(map(len, fields))
    for name, value in fields.items():
        click.echo(f"{name:<{width}}  {_readable(value)}")


def _readable(value: Any) -> str:
    if isinstance(value, dict):
        shown = [f"{label!r}: {_readable(item)}" for label, item in islice(value.items(), 6)]
        return ", ".join(shown) + f" and {len(value) - 6:,} more" * (len(value) > 6)
    return f"{value:.4g}" if isinstance(value, float) else f"{value:,}" if isinstance(value, int) else value
