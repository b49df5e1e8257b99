"""Which of the tried params a study recommends."""

import numpy as np
from scipy.special import log_ndtr, ndtri

from bqcp.search.space import Codes
from bqcp.search.surrogate import StudySurrogate
from bqcp.search.threads import single_threaded
from bqcp.search.trials import Best, group_by_codes

_BEATS_START = 0.9  # The posterior probability with which other params must beat the start.
_ROUNDING = 1e-7  # Log sizes that are closer than this are equal.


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
    prediction = surrogate.predict(tried)
    feasible = surrogate.is_feasible(prediction.risk_mean)
    if not feasible.any():
        spread = surrogate.observed_risks.std(axis=0).clip(1e-9)
        return tried[int(log_ndtr((surrogate.limits - prediction.risk_mean) / spread).sum(axis=1).argmax())]

    winner = tried[int(np.where(feasible, prediction.size_mean, np.inf).argmin())]
    start = next(iter(surrogate.problem.starts), None)
    if start is None or start not in tried or not feasible[tried.index(start)]:
        return winner
    return winner if is_beaten(*_log_normal_sizes(surrogate, [start, winner])) else start


def is_beaten(means: np.ndarray, log_covariance: np.ndarray) -> bool:
    """Whether the first of two log-normal sizes, with these means (2,), is very likely the larger.

    This is judged on their logarithms. On its own scale, an uncertain size's standard deviation outgrows
    any difference between the two.
    """
    first, second = np.log(means) - log_covariance.diagonal() / 2
    variance = max(log_covariance[0, 0] + log_covariance[1, 1] - 2 * log_covariance[0, 1], 0)
    return bool(first - second > ndtri(_BEATS_START) * np.sqrt(variance) + _ROUNDING)


@single_threaded()
def _log_normal_sizes(surrogate: StudySurrogate, codes: list[Codes]) -> tuple[np.ndarray, np.ndarray]:
    """The means (m,) of the shifted sizes, and the covariance (m, m) of their logarithms."""
    prediction = surrogate.predict(codes)
    _, covariance = surrogate.size.log_moments(surrogate.problem.features(codes))
    uncertain = prediction.size_std > 0
    return prediction.size_mean + surrogate.size.warp.shift, covariance.numpy() * np.outer(
        uncertain, uncertain
    )
