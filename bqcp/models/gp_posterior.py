"""A GP's posterior once its kernel is known: exact or sparse, with leave-one-out moments. No torch."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import blas, cho_solve, cholesky, eigh, lapack, solve_triangular

_BLOCK = 2_048  # rows at a time
_CANDIDATES = 8_192  # rows among which inducing points are chosen


@dataclass(frozen=True, eq=False)
class Kernel:
    """GPyTorch's Matérn kernel with a lengthscale a column, and the noise."""

    lengthscales: np.ndarray  # (d,)
    variance: float
    noise: float
    smoothness: float  # 0.5, 1.5 or 2.5

    def __call__(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """(n, d), (m, d) -> (n, m) covariances, without the noise."""
        left, right = (rows * (np.sqrt(2 * self.smoothness) / self.lengthscales) for rows in (left, right))
        squares = left @ (-2 * right.T)
        squares += (left**2).sum(axis=1)[:, None]
        squares += (right**2).sum(axis=1)
        distance = np.sqrt(np.maximum(squares, 0, out=squares))
        result = np.exp(np.log(self.variance) - distance)
        if self.smoothness > 1:
            result *= 1 + distance + (squares / 3 if self.smoothness > 2 else 0)
        return result


@dataclass(frozen=True, eq=False)
class Posterior:
    """With k the covariances to the centres, the mean is k·weights and the variance falls by |k·root|²."""

    kernel: Kernel
    centres: np.ndarray  # (m, d)
    weights: np.ndarray  # (m, K)
    root: np.ndarray  # (m, m)

    def moments(self, rows: np.ndarray, *, variance: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """(n, K) means and (n,) variances of new targets, noise included."""
        means, explained = np.empty((len(rows), self.weights.shape[1])), np.zeros(len(rows))
        for block in blocks(len(rows)):
            covariance = self.kernel(rows[block], self.centres)
            means[block] = covariance @ self.weights
            if variance:
                explained[block] = _squared_norms(covariance @ self.root)
        return means, np.maximum(self.kernel.variance - explained, 0) + self.kernel.noise

    def covariance(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """(n, m) posterior covariances of the function's values; cheap when `right` is short."""
        explained = self.root @ (self.kernel(right, self.centres) @ self.root).T
        result = np.empty((len(left), len(right)))
        for block in blocks(len(left)):
            result[block] = (
                self.kernel(left[block], right) - self.kernel(left[block], self.centres) @ explained
            )
        return result


def blocks(count: int) -> list[slice]:
    return [slice(start, start + _BLOCK) for start in range(0, count, _BLOCK)]


def exact_root(kernel: Kernel, rows: np.ndarray) -> np.ndarray:
    """(n, n) R with R·Rᵀ the inverse covariance of the targets."""
    covariance = kernel(rows, rows)
    np.fill_diagonal(covariance, kernel.variance + kernel.noise)
    return _inverse_factor(covariance).T


def exact_posterior(
    kernel: Kernel, rows: np.ndarray, targets: np.ndarray
) -> tuple[Posterior, np.ndarray, np.ndarray]:
    """The posterior given (n, K) targets, and their leave-one-out (n, K) means and (n,) variances."""
    root = exact_root(kernel, rows)
    weights, variances = root @ (root.T @ targets), 1 / _squared_norms(root)
    return Posterior(kernel, rows, weights, root), targets - weights * variances[:, None], variances


def sparse_posterior(
    kernel: Kernel, rows: np.ndarray, targets: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[Posterior, np.ndarray, np.ndarray]:
    """As `exact_posterior`, through at most `count` inducing points, in time linear in the rows.

    This is FITC: a linear model on whitened covariances, in which whatever variance the inducing points
    leave unexplained at a row is added to that row's noise.
    """
    centres = _inducing_points(kernel, rows[rng.permutation(len(rows))[:_CANDIDATES]], count)
    identity = np.eye(len(centres))
    whiten = _inverse_factor(kernel(centres, centres) + 1e-8 * kernel.variance * identity)
    precision, shift, noise = identity.copy(), np.zeros((len(centres), targets.shape[1])), np.empty(len(rows))
    for block in blocks(len(rows)):
        features = _lower_times(whiten, kernel(rows[block], centres))
        noise[block] = kernel.noise + np.maximum(kernel.variance - _squared_norms(features), 0)
        features /= np.sqrt(noise[block, None])
        precision += features.T @ features
        shift += features.T @ (targets[block] / np.sqrt(noise[block, None]))
    factor = cholesky(precision, lower=True)
    weights = whiten.T @ cho_solve((factor, True), shift)

    to_leverage = solve_triangular(factor, whiten, lower=True)
    means, kept = np.empty(targets.shape), np.empty(len(rows))
    for block in blocks(len(rows)):
        covariance = kernel(rows[block], centres)
        means[block] = covariance @ weights
        kept[block] = np.maximum(
            1 - _squared_norms(_lower_times(to_leverage, covariance)) / noise[block], 1e-12
        )
    values, vectors = eigh(precision, driver="evd")
    root = whiten.T @ (vectors * np.sqrt(np.maximum(1 - 1 / values, 0)))
    return (
        Posterior(kernel, centres, weights, root),
        targets - (targets - means) / kept[:, None],
        noise / kept,
    )


def _inducing_points(kernel: Kernel, rows: np.ndarray, count: int) -> np.ndarray:
    """Rows chosen one at a time, each the one that the others explain least (a pivoted Cholesky)."""
    factor, left = np.zeros((min(count, len(rows)), len(rows))), np.full(len(rows), kernel.variance)
    chosen: list[int] = []
    for step in range(len(factor)):
        pivot = int(left.argmax())
        if chosen and left[pivot] < max(1e-3 * kernel.noise, 1e-7 * kernel.variance):
            break
        column = kernel(rows[[pivot]], rows)[0] - factor[:step, pivot] @ factor[:step]
        factor[step] = column / np.sqrt(left[pivot])
        left -= factor[step] ** 2
        chosen.append(pivot)
    return rows[chosen]


def _inverse_factor(covariance: np.ndarray) -> np.ndarray:
    return lapack.dtrtri(cholesky(covariance, lower=True), lower=True)[0]


def _lower_times(lower: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """rows·lowerᵀ, at half the cost of a full product. Overwrites the rows."""
    return blas.dtrmm(1.0, lower, rows.T, lower=True, overwrite_b=True).T


def _squared_norms(rows: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", rows, rows)
