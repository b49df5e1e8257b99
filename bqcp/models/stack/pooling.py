"""Weights that combine the members' held-out outputs. They are few, so those outputs stay honest."""

import numpy as np
from scipy import optimize, special


def pool_predictions(errors: np.ndarray) -> np.ndarray:
    """(n, m) errors -> (m,) weights on the simplex.

    The loss is a smoothed absolute error, which follows an interval's width better than squared error.
    """
    errors = errors / (np.abs(errors).mean(axis=0).min() or 1.0)
    count, shrink = errors.shape[1], 2 / len(errors)

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        pooled = errors @ weights
        size = np.sqrt(pooled**2 + 1)
        slope = errors.T @ (pooled / size) / len(errors)
        return size.mean() + shrink * weights @ weights, slope + 2 * shrink * weights

    start = np.eye(count)[np.abs(errors).mean(axis=0).argmin()]
    total = optimize.LinearConstraint(np.ones(count), 1, 1)
    weights = optimize.minimize(loss, start, jac=True, bounds=[(0, 1)] * count, constraints=total).x
    weights = np.where(weights > 0.02, weights, 0)
    return weights / weights.sum() if weights.any() else start


def pool_scales(signals: np.ndarray, misses: np.ndarray) -> np.ndarray:
    """(n, m) signals of difficulty, the first constant -> (m,) weights that make their sum the mean miss.

    The loss is the Laplace likelihood of the (n,) absolute errors.
    """
    units, typical = signals.mean(axis=0) + 1e-100, misses.mean()
    signals, misses, count = signals / units, misses / typical, signals.shape[1]
    shrink = 4 / len(misses)

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        scale = signals @ weights
        slope = signals.T @ (1 / scale - misses / scale**2) / len(misses)
        value = np.mean(misses / scale + np.log(scale))
        return value + shrink * weights[1:] @ weights[1:], slope + 2 * shrink * np.append(0, weights[1:])

    bounds = [(0.02, None)] + [(0, None)] * (count - 1)
    return optimize.minimize(loss, np.full(count, 1 / count), jac=True, bounds=bounds).x * typical / units


def pool_logits(terms: np.ndarray, y: np.ndarray) -> np.ndarray:
    """(m, n, K) terms -> (m,) weights, none negative, whose weighted sum is the best logit."""
    terms = terms - terms.mean(axis=2, keepdims=True)
    units = terms.std(axis=(1, 2)) + 1e-9
    terms /= units[:, None, None]
    truth, flat = terms[:, np.arange(len(y)), y].mean(axis=1), terms.reshape(len(terms), -1)
    shrink = 1 / len(y)

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = (weights @ flat).reshape(len(y), -1)
        totals = special.logsumexp(logits, axis=1, keepdims=True)
        slope = flat @ np.exp(logits - totals).ravel() / len(y) - truth
        return totals.mean() - weights @ truth + shrink * weights @ weights, slope + 2 * shrink * weights

    start = np.full(len(terms), 1 / len(terms))
    weights = optimize.minimize(loss, start, jac=True, bounds=[(0, None)] * len(terms)).x
    return np.where(weights > 0.01 * weights.sum(), weights, 0) / units
