"""Fitting a kernel's hyperparameters: the mode of their posterior, by L-BFGS."""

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


# Laplace's approximation to the posterior of a kernel's hyperparameters, for averaging over kernels.
#
# `fitting.fit` finds only the mode. Here the curvature is needed too, and once it is known, Fisher scoring
# finds the mode in a few steps. The curvature is the average information (Gilmour, Thompson and Cullis,
# 1995).

_NEGLIGIBLE_GAIN = 0.3  # The search stops when Newton's step expects less than this in log posterior.
_SMALLEST_STEP_GAIN = 0.1  # It also stops after a step that gained less than this.
# These are tried in turn: Levenberg-Marquardt damping, and the longest move in prior standard deviations.
_ATTEMPTS = ((1, 1.0), (10, 0.5), (100, 0.15))
# In successive halving, each round gives every kernel this many steps, and drops those that lag the best by
# this much in log evidence. A kernel that far behind would have a weight below 1 in 2,000.
_ROUNDS, _STEPS, _LAG = 10, 2, 8.0


class DifferentiableKernel(NoisyKernel):
    """A kernel with derivatives written by hand. Autograd would need one pass for each hyperparameter."""

    def linearize(self, x: Tensor) -> tuple[Tensor, RowDerivatives]:
        """`gram(x)`, and its derivatives at the present hyperparameters."""
        raise NotImplementedError


class LaplaceApproximation:
    """A Gaussian around the best hyperparameters so far, for targets (n,) at x (n, d).

    It starts where the kernel's hyperparameters are, and `optimize` leaves them at the best point. All
    vectors are in standardized coordinates, in which the prior is a standard normal. `log_prior` is the log
    of the kernel's own prior probability. A start that cannot be factorised raises `LinAlgError`.
    """

    def __init__(
        self, kernel: DifferentiableKernel, x: Tensor, targets: Tensor, log_prior: float = 0.0
    ) -> None:
        self.kernel, self.x, self.targets, self.log_prior = kernel, x, targets, log_prior
        self.hyperparameters = Hyperparameters(kernel)
        start = self.hyperparameters.get_standardized()
        self._move_to(start, *self.evaluate(start))

    def evaluate(self, point: Tensor) -> tuple[float, DiffusePosterior, RowDerivatives]:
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
                log_posterior, posterior, derivatives = self.evaluate(point)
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

    def sample(self, normal: Tensor) -> tuple[Tensor, float]:
        """The point for a standard normal vector, and the Gaussian's estimate of its log posterior."""
        offset = self._axes @ (normal * self._curvatures.rsqrt())
        return self.mode + offset, self.log_posterior - 0.5 * float(normal @ normal)


def successive_halving(
    fits: list[LaplaceApproximation], *, best_only: bool = False
) -> list[LaplaceApproximation]:
    """Optimise in rounds, and drop the kernels that cannot catch up with the best. The best comes first.

    With `best_only`, one that is behind is dropped as soon as its next step is not expected to catch up.
    """
    for _ in range(_ROUNDS):
        for fit in fits:
            fit.optimize(_STEPS)
        best = max(fit.log_evidence for fit in fits)
        hope, lag = (1, 0.0) if best_only else (2, _LAG)
        fits = [fit for fit in fits if fit.log_evidence + hope * fit.expected_gain >= best - lag]
    return sorted(fits, key=lambda fit: -fit.log_evidence)
