import multiprocessing
import os
import pickle
import signal
import threading
import time
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

from bqcp import Indices, Integer, Real, Study
from bqcp.runner import Runner
from bqcp.search.problem import Problem
from bqcp.search.study import ProblemStudy, solve

SPACE = {"x": Real(0, 1), "y": Real(0, 1)}


def bowl(theta, params):
    return 1 + (params["x"] - 0.3) ** 2 + (params["y"] - 0.6) ** 2


def states(study):
    return [trial.state for trial in study.trials]


@pytest.mark.parametrize("failure", ["raise", np.nan, np.inf])
def test_failures_are_recorded_and_the_study_goes_on(failure):
    def evaluate(theta, params):
        if params["n"] != 2:
            return params["n"]
        return 1 / 0 if failure == "raise" else failure

    study = Study({"n": Integer(1, 3)}, Indices(1)).optimize(evaluate, 3)
    (failed,) = [trial for trial in study.trials if trial.state == "failed"]
    assert (failed.params, failed.size) == ({"n": 2}, None)
    assert ("ZeroDivisionError" if failure == "raise" else str(failure)) in failed.error
    assert study.best.params == {"n": 1}


def test_the_search_steers_around_a_region_that_fails():
    study = Study(SPACE, Indices(1))
    study.optimize(lambda _, params: np.nan if params["x"] > 0.5 else bowl(0, params), 25)
    assert states(study)[10:].count("failed") <= 3  # uniform draws would fail 7.5 times
    assert study.best.size < 1.005


def test_a_fold_that_always_fails_is_not_asked_for_over_and_over():
    study = Study(SPACE, Indices(3)).optimize(lambda fold, params: bowl(0, params) if fold else np.nan, 20)
    assert states(study).count("failed") <= 8
    assert study.best.size < 1.05


@pytest.mark.parametrize(("budget", "spent"), [(3, 3), (500, 20)])
def test_a_study_in_which_all_fail_stops_with_the_cause(budget, spent):
    study = Study(SPACE, Indices(2))
    with pytest.raises(RuntimeError, match="KeyError: 'typo'") as caught:
        study.optimize(lambda _, params: params["typo"], budget)
    assert isinstance(caught.value.__cause__, KeyError)
    assert states(study) == ["failed"] * spent
    with pytest.raises(ValueError, match="no trial has succeeded.*typo"):
        _ = study.best


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (None, "numeric"),
        ("1", "numeric"),
        (1.0, "needs a risk"),
        ((1, 2, 3), "3 values"),
        ((1, [0, 0, 0]), "2 risks"),
    ],
)
def test_a_malformed_result_stops_at_once_and_its_trial_is_rerun(value, message):
    study = Study(SPACE, Indices(2), max_risk=[0.1, 0.1])
    with pytest.raises((TypeError, ValueError), match=message):
        study.optimize(lambda *_: value, 5)
    assert states(study.optimize(lambda *_: (1.0, [0, 0]), 1)) == ["done"]


def test_ctrl_c_leaves_a_usable_study_that_resumes():
    calls = []

    def evaluate(theta, params):
        calls.append(params)
        if len(calls) == 4:
            signal.raise_signal(signal.SIGINT)
        return bowl(theta, params)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.warns(UserWarning, match="interrupted"):
            study = ProblemStudy(Problem(SPACE, Indices(2))).optimize(evaluate, 8)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert study.interrupted and states(study) == ["done"] * 3 + ["pending"]
    assert study.best.params in calls[:3]
    assert study.optimize(evaluate, 8).trials == Study(SPACE, Indices(2)).optimize(bowl, 8).trials
    assert not study.interrupted


def test_no_trial_starts_after_the_timeout(monkeypatch):
    study = Study(SPACE, Indices(2))
    monkeypatch.setattr("bqcp.runner.monotonic", lambda: 60.0 * states(study).count("done"))
    assert states(study.optimize(bowl, 10, timeout=150)) == ["done"] * 3


def test_the_callback_sees_each_finished_trial():
    seen = []
    assert Study(SPACE, Indices(2)).optimize(bowl, 3, callback=seen.append).trials == seen


@pytest.mark.parametrize(("workers", "expected"), [(None, 4), (2, 2)])
def test_every_worker_is_kept_busy_and_no_more(workers, expected):
    barrier, study, in_flight = threading.Barrier(expected), Study(SPACE, Indices(2)), []

    def evaluate(theta, params):
        barrier.wait(120)
        in_flight.append(states(study).count("pending"))
        return bowl(theta, params)

    with ThreadPoolExecutor(4) as executor:
        study.optimize(evaluate, 8, executor=executor, workers=workers)
    assert states(study) == ["done"] * 8
    assert max(in_flight) == expected


def test_a_slow_trial_does_not_hold_up_the_others():
    release, order = threading.Event(), []

    def evaluate(theta, params):
        assert params["x"] != 0.123 or release.wait(120)
        return bowl(theta, params)

    def note(trial):
        order.append(trial.number)
        if len(order) == 5:
            release.set()

    with ThreadPoolExecutor(2) as executor:
        study = Study(SPACE, Indices(2), start={"x": 0.123, "y": 0.0})
        study.optimize(evaluate, 6, executor=executor, callback=note)
    assert order == [1, 2, 3, 4, 5, 0]


def kill_own_worker_at_two(theta, params):
    if params["n"] == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0.05)
    return params["n"]


def test_only_the_trial_that_kills_a_process_pool_is_recorded_as_failed():
    study, pools = Study({"n": Integer(1, 5)}, Indices(1)), 0
    while states(study).count("done") + states(study).count("failed") < 5:
        pools += 1
        with ProcessPoolExecutor(3, multiprocessing.get_context("fork")) as executor:
            try:
                study.optimize(kill_own_worker_at_two, 5, executor=executor)
            except BrokenExecutor as error:
                assert "new executor" in str(error) and pools <= 2
    assert {trial.params["n"]: trial.size for trial in study.trials} == {1: 1, 2: None, 3: 3, 4: 4, 5: 5}


def test_a_dask_cluster_finishes_although_a_worker_is_killed(tmp_path):
    distributed = pytest.importorskip("distributed")
    marker = str(tmp_path / "killed")

    def evaluate(theta, params):
        import os

        if params["x"] == 0.5 and not os.path.exists(marker):
            open(marker, "w").close()
            os.kill(os.getpid(), 9)
        return 1 + params["x"]

    study = Study(SPACE, Indices(2), start=[{"x": 0.9, "y": 0.1}, {"x": 0.7, "y": 0.1}, {"x": 0.5, "y": 0.1}])
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            local_directory=str(tmp_path),
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        assert Runner(client.get_executor(pure=False)).workers == 2
        study.optimize(evaluate, 8, executor=client.get_executor(pure=False))
    assert os.path.exists(marker)
    assert [trial.size for trial in study.trials] == [1 + trial.params["x"] for trial in study.trials]
    assert states(study) == ["done"] * 8


class Bowl(Problem):
    """A workflow's problem. It holds rows, and raises `fault` at its fourth trial."""

    budget, fewest_trials, origin = 8, 3, "these rows"

    def __init__(self, fault=None, **attributes):
        super().__init__(SPACE, Indices(2))
        self.rows, self.fault, self.threads = "secret rows", fault, []
        vars(self).update(attributes)

    def evaluate(self, theta, params):
        self.threads.append(threading.current_thread())
        if self.fault and len(self.threads) == 4:
            raise self.fault
        return bowl(theta, params)


def test_a_problem_gets_the_trials_of_a_plain_study_which_keeps_none_of_its_rows(capsys):
    study = solve(Bowl(), runner := Runner(progress=True))
    assert study.trials == Study(SPACE, Indices(2)).optimize(bowl, 8).trials
    assert (study.spent, runner.calls, study.problem.origin) == (8, 8, "these rows")
    assert "Searching: 8 done" in capsys.readouterr().err
    assert b"secret" not in pickle.dumps(study)


def stop(trial):
    raise StopIteration


@pytest.mark.parametrize(("timeout", "callback"), [(0, None), (None, stop)])
def test_the_fewest_trials_run_whatever_the_clock_or_the_callback_say(timeout, callback):
    assert states(solve(Bowl(), Runner(timeout=timeout), callback=callback)) == ["done"] * 3


@pytest.mark.parametrize("is_cheap", [True, False])
def test_only_a_cheap_problem_stays_off_the_executor(is_cheap):
    with ThreadPoolExecutor(2) as executor:
        solve(problem := Bowl(is_cheap=is_cheap), runner := Runner(executor))
    assert (set(problem.threads) == {threading.current_thread()}) == is_cheap
    assert runner.calls == (0 if is_cheap else 8)


def test_ctrl_c_stops_a_workflows_runner_and_a_strict_problem_raises_whatever_it_meets():
    with pytest.warns(UserWarning, match="interrupted"):
        study = solve(Bowl(KeyboardInterrupt), runner := Runner())
    assert study.interrupted and study.spent == 3 and runner.seconds_left == 0
    for fault in (KeyboardInterrupt, ZeroDivisionError):
        with pytest.raises(fault):
            solve(Bowl(fault, is_strict=True), Runner())


def test_a_problem_may_aim_inside_its_limits():
    class Cautious(Problem):
        budget = 14

        def evaluate(self, theta, params):
            return params["x"], 1 - params["x"]

        def aim(self, records):
            return self.max_risk / 2

    study = solve(Cautious({"x": Real(0, 1)}, Indices(1), max_risk=0.6), Runner())
    assert np.median([trial.risk for trial in study.trials[7:]]) == pytest.approx(0.3, abs=0.02)
