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
from bqcp.search.model import IntegratedModel
from bqcp.search.space import Codes
from bqcp.search.surrogate import StudySurrogate

_MAX_GRID = 1_024  # A space with at most this many points is searched in full.
_INCUMBENT_MARGIN = 0.5  # The incumbent must meet its constraints by this many standard deviations.
# With three knobs or more, most of the space is far from every trial, and expected improvement would spend a
# small budget on its corners. So trials stay in a trust region around the incumbent, but for every fourth.
_TRUST_RADIUS, _TRUST_MIN_KNOBS, _GLOBAL_EVERY = 0.25, 3, 4
# Uncertainty that all params share can keep the incumbent on top for good, so every other trial excludes it.
_CHALLENGER_EVERY = 2


def choose_params(
    surrogate: StudySurrogate, exhausted: Collection[Codes], number: int
) -> tuple[Codes | None, Codes]:
    """The params for trial `number`, and the incumbent. The first is None if all were `exhausted`."""
    problem, space, model = surrogate.problem, surrogate.problem.space, surrogate.botorch_model()
    # Pending trials count as found, at their predicted values, so that workers do not chase one gain.
    tried = list(dict.fromkeys(record.codes for record in surrogate.done + surrogate.pending))
    incumbent, best_size = find_incumbent(model, problem.features(tried), len(surrogate.risks))
    acquisition = acquisition_function(model, best_size)

    def score(codes: np.ndarray) -> np.ndarray:
        values = acquisition(problem.features(codes)[:, None]).numpy().clip(np.finfo(float).min)
        return np.where([tuple(row) in exhausted for row in codes.tolist()], -np.inf, values)

    if space.count <= _MAX_GRID:
        candidates = space.grid(_MAX_GRID)
    else:
        is_local = best_size is not None and len(space) >= _TRUST_MIN_KNOBS and number % _GLOBAL_EVERY
        rng = np.random.default_rng([problem.seed, number])
        candidates = maximize(score, space, tried[incumbent], _TRUST_RADIUS if is_local else 1.0, rng)
    # Tried params come first, so that on a tie they get another θ.
    candidates = np.vstack([np.reshape(tried, (len(tried), len(space))), candidates])
    values = score(candidates)
    if number % _CHALLENGER_EVERY == 1:
        challengers = np.where((candidates == tried[incumbent]).all(axis=1), -np.inf, values)
        values = challengers if challengers.max() > -np.inf else values
    return (tuple(candidates[values.argmax()].tolist()) if values.max() > -np.inf else None), tried[incumbent]


def find_incumbent(model: IntegratedModel, x: Tensor, risks: int) -> tuple[int, Tensor | None]:
    """The feasible row of x with the smallest mean size, and that size; else the nearest row, and None."""
    posterior = model.posterior(x[:, None])
    mean, std = posterior.mean[:, 0], posterior.variance[:, 0].sqrt()
    violation = (mean + _INCUMBENT_MARGIN * std)[:, 1 : 1 + risks].clamp_min(0).sum(1)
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
