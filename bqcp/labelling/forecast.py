"""What more labels would probably buy. This is advice: no certificate reads it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bqcp.labelling.draws import LoopSettings
from bqcp.labelling.sample import LabelledSample

_BAND = 1.28  # standard errors on each side, for about 80%
_FEWEST_LOSSES = 2  # expected at the limit, beyond those of the full set, before anything is forecast


@dataclass(frozen=True, eq=False)
class Forecast:
    """The mean set size that more labels would probably certify.

    Attributes:
        labels: (m,) total numbers of labels.
        size: (m,) the size expected after each, or NaN while there are too few labels to say.
        low, high: (m,) the ends of a band that holds the size about 80% of the time.
    """

    labels: np.ndarray
    size: np.ndarray
    low: np.ndarray
    high: np.ndarray


def forecast_sizes(
    labels: np.ndarray,
    sample: LabelledSample,
    settings: LoopSettings,
    variance: float,
    size_at: Callable[[float], float],
    size_now: float,
) -> Forecast:
    """Predict the risk that the test will have certified, and read its size off the labels so far.

    Size is taken as linear in the log of the risk, through two estimates far apart. Neighbouring order
    statistics would be too noisy to say what a small change of risk buys.
    """
    n, limit = len(sample), settings.limit
    full_set_risk = float(sample.mean_losses(np.array([np.inf]))[0]) if n else limit
    unknown = Forecast(labels, *np.full((3, len(labels)), np.nan))
    if n * (limit - full_set_risk) < _FEWEST_LOSSES:
        return unknown
    halfway = (limit + full_set_risk) / 2
    at_limit, at_halfway = (size_at(sample.empirical_threshold(risk)) for risk in (limit, halfway))
    if not np.isfinite(at_halfway):
        return unknown

    total, ratios = np.maximum(labels, n), sample.draws.variance_ratio
    variances = variance * (ratios.sum() + ratios[-1] * (total - n)) / total
    finite_population = 1 - total / settings.pool_size if settings.pool_only else 1
    standard_error = np.sqrt(variances / total * finite_population)
    risk = limit - standard_error * settings.test.standard_errors_needed(total)
    half_width = _BAND * np.sqrt(variance * ratios.mean() * (1 / n - 1 / total))

    def size(risk: np.ndarray) -> np.ndarray:
        halvings = np.log2((limit - full_set_risk) / np.maximum(risk - full_set_risk, 1e-300))
        sizes = np.where(risk > full_set_risk, at_limit + (at_halfway - at_limit) * halvings, np.inf)
        return np.where(labels > n, np.clip(sizes, 0, size_now), size_now)

    return Forecast(labels, size(risk), size(risk + half_width), size(risk - half_width))
