"""The stack for regression: a weighted mean of the members, with a learned scale and shape for its error.

The members learn a warp of the target. The weights that combine them are few, so the stack can be judged on
the held-out outputs that fitted them.
"""

from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from scipy import optimize

from bqcp.conformal.outputs import NormalMixture, Outputs
from bqcp.models.stack.forest import Forest, fit_forest
from bqcp.models.stack.members import fit_members, members_from_state
from bqcp.models.stack.shape import DensityShape, fit_shape
from bqcp.models.stack.training import Member, TrainingSet

_STD_PER_MEAN_ERROR = np.sqrt(np.pi / 2)  # A normal's standard deviation over its mean absolute value.
_MIN_ERROR = 1e-9  # Errors count as at least this, relative to the target's spread, to keep scales positive.
_MIN_EQUAL_ROWS = 50  # Averaging over smaller groups made sets larger on some tables and smaller on others.
_ERROR_TREES = 96
_ERROR_FEATURES = 0.5
_MIN_ERROR_LEAF = 5
_MIN_PREDICTION_SHARE = 0.02  # A member with less of the weight is dropped, and so is neither saved nor run.
_SCALE_PENALTY = 4  # The number of rows that the ridge penalty on the scale's weights is worth.
_MIN_SCALE = 0.02  # No scale is below this share of the mean absolute error.

_POWERS = (1.0, 0.5, 0.1)  # The last is nearly the logarithm.
_OFFSET = 0.02  # Before a root, this share of the median is added, since the root's slope at 0 is infinite.
# No root is tried with few rows, with many zeros, or with predictions whose largest and smallest fifths are
# within this ratio, because every power is nearly linear over a narrow range.
_MIN_WARPED_ROWS = 50
_MAX_SHARE_OF_ZEROS = 0.05
_MIN_LEVEL_RATIO = 3
_LEVEL_GROUPS = 5
# A small forest measures how errors grow with the level.
_PILOT_ROWS = 2_000
_PILOT_TREES = 48
# An outlier lies more than this many times the range of the central 98% of targets beyond that range.
_OUTLIER_RANGES = 2


@dataclass(frozen=True, eq=False)
class PowerWarp:
    """A standardised power of y - origin, which the members learn in place of the target."""

    origin: float
    power: float
    centre: float
    spread: float
    top: float  # the largest warped target, past which the inverse is linear

    def forward(self, y: np.ndarray) -> np.ndarray:
        """The warped targets."""
        return ((y - self.origin) ** self.power - self.centre) / self.spread

    def inverse(self, warped: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The targets, and the slope of the inverse there."""
        if self.power == 1:
            return self.origin + self.centre + self.spread * warped, np.full(warped.shape, self.spread)
        root = np.maximum(self.centre + self.spread * np.minimum(warped, self.top), 0)
        slope = self.spread / self.power * root ** (1 / self.power - 1)
        return self.origin + root ** (1 / self.power) + slope * np.maximum(warped - self.top, 0), slope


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
        parts: dict = {
            "members": members_from_state(state["members"]),
            "warp": PowerWarp(**state["warp"]),
            "error_forest": Forest(**state["error_forest"]),
            "shape": DensityShape.from_state(state["shape"]),
        }
        return cls(**state | parts)


def fit_regression(data: TrainingSet, executor: Executor | None) -> tuple[RegressionStack, Outputs]:
    """The stack and its held-out outputs. `data.y` is in the target's own units."""
    # 1. The target. Dividing by a power of two changes no digit of it.
    y = _clip_outliers(data.y)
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


def _clip_outliers(y: np.ndarray) -> np.ndarray:
    """The targets with extreme outliers clipped, since a single one would dominate a squared error."""
    ordered, tail = np.sort(y), max(len(y) // 100, 1)
    low, high = float(ordered[tail]), float(ordered[-1 - tail])
    margin = _OUTLIER_RANGES * (high - low)
    return np.clip(y, low - margin, high + margin) if high > low else y


def choose_warp(data: TrainingSet) -> PowerWarp:
    """The power that evens out the errors: if they grow as the level to the power b, it is 1 - b (Tukey)."""
    plain = _fit_warp(data.y, 1.0)
    is_positive = data.y.min() >= 0 and np.mean(data.y == 0) <= _MAX_SHARE_OF_ZEROS
    if not is_positive or len(data) < _MIN_WARPED_ROWS or np.ptp(data.y) == 0:
        return plain
    part = data.take(data.sample(_PILOT_ROWS))
    root = _fit_warp(data.y, 0.5)
    pilot = fit_forest(replace(part, y=root.forward(part.y)), trees=_PILOT_TREES, leaf=2)
    level = root.inverse(pilot.held_out[:, 0])[0]
    groups = np.array_split(np.argsort(level), _LEVEL_GROUPS)
    tiny = 1e-9 * data.y.max()
    log_levels = np.log([level[group].mean() + tiny for group in groups])
    log_errors = np.log([np.abs(part.y - level)[group].mean() + tiny for group in groups])
    if np.ptp(log_levels) < np.log(_MIN_LEVEL_RATIO):
        return plain
    wanted = 1 - np.polyfit(log_levels, log_errors, 1)[0]
    return _fit_warp(data.y, min(_POWERS, key=lambda power: abs(power - wanted)))


def _fit_warp(y: np.ndarray, power: float) -> PowerWarp:
    origin = y.min() if power == 1 else -_OFFSET * np.median(y)
    warped = (y - origin) ** power
    centre, spread = warped.mean(), warped.std() or 1.0
    return PowerWarp(
        float(origin), power, float(centre), float(spread), float((warped.max() - centre) / spread)
    )


def pool_predictions(errors: np.ndarray) -> np.ndarray:
    """Errors (n, m) -> weights (m,) that are not negative and sum to 1.

    The loss is a smoothed absolute error, which follows an interval's width better than squared error does.
    """
    errors = errors / (np.abs(errors).mean(axis=0).min() or 1.0)
    count = errors.shape[1]

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        pooled = errors @ weights
        size = np.sqrt(pooled**2 + 1)
        return size.mean(), errors.T @ (pooled / size) / len(errors)

    start = np.eye(count)[np.abs(errors).mean(axis=0).argmin()]
    total = optimize.LinearConstraint(np.ones(count), 1, 1)
    weights = optimize.minimize(loss, start, jac=True, bounds=[(0, 1)] * count, constraints=total).x
    weights = np.where(weights > _MIN_PREDICTION_SHARE, weights, 0)
    return weights / weights.sum() if weights.any() else start


def pool_scales(features: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Features (n, m), the first constant -> weights (m,) that make their sum the mean absolute error.

    The loss is the negative Laplace log likelihood of the absolute errors (n,).
    """
    feature_means, mean_error = features.mean(axis=0) + 1e-100, errors.mean()
    features, errors, count = features / feature_means, errors / mean_error, features.shape[1]
    penalties = np.append(0, np.full(count - 1, _SCALE_PENALTY / len(errors)))

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        scale = features @ weights
        gradient = features.T @ (1 / scale - errors / scale**2) / len(errors)
        value = np.mean(errors / scale + np.log(scale))
        return value + penalties @ weights**2, gradient + 2 * penalties * weights

    bounds = [(_MIN_SCALE, None)] + [(0, None)] * (count - 1)
    weights = optimize.minimize(loss, np.full(count, 1 / count), jac=True, bounds=bounds).x
    return weights * mean_error / feature_means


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
