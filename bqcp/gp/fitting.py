"""Fitting a kernel's hyperparameters: the mode of their posterior.

`fit` takes any kernel, and runs L-BFGS with autograd. `LaplaceApproximation` is for choosing among kernels,
which needs the curvature too: the average information (Gilmour, Thompson and Cullis, 1995). With that and
derivatives written by hand, Fisher scoring finds the mode of a small GP in about a quarter of the time.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from bqcp.gp.kernels import Hyperparameters, NoisyKernel, RowDerivatives
from bqcp.gp.posterior import DiffusePosterior, ExactPosterior

_PRIOR_RANGE = 6.0  # Hyperparameters stay within this many prior standard deviations of the prior mean.
_FAILED = 1e12  # The loss where the covariance cannot be factorised, which makes the line search step back.
# Fisher scoring stops when a step is expected to gain less than this in log posterior, or has gained less.
_NEGLIGIBLE_GAIN, _SMALLEST_STEP_GAIN = 0.3, 0.1
# These are tried in turn: Levenberg-Marquardt damping, and the longest move in prior standard deviations.
_ATTEMPTS = ((1, 1.0), (10, 0.5), (100, 0.15))
# Rival kernels are compared after every few steps. The evidence of one that is still moving is rough, so it
# is dropped only if it would lag by this much after gaining twice what it expects.
_ROUNDS, _STEPS, _LAG = 10, 2, 8.0


@contextmanager
def gp_mode(device: torch.device | str = "cpu") -> Iterator[None]:
    """Compute on `device`, with autograd off but available, whatever the caller has made torch's default."""
    is_default = torch.empty(0).device == torch.device(device)  # A device context slows every operation.
    with nullcontext() if is_default else torch.device(device), torch.inference_mode(False), torch.no_grad():
        yield


def fit(
    kernel: NoisyKernel, blocks: Sequence[tuple[Tensor, Tensor]], *, iterations: int, tolerance: float = 1e-4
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
                posterior = ExactPosterior(covariance.detach(), targets)
            except torch.linalg.LinAlgError:
                return _FAILED, np.zeros(len(vector))
            log_posterior += posterior.log_marginal_likelihood()
            # The gradient with respect to the covariance is known, so autograd skips the factorisation.
            weights = posterior.weights.reshape(len(x), -1)
            slope = torch.addmm(
                posterior.precision.T, weights, weights.T, beta=-weights.shape[1] / 2, alpha=0.5
            )
            parts = torch.autograd.grad(covariance, hyperparameters.tensors, slope, materialize_grads=True)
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


class LaplaceApproximation:
    """A Gaussian around the best hyperparameters so far, for targets (n,) at x (n, d).

    It starts where the kernel's hyperparameters are, and `optimize` leaves them at the best point. All
    vectors are in standardized coordinates, in which the prior is a standard normal. `log_prior` is the log
    of the kernel's own prior probability. A start that cannot be factorised raises `LinAlgError`.
    """

    def __init__(self, kernel: NoisyKernel, x: Tensor, targets: Tensor, log_prior: float = 0.0) -> None:
        self.kernel, self.x, self.targets, self.log_prior = kernel, x, targets, log_prior
        self.hyperparameters = Hyperparameters(kernel)
        start = self.hyperparameters.get_standardized()
        self._move_to(start, *self._evaluate(start))

    def _evaluate(self, point: Tensor) -> tuple[float, DiffusePosterior, RowDerivatives]:
        """Set the hyperparameters. Gives their unnormalised log posterior, the GP and its derivatives."""
        self.hyperparameters.set_standardized(point)
        covariance, derivatives = self.kernel.linearize(self.x)
        posterior = DiffusePosterior(covariance, self.targets)
        return posterior.log_marginal_likelihood() - 0.5 * float(point @ point), posterior, derivatives

    def _move_to(
        self, point: Tensor, log_posterior: float, posterior: DiffusePosterior, derivatives: RowDerivatives
    ) -> None:
        self.mode, self.log_posterior, self.posterior = point, log_posterior, posterior
        alpha, precision = posterior.weights, posterior.precision
        weights = torch.stack([alpha.expand_as(precision), precision])
        moved, traced = derivatives(weights) @ self.hyperparameters.prior_root
        freedom, gains = len(alpha) - 1, alpha @ moved / posterior.misfit
        gradient = 0.5 * (freedom * gains - traced.sum(0)) - point
        # The part of a derivative that only rescales the covariance carries no information.
        moved = moved.addr(self.targets, gains, alpha=-1)
        information = posterior.quadratic_form(moved) * (0.5 * freedom / posterior.misfit)
        spectrum, self._axes = torch.linalg.eigh(information)
        self._curvatures, self._slopes = spectrum.clamp_min(0) + 1, gradient @ self._axes
        self.expected_gain = 0.5 * float(self._slopes @ (self._slopes / self._curvatures))
        self.log_evidence = log_posterior - 0.5 * float(self._curvatures.log().sum()) + self.log_prior

    def optimize(self, steps: int) -> None:
        """Take up to `steps` damped Newton steps."""
        for _ in range(steps):
            if self.expected_gain < _NEGLIGIBLE_GAIN:
                return
            if self._step() < _SMALLEST_STEP_GAIN:
                self.expected_gain = 0.0

    def _step(self) -> float:
        """Move uphill if that is possible, and give the gain."""
        for damping, length in _ATTEMPTS:
            step = self._axes @ (self._slopes / (self._curvatures + damping))
            point = self.mode + step * (length / max(1, 1.2 * float(step.abs().max())))
            try:
                log_posterior, posterior, derivatives = self._evaluate(point)
            except torch.linalg.LinAlgError:
                continue
            if (gain := log_posterior - self.log_posterior) > 0:
                self._move_to(point, log_posterior, posterior, derivatives)
                return gain
        self.hyperparameters.set_standardized(self.mode)
        return -math.inf

    @property
    def effective_parameters(self) -> float:
        """How many hyperparameters the targets determined, as opposed to the prior."""
        return float((1 - 1 / self._curvatures).sum())


def race(fits: list[LaplaceApproximation]) -> list[LaplaceApproximation]:
    """Optimise rival kernels, and drop those that cannot catch up. The one with most evidence comes first."""
    for _ in range(_ROUNDS):
        for fit in fits:
            fit.optimize(_STEPS)
        best = max(fit.log_evidence for fit in fits)
        fits = [fit for fit in fits if fit.log_evidence + 2 * fit.expected_gain >= best - _LAG]
    return sorted(fits, key=lambda fit: -fit.log_evidence)
