"""The posterior of one kernel family's hyperparameters, by Laplace's method.

The integrand is a constant plus σ times a GP whose kernel is the family's, plus multiples of some fixed
kernels, the last of them white. The constant and σ have flat priors, and are integrated out exactly.
"""

import math
from functools import cached_property

import torch
from torch import Tensor

from bqcp.quadrature.families import Family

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
    """A climb to the mode. Parameters are the family's, then the log multiples of `fixed` (T, n, n)."""

    def __init__(self, family: Family, nodes: Tensor, values: Tensor, fixed: Tensor, noisy: bool) -> None:
        self.family, self.nodes, self.values, self.fixed = family, nodes, values, fixed
        centre, spread, start = family.prior()
        self.own, others = len(centre), len(fixed) - 1
        self.centre = nodes.new_tensor(centre + [-5.0] * others + [-2.0 if noisy else -9.0])
        self.spread = nodes.new_tensor(spread + [5.0] * others + [3.0 if noisy else 6.0])
        self.parameters = nodes.new_tensor(start + [-3.0] * others + [-2.0 if noisy else -4.0])
        self.height, self.gram, self.solved = self.evaluate(self.parameters)
        self.converged = False
        self._differentiate()

    def evaluate(self, parameters: Tensor) -> tuple[float, Tensor, Solved]:
        """The log posterior density, up to a constant, and what it was computed from."""
        gram = self.family.kernel(parameters[: self.own])(self.nodes, self.nodes)
        solved = Solved(gram + torch.tensordot(parameters[self.own :].exp(), self.fixed, 1), self.values)
        standard = (parameters - self.centre) / self.spread
        return solved.log_evidence - 0.5 * float(standard @ standard), gram, solved

    def _differentiate(self) -> None:
        """The gradient and the average information (as in REML), in units of the prior's spread."""
        solved, spare = self.solved, len(self.values) - 1
        precision, alpha = solved.precision(), solved.unwhiten(solved.residuals)
        multiples = self.parameters[self.own :].exp()
        kernel = self.family.kernel(self.parameters[: self.own])
        moved, traced = self.family.slopes(
            kernel, self.nodes, torch.stack([self.gram * alpha, self.gram * precision])
        )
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
            if float(along @ (along / spectrum)) < 0.3:
                return
            for damping, shrink in ((0, 1), (4, 0.6), (30, 0.3), (300, 0.1)):
                step = axes @ (along / (spectrum + damping))
                trial = self.parameters + self.spread * step * (
                    shrink / max(1, 1.2 * float(step.abs().max()))
                )
                height, gram, solved = self.evaluate(trial)
                if height > self.height:
                    self.converged = height < self.height + 0.05
                    self.parameters, self.height, self.gram, self.solved = trial, height, gram, solved
                    self._differentiate()
                    break

    @property
    def log_evidence(self) -> float:
        return self.height - 0.5 * float(self.curvature[0].log().sum()) + self.family.log_prior

    @property
    def fitted(self) -> float:
        """The effective number of hyperparameters that the values determined."""
        return float((1 - 1 / self.curvature[0]).sum())

    def draw(self, normal: Tensor) -> tuple[Tensor, float]:
        """Parameters from Laplace's Gaussian, and their log density there on the scale of `height`."""
        spectrum, axes = self.curvature
        offset = axes @ (normal * spectrum.rsqrt())
        return self.parameters + self.spread * offset, self.height - 0.5 * float(normal @ normal)
