"""The built-in Gaussian process as a member of the stack."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bqcp.conformal.outputs import Outputs
from bqcp.models.builtin import make_model, model_from_state, model_to_state
from bqcp.models.stack.rows import Rows

MAX_ROWS = 1_500
MAX_COLUMNS = 30  # the most important ones


@dataclass(frozen=True, eq=False)
class Process:
    columns: np.ndarray
    model: Any  # the state of a GPModel

    @cached_property
    def _fitted(self) -> Any:
        return model_from_state(self.model)

    def predict(self, X: np.ndarray) -> np.ndarray:
        """(n, 2) the predictive mean and standard deviation."""
        return _table(self._fitted.predict_outputs(X[:, self.columns]))


def _table(outputs: Outputs) -> np.ndarray:
    return np.column_stack([np.asarray(outputs.prediction), np.asarray(outputs.scale)])


def fit_process(rows: Rows, importance: np.ndarray) -> tuple[Process, np.ndarray]:
    """The model, with leave-one-out outputs for the rows it holds and plain outputs for the rest."""
    columns, used = np.sort(np.argsort(-importance, kind="stable")[:MAX_COLUMNS]), rows.sample(MAX_ROWS)
    model = make_model("gp", "regression", rows.seed).fit(rows.X[np.ix_(used, columns)], rows.y[used])
    process, held_out = Process(columns, model_to_state(model)), np.empty((len(rows), 2))
    held_out[used] = _table(model.held_out_outputs())
    if len(rest := np.setdiff1d(np.arange(len(rows)), used)):
        held_out[rest] = process.predict(rows.X[rest])
    return process, held_out
