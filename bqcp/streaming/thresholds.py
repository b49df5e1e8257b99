"""Thresholds that follow recent scores: adaptive conformal inference (Gibbs and Candès, 2021) on each tail.

Each tail takes a quantile of the recent scores, at a level that falls after a miss and rises otherwise.
Signed residuals are first standardised by their running centre and spread. Those follow a change within tens
of rows, which is far too few to estimate a tail quantile from.
"""

import math
from bisect import bisect_left, insort
from collections import deque
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from bqcp.streaming.means import WINDOWS, RunningMeans, clip
from bqcp.streaming.standardiser import Standardiser

_FEWEST_KEPT, _MISSES_KEPT = 1000, 20  # standardised residuals: this many, or enough to hold so many misses
_LARGEST_GAIN = 0.5  # of the step times the rows in a batch. Feedback with a larger one overshoots.


@dataclass(frozen=True)
class StreamKnobs:
    """How fast the thresholds adapt. These are saved in a predictor's notes."""

    window: int  # rows in the running spread and the centre's own mean; without those, the scores kept
    step: float  # how far one label moves the level of a quantile
    batch: int = 1  # the rows of a group that are expected to be issued before the first of them is labelled

    @classmethod
    def default(cls, alpha: float, standardised: bool) -> Self:
        return cls(WINDOWS[-1], alpha / 50) if standardised else cls(round(50 / alpha), alpha / 10)


class AdaptiveThresholds:
    """A lower and an upper threshold on a signed residual, or only an upper one on a score."""

    def __init__(self, knobs: StreamKnobs, alpha: float, two_tailed: bool, standardised: bool) -> None:
        self.knobs, self.two_tailed, self.standardised = knobs, two_tailed, standardised
        self.tail_alpha = alpha / 2 if two_tailed else alpha
        self.fewest = fewest_scores(alpha, two_tailed)
        kept = max(_FEWEST_KEPT, math.ceil(_MISSES_KEPT / alpha)) if standardised else knobs.window
        self.most = max(kept, self.fewest)
        self.recent: deque[float] = deque()
        self.ranked: list[float] = []
        # The centre is NaN until there are enough scores. Those in `recent` are not standardised until then.
        self.standardiser = Standardiser()
        self.excess_below = self.excess_above = 0.0  # misses in each tail, less those that were allowed

    @property
    def centre(self) -> float:
        return self.standardiser.centre

    def warm_up(self, scores: np.ndarray) -> None:
        """Learn from scores in time order, as if they had come in batches.

        They do not choose among the means, since real labels may come later than these are taken to.
        """
        batch = self.knobs.batch
        scores = scores[-(self.most + 5 * max(self.knobs.window, batch)) :]
        for start in range(0, len(scores), batch):
            centre = self.centre
            for score in scores[start : start + batch].tolist():
                self.add_score(score, centre, batch)

    def current(self, batch: float) -> tuple[float, float]:
        """The lower and the upper threshold. They are infinite while there are too few scores."""
        if len(self.ranked) < self.fewest:
            return -math.inf, math.inf
        spread = self.standardiser.spread
        high = self.centre + spread * self.ranked[self._rank(self.excess_above, batch) - 1]
        if not self.two_tailed:
            return -math.inf, high
        return self.centre + spread * self.ranked[-self._rank(self.excess_below, batch)], high

    def add_outcome(self, below: bool, above: bool, limit: float) -> None:
        """Count a label against each tail. One between crossed thresholds is half a miss in each."""
        share = 0.5 if below and above else 1.0
        self.excess_below = clip(self.excess_below + share * below - self.tail_alpha, limit)
        self.excess_above = clip(self.excess_above + share * above - self.tail_alpha, limit)

    def add_score(self, score: float, issued_centre: float, batch: float, lag: int = 0) -> None:
        """Learn from a score whose row was given this centre, `lag` labels ago if that is known."""
        if self.standardised and not math.isnan(self.centre):
            window = max(self.knobs.window, batch)
            wrong = self.standardiser.watch(score, window, batch)
            for _ in range(min(wrong, len(self.recent) - self.fewest)):
                del self.ranked[bisect_left(self.ranked, self.recent.pop())]
            score = self.standardiser.add(score, issued_centre, window, batch, lag)
        self.recent.append(score)
        insort(self.ranked, score)
        if len(self.recent) > self.most:
            del self.ranked[bisect_left(self.ranked, self.recent.popleft())]
        if math.isnan(self.centre) and len(self.recent) >= self.fewest:
            self._start()

    def to_state(self) -> dict[str, Any]:
        excesses = {"excess_below": self.excess_below, "excess_above": self.excess_above}
        return {"recent": np.array(self.recent), **excesses, **asdict(self.standardiser)}

    def restore(self, state: dict[str, Any]) -> None:
        rest = dict(state)
        self._keep(rest.pop("recent"))
        self.excess_below, self.excess_above = rest.pop("excess_below"), rest.pop("excess_above")
        means = rest.pop("means", None)
        self.standardiser = Standardiser(**rest, means=means and RunningMeans(**means))

    def _rank(self, excess: float, batch: float) -> int:
        """The conformal rank, among the scores that there are, for a tail with this excess of misses."""
        step = min(self.knobs.step, _LARGEST_GAIN / batch)
        fall = step * excess
        if self.standardised and excess > 0:
            # The misses of one batch may be a single event, so alone they never take the level to 0.
            first = step * min(excess, batch)
            fall += first / (1 + first / self.tail_alpha) - first
        count = len(self.ranked)
        return max(1, min(count, math.ceil((count + 1) * (1 - self.tail_alpha + fall) - 1e-9)))

    def _start(self) -> None:
        scores = np.array(self.recent)
        self.standardiser = Standardiser.of(scores) if self.standardised else Standardiser(centre=0.0)
        self._keep((scores - self.centre) / self.standardiser.spread)

    def _keep(self, scores: np.ndarray) -> None:
        self.recent, self.ranked = deque(scores.tolist()), np.sort(scores).tolist()


def fewest_scores(alpha: float, two_tailed: bool) -> int:
    """How many scores finite thresholds need."""
    return max(1, math.ceil((1 + two_tailed) / alpha - 1e-9) - 1)
