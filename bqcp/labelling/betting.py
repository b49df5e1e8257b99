"""Bet that a risk is below its limit, and win only when that is so.

Draw i offers a *margin*, the limit less an unbiased estimate of the risk, and a stake λ multiplies the
wealth by 1 + λ·margin. Where the risk is above the limit, wealth is a supermartingale, and Ville's
inequality gives it a chance of at most δ of ever reaching 1/δ.

Each column of margins is one threshold. A column whose margins are all at least another's wins no later.
So the thresholds that have won always form a ray, a false one among them implies a win at the edge of the
false ones, and it does no harm to choose the columns after seeing the data.
"""

import numpy as np
from scipy.special import ndtri

NEVER = np.iinfo(np.int64).max

_MOST_AT_RISK = 0.95  # of the wealth, on the worst draw that can happen
_EARLY_SHARE = 0.05  # of δ, kept for wins long before a declared budget
_BOLDNESS = 1.5  # 2 would be Kelly's stake for the drift that is needed; less pays when only a win counts
_REVISIONS = 16  # a stake stands for this fraction of the draws that are left

# Accounts that each aim at one number of labels, in multiples of the fewest that can certify anything.
_HORIZONS = np.array([4, 24, 144, 864, 5184])
_DEPOSITS = np.array([0.2, 0.55, 0.2, 0.04, 0.01])


def first_win(
    margins: np.ndarray,
    reach: np.ndarray,
    variance: np.ndarray,
    *,
    limit: float,
    error: float,
    budget: int | None,
) -> np.ndarray:
    """(T,) the number of draws after which each column had won, or NEVER.

    Args:
        margins: (n, T), in the order of drawing.
        reach: (n,) no margin of draw i could have been below -reach[i]. Known before draw i.
        variance: (n,) a guess of each margin's variance, known before draw i. It only sizes the stakes.
        limit: the largest risk allowed, for losses between 0 and 1.
        error: δ, the chance of a false win.
        budget: the number of draws to aim at, at least n.
    """
    if len(margins) == 0:
        return np.full(margins.shape[1], NEVER)
    if budget is None:
        return _first(_open_ended(margins, reach, variance, limit, error))
    early = _open_ended(margins, reach, variance, limit, error * _EARLY_SHARE)
    return _first(early | _aimed(margins, reach, variance, budget, error * (1 - _EARLY_SHARE)))


def _open_ended(
    margins: np.ndarray, reach: np.ndarray, variance: np.ndarray, limit: float, error: float
) -> np.ndarray:
    """(n, T) whether accounts with stakes for several horizons hold 1/error between them."""
    goal = -np.log(error)
    wealth = np.zeros(margins.shape)
    for horizon, deposit in zip(_HORIZONS * goal / limit, _DEPOSITS, strict=True):
        stakes = np.minimum(np.sqrt(2 * goal / (horizon * variance)), _MOST_AT_RISK / reach)
        growth = np.log1p(stakes[:, None] * margins).cumsum(axis=0)
        wealth += deposit * np.exp(np.clip(growth - goal, -50, 50))
    return wealth >= 1


def _aimed(
    margins: np.ndarray, reach: np.ndarray, variance: np.ndarray, budget: int, error: float
) -> np.ndarray:
    """(n, T) whether stakes sized to close the gap to 1/error by the last draw have closed it.

    The stake grows no faster than the square root of the gap, and u / (1 + u) <= log(1 + u). So among
    columns still open, the one with the smaller gap keeps it, whatever the margins that they share.
    """
    n = len(margins)
    won = np.zeros(margins.shape, dtype=bool)
    gap = np.full(margins.shape[1], -np.log(error))
    ends = np.append(np.flatnonzero(np.diff(reach)) + 1, n)
    start = 0
    for end in ends:
        while start < end:
            left = budget - start
            stop = min(start + max(1, left // _REVISIONS), end)
            stakes = np.sqrt(gap * (_BOLDNESS / (left * variance[start])))
            stakes = np.minimum(stakes, _MOST_AT_RISK / reach[start])
            gaps = gap - np.log1p(stakes * margins[start:stop]).cumsum(axis=0)
            won[start:stop] = gaps <= 0
            gap, start = np.maximum(gaps[-1], 0), stop
    return won


def _first(won: np.ndarray) -> np.ndarray:
    return np.where(won.any(axis=0), won.argmax(axis=0) + 1, NEVER)


def needed_errors(labels: np.ndarray, *, limit: float, error: float, budget: int | None) -> np.ndarray:
    """(m,) roughly how many standard errors below the limit a risk must lie to have won by these draws."""
    goal = -np.log(error if budget is None else error * _EARLY_SHARE)
    drifts = np.sqrt(2 * labels[:, None] * limit / _HORIZONS)
    level = ((goal - np.log(_DEPOSITS)) / drifts + drifts / 2).min(axis=1) - 0.5
    if budget is None:
        return level
    return np.minimum(level, (0.1 + max(-ndtri(error), 0)) * (budget / labels) ** 0.75)
