"""Prediction sets for a real target."""

from typing import Any, cast

import numpy as np
from sklearn.base import RegressorMixin

from bqcp.conformal.sets import IntervalSets
from bqcp.predictors.base import ConformalPredictor


class ConformalRegressor(RegressorMixin, ConformalPredictor):
    """Unions of intervals that hold a new row's target with probability `confidence`.

    Args:
        model: a scikit-learn regressor or pipeline, a (lower, upper) pair of quantile regressors, a
            `PyroPosterior`, a built-in name ("auto", "bayes", "gp", "mixture"), or "precomputed" if X holds
            predictions, or columns named `prediction, scale` or `lower, upper`.
        conformity_score: "absolute", "normalized", "quantile", "two_tailed", "density", or an object.
            "auto" takes the one that uses most of the model's outputs.
        confidence: the coverage wanted, on average over calibration sets.
        assurance: if given, the probability that this calibration's own coverage reaches `confidence`.
        seed: for fits, folds, the row drawn from each cluster, and randomised scores.
        allow_empty: if False, an empty set is replaced by its best-scoring point.
        loss: `loss(sets, y) -> (n,)`, to control in place of coverage. It must not rise as sets grow.
        max_risk: the bound on the mean loss.
        max_loss: the largest loss that a row can have.
        risk_method: "bq", "crc" or "rcps", as in `risk_threshold`.

    Attributes:
        model_: the fitted model; after "cv+", a list with one for each fold.
        score_, threshold_: the score, and the threshold on it.
        report, study: set by `tune`, otherwise None.
    """

    _default_task = "regression"

    def predict(self, X: Any) -> np.ndarray:
        """(n,) point predictions."""
        prediction = self._parts().outputs(X).prediction
        if prediction is None:
            raise ValueError("the model gives no point prediction; use predict_set")
        return prediction

    def predict_interval(self, X: Any, *, by: Any = None, weights: Any = None) -> np.ndarray:
        """(n, 2) lowest and highest points of each set; NaN for an empty one."""
        return cast(IntervalSets, self.predict_set(X, by=by, weights=weights)).hull()
