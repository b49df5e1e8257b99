"""Choose the next params: BoTorch's constrained expected improvement on the integrated surrogate."""

from collections.abc import Callable, Collection

import numpy as np
import torch
from botorch.acquisition.analytic import (
    LogConstrainedExpectedImprovement,
    LogExpectedImprovement,
    LogProbabilityOfFeasibility,
)
from torch import Tensor

from bqcp.search.belief import Belief
from bqcp.search.model import IntegratedModel
from bqcp.search.space import Codes, Space

GRID = 1_024  # a space with at most this many points is searched in full
_RADIUS = 0.25  # of the box around the incumbent, in which most trials are chosen
# The smallest sizes are the riskiest, so plain constrained improvement spends trials on long shots.
_CAUTION = 3
_SURE = 0.5  # standard deviations by which an incumbent must meet its constraints


def choose_params(
    belief: Belief, spent: Collection[Codes], number: int, rng: np.random.Generator
) -> tuple[Codes | None, Codes]:
    """The most promising params that are not `spent`, if any was found, and the incumbent."""
    problem, model = belief.problem, belief.model()
    space, risks = problem.space, len(belief.bounds)

    # Pending trials count as found, at their predicted values, so that workers do not chase one gain.
    tried = list(dict.fromkeys(record.codes for record in belief.done + belief.pending))
    posterior = model.posterior(problem.features(tried)[:, None])
    mean, std = posterior.mean[:, 0], posterior.variance[:, 0].sqrt()
    excess = (mean + _SURE * std)[:, 1 : 1 + risks].clamp_min(0).sum(1)
    found = bool((excess == 0).any())
    best = int(torch.where(excess == 0, mean[:, 0], torch.inf).argmin() if found else excess.argmin())

    acquisition = _acquisition(model, mean[best, 0] if found else None)

    def score(codes: np.ndarray) -> np.ndarray:
        values = acquisition(problem.features(codes)[:, None]).numpy()
        return np.where([tuple(row) in spent for row in codes.tolist()], -np.inf, values.clip(-1e300))

    again = np.array(tried).reshape(len(tried), len(space))
    if space.count <= GRID:
        codes = np.vstack([again, space.grid(GRID)])
        values = score(codes)
    else:
        centre = space.to_unit([tried[best]])[0]
        centre = np.where(np.isnan(centre), np.where(space.unordered, rng.random(len(space)), 0.5), centre)
        radius = _RADIUS if found and len(space) > 2 and number % 4 else 1.0
        promising = again[(mean[:, 0] + 10 * excess).argsort(stable=True)[:16].numpy()]
        codes, values = _maximise(score, space, centre, radius, promising, rng)
    if number % 2:
        # Uncertainty that all params share can keep the incumbent on top for good, so rivals get turns.
        rivals = np.where((codes == tried[best]).all(axis=1), -np.inf, values)
        values = rivals if rivals.max() > -np.inf else values
    return (tuple(codes[values.argmax()].tolist()) if values.max() > -np.inf else None), tried[best]


def _acquisition(model: IntegratedModel, incumbent: Tensor | None) -> Callable[[Tensor], Tensor]:
    """The log of expected improvement on the `incumbent` size times a power of the chance of feasibility."""
    constraints = dict.fromkeys(range(1, model.num_outputs), (None, 0.0))
    if not constraints:
        return LogExpectedImprovement(model, incumbent, maximize=False)
    feasibility = LogProbabilityOfFeasibility(model, constraints)
    if incumbent is None:
        return feasibility
    improvement = LogConstrainedExpectedImprovement(model, incumbent, 0, constraints, maximize=False)
    return lambda x: improvement(x) + (_CAUTION - 1) * feasibility(x)


def _maximise(
    score: Callable[[np.ndarray], np.ndarray],
    space: Space,
    centre: np.ndarray,
    radius: float,
    tried: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Candidates (m, knobs) and their scores, from rounds of ever smaller steps around the best so far.

    A batch costs little more than one point, and treats real, whole and unordered knobs alike.
    """
    knobs = len(space)
    low = np.where(space.unordered, 0, np.maximum(centre - radius, 0))
    high = np.where(space.unordered, 1, np.minimum(centre + radius, 1))

    def around(points: np.ndarray, widest: float) -> np.ndarray:
        steps = widest * np.exp(rng.uniform(-2.5, 0, (len(points), 1))) * rng.normal(size=points.shape)
        steps *= rng.random(points.shape) < max(0.7 * min(1, 10 / knobs), 1 / knobs)
        swapped = np.where(rng.random(points.shape) < 0.7 / max(knobs, 2), rng.random(points.shape), points)
        return np.where(space.unordered, swapped, np.clip(points + steps, low, high))

    unit = np.vstack([rng.uniform(low, high, (128, knobs)), around(np.tile(centre, (128, 1)), 0.4)])
    codes = np.vstack([tried, space.from_unit(unit)])
    values = score(codes)
    for widest in (0.25, 0.12, 0.05):
        leaders = space.to_unit(codes[np.argsort(-values, kind="stable")[:4]])
        children = space.from_unit(around(np.where(np.isnan(leaders), centre, leaders).repeat(32, 0), widest))
        codes, values = np.vstack([codes, children]), np.concatenate([values, score(children)])
    return codes, values
