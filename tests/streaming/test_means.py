import numpy as np
import pytest
from scipy.signal import lfilter

from bqcp.streaming import standardiser
from bqcp.streaming.standardiser import RunningMeans

ROW = np.arange(2400)
NOISE = np.random.default_rng(0).normal(size=2400)
RUNS = lfilter([1], [1, -0.97], NOISE)


def interval_score(found, y):
    """Of the last 1,200 rows."""
    low, high = found[-1200:].T
    distance = np.maximum(low - y[1200:], 0) + np.maximum(y[1200:] - high, 0)
    return np.mean(high - low + 20 * distance)


@pytest.mark.filterwarnings("ignore:the rows look")
@pytest.mark.parametrize(
    "y, batch, most",
    [
        pytest.param(RUNS, 1, 0.5, id="runs"),
        pytest.param(NOISE, 1, 1.02, id="noise"),
        pytest.param(np.floor(np.abs(NOISE)), 1, 1.02, id="counts"),
        pytest.param(NOISE + 6 * (ROW % 48 > 23), 4, 1.02, id="shifts of work"),
        pytest.param(NOISE + 5 * np.sin(ROW * np.pi / 48), 24, 1.02, id="a season"),
        pytest.param(NOISE + 2 * NOISE[ROW // 24], 24, 1.02, id="runs within a batch"),
    ],
)
def test_other_windows_gain_on_runs_and_cost_little_elsewhere(intervals, y, batch, most, monkeypatch):
    with_choice = interval_score(intervals(y, batch), y)
    monkeypatch.setattr(standardiser, "WINDOWS", ())
    assert with_choice < most * interval_score(intervals(y, batch), y)


def test_a_short_window_is_given_up_once_the_runs_end():
    running, centres = RunningMeans.at(0.0), []
    for residual in np.r_[RUNS[:1200], NOISE[1200:]]:
        running.judge(residual, 10, lag=1, batch=1)
        running.add(residual, 10, window=2, batch=1, rows=np.inf)
        centres.append(running.best)
    assert np.std(centres[1800:]) < 0.35  # A mean over 2 rows has 0.58.


def test_the_first_few_labels_seldom_choose_a_window_by_chance():
    def leaves_its_own(residuals):
        running = RunningMeans.at(0.0)
        for residual in residuals:
            running.judge(residual, 4, lag=1, batch=1)
            running.add(residual, 4, window=50, batch=1, rows=np.inf)
        return running.best != running.values[0]

    assert np.mean([leaves_its_own(residuals) for residuals in NOISE.reshape(-1, 5)]) < 0.1


@pytest.mark.parametrize("batch, delay", [(1, 0), (5, 0), (1, 7), (4, 2)])
def test_no_mean_is_judged_with_labels_that_came_after_the_row_was_issued(batch, delay):
    running = RunningMeans.at(0.0)
    for row in range(100):
        known_at_issue = max(0, row // batch - delay) * batch
        running.values = [row] * len(running.values)  # so that a value tells how many labels it has seen
        running.judge(0.0, 1.0, row + 1 - known_at_issue, batch)
        assert known_at_issue - (delay + 1) * batch * (delay > 0) <= running.judged[0] <= known_at_issue
