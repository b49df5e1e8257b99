"""The region where a function of y stays at or above a level, for many rows at once."""

import weakref
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from scipy.optimize.elementwise import find_minimum, find_root

from bqcp.conformal.outputs import Surface
from bqcp.conformal.sets import IntervalSets
from bqcp.conformal.support import REALS, Support

_BLOCK_ROWS = 2048
_CACHED_ROWS = 20_000
_TOLERANCE = 1e-10  # of a root, as a share of the gap between its two knots
_LOWEST = -1e100  # stands in for log 0, which the solvers refuse
_POLE = 1e3  # stands in for an infinite density: above the log of any float, yet safe to subtract from

_profiles: dict[int, list[tuple[slice, "Profile"]]] = {}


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
    blocks = (slice(start, start + _BLOCK_ROWS) for start in range(0, len(density), _BLOCK_ROWS))
    fresh = ((rows, Profile(density[rows])) for rows in blocks)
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
