"""A GP over θ that predicts a row's solve at every posterior draw from its solves at a few of them.

The nodes and the candidate kernels follow from the draws alone. Each row picks among those kernels by the
marginal likelihood of its own solves, so nothing that is learned from one row reaches another.
Shapes: S draws, m nodes, and n series, where a series is one output of one row.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy import special, stats
from torch import Tensor

from bqcp.gp.fitting import gp_mode
from bqcp.gp.kernels import RBF, correlation
from bqcp.gp.posterior import DiffusePosterior
from bqcp.quadrature.whitening import Whitening

_SKEWED = 0.5  # A positive parameter whose draws have more skewness than this is taken in logs.
_REACH = 2.0  # Emulated values stay within this many times the range of the solved ones, beyond either end.
_CONSTANT_VARIANCE = 10.0  # While nodes are chosen, this stands in for the flat prior on the GP's mean.


@dataclass(frozen=True)
class EmulatorKernel:
    """A linear kernel of unit variance, plus an RBF kernel, plus white noise."""

    rbf_variance: float
    lengthscale: float  # in units of a typical draw's distance from the centre
    noise: float

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        """(p, d), (q, d) -> (p, q), without the noise."""
        return a @ b.T + self.rbf_variance * correlation(RBF, a / self.lengthscale, b / self.lengthscale)

    def variance(self, a: Tensor) -> Tensor:
        """(p, d) -> (p,), with the noise."""
        return a.square().sum(1) + self.rbf_variance + self.noise


# From a plane, through ever stronger curvature, to values that have nothing to do with θ.
_KERNELS = (
    EmulatorKernel(0.0, 1.0, 1e-7),
    EmulatorKernel(0.02, 1.0, 1e-5),
    EmulatorKernel(0.2, 1.0, 1e-4),
    EmulatorKernel(2.0, 1.0, 1e-3),
    EmulatorKernel(10.0, 0.6, 0.01),
    EmulatorKernel(0.2, 1.0, 0.05),
    EmulatorKernel(1.0, 1.0, 0.5),
    EmulatorKernel(0.0, 1.0, 100.0),
)
_NODE_KERNEL = EmulatorKernel(3.0, 0.8, 0.01)


class Emulator:
    """The nodes among some draws (S, d), and the GP's weights for any leading number of them.

    Attributes:
        distinct: the positions of the draws without their repeats, as a sampler leaves them.
    """

    def __init__(self, draws: np.ndarray, seed: int) -> None:
        self._draws, self._seed = draws, seed
        self.distinct = np.sort(np.unique(draws, axis=0, return_index=True)[1])
        self.dimension = int((draws != draws[0]).any(axis=0).sum())
        self._nodes: list[int] = []
        self._fits: dict[int, list[_Weights]] = {}

    def __len__(self) -> int:
        return len(self._draws)

    def nodes(self, count: int) -> np.ndarray:
        """(count,) positions among the draws. Fewer nodes are the start of more, short of all of them."""
        if count >= len(self.distinct):
            return self.distinct
        if count > len(self._nodes):
            with gp_mode():
                self._nodes = _choose_nodes(self._points, self.distinct, count)
        return np.array(self._nodes[:count])

    def nearest(self, count: int) -> np.ndarray:
        """(S,) which of the first `count` nodes lies nearest to each draw."""
        with gp_mode():
            exactly = "donot_use_mm_for_euclid_dist"
            distances = torch.cdist(self._points, self._points[self.nodes(count)], compute_mode=exactly)
            return distances.argmin(1).numpy()

    def leave_one_out(self, values: np.ndarray) -> np.ndarray:
        """(rows, m, k) solves at the first m nodes -> the same, each predicted from the row's others."""
        series = _Series(values, self._weights(values.shape[1]))
        errors = np.empty(series.linked.shape)
        for weights, chosen in series.by_kernel():
            errors[chosen] = series.linked[chosen] @ weights.precision / weights.precision.diagonal()
        return series.unlink(series.linked - errors)

    def predict(self, values: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """(rows, m, k) solves at the first m nodes -> (rows, len(draws), k) values at some of the draws.

        Each value is a sample from the GP's posterior at its draw. So what the GP cannot explain of a row's
        spread is kept, where its mean alone would make the sets too confident.
        """
        rows, count, outputs = values.shape
        series = _Series(values, self._weights(count))
        means, spreads = np.empty((2, rows * outputs, len(draws)))
        for weights, chosen in series.by_kernel():
            means[chosen] = series.linked[chosen] @ weights.mean[draws].T
            spreads[chosen] = series.scale[chosen, None] * weights.spread[draws]
        return series.unlink(means + spreads * np.tile(self._z_scores(outputs)[:, draws], (rows, 1)))

    @cached_property
    def _points(self) -> Tensor:
        """(S, d) the whitened draws, scaled so that their mean squared length is 1."""
        draws = self._draws.copy()
        for column in np.flatnonzero((draws > 0).all(axis=0) & (draws != draws[0]).any(axis=0)):
            logs = np.log(draws[:, column])
            if _skewness(draws[:, column]) > max(_SKEWED, abs(_skewness(logs))):
                draws[:, column] = logs
        table = torch.from_numpy(draws)
        points = Whitening.of_draws(table, torch.full_like(table[:, 0], 1 / len(table))).nodes(table)
        return points / points.square().sum(1).mean().sqrt().clamp_min(1e-300)

    def _weights(self, count: int) -> list["_Weights"]:
        if count not in self._fits:
            with gp_mode():
                nodes = self.nodes(count)
                self._fits[count] = [_Weights(kernel, self._points, nodes) for kernel in _KERNELS]
        return self._fits[count]

    def _z_scores(self, outputs: int) -> np.ndarray:
        """(k, S) evenly spread normal quantiles, in an order of their own for each output."""
        quantiles = stats.norm.ppf((np.arange(len(self)) + 0.5) / len(self))
        return np.random.default_rng([self._seed, 1]).permuted(np.tile(quantiles, (outputs, 1)), axis=1)


def _choose_nodes(points: Tensor, candidates: np.ndarray, count: int) -> list[int]:
    """The most central draw, and then whichever lowers the GP's variance most, integrated over the draws."""
    covariance = _NODE_KERNEL(points, points) + _CONSTANT_VARIANCE
    is_free = torch.zeros(len(points), dtype=torch.bool)
    is_free[candidates] = True
    gains, nodes = -points.square().sum(1), []
    for _ in range(count):
        node = int(gains.masked_fill(~is_free, -torch.inf).argmax())
        nodes.append(node)
        is_free[node] = False
        column = covariance[node].clone()
        covariance.addr_(column, column, alpha=-1 / float(column[node] + _NODE_KERNEL.noise))
        gains = covariance.square().sum(0) / (covariance.diagonal() + _NODE_KERNEL.noise)
    return nodes


class _Weights:
    """One kernel's posterior given any values at the nodes. Its constant and its variance have flat priors.

    Attributes:
        mean: (S, m) the weights of the values in the posterior mean at each draw.
        spread: (S,) the posterior standard deviations, in units of the GP's overall scale.
        precision: (m, m) the inverse of the nodes' covariance, with the constant projected out.
        log_volume: the term of the log marginal likelihood that does not depend on the values.
    """

    def __init__(self, kernel: EmulatorKernel, points: Tensor, nodes: np.ndarray) -> None:
        count = len(nodes)
        cross = kernel(points, points[nodes])
        cross[nodes, np.arange(count)] += kernel.noise  # A solve is exact at its own draw.
        posterior = DiffusePosterior(cross[nodes], torch.arange(count, dtype=torch.float64))
        self.precision = posterior.precision.numpy()
        self.mean = (cross @ posterior.precision + posterior.target_weights(cross[0] * 0)).numpy()
        self.spread = posterior.variance(kernel.variance(points), cross).clamp_min(0).sqrt().numpy()
        self.mean[nodes], self.spread[nodes] = np.eye(count), 0
        self.log_volume = posterior.log_marginal_likelihood() + (count - 1) / 2 * np.log(posterior.misfit)


class _Series:
    """Solves (rows, m, k) as n series, each with the link and the kernel of highest marginal likelihood.

    The link is the identity, or the log for positive values, or the logit for values between 0 and 1.

    Attributes:
        linked: (n, m) the values under their links, less the first.
        scale: (n,) the GP's overall standard deviation.
    """

    def __init__(self, values: np.ndarray, kernels: list[_Weights]) -> None:
        self._outputs, self._kernels = values.shape[2], kernels
        flat = values.transpose(0, 2, 1).reshape(-1, values.shape[1])
        each, freedom = np.arange(len(flat)), flat.shape[1] - 1
        with np.errstate(all="ignore"):  # A link that a series does not allow gives NaN, and is passed over.
            logs, complements = np.log(flat), np.log1p(-flat)
            linked = np.stack([flat, logs, logs - complements])
            log_jacobians = -np.stack([0 * flat, logs, logs + complements]).mean(axis=2)
            centred = linked - linked[:, :, :1]
            misfits = np.stack([(centred @ kernel.precision * centred).sum(axis=2) for kernel in kernels])
            evidence = freedom * (log_jacobians - np.log(np.maximum(misfits, 1e-300)) / 2)
        evidence += np.array([kernel.log_volume for kernel in kernels])[:, None, None]
        evidence[~np.isfinite(evidence)] = -np.inf
        evidence[0, 0, (flat == flat[:, :1]).all(axis=1)] = np.inf  # A constant comes back exactly.
        self._kernel, self._link = np.divmod(evidence.reshape(-1, len(flat)).argmax(axis=0), len(linked))
        self.linked, self._origin = centred[self._link, each], linked[self._link, each, :1]
        self.scale = np.sqrt(np.maximum(misfits[self._kernel, self._link, each], 0) / freedom)

    def by_kernel(self) -> list[tuple[_Weights, np.ndarray]]:
        """Each kernel, with the positions of the series that chose it."""
        return [(kernel, np.flatnonzero(self._kernel == index)) for index, kernel in enumerate(self._kernels)]

    def unlink(self, linked: np.ndarray) -> np.ndarray:
        """(n, p) -> (rows, p, k) in the solves' own units."""
        low, high = self.linked.min(axis=1, keepdims=True), self.linked.max(axis=1, keepdims=True)
        values = np.clip(linked, low - _REACH * (high - low), high + _REACH * (high - low)) + self._origin
        values[self._link == 1] = np.exp(np.clip(values[self._link == 1], -700, 700))
        values[self._link == 2] = special.expit(values[self._link == 2])
        return values.reshape(-1, self._outputs, values.shape[1]).transpose(0, 2, 1)


def _skewness(values: np.ndarray) -> float:
    offsets = values / np.abs(values).max()
    offsets -= offsets.mean()
    return float(np.mean(offsets**3) / max(np.mean(offsets**2) ** 1.5, 1e-300))
