"""Coverage and size along a stream, in memory that does not grow, and their plot."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.figure import Figure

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
