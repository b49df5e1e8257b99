"""Warnings for the integrands whose intervals are known to be too narrow, each with its cause."""

import torch
from torch import Tensor

from bqcp.quadrature.averaging import IntegrandModel
from bqcp.quadrature.base import FAR
from bqcp.quadrature.candidates import has_steps
from bqcp.quadrature.log_model import LogIntegrandModel
from bqcp.quadrature.transport import TransportedMeasure

_FEWEST = 16  # Fewer values say nothing about a tail.
_WELL_PREDICTED = 0.1  # A GP is believed, whatever the tails, if it predicts the extremes to this share.
_PEAK_SHARE = 0.85  # An integrand is peaked if a tenth of its nodes hold this share of the values' sum.
_CONSEQUENCE = "so rare large values may hold much of the integral, and the interval may miss the truth"
_UNBOUNDED_SHAPE = 0.1  # Values with a bound have a negative shape.
_HEAVY_SHAPE = 0.35  # The variance is infinite from a shape of 0.5, but a few values understate the shape.
# A wider interval for a log integral means that the GP guesses at the mass, and it guesses low.
_RESOLVED_LOG = 0.5


def tail_shape(sizes: Tensor) -> float:
    """The shape of a generalised Pareto fit to the largest quarter of sizes (n,), by weighted moments."""
    largest = sizes.sort().values[-(len(sizes) // 4) - 1 :]
    excesses, count = largest[1:] - largest[0], len(largest) - 1
    above = 1 - (torch.arange(1, count + 1).to(sizes) - 0.35) / count
    mean, weighted = float(excesses.mean()), float((above * excesses).mean())
    return 2 - mean / (mean - 2 * weighted) if mean > 2 * weighted else 0.0


def caution_about_values(model: IntegrandModel) -> str | None:
    """A few large values that the GP cannot predict from the rest suggest that larger ones were missed."""
    sizes = model.values.abs()  # The values are centred on their median.
    if not model.fits or len(sizes) < _FEWEST or model.design.noisy:
        return None
    if len(sizes.unique()) == 2 or has_steps(
        sizes[sizes > 0]
    ):  # Steps are bounded, but zeros may be underflow.
        return None
    measure, shape = model.design.measure, tail_shape(sizes)
    if isinstance(measure, TransportedMeasure) and shape > _UNBOUNDED_SHAPE and measure.has_heavy_tails:
        return f"the measure has heavy tails and the integrand grows in them, {_CONSEQUENCE}"
    largest, rows = sizes.topk(max(2, len(sizes) // 10))
    if model.gp.posterior.leave_one_out()[0][rows].abs().sum() < _WELL_PREDICTED * largest.sum():
        return None
    is_positive = model.centre + model.unit * float(model.values.min()) >= -1e-12 * model.unit
    if is_positive and largest.sum() > _PEAK_SHARE * sizes.sum():
        return (
            f"the integrand is sharply peaked or has heavy tails: {len(rows)} of {len(sizes)} nodes hold "
            f"{float(largest.sum() / sizes.sum()):.0%} of its sum, so the interval may miss the truth. "
            "For a likelihood, return its log and pass log=True"
        )
    if shape > _HEAVY_SHAPE:
        return f"the integrand's values have heavy tails, {_CONSEQUENCE}"
    return None


def caution_about_logs(model: LogIntegrandModel) -> str | None:
    count, finite = len(model.values), int(model.positive.sum())
    if model.design.is_exact:
        return None
    if model.surrogate is None and finite < count:
        return f"the log integrand is −inf at {count - finite} of {count} nodes, so its mass may be missed"
    if model.estimate.posterior.half_width(0.95) <= _RESOLVED_LOG:
        return None
    gp, measure = model.surrogate, model.measure
    if gp is not None and gp.frame.best[0].norm() > measure.radius + FAR - 1:
        return "the integrand's mass lies too far out in the measure's tail to be reached; widen the measure"
    return (
        f"the integrand's peak is not resolved by {count} nodes: too few lie on its mass, so the estimate is "
        "rough, and the truth may lie above its interval; add more"
    )
