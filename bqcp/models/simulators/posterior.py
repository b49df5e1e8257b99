"""An expensive Bayesian model and its posterior draws, as a model that predictors and `tune` can use."""

import os
import warnings
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from bqcp.checks import check_count, name_rows, to_numpy
from bqcp.conformal.outputs import Outputs
from bqcp.limits import check_limit
from bqcp.models.families import Family, UnsupportedModel, check_same_density, decompose, decompose_scipy
from bqcp.models.predictive import Tables, describe_draws, finite_rows, mix_draws
from bqcp.models.simulators.calls import Simulate, Simulator, SolveStore
from bqcp.models.simulators.draws import Draw, DrawsLike, PosteriorDraws
from bqcp.models.simulators.emulator import Emulator
from bqcp.models.simulators.solves import EmulatedModel, Substitutes, check_nodes, solve_rows
from bqcp.quadrature.measures import Empirical, Indices
from bqcp.storage.fingerprint import fingerprint
from bqcp.tables.containers import TableLike, count_rows

LikelihoodFunction = Callable[[Any, Draw], Any]

_HASHED_NODES = 4
# A row's batch may move its likelihood by this share of its width, as an adaptive solver's steps can.
_BATCH_TOLERANCE = 0.1
_FAR = 10.0  # A likelihood's limits are found by trying this value and its negative.


class Posterior:
    """The posterior predictive of a model that is expensive to solve, from a few solves a row.

    Each row is solved at a few of the draws, called nodes. A Gaussian process over θ emulates the solve at
    all the others, and the likelihood is averaged over every draw. A poor emulator makes sets larger, and
    never costs coverage. A Bernoulli or Categorical likelihood makes this a classifier over 0 … K−1.

    Args:
        simulate: the expensive part, called as `simulate(theta, X)` at one θ with some of the rows, in the
            container that they came in. It returns (n,) or (n, k) numbers, and treats each row on its own.
        likelihood: the cheap part, called as `likelihood(prediction, theta)` with such numbers. It returns a
            SciPy or torch distribution of y for those n rows.
        draws: an (S, d) array or a measure, for which θ is a vector. Or a dict of arrays, a table or ArviZ
            data, for which θ is a dict. The draws are copied.
        nodes: the solves that a row gets. With "auto" it gets more while its leave-one-out error is large.
            A number gives every row that many, and "all" solves every draw.
        parameters: the names or positions in θ that `simulate` reads; by default all. Leaving out those
            that only the likelihood reads, such as a noise scale, saves solves.
        max_draws: at most this many draws are kept, chosen at random. A measure gives this many.
        seed: for that choice, and for the emulator's samples.

    Attributes:
        usage: the solves spent so far, the cost of a row, and the emulator's leave-one-out error.

    Example:
        >>> import numpy as np
        >>> from scipy import stats
        >>> import bqcp
        >>> rng = np.random.default_rng(0)
        >>> posterior = bqcp.Posterior(
        ...     simulate=lambda theta, X: np.exp(-theta["rate"] * X),
        ...     likelihood=lambda prediction, theta: stats.norm(prediction, 0.05),
        ...     draws={"rate": rng.normal(0.5, 0.05, 200)},
        ... )
        >>> X = rng.uniform(0, 5, 100)
        >>> y = np.exp(-0.5 * X) + rng.normal(0, 0.05, 100)
        >>> predictor = bqcp.ConformalRegressor(posterior).conformalize(X, y)
        >>> predictor.predict_interval(np.array([2.0])).round(1).tolist()
        [[0.3, 0.4]]
        >>> posterior.usage.solves_per_row
        4.0
    """

    def __init__(
        self,
        simulate: Simulate,
        likelihood: LikelihoodFunction,
        draws: DrawsLike,
        *,
        nodes: int | str = "auto",
        parameters: Sequence[Hashable] | None = None,
        max_draws: int = 256,
        seed: int = 0,
    ) -> None:
        for name, function in (
            ("simulate(theta, X)", simulate),
            ("likelihood(prediction, theta)", likelihood),
        ):
            if not callable(function):
                raise TypeError(f"{name} must be a function, got {type(function).__name__}")
        check_limit("nodes", check_count("max_draws", max_draws))
        seed = check_count("seed", seed, minimum=0)
        kept = PosteriorDraws(draws, max_draws, seed)
        simulator = Simulator(simulate, kept)
        emulator = Emulator(kept.table[:, kept.columns(parameters)], seed)
        model = EmulatedModel(kept.table, emulator, UserLikelihood(likelihood, simulator), check_nodes(nodes))
        self.solver, self.usage = SimulatorSolver(simulator, model, seed), simulator.usage

    def __repr__(self) -> str:
        simulate, model = self.solver.simulator.simulate, self.solver.model
        name = getattr(simulate, "__name__", type(simulate).__name__)
        return f"Posterior({name}, {len(model.draws)} draws, nodes={model.nodes!r})"

    def predict_outputs(self, X: TableLike) -> Outputs:
        """The posterior predictive distribution of each row. Nothing is cached, so each call solves anew.

        Args:
            X: n rows, in any container that `simulate` takes.

        Returns:
            Outputs with a `density` and (n,) `prediction` and `scale`, or with (n, K) `probabilities`.
            Their `solves` have each row's number of nodes, `counts`, and its leave-one-out error, `errors`.

        Example:
            >>> import numpy as np, scipy.stats, bqcp
            >>> posterior = bqcp.Posterior(np.multiply, lambda mean, _: scipy.stats.norm(mean), [1.5, 2.5])
            >>> outputs = posterior.predict_outputs([1.0, 3.0])
            >>> outputs.prediction.tolist(), outputs.solves.counts.tolist()
            ([2.0, 6.0], [2, 2])
        """
        return self.solver.outputs(X)

    def theta_measure(self) -> Empirical | Indices:
        """The posterior over θ, with the variables of a dict flattened in their order.

        Returns:
            An `Empirical` measure over the kept draws, or `Indices(1)` if there is only one.

        Example:
            >>> import numpy as np, scipy.stats, bqcp
            >>> posterior = bqcp.Posterior(np.multiply, lambda mean, _: scipy.stats.norm(mean), [1.5, 2.5])
            >>> posterior.theta_measure()
            <Empirical measure: dimension 1, 2 points>
        """
        return self.solver.model.theta_measure()

    def outputs_at(self, theta: ArrayLike, X: TableLike) -> Outputs:
        """The distribution p(y | x, θ) of each row at one draw, for one solve a row.

        Args:
            theta: one of the points of `theta_measure()`.
            X: n rows, as for `predict_outputs`.

        Returns:
            Outputs as from `predict_outputs`, without `solves`.

        Example:
            >>> import numpy as np, scipy.stats, bqcp
            >>> posterior = bqcp.Posterior(np.multiply, lambda mean, _: scipy.stats.norm(mean), [1.5, 2.5])
            >>> posterior.outputs_at([1.5], [2.0]).prediction.tolist()
            [3.0]
        """
        return self.solver.outputs_at(self.solver.model.position(theta), X)


class SimulatorSolver:
    """What the workflows use of a `Posterior`. It learns nothing from rows, so there is nothing to save."""

    def __init__(self, simulator: Simulator, model: EmulatedModel, seed: int) -> None:
        self.simulator, self.model = simulator, model
        # A model is recognised by its solves at one draw. That draw is picked by the settings and by the
        # first nodes, so that a change to either shows as well.
        nodes = model.emulator.nodes(_HASHED_NODES).tolist()
        self._settings = fingerprint([model.nodes, seed, model.emulator.dimension, len(model.draws), nodes])
        self._check_draw = int(self._settings, 16) % len(model.draws)
        self._has_checked_batches = False

    def outputs(
        self, X: TableLike, *, storage: str | os.PathLike | None = None, executor: Executor | None = None
    ) -> Outputs:
        """The posterior predictive of the rows, with their `solves`."""
        rows, simulator = _count(X), self.simulator
        store = None if storage is None else self._open_store(storage, X, executor)

        def solve(some: np.ndarray, draws: np.ndarray) -> np.ndarray:
            paid = simulator.usage.solves
            values = simulator.solve(X, some, draws, store, executor)
            if len(some) > 1 and not self._has_checked_batches and simulator.usage.solves > paid:
                self._check_batches(X, some, draws[:1], values[:, :1])
            return values

        try:
            solves = solve_rows(self.model, rows, solve)
        finally:
            if store is not None:
                store.identity.note_call(simulator.simulate, is_last=True)
        simulator.usage.add_rows(solves.counts, solves.errors, solves.is_plain)
        return solves.predictive()

    def outputs_at(self, draw: int, X: TableLike) -> Outputs:
        """The rows' likelihoods under one draw, for one solve a row."""
        rows, draws = np.arange(_count(X)), np.array([draw])
        family, tables = self.model.likelihood(self.simulator.solve(X, rows, draws), draws, rows)
        return mix_draws(family, [tables])

    def probe_outputs(self, X: TableLike) -> Outputs:
        """Outputs that change if the model does, for one solve a row."""
        return self.outputs_at(self._check_draw, X)

    def _check_batches(self, X: TableLike, rows: np.ndarray, draw: np.ndarray, together: np.ndarray) -> None:
        """Solve two rows alone, and compare with their (rows, 1, k) solves in a batch."""
        before, widths = describe_draws(*self.model.likelihood(together, draw, rows))
        self._has_checked_batches = True
        for place in np.argsort(together[:, 0, 0], kind="stable")[[0, -1]]:
            alone = self.simulator.solve(X, rows[[place]], draw)
            after, _ = describe_draws(*self.model.likelihood(alone, draw, rows[[place]]))
            if np.abs(after - before[place]).max() > _BATCH_TOLERANCE * widths[place, 0]:
                warnings.warn(
                    f"simulate gave {alone[0, 0]} for row {rows[place]} of X alone, and {together[place, 0]} "
                    "among other rows. The guarantee needs a row's result to be the same in any batch: keep "
                    "the order of X, start each solve from a fixed point and not from X's first row, and "
                    "seed any randomness from the row itself",
                    stacklevel=2,
                )
                return

    def _open_store(self, path: str | os.PathLike, X: TableLike, executor: Executor | None) -> SolveStore:
        """The store in this file, unless it holds other rows, other draws or another simulator's solves."""
        job = {
            "the hash of X": fingerprint(X),
            "the hash of the draws": fingerprint(self.model.draws.astype(np.float32)),
            "the hash of nodes, parameters and seed": self._settings,
        }
        store, simulator = SolveStore(path, job), self.simulator
        if simulator.row_shape is None:  # Stored solves do not tell in what form the likelihood takes them.
            simulator.solve(X, np.arange(count_rows(X))[:2], np.array([self._check_draw]))
        difference = store.identity.check(
            simulator.simulate, lambda: simulator.difference(X, store.read(), executor)
        )
        if difference is not None:
            raise ValueError(
                f"{path} holds the solves of another simulator: {difference}. "
                "Use the same simulator, or another file"
            )
        return store


class UserLikelihood:
    """Calls the user's function once for each draw, on all the rows at once."""

    def __init__(self, function: LikelihoodFunction, simulator: Simulator) -> None:
        self._function, self._simulator = function, simulator
        self._checked: set[Family | None] = set()
        self._limits: tuple[bool, bool] | None = None

    def __call__(
        self, values: np.ndarray, draws: np.ndarray, rows: np.ndarray, substitutes: Substitutes | None = None
    ) -> tuple[Family | None, Tables]:
        """As `DrawLikelihood`. The GP knows nothing of such limits as one output having to exceed another."""
        try:
            return self._tables(values, draws, rows)
        except ValueError:
            if substitutes is None:
                raise
        accepted = [self._accepts(values[:, column], draw) for column, draw in enumerate(draws.tolist())]
        return self._tables(np.where(np.transpose(accepted)[:, :, None], values, substitutes()), draws, rows)

    def limits(self, outputs: int) -> tuple[bool, bool]:
        """Whether it refuses negative values, and values above 1. These trials use no real row."""
        if self._limits is None:
            negative, large = np.full((2, outputs), -_FAR), np.full((2, outputs), _FAR)
            negative[1, 1:] = 0.5  # Probabilities that are all negative would be normalised to positive ones.
            self._limits = not self._accepts(negative, 0).all(), not self._accepts(large, 0).all()
        return self._limits

    def _tables(
        self, values: np.ndarray, draws: np.ndarray, rows: np.ndarray
    ) -> tuple[Family | None, Tables]:
        each = [self._at_draw(values[:, column], draw) for column, draw in enumerate(draws.tolist())]
        family = each[0][0]
        if any(other != family for other, _ in each):
            raise UnsupportedModel("likelihood must return the same kind of distribution under every draw")
        tables = [np.stack(parts, axis=1) for parts in zip(*(tables for _, tables in each), strict=True)]
        is_valid = finite_rows(family, tables)
        if not is_valid.all():
            column = int(np.flatnonzero(~is_valid.all(axis=0))[0])
            is_named = np.isin(np.arange(rows.max() + 1), rows[~is_valid[:, column]])
            raise ValueError(
                f"the likelihood's parameters are out of range for {name_rows(is_named)} of X, where the "
                f"prediction is {values[~is_valid[:, column], column][0].tolist()} and theta = "
                f"{self._simulator.draws.describe(draws[column])}"
            )
        return family, tables

    def _accepts(self, values: np.ndarray, draw: int) -> np.ndarray:
        """(n, k) -> (n,). SciPy marks the rows that it refuses, but torch raises, and is then bisected."""
        try:
            family, tables = self._at_draw(values, draw)
        except ValueError:
            if len(values) == 1:
                return np.zeros(1, bool)
            return np.concatenate([self._accepts(half, draw) for half in np.array_split(values, 2)])
        return finite_rows(family, [table[:, None] for table in tables])[:, 0]

    def _at_draw(self, values: np.ndarray, draw: int) -> tuple[Family | None, Tables]:
        prediction, draws = self._simulator.as_result(values), self._simulator.draws
        try:
            with np.errstate(all="ignore"):  # A NaN is reported, or mended, by the caller.
                distribution = self._function(prediction, draws[draw])
        except Exception as error:
            raise ValueError(
                f"likelihood raised {error!r} at theta = {draws.describe(draw)}. It is called as "
                f"likelihood(prediction, theta), here with a {type(prediction).__name__} of shape "
                f"{tuple(prediction.shape)}"
            ) from error
        if not isinstance(distribution, torch.distributions.Distribution):
            return decompose_scipy(distribution, len(values))
        family, tables = decompose(distribution, len(values))
        if family not in self._checked:
            check_same_density(distribution, family, tables, tables[-1].dtype)
            self._checked.add(family)
        return family, [to_numpy(table) for table in tables]


def _count(X: TableLike) -> int:
    rows = count_rows(X)
    if not rows:
        raise ValueError("X must have at least one row")
    check_limit("rows", rows)
    return rows
