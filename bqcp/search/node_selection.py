"""The θ at which to try the next params: the node that most reduces the variance of their integrals."""

import numpy as np
import torch
from torch import Tensor

from bqcp.quadrature.kernels import FEW
from bqcp.search.design import sobol_node, untried_nodes
from bqcp.search.outcomes import WorstOutcome
from bqcp.search.problem import SUPPORT_SIZE
from bqcp.search.space import Codes
from bqcp.search.surrogate import StudySurrogate
from bqcp.search.trials import TrialRecord

_MIN_CHECK_TRIALS = 8  # A leave-one-out check on fewer trials says nothing.
_FEW_NODES = 16  # So few draws are all visited soon, whatever their order.
_MEAN_EVERY = 3  # Under a worst-case constraint, every third trial serves the mean size.
_MIN_SUCCESS = 0.01  # A θ that is expected to fail keeps this share of its value.


def choose_node(
    surrogate: StudySurrogate, records: list[TrialRecord], codes: Codes, incumbent: Codes
) -> np.ndarray:
    """A node (d,) at which `codes` have not been tried.

    The variance of the differences from the incumbent counts too, which favours a θ at which it was tried.
    """
    problem, number = surrogate.problem, len(records)
    x, rival = problem.features([codes, incumbent]).split(1)

    worst = [risk.nodes for risk in surrogate.risks if isinstance(risk, WorstOutcome)]
    if worst and number % _MEAN_EVERY and len(nodes := untried_nodes(torch.cat(worst), records, codes)):
        return nodes[_upper_violations(surrogate, nodes, x).argmax()].numpy()
    if problem.theta_count == 1 or not _is_theta_predictable(surrogate):
        return sobol_node(problem, records, codes)

    nodes = untried_nodes(problem.nodes(number + SUPPORT_SIZE), records, codes)
    outcomes = [surrogate.size, *surrogate.risks]
    # Among many coordinates a θ says little about the others, so repeating one would starve the integrals.
    paired = rival if problem.measure.dimension <= FEW else None
    gain = torch.stack([outcome.gp.reduction(x, nodes, paired) for outcome in outcomes]).sum(0)
    if surrogate.failure is not None:
        gp = surrogate.failure.gp
        failing = surrogate.failure.standardizer.inverse(
            gp.sweep(x, gp.kernel.theta.forward(nodes, gp.nodes))
        )
        gain *= (1 - failing[0]).clamp(_MIN_SUCCESS, 1)
    return nodes[gain.argmax()].numpy()


def _is_theta_predictable(surrogate: StudySurrogate) -> bool:
    """Whether the GPs may choose θ. With many coordinates they can misjudge it, and bias the integrals."""
    problem = surrogate.problem
    if problem.measure.dimension <= FEW or problem.theta_count <= _FEW_NODES:
        return True
    outcomes = [surrogate.size, *surrogate.risks]
    return len(surrogate.done) >= _MIN_CHECK_TRIALS and all(each.gp.understands_theta() for each in outcomes)


def _upper_violations(surrogate: StudySurrogate, nodes: Tensor, x: Tensor) -> Tensor:
    """For each node, how far past its limit the highest upper confidence bound of a risk lies at x."""
    violations = []
    for risk, limit in zip(surrogate.risks, surrogate.limits, strict=True):
        mean, variance = risk.gp.at(nodes[:, None], x.expand(len(nodes), 1, -1))
        violations.append(mean.flatten() + 2 * variance.flatten().clamp_min(0).sqrt() - risk.transform(limit))
    return torch.stack(violations).amax(0)
