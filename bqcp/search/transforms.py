"""The scales on which the GPs see sizes and risks."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_SIZE_MARGIN = 0.2  # Shifted sizes stay above zero by this share of the gap from the smallest to the median.
_RISK_SHIFT = 0.3  # This share of its limit is added to a risk, so that risks far below it look alike.
_MAX_EXCESS = 6.0  # Unwarping stops this far above the knee, short of overflow.


class Standardizer:
    """The linear map that gives values (n,) zero mean and unit variance.

    Constant values get a tiny scale, and so a confident posterior.
    """

    def __init__(self, values: Tensor) -> None:
        self.centre = values.mean().item()
        self.scale = max(values.std(correction=0).item(), 1e-9 * values.abs().max().item()) or 1e-9

    def __call__(self, values: Tensor) -> Tensor:
        return (values - self.centre) / self.scale

    def inverse(self, standard: Tensor) -> Tensor:
        return self.centre + self.scale * standard


@dataclass(frozen=True)
class LogWarp:
    """The logarithm of a value plus `shift`. What lies above `knee` is compressed by a second logarithm."""

    shift: float
    knee: float

    def __call__(self, values: Tensor) -> Tensor:
        return self.from_log(torch.log(values + self.shift))

    def from_log(self, logs: Tensor) -> Tensor:
        return logs.clamp_max(self.knee) + torch.log1p((logs - self.knee).clamp_min(0))

    def to_log(self, warped: Tensor) -> Tensor:
        """The logarithm of the shifted value."""
        return warped.clamp_max(self.knee) + torch.expm1((warped - self.knee).clamp(0, _MAX_EXCESS))


def size_warp(sizes: Tensor) -> LogWarp:
    """A warp for sizes (n,) of any sign, with its knee at e times their median.

    Folds and seeds tend to multiply a size, and bad params to blow it up. After the warp the first is an
    offset, and the second no longer sets the GP's amplitude.
    """
    low, middle, high = sizes.min().item(), sizes.median().item(), sizes.max().item()
    gap = max(middle - low or high - low or abs(low) or 1.0, 1e-6 * abs(low))  # The floor is for rounding.
    shift = max(0.0, _SIZE_MARGIN * gap - low)
    return LogWarp(shift, math.log(middle + shift) + 1)


def risk_warp(risks: Tensor, limit: float) -> LogWarp | None:
    """A plain logarithm for risks (n,) that are never negative and have met their limit, or else None.

    Such a risk falls about exponentially as sets grow. On its own scale, the few large values would hide
    what happens near the limit.
    """
    return LogWarp(_RISK_SHIFT * limit, math.inf) if 0 <= risks.min() < limit else None
