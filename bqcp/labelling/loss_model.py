"""Predict each row's loss before its label is bought. A bad prediction costs labels, and never validity."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit, ndtr, ndtri

from bqcp.conformal.outputs import Outputs
from bqcp.conformal.sets import LabelSets, Sets
from bqcp.labelling.draws import LoopSettings, checkpoints
from bqcp.labelling.sample import LabelledSample

# (m,) rows and a threshold -> (m, f) features, which are NaN where unknown. The first is the model's own
# probability of a miss, and any others come from a proxy.
Features = Callable[[np.ndarray, float], np.ndarray]
Regression = Callable[[np.ndarray], np.ndarray]  # (m, f) features -> (m,) predicted losses

_EXPECTED_RISK = 0.9  # of the limit: about the risk of the threshold that will be certified
_QUANTILE_WIDTH = 3.3  # standard deviations between the 5% and 95% quantiles of a normal distribution
_NEWTON_STEPS = 6
_LARGEST_LOGIT = 9  # keeps every predicted loss, and so every sampling probability, away from 0

# Precisions of the normal priors on the logistic regression's coefficients.
_INTERCEPT_PRECISION, _MODEL_PRECISION, _PROXY_PRECISION = 0.25, 1.0, 0.25


@dataclass(frozen=True, eq=False)
class LossModel:
    """A predictor of the loss at one threshold, and how it does on the n rows that it was fitted on."""

    regression: Regression
    features: Features
    threshold: float
    fitted: np.ndarray  # (n,) predicted losses
    noise: np.ndarray  # (n,) the variance of each loss about its prediction
    shares: np.ndarray  # (n,) importance weights that sum to 1

    def predict(self, rows: np.ndarray) -> np.ndarray:
        """The predicted losses of positions in the pool, in an array of any shape."""
        return self.regression(self.features(rows.ravel(), self.threshold)).reshape(rows.shape)

    @property
    def loss_variance(self) -> float:
        """The variance of a plain loss: the noise, plus the variance of the predictions."""
        return float(self.shares @ (self.noise + (self.fitted - self.shares @ self.fitted) ** 2))


class LossLearner:
    """Fits a `LossModel` on the labels up to the last checkpoint, once for each checkpoint."""

    def __init__(self, settings: LoopSettings, features: Features) -> None:
        self._settings, self._features = settings, features
        self._latest: tuple[int, LossModel | None] = (0, None)

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_latest": (0, None)}  # a regression is a closure, and is soon fitted again

    def model(self, sample: LabelledSample) -> LossModel | None:
        """None while there are too few labels."""
        count = max(checkpoints(len(sample)), default=0)
        if self._latest[0] != count:
            self._latest = count, self._fit(sample.first(count)) if count else None
        return self._latest[1]

    def regress(self, features: np.ndarray, losses: np.ndarray) -> Regression:
        return rank_regression(features, losses)

    def _fit(self, sample: LabelledSample) -> LossModel | None:
        threshold = self._expected_threshold(sample)
        if not np.isfinite(threshold):
            return None
        features = self._features(sample.draws.row, threshold)
        losses = sample.losses(np.array([threshold]))[:, 0]
        regression = self.regress(features, losses)
        fitted, shares = regression(features), sample.draws.weight / sample.draws.weight.sum()
        noise = fitted * (1 - fitted)
        if not self._settings.binary:
            noise *= min(1, shares @ (losses - fitted) ** 2 / (shares @ noise))
        return LossModel(regression, self._features, threshold, fitted, noise, shares)

    def _expected_threshold(self, sample: LabelledSample) -> float:
        risk = _EXPECTED_RISK * self._settings.limit
        if not self._settings.has_proxy:
            return sample.empirical_threshold(risk)

        # A proxy helps only near the right threshold, so the control variates help to find it.
        def is_within(thresholds: np.ndarray) -> np.ndarray:
            estimates = sample.estimates(sample.losses(thresholds))
            return np.average(estimates, axis=0, weights=1 / sample.draws.variance_ratio) <= risk

        return sample.smallest_threshold(is_within)


def miss_probability(outputs: Outputs, sets: Sets) -> np.ndarray:
    """(n,) the model's own probability that a target lies outside its set; 0 if it states no uncertainty."""
    if isinstance(sets, LabelSets):
        probabilities = np.asarray(outputs.probabilities, dtype=float)
        return (probabilities * ~sets.mask).sum(axis=1) / np.maximum(probabilities.sum(axis=1), 1e-300)
    if outputs.prediction is not None and outputs.scale is not None:
        centre, scale = outputs.prediction, outputs.scale
    elif outputs.lower is not None and outputs.upper is not None:
        centre, scale = (outputs.lower + outputs.upper) / 2, (outputs.upper - outputs.lower) / _QUANTILE_WIDTH
    else:
        return np.zeros(len(outputs))
    with np.errstate(over="ignore"):
        ends = (sets.hull() - centre[:, None]) / np.maximum(scale, 1e-300)[:, None]
    return np.nan_to_num(ndtr(ends[:, 0]) + ndtr(-ends[:, 1]), nan=1.0)


def rank_regression(features: np.ndarray, losses: np.ndarray) -> Regression:
    """A Bayesian logistic regression of (n,) losses on the normal scores of (n, f) features' ranks.

    On ranks, an overconfident model does as well as a calibrated one. James-Stein shrinkage keeps the
    regression flat until the labels show a slope, so useless features cost almost nothing.
    """
    known = [np.sort(column[~np.isnan(column)]) for column in features.T]

    def design(table: np.ndarray) -> np.ndarray:
        return np.column_stack([np.ones(len(table)), *map(_normal_scores, table.T, known)])

    X, slopes = design(features), features.shape[1]
    prior = np.append(logit((losses.sum() + 0.5) / (len(losses) + 1)), np.zeros(slopes))
    precision = np.diag([_INTERCEPT_PRECISION, _MODEL_PRECISION, *[_PROXY_PRECISION] * (slopes - 1)])
    mode = prior
    for _ in range(_NEWTON_STEPS):
        fitted = expit(X @ mode)
        covariance = np.linalg.inv((X.T * (fitted * (1 - fitted))) @ X + precision)
        mode = mode + np.clip(covariance @ (X.T @ (losses - fitted) - precision @ (mode - prior)), -1, 1)
    wald_statistic = mode[1:] @ np.linalg.solve(covariance[1:, 1:], mode[1:])
    coefficients = prior + max(0.0, 1 - slopes / max(wald_statistic, 1e-300)) * (mode - prior)
    return lambda table: expit(np.clip(design(table) @ coefficients, -_LARGEST_LOGIT, _LARGEST_LOGIT))


def _normal_scores(values: np.ndarray, known: np.ndarray) -> np.ndarray:
    """The standard normal quantile of each value's mid-rank among the sorted known ones; 0 for NaN."""
    ranks = (known.searchsorted(values, "left") + known.searchsorted(values, "right")) / 2
    return np.where(np.isnan(values), 0, ndtri((ranks + 1) / (len(known) + 2)))
