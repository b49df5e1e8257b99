"""Run the betting test on the labels in the order of drawing, and find the smallest threshold that passes.

All thresholds share each draw's offset, weight and variance, and a larger threshold has no larger loss. So it
passes no later. If any false threshold passes, then so does the largest false one, which is fixed in advance.
That is why the thresholds may be chosen from the data, with no correction for trying many.
"""

import numpy as np

from bqcp.conformal.betting import NEVER, first_true
from bqcp.labelling.draws import LoopSettings, checkpoints
from bqcp.labelling.sample import LabelledSample


class ThresholdTest:
    """Tests the growing sample of one loop, and remembers the variance that it found at each checkpoint."""

    def __init__(self, settings: LoopSettings) -> None:
        self.settings = settings
        self._variances: dict[int, float] = {}

    def threshold(self, sample: LabelledSample) -> float:
        """The smallest certified threshold, or infinity."""
        return sample.smallest_threshold(lambda thresholds: self.certified_after(sample, thresholds) != NEVER)

    def certified_after(self, sample: LabelledSample, thresholds: np.ndarray) -> np.ndarray:
        """(T,) the number of labels that certified each of these rising thresholds, or NEVER."""
        settings, draws = self.settings, sample.draws
        if len(draws) == 0:
            return np.full(len(thresholds), NEVER)
        losses = sample.losses(thresholds)
        variance = self.loss_variance(sample) * draws.variance_ratio
        if settings.pool_only:
            return self._certified_for_pool(sample, losses, variance)
        margins = settings.limit - sample.estimates(losses)
        return settings.test.first_pass(margins, draws.max_estimate - settings.limit, variance)

    def history(self, sample: LabelledSample, points: int = 48) -> tuple[np.ndarray, np.ndarray]:
        """Some rising numbers of labels, and the threshold that each certified, to plot."""
        smallest = self.threshold(sample)
        if smallest == np.inf:
            return np.zeros(0, dtype=np.int64), np.zeros(0)
        larger = np.unique(np.append(sample.scores[sample.scores > smallest], smallest))
        thresholds = larger[np.unique(np.linspace(0, len(larger) - 1, points).round().astype(int))]
        return self.certified_after(sample, thresholds)[::-1], thresholds[::-1]

    def loss_variance(self, sample: LabelledSample) -> np.ndarray:
        """(n,) the variance of a loss whose mean is at the limit, from the labels before each draw."""
        limit = self.settings.limit
        variance = np.full(len(sample), limit * (1 - limit))
        if self.settings.binary:
            return variance
        for count in checkpoints(len(sample) - 1):
            if count not in self._variances:
                earlier = sample.first(count)
                losses = earlier.losses(np.array([earlier.empirical_threshold(limit)]))[:, 0]
                mean_square = np.average((losses - limit) ** 2, weights=earlier.draws.weight)
                self._variances[count] = float(self.settings.test.shrunk_variance(count * mean_square, count))
            variance[count:] = self._variances[count]
        return variance

    def _certified_for_pool(
        self, sample: LabelledSample, losses: np.ndarray, variance: np.ndarray
    ) -> np.ndarray:
        """The pool meets the limit if its undrawn rows lose no more than the drawn ones have left over."""
        settings = self.settings
        undrawn = settings.pool_size - np.arange(len(sample))
        allowance = settings.pool_size * settings.limit - losses.cumsum(axis=0)
        limits = np.maximum(allowance + losses, 0) / undrawn[:, None]
        if settings.budget is not None:  # later draws say more about the pool, so early stakes are smaller
            variance = variance * undrawn / np.maximum(settings.pool_size - settings.budget, undrawn / 4)
        margins = limits - sample.estimates(losses)
        by_betting = settings.test.first_pass(margins, sample.draws.max_estimate, variance)
        # No test is needed once the limit would hold even if every undrawn row had the worst loss.
        by_counting = first_true(allowance >= undrawn[:, None] - 1 - 1e-9)
        return np.minimum(by_betting, by_counting)
