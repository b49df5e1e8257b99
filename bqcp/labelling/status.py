"""Where a labelling loop stands, and whether it is worth going on."""

from dataclasses import dataclass

import numpy as np

from bqcp.labelling.forecast import Forecast

_LITTLE_TO_BUDGET = 0.01  # of the size, bought by the rest of a budget
_LITTLE_TO_DOUBLE = 0.02  # of the size, bought by doubling the labels
_FEWEST_LOSSES = 20  # expected at the limit, before a forecast is trusted to end the loop


@dataclass(frozen=True)
class Status:
    """A loop at one moment.

    Attributes:
        labelled, skipped, pending: rows asked for, by what became of them.
        counted: answers that the certificate uses: those drawn before the first pending row.
        certified: False while the sets are still the full ones.
        threshold: the smallest certified threshold; infinite before there is one.
        size: the mean set size at that threshold, over the pool.
        forecast_labels, forecast_size: the budget, or else twice the labels, and the size expected there.
            The size is NaN while there are too few labels to say.
        reason: why the loop is done, or None.
    """

    labelled: int
    skipped: int
    pending: int
    counted: int
    certified: bool
    threshold: float
    size: float
    forecast_labels: int
    forecast_size: float
    reason: str | None

    def __str__(self) -> str:
        used = f"Labels used: {self.labelled:,}"
        if self.skipped:
            used += f"; {self.skipped:,} skipped, which count as the worst loss"
        if self.pending:
            used += f"; {self.pending:,} pending"
        if waiting := self.labelled + self.skipped - self.counted:
            used += f"; {waiting:,} answered but not counted until earlier rows are"
        lines = [used]
        if self.certified:
            lines.append(f"Certified mean set size: {self.size:.4g}")
        else:
            lines.append("Nothing is certified yet, so every set is the full set")
        if np.isfinite(self.forecast_size) and self.forecast_labels > self.counted:
            lines.append(f"Forecast: size {self.forecast_size:.4g} at {self.forecast_labels:,} labels")
        if self.reason:
            lines.append(f"Done: {self.reason}")
        return "\n".join(lines)


def little_to_gain(
    size: float, ahead: Forecast, losses: float, has_budget: bool, target: float | None
) -> str | None:
    """The reason to stop, if a forecast for one number of labels gives one."""
    little = _LITTLE_TO_BUDGET if has_budget else _LITTLE_TO_DOUBLE
    if losses < _FEWEST_LOSSES or not ahead.size[0] >= (1 - little) * size:
        return None
    if target is not None and ahead.low[0] <= target:
        return None
    more = "the rest of the budget" if has_budget else f"going on to {ahead.labels[0]:,} labels"
    missed = "" if target is None else ", which would not reach the target size"
    return f"{more} would probably shrink the sets by less than {little:.0%}{missed}"
