"""What `certify` returns."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from bqcp.certifying.advice import Advice, advise, show_numbers
from bqcp.certifying.job import CertifyJob
from bqcp.certifying.path import PathStep
from bqcp.certifying.plots import plot_path
from bqcp.certifying.record import PathRecord, record_of
from bqcp.certifying.testing import SettingTest
from bqcp.search.study import Study

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Certificate:
    """The outcome of `certify`. Printing it gives a report.

    A risk is a number, or an array if `max_risk` is a list or the pipeline gives several losses.

    Attributes:
        certified: Whether a setting was certified. If not, the next four are None.
        params: The certified setting.
        size: Its mean size on the test rows. This is an estimate.
        risk: Its mean loss on those rows. This estimate runs low, since a test stops when it passes.
        risk_bound: What is certified of its risk on new rows. This is `max_risk`, where the tests stop.
        assurance: The probability with which the certificate holds.
        calls: The rows that were given to the pipeline, over all settings.
        path: The settings that were to be tested, in order, each with what became of it.
        study: The search. Its estimates, such as `study.best`, are not certified.
        advice: Why nothing was certified and what would do, or None.
        rows_needed, calls_needed: The estimates in that advice, or None if more would not help.
    """

    certified: bool
    params: dict[str, Any] | None
    size: float | None
    risk: float | np.ndarray | None
    risk_bound: float | np.ndarray | None
    assurance: float
    calls: int
    path: list[PathRecord]
    study: Study
    advice: str | None
    rows_needed: int | None
    calls_needed: int | None
    _limits: np.ndarray

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """Draw size against risk: the search's trials, the path that was tested, and the certified setting.

        Args:
            ax: The Matplotlib axes to draw on. By default a new figure is made.

        Returns:
            The figure.

        Example:
            >>> import numpy as np
            >>> import bqcp
            >>> result = bqcp.certify(lambda rows, _: (rows, rows), np.zeros(99), {}, max_risk=0.1, budget=99)
            >>> result.plot().axes[0].get_xlabel()
            'risk'
        """
        return plot_path(ax, self.study.trials, self.path, self._limits, self.calls)

    def __repr__(self) -> str:
        tested = sum(record.rows for record in self.path)
        if self.params is None or self.risk is None:
            lines = [f"Nothing was certified: {self.advice}."]
        else:
            lines = [
                f"Certified: {_show_params(self.params)}",
                f"Guarantee: risk at most {show_numbers(self._limits)} on new rows, "
                f"with assurance {self.assurance}",
                f"Measured: mean size {self.size:.4g}, risk {show_numbers(self.risk)}",
            ]
        lines.append(f"Calls: {self.calls:,} rows given to the pipeline, {tested:,} of them in tests")
        lines += ["Path, from safe to bold:"] if self.path else []
        for record in self.path:
            if record.risk is not None:
                measured = f"{record.rows:,} rows, size {record.size:.4g}, risk {show_numbers(record.risk)}"
                lines.append(f"  {record.outcome} on {measured}: {_show_params(record.params)}")
        if untested := sum(record.risk is None for record in self.path):
            lines.append(f"  {untested} more, not tested")
        return "\n".join(lines)


def conclude(
    job: CertifyJob, path: list[PathStep], tests: list[SettingTest], calls: int, study: Study
) -> Certificate:
    """All settings that passed are certified together, so the test rows may choose among them."""
    chosen = _cheapest([test for test in tests if test.passed])
    records = [
        record_of(job, step, test, is_chosen=test is chosen)
        for step, test in zip(path, [*tests, *[None] * (len(path) - len(tests))], strict=True)
    ]
    limits = job.limits(tests[0].outputs.shape[1] - 1 if tests else job.max_risk.size)
    best = next((record for record in records if record.outcome == "certified"), None)
    advice: Advice | None = (
        None if best else advise(job, tests[0].outputs[:, 1:] if tests else np.zeros((0, 1)))
    )
    return Certificate(
        certified=best is not None,
        params=None if best is None else dict(best.params),
        size=None if best is None else best.size,
        risk=None if best is None else best.risk,
        risk_bound=None if best is None else job.as_risk(limits.copy()),
        assurance=job.assurance,
        calls=calls,
        path=records,
        study=study,
        advice=advice and advice.text,
        rows_needed=advice and advice.rows,
        calls_needed=advice and advice.calls,
        _limits=limits,
    )


def _cheapest(passed: list[SettingTest]) -> SettingTest | None:
    """Each is compared with the cheapest before it, on the rows that both were tested on."""
    best = None
    for test in passed:
        shared = min(len(test.outputs), len((best or test).outputs))
        if best is None or test.outputs[:shared, 0].mean() <= best.outputs[:shared, 0].mean():
            best = test
    return best


def _show_params(params: dict[str, Any]) -> str:
    shown = (
        f"{name}={value:.4g}" if type(value) is float else f"{name}={value!r}"
        for name, value in params.items()
    )
    return ", ".join(shown) or "no knobs"
