"""The search over a score's knobs. A trial reuses one model's held-out outputs, so it costs no fit."""

import numpy as np

from bqcp.conformal.interval_scores import Normalized
from bqcp.conformal.scores import Score
from bqcp.models.protocols import Params, UserModel
from bqcp.quadrature.measures import Indices
from bqcp.search.space import Space, sobol_params
from bqcp.search.study import Study
from bqcp.tuning.candidates import score_params, with_params, within
from bqcp.tuning.data import HeldOut, TuningData
from bqcp.tuning.execution import Execution
from bqcp.tuning.fits import fit_default
from bqcp.tuning.objective import Objective
from bqcp.tuning.problem import Selection, TuningProblem
from bqcp.tuning.scale import learn_best_scale, learn_scale, may_try_scale, needs_scale
from bqcp.tuning.store import TuningStore

# Trials are cheap, so these many for each knob run whatever the budget and the clock say. A stored study
# records them as its start, and would refuse another number.
_STARTS_PER_KNOB = 3
# Choosing a trial costs more than running it, so the search ends before the budget once it has had these.
_BASE_TRIALS, _TRIALS_PER_KNOB = 10, 7
# The rows that chose a setting flatter it. So it replaces the default only if its sets are smaller in this
# many draws of a Bayesian bootstrap. docs/benchmarks/tuning.md measures the effect.
_BOOTSTRAP_DRAWS, _WINS_NEEDED = 20, 14
_WINS_FOR_A_SCALE = 18  # A learned scale that is no real gain makes widths vary for no reason.


def score_problem(data: TuningData, execution: Execution, store: TuningStore) -> TuningProblem:
    """Fit the default model, and minimise the size that its sets will have after calibration."""
    return score_problem_on(data, *fit_default(data, execution, store))


def score_problem_on(data: TuningData, model: UserModel, held: HeldOut) -> TuningProblem:
    """The same problem for a fitted model whose held-out outputs are known."""
    scale, held = learn_scale(data, held) if needs_scale(held) else (None, held)
    settings, objective = data.settings, data.objective(held)
    default = data.default_score(held, objective)
    objective.risk_targets(default)  # fixed by the first score asked about, which a resumed study would skip
    space = settings.candidates.space_of_score(objective.knobs(default))
    start = [Space(space).active_params(within(space, score_params(default)))]
    start += [start[0] | own for own in settings.candidates.starts_in(space)]
    start += sobol_params(space, _STARTS_PER_KNOB * len(space), settings.seed)

    def evaluate(theta: int, params: Params) -> float:
        return objective.expected_size(with_params(default, params))

    def select(study: Study) -> Selection:
        params = study.best.params
        if params != start[0] and not is_reliably_smaller(objective, with_params(default, params), default):
            params = start[0]
        score, judge, chosen_scale = with_params(default, params), objective, scale
        if may_try_scale(data, held):
            learned, scaled = learn_best_scale(data, held)
            if is_reliably_smaller(rival := data.objective(scaled), Normalized(), default, _WINS_FOR_A_SCALE):
                score, judge, chosen_scale = Normalized(), rival, learned
        thresholds = judge.thresholds(score)
        if settings.constraint == "worst":
            thresholds = _worst_thresholds(judge, score, data.folds_of(held), thresholds)
        return Selection(
            model=model,
            scale=chosen_scale,
            score=score,
            params=params,
            thresholds=thresholds,
            objective=judge,
            study=study,
            size=judge.expected_size(score),
            default_score=default,
        )

    return TuningProblem(
        title="Tuning the score",
        space=space,
        measure=Indices(1),
        evaluate=evaluate,
        start=start,
        select=select,
        budget=max(len(start), min(settings.budget, _BASE_TRIALS + _TRIALS_PER_KNOB * len(space))),
        fewest_trials=len(start),
        is_cheap=True,
    )


def is_reliably_smaller(objective: Objective, score: Score, default: Score, wins: int = _WINS_NEEDED) -> bool:
    """Whether the score's sets are smaller than the default's in most draws of a Bayesian bootstrap."""
    rng = np.random.default_rng([objective.settings.seed, 2])
    draws = map(objective.reweighted, rng.exponential(size=(_BOOTSTRAP_DRAWS, len(objective.sample.weights))))
    return sum(draw.expected_size(score) < draw.expected_size(default) for draw in draws) >= wins


def _worst_thresholds(
    objective: Objective, score: Score, folds: list[np.ndarray], overall: np.ndarray
) -> np.ndarray:
    """(P,) the thresholds that meet the constraint on every fold that has rows of the stratum."""
    worst = dict(zip(objective.labels or [None], overall, strict=True))
    for rows in folds:
        on_fold = objective.on(objective.sample[rows])
        for label, threshold in zip(on_fold.labels or [None], on_fold.thresholds(score), strict=True):
            if np.isfinite(threshold):
                worst[label] = max(worst[label], threshold)
    return np.array(list(worst.values()))
