"""Pictures of an integral and of a risk curve."""

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from bqcp.quadrature.curve import RiskCurve
    from bqcp.quadrature.result import Integral


def _axes(ax: Any) -> Any:
    import matplotlib.pyplot as plt

    return plt.subplots(figsize=(6.4, 4), layout="constrained")[1] if ax is None else ax


def plot_integral(result: "Integral", ax: Any) -> "Figure":
    ax = _axes(ax)
    low, high = result.interval(0.95)
    if result.values.ndim == 2:
        outputs = np.arange(len(low))
        ax.vlines(outputs, low, high, label="95% interval")
        ax.plot(outputs, result.mean, "o", markersize=4, label="mean")
        ax.locator_params(axis="x", integer=True)
        ax.set(xlabel="output", ylabel="integral")
    else:
        edges = (
            np.unique(np.linspace(*result.interval(0.995), 301)) if np.isfinite(high - low) else np.empty(0)
        )
        if len(edges) > 1:
            grid, density = (
                (edges[1:] + edges[:-1]) / 2,
                np.diff(result._posteriors[0].cdf(edges)) / np.diff(edges),
            )
            ax.plot(grid, density)
            ax.fill_between(
                grid, density, where=(low <= grid) & (grid <= high), alpha=0.25, label="95% interval"
            )
        ax.axvline(result.mean, color="black", linewidth=1, label=f"mean {result.mean:.6g}")
        ax.locator_params(axis="x", nbins=5)
        ax.set(xlabel="integral", ylabel="posterior density", ylim=(0, None))
    ax.set_title(f"Integral from {len(result.values)} nodes")
    ax.legend()
    return ax.figure


def plot_curve(curve: "RiskCurve", ax: Any) -> "Figure":
    ax = _axes(ax)
    ax.fill_between(curve.thresholds, *curve.interval(0.95), alpha=0.25, label="95% credible band")
    ax.plot(curve.thresholds, curve.mean, label="risk, averaged over θ")
    ax.plot(curve.evaluated, curve.values, ".", color="0.4", markersize=4, label="risk at one θ")
    ax.set(xlabel="threshold λ", ylabel="risk", title=f"Risk curve from {len(curve.values)} evaluations")
    ax.legend()
    return ax.figure
