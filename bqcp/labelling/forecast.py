"""What more labels would probably buy. This is advice: no certificate reads it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bqcp.conformal.betting import BettingTest
from bqcp.labelling.draws import Terms
from bqcp.labelling.evidence import Evidence

_BAND = 1.28  # standard errors on each side, for about 80%


@dataclass(frozen=True, eq=False)
class Forecast:
    """The mean set size expected after each of (m,) numbers of `labels`, between about `low` and `high`."""

    labels: np.ndarray
    size: np.ndarray
    low: np.ndarray
    high: np.ndarray


def forecast(
    labels: np.ndarray,
    evidence: Evidence,
    terms: Terms,
    variance: float,
    size_at: Callable[[float], float],
    size_now: float,
) -> Forecast:
    """Predict the risk that the bets will have certified, and read its size off the labels so far.

    Size is taken as linear in the log of the risk, through two estimates far apart. Neighbouring order
    statistics would be too noisy to say what a small change of risk buys.
    """
    n, limit = len(evidence), terms.limit
    floor = float(evidence.risks(np.array([np.inf]))[0]) if n else limit
    unknown = Forecast(labels, *np.full((3, len(labels)), np.nan))
    if floor >= limit or n * (limit - floor) < 2:
        return unknown
    at_limit, at_half = (size_at(evidence.estimate(risk)) for risk in (limit, (limit + floor) / 2))
    if not np.isfinite(at_half):
        return unknown

    total = np.maximum(labels, n)
    savings = evidence.draws.saving
    variances = variance * (savings.sum() + savings[-1] * (total - n)) / total
    error = np.sqrt(variances / total * (1 - total / terms.pool if terms.pool_only else 1))
    risk = limit - error * BettingTest(limit, terms.error, terms.budget).standard_errors_needed(total)
    doubt = _BAND * np.sqrt(variance * savings.mean() * (1 / n - 1 / total))

    def size(risk: np.ndarray) -> np.ndarray:
        halvings = np.log2((limit - floor) / np.maximum(risk - floor, 1e-300))
        sizes = np.where(risk > floor, at_limit + (at_half - at_limit) * halvings, np.inf)
        return np.where(labels > n, np.clip(sizes, 0, size_now), size_now)

    return Forecast(labels, size(risk), size(risk + doubt), size(risk - doubt))
