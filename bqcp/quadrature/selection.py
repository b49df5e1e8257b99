"""Where to evaluate next: the nodes that most reduce the integral's variance."""

import torch
from torch import Tensor

from bqcp.quadrature.belief import Belief, Process
from bqcp.quadrature.laws import Normal

# Chosen nodes are no fair sample, and bias the result of a GP that is wrong. So nodes are chosen only when
# the leave-one-out error is below this share of the values' spread.
TRUSTED = 0.1


def trusted(beliefs: list[Belief]) -> bool:
    varying = [belief for belief in beliefs if belief.unit]
    return bool(varying) and all(belief.unexplained < TRUSTED for belief in varying)


def _covariances(process: Process, candidates: Tensor, fixed: Tensor, means: Tensor) -> tuple[Tensor, Tensor]:
    """The posterior covariances among evaluations at the candidates (C, C), and with the integral (C,)."""
    design, solved, multiples = process.design, process.solved, process.multiples
    count, both = len(design.nodes), torch.cat([design.nodes, candidates])
    prior = process.kernel(both, candidates) + torch.tensordot(multiples[:-1], fixed, 1)
    mean = design.coarse.mean(process.kernel, both) + multiples @ means
    white = solved.whiten(torch.cat([prior[:count], mean[:count, None]], 1))
    missing = (1 - solved.ones @ white) / solved.certainty**0.5
    joint = torch.cat([prior[count:], mean[count:, None]], 1) - white[:, :-1].T @ white
    joint.addr_(missing[:-1], missing).diagonal().add_(multiples[-1] + 10 * solved.jitter)
    return joint[:, :-1], joint[:, -1]


def choose(beliefs: list[Belief], candidates: Tensor, count: int) -> Tensor:
    """`count` rows of candidates (C, d), each the best given those before it.

    Outputs count equally; if there are many, the eight that are worst predicted stand for all.
    """
    design = beliefs[0].design
    if isinstance(design.law, Normal):  # The best nodes reach further into the tails than a sample.
        candidates = torch.cat([candidates, (1 + design.law.dimension**-0.5 / 2) * candidates[:96]])
    both = torch.cat([design.nodes, candidates])
    fixed, means = design.fixed(both, candidates), design.fixed_means(both, design.coarse)
    hardest = sorted((b for b in beliefs if b.processes), key=lambda belief: -belief.unexplained)[:8]
    parts = [_covariances(belief.best, candidates, fixed, means) for belief in hardest]
    among, cross = (torch.stack(part) for part in zip(*parts, strict=True))
    floor = among.new_tensor([belief.best.solved.jitter for belief in hardest])[:, None]
    own = among.diagonal(dim1=1, dim2=2).clone()
    factor = among.new_zeros(len(among), count, len(candidates))  # of a pivoted Cholesky decomposition
    rows: list[int] = []
    for step in range(count):
        gains = cross.square() / own.maximum(floor)
        gains = (gains / gains.amax(1, keepdim=True).clamp_min(1e-300)).sum(0)
        gains[rows] = -1
        row = int(gains.argmax())
        rows.append(row)
        pivot = own[:, row, None].maximum(floor).sqrt()
        column = (among[:, row] - (factor[:, None, :step, row] @ factor[:, :step])[:, 0]) / pivot
        column = column.clamp(-own.maximum(floor).sqrt(), own.maximum(floor).sqrt())  # against rounding
        factor[:, step] = column
        cross = cross - column * (cross[:, row, None] / pivot)
        own = own - column.square()
    return candidates[rows]
