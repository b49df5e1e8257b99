"""The values of a user's function: checking them, keeping them, and handing them back after a failure."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from bqcp.checks import name_rows, to_numpy
from bqcp.limits import check_limit
from bqcp.quadrature.arguments import Array, as_tensor
from bqcp.quadrature.base import Measure
from bqcp.quadrature.design import Design
from bqcp.quadrature.kernels import equal


def standardize(values: Tensor) -> tuple[Tensor, float, float]:
    """Values (n,) as centre + unit·standard, with standard within [−2, 2]. The unit of a constant is 0.

    Nothing is squared, and differences are taken of halves, so values of any finite size are safe.
    """
    centre = float(values.median())
    halves = values / 2 - centre / 2
    unit = float(halves.abs().max())
    return halves / (unit or 1) * 2, centre, unit


@contextmanager
def attach_on_error(completed: Callable[[], dict[str, np.ndarray | Tensor]]) -> Iterator[None]:
    """Give any exception, an interrupt included, the evaluations that were paid for as its attributes.

    It keeps its type, so that the caller's own handlers still catch it.
    """
    try:
        yield
    except BaseException as error:
        arrays = completed()
        vars(error).update(arrays)
        if count := len(arrays["values"]):
            names = " and ".join(f".{name}" for name in arrays)
            vars(error).setdefault("__notes__", []).append(
                f"The {count} evaluations that succeeded are kept in this error's {names}."
            )
        raise


class Evaluations:
    """The nodes so far (n, d), the same as θ (n, D), and their finite values (n, m)."""

    def __init__(self, measure: Measure) -> None:
        self.measure = measure
        self.nodes = measure.whitening.centre.new_empty(0, measure.dimension)
        self.thetas, self.values = measure.thetas(self.nodes), self.nodes.new_empty(0, 1)
        self._shape: tuple[int, ...] | None = None  # The shape of one value, once one has been seen.

    def __len__(self) -> int:
        return len(self.nodes)

    def export(self, tensor: Tensor) -> np.ndarray | Tensor:
        """A copy, of the kind that the measure was built from."""
        return tensor.clone() if self.measure.uses_tensors else to_numpy(tensor).copy()

    def arrays(self) -> dict[str, np.ndarray | Tensor]:
        """The nodes and values as the user sees them."""
        values = self.values if self._shape else self.values[:, 0]
        return {"nodes": self.export(self.thetas), "values": self.export(values)}

    def locate(self, given: Array) -> tuple[Tensor, Tensor]:
        """The nodes and the θ of points that the user gave."""
        measure = self.measure
        thetas, size = as_tensor("nodes", given, self.nodes.device), len(measure.whitening.centre)
        if thetas.ndim == 1 and size == 1:
            thetas = thetas[:, None]
        if thetas.shape[1:] != (size,):
            raise ValueError(f"nodes must have shape (n, {size}), got {tuple(thetas.shape)}")
        check_limit("nodes", len(thetas))
        nodes = measure.nodes_at(thetas)
        if (far := ~measure.is_near(nodes)).any():
            if far.all():
                raise ValueError("all nodes lie far outside the measure's mass; are both in the same units?")
            rows = name_rows(to_numpy(far))
            warnings.warn(
                f"nodes in {rows} lie far outside the measure's mass and are not used", stacklevel=3
            )
        return nodes, thetas if measure.is_ordered else measure.thetas(nodes)

    def add(self, name: str, nodes: Tensor, thetas: Tensor, result: Array) -> None:
        """Keep the finite rows of a result. Any other row is then an error."""
        values, count = as_tensor(name, result, self.nodes.device, finite=False), len(nodes)
        shape = tuple(values.shape)
        if values.ndim not in (1, 2) or len(values) != count or not values.numel():
            raise ValueError(f"{name} must have shape ({count},) or ({count}, m), got {shape}")
        if self._shape not in (None, shape[1:]):
            raise ValueError(f"{name} must have shape {(count, *self._shape)} as before, got {shape}")
        values = values.reshape(count, -1)
        check_limit("columns", values.shape[1])
        self._shape, good = shape[1:], values.isfinite().all(1)
        self.nodes, self.thetas = torch.cat([self.nodes, nodes[good]]), torch.cat([self.thetas, thetas[good]])
        self.values = torch.cat([self.values.view(-1, values.shape[1]), values[good]])
        if not good.all():
            where = f"{name_rows(to_numpy(~good))}, first at θ = {to_numpy(thetas[~good][0])}"
            raise ValueError(f"{name} has NaN or infinite values in {where}")

    def design(self, noisy: bool, is_sample: bool) -> tuple[Design, Tensor]:
        """The usable nodes and their values (n, m).

        Repeats that agree are no further evidence, and are dropped. Repeats that differ prove noise. Far
        nodes are dropped too, since the polynomial trends there would swamp all else.
        """
        near = self.measure.is_near(self.nodes)
        nodes, values = self.nodes[near], self.values[near]
        first = equal(nodes, nodes).argmax(1)
        slack = 1e-7 * values.amax(0) - 1e-7 * values.amin(0)
        noisy = noisy or bool(((values - values[first]).abs() > slack).any())
        if not noisy:
            nodes, values = nodes[first.unique()], values[first.unique()]
        return Design(self.measure, nodes, noisy=noisy, is_sample=is_sample), values
