"""p(y | x, θ) under each posterior draw, which full conformal Bayes reweights."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import numpy as np

LogProb = Callable[[np.ndarray], np.ndarray]


class Likelihoods:
    """Nothing is computed until `log_prob` is called, so a block of rows costs only its own memory.

    Attributes:
        exact: whether the draws come from the true posterior rather than from an approximation.
    """

    def __init__(self, rows: Any, evaluate: Callable[[Any], LogProb], *, exact: bool) -> None:
        self._rows, self._evaluate, self.exact = rows, evaluate, exact

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        return type(self)(self._rows[rows], self._evaluate, exact=self.exact)

    def log_prob(self, y: np.ndarray) -> np.ndarray:
        """(n, m) targets, or columns of classes -> (S, n, m)."""
        return self._log_prob(np.broadcast_to(y, (len(self), np.shape(y)[1])))

    @cached_property
    def _log_prob(self) -> LogProb:
        return self._evaluate(self._rows)


def class_log_prob(logs: np.ndarray) -> LogProb:
    """From (S, n, K) log probabilities."""
    return lambda y: np.take_along_axis(logs, y[None].astype(np.intp), axis=2)
