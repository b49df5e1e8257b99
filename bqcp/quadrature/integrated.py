"""The GP over (θ, x), and the GP over x that is its integral over θ.

`Study` and `risk_curve` have the threshold and the knobs for x. Only the factor k_θ depends on θ, so an
integral's moments are those of a point, with k_θ replaced by its kernel mean and kernel variance.
"""

import math
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from bqcp.gp.fitting import fit
from bqcp.gp.kernels import ARDKernel, Hyperparameter, NoisyKernel, normal_prior
from bqcp.gp.posterior import ExactPosterior
from bqcp.quadrature.kernels import ThetaKernel, equal, jitter

_CONSTANT_VARIANCE = 0.5  # The prior variance of the constant term, for values of unit variance.
_MIN_NOISE = 1e-7
_OVERCONFIDENT = 3.0  # Leave-one-out errors whose variance is this many times the GP's own fail its check.


class JointKernel(NoisyKernel):
    """k = k_x·(a + b·k_θ) + c·k_θ + a constant, with log-normal priors, for values of unit variance.

    Its rows are x followed by a node. k_x is Matérn-5/2. `column_knobs` gives each column of x the index of
    its lengthscale, whose prior median is `reach` times the diagonal of the unit cube. Stored studies hold
    the hyperparameters in this order: the log lengthscales; the logs of a, b, c and the noise; those of k_θ.
    """

    def __init__(self, theta: ThetaKernel, column_knobs: np.ndarray, reach: float = 0.25) -> None:
        super().__init__()
        count = int(column_knobs[-1]) + 1
        lengthscales = normal_prior([math.log(reach * math.sqrt(max(count - 1, 2)))] * count, 0.7)
        self.knob_kernel = ARDKernel(2.5, lengthscales, torch.from_numpy(column_knobs))
        # A longer lengthscale needs a larger variance a to vary as much over the cube.
        medians = [(reach / 0.25) ** 1.5, 0.04, 0.05, 0.006]
        self.log_variances = Hyperparameter(normal_prior(np.log(medians), [2.0, 1.5, 2.0, 2.5]))
        self.theta = theta

    def variances(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """a, b, c and the noise."""
        a, b, c, noise = self.log_variances.value.exp()
        return a, b, c, noise + _MIN_NOISE

    @property
    def noise(self) -> Tensor:
        return self.variances()[3]

    def knobs(self, x1: Tensor, x2: Tensor) -> Tensor:
        """k_x: (..., n, columns), (..., m, columns) -> (..., n, m)."""
        return self.knob_kernel.forward(x1, x2)

    def combine(self, k_x: Tensor | float, k_theta: Tensor) -> Tensor:
        """The covariance, from its two factors."""
        a, b, c, _ = self.variances()
        return k_x * (a + b * k_theta) + (c * k_theta + _CONSTANT_VARIANCE)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: object) -> Tensor:
        split = x1.shape[-1] - self.theta.measure.dimension
        k_x = self.knobs(x1[..., :split], x2[..., :split])
        k_theta = self.theta.forward(x1[..., split:], x2[..., split:], diag)
        return self.combine(k_x.diagonal(dim1=-2, dim2=-1) if diag else k_x, k_theta)

    def with_noise(self, covariance: Tensor) -> Tensor:
        noisy = covariance.clone()
        noisy.diagonal().add_(self.noise + jitter(covariance))
        return noisy

    def gram(self, x: Tensor) -> Tensor:
        return self.with_noise(self.forward(x, x))

    def fit(self, nodes: Tensor, x: Tensor, y: Tensor, iterations: int) -> None:
        """Move the hyperparameters from where they are towards their posterior mode, for values y (n,)."""
        fit(self, [(torch.cat([x, nodes], 1), y)], iterations=iterations)


class IntegratedGP:
    """The posterior given y (n,) at the first n rows of nodes (N, d) and x (N, columns).

    The other rows are pending. They are taken to come out at their predicted values (the kriging believer),
    which leaves the mean as it is and takes away the variance that they will.
    """

    def __init__(self, kernel: JointKernel, nodes: Tensor, x: Tensor, y: Tensor) -> None:
        self.kernel, self.nodes, self.x, self.y = kernel, nodes, x, y
        self.k_x, self.k_theta = kernel.knobs(x, x), kernel.theta.forward(nodes, nodes)
        covariance, count = kernel.with_noise(kernel.combine(self.k_x, self.k_theta)), len(y)
        self.jitter = jitter(covariance)
        self.observed = self.posterior = ExactPosterior(covariance[:count, :count], y)
        if count < len(x):
            expected = self.observed.mean(covariance[count:, :count])
            self.posterior = ExactPosterior(covariance, torch.cat([y, expected]))

    @cached_property
    def kernel_mean(self) -> Tensor:
        return self.kernel.theta.mean(self.nodes)

    @cached_property
    def kernel_variance(self) -> Tensor:
        return self.kernel.theta.variance()

    @property
    def weights(self) -> Tensor:
        return self.posterior.weights

    def integrated(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean (..., q) and covariance (..., q, q) of ∫f(θ, x)p(θ)dθ at x (..., q, columns)."""
        return self._moments(x, self.kernel_mean, self.kernel_variance)

    def at(self, nodes: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean (..., q) and covariance (..., q, q) at pairs of nodes (..., q, d) and x."""
        theta = self.kernel.theta
        cross = theta.forward(nodes.flatten(0, -2), self.nodes).reshape(*nodes.shape[:-1], -1)
        return self._moments(x, cross, theta.forward(nodes, nodes))

    def sweep(self, x: Tensor, k_theta: Tensor) -> Tensor:
        """The means (..., S) at each x (..., columns) and at S nodes, given their k_θ (S, N) to the rows."""
        offset = self.kernel.combine(0.0, k_theta)  # The covariance is affine in k_x too.
        slope = self.kernel.combine(1.0, k_theta) - offset
        return self.k_x_to_rows(x) @ (slope * self.weights).T + self.posterior.mean(offset)

    def integral_cross(self, x: Tensor) -> Tensor:
        """The prior covariances (..., N) of the integrals at x (..., columns) with the rows."""
        return self.kernel.combine(self.k_x_to_rows(x), self.kernel_mean)

    def reduction(self, x: Tensor, nodes: Tensor, rival: Tensor | None = None) -> Tensor:
        """The share (S,) of the integral's variance at x (1, columns) that a trial at each node removes.

        With a `rival` x, the variance of the difference between their integrals counts about twice as much.
        """
        kernel, theta, targets = self.kernel, self.kernel.theta, x if rival is None else torch.cat([x, rival])
        trials = kernel.combine(self.k_x_to_rows(x), theta.forward(nodes, self.nodes))
        among = self.posterior.covariance(
            kernel.combine(kernel.knobs(x, x), theta.forward(nodes, nodes)), trials
        )
        variances = among.diagonal().clamp_min(0) + (kernel.noise + 10 * self.jitter)
        prior = kernel.combine(kernel.knobs(targets, x), theta.mean(nodes))
        cross = self.posterior.covariance(prior, self.integral_cross(targets), trials)
        contrasts = x.new_tensor([[1.0]] if rival is None else [[0.7, 0.0], [1.0, -1.0]])
        total = (contrasts @ self.integrated(targets)[1] * contrasts).sum().clamp_min(1e-12)
        return (contrasts @ cross).square().sum(0) / variances / total

    def understands_theta(self) -> bool:
        """The leave-one-out check: error bars are fair, and θ either does not matter or is well predicted."""
        kernel, count = self.kernel, len(self.y)
        errors, variances = self.observed.leave_one_out()
        if (errors.square() / variances).mean() > _OVERCONFIDENT:
            return False
        without, with_theta = kernel.combine(1.0, self.x.new_tensor([0.0, 1.0]))
        if with_theta - without < 0.005 * (without - _CONSTANT_VARIANCE):
            return True
        white = kernel.combine(self.k_x[:count, :count], equal(self.nodes[:count], self.nodes[:count]))
        blind_errors, _ = ExactPosterior(kernel.with_noise(white), self.y).leave_one_out()
        return bool(errors.abs().mean() < 0.9 * blind_errors.abs().mean())

    def k_x_to_rows(self, x: Tensor) -> Tensor:
        """(..., columns) -> (..., N)."""
        return self.kernel.knobs(x.flatten(0, -2), self.x).reshape(*x.shape[:-1], -1)

    def _moments(self, x: Tensor, theta_to_rows: Tensor, theta_within: Tensor) -> tuple[Tensor, Tensor]:
        cross = self.kernel.combine(self.k_x_to_rows(x), theta_to_rows)
        k_x = self.kernel.knobs(x, x) if x.shape[-2] > 1 else x.new_ones(*x.shape[:-1], 1)
        return self.posterior.mean(cross), self.posterior.covariance(
            self.kernel.combine(k_x, theta_within), cross
        )
