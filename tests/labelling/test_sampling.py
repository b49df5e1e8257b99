import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, ndtr

from bqcp.conformal.betting import NEVER
from bqcp.conformal.outputs import Outputs
from bqcp.conformal.scores import make_score
from bqcp.labelling.certificate import LabelledSample, LoopSettings, RowDraws, ThresholdTest, checkpoints
from bqcp.labelling.sampling import (
    LossLearner,
    RowSampler,
    SamplingRule,
    draw_from_blocks,
    miss_probability,
    rank_regression,
    sampling_probabilities,
)

EDGE = np.nextafter(0.9, 0)  # scores are uniform, so the risk at t is 1 - t


def learner(settings, hint):
    return LossLearner(settings, lambda rows, _: expit(5 * hint[rows, None]))


def run(settings, labels, seed, signal=0.95):
    """Label a pool whose guesses have this correlation with the scores' normal scores."""
    hint, noise = np.random.default_rng([seed, 7]).normal(size=(2, settings.pool_size))
    scores = ndtr(signal * hint + np.sqrt(1 - signal**2) * noise)
    sampler, draws = RowSampler(settings, learner(settings, hint), seed), RowDraws.none()
    for count in [*checkpoints(labels - 1), labels]:
        draws += sampler.draw(count - len(draws), draws, LabelledSample(draws, scores[draws.row]))
    return LabelledSample(draws, scores[draws.row]), scores


@given(st.integers(0, 10**6), st.integers(2, 16), st.floats(1, 10))
def test_each_block_gives_an_unbiased_estimate_under_the_ceiling(seed, width, max_estimate):
    rng = np.random.default_rng(seed)
    expected, losses = expit(rng.uniform(-9, 9, width)), rng.random(width)
    chances = sampling_probabilities(expected[None], max_estimate)[0]
    assert chances.sum() == pytest.approx(1) and chances.min() > 0

    rule, blocks = (
        SamplingRule(lambda rows: expected[rows], width, max_estimate, 1.0),
        np.tile(np.arange(width), (4000, 1)),
    )
    draws = draw_from_blocks(blocks, np.zeros(4000), rule, rng)
    assert (draws.offset + draws.weight <= max_estimate * (1 + 1e-9)).all()
    assert np.abs(np.bincount(draws.row, minlength=width) / 4000 - chances).max() < 4 * 0.5 / np.sqrt(4000)
    estimates = expected.mean() + (losses - expected) / (width * chances)
    assert draws.offset + draws.weight * losses[draws.row] == pytest.approx(estimates[draws.row])
    assert chances @ estimates == pytest.approx(losses.mean())


def test_active_draws_keep_the_guarantee_for_new_rows_when_they_use_up_the_pool():
    settings, runs = LoopSettings(0.1, 0.2, 1200, 400), 400
    sample = [run(settings, 400, seed)[0] for seed in range(runs)]
    assert np.mean([(one.draws.weight != 1).mean() for one in sample]) > 0.6
    false = [ThresholdTest(settings).certified_after(one, np.array([EDGE]))[0] != NEVER for one in sample]
    assert 0.1 < np.mean(false) < 0.2 + 3 * np.sqrt(0.2 * 0.8 / runs)


def test_active_draws_keep_the_guarantee_when_batches_delays_and_skips_follow_the_labels():
    settings, runs, false, active = LoopSettings(0.1, 0.2, 3000, 400), 300, [], []
    for seed in range(runs):
        hint, noise = np.random.default_rng([seed, 7]).normal(size=(2, settings.pool_size))
        scores = ndtr(0.95 * hint + 0.31 * noise)
        scores[scores > 0.98] = np.nan  # the hardest rows are skipped
        sampler = RowSampler(settings, learner(settings, hint), seed)
        draws, answered, batch = RowDraws.none(), 0, 50
        while sampler.room(draws):
            known = draws[:answered]
            new = sampler.draw(batch, draws, LabelledSample(known, scores[known.row]))
            hits = scores[new.row] <= EDGE
            answered = len(draws) + np.append(hits, False).argmin()  # a miss waits for the next batch
            draws, batch = draws + new, 90 if hits[-5:].all() else 15
        sample = LabelledSample(draws, scores[draws.row])
        false.append(ThresholdTest(settings).certified_after(sample, np.array([EDGE]))[0] != NEVER)
        active.append((draws.weight != 1).mean())
    assert np.mean(active) > 0.5
    assert 0.1 < np.mean(false) < 0.2 + 3 * np.sqrt(0.2 * 0.8 / runs)


def test_the_pools_certificate_holds_for_the_pool_and_not_for_new_rows():
    settings, runs, false = LoopSettings(0.1, 0.1, 220, 200, pool_only=True), 150, []
    for seed in range(runs):
        sample, scores = run(settings, 200, seed)
        threshold = ThresholdTest(settings).threshold(sample)
        false.append([np.mean(scores > threshold) > 0.1, threshold <= EDGE])
    for_pool, for_new_rows = np.mean(false, axis=0)
    assert for_pool < 0.1 + 3 * np.sqrt(0.1 * 0.9 / runs) < for_new_rows


def test_a_good_guess_certifies_a_smaller_threshold_than_a_useless_one():
    settings = LoopSettings(0.1, 0.05, 20_000, 1500)
    good, useless = (
        np.array(
            [ThresholdTest(settings).threshold(run(settings, 1500, seed, signal)[0]) for seed in range(40)]
        )
        for signal in (0.98, 0)
    )
    assert good.mean() < useless.mean() - 2 * np.sqrt((good.var() + useless.var()) / 40)


def test_a_useless_guess_is_mostly_ignored():
    active = [
        (run(LoopSettings(0.1, 0.05, 20_000, 1000), 1000, seed, 0)[0].draws.weight != 1).mean()
        for seed in range(20)
    ]
    assert np.mean(active) < 0.05


@pytest.mark.parametrize("pool_only", [False, True])
@pytest.mark.parametrize(("pool", "budget"), [(700, 700), (1401, 700), (30_000, 700)])
def test_the_whole_budget_is_drawn_and_no_row_twice(pool, budget, pool_only):
    rows = run(LoopSettings(0.1, 0.05, pool, budget, pool_only), budget + 50, 0)[0].draws.row
    assert len(rows) == len(set(rows.tolist())) == budget


def test_recalibration_sees_only_the_order_of_the_guesses():
    rng = np.random.default_rng(0)
    truth = expit(rng.normal(-2.5, 1.5, 4000))
    losses = (rng.random(4000) < truth).astype(float)
    calibrated = rank_regression(truth[:, None], losses)(truth[:, None])
    assert np.abs(calibrated - truth).mean() < 0.015
    assert rank_regression(truth[:, None] ** 9, losses)(truth[:, None] ** 9) == pytest.approx(calibrated)
    assert np.ptp(rank_regression(np.zeros((4000, 1)), losses)(np.zeros((5, 1)))) == 0


def test_the_guess_is_the_models_belief_outside_the_set():
    classes = Outputs(probabilities=np.array([[0.7, 0.2, 0.1], [0.4, 0.35, 0.25]]), classes=np.arange(3))
    assert miss_probability(classes, make_score("lac").sets(classes, 0.7)) == pytest.approx([0.3, 0.25])
    normal = Outputs(prediction=np.array([5.0, 5, 5]), scale=np.array([1.0, 0, -1]))
    assert miss_probability(normal, make_score("absolute").sets(normal, 1.96)) == pytest.approx(
        [0.05, 0, 0], abs=1e-4
    )
    assert miss_probability(normal, make_score("absolute").sets(normal, -1.0)).tolist() == [1, 1, 1]
