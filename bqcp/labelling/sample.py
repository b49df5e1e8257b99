"""The labelled rows that count so far, and their losses at any threshold."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bqcp.labelling.draws import RowDraws

_SPLIT_POINTS = 7  # thresholds that each round of the search tries at once

# A user's loss can change between the observed scores and beyond them. So thresholds are also tried on a
# geometric grid with steps of 1%, from 1e-12 to 1e12, of both signs.
_POSITIVE_GRID = 2 ** (np.arange(-40 * 64, 40 * 64 + 1) / 64)
_GRID = np.concatenate([-_POSITIVE_GRID, [0], _POSITIVE_GRID])


@dataclass(frozen=True, eq=False)
class LabelledSample:
    """The first n draws, all of which are answered.

    Attributes:
        scores: (n,) conformity scores of the true labels; NaN for a skipped row, which no set covers.
        loss: `loss(n, thresholds)` gives (n, T) losses between 0 and 1. If None, the loss is a miss.
    """

    draws: RowDraws
    scores: np.ndarray
    loss: Callable[[int, np.ndarray], np.ndarray] | None = None

    def __len__(self) -> int:
        return len(self.draws)

    def first(self, count: int) -> "LabelledSample":
        return LabelledSample(self.draws[:count], self.scores[:count], self.loss)

    def losses(self, thresholds: np.ndarray) -> np.ndarray:
        """(n, T) the losses at rising thresholds."""
        if self.loss is None:
            return 1.0 - (self.scores[:, None] <= thresholds)
        return self.loss(len(self), thresholds)

    def estimates(self, losses: np.ndarray) -> np.ndarray:
        """(n, T) each draw's unbiased estimate of the risk, from its (n, T) losses."""
        return self.draws.offset[:, None] + self.draws.weight[:, None] * losses

    def mean_losses(self, thresholds: np.ndarray) -> np.ndarray:
        """(T,) importance-weighted means, which carry no guarantee."""
        return self.draws.weight @ self.losses(thresholds) / self.draws.weight.sum()

    def empirical_threshold(self, risk: float) -> float:
        """The smallest threshold whose mean loss is at most this."""
        return self.smallest_threshold(lambda thresholds: self.mean_losses(thresholds) <= risk)

    @cached_property
    def candidates(self) -> np.ndarray:
        """The sorted thresholds that are worth trying. More labels only add to them."""
        scores = self.scores[np.isfinite(self.scores)]
        return np.unique(scores if self.loss is None else np.concatenate([scores, _GRID]))

    def smallest_threshold(self, passes: Callable[[np.ndarray], np.ndarray]) -> float:
        """The smallest candidate that passes a test which all larger ones pass too, or infinity."""
        low, high = 0, len(self.candidates)
        while low < high:
            places = low + np.unique(np.arange(1, _SPLIT_POINTS + 1) * (high - low) // (_SPLIT_POINTS + 1))
            failed = np.flatnonzero(~passes(self.candidates[places]))
            beyond = failed[-1] + 1 if len(failed) else 0
            low = places[beyond - 1] + 1 if beyond else low
            high = places[beyond] if beyond < len(places) else high
        return float(self.candidates[high]) if high < len(self.candidates) else np.inf
