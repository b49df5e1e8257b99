"""The same sets as MAPIE and crepes, wherever the definitions agree."""

import numpy as np
import pandas as pd
import pytest
from crepes import ConformalClassifier as CrepesClassifier
from crepes import ConformalRegressor as CrepesRegressor
from mapie.classification import SplitConformalClassifier
from mapie.conformity_scores import AbsoluteConformityScore
from mapie.metrics.regression import regression_mwi_score
from mapie.regression import ConformalizedQuantileRegressor, SplitConformalRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression, QuantileRegressor

from bqcp import ConformalClassifier, ConformalRegressor, diagnose, make_score

FIT, CALIBRATE, TEST = slice(0, 200), slice(200, 600), slice(600, 900)
RNG = np.random.default_rng(0)
X = RNG.normal(size=(900, 3))
SCALE = np.exp(X[:, 1] / 2)
Y = X[:, 0] + SCALE * RNG.gumbel(size=900)
LABELS = np.digitize(Y, [-0.5, 0.3, 1, 2])
LINE = LinearRegression().fit(X[FIT], Y[FIT])
LOGISTIC = LogisticRegression().fit(X[FIT], LABELS[FIT])


@pytest.mark.parametrize("name", ["absolute", "two_tailed"])
def test_intervals_and_their_score_equal_mapies(name):
    peer = SplitConformalRegressor(LINE, 0.9, AbsoluteConformityScore(sym=name == "absolute"))
    expected = peer.conformalize(X[CALIBRATE], Y[CALIBRATE]).predict_interval(X[TEST])[1]
    ours = ConformalRegressor(LINE, conformity_score=name).conformalize(X[CALIBRATE], Y[CALIBRATE])
    np.testing.assert_allclose(ours.predict_interval(X[TEST]), expected[:, :, 0])
    found = diagnose(ours.predict_set(X[TEST]), Y[TEST]).interval_score
    assert found == pytest.approx(regression_mwi_score(Y[TEST], expected, 0.9))


@pytest.mark.parametrize("name", ["quantile", "two_tailed"])
def test_conformalized_quantiles_equal_mapies(name):
    models = [QuantileRegressor(quantile=q, alpha=0).fit(X[FIT], Y[FIT]) for q in (0.05, 0.95, 0.5)]
    peer = ConformalizedQuantileRegressor(models, 0.9, prefit=True).conformalize(X[CALIBRATE], Y[CALIBRATE])
    expected = peer.predict_interval(X[TEST], symmetric_correction=name == "quantile")[1][:, :, 0]
    ours = ConformalRegressor(tuple(models[:2]), conformity_score=name).conformalize(
        X[CALIBRATE], Y[CALIBRATE]
    )
    np.testing.assert_allclose(ours.predict_interval(X[TEST]), expected)


@pytest.mark.parametrize("name", ["lac", "top_k"])
def test_label_sets_equal_mapies(name):
    peer = SplitConformalClassifier(LOGISTIC, 0.9, name).conformalize(X[CALIBRATE], LABELS[CALIBRATE])
    ours = ConformalClassifier(LOGISTIC, conformity_score=name).conformalize(X[CALIBRATE], LABELS[CALIBRATE])
    np.testing.assert_array_equal(ours.predict_set(X[TEST]).mask, peer.predict_set(X[TEST])[1][:, :, 0])


def test_aps_at_mapies_threshold_gives_its_sets():
    ours = ConformalClassifier(LOGISTIC, conformity_score=make_score("aps")).conformalize(X[FIT], LABELS[FIT])
    peer = SplitConformalClassifier(LOGISTIC, 0.9, "aps", random_state=0).conformalize(X[FIT], LABELS[FIT])
    expected = peer.predict_set(X[TEST])[1][:, :, 0]
    threshold = peer._mapie_classifier.quantiles_[0]
    np.testing.assert_array_equal(ours.score_.sets(ours.parts.outputs(X[TEST]), threshold).mask, expected)


def test_normalized_intervals_by_group_equal_crepes():
    prediction, groups = LINE.predict(X), (X[:, 2] > 0).astype(int)
    peer = CrepesRegressor().fit((Y - prediction)[CALIBRATE], sigmas=SCALE[CALIBRATE], bins=groups[CALIBRATE])
    expected = peer.predict_int(prediction[TEST], sigmas=SCALE[TEST], bins=groups[TEST], confidence=0.9)
    table = pd.DataFrame({"prediction": prediction, "scale": SCALE})
    ours = ConformalRegressor("precomputed").conformalize(
        table[CALIBRATE], Y[CALIBRATE], by=groups[CALIBRATE]
    )
    np.testing.assert_allclose(ours.predict_interval(table[TEST], by=groups[TEST]), expected)


def test_sets_by_class_equal_crepes():
    p, y = LOGISTIC.predict_proba(X), LABELS[CALIBRATE]
    peer = CrepesClassifier().fit(1 - p[CALIBRATE][np.arange(len(y)), y], bins=y)
    values = [peer.predict_p(1 - p[TEST], bins=np.full(300, k), smoothing=False)[:, k] for k in range(5)]
    ours = ConformalClassifier("precomputed").conformalize(p[CALIBRATE], y, by="class")
    np.testing.assert_array_equal(ours.predict_set(p[TEST]).mask, np.column_stack(values) > 0.1)
