import numpy as np
import pytest

from bqcp.conformal.betting import NEVER
from bqcp.labelling.certificate import LabelledSample, LoopSettings, RowDraws, ThresholdTest


def uniform_sample(scores, loss=None):
    rows = np.arange(len(scores))
    return LabelledSample(RowDraws.uniform(rows, rows + 1), np.asarray(scores, dtype=float), loss)


@pytest.mark.parametrize("budget", [None, 500])
@pytest.mark.parametrize("own_loss", [False, True])
def test_a_win_does_not_depend_on_later_draws(budget, own_loss):
    scores = np.random.default_rng(2).random(500)
    loss = (lambda n, at: np.clip(4 * (scores[:n, None] - at), 0, 1)) if own_loss else None
    sample, thresholds = uniform_sample(scores, loss), np.linspace(0.7, 1, 200)
    settings = LoopSettings(0.1, 0.05, 500, budget, binary=not own_loss)
    final = ThresholdTest(settings).certified_after(sample, thresholds)
    assert len(set(final.tolist())) > 10
    for count in (40, 41, 137, 300, 499):
        early = ThresholdTest(settings).certified_after(sample.first(count), thresholds)
        assert early.tolist() == np.where(final <= count, final, NEVER).tolist()


@pytest.mark.parametrize("pool_only", [False, True])
def test_the_search_finds_what_trying_every_score_finds(pool_only):
    sample = uniform_sample(np.random.default_rng(3).normal(size=600).round(2))
    test = ThresholdTest(LoopSettings(0.1, 0.05, 900, 600, pool_only))
    certified = test.certified_after(sample, sample.candidates) != NEVER
    assert test.threshold(sample) == sample.candidates[certified].min()
    assert certified[certified.argmax() :].all()


@pytest.mark.parametrize(("rows", "expected"), [(10, 9), (100, 90), (95, 86), (5, 5)])
def test_a_wholly_labelled_pool_is_certified_at_its_own_quantile(rows, expected):
    sample = uniform_sample(np.random.default_rng(4).permutation(rows) + 1)
    assert ThresholdTest(LoopSettings(0.1, 1e-6, rows, pool_only=True)).threshold(sample) == expected


def test_a_skipped_row_is_a_miss_even_for_the_full_set():
    assert uniform_sample([1, np.nan, np.inf]).losses(np.array([5, np.inf])).tolist() == [
        [0, 0],
        [1, 1],
        [1, 0],
    ]
