from collections import deque, namedtuple

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

from bqcp.tables.containers import as_frame, column_names, count_rows, reorder_columns, take_rows

FRAME = pd.DataFrame({"a": [1.5, 2.5, 3.5], "b": [4, 5, 6], "c": [7.0, 8.0, 9.0]})
NAMED = {
    "pandas": FRAME.set_axis([9, 8, 7]),
    "polars": pl.from_pandas(FRAME),
    "Arrow": pa.table(FRAME),
    "Arrow batch": pa.RecordBatch.from_pandas(FRAME),
    "dict of lists": FRAME.to_dict("list"),
    "dict of dicts": FRAME.to_dict(),
    "dict of polars columns": pl.from_pandas(FRAME).to_dict(),
    "dict of Arrow columns": {name: pa.array(column) for name, column in FRAME.items()},
    "list of dicts": FRAME.to_dict("records"),
    "list of Series": [row for _, row in FRAME.iterrows()],
    "structured array": FRAME.to_records(index=False),
}
UNNAMED = {
    "array": FRAME.to_numpy(),
    "lists": FRAME.to_numpy().tolist(),
    "sparse": sparse.coo_array(FRAME.to_numpy()),
    "default names": pd.DataFrame(FRAME.to_numpy()),
}
EVERY = NAMED | UNNAMED | {"named tuples": list(FRAME.itertuples(index=False))}


@pytest.mark.parametrize("X", EVERY.values(), ids=EVERY)
@pytest.mark.parametrize("rows", [np.array([2, 0]), np.array([True, False, True]), slice(2), np.arange(0)])
def test_rows_are_taken_by_position(X, rows):
    taken, expected = take_rows(X, rows), FRAME.to_numpy()[rows]
    assert (count_rows(X), count_rows(taken)) == (3, len(expected))
    assert as_frame(taken).to_numpy(float).tolist() == expected.tolist()
    assert type(taken) is type(X) or sparse.issparse(X)


@pytest.mark.parametrize("X", NAMED.values(), ids=NAMED)
def test_columns_are_reordered_by_name_and_none_is_lost(X):
    turned = reorder_columns(X, ["c", "absent", "a"])
    assert (column_names(X), column_names(turned), type(turned)) == (list("abc"), list("cab"), type(X))
    assert as_frame(turned).to_numpy(float).tolist() == FRAME[list("cab")].to_numpy().tolist()


def test_rows_that_name_their_own_values_are_each_reordered():
    rows = reorder_columns([{"a": 1, "b": 2}, {"b": 4, "a": 3}], ["a", "b"])
    assert [list(row.values()) for row in rows] == [[1, 2], [3, 4]]
    assert reorder_columns([namedtuple("Row", "b a")(2, 1)], ["a", "b"]) == [(1, 2)]


@pytest.mark.parametrize("X", [*UNNAMED.values(), ["some", "texts"], FRAME["a"], pl.Series([1])])
def test_columns_without_names_stay_as_they_are(X):
    assert column_names(X) is None and reorder_columns(X, ["b", "a"]) is X


@pytest.mark.parametrize("X", ["table.csv", 3.0, np.float64(3), {"a": 1.0}, iter([1])])
def test_what_has_no_rows_is_refused(X):
    with pytest.raises(TypeError, match="must be a table"):
        count_rows(X)


def test_rows_are_taken_from_a_deque():
    assert take_rows(deque("abc"), np.array([2, 0])) == ["c", "a"] and take_rows(deque("abc"), slice(1)) == [
        "a"
    ]
