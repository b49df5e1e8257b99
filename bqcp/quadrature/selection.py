"""Where to evaluate next: a batch of the nodes that most reduce the variance of integrals."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bqcp.quadrature.integrated import IntegratedGP


def select_nodes(gps: Sequence[IntegratedGP], x: Tensor, candidates: Tensor, count: int) -> Tensor:
    """`count` rows of candidates (C, d) for the integrals at x (1, columns). The GPs count equally.

    Each row is the best given those before it, so the updates are those of a pivoted Cholesky factorisation.
    """
    parts = [gp.trial_covariances(x, candidates, x) for gp in gps]
    among, cross = torch.stack([part[0] for part in parts]), torch.cat([part[1] for part in parts])
    floor = among.new_tensor([gp.jitter for gp in gps])[:, None]
    variances = among.diagonal(dim1=1, dim2=2).maximum(floor)
    factor = among.new_zeros(len(gps), count, len(candidates))
    rows: list[int] = []
    for step in range(count):
        gains = cross.square() / variances
        gains = (gains / gains.amax(1, keepdim=True).clamp_min(1e-300)).sum(0)
        gains[rows] = -1
        rows.append(row := int(gains.argmax()))
        stds = variances.sqrt()
        column = (among[:, row] - (factor[:, None, :step, row] @ factor[:, :step])[:, 0]) / stds[:, row, None]
        factor[:, step] = column = column.clamp(-stds, stds)  # Rounding can carry a correlation past 1.
        cross = cross - column * (cross / stds)[:, row, None]
        variances = (variances - column.square()).maximum(floor)
    return candidates[rows]
