import numpy as np
import pytest
import torch

from bqcp.gp.kernels import ARDKernel, ManhattanKernel, RegressionKernel, normal_prior
from bqcp.gp.posterior import ExactGP
from bqcp.gp.sparse import select_inducing_points
from bqcp.models.gp import GPModel, condition

RNG = np.random.default_rng(0)
X, NEW = RNG.normal(size=(40, 2)), RNG.normal(size=(5, 2))
Y = np.sin(2 * X) + 0.1 * RNG.normal(size=(40, 2))
NOISE = 0.05


def kernel(smoothness=2.5):
    stationary = ARDKernel(smoothness, normal_prior(np.log([0.7, 2.0]), 1.0))
    return RegressionKernel(stationary, normal_prior(np.log([1.5, NOISE]), 1.0))


def covariance(left, right):
    return kernel().forward(torch.tensor(left), torch.tensor(right)).numpy()


def condition_exact(kernel, rows, targets):
    return condition(kernel, rows, targets, None, RNG)


def wave(n, seed):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-2, 2, (n, 3))
    return X, np.sin(3 * X[:, 0]) + 0.1 * rng.normal(size=n)


@pytest.mark.parametrize("smoothness", [0.5, 1.5, 2.5])
def test_predictions_in_numpy_equal_the_engines(smoothness):
    means, variances = condition_exact(kernel(smoothness), X, Y).gp.mean_and_variance(NEW)
    expected = ExactGP(kernel(smoothness), torch.tensor(X), torch.tensor(Y)).predict(torch.tensor(NEW))
    np.testing.assert_allclose(means, expected[0], atol=1e-6)
    np.testing.assert_allclose(variances, expected[1] + NOISE, atol=1e-6)


def test_the_manhattan_kernel_equals_the_product_of_gpytorchs_kernels():
    lengthscales, variances = normal_prior(np.log([0.7, 2.0]), 1.0), normal_prior(np.log([1.5, NOISE]), 1.0)
    fast = RegressionKernel(ManhattanKernel(lengthscales), variances)
    slow = RegressionKernel(ARDKernel(0.5, lengthscales, product=True), variances)
    means, variances = condition_exact(fast, X, Y).gp.mean_and_variance(NEW)
    expected = ExactGP(slow, torch.tensor(X), torch.tensor(Y)).predict(torch.tensor(NEW))
    np.testing.assert_allclose(means, expected[0], atol=1e-6)
    np.testing.assert_allclose(variances, expected[1] + NOISE, atol=1e-6)


def test_leave_one_out_moments_equal_refits():
    _, means, variances = condition_exact(kernel(), X, Y)
    for row in (0, 17):
        others = condition_exact(kernel(), np.delete(X, row, 0), np.delete(Y, row, 0)).gp
        mean, variance = others.mean_and_variance(X[[row]])
        np.testing.assert_allclose([*means[row], variances[row]], [*mean[0], variance[0]])


def test_the_sparse_posterior_equals_the_dense_formulas_of_fitc():
    gp, held_out_means, held_out_variances = condition(kernel(), X, Y, 10, RNG)
    assert len(gp.centres) == 10
    rows = np.vstack([X, NEW])
    cross = covariance(rows, gp.centres)
    prior = cross @ np.linalg.solve(covariance(gp.centres, gp.centres), cross.T)
    np.fill_diagonal(prior, 1.5 + NOISE)
    precision, to_new = np.linalg.inv(prior[:40, :40]), prior[40:, :40]
    means, variances = gp.mean_and_variance(NEW)
    np.testing.assert_allclose(means, to_new @ precision @ Y, atol=1e-5)
    np.testing.assert_allclose(variances, 1.5 + NOISE - np.diag(to_new @ precision @ to_new.T), atol=1e-5)
    np.testing.assert_allclose(held_out_variances, 1 / np.diag(precision), atol=1e-5)
    np.testing.assert_allclose(held_out_means, Y - precision @ Y / np.diag(precision)[:, None], atol=1e-5)


def test_no_row_is_chosen_twice_as_an_inducing_point():
    chosen = select_inducing_points(kernel(), torch.tensor(np.tile(X[:5], (4, 1))), 10)
    assert sorted(chosen.tolist()) == sorted(X[:5].tolist())


def test_copies_of_rows_are_not_taken_as_proof_that_there_is_no_noise():
    X, y = wave(150, 0)
    once, twice = (GPModel().fit(np.tile(X, (copies, 1)), np.tile(y, copies)) for copies in (1, 2))
    assert twice.posterior_["kernel"]["noise"] == pytest.approx(once.posterior_["kernel"]["noise"], rel=0.1)


@pytest.mark.parametrize(("rows", "inducing"), [(200, 1024), (2_500, 40)])
def test_idle_columns_drop_out_and_the_error_reaches_the_noise(rows, inducing):
    model = GPModel(inducing_points=inducing).fit(*wave(rows, 0))
    lengthscales = model.posterior_["kernel"]["lengthscales"]
    assert lengthscales[1:].min() > 10 * lengthscales[0]
    assert len(model.posterior_["centres"]) <= min(rows, inducing)
    X, y = wave(2_000, 1)
    outputs = GPModel.from_state(model.to_state()).predict_outputs(X)
    assert np.std(outputs.prediction - y) < 0.115
    assert np.std((outputs.prediction - y) / outputs.scale) == pytest.approx(1, abs=4 / np.sqrt(2 * rows))


def test_repeated_rows_without_noise_are_interpolated():
    X = np.tile(np.linspace(0, 1, 20), 5)[:, None]
    outputs = GPModel().fit(X, np.sin(5 * X[:, 0])).predict_outputs([[0.41]])
    assert outputs.prediction[0] == pytest.approx(np.sin(2.05), abs=1e-3)


def test_class_probabilities_follow_a_curved_truth():
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, (900, 2))
    truth = 1 / (1 + np.exp(3 * (X[:, 0] ** 2 - 1.5)))
    model = GPModel("classification").fit(X[:400], rng.random(400) < truth[:400])
    assert np.abs(model.predict_outputs(X[400:]).probabilities[:, 1] - truth[400:]).mean() < 0.06
    assert not hasattr(model, "theta_measure")
