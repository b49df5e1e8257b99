"""GPyTorch's RBF and Matérn kernels, with the ways of scaling their inputs that bqcp uses.

Every hyperparameter is an unconstrained float64 vector, usually a logarithm, with a Gaussian prior. Call
`kernel.forward(a, b)` for a dense matrix. Calling the kernel itself gives GPyTorch's lazy operator.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import TypeAlias

import numpy as np
import torch
from gpytorch import Module
from gpytorch.constraints import Positive
from gpytorch.kernels import Kernel, MaternKernel, RBFKernel
from gpytorch.priors import MultivariateNormalPrior, NormalPrior
from torch import Tensor

GaussianPrior: TypeAlias = NormalPrior | MultivariateNormalPrior
Vector: TypeAlias = Sequence[float] | np.ndarray | Tensor
RBF = math.inf  # The RBF kernel is the Matérn kernel of infinite smoothness.
BLOCK_ENTRIES = 2**18  # Large kernel matrices are computed in blocks of this size, which stay in the cache.
# Maps weights (W, n, n) to Σⱼ weights[i, j]·∂matrix[i, j]/∂hyperparameter, which is (W, n, P).
RowDerivatives = Callable[[Tensor], Tensor]


def normal_prior(mean: Vector, std: Vector | float, *, shared_std: float = 0.0) -> GaussianPrior:
    """A prior on a vector. With `shared_std`, all entries also share one offset of that size."""
    centre = torch.as_tensor(mean, dtype=torch.float64)
    spread = torch.as_tensor(std, dtype=torch.float64).expand_as(centre).clone()
    if not shared_std:
        return NormalPrior(centre, spread)
    root = torch.linalg.cholesky(torch.diag(spread.square()) + shared_std**2)
    return MultivariateNormalPrior(centre, scale_tril=root)


def add_hyperparameter(module: Module, name: str, prior: GaussianPrior) -> None:
    """Give a module the parameter `name`, which starts at the mean of its prior."""
    module.register_parameter(name, torch.nn.Parameter(prior.loc.clone(), requires_grad=False))
    module.register_prior(f"{name}_prior", prior, partial(_get, name))  # A bare name would not pickle.


def _get(name: str, module: Module) -> Tensor:
    return getattr(module, name)


class Hyperparameter(Module):
    """A vector with a prior. A kernel's own parameters come before those of its parts; this one is a part."""

    def __init__(self, prior: GaussianPrior) -> None:
        super().__init__()
        add_hyperparameter(self, "value", prior)


class Hyperparameters:
    """All the hyperparameters of a kernel as one vector (P,), in the order of `kernel.parameters()`."""

    def __init__(self, kernel: Module) -> None:
        self.tensors = list(kernel.parameters())
        self._sizes = [len(tensor) for tensor in self.tensors]
        by_tensor = {id(get(module)): prior for _, module, prior, get, _ in kernel.named_priors()}
        priors = [by_tensor[id(tensor)] for tensor in self.tensors]
        self.prior_mean = torch.cat([prior.loc for prior in priors])
        # The prior is that of prior_mean + prior_root @ z, for a standard normal z.
        self.prior_root = torch.block_diag(*(_root(prior) for prior in priors))

    def __len__(self) -> int:
        return len(self.prior_mean)

    def get(self) -> Tensor:
        return torch.cat([tensor.detach() for tensor in self.tensors])

    def set(self, vector: Vector) -> None:
        values = torch.as_tensor(vector, dtype=torch.float64, device=self.prior_mean.device).clone()
        for tensor, part in zip(self.tensors, values.split(self._sizes), strict=True):
            tensor.data = part

    def get_standardized(self) -> Tensor:
        """The vector in the coordinates in which the prior is a standard normal."""
        offset = (self.get() - self.prior_mean)[:, None]
        return torch.linalg.solve_triangular(self.prior_root, offset, upper=False)[:, 0]

    def set_standardized(self, z: Tensor) -> None:
        self.set(self.prior_mean + self.prior_root @ z)


def _root(prior: GaussianPrior) -> Tensor:
    """A lower triangular square root of the covariance."""
    return torch.diag(prior.scale) if isinstance(prior, NormalPrior) else prior.scale_tril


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
        return correlation(self.smoothness, a.mT[..., None], b.mT[..., None], diag).prod(-2 if diag else -3)


def value_and_log_slope(smoothness: float, distances: Tensor) -> tuple[Tensor, Tensor | float]:
    """`correlation` at some distances, and the derivative of its log by the squared distance.

    GPyTorch does not give this derivative. The value is computed here too, because on the small matrices of
    quadrature GPyTorch's overhead for each call is larger than the arithmetic.
    """
    if smoothness == RBF:
        return torch.exp(-0.5 * distances.square().clamp_max(200)), -0.5  # Subnormal numbers are slow.
    r = (math.sqrt(2 * smoothness) * distances).clamp_max(100)
    if smoothness == 0.5:
        return torch.exp(-r), torch.where(r > 1e-9, -0.5 / r, 0)
    linear = 1 + r
    if smoothness == 1.5:
        return torch.exp(-r) * linear, -1.5 / linear
    quadratic = linear.addcmul(r, r, value=1 / 3)
    return torch.exp(-r) * quadratic, -5 / 6 * linear / quadratic


def pair_sums(weights: Tensor, a: Tensor, b: Tensor) -> Tensor:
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

    def linearize(self, x: Tensor) -> tuple[Tensor, RowDerivatives]:
        """The matrix (n, n) at x (n, d), and its derivatives."""
        x = self.scale(x)
        if self.product:
            distances = (x.T[:, :, None] - x.T[:, None, :]).abs()
        else:  # A matrix product would round small distances, and the roughest kernel magnifies that.
            distances = torch.cdist(x, x, compute_mode="donot_use_mm_for_euclid_dist")
        factors, log_slope = value_and_log_slope(self.smoothness, distances)
        matrix = factors.prod(0) if self.product else factors

        def derivatives(weights: Tensor) -> Tensor:
            if self.product:
                by_column = (weights[:, None] * (matrix * log_slope * distances.square())).sum(-1).mT
            else:
                by_column = pair_sums(weights * (matrix * log_slope), x, x)
            by_group = x.new_zeros(*by_column.shape[:-1], len(self.log_lengthscale))
            return by_group.index_add_(-1, self.groups, by_column, alpha=-2)

        return matrix, derivatives


class ManhattanKernel(ARDKernel):
    """The product of Matérn 1/2 kernels. As exp(−Manhattan distance), it needs no matrix for each column."""

    def __init__(self, prior: GaussianPrior, groups: Tensor | None = None) -> None:
        super().__init__(0.5, prior, groups, product=True)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: object) -> Tensor:
        a, b = self.scale(x1), self.scale(x2)
        return torch.exp(-((a - b).abs().sum(-1) if diag else torch.cdist(a, b, p=1)))


class ProjectionKernel(StationaryKernel):
    """A stationary kernel on one learned linear combination of the inputs. `prior` is on its (d,) weights."""

    def __init__(self, smoothness: float, prior: GaussianPrior) -> None:
        super().__init__(smoothness)
        add_hyperparameter(self, "projection", prior)

    @property
    def scaling(self) -> Tensor:
        return self.projection[:, None]

    def linearize(self, x: Tensor) -> tuple[Tensor, RowDerivatives]:
        projected = self.scale(x)
        matrix, log_slope = value_and_log_slope(self.smoothness, (projected - projected.T).abs())
        return matrix, lambda weights: pair_sums(
            weights * (2 * log_slope * matrix), x, projected.expand_as(x)
        )


class NoisyKernel(Kernel):
    """The kernel of a function that is observed with independent noise. This is what is fitted."""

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

    def linearize(self, x: Tensor) -> tuple[Tensor, RowDerivatives]:
        """`gram(x)` and its derivatives, for Fisher scoring. Autograd would need a pass for each of them."""
        raise NotImplementedError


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
