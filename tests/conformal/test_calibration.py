import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from bqcp import conformal_threshold, make_score, risk_threshold
from bqcp.conformal.calibration import calibrate
from bqcp.conformal.fitted import Calibration
from bqcp.conformal.guarantee import Guarantee
from bqcp.conformal.outputs import NormalMixture, Outputs
from bqcp.conformal.risk import RISK_METHODS
from bqcp.storage.state import pack, unpack

ABSOLUTE, TWO_TAILED, LAC = (make_score(name) for name in ("absolute", "two_tailed", "lac"))


def zeros(n):
    return Outputs(prediction=np.zeros(n))


def sets_from(score, outputs, y, guarantee=None, **options):
    calibration = calibrate(score, outputs, y, guarantee or Guarantee(), **options)
    stored = Calibration.from_state(unpack(pack(calibration.to_state())))
    return score.sets(outputs, stored.thresholds_for(outputs, options.get("groups"), options.get("weights")))


def assert_mean(values, expected):
    assert (np.abs(np.mean(values, axis=0) - expected) <= 4 * stats.sem(values, axis=0)).all()


def test_two_tails_at_five_percent_each_need_nineteen_rows():
    y = np.arange(1.0, 20)
    assert sets_from(TWO_TAILED, zeros(19), y)[0] == [(1, 19)]
    with pytest.warns(UserWarning, match="at least 19 rows"):
        assert sets_from(TWO_TAILED, zeros(18), y[:18])[0] == [(-np.inf, np.inf)]


def test_each_tail_misses_its_share_whatever_the_anchor():
    rng, misses = np.random.default_rng(0), []
    score = make_score("two_tailed", lower_share=0.2).anchored(zeros(30), rng.normal(size=30))
    for y in rng.random((400, 49)):
        [(low, high)] = sets_from(score, zeros(49), y)[0]
        assert (low, high) == pytest.approx(np.sort(y)[[0, 45]])
        misses.append((low, 1 - high))
    assert_mean(misses, [0.02, 0.08])


def test_targets_near_a_billion_keep_their_fractions():
    y = 1e9 + np.arange(1, 20) / 8
    assert sets_from(ABSOLUTE, Outputs(np.full(19, 1e9, np.float32)), y)[0] == [(1e9 - 2.25, 1e9 + 2.25)]


def test_each_group_is_covered():
    rng, groups = np.random.default_rng(1), np.repeat(["narrow", "wide"], [39, 9])
    found = [
        calibrate(
            ABSOLUTE, zeros(48), rng.random(48) * np.where(groups == "wide", 5, 1), Guarantee(), groups=groups
        )
        for _ in range(400)
    ]
    assert_mean([(each.thresholds["narrow"], each.thresholds["wide"] / 5) for each in found], 0.9)
    assert found[0].counts == {"narrow": 39, "wide": 9}


def test_each_class_is_covered():
    rng, y, coverage = np.random.default_rng(2), np.repeat([0, 1], [39, 9]), []
    for _ in range(400):
        first = np.where(y == 0, 1 - rng.random(48) / 5, rng.random(48))
        outputs = Outputs(probabilities=np.column_stack([first, 1 - first]))
        thresholds = calibrate(LAC, outputs, y, Guarantee(), per_class=True).thresholds
        coverage.append((5 * thresholds[0], thresholds[1]))
    assert_mean(coverage, 0.9)


def test_offsets_share_one_correction_and_cover_on_average():
    rng, coverage = np.random.default_rng(3), []
    for _ in range(600):
        groups = rng.integers(3, size=19)
        y = rng.random(19) * (1 + groups)
        found = calibrate(ABSOLUTE, zeros(19), y, Guarantee(), groups=groups, offsets={0: 1, 1: 1.5, 2: 3})
        assert found.thresholds[2] - found.thresholds[0] == pytest.approx(2)
        coverage.append(np.mean([min(found.thresholds[g] / (1 + g), 1) for g in range(3)]))
    assert_mean(coverage, 0.9)


@pytest.mark.parametrize("offset", [0.1, 0.7, -1e6 / 3])
def test_offsets_do_not_lose_tied_scores_to_rounding(offset):
    for value in np.arange(1, 30) / 10:
        y = np.full(9, value)
        assert sets_from(ABSOLUTE, zeros(9), y, groups=["a"] * 9, offsets={"a": offset}).contains(y).all()


def test_a_floor_only_widens():
    y, groups = np.tile(np.arange(1.0, 10), 2), np.repeat(["a", "b"], 9)
    assert calibrate(ABSOLUTE, zeros(18), y, Guarantee(), floor=20.0).thresholds == 20
    found = calibrate(ABSOLUTE, zeros(18), y, Guarantee(), groups=groups, floor={"a": 3, "b": 12})
    assert found.thresholds == {"a": 9, "b": 12}


def test_a_class_absent_from_calibration_is_always_included():
    outputs = Outputs(probabilities=np.eye(3)[[0, 1] * 10], classes=np.array(["low", "mid", "high"]))
    with pytest.warns(UserWarning, match="class 'high'"):
        sets = sets_from(LAC, outputs, np.array([0, 1] * 10), per_class=True)
    assert list(sets[:2]) == [["low", "high"], ["mid", "high"]]


@pytest.mark.parametrize("label", ["a", 3, None, ("a", 1), pd.Timestamp("2020-01-01"), True])
def test_an_unseen_group_gets_the_full_set(label):
    found = calibrate(ABSOLUTE, zeros(9), np.arange(1.0, 10), Guarantee(), groups=[label] * 9)
    found = Calibration.from_state(unpack(pack(found.to_state())))
    with pytest.warns(UserWarning, match="group 'new'"):
        assert found.thresholds_for(zeros(2), [label, "new"]).tolist() == [9, np.inf]
    with pytest.raises(ValueError, match="by group"):
        found.thresholds_for(zeros(2))


def test_weighted_groups_get_the_weighted_threshold_of_their_own_rows():
    rng = np.random.default_rng(4)
    y, weights, groups = rng.random(200), rng.random(200), rng.integers(2, size=200)
    radii = sets_from(ABSOLUTE, zeros(200), y, groups=groups, weights=weights).size / 2
    for rows in (groups == 0, groups == 1):
        expected = conformal_threshold(y[rows], weights=weights[rows], test_weight=weights[rows])
        np.testing.assert_array_equal(radii[rows], expected)


def multilabel(n, rng):
    p = rng.beta(0.6, 1, (n, 5))
    return Outputs(probabilities=p, multilabel=True), rng.random(p.shape) < p


@pytest.mark.parametrize("method", RISK_METHODS)
def test_bisection_finds_the_threshold_of_the_full_table_of_losses(method):
    outputs, y = multilabel(150, np.random.default_rng(5))
    score, guarantee = (
        make_score("multilabel"),
        Guarantee(0.8, loss="false_negative_rate", risk_method=method),
    )
    grid = np.unique(score.label_scores(outputs))
    losses = np.column_stack([guarantee.losses(score.sets(outputs, t), y) for t in grid])
    expected = risk_threshold(losses, grid, 0.2, method=method)
    assert 0 <= calibrate(score, outputs, y, guarantee).thresholds - expected < 1e-9


def test_the_false_negative_rate_is_controlled_on_new_rows():
    rng, score = np.random.default_rng(6), make_score("multilabel", count_power=0.5)
    guarantee, (outputs, y) = (
        Guarantee(loss="false_negative_rate", risk_method="crc"),
        multilabel(20_000, rng),
    )
    thresholds = [calibrate(score, *multilabel(100, rng), guarantee).thresholds for _ in range(60)]
    risks = [guarantee.losses(score.sets(outputs, threshold), y).mean() for threshold in thresholds]
    assert 0.1 - 2 / 101 <= np.mean(risks) <= 0.1


def test_multilabel_by_class_gives_each_label_its_recall():
    outputs, y = multilabel(300, np.random.default_rng(7))
    found = calibrate(make_score("multilabel"), outputs, y, Guarantee(), per_class=True).thresholds
    assert found == {k: conformal_threshold(1 - outputs.probabilities[y[:, k], k]) for k in range(5)}


def test_a_continuous_loss_is_solved_and_sees_the_users_labels():
    def shortfall(sets, y):
        return np.clip(y - np.nan_to_num(sets.hull()[:, 1]), 0, 10)

    guarantee = Guarantee(loss=shortfall, max_risk=1.5, max_loss=10, risk_method="crc")
    assert calibrate(ABSOLUTE, zeros(19), np.full(19, 5.0), guarantee).thresholds == pytest.approx(
        5 - 20 / 19
    )

    outputs = Outputs(probabilities=np.tile([0.75, 0.25], (40, 1)), classes=np.array(["well", "ill"]))
    guarantee = Guarantee(loss=lambda sets, y: (y == "ill") & ~sets.contains(y))
    assert calibrate(LAC, outputs, np.arange(40) % 2, guarantee).thresholds == 0.75


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda sets, y: np.minimum(sets.size / 100, 1), "must not rise"),
        (lambda sets, y: 2.0 * ~sets.contains(y), "max_loss=1"),
        (lambda sets, y: 0.5, r"shape \(40,\)"),
    ],
)
def test_a_loss_that_breaks_its_terms_is_an_error(loss, message):
    with pytest.raises(ValueError, match=message):
        calibrate(ABSOLUTE, zeros(40), np.arange(40.0), Guarantee(loss=loss))


def test_a_loss_that_never_falls_gives_full_sets():
    with pytest.warns(UserWarning, match="widest sets"):
        found = calibrate(ABSOLUTE, zeros(40), np.arange(40.0), Guarantee(loss=lambda sets, y: np.ones(40)))
    assert found.thresholds == np.inf


@pytest.mark.parametrize("name", ["normalized", "density", "aps"])
def test_memory_is_linear_in_the_rows(name):
    peaks = []
    for n in (5_000, 50_000):
        rng = np.random.default_rng(0)
        outputs, y = Outputs(probabilities=rng.dirichlet(np.ones(10), n)), rng.integers(10, size=n)
        if name != "aps":
            density = NormalMixture(np.ones(2), rng.normal(size=(n, 2)), 0.5)
            outputs, y = Outputs(np.zeros(n), np.ones(n), density=density), rng.normal(size=n)
        tracemalloc.start()
        sets_from(make_score(name), outputs, y)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 11 * peaks[0] and peaks[1] < 50e6
