"""The scale on which the surrogate sees sizes."""

import torch
from torch import Tensor


class SizeWarp:
    """A logarithm, shifted if sizes come near zero, and a second one above e times the median.

    Folds and seeds tend to multiply a size, and bad params to blow it up. On this scale the first is an
    offset, and the second no longer sets the GP's amplitude.
    """

    def __init__(self, sizes: Tensor) -> None:
        low, middle, high = sizes.min().item(), sizes.median().item(), sizes.max().item()
        gap = max(middle - low or high - low or abs(low) or 1.0, 1e-6 * abs(low))  # clear of rounding
        self.shift = max(0.0, 0.2 * gap - low)
        self.knee = float(torch.log(sizes.median() + self.shift)) + 1

    def __call__(self, sizes: Tensor) -> Tensor:
        return self.from_log(torch.log(sizes + self.shift))

    def from_log(self, logs: Tensor) -> Tensor:
        return logs.clamp_max(self.knee) + torch.log1p((logs - self.knee).clamp_min(0))

    def to_log(self, warped: Tensor) -> Tensor:
        """The log of the shifted size."""
        return warped.clamp_max(self.knee) + torch.expm1((warped - self.knee).clamp(0, 6))
