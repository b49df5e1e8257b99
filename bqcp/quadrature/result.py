"""The posterior of an integral, as users see it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self, cast

import numpy as np
from scipy.optimize import brentq
from scipy.special import stdtr, stdtrit
from torch import Tensor

from bqcp.checks import check_probability
from bqcp.limits import check_limit

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Pictures of an integral and of a risk curve. Each draws on `ax`, or on a new figure.


def _axes(ax: "Axes | None") -> "Axes":
    import matplotlib.pyplot as plt

    return plt.subplots(figsize=(6.4, 4), layout="constrained")[1] if ax is None else ax


def _finish(ax: "Axes", title: str) -> "Figure":
    ax.set_title(title)
    ax.legend()
    return cast("Figure", ax.figure)


def plot_outputs(
    means: np.ndarray, low: np.ndarray, high: np.ndarray, quantity: str, title: str, ax: "Axes | None"
) -> "Figure":
    ax, outputs = _axes(ax), np.arange(len(means))
    ax.vlines(outputs, low, high, label="95% interval")
    ax.plot(outputs, means, "o", markersize=4, label="mean")
    ax.locator_params(axis="x", integer=True)
    ax.set(xlabel="output", ylabel=quantity)
    return _finish(ax, title)


def plot_density(
    mean: float,
    cdf: Callable[[np.ndarray], np.ndarray],
    interval: Callable[[float], tuple[float, float]],
    quantity: str,
    title: str,
    ax: "Axes | None",
) -> "Figure":
    ax, (low, high) = _axes(ax), interval(0.95)
    edges = np.unique(np.linspace(*interval(0.995), 301)) if np.isfinite(high - low) else np.empty(0)
    if len(edges) > 1:
        grid, density = (edges[1:] + edges[:-1]) / 2, np.diff(cdf(edges)) / np.diff(edges)
        ax.plot(grid, density)
        ax.fill_between(
            grid, density, where=list((low <= grid) & (grid <= high)), alpha=0.25, label="95% interval"
        )
    ax.axvline(mean, color="black", linewidth=1, label=f"mean {mean:.6g}")
    ax.locator_params(axis="x", nbins=5)
    ax.set(xlabel=quantity, ylabel="posterior density", ylim=(0, None))
    return _finish(ax, title)


def plot_curve(
    thresholds: np.ndarray,
    mean: np.ndarray,
    band: tuple[np.ndarray, np.ndarray],
    evaluations: tuple[np.ndarray, np.ndarray],
    ax: "Axes | None",
) -> "Figure":
    ax = _axes(ax)
    ax.fill_between(thresholds, *band, alpha=0.25, label="95% credible band")
    ax.plot(thresholds, mean, label="risk, averaged over θ")
    ax.plot(*evaluations, ".", color="0.4", markersize=4, label="risk at one θ")
    ax.set(xlabel="threshold λ", ylabel="risk")
    return _finish(ax, f"Risk curve from {len(evaluations[0])} evaluations")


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
        if len(self.locations) == 1:
            return float(self.locations[0])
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
        if np.isinf(self.scales[0]):
            return math.copysign(math.inf, probability - 0.5)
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

    def half_width(self, level: float) -> float:
        """The furthest that an interval reaches from the mean."""
        if np.isinf(self.locations[0]):
            return float(self.scales[0])
        return max(abs(end - self.mean) for end in self.interval(level))


class Estimate(NamedTuple):
    """One output's posterior, with a weight (n,) for each node and how far leaving it out moves the mean."""

    posterior: StudentMixture
    weights: Tensor
    moves: Tensor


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
    _weights: np.ndarray = field(kw_only=True)  # (n, m)
    _moves: np.ndarray = field(kw_only=True)  # (n, m)
    _quantity: ClassVar[str] = "integral"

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

    @property
    def weights(self) -> np.ndarray:
        """The weight of each value, shaped like `values`. They sum to 1, and `mean` is the weighted sum."""
        return self._weights.reshape(self.values.shape).copy()

    @property
    def covariance(self) -> np.ndarray:
        """(m, m), the posterior covariance of the outputs' integrals, with `std` squared on its diagonal.

        Two outputs are as correlated as the moves that leaving out each node makes in their means.
        """
        lengths, stds = np.linalg.norm(self._moves, axis=0), np.atleast_1d(self.std)
        check_limit("cells", len(stds) ** 2)
        directions = self._moves / np.where(lengths > 0, lengths, 1)
        correlation = directions.T @ directions
        np.fill_diagonal(correlation, 1)
        return (
            np.where(correlation == 0, 0, stds[:, None]) * correlation * np.where(correlation == 0, 0, stds)
        )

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
        title, first = f"{self._quantity.capitalize()} from {len(self.values)} nodes", self._posteriors[0]
        if self.values.ndim == 1:
            return plot_density(first.mean, first.cdf, first.interval, self._quantity, title, ax)
        means, low, high = np.array([(each.mean, *each.interval(0.95)) for each in self._posteriors]).T
        return plot_outputs(means, low, high, self._quantity, title, ax)

    def __repr__(self) -> str:
        return f"Integral(mean={self.mean!r}, std={self.std!r}, from {len(self.values)} nodes)"


class LogIntegral(Integral):
    """What `integrate(log=True)` returns. `values` are logs, and `plot` draws the log of the integral.

    `mean`, `std`, `interval` and `covariance` describe the integral itself, and can round to 0 or infinity.
    `weights` are the derivatives of `log_mean` by the values.
    """

    _quantity = "log integral"

    def _exp(self, logs: Summary) -> Summary:
        with np.errstate(over="ignore"):
            return self._shaped(np.exp(np.atleast_1d(logs)).tolist())

    @property
    def log_mean(self) -> Summary:
        """The estimate of the log of the integral, such as a log evidence."""
        return super().mean

    @property
    def mean(self) -> Summary:
        """The exponential of `log_mean`."""
        return self._exp(self.log_mean)

    @property
    def std(self) -> Summary:
        """The standard deviation of the log, times `mean`. It is meaningful while it is the smaller."""
        with np.errstate(divide="ignore", invalid="ignore"):
            spreads = np.array(
                [each.scales[0] if np.isinf(each.mean) else each.std for each in self._posteriors]
            )
            return self._exp(np.where(np.isinf(spreads), np.inf, self.log_mean + np.log(spreads)))

    def log_interval(self, level: float = 0.95) -> tuple[Summary, Summary]:
        """The central credible interval of the log of the integral.

        Args:
            level: its posterior probability.

        Returns:
            The lower and the upper end.

        Example:
            >>> from bqcp import Gaussian, integrate
            >>> result = integrate(lambda x: x[:, 0] - 900, Gaussian(0, 1), log=True, budget=8)
            >>> [round(end, 2) for end in result.log_interval(0.9)]
            [-899.5, -899.5]
        """
        return super().interval(level)

    def interval(self, level: float = 0.95) -> tuple[Summary, Summary]:
        """The exponential of `log_interval`, which is never below 0.

        Args:
            level: its posterior probability.

        Returns:
            The lower and the upper end.

        Example:
            >>> from bqcp import Indices, integrate
            >>> integrate(lambda i: 0.0 * i, Indices(2), log=True).interval()
            (1.0, 1.0)
        """
        low, high = self.log_interval(level)
        return self._exp(low), self._exp(high)

    def __repr__(self) -> str:
        return f"LogIntegral(log_mean={self.log_mean!r}, from {len(self.values)} nodes)"
