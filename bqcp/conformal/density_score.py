"""Scores with no closed form for their sets, which are found as the level sets of a function of the target.

The negative log density is one: its sets follow the density into every mode.
"""

import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.optimize.elementwise import find_minimum, find_root

from bqcp.conformal.nested import MixtureResiduals, ResidualMap, ScaledResiduals, Score, Thresholds, knob
from bqcp.conformal.outputs import LOG_SQRT_2PI, Density, NormalMixture, Outputs, row_blocks
from bqcp.conformal.sets import IntervalSets, join_intervals
from bqcp.conformal.support import REALS, Support

_BLOCK_ROWS = 2048
_CACHED_ROWS = 20_000
_TOLERANCE = 1e-10  # of a root, as a share of the gap between its two knots
_LOWEST = -1e100  # stands in for log 0, which the solvers refuse
_POLE = 1e3  # stands in for an infinite density: above the log of any float, yet safe to subtract from

_profiles: dict[int, list[tuple[slice, "Profile"]]] = {}


@dataclass(frozen=True, eq=False)
class Curves:
    """Any function of a real target for each row, in the place of a log density."""

    heights: Callable[[np.ndarray, np.ndarray], np.ndarray]  # (n,) rows and (n, m) targets -> (n, m)
    knots_of: Callable[[np.ndarray], np.ndarray]  # (n,) rows -> (n, m), as a density's knots
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        return replace(self, rows=self.rows[rows])

    def log_prob(self, y: np.ndarray) -> np.ndarray:
        return self.heights(self.rows, y)

    def knots(self) -> np.ndarray:
        return self.knots_of(self.rows)


Surface = Density | Curves


class Profile:
    """Each row's log density at points between which it is monotone: its knots, peaks and dips.

    Attributes:
        rows, y, height: (m,) flat arrays of all the points, ordered by row and then by y.
        first, last: (n,) where each row's points start and end.
        mode, peak: (n,) each row's highest point and the log density there.
    """

    def __init__(self, density: Surface) -> None:
        knots = density.knots()
        distinct = np.ones(knots.shape, dtype=bool)
        distinct[:, 1:] = knots[:, 1:] > knots[:, :-1]
        rows, y = np.nonzero(distinct)[0], knots[distinct]
        height = _finite(density.log_prob(knots)[distinct])

        turns = _turning_points(density, rows, y, height)
        rows, y, height = (np.concatenate(pair) for pair in zip((rows, y, height), turns, strict=True))
        order = np.lexsort((y, rows))
        self.rows, self.y, self.height = rows[order], y[order], height[order]

        edges = np.searchsorted(self.rows, np.arange(len(knots) + 1))
        self.first, self.last = edges[:-1], edges[1:] - 1
        self.peak = np.maximum.reduceat(self.height, self.first)
        highest = np.flatnonzero(~(self.height < self.peak[self.rows]))
        self.mode = self.y[highest[np.searchsorted(highest, self.first)]]

    @cached_property
    def _depth(self) -> np.ndarray:
        """The root of the drop from the peak, which is linear in y on either side of a normal density."""
        return np.sqrt(self.peak[self.rows] - self.height)

    def lengths(self, levels: np.ndarray, support: Support = REALS) -> np.ndarray:
        """(n,) sizes within the support of the regions at (n,) levels, interpolated between the points."""
        inside, inner, outer = self._crossings(levels)
        ends = np.concatenate([self.first, self.last])
        # Past an outermost knot that is still inside, go on along the line from the knot before it.
        before = np.concatenate(
            [np.minimum(self.first + 1, self.last), np.maximum(self.last - 1, self.first)]
        )
        inner, outer = np.append(inner, before[inside[ends]]), np.append(outer, ends[inside[ends]])

        rows, rise = self.rows[inner], self._depth[outer] - self._depth[inner]
        wanted = np.sqrt(np.clip(self.peak - levels, 0, -_LOWEST))[rows] - self._depth[inner]
        share = np.divide(wanted, rise, out=np.ones(len(rows)), where=rise > 0)
        position = support.edges(self.y[inner] + share * (self.y[outer] - self.y[inner]), outer > inner)
        lengths = np.bincount(rows, np.sign(outer - inner) * (position - self.mode[rows]), len(levels))
        everything = support.high - support.low + support.whole
        return np.where(levels == -np.inf, everything, np.maximum(lengths, 0))

    def intervals(self, density: Surface, levels: np.ndarray) -> IntervalSets:
        """The regions at (n,) levels. Each end errs outward, by at most a billionth of a knot's gap."""
        inside, inner, outer = self._crossings(levels)
        rows = self.rows[inner]
        roots = _roots(density, rows, self.y[inner], self.y[outer], levels[rows])
        found = [(rows, inner + outer, roots)]
        for ends, direction in ((self.first, -1), (self.last, 1)):
            rows = np.flatnonzero(inside[ends])
            step = direction * (self.y[self.last] - self.y[self.first])[rows]
            roots = _outer_roots(density, rows, self.y[ends[rows]], step, levels[rows])
            found.append((rows, 2 * ends[rows] + direction / 2, roots))
        rows, places, roots = (np.concatenate(parts) for parts in zip(*found, strict=True))
        order = np.argsort(places)
        return IntervalSets(roots[order].reshape(-1, 2), rows[order][::2], len(levels))

    def _crossings(self, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Which points are inside, and the inner and outer point of each pair that straddles an end."""
        inside = self.height >= levels[self.rows]
        changes = inside[:-1] != inside[1:]
        changes[self.last[:-1]] = False
        left = np.flatnonzero(changes)
        return inside, left + ~inside[left], left + inside[left]


def profiles(density: Surface) -> Iterator[tuple[slice, Profile]]:
    """The profile of each block of rows. Up to a size, they are kept for as long as the density lives."""
    fresh = ((rows, Profile(density[rows])) for rows in row_blocks(len(density), 1, _BLOCK_ROWS))
    if len(density) > _CACHED_ROWS:
        return fresh
    if id(density) not in _profiles:
        weakref.finalize(density, _profiles.pop, id(density), None)
        _profiles[id(density)] = list(fresh)
    return iter(_profiles[id(density)])


def _heights(density: Surface, rows: np.ndarray, y: np.ndarray) -> np.ndarray:
    return _finite(density[rows].log_prob(y[:, None])[:, 0])


def _finite(heights: np.ndarray) -> np.ndarray:
    return np.maximum(np.nan_to_num(heights, nan=_LOWEST, posinf=_POLE), _LOWEST)


def _turning_points(
    density: Surface, rows: np.ndarray, y: np.ndarray, height: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Row, place and height of the true peak or dip beside each knot at which the heights turn."""
    slope = np.sign(np.diff(height))
    turns = 1 + np.flatnonzero((rows[:-2] == rows[2:]) & (slope[:-1] != 0) & (slope[:-1] != slope[1:]))
    if not len(turns):
        return rows[turns], y[turns], height[turns]
    centre, width, sign = y[turns], y[turns + 1] - y[turns - 1], -slope[turns - 1]

    def objective(offset: np.ndarray, which: np.ndarray) -> np.ndarray:
        return sign[which] * _heights(density, rows[turns[which]], centre[which] + offset * width[which])

    bracket = tuple((y[turns + side] - centre) / width for side in (-1, 0, 1))
    tolerances = {"xatol": 1e-7, "fatol": 1e-13}
    result = find_minimum(objective, bracket, args=(np.arange(len(turns)),), tolerances=tolerances)
    best = centre + result.x * width
    moved = np.isfinite(best) & (best != centre)
    return rows[turns][moved], best[moved], (sign * result.f_x)[moved]


def _roots(
    density: Surface, rows: np.ndarray, inner: np.ndarray, outer: np.ndarray, levels: np.ndarray
) -> np.ndarray:
    """Where the height falls to the level, between a point inside and a point outside."""
    if not len(rows):
        return inner

    def excess(share: np.ndarray, which: np.ndarray) -> np.ndarray:
        y = inner[which] + share * (outer[which] - inner[which])
        above = _heights(density, rows[which], y) - levels[which]
        # A flat stretch at the level is inside, so it must not pass for the root.
        return np.where(above == 0, 1e-200, above)

    bracket = np.zeros(len(rows)), np.ones(len(rows))
    result: Any = find_root(excess, bracket, args=(np.arange(len(rows)),), tolerances={"xatol": _TOLERANCE})
    # A knot that lies on the level can change sides in the last bit, and is then itself the end.
    share = np.where(result.success, result.bracket[1], result.f_bracket[1] > 0)
    return inner + share * (outer - inner)


def _outer_roots(
    density: Surface, rows: np.ndarray, start: np.ndarray, step: np.ndarray, levels: np.ndarray
) -> np.ndarray:
    """The ends that lie past the outermost knots; infinite if the height never falls to the level."""
    roots, inner, outer = np.copysign(np.inf, step), start.copy(), start + step
    going = np.flatnonzero(levels > _LOWEST)
    bounded = np.zeros(len(rows), dtype=bool)
    for _ in range(100):
        if not len(going):
            break
        bounded[going] = _heights(density, rows[going], outer[going]) < levels[going]
        going = going[~bounded[going]]
        inner[going], outer[going] = outer[going], start[going] + 4 * (outer[going] - start[going])
    roots[bounded] = _roots(density, rows[bounded], inner[bounded], outer[bounded], levels[bounded])
    return roots


class LevelSetScore(Score):
    """A score whose set is where a surface stays at or above a level."""

    @abstractmethod
    def _surface(self, outputs: Outputs) -> Surface: ...

    @abstractmethod
    def _level(self, peak: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        """The levels that go with these thresholds, for rows whose surfaces reach these (n,) heights."""

    def sets(self, outputs: Outputs, thresholds: Thresholds, seed: int = 0) -> IntervalSets:
        return self.nested_sets(outputs, [thresholds], seed)[0]

    def nested_sets(
        self, outputs: Outputs, levels: Sequence[Thresholds], seed: int = 0
    ) -> list[IntervalSets]:
        surface, each = self._surface(outputs), [np.full(len(outputs), t, dtype=np.float64) for t in levels]
        blocks = [
            [profile.intervals(surface[rows], self._level(profile.peak, t[rows])) for t in each]
            for rows, profile in profiles(surface)
        ]
        return [join_intervals([block[level] for block in blocks]) for level in range(len(levels))]

    def best(self, outputs: Outputs, seed: int = 0) -> np.ndarray:
        return np.concatenate([profile.mode for _, profile in profiles(self._surface(outputs))])


@dataclass(kw_only=True)
class NegativeLogDensity(LevelSetScore):
    """-log p(y|x) at the default knobs. At any knobs, a row's set is a level set of its density.

    With h the log of a row's highest density, h0 the typical h, and r = exp(h0 - h) its relative scale,

        s = r ** (2 - 2 * scale_power) * (h - log p(y|x)) + temperature * log r - h0.

    As the temperature falls to 0, a normal density's width comes to follow r ** scale_power.
    """

    name = "density"
    temperature: float = knob(1.0, 0.02, 2.0, log=True)
    scale_power: float = knob(1.0, 0.0, 2.0, most=4.0)

    def scores(self, outputs: Outputs, y: np.ndarray, seed: int = 0) -> np.ndarray:
        density = self._surface(outputs)
        height = density.log_prob(y[:, None])[:, 0]
        if (self.temperature, self.scale_power) == (1, 1):
            return -height
        peak = _peaks(density)
        slope, lowest = self._line(peak)
        return lowest + slope * np.maximum(peak - height, 0)

    def nested_sets(
        self, outputs: Outputs, levels: Sequence[Thresholds], seed: int = 0
    ) -> list[IntervalSets]:
        if not (normal := _as_normal(self._surface(outputs))):
            return super().nested_sets(outputs, levels, seed)
        mean, scale, peak = normal
        radii = (scale * self._radius(peak, np.asarray(t, dtype=np.float64)) for t in levels)
        return [IntervalSets(np.column_stack([mean - radius, mean + radius])) for radius in radii]

    def best(self, outputs: Outputs, seed: int = 0) -> np.ndarray:
        normal = _as_normal(self._surface(outputs))
        return normal[0] if normal else super().best(outputs, seed)

    def sizes(
        self, outputs: Outputs, thresholds: np.ndarray, seed: int = 0, support: Support = REALS
    ) -> np.ndarray:
        density, thresholds = self._surface(outputs), np.asarray(thresholds, dtype=np.float64)
        if normal := _as_normal(density):
            if support != REALS:
                return super().sizes(outputs, thresholds, seed, support)
            _, scale, peak = normal
            return 2 * scale[:, None] * np.fmax(self._radius(peak[:, None], thresholds), 0)
        sizes = np.empty((len(density), len(thresholds)))
        for rows, profile in profiles(density):
            levels = self._level(profile.peak, thresholds[:, None])
            sizes[rows] = np.column_stack([profile.lengths(level, support) for level in levels])
        return sizes

    def residual_map(self, outputs: Outputs) -> ResidualMap:
        density = self._surface(outputs)
        if normal := _as_normal(density):
            return ScaledResiduals(*normal[:2])
        return (
            MixtureResiduals(density) if isinstance(density, NormalMixture) else super().residual_map(outputs)
        )

    def _surface(self, outputs: Outputs) -> Density:
        if outputs.density is None and outputs.prediction is not None and outputs.scale is not None:
            return NormalMixture(np.ones((1, 1)), outputs.prediction[:, None], outputs.scale[:, None])
        return self._output(outputs, "density")

    def _level(self, peak: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        return peak - self._drop(peak, thresholds)

    def _radius(self, peak: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        """Half the width of a normal density's set, in its scales; NaN for an empty set."""
        with np.errstate(invalid="ignore"):
            return np.sqrt(2 * self._drop(peak, thresholds))

    def _reference(self, outputs: Outputs, y: np.ndarray | None) -> dict[str, Any]:
        return {"peak": float(np.median(_peaks(self._surface(outputs))))} if len(outputs) else {}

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
