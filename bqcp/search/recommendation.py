"""Which of the tried params a study recommends."""

import numpy as np
from scipy.special import log_ndtr, ndtri

from bqcp.search.space import Codes
from bqcp.search.surrogate import StudySurrogate
from bqcp.search.threads import single_threaded
from bqcp.search.trials import Best, group_by_codes

_BEATS_START = 0.9  # The posterior probability with which other params must beat the start.
_ROUNDING = 1e-7  # Sizes whose relative difference is below this are equal.


def recommend(surrogate: StudySurrogate) -> Best:
    """The recommended params with their estimates."""
    codes = best_codes(surrogate)
    prediction = surrogate.predict([codes])
    risks = prediction.risk_mean[0]
    is_list = isinstance(surrogate.done[0].risk, list)
    risk = None if not len(risks) else risks if is_list else float(risks[0])
    params = surrogate.problem.space.decode(codes)
    return Best(params, float(prediction.size_mean[0]), risk, bool(surrogate.is_feasible(risks)))


def best_codes(surrogate: StudySurrogate) -> Codes:
    """The feasible params of the smallest posterior mean size, or else those nearest to feasible."""
    done, failed = group_by_codes(surrogate.done), group_by_codes(surrogate.failed)
    tried = [codes for codes in done if len(done[codes]) > len(failed.get(codes, ()))] or list(done)
    tried = [codes for codes in tried if surrogate.problem.space.cost(codes) == 1] or tried
    prediction = surrogate.predict(tried)
    feasible = surrogate.is_feasible(prediction.risk_mean)
    if not feasible.any():
        spread = surrogate.observed_risks.std(axis=0).clip(1e-9)
        return tried[int(log_ndtr((surrogate.limits - prediction.risk_mean) / spread).sum(axis=1).argmax())]

    winner = tried[int(np.where(feasible, prediction.size_mean, np.inf).argmin())]
    start = next(iter(surrogate.problem.starts), None)
    if start is None or start not in tried or not feasible[tried.index(start)]:
        return winner
    return winner if _is_beaten(surrogate, start, winner) else start


@single_threaded()
def _is_beaten(surrogate: StudySurrogate, start: Codes, winner: Codes) -> bool:
    """Whether the start's size is very likely the larger, judged on the GP's scale, where it is normal."""
    mean, covariance = surrogate.size.moments(surrogate.problem.features([start, winner]))
    prediction = surrogate.predict([start, winner])
    for row in np.flatnonzero(prediction.size_std == 0):
        mean[row] = surrogate.size.transform(prediction.size_mean[row])
        covariance[row] = covariance[:, row] = 0
    variance = max(float(covariance.trace() - 2 * covariance[0, 1]), 0)
    is_distinct = not np.isclose(prediction.size_mean[0], prediction.size_mean[1], rtol=_ROUNDING, atol=0)
    return is_distinct and float(mean[0] - mean[1]) > ndtri(_BEATS_START) * np.sqrt(variance)
