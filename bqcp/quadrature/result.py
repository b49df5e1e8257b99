"""The posterior of an integral, as users see it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from scipy.optimize import brentq
from scipy.special import stdtr, stdtrit

from bqcp.checks import check_probability
from bqcp.quadrature.plots import plot_integral

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False)
class StudentMixture:
    """Each field is (M,). A scale may be zero or infinite only if M is 1."""

    weights: np.ndarray
    locations: np.ndarray
    scales: np.ndarray
    freedoms: np.ndarray

    @classmethod
    def of(cls, weights: Any, parts: Sequence[tuple[float, float, float]]) -> Self:
        return cls(np.asarray(weights), *np.array(parts, dtype=float).T)

    def rescaled(self, centre: float, unit: float) -> Self:
        scales = np.array([scale if np.isinf(scale) else unit * scale for scale in self.scales])
        return replace(self, locations=centre + unit * self.locations, scales=scales)

    def shifted(self, shift: float) -> Self:
        """Moved, and widened so that it still reaches where it was."""
        return replace(self, locations=self.locations + shift, scales=np.hypot(self.scales, shift / 1.5))

    @property
    def mean(self) -> float:
        return float(self.locations[0] + self.weights @ (self.locations - self.locations[0]))

    @property
    def std(self) -> float:
        """A t with two degrees of freedom or fewer has no variance; it is given that of three."""
        freedoms = np.maximum(self.freedoms, 3)
        parts = np.hypot(self.scales * np.sqrt(freedoms / (freedoms - 2)), self.locations - self.mean)
        return float(np.hypot.reduce(np.sqrt(self.weights) * parts))

    def cdf(self, value: Any) -> np.ndarray:
        return (
            stdtr(self.freedoms, (np.asarray(value)[..., None] - self.locations) / self.scales) @ self.weights
        )

    def quantile(self, probability: float) -> float:
        each = self.locations + self.scales * stdtrit(self.freedoms, probability)
        low, high = float(each.min()), float(each.max())
        if low == high or self.cdf(low) >= probability:
            return low
        if self.cdf(high) <= probability:
            return high
        share = brentq(lambda share: self.cdf(low + share * (high - low)) - probability, 0, 1)
        return low + share * (high - low)

    def interval(self, level: float) -> tuple[float, float]:
        return self.quantile((1 - level) / 2), self.quantile((1 + level) / 2)


@dataclass(frozen=True, eq=False, repr=False)
class Integral:
    """What `integrate` returns. Summaries are floats for a scalar integrand, and (m,) for m outputs."""

    nodes: Any  # (n, d) where the integrand was evaluated, as it was given them
    values: Any  # (n,) or (n, m); both are tensors if the measure was built from tensors
    _posteriors: list[StudentMixture] = field(kw_only=True)

    def _shaped(self, numbers: Sequence[float]) -> Any:
        return float(numbers[0]) if self.values.ndim == 1 else np.array(numbers)

    @property
    def mean(self) -> Any:
        return self._shaped([posterior.mean for posterior in self._posteriors])

    @property
    def std(self) -> Any:
        return self._shaped([posterior.std for posterior in self._posteriors])

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """The ends of the central credible interval. Its tails are heavier than a Gaussian's."""
        level = check_probability("level", level)
        low, high = zip(*(posterior.interval(level) for posterior in self._posteriors), strict=True)
        return self._shaped(low), self._shaped(high)

    def plot(self, ax: Any = None) -> "Figure":
        """The posterior density of a scalar integral, or each output's interval."""
        return plot_integral(self, ax)

    def __repr__(self) -> str:
        return f"Integral(mean={self.mean!r}, std={self.std!r}, from {len(self.values)} nodes)"
