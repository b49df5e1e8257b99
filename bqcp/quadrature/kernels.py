"""The GPyTorch kernel over θ, with its integrals under a measure."""

import math
from functools import partial
from typing import Any

import torch
from gpytorch.kernels import Kernel
from gpytorch.priors import NormalPrior
from scipy.stats import t as student
from torch import Tensor

from bqcp.quadrature.measures import Indices, Measure
from bqcp.quadrature.stationary import RBF, Stationary

FEW = 8  # Up to this many coordinates, each has a lengthscale.
_KEPT = 4  # Past it, at most this many do.
_SUPPORT = 256  # The RBF is summed over at most this many draws.


def equal(a: Tensor, b: Tensor, diag: bool = False) -> Tensor:
    """1{a = b} between rows: (..., n, d), (..., m, d) -> (..., n, m), or (..., n) for the diagonal."""
    a, b = a.detach(), b.detach()
    return ((a - b).abs().amax(-1) if diag else torch.cdist(a, b, p=math.inf)).lt(1e-9).to(a)


def informative_columns(nodes: Tensor, values: Tensor, most: int = _KEPT) -> Tensor:
    """The coordinates of nodes (n, d) whose line or parabola explains values (n,) beyond chance.

    They are picked one at a time, each by a t test at 5% that allows for all 2d candidates.
    """
    count, dimension = nodes.shape
    features = torch.cat([nodes, nodes.square()], 1)
    features, residual = features - features.mean(0), values - values.mean()
    floor = 1e-20 * float(residual.square().sum())
    chosen: list[int] = []
    for spare in range(count - 2, 2, -1):
        if len(set(chosen)) == most or residual.square().sum() <= floor:
            break
        lengths = features.norm(dim=0)
        explained = (residual @ features / lengths.clamp_min(1e-6) / residual.norm()).square()
        best = int(explained.argmax())
        critical = student.isf(0.05 / (4 * dimension), spare) ** 2
        if explained[best] < critical / (critical + spare):
            break
        chosen.append(best % dimension)
        unit = features[:, best] / lengths[best]
        features, residual = (
            features - torch.outer(unit, unit @ features),
            residual - unit * (unit @ residual),
        )
    return torch.tensor(sorted(set(chosen)), dtype=torch.long, device=nodes.device)


def _parameter(name: str, kernel: Kernel) -> Tensor:
    return getattr(kernel, name)


class ThetaKernel(Kernel):
    """1{θ = θ′}: values at different nodes have nothing in common. This is the kernel of categories."""

    def __init__(self, measure: Measure) -> None:
        super().__init__()
        self.law = measure._law

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        return equal(x1, x2, diag)

    def mean(self, nodes: Tensor) -> Tensor:
        """∫k(node, t)p(t)dt: (..., d) -> (...)."""
        return self.law.mass(nodes.reshape(-1, nodes.shape[-1])).reshape(nodes.shape[:-1])

    def variance(self) -> Tensor:
        """∬k p p, a scalar."""
        return torch.tensor(self.law.collision, dtype=torch.float64)


class SmoothThetaKernel(ThetaKernel):
    """Shares that sum to 1 of an RBF on some columns, a plane, the squared norm and 1{θ = θ′}.

    The plane and the norm reach every coordinate with one hyperparameter each, and integrate to zero. When
    only the last part is left, the integral is estimated by the sample mean, with its usual error.
    """

    def __init__(self, measure: Measure, columns: Tensor) -> None:
        super().__init__(measure)
        law = self.law
        self.register_buffer("columns", columns.cpu())
        self.marginal = law.select(columns).compress(_SUPPORT) if len(columns) else None
        self.norm = law.dimension if law.moment is None else max(float(law.moment.trace()), 1e-12)

        # The log of the lengthscales, and the log odds of the other three shares against the RBF's.
        few = law.dimension <= FEW
        lengthscale = math.log(1.5 * math.sqrt(max(len(columns), 1)))
        self._add("log_lengthscale", [lengthscale] * max(len(columns), 1), 0.75)
        self._add("log_odds", [-1.0, -2.5, -4.0] if few else [0.0, -1.0, -0.5], 1.5)

    def _add(self, name: str, centre: list[float], spread: float) -> None:
        start = torch.tensor(centre, dtype=torch.float64, device="cpu")
        self.register_parameter(name, torch.nn.Parameter(start.clone()))
        prior = NormalPrior(start, torch.full_like(start, spread))
        self.register_prior(f"{name}_prior", prior, partial(_parameter, name))  # A bare name cannot pickle.

    @property
    def shares(self) -> Tensor:
        """(4,) of the RBF, the plane, the norm and the white part."""
        first = self.log_odds.new_full((1,), -math.inf if self.marginal is None else 0.0)
        return torch.cat([first, self.log_odds]).softmax(0)

    @property
    def rbf(self) -> Stationary:
        return Stationary(RBF, torch.exp(-self.log_lengthscale.clamp(-10, 10))[: len(self.columns)])

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        white = equal(x1, x2, diag)
        if diag:
            x1, x2 = x1[..., None, :], x2[..., None, :]
        r1, r2 = (x.square().sum(-1, keepdim=True) - self.norm for x in (x1, x2))
        rbf, plane, norm, rest = self.shares
        smooth = rbf * self.rbf(x1[..., self.columns], x2[..., self.columns])
        smooth = smooth + (plane * (x1 @ x2.mT) + norm / 2 * (r1 @ r2.mT)) / self.norm
        return (smooth[..., 0, 0] if diag else smooth) + rest * white

    def mean(self, nodes: Tensor) -> Tensor:
        shares = self.shares
        mean = shares[3] * super().mean(nodes)
        if self.marginal is None:
            return mean
        flat = nodes.reshape(-1, nodes.shape[-1])[:, self.columns]
        return mean + shares[0] * self.marginal.mean(self.rbf, flat).reshape(mean.shape)

    def variance(self) -> Tensor:
        shares = self.shares
        variance = shares[3] * self.law.collision
        return variance if self.marginal is None else variance + shares[0] * self.marginal.variance(self.rbf)


def theta_kernel(measure: Measure, nodes: Tensor | None = None, values: Tensor | None = None) -> ThetaKernel:
    """A float64 kernel on nodes whose k(θ, θ) is 1 on average.

    With many dimensions its RBF keeps the coordinates that explain `values` (n,) at `nodes` (n, d).
    """
    if isinstance(measure, Indices):
        return ThetaKernel(measure)
    dimension = measure._law.dimension
    if dimension <= FEW:
        return SmoothThetaKernel(measure, torch.arange(dimension, device="cpu"))
    if nodes is None or values is None:
        return SmoothThetaKernel(measure, torch.arange(0, device="cpu"))
    # Evaluations that share a node are one piece of evidence about it.
    nodes, rows, counts = nodes.detach().unique(dim=0, return_inverse=True, return_counts=True)
    totals = nodes.new_zeros(len(nodes)).index_add_(0, rows, values.detach().to(nodes).reshape(-1))
    return SmoothThetaKernel(measure, informative_columns(nodes, totals / counts))
