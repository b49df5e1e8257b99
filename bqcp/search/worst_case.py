"""The nodes over which a worst-case constraint takes its maximum."""

import math

import torch
from scipy.stats import chi2
from torch import Tensor

from bqcp.quadrature.base import Measure
from bqcp.quadrature.continuous import HALF_WIDTH, MixtureMeasure, UniformMeasure
from bqcp.quadrature.integrated import IntegratedGP
from bqcp.search.problem import SUPPORT_SIZE, Problem

_REGION_MASS = 0.95
_MAX_DRAWS, _DRAWS_PER_BLOCK = 20_000, 2_048  # A discrete measure is searched over at most so many draws.
_RECENT_TRIALS, _PEAKS = 4, 8  # The riskiest few draws are found at the params of the latest few trials.
_ASCENT_STEPS = (4.0, 2.0, 1.0, 0.5, 0.25, 0.1)  # These are in standard deviations of each coordinate.
_FAR = 10  # A node multiplied by this lies outside the region, and so is projected onto its boundary.


def project_to_region(measure: Measure, nodes: Tensor) -> Tensor:
    """Pull nodes (n, d) into the box, the central 95% ellipsoid, or the nearest component's ellipsoid."""
    if isinstance(measure, UniformMeasure):
        return nodes.clamp(-HALF_WIDTH, HALF_WIDTH)
    radius = math.sqrt(chi2.ppf(_REGION_MASS, measure.dimension))
    if not isinstance(measure, MixtureMeasure):
        return nodes * (radius / nodes.norm(dim=-1, keepdim=True)).clamp_max(1)
    used = measure.weights > 0
    means, roots = measure.means[used, None].cpu(), measure.roots[used].cpu()
    standard = (nodes - means) @ torch.linalg.pinv(roots, hermitian=True)
    pulled = means + standard * (radius / standard.norm(dim=-1, keepdim=True)).clamp_max(1) @ roots
    return pulled[(pulled - nodes).norm(dim=-1).argmin(0), torch.arange(len(nodes))]


def worst_nodes(problem: Problem, gp: IntegratedGP) -> Tensor:
    """Nodes (S, d) spread over the region, with those where the risk peaks at the latest trials' params."""
    x, (spread, _) = gp.x[: len(gp.y)][-_RECENT_TRIALS:], problem.support

    def risks(nodes: Tensor) -> Tensor:
        return gp.sweep(x, gp.kernel.theta.forward(nodes, gp.nodes))

    if problem.theta_count <= SUPPORT_SIZE:
        return spread
    if problem.theta_count < math.inf:
        draws = problem.nodes(_MAX_DRAWS)
        rows = torch.cat([risks(block) for block in draws.split(_DRAWS_PER_BLOCK)], 1).topk(_PEAKS).indices
        return torch.cat([spread, gp.nodes, draws[rows.flatten()]]).unique(dim=0)

    # Under a density, the peaks are found by projected gradient ascent from the riskiest of these nodes.
    inside, outside = spread.chunk(2)
    nodes = project_to_region(problem.measure, torch.cat([inside, _FAR * outside, gp.nodes]))
    peaks = nodes[risks(nodes).argmax(1)]
    for step in _ASCENT_STEPS:
        with torch.enable_grad():
            peaks = peaks.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(risks(peaks).trace(), peaks)
        move = step * math.sqrt(nodes.shape[1]) * torch.nn.functional.normalize(gradient)
        moved = project_to_region(problem.measure, peaks.detach() + move)
        peaks = torch.where((risks(moved).diagonal() > risks(peaks).diagonal())[:, None], moved, peaks)
    return torch.cat([nodes, peaks.detach()])
