"""Quadrature: each outcome turns a GP over (θ, x), on the scale that suits it, into a GP over x alone."""

import math
from dataclasses import dataclass

import torch
from scipy.stats import chi2
from torch import Tensor

from bqcp.gp.posterior import ExactPosterior
from bqcp.quadrature.base import Measure
from bqcp.quadrature.continuous import HALF_WIDTH, MixtureMeasure, UniformMeasure
from bqcp.quadrature.integrated import IntegratedGP, JointKernel
from bqcp.search.problem import SUPPORT_SIZE, Problem

# Shifted sizes stay above zero by one of these shares of the gap from the smallest to the median.
_SIZE_MARGINS = (0.2, 2.0)
_RISK_SHIFT = 0.3  # This share of its limit is added to a risk, so that risks far below it look alike.
_MAX_EXCESS = 6.0  # Unwarping stops this far above the knee, short of overflow.

_NODE_JITTER = 1e-4  # Trials can share a θ, which makes their k_θ singular.
_NEGLIGIBLE_LOG_VARIANCE = 1e-3  # With less variance over θ, the mean log is within 0.05% of the log mean.
_MIN_WEIGHT = 1e-6  # Far from every trial, all residuals count alike in the smearing estimate.

_REGION_MASS = 0.95
_MAX_DRAWS, _DRAWS_PER_BLOCK = 20_000, 2_048  # A discrete measure is searched over at most so many draws.
_RECENT_TRIALS, _PEAKS = 4, 8  # The riskiest few draws are found at the params of the latest few trials.
_ASCENT_STEPS = (4.0, 2.0, 1.0, 0.5, 0.25, 0.1)  # These are in standard deviations of each coordinate.
_FAR = 10  # A node multiplied by this lies outside the region, and so is projected onto its boundary.


class Standardizer:
    """The linear map that gives values (n,) zero mean and unit variance.

    With an `offset`, zero lies that many standard deviations above the mean. Constant values get a tiny
    scale, and so a confident posterior.
    """

    def __init__(self, values: Tensor, offset: float = 0.0) -> None:
        self.scale = max(values.std(correction=0).item(), 1e-9 * values.abs().max().item()) or 1e-9
        self.centre = values.mean().item() + offset * self.scale

    def __call__(self, values: Tensor) -> Tensor:
        return (values - self.centre) / self.scale

    def inverse(self, standard: Tensor) -> Tensor:
        return self.centre + self.scale * standard


class Warp:
    """An increasing map of values. This one leaves them as they are."""

    def __call__(self, values: Tensor) -> Tensor:
        return values

    def log_slope(self, values: Tensor) -> Tensor:
        """The logarithm of the map's derivative at each value."""
        return torch.zeros_like(values)


@dataclass(frozen=True)
class LogWarp(Warp):
    """The logarithm of a value plus `shift`. What lies above `knee` is compressed by a second logarithm."""

    shift: float
    knee: float

    def __call__(self, values: Tensor) -> Tensor:
        return self.from_log(torch.log(values + self.shift))

    def log_slope(self, values: Tensor) -> Tensor:
        logs = torch.log(values + self.shift)
        return -logs - torch.log1p((logs - self.knee).clamp_min(0))

    def from_log(self, logs: Tensor) -> Tensor:
        return logs.clamp_max(self.knee) + torch.log1p((logs - self.knee).clamp_min(0))

    def to_log(self, warped: Tensor) -> Tensor:
        """The logarithm of the shifted value."""
        return warped.clamp_max(self.knee) + torch.expm1((warped - self.knee).clamp(0, _MAX_EXCESS))


def size_warps(sizes: Tensor) -> list[Warp]:
    """The scales on offer for sizes (n,) of any sign: a logarithm, a milder one, and their own.

    Folds and seeds tend to multiply a size, and bad params to blow it up. After a logarithm the one is an
    offset, and the other no longer sets the GP's amplitude. The knee is at e times the shifted median.
    """
    low, middle, high = sizes.min().item(), sizes.median().item(), sizes.max().item()
    gap = max(middle - low or high - low or abs(low) or 1.0, 1e-6 * abs(low))  # The floor is for rounding.
    shifts = [max(0.0, margin * gap - low) for margin in _SIZE_MARGINS]
    return [*(LogWarp(shift, math.log(middle + shift) + 1) for shift in shifts), Warp()]


def risk_warps(risks: Tensor, limit: float) -> list[Warp]:
    """The scales on offer for risks (n,): a logarithm if none is negative and one is feasible, and their own.

    A risk such as miscoverage falls about exponentially as sets grow. On its own scale, the few large values
    would hide what happens near the limit.
    """
    return [LogWarp(_RISK_SHIFT * limit, math.inf), Warp()] if 0 <= risks.min() < limit else [Warp()]


class MeanOutcome:
    """The mean over θ of a size or a risk, in closed form, from a `gp` of its standardised values."""

    def __init__(self, gp: IntegratedGP, standardizer: Standardizer) -> None:
        self.gp, self.standardizer = gp, standardizer

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean (..., q) and covariance (..., q, q) at x (..., q, columns), on the GP's scale."""
        return self.gp.integrated(x)

    def transform(self, value: float) -> float:
        """A value in the user's units, such as a limit, on the GP's scale."""
        return float(self.standardizer(self.gp.y.new_tensor(value)))

    def estimate(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean (m,) and standard deviation (m,) at x (m, columns), in the user's units."""
        mean, variance = (part.flatten() for part in self.moments(x[:, None]))
        return self.standardizer.inverse(mean), self.standardizer.scale * variance.clamp_min(0).sqrt()


class WorstOutcome(MeanOutcome):
    """At each x, the GP at whichever of `nodes` (S, d) has the largest mean there."""

    def __init__(self, gp: IntegratedGP, standardizer: Standardizer, nodes: Tensor) -> None:
        super().__init__(gp, standardizer)
        self.nodes = nodes
        self._k_theta = gp.kernel.theta.forward(nodes, gp.nodes)

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.gp.at(self.nodes[self.gp.sweep(x, self._k_theta).argmax(-1)], x)


class WarpedMeanOutcome(MeanOutcome):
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


def project_to_region(measure: Measure, nodes: Tensor) -> Tensor:
    """Pull nodes (n, d) into the box, the central 95% ellipsoid, or the nearest component's ellipsoid."""
    if isinstance(measure, UniformMeasure):
        return nodes.clamp(-HALF_WIDTH, HALF_WIDTH)
    radius = math.sqrt(chi2.ppf(_REGION_MASS, measure.dimension))
    if not isinstance(measure, MixtureMeasure):
        return nodes * (radius / nodes.norm(dim=-1, keepdim=True)).clamp_max(1)
    used = measure.weights > 0
    means, roots = measure.means[used, None].cpu(), measure.roots[used].cpu()
    standard = (nodes - means) @ torch.linalg.pinv(roots, hermitian=True)
    pulled = means + standard * (radius / standard.norm(dim=-1, keepdim=True)).clamp_max(1) @ roots
    return pulled[(pulled - nodes).norm(dim=-1).argmin(0), torch.arange(len(nodes))]


def worst_nodes(problem: Problem, gp: IntegratedGP) -> Tensor:
    """Nodes (S, d) spread over the region, with those where the risk peaks at the latest trials' params."""
    x, (spread, _) = gp.x[: len(gp.y)][-_RECENT_TRIALS:], problem.support

    def risks(nodes: Tensor) -> Tensor:
        return gp.sweep(x, gp.kernel.theta.forward(nodes, gp.nodes))

    if problem.theta_count <= SUPPORT_SIZE:
        return spread
    if problem.theta_count < math.inf:
        draws = problem.nodes(_MAX_DRAWS)
        rows = torch.cat([risks(block) for block in draws.split(_DRAWS_PER_BLOCK)], 1).topk(_PEAKS).indices
        return torch.cat([spread, gp.nodes, draws[rows.flatten()]]).unique(dim=0)

    # Under a density, the peaks are found by projected gradient ascent from the riskiest of these nodes.
    inside, outside = spread.chunk(2)
    nodes = project_to_region(problem.measure, torch.cat([inside, _FAR * outside, gp.nodes]))
    peaks = nodes[risks(nodes).argmax(1)]
    for step in _ASCENT_STEPS:
        with torch.enable_grad():
            peaks = peaks.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(risks(peaks).trace(), peaks)
        move = step * math.sqrt(nodes.shape[1]) * torch.nn.functional.normalize(gradient)
        moved = project_to_region(problem.measure, peaks.detach() + move)
        peaks = torch.where((risks(moved).diagonal() > risks(peaks).diagonal())[:, None], moved, peaks)
    return torch.cat([nodes, peaks.detach()])
