"""A GP on the log of a positive integrand, such as a likelihood.

A log likelihood is close to a quadratic near its peak, and falls by thousands away from it. So the kernel has
a quadratic part, its coordinates follow the best nodes, and values far below the peak count for less.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from bqcp.gp.fitting import DifferentiableKernel, LaplaceApproximation
from bqcp.gp.kernels import (
    RBF,
    Hyperparameter,
    RowDerivatives,
    kernel_matrix,
    normal_prior,
    pair_sums,
    value_and_log_slope,
)
from bqcp.gp.posterior import DiffusePosterior

_FITTING_NODES, _STEPS = 256, 20
_BLOCK_ROWS = 256  # Predictions are made in blocks that stay in the cache.
_DIRECTIONS = 2  # The stationary kernels learn this many directions, beside a lengthscale for each axis.
_JITTER = 1e-12  # This share of each value's prior variance keeps the covariance positive definite.
_CAUTION = 3.0  # A peak higher than any value seen is believed only down to this many standard deviations.
_TOLERATED_STD = 2.0  # Where the GP's standard deviation is larger, its mean is lowered by the excess.


def peak_depth(dimension: int) -> float:
    """All but about 1e-4 of a Gaussian's mass has a log density within this much of its peak."""
    return 8.0 + dimension


class PeakFrame:
    """Coordinates in which the best of some nodes (n, d), by their log densities (n,), have unit spread.

    The best are those on the peak, or at least three for each dimension and three more. `shortfall` is how
    far the last of those lies below the peak's region. It is 0 once the peak is resolved.
    """

    def __init__(self, nodes: Tensor, log_densities: Tensor) -> None:
        count, d = nodes.shape
        self.depths = log_densities.max() - log_densities - peak_depth(d)
        depths, rows = self.depths.topk(
            min(count, max(int((self.depths < 0).sum()), 3 * d + 3)), largest=False
        )
        self.best, self.shortfall = nodes[rows], max(float(depths[-1]), 0.0)
        self.centre = self.best.mean(0)
        offsets = self.best - self.centre
        self.scale = offsets.square().mean(0).sqrt().clamp_min(1e-12)
        standard = offsets / self.scale
        ridge = 1e-9 if len(rows) > 2 * d else 0.5  # A few nodes cannot give correlations.
        spectrum, self.axes = torch.linalg.eigh(standard.T @ standard / len(rows))
        self.spreads = (spectrum.clamp_min(0) + ridge).sqrt()

    def steps(self, normals: Tensor, sizes: Sequence[float]) -> Tensor:
        """(m, d) standard normal points -> moves shaped like the best nodes, of each size in turn."""
        factors = normals.new_tensor(sizes)[torch.arange(len(normals)) % len(sizes), None]
        return factors * self.scale * (normals * self.spreads @ self.axes.T)

    def __call__(self, nodes: Tensor) -> Tensor:
        """(n, d) -> (n, 2d): the nodes scaled along the measure's axes, and then whitened."""
        standard = (nodes - self.centre) / self.scale
        return torch.cat([standard, standard @ self.axes / self.spreads], 1)


class PeakKernel(DifferentiableKernel):
    """A quadratic, an RBF and a Matérn kernel, with learned directions that start at `directions` (d, r).

    A row is a node in a `PeakFrame`, and then its depth below the peak's region and its distance from it. The
    noise's standard deviation grows in proportion to each (noise shaping, Acerbi 2020), at fitted rates that
    are near 0 for an exact quadratic.
    """

    def __init__(self, directions: Tensor, noisy: bool) -> None:
        super().__init__()
        self.d = d = len(directions)
        log_rate = -math.log(3 * math.sqrt(d))
        # These are the log inverse lengthscales of each axis, of the whitened distance, and of the Matérn.
        self.log_rates = Hyperparameter(
            normal_prior([log_rate] * d + [log_rate, 0.0], [1.0] * (d + 2), shared_std=1.5)
        )
        self.directions = Hyperparameter(normal_prior([0.0] * directions.numel(), 0.3))
        self.directions.value.copy_(directions.flatten())
        # These are the log variances of all quadratic forms, the RBF, the Matérn and the three noises.
        means, stds = [-1.0, 0.0, -2.0, -6.0, -6.0, -4.0 if noisy else -60.0], [2.0, 5.0, 5.0, 5.0, 5.0, 4.0]
        self.log_variances = Hyperparameter(normal_prior(means, stds))

    @property
    def noise(self) -> Tensor:
        return self.log_variances.value[-1].exp()

    def _scaled(self, x: Tensor) -> Tensor:
        rates, standard, white = self.log_rates.value.exp(), x[:, : self.d], x[:, self.d : 2 * self.d]
        along = standard @ self.directions.value.view(self.d, -1)
        return torch.cat([standard * rates[: self.d], white * rates[-2], along], 1)

    def _quadratic(self, x1: Tensor, x2: Tensor, diag: bool = False) -> tuple[Tensor, Tensor]:
        """The kernel of a plane and of each axis's square, and that of all quadratic forms."""

        def inner(a: Tensor, b: Tensor) -> Tensor:
            return (a * b).mean(1) if diag else a @ (b.T / self.d)

        d = self.d
        linear = inner(x1[:, d : 2 * d], x2[:, d : 2 * d])
        a, b = x1[:, :d].square(), x2[:, :d].square()
        return linear + inner(a, b), linear.square()

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: object) -> Tensor:
        cross, smooth, rough, *_ = self.log_variances.value.exp().tolist()
        total, forms = self._quadratic(x1, x2, diag)
        total.add_(forms, alpha=cross)
        if diag:
            return total + (smooth + rough)
        distances = torch.cdist(self._scaled(x1), self._scaled(x2))
        total.add_(value_and_log_slope(RBF, distances)[0], alpha=smooth)
        return total.add_(
            value_and_log_slope(2.5, distances * self.log_rates.value[-1].exp())[0], alpha=rough
        )

    def gram(self, x: Tensor) -> Tensor:
        return self.linearize(x)[0]

    def linearize(self, x: Tensor) -> tuple[Tensor, RowDerivatives]:
        d, variances, rate = self.d, self.log_variances.value.exp(), float(self.log_rates.value[-1].exp())
        scaled, (fixed, forms) = self._scaled(x), self._quadratic(x, x)
        distances = torch.cdist(scaled, scaled).fill_diagonal_(0)
        rbf, rbf_slope = value_and_log_slope(RBF, distances)
        matern, matern_slope = value_and_log_slope(2.5, rate * distances)
        parts = torch.stack([forms, rbf, matern]) * variances[:3, None, None]
        noises = torch.cat([x[:, -2:].square(), torch.ones_like(x[:, :1])], 1) * variances[3:]
        matrix = fixed + parts.sum(0)
        matrix.diagonal().mul_(1 + _JITTER * len(x)).add_(noises.sum(1))

        def derivatives(weights: Tensor) -> Tensor:
            by_matern = weights * (2 * rate**2 * parts[2] * matern_slope)
            by_square = by_matern + weights * (2 * rbf_slope * parts[1])  # twice that by the squared distance
            axes, white = pair_sums(by_square, scaled[:, : 2 * d], scaled[:, : 2 * d]).chunk(2, -1)
            along = scaled[:, 2 * d :]
            turns = pair_sums(by_square, x[:, :d].repeat_interleave(along.shape[1], 1), along.repeat(1, d))
            own_rate = (by_matern * distances.square()).sum(-1, keepdim=True)
            by_part = torch.bmm(weights.transpose(0, 1), parts.permute(1, 2, 0)).transpose(0, 1)
            by_noise = weights.diagonal(dim1=1, dim2=2)[..., None] * noises
            return torch.cat([axes, white.sum(-1, keepdim=True), own_rate, turns, by_part, by_noise], -1)

        return matrix, derivatives


class LogSurrogate:
    """The GP given finite log values (n,) at nodes (n, d), where the measure has log densities (n,).

    It predicts the log integrand less `highest`, the largest of the values.
    """

    def __init__(self, nodes: Tensor, values: Tensor, log_densities: Tensor, noisy: bool) -> None:
        self.highest = float(values.max())
        logs, d = values - self.highest, nodes.shape[1]
        self.frame = frame = PeakFrame(nodes, logs + log_densities)
        x = frame(nodes)
        distances = x[:, d:].square().sum(1) / 2 - peak_depth(d)
        self.x = torch.cat([x, torch.stack([frame.depths, distances], 1).clamp_min(0)], 1)
        self.kernel = PeakKernel(0.2 * frame.axes[:, -_DIRECTIONS:] / frame.spreads[-_DIRECTIONS:], noisy)
        if logs.any():
            rows = torch.from_numpy(np.random.default_rng(0).permutation(len(logs))[:_FITTING_NODES])
            LaplaceApproximation(self.kernel, self.x[rows], logs[rows]).optimize(_STEPS)
        self.posterior = DiffusePosterior(self.kernel.gram(self.x), logs)
        self.signal = self.posterior.misfit / (len(logs) - 1)  # The kernel's variances are in this unit.

    def cross(self, nodes: Tensor) -> Tensor:
        """(m, d) -> (m, n), the prior covariances with the values."""
        return kernel_matrix(self.kernel, self.frame(nodes), self.x)

    def covariance(self, nodes: Tensor, cross: Tensor) -> Tensor:
        """(m, d), (m, n) -> (m, m)."""
        x = self.frame(nodes)
        return self.signal * self.posterior.covariance(self.kernel.forward(x, x), cross)

    def predict(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """(m, d) -> the means (m,) and the standard deviations (m,)."""
        means, variances = [], []
        for x in self.frame(nodes).split(_BLOCK_ROWS):
            cross = self.kernel.forward(x, self.x)
            means.append(self.posterior.mean(cross))
            variances.append(self.posterior.variance(self.kernel.forward(x, x, diag=True), cross))
        return torch.cat(means), (self.signal * torch.cat(variances)).clamp_min(0).sqrt()

    def cautious_mean(self, nodes: Tensor) -> Tensor:
        """(m, d) -> (m,), the mean without the mass that is only extrapolated, which could swamp the rest."""
        mean, std = self.predict(nodes)
        return mean.minimum((mean - _CAUTION * std).clamp_min(0)) - (std - _TOLERATED_STD).clamp_min(0)
