"""A prediction as a weighted mean of the members', with a learned scale and shape for its error."""

from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from bqcp.conformal.outputs import Outputs
from bqcp.models.stack.forest import Forest, fit_forest
from bqcp.models.stack.members import fit_members, members_from_state
from bqcp.models.stack.pooling import pool_predictions, pool_scales
from bqcp.models.stack.rows import Rows
from bqcp.models.stack.shape import Shape, fit_shape
from bqcp.models.stack.warp import Warp, choose_warp, tame

_NORMAL = np.sqrt(np.pi / 2)  # a normal error's standard deviation over its mean size
_TWINS = 50  # equal rows; averaging smaller groups made sets larger on some tables and smaller on others


@dataclass(frozen=True, eq=False)
class RegressionStack:
    members: dict[str, Any]
    weights: np.ndarray  # (members,)
    warp: Warp
    misses: Forest  # predicts the size of the error on the warped scale
    signal_weights: np.ndarray
    shape: Shape

    def predict(self, X: np.ndarray) -> Outputs:
        outputs = [member.predict(X) for member in self.members.values()]
        warped, doubts = _blend(outputs, self.weights)
        prediction, slope = self.warp.inverse(warped)
        inputs = np.column_stack([X, warped, doubts])
        scale = _signals(doubts, self.misses.predict(inputs), slope) @ self.signal_weights
        density = self.shape.density(inputs, prediction, scale)
        return Outputs(prediction=prediction, scale=_NORMAL * scale, density=density)

    @classmethod
    def from_state(cls, state: dict) -> Self:
        parts: dict[str, Any] = {
            "members": members_from_state(state["members"]),
            "warp": Warp(**state["warp"]),
            "misses": Forest(**state["misses"]),
            "shape": Shape.from_state(state["shape"]),
        }
        return cls(**state | parts)


def _blend(outputs: list[np.ndarray], weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(n,) the weighted mean, and (n, s) doubts: the members' disagreement, then their own spreads."""
    means = np.column_stack([output[:, 0] for output in outputs])
    blend = means @ weights
    disagreement = np.sqrt((means - blend[:, None]) ** 2 @ weights)
    return blend, np.column_stack([disagreement, *(output[:, 1:] for output in outputs)])


def _signals(doubts: np.ndarray, misses: np.ndarray, slope: np.ndarray) -> np.ndarray:
    """(n, s + 3) all that may tell the size of an error, in the target's units."""
    return np.column_stack([np.ones(len(slope)), slope, slope * misses[:, 0], slope[:, None] * doubts])


def _share_among_twins(values: np.ndarray, X: np.ndarray) -> np.ndarray:
    """(n, s) held-out values, averaged within each large group of equal rows.

    Among equal rows they differ only by which targets were left out, so they would betray a row's own.
    """
    groups = pd.factorize(pd.util.hash_pandas_object(pd.DataFrame(X), index=False))[0]
    counts = np.bincount(groups)[groups, None]
    sums = np.column_stack([np.bincount(groups, column)[groups] for column in values.T])
    return np.where(counts >= _TWINS, sums / counts, values)


def fit_regression(rows: Rows, executor: Executor | None) -> tuple[RegressionStack, Outputs]:
    """The stack and its held-out outputs. `rows.y` is in the target's own units."""
    rows = replace(rows, y=tame(rows.y))
    warp = choose_warp(rows)
    learned = replace(rows, y=warp.forward(rows.y))
    members, held_out = fit_members(learned, executor)
    slope = warp.inverse(held_out["forest"][:, 0])[1]
    errors = np.column_stack([output[:, 0] - learned.y for output in held_out.values()])
    weights = pool_predictions(errors * slope[:, None])
    # The forest stays even without weight, for its spread.
    kept = (weights > 0) | [name == "forest" for name in members]
    names, weights = [name for name, keep in zip(members, kept, strict=True) if keep], weights[kept]

    warped, doubts = _blend([held_out[name] for name in names], weights)
    prediction, slope = warp.inverse(warped)
    summary = _share_among_twins(np.column_stack([warped, doubts]), rows.X)
    inputs, doubts = np.column_stack([rows.X, summary]), summary[:, 1:]
    sizes = np.abs(learned.y - warped)
    sizes = np.minimum(sizes, np.quantile(sizes, 0.99)) / (sizes.mean() + 1e-12)
    leaf = max(int(np.sqrt(len(rows)) / 3), 5)
    misses, missed, _ = fit_forest(replace(rows, X=inputs, y=sizes), trees=96, leaf=leaf, features=0.5)
    signals = _signals(doubts, missed, slope)
    signal_weights = pool_scales(signals, np.abs(rows.y - prediction) + 1e-9 * slope.mean())
    scale = signals @ signal_weights

    shape, density = fit_shape(replace(rows, X=inputs), prediction, scale)
    members = {name: members[name] for name in names}
    stack = RegressionStack(members, weights, warp, misses, signal_weights, shape)
    return stack, Outputs(prediction=prediction, scale=_NORMAL * scale, density=density)
