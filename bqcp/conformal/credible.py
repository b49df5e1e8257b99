"""Bayes credible sets: the smallest sets that the model itself believes in. They carry no guarantee."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import erfc

from bqcp.conformal.label_scores import APS
from bqcp.conformal.level_sets import Profile, profiles
from bqcp.conformal.outputs import Density, Outputs
from bqcp.conformal.sets import Sets, join_intervals

_PIECES = 4  # of each gap between knots
_DEEPEST = 16.0  # the root of the largest drop in log density that is searched: 22 standard deviations
_BISECTIONS = 36  # leave an error of 2e-10 in that root


def credible_sets(outputs: Outputs, confidence: float) -> Sets:
    """For each row, the likeliest classes or the densest region that hold `confidence` of its mass."""
    if outputs.probabilities is not None:
        return APS().sets(outputs, confidence - 1e-12)
    if outputs.density is None:
        raise ValueError("method='credible' needs a model that gives a predictive density or a scale")
    density = _Refined(outputs.density)
    return join_intervals(
        [part.intervals(density[rows], _levels(part, confidence)) for rows, part in profiles(density)]
    )


def _levels(profile: Profile, mass: float) -> np.ndarray:
    """(n,) log densities above which each row has this mass.

    Between points, the root of the drop from the peak is taken as linear in y, which is exact for a normal.
    """
    depth = np.sqrt(profile.peak[profile.rows] - profile.height)
    left = np.flatnonzero(profile.rows[:-1] == profile.rows[1:])
    rows, near = profile.rows[left], np.minimum(depth[left], depth[left + 1])
    rise = np.maximum(np.abs(np.diff(depth))[left], 1e-8)
    factor = np.diff(profile.y)[left] * np.exp(profile.peak[rows]) * np.sqrt(np.pi) / (2 * rise)
    whole = erfc(near)
    low, high = np.zeros(len(profile.peak)), np.full(len(profile.peak), _DEEPEST)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        pieces = factor * (whole - erfc(np.clip(middle[rows], near, near + rise)))
        enough = np.bincount(rows, pieces, len(middle)) >= mass
        low, high = np.where(enough, low, middle), np.where(enough, middle, high)
    return profile.peak - high**2


@dataclass(frozen=True, eq=False)
class _Refined:
    """The same density with more knots, since mass needs a finer view than modes do."""

    density: Density

    def __len__(self) -> int:
        return len(self.density)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        return type(self)(self.density[rows])

    def log_prob(self, y: np.ndarray) -> np.ndarray:
        return self.density.log_prob(y)

    def knots(self) -> np.ndarray:
        knots = self.density.knots()
        between = knots[:, :-1, None] + np.diff(knots)[:, :, None] * (np.arange(_PIECES) / _PIECES)
        return np.column_stack([between.reshape(len(knots), -1), knots[:, -1]])
