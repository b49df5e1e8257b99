"""The next trial: its params by constrained expected improvement, and then its θ by variance reduction."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch
from botorch.acquisition import AcquisitionFunction, analytic
from botorch.exceptions.errors import OptimizationGradientError
from botorch.generation.gen import gen_candidates_scipy
from botorch.models.model import Model
from botorch.posteriors import TorchPosterior
from torch import Tensor

from bqcp.quadrature.kernels import FEW
from bqcp.search.design import exhausted_params, remaining_params, sobol_node, untried_nodes
from bqcp.search.outcomes import WorstOutcome
from bqcp.search.problem import SUPPORT_SIZE, Problem
from bqcp.search.space import Codes, Space
from bqcp.search.surrogate import StudySurrogate, single_threaded

_SAFETY_MARGIN = 0.5  # A point counts as feasible if it meets its limits by this many standard deviations.
_CERTAIN_MARGIN = 1e3  # A limit that is this many standard deviations away is met beyond doubt.
_MAX_FAILURE_RATE = 0.5  # The search avoids params that it expects to fail more often than this.
_MIN_VARIANCE = 1e-10  # Rounding can leave a well-known point with none, or less.
_MAX_GRID = 1_024  # A space with at most this many points is searched in full.
# With three knobs or more, most of the space is far from every trial, and expected improvement would spend a
# small budget on its corners. So trials stay in a trust region around the incumbent, but for every fourth.
_TRUST_RADIUS, _TRUST_MIN_KNOBS, _GLOBAL_EVERY = 0.25, 3, 4
# Uncertainty that all params share can keep the incumbent on top for good, and so can a sure but tiny gain
# beside it. So every other trial excludes it, and must beat it by this many standard deviations of the sizes.
_CHALLENGER_EVERY, _LEAST_GAIN = 2, 1e-3

_SAMPLES = 128  # So many candidates are drawn uniformly, and as many again near the centre.
_SMALLEST_STEP, _LARGEST_STEP = 1e-3, 0.4  # Steps from the centre are log-uniform, as shares of a range.
_MOVED_SHARE, _MAX_MOVED = 0.7, 7  # A step moves this share of the knobs, but about seven at most.
_PARENTS, _CHILDREN, _GENERATIONS = 12, 96, 3
_MULTIPLES = (0.05, 1.5)
_RESTARTS, _EVALUATIONS = 4, 12  # of L-BFGS-B. Each evaluation, of all restarts at once, takes about 5 ms.

_MIN_CHECK_TRIALS = 8  # A leave-one-out check on fewer trials says nothing.
_FEW_NODES = 16  # So few draws are all visited soon, whatever their order.
_MEAN_EVERY = 3  # Under a worst-case constraint, every third trial serves the mean size.
_MIN_SUCCESS = 0.01  # A θ that is expected to fail keeps this share of its value.


class IntegratedModel(Model):
    """The surrogate as a BoTorch model. Output 0 is the size, and the others hold at or below zero."""

    def __init__(self, surrogate: StudySurrogate) -> None:
        super().__init__()
        self.outcomes, offsets = [surrogate.size, *surrogate.risks], [0.0]
        for column, (risk, limit) in enumerate(zip(surrogate.risks, surrogate.limits, strict=True)):
            # A risk that always equals its limit, such as 0, meets it, but its GP would give even odds.
            is_certain = (surrogate.observed_risks[:, column] == limit).all()
            offsets.append(_CERTAIN_MARGIN if is_certain else risk.transform(limit))
        if surrogate.failure is not None:
            self.outcomes.append(surrogate.failure)
            offsets.append(surrogate.failure.transform(_MAX_FAILURE_RATE))
        self.offsets = torch.tensor(offsets, dtype=torch.float64)

    @property
    def num_outputs(self) -> int:
        return len(self.outcomes)

    def posterior(self, X: Tensor, posterior_transform: None = None) -> TorchPosterior:
        """Independent normals (..., 1, outputs) at X (..., 1, columns). Analytic acquisitions use no more."""
        assert X.shape[-2] == 1, "several points would need their covariance"
        means, variances = zip(*(outcome.moments(X) for outcome in self.outcomes), strict=True)
        mean = torch.stack(means, -1) - self.offsets
        std = torch.cat(variances, -1).clamp_min(_MIN_VARIANCE).sqrt()
        return TorchPosterior(torch.distributions.Normal(mean, std, validate_args=False))


@single_threaded()
def acquire(surrogate: StudySurrogate) -> tuple[Codes | None, Codes]:
    """The next params, or None if no (θ, params) pair is left, and the incumbent, the best tried so far."""
    problem, space, records = surrogate.problem, surrogate.problem.space, surrogate.records
    model, number, exhausted = IntegratedModel(surrogate), len(records), exhausted_params(problem, records)
    # Pending trials count as found, at their predicted values, so that workers do not chase one gain.
    found = surrogate.done + [record for record in records if record.state == "pending"]
    tried = list(dict.fromkeys(space.at_fidelity(record.codes, is_full=True) for record in found))
    row, best_size = find_incumbent(model, problem.features(tried), len(surrogate.risks))
    incumbent = tried[row]
    is_challenge = number % _CHALLENGER_EVERY == 1
    excluded = {*exhausted, incumbent} if is_challenge else exhausted
    if best_size is not None and is_challenge:
        best_size = best_size - _LEAST_GAIN
    acquisition = acquisition_function(model, best_size)

    def score(codes: np.ndarray) -> np.ndarray:
        values = acquisition(problem.features(codes)[:, None]).numpy().clip(np.finfo(float).min)
        return np.where([tuple(row) in excluded for row in codes.tolist()], -np.inf, values)

    if space.count <= _MAX_GRID:
        new = space.grid(_MAX_GRID)
    else:
        is_local = best_size is not None and len(space) >= _TRUST_MIN_KNOBS and number % _GLOBAL_EVERY
        centre, radius = space.to_unit([incumbent])[0], _TRUST_RADIUS if is_local else 1.0
        # The region does not bind unordered knobs, nor those that have no value at its centre.
        reach = np.where(space.unordered | np.isnan(centre), 1, radius)
        box = (np.nan_to_num(centre) + [-reach, reach]).clip(0, 1)
        points = _evolve(score, space, centre, box, np.random.default_rng([problem.seed, number]))
        climbed = points[:0] if problem.is_cheap else _climb(acquisition, problem, points, box)
        new = space.from_unit(np.vstack([points[0], *climbed]))
    candidates = np.vstack([tried, new])  # Tried params come first, so that on a tie they get another θ.
    values = score(candidates)
    if values.max() == -np.inf:
        return remaining_params(problem, records), incumbent
    return tuple(candidates[values.argmax()].tolist()), incumbent


def find_incumbent(model: IntegratedModel, x: Tensor, risks: int) -> tuple[int, Tensor | None]:
    """The feasible row of x with the smallest mean size, and that size; else the nearest row, and None."""
    posterior = model.posterior(x[:, None])
    mean, std = posterior.mean[:, 0], posterior.variance[:, 0].sqrt()
    violation = (mean + _SAFETY_MARGIN * std)[:, 1 : 1 + risks].clamp_min(0).sum(1)
    if violation.min() > 0:
        return int(violation.argmin()), None
    row = int(torch.where(violation == 0, mean[:, 0], torch.inf).argmin())
    return row, mean[row, 0]


def acquisition_function(model: IntegratedModel, best_size: Tensor | None) -> AcquisitionFunction:
    """The log expected improvement on `best_size`, or while there is none the log chance of feasibility."""
    constraints = dict.fromkeys(range(1, model.num_outputs), (None, 0.0))
    if best_size is None:
        return analytic.LogProbabilityOfFeasibility(model, constraints)
    if not constraints:
        return analytic.LogExpectedImprovement(model, best_size, maximize=False)
    return analytic.LogConstrainedExpectedImprovement(model, best_size, 0, constraints, maximize=False)


def _evolve(
    score: Callable[[np.ndarray], np.ndarray],
    space: Space,
    centre: np.ndarray,
    box: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Points (m, knobs) of the `box` (2, knobs) from which to climb: the best, then the best of the samples.

    Differential evolution treats real, whole, unordered and conditional knobs alike, and a batch of
    candidates costs little more than one. `score` maps codes (m, knobs) to values (m,).
    """
    shape = _SAMPLES, len(space)
    steps = np.exp(rng.uniform(np.log(_SMALLEST_STEP), np.log(_LARGEST_STEP), (_SAMPLES, 1)))
    moves = rng.random(shape) < min(_MOVED_SHARE, _MAX_MOVED / len(space))
    near = centre + moves * steps * rng.normal(size=shape)
    redraws = np.isnan(near) | (space.unordered & (rng.random(shape) < _MOVED_SHARE / max(len(space), 2)))
    points = np.vstack([rng.uniform(box[0], box[1], shape), np.where(redraws, rng.random(shape), near)]).clip(
        *box
    )
    values = score(space.from_unit(points))
    for _ in range(_GENERATIONS):
        # A child is one of the best points plus a multiple of the difference between two good ones. Such
        # steps shrink as the parents close in, and follow the narrow ridge along a constraint's boundary.
        parents = points[np.argsort(-values, kind="stable")[:_PARENTS]]
        first, second = parents[rng.integers(_PARENTS, size=(2, _CHILDREN))]
        bases = parents[(rng.geometric(0.5, _CHILDREN) - 1) % _PARENTS]
        least, most = np.log(_MULTIPLES)
        multiples = np.exp(rng.uniform(least, most, (_CHILDREN, 1))) * rng.uniform(0.7, 1.3, first.shape)
        children = (bases + multiples * (first - second)).clip(*box)
        points, values = np.vstack([points, children]), np.append(values, score(space.from_unit(children)))
    return points[[values.argmax(), *np.argsort(-values[:_SAMPLES], kind="stable")[: _RESTARTS - 1]]]


class _Spent(Exception):
    """Ends a climb after its last evaluation."""


def _climb(
    acquisition: AcquisitionFunction, problem: Problem, points: np.ndarray, box: np.ndarray
) -> np.ndarray:
    """Every point that BoTorch's L-BFGS-B visits from `points`. It moves the first one's numeric knobs.

    This is the optimiser inside `optimize_acqf`, which itself swaps the process's warning filters: with the
    user's code on other threads, that can turn warnings off for good. The optimiser alone does so only after
    a line search has failed, and none gets that far, since it may take more evaluations than the climb has.
    """
    space, codes = problem.space, problem.space.from_unit(points[:1])
    free = np.flatnonzero(space.numeric & np.isfinite(codes[0]))
    fixed, columns = problem.features(codes), torch.from_numpy(np.searchsorted(space.column_knobs(), free))
    visited: list[np.ndarray] = []

    def at(x: Tensor) -> Tensor:
        visited.append(x[:, 0].detach().numpy().copy())
        if len(visited) > _EVALUATIONS:
            raise _Spent
        return acquisition(fixed.expand(len(x), 1, -1).index_copy(-1, columns, x))

    if not len(free):
        return points[:0]
    low, high = torch.from_numpy(box[:, free])
    with torch.enable_grad(), suppress(_Spent, OptimizationGradientError):
        options = {"maxls": _EVALUATIONS + 1}
        gen_candidates_scipy(torch.from_numpy(points[:, None, free]), at, low, high, options=options)
    found = np.repeat(points[:1], sum(map(len, visited)), axis=0)
    found[:, free] = np.vstack(visited)
    return found


@single_threaded()
def choose_node(surrogate: StudySurrogate, codes: Codes, incumbent: Codes) -> np.ndarray:
    """A node (d,) at which `codes` have not been tried.

    The variance of the differences from the incumbent counts too, which favours a θ at which it was tried.
    """
    problem, records, number = surrogate.problem, surrogate.records, len(surrogate.records)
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
