"""The bound on the miss rate holds after every label, against labels that are chosen to break it."""

import numpy as np
import pytest

from bqcp import ConformalClassifier, ConformalRegressor

ROWS = 1500


def regressor(by=None, **options):
    y = np.random.default_rng(0).normal(size=200)
    return ConformalRegressor("precomputed", **options).conformalize(np.zeros(200), y, by=by)


def outside(interval, rng):
    """A label that the set misses if it can: far out, so that no quantile of earlier scores catches up."""
    low, high = interval
    if np.isfinite(high):
        return high + 1 + min(abs(high), 1e200) * 0.05
    return low - 1 if np.isfinite(low) else rng.normal()


def inside(interval, rng):
    return np.mean(interval) if np.isfinite(interval).all() else rng.normal()


def at_once(waiting, row, rng):
    return list(waiting)


def in_batches(waiting, row, rng):
    return list(waiting) if row % 50 == 49 else []


def late_and_shuffled(waiting, row, rng):
    return rng.choice(list(waiting), 3, replace=False).tolist() if len(waiting) > 30 else []


def only_the_misses_at_first(waiting, row, rng):
    """Labels that are covered are held back until the end, or for ever."""
    return [number for number, (_, missed) in waiting.items() if missed or (row == ROWS - 1 and number % 2)]


@pytest.mark.parametrize("arrival", [at_once, in_batches, late_and_shuffled, only_the_misses_at_first])
@pytest.mark.parametrize("adversary", [outside, inside])
def test_no_adversary_takes_coverage_past_the_bound(adversary, arrival):
    stream, rng = regressor().stream(), np.random.default_rng(1)
    waiting, misses, answered, closest = {}, 0, 0, 0.0
    for row in range(ROWS):
        sets = stream.predict_set([0.0])
        y = adversary(sets.hull()[0], rng)
        waiting[row] = (y, not sets.contains([y])[0])
        if rows := arrival(waiting, row, rng):
            labels, missed = zip(*map(waiting.pop, rows), strict=True)
            stream.update(labels, rows)
            misses, answered, status = misses + sum(missed), answered + len(rows), stream.status
            assert status.coverage == pytest.approx(1 - misses / answered)
            assert abs(status.coverage - 0.9) <= status.bound + 1e-12
            closest = abs(status.coverage - 0.9) / status.bound
    if arrival is at_once:
        assert status.bound == pytest.approx((0.1 / 0.002 + 50 + 3) / ROWS)
    if adversary is outside and arrival is at_once:
        assert closest > 0.95  # the adversary is strong, and the bound is not slack


def test_the_bound_allows_for_a_large_batch_that_is_issued_just_below_the_limit():
    stream, rng = regressor().stream(), np.random.default_rng(0)
    while stream.status.answered * (0.9 - np.nan_to_num(stream.status.coverage)) < 100:
        stream.update(outside(stream.predict_interval([0.0])[0], rng))
    sets = stream.predict_set(np.zeros(500))
    stream.update(np.full(500, outside(sets.hull()[0], rng)))
    status = stream.status
    assert 540 < status.answered * (0.9 - status.coverage) <= status.answered * status.bound + 1e-9


def test_labels_that_are_always_covered_do_not_buy_misses_beyond_the_bound():
    stream, rng = regressor(allow_empty=False).stream(), np.random.default_rng(0)
    for row in range(2 * ROWS):
        sets = stream.predict_set([0.0])
        assert not sets.empty.any()
        stream.update((inside if row < ROWS else outside)(sets.hull()[0], rng))
    assert stream.status.coverage >= 0.9 - stream.status.bound > 0.86


def test_each_group_keeps_its_own_promise():
    stream, rng = regressor(by=["calm", "wild"] * 100).stream(), np.random.default_rng(0)
    for _ in range(ROWS):
        calm, wild = stream.predict_interval([0.0, 0.0], by=["calm", "wild"])
        stream.update([rng.normal(), outside(wild, rng)])
    groups = stream.status.by_group
    assert all(abs(line["coverage"] - 0.9) <= line["bound"] < 0.07 for line in groups.values())
    assert np.ptp(calm) == pytest.approx(2 * 1.645, rel=0.3)
    assert (groups["calm"]["alarm"], groups["wild"]["alarm"], stream.status.alarm) == (False, True, True)


@pytest.mark.parametrize("by", [None, "class"])
def test_a_classifier_keeps_the_promise_against_labels_outside_its_sets(by):
    rng = np.random.default_rng(0)
    p = rng.dirichlet(np.ones(3), 300 + ROWS)
    y = [rng.choice(3, p=row) for row in p[:300]]
    stream = ConformalClassifier("precomputed").conformalize(p[:300], y, by=by).stream()
    labels, covered = [], []
    for batch in np.split(p[300:], ROWS // 5):
        sets = stream.predict_set(batch)
        labels += np.argmin(sets.mask + batch / 2, axis=1).tolist()
        covered += sets.contains(labels[-5:]).tolist()
        stream.update(labels[-5:])
    assert stream.status.coverage == pytest.approx(np.mean(covered))
    assert abs(np.mean(covered) - 0.9) <= stream.status.bound < 0.2
    assert len(stream.status.by_group) == (3 if by else 0)
    for label, line in stream.status.by_group.items():
        assert line["coverage"] == pytest.approx(np.mean(np.array(covered)[np.array(labels) == label]))
        assert abs(line["coverage"] - 0.9) <= line["bound"] < 0.2


@pytest.mark.parametrize("by", [None, "class"])
def test_one_very_late_label_does_not_loosen_the_bound(by):
    p = np.random.default_rng(0).dirichlet(np.ones(2), 300)
    stream = ConformalClassifier("precomputed").conformalize(p, p.argmax(axis=1), by=by).stream()
    late = stream.predict_set([[0.5, 0.5]]).rows
    for row in range(400):
        stream.update([row % 2], rows=stream.predict_set([[0.5, 0.5]]).rows)
    stream.update([0], rows=late)
    # No more than two rows ever waited, and a classifier's default step is a tenth of α.
    tracks, most_waiting = 2 if by else 1, 2
    assert stream.status.bound <= tracks * (10 + 50 + 3 * most_waiting) / 401 + 1e-12
