"""Read the outputs of a fitted scikit-learn estimator, in one pass over the rows."""

import inspect
from typing import Any

import numpy as np
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted, validate_data

from bqcp.conformal.outputs import Outputs
from bqcp.models.precomputed import finite_vector, read_logits, read_probabilities

_ELSEWHERE = "; or pass its outputs as X, with model='precomputed'"


def regressor_outputs(model: Any, X: Any, want: str | None) -> Outputs:
    """A prediction, and a scale where the estimator has one and the score `want` may use it."""
    if not hasattr(model, "predict"):
        raise TypeError(f"a regression model needs a predict method, which {_name(model)} lacks{_ELSEWHERE}")
    scale = None
    if want != "absolute":
        model, X = _last_step(model, X)
    if want != "absolute" and "return_std" in inspect.signature(model.predict).parameters:
        prediction, scale = model.predict(X, return_std=True)
    elif want in ("normalized", "density", "quantile") and _is_bagged(model):
        prediction, scale = _mean_and_spread(model, X)
    else:
        prediction = model.predict(X)
    return Outputs(
        prediction=finite_vector(prediction, "the model's prediction"),
        scale=None if scale is None else finite_vector(scale, "the model's scale"),
    )


def classifier_outputs(model: Any, X: Any, multilabel: bool) -> Outputs:
    """Probabilities; a classifier without them, such as an SVM, gives the softmax of its margins."""
    if hasattr(model, "predict_proba"):
        table, read = model.predict_proba(X), read_probabilities
    elif hasattr(model, "decision_function"):
        table, read = model.decision_function(X), read_logits
        if np.ndim(table) == 1:
            table = np.column_stack([np.zeros(len(table)), table])
    else:
        raise TypeError(
            f"a classifier needs predict_proba or decision_function, which {_name(model)} lacks{_ELSEWHERE}"
        )
    if not multilabel:
        if isinstance(table, list) and np.ndim(table[0]) == 2:
            raise ValueError("the model predicts several labels a row, so y must be a table of 0 and 1")
        return read(table, classes=getattr(model, "classes_", None))
    if isinstance(table, list) and np.ndim(table[0]) == 2:  # one table a label, over the values it has seen
        pairs = zip(table, model.classes_, strict=True)
        table = np.column_stack([part @ (np.asarray(seen) == 1) for part, seen in pairs])
    return read(table, multilabel=True)


def _name(model: Any) -> str:
    return type(model).__name__


def _last_step(model: Any, X: Any) -> tuple[Any, Any]:
    """The estimator inside any frozen wrappers, pipelines and searches, with the rows as it gets them."""
    if isinstance(model, FrozenEstimator):
        return _last_step(model.estimator, X)
    if type(model) is Pipeline:
        check_is_fitted(model)
        for _, step in model.steps[:-1]:
            X = X if step is None or step == "passthrough" else step.transform(X)
        return _last_step(model[-1], X)
    if hasattr(model, "best_estimator_"):
        return _last_step(model.best_estimator_, X)
    return model, X


def _is_bagged(model: Any) -> bool:
    from sklearn.ensemble import BaggingRegressor, ExtraTreesRegressor, RandomForestRegressor

    return isinstance(model, BaggingRegressor | ExtraTreesRegressor | RandomForestRegressor)


def _mean_and_spread(model: Any, X: Any) -> tuple[np.ndarray, np.ndarray]:
    """Welford's update over the members, so that memory does not grow with their number."""
    check_is_fitted(model)
    columns = getattr(model, "estimators_features_", None)
    dtype = np.float32 if columns is None else None
    X = validate_data(model, X, reset=False, dtype=dtype, accept_sparse="csr", ensure_all_finite=False)
    mean, squares = np.zeros(X.shape[0]), np.zeros(X.shape[0])
    for index, member in enumerate(model.estimators_):
        values = finite_vector(member.predict(X if columns is None else X[:, columns[index]]), "a prediction")
        step = values - mean
        mean += step / (index + 1)
        squares += step * (values - mean)
    return mean, np.sqrt(squares / len(model.estimators_))
