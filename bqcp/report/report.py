"""What `tune` found, as plain values that can be printed, drawn and stored."""

import math
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from bqcp.models.simulators.usage import describe_emulator

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TableRow = dict[str, Any]  # one line of a table, by column name
PlotData = dict[str, Any]  # the arrays and labels of one plot, by name
_MOST_THRESHOLDS_PRINTED = 6
_LEAST_SHARE = 0.05  # A knob of less importance is not printed.


@dataclass(frozen=True, repr=False, eq=False)
class Report:
    """The outcome of `tune`, found at `predictor.report`. Printing it shows the main figures.

    Sizes and shares are measured on the calibration rows, after the search has ended. A threshold is a
    number, or a dict with one for each group or class.

    Args:
        task: "regression", "classification" or "multilabel".
        model: the name of the model.
        score: the name of the conformity score.
        params: the chosen knobs. A value that is neither a number nor text stands as its repr.
        guarantee: what is guaranteed, in words.
        risk: where the search took its risk from, "data" or "posterior".
        tuning_rows: the number of rows used to fit and to search.
        calibration_rows: the number of rows that set the threshold.
        evaluations: the number of finished trials.
        failures: how many of those failed.
        searched_threshold: the threshold that the search expected.
        threshold: the threshold after the correction, which the predictor uses.
        size: the mean size of the sets.
        untuned_size: the same for the default score. It is NaN if the search chose other knobs for the
            model, because the default model was then never fitted on all tuning rows.
        untuned_is_estimate: True only in reports of earlier versions, which estimated that missing size.
        coverage_range: an interval that holds the true coverage with probability 0.9 or more, or None.
        empty_share: the share of sets that are empty.
        by_group: the rows, threshold, size and coverage of each group or class of `by`.
        by_size: the rows and coverage of sets in up to five ranges of size.
        notes: what deserves a look, with every warning that was shown.
        cost: the calls of the model: its "fits", its "predictions" of rows, or its "solves" of one row at one
            θ, with the "solves_per_row" of a new row. An emulated model adds its "draws", "emulator_error"
            and "plain_share". A fidelity adds "full_fits", which counts each fit by its share of a full one.
            It is empty for precomputed outputs, and None in reports of earlier versions.
        importance: each knob's share in how the size varies over the space, largest first, as the surrogate
            estimates it. It is empty with one knob, or with too few trials to tell.
        replay: with `time`, the "rows", "coverage", "interval_score" and "untuned_interval_score" of a stream
            that was replayed on the calibration rows. The sizes are then that stream's. Otherwise None.

    Example:
        >>> import bqcp
        >>> report = bqcp.tune("precomputed", [0] * 40, [1.5, -0.5] * 20).report
        >>> report.guarantee
        'coverage at least 0.9, on average over calibration samples'
    """

    task: str
    model: str
    score: str
    params: dict[str, str | int | float | None]
    guarantee: str
    risk: str
    tuning_rows: int
    calibration_rows: int
    evaluations: int
    failures: int
    searched_threshold: float | dict[Any, float]
    threshold: float | dict[Any, float]
    size: float
    untuned_size: float
    untuned_is_estimate: bool
    coverage_range: tuple[float, float] | None
    empty_share: float
    by_group: list[TableRow]
    by_size: list[TableRow]
    notes: list[str]
    _pictures: dict[str, PlotData]
    cost: dict[str, float] | None = None
    importance: dict[str, float] = field(default_factory=dict)
    replay: dict[str, float] | None = None

    def summary(self) -> dict[str, Any]:
        """Every field, in a form that `json.dumps` accepts.

        Returns:
            A dict by field name, in which an infinite or unknown number is None.

        Example:
            >>> import bqcp
            >>> report = bqcp.tune("precomputed", [0] * 40, [1.5, -0.5] * 20).report
            >>> report.summary()["threshold"]
            1.5
        """
        return {name: _json(value) for name, value in vars(self).items() if not name.startswith("_")}

    def plot(self) -> "Figure":
        """Draw size and coverage against the threshold, the trials, and the sets of some rows.

        Returns:
            A matplotlib figure with four axes.

        Example:
            >>> import bqcp
            >>> report = bqcp.tune("precomputed", [0] * 40, [1.5, -0.5] * 20).report
            >>> len(report.plot().axes)
            4
        """
        import matplotlib.pyplot as plt

        from bqcp.report.plots import FIGURE, draw

        return draw(plt.figure(**FIGURE), self._pictures)

    def html(self) -> str:
        """The report as a web page that needs no other file.

        Returns:
            The text of the page. Write it to a file as UTF-8.

        Example:
            >>> import bqcp
            >>> report = bqcp.tune("precomputed", [0] * 40, [1.5, -0.5] * 20).report
            >>> report.html().splitlines()[0]
            '<!doctype html>'
        """
        from bqcp.report.page import page

        knobs = [{"knob": name, "share": f"{share:.0%}"} for name, share in self.importance.items()]
        tables = {"Which knobs mattered": knobs, "By group": self.by_group, "By set size": self.by_size}
        return page(self._lines(), tables, self.notes, self._pictures, self.replay is not None)

    def __repr__(self) -> str:
        lines = self._lines()
        width = max(map(len, lines))
        return "\n".join([f"{name:<{width}}  {text}" for name, text in lines.items()] + self.notes)

    def _lines(self) -> dict[str, str]:
        failures = f", of which {self.failures} failed" if self.failures else ""
        lines = {
            "guarantee": self.guarantee,
            "model": f"{self.model}, {self.score} score",
            "knobs": ", ".join(f"{name}={_text(value)}" for name, value in self.params.items()) or "defaults",
            "rows": f"{self.tuning_rows:,} to fit and tune, {self.calibration_rows:,} to calibrate",
            "evaluations": f"{self.evaluations}{failures}",
            "searched threshold": f"{_text(self.searched_threshold)} (risk from the {self.risk})",
            "corrected threshold": _text(self.threshold),
        }
        if self.replay is not None:  # a stream's thresholds move, so there is none to show
            del lines["searched threshold"], lines["corrected threshold"]
        mattered = [f"{name} {share:.0%}" for name, share in self.importance.items() if share >= _LEAST_SHARE]
        if mattered:
            lines["knobs that mattered"] = ", ".join(mattered)
        change = ""
        if not (self.untuned_is_estimate or math.isnan(self.untuned_size)):
            lines["mean size, untuned"] = _text(self.untuned_size)
            if 0 < self.untuned_size < math.inf:
                change = f" ({self.size / self.untuned_size - 1:+.1%})"
        lines["mean size, tuned"] = _text(self.size) + change
        lines["empty sets"] = f"{self.empty_share:.1%}"
        if self.replay is not None:
            lines |= _replay_lines(self.replay)
        if self.coverage_range is not None:
            low, high = self.coverage_range
            reach, share = (f"at least {low:.3f}", 95) if high == 1 else (f"{low:.3f} to {high:.3f}", 90)
            lines["true coverage"] = f"{reach}, for {share}% of calibration samples of this size"
        return lines if self.cost is None else lines | _cost_lines(self.cost)


def report_to_state(report: Report) -> dict[str, Any]:
    """Plain values and arrays, as they are stored in a predictor's folder."""
    state = asdict(report)
    for name in ("searched_threshold", "threshold"):
        if isinstance(state[name], dict):  # labels need not be text
            state[name] = [list(pair) for pair in state[name].items()]
    return state


def report_from_state(state: dict[str, Any]) -> Report:
    """The report that `report_to_state` described."""
    state = dict(state)
    for name in ("searched_threshold", "threshold"):
        if isinstance(state[name], list):
            state[name] = dict(state[name])
    if state["coverage_range"] is not None:
        state["coverage_range"] = tuple(state["coverage_range"])
    return Report(**state)


def _replay_lines(replay: dict[str, float]) -> dict[str, str]:
    untuned = replay["untuned_interval_score"]
    return {
        "interval score": _text(replay["interval_score"])
        + ("" if math.isnan(untuned) else f", untuned {_text(untuned)}"),
        "coverage": f"{replay['coverage']:.3f}, in a stream replayed on the latest {replay['rows']:,} rows",
    }


def _cost_lines(cost: dict[str, float]) -> dict[str, str]:
    spent, new_row = "none: X holds its outputs", "its outputs, computed elsewhere"
    if "fits" in cost:
        spent, new_row = f"{cost['fits']:,} fit{'s' * (cost['fits'] != 1)}", "1 prediction"
        if "full_fits" in cost:
            spent += f", which cost as much as {cost['full_fits']:.1f} at full fidelity"
    elif "predictions" in cost:
        spent, new_row = f"{cost['predictions']:,} rows predicted, and no fit", "1 prediction"
    elif "solves" in cost:
        spent = f"{cost['solves']:,} solves, each of one row at one posterior draw"
        new_row = f"{cost['solves_per_row']:.3g} solves"
    lines = {"model calls": spent, "a new row costs": new_row}
    if cost.get("plain_share", 1) < 1:
        lines["a new row costs"] += f" on average, which stand for {cost['draws']:,} draws"
        lines["emulator"] = describe_emulator(cost["emulator_error"], cost["plain_share"])
    return lines


def _text(value: object) -> str:
    if isinstance(value, dict):
        shown = [f"{label}: {_text(number)}" for label, number in value.items()][:_MOST_THRESHOLDS_PRINTED]
        return ", ".join(shown) + (f" and {len(value) - len(shown)} more" if len(value) > len(shown) else "")
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _json(value: object) -> object:
    if isinstance(value, dict):
        return {str(key): _json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
