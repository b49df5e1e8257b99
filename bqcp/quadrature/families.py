"""The stationary kernels that compete to explain an integrand, each with a prior on its stretch."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from bqcp.quadrature.kernels import informative_columns
from bqcp.quadrature.laws import Box, Independent, Law
from bqcp.quadrature.stationary import RBF, Stationary, log_slope, squared_distances

SMOOTHNESS = {"rbf": RBF, "matern52": 2.5, "matern32": 1.5, "matern12": 0.5}
_PRODUCT_AXES = 8
_LENGTHSCALE_AXES = 24


def _pair_sums(weights: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Σⱼ weights[i,j]·(a[i]−a[j])·(b[i]−b[j]) for each column: (..., n, n), (n, P), (n, P) -> (..., n, P)."""
    both = a * b
    return both * weights.sum(-1, keepdim=True) - a * (weights @ b) - b * (weights @ a) + weights @ both


@dataclass(frozen=True, eq=False)
class Axes:
    """A kernel on some columns. Its parameters are the log of a shared stretch, then each column's offset."""

    smoothness: float
    columns: Tensor
    dimension: int
    product: bool = False
    log_prior: float = 0.0

    @property
    def offsets(self) -> int:
        return len(self.columns) if 1 < len(self.columns) <= _LENGTHSCALE_AXES else 0

    def prior(self) -> tuple[list[float], list[float], list[float]]:
        """The parameters' means, standard deviations and starting values."""
        shared = -math.log(1.5 * len(self.columns) ** (1 if self.product and self.smoothness < 1 else 0.5))
        centre = [shared] + [0.0] * self.offsets
        return centre, [1.2] + [0.8] * self.offsets, centre

    def kernel(self, parameters: Tensor) -> Stationary:
        stretch = parameters.new_zeros(self.dimension)
        stretch[self.columns] = (parameters[0] + parameters[1:] if self.offsets else parameters).exp()
        return Stationary(self.smoothness, stretch, self.product)

    def slopes(self, kernel: Stationary, nodes: Tensor, weights: Tensor) -> Tensor:
        """Σⱼ weights[i,j]·∂log k(i,j)/∂parameter: (..., n, n) -> (..., n, P)."""
        x = kernel.coordinates(nodes)[:, self.columns]
        if self.product:
            squared = (x.T[:, :, None] - x.T[:, None, :]).square()
            each = 2 * (weights[..., None, :, :] * (squared * log_slope(self.smoothness, squared))).sum(-1).mT
        else:
            slope = log_slope(self.smoothness, squared_distances(x, x)).fill_diagonal_(0)
            each = 2 * _pair_sums(weights * slope, x, x)
        shared = each.sum(-1, keepdim=True)
        return torch.cat([shared, each], -1) if self.offsets else shared


@dataclass(frozen=True, eq=False)
class Directions:
    """A kernel on a few linear combinations of the coordinates. Its parameters are the projection."""

    smoothness: float
    start: Tensor  # (d, r)
    log_prior: float = 0.0

    def prior(self) -> tuple[list[float], list[float], list[float]]:
        count = self.start.numel()
        return [0.0] * count, [len(self.start) ** -0.5] * count, self.start.flatten().tolist()

    def kernel(self, parameters: Tensor) -> Stationary:
        return Stationary(self.smoothness, parameters.reshape(self.start.shape))

    def slopes(self, kernel: Stationary, nodes: Tensor, weights: Tensor) -> Tensor:
        x = kernel.coordinates(nodes)
        slope = log_slope(self.smoothness, squared_distances(x, x).clamp_min(1e-18)).fill_diagonal_(0)
        return 2 * _pair_sums(
            weights * slope, nodes.repeat_interleave(x.shape[1], 1), x.repeat(1, len(self.start))
        )


Family = Axes | Directions


def _leading_directions(nodes: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Unit vectors (d,): the slope of a plane through the values, and the axis of most curvature left."""
    centred, values = nodes - nodes.mean(0), values - values.mean()
    ridge = torch.diag(nodes.new_ones(nodes.shape[1]))
    slope = torch.linalg.solve(centred.T @ centred + ridge, centred.T @ values)
    spectrum, axes = torch.linalg.eigh(centred.T * (values - centred @ slope) @ centred)
    return slope / slope.norm().clamp_min(1e-300), axes[:, spectrum.abs().argmax()]


def _among(name: str, *smoothness: float) -> tuple[float, ...]:
    return smoothness if name == "auto" else (SMOOTHNESS[name],)


def jumps(values: Tensor) -> bool:
    """Few distinct values mean steps, whose places no leave-one-out check can vouch for."""
    return len(values.unique()) <= len(values) / 4


def axis_families(law: Law, nodes: Tensor, values: Tensor, name: str) -> list[Family]:
    """The candidates for values (n,) at nodes (n, d). `name` is "auto" or a key of SMOOTHNESS."""
    d = nodes.shape[1]
    every = torch.arange(d, device=nodes.device)
    radial = _among(name, RBF, 2.5, 1.5, 0.5) if d <= 4 else _among(name, RBF, 1.5, 0.5)
    found: list[Family] = [Axes(nu, every, d) for nu in radial]
    if isinstance(law, Independent) and 1 < d <= _PRODUCT_AXES:
        found += [Axes(nu, every, d, product=True) for nu in _among(name, 1.5, 0.5) if nu != RBF]
    if d > 4 and len(columns := informative_columns(nodes, values)):
        choices = math.log(math.comb(d, len(columns)))
        found += [Axes(nu, columns, d, log_prior=-choices) for nu in _among(name, RBF, 1.5)]
    return found


def direction_families(law: Law, nodes: Tensor, values: Tensor, name: str) -> list[Family]:
    """The candidates that depend on one or two directions, if there are nodes enough to find them."""
    count, d = nodes.shape
    if d == 1 or count < 1.25 * d + 8 or jumps(values):
        return []
    slope, curve = _leading_directions(nodes, values)
    found: list[Family] = [Directions(nu, 0.7 * slope[:, None]) for nu in _among(name, RBF, 1.5)]
    found += [Directions(nu, 0.7 * curve[:, None]) for nu in _among(name, RBF)]
    if d > 3 and count >= 3 * d + 8 and not isinstance(law, Box):
        found += [Directions(nu, 0.5 * torch.stack([slope, curve], 1)) for nu in _among(name, RBF)]
    return found
