"""GPyTorch kernels over θ that also know their kernel mean and kernel variance under a measure."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from gpytorch.kernels import Kernel
from scipy.stats import t as student
from torch import Tensor

from bqcp.gp.kernels import (
    RBF,
    ARDKernel,
    GaussianPrior,
    Hyperparameter,
    RowDerivatives,
    StationaryKernel,
    normal_prior,
)
from bqcp.quadrature.base import Measure
from bqcp.quadrature.continuous import GaussianMeasure
from bqcp.quadrature.discrete import SAME_NODE, DiscreteMeasure

# Kernels whose functions integrate to zero: control variates, with a prior on their coefficients.
#
# Each has about unit variance and no hyperparameter of its own. So it stays of use in many dimensions, where
# a stationary kernel finds all nodes equally far apart. Each maps (..., n, d) and (..., m, d) to (..., n, m).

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


FEW = 8  # Up to this many coordinates, the default kernel has a lengthscale for each.
_MOST_COLUMNS = 4  # Screening keeps at most this many coordinates.
_SUPPORT = 256  # The default kernel's mean is summed over at most this many draws.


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


class FixedKernels:
    """Some trends and, last, the white kernel: T kernels that have no hyperparameters.

    The trends integrate to zero, unless they are summed over `support`, a compressed copy of the measure.
    """

    def __init__(self, measure: Measure, trends: Sequence[Trend], support: Measure | None = None) -> None:
        self.measure, self.trends = measure, trends
        self.support = support if isinstance(support, DiscreteMeasure) and support is not measure else None

    def matrices(self, a: Tensor, b: Tensor) -> Tensor:
        """(..., n, d), (..., m, d) -> (T, ..., n, m)."""
        return torch.stack([*(trend(a, b) for trend in self.trends), equal(a, b)])

    def means(self, nodes: Tensor) -> Tensor:
        """(n, d) -> (T, n)."""
        means = nodes.new_zeros(len(self.trends) + 1, len(nodes))
        means[-1] = self.measure.mass(nodes)
        for points, weights in self.support.blocks(len(nodes)) if self.support else ():
            means[:-1] += torch.stack([trend(nodes, points) @ weights for trend in self.trends])
        return means

    def variances(self) -> Tensor:
        """(T,)."""
        variances = torch.zeros(len(self.trends) + 1, dtype=torch.float64)
        if self.support:
            variances += self.means(self.support.points) @ self.support.weights
        variances[-1] = self.measure.collision_probability
        return variances


class SumKernel(ThetaKernel):
    """A weighted average of a stationary kernel on some `columns`, trends and the white kernel.

    `prior` is on the log odds (T,) of the fixed kernels against the stationary one, whose integrals are
    taken under `support`, a measure on the columns. When only the white kernel has weight, the integral is
    estimated by the sample mean, with its usual error.
    """

    def __init__(
        self,
        stationary: StationaryKernel | None,
        columns: Tensor,
        support: Measure,
        fixed: FixedKernels,
        prior: GaussianPrior,
    ) -> None:
        super().__init__(fixed.measure)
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
        shares, fixed = self.shares, self.fixed.matrices(x1, x2)
        total = (shares[1:] @ fixed.flatten(1)).view(fixed.shape[1:])
        if self.stationary is None:
            return total
        a = x1[..., self.columns]
        return total.addcmul(shares[0], self.stationary.forward(a, a if x2 is x1 else x2[..., self.columns]))

    def mean(self, nodes: Tensor) -> Tensor:
        shares = self.shares
        mean = shares[1:] @ self.fixed.means(nodes)
        if self.stationary is None:
            return mean
        return mean + shares[0] * self.support.kernel_mean(self.stationary, nodes[:, self.columns])

    def variance(self) -> Tensor:
        shares = self.shares
        variance = shares[1:] @ self.fixed.variances().to(shares)
        if self.stationary is None:
            return variance
        return variance + shares[0] * self.support.kernel_variance(self.stationary)

    def exact_mean(self, nodes: Tensor) -> Tensor:
        """As `mean`, but summed over all of the measure's draws, not over a compressed copy."""
        assert self.stationary is not None
        measure, shares = self.measure, self.shares
        marginal = measure if len(self.columns) == measure.dimension else measure.marginal(self.columns)
        stationary = marginal.kernel_mean(self.stationary, nodes[:, self.columns])
        return shares[0] * stationary + shares[-1] * measure.mass(nodes)

    def linearize(self, nodes: Tensor) -> tuple[Tensor, RowDerivatives]:
        """The matrix (n, n) at nodes (n, d), and its derivatives."""
        assert self.stationary is not None
        shares, fixed = self.shares, self.fixed.matrices(nodes, nodes)
        own, others = float(shares[0]), shares[1:]
        stationary, stationary_derivatives = self.stationary.linearize(
            nodes if len(self.columns) == nodes.shape[1] else nodes[:, self.columns]
        )
        matrix = (others @ fixed.flatten(1)).view_as(stationary).add_(stationary, alpha=own)

        def derivatives(weights: Tensor) -> Tensor:
            by_kernel = torch.bmm(weights.transpose(0, 1), fixed.permute(1, 2, 0)).transpose(0, 1)
            by_odds = (by_kernel - (weights * matrix).sum(-1, keepdim=True)) * others
            return torch.cat([own * stationary_derivatives(weights), by_odds], -1)

        return matrix, derivatives


def default_theta_kernel(measure: Measure, columns: Sequence[int] = ()) -> ThetaKernel:
    """The kernel of `Study` and `risk_curve`: an RBF, a plane, the squared norm and the white kernel.

    With more than `FEW` coordinates the RBF has only `columns`, as `informative_columns` finds them.
    """
    if not measure.is_ordered:
        return ThetaKernel(measure)
    few = measure.dimension <= FEW
    kept = torch.tensor(range(measure.dimension) if few else columns, dtype=torch.long)
    fixed = FixedKernels(measure, basic_trends(measure))
    odds = normal_prior([-1.0, -2.5, -4.0] if few else [0.0, -1.0, -0.5], 1.5)
    if not len(kept):
        return SumKernel(None, kept, measure, fixed, odds)
    rbf = ARDKernel(RBF, normal_prior([math.log(typical_lengthscale(len(kept)))] * len(kept), 0.75))
    return SumKernel(rbf, kept, measure.marginal(kept).compress(_SUPPORT), fixed, odds)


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
