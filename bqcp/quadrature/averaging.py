"""The posterior of one integral: an average over kernels and hyperparameters, each giving a Student t."""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor

from bqcp.gp.fitting import LaplaceApproximation
from bqcp.gp.posterior import DiffusePosterior
from bqcp.quadrature.candidates import has_steps, select_kernels
from bqcp.quadrature.design import Design
from bqcp.quadrature.evaluations import standardize
from bqcp.quadrature.integrated import IntegrandKernel, IntegratedGP
from bqcp.quadrature.result import Estimate, StudentMixture, StudentT

FEWEST_SAMPLED = 8  # A smaller sample gives its own mean. Other nodes have no such fallback.
_FITTING_NODES = 256  # Hyperparameters are fitted on at most this many nodes, and weighted on all.
_DRAWS = 12  # The number of hyperparameter draws, shared among the kernels in proportion to their weights.
_NEGLIGIBLE_WEIGHT = 1e-3
_MARGIN = 1.5  # Nodes chosen to shrink a GP's variance shrink it more than they shrink the error.


class IntegrandModel:
    """One output of an integrand, given its values (n,). With `kernel` None, no GP is fitted.

    `best_only` is quicker, and is enough for choosing nodes, which uses only the most probable kernel.
    """

    def __init__(
        self, design: Design, values: Tensor, kernel: str | None, seed: int, *, best_only: bool = False
    ) -> None:
        self.design, self.seed = design, seed
        self.values, self.centre, self.unit = standardize(values)
        self.fits: list[LaplaceApproximation] = []
        if (
            not kernel
            or not self.unit
            or design.is_exact
            or (design.is_sample and len(values) < FEWEST_SAMPLED)
        ):
            return
        nodes, values = design.nodes, self.values
        if len(values) > _FITTING_NODES:  # A stride would pick one corner of a Sobol sequence.
            rows = torch.from_numpy(np.random.default_rng(0).permutation(len(values))[:_FITTING_NODES])
            nodes, values = nodes[rows], values[rows]
        self.fits = select_kernels(design, nodes, values, kernel, best_only)

    def _condition(self, fit: LaplaceApproximation) -> IntegratedGP:
        assert isinstance(fit.kernel, IntegrandKernel)
        return IntegratedGP(fit.kernel, self.design.nodes, self.design.nodes[:, :0], self.values)

    @cached_property
    def gp(self) -> IntegratedGP:
        """The most probable kernel, at its mode."""
        return self._condition(self.fits[0])

    def expecting(self, pending: Tensor) -> IntegratedGP:
        """`gp`, without the variance that some pending nodes (p, d) will remove."""
        nodes = torch.cat([self.design.nodes, pending])
        return IntegratedGP(self.gp.kernel, nodes, nodes[:, :0], self.values) if len(pending) else self.gp

    @cached_property
    def unexplained(self) -> float:
        """The leave-one-out error as a share of the values' own spread."""
        if not self.fits or has_steps(self.values):
            return 1.0
        return float(self.gp.posterior.leave_one_out()[0].square().mean().sqrt() / self.values.std())

    @cached_property
    def estimate(self) -> Estimate:
        plain, plain_weights = sample_mean(self.design, self.values)
        if not self.fits:
            posterior = StudentMixture.of([1.0], [plain]).rescaled(self.centre, self.unit)
            return Estimate(posterior, plain_weights, plain_weights * (self.values - plain.location))
        rng = np.random.default_rng(self.seed)
        log_weights: list[float] = []
        parts: list[tuple[StudentT, Tensor, Tensor]] = []
        for fit, share in zip(self.fits, softmax([fit.log_evidence for fit in self.fits]), strict=True):
            if share > _NEGLIGIBLE_WEIGHT or fit.x is not self.design.nodes:
                draws = round(_DRAWS * share / 2)
                ratios, updates, integrals = zip(*self._draw_integrals(fit, draws, rng), strict=True)
                log_weights += list(np.log(share * softmax(ratios) + 1e-300) + updates)
                parts += integrals
        weights = softmax(log_weights)
        kept = np.flatnonzero(weights > _NEGLIGIBLE_WEIGHT)
        students, *by_node = zip(*(parts[i] for i in kept), strict=True)
        fitted = StudentMixture.of(weights[kept] / weights[kept].sum(), students)
        node_weights, moves = (self.values.new_tensor(fitted.weights) @ torch.stack(each) for each in by_node)
        # The GP corrects the quasi-Monte Carlo mean only as far as the correction stands out from its error.
        if self.design.is_sample and (gap := plain.location - fitted.mean):
            shrinkage = min(1.0, fitted.std / abs(gap)) ** 2
            fitted, node_weights = (
                fitted.shifted(gap * shrinkage),
                node_weights.lerp(plain_weights, shrinkage),
            )
        return Estimate(fitted.rescaled(self.centre, self.unit), node_weights, moves)

    def _draw_integrals(
        self, fit: LaplaceApproximation, pairs: int, rng: np.random.Generator
    ) -> Iterator[tuple[float, float, tuple[StudentT, Tensor, Tensor]]]:
        """The integral at the mode and at some antithetic pairs of draws, each after two log weights.

        The first is its truncated importance weight. The second is the likelihood of the values that the fit
        did not see.
        """
        normals = self.values.new_tensor(rng.standard_normal((pairs, len(fit.mode))))
        # The mode comes last, so that the kernel is left at it.
        for normal in [*normals, *-normals, torch.zeros_like(fit.mode)]:
            point, proposed = fit.sample(normal)
            try:
                log_posterior, fitted, _ = fit.evaluate(point)
                gp = self._condition(fit)
            except torch.linalg.LinAlgError:
                continue
            unseen = gp.posterior.log_marginal_likelihood() - fitted.log_marginal_likelihood()
            yield (
                min(log_posterior - proposed, 0.0),
                unseen,
                _integral(self.design, gp, fit.effective_parameters),
            )


def _integral(design: Design, gp: IntegratedGP, fitted_parameters: float) -> tuple[StudentT, Tensor, Tensor]:
    """One GP's `Estimate` of the integral, with its variance checked against leave-one-out errors."""
    posterior, kernel, count = gp.posterior, gp.kernel, len(gp.y)
    assert isinstance(posterior, DiffusePosterior) and isinstance(kernel, IntegrandKernel)
    variance = float(posterior.variance(gp.kernel_variance, gp.kernel_mean))
    kernel_mean = gp.kernel_mean if design.support is design.measure else kernel.theta.exact_mean(gp.nodes)
    mean, weights = float(posterior.mean(kernel_mean)), posterior.target_weights(kernel_mean)
    variance = max(variance, gp.jitter * float(weights @ weights), 1e-15 * float(gp.kernel_variance))
    if design.is_sample:
        # Nodes that stand for unequal shares of the measure raise the variance of a mean.
        shares = design.measure.unseen_shares(design.nodes.unique(dim=0))
        variance *= len(shares) * float(shares @ shares)
    else:
        variance *= _MARGIN**2

    # σ² is the larger of the GP's own estimate and the jackknife's, which weights each leave-one-out error by
    # how far its node moves the integral.
    errors, variances = posterior.leave_one_out()
    moves = (weights * errors).square()
    scale = max(posterior.misfit / (count - 1), _jackknife(moves, weights.square() * variances))
    # Each fitted hyperparameter uses up a degree of freedom, as a coefficient does in a regression.
    freedom = max(count - 1 - fitted_parameters, (count - 1) / 3)
    scale *= (count - 1) / freedom
    freedom = min(freedom, float(effective_freedom(moves)))
    return StudentT(mean, math.sqrt(scale * variance), freedom), weights, weights * errors


def _jackknife(moves: Tensor, expected: Tensor) -> float:
    """σ², from the squared moves (n,) of the integral without each node, and their means (n,) at σ² = 1."""
    return float(moves.sum() / expected.sum().clamp_min(1e-300))


def effective_freedom(squares: Tensor) -> Tensor:
    """(..., n) -> (...), the degrees of freedom of a sum of squared errors, by Satterthwaite's method.

    When a few nodes, on a peak or in a tail, hold most of the error, its estimate rests on those few.
    """
    shares = squares / squares.sum(-1, keepdim=True).clamp_min(1e-300)
    return (1.5 / shares.square().sum(-1).clamp_min(1e-300)).clamp_min(3)


def sample_mean(design: Design, values: Tensor) -> tuple[StudentT, Tensor]:
    """The integral when no node says anything about another, and the weight (n,) of each value in it.

    It is a sample mean, but exact on the mass that was seen.
    """
    count, measure = len(values), design.measure
    seen, rows, repeats = design.nodes.unique(dim=0, return_inverse=True, return_counts=True)
    means = values.new_zeros(len(seen)).index_add_(0, rows, values) / repeats
    mass, shares = measure.mass(seen), measure.unseen_shares(seen)
    unseen = max(1 - float(mass.sum()), 0.0)
    location = float(mass @ means + unseen * shares @ means)
    variance, freedom = 0.0, count - 1.0
    if unseen > 1e-12:
        effective = 1 / float(shares @ shares)
        between = float(means.var()) if len(seen) > 1 else math.inf
        unseen_squares = max(measure.collision_probability - float(mass @ mass), 0.0)
        variance, freedom = between * (unseen**2 / effective + unseen_squares), effective - 1
    if design.noisy:  # Without repeats, all the spread may be noise.
        spare = count - len(seen) or count - 1
        squares = (values - (means[rows] if count > len(seen) else values.mean())).square().sum()
        within = float(squares) / spare if spare else math.inf
        if mass.any():
            variance += within * float((mass * (mass + 2 * unseen * shares) / repeats).sum())
        freedom = min(freedom, spare)
    return StudentT(location, math.sqrt(variance), max(freedom, 1)), ((mass + unseen * shares) / repeats)[
        rows
    ]
