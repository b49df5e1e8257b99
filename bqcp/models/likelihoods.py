"""p(y | x, θ) under each posterior draw, which full conformal Bayes reweights."""

from collections.abc import Callable
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

LogProb = Callable[[np.ndarray], np.ndarray]


class DrawLikelihoods:
    """The likelihoods of n rows under S draws, computed lazily so that a block costs only its own memory.

    Attributes:
        exact: whether the draws come from the true posterior rather than from an approximation.
    """

    def __init__(self, rows: np.ndarray, evaluate: Callable[[np.ndarray], LogProb], *, exact: bool) -> None:
        self._rows, self._evaluate, self.exact = rows, evaluate, exact

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        return type(self)(self._rows[rows], self._evaluate, exact=self.exact)

    def log_prob(self, y: np.ndarray) -> np.ndarray:
        """The (S, n, m) log likelihoods of (n, m) targets, which for classes are positions of classes."""
        return self._log_prob(np.broadcast_to(y, (len(self), np.shape(y)[1])))

    @cached_property
    def _log_prob(self) -> LogProb:
        return self._evaluate(self._rows)


def class_log_prob(logs: np.ndarray) -> LogProb:
    """A function that looks classes up in (S, n, K) log probabilities."""
    return lambda y: np.take_along_axis(logs, y[None].astype(np.intp), axis=2)


def check_theta(theta: ArrayLike, size: int) -> np.ndarray:
    """One θ as a vector of the size that the model's `theta_measure()` has."""
    vector = np.asarray(theta, dtype=float)
    if vector.shape != (size,):
        raise ValueError(f"theta must have shape ({size},), as in theta_measure(), got {vector.shape}")
    return vector
