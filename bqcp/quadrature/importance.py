"""Adaptive importance sampling of a cheap positive function under a measure.

The exponential of a GP's mean has no integral in closed form, but it costs almost nothing to evaluate. A
mixture of Gaussians is moved from the measure to the function's mass by raising the function to powers that
grow from 0 to 1 (tempered population Monte Carlo, Cappé et al. 2008). The mixture then proposes Sobol points.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from bqcp.quadrature.base import Measure, sobol
from bqcp.quadrature.continuous import normal_log_densities

LogFunction = Callable[[Tensor], Tensor]  # It maps nodes (m, d) to (m,) logs, which may be −∞.

_COMPONENTS, _POINTS = 6, 256  # Each component proposes this many points in each step.
_MOST_STEPS, _FINAL_STEPS = 40, 2  # The last steps are at the power 1.
_KEPT_SHARE = 0.3  # A step raises the power until this share of the effective sample size is left.
_WIDENING = 1.15  # Proposals are this much wider than the mass, which keeps the weights bounded.
_FITTING_POINTS = 2_048
_REPLICATES = 8  # The final sample is this many independent ones, whose spread gives its error.
# Each has this many points for each component. In up to three dimensions their error is larger than the GP's,
# and so there are more.
_SAMPLE, _SAMPLE_IN_FEW = 128, 512


def systematic_sample(shares: Tensor, count: int) -> Tensor:
    """(count,) rows, each drawn about in proportion to its share."""
    places = (torch.arange(count, dtype=shares.dtype) + 0.5) / count
    return torch.searchsorted(shares.cumsum(0), places * shares.sum())


def _fit_gaussian(points: Tensor, logs: Tensor) -> "MixtureProposal | None":
    """The Gaussian of the least-squares quadratic through logs (m,) at points (m, d), if that has a peak."""
    d, centre, scale = points.shape[1], points.mean(0), points.std(0).clamp_min(1e-100)
    x, (first, second) = (points - centre) / scale, torch.triu_indices(d, d)
    features = torch.cat([x[:, first] * x[:, second], x, torch.ones_like(x[:, :1])], 1)
    coefficients = torch.linalg.lstsq(features, logs[:, None], driver="gelsd").solution[:, 0]
    half = x.new_zeros(d, d).index_put_((first, second), -coefficients[: len(first)])
    spectrum, axes = torch.linalg.eigh(half + half.T)
    if not spectrum[0] > 1e-10 * spectrum[-1].abs():
        return None
    cov = axes / spectrum @ axes.T
    mean = centre + scale * (cov @ coefficients[len(first) : -1])
    return MixtureProposal(mean[None], (scale[:, None] * torch.linalg.cholesky(cov))[None])


@dataclass(frozen=True)
class MixtureProposal:
    """Gaussians with means (K, d) and Cholesky factors (K, d, d), which each propose equally many points."""

    means: Tensor
    roots: Tensor

    def sample(self, normals: Tensor) -> Tensor:
        """(K, m, d) standard normal points -> (K·m, d)."""
        return (self.means[:, None] + normals @ self.roots.mT).flatten(0, 1)

    def log_densities(self, points: Tensor) -> Tensor:
        """(m, d) -> (K, m), each component's share of the mixture's density."""
        return normal_log_densities(self.means, self.roots, points) - math.log(len(self.means))

    def refitted(self, points: Tensor, log_weights: Tensor) -> Self:
        """One step of expectation-maximisation. A component with few points keeps some of its old shape."""
        weights = (self.log_densities(points).log_softmax(0) + log_weights).softmax(1)
        means, counts = weights @ points, 1 / weights.square().sum(1)[:, None, None]
        offsets, d = points - means[:, None], points.shape[1]
        spread = _WIDENING**2 * (offsets.mT * weights[:, None]) @ offsets
        covs = (counts * spread + 0.5 * d * self.roots @ self.roots.mT) / (counts + d)
        covs.diagonal(dim1=1, dim2=2).mul_(1 + 1e-12)
        return type(self)(means, torch.linalg.cholesky(covs))


def _effective_size(log_weights: Tensor) -> Tensor:
    return 1 / log_weights.softmax(-1).square().sum(-1)


def _next_power(power: float, log_weights: Tensor, logs: Tensor) -> float:
    """The largest of some powers, above the present one and up to 1, that keeps enough of the sample."""
    powers = power + (1 - power) * torch.logspace(-14, 0, 57, dtype=logs.dtype)
    sizes = _effective_size(log_weights + powers[:, None] * logs)
    return float(powers[int((sizes >= _KEPT_SHARE * sizes[0]).cumprod(0).sum()) - 1])


class ImportanceSampler:
    """A sampler that has found the mass of exp(log_function) under a continuous measure.

    `visited` holds nodes from each of its steps, so they range from the whole measure to the peaks.
    """

    def __init__(self, measure: Measure, log_function: LogFunction, seed: int) -> None:
        self.measure, self.log_function, self.seed, d = measure, log_function, seed, measure.dimension
        self.proposal = MixtureProposal(
            0.5 * torch.special.ndtri(sobol(_COMPONENTS, d, seed)),
            torch.eye(d, dtype=torch.float64).expand(_COMPONENTS, d, d),
        )
        self.visited: list[Tensor] = []
        normals = self._normals(_POINTS * (1 + d // 8), seed)
        power, final_steps = 0.0, 0
        for step in range(_MOST_STEPS):
            # Each step deals the same normal points to other components, which is quicker than new ones.
            points, log_weights = self._propose(self.proposal, (-1) ** step * normals.roll(step, 0))
            nodes = measure.constrain(points)
            logs = log_function(nodes)
            self.visited.append(nodes)
            if not logs.isfinite().any():
                continue
            power = 1.0 if power == 1 else _next_power(power, log_weights, logs)
            for _ in range(2):
                self.proposal = self.proposal.refitted(points, log_weights + power * logs)
            if (final_steps := final_steps + (power == 1)) > _FINAL_STEPS:
                break

    def _normals(self, count: int, seed: int, components: int = _COMPONENTS) -> Tensor:
        d = self.measure.dimension
        return torch.special.ndtri(sobol(components * count, d, seed)).view(components, count, d)

    def _propose(self, proposal: MixtureProposal, normals: Tensor) -> tuple[Tensor, Tensor]:
        points = proposal.sample(normals)
        log_ratios = self.measure.log_density(points) - proposal.log_densities(points).logsumexp(0)
        return points, log_ratios - math.log(len(points))

    def integrate(self) -> tuple[Tensor, Tensor, float, float, float]:
        """Nodes (m, d), their shares (m,) of the integral, its log, and that log's error and freedom."""
        d, means, roots = self.measure.dimension, self.proposal.means, self.proposal.roots
        # Wider copies of the components guard the tails.
        wide = MixtureProposal(means.repeat(2, 1), torch.cat([roots, roots * (1 + d**-0.5)]))
        seeds = range(_REPLICATES * self.seed + 1, _REPLICATES * (self.seed + 1) + 1)
        count = _SAMPLE if d > 3 else _SAMPLE_IN_FEW
        parts = [self._propose(wide, self._normals(count, seed, len(wide.means))) for seed in seeds]
        points, log_weights = (torch.cat(each) for each in zip(*parts, strict=True))
        nodes, log_densities = self.measure.constrain(points), self.measure.log_density(points)
        logs, log_weights = self.log_function(nodes), log_weights - math.log(_REPLICATES)
        total = float((log_weights + logs).logsumexp(0))
        corrected = shares = (log_weights + logs - total).exp()

        # The Gaussian that best fits the mass has a known integral, and so serves as a control variate.
        rows = systematic_sample(shares, _FITTING_POINTS)
        if (gaussian := _fit_gaussian(points[rows], (log_densities + logs - total)[rows])) is not None:
            own = (log_weights - log_densities + gaussian.log_densities(points)[0]).exp() - 1 / len(points)
            corrected = shares - own * float((shares @ own / (own @ own)).clamp(0, 1))
        sums = corrected.view(_REPLICATES, -1).sum(1) * _REPLICATES
        total += math.log(max(float(sums.mean()), 0.5))
        return nodes, shares, total, float(sums.std()) / math.sqrt(_REPLICATES), _REPLICATES - 1.0
