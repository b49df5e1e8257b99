"""Bayesian quadrature: the mean of a function under a measure, with an error bar."""

import math
import warnings
from collections.abc import Callable
from numbers import Real

import torch
from torch import Tensor

from bqcp.checks import check_count, check_option
from bqcp.gp.fitting import gp_mode
from bqcp.limits import check_limit
from bqcp.quadrature.arguments import Array
from bqcp.quadrature.averaging import FEWEST_SAMPLED, IntegrandModel
from bqcp.quadrature.base import Measure
from bqcp.quadrature.candidates import SMOOTHNESS
from bqcp.quadrature.continuous import GaussianMeasure
from bqcp.quadrature.evaluations import Evaluations, attach_on_error
from bqcp.quadrature.kernels import equal
from bqcp.quadrature.measures import AnyMeasure, as_measure
from bqcp.quadrature.result import Integral
from bqcp.quadrature.selection import select_nodes

_FEWEST_TO_STOP = 16  # No tolerance is believed on fewer usable values than this.
# Chosen nodes are no fair sample, and bias the result of a GP that is wrong. So nodes are chosen only when
# the leave-one-out error is below this share of the values' spread.
_TRUSTED = 0.1
_GROWTH = 0.5  # A round adds this share of the nodes so far, and then the GP is fitted again.
# Under a Gaussian the best nodes lie further out than a sample's, so some candidates are moved out this far.
_TAIL_REACH = 0.5
_SPARE_CANDIDATES = 192  # A batch is chosen among this many nodes, and two more for each of its own.
_MOST_OUTPUTS = 8  # This many of the worst predicted outputs choose the nodes for all.


def integrate(
    f: Callable[..., Array] | None,
    measure: AnyMeasure,
    *,
    budget: int = 64,
    seed: int = 0,
    tolerance: float | None = None,
    batch_size: int | None = None,
    nodes: Array | None = None,
    values: Array | None = None,
    noisy: bool = False,
    kernel: str = "auto",
) -> Integral:
    """Estimate the mean of f(θ) under a measure from few evaluations, by Bayesian quadrature.

    Args:
        f: maps (n, d) points to (n,) values, or to (n, m) for m outputs. It is given float64 NumPy arrays,
            or tensors if the measure was built from tensors. Under `Indices` it is given (n,) integers.
            With None, only `nodes` and `values` are used.
        measure: a `Gaussian`, `GaussianMixture`, `Uniform`, `Empirical` or `Indices`.
        budget: the most evaluations, those in `nodes` included.
        seed: fixes the nodes, so that a run can be repeated.
        tolerance: stop once the 95% interval of every output is within this distance of its mean.
        batch_size: the most rows that `f` is given in one call.
        nodes, values: evaluations already made, (n, d) and (n,) or (n, m). Nodes without values are
            evaluated first.
        noisy: whether two calls at one θ may differ. The mean of their expectation is then estimated.
        kernel: "auto" averages over "rbf", "matern52", "matern32" and "matern12". Naming one is quicker.

    Returns:
        An `Integral`, with `.mean`, `.std`, `.interval(level)`, `.nodes`, `.values` and `.plot()`.

    Raises:
        ValueError: if `f` returns NaN or an infinite value. This error, like any that `f` raises, has the
            evaluations that succeeded as `.nodes` and `.values`. Pass those back to continue.

    Example:
        >>> from bqcp import Uniform
        >>> result = integrate(lambda x: x[:, 0] ** 2, Uniform(0, 1), budget=16)
        >>> round(result.mean, 4)
        0.3333
    """
    budget, seed = check_count("budget", budget), check_count("seed", seed, minimum=0)
    batch_size = None if batch_size is None else check_count("batch_size", batch_size)
    _check_options(budget, tolerance, noisy, kernel)
    if not callable(f) and (f is not None or values is None):
        raise TypeError(
            f"f must be a function, or None if nodes and values are given; got {type(f).__name__}"
        )
    if nodes is None and values is not None:
        raise ValueError("values were given without the nodes that they belong to")
    run = Quadrature(as_measure(measure), noisy, kernel, seed)
    seen = run.evaluations

    def evaluate(function: Callable[..., Array], batch: Tensor, thetas: Tensor) -> None:
        rows = batch_size or len(batch)
        for some_nodes, some_thetas in zip(batch.split(rows), thetas.split(rows), strict=True):
            seen.add("the result of f", some_nodes, some_thetas, function(seen.export(some_thetas)))

    with attach_on_error(seen.arrays):
        if nodes is not None and len((given := seen.locate(nodes))[0]):
            run.is_sample = False
            if values is not None:
                seen.add("values", *given, values)
            elif f is not None:
                evaluate(f, *given)
        if f is None and not len(seen):
            raise ValueError("nodes is empty, and there is no f to evaluate")
        while f is not None and len(batch := run.propose(budget, tolerance)):
            evaluate(f, batch, run.measure.thetas(batch))
        if tolerance is not None and (reach := run.half_width()) > tolerance:
            message = f"was not met in {len(seen)} nodes: the 95% interval is ±{reach:.3g}"
            warnings.warn(f"tolerance {tolerance:g} {message}", stacklevel=2)
        return run.result()


def _check_options(budget: int, tolerance: object, noisy: object, kernel: str) -> None:
    check_limit("nodes", budget)
    check_option("kernel", kernel, ["auto", *SMOOTHNESS])
    if not isinstance(noisy, bool):
        raise TypeError(f"noisy must be True or False, got {noisy!r}")
    if tolerance is not None and (isinstance(tolerance, bool) or not isinstance(tolerance, Real)):
        raise TypeError(f"tolerance must be a number, got {tolerance!r}")
    if tolerance is not None and not float(tolerance) > 0:
        raise ValueError(f"tolerance must be positive, got {tolerance}")


class Quadrature:
    """The state of one integral. `propose` asks for nodes, and `evaluations.add` tells their values."""

    def __init__(self, measure: Measure, noisy: bool, kernel: str, seed: int) -> None:
        self.measure, self.noisy, self.seed = measure, noisy, seed
        self.kernel = kernel if measure.is_ordered else None
        self.evaluations = Evaluations(measure)
        self.is_sample = True  # It stays so while every node comes from the measure's sequence, in order.
        self._device = self.evaluations.nodes.device
        self._revisits = noisy and measure.count is not None
        self._models: list[IntegrandModel] = []
        self._modelled = 0

    def models(self) -> list[IntegrandModel]:
        """One for each output, given all evaluations so far."""
        if self._modelled != len(self.evaluations):
            with gp_mode(self._device), torch.inference_mode():
                design, values = self.evaluations.design(self.noisy, self.is_sample)
                self._models = [IntegrandModel(design, column, self.kernel, self.seed) for column in values.T]
            self._modelled = len(self.evaluations)
        return self._models

    def result(self) -> Integral:
        with gp_mode(self._device), torch.inference_mode():
            posteriors = [model.integral for model in self.models()]
        return Integral(**self.evaluations.arrays(), _posteriors=posteriors)

    def half_width(self) -> float:
        """The furthest that any output's 95% interval reaches from its mean."""
        with gp_mode(self._device), torch.inference_mode():
            integrals = [model.integral for model in self.models()]
        return max(abs(end - each.mean) for each in integrals for end in each.interval(0.95))

    def propose(self, budget: int, tolerance: float | None) -> Tensor:
        """The next round's nodes (n, d). There are none once the run is over."""
        done = len(self.evaluations)
        if done >= budget:
            return self.evaluations.nodes[:0]
        queue = self._untried(2 * budget + _SPARE_CANDIDATES)
        if done < (first := _first_round(budget, tolerance)):
            return queue[: first - done]
        if not len(queue) or self._has_converged(tolerance):
            return queue[:0]
        count = min(budget - done, len(queue), math.ceil(_GROWTH * done))
        if tolerance is not None and done < _FEWEST_TO_STOP:
            count = min(count, _FEWEST_TO_STOP - done)
        if self._revisits:
            return queue[:count]

        with gp_mode(self._device), torch.inference_mode():
            varying = sorted((m for m in self.models() if m.unit), key=lambda model: -model.unexplained)
            if not varying or varying[0].unexplained >= _TRUSTED:
                return queue[:count]
            candidates = queue[: 2 * count + _SPARE_CANDIDATES]
            if isinstance(self.measure, GaussianMeasure):
                stretch = 1 + _TAIL_REACH / math.sqrt(self.measure.dimension)
                candidates = torch.cat([candidates, stretch * candidates[: _SPARE_CANDIDATES // 2]])
            self.is_sample = False
            return select_nodes(
                [m.gp for m in varying[:_MOST_OUTPUTS]], candidates[:1, :0], candidates, count
            )

    def _untried(self, count: int) -> Tensor:
        """The next `count` nodes of the measure's sequence, or all that are left."""
        seen = self.evaluations.nodes
        sequence = self.measure.nodes(count + len(seen), self.seed).to(seen)
        if self._revisits:
            return sequence[len(seen) :]
        sequence = sequence[: self.measure.count]
        return sequence[~equal(sequence, seen).any(1)]

    def _has_converged(self, tolerance: float | None) -> bool:
        """Values that are all equal may only have missed a rare event, so they never end a run early."""
        if tolerance is None or len(self.models()[0].design.nodes) < _FEWEST_TO_STOP:
            return False
        return any(model.unit for model in self.models()) and self.half_width() <= tolerance


def _first_round(budget: int, tolerance: float | None) -> int:
    """Half of the budget. A small one keeps only a quarter back, for chosen nodes that check the tails."""
    soonest = budget if tolerance is None else min(budget, _FEWEST_TO_STOP)
    small = min(_FEWEST_TO_STOP, math.ceil(0.75 * soonest))
    return min(budget, max(FEWEST_SAMPLED, small, math.ceil(soonest / 2)))
