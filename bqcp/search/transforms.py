"""The scales on which the GPs see sizes and risks."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

# Shifted sizes stay above zero by one of these shares of the gap from the smallest to the median.
_SIZE_MARGINS = (0.2, 2.0)
_RISK_SHIFT = 0.3  # This share of its limit is added to a risk, so that risks far below it look alike.
_MAX_EXCESS = 6.0  # Unwarping stops this far above the knee, short of overflow.


class Standardizer:
    """The linear map that gives values (n,) zero mean and unit variance.

    With an `offset`, zero lies that many standard deviations above the mean. Constant values get a tiny
    scale, and so a confident posterior.
    """

    def __init__(self, values: Tensor, offset: float = 0.0) -> None:
        self.scale = max(values.std(correction=0).item(), 1e-9 * values.abs().max().item()) or 1e-9
        self.centre = values.mean().item() + offset * self.scale

    def __call__(self, values: Tensor) -> Tensor:
        return (values - self.centre) / self.scale

    def inverse(self, standard: Tensor) -> Tensor:
        return self.centre + self.scale * standard


class Warp:
    """An increasing map of values. This one leaves them as they are."""

    def __call__(self, values: Tensor) -> Tensor:
        return values

    def log_slope(self, values: Tensor) -> Tensor:
        """The logarithm of the map's derivative at each value."""
        return torch.zeros_like(values)


@dataclass(frozen=True)
class LogWarp(Warp):
    """The logarithm of a value plus `shift`. What lies above `knee` is compressed by a second logarithm."""

    shift: float
    knee: float

    def __call__(self, values: Tensor) -> Tensor:
        return self.from_log(torch.log(values + self.shift))

    def log_slope(self, values: Tensor) -> Tensor:
        logs = torch.log(values + self.shift)
        return -logs - torch.log1p((logs - self.knee).clamp_min(0))

    def from_log(self, logs: Tensor) -> Tensor:
        return logs.clamp_max(self.knee) + torch.log1p((logs - self.knee).clamp_min(0))

    def to_log(self, warped: Tensor) -> Tensor:
        """The logarithm of the shifted value."""
        return warped.clamp_max(self.knee) + torch.expm1((warped - self.knee).clamp(0, _MAX_EXCESS))


def size_warps(sizes: Tensor) -> list[Warp]:
    """The scales on offer for sizes (n,) of any sign: a logarithm, a milder one, and their own.

    Folds and seeds tend to multiply a size, and bad params to blow it up. After a logarithm the one is an
    offset, and the other no longer sets the GP's amplitude. The knee is at e times the shifted median.
    """
    low, middle, high = sizes.min().item(), sizes.median().item(), sizes.max().item()
    gap = max(middle - low or high - low or abs(low) or 1.0, 1e-6 * abs(low))  # The floor is for rounding.
    shifts = [max(0.0, margin * gap - low) for margin in _SIZE_MARGINS]
    return [*(LogWarp(shift, math.log(middle + shift) + 1) for shift in shifts), Warp()]


def risk_warps(risks: Tensor, limit: float) -> list[Warp]:
    """The scales on offer for risks (n,): a logarithm if none is negative and one is feasible, and their own.

    A risk such as miscoverage falls about exponentially as sets grow. On its own scale, the few large values
    would hide what happens near the limit.
    """
    return [LogWarp(_RISK_SHIFT * limit, math.inf), Warp()] if 0 <= risks.min() < limit else [Warp()]
