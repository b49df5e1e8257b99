import functools

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn.feature_selection import SelectKBest
from sklearn.linear_model import Lasso, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from bqcp.storage.fingerprint import fingerprint

GRID = np.arange(6.0).reshape(2, 3)
FRAME = pd.DataFrame({"x": [1.5, np.nan], "text": ["a", None], "day": pd.to_datetime(["2020-01-01", None])})


def scaled_by(factor):
    return lambda value: factor * value


@pytest.mark.parametrize(
    "first, second",
    [
        (GRID, np.asfortranarray(GRID, dtype=np.float32)),
        (np.array(["a", "b"]), np.array(["a", "b"], dtype=object)),
        (FRAME, FRAME.set_axis([7, 3]).astype({"text": "category", "day": "datetime64[s]"})),
        (sparse.csr_matrix(GRID), sparse.coo_array(GRID)),
        (torch.tensor(GRID, requires_grad=True), torch.tensor(GRID)),
        ({"a": 1, "b": {2, 3}}, {"b": {3, 2}, "a": np.int32(1)}),
        (Ridge(), Ridge(alpha=1.0).fit(GRID, [0, 1])),
        (SelectKBest(k=1), SelectKBest(k=1)),
        (scaled_by(2), scaled_by(2)),
    ],
)
def test_layout_does_not_matter(first, second):
    assert fingerprint(first) == fingerprint(second)


def test_contents_do():
    objects = [
        *[GRID, GRID.T, GRID.ravel(), GRID + 1e-12, sparse.csr_array(GRID), sparse.csr_array(2 * GRID)],
        *[FRAME, FRAME[::-1], FRAME.rename(columns={"x": "z"}), FRAME.fillna({"text": "None"})],
        *[torch.zeros(2), torch.ones(2), ["ab", "c"], ["a", "bc"], [1], ["1"], None],
        *[Ridge(), Lasso(), Ridge(alpha=2), make_pipeline(Ridge()), make_pipeline(Ridge(alpha=2))],
        *[FunctionTransformer(np.log), FunctionTransformer(np.exp), scaled_by(2), scaled_by(3), scaled_by],
        *[functools.partial(Ridge, alpha=2), functools.partial(Ridge, alpha=3)],
    ]
    assert len(set(map(fingerprint, objects))) == len(objects)


def test_a_function_keeps_its_fingerprint_as_it_counts_its_calls():
    count, calls = 0, []

    def build():
        nonlocal count
        count += 1
        calls.append(count)

    before = fingerprint(build)
    build()
    assert fingerprint(build) == before


def test_a_lambda_counts_without_the_call_around_it():
    first = {"model": lambda depth: depth + 1, "budget": 10}
    second = {"model": lambda depth: depth + 1, "budget": 20}
    third = {"model": lambda depth: depth - 1, "budget": 10}
    assert fingerprint(first["model"]) == fingerprint(second["model"]) != fingerprint(third["model"])


def test_fingerprints_in_files_written_earlier_still_match():
    job = [GRID, FRAME, {"a", "b"}, make_pipeline(Ridge(alpha=2))]
    assert fingerprint(job) == "721518880747a493fe358185c6448121"


DEPTH, SETTINGS, CALLS, COUNT, UNUSED = 3, {"rate": 0.1}, [], 0, 1


def depths():
    return [DEPTH + step for step in range(2)] or depths()


def make_model(params):
    global COUNT
    COUNT += 1
    CALLS.append(params)
    return depths(), SETTINGS["rate"]


class OwnModel:
    def fit(self, X, y):
        return make_model({})


@pytest.mark.parametrize("model", [make_model, lambda params: make_model(params), OwnModel()])
def test_the_globals_that_code_reads_count_but_not_those_that_it_changes(model, monkeypatch):
    plain, first = fingerprint(model), fingerprint(model, follow_globals=True)
    make_model({})
    monkeypatch.setitem(globals(), "UNUSED", 2)
    assert fingerprint(model, follow_globals=True) == first
    monkeypatch.setitem(globals(), "DEPTH", 4)
    second = fingerprint(model, follow_globals=True)
    monkeypatch.setitem(SETTINGS, "rate", 0.2)
    assert len({first, second, fingerprint(model, follow_globals=True)}) == 3
    assert fingerprint(model) == plain


def test_library_code_has_no_globals_to_follow():
    from sklearn.linear_model import Ridge

    from bqcp import ConformalRegressor

    models = [Ridge(2.0), ConformalRegressor("precomputed"), np.mean, np.arange(3)]
    assert fingerprint(models, follow_globals=True) == fingerprint(models)


@pytest.mark.parametrize("hold", [np.array, list, lambda values: {"x": np.array(values)}])
def test_a_dataset_counts_by_its_private_rows_and_not_by_its_counters(hold):
    class Rows:
        def __init__(self, values, reads):
            self._rows, self._reads = hold(values), reads

        def __len__(self):
            return 3

        def __getitem__(self, row):
            raise AssertionError("hashing reads no row")

    assert (
        fingerprint(Rows([1, 2, 3], 0)) == fingerprint(Rows([1, 2, 3], 9)) != fingerprint(Rows([1, 2, 4], 0))
    )
