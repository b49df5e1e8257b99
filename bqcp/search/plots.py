"""The picture of a search's progress."""

from typing import TYPE_CHECKING, cast

import numpy as np

from bqcp.search.recommendation import best_codes, recommend
from bqcp.search.surrogate import StudySurrogate

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def plot_study(surrogate: StudySurrogate, ax: "Axes | None" = None) -> "Figure":
    """Raw values come from one θ each. The line is the final posterior mean of the best params so far."""
    import matplotlib.pyplot as plt
    from matplotlib.ticker import FuncFormatter, MaxNLocator

    limits = surrogate.limits
    if ax is None:
        panels = 1 + bool(len(limits))
        _, grid = plt.subplots(
            panels, figsize=(7, 1.5 + 2.5 * panels), sharex=True, squeeze=False, layout="constrained"
        )
        axes = list(grid[:, 0])
    else:
        axes = [ax]

    numbers = np.array([record.number for record in surrogate.done])
    sizes = np.array([record.size for record in surrogate.done])
    prediction = surrogate.predict([record.codes for record in surrogate.done])
    feasible = surrogate.is_feasible(prediction.risk_mean)
    best = recommend(surrogate)

    top = axes[0]
    top.plot(numbers[feasible], sizes[feasible], "o", ms=4, color="C0", label="trial, at one θ")
    if not feasible.all():
        top.plot(numbers[~feasible], sizes[~feasible], "o", ms=4, color="C7", mfc="none", label="too risky")
    if feasible.any():
        so_far = np.fmin.accumulate(np.where(feasible, prediction.size_mean, np.nan))
        top.step(numbers, so_far, where="post", color="C1", label="smallest mean so far")
    codes = best_codes(surrogate)
    chosen = next(record.number for record in surrogate.done if record.codes == codes)
    top.plot(
        chosen, best.size, "*", ms=14, color="C3", label="best" if best.feasible else "nearest to feasible"
    )
    failed = [record.number for record in surrogate.failed]
    if failed:
        top.plot(failed, [0.97] * len(failed), "kx", transform=top.get_xaxis_transform(), label="failed")
    if sizes.min() > 0 and sizes.max() > 10 * sizes.min():
        top.set_yscale("log")
        top.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    top.set_ylabel("size")
    top.legend(fontsize="small")

    over = "worst θ" if surrogate.problem.worst else "mean over θ"
    for bottom in axes[1:]:
        for column, limit in enumerate(limits):
            name, color = "risk" + f" {column}" * (len(limits) > 1), f"C{column % 10}"
            bottom.plot(
                numbers,
                surrogate.observed_risks[:, column],
                "o",
                ms=4,
                color=color,
                label=f"{name}, at one θ",
            )
            bottom.plot(numbers, prediction.risk_mean[:, column], lw=1, color=color, label=f"{name}, {over}")
            bottom.axhline(limit, ls="--", lw=1, color=color, label=f"max {name}")
        bottom.set_ylabel("risk")
        if len(limits) <= 4:
            bottom.legend(fontsize="small")
    axes[-1].set_xlabel("trial")
    axes[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
    return cast("Figure", top.figure)
