"""Predictions of a fitted GP, in NumPy alone.

`bqcp.gp` does all the fitting. The Matérn formula is repeated here because importing torch and GPyTorch takes
longer than all the rest of `bqcp predict`. A test holds these predictions equal to the engine's.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import cholesky, lapack
from scipy.spatial.distance import cdist

from bqcp.models.blocks import row_slices

_BLOCK_ROWS = 512  # Rows are predicted this many at a time.


@dataclass(frozen=True, eq=False)
class MaternParameters:
    """The fitted hyperparameters of a Matérn kernel with noise."""

    lengthscales: np.ndarray  # (d,)
    variance: float
    noise: float
    smoothness: float  # 0.5, 1.5 or 2.5
    manhattan: bool = False  # whether distances are summed over the columns, for smoothness 0.5

    def covariance(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """(n, d), (m, d) -> (n, m) prior covariances, without the noise."""
        left, right = (rows * (np.sqrt(2 * self.smoothness) / self.lengthscales) for rows in (left, right))
        if self.manhattan:
            return self.variance * np.exp(-cdist(left, right, "cityblock"))
        squares = left @ (-2 * right.T)
        squares += (left**2).sum(axis=1)[:, None]
        squares += (right**2).sum(axis=1)
        distance = np.sqrt(np.maximum(squares, 0, out=squares))
        result = np.exp(np.log(self.variance) - distance)
        if self.smoothness > 1:
            result *= 1 + distance + (squares / 3 if self.smoothness > 2 else 0)
        return result


@dataclass(frozen=True, eq=False)
class FittedGP:
    """A zero-mean GP posterior. The centres are its training rows or, if sparse, its inducing points."""

    kernel: MaternParameters
    centres: np.ndarray  # (m, d)
    weights: np.ndarray  # (m, K)
    sparse_root: np.ndarray | None = None  # (m, m) from `SparseGP.variance_root`

    def mean(self, rows: np.ndarray) -> np.ndarray:
        """(n, d) -> (n, K)."""
        return self._project(rows, self.weights)

    def mean_and_variance(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The means (n, K) and variances (n,) of new targets, noise included."""
        means, explained = np.empty((len(rows), self.weights.shape[1])), np.empty(len(rows))
        for block in row_slices(len(rows), _BLOCK_ROWS):
            cross = self.kernel.covariance(rows[block], self.centres)
            means[block] = cross @ self.weights
            explained[block] = np.square(cross @ self._root).sum(axis=1)
        return means, np.maximum(self.kernel.variance - explained, 0) + self.kernel.noise

    def covariance(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """(n, d), (r, d) -> (n, r) posterior covariances of the function's values. Keep r small."""
        explained = self._root @ self._project(right, self._root).T
        return self.kernel.covariance(left, right) - self._project(left, explained)

    @cached_property
    def _root(self) -> np.ndarray:
        """R (m, m), such that the data lower the variance at a row with covariances k (m,) by |k·R|².

        An exact GP's R is not stored, because it is large and follows from the centres.
        """
        if self.sparse_root is not None:
            return self.sparse_root
        covariance = self.kernel.covariance(self.centres, self.centres)
        np.fill_diagonal(covariance, self.kernel.variance + self.kernel.noise)
        return lapack.dtrtri(cholesky(covariance, lower=True), lower=True)[0].T

    def _project(self, rows: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        """The rows' covariances with the centres, times a matrix (m, r)."""
        blocks = row_slices(len(rows), _BLOCK_ROWS)
        return np.vstack([self.kernel.covariance(rows[block], self.centres) @ matrix for block in blocks])
