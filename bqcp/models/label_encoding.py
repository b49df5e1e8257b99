"""Fit a classifier that accepts only the labels 0 to K - 1, as XGBoost's does, on any labels."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.feature_selection import RFE
from sklearn.pipeline import Pipeline

from bqcp.checks import to_numpy
from bqcp.models.protocols import UserModel
from bqcp.tables.containers import TableLike, take_rows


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
