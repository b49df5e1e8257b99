"""The search over a model's knobs. θ is a fold, and a trial is one fit, judged on that fold."""

from dataclasses import replace

from bqcp.models.protocols import Params
from bqcp.quadrature.measures import Indices
from bqcp.search.problem import Problem
from bqcp.search.space import sobol_params
from bqcp.search.study import ProblemStudy, solve
from bqcp.search.trials import Evaluation
from bqcp.storage.state import pack, unpack
from bqcp.tuning.correction import Selection
from bqcp.tuning.data import HeldOut, TuningData
from bqcp.tuning.scores import ScoreProblem, learn_scale, needs_scale, outputs_of_folds
from bqcp.tuning.settings import with_params, within
from bqcp.tuning.slices import SlicedObjective

# A model is judged under the best of a few settings of the score, which cost little beside its fit.
_SCORE_SETTINGS_PER_KNOB = 6


class FoldProblem(Problem):
    """Minimise the mean, over folds, of the size that a model's sets will have after calibration.

    Each trial solves for its own threshold, so there is no constraint.
    """

    def __init__(self, data: TuningData) -> None:
        settings, candidates = data.settings, data.settings.candidates
        default = within(candidates.model_space, candidates.model.get_params())
        start = [
            candidates.in_full(default | own) for own in [*candidates.starts_in(candidates.model_space), {}]
        ]
        space = candidates.model_space | candidates.fidelity
        super().__init__(space, Indices(len(data.folds)), start=[*start, *data.earlier], seed=settings.seed)
        self.data, self.budget, self.origin = data, settings.budget, data.store.origin

    def evaluate(self, theta: int, params: Params) -> Evaluation:
        data, candidates, held = self.data, self.data.settings.candidates, self.data.fit_fold(theta, params)
        scored = learn_scale(data, held)[1] if needs_scale(held) else held
        objective = data.objective(scored)
        default = objective.default_score(scored.score_name)
        if data.settings.floor:
            objective = SlicedObjective(objective, default)
        space = candidates.space_of_score(objective.knobs(default))
        others = candidates.starts_in(space)
        others += sobol_params(space, _SCORE_SETTINGS_PER_KNOB * len(space), self.seed)
        size = min(objective.expected_size(with_params(default, knobs)) for knobs in [{}, *others])
        return Evaluation(size, artifact=pack({"held": held.to_state()}))

    def select(self, study: ProblemStudy) -> Selection:
        """Fit the best model on all tuning rows, and tune its score on the outputs that its trials stored."""
        data, candidates, best = self.data, self.data.settings.candidates, study.best
        tried = {
            int(t.theta): t.number for t in study.trials if t.state == "done" and t.params == best.params
        }
        artifacts = {fold: study.artifact(number) for fold, number in sorted(tried.items())}
        states = {fold: unpack(artifact)["held"] for fold, artifact in artifacts.items() if artifact}
        known = {fold: HeldOut.from_state(state) for fold, state in states.items() if state}
        if data.settings.floor:  # One fold has too few rows of a slice to measure its coverage.
            held = outputs_of_folds(data, best.params, known)
        else:  # A trial that was reused has stored no outputs.
            held = data.join(list(known.values()) or [data.held_out(min(tried), best.params)])
        problem = ScoreProblem(data, data.final_model(best.params)[0], held)
        selection = problem.select(solve(problem, data.runner))
        return replace(
            selection,
            params=candidates.model_params(best.params) | selection.params,
            size=best.size,
            untuned=selection.untuned if candidates.is_default(best.params) else None,
        )
