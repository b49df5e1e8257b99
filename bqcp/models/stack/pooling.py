"""The weights that combine the members' held-out outputs.

There are few weights, so the combination can be judged on the rows that fitted it. Weights that are
unbounded have a ridge penalty, whose constant is the number of rows that it is worth.
"""

import numpy as np
from scipy import optimize, special

_SCALE_PENALTY = 4
_LOGIT_PENALTY = 1
# A member with less than this share of the weight is dropped, and so is neither saved nor run.
_MIN_PREDICTION_SHARE = 0.02
_MIN_LOGIT_SHARE = 0.01
_MIN_SCALE = 0.02  # No scale is below this share of the mean absolute error.


def pool_predictions(errors: np.ndarray) -> np.ndarray:
    """Errors (n, m) -> weights (m,) that are not negative and sum to 1.

    The loss is a smoothed absolute error, which follows an interval's width better than squared error does.
    """
    errors = errors / (np.abs(errors).mean(axis=0).min() or 1.0)
    count = errors.shape[1]

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        pooled = errors @ weights
        size = np.sqrt(pooled**2 + 1)
        return size.mean(), errors.T @ (pooled / size) / len(errors)

    start = np.eye(count)[np.abs(errors).mean(axis=0).argmin()]
    total = optimize.LinearConstraint(np.ones(count), 1, 1)
    weights = optimize.minimize(loss, start, jac=True, bounds=[(0, 1)] * count, constraints=total).x
    weights = np.where(weights > _MIN_PREDICTION_SHARE, weights, 0)
    return weights / weights.sum() if weights.any() else start


def pool_scales(features: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Features (n, m), the first constant -> weights (m,) that make their sum the mean absolute error.

    The loss is the negative Laplace log likelihood of the absolute errors (n,).
    """
    feature_means, mean_error = features.mean(axis=0) + 1e-100, errors.mean()
    features, errors, count = features / feature_means, errors / mean_error, features.shape[1]
    penalties = np.append(0, np.full(count - 1, _SCALE_PENALTY / len(errors)))

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        scale = features @ weights
        gradient = features.T @ (1 / scale - errors / scale**2) / len(errors)
        value = np.mean(errors / scale + np.log(scale))
        return value + penalties @ weights**2, gradient + 2 * penalties * weights

    bounds = [(_MIN_SCALE, None)] + [(0, None)] * (count - 1)
    weights = optimize.minimize(loss, np.full(count, 1 / count), jac=True, bounds=bounds).x
    return weights * mean_error / feature_means


def pool_logits(scores: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Scores (m, n, K) -> weights (m,), none negative, whose weighted sum has the least log loss."""
    scores = scores - scores.mean(axis=2, keepdims=True)
    spreads = scores.std(axis=(1, 2)) + 1e-9
    scores /= spreads[:, None, None]
    truth, flat = scores[:, np.arange(len(y)), y].mean(axis=1), scores.reshape(len(scores), -1)
    penalty = _LOGIT_PENALTY / len(y)

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = (weights @ flat).reshape(len(y), -1)
        totals = special.logsumexp(logits, axis=1, keepdims=True)
        gradient = flat @ np.exp(logits - totals).ravel() / len(y) - truth
        value = totals.mean() - weights @ truth
        return value + penalty * weights @ weights, gradient + 2 * penalty * weights

    start = np.full(len(scores), 1 / len(scores))
    weights = optimize.minimize(loss, start, jac=True, bounds=[(0, None)] * len(scores)).x
    return np.where(weights > _MIN_LOGIT_SHARE * weights.sum(), weights, 0) / spreads
