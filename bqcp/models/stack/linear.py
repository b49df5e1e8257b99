"""Linear models: an elastic net for regression, and logistic regression and centroids for classes.

The first two stop after a set amount of work, converged or not, and the held-out rows judge the result.
Scikit-learn's solvers would warn of that, and silencing a warning changes state that all threads share.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import optimize, special

from bqcp.models.stack.training import MemberFit, TrainingSet

_L1_RATIO = 0.9
_PENALTIES = 20  # The number of penalties that cross-validation chooses from.
_PROXIMAL_STEPS = 150
_POWER_STEPS = 20
_MAX_LOGISTIC_CELLS = 4e8  # rows × columns × classes
_LOGISTIC_STEPS = 60
_LOGIT_VARIANCE = 20  # The prior variance of a logit, which is shared out among the columns.
# Small tables can afford more folds, which leave each fit more of their few rows.
_SMALL_TABLE_CELLS = 100_000
_SMALL_TABLE_FOLDS = 8
_LARGE_TABLE_FOLDS = 4


@dataclass(frozen=True, eq=False)
class Linear:
    """An affine function of the columns."""

    weights: np.ndarray  # (d, outputs)
    bias: np.ndarray  # (outputs,)

    def predict(self, X: np.ndarray) -> np.ndarray:
        """(n, 1) predictions, or (n, K) logits."""
        return X @ self.weights + self.bias


def fit_linear(data: TrainingSet) -> MemberFit[Linear] | None:
    """The linear member, or None where it would cost too much."""
    if data.X.size * data.classes > _MAX_LOGISTIC_CELLS:
        return None
    folds = _SMALL_TABLE_FOLDS if data.X.size < _SMALL_TABLE_CELLS else _LARGE_TABLE_FOLDS
    return _fit_classes(logistic_regression, data, folds) if data.classes else _fit_elastic_net(data, folds)


def fit_centroids(data: TrainingSet) -> MemberFit[Linear]:
    """The member for embeddings with few rows of each class, which are too few to fit weights on."""
    return _fit_classes(nearest_centroid, data, _SMALL_TABLE_FOLDS)


def _fit_elastic_net(data: TrainingSet, folds: int) -> MemberFit[Linear]:
    # As in glmnet, penalties fall from one that keeps no column, and less far where columns are many.
    n, d = data.X.shape
    largest = np.abs(data.X.T @ data.y).max() / n
    penalties = largest * np.logspace(0, -2 if d > n / 4 else -4, _PENALTIES)
    held_out = np.zeros((n, len(penalties)))
    for fitting, held in data.folds(folds):
        held_out[held] = elastic_net_path(data.take(fitting), penalties).predict(data.X[held])
    best = [np.argmin(((held_out - data.y[:, None]) ** 2).sum(axis=0))]
    return MemberFit(elastic_net_path(data, penalties[best]), held_out[:, best])


def elastic_net_path(data: TrainingSet, penalties: np.ndarray) -> Linear:
    """One output for each penalty, all found at once by accelerated proximal gradient descent (FISTA)."""
    (n, d), centre, level = data.X.shape, data.X.mean(axis=0), data.y.mean()
    X = data.X - centre
    gram = X.T @ X / n if d <= n else None

    def gram_times(vectors: np.ndarray) -> np.ndarray:
        return X.T @ (X @ vectors) / n if gram is None else gram @ vectors

    # The step must be below 1 / the Gram matrix's largest eigenvalue, which power iteration nearly reaches.
    vector, eigenvalue = np.random.default_rng(0).normal(size=(d,)), 1.0
    for _ in range(_POWER_STEPS):
        vector = gram_times(vector / eigenvalue)
        eigenvalue = float(np.linalg.norm(vector)) or 1.0
    step = 0.8 / eigenvalue

    moments = (X.T @ (data.y - level) / n)[:, None]
    threshold, shrinkage = step * _L1_RATIO * penalties, 1 + step * (1 - _L1_RATIO) * penalties
    weights = lookahead = np.zeros((d, len(penalties)))
    for count in range(_PROXIMAL_STEPS):
        moved = lookahead - step * (gram_times(lookahead) - moments)
        previous, weights = weights, (moved - np.clip(moved, -threshold, threshold)) / shrinkage
        lookahead = weights + count / (count + 3) * (weights - previous)
    return Linear(weights, level - centre @ weights)


def _fit_classes(fit: Callable[[TrainingSet], Linear], data: TrainingSet, folds: int) -> MemberFit[Linear]:
    held_out = np.zeros((len(data), data.classes))
    for fitting, held in data.folds(folds):
        held_out[held] = fit(data.take(fitting)).predict(data.X[held])
    return MemberFit(fit(data), held_out)


def nearest_centroid(data: TrainingSet) -> Linear:
    """A row's projection on the direction of each class's mean, which ranks classes as the cosine does."""
    centre = data.X.mean(axis=0)
    sums = (data.X - centre).T @ data.target_matrix()
    directions = sums / np.maximum(np.linalg.norm(sums, axis=0), 1e-9)
    return Linear(directions, -centre @ directions)


def logistic_regression(data: TrainingSet) -> Linear:
    """Multinomial logistic regression with a ridge penalty on the weights, by L-BFGS."""
    X, (n, d) = data.X.astype(np.float32), data.X.shape
    penalty, truth = max(d / _LOGIT_VARIANCE, 1), (np.arange(n), data.y)

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        table = flat.reshape(d + 1, data.classes).astype(np.float32)
        weights, bias = table[:-1], table[-1]
        logs = special.log_softmax(X @ weights + bias, axis=1)
        residuals = np.exp(logs)
        residuals[truth] -= 1
        value = 0.5 * penalty * np.square(weights).sum(dtype=float) - logs[truth].sum(dtype=float)
        gradient = np.vstack([X.T @ residuals + penalty * weights, residuals.sum(axis=0)], dtype=float)
        return value / n, gradient.ravel() / n

    start = np.vstack([np.zeros((d, data.classes)), data.log_class_frequencies()])
    options = {"maxiter": _LOGISTIC_STEPS, "gtol": 1e-4, "ftol": 1e-6}
    found = optimize.minimize(loss, start.ravel(), jac=True, method="L-BFGS-B", options=options)
    table = found.x.reshape(start.shape)
    return Linear(table[:-1], table[-1])
