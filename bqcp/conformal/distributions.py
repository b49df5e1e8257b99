"""Conformal predictive distributions (Vovk, Shen, Manokhin and Xie 2019), from a split or from CV+.

A new row's distribution is that of the calibration rows' signed residuals, mapped back to its own target.
Under CV+ each fold's model maps its own rows, and the same ranks over the folds give CV+'s sets.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from bqcp.checks import to_numpy
from bqcp.conformal.fitted import RankedScores
from bqcp.conformal.nested import ResidualMap
from bqcp.conformal.support import Support
from bqcp.conformal.threshold import conformal_rank

# (m,) folds and (m,) thresholds -> (m, 2) hulls of each test row's set under that fold's model, NaN if empty
Hulls = Callable[[np.ndarray, np.ndarray], np.ndarray]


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


@dataclass(frozen=True, eq=False)
class CrossSystem:
    """From CV+, where each held-out residual is mapped back by the model of the fold that left it out."""

    held_out: Sequence[np.ndarray]  # the sorted residuals of each fold
    map_of: Callable[[np.ndarray], ResidualMap]  # (n,) a fold for each new row -> the map under those folds
    count: int

    def cdf(self, y: np.ndarray) -> np.ndarray:
        below = [
            np.searchsorted(residuals, self.map_of(np.full(len(y), fold)).residuals(y), side="right")
            for fold, residuals in enumerate(self.held_out)
        ]
        return np.sum(below, axis=0) / sum(map(len, self.held_out))

    def bound(self, confidence: Fraction, is_upper: bool) -> np.ndarray:
        sign = 1 if is_upper else -1

        def ends(folds: np.ndarray, reach: np.ndarray) -> np.ndarray:
            return self.map_of(folds).targets(sign * reach)

        held_out = [np.sort(sign * residuals) for residuals in self.held_out]
        rank = conformal_rank(sum(map(len, held_out)), confidence)
        return _cross_end(held_out, ends, self.count, rank, sign)


def count_below(held_out: Sequence[np.ndarray], scores: Iterable[np.ndarray]) -> np.ndarray:
    """How many rows score below each candidate, given the candidates' scores under each fold's model.

    `held_out[k]` holds the sorted scores of the rows of fold k. A candidate is in the cross-conformal set if
    the count is below the conformal rank among all rows (Barber, Candès, Ramdas and Tibshirani 2021).
    """
    return np.asarray(sum(np.searchsorted(fold, found) for fold, found in zip(held_out, scores, strict=True)))


def cross_bounds(held_out: Sequence[np.ndarray], hulls: Hulls, rows: int, rank: int) -> np.ndarray:
    """(m, 2) intervals for m test `rows`; crossed where the set is empty.

    Each held-out score, as a threshold for its own fold's model, gives a test row one interval. The result
    runs from the `rank`-th highest of their lower ends to the `rank`-th lowest of their upper ends.
    """
    lower = _cross_end(held_out, lambda folds, scores: hulls(folds, scores)[:, 0], rows, rank, -1)
    upper = _cross_end(held_out, lambda folds, scores: hulls(folds, scores)[:, 1], rows, rank, 1)
    return np.column_stack([lower, upper])


def _cross_end(held_out: Sequence[np.ndarray], ends: Hulls, rows: int, rank: int, sign: int) -> np.ndarray:
    """(m,) the `rank`-th lowest of the (m,) upper `ends` if `sign` is 1, or highest of lower ones if -1."""
    counts = np.array([len(fold) for fold in held_out])
    if rank > counts.sum():
        return np.full(rows, sign * np.inf)
    scores, stops = np.concatenate(held_out), np.cumsum(counts)

    def reach(folds: np.ndarray, depths: np.ndarray) -> np.ndarray:
        values = sign * ends(folds, scores[np.maximum(stops[folds] - 1 - depths, 0)])
        return np.where((depths >= counts[folds]) | np.isnan(values), -np.inf, values)

    return sign * _nth_largest(reach, rows, len(counts), len(scores) + 1 - rank)


def _nth_largest(
    item: Callable[[np.ndarray, np.ndarray], np.ndarray], rows: int, lists: int, nth: int
) -> np.ndarray:
    """For each row, the nth largest in several falling lists, of which `item(list, depth)` reads one item.

    It reads about 2 * lists * log2(nth) items a row, and never forms the table of test rows by held-out rows.
    """
    everyone = np.arange(rows)
    dropped = np.zeros((rows, lists), dtype=np.intp)
    step = 1 << max(1, nth // lists).bit_length() - 1
    while True:
        ahead = np.column_stack([item(np.full(rows, k), dropped[:, k] + step - 1) for k in range(lists)])
        # The list that is highest `step` items ahead has those among the top lists * (step - 1) + 1.
        while nth > lists * (step - 1) + 1:
            highest = ahead.argmax(axis=1)
            dropped[everyone, highest] += step
            ahead[everyone, highest] = item(highest, dropped[everyone, highest] + step - 1)
            nth -= step
        if step == 1:
            return ahead.max(axis=1)
        step //= 2


def _numbers(name: str, values: ArrayLike) -> np.ndarray:
    array = to_numpy(values)
    if array.dtype.kind not in "fiub" or np.isnan(array).any():
        raise ValueError(f"{name} must hold numbers, with none missing")
    return array if array.dtype.kind == "f" else array.astype(float)
