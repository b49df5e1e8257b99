import numpy as np
import pytest
from scipy import stats

from bqcp import ConformalRegressor
from bqcp.streaming import status
from bqcp.streaming.status import PAYOFFS, DriftAlarm


def test_every_bet_is_fair():
    assert np.mean(PAYOFFS, axis=0) == pytest.approx(1, abs=1e-12)


@pytest.mark.parametrize("levels", [2, 10**9])
def test_p_values_are_uniform_and_independent_though_the_sample_is_bounded(levels, monkeypatch):
    """With the oldest score dropped in place of a random one, neighbours would correlate at about -0.3."""
    monkeypatch.setattr(status, "_KEPT", 2)
    drift, count = DriftAlarm(0, seed=0), 20_000
    p = np.array([drift.p_value(score) for score in np.random.default_rng(5).integers(levels, size=count)])
    assert stats.kstest(p, "uniform").pvalue > 0.001
    for lag in (1, 2, 3):
        assert abs(np.corrcoef(p[lag:], p[:-lag])[0, 1]) < 4 / np.sqrt(count)


def test_the_wealth_of_exchangeable_streams_obeys_villes_inequality(monkeypatch):
    monkeypatch.setattr(status, "_HALF_STAKED_AFTER", 10)  # so that short streams put it all at stake
    peaks = []
    for seed in range(400):
        drift, scores = DriftAlarm(0, seed), np.random.default_rng(1000 + seed).normal(size=150)
        drift.warm_up(scores[:50])
        peaks.append(max(drift.add(score, 0) or drift.wealth for score in scores[50:].tolist()))
    for level in (2, 5, 20):
        assert np.sum(np.array(peaks) >= level) <= stats.binom.ppf(0.999, 400, 1 / level)
    assert np.mean(np.array(peaks) >= 2) > 0.05


@pytest.mark.parametrize(("shift", "factor"), [(1, 1), (-1, 1), (0, 2), (0, 0.4)])
def test_a_late_change_rings_the_alarm_soon(shift, factor):
    y = np.random.default_rng(0).normal(size=5500)
    stream = ConformalRegressor("precomputed").conformalize(np.zeros(300), y[:300]).stream()
    stream.predict_set(np.zeros(5200))
    stream.update(y[300:5300])
    assert (stream.status.alarm, stream.status.alarm_row) == (False, None)
    stream.update(shift + factor * y[5300:])
    assert stream.status.alarm and 5000 <= stream.status.alarm_row < 5100
