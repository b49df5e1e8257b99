"""The options of one call of `tune`, checked once. Whatever has a value for each row is in `rows.py`."""

import numbers
import os
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass

import numpy as np

from bqcp.checks import check_count, check_executor, check_option, check_probability
from bqcp.conformal.guarantee import Guarantee
from bqcp.conformal.tasks import Task
from bqcp.limits import check_limit
from bqcp.models.protocols import Bayesian, implements
from bqcp.search.study import Study
from bqcp.search.trials import Trial
from bqcp.tuning.candidates import Candidates
from bqcp.tuning.cross_validation import CheckedCV
from bqcp.tuning.fit_params import FitParams


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`tune` documents the fields. Creating one refuses, before any fit, what would fail after it."""

    candidates: Candidates
    fit_params: FitParams
    cv: CheckedCV
    earlier: list[Study]  # whose trials are reused

    guarantee: Guarantee
    by: str | None  # "group" or "class"
    pooled: bool
    calibration_size: float | int | None
    min_slice_coverage: float | None
    keeps_worst_slice: bool  # whether the floor is the untuned coverage of the worst slice

    risk: str
    constraint: str
    correction: str

    budget: int
    timeout: float | None
    storage: str | os.PathLike | None
    executor: Executor | None
    progress: bool
    callback: Callable[[Trial], object] | None

    def __post_init__(self) -> None:
        self._check_execution()
        self._check_calibration()
        self._check_search()
        self._check_slice_floor()

    def __getstate__(self) -> dict[str, object]:
        """A worker process is sent the settings without what it has no use for and may not be pickled."""
        return vars(self) | {"executor": None, "callback": None, "earlier": []}

    @property
    def task(self) -> Task:
        return self.candidates.model.task

    @property
    def seed(self) -> int:
        return self.guarantee.seed

    @property
    def per_class(self) -> bool:
        return self.by == "class"

    def _check_execution(self) -> None:
        check_limit("trials", check_count("budget", self.budget))
        if self.timeout is not None and not (isinstance(self.timeout, numbers.Real) and self.timeout >= 0):
            raise ValueError(f"timeout must be a number of seconds, at least 0, got {self.timeout!r}")
        check_executor(self.executor)
        if self.callback is not None and not callable(self.callback):
            raise TypeError(f"callback must be a function of a trial, got {self.callback!r}")

    def _check_calibration(self) -> None:
        check_option("correction", self.correction, ("exact", "widen"))
        if not isinstance(self.pooled, bool | np.bool_):
            raise TypeError(f"pooled must be True or False, got {self.pooled!r}")
        if self.per_class and not self.task.is_single:
            raise ValueError(
                "tune cannot aim at each label's recall: tune with loss='false_negative_rate', or call "
                "conformalize(X, y, by='class') on other rows"
            )
        if self.pooled and self.by is None:
            raise ValueError("pooled=True shifts the thresholds of groups or classes, so it needs by")

    def _check_slice_floor(self) -> None:
        if self.min_slice_coverage is None and not self.keeps_worst_slice:
            return
        if self.min_slice_coverage is not None:
            vars(self)["min_slice_coverage"] = check_probability(
                "min_slice_coverage", self.min_slice_coverage
            )
        if self.risk != "data":
            raise ValueError("min_slice_coverage is measured on held-out targets, so it needs risk='data'")

    def _check_search(self) -> None:
        if self.earlier and not self.candidates.model_space:
            raise ValueError("a study in start saves trials of a model's knobs, but space has no such knob")
        check_option("constraint", self.constraint, ("mean", "worst"))
        if check_option("risk", self.risk, ("data", "posterior")) == "data":
            return
        model = self.candidates.build({})
        if not implements(model.estimator, Bayesian):
            able = "'bayes', 'gp' or 'mixture'" if self.task.is_real else "or 'bayes'"
            raise ValueError(
                f"for {self.task.name}, risk='posterior' needs a PyroPosterior, a Posterior, {able}: "
                f"{model.name!r} has no posterior to simulate these targets from; use risk='data'"
            )
        if self.candidates.model_space:
            raise ValueError(
                f"space has {next(iter(self.candidates.model_space))!r}, but under its own posterior every "
                "model looks right; tune a model's knobs with risk='data'"
            )


def slice_floor(floor: float | str | None) -> float | None:
    """The `min_slice_coverage` argument of `tune`, if it is a number."""
    if isinstance(floor, str) and floor != "untuned":
        raise ValueError(f"min_slice_coverage must be a share, such as 0.85, or 'untuned'; got {floor!r}")
    return None if isinstance(floor, str) else floor
