"""The affine map between a user's θ and nodes, which are centred, uncorrelated and of unit variance."""

from dataclasses import dataclass

import torch
from torch import Tensor

_DRAWS_PER_COORDINATE = 10  # Fewer effective draws than this cannot give correlations.


@dataclass(frozen=True, eq=False)
class Whitening:
    """θ = centre + scale · (node @ root), in the coordinates that vary."""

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
