"""The next trial: its params by constrained expected improvement, and then its θ by variance reduction."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from botorch.acquisition import AcquisitionFunction, analytic
from botorch.models.model import Model
from botorch.posteriors import TorchPosterior
from torch import Tensor

from bqcp.quadrature.kernels import FEW
from bqcp.search.design import exhausted_params, remaining_params, sobol_node, untried_nodes
from bqcp.search.outcomes import WorstOutcome
from bqcp.search.problem import SUPPORT_SIZE
from bqcp.search.space import Codes, Space
from bqcp.search.surrogate import StudySurrogate, single_threaded

_SAFETY_MARGIN = 0.5  # A point counts as feasible if it meets its limits by this many standard deviations.
_CERTAIN_MARGIN = 1e3  # A limit that is this many standard deviations away is met beyond doubt.
_MAX_FAILURE_RATE = 0.5  # The search avoids params that it expects to fail more often than this.
_MIN_VARIANCE = 1e-10  # Rounding can leave a well-known point with none, or less.
_GREEDY_VARIANCE = 0.05  # A greedy model keeps this share of its variance.
_MAX_GRID = 1_024  # A space with at most this many points is searched in full.
# With three knobs or more, most of the space is far from every trial, and expected improvement would spend a
# small budget on its corners. So trials stay in a trust region around the incumbent, but for every fourth.
_TRUST_RADIUS, _TRUST_MIN_KNOBS, _GLOBAL_EVERY = 0.25, 3, 4
# Uncertainty that all params share can keep the incumbent on top for good, so every other trial excludes it.
_CHALLENGER_EVERY = 2
# Only tried params can be recommended, so every third trial goes to the surrogate's own optimum.
_GREEDY_EVERY = 3

_SAMPLES = 128  # So many candidates are drawn uniformly, and as many again near the centre.
_SMALLEST_STEP, _LARGEST_STEP = 1e-3, 0.4  # Steps from the centre are log-uniform, as shares of a range.
_MOVED_SHARE, _MAX_MOVED = 0.7, 7  # A step moves this share of the knobs, but about seven at most.
_PARENTS, _CHILDREN, _GENERATIONS = 12, 96, 3
_MULTIPLES = (0.05, 1.5)

_MIN_CHECK_TRIALS = 8  # A leave-one-out check on fewer trials says nothing.
_FEW_NODES = 16  # So few draws are all visited soon, whatever their order.
_MEAN_EVERY = 3  # Under a worst-case constraint, every third trial serves the mean size.
_MIN_SUCCESS = 0.01  # A θ that is expected to fail keeps this share of its value.


class IntegratedModel(Model):
    """The surrogate as a BoTorch model. Output 0 is the size, and the others hold at or below zero."""

    def __init__(self, surrogate: StudySurrogate, greedy: bool = False) -> None:
        super().__init__()
        self.outcomes, offsets, self.greedy = [surrogate.size, *surrogate.risks], [0.0], greedy
        for risk, limit, seen in zip(
            surrogate.risks, surrogate.limits, surrogate.observed_risks.T, strict=True
        ):
            # A risk that always equals its limit, such as 0, meets it, but its GP would give even odds.
            offsets.append(_CERTAIN_MARGIN if (seen == limit).all() else risk.transform(limit))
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
        mean, std = (
            torch.stack(means, -1) - self.offsets,
            torch.cat(variances, -1).clamp_min(_MIN_VARIANCE).sqrt(),
        )
        if self.greedy:
            mean, std = mean + _SAFETY_MARGIN * std, _GREEDY_VARIANCE**0.5 * std
        return TorchPosterior(torch.distributions.Normal(mean, std, validate_args=False))


@single_threaded()
def acquire(surrogate: StudySurrogate) -> tuple[Codes | None, Codes]:
    """The next params, or None if every (θ, params) pair has been tried, and the incumbent."""
    problem, space, records = surrogate.problem, surrogate.problem.space, surrogate.records
    model, number, exhausted = IntegratedModel(surrogate), len(records), exhausted_params(problem, records)
    # Pending trials count as found, at their predicted values, so that workers do not chase one gain.
    found = surrogate.done + [record for record in records if record.state == "pending"]
    tried = list(dict.fromkeys(space.at_fidelity(record.codes, is_full=True) for record in found))
    row, best_size = find_incumbent(model, problem.features(tried), len(surrogate.risks))
    incumbent = tried[row]
    excluded = {*exhausted, incumbent} if number % _CHALLENGER_EVERY == 1 else exhausted
    if best_size is not None and number % _GREEDY_EVERY == _GREEDY_EVERY - 1:
        model = IntegratedModel(surrogate, greedy=True)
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


def maximize(
    score: Callable[[np.ndarray], np.ndarray],
    space: Space,
    tried: Sequence[Codes],
    centre: Codes,
    radius: float,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Candidates (m, knobs) and their scores: the `tried` points, then new ones within `radius` of `centre`.

    `score` maps codes (m, knobs) to values (m,). The radius does not bind unordered knobs, nor those that
    have no value at the centre.
    """
    middle, shape = space.to_unit([centre])[0], (_SAMPLES, len(space))
    is_free = space.unordered | np.isnan(middle)
    low = np.where(is_free, 0, np.maximum(middle - radius, 0))
    high = np.where(is_free, 1, np.minimum(middle + radius, 1))

    steps = np.exp(rng.uniform(np.log(_SMALLEST_STEP), np.log(_LARGEST_STEP), (_SAMPLES, 1)))
    moves = rng.random(shape) < min(_MOVED_SHARE, _MAX_MOVED / len(space))
    near = middle + moves * steps * rng.normal(size=shape)
    redraws = np.isnan(near) | (space.unordered & (rng.random(shape) < _MOVED_SHARE / max(len(space), 2)))
    samples = np.vstack([rng.uniform(low, high, shape), np.where(redraws, rng.random(shape), near)])

    points = samples.clip(low, high)
    codes = np.vstack([tried, space.from_unit(points)])
    values = score(codes)
    for _ in range(_GENERATIONS):
        # A child is one of the best points plus a multiple of the difference between two good ones. Such
        # steps shrink as the parents close in, and follow the narrow ridge along a constraint's boundary.
        parents = points[np.argsort(-values[len(tried) :], kind="stable")[:_PARENTS]]
        first, second = parents[rng.integers(_PARENTS, size=(2, _CHILDREN))]
        bases = parents[(rng.geometric(0.5, _CHILDREN) - 1) % _PARENTS]
        least, most = np.log(_MULTIPLES)
        multiples = np.exp(rng.uniform(least, most, (_CHILDREN, 1))) * rng.uniform(0.7, 1.3, first.shape)
        children = (bases + multiples * (first - second)).clip(low, high)
        points, codes = np.vstack([points, children]), np.vstack([codes, space.from_unit(children)])
        values = np.concatenate([values, score(codes[-_CHILDREN:])])
    return codes, values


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
