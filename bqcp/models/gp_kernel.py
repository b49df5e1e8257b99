"""Learn a GP's lengthscales, amplitude and noise from the marginal likelihood.

GPyTorch supplies the kernel and its gradients. The solves are plain Cholesky factorisations, because
GPyTorch chooses its solver through process-wide settings, which fits in threads cannot safely change.
"""

import numpy as np
import torch
from gpytorch.constraints import Positive
from gpytorch.kernels import MaternKernel
from scipy.optimize import minimize

from bqcp.models.gp_posterior import Kernel

_WARM_UP_ROWS = 300  # most steps are taken on this many rows, where they are cheap
_BLOCK_ROWS = 1_000
_MIN_NOISE = 1e-6  # relative to the target's variance


def fit_kernel(rows: np.ndarray, targets: np.ndarray, smoothness: float, rng: np.random.Generator) -> Kernel:
    """The posterior mode for (n, d) rows and (n, K) standardised targets that share one kernel.

    A large table is represented by up to three random blocks, whose likelihoods are multiplied.
    """
    n, d = rows.shape
    order = rng.permutation(n)
    count = int(np.clip(n // (4 * _BLOCK_ROWS), 1, 3))
    blocks = np.split(order[: count * _BLOCK_ROWS], count)
    # Logs of d lengthscales, the amplitude's variance and the noise's. Distances grow as the root of d,
    # and with few rows a column the lengthscales are held closer together.
    centre = np.r_[np.full(d, 0.5 * np.log(d) + 0.7), 0.0, -3.0]
    spread = np.r_[np.full(d, min(1.5, 0.5 * np.sqrt(len(blocks[0]) / d))), 2.0, 3.0]
    bounds = [(-6.0, 10.0)] * d + [(-8.0, 8.0), (np.log(_MIN_NOISE), 2.0)]
    module = MaternKernel(smoothness, ard_num_dims=d, lengthscale_constraint=Positive(torch.exp, torch.log))
    module.double()

    def loss(logs: np.ndarray, parts: list[np.ndarray]) -> tuple[float, np.ndarray]:
        distance = (logs - centre) / spread
        value, gradient = 0.5 * distance @ distance, distance / spread
        for part in parts:
            block_value, block_gradient = _negative_evidence(module, logs, rows[part], targets[part])
            value, gradient = value + block_value, gradient + block_gradient
        size = sum(map(len, parts)) * targets.shape[1]
        return value / size, gradient / size

    stages = [([order[:_WARM_UP_ROWS]], 60)] + [(blocks, 20)] * (n > _WARM_UP_ROWS)
    logs = np.r_[centre[:-1], -2.0]
    for parts, steps in stages:
        options = {"maxfun": steps, "ftol": 2e-5, "gtol": 2e-4}
        logs = minimize(loss, logs, (parts,), "L-BFGS-B", jac=True, bounds=bounds, options=options).x
    return Kernel(np.exp(logs[:d]), float(np.exp(logs[d])), float(np.exp(logs[d + 1])), smoothness)


def _negative_evidence(
    module: MaternKernel, logs: np.ndarray, rows: np.ndarray, targets: np.ndarray
) -> tuple[float, np.ndarray]:
    """Minus the log marginal likelihood, up to a constant, and its gradient in the logs."""
    variance, noise = np.exp(logs[-2:])
    x, y = torch.from_numpy(rows), torch.from_numpy(targets)
    with torch.enable_grad():
        module.raw_lengthscale.data = torch.tensor(logs[None, :-2])
        correlation = module.forward(x, x)
    covariance = correlation.detach() * variance
    covariance.diagonal().add_(noise)
    factor, failed = torch.linalg.cholesky_ex(covariance)
    if failed:
        return 1e12, np.zeros(len(logs))  # the line search steps back
    weights = torch.cholesky_solve(y, factor)
    value = 0.5 * (y * weights).sum() + y.shape[1] * factor.diagonal().log().sum()
    # The gradient in the covariance is known, which spares differentiating the factorisation.
    slope = torch.cholesky_inverse(factor).T.addmm_(weights, weights.T, beta=y.shape[1] / 2, alpha=-0.5)
    (lengths,) = torch.autograd.grad(correlation, module.raw_lengthscale, slope)
    amplitude = torch.dot(slope.reshape(-1), correlation.detach().reshape(-1))
    gradient = np.r_[variance * lengths[0].numpy(), variance * float(amplitude), noise * float(slope.trace())]
    return float(value), gradient
