"""The distribution of a Dirichlet-weighted mean, computed without random draws."""

import numpy as np
from scipy.optimize import brentq
from scipy.special import betainc

from bqcp.conformal.blocks import row_blocks

# The midpoint rule in t, where the line is followed to a height of sinh(t) widths; by t = 20 nothing is left.
_STEP = 1 / 16
_NODES = np.arange(0.5, 320) * _STEP


def dirichlet_cdf(values: np.ndarray, counts: np.ndarray, x: float) -> float:
    """P(sum of U * values <= x) for U ~ Dirichlet(counts), with (m,) distinct rising values."""
    if x >= values[-1] or x <= values[0]:
        return float(x >= values[-1])
    if len(values) == 2:
        return float(betainc(counts[1], counts[0], (x - values[0]) / (values[1] - values[0])))
    # U is a normalised vector of gamma variables G, so the event is that sum of G * (values - x) <= 0.
    gaps = values - x
    return 1 - _above_zero(gaps, counts) if counts @ gaps < 0 else _above_zero(-gaps, counts)


def _above_zero(gaps: np.ndarray, counts: np.ndarray) -> float:
    """P(sum of G * gaps > 0) for independent G ~ Gamma(counts), where the sum's mean is not positive.

    This is the integral of M(s) / (2 pi i s) up a vertical line, with M the moment generating function.
    On the line through the saddle point the integrand is smooth, and the midpoint rule converges fast.
    """
    gaps = np.maximum(gaps / gaps.max(), -1e100)

    def slope(s: float) -> float:
        return counts @ (gaps / (1 - s * gaps)) - 1 / s

    saddle = brentq(slope, 1e-12, 1 - 1e-12, rtol=1e-6)
    rates, powers = np.append(gaps / (1 - saddle * gaps), -1 / saddle), np.append(counts, 1)
    width = (powers @ rates**2) ** -0.5
    total = 0.0
    for block in row_blocks(len(_NODES), max(len(rates), 1024)):
        angles = np.multiply.outer(width * np.sinh(_NODES[block]), rates)
        sizes = np.exp(-0.5 * np.log1p(angles**2) @ powers) * np.cosh(_NODES[block])
        total += sizes @ np.cos(np.arctan(angles) @ powers)
        if sizes[-1] < 1e-11:
            break
    height = np.exp(-counts @ np.log1p(-saddle * gaps)) / saddle
    return float(np.clip(height * width * total * _STEP / np.pi, 0, 1))
