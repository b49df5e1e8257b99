import numpy as np
import pytest

from bqcp import ConformalRegressor
from bqcp.streaming.standardiser import RunningStandardiser

NOISE = np.random.default_rng(0).normal(size=1200)


@pytest.mark.parametrize("batch", [2, 100])
@pytest.mark.parametrize("jump", [6, -50, 1e6])
def test_sets_are_soon_back_to_their_width_after_a_jump_of_any_size(intervals, jump, batch):
    y = NOISE + jump * (np.arange(1200) >= 700)
    later = 100 + max(batch, 10)
    low, high = intervals(y, batch)[later:].T
    assert np.mean((low <= y[600 + later :]) & (y[600 + later :] <= high)) > 0.87
    assert np.max(high - low) < 1.7 * 3.29  # the width for unit normal noise


def test_a_stored_stream_follows_jumps_as_one_in_memory_does(intervals, tmp_path):
    y = (NOISE + 9 * np.isin(np.arange(1200), range(610, 619)) - 9 * (np.arange(1200) >= 650))[:700]
    np.testing.assert_array_equal(intervals(y, 2, tmp_path / "stream.sqlite"), intervals(y, 2))


def test_bursts_that_are_soon_undone_stop_moving_the_centre():
    standardiser, farthest = RunningStandardiser.of(NOISE[:100]), []
    for noise in NOISE.reshape(6, 200):
        centres = []
        for residual in noise + 20 * (np.arange(200) < 5):
            standardiser.watch(residual, 50, 1)
            standardiser.add(residual, standardiser.centre, 50, 1, 1)
            centres.append(standardiser.centre)
        farthest.append(max(centres))
    assert farthest[0] > 15 and max(farthest[1:]) < 1


def test_a_burst_at_the_end_of_a_batch_does_not_inflate_later_sets(intervals):
    widths = np.diff(intervals(NOISE + 100 * np.isin(np.arange(1200), range(788, 800)), 100))
    assert widths[300:].max() < 2 * 3.29


def test_a_steady_trend_under_delay_is_learned_and_not_taken_for_jumps():
    y = NOISE + 0.1 * np.arange(1200)
    stream, found = ConformalRegressor("precomputed").conformalize(np.zeros(600), y[:600]).stream(), []
    for start in range(600, 1200, 4):
        found.append(stream.predict_interval(np.zeros(4)))
        if start >= 624:
            stream.update(y[start - 24 : start - 20])
    low, high = np.concatenate(found)[300:].T
    assert np.max(high - low) < 3 * 3.29 and np.mean((low <= y[900:]) & (y[900:] <= high)) > 0.87
