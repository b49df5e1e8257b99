"""Bayesian quadrature by ask and tell, for an integrand that runs elsewhere."""

import os
import warnings
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from bqcp.checks import check_count, check_option, name_rows, to_numpy
from bqcp.limits import check_limit
from bqcp.quadrature.candidates import SMOOTHNESS
from bqcp.quadrature.evaluations import Evaluations, check_values, export, locate
from bqcp.quadrature.measures import AnyMeasure, Array, as_measure, as_tensor, check_measure, measure_identity
from bqcp.quadrature.policies import LogPolicy, PlainPolicy, Policy
from bqcp.quadrature.result import Integral
from bqcp.quadrature.store import NodeStore

_FIRST_SAMPLE = 16  # `ask` gives the measure's own nodes until this many values, and 2 a dimension, are told.
_MOST_LOG_DIMENSIONS = 30  # The quadratic in a log integrand then has 496 coefficients.
_ROUNDING = 1e-4  # A told θ is taken for a pending one if no coordinate differs by more than this share.


class IntegralState:
    """The settings and the store of one integral. `integrate` and `Integrator` both drive it."""

    def __init__(
        self,
        measure: AnyMeasure,
        storage: str | os.PathLike | None,
        seed: int,
        log: bool,
        noisy: bool,
        kernel: str,
    ) -> None:
        self.seed, self.kernel = (
            check_count("seed", seed, minimum=0),
            check_option("kernel", kernel, ["auto", *SMOOTHNESS]),
        )
        for name, flag in {"log": log, "noisy": noisy}.items():
            if not isinstance(flag, bool):
                raise TypeError(f"{name} must be True or False, got {flag!r}")
        if storage is not None and not isinstance(storage, str | os.PathLike):
            raise TypeError(f"storage must be the path of a file, got {storage!r}")
        stated = check_measure(measure)
        self.measure, self.log, self.noisy = as_measure(stated), log, noisy
        if log:
            if kernel != "auto":
                raise ValueError(
                    f"log=True has a kernel of its own, so kernel must be 'auto', got {kernel!r}"
                )
            if (d := self.measure.dimension) > _MOST_LOG_DIMENSIONS:
                raise ValueError(f"{d} is past the limit of {_MOST_LOG_DIMENSIONS} dimensions for log=True")
            self.measure.relative_log_density(
                self.measure.nodes(1, 0)
            )  # It refuses a measure with no density.
        identity: dict[str, object] = {
            "measure": storage and measure_identity(stated),
            "log": log,
            "seed": self.seed,
        }
        self.store = NodeStore(storage, identity, self.measure.dimension, len(self.measure.whitening.centre))
        self._policy: Policy | None = None
        self.refresh()

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_policy": None}

    def refresh(self) -> Evaluations:
        """Read the store, which another process may have added to. The fit is kept if no value is new."""
        self.records = self.store.records()
        self.evaluations = Evaluations(self.measure, self.records)
        if self._policy is not None and len(self._policy.evaluations) != len(self.evaluations):
            self._policy = None
        return self.evaluations

    @property
    def policy(self) -> Policy:
        if self._policy is None:
            kind = LogPolicy if self.log else PlainPolicy
            self._policy = kind(self.evaluations, self.noisy, self.kernel, self.seed)
        return self._policy

    def propose(self, count: int, sample_until: int) -> Tensor:
        """Store up to `count` new pending nodes, and give their θ."""
        with self.store.database.transaction():
            pending = self.refresh().pending_nodes
            check_limit("nodes", len(self.records) + count)
            nodes, sampled = self.policy.propose(count, pending, sample_until)
            thetas = self.measure.thetas(nodes)
            self.store.add(to_numpy(nodes), to_numpy(thetas), sampled)
        return thetas

    def finish(self, name: str, numbers: Sequence[int], thetas: Tensor, result: Array) -> None:
        """Store the usable rows of a result. Any other row is then an error, and stays pending."""
        with self.store.database.transaction():
            values, usable = check_values(name, result, len(numbers), self.store.value_shape(), self.log)
            self.store.finish(np.array(numbers)[usable].tolist(), values[usable])
        if not usable.all():
            where = f"{name_rows(~usable)}, first at θ = {to_numpy(thetas)[~usable][0]}"
            raise ValueError(f"{name} has NaN or {'+inf' if self.log else 'infinite'} values in {where}")

    def adopt(self, given: Array, values: Array | None, *, skip_known: bool) -> None:
        """Store points that the user gave, and any values. A point that is pending is that node.

        With `skip_known`, one that the store has with the same value is a repeated message, and is ignored.
        """
        nodes, thetas = locate(self.measure, given)
        if not len(nodes):
            return
        with self.store.database.transaction():
            self.refresh()
            told = (
                None
                if values is None
                else check_values("values", values, len(nodes), self.store.value_shape(), self.log)
            )
            numbers = self._match(
                to_numpy(nodes), to_numpy(thetas).reshape(len(nodes), -1), told and told[0], skip_known
            )
            check_limit("nodes", max(numbers) + 1)
            if told is not None:
                self.store.finish(np.array(numbers)[told[1]].tolist(), told[0][told[1]])
        if told is not None and not told[1].all():
            self.finish("values", numbers, thetas, told[0])

    def _match(
        self, nodes: np.ndarray, thetas: np.ndarray, values: np.ndarray | None, skip_known: bool
    ) -> list[int]:
        """The number of each point, which is a new one unless a stored node is the same up to rounding."""
        stored = np.array([record.theta for record in self.records]).reshape(-1, thetas.shape[1])
        slack = _ROUNDING * (to_numpy(self.measure.whitening.scale) + 0.1 * np.abs(stored)) + 1e-300
        is_free, numbers = np.ones(len(stored), dtype=bool), []
        differs = np.zeros(len(thetas), dtype=bool)
        for row, theta in enumerate(thetas):
            gaps = (np.abs(stored - theta) / slack).max(1)
            for number in np.argsort(gaps, kind="stable")[
                : np.sum((gaps <= 1) & (self.measure.is_ordered | (gaps == 0)))
            ]:
                known = self.records[number].value
                is_repeat = skip_known and (values is None or np.array_equal(known, values[row]))
                if values is not None and known is not None and not gaps[number]:
                    differs[row] |= not np.allclose(known, values[row], rtol=1e-5, atol=0)
                if is_free[number] and (known is None or is_repeat):
                    if known is None and gaps[number] and self.measure.count is None:
                        self.store.move(int(number), nodes[row], theta)
                    is_free[number] = False
                    numbers.append(int(number))
                    break
            else:
                numbers += self.store.add(nodes[[row]], thetas[[row]], sampled=False)
        if (differs := differs & (np.array(numbers) >= len(stored))).any() and not self.noisy:
            warnings.warn(
                f"the nodes in {name_rows(differs)} already have other values. Both are kept, and count as "
                "noise. To correct a value, pass the right nodes and values to a new integral",
                stacklevel=4,
            )
        return numbers

    def result(self, stacklevel: int) -> Integral:
        if not len(self.refresh()):
            raise ValueError("there is no result before a value has been told")
        if message := self.policy.caution():
            warnings.warn(message, stacklevel=stacklevel + 1)
        return self.policy.result()


class Integrator:
    """Bayesian quadrature in which you evaluate the integrand: on a cluster, in a lab, or on another day.

    Args:
        measure: the distribution of θ, as for `integrate`.
        storage: a SQLite file that keeps every node and value. Processes can share it, and `integrate` can
            continue from it.
        seed: fixes the nodes, so that a run can be repeated.
        log, noisy, kernel: as for `integrate`.

    Example:
        >>> from bqcp import Uniform
        >>> integrator = Integrator(Uniform(0, 1))
        >>> nodes = integrator.ask(16)
        >>> integrator.tell(nodes, nodes[:, 0] ** 2)
        >>> round(integrator.result.mean, 3)
        0.333
    """

    def __init__(
        self,
        measure: AnyMeasure,
        *,
        storage: str | os.PathLike | None = None,
        seed: int = 0,
        log: bool = False,
        noisy: bool = False,
        kernel: str = "auto",
    ) -> None:
        self._state = IntegralState(measure, storage, seed, log, noisy, kernel)

    def ask(self, n: int = 1) -> np.ndarray | Tensor:
        """Choose the next nodes. They allow for every value told, and for the nodes that are still pending.

        Args:
            n: how many. A discrete measure gives fewer, or none, once its points run out.

        Returns:
            (n, d) values of θ, or (n,) integers under `Indices`.

        Example:
            >>> from bqcp import Gaussian
            >>> Integrator(Gaussian([0, 0], 1)).ask(5).shape
            (5, 2)
        """
        n, measure = check_count("n", n), self._state.measure
        return export(measure, self._state.propose(n, _FIRST_SAMPLE + 2 * (measure.dimension - 1)))

    def tell(self, nodes: Array, values: Array) -> None:
        """Record values, in any order. The nodes need not have been asked for, and may have been rounded.

        Args:
            nodes: (n, d), where the integrand was evaluated, or one node with its one number.
            values: (n,), or (n, m) for m outputs. Telling the same ones again changes nothing, unless the
                integrand is `noisy`.

        Raises:
            ValueError: if a value is NaN or infinite. The others are kept, and its node stays pending.

        Example:
            >>> from bqcp import Indices
            >>> integrator = Integrator(Indices(2))
            >>> integrator.tell([1, 0], [4.0, 2.0])
            >>> integrator.result.mean
            3.0
        """
        self._state.adopt(
            nodes, as_tensor("values", values, None, finite=False), skip_known=not self._state.noisy
        )

    @property
    def pending(self) -> np.ndarray | Tensor:
        """The nodes that were asked for and have no value yet, such as those of a job that died."""
        return export(self._state.measure, self._state.refresh().pending_thetas)

    @property
    def result(self) -> Integral:
        """The `Integral`, given every value so far."""
        return self._state.result(stacklevel=2)

    def __repr__(self) -> str:
        seen = self._state.refresh()
        return f"<Integrator: {len(seen)} values, {len(seen.pending_numbers)} pending>"
