from fractions import Fraction
from math import prod

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from bqcp import conformal_threshold, loss_posterior, risk_threshold
from bqcp.conformal.risk import RISK_METHODS, RiskRule
from experiments.risk_control import exact_binomial


@given(st.sets(st.integers(0, 999), min_size=2, max_size=25), st.integers(1, 999))
def test_the_posterior_equals_the_spline_formula_in_exact_arithmetic(thousandths, risk):
    values, x = [Fraction(v, 1000) for v in (*thousandths, 1000)], Fraction(risk, 1000)
    above = sum((v - x) ** len(thousandths) / prod(v - w for w in values if w != v) for v in values if v > x)
    posterior = loss_posterior(np.array(list(thousandths)) / 1000)
    assert posterior.cdf(risk / 1000) == pytest.approx(1 - float(above), abs=1e-7)


@pytest.mark.parametrize("levels", [[0, 0.5, 2], [0.2, 0.201, 0.202], np.linspace(0, 2, 500)])
@pytest.mark.parametrize("n", [4, 300])
def test_the_posterior_agrees_with_dirichlet_draws(levels, n):
    rng = np.random.default_rng(0)
    losses = rng.choice(levels, n)
    draws = rng.dirichlet(np.ones(n + 1), 10_000) @ np.append(losses, 2)
    posterior, chances = loss_posterior(losses, max_loss=2), np.array([0.05, 0.5, 0.95])
    error = np.sqrt(chances * (1 - chances) / len(draws))
    assert (np.abs(posterior.cdf(np.quantile(draws, chances)) - chances) < 4 * error).all()
    assert posterior.mean == pytest.approx(draws.mean(), abs=4 * stats.sem(draws))
    assert posterior.std == pytest.approx(draws.std(), rel=0.06)
    assert posterior.cdf(posterior.quantile(0.9)) == pytest.approx(0.9, abs=1e-6)


@pytest.mark.parametrize("n", [50, 1_000_000])
def test_misses_give_a_beta_posterior_and_nearby_losses_nearly_so(n):
    losses, beta = (np.arange(n) < n // 10).astype(float), stats.beta(n // 10 + 1, n - n // 10)
    assert loss_posterior(losses).quantile(0.95) == pytest.approx(beta.ppf(0.95))
    losses[-1] = 1e-9
    assert loss_posterior(losses).cdf(beta.ppf(0.95)) == pytest.approx(0.95, abs=1e-6)


@pytest.mark.parametrize(("n", "confidence"), [(100, 0.9), (149, 0.82), (99, 0.55), (29, 0.9)])
def test_with_miscoverage_the_methods_are_the_conformal_thresholds(n, confidence):
    scores, risk = np.arange(1.0, n + 1), round(1 - confidence, 2)
    losses = scores[:, None] > scores
    assert risk_threshold(losses, scores, risk, method="crc") == conformal_threshold(scores, confidence)
    assert risk_threshold(losses, scores, risk) == conformal_threshold(scores, confidence, assurance=0.95)


def test_rcps_adds_hoeffdings_margin_in_the_units_of_the_loss():
    scores = np.arange(1.0, 201)  # the margin is 0.0865, which leaves room for 2 misses in 200
    assert risk_threshold(5 * (scores[:, None] > scores), scores, 0.5, method="rcps", max_loss=5) == 198


@pytest.mark.parametrize(
    ("method", "expected"), [("crc", stats.binom.cdf(13, 40, 0.4)), ("rcps", 0), ("bq", 0.00071)]
)
def test_how_often_the_risk_is_too_high_in_snell_and_griffiths_binomial_problem(method, expected):
    assert exact_binomial(method) == pytest.approx(expected, abs=5e-6)


def test_each_method_keeps_its_promise_on_a_continuous_loss():
    rng, grid = np.random.default_rng(3), np.linspace(0, 6, 400)
    tables = np.clip(rng.exponential(size=(400, 60, 1)) - grid, 0, 1)
    risks = {
        method: (1 - np.exp(-1)) * np.exp([-risk_threshold(t, grid, 0.2, method=method) for t in tables])
        for method in RISK_METHODS
    }
    assert 0.18 < risks["crc"].mean() <= 0.2 + 4 * stats.sem(risks["crc"])
    assert (risks["bq"] > 0.2).mean() <= 0.05 + 4 * np.sqrt(0.05 * 0.95 / 400)
    assert (risks["rcps"] <= risks["bq"]).all()


@pytest.mark.parametrize("method", RISK_METHODS)
def test_too_few_rows_give_infinity_and_say_how_many_are_needed(method):
    rule = RiskRule(0.1, method, 0.95, 1.0)
    n = rule.rows_needed
    assert rule.holds(np.zeros(n))
    with pytest.warns(UserWarning, match=f"at least {n} rows"):
        assert risk_threshold(np.zeros((n - 1, 2)), [0, 1], 0.1, method=method) == np.inf


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"losses": [[1, 0], [0, 1]]}, "rises in row 1"),
        ({"losses": [[2, 0], [1, 0]]}, "max_loss=1 in row 0"),
        ({"losses": [[1, 0], [0, -1]]}, "outside 0 to"),
        ({"losses": [[1, 0], [np.nan, 0]]}, "NaN"),
        ({"losses": [1, 0]}, r"shape \(rows, 2\)"),
        ({"thresholds": [2, 1]}, "rising order"),
        ({"max_risk": 10}, "below max_loss"),
        ({"method": "ltt"}, "'bq', 'crc', 'rcps'"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        risk_threshold(**{"losses": [[1, 0]], "thresholds": [1, 2], "max_risk": 0.1} | arguments)
