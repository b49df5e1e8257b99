"""Signed residuals: for each row, a rising map from its target to a number that is comparable across rows.

A score only says how badly a target fits. A predictive distribution must also know on which side it lies.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.optimize.elementwise import find_root
from scipy.special import log_ndtr, logsumexp, ndtri_exp

from bqcp.conformal.blocks import row_blocks
from bqcp.conformal.density import NormalMixture


class ResidualMap(Protocol):
    def residuals(self, y: np.ndarray) -> np.ndarray:
        """(n,) targets -> (n,) residuals."""

    def targets(self, residuals: np.ndarray) -> np.ndarray:
        """The inverse of `residuals`."""


@dataclass(frozen=True, eq=False)
class ScaledResiduals:
    """(y - centre) / unit."""

    centre: np.ndarray
    unit: np.ndarray | float = 1.0

    def residuals(self, y: np.ndarray) -> np.ndarray:
        residuals = y - self.centre
        residuals /= self.unit
        return residuals

    def targets(self, residuals: np.ndarray) -> np.ndarray:
        return self.centre + residuals * self.unit


@dataclass(frozen=True, eq=False)
class BandResiduals:
    """From -1 to 1 across the band between two quantiles, and beyond that the distance from the band.

    Dividing that distance by the band's width would fail for the bands of no width that trees often give.
    """

    centre: np.ndarray
    half_width: np.ndarray

    def residuals(self, y: np.ndarray) -> np.ndarray:
        offset = y - self.centre
        inside = np.clip(offset, -self.half_width, self.half_width)
        position = np.divide(inside, self.half_width, out=np.sign(offset), where=self.half_width > 0)
        return position + (offset - inside)

    def targets(self, residuals: np.ndarray) -> np.ndarray:
        position = np.clip(residuals, -1, 1)
        return self.centre + position * self.half_width + (residuals - position)


@dataclass(frozen=True, eq=False)
class MixtureResiduals:
    """The standard normal quantile of the mixture's own CDF at y, which keeps its modes and its skew."""

    mixture: NormalMixture

    def residuals(self, y: np.ndarray) -> np.ndarray:
        residuals = np.empty(len(y))
        for rows in row_blocks(*self.mixture.means.shape):
            part = self.mixture[rows]
            z = (y[rows, None] - part.means) / part.scales
            # Each tail is precise only when it is summed from its own side.
            below, above = (logsumexp(log_ndtr(side), b=part.weights, axis=1) for side in (z, -z))
            residuals[rows] = np.sign(above - below) * ndtri_exp(np.minimum(below, above))
        return residuals

    def targets(self, residuals: np.ndarray) -> np.ndarray:
        # The mixture's quantile lies between the lowest and the highest of its components' quantiles.
        ends = self.mixture.means + residuals[:, None] * self.mixture.scales
        low, high = ends.min(axis=1), ends.max(axis=1)
        rows = np.flatnonzero(low < high)

        def excess(share: np.ndarray, which: np.ndarray) -> np.ndarray:
            y = low[which] + share * (high[which] - low[which])
            return MixtureResiduals(self.mixture[which]).residuals(y) - residuals[which]

        if len(rows):
            found = find_root(excess, (-0.01, 1.01), args=(rows,), tolerances={"xatol": 1e-12})
            # The search fails only where the components agree to within rounding.
            low[rows] += np.where(found.success, found.x, 0.5) * (high[rows] - low[rows])
        return low
