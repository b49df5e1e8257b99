"""One interface to everything that can be a model: fit it, and read its outputs."""

from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import special
from sklearn.base import BaseEstimator, clone, is_classifier, is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator

from bqcp.checks import check_option, count_rows
from bqcp.conformal.outputs import Outputs
from bqcp.models.builtin import NAMES, make_model, model_name
from bqcp.models.estimators import classifier_outputs, regressor_outputs
from bqcp.models.precomputed import read_logits, read_predictions, read_probabilities

GIVEN = ("precomputed", "logits")  # X holds the outputs


def model_outputs(
    model: Any, X: Any, task: str | None, *, confidence: float = 0.9, want: str | None = None
) -> Outputs:
    """What a fitted model says about the rows of X, in one pass. `want` names the score that will read it."""
    if isinstance(model, str):
        outputs = _given_outputs(model, X, task)
    elif hasattr(model, "predict_outputs"):
        outputs = model.predict_outputs(X)
    elif _is_pair(model):
        lower, upper = (regressor_outputs(member, X, "absolute").prediction for member in model)
        outputs = Outputs(lower=lower, upper=upper)
    elif (task or model_task(model)) == "regression":
        if model_task(model) == "classification":
            raise TypeError(f"{type(model).__name__} is a classifier, but the task is regression")
        outputs = regressor_outputs(model, X, want)
    else:
        outputs = classifier_outputs(model, X, task == "multilabel")
    if task is not None and (outputs.probabilities is None) != (task == "regression"):
        raise TypeError(f"the model's outputs are not those of a {task} model")
    if not isinstance(X, dict) and len(outputs) != count_rows(X):
        raise ValueError(f"the model gave {len(outputs)} outputs for {count_rows(X)} rows")
    return complete_outputs(outputs, confidence=confidence, want=want)


def complete_outputs(outputs: Outputs, *, confidence: float = 0.9, want: str | None = None) -> Outputs:
    """Derive what the score `want` needs and the model did not give, taking errors to be normal."""
    if outputs.prediction is None and outputs.lower is not None and outputs.upper is not None:
        outputs = replace(outputs, prediction=outputs.lower / 2 + outputs.upper / 2)
    centre, scale = outputs.prediction, outputs.scale
    if centre is None or scale is None:
        return outputs
    if want == "quantile" and outputs.lower is None:
        reach = special.ndtri((1 + confidence) / 2) * np.maximum(scale, 0)
        return replace(outputs, lower=centre - reach, upper=centre + reach)
    if want == "density" and outputs.density is None:
        from bqcp.conformal.density import NormalMixture

        scale = np.maximum(scale, np.maximum(1e-12 * np.abs(centre), 1e-100))
        density = NormalMixture(np.ones((len(centre), 1)), centre[:, None], scale[:, None])
        return replace(outputs, density=density)
    return outputs


def _given_outputs(name: str, X: Any, task: str | None) -> Outputs:
    if check_option("model", name, GIVEN + NAMES) in NAMES:
        raise NotFittedError(f"the built-in model {name!r} is not fitted: call fit first, or use tune")
    if task == "regression":
        if name == "logits":
            raise ValueError("model='logits' is for classification; for regression use model='precomputed'")
        return read_predictions(X)
    read = read_logits if name == "logits" else read_probabilities
    return read(X, multilabel=task == "multilabel")


def fit_model(
    model: Any,
    X: Any,
    y: Any,
    task: str,
    *,
    seed: int,
    confidence: float = 0.9,
    clusters: Any = None,
    executor: Executor | None = None,
) -> Any:
    """A fitted clone, with every unset `random_state` seeded. A frozen model is returned as it is.

    `clusters` and `executor` reach only the model "auto", which makes folds and fits of its own.
    """
    if is_frozen(model):
        return model
    if _is_pair(model):
        return tuple(fit_model(member, X, y, task, seed=seed) for member in model)
    if isinstance(model, str):
        fresh = make_model(check_option("model", model, GIVEN + NAMES), task, seed)
        if "confidence" in fresh.get_params():
            fresh.set_params(confidence=confidence)
    elif isinstance(model, type) or not hasattr(model, "fit"):
        raise TypeError(f"model must be an estimator or one of {GIVEN + NAMES}, got {model!r}")
    else:
        fresh = clone(model, safe=False)
    params = fresh.get_params() if hasattr(fresh, "get_params") else {}
    unset = [key for key, value in params.items() if key.split("__")[-1] == "random_state" and value is None]
    if unset:
        fresh.set_params(**{key: (seed + offset) % 2**32 for offset, key in enumerate(unset)})
    fresh.fit(X, y, **({"clusters": clusters, "executor": executor} if model_name(fresh) == "auto" else {}))
    return fresh


def is_frozen(model: Any) -> bool:
    """Whether fitting leaves the model as it is."""
    if isinstance(model, str):
        return model in GIVEN
    if _is_pair(model):
        return all(map(is_frozen, model))
    if isinstance(model, FrozenEstimator):
        return True
    predicts = any(hasattr(model, name) for name in ("predict", "predict_proba", "predict_outputs"))
    return predicts and not hasattr(model, "fit")


def model_task(model: Any) -> str | None:
    """The task that the model itself implies, if any."""
    if isinstance(model, str):
        return "classification" if model == "logits" else None
    if _is_pair(model):
        return "regression"
    if hasattr(model, "predict_outputs"):
        return getattr(model, "task", None)
    if hasattr(model, "predict_proba"):
        return "classification"
    if isinstance(model, BaseEstimator):
        return "classification" if is_classifier(model) else "regression" if is_regressor(model) else None
    return None


def with_classes(outputs: Outputs, classes: Any) -> Outputs:
    """Probabilities in the order of `classes`, matched by name, with 0 for a class the model never saw."""
    assert outputs.probabilities is not None and outputs.classes is not None
    classes = np.asarray(classes)
    known, wanted = outputs.classes.tolist(), classes.tolist()
    if known == wanted or (outputs.multilabel and known == list(range(len(wanted)))):
        return replace(outputs, classes=classes)
    position = {label: index for index, label in enumerate(wanted)}
    if extra := [label for label in known if label not in position]:
        raise ValueError(f"the model gives the class {extra[0]!r}, which is not among {wanted[:20]}")
    probabilities = np.zeros((len(outputs), len(wanted)))
    probabilities[:, [position[label] for label in known]] = outputs.probabilities
    return replace(outputs, probabilities=probabilities, classes=classes)


def _is_pair(model: Any) -> bool:
    if isinstance(model, tuple | list) and len(model) != 2:
        raise ValueError(f"quantile models come as a pair (lower, upper), got {len(model)} models")
    return isinstance(model, tuple | list)
