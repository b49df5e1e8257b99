"""Where to evaluate next: a measure's sequence, or the nodes that most reduce an integral's variance."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bqcp.quadrature.base import Measure
from bqcp.quadrature.continuous import GaussianMeasure
from bqcp.quadrature.integrated import IntegratedGP

_MATCHED_DIMENSIONS = range(9, 129)  # With fewer, a GP learns a quadratic from the first nodes.
_SMALLEST_BLOCK = 64


def sample_nodes(measure: Measure, count: int, seed: int) -> Tensor:
    """(count, d), the start of the sequence that `integrate` samples. It is the measure's own, as a rule.

    In many dimensions a quadratic has more coefficients than there are nodes, and Sobol points integrate it
    no better than random ones. So under a Gaussian, each block of them is moved as little as possible to have
    exactly the measure's mean and covariance (moment matching). The blocks double in size.
    """
    d = measure.dimension
    if not isinstance(measure, GaussianMeasure) or d not in _MATCHED_DIMENSIONS:
        return measure.nodes(count, seed)
    sizes = [max(_SMALLEST_BLOCK, 2 ** (2 * d - 1).bit_length())]
    while sum(sizes) < count:
        sizes.append(sum(sizes))
    blocks = []
    for block in measure.nodes(sum(sizes), seed).split(sizes):
        left, _, right = torch.linalg.svd(block - block.mean(0), full_matrices=False)
        blocks.append(len(block) ** 0.5 * left @ right)
    return torch.cat(blocks)[:count]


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
