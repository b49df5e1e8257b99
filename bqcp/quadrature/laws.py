"""Kernel means z(u) = ∫k(u,t)p(t)dt and kernel variances Z = ∬k p p, in whitened coordinates.

A law is a measure as the mathematics sees it: centred, with unit variances. Results are differentiable in the
kernel's stretch, and lie on its device.
"""

import math
from abc import ABC, abstractmethod
from functools import cached_property

import torch
from scipy.optimize import brentq
from torch import Tensor

from bqcp.quadrature.stationary import Stationary, rbf_mixture

HALF_WIDTH = math.sqrt(3)  # of the uniform law with unit variance
_FAR = 9.0  # standard deviations; a Gaussian has under 1e-17 of its mass so far past its usual radius
BLOCK = 2**18  # matrix entries held at a time in a sum over draws


class Law(ABC):
    dimension: int
    moment: Tensor | None = None  # (d, d) E[uuᵀ], or None for the identity

    @abstractmethod
    def mean(self, kernel: Stationary, nodes: Tensor) -> Tensor:
        """(n, d) -> (n,)."""

    @abstractmethod
    def variance(self, kernel: Stationary) -> Tensor:
        """A scalar."""

    @abstractmethod
    def select(self, columns: Tensor) -> "Law":
        """The marginal law of some coordinates."""

    @property
    @abstractmethod
    def radius(self) -> float:
        """The distance from the centre within which the bulk of the mass lies."""

    def near(self, nodes: Tensor) -> Tensor:
        """(n, d) -> (n,), False for a node too far from all mass to say anything of an integral."""
        return nodes.norm(dim=1) < self.radius + _FAR

    def compress(self, size: int) -> "Law":
        """Nearly the same law, on few enough points for a double sum."""
        return self

    def mass(self, nodes: Tensor) -> Tensor:
        """(n, d) -> (n,), the probability of each node, which is the kernel mean of 1{u = v}."""
        return nodes.new_zeros(len(nodes))

    def proxies(self, nodes: Tensor) -> Tensor:
        """(n, d) -> (n,), the share of the mass elsewhere that each of some distinct nodes stands for."""
        return nodes.new_full((len(nodes),), 1 / len(nodes))

    @property
    def collision(self) -> float:
        """The probability that two draws are equal, which is the kernel variance of 1{u = v}."""
        return 0.0


class Independent(Law):
    """Independent, identical coordinates, so that an RBF's integrals are products over the axes."""

    def __init__(self, dimension: int) -> None:
        self.dimension = dimension

    @abstractmethod
    def quantile(self, unit: Tensor) -> Tensor: ...

    @abstractmethod
    def cdf(self, nodes: Tensor) -> Tensor: ...

    @abstractmethod
    def axis_mean(self, precision: Tensor, nodes: Tensor) -> Tensor:
        """∫exp(−precision·(u−t)²/2)p(t)dt along one axis, elementwise."""

    @abstractmethod
    def axis_variance(self, precision: Tensor) -> Tensor: ...

    def select(self, columns: Tensor) -> Law:
        return type(self)(len(columns))

    def mean(self, kernel: Stationary, nodes: Tensor) -> Tensor:
        squares, weights = rbf_mixture(kernel.smoothness, nodes)
        precision = kernel.stretch.square() / squares[:, None, None]
        parts = nodes.split(max(1, BLOCK // precision.numel()))
        return torch.cat([_combine(kernel, weights, self.axis_mean(precision, part)) for part in parts])

    def variance(self, kernel: Stationary) -> Tensor:
        squares, weights = rbf_mixture(kernel.smoothness, kernel.stretch)
        return _combine(kernel, weights, self.axis_variance(kernel.stretch.square() / squares[:, None]))


def _combine(kernel: Stationary, weights: Tensor, factors: Tensor) -> Tensor:
    """(G,) weights of RBFs and (G, ..., d) integrals by axis -> (...)."""
    if kernel.product:
        return torch.tensordot(weights, factors, 1).prod(-1)
    return torch.tensordot(weights, factors.prod(-1), 1)


class Normal(Independent):
    @property
    def radius(self) -> float:
        return math.sqrt(self.dimension)

    def quantile(self, unit: Tensor) -> Tensor:
        return torch.special.ndtri(unit)

    def cdf(self, nodes: Tensor) -> Tensor:
        return torch.special.ndtr(nodes)

    def axis_mean(self, precision: Tensor, nodes: Tensor) -> Tensor:
        return torch.exp(-0.5 * nodes.square() * (precision / (1 + precision))) * torch.rsqrt(1 + precision)

    def axis_variance(self, precision: Tensor) -> Tensor:
        return torch.rsqrt(1 + 2 * precision)

    def mean(self, kernel: Stationary, nodes: Tensor) -> Tensor:
        if kernel.stretch.ndim == 1:
            return super().mean(kernel, nodes)
        axes, stretch, _ = torch.linalg.svd(kernel.stretch, full_matrices=False)  # The law has no axes.
        return super().mean(Stationary(kernel.smoothness, stretch), nodes @ axes)

    def variance(self, kernel: Stationary) -> Tensor:
        if kernel.stretch.ndim == 2:
            kernel = Stationary(kernel.smoothness, torch.linalg.svdvals(kernel.stretch))
        return super().variance(kernel)


class Box(Independent):
    @property
    def radius(self) -> float:
        return HALF_WIDTH * math.sqrt(self.dimension)

    def quantile(self, unit: Tensor) -> Tensor:
        return HALF_WIDTH * (2 * unit - 1)

    def cdf(self, nodes: Tensor) -> Tensor:
        return (0.5 + nodes / (2 * HALF_WIDTH)).clamp(0, 1)

    def axis_mean(self, precision: Tensor, nodes: Tensor) -> Tensor:
        rate = torch.sqrt(precision.clamp_min(1e-100) / 2)
        inside = torch.erf(rate * (HALF_WIDTH - nodes)) + torch.erf(rate * (HALF_WIDTH + nodes))
        return inside * math.sqrt(math.pi) / (4 * HALF_WIDTH * rate)

    def axis_variance(self, precision: Tensor) -> Tensor:
        span = 2 * HALF_WIDTH * torch.sqrt(precision.clamp_min(1e-100) / 2)
        return math.sqrt(math.pi) * torch.erf(span) / span + torch.expm1(-span.square()) / span.square()

    def mean(self, kernel: Stationary, nodes: Tensor) -> Tensor:
        if kernel.stretch.ndim == 1:
            return super().mean(kernel, nodes)
        return _along(kernel.stretch).mean(
            Stationary(kernel.smoothness, nodes.new_ones(1)), nodes @ kernel.stretch
        )

    def variance(self, kernel: Stationary) -> Tensor:
        if kernel.stretch.ndim == 1:
            return super().variance(kernel)
        return _along(kernel.stretch).variance(Stationary(kernel.smoothness, kernel.stretch.new_ones(1)))


def _along(direction: Tensor) -> "Discrete":
    """The law of the box's projection on one direction (d, 1), as weights on a grid.

    They are the inverse transform of its characteristic function, a product of sincs. The filter stops
    ringing, and leaves every moment below the twelfth as it is.
    """
    count, reach = 256, HALF_WIDTH * direction[:, 0].abs()
    step = 2.6 * float(torch.minimum(reach.sum(), 4 * reach.norm()).clamp_min(1e-100)) / count
    index = torch.arange(count, dtype=direction.dtype, device=direction.device)
    share = 2 * index[: count // 2 + 1] / count  # of the highest frequency
    transform = torch.sinc(share[:, None] * reach / step).prod(1) * torch.exp(-36 * share**12)
    return Discrete((step * (index - count // 2))[:, None], torch.fft.irfft(transform).roll(count // 2))


class Mixture(Law):
    """Gaussians with weights (J,), means (J, d) and covariances (J, d, d). Radial kernels only."""

    def __init__(self, weights: Tensor, means: Tensor, covs: Tensor) -> None:
        self.weights, self.means, self.covs = weights, means, covs
        self.dimension = means.shape[1]
        self.moment = torch.tensordot(weights, covs, 1) + means.T * weights @ means

    @property
    def radius(self) -> float:
        """A rare component can be far wider than the whole, so its own tails count as bulk."""
        spreads = self.covs.diagonal(dim1=1, dim2=2).sum(1).sqrt()
        return float((self.means.norm(dim=1) + _FAR * spreads)[self.weights > 0].max())

    def select(self, columns: Tensor) -> Law:
        columns = columns.to(self.means.device)
        weights = self.weights.clone()  # Autograd refuses a tensor that was made in inference mode.
        return Mixture(weights, self.means[:, columns], self.covs[:, columns][:, :, columns])

    def mean(self, kernel: Stationary, nodes: Tensor) -> Tensor:
        weights, means, covs = self._stretched(kernel)
        return weights @ _smoothed(kernel.smoothness, kernel.coordinates(nodes) - means[:, None], covs)

    def variance(self, kernel: Stationary) -> Tensor:
        weights, means, covs = self._stretched(kernel)
        pairs = [
            _smoothed(kernel.smoothness, (means - mean)[:, None], covs + cov)[:, 0]
            for mean, cov in zip(means, covs, strict=True)
        ]
        return weights @ torch.stack(pairs) @ weights

    def _stretched(self, kernel: Stationary) -> tuple[Tensor, Tensor, Tensor]:
        weights, means, covs = (part.to(kernel.stretch) for part in (self.weights, self.means, self.covs))
        return weights, kernel.coordinates(means), kernel.coordinates(kernel.coordinates(covs).mT)


def _smoothed(smoothness: float, gaps: Tensor, covs: Tensor) -> Tensor:
    """E k(gap + ε) for ε ~ N(0, cov): (J, n, r), (J, r, r) -> (J, n)."""
    squares, weights = rbf_mixture(smoothness, gaps)
    if len(squares) == 1:  # Unlike eigenvectors, a Cholesky factor has a gradient at equal eigenvalues.
        root = torch.linalg.cholesky(covs + torch.diag(covs.new_ones(covs.shape[-1])))
        distance = torch.linalg.solve_triangular(root, gaps.mT, upper=False).square().sum(-2)
        return torch.exp(-0.5 * distance) / root.diagonal(dim1=-2, dim2=-1).prod(-1, keepdim=True)
    spectrum, axes = torch.linalg.eigh(covs)
    spread = spectrum.clamp_min(0)[:, :, None] + squares
    logs = (gaps @ axes).square() @ spread.reciprocal() + (spread / squares).log().sum(1, keepdim=True)
    # The mixture's missing weight is on RBFs so narrow that they only see a component that is one point.
    return torch.exp(-0.5 * logs) @ weights + (1 - weights.sum()) * torch.exp(-0.5 * logs[..., 0])


class Discrete(Law):
    """Distinct points (S, d) with weights (S,). Both integrals are finite sums, for any kernel."""

    def __init__(self, points: Tensor, weights: Tensor) -> None:
        self.points, self.weights = points, weights
        self.dimension = points.shape[1]

    @cached_property
    def moment(self) -> Tensor:  # type: ignore[override]
        return sum(points.T * weights @ points for points, weights in self.blocks(self.dimension))

    @cached_property
    def radius(self) -> float:
        return float(self.points.norm(dim=1).max())

    @cached_property
    def collision(self) -> float:
        return float(self.weights.square().sum())

    def blocks(self, width: int) -> zip:
        """Points and their weights, few enough at a time for a matrix with `width` columns."""
        rows = max(256, BLOCK // max(1, width))
        return zip(self.points.split(rows), self.weights.split(rows), strict=True)

    def mean(self, kernel: Stationary, nodes: Tensor) -> Tensor:
        return sum(kernel(nodes, p.to(nodes)) @ w.to(nodes) for p, w in self.blocks(len(nodes)))

    def variance(self, kernel: Stationary) -> Tensor:
        return self.mean(kernel, self.points.to(kernel.stretch)) @ self.weights.to(kernel.stretch)

    def select(self, columns: Tensor) -> Law:
        return Discrete(self.points[:, columns.to(self.points.device)], self.weights.clone())

    def mass(self, nodes: Tensor) -> Tensor:
        rows = self.find(nodes)
        found = (self.points[rows].to(nodes) - nodes).abs().amax(-1) < 1e-9
        return self.weights[rows].to(nodes) * found

    def proxies(self, nodes: Tensor) -> Tensor:
        """A sample without repeats uses up the heavy points, so what is left resembles its light ones.

        A point of weight w is in it with the probability π that an interval of length w is hit, when there
        are strata enough for those to sum to the sample's size. As in Horvitz and Thompson's estimator, it
        stands for w(1 − π)/π more.
        """
        if len(nodes) >= len(self.points) or self.weights.min() == self.weights.max():
            return super().proxies(nodes)

        def excess(log_strata: float) -> float:
            return float(_hit(math.exp(log_strata) * self.weights).sum()) - len(nodes)

        strata = math.exp(brentq(excess, -1, 700, xtol=1e-6) if excess(700) > 0 else 700)
        lengths = (strata * self.mass(nodes)).clamp(1e-12, 1.999)
        shares = lengths * (1 / _hit(lengths) - 1)
        return shares / shares.sum()

    def find(self, nodes: Tensor) -> Tensor:
        """(n, d) -> (n,), the row of each node, if it is one of the points."""
        keys, order = self._sorted_keys
        wanted = _key(nodes.detach().to(keys))
        above = torch.searchsorted(keys, wanted).clamp_max(len(keys) - 1)
        below = (above - 1).clamp_min(0)
        return order[torch.where(keys[above] - wanted < wanted - keys[below], above, below)]

    def stratified(self, unit: Tensor) -> Tensor:
        """The rows at some quantiles (n,) of a curve that passes through neighbouring points in turn."""
        order, cumulative = self._curve
        return order[torch.searchsorted(cumulative, unit.to(cumulative)).clamp_max(len(order) - 1)]

    def compress(self, size: int) -> "Discrete":
        """A stratified sample, with the nearest weights that keep the means and, room allowing, variances."""
        if len(self.points) <= size:
            return self
        unit = (torch.arange(size, device=self.points.device, dtype=torch.float64) + 0.5) / size
        rows, counts = self.stratified(unit).unique(return_counts=True)
        points, weights = self.points[rows], counts.to(unit) / size
        kept = min(self.dimension, len(rows) // 8)

        def moments(block: Tensor) -> Tensor:
            return torch.cat([torch.ones_like(block[:, :1]), block[:, :kept], block[:, :kept].square()], 1)

        exact = sum(w @ moments(p) for p, w in self.blocks(self.dimension))
        table = moments(points)
        shift = torch.linalg.pinv(table.T * weights @ table, hermitian=True) @ (exact - weights @ table)
        return Discrete(points, weights * (1 + table @ shift))

    @cached_property
    def _sorted_keys(self) -> tuple[Tensor, Tensor]:
        return tuple(_key(self.points).sort())

    @cached_property
    def _curve(self) -> tuple[Tensor, Tensor]:
        """The points in Morton order of their ranks, and their cumulative weights."""
        count, axes = len(self.points), min(self.dimension, 20)
        bits = 40 // axes
        ranks = self.points[:, :axes].argsort(dim=0, stable=True).argsort(dim=0) * 2**bits // count
        code = torch.zeros_like(ranks[:, 0])
        for bit in reversed(range(bits)):
            for axis in range(axes):
                code = 2 * code + ((ranks[:, axis] >> bit) & 1)
        order = code.argsort(stable=True)
        return order, self.weights[order].cumsum(0)


def _hit(lengths: Tensor) -> Tensor:
    """The chance that an interval at a random place holds a point, if each unit cell has one at random."""
    return torch.where(lengths < 1, lengths - lengths**3 / 6, 1 - (2 - lengths).clamp(0, 1) ** 3 / 6)


def _key(points: Tensor) -> Tensor:
    """A projection with no rational relation between its entries, so that it tells points apart."""
    return points @ torch.arange(1, points.shape[1] + 1, dtype=points.dtype, device=points.device).sin()
