"""What would do, when nothing was certified. These are estimates, and no guarantee."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from bqcp.certifying.allocation import SEARCH_SHARE_OF_CALLS, SEARCH_SHARE_OF_ROWS
from bqcp.certifying.job import CertifyJob

_POWER = 0.9  # the chance of passing for which the rows are estimated
_OVERHEAD = 1.2  # for the spare calls, and for what a betting test needs beyond a test with one look
_CLEAR = 2  # A risk is taken to be over its limit if it is this many standard errors above it.


class Advice(NamedTuple):
    """The rows and the budget that would probably do, or None if more would not help."""

    text: str
    rows: int | None = None
    calls: int | None = None


def advise(job: CertifyJob, losses: np.ndarray) -> Advice:
    """From the (rows, risks) losses of the safest setting. There are none if it was not worth testing."""
    margin = job.max_risk / 2
    rows, calls = _needed(job, margin, margin * (1 - margin))
    if len(losses) == 0:
        reason = (
            "the rows and calls that are left for a test are too few, even for a setting that never loses"
        )
        return Advice(
            f"{reason}. One with half of max_risk would need {_amounts(job, rows, calls)}", rows, calls
        )
    risk, variance = losses.mean(axis=0), losses.var(axis=0)
    error = np.sqrt(np.maximum(variance, job.max_risk / len(losses)) / len(losses))
    found = f"the safest setting found had a risk of {show_numbers(risk)} on {len(losses):,} rows"
    if (risk - _CLEAR * error > job.max_risk).any():
        if job.space.count > 1 and (job.row_count < rows or job.budget < calls):
            return Advice(
                f"{found}, but the search was too short to rule out a safer one. One with half of max_risk "
                f"would need {_amounts(job, rows, calls)}",
                rows,
                calls,
            )
        return Advice(
            f"{found}, which is over the limit, so more rows or calls would not certify it. Raise max_risk "
            "above that, widen the space, or give a safe setting as start"
        )
    rows, calls = _needed(job, np.maximum(job.max_risk - risk, error), variance)
    doubt = "" if (risk + error < job.max_risk).all() else ", if it is within the limit at all,"
    return Advice(f"{found}. To certify it{doubt} would take {_amounts(job, rows, calls)}", rows, calls)


def show_numbers(values: np.ndarray | float) -> str:
    return ", ".join(f"{value:.4g}" for value in np.ravel(values))


def _needed(job: CertifyJob, margin: np.ndarray, variance: np.ndarray) -> tuple[int, int]:
    """The rows and calls, those of the search included, for risks this far below their limits."""
    by_noise = (ndtri(job.assurance) + ndtri(_POWER)) ** 2 * variance / margin**2
    by_rare_losses = -math.log(1 - job.assurance) / margin
    test_rows = _OVERHEAD * float(np.max(by_noise + by_rare_losses))
    return _round_up(test_rows / (1 - SEARCH_SHARE_OF_ROWS)), _round_up(
        test_rows / (1 - SEARCH_SHARE_OF_CALLS)
    )


def _amounts(job: CertifyJob, rows: int, calls: int) -> str:
    return f"about {rows:,} rows and a budget of {calls:,}; there are {job.row_count:,} and {job.budget:,}"


def _round_up(count: float) -> int:
    """To two significant digits."""
    unit = 10 ** max(int(math.log10(count)) - 1, 0)
    return unit * math.ceil(count / unit)
