"""Where a labelling loop stands, and whether it is worth going on."""

from dataclasses import dataclass, field

import numpy as np

from bqcp.labelling.draws import LoopSettings
from bqcp.labelling.forecast import Forecast
from bqcp.labelling.sample import LabelledSample

# Shares of the set size that are too small to buy with the rest of a budget, or with twice the labels.
_SMALL_GAIN_FROM_BUDGET, _SMALL_GAIN_FROM_DOUBLING = 0.01, 0.02
# The losses that the limit must allow the labels so far, before a forecast or a high risk ends the loop.
_LOSSES_TO_TRUST, _LOSSES_TO_GIVE_UP = 20, 5


@dataclass(frozen=True)
class Status:
    """A loop at one moment.

    Attributes:
        labelled, skipped, pending: rows asked for, by what became of them.
        counted: answers that the certificate uses: those drawn before the first pending row.
        certified: False while the sets are still the full ones.
        threshold: the smallest certified threshold; infinite before there is one.
        size: the mean set size at that threshold, over the pool or a random sample of it.
        forecast_labels, forecast_size: the budget, or else twice the labels, and the size expected there.
            The size is NaN while there are too few labels to say.
        reason: why the loop is done, or None.
        model_calls: how many rows this loop has given to the model since it was opened.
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
    model_calls: int = field(default=0, compare=False)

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
        if self.model_calls:
            lines.append(f"Rows given to the model: {self.model_calls:,}")
        if self.reason:
            lines.append(f"Done: {self.reason}")
        return "\n".join(lines)


def reason_to_stop(
    sample: LabelledSample,
    settings: LoopSettings,
    *,
    size: float | None,
    target: float | None,
    forecast: Forecast,
    is_spent: bool,
) -> str | None:
    """Why the loop is done, if it is. `size` is None until a threshold is certified."""
    if target is not None and size is not None and size <= target:
        return f"the target size of {target:g} is certified"
    if is_spent:
        return f"the {'budget' if len(sample) == settings.budget != settings.pool_size else 'pool'} is spent"
    allowed = len(sample) * settings.limit
    if size is not None:
        has_budget = settings.budget is not None
        return _little_to_gain(size, forecast, has_budget, target) if allowed >= _LOSSES_TO_TRUST else None
    if allowed >= _LOSSES_TO_GIVE_UP:
        lost = len(sample) * sample.mean_losses(np.array([np.inf]))[0]
        if lost > allowed + 3 * np.sqrt(allowed):  # three standard deviations
            return "even full sets lose more than is allowed, skipped rows included, so labels will not help"
    return None


def _little_to_gain(size: float, forecast: Forecast, has_budget: bool, target: float | None) -> str | None:
    """The reason to stop, if a forecast for one number of labels gives one."""
    little = _SMALL_GAIN_FROM_BUDGET if has_budget else _SMALL_GAIN_FROM_DOUBLING
    if not forecast.size[0] >= (1 - little) * size or (target is not None and forecast.low[0] <= target):
        return None
    more = "the rest of the budget" if has_budget else f"going on to {forecast.labels[0]:,} labels"
    missed = "" if target is None else ", which would not reach the target size"
    return f"{more} would probably shrink the sets by less than {little:.0%}{missed}"
