"""Measures on finitely many points, under which kernel means are sums."""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from scipy.optimize import brentq
from torch import Tensor

from bqcp.checks import name_rows, to_numpy
from bqcp.gp.kernels import StationaryKernel, row_blocks
from bqcp.quadrature.base import Measure, Whitening, sobol

SAME_NODE = 1e-9  # Nodes that are closer than this in every coordinate count as one.


class DiscreteMeasure(Measure):
    """Distinct nodes `points` (S, d) with probabilities `weights` (S,)."""

    count: int

    def __init__(self, points: Tensor, weights: Tensor, whitening: Whitening | None = None) -> None:
        super().__init__(points.shape[1], whitening)
        self.points, self.weights, self.count = points, weights, len(points)

    @cached_property
    def second_moment(self) -> Tensor:  # type: ignore[override]
        total = self.points.new_zeros(self.dimension, self.dimension)
        for points, weights in self.blocks(self.dimension):
            total.addmm_(points.T * weights, points)
        return total

    @cached_property
    def radius(self) -> float:
        return float(self.points.norm(dim=1).max())

    @cached_property
    def collision_probability(self) -> float:
        return float(self.weights.square().sum())

    def blocks(self, width: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Points and their weights, few enough at a time for a matrix with `width` columns."""
        return zip(row_blocks(self.points, width), row_blocks(self.weights, width), strict=True)

    def nodes(self, count: int, seed: int) -> Tensor:
        """Stratified weighted draws, without repeats until every point has had its turn."""
        drawn = to_numpy(self._stratified(sobol(8_192, 1, seed)[:, 0]))
        weights = to_numpy(self.weights)
        with np.errstate(over="ignore"):
            rest = np.argsort(np.random.default_rng(seed).exponential(size=len(weights)) / weights)
        queue = np.concatenate([drawn, rest])
        rows = queue[np.sort(np.unique(queue, return_index=True)[1])]
        return self.points[torch.from_numpy(np.resize(rows, count))].cpu()

    def kernel_mean(self, kernel: StationaryKernel, nodes: Tensor) -> Tensor:
        sums = [kernel.forward(nodes, p.to(nodes)) @ w.to(nodes) for p, w in self.blocks(len(nodes))]
        return torch.stack(sums).sum(0)

    def kernel_variance(self, kernel: StationaryKernel) -> Tensor:
        return self.kernel_mean(kernel, self.points.to(kernel.scaling)) @ self.weights.to(kernel.scaling)

    def marginal(self, columns: Tensor) -> Measure:
        return DiscreteMeasure(self.points[:, columns.to(self.points.device)], self.weights.clone())

    def mass(self, nodes: Tensor) -> Tensor:
        rows = self.find(nodes)
        found = (self.points[rows].to(nodes) - nodes).abs().amax(-1) < SAME_NODE
        return self.weights[rows].to(nodes) * found

    def relative_log_density(self, nodes: Tensor) -> Tensor:
        return self.mass(nodes).clamp_min(float(self.weights.min())).log()

    def unseen_shares(self, nodes: Tensor) -> Tensor:
        """A sample without repeats uses up the heavy points, so what is left resembles its light ones.

        A point of weight w is in it with the probability π that an interval of length w is hit, when there
        are strata enough for those to sum to the sample's size. As in Horvitz and Thompson's estimator, it
        stands for w(1 − π)/π more.
        """
        if len(nodes) >= self.count or self.weights.min() == self.weights.max():
            return super().unseen_shares(nodes)

        def excess(log_strata: float) -> float:
            return float(_hit_probability(math.exp(log_strata) * self.weights).sum()) - len(nodes)

        strata = math.exp(brentq(excess, -1, 700, xtol=1e-6) if excess(700) > 0 else 700)
        lengths = (strata * self.mass(nodes)).clamp(1e-12, 1.999)
        shares = lengths * (1 / _hit_probability(lengths) - 1)
        return shares / shares.sum()

    def find(self, nodes: Tensor) -> Tensor:
        """(n, d) -> (n,), the row of each node, if it is one of the points."""
        keys, order = self._sorted_keys
        wanted = _key(nodes.detach().to(keys))
        above = torch.searchsorted(keys, wanted).clamp_max(len(keys) - 1)
        below = (above - 1).clamp_min(0)
        return order[torch.where(keys[above] - wanted < wanted - keys[below], above, below)]

    def compress(self, size: int) -> "DiscreteMeasure":
        """A stratified sample, with the nearest weights that keep the means and, room allowing, variances."""
        if self.count <= size:
            return self
        unit = (torch.arange(size, device=self.points.device, dtype=torch.float64) + 0.5) / size
        rows, counts = self._stratified(unit).unique(return_counts=True)
        points, weights = self.points[rows], counts.to(unit) / size
        kept = min(self.dimension, len(rows) // 8)

        def moments(block: Tensor) -> Tensor:
            return torch.cat([torch.ones_like(block[:, :1]), block[:, :kept], block[:, :kept].square()], 1)

        exact = sum(w @ moments(p) for p, w in self.blocks(self.dimension))
        table = moments(points)
        shift = torch.linalg.pinv(table.T * weights @ table, hermitian=True) @ (exact - weights @ table)
        return DiscreteMeasure(points, weights * (1 + table @ shift))

    def _stratified(self, unit: Tensor) -> Tensor:
        """The rows at some quantiles (n,) of a curve that passes through neighbouring points in turn."""
        order, cumulative = self._curve
        return order[torch.searchsorted(cumulative, unit.to(cumulative)).clamp_max(len(order) - 1)]

    @cached_property
    def _sorted_keys(self) -> tuple[Tensor, Tensor]:
        keys, order = _key(self.points).sort()
        return keys, order

    @cached_property
    def _curve(self) -> tuple[Tensor, Tensor]:
        """The points in Morton order of their ranks, and their cumulative weights."""
        axes = min(self.dimension, 20)
        bits = 40 // axes
        ranks = self.points[:, :axes].argsort(dim=0, stable=True).argsort(dim=0) * 2**bits // self.count
        code = torch.zeros_like(ranks[:, 0])
        for bit in reversed(range(bits)):
            for axis in range(axes):
                code = 2 * code + ((ranks[:, axis] >> bit) & 1)
        order = code.argsort(stable=True)
        return order, self.weights[order].cumsum(0)


class EmpiricalMeasure(DiscreteMeasure):
    """Distinct `draws` (S, D) of θ. A node gives back its draw exactly, free of the whitening's rounding."""

    def __init__(self, draws: Tensor, weights: Tensor) -> None:
        whitening = Whitening.of_draws(draws, weights)
        points = torch.cat([whitening.nodes(block) for block in draws.split(4_096)])
        super().__init__(points, weights, whitening)
        self.draws = draws

    def thetas(self, nodes: Tensor) -> Tensor:
        return self.draws[self.find(nodes)]

    def nodes_at(self, thetas: Tensor) -> Tensor:
        nodes = super().nodes_at(thetas)
        rows = self.find(nodes)
        return torch.where((self.draws[rows] == thetas).all(1, keepdim=True), self.points[rows], nodes)


class CategoricalMeasure(DiscreteMeasure):
    """Categories with `probabilities` (n,). A node (1,) holds a category's index."""

    is_ordered = False

    def __init__(self, probabilities: Tensor) -> None:
        identity = Whitening(probabilities.new_zeros(1), probabilities.new_ones(1))
        super().__init__(probabilities.nonzero().double(), probabilities[probabilities > 0], identity)
        self._categories = len(probabilities)

    def thetas(self, nodes: Tensor) -> Tensor:
        """(n, 1) -> (n,) integers."""
        return nodes[:, 0].to(self.weights).round().long()

    def nodes_at(self, thetas: Tensor) -> Tensor:
        last = self._categories - 1
        bad = to_numpy((thetas != thetas.round()) | (thetas < 0) | (thetas > last))[:, 0]
        if bad.any():
            raise ValueError(f"nodes must be whole numbers from 0 to {last}; see {name_rows(bad)}")
        return thetas


def _hit_probability(lengths: Tensor) -> Tensor:
    """The chance that an interval at a random place holds a point, if each unit cell has one at random."""
    return torch.where(lengths < 1, lengths - lengths**3 / 6, 1 - (2 - lengths).clamp(0, 1) ** 3 / 6)


def _key(points: Tensor) -> Tensor:
    """A projection with no rational relation between its entries, so that it tells points apart."""
    return points @ torch.arange(1, points.shape[1] + 1, dtype=points.dtype, device=points.device).sin()
