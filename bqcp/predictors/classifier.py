"""Prediction sets of class labels."""

from typing import Any, cast

import numpy as np
from sklearn.base import ClassifierMixin

from bqcp.checks import to_numpy
from bqcp.predictors.base import ConformalPredictor


class ConformalClassifier(ClassifierMixin, ConformalPredictor):
    """Sets of labels that hold a new row's class with probability `confidence`.

    A y of shape (n, K) with K > 1 is a multilabel table of 0 and 1; a set then covers a row if it holds all
    of that row's labels.

    Args:
        model: a scikit-learn classifier or pipeline, a `PyroPosterior`, a built-in name, or "precomputed"
            or "logits" if X holds those, one column a class.
        conformity_score: "lac", "aps", "raps", "saps", "top_k", or an object.
        confidence: the coverage wanted, on average over calibration sets.
        assurance: if given, the probability that this calibration's own coverage reaches `confidence`.
        seed: for fits, folds, the row drawn from each cluster, and randomised scores.
        allow_empty: if False, an empty set is replaced by the likeliest class.
        loss: "false_negative_rate" or `loss(sets, y) -> (n,)`, to control in place of coverage. It must not
            rise as sets grow.
        max_risk: the bound on the mean loss.
        max_loss: the largest loss that a row can have.
        risk_method: "bq", "crc" or "rcps", as in `risk_threshold`.

    Attributes:
        classes_: (K,) the label of each column of `sets.mask`.
        model_: the fitted model; after "cv+", a list with one for each fold.
        score_, threshold_: the score, and the threshold on it.
        report, study: set by `tune`, otherwise None.
    """

    _default_task = "classification"

    def __init__(
        self,
        model: Any,
        *,
        conformity_score: Any = "lac",
        confidence: float = 0.9,
        assurance: float | None = None,
        seed: int = 0,
        allow_empty: bool = True,
        loss: Any = None,
        max_risk: float | None = None,
        max_loss: float = 1.0,
        risk_method: str = "bq",
    ) -> None:
        super().__init__(
            model,
            conformity_score=conformity_score,
            confidence=confidence,
            assurance=assurance,
            seed=seed,
            allow_empty=allow_empty,
            loss=loss,
            max_risk=max_risk,
            max_loss=max_loss,
            risk_method=risk_method,
        )

    @property
    def classes_(self) -> np.ndarray:
        """(K,) the label of each column of `sets.mask`."""
        if self._fitted is None or self._fitted.classes is None:
            raise AttributeError("classes_ is not known yet: call fit or conformalize first")
        return self._fitted.classes

    def predict_proba(self, X: Any) -> np.ndarray:
        """(n, K) the model's own probabilities, in the order of `classes_`."""
        return cast(np.ndarray, self._parts().outputs(X).probabilities)

    def predict(self, X: Any) -> np.ndarray:
        """(n,) likeliest classes; if multilabel, (n, K) of 1 where a label is more likely than not."""
        outputs = self._parts().outputs(X)
        probabilities = cast(np.ndarray, outputs.probabilities)
        if outputs.multilabel:
            return (probabilities > 0.5).astype(int)
        return outputs.labels[probabilities.argmax(axis=1)]

    def _task_of(self, y: Any) -> str:
        shape = y.shape if hasattr(y, "shape") else to_numpy(y).shape
        return "multilabel" if len(shape) == 2 and shape[1] > 1 else "classification"
