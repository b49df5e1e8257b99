"""The measures that users build, and the one function that turns a user's object into a `Measure`."""

import hashlib

import numpy as np
import torch
from torch import Tensor

from bqcp.checks import check_count, name_rows, to_numpy
from bqcp.limits import check_limit
from bqcp.quadrature.arguments import (
    Array,
    as_table,
    as_tensor,
    as_vector,
    check_covariance,
    check_weights,
    device_of,
)
from bqcp.quadrature.base import Measure
from bqcp.quadrature.continuous import GaussianMeasure, MixtureMeasure, UniformMeasure
from bqcp.quadrature.discrete import CategoricalMeasure, EmpiricalMeasure
from bqcp.quadrature.whitening import Whitening


class MeasureLike:
    """A measure as a user states it. It checks the arguments, and leaves all else to its `Measure`."""

    def __init__(self, measure: Measure, device: torch.device | None, **parameters: Tensor) -> None:
        measure.uses_tensors = device is not None
        self._measure, self._parameters = measure, parameters

    def __repr__(self) -> str:
        points = "" if self._measure.count is None else f", {self._measure.count:,} points"
        return f"<{type(self).__name__} measure: dimension {len(self._measure.whitening.centre)}{points}>"

    _count = property(lambda self: self._measure.count)  # TRANSITIONAL
    _nodes = property(lambda self: self._measure.nodes)  # TRANSITIONAL
    _theta = property(lambda self: self._measure.theta)  # TRANSITIONAL


def check_measure(measure: object) -> MeasureLike:
    if not isinstance(measure, MeasureLike):
        kinds = "Gaussian, GaussianMixture, Uniform, Empirical or Indices"
        raise TypeError(f"measure must be a {kinds}, got {type(measure).__name__}")
    return measure


def as_measure(measure: object) -> Measure:
    """The `Measure` that a user's object stands for."""
    return measure if isinstance(measure, Measure) else check_measure(measure)._measure


def measure_identity(measure: MeasureLike) -> dict[str, object]:
    """The JSON values by which a stored study tells this measure from another, ignoring rounding."""
    identity: dict[str, object] = {}
    if isinstance(measure, Indices):
        identity["n"] = len(measure._parameters["weights"])
    identity |= {"kind": type(measure).__name__, "dimension": len(measure._measure.whitening.centre)}
    for name, tensor in measure._parameters.items():
        values = to_numpy(tensor).ravel() + 0.0
        if len(values) <= 16:
            identity[name] = [float(f"{value:.10g}") for value in values]
        else:
            digits, exponents = np.frexp(values)
            digest = hashlib.sha256(digits.astype("<f4").tobytes() + exponents.astype("<i2").tobytes())
            identity[name] = f"{len(values)} values, sha256 {digest.hexdigest()[:16]}"
    return identity


class Gaussian(MeasureLike):
    """The normal distribution N(mean, cov).

    Args:
        mean: (d,), or a number for one dimension.
        cov: a (d, d) matrix, which may be singular; or d variances; or one variance for every coordinate.

    Example:
        >>> Gaussian([0, 1], [[1, 0.3], [0.3, 0.5]])
        <Gaussian measure: dimension 2>
    """

    def __init__(self, mean: Array, cov: Array) -> None:
        device = device_of(mean, cov)
        mean = as_vector("mean", mean, device)
        cov = check_covariance("cov", as_tensor("cov", cov, device), len(mean))
        whitening = Whitening.of(mean, cov)
        super().__init__(GaussianMeasure(whitening.dimension, whitening), device, mean=mean, cov=cov)


class GaussianMixture(MeasureLike):
    """The mixture Σ weights[j]·N(means[j], covs[j]) of J normal distributions.

    Args:
        weights: (J,), on any scale.
        means: (J, d), or (J,) for one dimension.
        covs: (J, d, d) matrices, (J, d) variances, or (J,) with one variance for each component.

    Example:
        >>> GaussianMixture([1, 3], [[0, 0], [2, 0]], [0.4, 0.8])
        <GaussianMixture measure: dimension 2>
    """

    def __init__(self, weights: Array, means: Array, covs: Array) -> None:
        device = device_of(weights, means, covs)
        means = as_table("means", means, device)
        count, dimension = means.shape
        check_limit("components", count)
        weights, covs = check_weights(weights, count, device), as_tensor("covs", covs, device)
        if covs.shape[:1] != (count,):
            raise ValueError(f"covs must have shape {(count, dimension, dimension)}, got {tuple(covs.shape)}")
        covs = torch.stack([check_covariance(f"covs[{j}]", cov, dimension) for j, cov in enumerate(covs)])

        centre = means[0] + weights @ (means - means[0])
        offsets = means - centre
        whitening = Whitening.of(centre, torch.tensordot(weights, covs, 1) + offsets.T * weights @ offsets)
        white_covs = whitening.directions(whitening.directions(covs).mT)
        measure = MixtureMeasure(weights, whitening.nodes(means), white_covs, whitening)
        super().__init__(measure, device, weights=weights, means=means, covs=covs)


class Uniform(MeasureLike):
    """The uniform distribution on a box. Multiply a mean under it by the volume for a plain integral.

    Args:
        low, high: the box's corners, each (d,). Either may be one number for every coordinate.

    Example:
        >>> Uniform(0, [1, 2, 3])
        <Uniform measure: dimension 3>
    """

    def __init__(self, low: Array, high: Array) -> None:
        device = device_of(low, high)
        low, high = as_vector("low", low, device), as_vector("high", high, device)
        if len(low) != len(high) and 1 not in (len(low), len(high)):
            raise ValueError(f"low and high must have one shape, got ({len(low)},) and ({len(high)},)")
        lows, highs = torch.broadcast_tensors(low, high)
        if (lows >= highs).any():
            raise ValueError(f"low must be below high, but is not in {name_rows(to_numpy(lows >= highs))}")
        super().__init__(UniformMeasure(len(lows), (lows, highs)), device, low=lows, high=highs)


class Empirical(MeasureLike):
    """Weighted draws, such as those of a posterior. Repeated points, as a sampler leaves them, are merged.

    Args:
        points: (S, d), or (S,) for one dimension.
        weights: (S,), on any scale. By default they are equal.

    Example:
        >>> Empirical([0.1, 0.4, 0.4, 0.9])
        <Empirical measure: dimension 1, 3 points>
    """

    def __init__(self, points: Array, weights: Array | None = None) -> None:
        device = device_of(points, weights)
        draws = as_table("points", points, device)
        masses = check_weights(weights, len(draws), device)
        if not masses.all():
            draws, masses = draws[masses > 0], masses[masses > 0]
        draws, rows = draws.unique(dim=0, return_inverse=True)
        masses = masses.new_zeros(len(draws)).index_add_(0, rows, masses)
        super().__init__(EmpiricalMeasure(draws, masses), device, points=draws, weights=masses)


class Indices(MeasureLike):
    """The categories 0 … n−1, in no order: folds, seeds or members of an ensemble.

    Args:
        n: the number of categories.
        weights: (n,), on any scale. By default they are equal.

    Example:
        >>> Indices(5)
        <Indices measure: dimension 1, 5 points>
    """

    def __init__(self, n: int, *, weights: Array | None = None) -> None:
        n = check_count("n", n)
        check_limit("rows", n)
        device = device_of(weights)
        weights = check_weights(weights, n, device)
        super().__init__(CategoricalMeasure(weights), device, weights=weights)
