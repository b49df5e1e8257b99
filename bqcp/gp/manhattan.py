"""A rough product kernel that is cheap enough for the rows of a table."""

import torch
from torch import Tensor

from bqcp.gp.kernels import ARDKernel
from bqcp.gp.priors import GaussianPrior


class ManhattanKernel(ARDKernel):
    """The product of one Matérn 1/2 kernel for each column, which is exp(−Manhattan distance).

    It equals `ARDKernel(0.5, product=True)` without holding a matrix for each column, so it suits many rows.
    """

    def __init__(self, prior: GaussianPrior, groups: Tensor | None = None) -> None:
        super().__init__(0.5, prior, groups, product=True)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: object) -> Tensor:
        a, b = self.scale(x1), self.scale(x2)
        return torch.exp(-((a - b).abs().sum(-1) if diag else torch.cdist(a, b, p=1)))
