"""Kernels whose functions integrate to zero: control variates, with a prior on their coefficients.

Each has about unit variance and no hyperparameter of its own. So it stays of use in many dimensions, where a
stationary kernel finds all nodes equally far apart. Each maps (..., n, d) and (..., m, d) to (..., n, m).
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from bqcp.quadrature.base import Measure
from bqcp.quadrature.continuous import GaussianMeasure

Trend = Callable[[Tensor, Tensor], Tensor]

_NEXT_DEGREE = 0.3  # No polynomial is taken to be the last: those two degrees higher come at this size.
# A few polynomials in the norm fit any smooth radial function where the nodes are, and none in the tails.
# Only a long series leaves enough doubt about those.
_RADIAL_DEGREE, _RADIAL_DECAY = 16, 0.45


def basic_trends(measure: Measure) -> list[Trend]:
    """The cheapest ones, which the search uses."""
    return [partial(linear, measure), partial(squared_norm, measure)]


def all_trends(measure: Measure) -> list[Trend]:
    """Every trend that is known to integrate to zero under this measure."""
    trends: list[Trend] = [*basic_trends(measure), partial(quadratic, measure)]
    if isinstance(measure, GaussianMeasure):
        trends += [partial(hermite, 3), partial(hermite, 4), radial]
    return trends


def _variances(measure: Measure, like: Tensor) -> Tensor:
    moment = measure.second_moment
    return like.new_ones(measure.dimension) if moment is None else moment.diagonal().to(like)


def linear(measure: Measure, a: Tensor, b: Tensor) -> Tensor:
    return a @ b.mT / measure.dimension


def squared_norm(measure: Measure, a: Tensor, b: Tensor) -> Tensor:
    left, right = (x.square().sum(-1, keepdim=True) - _variances(measure, x).sum() for x in (a, b))
    return left @ right.mT / (2 * measure.dimension)


def quadratic(measure: Measure, a: Tensor, b: Tensor) -> Tensor:
    """All quadratic forms."""
    d, moment = measure.dimension, measure.second_moment
    left, right = (((x if moment is None else x @ moment) * x).sum(-1, keepdim=True) for x in (a, b))
    centred = (a @ b.mT).square() - left - right.mT + (d if moment is None else moment.square().sum())
    return centred / (d * (d + 1))


def hermite(degree: int, a: Tensor, b: Tensor) -> Tensor:
    """The Hermite polynomials of one degree and of two degrees higher, from the series of Mehler's formula.

    Unlike a stationary kernel they grow in the tails, where a Gaussian has mass and few nodes.
    """
    d, inner = a.shape[-1], a @ b.mT
    norms = a.square().sum(-1, keepdim=True) + b.square().sum(-1, keepdim=True).mT
    slopes = [k * inner if k % 2 else d - k / 2 * norms for k in range(1, degree + 3)]
    series = [torch.ones_like(inner)]
    for n in range(1, degree + 3):
        term = torch.zeros_like(inner)
        for slope, earlier in zip(slopes, reversed(series), strict=False):
            term.addcmul_(slope, earlier, value=1 / n)
        series.append(term)
    own, higher = (series[n] / float(math.comb(d + n - 1, n)) for n in (degree, degree + 2))
    return own + _NEXT_DEGREE**2 * higher


def radial(a: Tensor, b: Tensor) -> Tensor:
    """Higher polynomials in the squared norm, under a Gaussian."""
    return _laguerre(a) @ _laguerre(b).mT


def _laguerre(nodes: Tensor) -> Tensor:
    """(..., d) -> (..., K), orthogonal polynomials in half the squared norm, from degree 2, ever smaller."""
    half, shape = nodes.square().sum(-1) / 2, nodes.shape[-1] / 2 - 1
    series = [torch.ones_like(half), 1 + shape - half]
    for k in range(1, _RADIAL_DEGREE):
        series.append(((2 * k + 1 + shape - half) * series[k] - (k + shape) * series[k - 1]) / (k + 1))
    degrees = torch.arange(1, _RADIAL_DEGREE + 1, dtype=half.dtype, device=half.device)
    scales = _RADIAL_DECAY ** (degrees - 2) * (1 + shape / degrees).cumprod(0).rsqrt()
    return torch.stack(series[2:], -1) * scales[1:]
