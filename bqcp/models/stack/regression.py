"""The stack for regression: a weighted mean of the members, with a learned scale and shape for its error."""

from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from bqcp.conformal.outputs import NormalMixture, Outputs
from bqcp.models.stack.forest import Forest, fit_forest
from bqcp.models.stack.members import fit_members, members_from_state
from bqcp.models.stack.pooling import pool_predictions, pool_scales
from bqcp.models.stack.shape import DensityShape, fit_shape
from bqcp.models.stack.training import Member, TrainingSet
from bqcp.models.stack.warp import PowerWarp, choose_warp, clip_outliers

_STD_PER_MEAN_ERROR = np.sqrt(np.pi / 2)  # A normal's standard deviation over its mean absolute value.
_MIN_ERROR = 1e-9  # Errors count as at least this, relative to the target's spread, to keep scales positive.
_MIN_EQUAL_ROWS = 50  # Averaging over smaller groups made sets larger on some tables and smaller on others.
_ERROR_TREES = 96
_ERROR_FEATURES = 0.5
_MIN_ERROR_LEAF = 5


@dataclass(frozen=True, eq=False)
class RegressionStack:
    """All its parts work on the target divided by `unit`, which keeps their squares finite."""

    members: dict[str, Member]
    weights: np.ndarray  # (members,)
    unit: float
    warp: PowerWarp
    error_forest: Forest  # predicts the absolute error on the warped scale
    scale_weights: np.ndarray  # one for each column of `_scale_features`
    shape: DensityShape

    def predict(self, X: np.ndarray) -> Outputs:
        """The prediction, scale and density of encoded rows (n, d)."""
        outputs = {name: member.predict(X) for name, member in self.members.items()}
        summary = _summarise(outputs, self.weights)
        prediction, slope = self.warp.inverse(summary[:, 0])
        inputs = np.hstack([X, summary])
        scale = _scale_features(summary, self.error_forest.predict(inputs), slope) @ self.scale_weights
        return _outputs(prediction, scale, self.shape.density(inputs, prediction, scale), self.unit)

    @classmethod
    def from_state(cls, state: dict) -> Self:
        return cls(
            members_from_state(state["members"]),
            state["weights"],
            state["unit"],
            PowerWarp(**state["warp"]),
            Forest(**state["error_forest"]),
            state["scale_weights"],
            DensityShape.from_state(state["shape"]),
        )


def fit_regression(data: TrainingSet, executor: Executor | None) -> tuple[RegressionStack, Outputs]:
    """The stack and its held-out outputs. `data.y` is in the target's own units."""
    # 1. The target. Dividing by a power of two changes no digit of it.
    y = clip_outliers(data.y)
    unit = float(np.ldexp(0.5, np.frexp(np.abs(y).max())[1]))
    data = replace(data, y=y / unit)
    warp = choose_warp(data)
    warped = replace(data, y=warp.forward(data.y))

    # 2. The prediction. The forest stays even without weight, because its spread helps the scale.
    fits = fit_members(warped, executor)
    weights = pool_predictions(np.column_stack([fit.held_out[:, 0] - warped.y for fit in fits.values()]))
    kept = {name: weight for name, weight in zip(fits, weights, strict=True) if weight or name == "forest"}
    weights = np.array(list(kept.values()))
    summary = _summarise({name: fits[name].held_out for name in kept}, weights)
    prediction, slope = warp.inverse(summary[:, 0])
    warped_errors = np.abs(warped.y - summary[:, 0])

    # 3. The scale of the error.
    summary = _average_over_equal_rows(summary, data.X)
    inputs = np.hstack([data.X, summary])
    leaf = max(int(np.sqrt(len(data)) / 3), _MIN_ERROR_LEAF)
    errors = replace(data, X=inputs, y=warped_errors / (warped_errors.mean() or 1.0))
    error_forest, expected_errors = fit_forest(
        errors, trees=_ERROR_TREES, leaf=leaf, features=_ERROR_FEATURES
    )
    features = _scale_features(summary, expected_errors, slope)
    scale_weights = pool_scales(features, np.abs(data.y - prediction) + _MIN_ERROR * slope.mean())
    scale = features @ scale_weights

    # 4. The shape of the density.
    shape, density = fit_shape(replace(data, X=inputs), prediction, scale)
    members = {name: fits[name].member for name in kept}
    stack = RegressionStack(members, weights, unit, warp, error_forest, scale_weights, shape)
    return stack, _outputs(prediction, scale, density, unit)


def _summarise(outputs: dict[str, np.ndarray], weights: np.ndarray) -> np.ndarray:
    """(n, s): the weighted mean of the predictions, their spread around it, and the members' own spreads."""
    predictions = np.column_stack([output[:, 0] for output in outputs.values()])
    mean = predictions @ weights
    disagreement = np.sqrt((predictions - mean[:, None]) ** 2 @ weights)
    return np.column_stack([mean, disagreement, *(output[:, 1:] for output in outputs.values())])


def _scale_features(summary: np.ndarray, expected_errors: np.ndarray, slope: np.ndarray) -> np.ndarray:
    """The columns whose weighted sum is the mean absolute error. The warp's `slope` undoes the warp."""
    warped = np.column_stack([np.ones(len(slope)), expected_errors[:, 0], summary[:, 1:]])
    return np.column_stack([np.ones(len(slope)), slope[:, None] * warped])


def _average_over_equal_rows(values: np.ndarray, X: np.ndarray) -> np.ndarray:
    """Held-out values (n, s), averaged within each large group of equal rows.

    Among equal rows they differ only by which targets were left out, so they would leak a row's own target.
    """
    groups = pd.factorize(pd.util.hash_pandas_object(pd.DataFrame(X), index=False))[0]
    counts = np.bincount(groups)[groups, None]
    sums = np.column_stack([np.bincount(groups, column)[groups] for column in values.T])
    return np.where(counts >= _MIN_EQUAL_ROWS, sums / counts, values)


def _outputs(prediction: np.ndarray, scale: np.ndarray, density: NormalMixture, unit: float) -> Outputs:
    """Outputs in the target's own units, where `scale` is a mean absolute error."""
    density = NormalMixture.restore(density.weights, unit * density.means, unit * density.scales)
    return Outputs(prediction=unit * prediction, scale=unit * _STD_PER_MEAN_ERROR * scale, density=density)
