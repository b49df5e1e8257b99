"""Risk control for a bounded loss that does not rise as sets grow, and the posterior that it rests on."""

import math
import warnings
from bisect import bisect_left
from collections.abc import Callable
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import brentq
from scipy.special import betainc

from bqcp.checks import check_count, check_option, check_probability, name_rows, to_numpy
from bqcp.conformal import plots
from bqcp.conformal.outputs import row_blocks
from bqcp.limits import check_limit

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

RISK_METHODS = ("bq", "crc", "rcps")
_ROUNDING = 1e-9  # of the loss's bound

# The midpoint rule in t, where the line is followed to a height of sinh(t) widths; by t = 20 nothing is left.
_STEP = 1 / 16
_NODES = np.arange(0.5, 320) * _STEP


class LossPosterior:
    """The posterior of an upper bound on the expected loss (Snell and Griffiths 2025).

    The bound is a mean of the n losses and `max_loss`, with flat Dirichlet weights.

    Attributes:
        mean, std: of the bound. The mean is the quantity that conformal risk control limits.
    """

    def __init__(self, losses: np.ndarray, max_loss: float) -> None:
        cells = np.append(losses, max_loss)
        self._values, self._counts = np.unique(cells, return_counts=True)
        self.mean, self.std = float(cells.mean()), math.sqrt(cells.var() / (len(cells) + 1))

    def cdf(self, risk: ArrayLike) -> Any:
        """The probability that the bound is at most `risk`.

        Args:
            risk: a number or an array.

        Returns:
            A probability for each risk.

        Example:
            >>> round(loss_posterior([0] * 28).cdf(0.1), 3)
            0.948
        """
        risks = to_numpy(risk).astype(np.float64)
        if np.isnan(risks).any():
            raise ValueError("risk must not be NaN")
        levels = [_dirichlet_cdf(self._values, self._counts, value) for value in risks.ravel()]
        return np.reshape(levels, risks.shape) if risks.ndim else levels[0]

    def quantile(self, assurance: float = 0.95) -> float:
        """The risk that the bound stays under with a given probability.

        Args:
            assurance: that probability.

        Returns:
            The risk.

        Example:
            >>> round(loss_posterior([0] * 29).quantile(0.95), 3)
            0.098
        """
        assurance = check_probability("assurance", assurance)
        low, high = float(self._values[0]), float(self._values[-1])
        return (
            high if low == high else brentq(lambda x: self.cdf(x) - assurance, low, high, xtol=1e-10 * high)
        )

    def plot(
        self, ax: "Axes | None" = None, *, max_risk: float | None = None, assurance: float = 0.95
    ) -> "Figure":
        """Draw the density of the bound, with its mean.

        Args:
            ax: where to draw; a new figure by default.
            max_risk: a limit to mark.
            assurance: the quantile to mark.

        Returns:
            The figure.

        Example:
            >>> figure = loss_posterior([0] * 29).plot(max_risk=0.1)
        """
        return plots.loss_posterior(self, ax, max_risk, assurance)

    def __repr__(self) -> str:
        return f"<LossPosterior: mean {self.mean:.4g}, at most {self.quantile():.4g} with probability 0.95>"


def loss_posterior(losses: ArrayLike, *, max_loss: float = 1.0) -> LossPosterior:
    """What the calibration losses at one threshold say about the risk, which is the expected loss.

    Args:
        losses: (n,) losses, each between 0 and `max_loss`.
        max_loss: the largest loss possible.

    Returns:
        A `LossPosterior`.

    Example:
        >>> loss_posterior([0, 0, 0, 0, 0, 0, 0, 0, 1]).mean
        0.2
    """
    max_loss, values = check_positive("max_loss", max_loss), to_numpy(losses)
    if values.ndim != 1:
        raise ValueError(f"losses must have shape (rows,), got {values.shape}")
    check_limit("rows", len(values))
    return LossPosterior(check_losses(values, max_loss), max_loss)


def _dirichlet_cdf(values: np.ndarray, counts: np.ndarray, x: float) -> float:
    """P(sum of U * values <= x) for U ~ Dirichlet(counts) and (m,) distinct rising values, with no draws."""
    if x >= values[-1] or x <= values[0]:
        return float(x >= values[-1])
    if len(values) == 2:
        return float(betainc(counts[1], counts[0], (x - values[0]) / (values[1] - values[0])))
    # U is a normalised vector of gamma variables G, so the event is that sum of G * (values - x) <= 0.
    gaps = values - x
    return 1 - _above_zero(gaps, counts) if counts @ gaps < 0 else _above_zero(-gaps, counts)


def _above_zero(gaps: np.ndarray, counts: np.ndarray) -> float:
    """P(sum of G * gaps > 0) for independent G ~ Gamma(counts), where the sum's mean is not positive.

    This is the integral of M(s) / (2 pi i s) up a vertical line, with M the moment generating function.
    On the line through the saddle point the integrand is smooth, and the midpoint rule converges fast.
    """
    gaps = np.maximum(gaps / gaps.max(), -1e100)

    def slope(s: float) -> float:
        return counts @ (gaps / (1 - s * gaps)) - 1 / s

    saddle = brentq(slope, 1e-12, 1 - 1e-12, rtol=1e-6)
    rates, powers = np.append(gaps / (1 - saddle * gaps), -1 / saddle), np.append(counts, 1)
    width = (powers @ rates**2) ** -0.5
    total = 0.0
    for block in row_blocks(len(_NODES), max(len(rates), 1024)):
        angles = np.multiply.outer(width * np.sinh(_NODES[block]), rates)
        sizes = np.exp(-0.5 * np.log1p(angles**2) @ powers) * np.cosh(_NODES[block])
        total += sizes @ np.cos(np.arctan(angles) @ powers)
        if sizes[-1] < 1e-11:
            break
    height = np.exp(-counts @ np.log1p(-saddle * gaps)) / saddle
    return float(np.clip(height * width * total * _STEP / np.pi, 0, 1))


class RiskRule(NamedTuple):
    """How calibration losses from 0 to `max_loss` must show that the risk is within `max_risk`."""

    max_risk: float
    method: str
    assurance: float
    max_loss: float

    def holds(self, losses: np.ndarray) -> bool:
        """Whether (n,) checked losses show it."""
        n = len(losses)
        if self.method == "crc":
            return bool(losses.sum() + self.max_loss <= self.max_risk * (n + 1) * (1 + 1e-14))
        if self.method == "rcps":
            margin = self.max_loss * math.sqrt(-math.log1p(-self.assurance) / (2 * max(n, 1)))
            return n > 0 and bool(losses.mean() + margin <= self.max_risk)
        return LossPosterior(losses, self.max_loss).cdf(self.max_risk) >= self.assurance

    @property
    def rows_needed(self) -> int:
        """The fewest rows that can show it, which is when they all have no loss."""
        share = self.max_risk / self.max_loss
        if self.method == "crc":
            rows = 1 / share - 1
        else:
            rate = -2 * share**2 if self.method == "rcps" else math.log1p(-share)
            rows = math.log1p(-self.assurance) / rate
        return math.ceil(rows * (1 - 1e-14))

    def why_infinite(self, n: int) -> str:
        too_few = f"{self.method!r} needs at least {self.rows_needed} rows, got {n}"
        cause = too_few if n < self.rows_needed else "the widest sets lose too much"
        return f"no threshold keeps the risk within {self.max_risk:g}: {cause}; the threshold is infinite"


def risk_threshold(
    losses: ArrayLike,
    thresholds: ArrayLike,
    max_risk: float,
    *,
    method: str = "bq",
    assurance: float = 0.95,
    max_loss: float = 1.0,
    seed: int = 0,
) -> float:
    """The smallest of the thresholds whose risk is controlled; infinite, with a warning, if there is none.

    Args:
        losses: (n, T) loss of each calibration row at each threshold; it must not rise along a row.
        thresholds: (T,) thresholds in rising order.
        max_risk: the expected loss allowed.
        method: "bq" (the quadrature bound), "crc" (conformal risk control) or "rcps" (Hoeffding's bound).
        assurance: the probability that the risk is within `max_risk`; "crc" ignores it.
        max_loss: the largest loss possible.
        seed: changes nothing, since each of the methods is computed without random draws.

    Returns:
        One of the thresholds, or infinity.

    Example:
        >>> losses = [[1, 0, 0]] * 95 + [[1, 1, 0]] * 5
        >>> risk_threshold(losses, [0.1, 0.2, 0.3], max_risk=0.15)
        0.2
    """
    check_option("method", method, RISK_METHODS)
    check_count("seed", seed, 0)
    max_risk, max_loss = check_risk(max_risk, max_loss)
    if method != "crc":
        assurance = check_probability("assurance", assurance)
    table, grid = to_numpy(losses), to_numpy(thresholds).astype(np.float64)
    if grid.ndim != 1 or not len(grid) or np.isnan(grid).any() or (grid[1:] < grid[:-1]).any():
        raise ValueError("thresholds must be a vector of one or more numbers in rising order")
    if table.ndim != 2 or table.shape[1] != len(grid):
        raise ValueError(
            f"losses must have shape (rows, {len(grid)}), a column a threshold, got {table.shape}"
        )
    check_limit("rows", len(table))
    _check_table(table, max_loss)
    rule = RiskRule(max_risk, method, assurance, max_loss)
    first = bisect_left(table.T, True, key=lambda column: rule.holds(check_losses(column, max_loss)))
    if first == len(grid):
        warnings.warn(rule.why_infinite(len(table)), stacklevel=2)
        return math.inf
    return float(grid[first])


def smallest_threshold(losses_at: Callable[[float], np.ndarray], rule: RiskRule, scores: np.ndarray) -> float:
    """Bisect for the smallest real threshold whose (n,) losses hold. The scores only say where to start.

    The risk is often a step function and the answer must be on its safe side, which no root finder promises.
    """
    finite = scores[np.isfinite(scores)]
    grid = np.unique(np.quantile(finite, np.linspace(0, 1, 9), method="lower") if len(finite) else [0.0])
    spread = float(grid[-1] - grid[0]) or abs(float(grid[0])) or 1.0
    low, high = -math.inf, math.inf
    seen: dict[float, np.ndarray] = {}  # the losses at `low`, at `high` and at the latest threshold

    def narrow(threshold: float) -> None:
        nonlocal low, high, seen
        losses = losses_at(threshold)
        for other, theirs in seen.items():
            _refuse_rise((losses - theirs) * np.sign(threshold - other) > _ROUNDING * rule.max_loss)
        if low < threshold < high:
            same = [end for end in (low, high) if end in seen and np.array_equal(seen[end], losses)]
            holds = same[0] == high if same else rule.holds(losses)
            low, high = (low, threshold) if holds else (threshold, high)
        seen = {end: seen[end] for end in (low, high) if end in seen} | {threshold: losses}

    for threshold in grid:  # all of them, to notice a loss that rises far from the answer
        narrow(float(threshold))
    # If the answer lies outside the scores, step away from them sixteen times as far each time.
    for step in spread * 16.0 ** np.arange(12):
        if math.isinf(high) or math.isinf(low):
            narrow(float(grid[-1] + step if math.isinf(high) else grid[0] - step))
    if math.isinf(high) or math.isinf(low):
        return high
    # A loss that jumps does so at a score, more often than not; landing on one keeps ties as they are.
    between = np.unique(finite)
    while len(between := between[(low < between) & (between < high)]):
        narrow(float(between[len(between) // 2]))
    tolerance = 1e-9 * (high - low)
    middle = min(high - tolerance, math.nextafter(high, low))
    while high - low > tolerance and low < middle < high:
        narrow(middle)
        middle = (low + high) / 2
    return high


def check_positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")
    return float(str(value)) if isinstance(value, np.floating) else float(value)


def check_risk(max_risk: float, max_loss: float) -> tuple[float, float]:
    max_risk, max_loss = check_positive("max_risk", max_risk), check_positive("max_loss", max_loss)
    if max_risk >= max_loss:
        raise ValueError(f"max_risk must be below max_loss, which is {max_loss:g}, got {max_risk:g}")
    return max_risk, max_loss


def check_losses(losses: np.ndarray, max_loss: float) -> np.ndarray:
    """(n,) float64 losses from 0 to the bound."""
    values = losses.astype(np.float64)
    _refuse_outside(_outside(values, max_loss), max_loss)
    return np.clip(values, 0, max_loss)


def _check_table(table: np.ndarray, max_loss: float) -> None:
    outside, rises = np.zeros((2, len(table)), dtype=bool)
    for rows in row_blocks(*table.shape):
        block = table[rows].astype(np.float64, copy=False)
        outside[rows] = _outside(block, max_loss).any(axis=1)
        rises[rows] = (block[:, 1:] > block[:, :-1] + _ROUNDING * max_loss).any(axis=1)
    _refuse_outside(outside, max_loss)
    _refuse_rise(rises)


def _outside(losses: np.ndarray, max_loss: float) -> np.ndarray:
    return ~((losses >= -_ROUNDING * max_loss) & (losses <= (1 + _ROUNDING) * max_loss))


def _refuse_outside(bad: np.ndarray, max_loss: float) -> None:
    if bad.any():
        raise ValueError(f"the loss is NaN or outside 0 to max_loss={max_loss:g} in {name_rows(bad)}")


def _refuse_rise(bad: np.ndarray) -> None:
    if bad.any():
        raise ValueError(f"the loss must not rise as the threshold does, but rises in {name_rows(bad)}")
