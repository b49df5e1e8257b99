"""The negative log predictive density, whose sets follow the density into every mode."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bqcp.conformal.density import LOG_SQRT_2PI, NormalMixture
from bqcp.conformal.level_sets import profiles
from bqcp.conformal.nested import Score, Thresholds, knob
from bqcp.conformal.outputs import Density, Outputs
from bqcp.conformal.residuals import MixtureResiduals, ResidualMap, ScaledResiduals
from bqcp.conformal.sets import IntervalSets, join_intervals
from bqcp.conformal.support import REALS, Support


@dataclass(kw_only=True)
class NegativeLogDensity(Score):
    """-log p(y|x) at the default knobs. At any knobs, a row's set is a level set of its density.

    With h the log of a row's highest density, h0 the typical h, and r = exp(h0 - h) its relative scale,

        s = r ** (2 - 2 * scale_power) * (h - log p(y|x)) + temperature * log r - h0.

    As the temperature falls to 0, a normal density's width comes to follow r ** scale_power.
    """

    name = "density"
    temperature: float = knob(1.0, 0.02, 2.0, log=True)
    scale_power: float = knob(1.0, 0.0, 2.0, most=4.0)

    def scores(self, outputs: Outputs, y: np.ndarray, seed: int = 0) -> np.ndarray:
        density = self._density(outputs)
        height = density.log_prob(y[:, None])[:, 0]
        if (self.temperature, self.scale_power) == (1, 1):
            return -height
        peak = _peaks(density)
        slope, lowest = self._line(peak)
        return lowest + slope * np.maximum(peak - height, 0)

    def sets(self, outputs: Outputs, thresholds: Thresholds, seed: int = 0) -> IntervalSets:
        return self.nested_sets(outputs, [thresholds], seed)[0]

    def nested_sets(
        self, outputs: Outputs, levels: Sequence[Thresholds], seed: int = 0
    ) -> list[IntervalSets]:
        density = self._density(outputs)
        each = [
            np.broadcast_to(np.asarray(thresholds, dtype=np.float64), len(density)) for thresholds in levels
        ]
        if normal := _as_normal(density):
            return [self._normal_sets(*normal, thresholds) for thresholds in each]
        blocks = []
        for rows, profile in profiles(density):
            heights = [profile.peak - self._drop(profile.peak, thresholds[rows]) for thresholds in each]
            blocks.append([profile.intervals(density[rows], height) for height in heights])
        return [join_intervals([block[level] for block in blocks]) for level in range(len(levels))]

    def best(self, outputs: Outputs, seed: int = 0) -> np.ndarray:
        density = self._density(outputs)
        if normal := _as_normal(density):
            return normal[0]
        return np.concatenate([profile.mode for _, profile in profiles(density)])

    def sizes(
        self, outputs: Outputs, thresholds: np.ndarray, seed: int = 0, support: Support = REALS
    ) -> np.ndarray:
        density, thresholds = self._density(outputs), np.asarray(thresholds, dtype=np.float64)
        if normal := _as_normal(density):
            if support != REALS:
                return super().sizes(outputs, thresholds, seed, support)
            _, scale, peak = normal
            return 2 * scale[:, None] * np.sqrt(2 * np.maximum(self._drop(peak[:, None], thresholds), 0))
        sizes = np.empty((len(density), len(thresholds)))
        for rows, profile in profiles(density):
            levels = profile.peak - self._drop(profile.peak, thresholds[:, None])
            sizes[rows] = np.column_stack([profile.lengths(level, support) for level in levels])
        return sizes

    def residual_map(self, outputs: Outputs) -> ResidualMap:
        density = self._density(outputs)
        if normal := _as_normal(density):
            return ScaledResiduals(*normal[:2])
        return (
            MixtureResiduals(density) if isinstance(density, NormalMixture) else super().residual_map(outputs)
        )

    def _density(self, outputs: Outputs) -> Density:
        if outputs.density is None and outputs.prediction is not None and outputs.scale is not None:
            return NormalMixture(np.ones((1, 1)), outputs.prediction[:, None], outputs.scale[:, None])
        return self._output(outputs, "density")

    def _normal_sets(
        self, mean: np.ndarray, scale: np.ndarray, peak: np.ndarray, thresholds: np.ndarray
    ) -> IntervalSets:
        drop = self._drop(peak, thresholds)
        radius = scale * np.sqrt(2 * np.maximum(drop, 0))
        bounds = np.column_stack([mean - radius, mean + radius])
        bounds[drop < 0] = np.nan
        return IntervalSets(bounds)

    def _reference(self, outputs: Outputs, y: np.ndarray | None) -> dict[str, Any]:
        return {"peak": float(np.median(_peaks(self._density(outputs))))} if len(outputs) else {}

    def _line(self, peak: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The score's slope in the drop from the peak, and its value at the peak."""
        typical = self._anchor.get("peak", -LOG_SQRT_2PI)
        log_ratio = typical - peak
        slope = np.exp(np.clip((2 - 2 * self.scale_power) * log_ratio, -200, 200))
        return slope, self.temperature * log_ratio - typical

    def _drop(self, peak: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        """How far below its peak a row's log density may fall, with room for rounding in a tied score."""
        slope, lowest = self._line(peak)
        room = 1e-13 * (1 + np.abs(lowest) + np.abs(np.nan_to_num(thresholds, posinf=0, neginf=0)))
        return (thresholds - lowest + room) / slope


def _as_normal(density: Density) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """(n,) means, scales and log peak heights, if the density is one normal a row."""
    if not isinstance(density, NormalMixture) or density.means.shape[1] != 1:
        return None
    return density.means[:, 0], density.scales[:, 0], np.log(1 / density.scales[:, 0]) - LOG_SQRT_2PI


def _peaks(density: Density) -> np.ndarray:
    if normal := _as_normal(density):
        return normal[2]
    return np.concatenate([np.empty(0), *(profile.peak for _, profile in profiles(density))])
