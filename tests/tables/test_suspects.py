import warnings

import numpy as np
import pandas as pd
import pytest

from bqcp.cli.labelled import Roles, with_features
from bqcp.cli.options import Reading
from bqcp.cli.suspects import warn_of_suspects
from bqcp.cli.table import read_table

RNG = np.random.default_rng(0)
N = 200
Y = RNG.normal(10, size=N)
DAYS = pd.date_range("2024-01-01", periods=N)
PLAIN = {
    "x": Y + RNG.normal(size=N) / 10,
    "count": RNG.integers(10**6, size=N),
    "day": RNG.permutation(DAYS),
    "size": RNG.choice(["s", "S", "large"], N),
    "constant": 1,
    "y": Y,
}
LABELS = RNG.choice(["cat", "dog", "eel"], N)


def messages(write, **columns):
    table = read_table(write(pd.DataFrame(PLAIN | columns).to_csv(index=False)), Reading())
    rows = with_features(table, Roles.find(table, "y", None, None, ()), None, ())
    with warnings.catch_warnings(record=True, action="always") as found:
        warn_of_suspects(rows, features=True)
    return [str(warning.message) for warning in found]


@pytest.mark.parametrize("y", [Y, LABELS])
def test_an_ordinary_table_gets_no_warning(write, y):
    assert messages(write, y=y) == []


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"n": RNG.permutation(N) + 1000}, "'n' looks like a row id"),
        ({"order_id": RNG.permutation(N) * 977}, "'order_id' looks like a row id"),
        ({"key": [f"k{i}x" for i in range(N)]}, "'key' looks like a row id or free text"),
        ({"log_y": np.log(Y)}, "'log_y' looks like a copy of the target"),
        ({"y": LABELS, "code": pd.factorize(LABELS)[0]}, "'code' looks like a copy of the target"),
        ({"day": DAYS}, "ordered in time, by 'day'"),
        ({"year": np.repeat(range(2000, 2010), 20)}, "ordered in time, by 'year'"),
        ({"y": Y.cumsum() - 10 * np.arange(N)}, "sorted or ordered in time"),
        ({"y": [*LABELS[:-1], "Cat"]}, "both 'cat' and 'Cat'"),
        ({"y": [*Y[:-1], Y[:-1].sum()]}, "the last row looks like a total of 'y'"),
    ],
)
def test_each_suspect_gets_one_warning(write, columns, expected):
    (message,) = messages(write, **columns)
    assert expected in message
