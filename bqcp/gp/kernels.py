"""GPyTorch's RBF and Matérn kernels, with the ways of scaling their inputs that bqcp uses.

Call `kernel.forward(a, b)` for a dense matrix. Calling the kernel itself gives GPyTorch's lazy operator.
"""

import math
from functools import cache

import torch
from gpytorch.constraints import Positive
from gpytorch.kernels import Kernel, MaternKernel, RBFKernel
from torch import Tensor

from bqcp.gp.priors import GaussianPrior, add_hyperparameter

RBF = math.inf  # The RBF kernel is the Matérn kernel of infinite smoothness.
BLOCK_ENTRIES = 2**18  # Large kernel matrices are computed in blocks of this size, which stay in the cache.


@cache
def _unit_kernel(smoothness: float, device: torch.device) -> Kernel:
    with torch.device(device), torch.inference_mode(False):
        options = {"lengthscale_constraint": Positive(transform=None)}
        kernel = RBFKernel(**options) if smoothness == RBF else MaternKernel(smoothness, **options)
        return kernel.double().initialize(raw_lengthscale=1.0).requires_grad_(False)


def correlation(smoothness: float, a: Tensor, b: Tensor, diag: bool = False) -> Tensor:
    """The kernel of unit lengthscale and variance: (..., n, d), (..., m, d) -> (..., n, m).

    `smoothness` is 0.5, 1.5, 2.5 or RBF.
    """
    return _unit_kernel(smoothness, a.device).forward(a, b, diag=diag)


class StationaryKernel(Kernel):
    """An RBF or Matérn kernel of unit variance on linearly mapped inputs.

    `scaling` is (d,) inverse lengthscales, or a (d, r) projection. With `product`, the kernel is a product
    of one kernel for each axis, and not a function of the distance.
    """

    def __init__(self, smoothness: float, scaling: Tensor | None = None, *, product: bool = False) -> None:
        super().__init__()
        self.smoothness, self.product, self._scaling = smoothness, product, scaling

    @property
    def scaling(self) -> Tensor:
        """Subclasses compute it from their hyperparameters."""
        assert self._scaling is not None
        return self._scaling

    def scale(self, x: Tensor) -> Tensor:
        """(..., d) -> (..., d) or (..., r), the inputs in units of the lengthscales."""
        scaling = self.scaling
        return x * scaling if scaling.ndim == 1 else x @ scaling

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: object) -> Tensor:
        a = self.scale(x1)
        b = a if x2 is x1 else self.scale(x2)
        if not self.product:
            return correlation(self.smoothness, a, b, diag)
        by_axis = correlation(self.smoothness, a.mT[..., None], b.mT[..., None], diag)
        return by_axis.prod(-2 if diag else -3)

    def row_log_derivatives(self, x: Tensor, weights: Tensor) -> Tensor:
        """Σⱼ weights[i, j]·∂log k(xᵢ, xⱼ)/∂hyperparameter, for x (n, d): (..., n, n) -> (..., n, P)."""
        raise NotImplementedError


def _log_slope(smoothness: float, x: Tensor) -> Tensor:
    """(..., n, d) -> (..., n, n), the derivative of the log of `correlation` by the squared distance."""
    if smoothness == RBF:
        return x.new_tensor(-0.5)
    r = math.sqrt(2 * smoothness) * torch.cdist(x, x, compute_mode="donot_use_mm_for_euclid_dist")
    if smoothness == 0.5:
        return torch.where(r > 1e-9, -0.5 / r, 0)
    return -1.5 / (1 + r) if smoothness == 1.5 else -2.5 * (1 + r) / (3 + r * (3 + r))


def _pair_sums(weights: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Σⱼ weights[i,j]·(a[i]−a[j])·(b[i]−b[j]) for each column: (..., n, n), (n, P), (n, P) -> (..., n, P)."""
    both = a * b
    return both * weights.sum(-1, keepdim=True) - a * (weights @ b) - b * (weights @ a) + weights @ both


class ARDKernel(StationaryKernel):
    """A stationary kernel with learned lengthscales (automatic relevance determination).

    `prior` is on the P log lengthscales. `groups` (d,) holds the index of each column's lengthscale. By
    default each column has its own.
    """

    def __init__(
        self, smoothness: float, prior: GaussianPrior, groups: Tensor | None = None, *, product: bool = False
    ) -> None:
        super().__init__(smoothness, product=product)
        add_hyperparameter(self, "log_lengthscale", prior)
        self.groups = torch.arange(len(prior.loc)) if groups is None else groups

    @property
    def scaling(self) -> Tensor:
        return torch.exp(-self.log_lengthscale)[self.groups]

    def row_log_derivatives(self, x: Tensor, weights: Tensor) -> Tensor:
        x = self.scale(x)
        if self.product:
            axes = x.T[..., None]
            slopes = (axes - axes.mT).square() * _log_slope(self.smoothness, axes)
            by_column = torch.einsum("wij,dij->wid", weights, slopes)
        else:
            by_column = _pair_sums(weights * _log_slope(self.smoothness, x), x, x)
        by_group = x.new_zeros(*by_column.shape[:-1], len(self.log_lengthscale))
        return by_group.index_add_(-1, self.groups, by_column, alpha=-2)


class ProjectionKernel(StationaryKernel):
    """A stationary kernel on `rank` learned linear combinations of the inputs.

    `prior` is on the (d, rank) projection, flattened.
    """

    def __init__(self, smoothness: float, prior: GaussianPrior, rank: int) -> None:
        super().__init__(smoothness)
        add_hyperparameter(self, "projection", prior)
        self.rank = rank

    @property
    def scaling(self) -> Tensor:
        return self.projection.view(-1, self.rank)

    def row_log_derivatives(self, x: Tensor, weights: Tensor) -> Tensor:
        projected = self.scale(x)
        weights = weights * _log_slope(self.smoothness, projected)
        return 2 * _pair_sums(weights, x.repeat_interleave(self.rank, 1), projected.repeat(1, x.shape[1]))


class NoisyKernel(Kernel):
    """The kernel of a function that is observed with independent noise. This is what `fit` takes."""

    @property
    def noise(self) -> Tensor:
        """The variance of the noise, a scalar."""
        raise NotImplementedError

    def gram(self, x: Tensor) -> Tensor:
        """(n, d) -> (n, n), the covariance of observations, noise included."""
        covariance = self.forward(x, x) if torch.is_grad_enabled() else kernel_matrix(self, x, x)
        if covariance.requires_grad:
            return covariance + torch.diag(self.noise.expand(len(x)))
        covariance.diagonal().add_(self.noise)
        return covariance


class RegressionKernel(NoisyKernel):
    """A multiple of a stationary kernel, and noise. `prior` is on the logs of those two variances."""

    def __init__(self, stationary: StationaryKernel, prior: GaussianPrior, *, min_noise: float = 0.0) -> None:
        super().__init__()
        add_hyperparameter(self, "log_variances", prior)
        self.stationary, self.min_noise = stationary, min_noise

    @property
    def outputscale(self) -> Tensor:
        return self.log_variances[0].exp()

    @property
    def noise(self) -> Tensor:
        return self.log_variances[1].exp() + self.min_noise

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: object) -> Tensor:
        return self.outputscale * self.stationary.forward(x1, x2, diag)


def row_blocks(x: Tensor, width: int) -> tuple[Tensor, ...]:
    """The rows of x, few enough at a time for a matrix with `width` columns."""
    return x.split(max(256, BLOCK_ENTRIES // max(1, width)))


def kernel_matrix(kernel: Kernel, a: Tensor, b: Tensor) -> Tensor:
    """`kernel.forward(a, b)` for (n, d) and (m, d), without temporary matrices of the result's size."""
    blocks = row_blocks(a, len(b))
    if len(blocks) == 1:
        return kernel.forward(a, b)
    result = a.new_empty(len(a), len(b))
    for block, rows in zip(blocks, row_blocks(result, len(b)), strict=True):
        rows.copy_(kernel.forward(block, b))
    return result
