"""Any container, column order or spelling of the same rows gives the same sets, or a clear error."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.linear_model import Ridge

from bqcp import ConformalClassifier, ConformalRegressor, load, tune

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(RNG.normal(size=(120, 4)), columns=["age", "dose", "weight", "height"])
Y = TABLE.to_numpy() @ [1, 10, 100, 1000] + RNG.normal(size=120)
CONTAINERS = {
    "pandas": lambda frame: frame,
    "polars": pl.from_pandas,
    "arrow": lambda frame: pa.Table.from_pandas(frame, preserve_index=False),
    "records": lambda frame: frame.to_dict("records"),
    "columns": lambda frame: frame.to_dict("list"),
    "structured": lambda frame: frame.to_records(index=False),
    "named tuples": lambda frame: list(frame.itertuples(index=False)),
}


class ByPosition:
    """A model that ignores the names of columns, as LightGBM and most networks do."""

    def predict(self, rows):
        frame = rows.to_pandas() if hasattr(rows, "to_pandas") else pd.DataFrame(rows)
        return frame.to_numpy(float) @ [1, 10, 100, 1000]


@pytest.mark.parametrize("first", CONTAINERS)
def test_columns_are_matched_by_name_between_any_two_containers(first, tmp_path):
    rng = np.random.default_rng(0)
    predictor = ConformalRegressor(ByPosition()).conformalize(CONTAINERS[first](TABLE), Y)
    predictor.save(tmp_path)
    expected = ByPosition().predict(TABLE)[:, None] + predictor.threshold_ * np.array([-1, 1])
    for each in (predictor, load(tmp_path, model=ByPosition())):
        for wrap in CONTAINERS.values():
            shuffled = TABLE.iloc[:, rng.permutation(4)]
            np.testing.assert_allclose(each.predict_interval(wrap(shuffled)), expected)


@pytest.mark.parametrize("method", ["split", "cv+"])
@pytest.mark.parametrize("container", CONTAINERS)
def test_a_model_fitted_on_a_frame_takes_rows_from_any_container(container, method):
    predictor = ConformalRegressor(Ridge()).fit(TABLE[:60], Y[:60])
    expected = predictor.conformalize(TABLE[60:], Y[60:], method=method).predict_interval(TABLE)
    with_id = TABLE.iloc[:, ::-1].assign(id=1)
    np.testing.assert_allclose(predictor.predict_interval(CONTAINERS[container](with_id)), expected)
    with pytest.raises(ValueError, match="lacks the column 'dose'"):
        predictor.predict_set(CONTAINERS[container](TABLE.drop(columns="dose")))


@pytest.mark.parametrize("container", CONTAINERS)
def test_precomputed_columns_are_matched_by_name_in_any_container(container):
    wrap = CONTAINERS[container]
    p = pd.DataFrame(np.random.default_rng(0).dirichlet(np.ones(3), 120), columns=["low", "mid", "high"])
    classifier = ConformalClassifier("precomputed").conformalize(p, p.idxmax(axis=1))
    assert list(classifier.predict_set(wrap(p.iloc[:, ::-1]))) == list(classifier.predict_set(p))


def test_a_group_in_another_spelling_is_matched_and_a_look_alike_is_named():
    regressor = ConformalRegressor("precomputed").conformalize(np.zeros(120), Y, by=["north", "south"] * 60)
    sizes = regressor.predict_set(np.zeros(4), by=["north", "NORTH", "North.", " north "]).size
    assert sizes.tolist() == [2 * regressor.threshold_["north"]] * 4
    with pytest.warns(UserWarning, match="is 'nroth' a misspelling of 'north'"):
        assert regressor.predict_set([0], by=["nroth"]).size[0] == np.inf


def test_groups_that_differ_only_in_spelling_at_calibration_stay_apart():
    regressor = ConformalRegressor("precomputed").conformalize(np.zeros(120), Y, by=["a", "A"] * 60)
    sizes = regressor.predict_set([0, 0], by=["a", "A"]).size
    assert sizes.tolist() == [2 * regressor.threshold_[group] for group in "aA"] and sizes[0] != sizes[1]


def test_columns_of_string_views_are_read_as_text(tmp_path):
    def view(texts):
        return pd.Series(pd.arrays.ArrowExtensionArray(pa.array(texts, pa.string_view())))

    sites = np.where(TABLE["age"] > 0, "north", "south").tolist()
    labels = np.where(Y > 0, "high", "low").tolist()
    found = []
    for column in (pd.Series, view):
        X = TABLE.assign(site=column([None, *sites[1:]]))
        tune("bayes", X, column(labels), by=column(sites), space={}, confidence=0.7).save(tmp_path)
        found.append(list(load(tmp_path).predict_set(X, by=column(sites))))
    assert found[0] == found[1] and "string_view" in str(X["site"].dtype)
