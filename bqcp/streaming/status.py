"""Where a stream stands."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from bqcp.streaming.track import Track

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Coverage and size along a stream, in memory that does not grow, and their plot.

_MOST_BINS = 1024
_MISSES_IN_WINDOW, _FEWEST_WINDOWS, _MOST_WINDOWS = 20, 4, 50  # for the default length of the rolling window
_BLUE, _RED, _GREY = "#2b6cb0", "#c53030", "#718096"


class History:
    """Totals over bins of labels, in their order of arrival. When the bins are too many, neighbours merge.

    Attributes:
        bins: for each, the number of labels, of misses and of unbounded sets, and the others' total size.
        alarm_at: the number of labels at which the alarm first rang.
    """

    def __init__(self) -> None:
        self.bins: list[list[float]] = []
        self.width, self.count = 1, 0
        self.alarm_at: int | None = None

    def add(self, missed: bool, size: float) -> None:
        if self.count % self.width == 0:
            if len(self.bins) == _MOST_BINS:
                self.bins, self.width = np.reshape(self.bins, (-1, 2, 4)).sum(axis=1).tolist(), 2 * self.width
            self.bins.append([0.0] * 4)
        self.count += 1
        totals = self.bins[-1]
        totals[0] += 1
        totals[1] += missed
        if size == math.inf:
            totals[2] += 1
        else:
            totals[3] += size

    def mean_size(self) -> float:
        """Of the bounded sets."""
        labels, _, unbounded, size = np.reshape(self.bins, (-1, 4)).sum(axis=0).tolist()
        return size / (labels - unbounded) if labels > unbounded else math.nan

    def rolling(self, alpha: float, window: int | None = None) -> dict[str, Any]:
        """The arrays that `draw_history` takes. The window is rounded to whole bins."""
        if window is None:
            wanted = max(_MISSES_IN_WINDOW / alpha, self.count / _MOST_WINDOWS)
            window = int(min(wanted, self.count / _FEWEST_WINDOWS))
        span = max(1, min(round(window / self.width), len(self.bins)))
        totals = np.cumsum([[0.0] * 4, *self.bins], axis=0)
        labels, misses, unbounded, size = (totals[span:] - totals[:-span]).T
        return {
            "labels": totals[span:, 0],
            "coverage": 1 - misses / labels,
            "overall": 1 - totals[span:, 1] / totals[span:, 0],
            "size": size / np.where(labels > unbounded, labels - unbounded, np.nan),
            "unbounded": np.diff(totals[span - 1 :, 2]) > 0,
            "window": span * self.width,
            "confidence": 1 - alpha,
            "alarm_at": self.alarm_at,
        }

    def to_state(self) -> dict[str, Any]:
        return vars(self) | {"bins": np.reshape(self.bins, (-1, 4))}

    def restore(self, state: dict[str, Any]) -> None:
        vars(self).update(state | {"bins": state["bins"].tolist()})


def draw_history(axes: Sequence[Any], rolling: dict[str, Any]) -> "Figure":
    """Draw the result of `History.rolling` on two axes: coverage, and size."""
    coverage, size = axes
    x, recent = rolling["labels"], f"the last {rolling['window']:,} labels"
    coverage.plot(x, rolling["coverage"], color=_BLUE, label=recent)
    coverage.plot(x, rolling["overall"], color=_GREY, label="all labels so far")
    coverage.axhline(rolling["confidence"], color="black", linestyle=":", linewidth=1)
    coverage.set(title="Rolling coverage", xlabel="labels", ylabel="coverage")
    size.plot(x, rolling["size"], color=_BLUE, label=recent)
    if (unbounded := x[rolling["unbounded"]]).size:
        top = np.full(len(unbounded), 0.97)
        size.plot(unbounded, top, "x", color=_RED, label="unbounded", transform=size.get_xaxis_transform())
    size.set(title="Rolling size", xlabel="labels", ylabel="mean size")
    for ax in axes:
        if rolling["alarm_at"] is not None:
            ax.axvline(rolling["alarm_at"], color=_RED, linewidth=1, label="drift alarm")
        ax.spines[["top", "right"]].set_visible(False)
        ax.legend(fontsize=8, framealpha=0.8)
    return coverage.figure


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
