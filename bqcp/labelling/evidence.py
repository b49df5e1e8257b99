"""What the labels so far say about the risk at any threshold."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bqcp.labelling.draws import Draws

_PROBES = 7  # thresholds tried at once

# A user's loss can change between scores and beyond them: every 1% from 1e-12 to 1e12, of both signs.
_RUNGS = 2 ** (np.arange(-40 * 64, 40 * 64 + 1) / 64)
_LADDER = np.concatenate([-_RUNGS, [0], _RUNGS])


@dataclass(frozen=True, eq=False)
class Evidence:
    """The first n draws, all answered.

    Attributes:
        scores: (n,) of the true labels; NaN for a skipped row, which no set covers.
        loss: `loss(n, thresholds)` gives (n, T) losses between 0 and 1. None counts misses.
    """

    draws: Draws
    scores: np.ndarray
    loss: Callable[[int, np.ndarray], np.ndarray] | None = None

    def __len__(self) -> int:
        return len(self.draws)

    def first(self, count: int) -> "Evidence":
        return Evidence(self.draws[:count], self.scores[:count], self.loss)

    def losses(self, thresholds: np.ndarray) -> np.ndarray:
        """(n, T) at rising thresholds."""
        if self.loss is None:
            return 1.0 - (self.scores[:, None] <= thresholds)
        return self.loss(len(self), thresholds)

    def risks(self, thresholds: np.ndarray) -> np.ndarray:
        """(T,) estimates, with no guarantee."""
        return self.draws.weight @ self.losses(thresholds) / self.draws.weight.sum()

    @cached_property
    def candidates(self) -> np.ndarray:
        """The sorted thresholds worth trying. More labels only add to them."""
        scores = self.scores[np.isfinite(self.scores)]
        return np.unique(scores if self.loss is None else np.concatenate([scores, _LADDER]))

    def smallest(self, passes: Callable[[np.ndarray], np.ndarray]) -> float:
        """The smallest candidate that passes a test which all larger ones pass too, or infinity."""
        low, high = 0, len(self.candidates)
        while low < high:
            places = low + np.unique(np.arange(1, _PROBES + 1) * (high - low) // (_PROBES + 1))
            failed = np.flatnonzero(~passes(self.candidates[places]))
            beyond = failed[-1] + 1 if len(failed) else 0
            low = places[beyond - 1] + 1 if beyond else low
            high = places[beyond] if beyond < len(places) else high
        return float(self.candidates[high]) if high < len(self.candidates) else np.inf

    def estimate(self, risk: float) -> float:
        """The smallest threshold whose estimated risk is at most this."""
        return self.smallest(lambda thresholds: self.risks(thresholds) <= risk)
