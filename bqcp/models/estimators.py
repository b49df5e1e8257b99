"""Read the outputs of a fitted estimator with scikit-learn's interface, in one pass over the rows."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.feature_selection import RFE
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing, get_tags
from sklearn.utils.validation import check_is_fitted, validate_data

from bqcp.checks import to_numpy
from bqcp.conformal.outputs import Outputs
from bqcp.models.precomputed import finite_vector, read_logits, read_probabilities
from bqcp.models.protocols import UserModel
from bqcp.tables.containers import TableLike, count_rows, take_rows

# The members of a bagged scikit-learn ensemble: what each predicts, and which rows each never saw.

_OTHER_ROWS = "these are not the rows that the model was fitted on, in the same order"


def is_bagged(model: UserModel) -> bool:
    # Importing the ensembles is slow, and few calls need them.
    from sklearn import ensemble

    kinds = [
        f"{kind}{task}"
        for kind in ("Bagging", "ExtraTrees", "RandomForest")
        for task in ("Regressor", "Classifier")
    ]
    return isinstance(model, tuple(getattr(ensemble, kind) for kind in kinds))


def members_with_rows(model: UserModel, X: TableLike) -> Iterator[tuple[UserModel, TableLike]]:
    """Each member, with the rows as it takes them."""
    check_is_fitted(model)
    columns = getattr(model, "estimators_features_", None)
    dtype = np.float32 if columns is None else None
    X = validate_data(model, X, reset=False, dtype=dtype, accept_sparse="csr", ensure_all_finite=False)
    for index, member in enumerate(model.estimators_):
        yield member, X if columns is None else X[:, columns[index]]


def member_predictions(model: UserModel, X: TableLike) -> np.ndarray:
    """(n, B, 1) predictions of B members, or their (n, B, K) probabilities of the ensemble's classes."""
    is_classifier = hasattr(model, "classes_")
    table = np.zeros((count_rows(X), len(model.estimators_), len(model.classes_) if is_classifier else 1))
    for index, (member, rows) in enumerate(members_with_rows(model, X)):
        # A member knows the classes by their positions, and may have seen only some of them.
        if not is_classifier:
            table[:, index, 0] = member.predict(rows)
        elif hasattr(member, "predict_proba"):
            table[:, index, member.classes_.astype(int)] = member.predict_proba(rows)
        else:
            table[np.arange(len(table)), index, member.predict(rows).astype(int)] = 1
    return table


def out_of_bag(model: UserModel, X: TableLike) -> np.ndarray:
    """(n, B) whether each member was fitted without each row of X, which must be the fitting rows."""
    samples, count = model.estimators_samples_, count_rows(X)
    draws_all = model.max_samples is None or (isinstance(model.max_samples, float) and model.max_samples == 1)
    if max(map(np.max, samples)) >= count or (draws_all and len(samples[0]) != count):
        raise ValueError(_OTHER_ROWS)
    member, rows = next(members_with_rows(model, X))
    if hasattr(member, "tree_") and not _fills_leaves(member, rows, samples[0]):
        raise ValueError(_OTHER_ROWS)
    unseen = np.ones((count, len(samples)), dtype=bool)
    for index, sample in enumerate(samples):
        unseen[sample, index] = False
    return unseen


def _fills_leaves(tree: UserModel, rows: TableLike, sample: np.ndarray) -> bool:
    """Whether the sampled rows put as many into each leaf as the fit did, with or without their repeats."""
    leaves, sizes = tree.apply(rows), tree.tree_.n_node_samples
    is_leaf = tree.tree_.children_left < 0
    counts = (np.bincount(leaves[drawn], minlength=len(sizes)) for drawn in (np.unique(sample), sample))
    # Rows of no weight reach a leaf without having been counted in it.
    return any((found[is_leaf] >= sizes[is_leaf]).all() for found in counts)


# Checks the values that a regressor returned, which it names in errors: one a row, or one for each target.
Reader = Callable[[TableLike, str], np.ndarray]

_USE_PRECOMPUTED = "or pass its outputs as X, with model='precomputed'"
SCORES_WITH_A_SCALE = ("normalized", "density", "quantile")


def estimator_task(model: UserModel) -> str | None:
    """The task that an estimator declares, if any."""
    if hasattr(model, "predict_proba"):
        return "classification"
    return {"classifier": "classification", "regressor": "regression"}.get(_estimator_type(model))


def predicts_std(model: UserModel) -> bool:
    """Whether a regressor, or the last step of a pipeline, can return a standard deviation."""
    while isinstance(model, Pipeline):
        model = model[-1]
    return _takes_return_std(model)


def columns_read(model: UserModel) -> list[str] | None:
    """The columns that a fitted pipeline's first step keeps, if it picks them from a table with names."""
    if isinstance(model, FrozenEstimator):
        return columns_read(model.estimator)
    if isinstance(model, Pipeline):
        return columns_read(model[0])
    for name in ("best_estimator_", "regressor_"):
        if hasattr(model, name):
            return columns_read(getattr(model, name))
    if not (hasattr(model, "transformers_") and hasattr(model, "feature_names_in_")):
        return None
    names = pd.DataFrame([model.feature_names_in_], columns=model.feature_names_in_)
    kept = [
        np.ravel(_safe_indexing(names, own, axis=1)) for _, step, own in model.transformers_ if step != "drop"
    ]
    return [name for name in names if any(name in each for each in kept)]


def regressor_outputs(
    model: UserModel, X: TableLike, score: str | None, read: Reader = finite_vector
) -> Outputs:
    """A prediction, and a scale where the estimator has one and the named score may use it."""
    if not hasattr(model, "predict"):
        name = type(model).__name__
        raise TypeError(f"a regression model needs a predict method, which {name} lacks; {_USE_PRECOMPUTED}")
    scale = None
    if score != "absolute":
        model, X = last_step(model, X)
    if score != "absolute" and _takes_return_std(model):
        prediction, scale = model.predict(X, return_std=True)
    elif score in SCORES_WITH_A_SCALE and is_bagged(model):
        prediction, scale = _mean_and_std_of_members(model, X, read)
    else:
        prediction = model.predict(X)
    return Outputs(
        prediction=read(prediction, "the model's prediction"),
        scale=None if scale is None else read(scale, "the model's scale"),
    )


def classifier_outputs(model: UserModel, X: TableLike, multilabel: bool) -> Outputs:
    """Probabilities. A classifier without them, such as an SVM, gives the softmax of its margins."""
    if hasattr(model, "predict_proba"):
        table, read = model.predict_proba(X), read_probabilities
    elif hasattr(model, "decision_function"):
        table, read = _margins(model, X, multilabel), read_logits
    else:
        raise TypeError(
            f"a classifier needs predict_proba or decision_function, which {type(model).__name__} lacks; "
            + _USE_PRECOMPUTED
        )
    # A multi-output classifier gives one table for each label, over the values that it saw of that label.
    is_table_per_label = isinstance(table, list) and np.ndim(table[0]) == 2
    if is_table_per_label and not multilabel:
        raise ValueError("the model predicts several labels a row, so y must be a table of 0 and 1")
    if is_table_per_label:
        pairs = zip(table, model.classes_, strict=True)
        table = np.column_stack([part @ (np.asarray(seen) == 1) for part, seen in pairs])
    if multilabel:
        return read(table, multilabel=True)
    return read(table, classes=getattr(model, "classes_", None))


def _margins(model: UserModel, X: TableLike, multilabel: bool) -> TableLike:
    """`decision_function` with one column for each class. Margins that mean anything else are refused."""
    margins, source = model.decision_function(X), _source_of_margins(model)
    if _estimator_type(source) == "outlier_detector":
        raise TypeError(
            f"{type(source).__name__} is an outlier detector, whose decision_function does not score classes"
        )
    shape = np.shape(margins)
    if shape[1:] == () or (shape[1:] == (1,) and not multilabel):
        # With two classes there is one margin, which favours the second class.
        return np.column_stack([np.zeros(shape[0]), finite_vector(margins, "the model's margin")])
    if getattr(source, "decision_function_shape", None) == "ovo":
        raise ValueError(
            f"{type(source).__name__} with decision_function_shape='ovo' gives a margin for each pair of "
            "classes, not for each class; set decision_function_shape='ovr', which needs no refit"
        )
    return margins


def _source_of_margins(model: UserModel) -> UserModel:
    """The estimator whose `decision_function` any wrappers around it pass on unchanged."""
    if isinstance(model, FrozenEstimator):
        return _source_of_margins(model.estimator)
    if isinstance(model, Pipeline):
        return _source_of_margins(model[-1])
    # In an ensemble, `estimator_` is only the template of the members.
    inner = "final_estimator_" if hasattr(model, "estimators_") else "estimator_"
    for name in ("best_estimator_", inner):
        if hasattr(model, name):
            return _source_of_margins(getattr(model, name))
    return model


def _takes_return_std(model: UserModel) -> bool:
    return "return_std" in inspect.signature(model.predict).parameters


def _estimator_type(model: UserModel) -> str:
    try:
        return get_tags(model).estimator_type or ""
    except AttributeError:  # The object has no scikit-learn tags.
        return ""


def last_step(model: UserModel, X: TableLike) -> tuple[UserModel, TableLike]:
    """The estimator inside any frozen wrappers, pipelines and searches, with the rows as it gets them."""
    if isinstance(model, FrozenEstimator):
        return last_step(model.estimator, X)
    if type(model) is Pipeline:  # A subclass may treat its steps differently.
        check_is_fitted(model)
        for _, step in model.steps[:-1]:
            X = X if step is None or step == "passthrough" else step.transform(X)
        return last_step(model[-1], X)
    if hasattr(model, "best_estimator_"):
        return last_step(model.best_estimator_, X)
    return model, X


def _mean_and_std_of_members(model: UserModel, X: TableLike, read: Reader) -> tuple[np.ndarray, np.ndarray]:
    """Welford's algorithm over an ensemble's members, so that memory does not grow with their number."""
    mean = squares = np.zeros(())
    for index, (member, rows) in enumerate(members_with_rows(model, X)):
        values = read(member.predict(rows), "a prediction")
        step = values - mean
        mean = mean + step / (index + 1)
        squares = squares + step * (values - mean)
    return mean, np.sqrt(squares / len(model.estimators_))


# Fit a classifier that accepts only the labels 0 to K - 1, as XGBoost's does, on any labels.


class LabelEncodedClassifier(ClassifierMixin, BaseEstimator):
    """Fits `estimator` in place on the positions of the labels in `classes_`, and answers in the labels."""

    def __init__(self, estimator: UserModel) -> None:
        self.estimator = estimator

    def fit(self, X: TableLike, y: TableLike, **params: Any) -> Self:
        self.classes_, codes = np.unique(to_numpy(y).ravel(), return_inverse=True)
        for name, pairs in params.items():
            if name.endswith("eval_set") and pairs is not None:
                params[name] = [self._encoded(*pair) for pair in pairs]
        self.estimator.fit(X, codes, **params)
        return self

    def predict_proba(self, X: TableLike) -> np.ndarray:
        probabilities = self.estimator.predict_proba(X)
        # XGBoost gives two columns even if it saw one class.
        return np.ones((len(probabilities), 1)) if len(self.classes_) == 1 else probabilities

    def predict(self, X: TableLike) -> np.ndarray:
        return self.classes_[self.predict_proba(X).argmax(axis=1)]

    def _encoded(self, X: TableLike, y: TableLike) -> tuple[TableLike, np.ndarray]:
        """Validation rows with their labels as positions. Rows of a class that is not fitted are left out."""
        labels = to_numpy(y).ravel()
        known = np.flatnonzero(np.isin(labels, self.classes_))
        return take_rows(X, known), np.searchsorted(self.classes_, labels[known])


def needs_label_encoding(model: UserModel, y: TableLike) -> bool:
    """Whether these labels would reach an XGBoost classifier that refuses them."""
    if isinstance(model, Pipeline):
        return needs_label_encoding(model[-1], y)
    is_search = hasattr(model, "refit") and hasattr(model, "estimator")
    if is_search or isinstance(model, CalibratedClassifierCV | RFE):
        return needs_label_encoding(model.estimator, y)
    if not any(kind.__module__.startswith("xgboost.") for kind in type(model).__mro__):
        return False
    classes = np.unique(to_numpy(y)).tolist()
    return len(classes) == 1 or classes != list(range(len(classes)))
