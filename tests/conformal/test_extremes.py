"""Tiny probabilities, huge targets, and inputs as large as real ones."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits
from sklearn.naive_bayes import GaussianNB

from bqcp import ConformalClassifier, ConformalRegressor, conformal_threshold, diagnose, load, make_score
from bqcp.conformal import threshold
from bqcp.conformal.label_scores import TAIL, complement
from bqcp.conformal.outputs import Outputs
from bqcp.storage.state import pack, unpack

X, Y = load_digits(return_X_y=True)
FIT, CALIBRATE, NEW = np.array_split(np.random.default_rng(0).permutation(len(Y)), 3)
P = GaussianNB().fit(X[FIT], Y[FIT]).predict_proba(X)


def naive_bayes(score="lac"):
    predictor = ConformalClassifier("precomputed", conformity_score=score, confidence=0.95)
    return predictor.conformalize(P[CALIBRATE], Y[CALIBRATE])


@pytest.mark.parametrize("score", ["lac", "aps"])
def test_tiny_probabilities_do_not_tie(score):
    assert np.quantile(P[CALIBRATE, Y[CALIBRATE]], 0.05) < 1e-16
    sets = naive_bayes(score).predict_set(P[NEW])
    assert sets.size.mean() < 3
    assert sets.contains(Y[NEW]).mean() > 0.95 - 3 * np.sqrt(2 * 0.95 * 0.05 / len(NEW))


def test_the_complement_falls_with_the_probability_and_stays_near_one_minus_it():
    p = np.append(0, np.logspace(-300, 0, 601))
    assert (np.diff(complement(p)) < 0).all()
    assert np.abs(complement(p) - (1 - p)).max() < TAIL


def test_a_threshold_from_format_version_1_keeps_its_meaning(tmp_path):
    naive_bayes().save(tmp_path)
    state, old = unpack((tmp_path / "predictor.npz").read_bytes()), 1 - 1e-13
    state |= {"version": 1, "had_quantiles": False}
    del state["score"]["resolves_tail"]
    state["calibration"]["table"] = np.array([[old]])
    (tmp_path / "predictor.npz").write_bytes(pack(state))
    load(tmp_path).save(tmp_path / "again")
    for folder in (tmp_path, tmp_path / "again"):
        assert load(folder).threshold_ == old
        np.testing.assert_array_equal(load(folder).predict_set(P).mask, old >= 1 - P)


@pytest.mark.parametrize("name", ["lac", "aps", "raps", "saps", "top_k"])
@pytest.mark.parametrize("spread", [1, 4, 40])
def test_the_fast_paths_for_many_classes_equal_the_table_of_scores(name, spread):
    rng = np.random.default_rng(spread)
    p = np.exp(spread * rng.standard_normal((60, 300)).round(1))
    outputs, score = Outputs(probabilities=p / p.sum(axis=1, keepdims=True)), make_score(name)
    table, y = score.label_scores(outputs), rng.integers(300, size=60)
    np.testing.assert_array_equal(score.scores(outputs, y), table[np.arange(60), y])
    for level in np.quantile(table, [0.002, 0.05, 0.3, 0.9], method="lower"):
        np.testing.assert_array_equal(score.sets(outputs, level).mask, table <= level)


def test_the_classes_of_imagenet_21k_and_twenty_million_scores_are_accepted():
    p = np.eye(10, 21_843)
    sets = ConformalClassifier("precomputed").conformalize(p, np.arange(10)).predict_set(p[:2])
    assert list(sets) == [[0], [1]]
    assert conformal_threshold(np.broadcast_to(1.0, 20_000_000)) == 1


def test_weighted_scores_are_sorted_once(monkeypatch):
    rng = np.random.default_rng(0)
    errors, weights = rng.random((2, 1000))
    predictor = ConformalRegressor("precomputed").conformalize(np.zeros(1000), errors, weights=weights)
    expected = conformal_threshold(errors, weights=weights, test_weight=3)
    monkeypatch.setattr(threshold.WeightedQuantiles, "__init__", None)
    assert predictor.predict_interval([0], weights=[3]).tolist() == [[-expected, expected]]


@pytest.mark.parametrize("score", ["absolute", "normalized", "quantile", "two_tailed", "density"])
def test_targets_near_1e160_give_the_same_sets_in_that_unit(score):
    rng = np.random.default_rng(0)
    outputs, y = pd.DataFrame({"prediction": rng.normal(size=99), "scale": 1.5}), rng.normal(size=99)
    predictor = ConformalRegressor("precomputed", conformity_score=score)
    expected = predictor.conformalize(outputs, y).predict_interval(outputs)
    found = predictor.conformalize(outputs * 1e160, y * 1e160).predict_interval(outputs * 1e160)
    np.testing.assert_allclose(found / 1e160, expected, atol=1e-8)


def test_diagnose_names_a_rare_class_that_is_hardly_covered():
    p, y = np.tile([0.97, 0.03], (1000, 1)), (np.arange(1000) % 33 == 0).astype(int)
    predictor = ConformalClassifier("precomputed")
    assert "class 1 is covered in 0% of its 31 rows" in repr(
        diagnose(predictor.conformalize(p, y).predict_set(p), y)
    )
    assert "covered in" not in repr(diagnose(predictor.conformalize(p, y, by="class").predict_set(p), y))
