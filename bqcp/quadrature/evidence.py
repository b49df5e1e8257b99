"""The posterior of one kernel family's hyperparameters, by Laplace's method.

The integrand is a constant plus σ times a GP whose kernel is the family's, plus multiples of some fixed
kernels, the last of them white. The constant and σ have flat priors, and are integrated out exactly.
"""

import copy
import math
from functools import cached_property

import torch
from torch import Tensor

from bqcp.quadrature.families import Family
from bqcp.quadrature.stationary import Stationary

JITTER = 1e-12  # as a share of the prior variance


class Solved:
    """Values (n,) under one covariance (n, n), with the constant and the scale integrated out."""

    def __init__(self, covariance: Tensor, values: Tensor) -> None:
        self.jitter = JITTER * float(covariance.diagonal().mean()) * max(1, len(values) / 64)
        covariance.diagonal().add_(self.jitter)
        self.factor, failed = torch.linalg.cholesky_ex(covariance)
        self.log_evidence = -math.inf
        if failed:
            return
        self.ones, white = self.whiten(torch.stack([torch.ones_like(values), values], 1)).T
        self.certainty = float(self.ones @ self.ones)  # of the constant
        self.level = float(self.ones @ white) / self.certainty
        self.residuals = white - self.level * self.ones
        self.energy = max(float(self.residuals @ self.residuals), 1e-300)
        volume = float(self.factor.diagonal().log().sum()) + 0.5 * math.log(self.certainty)
        self.log_evidence = -volume - 0.5 * (len(values) - 1) * math.log(self.energy)

    def whiten(self, columns: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self.factor, columns, upper=False)

    def unwhiten(self, vector: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self.factor.T, vector[:, None], upper=True)[:, 0]

    def precision(self) -> Tensor:
        """(n, n), the inverse covariance with the constant projected out."""
        ones = self.unwhiten(self.ones)
        return torch.cholesky_inverse(self.factor).addr_(ones, ones, alpha=-1 / self.certainty)


class Fit:
    """A climb to the mode. Parameters are the family's, its log multiple, then those of `fixed` (T, n, n).

    `hint` holds log multiples that suited another family; the climb starts there if that is higher.
    """

    def __init__(
        self, family: Family, nodes: Tensor, values: Tensor, fixed: Tensor, noisy: bool, hint: Tensor | None
    ) -> None:
        self.family, self.nodes, self.values, self.fixed = family, nodes, values, fixed
        centre, spread, start = family.prior()
        self.own, others = len(centre), len(fixed) - 1
        self.centre = nodes.new_tensor([*centre, 0.0] + [-5.0] * others + [-2.0 if noisy else -9.0])
        self.spread = nodes.new_tensor([*spread, 4.0] + [5.0] * others + [3.0 if noisy else 6.0])
        starts = [nodes.new_tensor([*start, 0.0] + [-3.0] * others + [-2.0 if noisy else -4.0])]
        if hint is not None:
            starts.append(torch.cat([starts[0][: self.own], hint]))
        tried = [(*self.evaluate(parameters), parameters) for parameters in starts]
        self.height, self.gram, self.solved, self.parameters = max(tried, key=lambda trial: trial[0])
        self.converged = False
        self._differentiate()

    def extended(self, nodes: Tensor, values: Tensor, fixed: Tensor) -> "Fit":
        """The same parameters, before any step on more values."""
        fit = copy.copy(self)
        fit.nodes, fit.values, fit.fixed, fit.converged = nodes, values, fixed, False
        fit.height, fit.gram, fit.solved = fit.evaluate(fit.parameters)
        if math.isfinite(fit.height):
            fit._differentiate()
        return fit

    def unpack(self, parameters: Tensor) -> tuple[Stationary, Tensor]:
        """The stationary kernel, and the multiples (T,) of the fixed kernels relative to it."""
        logs = parameters[self.own + 1 :] - parameters[self.own]
        return self.family.kernel(parameters[: self.own]), logs.exp()

    def evaluate(self, parameters: Tensor) -> tuple[float, Tensor, Solved]:
        """The log posterior density, up to a constant, and what it was computed from."""
        kernel, multiples = self.unpack(parameters)
        gram = kernel(self.nodes, self.nodes)
        solved = Solved(gram + (multiples @ self.fixed.flatten(1)).view_as(gram), self.values)
        standard = (parameters - self.centre) / self.spread
        return solved.log_evidence - 0.5 * float(standard @ standard), gram, solved

    def _differentiate(self) -> None:
        """The gradient and the average information (as in REML), in units of the prior's spread."""
        solved, spare = self.solved, len(self.values) - 1
        precision, alpha = solved.precision(), solved.unwhiten(solved.residuals)
        kernel, multiples = self.unpack(self.parameters)
        weights = torch.stack([self.gram * alpha, self.gram * precision])
        moved, traced = torch.cat([self.family.slopes(kernel, self.nodes, weights), weights.sum(2, True)], 2)
        moved = torch.cat([moved, (self.fixed @ alpha).T * multiples], 1) * self.spread
        traces = torch.cat([traced.sum(0), self.fixed.flatten(1) @ precision.flatten() * multiples])
        gains = alpha @ moved / solved.energy
        standard = (self.parameters - self.centre) / self.spread
        self.gradient = 0.5 * (spare * gains - traces * self.spread) - standard
        white = solved.whiten(moved)
        white = white.addr_(solved.ones, solved.ones @ white, alpha=-1 / solved.certainty)
        white = white.addr_(solved.residuals, gains, alpha=-1)
        self.information = white.T @ white * (0.5 * spare / solved.energy)
        self.__dict__.pop("curvature", None)

    @cached_property
    def curvature(self) -> tuple[Tensor, Tensor]:
        """The eigenvalues and eigenvectors of the posterior's precision."""
        spectrum, axes = torch.linalg.eigh(self.information)
        return spectrum.clamp_min(0) + 1, axes

    def climb(self, steps: int) -> None:
        """Newton steps, damped until they go up and move no parameter by more than its prior's spread."""
        for _ in range(steps):
            if self.converged:
                return
            spectrum, axes = self.curvature
            along = self.gradient @ axes
            self.converged = True
            if float(along @ (along / spectrum)) < 0.6:
                return
            for damping, shrink in ((1, 1), (10, 0.5), (100, 0.15)):
                step = axes @ (along / (spectrum + damping))
                trial = self.parameters + self.spread * step * (
                    shrink / max(1, 1.2 * float(step.abs().max()))
                )
                height, gram, solved = self.evaluate(trial)
                if height > self.height:
                    self.converged = height < self.height + 0.1
                    self.parameters, self.height, self.gram, self.solved = trial, height, gram, solved
                    self._differentiate()
                    break

    @property
    def log_evidence(self) -> float:
        return self.height - 0.5 * float(self.curvature[0].log().sum()) + self.family.log_prior

    @property
    def promise(self) -> float:
        """A generous guess at how much higher the mode is."""
        spectrum, axes = self.curvature
        return 0.0 if self.converged else float(((self.gradient @ axes).square() / spectrum).sum())

    @property
    def fitted(self) -> float:
        """The effective number of hyperparameters that the values determined."""
        return float((1 - 1 / self.curvature[0]).sum())

    def draw(self, normal: Tensor) -> tuple[Tensor, float]:
        """Parameters from Laplace's Gaussian, and their log density there on the scale of `height`."""
        spectrum, axes = self.curvature
        offset = axes @ (normal * spectrum.rsqrt())
        return self.parameters + self.spread * offset, self.height - 0.5 * float(normal @ normal)
