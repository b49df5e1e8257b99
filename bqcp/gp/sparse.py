"""A sparse GP for tables too large to factorise, in time and memory linear in the rows.

The approximation is FITC (the fully independent training conditional of Snelson and Ghahramani, 2006).
GPyTorch's `InducingPointKernel` is not used, because it holds the covariances of all rows at once and gives
no leave-one-out errors.
"""

import torch
from scipy.linalg import lapack
from torch import Tensor

from bqcp.gp.kernels import RegressionKernel, kernel_matrix

_BLOCK_ROWS = 1_024  # Rows are processed this many at a time.
_JITTER = 1e-8  # Added to the variance of each inducing point, relative to the kernel's variance.
# A candidate is redundant once its variance given the chosen points is below either of these shares.
_REDUNDANT_SHARE_OF_NOISE = 1e-3
_REDUNDANT_SHARE_OF_VARIANCE = 1e-7


def select_inducing_points(kernel: RegressionKernel, candidates: Tensor, count: int) -> Tensor:
    """At most `count` of the candidates (c, d), chosen by a pivoted Cholesky factorisation.

    Each point is the candidate with the largest variance given the points before it.
    """
    tolerance = max(
        _REDUNDANT_SHARE_OF_NOISE * float(kernel.noise),
        _REDUNDANT_SHARE_OF_VARIANCE * float(kernel.outputscale),
    )
    covariance = kernel_matrix(kernel, candidates, candidates).numpy()
    _, pivots, rank, _ = lapack.dpstrf(covariance.T, tol=tolerance, overwrite_a=True)
    return candidates[pivots[: min(max(rank, 1), count)] - 1]  # LAPACK counts from 1.


class SparseGP:
    """GP regression of targets (n, K) on inputs x (n, d), through inducing points (m, d).

    This is a Bayesian linear model on each row's covariances with the inducing points. The variance that
    those points leave unexplained at a row is added to that row's noise. The posterior mean at a new row is
    its covariances with the inducing points times `weights` (m, K).
    """

    def __init__(self, kernel: RegressionKernel, x: Tensor, targets: Tensor, inducing: Tensor) -> None:
        self.kernel, self.x, self.targets, self.inducing = kernel, x, targets, inducing
        prior = kernel_matrix(kernel, inducing, inducing)
        prior.diagonal().add_(_JITTER * kernel.outputscale)
        self._prior_factor = torch.linalg.cholesky(prior)

        # The weights of the whitened covariances have a standard normal prior, and this posterior precision.
        self._precision = torch.eye(len(inducing), dtype=x.dtype)
        moments = x.new_zeros(len(inducing), targets.shape[1])
        noises = []
        for block, block_targets in zip(x.split(_BLOCK_ROWS), targets.split(_BLOCK_ROWS), strict=True):
            features = _solve_lower(self._prior_factor, kernel_matrix(kernel, block, inducing).T)
            noise = kernel.noise + (kernel.outputscale - features.square().sum(0)).clamp_min(0)
            weighted = features / noise
            self._precision.addmm_(weighted, features.T)
            moments.addmm_(weighted, block_targets)
            noises.append(noise)
        self._noises = torch.cat(noises)

        precision_factor = torch.linalg.cholesky(self._precision)
        self._factor = self._prior_factor @ precision_factor
        whitened = _solve_lower(precision_factor, moments)
        self.weights = torch.linalg.solve_triangular(self._factor.T, whitened, upper=True)

    def leave_one_out(self) -> tuple[Tensor, Tensor]:
        """Each target less its prediction from the others (n, K), and that error's variance (n,)."""
        means, mean_variances = [], []
        for block in self.x.split(_BLOCK_ROWS):
            cross = kernel_matrix(self.kernel, block, self.inducing)
            means.append(cross @ self.weights)
            mean_variances.append(_solve_lower(self._factor, cross.T).square().sum(0))
        leverage = torch.cat(mean_variances) / self._noises
        remainder = (1 - leverage).clamp_min(1e-12)
        return (self.targets - torch.cat(means)) / remainder[:, None], self._noises / remainder

    def variance_root(self) -> Tensor:
        """R (m, m), such that the data lower the variance at a row with covariances k (m,) by |k·R|²."""
        values, vectors = torch.linalg.eigh(self._precision)
        explained = vectors * (1 - 1 / values).clamp_min(0).sqrt()
        return torch.linalg.solve_triangular(self._prior_factor.T, explained, upper=True)


def _solve_lower(factor: Tensor, columns: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(factor, columns, upper=False)
