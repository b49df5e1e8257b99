"""What a search is given, and what it hands to the correction."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bqcp.conformal.scores import Score
from bqcp.models.learned_scale import LearnedScale
from bqcp.models.model import Model
from bqcp.models.protocols import Params
from bqcp.quadrature.measures import MeasureLike
from bqcp.search.space import Dimension
from bqcp.search.study import ProblemStudy, Study, state_of
from bqcp.tuning.objective import Objective
from bqcp.tuning.slice_finding import SliceRules


@dataclass(frozen=True, kw_only=True)
class Selection:
    """The fitted model and the score that a search chose. Nothing changes them afterwards."""

    model: Model
    scale: LearnedScale | None = None  # if the model has none of its own, and the score reads one
    score: Score
    params: Params
    thresholds: np.ndarray  # (P,) the searched threshold of each stratum of `objective`
    objective: Objective
    study: ProblemStudy
    size: float  # the study's estimate for these params
    default_score: Score
    is_default_model: bool = True
    slices: SliceRules
    raised_confidence: float | None = None  # at which to calibrate, so that the slices meet their floor
    slice_harm: tuple[float, float] | None = None  # the worst slice's coverage before and after, if it fell
    is_held_back: bool = False  # whether smaller sets were passed over for the sake of the worst slice


@dataclass(frozen=True, kw_only=True)
class SearchProblem:
    """Minimise over `space` the mean, over θ drawn from `measure`, of the size that `evaluate` returns."""

    title: str  # for the progress display
    space: dict[str, Dimension]
    measure: MeasureLike
    evaluate: Callable[[Any, Params], Any]  # as in `Study.optimize`; it may be sent to a worker process
    start: list[Params]  # tried first, beginning with the user's default
    budget: int
    earlier: Sequence[Study] = ()  # whose trials are reused
    origin: str | None = None  # the study is marked with it
    max_risk: float | np.ndarray | None = None
    constraint: str = "mean"
    fewest_trials: int = 1  # these run even when the time is up
    is_cheap: bool = False  # if so, evaluations are not worth sending to an executor

    def open_study(self, storage: str | os.PathLike | None, seed: int) -> ProblemStudy:
        study = Study(
            self.space,
            self.measure,
            max_risk=self.max_risk,
            constraint=self.constraint,
            start=[*self.start, *self.earlier],
            storage=storage,
            seed=seed,
        )
        state_of(study).origin = self.origin
        return state_of(study)


@dataclass(frozen=True, kw_only=True)
class TuningProblem(SearchProblem):
    """A search whose result goes to split conformal calibration."""

    select: Callable[[ProblemStudy], Selection]  # reads the finished study
