import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from bqcp import conformal_threshold
from bqcp.conformal.threshold import (
    conformal_rank,
    coverage_range,
    labels_needed,
    plan_for_labels,
    rows_needed,
)


def ranks(n):
    return np.random.default_rng(n).permutation(n) + 1


@pytest.mark.parametrize(
    ("n", "confidence", "expected"),
    [(9, 0.9, 9), (19, 0.9, 18), (6, 0.8, 6), (149, 0.82, 123), (99, 0.55, 55), (9, np.float32(0.9), 9)],
)
def test_the_rank_is_free_of_rounding_error(n, confidence, expected):
    assert conformal_threshold(ranks(n), confidence) == expected


@pytest.mark.parametrize(
    ("n", "confidence", "assurance", "needed"),
    [(5, 0.9, None, 9), (18, 0.95, None, 19), (0, 0.9, None, 9), (28, 0.9, 0.95, 29)],
)
def test_too_few_rows_give_infinity_and_say_how_many_are_needed(n, confidence, assurance, needed):
    with pytest.warns(UserWarning, match=f"at least {needed} rows"):
        assert conformal_threshold(ranks(n), confidence, assurance=assurance) == np.inf
    assert conformal_threshold(ranks(needed), confidence, assurance=assurance) == needed


def test_an_assurance_raises_the_rank():
    assert conformal_threshold(ranks(100), 0.9, assurance=0.95) == 96


@given(st.integers(1, 999), st.none() | st.sampled_from([0.01, 0.5, 0.75, 0.95, 0.999]))
def test_rows_needed_is_the_first_count_with_a_finite_rank(thousandths, assurance):
    confidence = thousandths / 1000
    n = rows_needed(confidence, assurance)
    assert conformal_rank(n, confidence, assurance) <= n
    assert conformal_rank(n - 1, confidence, assurance) > n - 1


def test_many_scores_give_the_exact_order_statistic():
    scores = ranks(199_999).astype(float)
    assert conformal_threshold(scores) == 180_000
    scores[::199] = 1e9
    assert conformal_threshold(scores) == np.sort(scores)[179_999]


def test_mean_coverage_is_the_rank_over_n_plus_one():
    # A uniform score's threshold is its own coverage. A rank off by one is 30 standard errors away.
    coverage = [conformal_threshold(row) for row in np.random.default_rng(0).random((2000, 19))]
    assert np.mean(coverage) == pytest.approx(0.9, abs=4 * stats.sem(coverage))
    low, high = coverage_range(19, 18)
    assert np.mean((low <= np.array(coverage)) & (np.array(coverage) <= high)) == pytest.approx(
        0.9, abs=0.027
    )


def test_the_assurance_is_how_often_coverage_is_reached():
    rows = np.random.default_rng(1).random((3000, 46))
    reached = np.mean([conformal_threshold(row, assurance=0.95) >= 0.9 for row in rows])
    assert reached == pytest.approx(0.952, abs=4 * np.sqrt(0.05 * 0.95 / 3000))


@given(st.integers(1, 200), st.integers(1, 99), st.sampled_from([0.1, 1 / 3, 7.0, 1e-200, 1e200]))
@pytest.mark.filterwarnings("ignore")
def test_equal_weights_give_the_unweighted_rank(n, percent, weight):
    weighted = conformal_threshold(ranks(n), percent / 100, weights=np.full(n, weight), test_weight=weight)
    assert weighted == conformal_threshold(ranks(n), percent / 100)


def test_each_test_weight_gets_its_own_threshold():
    with pytest.warns(UserWarning, match="test row 2"):
        found = conformal_threshold(ranks(20), weights=np.ones(20), test_weight=[0, 1, 10])
    assert found.tolist() == [18, 19, np.inf]
    with pytest.warns(UserWarning, match="infinite"):
        assert conformal_threshold(ranks(20), weights=np.ones(20), test_weight=10) == np.inf


@pytest.mark.filterwarnings("ignore")
def test_true_likelihood_ratios_restore_coverage_under_a_shift():
    rng, plain, weighted = np.random.default_rng(2), [], []
    for _ in range(400):
        x, new = rng.normal(size=300), rng.normal(0.7, 1, 50)
        scores, new_scores = (np.exp(v) * np.abs(rng.normal(size=len(v))) for v in (x, new))
        thresholds = conformal_threshold(scores, weights=np.exp(0.7 * x), test_weight=np.exp(0.7 * new))
        weighted.append(np.mean(new_scores <= thresholds))
        plain.append(np.mean(new_scores <= conformal_threshold(scores)))
    assert 0.9 - 4 * stats.sem(weighted) <= np.mean(weighted) <= 0.92
    assert np.mean(plain) < 0.8


def test_scores_may_be_infinite_and_are_never_cast_down():
    assert conformal_threshold([-np.inf, *range(2, 19), np.inf]) == 18
    assert conformal_threshold(1e9 + ranks(19) / 8) == 1e9 + 18 / 8
    assert conformal_threshold(np.float32(0.1) * np.ones(9, np.float32)) == float(np.float32(0.1))
    assert conformal_threshold(pd.Series(ranks(19), index=ranks(19))) == 18


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scores": [1, np.nan, 2, np.nan]}, "NaN in rows 1, 3"),
        ({"scores": np.ones((3, 3))}, r"shape \(rows,\)"),
        ({"confidence": 90}, "did you mean 0.9"),
        ({"assurance": 1}, "assurance must be strictly"),
        ({"weights": np.ones(9)}, "test_weight"),
        ({"test_weight": 1}, "go together"),
        ({"weights": np.ones(9), "test_weight": 1, "assurance": 0.9}, "cannot be combined"),
        ({"weights": np.ones(8), "test_weight": 1}, r"shape \(9,\)"),
        ({"weights": -np.eye(9)[4], "test_weight": 1}, "row 4"),
        ({"weights": np.zeros(9), "test_weight": 1}, "all zero"),
        ({"weights": np.ones(9), "test_weight": np.nan}, "test_weight must be finite"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        conformal_threshold(**{"scores": ranks(9)} | arguments)


def test_the_labels_needed_are_not_monotone():
    needed = labels_needed(0.88, 0.9, assurance=0.95)
    assert (needed.first, needed.always) == (558, 650)
    assured = [plan_for_labels(n).assured_coverage >= 0.88 for n in (557, 558, 649, 650)]
    assert assured == [False, True, False, True]


def test_a_plan_describes_the_threshold_that_calibration_takes():
    plan = plan_for_labels(100, assurance=0.95)
    assert (plan.rank, plan.fewest_labels, plan.mean_coverage) == (96, 29, 96 / 101)
    assert plan.chance_of_confidence == pytest.approx(stats.binom.cdf(95, 100, 0.9))
    assert plan_for_labels(8).rank is None


@pytest.mark.parametrize(("lowest", "message"), [(0.9, "below the confidence"), (0.899999, "limit")])
def test_a_plan_that_no_labels_can_meet_is_refused(lowest, message):
    with pytest.raises(ValueError, match=message):
        labels_needed(lowest)
