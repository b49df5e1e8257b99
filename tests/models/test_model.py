import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sklearn.ensemble import BaggingRegressor, RandomForestClassifier, RandomForestRegressor
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import BayesianRidge, LinearRegression, LogisticRegression, QuantileRegressor
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from bqcp import ConformalClassifier, ConformalRegressor
from bqcp.conformal.outputs import Outputs
from bqcp.conformal.tasks import CLASSIFICATION, MULTILABEL, REGRESSION
from bqcp.models.model import adapt
from bqcp.models.precomputed import with_classes
from bqcp.tables.rows import Rows

rng = np.random.default_rng(0)
X = rng.normal(size=(60, 3))
y = X[:, 0] + rng.normal(size=60)


def classify(table, model="precomputed"):
    return adapt(model, CLASSIFICATION).outputs(table)


def regress(table, **options):
    return adapt("precomputed", REGRESSION).outputs(table, **options)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_probabilities_are_not_copied(dtype):
    table = rng.dirichlet(np.ones(5), 20).astype(dtype)
    assert classify(table).probabilities is table
    assert classify(table).classes.tolist() == [0, 1, 2, 3, 4]


def test_classes_come_from_column_names_in_their_order():
    table = pd.DataFrame([[0.2, 0.3, 0.5]], columns=["low", "mid", "high"])
    assert classify(table).classes.tolist() == ["low", "mid", "high"]


@pytest.mark.parametrize("classes", [3, 1_000])
def test_probabilities_rounded_to_four_decimals_are_accepted(classes):
    table = rng.dirichlet(np.full(classes, 0.1), 200).round(4)
    np.testing.assert_array_equal(classify(table).probabilities, table)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ((0.5, 0.5), "sum to 1.*row 8999.*model='logits'"),
        ((-0.05, 0.15), "between 0 and 1.*row 8999.*model='logits'"),
        ((np.inf, 0), "between 0 and 1.*row 8999"),
        ((np.nan, 0.05), "NaN.*row 8999"),
    ],
)
def test_a_bad_row_of_probabilities_is_named_in_any_block(order, cells, message):
    table = np.full((9_000, 20), 0.05, order=order)
    table[-1, -2:] = cells
    with pytest.raises(ValueError, match=message):
        classify(table)


def test_logits_become_their_softmax_in_float64():
    logits = np.array([[1000, 1001, -np.inf], [0, 1, 2]], np.float32)
    expected = special.softmax(logits.astype(float), axis=1)
    np.testing.assert_allclose(classify(logits, "logits").probabilities, expected, rtol=1e-14)
    np.testing.assert_allclose(adapt("logits", MULTILABEL).outputs([[0, 0, 0]]).probabilities, 0.5)
    with pytest.raises(ValueError, match="row 1"):
        classify([[0, 1], [np.nan, 1]], "logits")


def test_predictions_come_as_a_vector_or_as_named_columns():
    assert regress([1e9 + 0.25, 2]).prediction.tolist() == [1e9 + 0.25, 2]
    band = regress(pd.DataFrame({"upper": [3.0], "id": ["a"], "lower": [1.0]}))
    assert (band.lower, band.prediction, band.upper, band.scale) == (1, 2, 3, None)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (np.zeros((3, 2)), "unnamed columns"),
        (pd.DataFrame({"mean": [1], "std": [1]}), r"got columns \['mean', 'std'\]"),
        (pd.DataFrame({"lower": [1]}), r"only \['lower'\]"),
        ([1, np.nan], "row 1"),
        (pd.DataFrame({"prediction": [1, "high"]}), "'high' in row 1"),
    ],
)
def test_unclear_predictions_are_refused(table, message):
    with pytest.raises(ValueError, match=message):
        regress(table)


def test_a_scale_gives_normal_quantiles_and_a_density_even_if_it_is_not_positive():
    table = pd.DataFrame({"prediction": [1.0, 0.0, 1.0], "scale": [2.0, 0.0, -1.0]})
    band = regress(table, score="quantile", confidence=0.8)
    np.testing.assert_allclose([band.lower[0], band.upper[0]], stats.norm(1, 2).interval(0.8))
    assert (band.upper >= band.lower).all()
    heights = regress(table, score="density").density.log_prob(np.zeros((3, 1)))[:, 0]
    assert heights[0] == pytest.approx(stats.norm(1, 2).logpdf(0)) and not np.isnan(heights).any()


def test_return_std_is_reached_through_wrappers():
    pipeline = make_pipeline(StandardScaler(), BayesianRidge()).fit(X, y)
    search = GridSearchCV(pipeline, {"bayesianridge__tol": [1e-3]}, cv=2).fit(X, y)
    for model in (pipeline, FrozenEstimator(pipeline), search):
        outputs = adapt(model, REGRESSION).outputs(X)
        np.testing.assert_allclose([outputs.prediction, outputs.scale], pipeline.predict(X, return_std=True))


def test_an_ensembles_spread_is_its_scale_when_the_score_wants_one():
    forest = RandomForestRegressor(7, random_state=0).fit(X, y)
    outputs = adapt(forest, REGRESSION).outputs(X, score="normalized")
    np.testing.assert_allclose(
        outputs.scale, np.std([tree.predict(X) for tree in forest], axis=0), atol=1e-12
    )
    assert adapt(forest, REGRESSION).outputs(X).scale is None
    bagging = BaggingRegressor(LinearRegression(), max_features=2, random_state=0).fit(X, y)
    outputs = adapt(bagging, REGRESSION).outputs(X, score="normalized")
    np.testing.assert_allclose(outputs.prediction, bagging.predict(X))


def test_a_pair_of_estimators_gives_a_band():
    pair = tuple(QuantileRegressor(quantile=level, alpha=0) for level in (0.1, 0.9))
    lower, upper = fitted = adapt(pair, REGRESSION).fit(Rows(X, y), seed=0).estimator
    outputs = adapt(fitted, REGRESSION).outputs(X)
    np.testing.assert_array_equal([outputs.lower, outputs.upper], [lower.predict(X), upper.predict(X)])


def test_a_classifier_without_probabilities_keeps_its_ranking():
    model = LinearSVC().fit(X, np.where(y > 0, "up", "down"))
    outputs = classify(X, model)
    np.testing.assert_array_equal(outputs.classes[outputs.probabilities.argmax(axis=1)], model.predict(X))


def test_a_multilabel_forest_gives_the_chance_of_each_label_even_a_constant_one():
    labels = np.column_stack([y > 0, np.zeros(60), np.ones(60)]).astype(int)
    model = RandomForestClassifier(5, random_state=0).fit(X, labels)
    expected = np.column_stack([model.predict_proba(X)[0][:, 1], labels[:, 1:]])
    np.testing.assert_array_equal(adapt(model, MULTILABEL).outputs(X).probabilities, expected)


def test_fitting_seeds_a_clone_and_keeps_a_seed_that_the_user_set():
    model = make_pipeline(StandardScaler(), RandomForestRegressor(3)).fit(X, -y)
    before = model.predict(X)
    first, again, other = (
        adapt(model, REGRESSION).fit(Rows(X, y), seed=seed).estimator.predict(X) for seed in (1, 1, 2)
    )
    assert (first == again).all() and (first != other).any() and (model.predict(X) == before).all()
    assert (
        adapt(RandomForestRegressor(3, random_state=7), REGRESSION)
        .fit(Rows(X, y), seed=1)
        .estimator.random_state
        == 7
    )


def test_frozen_models_are_not_fitted():
    for model in ("precomputed", "logits", FrozenEstimator(LinearRegression().fit(X, y))):
        assert (
            adapt(model, REGRESSION).is_frozen
            and adapt(model, REGRESSION).fit(Rows(X, y), seed=0).estimator is model
        )
    assert (
        not adapt("auto", REGRESSION).is_frozen
        and not adapt(LinearRegression().fit(X, y), REGRESSION).is_frozen
    )


def test_the_task_follows_from_the_model_where_it_can():
    models = [LinearRegression(), make_pipeline(StandardScaler(), LinearSVC()), "logits", "auto"]
    assert [adapt(model, REGRESSION).declared_task for model in models] == [
        "regression",
        "classification",
        "classification",
        None,
    ]


@pytest.mark.parametrize(
    ("model", "task", "error", "message"),
    [
        ("auto", "regression", NotFittedError, "call fit"),
        ("precomputd", "regression", ValueError, "'precomputed'"),
        ("logits", "regression", TypeError, "is a classifier"),
        (RandomForestRegressor(), "regression", NotFittedError, "not fitted"),
        (LogisticRegression().fit(X, y > 0), "regression", TypeError, "is a classifier"),
        (LinearRegression().fit(X, y), "classification", TypeError, "is a regressor"),
        (SimpleNamespace(predict=len), "classification", TypeError, "predict_proba"),
        (LinearRegression().fit(X, X), "regression", ValueError, "one number a row"),
    ],
)
def test_a_model_that_does_not_suit_the_task_is_refused(model, task, error, message):
    with pytest.raises(error, match=message):
        (ConformalRegressor if task == "regression" else ConformalClassifier)(model).predict(X)


def test_classes_are_matched_by_name_and_an_unseen_one_has_probability_zero():
    outputs = Outputs(probabilities=np.array([[0.25, 0.75]]), classes=np.array(["high", "low"]))
    assert with_classes(outputs, ["low", "mid", "high"]).probabilities.tolist() == [[0.75, 0, 0.25]]
    with pytest.raises(ValueError, match="'high'"):
        with_classes(outputs, ["low", "mid"])


def test_reading_outputs_loads_neither_torch_nor_lightgbm():
    code = "import sys, bqcp.models.model; assert not {'torch', 'lightgbm'} & {*sys.modules}"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
