"""The next trial: params by acquisition on the integrated surrogate, then θ by variance reduction."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bqcp.quadrature.kernels import equal
from bqcp.quadrature.measures import Indices
from bqcp.search.acquisition import choose_params
from bqcp.search.belief import Belief
from bqcp.search.outcomes import Worst
from bqcp.search.problem import SUPPORT, Problem, by_codes, stack_nodes
from bqcp.search.space import Codes
from bqcp.search.threads import small_matrices
from bqcp.search.trials import TrialRecord

_FEWEST, _MOST = 5, 12  # trials before the surrogate takes over
_CHECKABLE = 8  # fewer trials say nothing in a leave-one-out check
_FEW_DRAWS = 16  # so few draws are all visited soon, whatever the order


class Proposal(NamedTuple):
    codes: Codes
    node: np.ndarray
    fit: dict[str, Any] | None


@small_matrices()
def propose(problem: Problem, records: list[TrialRecord], fit: dict[str, Any]) -> Proposal | None:
    """A function of its arguments alone. None when every (θ, params) pair has been tried."""
    number, groups = len(records), by_codes(records)
    spent = {codes for codes, group in groups.items() if len(group) >= problem.theta_count}
    successes = sum(record.state == "done" for record in records)

    if number < max(_design_size(problem), len(problem.starts)) or successes < 2:
        codes = _design(problem, records) or _any_left(problem, groups, spent)
        return None if codes is None else Proposal(codes, _design_node(problem, records, codes), None)

    belief = Belief(problem, records, fit, final=False)
    codes, incumbent = choose_params(belief, spent, number, np.random.default_rng([problem.seed, number]))
    codes = _any_left(problem, groups, spent) if codes is None else codes
    if codes is None:
        return None
    return Proposal(codes, _choose_node(belief, records, codes, incumbent), belief.fit)


def _design_size(problem: Problem) -> int:
    """Enough to show a slope in each knob. A constrained search needs its trials to find the boundary."""
    return min(max(len(problem.space) + 1, _FEWEST), _MOST) if problem.max_risk is None else _FEWEST


def _opening(problem: Problem, records: list[TrialRecord]) -> bool:
    """Whether the first trials are still being laid out, and none has failed."""
    return len(records) < _design_size(problem) and all(record.state != "failed" for record in records)


def _design(problem: Problem, records: list[TrialRecord]) -> Codes | None:
    """The starts, then Sobol points. The first few lie halfway to the start, which is usually sensible."""
    number, space = len(records), problem.space
    if number < len(problem.starts):
        return problem.starts[number]
    if not len(space):
        return None
    unit = space.to_unit(space.sobol(4 * number + 1, problem.seed))
    if problem.starts and _opening(problem, records):
        halfway = (unit + space.to_unit(problem.starts[:1])) / 2
        unit = np.where(np.isnan(halfway) | space.unordered, unit, halfway)
    tried = {record.codes for record in records}
    points = map(tuple, space.from_unit(unit[number - len(problem.starts) :]).tolist())
    return next((codes for codes in points if codes not in tried), None)


def _any_left(problem: Problem, groups: dict[Codes, list[TrialRecord]], spent: set[Codes]) -> Codes | None:
    """The least tried params that still have a θ to try."""
    space, enough = problem.space, len(groups) + 1
    points = space.grid(enough) if space.count < np.inf else space.sobol(enough, problem.seed)
    left = [codes for codes in [*groups, *map(tuple, points.tolist())] if codes not in spent]
    return min(left, key=lambda codes: len(groups.get(codes, ())), default=None)


def _untried(nodes: Tensor, records: list[TrialRecord], codes: Codes) -> Tensor:
    same = [record for record in records if record.codes == codes]
    return nodes[equal(nodes, stack_nodes(same)).sum(1) == 0] if same else nodes


def _sobol_node(problem: Problem, records: list[TrialRecord], codes: Codes) -> np.ndarray:
    number, repeats = len(records), sum(record.codes == codes for record in records)
    nodes = problem.nodes(number + repeats + 1)
    return _untried(torch.cat([nodes[number:], nodes[:number]]), records, codes)[0].numpy()


def _design_node(problem: Problem, records: list[TrialRecord], codes: Codes) -> np.ndarray:
    """Without constraints the first params share one fold, so that its offset cannot confuse them."""
    paired = isinstance(problem.measure, Indices) and problem.max_risk is None
    if paired and _opening(problem, records) and all(record.codes != codes for record in records):
        return problem.nodes(1)[0].numpy()
    return _sobol_node(problem, records, codes)


def _choose_node(belief: Belief, records: list[TrialRecord], codes: Codes, incumbent: Codes) -> np.ndarray:
    problem, number = belief.problem, len(records)
    x, rival = problem.features([codes, incumbent]).split(1)

    if problem.worst and belief.constraints and number % 3:
        worst = [outcome for outcome in belief.constraints if isinstance(outcome, Worst)]
        nodes = _untried(torch.cat([outcome.nodes for outcome in worst]), records, codes)
        if len(nodes):
            return nodes[_most_threatening(belief, nodes, x)].numpy()

    outcomes = [belief.size, *belief.constraints]
    if not (
        isinstance(problem.measure, Indices)
        or problem.theta_count <= _FEW_DRAWS
        or (len(belief.done) >= _CHECKABLE and all(each.surrogate.understands_theta() for each in outcomes))
    ):
        return _sobol_node(problem, records, codes)

    nodes = _untried(problem.nodes(int(min(problem.theta_count, number + SUPPORT))), records, codes)
    # Comparing with the incumbent favours folds whose offsets are known. That pays while the knobs' effects
    # are still unknown; later some trials ignore the incumbent, so that every fold is visited.
    roam = number % 4 == 2 and number > 2 * len(problem.space)
    gain = belief.size.surrogate.reduction(x, nodes, None if roam else rival)
    for outcome in belief.constraints:
        gain += outcome.surrogate.reduction(x, nodes)
    if belief.failure is not None:
        surrogate, standard = belief.failure.surrogate, belief.failure.standard
        failing = surrogate.sweep(x, surrogate.kernel.theta.forward(nodes, surrogate.nodes))[0]
        gain *= (1 - standard.centre - standard.scale * failing).clamp(0.01, 1)
    return nodes[gain.argmax()].numpy()


def _most_threatening(belief: Belief, nodes: Tensor, x: Tensor) -> int:
    """The node at which some risk's upper credible bound lies furthest past its limit."""
    threats = []
    for outcome, bound in zip(belief.constraints, belief.bounds, strict=True):
        mean, variance = outcome.surrogate.at(nodes[:, None], x.expand(len(nodes), 1, -1))
        limit = (bound - outcome.standard.centre) / outcome.standard.scale
        threats.append(mean.flatten() + 2 * variance.flatten().clamp_min(0).sqrt() - limit)
    return int(torch.stack(threats).amax(0).argmax())
