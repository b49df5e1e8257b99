import numpy as np
import pytest
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.tree import ExtraTreeClassifier, ExtraTreeRegressor

from bqcp.models.stack import forest, members
from bqcp.models.stack.classification import pool_logits
from bqcp.models.stack.members import (
    fit_linear,
    fit_members,
    fit_networks,
    logistic_regression,
    nearest_centroid,
)
from bqcp.models.stack.regression import choose_warp, pool_predictions, pool_scales
from bqcp.models.stack.training import TrainingSet, fit_level_means


def test_folds_hold_out_each_row_once_and_keep_clusters_whole():
    clusters = np.arange(50) // 5
    for marks in (None, clusters):
        splits = list(TrainingSet(np.zeros((50, 1)), np.arange(50.0), 0, 0, marks).folds(4))
        assert sorted(np.concatenate([held for _, held in splits])) == list(range(50))
    assert not any(set(clusters[fitting]) & set(clusters[held]) for fitting, held in splits)


def test_flat_trees_predict_as_scikit_learn_does():
    rng = np.random.default_rng(0)
    X, new, y = rng.normal(size=(200, 4)), rng.normal(size=(600, 4)), rng.normal(size=200)
    trees = [ExtraTreeRegressor(random_state=seed).fit(X, y) for seed in range(3)]
    each = np.array([tree.predict(new) for tree in trees])
    flat = forest.join_trees([forest.flatten_tree(tree, 0) for tree in trees], 0)
    np.testing.assert_allclose(flat.predict(new).T, [each.mean(axis=0), each.std(axis=0)], atol=1e-6)

    labels = rng.choice([0, 2, 3], 200)
    trees = [ExtraTreeClassifier(min_samples_leaf=3, random_state=seed).fit(X, labels) for seed in range(3)]
    shares = forest.join_trees([forest.flatten_tree(tree, 4) for tree in trees], 4).predict(new)
    expected = np.mean([tree.predict_proba(new) for tree in trees], axis=0)
    np.testing.assert_allclose(shares, np.insert(expected, 1, 0, axis=1), atol=1e-6)


def test_the_linear_member_adds_up_many_weak_columns():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1_120, 100))
    y = 3 + X @ rng.normal(size=100) / 5 + 0.5 * rng.normal(size=len(X))
    member, held_out = fit_linear(TrainingSet(X[:120], y[:120], 0, 0))
    assert np.std(member.predict(X[120:])[:, 0] - y[120:]) < 0.6 * y.std()
    assert 0.5 < np.std(held_out[:, 0] - y[:120]) < 0.7 * y.std()


def test_logistic_regression_agrees_with_scikit_learns():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 5))
    y = (X[:, :3] + np.arange(3) + rng.gumbel(size=(200, 3))).argmax(axis=1)
    found = softmax(logistic_regression(TrainingSet(X, y, 3, 0)).predict(X), axis=1)
    np.testing.assert_allclose(found, LogisticRegression().fit(X, y).predict_proba(X), atol=0.005)


def test_centroids_rank_classes_by_cosine_and_give_an_absent_class_no_score():
    X, y = 3 + np.random.default_rng(0).normal(size=(40, 100)), np.arange(40) % 4
    scores, centred = nearest_centroid(TrainingSet(X, y, 5, 0)).predict(X), X - X.mean(axis=0)
    cosines = cosine_similarity(centred, [centred[y == label].mean(axis=0) for label in range(4)])
    np.testing.assert_allclose(scores[:, :4], cosines * np.linalg.norm(centred, axis=1, keepdims=True))
    assert not scores[:, 4].any()


def test_a_gp_member_on_many_rows_is_sparse_and_as_good(monkeypatch):
    X = np.random.default_rng(0).uniform(-2, 2, (400, 2))
    data = TrainingSet(X, np.sin(2 * X[:, 0]) + np.random.default_rng(1).normal(0, 0.1, 400), 0, 0)
    exact = members.fit_ard_gp(data, np.ones(2))
    monkeypatch.setattr(members, "_MAX_EXACT_ROWS", 100)
    monkeypatch.setattr(members, "_INDUCING_POINTS", 50)
    sparse = members.fit_ard_gp(data, np.ones(2))
    assert len(sparse.member.centres) <= 50
    np.testing.assert_allclose(sparse.held_out, exact.held_out, atol=0.02)
    np.testing.assert_allclose(sparse.member.predict(X), exact.member.predict(X), atol=0.02)


def test_the_gp_on_ranks_ignores_the_skew_of_a_column_and_follows_a_step():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 2))
    y = (X[:, 0] > 0) + np.tanh(X[:, 1])
    plain, skewed = (
        members.fit_rank_gp(TrainingSet(rows[:150], y[:150], 0, 0)) for rows in (X, np.exp(3 * X))
    )
    np.testing.assert_array_equal(plain.held_out, skewed.held_out)
    assert np.abs(skewed.member.predict(np.exp(3 * X[150:]))[:, 0] - y[150:]).mean() < 0.05


@pytest.mark.parametrize("classes, columns, count", [(0, 4, 5), (2, 4, 4), (3, 100, 5)])
def test_no_member_predicts_noise_on_its_held_out_rows(classes, columns, count):
    rng = np.random.default_rng(classes)
    y = rng.integers(classes, size=200) if classes else rng.normal(size=200)
    fits = fit_members(TrainingSet(rng.normal(size=(200, columns)), y, classes, 0))
    assert len(fits) == count
    for name, (_, output) in fits.items():
        guess, truth = (output[:, -1], y == classes - 1) if classes else (output[:, 0], y)
        assert np.corrcoef(guess, truth)[0, 1] < 3.5 / np.sqrt(200), name


def test_networks_learn_an_interaction_and_leave_torchs_generator_alone():
    import torch

    X, before = np.random.default_rng(0).normal(size=(900, 2)), torch.get_rng_state()
    labels = (X[:, 0] * X[:, 1] > 0) * 1
    networks, held_out = fit_networks(TrainingSet(X[:600], labels[:600], 2, 0))
    assert (held_out.argmax(axis=1) == labels[:600]).mean() > 0.9
    assert (networks.predict(X[600:]).argmax(axis=1) == labels[600:]).mean() > 0.9
    assert torch.equal(torch.get_rng_state(), before)


def test_pooling_recovers_known_weights():
    rng = np.random.default_rng(0)
    errors = rng.normal(size=(20_000, 3)) * [1, 2, 30]
    np.testing.assert_allclose(pool_predictions(errors), [0.8, 0.2, 0], atol=0.02)
    signals = np.column_stack([np.ones(20_000), rng.exponential(size=(20_000, 2))])
    np.testing.assert_allclose(
        pool_scales(signals, rng.exponential(signals @ [1, 2, 0])), [1, 2, 0], atol=0.1
    )
    terms = rng.normal(size=(2, 20_000, 4))
    labels = (1.5 * terms[0] + rng.gumbel(size=(20_000, 4))).argmax(axis=1)
    np.testing.assert_allclose(pool_logits(terms, labels), [1.5, 0], atol=0.06)


def test_a_rows_own_target_does_not_reach_its_level_mean():
    rng = np.random.default_rng(0)
    codes, y = np.arange(900)[:, None] // 3, rng.normal(size=900)
    _, encoded = fit_level_means(codes, TrainingSet(np.zeros((900, 1)), y, 0, 0))
    assert abs(np.corrcoef(encoded[:, 0], y)[0, 1]) < 0.15  # 0.58 with the row's own target in the mean


def test_the_warp_evens_out_errors_that_grow_with_the_level():
    rng = np.random.default_rng(0)
    X, noise = rng.uniform(-2, 2, (500, 1)), rng.normal(size=500)
    assert choose_warp(TrainingSet(X, 5 + 2 * X[:, 0] + 0.2 * noise, 0, 0)).power == 1
    y = np.exp(X[:, 0] + 0.3 * noise)
    warp = choose_warp(TrainingSet(X, y, 0, 0))
    assert warp.power == 0.1
    np.testing.assert_allclose(warp.inverse(warp.forward(y))[0], y)
    assert np.isfinite(warp.inverse(np.array([-1e6, 1e60]))).all()
