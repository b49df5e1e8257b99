"""`fit_params`, `cv`, `start` and `callback`."""

from concurrent.futures import ThreadPoolExecutor

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pytest
from catboost import Pool
from scipy import sparse
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.linear_model import BayesianRidge, Ridge
from sklearn.model_selection import GroupKFold, KFold, LeaveOneOut, PredefinedSplit, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from xgboost import XGBClassifier

from bqcp import Choice, Integer, Real, tune

rng = np.random.default_rng(0)
IDS = rng.permutation(120).astype(float)
X = np.column_stack([IDS, rng.normal(size=120)])
y = X[:, 1] + 0.3 * rng.normal(size=120)
SPACE = {"alpha": Real(0.01, 10, log=True)}
FITS, PREDICTED = [], []


class Recording(RegressorMixin, BaseEstimator):
    """Records the rows, known by their first column, and the arguments of each call."""

    def __init__(self, alpha=1.0):
        self.alpha = alpha

    def fit(self, X, y, **params):
        FITS.append((X[:, 0], params))
        self.slope_ = 1 / (1 + self.alpha)
        return self

    def predict(self, X):
        PREDICTED.append(X[:, 0])
        return self.slope_ * X[:, 1]


def record(X=X, y=y, **options):
    """The (rows, arguments) of each fit, the rows that each trial was judged on, and the calibration rows."""
    FITS.clear()
    PREDICTED.clear()
    tune(Recording(), X, y, **{"space": SPACE, "budget": 3} | options)
    return list(FITS), PREDICTED[: len(FITS) - 1], PREDICTED[len(FITS) - 1]


@pytest.mark.parametrize("container", [np.array, list, pl.Series, lambda v: pd.Series(v, index=IDS)])
def test_arguments_with_a_value_for_each_row_follow_the_splits(container):
    fits, _, _ = record(fit_params={"sample_weight": container(2 * IDS), "names": ["a", "b"], "verbose": 0})
    assert len(fits) == 4
    for rows, params in fits:
        assert list(params.pop("sample_weight")) == list(2 * rows)
        assert params == {"names": ["a", "b"], "verbose": 0}


def test_a_pipeline_passes_weights_to_its_step():
    spoilt = np.where(IDS < 30, 100, y)
    fit_params = {"ridge__sample_weight": IDS >= 30}
    assert abs(tune(make_pipeline(Ridge()), X, spoilt, fit_params=fit_params).model_[-1].intercept_) < 1


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("eval_set", lambda params: params["eval_set"][0]),
        ("validation_data", lambda params: params["validation_data"]),
        ("X_val", lambda params: (params["X_val"], params["y_val"])),
        ("eval_X", lambda params: (params["eval_X"], params["eval_y"])),
    ],
)
def test_validation_rows_are_a_share_of_each_fits_own(name, read):
    fits, judged, calibration = record(fit_params={name: 0.25, "sample_weight": IDS}, clusters=IDS // 2)
    for (rows, params), held in zip(fits, [*judged, calibration], strict=True):
        valid, targets = read(params)
        assert np.array_equal(targets, y[np.isin(IDS, valid[:, 0])])
        assert len(valid) / (len(valid) + len(rows)) == pytest.approx(0.25, abs=0.03)
        assert not np.isin(valid[:, 0] // 2, np.concatenate([rows, held, calibration]) // 2).any()
        assert np.array_equal(params["sample_weight"], rows)


def test_lightgbm_stops_early_on_threads():
    model = lightgbm.LGBMRegressor(n_estimators=500, min_child_samples=3, n_jobs=1, verbose=-1)
    fit_params = {"eval_set": 0.2, "callbacks": [lightgbm.early_stopping(3, verbose=False)]}
    with ThreadPoolExecutor(2) as executor:
        space = {"num_leaves": Integer(2, 8)}
        predictor = tune(model, X, y, space=space, budget=3, fit_params=fit_params, executor=executor)
    assert 0 < predictor.model_.best_iteration_ < 200 and predictor.report.failures == 0


def test_xgboost_stops_early_on_labels_that_are_text_or_rare():
    labels = np.where(IDS < 6, IDS.astype(str), np.where(y > 0, "high", "low"))
    model = XGBClassifier(n_estimators=300, early_stopping_rounds=2, n_jobs=1)
    predictor = tune(model, X, labels, space={}, fit_params={"eval_set": 0.4, "verbose": False})
    assert predictor.model_.estimator.best_iteration < 100 and predictor.report.model == "XGBClassifier"


@pytest.mark.parametrize(
    "fit_params",
    [
        {"eval_set": [(X, y)]},
        {"eval_set": (pd.DataFrame(X[:20]), list(y[:20]))},
        {"step__eval_set": [(X + 1, y), (X[-20:].astype(np.float32), y[-20:])]},
        {"X_val": X, "y_val": y},
        {"step__eval_set": [(2 * X[:20], y[:20])]},
        {"eval_set": Pool(X[:20], y[:20])},
        {"eval_X": (X[:20],), "eval_y": (y[:20],)},
    ],
)
def test_validation_rows_from_X_are_refused(fit_params):
    with pytest.raises(ValueError, match="early stopping would see calibration rows"):
        record(fit_params=fit_params)


def test_sparse_validation_rows_from_X_are_refused():
    rows, rounded = sparse.csr_array(X), y.round()
    with pytest.raises(ValueError, match="20 of the 20 rows"):
        tune(Ridge(), rows, rounded, fit_params={"eval_set": [(rows[:20], rounded[:20])]})


def test_other_validation_rows_are_passed_whole_even_if_they_equal_rows_of_X_by_chance():
    coarse = np.random.default_rng(0).integers(3, size=(240, 3)).astype(float)
    given = {"X_val": coarse[120:, :2], "y_val": coarse[120:, 2]}
    fits, _, _ = record(coarse[:120, :2], coarse[:120, 2], fit_params=given)
    assert all(params["X_val"] is given["X_val"] for _, params in fits)


def test_a_number_of_folds_leaves_the_calibration_rows_as_they_are():
    (fits, judged, calibration), (_, _, default) = record(cv=3), record()
    assert np.array_equal(calibration, default)
    assert len(judged[0]) == pytest.approx(len(fits[-1][0]) / 3, abs=1)


def test_a_splitter_sees_the_tuning_rows_alone_and_in_order():
    fits, judged, calibration = record(cv=TimeSeriesSplit(3), budget=8)
    place = np.argsort(IDS)
    for (rows, _), held in zip(fits, judged, strict=False):
        assert place[rows.astype(int)].max() < place[held.astype(int)].min()
        assert not np.isin(calibration, np.concatenate([rows, held])).any()


@pytest.mark.parametrize(
    "make", [lambda: PredefinedSplit(np.where(IDS < 40, 0, -1)), lambda: iter([(IDS >= 40, IDS < 40)])]
)
def test_given_folds_refer_to_all_rows_and_lose_those_that_calibrate(make):
    fits, judged, calibration = record(cv=make())
    assert set(judged[0]) == set(range(40)) - set(calibration)
    assert set(fits[0][0]) == set(range(40, 120)) - set(calibration)


def test_a_shuffling_splitter_is_seeded_and_left_as_it_is():
    cv = KFold(3, shuffle=True)
    assert np.array_equal(record(cv=cv)[1][0], record(cv=cv)[1][0]) and cv.random_state is None


def test_a_splitter_gets_the_clusters_as_groups():
    fits, judged, _ = record(cv=GroupKFold(3), clusters=IDS // 2)
    assert not np.isin(judged[0] // 2, fits[0][0] // 2).any()


def test_starts_come_first_and_the_default_follows():
    predictor = tune(Ridge(), X, y, space=SPACE, start=[{"alpha": 3}, {"alpha": 0.5}], budget=3)
    assert [trial.params["alpha"] for trial in predictor.study.trials] == [3, 0.5, 1]
    assert tune(Ridge(), X, y, space=SPACE, start={"alpha": 3}, budget=1).model_.alpha == 3


def test_a_start_may_set_the_score():
    name = "conformity_score__scale_power"
    predictor = tune(BayesianRidge(), X, y, space={name: Real(0, 2)}, start={name: 0.25}, budget=1)
    assert predictor.study.trials[1].params == {name: 0.25}


def test_a_callback_sees_each_trial_and_can_end_the_search():
    seen = []

    def callback(trial):
        seen.append(trial)
        if len(seen) == 3:
            raise StopIteration

    predictor = tune(Ridge(), X, y, space=SPACE, callback=callback)
    assert seen == predictor.study.trials and len(seen) == 3 and predictor.threshold_ < 2


def test_the_same_arguments_resume_and_others_are_refused(tmp_path):
    call = {
        "fit_params": {"sample_weight": IDS, "eval_set": 0.2, "callbacks": [lightgbm.early_stopping(3)]},
        "cv": KFold(3, shuffle=True),
        "start": {"alpha": 2},
        "storage": tmp_path / "study",
    }
    record(**call)
    assert len(record(**call, budget=4)[0]) == 2
    others = [("cv", KFold(4)), ("cv", None), ("start", {"alpha": 3}), ("fit_params", None)]
    changes = {"sample_weight": 2 * IDS}, {"eval_set": 0.3}, {"callbacks": [lightgbm.early_stopping(4)]}
    for name, value in others + [("fit_params", call["fit_params"] | change) for change in changes]:
        with pytest.raises(ValueError, match=f"hash of {name}"):
            record(**call | {name: value})


@pytest.mark.filterwarnings("ignore:The groups parameter is ignored")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fit_params": [1]}, "must be a dict"),
        ({"fit_params": {"eval_set": 20}}, "eval_set"),
        ({"fit_params": {"step__eval_set": 0.2}}, "would not transform"),
        ({"fit_params": {"X_val": 0.2, "y_val": 0.2}}, "their targets follow"),
        ({"fit_params": {"X_val": 0.2, "eval_set": 0.2}}, "one share"),
        ({"fit_params": {"sample_weight": IDS}, "model": "gp", "space": None}, "is built in"),
        ({"cv": 1}, "cv must be"),
        ({"cv": "kfold"}, "a number of folds, a splitter"),
        ({"cv": []}, "gives none"),
        ({"cv": LeaveOneOut(), "calibration_size": 10}, "from 1 to 100 folds"),
        ({"cv": [([0, 1], [500])]}, "among 120 rows"),
        ({"cv": [(range(100), range(50, 120))]}, "tests on rows that it is fitted on"),
        ({"cv": KFold(3), "clusters": IDS // 2}, "divides a cluster"),
        ({"cv": PredefinedSplit([0, 1])}, "each of 2 rows"),
        ({"start": {"alpha": 50}}, "outside"),
        ({"start": {"beta": 1}}, "not in the space"),
        ({"callback": "print"}, "callback must be"),
    ],
)
def test_bad_arguments_are_refused_before_any_fit(tmp_path, options, message):
    FITS.clear()
    with pytest.raises((TypeError, ValueError), match=message):
        tune(**{"model": Recording(), "X": X, "y": y, "space": SPACE, "storage": tmp_path / "s"} | options)
    assert FITS == [] and list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("classes", [["no", "yes"], [1, 2]])
def test_lightgbm_validates_on_the_right_labels_whatever_they_are_called(classes):
    def losses(labels):
        model = lightgbm.LGBMClassifier(n_estimators=5, min_child_samples=3, n_jobs=1, verbose=-1)
        return tune(model, X, labels, space={}, fit_params={"eval_X": 0.3}).model_.evals_result_

    codes = (y > 0).astype(int)
    assert losses(np.array(classes)[codes]) == losses(codes)


@pytest.mark.parametrize("name", ["eval_set", "validation_data", "X_val"])
def test_the_clone_for_each_of_several_targets_validates_on_that_target(name):
    FITS.clear()
    tune(Recording(), X, np.column_stack([IDS, -IDS]), space={}, fit_params={name: 0.25})
    for (_, params), sign in zip(FITS, [1, -1, 1, -1], strict=True):
        pair = (params["X_val"], params["y_val"]) if name == "X_val" else params[name]
        rows, targets = pair[0] if name == "eval_set" else pair
        assert np.array_equal(targets, sign * rows[:, 0])


@pytest.mark.parametrize("model", [Recording(), (Recording(2.0), Recording())])
@pytest.mark.parametrize("targets", [y, np.column_stack([y, -y, 2 * y])])
def test_the_report_counts_every_call_of_fit(model, targets):
    FITS.clear()
    assert tune(model, X, targets, space={}).report.cost["fits"] == len(FITS)


def test_a_splitter_that_needs_groups_asks_for_clusters():
    with pytest.raises(ValueError, match="give them as clusters="):
        record(cv=GroupKFold(3))


def test_a_further_keyword_of_lightgbm_is_searched_once_it_has_a_value():
    model, space = lightgbm.LGBMRegressor(n_estimators=2, n_jobs=1, verbose=-1), {"max_bin": Integer(4, 8)}
    with pytest.raises(ValueError, match="give it a value there first"):
        tune(model, X, y, space=space)
    assert tune(model.set_params(max_bin=5), X, y, space=space, budget=1).report.params == {"max_bin": 5}


def test_a_support_says_that_few_whole_numbers_are_quantities():
    assert tune("bayes", X, IDS % 3, space={}, support="counts").report.task == "regression"


def test_an_estimator_that_may_replace_a_step_has_knobs_of_its_own():
    other = BayesianRidge()
    space = {"ridge": Choice([Ridge(), other]), "ridge__lambda_1": Real(1, 2, when={"ridge": [other]})}
    start = {"ridge": other, "ridge__lambda_1": 1.5}
    predictor = tune(
        make_pipeline(Ridge()), X, y, space=space, start=start, budget=1, conformity_score="absolute"
    )
    assert isinstance(predictor.model_[-1], BayesianRidge) and predictor.model_[-1].lambda_1 == 1.5
