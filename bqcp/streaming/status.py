"""Where a stream stands."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from bqcp.streaming.track import Track


@dataclass(frozen=True)
class StreamStatus:
    """The figures of the rows that have labels so far, found at `stream.status`.

    Attributes:
        coverage: the share of labels that were in the set issued for their row; NaN before the first.
        bound: how far `coverage` can be from the confidence by now, whatever the labels were.
        alarm: whether the scores have been found not to be exchangeable. Once true, it stays true.
        alarm_row: the row at whose label the alarm rang, or None.
        size: the mean size of those rows' sets, leaving out unbounded ones.
        answered: the number of rows that have labels.
        waiting: the number of rows that have a set and no label yet.
        by_group: for each group or class that has had a label, its own `answered`, `coverage`, `bound`,
            `alarm` and `alarm_row`.

    Example:
        >>> from bqcp import ConformalRegressor
        >>> stream = ConformalRegressor("precomputed").conformalize([0] * 40, [-1, 1] * 20).stream()
        >>> _ = stream.predict_set([0, 0, 0])
        >>> stream.update([0.5, 1000])
        >>> stream.status.coverage, stream.status.answered, stream.status.waiting
        (0.5, 2, 1)
    """

    coverage: float
    bound: float
    alarm: bool
    alarm_row: int | None
    size: float
    answered: int
    waiting: int
    by_group: dict[Any, dict[str, Any]]


def figures_of(tracks: Sequence[Track]) -> dict[str, Any]:
    """The figures of the rows of these tracks together."""
    answered = sum(track.answered for track in tracks)
    alarms = [track.alarm.row for track in tracks if track.alarm.row is not None]
    return {
        "answered": answered,
        "coverage": 1 - sum(track.misses for track in tracks) / answered if answered else math.nan,
        "bound": sum(track.excess_bound for track in tracks) / answered if answered else 1.0,
        "alarm": bool(alarms),
        "alarm_row": min(alarms, default=None),
    }
