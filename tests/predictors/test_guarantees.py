"""Each guarantee, simulated through the public classes with a wrong model.

Calibration sets are small, so that a rank that is off by one moves coverage by many standard errors.
"""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

from bqcp import ConformalClassifier, ConformalRegressor, make_score

REPEATS = 300


def assert_mean(values, expected):
    error = np.std(values, axis=0, ddof=1) / np.sqrt(len(values))
    assert (np.abs(np.mean(values, axis=0) - expected) < 3.5 * error).all(), np.mean(values, axis=0)


def regression_rows(rng, n):
    x = rng.uniform(0.2, 2, n)
    outputs = {"prediction": x / 2, "scale": 1 / x, "lower": x - 0.3, "upper": x}
    return outputs, x + x * rng.standard_t(3, n)


def class_rows(rng, n, classes=3):
    logits = rng.normal(size=(n, classes))
    return 2 * logits + np.arange(classes), (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


@pytest.mark.parametrize("score", ["absolute", "normalized", "quantile", "density"])
def test_regression_covers_at_its_rank(score):
    rng = np.random.default_rng(0)
    predictor = ConformalRegressor("precomputed", conformity_score=score, confidence=0.8)
    X, y = regression_rows(rng, 4000)
    coverages = [
        predictor.conformalize(*regression_rows(rng, 10)).predict_set(X).contains(y).mean()
        for _ in range(REPEATS)
    ]
    assert_mean(coverages, 9 / 11)


@pytest.mark.parametrize("name", ["lac", "aps", "raps", "saps", "top_k"])
def test_classification_covers_at_its_rank(name):
    rng, coverages = np.random.default_rng(1), []
    score = name if name == "lac" else make_score(name, randomized=True)
    for seed in range(REPEATS):
        predictor = ConformalClassifier("logits", conformity_score=score, confidence=0.8, seed=seed)
        X, y = class_rows(rng, 100)
        coverages.append(predictor.conformalize(*class_rows(rng, 10)).predict_set(X).contains(y).mean())
    assert_mean(coverages, 9 / 11)


def test_with_an_assurance_few_calibrations_fall_short():
    rng, predictor = (
        np.random.default_rng(2),
        ConformalRegressor("precomputed", confidence=0.8, assurance=0.9),
    )
    thresholds = [predictor.conformalize(np.zeros(30), rng.random(30)).threshold_ for _ in range(1000)]
    assert_mean(np.array(thresholds) < 0.8, stats.beta.cdf(0.8, 28, 3))
    assert stats.beta.cdf(0.8, 28, 3) < 0.1 < stats.beta.cdf(0.8, 27, 4)


def test_each_group_covers_at_its_own_rank():
    rng, coverages = np.random.default_rng(3), []
    by = np.repeat(["calm", "wild"], [14, 6])
    noise = np.where(by == "calm", 1, 10)
    predictor = ConformalRegressor("precomputed", confidence=0.8)
    for _ in range(REPEATS):
        predictor.conformalize(np.zeros(20), noise * rng.normal(size=20), by=by)
        upper = predictor.predict_interval([0, 0], by=["wild", "calm"])[:, 1]
        coverages.append(2 * stats.norm.cdf(upper / [10, 1]) - 1)
    assert_mean(coverages, [6 / 7, 12 / 15])


def test_each_class_covers_at_its_own_rank():
    rng, coverages = np.random.default_rng(4), []
    predictor = ConformalClassifier("logits", confidence=0.8)
    for _ in range(REPEATS):
        X, y = class_rows(rng, 300)
        rows = np.concatenate([np.flatnonzero(y[:150] == label)[:10] for label in range(3)])
        covered = predictor.conformalize(X[rows], y[rows], by="class").predict_set(X[150:]).contains(y[150:])
        coverages.append([covered[y[150:] == label].mean() for label in range(3)])
    assert_mean(coverages, 9 / 11)


def test_clusters_count_once_however_many_rows_they_have():
    rng, coverages = np.random.default_rng(5), []
    for seed in range(REPEATS):
        effects = rng.random(10)
        clusters = np.repeat(np.arange(10), np.where(effects < 0.5, 20, 1))
        predictor = ConformalRegressor("precomputed", confidence=0.8, seed=seed)
        predictor.conformalize(np.zeros(len(clusters)), effects[clusters], clusters=clusters)
        coverages.append(predictor.threshold_)
    assert_mean(coverages, 9 / 11)


@pytest.mark.filterwarnings("ignore:.*weigh too little")
def test_weights_restore_coverage_under_a_shift():
    rng, weighted, plain = np.random.default_rng(6), [], []
    predictor, zeros = ConformalRegressor("precomputed", confidence=0.8), np.zeros(200)
    for _ in range(REPEATS):
        x, shifted = rng.random(200), np.sqrt(rng.random(200))  # densities 1 and 2x
        y, new_y = x**2 * rng.normal(size=200), shifted**2 * rng.normal(size=200)
        plain.append(predictor.conformalize(zeros, y).predict_set(zeros).contains(new_y).mean())
        sets = predictor.conformalize(zeros, y, weights=x).predict_set(zeros, weights=shifted)
        weighted.append(sets.contains(new_y).mean())
    assert 0.8 - 3 * np.std(weighted) / np.sqrt(REPEATS) < np.mean(weighted) < 0.815
    assert np.mean(plain) < 0.7


def multilabel_rows(rng, n):
    logits = rng.normal(size=(n, 5))
    y = rng.random(logits.shape) < special.expit(logits)
    y[:, 0] |= ~y.any(axis=1)
    return special.expit(2 * logits), pd.DataFrame(y, columns=list("abcde"))


def false_negative_rates(method):
    rng, rates = np.random.default_rng(7), []
    X, y = multilabel_rows(rng, 2000)
    predictor = ConformalClassifier(
        "precomputed", loss="false_negative_rate", max_risk=0.2, risk_method=method
    )
    for _ in range(100):
        mask = predictor.conformalize(*multilabel_rows(rng, 40)).predict_set(X).mask
        rates.append(((y.to_numpy() & ~mask).sum(axis=1) / y.to_numpy().sum(axis=1)).mean())
    assert predictor.classes_.tolist() == list("abcde")
    return np.array(rates)


def test_conformal_risk_control_bounds_the_mean_false_negative_rate():
    rates = false_negative_rates("crc")
    assert 0.2 - 2 / 41 < rates.mean() < 0.2 + 3 * rates.std() / np.sqrt(len(rates))


def test_the_quadrature_bound_holds_for_most_calibrations():
    rates = false_negative_rates("bq")
    assert (rates > 0.2).sum() <= stats.binom.ppf(0.999, len(rates), 0.05)
    assert rates.mean() > 0.08


def test_multilabel_sets_hold_all_labels_at_their_rank():
    rng, predictor = np.random.default_rng(8), ConformalClassifier("precomputed", confidence=0.8)
    X, y = multilabel_rows(rng, 4000)
    sets = (predictor.conformalize(*multilabel_rows(rng, 10)).predict_set(X) for _ in range(150))
    assert_mean([part.contains(y).mean() for part in sets], 9 / 11)


def test_a_users_own_loss_is_controlled():
    def overshoot(sets, y):
        return np.clip(y - sets.hull()[:, 1], 0, 1)

    rng = np.random.default_rng(9)
    predictor = ConformalRegressor("precomputed", loss=overshoot, max_risk=0.1, risk_method="crc")
    thresholds = np.array(
        [predictor.conformalize(np.zeros(60), rng.random(60)).threshold_ for _ in range(60)]
    )
    risks = (1 - thresholds) ** 2 / 2
    assert 0.1 - 2 / 61 < risks.mean() < 0.1 + 3 * risks.std() / np.sqrt(len(risks))
