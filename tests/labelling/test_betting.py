import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from bqcp.labelling.betting import NEVER, first_win
from bqcp.labelling.certificate import Referee
from bqcp.labelling.draws import Draws, Terms
from bqcp.labelling.evidence import Evidence


def wins(losses, budget, limit=0.1, error=0.05):
    """Columns are independent runs of uniform draws."""
    reach, variance = np.full(len(losses), 1 - limit), np.full(len(losses), limit * (1 - limit))
    return first_win(limit - losses, reach, variance, limit=limit, error=error, budget=budget)


def uniform_evidence(scores, loss=None):
    rows = np.arange(len(scores))
    return Evidence(Draws.uniform(rows, rows + 1), np.asarray(scores, dtype=float), loss)


@pytest.mark.parametrize("budget", [None, 14, 16])
def test_the_exact_chance_of_a_false_win_is_within_the_error(budget):
    paths = np.array(list(itertools.product([0.0, 1.0], repeat=14))).T
    chances = np.prod(np.where(paths == 1, 0.4, 0.6), axis=0)
    assert 0.02 < chances[wins(paths, budget, limit=0.4, error=0.2) != NEVER].sum() <= 0.2


@pytest.mark.parametrize(("budget", "least"), [(400, 0.035), (None, 0.005)])
def test_false_wins_stay_within_the_error_however_often_one_looks(budget, least):
    runs = 6000
    losses = (np.random.default_rng(0).random((400, runs)) < 0.1).astype(float)
    assert least < np.mean(wins(losses, budget) != NEVER) < 0.05 + 3 * np.sqrt(0.05 * 0.95 / runs)


def test_a_budget_gives_nearly_the_power_of_the_exact_binomial_test():
    losses = (np.random.default_rng(1).random((1000, 1000)) < 0.08).astype(float)
    exact = np.mean(losses.sum(axis=0) < stats.binom.ppf(0.05, 1000, 0.1))
    assert np.mean(wins(losses, 1000) != NEVER) > exact - 0.05
    assert np.mean(wins(losses, None) != NEVER) < exact - 0.1


def test_a_large_budget_still_certifies_a_clear_case_early():
    assert 29 <= wins(np.zeros((200, 1)), 100_000)[0] < 120


@given(st.integers(0, 10**6), st.sampled_from([None, 150, 400]), st.floats(0.05, 0.5))
def test_a_column_with_larger_margins_wins_no_later(seed, budget, limit):
    rng = np.random.default_rng(seed)
    reach = np.repeat(rng.uniform(1, 3, 5), 30)
    losses = rng.random((150, 1)) ** rng.uniform(0.5, 2) < np.linspace(1.3 * limit, 0, 60)
    margins = limit - losses * reach[:, None] * rng.random((150, 1))
    variance = rng.uniform(0.01, 0.3, 150)
    first = first_win(margins, reach, variance, limit=limit, error=0.1, budget=budget)
    assert (first[1:] <= first[:-1]).all()


@pytest.mark.parametrize("budget", [None, 500])
@pytest.mark.parametrize("own_loss", [False, True])
def test_a_win_does_not_depend_on_later_draws(budget, own_loss):
    scores = np.random.default_rng(2).random(500)
    loss = (lambda n, at: np.clip(4 * (scores[:n, None] - at), 0, 1)) if own_loss else None
    evidence, thresholds = uniform_evidence(scores, loss), np.linspace(0.7, 1, 200)
    terms = Terms(0.1, 0.05, 500, budget, binary=not own_loss)
    final = Referee(terms).certified_after(evidence, thresholds)
    assert len(set(final.tolist())) > 10
    for count in (40, 41, 137, 300, 499):
        early = Referee(terms).certified_after(evidence.first(count), thresholds)
        assert early.tolist() == np.where(final <= count, final, NEVER).tolist()


@pytest.mark.parametrize("pool_only", [False, True])
def test_the_search_finds_what_trying_every_score_finds(pool_only):
    evidence = uniform_evidence(np.random.default_rng(3).normal(size=600).round(2))
    referee = Referee(Terms(0.1, 0.05, 900, 600, pool_only))
    certified = referee.certified_after(evidence, evidence.candidates) != NEVER
    assert referee.threshold(evidence) == evidence.candidates[certified].min()
    assert certified[certified.argmax() :].all()


@pytest.mark.parametrize(("rows", "expected"), [(10, 9), (100, 90), (95, 86), (5, 5)])
def test_a_wholly_labelled_pool_is_certified_at_its_own_quantile(rows, expected):
    evidence = uniform_evidence(np.random.default_rng(4).permutation(rows) + 1)
    assert Referee(Terms(0.1, 1e-6, rows, pool_only=True)).threshold(evidence) == expected


def test_a_skipped_row_is_a_miss_even_for_the_full_set():
    assert uniform_evidence([1, np.nan, np.inf]).losses(np.array([5, np.inf])).tolist() == [
        [0, 0],
        [1, 1],
        [1, 0],
    ]
