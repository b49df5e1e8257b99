import numpy as np
import pytest
from sklearn.tree import ExtraTreeClassifier, ExtraTreeRegressor

from bqcp.models.stack import forest, kernel
from bqcp.models.stack.features import fit_level_means
from bqcp.models.stack.members import fit_members
from bqcp.models.stack.network import fit_networks
from bqcp.models.stack.pooling import pool_logits, pool_predictions, pool_scales
from bqcp.models.stack.rows import Rows
from bqcp.models.stack.warp import choose_warp


def test_folds_hold_out_each_row_once_and_keep_clusters_whole():
    clusters = np.arange(50) // 5
    for marks in (None, clusters):
        splits = list(Rows(np.zeros((50, 1)), np.arange(50.0), 0, 0, marks).splits(4))
        assert sorted(np.concatenate([held for _, held in splits])) == list(range(50))
    assert not any(set(clusters[fitting]) & set(clusters[held]) for fitting, held in splits)


def test_flat_trees_predict_as_scikit_learn_does():
    rng = np.random.default_rng(0)
    X, new, y = rng.normal(size=(200, 4)), rng.normal(size=(600, 4)), rng.normal(size=200)
    trees = [ExtraTreeRegressor(random_state=seed).fit(X, y) for seed in range(3)]
    each = np.array([tree.predict(new) for tree in trees])
    flat = forest._join([forest._flatten(tree, 0) for tree in trees], 0)
    np.testing.assert_allclose(flat.predict(new).T, [each.mean(axis=0), each.std(axis=0)], atol=1e-6)

    labels = rng.choice([0, 2, 3], 200)
    trees = [ExtraTreeClassifier(min_samples_leaf=3, random_state=seed).fit(X, labels) for seed in range(3)]
    shares = forest._join([forest._flatten(tree, 4) for tree in trees], 4).predict(new)
    expected = np.mean([tree.predict_proba(new) for tree in trees], axis=0)
    np.testing.assert_allclose(shares, np.insert(expected, 1, 0, axis=1), atol=1e-6)


def test_closed_form_errors_are_those_of_refitting_without_the_row():
    rng = np.random.default_rng(0)
    X, y, centres = rng.normal(size=(40, 3)), rng.normal(size=(40, 2)), rng.normal(size=(10, 3))
    exact = y[0] - kernel._matern(X[:1], X[1:]) @ kernel._solve(X[1:], y[1:], 0.1)[0]
    np.testing.assert_allclose(kernel._solve(X, y, 0.1)[1][:1], exact)
    sparse = y[0] - kernel._matern(X[:1], centres) @ kernel._solve_nystrom(X[1:], centres, y[1:], 0.1)[0]
    np.testing.assert_allclose(kernel._solve_nystrom(X, centres, y, 0.1)[1][:1], sparse, rtol=1e-6)


@pytest.mark.parametrize("classes", [0, 2, 3])
def test_no_member_predicts_noise_on_its_held_out_rows(classes):
    rng = np.random.default_rng(classes)
    y = rng.integers(classes, size=200) if classes else rng.normal(size=200)
    _, held_out = fit_members(Rows(rng.normal(size=(200, 4)), y, classes, 0))
    assert len(held_out) >= 4
    for name, output in held_out.items():
        assert np.corrcoef(output[:, -1] if classes else output[:, 0], y == classes - 1 if classes else y)[
            0, 1
        ] < 3.5 / np.sqrt(200), name


def test_networks_learn_an_interaction_and_leave_torchs_generator_alone():
    import torch

    X, before = np.random.default_rng(0).normal(size=(900, 2)), torch.get_rng_state()
    labels = (X[:, 0] * X[:, 1] > 0) * 1
    networks, held_out = fit_networks(Rows(X[:600], labels[:600], 2, 0))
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
    _, encoded = fit_level_means(codes, Rows(np.zeros((900, 1)), y, 0, 0))
    assert abs(np.corrcoef(encoded[:, 0], y)[0, 1]) < 0.15  # 0.58 with the row's own target in the mean


def test_the_warp_evens_out_errors_that_grow_with_the_level():
    rng = np.random.default_rng(0)
    X, noise = rng.uniform(-2, 2, (500, 1)), rng.normal(size=500)
    assert choose_warp(Rows(X, 5 + 2 * X[:, 0] + 0.2 * noise, 0, 0)).power == 1
    y = np.exp(X[:, 0] + 0.3 * noise)
    warp = choose_warp(Rows(X, y, 0, 0))
    assert warp.power == 0.1
    np.testing.assert_allclose(warp.inverse(warp.forward(y))[0], y)
    assert np.isfinite(warp.inverse(np.array([-1e6, 1e60]))).all()
