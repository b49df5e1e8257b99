"""From a simulator, a likelihood and draws to the outputs of some rows."""

import os
import warnings
from concurrent.futures import Executor

import numpy as np

from bqcp.conformal.outputs import Outputs
from bqcp.limits import check_limit
from bqcp.models.predictive import describe_draws, mix_draws
from bqcp.models.simulators.calls import Simulator
from bqcp.models.simulators.solves import EmulatedModel, solve_rows
from bqcp.models.simulators.store import SolveStore
from bqcp.storage.fingerprint import fingerprint
from bqcp.tables.containers import TableLike, count_rows

_CHECK_ROWS = 2
_CHECK_NODES = 4
# A row's batch may move its likelihood by this share of its width, as an adaptive solver's steps can.
_BATCH_TOLERANCE = 0.1


class SimulatorSolver:
    """What the workflows use of a `Posterior`. It learns nothing from rows, so there is nothing to save."""

    def __init__(self, simulator: Simulator, model: EmulatedModel, seed: int) -> None:
        self.simulator, self.model, self.usage = simulator, model, simulator.usage
        # A model is recognised by its solves at one draw. That draw is picked by the settings and by the
        # first nodes, so that a change to either shows as well.
        nodes = model.emulator.nodes(_CHECK_NODES).tolist()
        self._settings = fingerprint([model.nodes, seed, model.emulator.dimension, len(model.draws), nodes])
        self._check_draw = int(self._settings, 16) % len(model.draws)
        self._has_checked_batches = False

    def outputs(
        self, X: TableLike, *, storage: str | os.PathLike | None = None, executor: Executor | None = None
    ) -> Outputs:
        """The posterior predictive of the rows, with their `solves`."""
        rows = _count(X)
        store = None if storage is None else self._open_store(storage, X)

        def solve(some: np.ndarray, draws: np.ndarray) -> np.ndarray:
            values = self.simulator.solve(X, some, draws, store, executor)
            if len(some) > 1 and not self._has_checked_batches:
                self._check_batches(X, some, draws[:1], values[:, :1])
            return values

        solves = solve_rows(self.model, rows, solve)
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
