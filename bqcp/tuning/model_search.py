"""The search over a model's knobs. θ is a fold, and a trial is one fit, judged on that fold."""

from dataclasses import replace
from functools import partial

from bqcp.models.protocols import Params
from bqcp.quadrature.measures import Indices
from bqcp.search.space import sobol_params
from bqcp.search.study import ProblemStudy, Study, state_of
from bqcp.search.trials import Evaluation
from bqcp.storage.state import pack, unpack
from bqcp.tuning.candidates import Candidates, with_params
from bqcp.tuning.data import HeldOut, TuningData
from bqcp.tuning.execution import Execution
from bqcp.tuning.fits import fit_final, fit_folds
from bqcp.tuning.problem import Selection, TuningProblem
from bqcp.tuning.scale import learn_scale, needs_scale
from bqcp.tuning.score_search import score_problem_on
from bqcp.tuning.slice_floor import SlicedObjective
from bqcp.tuning.store import TuningStore

# A model is judged under the best of a few settings of the score, which cost little beside its fit.
_SCORE_SETTINGS_PER_KNOB = 6


def model_problem(data: TuningData, execution: Execution, store: TuningStore) -> TuningProblem:
    """Minimise the mean, over folds, of the size that a model's sets will have after calibration."""
    settings, candidates = data.settings, data.settings.candidates
    if any(state_of(study).origin != store.origin for study in settings.earlier):
        raise ValueError(
            "the study in start is not that of a call of tune with these rows, seed, folds, model, score and "
            "guarantee. Its trials may have seen the calibration rows, and their sizes cannot be compared. "
            "Only the model's knobs in space may differ"
        )
    return TuningProblem(
        title="Searching",
        space=candidates.model_space | candidates.fidelity,
        measure=Indices(len(data.folds)),
        evaluate=partial(_evaluate, data),
        start=candidates.model_starts(),
        earlier=settings.earlier,
        origin=store.origin,
        select=partial(_select, data, execution, store),
        budget=settings.budget,
    )


def _evaluate(data: TuningData, fold: int, params: Params) -> Evaluation:
    held = data.fit_fold(fold, params)
    scored = learn_scale(data, held)[1] if needs_scale(held) else held
    objective = data.objective(scored)
    default = data.default_score(scored, objective)
    if data.settings.min_slice_coverage:
        objective = SlicedObjective(data, scored, default)
    space = data.settings.candidates.space_of_score(objective.knobs(default))
    others = data.settings.candidates.starts_in(space)
    others += sobol_params(space, _SCORE_SETTINGS_PER_KNOB * len(space), data.settings.seed)
    size = min(objective.expected_size(with_params(default, knobs)) for knobs in [{}, *others])
    return Evaluation(size, artifact=pack({"held": held.to_state()}))


def _select(data: TuningData, execution: Execution, store: TuningStore, study: ProblemStudy) -> Selection:
    """Fit the best model on all tuning rows, and tune its score on the outputs that its trials stored."""
    best, candidates = study.best, data.settings.candidates
    known = _held_out_of(data, study, best.params)
    if data.settings.min_slice_coverage:  # One fold has too few rows of a slice to measure its coverage.
        held = fit_folds(data, best.params, known, execution, store)
    else:
        held = data.join(list(known.values()))
    model, _ = fit_final(data, best.params, execution, store)
    problem = score_problem_on(data, model, held)
    score_study = problem.open_study(None, data.settings.seed)
    execution.search(problem, score_study)
    selection = problem.select(score_study)
    return replace(
        selection,
        params=candidates.model_params(best.params) | selection.params,
        study=study,
        size=best.size,
        is_default_model=_is_default(candidates, best.params),
    )


def _is_default(candidates: Candidates, params: Params) -> bool:
    own = candidates.model.get_params()
    fidelity = {name: own.get(name) for name in candidates.fidelity}
    return candidates.model_params(params) == candidates.model_params(candidates.default_params() | fidelity)


def _held_out_of(data: TuningData, study: Study, params: Params) -> dict[int, HeldOut]:
    """The outputs on each fold at which these params were tried. If no trial stored any, one is fitted."""
    tried = {int(t.theta): t.number for t in study.trials if t.state == "done" and t.params == params}
    artifacts = {fold: state_of(study).artifact(number) for fold, number in sorted(tried.items())}
    states = {fold: state for fold, each in artifacts.items() if each and (state := unpack(each)["held"])}
    if states:
        return {fold: HeldOut.from_state(state) for fold, state in states.items()}
    data.fits.append("fold")
    fold = min(tried, default=0)
    return {fold: data.fit_fold(fold, params)}
