"""The warp: a power transform of a real target, which the members learn in its place."""

from dataclasses import dataclass, replace

import numpy as np

from bqcp.models.stack.forest import fit_forest
from bqcp.models.stack.training import TrainingSet

_POWERS = (1.0, 0.5, 0.1)  # The last is nearly the logarithm.
_OFFSET = 0.02  # Before a root, this share of the median is added, since the root's slope at 0 is infinite.
# No root is tried with few rows, with many zeros, or with predictions whose largest and smallest fifths are
# within this ratio, because every power is nearly linear over a narrow range.
_MIN_ROWS = 50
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
    """A standardised power of y - origin."""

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


def clip_outliers(y: np.ndarray) -> np.ndarray:
    """The targets with extreme outliers clipped, since a single one would dominate a squared error."""
    ordered, tail = np.sort(y), max(len(y) // 100, 1)
    low, high = float(ordered[tail]), float(ordered[-1 - tail])
    margin = _OUTLIER_RANGES * (high - low)
    return np.clip(y, low - margin, high + margin) if high > low else y


def choose_warp(data: TrainingSet) -> PowerWarp:
    """The power that evens out the errors: if they grow as the level to the power b, it is 1 - b (Tukey)."""
    plain = _fit_warp(data.y, 1.0)
    is_positive = data.y.min() >= 0 and np.mean(data.y == 0) <= _MAX_SHARE_OF_ZEROS
    if not is_positive or len(data) < _MIN_ROWS or np.ptp(data.y) == 0:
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
