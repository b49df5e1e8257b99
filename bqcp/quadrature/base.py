"""A probability measure over θ: its nodes, and the integrals of kernels under it.

Inside bqcp a θ is a node, a row of whitened coordinates, which are centred and have unit variances. The
kernel mean is z(u) = ∫k(u, t)p(t)dt, and the kernel variance is Z = ∬k(s, t)p(s)p(t)ds dt.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.stats import qmc
from torch import Tensor

from bqcp.checks import name_rows, to_numpy
from bqcp.gp.kernels import StationaryKernel

Theta = np.ndarray | int  # What a function of one θ is given: a vector, or the index of a category.
FAR = 9.0  # A Gaussian has under 1e-17 of its mass this many standard deviations past its usual radius.
_DRAWS_PER_COORDINATE = 10  # Fewer effective draws than this cannot give correlations.


@dataclass(frozen=True, eq=False)
class Whitening:
    """The map from nodes to θ = centre + scale · (node @ root), in the coordinates that vary."""

    centre: Tensor  # (D,)
    scale: Tensor  # (D,) zero where θ is constant
    root: Tensor | None = None  # (d, live) a root of the correlation; None for the identity
    inverse: Tensor | None = None  # (live, d)

    @classmethod
    def of(cls, centre: Tensor, cov: Tensor) -> "Whitening":
        """The rank is judged on the correlation, so that parameters of any scale can stand side by side."""
        scale = cov.diagonal().clamp_min(0).sqrt()
        live = scale > 0
        correlation = cov[live][:, live] / scale[live] / scale[live, None]
        if correlation.count_nonzero() == len(correlation):
            return cls(centre, scale)
        spectrum, axes = torch.linalg.eigh(correlation)
        kept = spectrum > 1e-14 * len(spectrum)
        spread, axes = spectrum[kept].sqrt(), axes[:, kept]
        if kept.all():  # The symmetric root is unique, and keeps each axis nearest to its own parameter.
            return cls(centre, scale, axes * spread @ axes.T, axes / spread @ axes.T)
        # Libraries differ in an eigenvector's sign, and a stored node must mean one θ on every machine.
        generic = torch.arange(1, len(axes) + 1, dtype=axes.dtype, device=axes.device).sin()
        axes = torch.where(generic @ axes < 0, -axes, axes)
        return cls(centre, scale, (axes * spread).T.flip(0), (axes / spread).flip(1))

    @classmethod
    def of_draws(cls, draws: Tensor, weights: Tensor) -> "Whitening":
        """From draws (S, D) and their probabilities (S,). A few draws are only centred and scaled."""
        centre = draws[0] + weights @ (draws - draws[0])
        offsets = (draws - centre).mul_(weights.sqrt()[:, None])
        if 1 / weights.square().sum() < _DRAWS_PER_COORDINATE * len(centre):
            return cls(centre, torch.linalg.vector_norm(offsets, dim=0))
        cov = offsets.T @ offsets
        return cls.of(centre, cov + 1e-6 * torch.diag(cov.diagonal()))

    @property
    def dimension(self) -> int:
        """At least 1: a measure on one point has one coordinate, with no effect."""
        return max(1, int(self.scale.count_nonzero())) if self.root is None else len(self.root)

    def thetas(self, nodes: Tensor) -> Tensor:
        """(n, d) -> (n, D)."""
        live = self.scale > 0
        thetas = self.centre.repeat(len(nodes), 1)
        thetas[:, live] += self.scale[live] * (nodes if self.root is None else nodes @ self.root)
        return thetas

    def nodes(self, thetas: Tensor) -> Tensor:
        """(n, D) -> (n, d)."""
        return self.directions(thetas - self.centre)

    def directions(self, offsets: Tensor) -> Tensor:
        """The linear part of `nodes`: (..., D) -> (..., d)."""
        live = self.scale > 0
        if not live.any():
            return torch.zeros_like(offsets[..., :1])
        standard = offsets[..., live].div_(self.scale[live])
        return standard if self.inverse is None else standard @ self.inverse


def sobol(count: int, dimension: int, seed: int) -> Tensor:
    """(count, dimension) scrambled Sobol points, strictly inside the unit cube, on the CPU."""
    points = qmc.Sobol(dimension, rng=seed).random_base2(max(count - 1, 0).bit_length())
    return torch.from_numpy(points[:count] + 2.0**-31)


class Measure(ABC):
    """What quadrature and the search need of a measure. `measures.as_measure` makes one of a user's object.

    Kernel means and variances are differentiable in the kernel's hyperparameters. A measure that is derived
    from another, such as a marginal, has no `whitening` and only integrates.
    """

    whitening: Whitening
    count: int | None = None  # The number of distinct points, if the measure is discrete.
    second_moment: Tensor | None = None  # E[uuᵀ] (d, d), or None for the identity.
    is_ordered = True  # False for categories, whose nodes are labels and have no neighbours.
    uses_tensors = False  # Whether the user built it from tensors, and so expects tensors back.

    def __init__(self, dimension: int, whitening: Whitening | None = None) -> None:
        self.dimension = dimension  # Nodes are shorter than θ if the measure is singular.
        if whitening is not None:
            self.whitening = whitening

    @abstractmethod
    def nodes(self, count: int, seed: int) -> Tensor:
        """(count, d) low-discrepancy nodes on the CPU. A longer sequence starts with a shorter one."""

    @abstractmethod
    def kernel_mean(self, kernel: StationaryKernel, nodes: Tensor) -> Tensor:
        """(n, d) -> (n,)."""

    @abstractmethod
    def kernel_variance(self, kernel: StationaryKernel) -> Tensor:
        """A scalar."""

    @abstractmethod
    def marginal(self, columns: Tensor) -> "Measure":
        """The measure of some of the coordinates."""

    @property
    @abstractmethod
    def radius(self) -> float:
        """The distance from the centre within which the bulk of the mass lies."""

    def thetas(self, nodes: Tensor) -> Tensor:
        """(n, d) -> (n, D), on the measure's device."""
        return self.whitening.thetas(nodes.to(self.whitening.centre))

    def theta(self, node: Tensor | np.ndarray | Sequence[float]) -> Theta:
        """What a function of one θ is given at a node (d,)."""
        nodes = torch.as_tensor(node, dtype=torch.float64, device="cpu").reshape(1, -1)
        theta = to_numpy(self.thetas(nodes)[0])
        return theta if self.is_ordered else int(theta)

    def nodes_at(self, thetas: Tensor) -> Tensor:
        """(n, D) -> (n, d). A θ that no node stands for is refused."""
        nodes, scale = self.whitening.nodes(thetas), self.whitening.scale
        slack = 1e-4 * scale + thetas.abs() * torch.where(scale == 0, 1e-6, 1e-14)
        off = ((self.whitening.thetas(nodes) - thetas).abs() > slack).any(1)
        if off.any():
            raise ValueError(f"nodes in {name_rows(to_numpy(off))} lie off the span of this singular measure")
        return nodes

    def is_near(self, nodes: Tensor) -> Tensor:
        """(n, d) -> (n,), False for a node too far from all mass to say anything about an integral."""
        return nodes.norm(dim=1) < self.radius + FAR

    def constrain(self, points: Tensor) -> Tensor:
        """(n, d) -> (n, d), the nodes that stand for points of all space. Only a box needs to move them."""
        return points

    def clip(self, nodes: Tensor) -> Tensor:
        """(n, d) -> (n, d), the nearest nodes that a continuous measure can give."""
        return nodes

    def log_density(self, points: Tensor) -> Tensor:
        """(n, d) -> (n,), that of the points before `constrain`: by default a standard normal's."""
        return -0.5 * (points.square().sum(1) + self.dimension * math.log(2 * math.pi))

    def relative_log_density(self, nodes: Tensor) -> Tensor:
        """(n, d) -> (n,), that of nodes, up to a constant. It only guides the choice of nodes."""
        return self.log_density(nodes)

    def compress(self, size: int) -> "Measure":
        """Nearly the same measure, on few enough points for a double sum."""
        return self

    def mass(self, nodes: Tensor) -> Tensor:
        """(n, d) -> (n,), the probability of each node, which is the kernel mean of 1{u = v}."""
        return nodes.new_zeros(len(nodes))

    @property
    def collision_probability(self) -> float:
        """The probability that two draws are equal, which is the kernel variance of 1{u = v}."""
        return 0.0

    def unseen_shares(self, nodes: Tensor) -> Tensor:
        """(n, d) -> (n,), the share of the mass elsewhere that each of some distinct nodes stands for."""
        return nodes.new_full((len(nodes),), 1 / len(nodes))
