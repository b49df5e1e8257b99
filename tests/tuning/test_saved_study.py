"""The study of a predictor that was saved and loaded."""

import shutil

import numpy as np
import pytest
from sklearn.linear_model import Ridge

from bqcp import Choice, ConformalRegressor, Real, load, tune

rng = np.random.default_rng(0)
X = rng.normal(size=(150, 2))
y = X[:, 0] + 0.3 * rng.normal(size=150)
SPACE = {"solver": Choice(["auto", "lsqr"]), "alpha": Real(0.1, 10, when={"solver": ["auto"]})}
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("is_in_place", [False, True])
def test_a_loaded_study_has_the_trials_and_can_start_a_wider_search(tmp_path, is_in_place):
    folder = tmp_path / "saved"
    storage = folder / "study.sqlite" if is_in_place else None
    first = tune(Ridge(), X, y, space=SPACE, budget=2, fidelity="rows", storage=storage)
    first.save(folder)
    stored = (folder / "study.sqlite").read_bytes()
    loaded = load(folder, model=first.model_)
    for target in (folder, tmp_path / "copy"):
        loaded.save(target)
        assert (target / "study.sqlite").read_bytes() == stored
    trials, best = first.study.trials, first.study.best
    shutil.rmtree(folder)
    assert loaded.study is loaded.study and loaded.study.trials == trials
    assert loaded.study.best == best

    study = load(tmp_path / "copy", model=first.model_).study
    wider = tune(Ridge(), X, y, space=SPACE | {"tol": Real(1e-5, 1)}, budget=4, fidelity="rows", start=study)
    assert wider.study.trials[: len(study.trials)] == study.trials
    assert loaded.conformalize(X + 1, y).study is None


def test_a_study_over_a_posterior_is_loaded(tmp_path):
    predictor = tune("bayes", X, y, risk="posterior", budget=2)
    predictor.save(tmp_path)
    for loaded, trial in zip(load(tmp_path).study.trials, predictor.study.trials, strict=True):
        assert loaded.params == trial.params and loaded.theta == pytest.approx(trial.theta)


def test_a_study_that_is_another_predictors_or_gone_is_not_loaded(tmp_path):
    tuned = tune("precomputed", X[:, 0], y)
    tuned.save(tmp_path)
    ConformalRegressor("precomputed").conformalize(X[:, 0], y).save(tmp_path)
    assert load(tmp_path).study is None
    (tmp_path / "study.sqlite").write_text("the user's own")
    with pytest.warns(UserWarning, match="holds other work"):
        tuned.save(tmp_path)
    assert load(tmp_path).study is None
    (tmp_path / "study.sqlite").unlink()
    tuned.save(tmp_path)
    (tmp_path / "study.sqlite").unlink()
    assert load(tmp_path).study is None
