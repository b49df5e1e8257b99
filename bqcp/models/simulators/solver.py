"""From a simulator, a likelihood and draws to the outputs of some rows."""

import os
from concurrent.futures import Executor
from functools import partial

import numpy as np

from bqcp.conformal.outputs import Outputs
from bqcp.limits import check_limit
from bqcp.models.predictive import mix_draws
from bqcp.models.simulators.calls import Simulator
from bqcp.models.simulators.solves import EmulatedModel, solve_rows
from bqcp.models.simulators.store import SolveStore
from bqcp.storage.fingerprint import fingerprint
from bqcp.tables.containers import TableLike, count_rows

_CHECK_ROWS = 2
_CHECK_NODES = 4


class SimulatorSolver:
    """What the workflows use of a `Posterior`. It learns nothing from rows, so there is nothing to save."""

    def __init__(self, simulator: Simulator, model: EmulatedModel, seed: int) -> None:
        self.simulator, self.model, self.usage = simulator, model, simulator.usage
        # A model is recognised by its solves at one draw. That draw is picked by the settings and by the
        # first nodes, so that a change to either shows as well.
        nodes = model.emulator.nodes(_CHECK_NODES).tolist()
        self._settings = fingerprint([model.nodes, seed, model.emulator.dimension, len(model.draws), nodes])
        self._check_draw = int(self._settings, 16) % len(model.draws)

    def outputs(
        self, X: TableLike, *, storage: str | os.PathLike | None = None, executor: Executor | None = None
    ) -> Outputs:
        """The posterior predictive of the rows, with their `solves`."""
        rows = _count(X)
        store = None if storage is None else self._open_store(storage, X)
        solves = solve_rows(
            self.model, rows, partial(self.simulator.solve, X, store=store, executor=executor)
        )
        self.usage.add_rows(solves.counts, solves.errors, solves.is_plain)
        return solves.predictive()

    def outputs_at(self, draw: int, X: TableLike) -> Outputs:
        """The rows' likelihoods under one draw, for one solve a row."""
        rows, draws = np.arange(_count(X)), np.array([draw])
        family, tables = self.model.likelihood(self.simulator.solve(X, rows, draws), draws, rows)
        return mix_draws(family, [tables])

    def probe_outputs(self, X: TableLike) -> Outputs:
        """Outputs that change if the model does, for one solve a row."""
        return self.outputs_at(self._check_draw, X)

    def _open_store(self, path: str | os.PathLike, X: TableLike) -> SolveStore:
        identity = {
            "the hash of X": fingerprint(X),
            "the hash of the draws": fingerprint(self.model.draws.astype(np.float32)),
            "the hash of nodes, parameters and seed": self._settings,
        }
        last = np.arange(count_rows(X))[-_CHECK_ROWS:]
        return SolveStore(path, identity, self.simulator.solve(X, last, np.array([self._check_draw])))


def _count(X: TableLike) -> int:
    rows = count_rows(X)
    if not rows:
        raise ValueError("X must have at least one row")
    check_limit("rows", rows)
    return rows
