"""The picture of a labelling loop."""

from typing import TYPE_CHECKING

import numpy as np

from bqcp.labelling.forecast import Forecast
from bqcp.labelling.status import Status

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def plot_progress(
    ax: "Axes | None",
    labels: np.ndarray,
    sizes: np.ndarray,
    status: Status,
    forecast: Forecast,
    target: float | None,
    budget: int | None,
) -> "Figure":
    """Sizes as they were certified after (m,) numbers of labels, and the forecast from here."""
    import matplotlib.pyplot as plt

    if ax is None:
        _, ax = plt.subplots(figsize=(7, 4), layout="constrained")
    if status.certified:
        ax.step([*labels, status.counted], [*sizes, status.size], where="post", label="certified")
        ax.plot(status.counted, status.size, "o", color="C0")
    known = np.isfinite(forecast.size)
    heights = [*sizes[labels >= status.counted / 5], *forecast.size[known][-len(known) // 2 :]]
    heights += [status.size] * status.certified + ([] if target is None else [target])
    top = 1.15 * max((height for height in heights if 0 < height < np.inf), default=1)
    if known.sum() > 1:
        ax.plot(
            forecast.labels[known], forecast.size[known], "--", color="C1", label="forecast, not a guarantee"
        )
        high = np.minimum(forecast.high[known], 2 * top)
        ax.fill_between(forecast.labels[known], forecast.low[known], high, color="C1", alpha=0.2, linewidth=0)
    if target is not None:
        ax.axhline(target, color="C2", linestyle=":", label="target size")
    if budget is not None:
        ax.axvline(budget, color="0.5", linestyle=":", label="budget")
    state = f"mean size {status.size:.4g}" if status.certified else "nothing certified yet"
    ax.set(xlabel="labels", ylabel="mean set size", title=f"{status.counted:,} labels counted: {state}")
    ax.set_xlim(0, 1.03 * max(forecast.labels[-1], status.counted, 1))
    ax.set_ylim(0.85 * min([*heights, *forecast.low[known], top]) if heights else 0, top)
    if ax.get_legend_handles_labels()[0]:
        ax.legend(frameon=False)
    return ax.figure
