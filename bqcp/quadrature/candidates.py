"""The kernels that may explain an integrand, and the choice among them by their marginal likelihood."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from bqcp.gp.kernels import RBF, ARDKernel, ProjectionKernel, StationaryKernel
from bqcp.gp.laplace import LaplaceApproximation
from bqcp.gp.priors import normal_prior
from bqcp.quadrature.continuous import ProductMeasure, UniformMeasure
from bqcp.quadrature.design import Design
from bqcp.quadrature.integrated import IntegrandKernel
from bqcp.quadrature.kernels import SumKernel, informative_columns, typical_lengthscale
from bqcp.quadrature.off import OFF

SMOOTHNESS = {"rbf": RBF, "matern52": 2.5, "matern32": 1.5, "matern12": 0.5}
_MOST_PRODUCT_AXES = 8  # A product kernel costs a matrix for each axis.
_MOST_LENGTHSCALES = 24  # With more coordinates than this, all share one lengthscale.


@dataclass(frozen=True)
class Candidate:
    """A stationary kernel on some `columns` (None for all), and the log of its prior probability."""

    stationary: StationaryKernel
    columns: list[int] | None = None
    log_prior: float = 0.0


def has_steps(values: Tensor) -> bool:
    """Few distinct values mean steps, whose places no leave-one-out check can vouch for."""
    return "steps" not in OFF and len(values.unique()) <= len(values) / 4


def _among(name: str, *smoothness: float) -> tuple[float, ...]:
    """The given smoothnesses, or the one that the user named."""
    return tuple(s for s in smoothness if f"nu{s}" not in OFF) if name == "auto" else (SMOOTHNESS[name],)


def _ard(smoothness: float, dimension: int, product: bool = False) -> ARDKernel:
    """Log lengthscales share one offset from their prior mean, and have smaller ones of their own."""
    # A product of Matérn-1/2 kernels depends on the L1 distance, which grows as the dimension, not its root.
    mean = math.log(typical_lengthscale(dimension**2 if product and smoothness == 0.5 else dimension))
    if 1 < dimension <= _MOST_LENGTHSCALES:
        return ARDKernel(smoothness, normal_prior([mean] * dimension, 0.8, shared_std=1.2), product=product)
    return ARDKernel(smoothness, normal_prior([mean], 1.2), torch.zeros(dimension, dtype=torch.long))


def axis_candidates(design: Design, nodes: Tensor, values: Tensor, name: str) -> Iterator[Candidate]:
    """Kernels with a lengthscale for each coordinate. `name` is "auto" or a key of SMOOTHNESS."""
    d = nodes.shape[1]
    for smoothness in _among(name, RBF, 2.5, 1.5, 0.5) if d <= 4 else _among(name, RBF, 1.5, 0.5):
        yield Candidate(_ard(smoothness, d))
    if "product" not in OFF and isinstance(design.measure, ProductMeasure) and 1 < d <= _MOST_PRODUCT_AXES:
        for smoothness in _among(name, 1.5, 0.5):
            if smoothness != RBF:
                yield Candidate(_ard(smoothness, d, product=True))
    if "subset" not in OFF and d > 4 and (columns := informative_columns(nodes, values)):
        for smoothness in _among(name, RBF, 1.5):
            yield Candidate(_ard(smoothness, len(columns)), columns, -math.log(math.comb(d, len(columns))))


def _projection(smoothness: float, start: Tensor) -> Candidate:
    kernel = ProjectionKernel(
        smoothness, normal_prior([0.0] * start.numel(), len(start) ** -0.5), start.shape[1]
    )
    kernel.projection.copy_(start.flatten())
    return Candidate(kernel)


def direction_candidates(design: Design, nodes: Tensor, values: Tensor, name: str) -> Iterator[Candidate]:
    """Kernels on one or two directions, if there are nodes enough to find them.

    They start from the slope of a plane through the values, and from the axis of most curvature that is left.
    """
    count, d = nodes.shape
    if "directions" in OFF or d == 1 or count < 1.25 * d + 8 or has_steps(values):
        return
    centred, values = nodes - nodes.mean(0), values - values.mean()
    slope = torch.linalg.solve(centred.T @ centred + torch.eye(d).to(nodes), centred.T @ values)
    spectrum, axes = torch.linalg.eigh(centred.T * (values - centred @ slope) @ centred)
    slope, curvature = slope / slope.norm().clamp_min(1e-300), axes[:, spectrum.abs().argmax()]
    for smoothness in _among(name, RBF, 1.5):
        yield _projection(smoothness, 0.7 * slope[:, None])
    for smoothness in _among(name, RBF):
        if "curvature" not in OFF:
            yield _projection(smoothness, 0.7 * curvature[:, None])
        if (
            "rank2" not in OFF
            and d > 3
            and count >= 3 * d + 8
            and not isinstance(design.measure, UniformMeasure)
        ):
            yield _projection(smoothness, 0.5 * torch.stack([slope, curvature], 1))


def integrand_kernel(design: Design, candidate: Candidate, hint: Tensor | None = None) -> IntegrandKernel:
    """The candidate, with the trends and the white kernel added."""
    trends, columns = len(design.fixed.trends), torch.arange(design.measure.dimension)
    support = design.support
    if candidate.columns is not None:
        columns = torch.tensor(candidate.columns)
        support = support.marginal(columns)
    # Each fixed kernel is probably negligible, but the prior is wide enough for any of them to dominate.
    prior = normal_prior([-5.0] * trends + [-9.0], [5.0] * trends + [6.0], shared_std=4.0)
    theta = SumKernel(candidate.stationary, columns, support, design.fixed, prior)
    theta.log_odds.value.copy_(torch.tensor([-3.0] * trends + [-4.0]) if hint is None else hint)
    return IntegrandKernel(theta, design.noisy)


def _race(fits: list[LaplaceApproximation]) -> list[LaplaceApproximation]:
    """Successive halving: optimise in rounds, and drop the kernels that cannot catch up with the best."""
    schedule = ((2, 40), (2, 15), (3, 8), (20, 6))
    if "race" in OFF:
        schedule = ((3, 10),) * 6
    for steps, lag in schedule:
        for fit in fits:
            fit.optimize(steps)
        best = max(fit.log_evidence for fit in fits)
        fits = [fit for fit in fits if fit.log_evidence + 2 * fit.expected_gain >= best - lag]
    return sorted(fits, key=lambda fit: -fit.log_evidence)


def _forecast_error(fit: LaplaceApproximation, start: int) -> float:
    """The mean squared error of the values from `start` on, each predicted from those before it."""
    posterior = fit.posterior
    errors = posterior.whiten(fit.targets - posterior.constant) * posterior.factor.diagonal()
    return float(errors[start:].square().mean())


def select_kernels(design: Design, nodes: Tensor, values: Tensor, name: str) -> list[LaplaceApproximation]:
    """The kernels worth averaging over, best first and each at its mode, for values (n,) at nodes (n, d).

    A direction has d free numbers, enough to fit chance, which Laplace's method does not fully charge for.
    So directions are sought without the last quarter of the nodes, and must halve the error there.
    """
    first, *others = axis_candidates(design, nodes, values, name)
    fits = [LaplaceApproximation(integrand_kernel(design, first), nodes, values)]
    if "hint" not in OFF:
        fits[0].optimize(12)
    for each in others:
        fit = LaplaceApproximation(integrand_kernel(design, each), nodes, values, each.log_prior)
        if "hint" not in OFF:
            other = integrand_kernel(design, each, fits[0].kernel.theta.log_odds.value)
            fit = max(
                fit, LaplaceApproximation(other, nodes, values, each.log_prior), key=lambda f: f.log_posterior
            )
        fits.append(fit)
    fits = _race(fits)

    seen = 3 * len(values) // 4 if "holdout" not in OFF else len(values)
    part = nodes[:seen], values[:seen]
    rivals = [
        LaplaceApproximation(integrand_kernel(design, c), *part)
        for c in direction_candidates(design, *part, name)
    ]
    if not rivals:
        return fits
    if "holdout" in OFF:
        return _race(fits + rivals)
    refits = [LaplaceApproximation(rival.kernel, nodes, values) for rival in _race(rivals)]
    bar = _forecast_error(fits[0], seen) / 4
    return _race(fits + [fit for fit in refits if _forecast_error(fit, seen) < bar])
