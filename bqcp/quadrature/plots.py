"""Pictures of an integral and of a risk curve. Each draws on `ax`, or on a new figure."""

from collections.abc import Callable
from typing import TYPE_CHECKING, cast

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def _axes(ax: "Axes | None") -> "Axes":
    import matplotlib.pyplot as plt

    return plt.subplots(figsize=(6.4, 4), layout="constrained")[1] if ax is None else ax


def _finish(ax: "Axes", title: str) -> "Figure":
    ax.set_title(title)
    ax.legend()
    return cast("Figure", ax.figure)


def plot_outputs(
    means: np.ndarray, low: np.ndarray, high: np.ndarray, quantity: str, title: str, ax: "Axes | None"
) -> "Figure":
    ax, outputs = _axes(ax), np.arange(len(means))
    ax.vlines(outputs, low, high, label="95% interval")
    ax.plot(outputs, means, "o", markersize=4, label="mean")
    ax.locator_params(axis="x", integer=True)
    ax.set(xlabel="output", ylabel=quantity)
    return _finish(ax, title)


def plot_density(
    mean: float,
    cdf: Callable[[np.ndarray], np.ndarray],
    interval: Callable[[float], tuple[float, float]],
    quantity: str,
    title: str,
    ax: "Axes | None",
) -> "Figure":
    ax, (low, high) = _axes(ax), interval(0.95)
    edges = np.unique(np.linspace(*interval(0.995), 301)) if np.isfinite(high - low) else np.empty(0)
    if len(edges) > 1:
        grid, density = (edges[1:] + edges[:-1]) / 2, np.diff(cdf(edges)) / np.diff(edges)
        ax.plot(grid, density)
        ax.fill_between(
            grid, density, where=list((low <= grid) & (grid <= high)), alpha=0.25, label="95% interval"
        )
    ax.axvline(mean, color="black", linewidth=1, label=f"mean {mean:.6g}")
    ax.locator_params(axis="x", nbins=5)
    ax.set(xlabel=quantity, ylabel="posterior density", ylim=(0, None))
    return _finish(ax, title)


def plot_curve(
    thresholds: np.ndarray,
    mean: np.ndarray,
    band: tuple[np.ndarray, np.ndarray],
    evaluations: tuple[np.ndarray, np.ndarray],
    ax: "Axes | None",
) -> "Figure":
    ax = _axes(ax)
    ax.fill_between(thresholds, *band, alpha=0.25, label="95% credible band")
    ax.plot(thresholds, mean, label="risk, averaged over θ")
    ax.plot(*evaluations, ".", color="0.4", markersize=4, label="risk at one θ")
    ax.set(xlabel="threshold λ", ylabel="risk")
    return _finish(ax, f"Risk curve from {len(evaluations[0])} evaluations")
