"""The report's four plots, drawn from plain arrays."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from bqcp.streaming.status import draw_history

FIGURE: dict[str, Any] = {"figsize": (10, 7), "layout": "constrained"}
_BLUE, _ORANGE, _GREEN, _RED, _GREY = "#2b6cb0", "#dd6b20", "#38a169", "#c53030", "#718096"
_LOG_SCALE_RATIO = 5  # sizes that span more than this factor get a logarithmic axis
_MOST_CLASS_NAMES, _LONGEST_CLASS_NAME = 30, 20


def draw(figure: Figure, pictures: dict[str, Any]) -> Figure:
    (size, coverage), (progress, sets) = figure.subplots(2, 2)
    if "rolling" in pictures:
        draw_history((coverage, size), pictures["rolling"])
    else:
        _against_threshold(size, coverage, pictures["curve"])
    _progress(progress, pictures["progress"], "interval score" if "rolling" in pictures else "mean size")
    (_label_sets if "mask" in pictures["sets"] else _intervals)(sets, pictures["sets"])
    for ax in figure.axes:
        ax.spines[["top", "right"]].set_visible(False)
        if ax.get_legend_handles_labels()[0]:
            ax.legend(fontsize=8, framealpha=0.8)
    return figure


def _against_threshold(size: Axes, coverage: Axes, curve: dict[str, Any]) -> None:
    grid, is_loss = curve["grid"], curve["is_loss"]

    def shown(risk: np.ndarray) -> np.ndarray:
        return risk if is_loss else 1 - risk

    size.plot(grid, curve["size"], color=_BLUE)
    coverage.plot(grid, shown(curve["searched_risk"]), color=_BLUE, label=curve["source"])
    coverage.plot(grid, shown(curve["calibration_risk"]), color=_GREY, label="calibration rows")
    coverage.axhline(shown(curve["target"]), color="black", linestyle=":", linewidth=1, label="asked for")
    feasible = grid[curve["feasible"]]
    for ax, searched, corrected in (
        (size, curve["size"], curve["size"]),
        (coverage, shown(curve["searched_risk"]), shown(curve["calibration_risk"])),
    ):
        if len(feasible):
            ax.axvspan(
                feasible[0], grid[-1], color=_GREEN, alpha=0.12, lw=0, label="high enough in the search"
            )
        for name, values, marker, colour, label in (
            ("searched", searched, "o", _BLUE, "expected by the search"),
            ("corrected", corrected, "D", _ORANGE, "in use, after calibration"),
        ):
            if np.isfinite(curve[name]):
                ax.plot(curve[name], np.interp(curve[name], grid, values), marker, color=colour, label=label)
        ax.set_xlabel(curve["axis"])
    what = "mean loss" if is_loss else "coverage"
    size.set(title="Size against the threshold", ylabel="mean size")
    coverage.set(title=f"{what.capitalize()} against the threshold", ylabel=what)


def _progress(ax: Axes, progress: dict[str, Any], objective: str) -> None:
    sizes, feasible, chosen = progress["size"], progress["feasible"], progress["chosen"]
    step, done = np.arange(1, len(sizes) + 1), np.isfinite(sizes)
    ax.plot(step[done & feasible], sizes[done & feasible], "o", color=_BLUE, ms=4, label="one trial")
    if (done & ~feasible).any():
        over = done & ~feasible
        ax.plot(
            step[over],
            sizes[over],
            "o",
            color=_GREY,
            mfc="none",
            ms=4,
            label="missed too often in this trial",
        )
    if not done.all():
        ax.plot(
            step[~done],
            np.full((~done).sum(), 0.97),
            "x",
            color=_RED,
            label="failed",
            transform=ax.get_xaxis_transform(),
        )
    ax.axhline(chosen, color=_ORANGE, linewidth=1, label="expected of the chosen knobs")
    if done.any() and 0 < _LOG_SCALE_RATIO * np.min(sizes[done]) < np.max(sizes[done]):
        ax.set_yscale("log")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(title="The search", xlabel="trial", ylabel=objective)


def _intervals(ax: Axes, sets: dict[str, Any]) -> None:
    x, y, covered = sets["x"], sets["y"], sets["covered"]
    ends = np.concatenate([y, sets["low"], sets["high"]])
    ends = ends[np.isfinite(ends)]
    low, high = (np.clip(sets[end], ends.min(), ends.max()) for end in ("low", "high"))
    ax.vlines(x[sets["row"]], low, high, color=_BLUE, alpha=0.3, linewidth=2, label="set")
    ax.plot(x[covered], y[covered], ".", color="black", ms=3, label="covered")
    ax.plot(x[~covered], y[~covered], "x", color=_RED, ms=4, label="missed")
    ax.set(title="Sets of some calibration rows")
    ax.set_ylabel(sets.get("target", "target"), parse_math=False)  # of a box, the first is drawn
    ax.set_xlabel(sets["axis"], parse_math=False)


def _shorten(name: str) -> str:
    return name if len(name) <= _LONGEST_CLASS_NAME else name[: _LONGEST_CLASS_NAME - 1] + "…"


def _label_sets(ax: Axes, sets: dict[str, Any]) -> None:
    mask, truth = sets["mask"], sets["truth"]
    ax.imshow(mask.T, aspect="auto", cmap="Blues", vmin=0, vmax=2.5, interpolation="nearest", origin="lower")
    ax.plot(*np.nonzero(truth & mask), ".", color="black", ms=3, label="covered")
    ax.plot(*np.nonzero(truth & ~mask), "x", color=_RED, ms=4, label="missed")
    if len(sets["classes"]) <= _MOST_CLASS_NAMES:
        names = [_shorten(name) for name in sets["classes"]]
        ax.set_yticks(range(len(names)), names, fontsize=7, parse_math=False)
    ax.set(title="Sets of some calibration rows", xlabel="rows, by true class", ylabel="class")
