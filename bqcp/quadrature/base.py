"""A probability measure over θ: its nodes, and the integrals of kernels under it.

Inside bqcp a θ is a node, a row of whitened coordinates, which are centred and have unit variances. The
kernel mean is z(u) = ∫k(u, t)p(t)dt, and the kernel variance is Z = ∬k(s, t)p(s)p(t)ds dt.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from scipy.stats import qmc
from torch import Tensor

from bqcp.checks import name_rows, to_numpy
from bqcp.gp.kernels import StationaryKernel
from bqcp.quadrature.whitening import Whitening

Theta = np.ndarray | int  # What a function of one θ is given: a vector, or the index of a category.
FAR = 9.0  # A Gaussian has under 1e-17 of its mass this many standard deviations past its usual radius.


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
