"""Every closed form against numerical integration, and against Emukit where it has the pair."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from emukit.quadrature import kernels as emukit
from emukit.quadrature.measures import GaussianMeasure, LebesgueMeasure
from scipy.integrate import quad
from scipy.stats import norm

from bqcp import Empirical, Gaussian, GaussianMixture, Indices, Uniform
from bqcp.quadrature.kernels import informative_columns, theta_kernel
from bqcp.quadrature.laws import HALF_WIDTH, Box, Normal
from bqcp.quadrature.stationary import RBF, Stationary
from bqcp.quadrature.trends import trends

SMOOTHNESS = [RBF, 2.5, 1.5, 0.5]
RNG = np.random.default_rng(0)
MEASURES = {
    "gaussian": Gaussian([1, -2], [[2, 0.9], [0.9, 1]]),
    "mixture": GaussianMixture([1, 3], [[0, 0], [3, 1]], [[[1, 0.5], [0.5, 1]], [[0.2, 0], [0, 2]]]),
    "box": Uniform([0, -1], [1, 5]),
    "draws": Empirical(RNG.gamma(2, size=(60, 2)), RNG.random(60)),
}


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def near(expected, **tolerance):
    return pytest.approx(np.asarray(expected).tolist(), **tolerance)


def rule(measure, count, seed):
    """Nodes and weights that integrate without any closed form."""
    if measure._count:
        return measure._law.points, measure._law.weights
    return measure._nodes(count, seed), torch.full((count,), 1 / count, dtype=torch.float64)


@pytest.mark.parametrize("stretch", [[0.7, 1.6], [[0.9], [-0.6]]], ids=["axes", "direction"])
@pytest.mark.parametrize("smoothness", SMOOTHNESS)
@pytest.mark.parametrize("name", MEASURES)
def test_kernel_mean_and_variance_equal_numerical_integrals(name, smoothness, stretch):
    measure, kernel = MEASURES[name], Stationary(smoothness, tensor(stretch))
    nodes, (points, weights) = measure._nodes(5, 1), rule(measure, 2**14, 2)
    assert measure._law.mean(kernel, nodes) == near(kernel(nodes, points) @ weights, abs=3e-4)
    points, weights = rule(measure, 2**12, 3)
    assert measure._law.variance(kernel) == near(measure._law.mean(kernel, points) @ weights, abs=4e-4)


@pytest.mark.parametrize("stretch", [0.02, 1.0, 15.0])
@pytest.mark.parametrize("smoothness", SMOOTHNESS)
def test_kernel_mean_under_a_gaussian_has_nine_digits(smoothness, stretch):
    kernel, node = Stationary(smoothness, tensor([stretch])), tensor([[0.8]])

    def integrand(t):
        return float(kernel(node, tensor([[t]]))) * np.exp(-t * t / 2) / np.sqrt(2 * np.pi)

    expected = quad(integrand, -9, 9, points=[0.5, 0.8, 1.1], epsabs=1e-12, epsrel=1e-12)[0]
    assert float(Normal(1).mean(kernel, node)) == near(expected, abs=1e-9)


@pytest.mark.parametrize("smoothness", SMOOTHNESS[1:])
def test_product_matern_under_a_gaussian_equals_its_numerical_integral(smoothness):
    kernel, measure = Stationary(smoothness, tensor([0.7, 1.6]), product=True), MEASURES["gaussian"]
    nodes, points = measure._nodes(5, 1), measure._nodes(2**13, 2)
    assert Normal(2).mean(kernel, nodes) == near(kernel(nodes, points).mean(1), abs=3e-4)
    assert Normal(2).variance(kernel) == near(Normal(2).mean(kernel, points).mean(), abs=3e-4)


@pytest.mark.parametrize(
    ("smoothness", "law", "theirs"),
    [
        (RBF, Normal(2), emukit.QuadratureRBFGaussianMeasure),
        (RBF, Box(2), emukit.QuadratureRBFLebesgueMeasure),
        (2.5, Box(2), emukit.QuadratureProductMatern52LebesgueMeasure),
        (1.5, Box(2), emukit.QuadratureProductMatern32LebesgueMeasure),
        (0.5, Box(2), emukit.QuadratureProductMatern12LebesgueMeasure),
    ],
)
def test_closed_forms_equal_emukits(smoothness, law, theirs):
    lengthscales, nodes = np.array([0.6, 2.0]), np.random.default_rng(1).uniform(-1.7, 1.7, (6, 2))
    box = LebesgueMeasure.from_bounds([(-HALF_WIDTH, HALF_WIDTH)] * 2, normalized=True)
    measure = box if isinstance(law, Box) else GaussianMeasure(np.zeros(2), 1.0)
    peer = theirs(SimpleNamespace(lengthscales=lengthscales, variance=1.0, nu=smoothness), measure)
    kernel = Stationary(smoothness, tensor(1 / lengthscales), product=True)
    assert law.mean(kernel, tensor(nodes)).numpy() == near(peer.qK(nodes)[0], abs=1e-9)
    assert float(law.variance(kernel)) == near(peer.qKq(), abs=1e-9)


def test_matern_under_a_mixture_of_points_is_a_finite_sum():
    law = GaussianMixture([1, 3], [0, 1], [0, 0])._law
    kernel = Stationary(0.5, tensor([0.5]))
    assert law.variance(kernel) == near(law.weights @ kernel(law.means, law.means) @ law.weights)


@pytest.mark.parametrize("name", MEASURES)
def test_trends_are_kernels_that_integrate_to_zero(name):
    measure = MEASURES[name]
    nodes, (points, weights) = measure._nodes(12, 1), rule(measure, 2**14, 2)
    if name == "gaussian":  # High polynomials need a rule that reaches the tails.
        line, masses = map(tensor, np.polynomial.hermite_e.hermegauss(120))
        points, weights = (
            torch.cartesian_prod(line, line),
            torch.outer(masses, masses).flatten() / (2 * np.pi),
        )
    assert (trends(measure._law, nodes, points) @ weights).abs().max() < 0.01
    assert torch.linalg.eigvalsh(trends(measure._law, nodes, nodes)).min() > -1e-9


@pytest.mark.parametrize(
    "measure",
    [*MEASURES.values(), Indices(4, weights=[1, 2, 0, 5]), Empirical(RNG.normal(size=(2_000, 3)))],
    ids=repr,
)
def test_theta_kernel_integrates_as_it_says_and_pickles(measure):
    kernel, nodes = pickle.loads(pickle.dumps(theta_kernel(measure))), measure._nodes(5, 1)
    points, weights = rule(measure, 2**12, 2)
    with torch.no_grad():
        assert kernel.mean(nodes) == near(kernel.forward(nodes, points) @ weights, abs=5e-3)
        assert kernel.variance() == near(kernel.mean(points) @ weights, abs=2e-3)
        assert kernel.forward(points, points, diag=True) @ weights == near(1, abs=0.1)


@pytest.mark.parametrize("name", MEASURES)
def test_theta_kernel_variance_has_the_right_gradient(name):
    kernel = theta_kernel(MEASURES[name])
    kernel.variance().backward()
    with torch.no_grad():
        before = kernel.variance()
        kernel.log_lengthscale[0] += 1e-6
        assert (kernel.variance() - before) / 1e-6 == near(kernel.log_lengthscale.grad[0], rel=1e-4)


def test_theta_kernel_finds_two_coordinates_among_hundreds():
    measure = Gaussian(np.zeros(300), 1)
    nodes = measure._nodes(64, 0)
    assert theta_kernel(measure, nodes, 2 * nodes[:, 17] + nodes[:, 250] ** 2).columns.tolist() == [17, 250]


def test_pure_noise_seldom_yields_a_coordinate():
    rng = np.random.default_rng(0)
    found = [
        len(informative_columns(tensor(rng.normal(size=(40, 100))), tensor(rng.normal(size=40))))
        for _ in range(200)
    ]
    assert np.mean(np.array(found) > 0) < 0.05 + norm.ppf(0.999) * np.sqrt(0.05 * 0.95 / 200)
