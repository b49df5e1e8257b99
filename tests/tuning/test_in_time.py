import datetime
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import KFold, TimeSeriesSplit

import bqcp
from bqcp.tuning.in_time import replay
from bqcp.tuning.rows import check_schedule

RNG = np.random.default_rng(0)
DAY = np.repeat(np.arange(200), 5)
X = RNG.uniform(1, 20, size=(1000, 1))
Y = X[:, 0] * RNG.normal(1, 0.2, 1000)


class Spy(Ridge):
    """Records the days that it is fitted on and asked about. They are the last column."""

    calls = []

    def fit(self, X, y):
        self.last_day_ = X[:, -1].max()
        return super().fit(X[:, :-1], y)

    def predict(self, X):
        Spy.calls.append((self.last_day_, X[:, -1].min(), X[:, -1].max()))
        return super().predict(X[:, :-1])


def test_no_fit_sees_the_future_or_a_label_that_has_not_come():
    order, space, Spy.calls = RNG.permutation(1000), {"alpha": bqcp.Real(0.1, 10, log=True)}, []
    rows = np.column_stack([X, DAY])[order]
    predictor = bqcp.tune(Spy(), rows, Y[order], time=DAY[order], delay=3, space=space, budget=5)
    trials = Spy.calls[:5]
    assert all(fitted + 3 < first and last < 150 - 3 for fitted, first, last in trials)
    assert len({fitted for fitted, *_ in trials}) > 1
    assert (predictor.model_.last_day_, predictor.report.calibration_rows) == (146, 250)
    assert predictor.report.cost == {"fits": 6}


def test_the_latest_rows_reach_no_choice():
    changed = np.where(DAY >= 150, 3 * Y, Y)
    first, second = (bqcp.tune(LinearRegression(), X, y, time=DAY, budget=4) for y in (Y, changed))
    assert first.study.trials == second.study.trials and first.report.params == second.report.params
    assert first.score_.to_state() == second.score_.to_state() and first.model_.coef_ == second.model_.coef_
    assert first.threshold_ < second.threshold_


@pytest.fixture(scope="module")
def tuned():
    return bqcp.tune("precomputed", X[:, 0], Y, time=DAY, budget=12)


def test_the_search_finds_that_errors_grow_with_the_prediction(tuned):
    assert tuned.report.params["conformity_score__scale_power"] > 0.5
    small, large = tuned.stream().predict_set([2.0, 18.0]).size
    assert large > 2 * small
    assert tuned.study.best.feasible and tuned.report.evaluations == 12


def test_the_knobs_are_saved_with_the_predictor(tuned, tmp_path):
    tuned.save(tmp_path)
    loaded = bqcp.load(tmp_path)
    knobs, params = loaded.parts.open_stream(None, loaded.notes["stream"]).setup.knobs, tuned.report.params
    assert (knobs.window, knobs.step, knobs.batch) == (params["stream__window"], params["stream__step"], 5)
    assert (loaded.stream().predict_interval(X[:3, 0]) == tuned.stream().predict_interval(X[:3, 0])).all()
    assert repr(loaded.report) == repr(tuned.report)


def test_the_report_never_claims_the_exchangeable_guarantee(tuned):
    report = tuned.report
    assert report.guarantee == "long-run miss rate 0.1, for any sequence of labels"
    assert report.coverage_range is None and report.summary()["replay"]["rows"] == 170
    for text in (repr(report), report.html(), str(report.summary())):
        assert not any(claim in text for claim in ("exchangeable", "coverage at least", "true coverage"))


@pytest.mark.parametrize("by", [None, "group", "class", "box"])
def test_a_replay_issues_what_the_stream_would(by):
    groups = np.arange(1000) % 3
    if by == "class":
        rows, y = RNG.dirichlet([1, 1, 1], 1000), groups
        predictor = bqcp.ConformalClassifier("precomputed").conformalize(rows[:300], y[:300], by="class")
    elif by == "box":
        rows, y = np.column_stack([X, -X]), np.column_stack([Y + DAY / 20, -Y])
        predictor = bqcp.ConformalRegressor("precomputed").conformalize(rows[:300], y[:300])
    else:
        rows, y = X[:, 0], Y + DAY / 20
        predictor = bqcp.ConformalRegressor("precomputed").conformalize(
            rows[:300], y[:300], by=by and groups[:300]
        )
    stream, labelled, issued = predictor.stream(), DAY + 1 + groups, []
    for day in range(60):
        arrived = np.flatnonzero(labelled[:300] == day)
        stream.update(y[arrived], arrived)
        issued += stream.predict_set(rows[day == DAY], by=groups[day == DAY] if by == "group" else None)
    schedule, outputs = np.column_stack([DAY, labelled])[:300], predictor.parts.outputs(rows[:300])
    places = (groups[:300] * (by in ("group", "class"))).tolist()
    setup = predictor.parts.open_stream(None, None).setup
    assert list(replay(setup, outputs, y[:300], places, schedule)) == issued


def test_a_stored_search_resumes_as_an_unbroken_one_and_refuses_other_times(tmp_path):
    def tune(budget, time=DAY, **options):
        return bqcp.tune(LinearRegression(), X, Y, time=time, budget=budget, **options)

    tune(3, storage=tmp_path / "s")
    resumed, unbroken = tune(6, storage=tmp_path / "s"), tune(6)
    assert [(t.params, t.size) for t in resumed.study.trials] == [
        (t.params, t.size) for t in unbroken.study.trials
    ]
    with pytest.raises(ValueError, match="hash of time"):
        tune(6, DAY // 2, storage=tmp_path / "s")


def test_classes_groups_frozen_models_and_own_ranges():
    labels, groups = np.where(Y > 10, "high", "low"), np.arange(1000) % 2
    with ThreadPoolExecutor(2) as pool:
        space = {"C": bqcp.Real(0.1, 10, log=True)}
        predictor = bqcp.tune(
            LogisticRegression(), X, labels, time=DAY, by="class", space=space, budget=3, executor=pool
        )
    assert {line["class"] for line in predictor.report.by_class} == {"high", "low"}
    assert not predictor.report.by_group
    assert predictor.stream().predict_set([[19.0]])[0] == ["high"]

    frozen, space = (
        FrozenEstimator(LinearRegression().fit(X, X[:, 0])),
        {"stream__window": bqcp.Choice([7, 9])},
    )
    predictor = bqcp.tune(frozen, X, Y, time=DAY, by=groups, space=space, budget=3, support=(0, None))
    assert (
        predictor.report.params["stream__window"] in (7, 9) and "in each group" in predictor.report.guarantee
    )
    assert predictor.report.cost == {"predictions": 1000 + 16}  # with the probe rows
    assert predictor.stream().predict_interval([[0.0]], by=[1])[0, 0] == 0

    assert bqcp.tune("precomputed", X[:, 0], Y, time=DAY, space={}).report.params == {}


DATES = pd.to_datetime(["2024-03-13", "2023-12-31", "2024-03-13", "2024-01-02"])


@pytest.mark.parametrize(
    "time",
    [
        DATES,
        DATES.to_numpy(),
        DATES.tz_localize("Asia/Tokyo"),
        pd.Series(DATES.to_period("D")),
        DATES - DATES[0],
        [datetime.date(date.year, date.month, date.day) for date in DATES],
        DATES.strftime("%Y-%m-%d"),
        list(DATES.strftime("%d/%m/%Y")),
        DATES.strftime("%d %b %Y"),
        pd.Categorical(["Mar", "Dec", "Mar", "Jan"], ["Dec", "Jan", "Mar"], ordered=True),
        [10, -1.5, 10, 2],
    ],
)
def test_times_of_any_form_give_the_same_steps(time):
    assert check_schedule(time, [0, 0, 2, 0], 4).tolist() == [[2, 3], [0, 1], [2, 5], [1, 2]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": ["01/02/2024", "03/04/2024"] * 500}, "day and the month cannot be told apart"),
        ({"time": ["2024-01-01", "soon"] * 500}, "'soon' in rows 1, 3.*not a date"),
        ({"time": [1, "2024-01-01"] * 500}, "either dates or numbers"),
        ({"time": np.where(DAY == 3, np.nan, DAY)}, "time is missing in rows 15, 16"),
        ({"time": DAY[:-1]}, r"time must have shape \(1000,\)"),
        ({"time": "date"}, "one time a row"),
        ({"time": DAY // 100}, "2 different times are too few"),
        ({"time": DAY, "delay": 1000}, "too few to split in time"),
        ({"time": DAY, "confidence": 0.999}, "too few to split in time"),
        ({"time": DAY, "delay": -1}, "delay must be"),
        ({"delay": 1}, "needs time"),
        ({"time": DAY, "clusters": DAY}, "cannot be combined with clusters"),
        ({"time": DAY, "assurance": 0.9}, "cannot be combined with an assurance"),
        ({"time": DAY, "weights": DAY + 1}, "cannot be combined with weights"),
        ({"time": DAY, "by": DAY % 2, "pooled": True}, "cannot be combined with pooled"),
        ({"time": DAY, "correction": "widen"}, "cannot be combined with correction='widen'"),
        ({"time": DAY, "loss": lambda sets, y: 0 * y}, "the miss rate and no other loss"),
        ({"time": DAY, "risk": "posterior"}, "do not drift in time"),
        ({"time": DAY, "cv": [([0], [1])]}, "too few rows or times"),
        ({"time": DAY, "cv": KFold(3)}, "fitted on the future"),
        ({"time": DAY, "space": {"stream__step": bqcp.Real(0, 1)}}, "between 0 and 1"),
    ],
)
def test_what_cannot_follow_time_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        bqcp.tune(LinearRegression(), X, Y, **options)


def test_the_fewest_rows_that_the_error_names_are_enough():
    with pytest.raises(ValueError, match="at least 120 rows"):
        bqcp.tune(LinearRegression(), X[:60], Y[:60], time=range(60))
    assert bqcp.tune(LinearRegression(), X[:120], Y[:120], time=range(120), budget=1).report.size > 0


def test_errors_that_outrun_every_setting_get_a_note_and_no_warning_about_the_study(recwarn):
    report = bqcp.tune("precomputed", np.zeros(1000), 1.5**DAY * Y, time=DAY, budget=5).report
    assert any(note.startswith("No setting kept its coverage") for note in report.notes)
    assert not [warning for warning in recwarn if "feasible" in str(warning.message)]


SPACE = {"alpha": bqcp.Real(0.1, 10, log=True)}


@pytest.mark.parametrize("cv", [TimeSeriesSplit(3), "pairs"])
def test_the_users_folds_follow_time_and_see_no_label_early(cv):
    order, Spy.calls = RNG.permutation(1000), []
    day = DAY[order]
    pairs = [(day < end, (end <= day) & (day < end + 37)) for end in (36, 73, 110)]
    rows, cv = np.column_stack([X[order], day]), pairs if cv == "pairs" else cv
    predictor = bqcp.tune(Spy(), rows, Y[order], time=day, delay=3, cv=cv, space=SPACE, budget=3)
    found = sorted((first - fitted, last // 37) for fitted, first, last in Spy.calls[:3])
    assert found == [(4, 1), (4, 2), (4, 3)]
    assert [trial.state for trial in predictor.study.trials] == ["done"] * 3


def test_cheap_trials_in_time_fit_fewer_rows_and_the_final_fit_all(monkeypatch):
    sizes, fit = [], Ridge.fit
    monkeypatch.setattr(Ridge, "fit", lambda self, X, y: sizes.append(len(X)) or fit(self, X, y))
    predictor = bqcp.tune(Ridge(), X, Y, time=DAY, space=SPACE, fidelity="rows", budget=5)
    shares = [trial.params["rows"] for trial in predictor.study.trials]
    assert len(shares) > 5 and sizes[3] == pytest.approx(shares[3] * sizes[0], abs=1) and shares[3] < 1
    assert sizes[-1] == predictor.report.tuning_rows and "rows" not in predictor.report.params
    assert predictor.report.cost == pytest.approx({"fits": len(sizes), "full_fits": 1 + sum(shares)})


def test_a_wider_search_in_time_reuses_trials_but_not_those_of_other_times():
    old = bqcp.tune(Ridge(), X, Y, time=DAY, space=SPACE, budget=3)
    call = {"space": {"alpha": bqcp.Real(0.01, 100, log=True)}, "start": old.study, "budget": 5}
    new = bqcp.tune(Ridge(), X, Y, time=DAY, **call)
    assert new.study.trials[:3] == old.study.trials and len(new.study.trials) == 5
    with pytest.raises(ValueError, match="may have seen the calibration rows"):
        bqcp.tune(Ridge(), X, Y, time=DAY // 2, **call)


def test_a_start_may_set_the_stream():
    space, start = {"stream__window": bqcp.Integer(5, 50)}, {"stream__window": 17}
    predictor = bqcp.tune("precomputed", X[:, 0], Y, time=DAY, space=space, start=start, budget=1)
    assert predictor.report.params["stream__window"] == 17


def test_boxes_in_time_keep_their_coverage_under_drift():
    rng, day = np.random.default_rng(0), np.arange(3000) // 5
    rows = rng.normal(size=(3000, 1))
    y = (rows + rng.normal(size=(3000, 2)) * (1 + np.maximum(day - 200, 0) / 200)[:, None]) * [1, 100]
    predictor = bqcp.tune(LinearRegression(), rows[:1000], y[:1000], time=day[:1000], budget=5)
    stream = predictor.stream()
    for today in range(200, 600):
        sets = stream.predict_set(rows[day == today])
        stream.update(y[day == today], rows=sets.rows)
    widths = np.diff(sets.hull()[0], axis=1)
    assert abs(stream.status.coverage - 0.9) < 0.03 and 70 < widths[1] / widths[0] < 140
    assert predictor.predict_set(rows[1000:]).contains(y[1000:]).mean() < 0.6


@pytest.mark.parametrize("floor", [0.85, "untuned"])
def test_a_floor_in_time_keeps_a_slice_that_the_interval_score_would_give_up(floor):
    rng, day = np.random.default_rng(0), np.arange(4000) // 5
    is_rare = rng.random(4000) < 0.1
    # The scale is right for the rare rows as a whole, and misleads among all the others.
    scale = np.where(is_rare, 4, rng.lognormal(0, 0.7, 4000))
    outputs, y = (
        {"prediction": np.zeros(4000), "scale": scale},
        np.where(is_rare, 4, 1) * rng.normal(size=4000),
    )
    space = {"conformity_score__scale_power": bqcp.Choice([0.3, 1.0])}
    call = {"time": day, "space": space, "slices": {"rare": is_rare}, "budget": 8}
    plain, floored = (
        bqcp.tune("precomputed", outputs, y, min_slice_coverage=f, **call) for f in (None, floor)
    )
    assert plain.report.by_slice[0]["coverage"] < 0.75 and floored.report.by_slice[0]["coverage"] > 0.85
    assert plain.report.replay["interval_score"] < floored.report.replay["interval_score"]


def test_a_floor_in_time_that_no_knob_reaches_gets_a_note():
    y = np.where(X[:, 0] > 17, 10, 1) * np.random.default_rng(0).normal(size=1000)
    report = bqcp.tune(Ridge(), X, y, time=DAY, space={}, min_slice_coverage=0.85).report
    assert any(note.startswith("No setting met min_slice_coverage") for note in report.notes)
    assert report.by_slice[0]["slice"].startswith("column 0 above 1") and report.cost == {"fits": 6}
