"""A scale for a model that gives only a prediction: a forest that predicts the size of its errors."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import sparse

from bqcp.conformal.outputs import Outputs
from bqcp.models.encoding import TableEncoder
from bqcp.models.stack.forest import Forest, fit_forest
from bqcp.models.stack.training import TrainingSet
from bqcp.tables.containers import TableLike, as_frame, column_names, input_batches, is_dataset

_TREES, _LEAF_ROWS = 120, 8
_MOST_SPARSE_COLUMNS = 512  # A wider matrix, such as counts of words, is not made dense.
_BATCH_ROWS = 1024
_FLOOR = 0.02  # of the mean error, so that no row's interval shrinks to a point


@dataclass(frozen=True, eq=False)
class LearnedScale:
    """The scale of a row is its expected error over the mean error, raised to `power`. It has no unit."""

    forest: Forest
    encoder: TableEncoder | None  # None if X is no table, as with images; the prediction is then used alone
    centre: float  # of the predictions, which the trees read standardised, in float32
    spread: float
    power: float = 1.0
    names: list | None = None  # of all columns of X, if the encoder reads only some of them

    @classmethod
    def fit(
        cls,
        X: TableLike,
        prediction: np.ndarray,
        y: np.ndarray,
        seed: int,
        clusters: np.ndarray | None = None,
    ) -> tuple[Self, np.ndarray]:
        """From predictions that were made without their own targets. Also gives those rows' (n,) scales.

        Each of these comes from trees that did not see the row, so they can be used to judge the scale.
        """
        encoder = None
        if not (is_dataset(X) or (sparse.issparse(X) and X.shape[1] > _MOST_SPARSE_COLUMNS)):
            with suppress(TypeError, ValueError):  # The user's model may read rows that are no table.
                encoder = TableEncoder().fit(X)
        centre, errors = float(np.median(prediction)), np.abs(y - prediction)
        spread = float(np.abs(prediction - centre).mean()) or 1.0
        inputs = _inputs(encoder, X, (prediction - centre) / spread)
        data = TrainingSet(inputs, errors / (errors.mean() or 1.0), 0, seed, clusters)
        found = fit_forest(data, trees=_TREES, leaf=_LEAF_ROWS, features=0.5)
        return cls(found.member, encoder, centre, spread), _FLOOR + found.held_out[:, 0]

    def add_to(self, outputs: Outputs, X: TableLike) -> Outputs:
        """The model's outputs for X, with this scale."""
        assert outputs.prediction is not None
        if len(outputs) == 0:
            return replace(outputs, scale=np.empty(0))
        if self.names is not None and column_names(X) is None:
            X = as_frame(X).set_axis(self.names, axis=1)
        inputs = _inputs(self.encoder, X, (outputs.prediction - self.centre) / self.spread)
        return replace(outputs, scale=(_FLOOR + self.forest.predict(inputs)[:, 0]) ** self.power)

    def to_state(self) -> dict[str, Any]:
        return vars(self) | {"forest": vars(self.forest), "encoder": self.encoder and self.encoder.to_state()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        encoder = state["encoder"] and TableEncoder.from_state(state["encoder"])
        plain = (state["centre"], state["spread"], state["power"], state.get("names"))
        return cls(Forest(**state["forest"]), encoder, *plain)


def _inputs(encoder: TableEncoder | None, X: TableLike, prediction: np.ndarray) -> np.ndarray:
    column = np.clip(prediction, -1e30, 1e30)[:, None]
    if encoder is None:
        return column
    if is_dataset(X):  # A network that was tuned on a table also takes the same rows from a loader.
        X = np.concatenate([batch.detach().cpu().double() for batch in input_batches(X, _BATCH_ROWS)])
    if encoder.columns and isinstance(X, list) and isinstance(X[0], dict):  # Records may leave keys out.
        X = as_frame(X).rename(columns=str).reindex(columns=encoder.columns)
    return np.hstack([column, encoder.dense(X)])
