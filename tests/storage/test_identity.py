import subprocess
import sys
from functools import lru_cache
from pathlib import Path

import numpy as np
import pytest

from bqcp.storage.identity import Identity, calls_to_check, stored_difference
from bqcp.storage.journal import Format, Journal

X = np.random.default_rng(0).normal(size=(80, 3))
SETTINGS = {"shift": 0.0}


def journal(path=None):
    return Journal(path, Format("test", 1, "CREATE TABLE test (x)"), {})


def asks(identity, subject):
    """Whether the snapshot could not tell, so that the model had to be asked."""
    asked = []
    assert identity.check(subject, lambda: asked.append(1)) is None
    return bool(asked)


@pytest.fixture(params=["in memory", "in a file"])
def recognise(request):
    """Gives the identity for the next check: the same object, or a new one on the same journal."""
    identity, shared = Identity(), journal()
    return (lambda: identity) if request.param == "in memory" else lambda: Identity(shared)


def estimator(name):
    import catboost
    import lightgbm
    import xgboost
    from sklearn import ensemble, gaussian_process, linear_model, neighbors, pipeline, preprocessing, svm

    return {
        "pipeline": lambda: pipeline.make_pipeline(preprocessing.StandardScaler(), linear_model.Ridge()),
        "forest": lambda: ensemble.RandomForestRegressor(70, max_depth=2),
        "boosting": lambda: ensemble.HistGradientBoostingRegressor(max_iter=3),
        "neighbours": neighbors.KNeighborsRegressor,
        "svm": svm.SVR,
        "gp": lambda: gaussian_process.GaussianProcessRegressor(optimizer=None),
        "lightgbm": lambda: lightgbm.LGBMRegressor(n_estimators=3, verbose=-1),
        "xgboost": lambda: xgboost.XGBRegressor(n_estimators=3),
        "catboost": lambda: catboost.CatBoostRegressor(3, verbose=0, allow_writing_files=False),
    }[name]()


@pytest.mark.parametrize(
    "name", ["pipeline", "forest", "boosting", "neighbours", "svm", "gp", "lightgbm", "xgboost", "catboost"]
)
def test_a_fitted_model_is_asked_only_after_a_refit(name, recognise):
    model = estimator(name).fit(X, X[:, 0])
    assert asks(recognise(), model)
    for _ in range(3):
        identity = recognise()
        assert not asks(identity, model)
        model.predict(X)
        identity.note_call(model)
    assert asks(recognise(), model.fit(X, X[:, 1]))


def test_any_write_to_a_networks_weights_is_seen(recognise):
    import torch

    network = torch.nn.Sequential(torch.nn.Linear(200, 200), torch.nn.BatchNorm1d(200)).eval()
    asks(recognise(), network)
    assert not asks(recognise(), network)
    with torch.no_grad():
        network[0].weight[3, 4] += 1
    assert asks(recognise(), network)
    network[0].weight.data.mul_(2)
    assert asks(recognise(), network)


class Counting:
    def __init__(self):
        self.state, self.log, self.cache, self.weights = {"calls": 0, "slope": 1.0}, [], {}, None
        self.rng = np.random.default_rng(0)

    def __call__(self, x):
        self.weights = np.ones(2) if self.weights is None else self.weights
        self.state["calls"] += 1
        self.log.append(self.rng.normal())
        return self.cache.setdefault(x, self.state["slope"] * x + SETTINGS["shift"])


@pytest.mark.parametrize("change", ["slope", "weights", "global"])
def test_a_models_own_counters_and_caches_hide_no_change_and_raise_no_alarm(change, recognise, monkeypatch):
    model, asked = Counting(), 0
    for run in range(5):
        identity = recognise()
        asked += asks(identity, model)
        for x in range(20):
            model(20 * run + x)
            identity.note_call(model, is_last=x == 19)
    assert asked == 1
    if change == "slope":
        model.state["slope"] = 2.0
    elif change == "weights":
        model.weights[0] = 2
    else:
        monkeypatch.setitem(SETTINGS, "shift", 1.0)
    assert asks(recognise(), model)


def test_a_file_that_the_code_names_counts_and_so_does_a_wrapped_function(tmp_path, recognise):
    name, factor = str(tmp_path / "weights.txt"), [1]
    Path(name).write_text("1")

    @lru_cache
    def model():
        return factor[0] * float(Path(name).read_text())

    asks(recognise(), model)
    assert not asks(recognise(), model)
    Path(name).write_text("22")
    assert asks(recognise(), model)
    factor[0] = 2
    assert asks(recognise(), model)


def test_code_that_may_reach_another_machine_is_always_asked(recognise):
    def model():
        import urllib.request

        return urllib.request

    assert asks(recognise(), model) and asks(recognise(), model)


def test_a_refused_model_does_not_become_the_known_one(recognise):
    model = Counting()
    asks(recognise(), model)
    model.state["slope"] = 2.0
    for _ in range(3):
        identity = recognise()
        assert identity.check(model, lambda: "other") == "other"
        identity.note_call(model, is_last=True)


def test_another_process_knows_the_same_script_and_asks_an_edited_one(tmp_path):
    script = """
import numpy as np
from bqcp.storage.identity import Identity
from bqcp.storage.journal import Format, Journal
WEIGHTS, CALLS = np.arange({}), []
def model(x):
    CALLS.append(x)
    return WEIGHTS.sum() if x in {{"a", "b", "c"}} else 0
identity = Identity(Journal("db", Format("test", 1, "CREATE TABLE test (x)"), {{}}))
identity.check(model, lambda: print("asked"))
for x in "abc":
    model(x)
    identity.note_call(model)
"""

    def run(size):
        (tmp_path / "job.py").write_text(script.format(size))
        return subprocess.check_output([sys.executable, "job.py"], cwd=tmp_path, text=True).strip()

    assert [run(3), run(3), run(4)] == ["asked", "", "asked"]


@pytest.mark.parametrize("jitter", [0, 0.001, 0.05])
def test_a_change_in_a_tenth_of_the_calls_is_noticed_and_noise_is_not(jitter):
    rng, refused = np.random.default_rng(0), np.zeros(2)
    for _ in range(100):
        truth = rng.normal(size=1000)
        stored = truth + jitter * rng.normal(size=1000)
        for place, now in enumerate([truth, truth + (rng.permutation(1000) < 100)]):

            def ask(rows, now=now):
                return now[rows] + jitter * rng.normal(size=len(rows))

            refused[place] += stored_difference(1000, stored.__getitem__, ask) is not None
    assert refused[0] <= 2 and refused[1] >= 97


def test_few_stored_calls_are_all_checked_and_many_cost_at_most_51():
    assert [calls_to_check(count) for count in (1, 10, 10**9)] == [1, 10, 51]
