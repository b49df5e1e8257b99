"""The search over a score's knobs. A trial reuses one model's held-out outputs, so it costs no fit."""

from operator import attrgetter

import numpy as np

from bqcp.conformal.interval_scores import Normalized
from bqcp.conformal.scores import Score
from bqcp.models.model import Model
from bqcp.models.protocols import Params
from bqcp.quadrature.measures import Indices
from bqcp.search.space import Space, sobol_params
from bqcp.search.study import ProblemStudy, Study
from bqcp.tuning.candidates import score_params, with_params, within
from bqcp.tuning.data import HeldOut, TuningData
from bqcp.tuning.execution import Execution
from bqcp.tuning.fits import fit_default
from bqcp.tuning.objective import Objective
from bqcp.tuning.problem import Selection, TuningProblem
from bqcp.tuning.scale import learn_best_scale, learn_scale, may_try_scale, needs_scale
from bqcp.tuning.slice_floor import SlicedObjective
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


def score_problem_on(data: TuningData, model: Model, held: HeldOut) -> TuningProblem:
    """The same problem for a fitted model whose held-out outputs are known."""
    scale, held = learn_scale(data, held, model) if needs_scale(held) else (None, held)
    settings, default = data.settings, data.default_score(held, data.objective(held))
    objective = SlicedObjective(data, held, default)
    objective.warn_of_unwatched_slices()
    objective.risk_targets(default)  # fixed by the first score asked about, which a resumed study would skip
    space = settings.candidates.space_of_score(objective.knobs(default))
    start = [Space(space).active_params(within(space, score_params(default)))]
    start += [start[0] | own for own in settings.candidates.starts_in(space)]
    start += sobol_params(space, _STARTS_PER_KNOB * len(space), settings.seed)

    def evaluate(theta: int, params: Params) -> float:
        score = with_params(default, params)
        size = objective.expected_size(score)
        if np.isinf(size) and (share := np.isposinf(objective.scores(score)).mean()):
            raise ValueError(
                f"the sets are infinite, because {share:.0%} of the targets have an infinite score; does the "
                "model's likelihood rule them out?"
            )
        return size

    def select(study: ProblemStudy) -> Selection:
        params, is_held_back = _choose(study, objective, default, start[0])
        score, judge, chosen_scale = with_params(default, params), objective, scale
        if may_try_scale(data, held):
            learned, scaled = learn_best_scale(data, held, model, objective)
            rival = objective.with_outputs(scaled.outputs)
            is_smaller = is_reliably_smaller(rival, Normalized(), default, _WINS_FOR_A_SCALE)
            is_held_back = is_smaller and not rival.is_no_worse(Normalized(), objective, default)
            if is_smaller and not is_held_back:
                score, judge, chosen_scale = Normalized(), rival, learned
        judge.warn_if_out_of_reach(score)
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
            slices=objective.rules,
            raised_confidence=judge.raised_confidence(score),
            slice_harm=judge.harm(score, objective, default),
            is_held_back=is_held_back,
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


def _choose(study: Study, objective: SlicedObjective, default: Score, untuned: Params) -> tuple[Params, bool]:
    """The params to use, and whether some with smaller sets were passed over for the worst slice's sake."""

    def is_gain(params: Params) -> bool:
        # A default that misses the floor has no claim to be kept.
        is_default_short = objective.raised_confidence(default) is not None
        return is_default_short or is_reliably_smaller(objective, with_params(default, params), default)

    def is_fair(params: Params) -> bool:
        return objective.is_no_worse(with_params(default, params), objective, default)

    best = study.best.params
    if best == untuned or not is_gain(best):
        return untuned, False
    if is_fair(best):
        return best, False
    done = sorted((trial for trial in study.trials if trial.state == "done"), key=attrgetter("size"))
    fair = next(filter(is_fair, (trial.params for trial in done)), untuned)
    return (fair if fair != untuned and is_gain(fair) else untuned), True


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
