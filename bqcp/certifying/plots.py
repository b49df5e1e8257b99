"""The picture of a certificate."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from bqcp.certifying.record import PathRecord
from bqcp.search.trials import Trial

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MARKERS = {"passed": ("o", "C0", 7), "failed": ("X", "C3", 9), "certified": ("*", "C2", 18)}


def plot_path(
    ax: "Axes | None", trials: list[Trial], path: list[PathRecord], limits: np.ndarray, calls: int
) -> "Figure":
    """With several risks, a point is drawn at the largest of its risks' shares of their limits."""
    import matplotlib.pyplot as plt

    if ax is None:
        _, ax = plt.subplots(figsize=(7, 4.5), layout="constrained")
    scale = limits if len(limits) > 1 else np.ones(1)

    def draw(points: Sequence[tuple[ArrayLike | None, float | None]], **style: object) -> None:
        known = [(np.max(np.asarray(risk) / scale), size) for risk, size in points if risk is not None]
        if known:
            ax.plot(*zip(*known, strict=True), **style)

    draw(
        [(trial.risk, trial.size) for trial in trials],
        ls="",
        marker=".",
        color="0.7",
        label="one batch of the search",
    )
    draw(
        [(step.expected_risk, step.expected_size) for step in path],
        ls="--",
        color="C1",
        label="the path, as expected",
    )
    draw([(step.risk, step.size) for step in path], color="C0", label="the path, as tested")
    for outcome, (marker, colour, size) in _MARKERS.items():
        points = [(step.risk, step.size) for step in path if step.outcome == outcome]
        draw(points, ls="", marker=marker, color=colour, markersize=size, label=outcome)
    ax.axvline((limits / scale)[0], color="black", linestyle=":", label="limit")
    is_certified = any(step.outcome == "certified" for step in path)
    ax.set(
        xlabel="risk" if len(limits) == 1 else "largest risk, as a share of its limit",
        ylabel="mean size",
        title=f"{'Certified' if is_certified else 'Nothing certified'} after {calls:,} calls",
    )
    ax.legend(frameon=False)
    return ax.figure
