"""The risk curve: R(λ) averaged over θ, with a credible band, from one θ an evaluation."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from scipy.special import stdtrit
from torch import Tensor

from bqcp.checks import check_count, check_probability, to_numpy
from bqcp.limits import check_limit
from bqcp.quadrature.arguments import as_tensor
from bqcp.quadrature.joint import JointKernel, Surrogate, surrogate_mode
from bqcp.quadrature.kernels import theta_kernel
from bqcp.quadrature.measures import Measure, check_measure, sobol
from bqcp.quadrature.plots import plot_curve

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FEWEST = 8
_FITTING_ROWS = 256
_NEIGHBOURHOOD = 0.12  # of the range of λ, over which leave-one-out errors are pooled


@dataclass(frozen=True, eq=False, repr=False)
class RiskCurve:
    """What `risk_curve` returns."""

    thresholds: np.ndarray  # (T,)
    mean: np.ndarray  # (T,)
    std: np.ndarray  # (T,)
    evaluated: np.ndarray  # (n,) the λ of each evaluation
    values: np.ndarray  # (n,) the risk that it gave
    _freedom: np.ndarray = field(kw_only=True)  # (T,) of each Student t

    def interval(self, level: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
        """The ends (T,) of a band that holds at each threshold, not at all of them at once."""
        quantile = stdtrit(self._freedom, (1 + check_probability("level", level)) / 2)
        reach = quantile * self.std * np.sqrt(1 - 2 / self._freedom)
        return self.mean - reach, self.mean + reach

    def plot(self, ax: Any = None) -> "Figure":
        """The curve, its band and the evaluations."""
        return plot_curve(self, ax)

    def __repr__(self) -> str:
        return f"RiskCurve({len(self.thresholds)} thresholds, from {len(self.values)} evaluations)"


def risk_curve(
    risk: Callable[[Any, float], Any], measure: Any, thresholds: Any, *, budget: int = 64, seed: int = 0
) -> RiskCurve:
    """∫risk(θ, λ)p(θ)dθ at each λ of `thresholds` (T,), from `budget` calls in all.

    Args:
        risk: one θ, as a `Study` would give it, and one λ within the thresholds' range -> a number.
        measure: a measure, or a fitted model that has `theta_measure()`.
    """
    if not callable(risk):
        raise TypeError(f"risk must be a function of θ and λ, got {type(risk).__name__}")
    budget, seed = check_count("budget", budget, minimum=_FEWEST), check_count("seed", seed, minimum=0)
    check_limit("nodes", budget)
    grid = as_tensor("thresholds", thresholds, None)
    if grid.ndim != 1 or not len(grid) or grid.min() == grid.max():
        raise ValueError(
            "thresholds must have shape (T,) and hold two different values; for one, use integrate"
        )
    check_limit("rows", len(grid))
    measure = check_measure(measure.theta_measure() if hasattr(measure, "theta_measure") else measure)

    logarithmic = bool(grid.min() > 0) and _widest_gap(grid.log()) < _widest_gap(grid) / 2
    axis = grid.log() if logarithmic else grid
    low, high = float(axis.min()), float(axis.max())
    with surrogate_mode():
        nodes, x = measure._nodes(budget, seed), _positions(budget, seed)
    evaluated = low + (high - low) * to_numpy(x[:, 0])
    evaluated = np.clip(np.exp(evaluated) if logarithmic else evaluated, float(grid.min()), float(grid.max()))
    values = np.array(
        [_evaluate(risk, measure, *pair) for pair in zip(nodes, evaluated.tolist(), strict=True)]
    )

    centre, unit = float(np.median(values)), float(values.std()) if np.ptp(values) else 0.0
    if not unit:
        parts = np.zeros(len(grid)), np.zeros(len(grid)), np.full(len(grid), budget - 1.0)
    else:
        with surrogate_mode():
            surrogates = _fit(measure, nodes, x, torch.from_numpy((values - centre) / unit))
            blocks = [_summarise(surrogates, block) for block in ((axis - low) / (high - low)).split(1_024)]
        parts = tuple(to_numpy(torch.cat(part)) for part in zip(*blocks, strict=True))  # type: ignore[assignment]
    mean, std, freedom = parts
    return RiskCurve(to_numpy(grid), centre + unit * mean, unit * std, evaluated, values, _freedom=freedom)


def _widest_gap(axis: Tensor) -> float:
    """Between neighbours among (T,), as a share of their range."""
    return float(axis.sort().values.diff().max() / (axis.max() - axis.min()))


def _positions(count: int, seed: int) -> Tensor:
    """(count, 1) places in [0, 1], evenly spread and unrelated to the order of the nodes.

    Golden-ratio steps share no period with a Sobol sequence or with a few categories taken in turn.
    """
    steps = torch.arange(count, dtype=torch.float64, device="cpu")[:, None]
    unit = (sobol(1, 1, seed + 1) + steps * (5**0.5 - 1) / 2) % 1
    return (1.06 * unit - 0.03).clamp(0, 1)  # The ends have neighbours on one side only, so they get more.


def _evaluate(risk: Callable, measure: Measure, node: Tensor, threshold: float) -> float:
    theta = measure._theta(node)
    value = as_tensor("the result of risk", risk(theta, threshold), None, finite=False)
    if value.numel() != 1:
        raise ValueError(f"risk must return one number, got shape {tuple(value.shape)}")
    if not value.isfinite().all():
        raise ValueError(f"risk returned {float(value)} at λ = {threshold:g} and θ = {theta}")
    return float(value)


def _fit(measure: Measure, nodes: Tensor, x: Tensor, y: Tensor) -> list[Surrogate]:
    """The GP at its fitted hyperparameters, and with half the lengthscale in λ, which is poorly determined.

    What a cubic in λ leaves unexplained shows which coordinates of θ matter.
    """
    powers = torch.cat([(x - 0.5) ** degree for degree in range(4)], 1)
    residuals = y - powers @ torch.linalg.lstsq(powers, y[:, None]).solution[:, 0]
    kernel = JointKernel(theta_kernel(measure, nodes, residuals), np.zeros(1, dtype=int), reach=0.5)
    kernel.fit(nodes[:_FITTING_ROWS], x[:_FITTING_ROWS], y[:_FITTING_ROWS], iterations=60)
    rougher = copy.deepcopy(kernel)
    rougher.log_lengthscale.data -= math.log(2)
    return [Surrogate(each, nodes, x, y) for each in (kernel, rougher)]


def _summarise(surrogates: list[Surrogate], grid: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, standard deviation and degrees of freedom at places (T,) in [0, 1].

    A risk varies more with θ where it is large, which a stationary kernel cannot know. So the variance at
    each λ is scaled by the standardised leave-one-out errors near it, and their jackknife is added, as is
    the disagreement between the surrogates. The tails are heavier where a few evaluations hold the error.
    """
    fitted, rougher = surrogates
    mean, variance = (part.flatten() for part in fitted.integrated(grid[:, None, None]))
    other = rougher.integrated(grid[:, None, None])[0].flatten()
    precision, kernel = torch.cholesky_inverse(fitted.factor), fitted.kernel
    errors = fitted.weights / precision.diagonal()
    influence = kernel.combine(kernel.knobs(grid[:, None], fitted.x), fitted.kernel_mean) @ precision
    near = (-0.5 * ((grid[:, None] - fitted.x[:, 0]) / _NEIGHBOURHOOD).square()).softmax(1)
    scale = (near @ (errors * fitted.weights)).clamp_min(1)
    moves = (influence * errors).square()
    variance = variance.clamp_min(0) * scale + moves.sum(1) + (mean - other).square()
    shares = moves / moves.sum(1, keepdim=True).clamp_min(1e-300)
    freedom = torch.minimum(0.5 / near.square().sum(1), 1.5 / shares.square().sum(1)).clamp_min(3)
    return (mean + other) / 2, (variance * freedom / (freedom - 2)).sqrt(), freedom
