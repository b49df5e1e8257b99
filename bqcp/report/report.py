"""What `tune` found, as plain values that can be printed, drawn and stored."""

import math
from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True, repr=False, eq=False)
class Report:
    """The outcome of `tune`. Sizes and shares are measured on the calibration rows, after the search.

    A threshold is a number, or a dict with one for each group or class.
    """

    task: str
    model: str
    score: str
    params: dict[str, Any]  # the chosen knobs; a value that is no number or text stands as its repr
    guarantee: str
    risk: str  # where the search took its risk from: "data" or "posterior"
    tuning_rows: int
    calibration_rows: int
    evaluations: int
    failures: int
    searched_threshold: float | dict[Any, float]
    threshold: float | dict[Any, float]
    size: float
    untuned_size: float
    untuned_is_estimate: bool  # the default model was only ever fitted on folds
    coverage_range: tuple[float, float] | None  # holds the true coverage with probability 0.9 or more
    empty_share: float
    by_group: list[dict[str, Any]]
    by_size: list[dict[str, Any]]
    notes: list[str]
    _pictures: dict[str, Any]

    def summary(self) -> dict[str, Any]:
        """Every field in strict JSON, where an infinite number is None."""
        return {name: _json(value) for name, value in vars(self).items() if not name.startswith("_")}

    def plot(self) -> Any:
        """A matplotlib Figure: size and coverage against λ, the search's progress, and some sets."""
        import matplotlib.pyplot as plt

        from bqcp.report.plots import FIGURE, draw

        return draw(plt.figure(**FIGURE), self._pictures)

    def html(self) -> str:
        """A page that needs no other file."""
        from bqcp.report.page import page

        tables = {"By group": self.by_group, "By set size": self.by_size}
        return page(self._lines(), tables, self.notes, self._pictures)

    def __repr__(self) -> str:
        lines = self._lines()
        width = max(map(len, lines))
        return "\n".join([f"{name:<{width}}  {text}" for name, text in lines.items()] + self.notes)

    def _lines(self) -> dict[str, str]:
        change = ""
        if 0 < self.untuned_size < math.inf:
            change = f" ({self.size / self.untuned_size - 1:+.1%})"
        lines = {
            "guarantee": self.guarantee,
            "model": f"{self.model}, {self.score} score",
            "knobs": ", ".join(f"{name}={_text(value)}" for name, value in self.params.items()) or "defaults",
            "rows": f"{self.tuning_rows:,} to fit and tune, {self.calibration_rows:,} to calibrate",
            "evaluations": f"{self.evaluations}" + f", of which {self.failures} failed" * bool(self.failures),
            "searched threshold": f"{_text(self.searched_threshold)} (risk from the {self.risk})",
            "corrected threshold": _text(self.threshold),
            "mean size, untuned": "about " * self.untuned_is_estimate + _text(self.untuned_size),
            "mean size, tuned": _text(self.size) + change,
            "empty sets": f"{self.empty_share:.1%}",
        }
        if self.coverage_range is not None:
            low, high = self.coverage_range
            reach, share = (f"at least {low:.3f}", 95) if high == 1 else (f"{low:.3f} to {high:.3f}", 90)
            lines["true coverage"] = f"{reach}, for {share}% of calibration samples of this size"
        return lines

    def _to_state(self) -> dict[str, Any]:
        state = asdict(self)
        for name in ("searched_threshold", "threshold"):
            if isinstance(state[name], dict):  # labels need not be text
                state[name] = [list(pair) for pair in state[name].items()]
        return state

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> "Report":
        state = dict(state)
        for name in ("searched_threshold", "threshold"):
            if isinstance(state[name], list):
                state[name] = dict(state[name])
        if state["coverage_range"] is not None:
            state["coverage_range"] = tuple(state["coverage_range"])
        return cls(**state)


def _text(value: Any) -> str:
    if isinstance(value, dict):
        shown = [f"{label}: {_text(number)}" for label, number in list(value.items())[:6]]
        return ", ".join(shown) + f" and {len(value) - 6} more" * (len(value) > 6)
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _json(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
