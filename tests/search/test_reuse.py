import dataclasses

import numpy as np
import pandas as pd
import pytest

from bqcp import Choice, Empirical, Gaussian, Indices, Integer, Real, Study
from bqcp.search.problem import Problem
from bqcp.search.recommendation import knob_importances
from bqcp.search.study import ProblemStudy

NARROW = {"x": Real(0, 1), "kind": Choice(["a", "b"])}
WIDE = {"x": Real(0, 2), "kind": Choice(["c", "b", "a"])}


def evaluate(theta, params):
    return 1 + (params["x"] - 1.3) ** 2 + 0.3 * (params["kind"] != "b") + 0.02 * np.sum(theta)


@pytest.fixture(scope="module")
def old():
    return Study(NARROW, Indices(3)).optimize(evaluate, 8)


def test_old_trials_are_not_evaluated_again_and_the_search_leaves_the_old_space(old):
    calls = []
    study = Study(WIDE, Indices(3), start=[old, {"x": 2, "kind": "c"}])
    study.optimize(lambda *point: calls.append(point[1]) or evaluate(*point), 18)
    assert study.trials[:8] == old.trials
    assert len(calls) == 10 and calls[0] == {"x": 2, "kind": "c"}
    assert study.best.params == {"x": pytest.approx(1.3, abs=0.15), "kind": "b"}


@pytest.mark.parametrize("measure", [Gaussian([5, -1], [[2, 1], [1, 3]]), Empirical([0.1, 0.7, 3.0])])
def test_a_resumed_study_takes_its_old_trials_once(measure, tmp_path):
    old = Study(NARROW, measure).optimize(evaluate, 4)
    Study(WIDE, measure, start=old, storage=tmp_path / "new").optimize(evaluate, 6)
    resumed = Study(WIDE, measure, start=old, storage=tmp_path / "new").optimize(evaluate, 7)
    assert resumed.trials == Study(WIDE, measure, start=old.trials).optimize(evaluate, 7).trials
    np.testing.assert_allclose([t.theta for t in resumed.trials[:4]], [t.theta for t in old.trials])
    assert Study(WIDE, measure, storage=tmp_path / "new").trials == resumed.trials


def test_new_trials_always_have_a_knob_that_the_old_ones_lack(old):
    study = Study(NARROW | {"y": Real(0, 1)}, Indices(3), start=old)
    study.optimize(lambda fold, params: evaluate(fold, params) + params["y"], 14)
    assert [trial.state for trial in study.trials] == ["done"] * 14


def test_failed_and_pending_trials_are_left_behind():
    old = Study(NARROW, Indices(3))
    trials = [old.ask() for _ in range(3)]
    old.tell(trials[0], np.nan)
    old.tell(trials[2], 2.0)
    assert Study(WIDE, Indices(3), start=old).trials == [dataclasses.replace(old.trials[2], number=0)]


def test_a_budget_that_the_old_trials_use_up_is_pointed_out(old):
    with pytest.warns(UserWarning, match="8 reused"):
        assert len(Study(WIDE, Indices(3), start=old).optimize(evaluate, 5).trials) == 8


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"space": NARROW | {"x": Real(2, 3)}}, "trial 0 in start has x="),
        ({"space": {"x": Real(0, 1)}}, "'kind', which is not in the space"),
        ({"measure": Gaussian([0, 0], 1)}, "1 coordinates, and the measure has 2"),
        ({"measure": Empirical([0.5, 7.5])}, "not one of the measure's points"),
        ({"max_risk": 0.1}, "needs a risk"),
    ],
)
def test_trials_that_do_not_fit_are_refused_before_anything_is_stored(old, change, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        Study(**{"space": WIDE, "measure": Indices(3)} | change, start=old, storage=tmp_path / "new")
    assert not list(tmp_path.iterdir())


def test_the_frame_has_a_row_for_each_trial_and_keeps_the_knobs_types():
    space = {"size": Choice([None, (1, 2)]), "n": Integer(1, 3, when={"size": [None]})}
    study = Study(space, Gaussian([0, 0], 1), max_risk=1, start=[{"size": None, "n": 2}, {"size": (1, 2)}])
    assert study.to_frame().empty
    study.tell(study.ask(), 2.0, [0.1, 0.2])
    study.tell(study.ask(), np.nan)
    frame = study.to_frame()
    assert " ".join(frame) == "state size risk_0 risk_1 param_size param_n theta_0 theta_1 error"
    assert frame.iloc[0, :6].tolist() == ["done", 2.0, 0.1, 0.2, None, 2]
    assert frame.param_size[1] == (1, 2) and frame.param_n[1] is pd.NA and np.isnan(frame["size"][1])
    np.testing.assert_array_equal(frame[["theta_0", "theta_1"]], [trial.theta for trial in study.trials])


def test_importances_are_the_knobs_shares_of_the_variance_of_the_log_size():
    space = {"idle": Real(0, 1), "weak": Real(0, 1), "strong": Real(0, 1)}
    study = ProblemStudy(Problem(space, Indices(2))).optimize(
        lambda _, p: np.exp(0.6 * p["strong"] + 0.3 * p["weak"]), 16
    )
    shares = knob_importances(study.surrogate())
    assert list(shares) == ["strong", "weak", "idle"]
    assert list(shares.values()) == pytest.approx([0.8, 0.2, 0], abs=0.08)
    flat = ProblemStudy(Problem(space, Indices(2))).optimize(lambda *_: 1.0, 3)
    assert set(knob_importances(flat.surrogate()).values()) == {0}
