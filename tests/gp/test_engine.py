"""The engine against GPyTorch's own exact GP, and against textbook formulas."""

import pickle

import gpytorch
import numpy as np
import pytest
import torch

from bqcp.gp.fitting import fit
from bqcp.gp.kernels import (
    RBF,
    ARDKernel,
    Hyperparameters,
    RegressionKernel,
    StationaryKernel,
    kernel_matrix,
    normal_prior,
)
from bqcp.gp.posterior import DiffusePosterior, ExactGP, ExactPosterior

X = torch.from_numpy(np.random.default_rng(0).normal(size=(40, 2)))
Y = torch.stack([X[:, 0].sin(), X[:, 0].cos()], 1) + 0.05 * X.flip(0)


def regression_kernel(smoothness=2.5):
    stationary = ARDKernel(smoothness, normal_prior([0.0, 0.5], 1.0, shared_std=1.0))
    return RegressionKernel(stationary, normal_prior([0.3, -3.0], [2.0, 3.0]))


class Reference(gpytorch.models.ExactGP):
    def __init__(self, smoothness):
        super().__init__(X[:30], Y[:30, 0], gpytorch.likelihoods.GaussianLikelihood())
        kernels = gpytorch.kernels
        base = kernels.RBFKernel if smoothness == RBF else kernels.MaternKernel
        self.kernel = kernels.ScaleKernel(base(nu=smoothness, ard_num_dims=2))
        self.double()
        self.kernel.base_kernel.lengthscale = torch.tensor([0.0, 0.5]).exp()
        self.kernel.outputscale, self.likelihood.noise = np.exp(0.3), np.exp(-3.0)

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(0 * x[:, 0], self.kernel(x))


@pytest.mark.parametrize("smoothness", [RBF, 2.5, 1.5, 0.5])
def test_predictions_equal_gpytorchs(smoothness):
    mean, variance = ExactGP(regression_kernel(smoothness), X[:30], Y[:30]).predict(X[30:])
    expected = Reference(smoothness).eval()(X[30:])
    np.testing.assert_allclose(mean[:, 0], expected.mean.detach(), atol=1e-5)
    np.testing.assert_allclose(variance, expected.variance.detach(), atol=1e-5)


def test_leave_one_out_equals_refitting_without_the_row():
    kernel = regression_kernel()
    errors, variances = ExactGP(kernel, X, Y).posterior.leave_one_out()
    mean, variance = ExactGP(kernel, X[1:], Y[1:]).predict(X[:1])
    np.testing.assert_allclose(errors[0], Y[0] - mean[0])
    np.testing.assert_allclose(variances[0], variance[0] + kernel.noise)


def test_a_diffuse_constant_is_the_limit_of_a_wide_prior():
    kernel, y, wide = regression_kernel(), Y[:30, 0] + 5, 1e6
    gram, cross, prior = kernel.gram(X[:30]), kernel.forward(X[30:], X[:30]), kernel.forward(X[30:], X[30:])
    diffuse, limit = DiffusePosterior(gram, y), ExactPosterior(gram + wide, y)
    expected = limit.covariance(prior + wide, cross + wide)
    np.testing.assert_allclose(diffuse.mean(cross), limit.mean(cross + wide), atol=1e-5)
    np.testing.assert_allclose(diffuse.target_weights(cross[0]) @ y, diffuse.mean(cross[0]))
    np.testing.assert_allclose(diffuse.covariance(prior, cross), expected, atol=1e-5)
    np.testing.assert_allclose(diffuse.variance(prior.diagonal(), cross), expected.diagonal(), atol=1e-5)
    np.testing.assert_allclose(diffuse.leave_one_out()[0], limit.leave_one_out()[0], atol=1e-5)


def test_fitting_reaches_a_stationary_point_of_the_log_posterior():
    kernel = regression_kernel()
    hyperparameters = Hyperparameters(kernel)

    def log_posterior(z):
        hyperparameters.set_standardized(z)
        return ExactPosterior(kernel.gram(X), Y).log_marginal_likelihood() - 0.5 * float(z @ z)

    fit(kernel, [(X, Y)], iterations=100, tolerance=1e-12)
    mode = hyperparameters.get_standardized()
    slopes = [
        (log_posterior(mode + h) - log_posterior(mode - h)) / 2e-5 for h in 1e-5 * torch.eye(4).double()
    ]
    assert np.abs(slopes).max() < 0.01 and mode.norm() > 1


def test_hyperparameters_survive_a_list_and_a_pickle():
    kernel = regression_kernel()
    Hyperparameters(kernel).set([0.1, -2.0, 0.3, 0.4])
    assert Hyperparameters(pickle.loads(pickle.dumps(kernel))).get().tolist() == [0.1, -2.0, 0.3, 0.4]


def test_columns_can_share_a_lengthscale():
    kernel = ARDKernel(1.5, normal_prior(np.log([2, 4]), 1.0), torch.tensor([0, 1, 0]))
    assert kernel.scaling.tolist() == pytest.approx([0.5, 0.25, 0.5])


def test_a_product_of_rbfs_is_an_rbf_and_blocks_change_nothing():
    x, scaling = X.repeat(20, 1), X.new_tensor([0.5, 2.0])
    product = kernel_matrix(StationaryKernel(RBF, scaling, product=True), x, x)
    np.testing.assert_allclose(product, StationaryKernel(RBF, scaling).forward(x, x), atol=1e-12)
