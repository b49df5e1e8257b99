"""The search with risk from the posterior. All θ share one threshold, and the constrained search picks it.

The scale of the threshold changes with the score's knobs, so the search moves its `tail` instead: the share
of scores above it, among targets simulated once from the posterior predictive. The tail only names the
threshold. Its risk is evaluated one θ at a time.
"""

import math
from dataclasses import dataclass

import numpy as np

from bqcp.conformal.guarantee import Guarantee
from bqcp.conformal.outputs import Outputs
from bqcp.conformal.scores import Score
from bqcp.models.precomputed import with_classes
from bqcp.models.protocols import Bayesian, Params
from bqcp.search.recommendation import recommend
from bqcp.search.space import Dimension, Real
from bqcp.search.study import ProblemStudy, state_of
from bqcp.storage.fingerprint import fingerprint
from bqcp.tables.containers import TableLike
from bqcp.tuning.candidates import score_params, with_params, within
from bqcp.tuning.data import TuningData
from bqcp.tuning.execution import Execution
from bqcp.tuning.fits import fit_final
from bqcp.tuning.objective import Objective, weighted_mean
from bqcp.tuning.problem import Selection, TuningProblem
from bqcp.tuning.slice_finding import find_slices
from bqcp.tuning.store import TuningStore

# An evaluation is a pass of the model over this many rows for each group, up to `_MOST_GROUPS_COUNTED`.
_ROWS_PER_GROUP, _MOST_GROUPS_COUNTED = 400, 4
_SIMULATED_TARGETS = 16_000  # in each evaluation, so that a risk of 0.1 has a standard error of 0.0024
_LEAST_GAIN = 0.01  # in size, by which knobs must beat the default's; so many targets cannot show less
_MOST_CONSTRAINTS = 6  # more strata than this share one tail and one constraint, on their largest risk

# A tail is searched from its first guess over `_TAIL_REACH` up to twice the guess. A bound on the worst θ
# needs much smaller tails than a bound on the mean.
_TAIL_REACH = {"mean": 2.5, "worst": 50}
_FIRST_TAIL_RANGE, _LARGEST_TAIL = (1e-3, 0.9), 0.99
_TAIL_GRID = np.linspace(0, 1, 1001)


def posterior_problem(data: TuningData, execution: Execution, store: TuningStore) -> TuningProblem:
    """Minimise the size over the threshold and the score's knobs, subject to the risk integrated over θ."""
    settings = data.settings
    model, _ = fit_final(data, {}, execution, store)
    predictive = data.outputs_at(model, _choose_rows(data))
    simulated = simulate_targets(
        predictive.outputs, settings.guarantee, np.random.default_rng([settings.seed, 3])
    )
    objective = data.objective(predictive, simulated)
    default = data.default_score(predictive, objective)
    evaluate = PosteriorRisk(model.estimator, data.rows.take(predictive.positions).X, objective, default)
    solves = predictive.outputs.solves

    knobs = settings.candidates.space_of_score(objective.knobs(default))
    first, reach = evaluate.first_tails(), _TAIL_REACH[settings.constraint]
    tails: dict[str, Dimension] = {
        name: Real(tail / reach, min(2 * tail, _LARGEST_TAIL), log=True) for name, tail in first.items()
    }
    # The first start lies on the constraint. The second lies a quarter of the way to the smallest tails, on
    # their log scale, so that even a short search has a feasible trial.
    boundary = first | within(knobs, score_params(default))
    inside = boundary | {name: tail / reach**0.25 for name, tail in first.items()}

    def select(study: ProblemStudy) -> Selection:
        # `study.best` warns of an unmet constraint, which matters only if the searched threshold is kept.
        best = study.best if settings.correction == "widen" else recommend(state_of(study).surrogate())
        params, own = best.params, within(knobs, score_params(default))
        # Under a bound on the mean miss rate, a tail gives the same risk at any knobs. So the default's can
        # take the place of knobs that won only by the noise in the simulated risks.
        is_comparable = settings.constraint == "mean" and settings.guarantee.loss is None
        if is_comparable and params | own != params:
            chosen, untuned = (objective.expected_size(with_params(default, each)) for each in (params, own))
            params = params if chosen < (1 - _LEAST_GAIN) * untuned else params | own
        score = with_params(default, params)
        return Selection(
            model=model,
            score=score,
            params={key: value for key, value in params.items() if key in knobs},
            thresholds=evaluate.thresholds(score, params),
            objective=objective,
            study=study,
            size=best.size,
            default_score=default,
            slices=find_slices(data.rows.take(predictive.positions), objective, default),
        )

    return TuningProblem(
        title="Searching",
        space=tails | knobs,
        measure=(model.estimator if solves is None else solves).theta_measure(),
        evaluate=evaluate,
        max_risk=evaluate.max_risk,
        constraint=settings.constraint,
        start=[boundary, inside, *(boundary | own for own in settings.candidates.starts_in(knobs))],
        select=select,
        budget=settings.budget,
        is_cheap=solves is not None,
    )


@dataclass
class PosteriorRisk:
    """The function that the study evaluates. `objective` holds the posterior predictive of the rows X."""

    model: Bayesian
    X: TableLike
    objective: Objective
    default: Score

    def __post_init__(self) -> None:
        self._targets = self.objective.risk_targets(self.default)
        strata = self.objective.stratum_count
        self._is_shared = not 1 < strata <= _MOST_CONSTRAINTS
        self._tail_names = ["tail"] if self._is_shared else [f"tail_{index}" for index in range(strata)]
        self.max_risk = self._targets.min() if self._is_shared else self._targets

    def __call__(self, theta: np.ndarray, params: Params) -> tuple[float, float | np.ndarray]:
        """The size of the posterior predictive sets, and their risk when this one θ generates the targets."""
        score, sample = with_params(self.default, params), self.objective.sample
        sets = self.objective.sets(score, self.thresholds(score, params))
        solves = sample.outputs.solves  # An emulated model has been solved already, for every θ.
        outputs = self.model.outputs_at(theta, self.X) if solves is None else solves.outputs_at(theta)
        if outputs.probabilities is not None:
            outputs = with_classes(outputs, sample.outputs.labels)
        rng = np.random.default_rng([self.objective.guarantee.seed, int(fingerprint([theta, params]), 16)])
        risks = self.objective.risks(sets, simulate_targets(outputs, self.objective.guarantee, rng))
        size = weighted_mean(sets.size, sample.weights)
        return size, (np.max(risks - self._targets) + self.max_risk if self._is_shared else risks)

    def thresholds(self, score: Score, params: Params) -> np.ndarray:
        """(P,) the thresholds that the tails among the params stand for."""
        tails = np.broadcast_to([params[name] for name in self._tail_names], self.objective.stratum_count)
        return self.objective.quantiles(score, 1 - tails[:, None])[:, 0]

    def first_tails(self) -> dict[str, float]:
        """The tails at which the default score just meets the constraint on the simulated targets."""
        objective, tails = self.objective, self._targets
        if objective.guarantee.loss is not None:
            quantiles = objective.quantiles(self.default, np.tile(_TAIL_GRID, (objective.stratum_count, 1)))
            tails = (quantiles > objective.thresholds(self.default)[:, None]).mean(axis=1)
        tails = np.clip([tails.min()] if self._is_shared else tails, *_FIRST_TAIL_RANGE)
        return dict(zip(self._tail_names, tails.tolist(), strict=True))


def simulate_targets(outputs: Outputs, guarantee: Guarantee, rng: np.random.Generator) -> np.ndarray:
    """(S, n) encoded targets drawn from the model's own outputs, and moved to the nearest possible value."""
    count = math.ceil(_SIMULATED_TARGETS / len(outputs))
    if outputs.probabilities is None:
        assert outputs.density is not None
        return guarantee.support_of(outputs).nearest(outputs.density.sample(count, rng).T)
    # Stratified sampling: one draw from each of `count` equal slices of a row's distribution.
    uniform = (np.arange(count)[:, None] + rng.random((count, len(outputs)))) / count
    edges = np.cumsum(outputs.probabilities, axis=1)
    return np.stack([(edges[:, :-1] <= (row * edges[:, -1])[:, None]).sum(axis=1) for row in uniform])


def _choose_rows(data: TuningData) -> np.ndarray:
    """The positions of the tuning rows for which targets are simulated. Their true targets are not used."""
    groups = 1 if data.rows.groups is None else len(set(data.rows.groups.tolist()))
    return data.subsample(np.arange(len(data.rows)), _ROWS_PER_GROUP * min(groups, _MOST_GROUPS_COUNTED))
