"""RBF and Matérn kernels, and each Matérn as a mixture of RBFs, which is what gives it kernel means."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

RBF = math.inf


def profile(smoothness: float, squared: Tensor) -> Tensor:
    """The unit kernel at squared distances. `smoothness` is 0.5, 1.5, 2.5 or RBF."""
    if smoothness == RBF:
        return torch.exp(-0.5 * squared.clamp_max(200))  # The clamps keep clear of slow subnormal numbers.
    r = torch.sqrt(2 * smoothness * squared.clamp(1e-36, 2_000))
    if smoothness == 0.5:
        return torch.exp(-r)
    return torch.exp(-r) * (1 + r if smoothness == 1.5 else 1 + r * (1 + r / 3))


def log_slope(smoothness: float, squared: Tensor) -> Tensor:
    """The derivative of the log of `profile` by the squared distance."""
    if smoothness == RBF:
        return torch.full_like(squared, -0.5)
    r = torch.sqrt(2 * smoothness * squared.clamp_min(1e-36))
    if smoothness == 0.5:
        return -0.5 / r
    return -1.5 / (1 + r) if smoothness == 1.5 else -2.5 * (1 + r) / (3 + r * (3 + r))


def rbf_mixture(smoothness: float, like: Tensor) -> tuple[Tensor, Tensor]:
    """Squared lengthscales g and weights w, each (G,), such that k(r) = Σ w·exp(−r²/2g).

    A Matérn of smoothness ν has g ~ Gamma(ν, rate ν). The trapezoid rule in log g converges geometrically,
    and leaves an error near 1e-11 in a kernel mean.
    """
    if smoothness == RBF:
        return like.new_ones(1), like.new_ones(1)
    step = 0.3
    low, high = -32 / (smoothness + 0.5), math.log(40 / smoothness)
    logs = torch.arange(low, high, step, dtype=like.dtype, device=like.device)
    density = smoothness * (math.log(smoothness) + logs - logs.exp()) - math.lgamma(smoothness)
    return logs.exp(), step * density.exp()


def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """(..., n, d), (..., m, d) -> (..., n, m), exactly zero between equal rows."""
    return torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist").square()


@dataclass(frozen=True, eq=False)
class Stationary:
    """A unit kernel on stretched coordinates: radial, or a product of one kernel an axis."""

    smoothness: float
    stretch: Tensor  # (d,) inverse lengthscales, or a (d, r) projection
    product: bool = False

    def coordinates(self, nodes: Tensor) -> Tensor:
        return nodes * self.stretch if self.stretch.ndim == 1 else nodes @ self.stretch

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        """(..., n, d), (..., m, d) -> (..., n, m)."""
        a, b = self.coordinates(a), self.coordinates(b)
        if self.product:
            gaps = (a[..., :, None, axis] - b[..., None, :, axis] for axis in range(a.shape[-1]))
            return math.prod(profile(self.smoothness, gap.square()) for gap in gaps)
        if self.smoothness == 0.5:  # Its cusp would magnify the rounding of the faster form below.
            return profile(0.5, squared_distances(a, b))
        squared = a.square().sum(-1)[..., :, None] + b.square().sum(-1)[..., None, :] - 2 * a @ b.mT
        return profile(self.smoothness, squared)
