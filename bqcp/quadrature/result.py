"""The posterior of an integral, as users see it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from scipy.optimize import brentq
from scipy.special import stdtr, stdtrit
from torch import Tensor

from bqcp.checks import check_probability
from bqcp.quadrature.plots import plot_density, plot_outputs

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Summary = float | np.ndarray  # A float for a scalar integrand, and (m,) for m outputs.


class StudentT(NamedTuple):
    location: float
    scale: float
    freedom: float


@dataclass(frozen=True, eq=False)
class StudentMixture:
    """A mixture of M Student t distributions, each field (M,). Only a lone scale may be zero or infinite."""

    weights: np.ndarray
    locations: np.ndarray
    scales: np.ndarray
    freedoms: np.ndarray

    @classmethod
    def of(cls, weights: Sequence[float] | np.ndarray, parts: Sequence[StudentT]) -> Self:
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

    def cdf(self, value: Summary) -> np.ndarray:
        standard = (np.asarray(value)[..., None] - self.locations) / self.scales
        return stdtr(self.freedoms, standard) @ self.weights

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
    """What `integrate` returns. Summaries are floats for a scalar integrand, and (m,) for m outputs.

    Attributes:
        nodes: (n, d), the points at which the integrand was evaluated.
        values: (n,) or (n, m), its values there. Both are tensors if the measure was built from tensors.
    """

    nodes: np.ndarray | Tensor
    values: np.ndarray | Tensor
    _posteriors: list[StudentMixture] = field(kw_only=True)

    def _shaped(self, numbers: Sequence[float]) -> Summary:
        return float(numbers[0]) if self.values.ndim == 1 else np.array(numbers)

    @property
    def mean(self) -> Summary:
        """The posterior mean of the integral."""
        return self._shaped([posterior.mean for posterior in self._posteriors])

    @property
    def std(self) -> Summary:
        """The posterior standard deviation. The tails are heavy, so prefer `interval` to a multiple of it."""
        return self._shaped([posterior.std for posterior in self._posteriors])

    def interval(self, level: float = 0.95) -> tuple[Summary, Summary]:
        """The central credible interval.

        Args:
            level: its posterior probability.

        Returns:
            The lower and the upper end.

        Example:
            >>> from bqcp import Uniform, integrate
            >>> low, high = integrate(lambda x: np.exp(x[:, 0]), Uniform(0, 1), budget=12).interval(0.99)
            >>> low < np.e - 1 < high
            True
        """
        level = check_probability("level", level)
        low, high = zip(*(posterior.interval(level) for posterior in self._posteriors), strict=True)
        return self._shaped(low), self._shaped(high)

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """Draw the posterior density of a scalar integral, or each output's interval.

        Args:
            ax: the Matplotlib axes to draw on. By default a new figure is made.

        Returns:
            The figure.

        Example:
            >>> from bqcp import Uniform, integrate
            >>> figure = integrate(lambda x: np.exp(x[:, 0]), Uniform(0, 1), budget=12).plot()
        """
        title, first = f"Integral from {len(self.values)} nodes", self._posteriors[0]
        if self.values.ndim == 1:
            return plot_density(first.mean, first.cdf, first.interval, title, ax)
        means, low, high = np.array([self.mean, *self.interval(0.95)])
        return plot_outputs(means, low, high, title, ax)

    def __repr__(self) -> str:
        return f"Integral(mean={self.mean!r}, std={self.std!r}, from {len(self.values)} nodes)"
