import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bqcp.cli.output import guard, unguard, write_csv


@pytest.mark.parametrize("text", ["=1+1", "+SUM(A1)", "-2+3", "@name", " =1", "\t1", "'=1"])
def test_text_that_a_spreadsheet_would_run_is_marked_as_text(text):
    assert guard(text) == "'" + text


@given(st.text("'=+-@ \t1.ae"))
def test_guarded_text_comes_back(text):
    assert unguard(guard(text)) == text


def test_numbers_stay_numbers_and_cells_stay_whole():
    file = io.StringIO()
    write_csv(["=a", "b"], [[-1.5, "-2e3"], [float("nan"), None], ["x\r=1", 'say "a, b"']], file)
    rows = list(csv.reader(io.StringIO(file.getvalue(), newline="")))
    assert rows == [["'=a", "b"], ["-1.5", "-2e3"], ["", ""], ["x\n=1", 'say "a, b"']]
