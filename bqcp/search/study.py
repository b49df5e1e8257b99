"""`Study`: a constrained search over params, for a size and risks that are averages over θ."""

import math
import numbers
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from bqcp.checks import check_count, check_executor, check_option
from bqcp.limits import check_limit
from bqcp.quadrature.measures import AnyMeasure, as_measure, measure_identity
from bqcp.search.frame import trials_frame
from bqcp.search.problem import Problem
from bqcp.search.recommendation import plot_study, recommend
from bqcp.search.reuse import convert_trials
from bqcp.search.run import TrialLoop
from bqcp.search.space import Dimension, Space
from bqcp.search.state import StudyState
from bqcp.search.store import TrialStore
from bqcp.search.trials import Best, Trial, as_numbers, check_result

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Start = Mapping[str, Any] | Trial


class Study:
    """Minimise the mean over θ of a size, while keeping each risk within its limit.

    A trial evaluates one set of params at one θ. A study estimates; it gives no guarantee.

    Args:
        space: A dict from the name of each knob to its `Real`, `Integer` or `Choice`.
        measure: The distribution of θ: one of bqcp's measures, or a SciPy or torch distribution. Use
            `Indices(k)` for k folds or seeds, and `Indices(1)` for no θ.
        max_risk: One limit for every risk, or a list with a limit for each. Without it, risks are only
            recorded.
        constraint: `"mean"` limits each risk's mean over θ. `"worst"` limits its largest value over the
            draws, the box or the central 95% region of the measure.
        start: Params, or a list of them, to try first. The first is `best` until it is clearly beaten. An
            earlier study, or some of its trials, may be given too: their results are reused, not evaluated.
        storage: A SQLite file, from which the study resumes and which processes can share.
        seed: Fixes the sequence of trials.

    Example:
        >>> import bqcp
        >>> study = bqcp.Study({"x": bqcp.Real(0, 1)}, bqcp.Indices(3), max_risk=0.5)
        >>> def evaluate(fold, params):
        ...     return 1 + params["x"], 1 - params["x"] + 0.01 * (fold - 1)
        >>> round(study.optimize(evaluate, budget=12).best.params["x"], 1)
        0.5
    """

    def __init__(
        self,
        space: Mapping[str, Dimension],
        measure: AnyMeasure,
        *,
        max_risk: ArrayLike | None = None,
        constraint: str = "mean",
        start: "Start | Study | Sequence[Start | Study] | None" = None,
        storage: str | os.PathLike | None = None,
        seed: int = 0,
    ) -> None:
        knobs = Space(space)
        limits = None if max_risk is None else as_numbers("max_risk", max_risk)
        if limits is not None and not np.isfinite(limits).all():
            raise ValueError(f"max_risk must be finite, got {limits}")
        check_option("constraint", constraint, ("mean", "worst"))
        given: list = [] if start is None else list(start) if isinstance(start, list | tuple) else [start]
        given = [part for item in given for part in (item.trials if isinstance(item, Study) else [item])]
        starts = list(
            dict.fromkeys(knobs.encode(item, "start") for item in given if not isinstance(item, Trial))
        )
        check_limit("trials", len(starts))
        seed = check_count("seed", seed, 0)
        problem = Problem(knobs, as_measure(measure), limits, constraint == "worst", starts, seed)
        earlier = convert_trials(problem, [item for item in given if isinstance(item, Trial)])
        store = TrialStore(storage, problem.identity() | {"measure": measure_identity(measure)})
        store.records()  # This reports a damaged file now, not after an evaluation.
        self._state = StudyState(problem, store)
        self._state.adopt(earlier)

    def ask(self) -> Trial:
        """Choose the next trial, for you to evaluate and `tell`.

        Any number of trials may be pending, and later ones allow for them.

        Returns:
            A pending trial, with its `theta` and `params`.

        Raises:
            ValueError: If every (θ, params) pair has been tried.

        Example:
            >>> import bqcp
            >>> study = bqcp.Study({"x": bqcp.Real(0, 1)}, bqcp.Indices(3), start={"x": 0.5})
            >>> study.ask().params
            {'x': 0.5}
        """
        record = self._state.start_trial(owner=None)
        if record is None:
            raise ValueError("there is nothing left to ask: every (theta, params) pair has been tried")
        return self._state.trial(record)

    def tell(self, trial: Trial | int, size: ArrayLike, risk: ArrayLike | None = None) -> None:
        """Record the result of a trial. Telling the same result again is harmless.

        Args:
            trial: A trial from `ask`, or its number.
            size: The size at the trial's θ and params. NaN or infinity records a failure.
            risk: The risk, or a list of risks. It is needed if the study has a `max_risk`.

        Example:
            >>> import bqcp
            >>> study = bqcp.Study({"x": bqcp.Real(0, 1)}, bqcp.Indices(3))
            >>> study.tell(study.ask(), 2.5)
            >>> study.trials[0].state
            'done'
        """
        state = self._state
        number = check_count("trial", trial.number if isinstance(trial, Trial) else trial, 0)
        result = check_result(size, risk, state.problem.max_risk)
        with state.store.database.transaction():
            records = state.store.records()
            if number >= len(records):
                raise ValueError(f"there is no trial {number}: this study has {len(records)} trials")
            known = records[number]
            if isinstance(trial, Trial) and not _is_same_point(trial, state.trial(known)):
                raise ValueError(f"this trial {number} was asked of another study")
            if known.state != "pending" and (known.size, known.risk) != (result.size, result.risk):
                raise ValueError(
                    f"trial {number} is already {known.state}, with size {known.size} and risk {known.risk}"
                )
            state.finish_trial(number, result)

    def optimize(
        self,
        evaluate: Callable[[Any, dict[str, Any]], object],
        budget: int,
        *,
        executor: Executor | None = None,
        timeout: float | None = None,
        workers: int | None = None,
        callback: Callable[[Trial], object] | None = None,
    ) -> "Study":
        """Run trials until `budget` of them are finished.

        An evaluation that raises, or gives NaN or infinity, is recorded as failed and the search goes on.
        Ctrl-C ends the search with a warning and keeps every finished trial.

        Args:
            evaluate: `evaluate(theta, params)` returns the size, or `(size, risk)`; `risk` may be a list.
            budget: The number of finished trials to reach. Stored, reused and failed ones count.
            executor: A `concurrent.futures.Executor` on which to evaluate several trials at once.
            timeout: The seconds after which no trial starts. Those that are running finish.
            workers: The number of trials in flight. The default is the executor's size.
            callback: A function that is called with each finished trial.

        Returns:
            The study itself.

        Raises:
            RuntimeError: If every trial has failed.

        Example:
            >>> import bqcp
            >>> study = bqcp.Study({"n": bqcp.Integer(1, 4)}, bqcp.Indices(1))
            >>> study.optimize(lambda _, params: abs(params["n"] - 3), budget=4).best.params
            {'n': 3}
        """
        check_limit("trials", check_count("budget", budget, 0))
        if not callable(evaluate):
            raise TypeError(f"evaluate must be a function, got {evaluate!r}")
        if callback is not None and not callable(callback):
            raise TypeError(f"callback must be a function, got {callback!r}")
        check_executor(executor)
        if workers is not None and check_count("workers", workers) > 1 and executor is None:
            raise ValueError(f"workers={workers} needs an executor")
        if timeout is not None and not isinstance(timeout, numbers.Real):
            raise TypeError(f"timeout must be a number of seconds, got {timeout!r}")
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout must be at least 0 seconds, got {timeout}")
        seconds = math.inf if timeout is None else timeout
        if 0 < budget <= self._state.reused:
            warnings.warn(
                f"budget={budget} starts no trial, since it counts the {self._state.reused:g} reused ones",
                stacklevel=2,
            )
        self._state.interrupted = False
        try:
            TrialLoop(self._state, evaluate, budget, executor, workers, seconds, callback).run()
        except KeyboardInterrupt:
            self._state.interrupted = True
            warnings.warn("interrupted: finished trials are kept, and optimize can go on", stacklevel=2)
        return self

    @property
    def trials(self) -> list[Trial]:
        """Every trial in the order in which it started, pending and failed ones included."""
        return [self._state.trial(record) for record in self._state.store.records()]

    @property
    def best(self) -> Best:
        """The tried params with the smallest posterior mean size, among those that meet the constraints.

        If none meets them, it is the nearest, with `feasible` false and a warning.
        """
        best = recommend(self._state.surrogate())
        if not best.feasible:
            warnings.warn(
                f"no params tried so far meet max_risk={np.asarray(self._state.problem.max_risk).tolist()}; "
                f"the nearest has risk {np.asarray(best.risk).round(4).tolist()}, and best.feasible is False",
                stacklevel=2,
            )
        return best

    def to_frame(self) -> "pd.DataFrame":
        """Put the trials in a table.

        Returns:
            A pandas DataFrame with a row for each trial, indexed by its number. The columns are `state`,
            `size`, `risk`, `param_<name>` for each knob, `theta` and `error`. Several risks, or a θ of
            several coordinates, get a numbered column each. A knob without a value is missing.

        Example:
            >>> import bqcp
            >>> study = bqcp.Study({"n": bqcp.Integer(1, 4)}, bqcp.Indices(1), start={"n": 2})
            >>> study.optimize(lambda _, params: params["n"] / 4, budget=1).to_frame()[["size", "param_n"]]
                    size  param_n
            number
            0        0.5        2
        """
        return trials_frame(self.trials, self._state.problem.space)

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """Draw the size of each trial and the search's progress.

        Args:
            ax: The axes to draw on. Without them, a study with constraints also gets a panel of risks.

        Returns:
            The Matplotlib figure.

        Example:
            >>> import bqcp
            >>> study = bqcp.Study({"x": bqcp.Real(0, 1)}, bqcp.Indices(3))
            >>> figure = study.optimize(lambda fold, params: 1 + params["x"], budget=4).plot()
            >>> figure.axes[0].get_ylabel()
            'size'
        """
        return plot_study(self._state.surrogate(), ax)

    def __repr__(self) -> str:
        return f"Study({list(self._state.problem.space.knobs)}, {len(self._state.store.records())} trials)"


def state_of(study: Study) -> StudyState:
    """The internal interface of a study, for the layers above. It is not promised to users."""
    return study._state


def _is_same_point(given: Trial, stored: Trial) -> bool:
    """Only θ and real numbers are compared: a user may have added to the params, or fitted an option."""
    return np.array_equal(given.theta, stored.theta) and all(
        given.params.get(name, value) == value
        for name, value in stored.params.items()
        if type(value) is float
    )
