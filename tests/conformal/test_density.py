import gc

import numpy as np
import pytest
from scipy import special, stats

from bqcp import make_score
from bqcp.conformal import density_score
from bqcp.conformal.outputs import NormalMixture, Outputs, concatenate


def mixture(rows, components, spread=4.0, seed=0):
    rng, shape = np.random.default_rng(seed), (rows, components)
    return NormalMixture(
        rng.random(shape), spread * rng.normal(size=shape), np.exp(rng.normal(-1, 0.7, shape))
    )


class Uniform:
    """Flat on [0, 2], so that the density jumps and ties everywhere."""

    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return self.rows

    def __getitem__(self, rows):
        return type(self)(len(np.arange(self.rows)[rows]))

    def log_prob(self, y):
        return np.where((y >= 0) & (y <= 2), -np.log(2), -np.inf)

    def knots(self):
        return np.tile([0.3, 0.9, 1.4], (self.rows, 1))


def test_a_mixture_agrees_with_scipy():
    density = mixture(5, 3)
    y = density.sample(4000, np.random.default_rng(0))
    parts = stats.norm(density.means[:, None], density.scales[:, None])
    expected = special.logsumexp(parts.logpdf(y[..., None]), b=density.weights[:, None], axis=2)
    np.testing.assert_allclose(density.log_prob(y), expected, atol=1e-12)
    levels = (parts.cdf(y[..., None]) * density.weights[:, None]).sum(axis=2)
    assert stats.kstest(levels.ravel(), "uniform").pvalue > 0.001


def test_overlapping_components_share_knots():
    assert mixture(3, 500, spread=0.1).knots().shape[1] < 200


def test_mixtures_of_any_widths_can_be_joined_and_stored():
    parts = [Outputs(density=mixture(2, 1)), Outputs(density=mixture(3, 4))]
    joined = Outputs.from_state(concatenate(parts).to_state())
    expected = np.vstack([part.density.log_prob(np.ones((len(part), 1))) for part in parts])
    np.testing.assert_allclose(joined.density.log_prob(np.ones((5, 1))), expected)


@pytest.mark.parametrize("knobs", [{}, {"temperature": 0.1, "scale_power": 0.4}])
@pytest.mark.parametrize("components", [1, 2, 6, 40])
def test_intervals_are_exactly_where_the_score_is_within_the_threshold(components, knobs):
    outputs = Outputs(density=mixture(30, components))
    score, rng = make_score("density", **knobs).anchored(outputs), np.random.default_rng(1)
    threshold = np.quantile(score.scores(outputs, outputs.density.sample(1, rng)[:, 0]), 0.8)
    sets = score.sets(outputs, threshold)
    for y in outputs.density.sample(150, rng).T + 0.3 * rng.normal(size=(150, 30)):
        np.testing.assert_array_equal(sets.contains(y), score.scores(outputs, y) <= threshold)
    rows = [row for row, pairs in enumerate(sets) for _ in range(2 * len(pairs))]
    ends = np.array([end for pairs in sets for pair in pairs for end in pair])
    np.testing.assert_allclose(score.scores(outputs[rows], ends), threshold, atol=1e-7)
    assert score.sizes(outputs, [threshold]).mean() == pytest.approx(sets.size.mean(), rel=0.005)


@pytest.mark.parametrize("shift", [0, 1e9])
def test_a_narrow_mode_far_from_the_rest_is_found(shift):
    density = NormalMixture([[0.99, 0.01]], [[shift, shift + 1e6 + 0.123]], [[1, 1e-3]])
    sets = make_score("density").sets(Outputs(density=density), 3.0)
    radii = density.scales[0] * np.sqrt(
        2 * (3 + np.log(density.weights[0] / density.scales[0])) - np.log(2 * np.pi)
    )
    np.testing.assert_allclose(np.array(sets[0]) - density.means.T, radii[:, None] * [-1, 1], atol=1e-6)
    assert sets.contains([shift + 1e6 + 0.123]) and not sets.contains([shift + 500])


def test_the_tip_of_a_mode_and_the_bottom_of_a_dip_are_found_between_knots():
    outputs, score = (
        Outputs(density=NormalMixture([[0.6, 0.4]], [[0.13, 3.4]], [[1, 0.9]])),
        make_score("density"),
    )
    grid = np.linspace(0, 4, 40_001)
    scores = -outputs.density.log_prob(grid[None])[0]
    tip, dip = scores[grid > 2.5].min(), scores[grid < 3].max()
    counts = [len(score.sets(outputs, t)[0]) for t in (tip - 1e-6, tip + 1e-6, dip - 1e-6, dip + 1e-6)]
    assert counts == [1, 2, 2, 1]


def test_root_finding_agrees_with_the_closed_form_far_past_the_knots():
    one = mixture(10, 1)
    twice = NormalMixture(np.ones(2), np.tile(one.means, 2), one.scales)
    score = make_score("density", temperature=0.5, scale_power=0.7)
    for threshold in (-np.inf, 0.5, 4, 1e5, np.inf):
        exact, found = (score.sets(Outputs(density=density), threshold) for density in (one, twice))
        np.testing.assert_allclose(found.hull(), exact.hull(), rtol=1e-7, atol=1e-7)
        np.testing.assert_allclose(
            score.sizes(Outputs(density=twice), [threshold])[:, 0], exact.size, rtol=1e-5
        )


def test_a_flat_density_at_the_threshold_gives_its_whole_support():
    sets = make_score("density").sets(Outputs(density=Uniform(2)), np.log(2))
    np.testing.assert_allclose(sets.hull(), [[0, 2], [0, 2]], atol=1e-8)


@pytest.mark.parametrize("power", [0, 0.5, 1])
def test_at_low_temperature_width_follows_the_scale_to_its_power(power):
    outputs = Outputs(prediction=np.zeros(2), scale=np.array([1.0, 4.0]))
    size = make_score("density", temperature=1e-9, scale_power=power).sets(outputs, 3.0).size
    assert size[1] / size[0] == pytest.approx(4**power)


def test_the_search_evaluates_a_density_once_and_frees_it_with_the_density(monkeypatch):
    outputs, score = Outputs(density=mixture(20, 3)), make_score("density")
    before, key = score.sizes(outputs, [2.0]), id(outputs.density)
    monkeypatch.setattr(NormalMixture, "log_prob", None)
    assert (score.set_params(temperature=0.5).sizes(outputs, [2.0]) != before).any()
    del outputs
    gc.collect()
    assert key not in density_score._profiles


def test_a_density_with_a_pole_at_the_edge_of_its_support():
    class Gamma(Uniform):
        def log_prob(self, y):
            return stats.gamma.logpdf(y, 0.5)

        def knots(self):
            return np.tile([0, 0.1, 1], (self.rows, 1))

    sets = make_score("density").sets(Outputs(density=Gamma(1)), -stats.gamma.logpdf(1.7, 0.5))
    np.testing.assert_allclose(sets.hull(), [[0, 1.7]], atol=1e-8)


@pytest.mark.parametrize("components", [1, 3])
@pytest.mark.parametrize("unit", [1e-40, 1e-200])
def test_tiny_targets_get_the_same_sets_in_their_own_unit(unit, components):
    rng, score = np.random.default_rng(0), make_score("density")
    means, scales = rng.normal(size=(50, components)), rng.uniform(0.5, 2, (50, components))
    y, found = rng.normal(size=50), []
    for factor in (1, unit):
        mixture = NormalMixture(np.ones((1, components)), factor * means, factor * scales)
        outputs = Outputs(mixture.mean(), density=mixture)
        sets = score.sets(outputs, np.quantile(score.scores(outputs, factor * y), 0.9))
        found.append(np.array([sets.size, mixture.std()]) / factor)
    np.testing.assert_allclose(*found, rtol=1e-6)
