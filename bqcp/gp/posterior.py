"""Conditioning a GP on observations, by one dense Cholesky factorisation.

GPyTorch's `ExactGP` is not used here. It predicts only at points, where quadrature needs integrals, and it
picks its solver and jitter from process-wide settings, which fits in threads cannot safely change.
"""

import math
from functools import cached_property

import torch
from torch import Tensor

from bqcp.gp.kernels import NoisyKernel, row_blocks


class ExactPosterior:
    """A zero-mean GP given targets (n,), or (n, K) columns that share their covariance (n, n).

    A quantity to predict, such as a value or an integral, is described by `cross`, its prior covariances
    with the n observations. A covariance that is not positive definite raises `torch.linalg.LinAlgError`.
    """

    def __init__(self, covariance: Tensor, targets: Tensor) -> None:
        self.factor, self.targets = torch.linalg.cholesky(covariance), targets

    def whiten(self, cross: Tensor) -> Tensor:
        """(..., n) -> (..., n), each vector multiplied by the inverse of the Cholesky factor."""
        rows = cross.reshape(-1, cross.shape[-1])
        return torch.linalg.solve_triangular(self.factor, rows.T, upper=False).T.reshape(cross.shape)

    def solve(self, columns: Tensor) -> Tensor:
        """(n,) or (n, K), multiplied by `precision`."""
        white = torch.linalg.solve_triangular(self.factor, columns.reshape(len(columns), -1), upper=False)
        return torch.linalg.solve_triangular(self.factor.T, white, upper=True).reshape(columns.shape)

    @cached_property
    def weights(self) -> Tensor:
        """(n,) or (n, K), the weight of each observation's covariance in the posterior mean."""
        return self.solve(self.targets)

    @cached_property
    def precision(self) -> Tensor:
        """(n, n), the inverse of the covariance."""
        return torch.cholesky_inverse(self.factor)

    def mean(self, cross: Tensor) -> Tensor:
        """(..., n) -> (...) or (..., K)."""
        return cross @ self.weights

    def variance(self, prior: Tensor, cross: Tensor) -> Tensor:
        """Prior variances (...) and cross (..., n) -> (...). Rounding can leave them slightly negative."""
        return prior - self.whiten(cross).square().sum(-1)

    def covariance(self, prior: Tensor, cross: Tensor, other: Tensor | None = None) -> Tensor:
        """Prior covariances (..., q, r), cross (..., q, n) and other (..., r, n) -> (..., q, r)."""
        white = self.whiten(cross)
        return prior - white @ (white if other is None else self.whiten(other)).mT

    def leave_one_out(self) -> tuple[Tensor, Tensor]:
        """Each target less its prediction from the others, (n,) or (n, K), and that error's variance (n,)."""
        variances = 1 / self.precision.diagonal().clamp_min(1e-300)
        return self.weights * (variances if self.targets.ndim == 1 else variances[:, None]), variances

    def log_marginal_likelihood(self) -> float:
        """Up to a constant that depends only on the number of targets."""
        columns = self.targets.numel() // len(self.targets)
        misfit = float((self.targets * self.weights).sum())
        return -0.5 * misfit - columns * float(self.factor.diagonal().log().sum())


class DiffusePosterior(ExactPosterior):
    """A GP whose constant mean and overall variance σ² have flat priors and are integrated out.

    Targets are (n,). Variances are in units of σ², of which `signal` is the estimate. This is
    ordinary kriging, and its marginal likelihood is the restricted likelihood (REML).
    """

    def __init__(self, covariance: Tensor, targets: Tensor) -> None:
        super().__init__(covariance, targets)
        columns = torch.stack([torch.ones_like(targets), targets], 1)
        ones, white = torch.linalg.solve_triangular(self.factor, columns, upper=False).unbind(1)
        self._constant_precision = float(ones @ ones)
        self.constant = float(ones @ white) / self._constant_precision
        self._white_ones, self.white_residuals = ones, white.add(ones, alpha=-self.constant)
        self.misfit = max(float(self.white_residuals @ self.white_residuals), 1e-300)
        self.signal = self.misfit / max(len(targets) - 1, 1)

    @cached_property
    def _constant_weights(self) -> Tensor:
        """(n,), the weights of the targets in the estimate of the constant."""
        ones = torch.linalg.solve_triangular(self.factor.T, self._white_ones[:, None], upper=True)
        return ones[:, 0] / self._constant_precision

    @cached_property
    def weights(self) -> Tensor:
        return torch.linalg.solve_triangular(self.factor.T, self.white_residuals[:, None], upper=True)[:, 0]

    @cached_property
    def precision(self) -> Tensor:
        """(n, n), the inverse of the covariance with the constant projected out."""
        weights = self._constant_weights
        return torch.cholesky_inverse(self.factor).addr_(weights, weights, alpha=-self._constant_precision)

    def mean(self, cross: Tensor) -> Tensor:
        return self.constant + cross @ self.weights

    def target_weights(self, cross: Tensor) -> Tensor:
        """(n,) -> (n,), the weights that give the posterior mean from the targets. They sum to 1."""
        weights = self.solve(cross)
        return weights + (1 - weights.sum()) * self._constant_weights

    def quadratic_form(self, columns: Tensor) -> Tensor:
        """(n, P) -> (P, P), columnsᵀ·precision·columns, which stays accurate when `precision` is not."""
        white = self.whiten(columns.T)
        white = white.addr(white @ self._white_ones, self._white_ones, alpha=-1 / self._constant_precision)
        return white @ white.T

    def _constant_error(self, white: Tensor) -> Tensor:
        """(..., n) -> (...), how far one standard deviation of the constant moves a prediction."""
        return (1 - white @ self._white_ones) / math.sqrt(self._constant_precision)

    def variance(self, prior: Tensor, cross: Tensor) -> Tensor:
        white = self.whiten(cross)
        return prior - white.square().sum(-1) + self._constant_error(white).square()

    def covariance(self, prior: Tensor, cross: Tensor, other: Tensor | None = None) -> Tensor:
        left = self.whiten(cross)
        right = left if other is None else self.whiten(other)
        shared = self._constant_error(left)[..., :, None] * self._constant_error(right)[..., None, :]
        return prior - left @ right.mT + shared

    def log_marginal_likelihood(self) -> float:
        volume = float(self.factor.diagonal().log().sum()) + 0.5 * math.log(self._constant_precision)
        return -volume - 0.5 * (len(self.targets) - 1) * math.log(self.misfit)


class ExactGP:
    """GP regression of targets (n,) or (n, K) on inputs x (n, d), at the kernel's present hyperparameters."""

    def __init__(
        self, kernel: NoisyKernel, x: Tensor, targets: Tensor, kind: type[ExactPosterior] = ExactPosterior
    ) -> None:
        self.kernel, self.x = kernel, x
        with torch.no_grad():
            self.posterior = kind(kernel.gram(x), targets)

    def predict(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The function's mean (m,) or (m, K) and variance (m,) at x (m, d). The noise is not included."""
        means, variances = [], []
        for block in row_blocks(x, len(self.x)):
            cross = self.kernel.forward(block, self.x)
            means.append(self.posterior.mean(cross))
            variances.append(self.posterior.variance(self.kernel.forward(block, block, diag=True), cross))
        return torch.cat(means), torch.cat(variances).clamp_min(0)
