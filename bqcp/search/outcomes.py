"""The quantities that the search compares. Each turns a GP over (θ, x) into a GP over x alone."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from bqcp.gp.posterior import ExactPosterior
from bqcp.quadrature.integrated import IntegratedGP, JointKernel
from bqcp.search.transforms import LogWarp, Standardizer

_NODE_JITTER = 1e-4  # Trials can share a θ, which makes their k_θ singular.
_NEGLIGIBLE_LOG_VARIANCE = 1e-3  # With less variance over θ, the mean log is within 0.05% of the log mean.
_MIN_WEIGHT = 1e-6  # Far from every trial, all residuals count alike in the smearing estimate.


class IntegratedOutcome(ABC):
    """A size or a risk as a function of x, from a `gp` of its standardised values."""

    def __init__(self, gp: IntegratedGP, standardizer: Standardizer) -> None:
        self.gp, self.standardizer = gp, standardizer

    @abstractmethod
    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean (..., q) and covariance (..., q, q) at x (..., q, columns), on the GP's scale."""

    def transform(self, value: float) -> float:
        """A value in the user's units, such as a limit, on the GP's scale."""
        return float(self.standardizer(self.gp.y.new_tensor(value)))

    def estimate(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean (m,) and standard deviation (m,) at x (m, columns), in the user's units."""
        mean, variance = (part.flatten() for part in self.moments(x[:, None]))
        return self.standardizer.inverse(mean), self.standardizer.scale * variance.clamp_min(0).sqrt()


class MeanOutcome(IntegratedOutcome):
    """The mean over θ, by Bayesian quadrature in closed form."""

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.gp.integrated(x)


class WorstOutcome(IntegratedOutcome):
    """At each x, the GP at whichever of `nodes` (S, d) has the largest mean there."""

    def __init__(self, gp: IntegratedGP, standardizer: Standardizer, nodes: Tensor) -> None:
        super().__init__(gp, standardizer)
        self.nodes = nodes
        self._k_theta = gp.kernel.theta.forward(nodes, gp.nodes)

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.gp.at(self.nodes[self.gp.sweep(x, self._k_theta).argmax(-1)], x)


class WarpedMeanOutcome(IntegratedOutcome):
    """The mean over θ of values that the GP sees through a logarithmic `warp`.

    Quadrature gives the mean of the logarithm, which is too small and can have its optimum elsewhere. Two
    corrections close the gap. For the variation over θ that the GP resolves, its mean is unwarped at each
    node of `support` and averaged. For the rest there is Duan's smearing estimate, from nearby residuals.
    """

    def __init__(
        self, gp: IntegratedGP, standardizer: Standardizer, warp: LogWarp, support: tuple[Tensor, Tensor]
    ) -> None:
        super().__init__(gp, standardizer)
        self.warp = warp
        nodes, self._masses = support
        assert isinstance(gp.kernel, JointKernel)
        log_variance = float(sum(gp.kernel.variances()[1:])) * standardizer.scale**2
        self._is_corrected = len(nodes) > 1 and log_variance > _NEGLIGIBLE_LOG_VARIANCE
        if self._is_corrected:
            self._k_theta = gp.kernel.theta.forward(nodes, gp.nodes)
            self._residuals = self._unresolved_residuals(nodes)
            # The GP's mean at each node is affine in k_x. Its terms are kept, as every candidate needs them.
            offset = gp.kernel.combine(0.0, self._k_theta)
            self._slopes = ((gp.kernel.combine(1.0, self._k_theta) - offset) * gp.weights).T
            self._offsets = gp.posterior.mean(offset)

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if not self._is_corrected:
            return self.gp.integrated(x)
        logs, covariance = self._log_of_mean(x)
        return self.standardizer(self.warp.from_log(logs)), covariance

    def transform(self, value: float) -> float:
        return float(self.standardizer(self.warp(self.gp.y.new_tensor(value))))

    def estimate(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logs, variance = (part.flatten() for part in self._log_of_mean(x[:, None]))
        variance = variance * self.standardizer.scale**2
        mean = torch.exp(logs + variance / 2)  # These are the moments of a log-normal distribution.
        return mean - self.warp.shift, mean * variance.clamp_min(0).expm1().sqrt()

    def _unresolved_residuals(self, support: Tensor) -> Tensor:
        """The part (n,) of each trial's value that is noise, or an effect peculiar to its own θ."""
        gp, count = self.gp, len(self.gp.y)
        assert isinstance(gp.kernel, JointKernel)
        seen = ExactPosterior(gp.k_theta[:count, :count] + _NODE_JITTER * torch.eye(count), gp.y)
        unseen = seen.variance(gp.kernel.theta.forward(support, support, diag=True), self._k_theta[:, :count])
        _, interaction, offset, noise = gp.kernel.variances()
        return (noise + (self._masses @ unseen).clamp(0, 1) * (interaction + offset)) * gp.weights[:count]

    def _log_of_mean(self, x: Tensor) -> tuple[Tensor, Tensor]:
        mean, covariance = self.gp.integrated(x)
        if not self._is_corrected:
            return self.warp.to_log(self.standardizer.inverse(mean)), covariance
        k_x = self.gp.k_x_to_rows(x)
        resolved = self._log_average(mean, k_x @ self._slopes + self._offsets, self._masses)
        nearness = k_x[..., : len(self._residuals)].square() + _MIN_WEIGHT
        smeared = self._log_average(mean, self._residuals, nearness / nearness.sum(-1, keepdim=True))
        return resolved + smeared - self.warp.to_log(self.standardizer.inverse(mean)), covariance

    def _log_average(self, mean: Tensor, spread: Tensor, weights: Tensor) -> Tensor:
        """The log of the weighted mean, unwarped, of `mean` (...) plus the centred `spread` (..., S).

        The GP is not trusted to foresee a value beyond the largest that it has seen.
        """
        values = mean[..., None] + spread - (weights * spread).sum(-1, keepdim=True)
        values = values.minimum(mean[..., None].maximum(self.gp.y.max()))
        return torch.logsumexp(self.warp.to_log(self.standardizer.inverse(values)) + weights.log(), -1)
