import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

from bqcp.limits import LIMITS
from bqcp.tables.reading import Reading
from bqcp.tables.table import read_table


def too_many_cells(path):
    """Lines are counted before they are read, so only the first need to be whole."""
    path.write_text("x," * 9 + "y\n" + ("1," * 9 + "2\n") * 100 + "1\n" * (LIMITS["cells"] // 10))


def too_many_columns(path):
    path.write_text("x," * 500_000 + "y\n" + "1," * 500_000 + "2\n")


def too_many_bytes(path):
    with path.open("wb") as file:
        file.truncate(LIMITS["bytes"] + 1)


def too_long_a_line(path):
    path.write_text("x,y\n1," + "2" * LIMITS["characters a line"])


def too_many_classes(path):
    path.write_text("x,y\n" + "".join(f"1,c{i}\n" for i in range(LIMITS["classes"] + 1)))


@pytest.mark.parametrize(
    ("make", "what"),
    [
        (too_many_cells, "cells"),
        (too_many_columns, "columns"),
        (too_many_bytes, "bytes"),
        (too_long_a_line, "characters a line"),
        (too_many_classes, "classes"),
    ],
)
def test_a_file_past_a_limit_is_refused_before_anything_is_saved(run, tmp_path, make, what):
    make(tmp_path / "t.csv")
    result = run("tune", tmp_path / "t.csv", "--target", "y", "--out", tmp_path / "out", status=2)
    assert f"past the limit of {LIMITS[what]:,} {what}" in result.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on the address space")
def test_the_refusal_fits_under_a_memory_cap(tmp_path):
    too_many_cells(tmp_path / "t.csv")
    capped = ["sh", "-c", 'ulimit -v 1000000; exec "$@"', "sh", sys.executable, "-m", "bqcp"]
    arguments = ["tune", tmp_path / "t.csv", "--target", "y", "--out", tmp_path / "out"]
    result = subprocess.run(capped + arguments, capture_output=True, text=True)
    assert result.returncode == 2 and "past the limit" in result.stderr


@pytest.mark.parametrize("name", ["t.csv", "t.parquet", "t.xlsx"])
@pytest.mark.parametrize(("what", "size"), [("rows", 50), ("columns", 4), ("cells", 200)])
def test_each_format_accepts_the_limit_and_no_more(tmp_path, monkeypatch, name, what, size):
    frame, path = pd.DataFrame(np.ones((50, 4)), columns=list("abcd")), tmp_path / name
    {".csv": frame.to_csv, ".parquet": frame.to_parquet, ".xlsx": frame.to_excel}[path.suffix](
        path, index=False
    )
    monkeypatch.setitem(LIMITS, what, size)
    assert len(read_table(path, Reading())) == 50
    monkeypatch.setitem(LIMITS, what, size - 1)
    with pytest.raises(ValueError, match=f"past the limit of {size - 1} {what}"):
        read_table(path, Reading())


def test_formatting_far_below_a_sheets_data_adds_no_rows(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["x"])
    book.active.append([1])
    book.active["XFD50000"].number_format = "0.00"
    book.save(tmp_path / "t.xlsx")
    assert read_table(tmp_path / "t.xlsx", Reading()).numbers("x").tolist() == [1]


def test_the_documented_limits_are_the_enforced_ones():
    page = (Path(__file__).parents[2] / "docs" / "tables.md").read_text("utf-8").split("## Limits")[1]
    stated = re.findall(
        r"^\| ([a-z ]+?)(?:[,(]| \().*?\| ([\d,]+) \|$|^\| ([a-z ]+) \| ([\d,]+) \|$", page, re.M
    )
    found = {a or c: int((b or d).replace(",", "")) for a, b, c, d in stated}
    assert len(found) == 8 and found.items() <= LIMITS.items()
