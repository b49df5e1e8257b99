"""The quantities that the search compares, each a GP over x: a mean, a worst case, and the mean size."""

from typing import Protocol

import torch
from torch import Tensor

from bqcp.quadrature.joint import Surrogate
from bqcp.search.warp import SizeWarp

_PESSIMISM = 0.7  # far from every trial, sizes are expected this many standard deviations above their mean


class Standard:
    """Values (n,) at unit variance. Constant values get a tiny scale, and so a confident posterior."""

    def __init__(self, values: Tensor, offset: float = 0.0) -> None:
        self.scale = max(values.std(correction=0).item(), 1e-9 * values.abs().max().item()) or 1e-9
        self.centre = values.mean().item() + offset * self.scale
        self.values = (values - self.centre) / self.scale


class Outcome(Protocol):
    surrogate: Surrogate
    standard: Standard

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean (..., q) and covariance (..., q, q) at x (..., q, columns), in standard units."""


class Mean:
    def __init__(self, surrogate: Surrogate, standard: Standard) -> None:
        self.surrogate, self.standard = surrogate, standard

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.surrogate.integrated(x)


class Worst:
    """At each x, the GP at whichever of `nodes` (S, d) has the largest mean there."""

    def __init__(self, surrogate: Surrogate, standard: Standard, nodes: Tensor) -> None:
        self.surrogate, self.standard, self.nodes = surrogate, standard, nodes
        self._k_theta = surrogate.kernel.theta.forward(nodes, surrogate.nodes)

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.surrogate.at(self.nodes[self.surrogate.sweep(x, self._k_theta).argmax(-1)], x)


class MeanSize:
    """The warp of the mean size, from a GP of the warped size.

    The closed form gives the mean of the warped size, whose optimum can lie elsewhere. Two terms close the
    gap. One unwarps the GP's mean at each node of `support` and averages. The other is a smearing estimate
    from nearby residuals, for the variation over θ that the GP does not resolve.
    """

    def __init__(
        self, surrogate: Surrogate, standard: Standard, warp: SizeWarp, support: tuple[Tensor, Tensor]
    ) -> None:
        self.surrogate, self.standard, self.warp = surrogate, standard, warp
        nodes, self._masses = support
        theta, count = surrogate.kernel.theta, len(surrogate.y)
        self._k_theta = theta.forward(nodes, surrogate.nodes)

        cross, own = self._k_theta[:, :count], theta.forward(nodes, nodes, diag=True)
        seen = surrogate.k_theta[:count, :count] + 1e-4 * torch.eye(count, dtype=cross.dtype)
        unresolved = self._masses @ (own - (cross * torch.linalg.solve(seen, cross.T).T).sum(1))
        _, b, c, noise = surrogate.kernel.variances()
        self._residuals = (noise + unresolved.clamp(0, 1) * (b + c)) * surrogate.weights[:count]
        self._ceiling = surrogate.y.max()

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        mean, covariance = self.surrogate.integrated(x)
        centre, scale = self.standard.centre, self.standard.scale
        by_node = self.surrogate.sweep(x, self._k_theta)
        resolved = self._log_mean(mean, by_node - (by_node @ self._masses)[..., None], self._masses)

        near = self.surrogate.k_x_to_rows(x)[..., : len(self._residuals)].square() + 1e-6
        near = near / near.sum(-1, keepdim=True)
        smeared = self._log_mean(mean, self._residuals - (near @ self._residuals)[..., None], near)
        log_size = resolved + smeared - self.warp.to_log(centre + scale * mean)
        return (self.warp.from_log(log_size) - centre) / scale, covariance

    def _log_mean(self, mean: Tensor, deviations: Tensor, weights: Tensor) -> Tensor:
        """The log of the mean size when the warped one is mean (...) plus deviations (..., S).

        The GP is not trusted to foresee a size beyond the largest seen.
        """
        values = (mean[..., None] + deviations).minimum(mean[..., None].maximum(self._ceiling))
        logs = self.warp.to_log(self.standard.centre + self.standard.scale * values)
        return torch.logsumexp(logs + weights.log(), -1)

    def unwarped(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean size (m,) at x (m, columns) in its own units, and the covariance (m, m) of its log."""
        mean, covariance = self.moments(x)
        covariance = covariance * self.standard.scale**2
        logs = self.warp.to_log(self.standard.centre + self.standard.scale * mean)
        return torch.exp(logs + covariance.diagonal() / 2) - self.warp.shift, covariance


def standard_sizes(sizes: Tensor) -> tuple[Standard, SizeWarp]:
    warp = SizeWarp(sizes)
    return Standard(warp(sizes), _PESSIMISM), warp
