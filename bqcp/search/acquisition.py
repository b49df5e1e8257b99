"""The next params: those with the largest constrained expected improvement on the integrated surrogate."""

from collections.abc import Collection

import numpy as np
import torch
from botorch.acquisition import AcquisitionFunction
from botorch.acquisition.analytic import (
    LogConstrainedExpectedImprovement,
    LogExpectedImprovement,
    LogProbabilityOfFeasibility,
)
from torch import Tensor

from bqcp.search.maximizer import maximize
from bqcp.search.model import SAFETY_MARGIN, IntegratedModel
from bqcp.search.space import Codes
from bqcp.search.surrogate import StudySurrogate

_MAX_GRID = 1_024  # A space with at most this many points is searched in full.
# With three knobs or more, most of the space is far from every trial, and expected improvement would spend a
# small budget on its corners. So trials stay in a trust region around the incumbent, but for every fourth.
_TRUST_RADIUS, _TRUST_MIN_KNOBS, _GLOBAL_EVERY = 0.25, 3, 4
# Uncertainty that all params share can keep the incumbent on top for good, so every other trial excludes it.
_CHALLENGER_EVERY = 2
# Only tried params can be recommended, so every third trial goes to the surrogate's own optimum.
_GREEDY_EVERY = 3


def choose_params(
    surrogate: StudySurrogate, exhausted: Collection[Codes], number: int
) -> tuple[Codes | None, Codes]:
    """The params for trial `number`, and the incumbent. The first is None if all were `exhausted`."""
    problem, space, model = surrogate.problem, surrogate.problem.space, surrogate.botorch_model()
    # Pending trials count as found, at their predicted values, so that workers do not chase one gain.
    found = surrogate.done + surrogate.pending
    tried = list(dict.fromkeys(space.at_each_fidelity(record.codes)[-1] for record in found))
    row, best_size = find_incumbent(model, problem.features(tried), len(surrogate.risks))
    incumbent = tried[row]
    excluded = {*exhausted, incumbent} if number % _CHALLENGER_EVERY == 1 else exhausted
    if best_size is not None and number % _GREEDY_EVERY == _GREEDY_EVERY - 1:
        model = surrogate.botorch_model(greedy=True)
    acquisition = acquisition_function(model, best_size)

    def score(codes: np.ndarray) -> np.ndarray:
        values = acquisition(problem.features(codes)[:, None]).numpy().clip(np.finfo(float).min)
        return np.where([tuple(row) in excluded for row in codes.tolist()], -np.inf, values)

    # Tried params come first, so that on a tie they get another θ.
    if space.count <= _MAX_GRID:
        candidates = np.vstack([np.array(tried), space.grid(_MAX_GRID)])
        values = score(candidates)
    else:
        is_local = best_size is not None and len(space) >= _TRUST_MIN_KNOBS and number % _GLOBAL_EVERY
        radius, rng = _TRUST_RADIUS if is_local else 1.0, np.random.default_rng([problem.seed, number])
        candidates, values = maximize(score, space, tried, incumbent, radius, rng)
    return (tuple(candidates[values.argmax()].tolist()) if values.max() > -np.inf else None), incumbent


def find_incumbent(model: IntegratedModel, x: Tensor, risks: int) -> tuple[int, Tensor | None]:
    """The feasible row of x with the smallest mean size, and that size; else the nearest row, and None."""
    posterior = model.posterior(x[:, None])
    mean, std = posterior.mean[:, 0], posterior.variance[:, 0].sqrt()
    violation = (mean + SAFETY_MARGIN * std)[:, 1 : 1 + risks].clamp_min(0).sum(1)
    if violation.min() > 0:
        return int(violation.argmin()), None
    row = int(torch.where(violation == 0, mean[:, 0], torch.inf).argmin())
    return row, mean[row, 0]


def acquisition_function(model: IntegratedModel, best_size: Tensor | None) -> AcquisitionFunction:
    """The log expected improvement on `best_size`, or while there is none the log chance of feasibility."""
    constraints = dict.fromkeys(range(1, model.num_outputs), (None, 0.0))
    if best_size is None:
        return LogProbabilityOfFeasibility(model, constraints)
    if not constraints:
        return LogExpectedImprovement(model, best_size, maximize=False)
    return LogConstrainedExpectedImprovement(model, best_size, 0, constraints, maximize=False)
