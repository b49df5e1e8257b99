import pickle

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.distributions import transforms
from scipy import stats

import bqcp

X = np.array([[0.6], [1.0], [1.7]])
A = np.array([0.8, 1.1, 2.0, 2.5])
GRID = np.linspace(-30, 60, 90_001) + 1e-4


def two_modes(m):
    choice = dist.Categorical(torch.tensor([0.3, 0.7], dtype=m.dtype))
    return dist.MixtureSameFamily(choice, dist.Normal(torch.stack([m, m + 20], dim=-1), 0.5))


def shifted(m):
    return dist.TransformedDistribution(dist.Exponential(m), [transforms.AffineTransform(m, -2.0)])


def logged(m):
    return dist.TransformedDistribution(dist.Gamma(m, 1.0), [transforms.ExpTransform().inv])


def moved_modes(m):
    return dist.TransformedDistribution(two_modes(m), [transforms.AffineTransform(m, 0.5)])


def two_modes_pdf(y, m):
    return 0.3 * stats.norm.pdf(y, m, 0.5) + 0.7 * stats.norm.pdf(y, m + 20, 0.5)


FAMILIES = {
    "student": (lambda m: dist.StudentT(3.0, m, 0.5), lambda y, m: stats.t.pdf(y, 3, m, 0.5)),
    "cauchy": (lambda m: dist.Cauchy(m, 0.125), lambda y, m: stats.cauchy.pdf(y, m, 0.125)),
    "laplace": (lambda m: dist.Laplace(m, 0.25), lambda y, m: stats.laplace.pdf(y, m, 0.25)),
    "gumbel": (lambda m: dist.Gumbel(m, 1.0), lambda y, m: stats.gumbel_r.pdf(y, m)),
    "lognormal": (
        lambda m: dist.LogNormal(m / 4, 1.0),
        lambda y, m: stats.lognorm.pdf(y, 1, 0, np.exp(m / 4)),
    ),
    "gamma": (lambda m: dist.Gamma(2 * m + 1, 2.0), lambda y, m: stats.gamma.pdf(y, 2 * m + 1, 0, 0.5)),
    "beta": (lambda m: dist.Beta(m + 1, 2.0), lambda y, m: stats.beta.pdf(y, m + 1, 2)),
    "weibull": (lambda m: dist.Weibull(m, 2.0), lambda y, m: stats.weibull_min.pdf(y, 2, 0, m)),
    "halfnormal": (dist.HalfNormal, lambda y, m: stats.halfnorm.pdf(y, 0, m)),
    "shifted": (shifted, lambda y, m: stats.expon.pdf(m - y, 0, 2 / m)),
    "logged": (logged, lambda y, m: stats.loggamma.pdf(y, m)),
    "mixture": (two_modes, two_modes_pdf),
    "moved mixture": (moved_modes, lambda y, m: 2 * two_modes_pdf(2 * (y - m), m)),
}


class Model:
    def __init__(self, likelihood):
        self.likelihood = likelihood

    def __call__(self, X, y=None):
        a = pyro.sample("a", dist.LogNormal(0.0, 1.0))
        with pyro.plate("rows", len(X)):
            pyro.sample("obs", self.likelihood(a * X[:, 0]), obs=y)


@pytest.mark.parametrize("name", FAMILIES)
def test_densities_samples_and_sets_agree_with_scipy_on_a_fine_grid(name):
    likelihood, pdf = FAMILIES[name]
    posterior = bqcp.PyroPosterior(Model(likelihood), {"a": A})
    outputs = posterior.predict_outputs(X)
    by_draw = pdf(GRID, (A[:, None] * X[:, 0])[:, :, None])
    expected, some = by_draw.mean(axis=0), GRID[None, ::90]
    np.testing.assert_allclose(np.exp(outputs.density.log_prob(some)), expected[:, ::90], atol=1e-9)
    np.testing.assert_allclose(
        np.exp(posterior.likelihoods(X).log_prob(some)), by_draw[:, :, ::90], atol=1e-9
    )
    assert np.isfinite(outputs.prediction).all() and (outputs.scale > 0).all()

    inside = expected >= 0.04
    sets = bqcp.make_score("density").sets(outputs, -np.log(0.04))
    np.testing.assert_allclose(sets.size, inside.sum(axis=1) * 1e-3, atol=6e-3)

    state = torch.get_rng_state()
    samples = outputs.density.sample(2_000, np.random.default_rng(0))
    assert torch.equal(state, torch.get_rng_state())
    hits = (outputs.density.log_prob(samples) >= np.log(0.04)).mean(axis=1)
    np.testing.assert_allclose(hits, (expected * inside).sum(axis=1) * 1e-3, atol=4 * np.sqrt(0.25 / 2_000))


@pytest.mark.parametrize(
    ("likelihood", "bound", "side"),
    [
        (dist.HalfCauchy, 0.0, 0),
        (lambda m: dist.Pareto(torch.full_like(m, 1.3), m / 2), 1.3, 0),
        (
            lambda m: dist.TransformedDistribution(dist.HalfCauchy(m), [transforms.AffineTransform(5, -1)]),
            5,
            1,
        ),
    ],
)
def test_a_set_ends_at_the_bound_of_a_heavy_tailed_likelihood(likelihood, bound, side):
    outputs = bqcp.PyroPosterior(Model(likelihood), {"a": A}).predict_outputs(X)
    score = bqcp.make_score("density")
    sets = score.sets(outputs, 6.0)
    np.testing.assert_allclose(sets.hull()[:, side], bound, atol=1e-7)
    np.testing.assert_allclose(score.sizes(outputs, [6.0])[:, 0], sets.size, rtol=0.3)


def far_spike(m):
    choice = dist.Categorical(torch.tensor([0.99, 0.01], dtype=m.dtype))
    scales = torch.tensor([1.0, 1e-5], dtype=m.dtype)
    return dist.MixtureSameFamily(choice, dist.StudentT(5.0, torch.stack([m, 0 * m + 1e4], dim=-1), scales))


def test_a_narrow_mode_far_from_the_rest_is_found_alone_or_in_a_batch():
    posterior = pickle.loads(pickle.dumps(bqcp.PyroPosterior(Model(far_spike), {"a": A})))
    rng = np.random.default_rng(0)
    rows = rng.uniform(0.5, 1, (200, 1))
    y = posterior.predict_outputs(rows).density.sample(1, rng)[:, 0]
    predictor = bqcp.ConformalRegressor(posterior).conformalize(rows, y)
    sets = predictor.predict_set(X)
    for row in range(3):
        low, high = sets[row][-1]
        assert 1e4 - 1e-3 < low < 1e4 < high < 1e4 + 1e-3
        np.testing.assert_allclose(predictor.predict_set(X[[row]])[0], sets[row], rtol=1e-8)
    assert sets.contains(np.full(3, 1e4)).all() and not sets.contains(np.full(3, 5e3)).any()


def test_hundreds_of_similar_draws_share_their_knots():
    draws = {"a": np.random.default_rng(0).normal(2, 0.1, 256)}
    for name in ("student", "gamma", "lognormal"):
        density = bqcp.PyroPosterior(Model(FAMILIES[name][0]), draws).predict_outputs(X).density
        assert density.knots().shape[1] < 100


def test_a_likelihood_that_ties_rows_together_is_refused():
    def model(X, y=None):
        a = pyro.sample("a", dist.LogNormal(0.0, 1.0))
        pyro.sample("obs", dist.MultivariateNormal(X[:, 0], a * torch.eye(len(X), dtype=X.dtype)), obs=y)

    with pytest.raises(ValueError, match=r"^a MultivariateNormal .* each row on its own"):
        bqcp.PyroPosterior(model, {"a": A}).predict_outputs(X)


class Tempered(dist.Laplace):
    """It has a tensor argument and a plain one, and lists neither in arg_constraints."""

    def __init__(self, loc, scale, shift=0.0, wide=False, validate_args=None):
        super().__init__(loc, scale, validate_args)
        self.shift, self.wide = shift, wide

    def log_prob(self, value):
        return dist.Laplace(self.loc + self.shift, self.scale * (1 + self.wide)).log_prob(value)


class Secretive(Tempered):
    def __init__(self, loc, scale, offset=0.0, validate_args=None):
        super().__init__(loc, scale, offset, validate_args=validate_args)


class NoisyLabels(dist.Bernoulli):
    def log_prob(self, value):
        return (0.8 * super().log_prob(value).exp() + 0.1).log()


def unplated(likelihood):
    def model(X, y=None):
        pyro.sample("obs", likelihood(pyro.sample("a", dist.LogNormal(0.0, 1.0)) * X[:, 0]), obs=y)

    return bqcp.PyroPosterior(model, {"a": A[:1]})


@pytest.mark.parametrize(
    "likelihood",
    [
        lambda m: dist.Stable(1.5 + 0 * m, 0.8, 1.0, m, coords="S"),
        lambda m: dist.Stable(1.5 + 0 * m, 0.8, 1.0, m),
        lambda m: Tempered(m, 1.0, shift=m / 2, wide=True),
        lambda m: dist.AsymmetricLaplace(m, 1.0, 0.5),
        lambda m: dist.SoftLaplace(m, 1.0),
        lambda m: dist.SkewLogistic(m, 1.0, 2.0),
        lambda m: dist.InverseGamma(m + 2, 1.0),
        lambda m: dist.Chi2(m + 2),
        lambda m: dist.Kumaraswamy(m + 1, 2.0),
        lambda m: dist.Uniform(-m, m + 1),
    ],
)
def test_a_rebuilt_likelihood_has_the_density_that_pyro_gives_it(likelihood):
    y = np.array([[0.1, 0.45, 0.9]])
    expected = likelihood(torch.tensor(A[0] * X)).log_prob(torch.tensor(y))
    np.testing.assert_allclose(unplated(likelihood).predict_outputs(X).density.log_prob(y), expected, 1e-6)


@pytest.mark.parametrize(
    ("likelihood", "message"),
    [
        (lambda m: dist.ZeroInflatedDistribution(dist.LogNormal(m, 1.0), gate=m / 9), "single value"),
        (lambda m: dist.ZeroInflatedDistribution(dist.Poisson(m), gate=m / 9), "ZeroInflatedPoisson"),
        (dist.Delta, "single value"),
        (lambda m: dist.RelaxedBernoulli(m, logits=m), "icdf"),
        (lambda m: Secretive(m, 1.0, offset=2.0), "density changes"),
        (lambda m: NoisyLabels(logits=m), "density changes"),
    ],
)
def test_a_likelihood_that_cannot_be_rebuilt_is_refused(likelihood, message):
    with pytest.raises(ValueError, match=message):
        unplated(likelihood).predict_outputs(X)


@pytest.mark.parametrize(
    "likelihood", [dist.Bernoulli, lambda p: dist.Categorical(torch.stack([1 - p, p], dim=-1))]
)
def test_tiny_class_probabilities_are_not_clipped(likelihood):
    outputs = bqcp.PyroPosterior(Model(lambda m: likelihood(m * 1e-30)), {"a": A}).predict_outputs(X)
    np.testing.assert_allclose(outputs.probabilities[:, 1], A.mean() * X[:, 0] * 1e-30)
