import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from bqcp.models.builtin import make_model, model_from_state, model_to_state
from bqcp.quadrature.measures import as_measure
from bqcp.storage.state import pack, unpack

FIXTURE = Path(__file__).parent.parent / "fixtures" / "bayesian_models_v1.bin"
REGRESSORS = [(name, "regression") for name in ("bayes", "gp", "mixture")]
CASES = [*REGRESSORS, ("bayes", "classification"), ("gp", "classification")]

RNG = np.random.default_rng(0)
X = pd.DataFrame({"size": RNG.normal(size=40), "kind": RNG.choice(["a", "b", None], 40)})
NUMBERS = 1e9 + 3 * X["size"] + RNG.normal(size=40)
TARGETS = {"regression": NUMBERS, "classification": pd.qcut(NUMBERS, 3, ["low", "mid", "high"])}


@cache
def fitted(name, task):
    return make_model(name, task).fit(X, TARGETS[task])


def table(outputs):
    if outputs.probabilities is not None:
        return outputs.probabilities
    return np.column_stack([outputs.prediction - 1e9, outputs.scale])


@pytest.mark.parametrize(("name", "task"), CASES)
def test_saved_pickled_and_single_rows_give_the_same_outputs(name, task):
    model = fitted(name, task)
    expected = table(model.predict_outputs(X))
    for copy in (model_from_state(unpack(pack(model_to_state(model)))), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(table(copy.predict_outputs(X)), expected)
    np.testing.assert_allclose(table(model.predict_outputs(X[7:8])), expected[7:8], atol=1e-6)
    if task == "regression":
        assert np.std(model.held_out_outputs().prediction - NUMBERS) < 1.5
    else:
        assert (model.classes_[expected.argmax(axis=1)] == TARGETS[task]).mean() > 0.7


def test_fits_in_threads_repeat_and_leave_global_state_alone():
    expected = [table(fitted(*case).predict_outputs(X)) for case in CASES]
    state, numpy_state, names = torch.get_rng_state(), np.random.get_state()[1], list(pyro.get_param_store())

    def refit(case):
        with torch.no_grad():
            return table(clone(fitted(*case)).fit(X, TARGETS[case[1]]).predict_outputs(X))

    with ThreadPoolExecutor(5) as pool:
        for actual, wanted in zip(pool.map(refit, CASES), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, atol=1e-6)
    assert torch.equal(state, torch.get_rng_state()) and names == list(pyro.get_param_store())
    np.testing.assert_array_equal(np.random.get_state()[1], numpy_state)


@pytest.mark.parametrize(("name", "task"), REGRESSORS)
def test_the_predictive_is_the_mean_over_theta(name, task):
    model, rows = fitted(name, task), pd.DataFrame({"size": [0.0, 4.0], "kind": "a"})
    measure, expected = as_measure(model.theta_measure()), model.predict_outputs(rows)
    nodes = measure.nodes(measure.count or 128, 0)
    means, scales = np.transpose([table(model.outputs_at(measure.theta(node), rows)) for node in nodes])
    np.testing.assert_allclose(means.mean(axis=1), table(expected)[:, 0], atol=0.03)
    np.testing.assert_allclose(
        np.sqrt((scales**2).mean(axis=1) + means.var(axis=1)), expected.scale, rtol=0.02
    )
    assert means.std(axis=1).min() > 0.01


@pytest.mark.parametrize(("name", "task"), CASES)
def test_two_rows_with_one_target_predict_it(name, task):
    outputs = make_model(name, task).fit([[0.0], [1.0]], [7, 7]).predict_outputs([[0.5], [1e30]])
    assert np.isfinite(table(outputs)).all()
    if task == "regression":
        assert outputs.prediction[0] == pytest.approx(7, abs=0.01)
    else:
        assert outputs.classes.tolist() == [7] and outputs.probabilities.tolist() == [[1], [1]]


@pytest.mark.parametrize(
    ("name", "params", "y", "message"),
    [
        ("mixture", {"task": "classification"}, NUMBERS, "'regression'"),
        ("mixture", {"hidden": 10**6}, NUMBERS, "limit"),
        ("mixture", {"prior_scale": 0}, NUMBERS, "prior_scale"),
        ("bayes", {"prior_scale": -1}, NUMBERS, "prior_scale"),
        ("gp", {"smoothness": 2}, NUMBERS, "smoothness"),
        ("gp", {"inducing_points": 10**6}, NUMBERS, "limit"),
        ("gp", {}, NUMBERS[:5], "40 rows but y has 5"),
        ("bayes", {}, NUMBERS.where(X.index != 3), "row 3"),
    ],
)
def test_bad_input_is_named_and_leaves_the_model_unfitted(name, params, y, message):
    model = make_model(name, "regression").set_params(**params)
    with pytest.raises(ValueError, match=message):
        model.fit(X, y)
    with pytest.raises(NotFittedError):
        model.predict_outputs(X)


def test_models_saved_in_the_first_format_predict_what_they_did():
    saved = unpack(FIXTURE.read_bytes())
    assert len(saved) == len(CASES)
    for entry in saved:
        outputs = model_from_state(entry["state"]).predict_outputs(pd.DataFrame(entry["rows"]))
        np.testing.assert_allclose(table(outputs), entry["outputs"], atol=1e-6)
        entry["state"]["model"]["version"] = 2
        with pytest.raises(ValueError, match="format version 2"):
            model_from_state(entry["state"])


def test_a_saved_gp_or_linear_model_predicts_without_torch():
    script = f"""
import sys
from bqcp.models.builtin import model_from_state
from bqcp.storage.state import unpack
for entry in unpack(open({str(FIXTURE)!r}, "rb").read()):
    if entry["state"]["name"] != "mixture":
        model_from_state(entry["state"]).predict_outputs(entry["rows"])
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=FIXTURE.parents[2])
