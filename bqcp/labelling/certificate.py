"""Settle the bets in the order of drawing, and find the smallest threshold that has won."""

import numpy as np

from bqcp.conformal.betting import NEVER, BettingTest
from bqcp.labelling.draws import Terms, checkpoints
from bqcp.labelling.evidence import Evidence

_PRIOR_LABELS = 10  # the weight of the worst case in the estimate of a loss's variance


class Referee:
    """Judges one job's growing evidence, and remembers what it learned at each checkpoint."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._variances: dict[int, float] = {}

    def threshold(self, evidence: Evidence) -> float:
        """The smallest certified threshold, or infinity."""
        return evidence.smallest(lambda thresholds: self.certified_after(evidence, thresholds) != NEVER)

    def certified_after(self, evidence: Evidence, thresholds: np.ndarray) -> np.ndarray:
        """(T,) the number of labels that certified each of these rising thresholds, or NEVER."""
        terms, draws = self.terms, evidence.draws
        if len(draws) == 0:
            return np.full(len(thresholds), NEVER)
        losses = evidence.losses(thresholds)
        estimates = draws.offset[:, None] + draws.weight[:, None] * losses
        variance = self.loss_variance(evidence) * draws.saving
        if not terms.pool_only:
            return self._bet(terms.limit - estimates, draws.ceiling - terms.limit, variance)

        # The pool meets the limit if the rows not yet drawn stay within what the drawn ones left of it.
        undrawn = terms.pool - np.arange(len(draws))
        allowance = terms.pool * terms.limit - losses.cumsum(axis=0)
        limits = np.maximum(allowance + losses, 0) / undrawn[:, None]
        if terms.budget is not None:  # later draws say more, so hold back for them
            variance = variance * undrawn / np.maximum(terms.pool - terms.budget, undrawn / 4)
        certain = allowance >= undrawn[:, None] - 1 - 1e-9
        counted = np.where(certain.any(axis=0), certain.argmax(axis=0) + 1, NEVER)
        return np.minimum(self._bet(limits - estimates, draws.ceiling, variance), counted)

    def history(self, evidence: Evidence, points: int = 48) -> tuple[np.ndarray, np.ndarray]:
        """(m,) rising numbers of labels, and the threshold that each certified: a sample, to plot."""
        smallest = self.threshold(evidence)
        if smallest == np.inf:
            return np.zeros(0, dtype=np.int64), np.zeros(0)
        larger = np.unique(np.append(evidence.scores[evidence.scores > smallest], smallest))
        thresholds = larger[np.unique(np.linspace(0, len(larger) - 1, points).round().astype(int))]
        labels = self.certified_after(evidence, thresholds)
        return labels[::-1], thresholds[::-1]

    def loss_variance(self, evidence: Evidence) -> np.ndarray:
        """(n,) the variance of a loss whose mean is at the limit, from labels before each draw."""
        limit = self.terms.limit
        worst = limit * (1 - limit)
        variance = np.full(len(evidence), worst)
        if self.terms.binary:
            return variance
        for count in checkpoints(len(evidence) - 1):
            if count not in self._variances:
                earlier = evidence.first(count)
                losses = earlier.losses(np.array([earlier.estimate(limit)]))[:, 0]
                spread = np.average((losses - limit) ** 2, weights=earlier.draws.weight)
                self._variances[count] = (count * spread + _PRIOR_LABELS * worst) / (count + _PRIOR_LABELS)
            variance[count:] = self._variances[count]
        return variance

    def _bet(self, margins: np.ndarray, reach: np.ndarray, variance: np.ndarray) -> np.ndarray:
        terms = self.terms
        return BettingTest(terms.limit, terms.error, terms.budget).first_pass(margins, reach, variance)
