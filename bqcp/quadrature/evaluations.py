"""The values of a user's function: checking them, keeping them, and handing them back after a failure."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from torch import Tensor

from bqcp.checks import name_rows, to_numpy
from bqcp.limits import check_limit
from bqcp.quadrature.base import Measure
from bqcp.quadrature.design import Design
from bqcp.quadrature.kernels import equal
from bqcp.quadrature.measures import Array, as_tensor
from bqcp.quadrature.store import NodeRecord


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


def export(measure: Measure, tensor: Tensor) -> np.ndarray | Tensor:
    """A copy, of the kind that the measure was built from."""
    return tensor.clone() if measure.uses_tensors else to_numpy(tensor).copy()


def locate(measure: Measure, given: Array) -> tuple[Tensor, Tensor]:
    """The nodes and the θ of points that the user gave."""
    centre = measure.whitening.centre
    thetas = as_tensor("nodes", given, centre.device)
    if thetas.ndim < 2 and (len(centre) == 1 or len(thetas.view(-1)) in (0, len(centre))):
        thetas = thetas.view(-1, len(centre))
    if thetas.shape[1:] != (len(centre),):
        raise ValueError(f"nodes must have shape (n, {len(centre)}), got {tuple(thetas.shape)}")
    check_limit("nodes", len(thetas))
    nodes = measure.nodes_at(thetas)
    if (far := ~measure.is_near(nodes)).any():
        if far.all():
            raise ValueError("all nodes lie far outside the measure's mass; are both in the same units?")
        rows = name_rows(to_numpy(far))
        warnings.warn(f"nodes in {rows} lie far outside the measure's mass and are not used", stacklevel=4)
    return nodes, thetas if measure.is_ordered else measure.thetas(nodes)


def check_values(
    name: str, result: Array, count: int, earlier: tuple[int, ...] | None, log: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Values (count,) or (count, m), each shaped like the `earlier` ones, and which rows are usable."""
    values = to_numpy(as_tensor(name, result, None, finite=False))
    if count == 1 and values.ndim == 0:  # SciPy's densities, like `squeeze`, drop the axis of a single row.
        values = values[None]
    if values.ndim not in (1, 2) or len(values) != count or not values.size:
        raise ValueError(f"{name} must have shape ({count},) or ({count}, m), got {values.shape}")
    if earlier not in (None, values.shape[1:]):
        raise ValueError(f"{name} must have shape {(count, *earlier)} as before, got {values.shape}")
    check_limit("columns", values.size // count)
    usable = values < np.inf if log else np.isfinite(values)
    return values, np.asarray(usable.reshape(count, -1).all(1))


class Evaluations:
    """Stored records as tensors: the nodes that have values (n, d), the same as θ, and the values (n, m).

    `sampled` counts the nodes that came from the measure's sequence, pending or not.
    """

    def __init__(self, measure: Measure, records: Sequence[NodeRecord]) -> None:
        self.measure, self.sampled = measure, sum(record.sampled for record in records)
        self.pending_numbers = [number for number, record in enumerate(records) if record.value is None]
        done = [record for record in records if record.value is not None]
        self.nodes, self.thetas = self._stack(done)
        self.pending_nodes, self.pending_thetas = self._stack([records[i] for i in self.pending_numbers])
        self._values = self.nodes.new_tensor(np.array([record.value for record in done]))
        self.values = self._values if self._values.ndim == 2 else self._values[:, None]
        # The values' mean is unbiased if their nodes are the start of the sequence, with no gaps.
        self.is_sample = all(record.sampled and record.value is not None for record in records[: len(done)])

    def _stack(self, records: Sequence[NodeRecord]) -> tuple[Tensor, Tensor]:
        centre = self.measure.whitening.centre
        nodes = centre.new_tensor(np.array([record.node for record in records])).view(
            -1, self.measure.dimension
        )
        thetas = centre.new_tensor(np.array([record.theta for record in records])).view(-1, len(centre))
        return nodes, thetas if self.measure.is_ordered else self.measure.thetas(nodes)

    def __len__(self) -> int:
        return len(self.nodes)

    def arrays(self) -> dict[str, np.ndarray | Tensor]:
        """The nodes and values as the user sees them."""
        return {"nodes": export(self.measure, self.thetas), "values": export(self.measure, self._values)}

    def usable_rows(self, noisy: bool) -> tuple[Tensor, bool]:
        """The rows that a model is given, and whether they are noisy.

        Repeats that agree are no further evidence, and are dropped. Repeats that differ prove noise. Far
        nodes are dropped too, since the polynomial trends there would swamp all else.
        """
        rows = self.measure.is_near(self.nodes).nonzero()[:, 0]
        nodes, values = self.nodes[rows], self.values[rows]
        first, finite = equal(nodes, nodes).argmax(1), values.nan_to_num(neginf=0.0)
        slack = 1e-7 * finite.amax(0) - 1e-7 * finite.amin(0)
        noisy = noisy or bool(((values - values[first]).abs() > slack).any())
        return rows if noisy else rows[first.unique()], noisy

    def design(self, noisy: bool) -> tuple[Design, Tensor]:
        """The usable nodes and their values (n, m)."""
        rows, noisy = self.usable_rows(noisy)
        return Design(self.measure, self.nodes[rows], noisy=noisy, is_sample=self.is_sample), self.values[
            rows
        ]
