"""Bayesian quadrature: the mean of a function under a measure, with an error bar."""

import math
import warnings
from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from bqcp.checks import check_count, check_option, name_rows, to_numpy
from bqcp.limits import check_limit
from bqcp.quadrature.arguments import as_tensor
from bqcp.quadrature.belief import FEWEST, Belief, Design
from bqcp.quadrature.families import SMOOTHNESS
from bqcp.quadrature.kernels import equal
from bqcp.quadrature.measures import Indices, Measure, check_measure
from bqcp.quadrature.result import Integral
from bqcp.quadrature.selection import choose, trusted

_ENOUGH = 16  # No tolerance is believed on fewer usable values than this.


def integrate(
    f: Callable[[Any], Any] | None,
    measure: Measure,
    *,
    budget: int = 64,
    seed: int = 0,
    tolerance: float | None = None,
    batch_size: int | None = None,
    nodes: Any = None,
    values: Any = None,
    noisy: bool = False,
    kernel: str = "auto",
) -> Integral:
    """E[f(θ)] under `measure`, from at most `budget` evaluations.

    Args:
        f: (n, d) -> (n,) or (n, m). It is given float64 NumPy arrays, or tensors on the measure's device if
            that was built from tensors; under `Indices`, (n,) integers. None uses `nodes` and `values` alone.
        tolerance: stop once the 95% interval of every output is within this of its mean.
        batch_size: the most rows that `f` is given at a time.
        nodes, values: evaluations already made, (n, d) and (n,) or (n, m). They count towards the budget.
            Nodes without values are evaluated first.
        noisy: two calls at one θ may differ, and the mean of their expectation is wanted.
        kernel: "auto" averages over all of "rbf", "matern52", "matern32" and "matern12".
    """
    check_measure(measure)
    budget, seed = check_count("budget", budget), check_count("seed", seed, minimum=0)
    check_limit("nodes", budget)
    check_option("kernel", kernel, ["auto", *SMOOTHNESS])
    if not isinstance(noisy, bool):
        raise TypeError(f"noisy must be True or False, got {noisy!r}")
    if tolerance is not None and (isinstance(tolerance, bool) or not isinstance(tolerance, Real)):
        raise TypeError(f"tolerance must be a number, got {tolerance!r}")
    if tolerance is not None and not tolerance > 0:
        raise ValueError(f"tolerance must be positive, got {tolerance}")
    if not callable(f) and (f is not None or values is None):
        raise TypeError(
            f"f must be a function, or None if nodes and values are given; got {type(f).__name__}"
        )
    seen = _Evaluations(f, measure, None if batch_size is None else check_count("batch_size", batch_size))
    seen.start(nodes, values)

    def believe() -> list[Belief]:
        design, table = seen.design(noisy)
        name = None if isinstance(measure, Indices) else kernel
        return [Belief(design, column, name, seed) for column in table.T]

    # The sequence is long enough to leave candidates when every node in hand came from it.
    queue = measure._nodes(3 * budget + 384 + len(seen), seed).to(seen.nodes)
    if not noisy:
        queue = queue[: measure._count]
    if len(seen) and not (noisy and measure._count):
        queue = queue[~equal(queue, seen.nodes).any(1)]
    if f is not None and len(seen) < (first := _first_round(budget, tolerance)) and len(queue):
        batch, queue = queue[: first - len(seen)], queue[first - len(seen) :]
        seen.evaluate(batch)

    beliefs = believe()
    while f is not None and len(seen) < budget and len(queue) and not _within(beliefs, tolerance):
        count = min(budget - len(seen), len(queue), math.ceil(len(seen) / 2))
        if tolerance is not None and len(seen) < _ENOUGH:
            count = min(count, _ENOUGH - len(seen))
        if trusted(beliefs) and not (noisy and measure._count):
            batch, seen.fair = choose(beliefs, queue[: 2 * count + 192], count), False
            queue = queue[~equal(queue, batch).any(1)]
        else:
            batch, queue = queue[:count], queue[count:]
        seen.evaluate(batch)
        beliefs = believe()

    if tolerance is not None and (reach := _half_width(beliefs)) > tolerance:
        message = (
            f"tolerance {tolerance:g} was not met in {len(seen)} nodes: the 95% interval is ±{reach:.3g}"
        )
        warnings.warn(message, stacklevel=2)
    table = seen.values if seen.shape else seen.values[:, 0]
    return Integral(seen.shown(seen.thetas), seen.shown(table), _posteriors=[b.integral for b in beliefs])


def _first_round(budget: int, tolerance: float | None) -> int:
    """Even a small budget keeps a quarter back: chosen nodes check the tails, where a sample has none."""
    soonest = budget if tolerance is None else min(budget, _ENOUGH)
    return min(budget, max(FEWEST, min(_ENOUGH, math.ceil(0.75 * soonest)), math.ceil(soonest / 2)))


def _half_width(beliefs: list[Belief]) -> float:
    ends = [(b.integral.mean, *b.integral.interval(0.95)) for b in beliefs]
    return max(max(mean - low, high - mean) for mean, low, high in ends)


def _within(beliefs: list[Belief], tolerance: float | None) -> bool:
    """Values that are all equal may only have missed a rare event, so they never end a run early."""
    if tolerance is None or len(beliefs[0].design.nodes) < _ENOUGH:
        return False
    return any(b.unit for b in beliefs) and _half_width(beliefs) <= tolerance


class _Evaluations:
    """The nodes so far (n, d), as θ (n, D), and their checked values (n, m)."""

    def __init__(self, f: Any, measure: Measure, batch_size: int | None) -> None:
        self.f, self.measure, self.batch_size = f, measure, batch_size
        self.nodes = measure._whitening.centre.new_empty(0, measure._law.dimension)
        self.thetas, self.values = measure._thetas(self.nodes), self.nodes.new_empty(0)
        self.shape: tuple[int, ...] | None = None  # of one value
        self.fair = True  # while every node comes from the measure's sequence

    def __len__(self) -> int:
        return len(self.nodes)

    def shown(self, tensor: Tensor) -> Any:
        """A copy of the kind that the measure was built from."""
        return to_numpy(tensor).copy() if self.measure._device is None else tensor.clone()

    def start(self, nodes: Any, values: Any) -> None:
        if nodes is None:
            if values is not None:
                raise ValueError("values were given without the nodes that they belong to")
            return
        thetas, size = as_tensor("nodes", nodes, self.nodes.device), self.measure._dimension
        if thetas.ndim == 1 and size == 1:
            thetas = thetas[:, None]
        if thetas.shape[1:] != (size,) or not len(thetas):
            raise ValueError(
                f"nodes must have shape (n, {size}) with n at least 1, got {tuple(thetas.shape)}"
            )
        check_limit("nodes", len(thetas))
        nodes, self.fair = self.measure._nodes_at(thetas), False
        if (far := ~self.measure._law.near(nodes)).all():
            raise ValueError("all nodes lie far outside the measure's mass; are both in the same units?")
        if far.any():
            message = (
                f"nodes in {name_rows(to_numpy(far))} lie far outside the measure's mass and are not used"
            )
            warnings.warn(message, stacklevel=3)
        if isinstance(self.measure, Indices):
            thetas = self.measure._thetas(nodes)
        if values is None:
            self.evaluate(nodes, thetas)
        else:
            self._add("values", nodes, thetas, values)

    def evaluate(self, nodes: Tensor, thetas: Tensor | None = None) -> None:
        thetas = self.measure._thetas(nodes) if thetas is None else thetas
        rows = self.batch_size or len(nodes)
        for some_nodes, some_thetas in zip(nodes.split(rows), thetas.split(rows), strict=True):
            self._add("the result of f", some_nodes, some_thetas, self.f(self.shown(some_thetas)))

    def _add(self, name: str, nodes: Tensor, thetas: Tensor, values: Any) -> None:
        values, count = as_tensor(name, values, self.nodes.device, finite=False), len(nodes)
        if values.ndim not in (1, 2) or len(values) != count or not values.numel():
            raise ValueError(f"{name} must have shape ({count},) or ({count}, m), got {tuple(values.shape)}")
        if self.shape not in (None, values.shape[1:]):
            raise ValueError(
                f"{name} must have shape {(count, *self.shape)} as before, got {tuple(values.shape)}"
            )
        self.shape, values = tuple(values.shape[1:]), values.reshape(count, -1)
        check_limit("columns", values.shape[1])
        if (bad := ~values.isfinite().all(1)).any():
            where = f"{name_rows(to_numpy(bad))}, first at θ = {to_numpy(thetas[bad][0])}"
            raise ValueError(f"{name} has NaN or infinite values in {where}")
        self.nodes, self.thetas = torch.cat([self.nodes, nodes]), torch.cat([self.thetas, thetas])
        self.values = torch.cat([self.values, values])

    def design(self, noisy: bool) -> tuple[Design, Tensor]:
        """Repeats that agree are no further evidence, and are dropped. Repeats that differ prove noise.

        Far nodes are dropped too, since the polynomial trends there would swamp all else.
        """
        law = self.measure._law
        nodes, values = self.nodes[near := law.near(self.nodes)], self.values[near]
        first = equal(nodes, nodes).argmax(1)
        slack = 1e-7 * (values.amax(0) - values.amin(0))
        if noisy or ((values - values[first]).abs() > slack).any():
            return Design(law, nodes, True, self.fair), values
        return Design(law, nodes[first.unique()], False, self.fair), values[first.unique()]
