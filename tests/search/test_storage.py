import json
import multiprocessing
import os
import pickle
import shutil
import signal
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from bqcp import Choice, Gaussian, Indices, Integer, Real, Study
from bqcp.search.problem import Problem
from bqcp.search.reopen import read_study
from bqcp.search.space import Fidelity
from bqcp.search.study import ProblemStudy
from bqcp.search.trials import Evaluation

SPACE = {"x": Real(0, 1), "n": Integer(1, 4), "kind": Choice(["a", None])}
FIXTURE = Path(__file__).parent.parent / "fixtures" / "study_v1.sqlite"
# A forked child has the imports already, which saves seconds a process.
fork = multiprocessing.get_context("fork")


def make(path, **changes):
    settings = {"space": SPACE, "measure": Indices(3), "max_risk": 0.5, "start": {"x": 0.9}} | changes
    return Study(**settings, storage=path)


def evaluate(fold, params):
    return 1 + params["x"] + 0.1 * params.get("n", 0) + 0.01 * fold, 1 - params["x"]


def logged(log, pause=0.0):
    """It holds the file's bare name, since a function that reads a file changes when the file does."""
    name = os.fsencode(log)

    def call(fold, params):
        with open(name, "a") as file:
            file.write(f"{os.getpid()}\n")
        time.sleep(pause)
        return evaluate(fold, params)

    return call


def wait_for_lines(log, count):
    deadline = time.monotonic() + 120
    while not (log.exists() and len(log.read_text().split()) >= count):
        assert time.monotonic() < deadline
        time.sleep(0.002)


def test_a_run_killed_again_and_again_ends_where_an_unbroken_one_does(tmp_path):
    unbroken = make(None).optimize(evaluate, 14)
    path, log = tmp_path / "study.sqlite", tmp_path / "calls"
    kills = [(1, 0.0), (4, 0.021), (8, 0.005), (10, 0.03), (12, 0.05)]
    for calls, delay in kills:
        child = fork.Process(target=lambda: make(path).optimize(logged(log, 0.02), 14))
        child.start()
        wait_for_lines(log, calls)
        time.sleep(delay)
        os.kill(child.pid, signal.SIGKILL)
        child.join()
    resumed = make(path).optimize(logged(log, 0.02), 14)
    assert resumed.trials == unbroken.trials
    assert resumed.best == unbroken.best
    assert len(log.read_text().split()) <= 14 + len(kills)
    assert {file.name for file in tmp_path.iterdir()} == {"calls", "study.sqlite"}


def test_a_trial_is_rerun_although_a_forked_worker_outlives_its_run(tmp_path):
    path, log = tmp_path / "study.sqlite", tmp_path / "calls"

    def fork_and_die(fold, params):
        if os.fork():
            os.kill(os.getpid(), signal.SIGKILL)
        logged(log, 60)(fold, params)
        os._exit(0)

    child = fork.Process(target=lambda: make(path).optimize(fork_and_die, 2))
    child.start()
    wait_for_lines(log, 1)
    try:
        assert [trial.state for trial in make(path).optimize(evaluate, 2, timeout=30).trials] == ["done"] * 2
    finally:
        os.kill(int(log.read_text()), signal.SIGKILL)
        child.join()


def test_two_processes_share_one_budget_and_repeat_nothing(tmp_path):
    path, log = tmp_path / "study.sqlite", tmp_path / "calls"
    both_working, waited = fork.Barrier(2), []

    def call(fold, params):
        if not waited:
            waited.append(both_working.wait(120))
        return logged(log, 0.01)(fold, params)

    children = [fork.Process(target=lambda: make(path).optimize(call, 10)) for _ in range(2)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0, 0]
    calls, trials = log.read_text().split(), make(path).trials
    assert (len(calls), len(set(calls))) == (10, 2)
    assert [trial.state for trial in trials] == ["done"] * 10
    assert len({(trial.theta, str(trial.params)) for trial in trials}) == 10


def test_an_asked_trial_stays_pending_until_it_is_told(tmp_path):
    path = tmp_path / "study.sqlite"
    asked = make(path).ask()
    study = make(path).optimize(evaluate, 2)
    assert [trial.state for trial in study.trials] == ["pending", "done", "done"]
    make(path).tell(asked.number, 3.0, 0.1)
    assert study.trials[0].size == 3.0


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (
            {"space": SPACE | {"x": Real(0, 2)}},
            r"space.x was 'Real\(0.0, 1.0\)' and is now 'Real\(0.0, 2.0\)'",
        ),
        ({"space": SPACE | {"kind": Choice([None, "a"])}}, "space.kind"),
        ({"measure": Indices(4)}, "measure"),
        ({"measure": Gaussian([0.0], [[1.0]])}, "measure"),
        ({"max_risk": 0.4}, "max_risk was 0.5 and is now 0.4"),
        ({"constraint": "worst"}, "constraint"),
        ({"seed": 1}, "seed"),
    ],
)
def test_another_problem_is_refused_and_nothing_changes(tmp_path, change, named):
    path = tmp_path / "study.sqlite"
    make(path).optimize(evaluate, 1)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=named):
        make(path, **change)
    assert path.read_bytes() == before


def test_stored_failures_say_how_to_start_again(tmp_path):
    for function in (lambda *_: 1 / 0, evaluate):
        with pytest.raises(RuntimeError, match="ZeroDivisionError.*use new storage"):
            make(tmp_path / "study.sqlite").optimize(function, 2)


def test_the_order_of_the_knobs_does_not_matter(tmp_path):
    first = make(tmp_path / "study.sqlite").optimize(evaluate, 3)
    assert make(tmp_path / "study.sqlite", space=dict(reversed(SPACE.items()))).trials == first.trials


def test_pickles_and_snapshots_carry_trials_and_artifacts(tmp_path):
    problem = Problem(SPACE, Indices(3), max_risk=0.5, start=[{"x": 0.9}])
    study = ProblemStudy(problem).optimize(
        lambda *point: Evaluation(*evaluate(*point), repr(point).encode()), 7
    )
    best = study.best
    (tmp_path / "copy.sqlite").write_bytes(study.snapshot())
    copies = [pickle.loads(pickle.dumps(study)), ProblemStudy(problem, tmp_path / "copy.sqlite")]
    following = study.ask()
    for copy in copies:
        assert copy.best == best
        assert copy.artifact(3) == repr((copy.trials[3].theta, copy.trials[3].params)).encode()
        assert copy.ask() == following


def changed(path, *statements):
    with closing(sqlite3.connect(path)) as connection, connection:
        for statement in statements:
            connection.execute(statement)
    return Path(path)


@pytest.mark.parametrize("version", [1, 3])
def test_a_study_is_rebuilt_from_its_file_alone(tmp_path, version):
    fixture = FIXTURE.with_name(f"study_v{version}.sqlite")
    original, rebuilt = make(shutil.copy(fixture, tmp_path)), read_study(fixture.read_bytes())
    assert (
        len(original.trials) == 9
        and original.trials[1].size == evaluate(original.trials[1].theta, original.trials[1].params)[0]
    )
    assert (rebuilt.trials, rebuilt.best, rebuilt.ask()) == (original.trials, original.best, original.ask())


@pytest.mark.parametrize("is_released", [False, True], ids=["data", "text"])
def test_every_kind_of_knob_comes_back_from_a_file(tmp_path, monkeypatch, is_released):
    options = [-np.inf, "it's <a 0123456789abcdef>", (1, [None, 2.0]), np.arange(3)]
    measure, path = Gaussian([0.0], 1.0), tmp_path / "study.sqlite"
    space = {"a": Choice(options), "b": Real(1, 2, True, when={"a": options[2:]}), "f": Fidelity(1, 9)}
    space |= {"n": Integer(-1, 1), "m": Integer(1, 9, True, when={"n": [-1]})}
    Study(space, measure, start=[{"a": option, "f": 9} for option in options], storage=path).optimize(
        lambda *_: 1, 4
    )
    if is_released:
        changed(path, "DROP TABLE study_notes", "UPDATE formats SET version = 2 WHERE kind = 'study'")
    else:
        monkeypatch.delattr("bqcp.search.reopen._migrate")
    contents = path.read_bytes()
    found = [trial.params["a"] for trial in read_study(contents, measure).trials]
    assert found[:3] == options[:3] and repr(found[3]).startswith("<ndarray ")
    for broken, message in [(contents, "does not hold its Gaussian"), (contents[:300], "damaged")]:
        with pytest.raises(ValueError, match=message):
            read_study(broken)


def test_hyperparameters_of_another_kernel_are_ignored(tmp_path):
    """With a fidelity, released files hold three more of them."""
    path, bare = tmp_path / "study.sqlite", tmp_path / "bare.sqlite"
    make(path).optimize(evaluate, 7)
    changed(shutil.copy(path, bare), "DELETE FROM fits")
    with closing(sqlite3.connect(path)) as connection:
        fits = json.loads(connection.execute("SELECT fit FROM fits").fetchone()[0])
    longer = {name: fit | {"values": [*fit["values"], 9, 9, 9]} for name, fit in fits.items()}
    changed(path, f"UPDATE fits SET fit = '{json.dumps(longer)}'")
    assert make(path).ask() == make(bare).ask()


class Model:
    """A function with weights, which counts its own calls."""

    def __init__(self, slope=1.0, noise=0.0, seed=0, remark=""):
        self.slope, self.noise, self.rng, self.remark, self.calls = (
            slope,
            noise,
            np.random.default_rng(seed),
            remark,
            0,
        )

    def __call__(self, fold, params):
        self.calls += 1
        size, risk = evaluate(fold, params)
        return size + self.slope * (params["x"] > 0.6) + self.noise * self.rng.normal(), risk


@pytest.mark.filterwarnings("error")
def test_an_unchanged_function_resumes_for_nothing(tmp_path):
    path = tmp_path / "study.sqlite"
    make(path).optimize(first := Model(), 5)
    make(path).optimize(first, 6).optimize(first, 7)
    make(path).optimize(second := Model(), 8)
    assert (first.calls, second.calls) == (7, 1)


@pytest.mark.parametrize("noise", [0, 0.01])
def test_a_mended_function_is_checked_once_and_another_is_refused(tmp_path, noise):
    path = tmp_path / "study.sqlite"
    trials = make(path).optimize(Model(noise=noise), 8).trials
    for other in (Model(2.0, noise, seed=1), lambda fold, params: (1.0, 0.0)):
        with pytest.raises(
            ValueError, match="another evaluate: its answers to 8 of the stored trials differ"
        ):
            make(path).optimize(other, 8)
    assert make(path).trials == trials

    checks = 24 if noise else 8
    with pytest.warns(UserWarning, match=f"{checks} calls checked it"):
        study = make(path).optimize(mended := Model(noise=noise, seed=1, remark="mended"), 9)
    assert mended.calls == checks + 1 and f"9 trials, {checks} calls to check them" in repr(study)
    make(path).optimize(again := Model(noise=noise, seed=1, remark="mended"), 10)
    assert again.calls == 1


def test_a_function_that_fails_on_stored_trials_changes_nothing(tmp_path):
    trials = make(tmp_path / "study.sqlite").optimize(evaluate, 3).trials
    with pytest.raises(ZeroDivisionError, match="while checking"):
        make(tmp_path / "study.sqlite").optimize(lambda *_: 1 / 0, 5)
    assert make(tmp_path / "study.sqlite").trials == trials


def test_reused_trials_are_not_evaluated_to_check_a_function(tmp_path):
    old = make(None).optimize(Model(), 5)
    make(tmp_path / "study.sqlite", start=old).optimize(model := Model(), 6)
    assert model.calls == 1


def test_a_file_of_the_first_format_opens_and_goes_on(tmp_path):
    study = make(shutil.copy(FIXTURE, tmp_path))
    trials = study.trials
    assert [trial.state for trial in trials] == ["done"] * 7 + ["failed", "pending"]
    assert trials[0].params == {"x": 0.9}
    for trial in trials[:7]:
        np.testing.assert_allclose((trial.size, trial.risk), evaluate(trial.theta, trial.params))
    with pytest.warns(UserWarning, match="7 calls checked it"):
        assert study.optimize(evaluate, 9).best.feasible


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("UPDATE formats SET version = 99", "99"),
        ("UPDATE trials SET codes = '[1' WHERE number = 2", "damaged at trial 2"),
        ("UPDATE trials SET size = NULL WHERE number = 1", "damaged at trial 1"),
        ("UPDATE trials SET risk = '\"high\"' WHERE number = 1", "damaged at trial 1"),
        ("DELETE FROM trials WHERE number = 3", "damaged at trial 3"),
    ],
)
def test_damaged_and_newer_files_are_refused(tmp_path, statement, message):
    path = changed(shutil.copy(FIXTURE, tmp_path), statement)
    with pytest.raises(ValueError, match=message):
        make(path)
