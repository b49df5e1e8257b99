"""Rows, scores and weights that the search or the report could trip on."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from sklearn.linear_model import BayesianRidge, LogisticRegression, Ridge

from bqcp import Posterior, PyroPosterior, Real, tune
from bqcp.tables.rows import Rows
from bqcp.tuning.split import CALIBRATION, assign_folds

rng = np.random.default_rng(0)
X = rng.uniform(-1, 1, (200, 2))
y = X[:, 0] + 0.3 * rng.normal(size=200)
ZEROS = np.zeros(200)


def calibrates(rows, count):
    """(rows,) whether each row calibrates, at seed 0."""
    return assign_folds(Rows(None, np.empty(rows)), count, 0) == CALIBRATION


def test_a_users_score_sees_a_class_that_only_calibration_rows_have():
    def score(outputs, columns):
        cost = np.where(outputs.classes == "low", 2, 1)
        return (1 - np.take_along_axis(outputs.probabilities, columns, 1)) * cost[columns]

    labels = np.where(y > 0, "high", "low")
    labels[calibrates(200, 49).argmax()] = "a"  # sorts first, and so moves the other columns
    predictor = tune(LogisticRegression(), X, labels, conformity_score=score, calibration_size=49)
    assert predictor.model_.classes_.tolist() == ["high", "low"]
    assert predictor.classes_.tolist() == ["a", "high", "low"]
    table = (1 - predictor.predict_proba(X)) * [1, 1, 2]
    own = table[np.arange(200), np.searchsorted(predictor.classes_, labels)]
    assert predictor.threshold_ == pytest.approx(np.sort(own[calibrates(200, 49)])[44])
    np.testing.assert_array_equal(predictor.predict_set(X).mask, table <= predictor.threshold_)


def test_two_tails_get_the_rows_that_they_need():
    predictor = tune(Ridge(), X[:40], y[:40], conformity_score="two_tailed")
    assert predictor.report.calibration_rows == 19 and np.isfinite(predictor.report.size)


@pytest.mark.parametrize(
    ("rows", "assurance", "least"), [(30, None, 10 / 31), (100, 0.9, 10 * (1 - 0.05 ** (1 / 100)))]
)
def test_the_search_leaves_each_tail_enough_rows(rows, assurance, least):
    skewed = np.random.default_rng(1).exponential(size=200)
    options = {"conformity_score": "two_tailed", "calibration_size": rows, "assurance": assurance}
    predictor = tune("precomputed", ZEROS, skewed, budget=10, **options)
    shares = [trial.params["conformity_score__lower_share"] for trial in predictor.study.trials]
    assert least <= min(shares) < 0.5 < max(shares) <= 1 - least
    assert np.isfinite(predictor.predict_interval([0.0])).all()


def test_rows_of_no_weight_change_nothing():
    weights = (X[:, 1] > 0).astype(float)
    outputs = pd.DataFrame({"prediction": X[:, 0], "scale": 1.0})
    one, other = (
        tune("precomputed", outputs, y + shift * (1 - weights), weights=weights, budget=1).report
        for shift in (0, 100)
    )
    assert (one.searched_threshold, one.threshold) == (other.searched_threshold, other.threshold)
    assert one.size == other.size < 2


@pytest.mark.filterwarnings("ignore:.*weigh too little")
def test_a_group_of_no_weight_leaves_the_size_finite():
    group = X[:, 1] > 0
    report = tune(BayesianRidge(), X, y, by=group, weights=group * 1.0, budget=1).report
    assert report.threshold[False] == np.inf and report.size < 2
    assert len(report.plot().axes) == 4


def test_weights_that_are_zero_on_one_side_of_the_split():
    weights, options = calibrates(200, 49) * 1.0, {"calibration_size": 49, "budget": 1}
    assert tune(BayesianRidge(), X, y, weights=weights, **options).report.size < 2
    with pytest.raises(ValueError, match="zero in all 49 calibration rows"):
        tune(BayesianRidge(), X, y, weights=1 - weights, **options)


def test_ties_leave_the_coverage_range_one_sided():
    low, high = stats.beta(90, 10).interval(0.9)
    options = {"calibration_size": 99, "task": "regression"}
    assert tune("precomputed", ZEROS, y, **options).report.coverage_range == pytest.approx((low, high))
    tied = tune("precomputed", ZEROS, np.round(y), **options).report
    assert tied.coverage_range == pytest.approx((low, 1)) and f"at least {low:.3f}, for 95%" in repr(tied)


def test_a_tie_that_only_tuning_rows_show_counts_too():
    counts = np.arange(200) % 9
    counts[calibrates(200, 9)] = np.arange(9)
    report = tune("precomputed", ZEROS, counts, calibration_size=9, task="regression").report
    assert report.threshold == 8 and report.coverage_range[1] == 1


def test_crossed_quantiles_are_counted_in_the_report_unless_empty_sets_are_forbidden():
    crossed = np.arange(200) % 25 == 0
    outputs = pd.DataFrame({"lower": X[:, 0] + 50 * crossed, "upper": X[:, 0] - 50 * crossed})
    options = {"calibration_size": 99, "space": {}}
    report = tune("precomputed", outputs, y, **options).report
    assert report.empty_share == pytest.approx(crossed[calibrates(200, 99)].mean()) and report.empty_share
    assert report.by_size[0]["from"] == 0
    filled = tune("precomputed", outputs, y, allow_empty=False, **options).report
    assert filled.empty_share == 0 and filled.coverage_range[1] == 1


@pytest.mark.parametrize("space", [{}, {"width": Real(0.1, 3, log=True)}])
def test_a_density_that_is_code_is_tuned_and_resumed(tmp_path, space):
    def build(width=1.0):
        def line(X, y=None):
            slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
            pyro.sample("obs", dist.Laplace(slope * X[:, 0], width), obs=y)

        return PyroPosterior(line, {"slope": torch.tensor([0.9, 1.1])})

    first, again = (tune(build, X, y, space=space, budget=2, storage=tmp_path / "study") for _ in range(2))
    assert first.threshold_ == again.threshold_ and first.report.size < 1.5


def test_a_resumed_search_aims_at_the_same_risk(tmp_path):
    def distance(sets, y):
        low, high = sets.hull().T
        return np.clip(np.nan_to_num(np.maximum(low - y, y - high), nan=1), 0, 1)

    def run():
        options = {"loss": distance, "max_risk": 0.08, "budget": 1, "storage": tmp_path / "study"}
        return tune("precomputed", outputs, y, **options).report

    outputs = pd.DataFrame({"prediction": X[:, 0], "scale": np.exp(2 * X[:, 1])})
    assert run().summary() == run().summary()


@pytest.mark.parametrize(
    ("model", "targets", "options", "message"),
    [
        ("gp", y > 0, {"risk": "posterior"}, "for classification.* or 'bayes': 'gp' has no posterior"),
        ("auto", y, {"risk": "posterior"}, "'gp' or 'mixture': 'auto' has no posterior"),
        ("auto", X > 0, {"by": "class", "loss": "false_negative_rate"}, "cannot be controlled by class"),
        ("bayes", X, {"risk": "posterior"}, "one target a row"),
        ("auto", y > 0, {"loss": "false_negative_rate", "max_loss": 0.5}, "max_loss cannot be 0.5"),
    ],
)
def test_what_cannot_be_done_says_what_can(model, targets, options, message):
    with pytest.raises(ValueError, match=message):
        tune(model, X, targets, **options)


def test_targets_that_a_simulator_cannot_give_are_refused_before_its_solves():
    solved = []

    def simulate(theta, X):
        solved.extend(X)
        return theta[0] + 0 * X

    draws, x = np.linspace(2, 3, 8)[:, None], np.random.default_rng(0).random(60)
    with pytest.raises(ValueError, match="outside the support: whole numbers"):
        tune(Posterior(simulate, lambda rate, _: stats.poisson(rate), draws), x, x)
    assert len(solved) < 10
    positive = Posterior(simulate, lambda median, _: stats.lognorm(1, scale=median), draws, nodes=2)
    with pytest.raises(RuntimeError, match="of the targets have an infinite score"):
        tune(positive, x, x - 0.5, space={})


def test_targets_that_are_simulated_for_counts_are_whole_numbers():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(80, 1))
    options = {"risk": "posterior", "support": "counts", "space": {}, "budget": 2}
    predictor = tune("bayes", x, rng.poisson(50 + 5 * x[:, 0]), **options)
    assert all(0 < trial.risk < 0.3 for trial in predictor.study.trials)
