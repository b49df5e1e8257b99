import numpy as np
import pytest
import torch

from bqcp import Empirical, Gaussian, GaussianMixture, Indices, Real, Uniform
from bqcp.quadrature.integrated import IntegratedGP, JointKernel
from bqcp.quadrature.kernels import default_theta_kernel
from bqcp.quadrature.measures import as_measure
from bqcp.search.acquisition import IntegratedModel
from bqcp.search.outcomes import project_to_region
from bqcp.search.problem import Problem
from bqcp.search.study import ProblemStudy

COV = np.array([[2.0, 0.9], [0.9, 1.0]])
DRAWS = np.random.default_rng(0).normal(size=(40, 2))


def product_rule(points, weights):
    return np.stack(np.meshgrid(points, points), -1).reshape(-1, 2), np.outer(weights, weights).ravel()


def normal_rule(mean, cov):
    points, weights = product_rule(*np.polynomial.hermite_e.hermegauss(20))
    return mean + points @ np.linalg.cholesky(cov).T, weights / weights.sum()


def mixture_rule():
    (left, weights), (right, _) = normal_rule([-1, 0], COV), normal_rule([2, 1], np.eye(2))
    return np.vstack([left, right]), np.concatenate([0.3 * weights, 0.7 * weights])


def box_rule():
    points, weights = product_rule(*np.polynomial.legendre.leggauss(20))
    return (points + 1) / 2 * [1, 4], weights / 4


RULES = {
    "gaussian": (Gaussian([1, -1], COV), normal_rule([1, -1], COV)),
    "mixture": (GaussianMixture([0.3, 0.7], [[-1, 0], [2, 1]], [COV, np.eye(2)]), mixture_rule()),
    "box": (Uniform([0, 0], [1, 4]), box_rule()),
    "draws": (Empirical(DRAWS, np.arange(1, 41)), (DRAWS, np.arange(1, 41) / 820)),
    "folds": (Indices(5), (np.arange(5.0)[:, None], np.full(5, 0.2))),
}
RULES = {name: (as_measure(measure), rule) for name, (measure, rule) in RULES.items()}


def surrogate_under(measure, pending=0):
    nodes = measure.nodes(20 + pending, seed=0)
    x = torch.from_numpy(np.random.default_rng(1).random((20 + pending, 2)))
    y = (torch.sin(3 * x[:, 0] + nodes[:, 0]) + x[:, 1] * nodes[:, -1])[:20]
    kernel = JointKernel(default_theta_kernel(measure), np.arange(2))
    return IntegratedGP(kernel, nodes, x, y)


def dense_posterior(surrogate, nodes, x):
    """The textbook formula, through GPyTorch's own evaluation of the kernel."""
    kernel, rows, points = (
        surrogate.kernel,
        torch.cat([surrogate.x, surrogate.nodes], 1),
        torch.cat([x, nodes], 1),
    )
    solved = torch.linalg.solve(kernel.with_noise(kernel(rows).to_dense()), kernel(rows, points).to_dense())
    return surrogate.y @ solved, kernel(points).to_dense() - kernel(points, rows).to_dense() @ solved


@pytest.mark.parametrize("name", RULES)
def test_the_closed_form_equals_numerical_integration_of_the_posterior(name):
    measure, (thetas, weights) = RULES[name]
    surrogate, weights = surrogate_under(measure), torch.from_numpy(weights)
    nodes, x = measure.nodes_at(torch.from_numpy(thetas)), torch.tensor([[0.2, 0.7], [0.4, 0.5]]).double()
    mean, covariance = dense_posterior(surrogate, nodes.repeat(2, 1), x.repeat_interleave(len(nodes), 0))
    rule = torch.block_diag(weights, weights)
    expected = rule @ covariance @ rule.T
    if measure.count is None:
        # A rule with finitely many nodes sees the kernel's white part, which has no area under a density.
        _, b, c, _ = surrogate.kernel.variances()
        white = surrogate.kernel.theta.shares[3] * weights.square().sum()
        expected -= white * (b * surrogate.kernel.knobs(x, x) + c)
    closed_mean, closed_covariance = surrogate.integrated(x)
    np.testing.assert_allclose(closed_mean, rule @ mean, atol=1e-7)
    np.testing.assert_allclose(closed_covariance, expected, atol=1e-8)


def test_the_predicted_reduction_is_the_one_that_a_trial_brings():
    measure = RULES["gaussian"][0]
    before, after = surrogate_under(measure), surrogate_under(measure, pending=1)
    x = after.x[-1:]
    (mean, variance), (mean_after, variance_after) = before.integrated(x), after.integrated(x)
    assert before.reduction(x, after.nodes[-1:]).item() == pytest.approx(
        1 - (variance_after / variance).item()
    )
    assert mean_after.item() == pytest.approx(mean.item())


def test_fitting_reaches_a_stationary_point_of_the_log_posterior():
    surrogate = surrogate_under(RULES["gaussian"][0])
    kernel, rows = surrogate.kernel, torch.cat([surrogate.x, surrogate.nodes], 1)

    def steepness():
        kernel.requires_grad_(True)
        covariance = kernel.with_noise(kernel.forward(rows, rows))
        density = torch.distributions.MultivariateNormal(0 * surrogate.y, covariance).log_prob(surrogate.y)
        density += sum(
            prior.log_prob(get(module)).sum() for _, module, prior, get, _ in kernel.named_priors()
        )
        return torch.cat(torch.autograd.grad(density, list(kernel.parameters()))).norm()

    before = steepness()
    kernel.fit(surrogate.nodes, surrogate.x, surrogate.y, iterations=100)
    kernel.requires_grad_(True)
    assert steepness() < 0.01 * before


@pytest.mark.parametrize(("signal", "passes"), [(1, True), (0, False)])
def test_the_leave_one_out_check_tells_a_smooth_effect_of_theta_from_noise(signal, passes):
    measure, rng = RULES["gaussian"][0], np.random.default_rng(0)
    nodes, x = measure.nodes(40, seed=0), torch.from_numpy(rng.random((40, 1)))
    y = x[:, 0] + signal * torch.sin(nodes[:, 0]) + (1 - signal) * torch.from_numpy(rng.normal(size=40))
    kernel = JointKernel(default_theta_kernel(measure), np.arange(1))
    kernel.fit(nodes, x, y, iterations=30)
    assert IntegratedGP(kernel, nodes, x, y).understands_theta() is passes


@pytest.fixture(scope="module", params=["mean", "worst"])
def model(request):
    study = ProblemStudy(
        Problem({"x": Real(0, 1)}, Gaussian([0, 0], COV), max_risk=[0.5, 0.6], constraint=request.param)
    )
    study.optimize(lambda t, p: (1 + p["x"] + t[0] ** 2, [0.01 * t[0] + np.cos(3 * p["x"]), p["x"] ** 2]), 5)
    return IntegratedModel(study.surrogate())


def test_a_posterior_is_the_same_alone_and_in_a_batch_and_is_that_of_the_integrals(model):
    X = torch.from_numpy(np.random.default_rng(0).random((4, 1, 2)))
    batch, alone = model.posterior(X), model.posterior(X[2])
    np.testing.assert_allclose(batch.mean[2], alone.mean, atol=1e-10)
    np.testing.assert_allclose(batch.variance[2], alone.variance, atol=1e-10)
    mean, covariance = model.outcomes[1].moments(X[:, 0])
    np.testing.assert_allclose(batch.mean[:, 0, 1], mean - model.outcomes[1].transform(0.5), atol=1e-10)
    np.testing.assert_allclose(batch.variance[:, 0, 1], covariance.diagonal(), atol=1e-10)


@pytest.mark.filterwarnings("error")
def test_a_variance_that_rounds_to_nothing_warns_nobody(model, monkeypatch):
    X = torch.zeros(3, 1, 2, dtype=torch.float64)
    variances = torch.tensor([-1e-6, 0, 1e-11], dtype=torch.float64).view(3, 1, 1)
    monkeypatch.setattr(model.outcomes[0], "moments", lambda X: (X[..., 0], variances))
    np.testing.assert_allclose(model.posterior(X).variance[..., 0], 1e-10)


def test_the_region_of_a_mixture_is_the_union_of_its_components_ellipsoids():
    measure = as_measure(GaussianMixture([0.5, 0.5], [[-10.0], [10.0]], [1.0, 4.0]))
    nodes = measure.nodes_at(torch.tensor([[-30.0], [-9.0], [-5.0], [30.0]], dtype=torch.float64))
    np.testing.assert_allclose(
        measure.thetas(project_to_region(measure, nodes))[:, 0], [-11.96, -9, -8.04, 13.92], atol=1e-3
    )
