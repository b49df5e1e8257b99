"""A GP of one outcome over (θ, x), and the GP over x that is its integral over θ.

    k = k_x(x, x′)·(a + b·k_θ(θ, θ′)) + c·k_θ(θ, θ′) + a constant

Only k_θ depends on θ, so the integral's moments are those of a point with k_θ replaced by its kernel mean
and kernel variance.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from gpytorch.kernels import Kernel
from gpytorch.priors import NormalPrior
from scipy.optimize import minimize
from torch import Tensor

from bqcp.quadrature.kernels import ThetaKernel
from bqcp.quadrature.stationary import profile

_LEVEL = 0.5  # the prior variance of the constant, for values of unit variance
_NOISE_FLOOR = 1e-7


@contextmanager
def surrogate_mode() -> Iterator[None]:
    """Compute on the CPU, with autograd off but at hand, whatever the caller has made torch's default."""
    device = nullcontext() if torch.empty(0).is_cpu else torch.device("cpu")  # It slows every operation.
    with device, torch.inference_mode(False), torch.no_grad():
        yield


class JointKernel(Kernel):
    """The covariance above and the noise, with log-normal priors, for values of unit variance.

    k_x is Matérn-5/2 with a lengthscale a knob, whose prior median is `reach` times the space's diagonal.
    """

    def __init__(self, theta: ThetaKernel, column_knobs: np.ndarray, reach: float = 0.25) -> None:
        super().__init__()
        self.theta = theta
        self.column_knobs = torch.from_numpy(column_knobs)
        knobs = int(column_knobs[-1]) + 1
        self._add("log_lengthscale", [reach * math.sqrt(max(knobs - 1, 2))] * knobs, [0.7] * knobs)
        self._add("log_variances", [(reach / 0.25) ** 1.5, 0.04, 0.05, 0.006], [2.0, 1.5, 2.0, 2.5])

    def _add(self, name: str, medians: list[float], spreads: list[float]) -> None:
        centre = torch.tensor(medians, dtype=torch.float64).log()
        self.register_parameter(name, torch.nn.Parameter(centre.clone()))
        self.register_prior(f"{name}_prior", NormalPrior(centre, centre.new_tensor(spreads)), name)

    def variances(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """a, b, c and the noise."""
        a, b, c, noise = self.log_variances.exp()
        return a, b, c, noise + _NOISE_FLOOR

    def knobs(self, x1: Tensor, x2: Tensor) -> Tensor:
        """k_x: (..., n, columns), (..., m, columns) -> (..., n, m)."""
        stretch = torch.exp(-self.log_lengthscale)[self.column_knobs]
        x1, x2 = x1 * stretch, x2 * stretch
        squared = x1.square().sum(-1)[..., :, None] + x2.square().sum(-1)[..., None, :] - 2 * x1 @ x2.mT
        return profile(2.5, squared)

    def combine(self, k_x: Tensor | float, k_theta: Tensor) -> Tensor:
        a, b, c, _ = self.variances()
        return k_x * (a + b * k_theta) + (c * k_theta + _LEVEL)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        """Rows are x followed by a node."""
        split = len(self.column_knobs)
        k_theta = self.theta.forward(x1[..., split:], x2[..., split:])
        full = self.combine(self.knobs(x1[..., :split], x2[..., :split]), k_theta)
        return full.diagonal(dim1=-2, dim2=-1) if diag else full

    def with_noise(self, covariance: Tensor) -> Tensor:
        return covariance + torch.diag(self.variances()[3] + 1e-11 * covariance.diagonal().detach())

    def noisy_factor(self, covariance: Tensor) -> Tensor:
        return torch.linalg.cholesky(self.with_noise(covariance))

    def flat(self) -> np.ndarray:
        return torch.cat([parameter.detach() for parameter in self.parameters()]).numpy()

    def set_flat(self, vector: np.ndarray) -> None:
        torch.nn.utils.vector_to_parameters(torch.tensor(vector, dtype=torch.float64), self.parameters())

    def fit(self, nodes: Tensor, x: Tensor, y: Tensor, iterations: int) -> None:
        """Climb the posterior density of the hyperparameters, from where they are, for values y (n,)."""
        parameters, rows = list(self.parameters()), torch.cat([x, nodes], 1)
        priors = {id(closure(module)): prior for _, module, prior, closure, _ in self.named_priors()}
        centre = torch.cat([priors[id(parameter)].loc for parameter in parameters]).numpy()
        spread = torch.cat([priors[id(parameter)].scale for parameter in parameters]).numpy()

        def objective(vector: np.ndarray) -> tuple[float, np.ndarray]:
            self.set_flat(vector)
            with torch.enable_grad():
                covariance = self.with_noise(self.forward(rows, rows))
                factor = torch.linalg.cholesky(covariance.detach())
                inverse = torch.cholesky_inverse(factor)
                weights = inverse @ y
                loss = float(0.5 * y @ weights + factor.diagonal().log().sum())
                # The slope in the covariance is known, which spares autograd the Cholesky factor.
                linear = 0.5 * (covariance * (inverse - torch.outer(weights, weights))).sum()
                parts = torch.autograd.grad(linear, parameters, materialize_grads=True)
            z = (vector - centre) / spread
            return loss + 0.5 * float(z @ z), torch.cat(parts).numpy() + z / spread

        bounds = np.column_stack([centre - 6 * spread, centre + 6 * spread])
        options = {"maxiter": iterations, "maxfun": 2 * iterations, "ftol": 1e-4}
        self.set_flat(minimize(objective, self.flat(), jac=True, bounds=bounds, options=options).x)


class Surrogate:
    """The posterior of a zero-mean GP given y (n,) at the first n rows of nodes (N, d) and x (N, columns).

    The other rows are pending. They are believed to come out at their predicted values, which leaves the
    mean as it is and takes away the variance that they will.
    """

    def __init__(self, kernel: JointKernel, nodes: Tensor, x: Tensor, y: Tensor) -> None:
        self.kernel, self.nodes, self.x, self.y = kernel.requires_grad_(False), nodes, x, y
        self.kernel_mean, self.kernel_variance = kernel.theta.mean(nodes), kernel.theta.variance()
        self.k_x, self.k_theta = kernel.knobs(x, x), kernel.theta.forward(nodes, nodes)
        self.factor = kernel.noisy_factor(kernel.combine(self.k_x, self.k_theta))
        self.weights = x.new_zeros(len(x))
        self.weights[: len(y)] = torch.cholesky_solve(y[:, None], self.factor[: len(y), : len(y)])[:, 0]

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
        a, b, c, _ = self.kernel.variances()
        offsets = (c * k_theta + _LEVEL) @ self.weights
        return self.k_x_to_rows(x) @ ((a + b * k_theta) * self.weights).T + offsets

    def reduction(self, x: Tensor, nodes: Tensor, rival: Tensor | None = None) -> Tensor:
        """The share (S,) of the integral's variance at x (1, columns) that a trial at each node removes.

        With a `rival` x, the variance of the difference between their integrals counts as well.
        """
        kernel, theta = self.kernel, self.kernel.theta
        points = x if rival is None else torch.cat([x, rival])
        trial = self._whiten(kernel.combine(self.k_x_to_rows(x), theta.forward(nodes, self.nodes)))
        integral = self._whiten(kernel.combine(self.k_x_to_rows(points), self.kernel_mean))
        cross = kernel.combine(kernel.knobs(points, x), theta.mean(nodes)) - integral @ trial.T
        own = kernel.combine(1.0, theta.forward(nodes, nodes, diag=True)) - trial.square().sum(-1)
        contrasts = x.new_tensor([[1.0]] if rival is None else [[0.7, 0.0], [1.0, -1.0]])
        total = (contrasts @ self.integrated(points)[1] * contrasts).sum().clamp_min(1e-12)
        return (contrasts @ cross).square().sum(0) / (own.clamp_min(0) + kernel.variances()[3]) / total

    def understands_theta(self) -> bool:
        """The leave-one-out check: error bars are fair, and θ either does not matter or is well predicted."""
        count, (a, b, c, _) = len(self.y), self.kernel.variances()
        inverse = torch.cholesky_inverse(self.factor[:count, :count])
        errors = self.weights[:count] / inverse.diagonal()
        if (errors.square() * inverse.diagonal()).mean() > 3:
            return False
        if b + c < 0.005 * a:
            return True
        white = ThetaKernel.forward(self.kernel.theta, self.nodes[:count], self.nodes[:count])
        blind = torch.cholesky_inverse(
            self.kernel.noisy_factor(self.kernel.combine(self.k_x[:count, :count], white))
        )
        return bool(errors.abs().mean() < 0.9 * (blind @ self.y / blind.diagonal()).abs().mean())

    def k_x_to_rows(self, x: Tensor) -> Tensor:
        return self.kernel.knobs(x.reshape(-1, x.shape[-1]), self.x).reshape(*x.shape[:-1], -1)

    def _whiten(self, cross: Tensor) -> Tensor:
        flat = cross.reshape(-1, cross.shape[-1])
        return torch.linalg.solve_triangular(self.factor.T, flat, upper=True, left=False).reshape(cross.shape)

    def _moments(self, x: Tensor, theta_to_rows: Tensor, theta_within: Tensor) -> tuple[Tensor, Tensor]:
        cross = self.kernel.combine(self.k_x_to_rows(x), theta_to_rows)
        whitened = self._whiten(cross)
        k_x = self.kernel.knobs(x, x) if x.shape[-2] > 1 else torch.ones_like(x[..., :1])
        return cross @ self.weights, self.kernel.combine(k_x, theta_within) - whitened @ whitened.mT
