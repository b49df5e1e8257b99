"""One group's misses, and the rule that bounds their rate for every sequence of labels.

The excess is the number of misses less the number allowed, among the rows that have labels. While it is at or
above a limit, sets are full, and while it is at or below minus that limit, they are empty. Between the two,
the thresholds may be anything. docs/guarantees.md derives the bound from this rule alone.
"""

import math
from typing import Any, NamedTuple

from bqcp.streaming.alarm import DriftAlarm
from bqcp.streaming.thresholds import AdaptiveThresholds

# The limit leaves the thresholds room to recover from a sudden change by themselves: the misses that take a
# quantile far into its tail, this many more, and two batches in which every row is missed.
_SPARE_MISSES, _SPARE_BATCHES = 50, 2
_COUNTS = ("answered", "misses", "waiting", "most_waiting", "longest_lag", "total_lag")


class Ticket(NamedTuple):
    """What a track was when it gave a row its thresholds."""

    place: float  # of the track among all tracks
    answered: float
    centre: float
    low: float
    high: float


class Track:
    """The thresholds, the counts and the alarm of one group, one class, or all rows.

    A label's lag is the number of labels that the track took in since its row was issued, itself included.
    """

    def __init__(
        self, place: int, alpha: float, allow_empty: bool, thresholds: AdaptiveThresholds, alarm: DriftAlarm
    ) -> None:
        self.place, self.alpha, self.allow_empty = place, alpha, allow_empty
        self.thresholds, self.alarm = thresholds, alarm
        self.answered = self.misses = self.waiting = self.most_waiting = self.longest_lag = self.total_lag = 0

    @property
    def excess(self) -> float:
        return self.misses - self.alpha * self.answered

    @property
    def overlap(self) -> int:
        """No more of the rows that now have labels than this were ever waiting at one time."""
        return min(self.most_waiting, self.longest_lag)

    @property
    def limit(self) -> float:
        """The excess from which sets are full. It never falls."""
        return self.alpha / self.thresholds.knobs.step + _SPARE_MISSES + _SPARE_BATCHES * self.overlap

    @property
    def excess_bound(self) -> float:
        """What the absolute excess cannot pass. At the limit, only rows that are waiting can add to it."""
        return min(self.limit + self.overlap, self.answered * max(self.alpha, 1 - self.alpha))

    @property
    def batch(self) -> float:
        """The size of the batches whose labels would have the mean lag seen so far."""
        return 2 * self.total_lag / self.answered - 1 if self.answered else 1.0

    def ticket(self) -> Ticket:
        """The thresholds for rows that are issued now."""
        excess, limit = self.excess, self.limit
        if excess >= limit:
            low, high = -math.inf, math.inf
        elif excess <= -limit and self.allow_empty:
            low, high = math.inf if self.thresholds.two_tailed else -math.inf, -math.inf
        else:
            low, high = self.thresholds.current(self.batch)
        return Ticket(self.place, self.answered, self.thresholds.centre, low, high)

    def issue(self, rows: int) -> None:
        self.waiting += rows
        self.most_waiting = max(self.most_waiting, self.waiting)

    def judge(self, ticket: Ticket, score: float, below: bool, above: bool, missed: bool) -> None:
        """Take in a label. `below` and `above` are by the ticket's thresholds, `missed` by the final set."""
        self.answered += 1
        self.waiting -= 1
        self.misses += missed
        lag = self.answered - int(ticket.answered)
        self.total_lag += lag
        self.longest_lag = max(self.longest_lag, lag)
        self.thresholds.add_outcome(below, above, self.limit)
        self.thresholds.add_score(score, ticket.centre, self.batch, lag)

    def to_state(self) -> dict[str, Any]:
        counts = {name: getattr(self, name) for name in _COUNTS}
        return counts | {"thresholds": self.thresholds.to_state(), "alarm": self.alarm.to_state()}

    def restore(self, state: dict[str, Any]) -> None:
        vars(self).update({name: int(state[name]) for name in _COUNTS})
        self.thresholds.restore(state["thresholds"])
        self.alarm.restore(state["alarm"])
