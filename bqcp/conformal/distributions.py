"""Conformal predictive distributions (Vovk, Shen, Manokhin and Xie 2019), from a split or from CV+.

A new row's distribution is that of the calibration rows' signed residuals, mapped back to its own target.
"""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from bqcp.checks import to_numpy
from bqcp.conformal.fitted import RankedScores
from bqcp.conformal.nested import ResidualMap
from bqcp.conformal.support import Support


class PredictiveSystem(Protocol):
    """The distributions of n rows, before the support is applied."""

    def cdf(self, y: np.ndarray) -> np.ndarray:
        """(n,) targets -> (n,) probabilities."""

    def bound(self, confidence: Fraction, is_upper: bool) -> np.ndarray:
        """(n,) values that the target stays at or below, or at or above, with this confidence."""


class Distributions:
    """A predictive distribution of the target for each of n rows, as `predict_distribution` gives them."""

    def __init__(self, system: PredictiveSystem, count: int, support: Support) -> None:
        self._system, self._count, self._support = system, count, support

    def cdf(self, y: ArrayLike) -> np.ndarray:
        """The probability that each row's target is at most y.

        Args:
            y: one number for all rows, (n,) with one for each row, or (n, m) or (1, m) with several.

        Returns:
            (n,) probabilities, or (n, m).

        Example:
            >>> from bqcp import ConformalRegressor
            >>> predictor = ConformalRegressor("precomputed").conformalize([0] * 10, range(1, 11))
            >>> predictor.predict_distribution([0, 5]).cdf(8).tolist()
            [0.8, 0.3]
        """
        values = _numbers("y", y).astype(float)
        if values.ndim > 2 or values.shape[:1] not in ((), (1,), (len(self),)):
            raise ValueError(
                f"y must be a number, or have one row for each of {len(self):,}; got {values.shape}"
            )
        if values.ndim < 2:
            return self._cdf(np.broadcast_to(values, len(self)))
        return self._table(self.cdf, values.T)

    def quantile(self, q: ArrayLike) -> np.ndarray:
        """The value below which each row's target falls with probability q.

        It is rounded away from the median, so that it is a bound with the guarantee: the target is at most
        `quantile(0.95)`, and at least `quantile(0.05)`, each with probability 0.95 or more.

        Args:
            q: a probability, or a list of m.

        Returns:
            (n,) values, or (n, m). They are infinite where the calibration rows are too few for q.

        Example:
            >>> from bqcp import ConformalRegressor
            >>> predictor = ConformalRegressor("precomputed").conformalize([0] * 9, range(1, 10))
            >>> predictor.predict_distribution([100]).quantile([0.1, 0.5, 0.9]).tolist()
            [[101.0, 105.0, 109.0]]
        """
        levels = _numbers("q", q)
        if levels.ndim > 1 or ((levels < 0) | (levels > 1)).any():
            raise ValueError(f"q must be a probability from 0 to 1, or a list of them; got {q!r}")
        if levels.ndim:
            return self._table(self.quantile, levels)
        level = Fraction(str(levels[()]))  # the shortest decimal, as for a confidence
        return self._support.nearest(self._system.bound(max(level, 1 - level), level >= 0.5))

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        return f"<Distributions: {len(self):,} rows>"

    def _cdf(self, y: np.ndarray) -> np.ndarray:
        """What the system puts outside the support goes to the nearest possible value."""
        support = self._support
        found = self._system.cdf(np.floor(y) + 0.5 if support.whole else y)
        return np.where(y < support.low, 0.0, np.where(y >= support.high, 1.0, found))

    def _table(self, function: Callable[[np.ndarray], np.ndarray], arguments: np.ndarray) -> np.ndarray:
        return np.reshape([function(each) for each in arguments], (len(arguments), len(self))).T


@dataclass(frozen=True, eq=False)
class SplitSystem:
    """From held-out rows. The two tails of `ranked` hold their negated and their plain residuals."""

    residual_map: ResidualMap
    ranked: RankedScores
    codes: np.ndarray  # (n,) each new row's group, or -1 for one that calibration did not see
    weights: np.ndarray  # (n,)

    def cdf(self, y: np.ndarray) -> np.ndarray:
        residuals, found = self.residual_map.residuals(y), np.full(len(y), 0.5)
        for (_, quantiles), rows in self.ranked.strata(self.codes):
            found[rows] = quantiles.cdf(residuals[rows])
        return found

    def bound(self, confidence: Fraction, is_upper: bool) -> np.ndarray:
        found = np.full(len(self.codes), np.inf)
        for tails, rows in self.ranked.strata(self.codes) if confidence < 1 else ():
            found[rows] = tails[is_upper].thresholds(self.weights[rows], float(confidence))
        return self.residual_map.targets(found if is_upper else -found)


def _numbers(name: str, values: ArrayLike) -> np.ndarray:
    array = to_numpy(values)
    if array.dtype.kind not in "fiub" or np.isnan(array).any():
        raise ValueError(f"{name} must hold numbers, with none missing")
    return array if array.dtype.kind == "f" else array.astype(float)
