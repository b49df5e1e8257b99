"""Kernels whose functions integrate to zero: control variates, with a prior on their coefficients.

Each has one hyperparameter however many coordinates there are, and so stays of use where a stationary
kernel finds all nodes equally far apart.
"""

import math

import torch
from torch import Tensor

from bqcp.quadrature.laws import Independent, Law, Normal

_DECAY = 0.3  # No polynomial is taken to be the last: those above it come with this share of its size.
# A few polynomials in the norm fit any smooth radial function where the nodes are, and none in the tails.
# Only a long series leaves doubt enough about those.
_RADIAL_DEGREE, _RADIAL_DECAY = 16, 0.45


def trends(law: Law, a: Tensor, b: Tensor) -> Tensor:
    """(n, d), (m, d) -> (T, n, m), each of about unit variance.

    They span the planes, the squared norm, the squares, all quadratics and, under independent
    coordinates, sums of rough functions of one coordinate each. Under a Gaussian they also span the higher
    polynomials, odd and even, and the higher polynomials in the norm.
    """
    d, moment = law.dimension, law.moment
    inner = a @ b.T
    if moment is None:
        squares_a, squares_b = a.square() - 1, b.square() - 1
        quadratic = inner.square() - squares_a.sum(1)[:, None] - squares_b.sum(1) - d
    else:
        squares_a, squares_b = a.square() - moment.diagonal(), b.square() - moment.diagonal()
        form_a, form_b = (a @ moment * a).sum(1), (b @ moment * b).sum(1)
        quadratic = inner.square() - form_a[:, None] - form_b + moment.square().sum()
    norm = torch.outer(squares_a.sum(1), squares_b.sum(1))
    parts = [inner / d, norm / (2 * d), squares_a @ squares_b.T / (2 * d), quadratic / (d * (d + 1))]
    if isinstance(law, Independent):  # Brownian motion in each coordinate's rank, less its mean.
        s, t = law.cdf(a), law.cdf(b)
        own = (s * (s - 1)).sum(1)[:, None] + (t * (t - 1)).sum(1)
        parts.append(2 + 3 * (own - torch.cdist(s, t, p=1)) / d)
    if isinstance(law, Normal):
        hermite = _hermite(inner, a.square().sum(1)[:, None] + b.square().sum(1), d, 6)
        parts += [hermite[k] + _DECAY**2 * hermite[k + 2] for k in (3, 4)]
        radial_a, radial_b = (_laguerre(x.square().sum(1) / 2, d / 2 - 1) for x in (a, b))
        parts.append(radial_a @ radial_b.T)
    return torch.stack(parts)


def _laguerre(half: Tensor, shape: float) -> Tensor:
    """(n,) -> (n, K): the orthonormal polynomials from degree 2 in half the squared norm, ever smaller."""
    series = [torch.ones_like(half), 1 + shape - half]
    for k in range(1, _RADIAL_DEGREE):
        series.append(((2 * k + 1 + shape - half) * series[k] - (k + shape) * series[k - 1]) / (k + 1))
    degrees = torch.arange(1, _RADIAL_DEGREE + 1, dtype=half.dtype, device=half.device)
    scales = _RADIAL_DECAY ** (degrees - 2) * (1 + shape / degrees).cumprod(0).rsqrt()
    return torch.stack(series[2:], 1) * scales[1:]


def _hermite(inner: Tensor, norms: Tensor, d: int, degree: int) -> list[Tensor]:
    """The kernel of the Hermite polynomials of each degree from 0, as the power series of Mehler's formula.

    Unlike a stationary kernel they grow in the tails, where a Gaussian has mass and few nodes.
    """
    slopes = [k * inner if k % 2 else d - k / 2 * norms for k in range(1, degree + 1)]
    series = [torch.ones_like(inner)]
    for n in range(1, degree + 1):
        series.append(sum(slope * term for slope, term in zip(slopes, reversed(series), strict=False)) / n)
    return [term / float(math.comb(d + n - 1, n)) for n, term in enumerate(series)]
