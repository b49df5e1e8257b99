import shutil
import signal
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pyro
import pytest
import torch
from pyro.distributions import Normal
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import BayesianRidge, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from bqcp import PyroPosterior, Real, tune
from bqcp.models.bayes import BayesModel
from bqcp.models.gp import GPModel

x = np.arange(120) / 120
X, y = np.column_stack([x, x * 37 % 1]), x + np.arange(120) * 53 % 17 / 64
SPACE = {"alpha": Real(1e-3, 100, log=True)}
pytestmark = pytest.mark.filterwarnings("ignore:the rows look sorted")


class Counted(Ridge):
    fits = 0
    interrupt_at = None

    def fit(self, X, y):
        Counted.fits += 1
        if Counted.fits == Counted.interrupt_at:
            raise KeyboardInterrupt
        return super().fit(X, y)


@pytest.fixture(autouse=True)
def _reset():
    Counted.fits, Counted.interrupt_at = 0, None


def test_a_larger_budget_goes_on_as_an_unbroken_run_would(tmp_path):
    tune(Counted(), X, y, space=SPACE, budget=5, storage=tmp_path / "study")
    resumed = tune(Counted(), X, y, space=SPACE, budget=9, storage=tmp_path / "study")
    assert Counted.fits == 9 + 2
    unbroken = tune(Counted(), X, y, space=SPACE, budget=9)
    assert resumed.study.trials == unbroken.study.trials and resumed.threshold_ == unbroken.threshold_


KILLED = """
import os, signal, numpy as np, bqcp
from sklearn.linear_model import Ridge
class Counted(Ridge):
    fits = 0
    def fit(self, X, y):
        Counted.fits += 1
        if Counted.fits == 6:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().fit(X, y)
space = {"alpha": bqcp.Real(1e-3, 100, log=True)}
bqcp.tune(Counted(), np.load("X.npy"), np.load("y.npy"), space=space, budget=8, storage="study")
print(Counted.fits)
"""


def test_a_kill_costs_only_the_fit_in_flight(tmp_path):
    np.save(tmp_path / "X", X)
    np.save(tmp_path / "y", y)
    (tmp_path / "script.py").write_text(KILLED)
    run = partial(subprocess.run, [sys.executable, "script.py"], cwd=tmp_path, capture_output=True)
    assert run().returncode == -signal.SIGKILL
    assert int(run().stdout) == 3 + 1
    with pytest.warns(UserWarning, match="8 stored trials were made again"):  # This class has other code.
        resumed = tune(Counted(), X, y, space=SPACE, budget=8, storage=tmp_path / "study")
    assert resumed.study.trials == tune(Counted(), X, y, space=SPACE, budget=8).study.trials


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": y + (np.arange(120) == 7)}, "hash of y"),
        ({"X": X[::-1]}, "hash of X"),
        ({"model": Counted(alpha=2)}, "hash of the model"),
        ({"seed": 1}, "seed was 0"),
        ({"confidence": 0.8}, "confidence"),
        ({"space": {"alpha": Real(1, 2)}}, "space.alpha"),
    ],
)
def test_another_job_is_refused_and_nothing_changes(tmp_path, change, message):
    job = {"model": Counted(), "X": X, "y": y, "space": SPACE, "budget": 2, "storage": tmp_path / "study"}
    tune(**job)
    before = (tmp_path / "study").read_bytes()
    with pytest.raises(ValueError, match=message):
        tune(**job | change)
    assert (tmp_path / "study").read_bytes() == before and Counted.fits == 3


def test_a_frozen_model_is_known_by_its_outputs(tmp_path):
    tune(FrozenEstimator(Ridge().fit(X, y)), X, y, storage=tmp_path / "study")
    with pytest.raises(ValueError, match="the model's outputs have changed"):
        tune(FrozenEstimator(Ridge().fit(X, -y)), X, y, storage=tmp_path / "study")


def test_a_study_with_no_record_of_its_data_is_not_resumed(tmp_path):
    tune(Ridge(), X, y, space=SPACE, budget=2).save(tmp_path)
    with pytest.raises(ValueError, match="no record of its data"):
        tune(Ridge(), X[::-1], y[::-1], space=SPACE, storage=tmp_path / "study.sqlite")


def test_a_built_in_model_is_never_fitted_twice(tmp_path, monkeypatch):
    first = tune("gp", X, y, budget=3, storage=tmp_path / "study")
    monkeypatch.setattr(GPModel, "fit", lambda *_: pytest.fail("refitted"))
    again = tune("gp", X, y, budget=3, storage=tmp_path / "study")
    np.testing.assert_allclose(again.predict_interval(X), first.predict_interval(X), rtol=1e-12)


def test_folds_of_the_default_are_never_fitted_twice(tmp_path, monkeypatch):
    calls, fit = [], BayesianRidge.fit
    monkeypatch.setattr(BayesianRidge, "fit", lambda *args: calls.append(1) or fit(*args))
    with ThreadPoolExecutor(2) as executor:
        tune(BayesianRidge(), X, y, budget=7, storage=tmp_path / "study", executor=executor)
    tune(BayesianRidge(), X, y, budget=7, storage=tmp_path / "study")
    assert len(calls) == 5 + 2


def test_ctrl_c_leaves_a_calibrated_predictor():
    Counted.interrupt_at = 4
    with pytest.warns(UserWarning, match="interrupted"):
        predictor = tune(Counted(), X, y, space=SPACE)
    assert predictor.report.evaluations == 3 and "interrupted" in str(predictor.report)
    assert np.isfinite(predictor.predict_interval(X)).all()


def test_a_time_limit_still_evaluates_the_default():
    predictor = tune(Counted(), X, y, space=SPACE, timeout=0)
    assert [trial.params for trial in predictor.study.trials] == [{"alpha": 1.0}]


def test_trials_run_on_an_executor():
    with ThreadPoolExecutor(3) as executor:
        predictor = tune(Ridge(alpha=100), X, y, space=SPACE, budget=12, executor=executor)
    assert predictor.report.evaluations == 12 and predictor.model_.alpha < 20


def test_trials_run_in_other_processes():
    with ProcessPoolExecutor(1) as executor:
        predictor = tune(Ridge(), X, y, space=SPACE, budget=2, executor=executor)
    assert predictor.study.trials == tune(Ridge(), X, y, space=SPACE, budget=2).study.trials


FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize("version", [1, 2])
def test_storage_of_each_version_resumes_without_repeating_a_trial(tmp_path, version):
    storage = shutil.copy(FIXTURES / f"tuning-{version}.sqlite", tmp_path)
    predictor = tune(Counted(), X, y, space=SPACE, budget=4, storage=storage)
    assert Counted.fits == 1 and len(predictor.study.trials) == 4
    assert predictor.study.trials[0].params == {"alpha": 1.0}
    assert predictor.predict_set(X).contains(y).mean() > 0.8


def test_storage_of_version_1_knows_a_frozen_model(tmp_path):
    storage = shutil.copy(FIXTURES / "tuning-1-frozen.sqlite", tmp_path)
    outputs = {"prediction": x, "scale": 1 + X[:, 1]}
    assert len(tune("precomputed", outputs, y, budget=1, storage=storage).study.trials) == 9


def test_storage_of_version_1_knows_a_pyro_posterior(tmp_path):
    def line(X, y=None):
        slope = pyro.sample("slope", Normal(0.0, 1.0))
        with pyro.plate("rows", len(X)):
            pyro.sample("obs", Normal(slope * X[:, 0], 0.25), obs=y)

    model = PyroPosterior(line, {"slope": torch.tensor([0.75, 1.25], dtype=torch.float64)})
    storage = shutil.copy(FIXTURES / "tuning-1-pyro.sqlite", tmp_path)
    assert len(tune(model, X, y, space={}, storage=storage).study.trials) == 1


def test_a_frozen_model_may_differ_by_rounding_and_in_its_attributes(tmp_path):
    model = BayesianRidge().fit(X, y)
    first = tune(FrozenEstimator(model), X, y, budget=8, storage=tmp_path / "study")
    model.set_params(tol=0.5).coef_ *= 1 + 1e-7
    again = tune(FrozenEstimator(model), X, y, budget=1, storage=tmp_path / "study")
    assert again.study.trials == first.study.trials


class Config:
    """No hash of source code or globals can see into this object."""

    factor = 1.0


CONFIG, FACTOR = Config(), 1.0


def helper():
    return FACTOR


def scaled(X):
    return X * FACTOR


class ReadsGlobal(Ridge):
    def fit(self, X, y):
        return super().fit(X, y * FACTOR)


def miss_costs(cost):
    return lambda sets, y: ~sets.contains(y) / cost()


def with_closure():
    config = CONFIG
    return lambda alpha=1.0: Ridge(alpha * config.factor)


@pytest.mark.parametrize(
    "options",
    [
        {"model": lambda alpha=1.0: Ridge(alpha * FACTOR)},
        {"model": lambda alpha=1.0: Ridge(alpha * helper())},
        {"model": lambda alpha=1.0: Ridge(alpha * CONFIG.factor)},
        {"model": lambda alpha=1.0: Ridge(alpha**CONFIG.factor), "budget": 2},  # The default is the same.
        {"model": with_closure()},
        {"model": ReadsGlobal()},
        {"model": ReadsGlobal(), "space": None, "time": np.arange(120), "confidence": 0.7},
        {"model": make_pipeline(FunctionTransformer(scaled), Ridge()), "space": {}},
        {"conformity_score": lambda outputs, y: abs(y.T - outputs.prediction * FACTOR).T},
        {"conformity_score": lambda outputs, y: abs(y.T - outputs.prediction * CONFIG.factor).T},
        {"loss": miss_costs(helper), "max_risk": 0.3},
        {"loss": miss_costs(lambda: CONFIG.factor), "max_risk": 0.3},
    ],
)
def test_a_change_in_what_the_users_code_reads_is_refused(tmp_path, monkeypatch, options):
    call = {
        "model": Ridge(),
        "X": X,
        "y": y,
        "space": SPACE,
        "budget": 1,
        "storage": tmp_path / "study",
    } | options
    first = tune(**call)
    with monkeypatch.context() as patch:
        patch.setitem(globals(), "FACTOR", 2.0)
        patch.setattr(Config, "factor", 2.0)
        with pytest.raises(ValueError, match="have changed"):
            tune(**call)
    assert tune(**call).study.trials == first.study.trials


def test_a_function_that_builds_another_model_each_time_resumes(tmp_path):
    def build(alpha=1.0):
        return Counted(alpha, random_state=np.random.default_rng().integers(2**30))

    for _ in range(2):
        tune(build, X, y, space=SPACE, budget=3, storage=tmp_path / "study")
    assert Counted.fits == 3 + 2


@pytest.mark.parametrize("space", [SPACE, None])
def test_a_failure_before_any_paid_work_does_not_block_the_next_run(tmp_path, space):
    with pytest.raises((RuntimeError, ValueError), match="NaN"):
        tune(Ridge(), X * np.nan, y, space=space, budget=2, storage=tmp_path / "study")
    assert tune(Ridge(), X, y, space=space, budget=2, storage=tmp_path / "study").threshold_ < 1


def test_trials_survive_a_failure_of_the_final_fit(tmp_path):
    Counted.interrupt_at = 4
    with pytest.raises(KeyboardInterrupt):
        tune(Counted(), X, y, space=SPACE, budget=3, storage=tmp_path / "study")
    tune(Counted(), X, y, space=SPACE, budget=3, storage=tmp_path / "study")
    assert Counted.fits == 4 + 1


def test_a_fold_that_fails_loses_no_other_folds_fit(tmp_path, monkeypatch):
    calls, fit = [], BayesianRidge.fit

    def fails_once(*arguments):
        calls.append(1)
        if len(calls) == 2:
            raise MemoryError
        return fit(*arguments)

    monkeypatch.setattr(BayesianRidge, "fit", fails_once)
    with ThreadPoolExecutor(1) as executor, pytest.raises(MemoryError):
        tune(BayesianRidge(), X, y, budget=7, storage=tmp_path / "study", executor=executor)
    tune(BayesianRidge(), X, y, budget=7, storage=tmp_path / "study")
    assert len(calls) == 5 + 2  # the failed fold again, and the final fit


FITS = []


def a_class(bug=None, shift=0):
    """Classes of one name, whose `fit` holds the value of `bug` and of `shift`."""

    class Own(Ridge):
        def fit(self, X, y):
            FITS.append(self.alpha)
            if len(X) == bug:
                raise MemoryError
            return super().fit(X, y + shift)

    return Own()


@pytest.mark.parametrize("space", [SPACE, None])
def test_a_mended_model_is_checked_once_and_any_other_is_refused(tmp_path, space):
    call = {
        "X": X,
        "y": y,
        "space": space,
        "budget": 3,
        "calibration_size": 30,
        "storage": tmp_path / "study",
    }
    with pytest.raises(MemoryError):
        tune(a_class(bug=90), **call)  # in the final fit
    before = call["storage"].read_bytes()
    with pytest.raises(ValueError, match="of the stored (fits|trials) differ"):
        tune(a_class(shift=0.1), **call)
    assert call["storage"].read_bytes() == before
    FITS.clear()
    with pytest.warns(UserWarning, match="They agree"):
        report = tune(a_class(), **call).report
    assert len(FITS) == 3 + 1 and report.cost == {"fits": 3 + 3 + 1}  # stored, checking and final
    FITS.clear()
    assert tune(a_class(), **call).report.cost == {"fits": 3 + 1} and len(FITS) == 1


def test_a_function_may_be_rewritten_if_its_trials_come_out_the_same(tmp_path):
    call = {"X": X, "y": y, "space": SPACE, "budget": 2, "storage": tmp_path / "study"}
    first = tune(lambda alpha=1.0: Ridge(alpha), **call)
    with pytest.raises(ValueError, match="have changed"):
        tune(lambda alpha=1.0: Ridge(2 * alpha), **call)
    with pytest.warns(UserWarning, match="They agree"):
        assert tune(lambda alpha=1.0: Ridge(alpha=alpha + 0), **call).study.trials == first.study.trials


def test_a_function_that_builds_a_built_in_model_never_gets_anothers_stored_fit(tmp_path):
    tune(lambda: BayesModel("regression"), X, y, budget=1, storage=tmp_path / "study")
    with pytest.raises(ValueError, match="have changed"):
        tune(lambda: GPModel("regression"), X, y, budget=1, storage=tmp_path / "study")


def test_a_model_that_was_fitted_in_between_is_not_checked(tmp_path):
    model, call = Counted(), {"space": SPACE, "budget": 2, "storage": tmp_path / "study"}
    tune(model, X, y, **call)
    tune(model.fit(X, y), X, y, **call)
    assert Counted.fits == 3 + 1 + 1


@pytest.mark.parametrize("version", [1, 2])
def test_storage_of_each_version_refuses_another_model(tmp_path, version):
    storage = shutil.copy(FIXTURES / f"tuning-{version}.sqlite", tmp_path)
    with pytest.raises(ValueError, match="hash of the model"):
        tune(Counted(fit_intercept=False), X, y, space=SPACE, budget=4, storage=storage)
    with pytest.raises(ValueError, match="have changed"):
        tune(lambda alpha=1.0: Counted(alpha, fit_intercept=False), X, y, space=SPACE, storage=storage)
    assert len(tune(Counted(), X, y, space=SPACE, budget=4, storage=storage).study.trials) == 4
