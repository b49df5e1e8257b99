import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mapie.classification import CrossConformalClassifier
from mapie.regression import CrossConformalRegressor
from sklearn.datasets import make_classification, make_regression
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import BayesianRidge, LinearRegression, LogisticRegression, QuantileRegressor
from sklearn.model_selection import GroupKFold, KFold, RepeatedKFold, ShuffleSplit, TimeSeriesSplit
from sklearn.neighbors import KNeighborsRegressor

from bqcp import ConformalClassifier, ConformalRegressor
from bqcp.predictors.cross import cross_bounds

X, Y = make_regression(140, 4, noise=20, random_state=0)
X_CLASSES, LABELS = make_classification(300, 6, n_informative=4, n_classes=4, random_state=0)


@given(st.lists(st.integers(1, 40), min_size=2, max_size=6), st.floats(0, 1), st.integers(0, 99))
def test_selection_equals_sorting_the_whole_table(counts, level, seed):
    rng = np.random.default_rng(seed)
    held_out = [np.sort(rng.integers(-2, 9, count)).astype(float) for count in counts]
    centres, units = rng.normal(0, 3, (7, len(counts))), rng.uniform(0.1, 2, (7, len(counts)))
    rank = 1 + int(level * (sum(counts) - 1))

    def hulls(folds, thresholds):
        radius = np.where(thresholds < 0, np.nan, thresholds * units[np.arange(7), folds])
        return centres[np.arange(7), folds][:, None] + radius[:, None] * [-1, 1]

    table = np.stack([hulls(np.full(7, k), np.full(7, s)) for k, fold in enumerate(held_out) for s in fold])
    reach = np.sort(np.where(np.isnan(table), -np.inf, table * [-1, 1]), axis=0)
    np.testing.assert_array_equal(cross_bounds(held_out, hulls, 7, rank), reach[rank - 1] * [-1, 1])


@pytest.mark.parametrize("folds", [5, 103])
def test_intervals_equal_mapies(folds):
    ours = ConformalRegressor(LinearRegression()).conformalize(X[:103], Y[:103], method="cv+", folds=folds)
    peer = CrossConformalRegressor(LinearRegression(), cv=KFold(folds, shuffle=True, random_state=0))
    points, intervals = peer.fit_conformalize(X[:103], Y[:103]).predict_interval(X[103:])
    np.testing.assert_allclose(ours.predict_interval(X[103:]), intervals[:, :, 0])
    np.testing.assert_allclose(ours.predict(X[103:]), points, atol=0.1)


def test_label_sets_equal_mapies():
    fit, new = slice(200), slice(200, None)  # MAPIE's rank is one lower at some other counts
    ours = ConformalClassifier(LogisticRegression()).conformalize(X_CLASSES[fit], LABELS[fit], method="cv+")
    peer = CrossConformalClassifier(LogisticRegression(), cv=KFold(5, shuffle=True, random_state=0))
    peer.fit_conformalize(X_CLASSES[fit], LABELS[fit])
    mask = peer.predict_set(X_CLASSES[new], agg_scores="crossval")[1][:, :, 0]
    np.testing.assert_array_equal(ours.predict_set(X_CLASSES[new]).mask, mask)


@pytest.mark.parametrize("rows_a_cluster", [1, 4])
def test_a_model_that_memorises_its_rows_still_covers(rows_a_cluster):
    rng, coverages = np.random.default_rng(0), []
    for seed in range(40):
        features, target = rng.normal(size=(239, 2)), rng.standard_t(3, 239)
        clusters = np.repeat(np.arange(39), rows_a_cluster)
        predictor = ConformalRegressor(KNeighborsRegressor(1), confidence=0.8, seed=seed)
        predictor.conformalize(features[clusters], target[clusters], method="cv+", clusters=clusters, folds=3)
        coverages.append(predictor.predict_set(features[39:]).contains(target[39:]).mean())
    assert np.mean(coverages) > 0.8 - 3 * np.std(coverages) / np.sqrt(40)
    assert np.mean(coverages) < 0.93


@pytest.mark.parametrize("score", ["normalized", "quantile", "density", "two_tailed"])
def test_other_scores_give_like_intervals_when_the_noise_is_even(score):
    def intervals(name):
        predictor = ConformalRegressor(BayesianRidge(), conformity_score=name)
        return pickle.loads(pickle.dumps(predictor.conformalize(X, Y, method="cv+"))).predict_interval(X[:9])

    np.testing.assert_allclose(intervals(score), intervals("absolute"), atol=3)


def test_a_pair_of_quantile_models_gives_cross_quantile_intervals():
    pair = tuple(QuantileRegressor(quantile=level, alpha=0) for level in (0.3, 0.7))
    predictor = ConformalRegressor(pair).conformalize(X, Y, method="cv+", folds=3)
    assert predictor.score_.name == "quantile"
    assert predictor.predict_set(X).contains(Y).mean() == pytest.approx(0.92, abs=0.04)


def test_a_class_with_one_row_keeps_its_column():
    labels = np.array(["d", "c", "b", "a"], dtype=object)[LABELS]
    labels[0] = "rare"
    predictor = ConformalClassifier(LogisticRegression(), confidence=0.3, allow_empty=False)
    sets = predictor.conformalize(X_CLASSES, labels, method="cv+").predict_set(X_CLASSES)
    assert sets.classes.tolist() == ["a", "b", "c", "d", "rare"]
    assert sets.size.min() == 1
    np.testing.assert_allclose(predictor.predict_proba(X_CLASSES).sum(axis=1), 1)


def test_too_few_rows_give_the_whole_line():
    with pytest.warns(UserWarning, match="at least 9 rows"):
        predictor = ConformalRegressor(LinearRegression()).conformalize(X[:8], Y[:8], method="cv+")
    assert predictor.predict_set(X[:2])[1] == [(-np.inf, np.inf)]


def test_memory_is_linear_in_the_rows():
    features, target = make_regression(50_000, 2, noise=1, random_state=0)
    tracemalloc.start()
    predictor = ConformalRegressor(LinearRegression()).conformalize(features, target, method="cv+")
    covered = predictor.predict_set(features).contains(target).mean()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 600 * len(target)
    assert covered == pytest.approx(0.9, abs=0.002)


@pytest.mark.parametrize(
    "settings, options, message",
    [
        ({"model": FrozenEstimator(LinearRegression().fit(X, Y))}, {}, "cannot be frozen"),
        ({"assurance": 0.9}, {}, "no guarantee with an assurance"),
        ({}, {"by": Y > 0}, "no guarantee with by"),
        ({}, {"weights": np.ones(140)}, "no guarantee with weights"),
        ({}, {"folds": 1}, "at least 2"),
        ({}, {"clusters": Y > 0}, "5 folds need as many clusters, got 2"),
    ],
)
def test_what_has_no_guarantee_is_refused(settings, options, message):
    predictor = ConformalRegressor(**{"model": LinearRegression(), **settings})
    with pytest.raises(ValueError, match=message):
        predictor.conformalize(X, Y, method="cv+", **options)


def test_no_folds_rows_choose_the_score(monkeypatch):
    monkeypatch.setattr("bqcp.models.stack.shape._is_gain", lambda gains: True)
    predictor = ConformalRegressor("auto").conformalize(X[:60], Y[:60], method="cv+", folds=2)
    assert predictor.model_[0].default_score == "density" and predictor.score_.name == "normalized"


def cross_intervals(folds, **options):
    predictor = ConformalRegressor(LinearRegression(), seed=options.pop("seed", 0))
    return predictor.conformalize(X, Y, method="cv+", folds=folds, **options).predict_interval(X[:5])


def test_a_splitter_without_a_seed_takes_the_predictors():
    splitter = KFold(4, shuffle=True)
    np.testing.assert_array_equal(cross_intervals(splitter), cross_intervals(4))
    assert splitter.random_state is None
    assert (cross_intervals(splitter, seed=1) != cross_intervals(splitter)).any()
    own = KFold(4, shuffle=True, random_state=1)
    np.testing.assert_array_equal(cross_intervals(own), cross_intervals(4, seed=1))


def test_a_splitter_must_hold_out_each_row_once_and_keep_clusters_whole():
    for splitter in (ShuffleSplit(), TimeSeriesSplit(), RepeatedKFold()):
        with pytest.raises(ValueError, match="hold out each row once"):
            cross_intervals(splitter)
    clusters = np.arange(len(Y)) % 35
    assert np.isfinite(cross_intervals(GroupKFold(), clusters=clusters)).all()
    with pytest.warns(UserWarning, match="ignored"), pytest.raises(ValueError, match="use GroupKFold"):
        cross_intervals(KFold(), clusters=clusters)
