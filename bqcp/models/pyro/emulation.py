"""Run a Pyro model at a few draws only, and emulate the parameters of its likelihood at the others."""

from dataclasses import dataclass

import numpy as np
import torch

from bqcp.checks import to_numpy
from bqcp.conformal.outputs import Outputs
from bqcp.models.families import Family
from bqcp.models.predictive import Tables
from bqcp.models.pyro.evaluator import ModelEvaluator
from bqcp.models.pyro.probe import Draws
from bqcp.models.pyro.rows import ModelRows
from bqcp.models.simulators.emulator import Emulator
from bqcp.models.simulators.solves import EmulatedModel, keep_sides, solve_rows

_LOWEST_LOGIT = -700.0  # It stands in for the -inf of a class that cannot occur.
_UNBOUNDED = ("loc", "logits", "gate_logits")


@dataclass(frozen=True)
class ParameterLikelihood:
    """A solve is the tables of the observed site side by side, so the likelihood only takes them apart."""

    family: Family | None
    tables: int

    def __call__(
        self, values: np.ndarray, draws: np.ndarray, rows: np.ndarray
    ) -> tuple[Family | None, Tables]:
        return self.family, np.split(values, self.tables, axis=2)

    def admit(self, emulated: np.ndarray, solved: np.ndarray) -> np.ndarray:
        if self.family is None:
            return emulated
        tables = zip(np.split(emulated, self.tables, 2), np.split(solved, self.tables, 2), strict=True)
        unbounded = [place + 1 for place, name in enumerate(self.family.names) if name in _UNBOUNDED]
        kept = [
            keep_sides(*pair, of_zero=at not in unbounded, of_one=False) for at, pair in enumerate(tables)
        ]
        return np.concatenate(kept, axis=2)

    def accepts(self, values: np.ndarray, draws: np.ndarray) -> np.ndarray:
        return np.ones(values.shape[:2], bool)


class PyroEmulation:
    """The emulated posterior predictive over some draws."""

    def __init__(self, evaluator: ModelEvaluator, draws: Draws, nodes: int | str, seed: int) -> None:
        if per_row := evaluator.structure.per_row:
            raise ValueError(
                f"nodes={nodes!r} cannot emulate {next(iter(per_row))!r}, which has a value for each row; "
                "use nodes='all', with a smaller max_draws to save time"
            )
        self._evaluator, self._draws = evaluator, draws
        table = to_numpy(
            torch.cat([values.reshape(len(values), -1).double() for values in draws.values()], 1)
        )
        likelihood = ParameterLikelihood(evaluator.structure.family, evaluator.structure.tables)
        self._model = EmulatedModel(table, Emulator(table, seed), likelihood, nodes)

    def outputs(self, X: ModelRows) -> Outputs:
        def solve(rows: np.ndarray, nodes: np.ndarray) -> np.ndarray:
            draws = {name: values[nodes.tolist()] for name, values in self._draws.items()}
            blocks = self._evaluator.blocks(draws, len(nodes), X[rows])
            values = np.concatenate([np.concatenate(tables, axis=2, dtype=float) for tables in blocks])
            return np.where(np.isneginf(values), _LOWEST_LOGIT, values)

        return solve_rows(self._model, len(X), solve).predictive()
