"""Trials at a low fidelity, such as few epochs: how the GP relates them to full ones, and when to run one.

The acquisition picks params by their expected improvement at full fidelity. The level is then the one that
tells most about that improvement for its cost, as in the multi-fidelity method of Huang et al. (2006).
"""

import itertools

import numpy as np
import torch
from botorch.acquisition.cost_aware import InverseCostWeightedUtility
from botorch.models.cost import AffineFidelityCostModel
from torch import Tensor

from bqcp.gp.kernels import Hyperparameter, normal_prior
from bqcp.quadrature.integrated import IntegratedGP, JointKernel
from bqcp.quadrature.kernels import ThetaKernel
from bqcp.search.design import untried_nodes
from bqcp.search.problem import SUPPORT_SIZE, Problem
from bqcp.search.space import Codes, Space
from bqcp.search.trials import TrialRecord

# Every trial also pays for setting up, predicting and the search's own step, as this share of a full fit.
_FIXED_COST = 0.1
_DESIGN_PER_KNOB, _MAX_DESIGN = 2, 24
_PROMOTION_COST = 1.5  # in full trials


class FidelityKernel(JointKernel):
    """A size at a lower fidelity is the full one plus a bias, which drifts as a Brownian motion does.

    The drift is over t, the logarithm of how much cheaper a trial is, so a level says nothing that a higher
    one has not. With m = min(t, t′) ** p, k_x becomes k_x·(1 + d·m) + e·m. The term in e is an offset that
    all params share. The term in d reorders them, and if it is large, cheap trials are worth little.
    """

    def __init__(self, theta: ThetaKernel, space: Space, reach: float) -> None:
        super().__init__(theta, space.column_knobs(), reach)
        self._is_fidelity = torch.from_numpy(space.column_knobs() == space.fidelity_column)
        self.log_drift = Hyperparameter(normal_prior(np.log([0.3, 1.0, 1.3]), [1.0, 1.0, 0.3]))  # d, e and p

    def knobs(self, x1: Tensor, x2: Tensor) -> Tensor:
        reordering, offset, power = self.log_drift.value.exp()
        t = torch.minimum(x1[..., self._is_fidelity], x2[..., self._is_fidelity].mT)
        drift = torch.where(t > 0, t.clamp_min(1e-12) ** power, 0)  # The clamp keeps the gradient finite.
        k_x = super().knobs(x1 * ~self._is_fidelity, x2 * ~self._is_fidelity)
        return k_x * (1 + reordering * drift) + offset * drift


def cheap_design_params(problem: Problem, records: list[TrialRecord]) -> Codes | None:
    """The next point of a Sobol design one level below the full fidelity, or None if none is due.

    Being cheap, it is larger than the usual design and covers the whole space. It follows the starts, and
    ends at a failure, which the low level may have caused.
    """
    space, tried = problem.space, {record.codes for record in records}
    count = min(_DESIGN_PER_KNOB * (len(space) + 1), _MAX_DESIGN)
    if space.fidelity_column is None or not records or len(records) >= count:
        return None
    if not tried.issuperset(problem.starts) or any(record.state == "failed" for record in records):
        return None
    points = (space.at_each_fidelity(tuple(row))[-2] for row in space.sobol(count, problem.seed).tolist())
    return next((codes for codes in points if codes not in tried), None)


def is_promotion_due(space: Space, records: list[TrialRecord]) -> bool:
    """Whether the cheap trials since the last full one have cost enough for their leader to be run in full.

    Only params that were tried in full are recommended, so a search that ends early must not lag far behind.
    """
    costs = (space.cost(record.codes) for record in reversed(records))
    spent = sum(itertools.takewhile(lambda cost: cost < 1, costs))
    return spent > _PROMOTION_COST and sum(record.state == "done" for record in records) > 1


def choose_fidelity(problem: Problem, gp: IntegratedGP, records: list[TrialRecord], codes: Codes) -> Codes:
    """`codes` at the level that removes the most variance, for its cost, from their size at full fidelity."""
    levels = problem.space.at_each_fidelity(codes)
    if len(levels) == 1:
        return codes
    target, nodes = problem.features([codes]), problem.nodes(SUPPORT_SIZE)

    def reduction(level: Codes) -> Tensor:
        untried = untried_nodes(nodes, records, level)
        if not len(untried):
            return target.new_tensor(-1.0)
        among, cross = gp.trial_covariances(problem.features([level]), untried, target)
        return (cross[0].square() / among.diagonal()).max()

    utility = InverseCostWeightedUtility(AffineFidelityCostModel(fixed_cost=_FIXED_COST))
    shares = target.new_tensor([problem.space.cost(level) for level in levels])
    worth = utility(shares[:, None, None], torch.stack([reduction(level) for level in levels])[None])
    return levels[int(worth.argmax())]
