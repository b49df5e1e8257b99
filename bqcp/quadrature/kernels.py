"""GPyTorch kernels over θ that also know their kernel mean and kernel variance under a measure.

A trend is a kernel whose functions integrate to zero: control variates, with a prior on their coefficients.
It has about unit variance and no hyperparameter. So it stays of use in the tails, and in many dimensions,
where a stationary kernel finds all nodes equally far apart.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from gpytorch.kernels import Kernel
from scipy.stats import t as student
from torch import Tensor

from bqcp.gp.kernels import RBF, ARDKernel, GaussianPrior, Hyperparameter, StationaryKernel, normal_prior
from bqcp.quadrature.base import Measure
from bqcp.quadrature.continuous import GaussianMeasure
from bqcp.quadrature.discrete import SAME_NODE

Trend = Callable[[Tensor, Tensor], Tensor]  # (..., n, d), (..., m, d) -> (..., n, m)

FEW = 8  # Up to this many coordinates, the default kernel has a lengthscale for each.
_MOST_COLUMNS = 4  # Screening keeps at most this many coordinates.
_SUPPORT = 256  # The default kernel's mean is summed over at most this many draws.
_JITTER = 1e-12  # The share of the prior variance that keeps a covariance of 64 nodes positive definite.
_NEXT_DEGREE = 0.3  # No polynomial is taken to be the last: those two degrees higher come at this size.
# A few polynomials in the norm fit any smooth radial function where the nodes are, and none in the tails.
# Only a long series leaves enough doubt about those.
_RADIAL_DEGREE, _RADIAL_DECAY = 16, 0.45


def equal(a: Tensor, b: Tensor, diag: bool = False) -> Tensor:
    """1{a = b} between rows: (..., n, d), (..., m, d) -> (..., n, m), or (..., n) for the diagonal."""
    a, b = a.detach(), b.detach()
    return ((a - b).abs().amax(-1) if diag else torch.cdist(a, b, p=math.inf)).lt(SAME_NODE).to(a)


class ThetaKernel(Kernel):
    """The white kernel 1{θ = θ′}, under which different nodes have nothing in common, as categories do."""

    def __init__(self, measure: Measure) -> None:
        super().__init__()
        self.measure = measure

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: object) -> Tensor:
        return equal(x1, x2, diag)

    def mean(self, nodes: Tensor) -> Tensor:
        """The kernel mean: (n, d) -> (n,)."""
        return self.measure.mass(nodes)

    def variance(self) -> Tensor:
        """The kernel variance, a scalar."""
        return torch.tensor(self.measure.collision_probability, dtype=torch.float64)


class SumKernel(ThetaKernel):
    """A weighted average of a stationary kernel on some `columns`, and of T fixed kernels.

    `fixed` gives the matrices (T, ..., n, m) of some trends and, last, of the white kernel. `prior` is on
    their log odds against the stationary kernel, whose integrals are taken under `support`, a measure on the
    columns. When only the white kernel has weight, the integral is the sample mean, with its usual error.
    """

    def __init__(
        self,
        measure: Measure,
        stationary: StationaryKernel | None,
        columns: Tensor,
        support: Measure,
        fixed: Callable[[Tensor, Tensor], Tensor],
        prior: GaussianPrior,
    ) -> None:
        super().__init__(measure)
        self.stationary, self.columns, self.support, self.fixed = stationary, columns, support, fixed
        self.log_odds = Hyperparameter(prior)

    @property
    def shares(self) -> Tensor:
        """(1 + T,), the weights of the stationary kernel and of the fixed ones."""
        first = -math.inf if self.stationary is None else 0.0
        return torch.nn.functional.pad(self.log_odds.value, (1, 0), value=first).softmax(0)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: object) -> Tensor:
        if diag:
            return self.forward(x1[..., None, :], x2[..., None, :])[..., 0, 0]
        shares, fixed = self.shares, self.fixed(x1, x2)
        total = (shares[1:] @ fixed.flatten(1)).view(fixed.shape[1:])
        if self.stationary is None:
            return total
        a = x1[..., self.columns]
        return total.addcmul(shares[0], self.stationary.forward(a, a if x2 is x1 else x2[..., self.columns]))

    def mean(self, nodes: Tensor, support: Measure | None = None) -> Tensor:
        mean = self.shares[-1] * super().mean(nodes)
        if self.stationary is None:
            return mean
        stationary = (support or self.support).kernel_mean(self.stationary, nodes[:, self.columns])
        return mean + self.shares[0] * stationary

    def variance(self) -> Tensor:
        variance = self.shares[-1] * super().variance()
        if self.stationary is None:
            return variance
        return variance + self.shares[0] * self.support.kernel_variance(self.stationary)


def fixed_matrices(trends: Sequence[Trend], a: Tensor, b: Tensor) -> Tensor:
    return torch.stack([*(trend(a, b) for trend in trends), equal(a, b)])


def jitter(covariance: Tensor) -> float:
    """What is added to the diagonal of a covariance (n, n) against rounding."""
    return _JITTER * float(covariance.detach().trace()) / min(len(covariance), 64)


def default_theta_kernel(measure: Measure, columns: Sequence[int] = ()) -> ThetaKernel:
    """The kernel of `Study` and `risk_curve`: an RBF, a plane, the squared norm and the white kernel.

    With more than `FEW` coordinates the RBF has only `columns`, as `informative_columns` finds them.
    """
    if not measure.is_ordered:
        return ThetaKernel(measure)
    few = measure.dimension <= FEW
    kept = torch.tensor(range(measure.dimension) if few else columns, dtype=torch.long)
    fixed = partial(fixed_matrices, [partial(linear, measure), partial(squared_norm, measure)])
    odds = normal_prior([-1.0, -2.5, -4.0] if few else [0.0, -1.0, -0.5], 1.5)
    if not len(kept):
        return SumKernel(measure, None, kept, measure, fixed, odds)
    rbf = ARDKernel(RBF, normal_prior([math.log(typical_lengthscale(len(kept)))] * len(kept), 0.75))
    return SumKernel(measure, rbf, kept, measure.marginal(kept).compress(_SUPPORT), fixed, odds)


def typical_lengthscale(dimension: int) -> float:
    """The prior median: about the distance between two nodes, which grows as the root of the dimension."""
    return 1.5 * math.sqrt(dimension)


def informative_columns(nodes: Tensor, values: Tensor) -> list[int]:
    """The few coordinates of nodes (n, d) whose line or parabola explains values (n,) beyond chance.

    This is forward selection, each step a t test at 5% with Bonferroni's correction for the 2d candidates.
    """
    # Evaluations that share a node are one piece of evidence about it.
    nodes, rows, repeats = nodes.unique(dim=0, return_inverse=True, return_counts=True)
    values = nodes.new_zeros(len(nodes)).index_add_(0, rows, values) / repeats
    count, dimension = nodes.shape
    features = torch.cat([nodes, nodes.square()], 1)
    features, residual = features - features.mean(0), values - values.mean()
    floor = 1e-20 * float(residual.square().sum())
    chosen: set[int] = set()
    for freedom in range(count - 2, 2, -1):
        if len(chosen) == _MOST_COLUMNS or residual.square().sum() <= floor:
            break
        lengths = features.norm(dim=0)
        explained = (residual @ features / lengths.clamp_min(1e-6) / residual.norm()).square()
        best = int(explained.argmax())
        critical = student.isf(0.05 / (4 * dimension), freedom) ** 2
        if explained[best] < critical / (critical + freedom):
            break
        chosen.add(best % dimension)
        unit = features[:, best] / lengths[best]
        features = features - torch.outer(unit, unit @ features)
        residual = residual - unit * (unit @ residual)
    return sorted(chosen)


def all_trends(measure: Measure) -> list[Trend]:
    """Every trend that is known to integrate to zero under this measure."""
    trends: list[Trend] = [partial(trend, measure) for trend in (linear, squared_norm, quadratic)]
    if isinstance(measure, GaussianMeasure):
        trends += [partial(hermite, 3), partial(hermite, 4), radial]
    return trends


def linear(measure: Measure, a: Tensor, b: Tensor) -> Tensor:
    return a @ b.mT / measure.dimension


def squared_norm(measure: Measure, a: Tensor, b: Tensor) -> Tensor:
    moment = measure.second_moment
    mean = measure.dimension if moment is None else moment.diagonal().to(a).sum()
    left, right = (x.square().sum(-1, keepdim=True) - mean for x in (a, b))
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
