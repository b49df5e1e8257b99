"""Penalised linear models: an elastic net for regression, and a logistic model for classes."""

import warnings
from dataclasses import dataclass

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, enet_path

from bqcp.models.stack.rows import Rows

_WORK = 4e8  # rows × columns × classes of a logistic model


@dataclass(frozen=True, eq=False)
class Linear:
    weights: np.ndarray  # (d, outputs)
    bias: np.ndarray  # (outputs,)

    def predict(self, X: np.ndarray) -> np.ndarray:
        """(n, 1) predictions, or (n, K) logits."""
        return X @ self.weights + self.bias


def fit_linear(rows: Rows) -> tuple[Linear, np.ndarray] | None:
    """The model and its held-out outputs, or None where it would cost too much."""
    if rows.X.size * rows.classes > _WORK:
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # held-out rows judge the fit as it stands
        return _fit_logistic(rows) if rows.classes else _fit_elastic_net(rows)


def _fit_elastic_net(rows: Rows) -> tuple[Linear, np.ndarray]:
    top = np.abs(rows.X.T @ rows.y).max() / len(rows) + 1e-12
    penalties = top * np.logspace(0, -2 if rows.X.shape[1] > len(rows) / 4 else -4, 20)
    sweeps = int(np.clip(2e8 / (rows.X.shape[1] * min(rows.X.shape)), 10, 200))
    settings = {"l1_ratio": 0.9, "alphas": penalties, "max_iter": sweeps, "random_state": 0}

    def path(part: Rows) -> Linear:
        centre, level = part.X.mean(axis=0), part.y.mean()
        weights = enet_path(part.X - centre, part.y - level, **settings)[1]
        return Linear(weights, level - centre @ weights)

    held_out = np.zeros((len(rows), len(penalties)))
    for fitting, held in rows.splits(10 if rows.X.size < 100_000 else 3):
        held_out[held] = path(rows.take(fitting)).predict(rows.X[held])
    best, final = [np.argmin(((held_out - rows.y[:, None]) ** 2).sum(axis=0))], path(rows)
    return Linear(final.weights[:, best], final.bias[best]), held_out[:, best]


def _fit_logistic(rows: Rows) -> tuple[Linear, np.ndarray]:
    def fit(part: Rows) -> Linear:
        weights, bias = np.zeros((rows.X.shape[1], rows.classes)), np.zeros(rows.classes)
        seen = np.unique(part.y)
        if len(seen) > 1:
            strength = min(20 / rows.X.shape[1], 1)
            model = LogisticRegression(C=strength, max_iter=60).fit(part.X.astype(np.float32), part.y)
            columns = seen[-len(model.coef_) :]  # with two classes only the second has coefficients
            weights[:, columns], bias[columns] = model.coef_.T, model.intercept_
        bias[np.setdiff1d(np.arange(rows.classes), seen)] = bias.min() - 2
        return Linear(weights, bias)

    held_out = np.zeros((len(rows), rows.classes))
    for fitting, held in rows.splits(8 if len(rows) < 2_000 else 4):
        held_out[held] = fit(rows.take(fitting)).predict(rows.X[held])
    return fit(rows), held_out
