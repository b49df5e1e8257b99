"""A drift alarm: a conformal test martingale (Vovk, Nouretdinov and Gammerman, 2003) in bounded memory.

Each score is ranked among a sample of earlier ones. If the scores are exchangeable, these p-values are
independent and uniform, so no way of betting on them is expected to gain. The alarm rings when the bets have
multiplied their stake so much that, by Ville's inequality, chance is an unlikely cause.
"""

from bisect import bisect_left, bisect_right
from typing import Any

import numpy as np
from scipy.special import ndtri

FALSE_ALARM_RATE = 0.02  # over all tracks and all time
_KEPT = 1000
_BINS = 40  # of p-values; a bet pays the same throughout a bin
# Bets are exponential tilts in the normal quantile z of the p-value: a small and a large one on each of a
# rise, a fall, a wider and a narrower distribution.
_TILTS_IN_Z, _TILTS_IN_Z_SQUARED = (0.3, -0.3, 1.0, -1.0), (0.15, -0.25, 0.5, -1.5)
_HALF_STAKED_AFTER = 1000  # labels; the rest of the stake is held back for changes that come later
_DRAWN_AT_ONCE = 256


def _payoffs() -> list[list[float]]:
    """What each bet multiplies its stake by, in each bin. Over the bins, each has a mean of 1."""
    z = ndtri((np.arange(_BINS) + 0.5) / _BINS)[:, None]
    tilts = np.exp(np.hstack([z * _TILTS_IN_Z, z**2 * _TILTS_IN_Z_SQUARED]))
    return (tilts / tilts.mean(axis=0)).tolist()


PAYOFFS = _payoffs()


class DriftAlarm:
    """The alarm of the track at `place`.

    Attributes:
        row: the row at whose label it rang, or None.
    """

    def __init__(self, place: int, seed: int) -> None:
        self._seed = [seed, place]
        # These shares of the false-alarm rate add up to 1, however many tracks there will be.
        self._goal = (place + 1) * (place + 2) / FALSE_ALARM_RATE
        self.row: int | None = None
        self._count = 0
        self._sample: list[float] = []
        self._stakes = [0.0] * len(PAYOFFS[0])
        self._uniforms: list[list[float]] = []

    @property
    def wealth(self) -> float:
        """The martingale, which starts at 1."""
        return sum(self._stakes) + _held_back(self._count)

    def warm_up(self, scores: np.ndarray) -> None:
        """Compare new scores with these, which nothing may have been fitted or tuned on."""
        self._sample = np.sort(scores[-_KEPT:]).tolist()

    def add(self, score: float, row: int) -> None:
        if self.row is not None:
            return
        added = (_held_back(self._count) - _held_back(self._count + 1)) / len(self._stakes)
        payoffs = PAYOFFS[min(int(self.p_value(score) * _BINS), _BINS - 1)]
        self._stakes = [(stake + added) * payoff for stake, payoff in zip(self._stakes, payoffs, strict=True)]
        if self.wealth >= self._goal:
            self.row, self._sample = row, []

    def p_value(self, score: float) -> float:
        """The score's rank with ties broken at random, as a share. The score then joins the sample."""
        block, position = divmod(self._count, _DRAWN_AT_ONCE)
        if not (position and self._uniforms):
            self._uniforms = np.random.default_rng([*self._seed, block]).random((_DRAWN_AT_ONCE, 2)).tolist()
        (tie_break, eviction), sample = self._uniforms[position], self._sample
        self._count += 1
        first, last = bisect_left(sample, score), bisect_right(sample, score)
        sample.insert(last, score)
        p = (first + tie_break * (last + 1 - first)) / len(sample)
        # Dropping the oldest score would make the p-values dependent. Dropping a random one does not.
        if len(sample) > _KEPT:
            del sample[int(eviction * len(sample))]
        return p

    def to_state(self) -> dict[str, Any]:
        return {
            "row": self.row,
            "count": self._count,
            "sample": np.array(self._sample),
            "stakes": self._stakes,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.row, self._count = state["row"], state["count"]
        self._sample, self._stakes = state["sample"].tolist(), state["stakes"]


def _held_back(count: int) -> float:
    return _HALF_STAKED_AFTER / (_HALF_STAKED_AFTER + count)
