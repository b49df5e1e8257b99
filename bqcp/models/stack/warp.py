"""The scale on which the members learn a real target."""

from dataclasses import dataclass, replace

import numpy as np

from bqcp.models.stack.forest import fit_forest
from bqcp.models.stack.rows import Rows

POWERS = (1.0, 0.5, 0.1)


@dataclass(frozen=True, eq=False)
class Warp:
    """A standardised power of y - origin."""

    origin: float
    power: float
    centre: float
    spread: float
    top: float  # the inverse goes on in a straight line past this standardised value

    def forward(self, y: np.ndarray) -> np.ndarray:
        return ((y - self.origin) ** self.power - self.centre) / self.spread

    def inverse(self, warped: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The targets, and the slope of the inverse there."""
        if self.power == 1:
            return self.origin + self.centre + self.spread * warped, np.full(warped.shape, self.spread)
        root = np.maximum(self.centre + self.spread * np.minimum(warped, self.top), 0)
        slope = self.spread / self.power * root ** (1 / self.power - 1)
        return self.origin + root ** (1 / self.power) + slope * np.maximum(warped - self.top, 0), slope


def tame(y: np.ndarray) -> np.ndarray:
    """Targets with the rare, wild ones pulled in, since one of those would dominate a squared error."""
    ordered, tail = np.sort(y), max(len(y) // 100, 1)
    low, high = ordered[tail], ordered[-1 - tail]
    return np.clip(y, low - 2 * (high - low), high + 2 * (high - low)) if high > low else y


def choose_warp(rows: Rows) -> Warp:
    """The power that evens out the errors: if they grow as the level to the power b, it is 1 - b (Tukey)."""
    plain = _fit_warp(rows.y, 1.0)
    if rows.y.min() < 0 or np.mean(rows.y == 0) > 0.05 or len(rows) < 50 or np.ptp(rows.y) == 0:
        return plain
    part = rows.take(rows.sample(2_000))
    root = _fit_warp(rows.y, 0.5)
    level = root.inverse(fit_forest(replace(part, y=root.forward(part.y)), trees=48, leaf=2)[1][:, 0])[0]
    groups = np.array_split(np.argsort(level), 5)
    tiny = 1e-9 * rows.y.max()
    levels = np.log([level[group].mean() + tiny for group in groups])
    misses = np.log([np.abs(part.y - level)[group].mean() + tiny for group in groups])
    if np.ptp(levels) < np.log(3):  # over a narrow range every power is nearly a straight line
        return plain
    wanted = 1 - np.polyfit(levels, misses, 1)[0]
    return _fit_warp(rows.y, min(POWERS, key=lambda power: abs(power - wanted)))


def _fit_warp(y: np.ndarray, power: float) -> Warp:
    origin = y.min() if power == 1 else -0.02 * np.median(y)
    warped = (y - origin) ** power
    centre, spread = warped.mean(), warped.std() or 1.0
    return Warp(float(origin), power, float(centre), float(spread), float((warped.max() - centre) / spread))
