import itertools
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from bqcp import Choice, Indices, Integer, Real, Study
from bqcp.search.reopen import read_study
from bqcp.search.space import Space, sobol_params

FIXTURE = Path(__file__).parent.parent / "fixtures" / "study_v2.sqlite"
KERNELS = {
    "kernel": Choice(["linear", "rbf", "poly"]),
    "gamma": Real(1e-3, 10, log=True, when={"kernel": ["rbf", "poly"]}),
    "degree": Integer(2, 4, when={"kernel": ["poly"]}),
    "bias": Choice([True, False], when={"degree": range(3, 5)}),
}


def expected_names(params):
    names = {"linear": [], "rbf": ["gamma"], "poly": ["gamma", "degree"]}[params["kernel"]]
    return ["kernel", *names, *["bias"] * (params.get("degree", 0) > 2)]


def evaluate(fold, params):
    if params["kernel"] == "linear":
        return 1.5 + 0.1 * fold
    return 1 + 0.2 * (np.log10(params["gamma"]) + 1) ** 2 + 0.2 * params.get("degree", 0) + 0.1 * fold


def test_a_knob_is_present_exactly_when_its_condition_and_its_parents_hold():
    draws = sobol_params(KERNELS, 64, seed=0)
    assert [list(params) for params in draws] == list(map(expected_names, draws))
    assert {len(params) for params in draws} == {1, 2, 3, 4}


def test_the_search_finds_the_best_branch_and_its_knob():
    study = Study(KERNELS, Indices(2)).optimize(evaluate, 24)
    assert all(list(trial.params) == expected_names(trial.params) for trial in study.trials)
    assert study.best.params["kernel"] == "rbf" and 0.05 < study.best.params["gamma"] < 0.2
    assert sum(trial.params == {"kernel": "linear"} for trial in study.trials) <= 2


def test_a_finite_space_tries_each_distinct_point_once():
    space = {"a": Choice([0, 1]), "b": Integer(0, 1), "c": Integer(1, 3, when={"a": [1], "b": [1]})}
    study = Study(space, Indices(1)).optimize(lambda _, params: 1 + sum(params.values()), 50)
    points = [(0, 0), (0, 1), (1, 0), *itertools.product([1], [1], [1, 2, 3])]
    assert sorted(tuple(trial.params.values()) for trial in study.trials) == points


def test_a_rare_continuous_branch_keeps_a_study_going():
    space = {"a": Integer(0, 5), "x": Real(0, 1, when={"a": [5]})}
    assert len(Study(space, Indices(1)).optimize(lambda _, params: 1 + params["a"], 9).trials) == 9


@pytest.mark.parametrize(
    ("start", "tried"),
    [
        ({"kernel": "linear", "gamma": "scale", "degree": 3, "bias": True}, {"kernel": "linear"}),
        ({"gamma": 1.0}, {"gamma": 1.0}),
    ],
)
def test_a_start_loses_only_the_knobs_that_are_known_to_be_inactive(start, tried):
    assert Study(KERNELS, Indices(1), start=start).ask().params == tried


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: Real(0, 1, when=["kernel"]), TypeError, "when must be a dict"),
        (lambda: Real(0, 1, when={"kernel": "rbf"}), TypeError, r"such as \['rbf'\]"),
        (lambda: Choice([1], when={"kernel": []}), ValueError, "never be used"),
        (lambda: Space({"x": Real(0, 1, when={"k": [1]})}), ValueError, "'k', which is not in the space"),
        (lambda: Space(KERNELS | {"x": Real(0, 1, when={"kernel": ["RBF"]})}), ValueError, "being 'RBF'"),
        (lambda: Space(KERNELS | {"x": Real(0, 1, when={"gamma": [1]})}), ValueError, "Choice or an Integer"),
        (lambda: Space({"a": Integer(0, 1, when={"a": [1]})}), ValueError, "circle: 'a' depends on 'a'"),
    ],
)
def test_bad_conditions_name_their_fault(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_conditional_knobs_can_be_compared_hashed_and_pickled():
    for knob in KERNELS.values():
        assert {pickle.loads(pickle.dumps(knob))} == {knob}
    assert KERNELS["degree"] != Integer(2, 4)


def test_a_file_of_the_second_format_opens_goes_on_and_knows_its_conditions(tmp_path):
    path = shutil.copy(FIXTURE, tmp_path)
    with pytest.raises(ValueError, match="space.degree was"):
        Study(KERNELS | {"degree": Integer(2, 4, when={"kernel": ["rbf"]})}, Indices(2), storage=path)
    study = Study(KERNELS, Indices(2), storage=path)
    assert len(study.trials) == 8 and read_study(FIXTURE.read_bytes()).trials == study.trials
    with pytest.warns(UserWarning, match="8 calls checked it"):
        study.optimize(evaluate, 9)
    for trial in study.trials:
        assert list(trial.params) == expected_names(trial.params)
        assert trial.size == pytest.approx(evaluate(trial.theta, trial.params))
