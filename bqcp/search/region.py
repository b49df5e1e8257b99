"""The nodes over which a worst-case constraint takes its maximum."""

import math

import torch
from scipy.stats import chi2
from torch import Tensor

from bqcp.quadrature.joint import Surrogate
from bqcp.quadrature.laws import HALF_WIDTH, Box, Discrete, Mixture
from bqcp.quadrature.measures import Measure
from bqcp.search.problem import SUPPORT, Problem

_MASS = 0.95
_DRAWS = 20_000  # a discrete measure is searched over at most this many draws


def confine(measure: Measure, nodes: Tensor) -> Tensor:
    """Pull nodes (n, d) into the box, the central 95% ellipsoid, or the nearest component's ellipsoid."""
    law = measure._law
    if isinstance(law, Box):
        return nodes.clamp(-HALF_WIDTH, HALF_WIDTH)
    radius = math.sqrt(chi2.ppf(_MASS, law.dimension))
    if not isinstance(law, Mixture):
        return nodes * (radius / nodes.norm(dim=-1, keepdim=True)).clamp_max(1)
    live = law.weights > 0
    means, roots = law.means[live, None].cpu(), measure._roots[live].cpu()  # type: ignore[attr-defined]
    standard = (nodes - means) @ torch.linalg.pinv(roots, hermitian=True)
    pulled = means + standard * (radius / standard.norm(dim=-1, keepdim=True)).clamp_max(1) @ roots
    return pulled[(pulled - nodes).norm(dim=-1).argmin(0), torch.arange(len(nodes))]


def worst_nodes(problem: Problem, surrogate: Surrogate) -> Tensor:
    """Nodes (S, d) spread over the region, with those where the risk peaks at the latest trials' x."""
    x, theta = surrogate.x[: len(surrogate.y)][-4:], surrogate.kernel.theta

    def risks(nodes: Tensor) -> Tensor:
        return surrogate.sweep(x, theta.forward(nodes, surrogate.nodes))

    spread = problem.support[0]
    if isinstance(problem.measure._law, Discrete):
        if problem.theta_count <= SUPPORT:
            return spread
        draws = problem.nodes(int(min(problem.theta_count, _DRAWS)))
        peaks = torch.cat([risks(block) for block in draws.split(2_048)], 1).topk(8).indices
        return torch.cat([spread, surrogate.nodes, draws[peaks.flatten()]]).unique(dim=0)

    half = len(spread) // 2
    nodes = confine(problem.measure, torch.cat([spread[:half], 10 * spread[half:], surrogate.nodes]))
    found, peaks = [nodes], nodes[risks(nodes).argmax(1)]
    for step in (4.0, 2.0, 1.0, 0.5, 0.25, 0.1):
        with torch.enable_grad():
            peaks = peaks.detach().requires_grad_()
            (slope,) = torch.autograd.grad(risks(peaks).trace(), peaks)
        length = step * math.sqrt(nodes.shape[1])
        moved = confine(problem.measure, peaks.detach() + length * torch.nn.functional.normalize(slope))
        peaks = torch.where((risks(moved).diagonal() > risks(peaks).diagonal())[:, None], moved, peaks)
    return torch.cat([*found, peaks.detach()])
