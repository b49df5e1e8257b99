import gpytorch
import numpy as np
import pytest
import torch
from gpytorch.constraints import Positive
from scipy.optimize import approx_fprime

from bqcp.models.gp import GPModel
from bqcp.models.gp_kernel import _negative_evidence
from bqcp.models.gp_posterior import Kernel, exact_posterior, sparse_posterior

RNG = np.random.default_rng(0)
X, NEW = RNG.normal(size=(40, 2)), RNG.normal(size=(5, 2))
Y = np.sin(2 * X[:, :1]) + 0.1 * RNG.normal(size=(40, 1))
KERNEL = Kernel(np.array([0.7, 2.0]), 1.5, 0.05, 2.5)


def wave(n, seed):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-2, 2, (n, 3))
    return X, np.sin(3 * X[:, 0]) + 0.1 * rng.normal(size=n)


class Reference(gpytorch.models.ExactGP):
    def __init__(self, smoothness):
        super().__init__(torch.tensor(X), torch.tensor(Y[:, 0]), gpytorch.likelihoods.GaussianLikelihood())
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel(smoothness, ard_num_dims=2))
        self.double()
        self.kernel.base_kernel.lengthscale = torch.tensor(KERNEL.lengthscales)
        self.kernel.outputscale, self.likelihood.noise = KERNEL.variance, KERNEL.noise

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.kernel(x))


@pytest.mark.parametrize("smoothness", [0.5, 1.5, 2.5])
def test_the_exact_posterior_equals_gpytorchs(smoothness):
    kernel = Kernel(KERNEL.lengthscales, KERNEL.variance, KERNEL.noise, smoothness)
    means, variances = exact_posterior(kernel, X, Y)[0].moments(NEW)
    reference = Reference(smoothness).eval()
    with torch.no_grad():
        expected = reference.likelihood(reference(torch.tensor(NEW)))
    np.testing.assert_allclose(means[:, 0], expected.mean, atol=1e-6)
    np.testing.assert_allclose(variances, expected.variance, atol=1e-6)


def test_the_evidences_gradient_equals_finite_differences():
    module = gpytorch.kernels.MaternKernel(
        ard_num_dims=2, lengthscale_constraint=Positive(torch.exp, torch.log)
    )
    arguments, logs = (X, np.hstack([Y, Y**2])), np.array([0.1, 0.5, 0.3, -2.0])
    expected = approx_fprime(logs, lambda at: _negative_evidence(module.double(), at, *arguments)[0], 1e-6)
    np.testing.assert_allclose(_negative_evidence(module, logs, *arguments)[1], expected, atol=1e-3)


def test_leave_one_out_moments_equal_refits():
    _, means, variances = exact_posterior(KERNEL, X, Y)
    for row in (0, 17):
        mean, variance = exact_posterior(KERNEL, np.delete(X, row, 0), np.delete(Y, row, 0))[0].moments(
            X[[row]]
        )
        np.testing.assert_allclose([means[row, 0], variances[row]], [mean[0, 0], variance[0]])


def test_the_sparse_posterior_with_every_row_inducing_is_the_exact_one():
    exact, *held_out = exact_posterior(KERNEL, X, Y)
    sparse, *sparse_held_out = sparse_posterior(KERNEL, X, Y, 40, np.random.default_rng(0))
    for actual, expected in zip(
        [*sparse.moments(NEW), *sparse_held_out], [*exact.moments(NEW), *held_out], strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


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
