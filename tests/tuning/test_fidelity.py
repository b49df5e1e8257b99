"""Cheap trials, conditional knobs, and the reuse of an earlier study."""

import numpy as np
import pytest
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression, Ridge

from bqcp import Choice, Indices, Real, Study, tune

rng = np.random.default_rng(0)
X = rng.normal(size=(400, 2))
y = X[:, 0] + X[:, 1] + 0.2 * rng.normal(size=400)
SPACE = {"a": Real(-1, 3), "b": Real(-1, 3)}
EPOCHS = {"epochs": (1, 27)}
FITS = []


class Trained(RegressorMixin, BaseEstimator):
    """The best slopes are 1. With `lure`, short training makes others look better."""

    def __init__(self, a=0.0, b=0.0, epochs=5, lure=0.0):
        self.a, self.b, self.epochs, self.lure = a, b, epochs, lure

    def fit(self, X, y):
        FITS.append((self.epochs, frozenset(X[:, 0])))
        self.slopes_ = np.array([self.a, self.b]) - self.lure * np.log(27 / self.epochs)
        return self

    def predict(self, X):
        return X @ self.slopes_ + 0.1 / self.epochs


@pytest.fixture(autouse=True)
def _reset():
    FITS.clear()


def error(predictor):
    return np.abs(predictor.model_.slopes_ - 1).max()


def test_cheap_trials_stay_within_the_budget_and_the_final_fit_is_full():
    cheap = tune(Trained(), X, y, space=SPACE, fidelity=EPOCHS, budget=6)
    epochs = [trial.params["epochs"] for trial in cheap.study.trials]
    assert [each for each, _ in FITS] == [*epochs, 27] and {type(each) for each in epochs} == {int}
    assert 5 < sum(epochs) / 27 <= 6 and len(epochs) > 8 and set(epochs) <= {1, 3, 9, 27}
    assert cheap.model_.epochs == cheap.report.params["epochs"] == cheap.study.best.params["epochs"] == 27
    assert cheap.report.cost == pytest.approx({"fits": len(FITS), "full_fits": 1 + sum(epochs) / 27})


def test_a_small_budget_is_enough_to_try_the_cheap_leader_in_full():
    predictor = tune(Trained(), X, y, space=SPACE, fidelity=EPOCHS, budget=4)
    default, promoted = (trial for trial in predictor.study.trials if trial.params["epochs"] == 27)
    leader = min(predictor.study.trials[1 : promoted.number], key=lambda trial: trial.size)
    assert predictor.report.params == promoted.params == leader.params | {"epochs": 27} != default.params


def test_a_misleading_low_fidelity_does_not_decide():
    assert error(tune(Trained(lure=1.0), X, y, space=SPACE, fidelity=EPOCHS, budget=16)) < 0.4


def test_shares_of_rows_are_nested_and_the_final_fit_has_all():
    predictor = tune(Trained(), X, y, space=SPACE, fidelity="rows", budget=4)
    trials, final = predictor.study.trials, FITS[-1][1]
    assert len(final) == predictor.report.tuning_rows and set(predictor.report.params) == set(SPACE)
    for trial, (_, rows) in zip(trials, FITS, strict=False):
        assert len(rows) == pytest.approx(0.8 * trial.params["rows"] * len(final), abs=2) and rows < final
    assert trials[0].theta == trials[1].theta and FITS[1][1] < FITS[0][1]


def test_a_share_of_rows_keeps_every_class():
    labels = np.where(X[:, 0] > 1.9, "rare", "common")
    space = {"C": Real(0.01, 10, log=True)}
    assert tune(LogisticRegression(), X, labels, space=space, fidelity="rows", budget=2).report.failures == 0


def test_a_search_with_a_fidelity_resumes_as_an_unbroken_one(tmp_path):
    call = {"model": Trained(), "X": X, "y": y, "space": SPACE, "fidelity": EPOCHS}
    tune(**call, budget=3, storage=tmp_path / "study")
    resumed = tune(**call, budget=4, storage=tmp_path / "study")
    assert resumed.study.trials == tune(**call, budget=4).study.trials
    with pytest.raises(ValueError, match="fidelity"):
        tune(**call | {"fidelity": {"epochs": (1, 81)}}, storage=tmp_path / "study")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fidelity": "epochs"}, "must be 'rows', or one parameter"),
        ({"fidelity": {"epochs": (1, 9), "lure": (1, 2)}}, "one parameter"),
        ({"fidelity": {"epochs": (0, 9)}}, "0 < low < high"),
        ({"fidelity": {"epochs": 9}}, "0 < low < high"),
        ({"fidelity": {"epoch": (1, 9)}}, "did you mean 'epochs'"),
        ({"fidelity": {"a": (1, 9)}}, "cannot also be in space"),
        ({"fidelity": "rows", "space": None}, "no such knob"),
        ({"start": Study(SPACE, Indices(5))}, "may have seen the calibration rows"),
        (
            {"space": {"a": Choice([1]), "conformity_score__scale_power": Real(0, 1, when={"a": [1]})}},
            "cannot depend on a knob of the other",
        ),
    ],
)
def test_bad_arguments_are_refused_before_any_fit(options, message):
    with pytest.raises(ValueError, match=message):
        tune(Trained(), X, y, **{"space": SPACE} | options)
    assert FITS == []


def test_an_inactive_knob_does_not_reach_the_model():
    calls = []

    def build(kernel="linear", **params):
        calls.append((kernel, set(params)))
        return KernelRidge(kernel=kernel, alpha=0.1, **params)

    space = {"kernel": Choice(["linear", "rbf"]), "gamma": Real(0.1, 3, when={"kernel": ["rbf"]})}
    predictor = tune(build, X[:150], np.sin(2 * X[:150, 0]), space=space, budget=6)
    assert all(names == ({"gamma"} if kernel == "rbf" else set()) for kernel, names in calls)
    assert predictor.report.params.keys() == {"kernel", "gamma"}


def test_a_default_with_an_inactive_knob_is_known_as_the_default():
    space = {"solver": Choice(["auto", "lsqr"]), "tol": Real(1e-5, 1, when={"solver": ["lsqr"]})}
    report = tune(Ridge(), X, y, space=space, budget=1).report
    assert report.params == {"solver": "auto"} and report.untuned_size == report.size


def test_a_wider_search_reuses_the_trials_of_an_earlier_one():
    old = tune(Trained(), X, y, space={"a": Real(0, 2)}, budget=5)
    FITS.clear()
    new = tune(Trained(), X, y, space=SPACE, start=old.study, budget=12)
    assert new.study.trials[:5] == old.study.trials and len(new.study.trials) == 12
    assert len(FITS) == 7 + 1 and new.report.size < old.report.size


@pytest.mark.parametrize(
    "change", [{"seed": 1}, {"calibration_size": 150}, {"y": -y}, {"cv": 4}, {"model": Trained(lure=1)}]
)
def test_trials_that_may_have_seen_calibration_rows_are_refused(change):
    call = {"model": Trained(), "X": X, "y": y, "space": SPACE, "budget": 1}
    with pytest.raises(ValueError, match="may have seen the calibration rows"):
        tune(**call | change, start=tune(**call).study)
