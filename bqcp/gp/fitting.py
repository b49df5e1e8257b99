"""Fitting a kernel's hyperparameters: the mode of their posterior, by L-BFGS."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from bqcp.gp.kernels import NoisyKernel
from bqcp.gp.posterior import ExactPosterior
from bqcp.gp.priors import Hyperparameters

_PRIOR_RANGE = 6.0  # Hyperparameters stay within this many prior standard deviations of the prior mean.
_FAILED = 1e12  # The loss where the covariance cannot be factorised, which makes the line search step back.


@contextmanager
def gp_mode(device: torch.device | str = "cpu") -> Iterator[None]:
    """Compute on `device`, with autograd off but available, whatever the caller has made torch's default."""
    is_default = torch.empty(0).device == torch.device(device)  # A device context slows every operation.
    with nullcontext() if is_default else torch.device(device), torch.inference_mode(False), torch.no_grad():
        yield


def fit(
    kernel: NoisyKernel,
    blocks: Sequence[tuple[Tensor, Tensor]],
    *,
    iterations: int,
    tolerance: float = 1e-4,
    posterior: type[ExactPosterior] = ExactPosterior,
) -> None:
    """Move the kernel's hyperparameters from where they are towards their posterior mode.

    Each block holds inputs (n, d) and targets (n,) or (n, K). Blocks count as independent data sets, so a
    few random ones can stand for a table that is too large to factorise. The search stops once a step gains
    less than `tolerance` in log posterior for each target.
    """
    hyperparameters = Hyperparameters(kernel)
    size = sum(targets.numel() for _, targets in blocks)
    mean, root = hyperparameters.prior_mean, hyperparameters.prior_root
    prior_precision = torch.cholesky_inverse(root)

    def loss(vector: np.ndarray) -> tuple[float, np.ndarray]:
        hyperparameters.set(vector)
        offset = hyperparameters.get() - mean
        gradient = -prior_precision @ offset
        log_posterior = 0.5 * float(offset @ gradient)
        for x, targets in blocks:
            with torch.enable_grad():
                covariance = kernel.gram(x)
            try:
                conditioned = posterior(covariance.detach(), targets)
            except torch.linalg.LinAlgError:
                return _FAILED, np.zeros(len(vector))
            log_posterior += conditioned.log_marginal_likelihood()
            # The gradient with respect to the covariance is known, so autograd skips the factorisation.
            parts = torch.autograd.grad(
                covariance, hyperparameters.tensors, conditioned.likelihood_gradient(), materialize_grads=True
            )
            gradient += torch.cat(parts)
        return -log_posterior / size, -gradient.cpu().numpy() / size

    reach = _PRIOR_RANGE * root.norm(dim=1)
    bounds = torch.stack([mean - reach, mean + reach], 1).tolist()
    options = {"maxiter": iterations, "maxfun": 2 * iterations, "ftol": tolerance}
    kernel.requires_grad_(True)
    try:
        found = minimize(loss, hyperparameters.get().cpu().numpy(), jac=True, bounds=bounds, options=options)
    finally:
        kernel.requires_grad_(False)
    hyperparameters.set(found.x)
