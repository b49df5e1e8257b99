"""The kernels that may explain an integrand, and the choice among them by their marginal likelihood."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import torch
from torch import Tensor

from bqcp.gp.fitting import LaplaceApproximation, successive_halving
from bqcp.gp.kernels import RBF, ARDKernel, GaussianPrior, ProjectionKernel, StationaryKernel, normal_prior
from bqcp.quadrature.continuous import ProductMeasure
from bqcp.quadrature.design import Design
from bqcp.quadrature.integrated import IntegrandKernel
from bqcp.quadrature.kernels import SumKernel, informative_columns, typical_lengthscale

SMOOTHNESS = {"rbf": RBF, "matern52": 2.5, "matern32": 1.5, "matern12": 0.5}
_MOST_PRODUCT_AXES = 8  # A product kernel costs a matrix for each axis.
_MOST_LENGTHSCALES = 24  # With more coordinates than this, all share one lengthscale.
# Polynomials can take over an even function before its direction is found, and are then wrong in the tails.
# So one direction starts with the trends at these log odds.
_WITHOUT_TRENDS = -7.0
# Held-out nodes in the tails can fail a true direction. So one is also kept if it leads in log evidence by
# this much for each of its numbers, which is far more than chance gives.
_DECISIVE_LEAD = 10.0
_HELD_OUT_SHARE = 0.25  # A direction must cut the squared error on held-out nodes to this share.


@dataclass(frozen=True)
class Candidate:
    """A stationary kernel on some `columns` (None for all), and the log of its prior probability."""

    stationary: StationaryKernel
    columns: list[int] | None = None
    log_prior: float = 0.0
    log_odds: float = -3.0  # The trends start at these odds against it, and so are in play.


def has_steps(values: Tensor) -> bool:
    """Few distinct values mean steps, whose places no leave-one-out check can vouch for."""
    return len(values.unique()) <= len(values) / 4


def _among(name: str, *smoothness: float) -> tuple[float, ...]:
    """The given smoothnesses, or the one that the user named."""
    return smoothness if name == "auto" else (SMOOTHNESS[name],)


@lru_cache(maxsize=64)
def _prior(
    means: tuple[float, ...], stds: tuple[float, ...] | float, shared_std: float, device: torch.device
) -> GaussianPrior:
    """Candidates share their priors, since making one takes as long as a step of fitting."""
    with torch.device(device):
        return normal_prior(means, stds, shared_std=shared_std)


def _ard(smoothness: float, dimension: int, device: torch.device, product: bool = False) -> ARDKernel:
    """Log lengthscales share one offset from their prior mean, and have smaller ones of their own."""
    # A product of Matérn-1/2 kernels depends on the L1 distance, which grows as the dimension, not its root.
    mean = math.log(typical_lengthscale(dimension**2 if product and smoothness == 0.5 else dimension))
    if 1 < dimension <= _MOST_LENGTHSCALES:
        return ARDKernel(smoothness, _prior((mean,) * dimension, 0.8, 1.2, device), product=product)
    return ARDKernel(smoothness, _prior((mean,), 1.2, 0.0, device), torch.zeros(dimension, dtype=torch.long))


def axis_candidates(design: Design, nodes: Tensor, values: Tensor, name: str) -> Iterator[Candidate]:
    """Kernels with a lengthscale for each coordinate. `name` is "auto" or a key of SMOOTHNESS.

    To add a kernel to `integrate`, yield it here.
    """
    d, device = nodes.shape[1], nodes.device
    for smoothness in _among(name, RBF, 2.5, 1.5, 0.5) if d <= 4 else _among(name, RBF, 1.5, 0.5):
        yield Candidate(_ard(smoothness, d, device))
    if isinstance(design.measure, ProductMeasure) and 1 < d <= _MOST_PRODUCT_AXES:
        for smoothness in _among(name, 1.5, 0.5):
            if smoothness != RBF:
                yield Candidate(_ard(smoothness, d, device, product=True))
    if d > 4 and (columns := informative_columns(nodes, values)):
        for smoothness in _among(name, RBF, 1.5):
            yield Candidate(
                _ard(smoothness, len(columns), device), columns, -math.log(math.comb(d, len(columns)))
            )


def _projection(smoothness: float, direction: Tensor) -> Candidate:
    """A kernel that starts along a unit vector (d,), with the typical lengthscale of one dimension."""
    d = len(direction)
    kernel = ProjectionKernel(smoothness, _prior((0.0,) * d, d**-0.5, 0.0, direction.device))
    kernel.projection.copy_(direction / typical_lengthscale(1))
    return Candidate(kernel)


def direction_candidates(nodes: Tensor, values: Tensor, name: str) -> Iterator[Candidate]:
    """Kernels on one learned direction, if there are nodes enough to find it.

    They start from the slope of a plane through the values, and from the axis of most curvature that is left.
    """
    count, d = nodes.shape
    if d == 1 or count < 1.25 * d + 8 or has_steps(values):
        return
    centred, values = nodes - nodes.mean(0), values - values.mean()
    slope = torch.linalg.solve(centred.T @ centred + torch.eye(d).to(nodes), centred.T @ values)
    # A ridge regression on all quadratic forms gives the curvature, wherever the nodes were put.
    forms = (centred @ centred.T).square()
    forms = forms - forms.mean(0) - forms.mean(1, keepdim=True) + forms.mean()
    ridge = (0.1 * forms.diagonal().mean() + 1e-12) * torch.eye(count).to(nodes)
    spectrum, axes = torch.linalg.eigh(
        centred.T * torch.linalg.solve(forms + ridge, values - centred @ slope) @ centred
    )
    slope, curvature = slope / slope.norm().clamp_min(1e-300), axes[:, spectrum.abs().argmax()]
    for smoothness in _among(name, RBF, 1.5):
        yield _projection(smoothness, slope)
    for smoothness in _among(name, RBF):
        yield replace(_projection(smoothness, curvature), log_odds=_WITHOUT_TRENDS)


def integrand_kernel(design: Design, candidate: Candidate) -> IntegrandKernel:
    """The candidate, with the trends and the white kernel added."""
    trends, columns = len(design.fixed.trends), torch.arange(design.measure.dimension)
    support = design.support
    if candidate.columns is not None:
        columns = torch.tensor(candidate.columns)
        support = support.marginal(columns)
    # Each fixed kernel is probably negligible, but the prior is wide enough for any of them to dominate.
    prior = _prior((-5.0,) * trends + (-9.0,), (5.0,) * trends + (6.0,), 4.0, design.nodes.device)
    theta = SumKernel(candidate.stationary, columns, support, design.fixed, prior)
    theta.log_odds.value.copy_(torch.tensor([candidate.log_odds] * trends + [candidate.log_odds - 1]))
    return IntegrandKernel(theta, design.noisy)


def _forecast_error(fit: LaplaceApproximation, start: int) -> float:
    """The mean squared error of the values from `start` on, each predicted from those before it."""
    posterior = fit.posterior
    errors = posterior.white_residuals * posterior.factor.diagonal()
    return float(errors[start:].square().mean())


def select_kernels(
    design: Design, nodes: Tensor, values: Tensor, name: str, best_only: bool
) -> list[LaplaceApproximation]:
    """The kernels worth averaging over, best first and each at its mode, for values (n,) at nodes (n, d).

    A direction has d free numbers, enough to fit chance, which Laplace's method does not fully charge for.
    So directions are sought without the last quarter of the nodes, and must halve the error there.
    """

    def start(candidates: Iterator[Candidate], x: Tensor, y: Tensor) -> list[LaplaceApproximation]:
        return [LaplaceApproximation(integrand_kernel(design, c), x, y, c.log_prior) for c in candidates]

    halve = partial(successive_halving, best_only=best_only)
    fits = halve(start(axis_candidates(design, nodes, values, name), nodes, values))
    seen = 3 * len(values) // 4
    part = nodes[:seen], values[:seen]
    if not (rivals := start(direction_candidates(*part, name), *part)):
        return fits
    refits = [LaplaceApproximation(rival.kernel, nodes, values) for rival in halve(rivals)]
    bar = _HELD_OUT_SHARE * _forecast_error(fits[0], seen)
    decisive = fits[0].log_evidence + _DECISIVE_LEAD * (nodes.shape[1] + 1)
    kept = [fit for fit in refits if _forecast_error(fit, seen) < bar or fit.log_evidence > decisive]
    return halve(fits + kept)
