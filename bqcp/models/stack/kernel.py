"""Kernel ridge regression on targets or class indicators, with leave-one-out outputs in closed form."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from bqcp.models.stack.rows import Rows, blocks

MAX_EXACT = 7_500  # rows; the Gram matrix then takes 450 MB
_CENTRES = 2_000
_TRIAL_ROWS = 700  # on which the kernel is chosen
_RIDGES = np.logspace(-4, 1, 11)


@dataclass(frozen=True, eq=False)
class KernelRidge:
    stretch: np.ndarray  # (d,) inverse lengthscales
    centres: np.ndarray  # (m, d) stretched
    weights: np.ndarray  # (m, outputs)
    mean: np.ndarray  # (outputs,)

    def predict(self, X: np.ndarray) -> np.ndarray:
        """(n, 1) predictions, or (n, K) class scores."""
        parts = [_matern(X[rows] * self.stretch, self.centres) @ self.weights for rows in blocks(len(X), 512)]
        return np.vstack(parts) + self.mean


def _matern(A: np.ndarray, B: np.ndarray) -> np.ndarray:
    squares = (A**2).sum(axis=1)[:, None] + (B**2).sum(axis=1) - 2 * A @ B.T
    distance = np.sqrt(np.maximum(squares, 0, out=squares), out=squares)
    return (1 + distance) * np.exp(-distance)


def fit_kernel(rows: Rows, importance: np.ndarray) -> tuple[KernelRidge, np.ndarray]:
    """The model and its leave-one-out outputs. Past MAX_EXACT rows it is a Nyström approximation."""
    stretch, ridge = _choose(rows.take(rows.sample(_TRIAL_ROWS)), importance)
    # More rows resolve finer detail than the trial rows could.
    stretch = stretch * max(min(len(rows), MAX_EXACT) / _TRIAL_ROWS, 1) ** 0.15
    X, targets = rows.X * stretch, rows.targets()
    mean = targets.mean(axis=0)
    targets = targets - mean
    if len(rows) <= MAX_EXACT:
        centres, (weights, errors) = X, _solve(X, targets, ridge)
    else:
        centres = X[rows.sample(_CENTRES)]
        weights, errors = _solve_nystrom(X, centres, targets, max(ridge, 0.01))
    return KernelRidge(stretch, centres, weights, mean), targets - errors + mean


def _choose(rows: Rows, importance: np.ndarray) -> tuple[np.ndarray, float]:
    """Weigh columns by a power of their importance, then set the bandwidth, by leave-one-out error."""
    relative = (importance + 1e-12) / (importance + 1e-12).max()
    targets = rows.targets() - rows.targets().mean(axis=0)

    def trial(power: float, bandwidth: float) -> tuple[float, float, float, np.ndarray]:
        stretch = relative**power
        stretch = stretch / (bandwidth * np.sqrt(rows.X.var(axis=0) @ stretch**2) + 1e-12)
        values, vectors = linalg.eigh(_matern(rows.X * stretch, rows.X * stretch), driver="evd")
        rotated, squares, errors = vectors.T @ targets, vectors**2, []
        for ridge in _RIDGES:
            inverse = 1 / (np.maximum(values, 0) + ridge)
            residuals = vectors @ (inverse[:, None] * rotated) / (squares @ inverse)[:, None]
            errors.append(np.mean(residuals**2))
        return min(errors), power, _RIDGES[np.argmin(errors)], stretch

    best = min((trial(power, 0.7) for power in (0, 0.5, 1)), key=lambda found: found[0])
    best = min(best, trial(best[1], 0.3), trial(best[1], 2), key=lambda found: found[0])
    return best[3], best[2]


def _solve(X: np.ndarray, targets: np.ndarray, ridge: float) -> tuple[np.ndarray, np.ndarray]:
    gram = np.empty((len(X), len(X)))
    for rows in blocks(len(X), 512):
        gram[rows] = _matern(X[rows], X)
    gram[np.diag_indices(len(X))] += ridge
    root = _inverse_root(gram)
    weights = root.T @ (root @ targets)
    return weights, weights / np.einsum("ij,ij->j", root, root)[:, None]


def _solve_nystrom(
    X: np.ndarray, centres: np.ndarray, targets: np.ndarray, ridge: float
) -> tuple[np.ndarray, np.ndarray]:
    normal = ridge * _matern(centres, centres)
    moments = np.zeros((len(centres), targets.shape[1]))
    for rows in blocks(len(X), 2_048):
        features = _matern(X[rows], centres)
        normal += features.T @ features
        moments += features.T @ targets[rows]
    normal[np.diag_indices(len(centres))] += 1e-13 * np.trace(normal)  # centres may repeat
    root = _inverse_root(normal)
    weights, errors = root.T @ (root @ moments), np.empty_like(targets)
    for rows in blocks(len(X), 2_048):
        features = _matern(X[rows], centres)
        leverage = (linalg.blas.dtrmm(1.0, root, features.T, lower=True) ** 2).sum(axis=0)
        errors[rows] = (targets[rows] - features @ weights) / np.maximum(1 - leverage, 1e-6)[:, None]
    return weights, errors


def _inverse_root(matrix: np.ndarray) -> np.ndarray:
    """R, lower triangular, with RᵀR the inverse of the matrix, which is overwritten."""
    factor = linalg.cholesky(matrix.T, lower=True, overwrite_a=True)
    return linalg.lapack.dtrtri(factor, lower=True, overwrite_c=True)[0]
