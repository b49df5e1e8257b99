"""A constrained search over params, for a size and risks that are averages over θ."""

import math
import numbers
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import numpy as np

from bqcp.checks import check_count, check_option
from bqcp.limits import check_limit
from bqcp.quadrature.measures import Measure, check_measure
from bqcp.search.belief import Belief, Prediction
from bqcp.search.plots import plot_study
from bqcp.search.problem import Problem
from bqcp.search.proposal import propose
from bqcp.search.run import Run
from bqcp.search.space import Dimension, Space
from bqcp.search.store import Store
from bqcp.search.trials import Best, Outcome, Record, Trial, as_numbers, check_outcome


class Study:
    """Minimise the mean over θ ~ `measure` of a size, keeping each risk at most `max_risk`.

    `constraint="mean"` bounds the mean risk over θ, and `"worst"` its largest value over the draws or the
    central 95% region. `start`, a dict of params or a list of them, is tried first, and its first entry is
    `best` unless beaten. With `storage`, a SQLite file, the study resumes and processes can share it.
    """

    def __init__(
        self,
        space: Mapping[str, Dimension],
        measure: Measure,
        *,
        max_risk: Any = None,
        constraint: str = "mean",
        start: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        storage: str | os.PathLike | None = None,
        seed: int = 0,
    ) -> None:
        knobs = Space(space)
        check_measure(measure)
        self._max_risk = None if max_risk is None else as_numbers("max_risk", max_risk)
        if self._max_risk is not None and not np.isfinite(self._max_risk).all():
            raise ValueError(f"max_risk must be finite, got {max_risk}")
        worst = check_option("constraint", constraint, ("mean", "worst")) == "worst"
        given: Sequence[Any] = [] if start is None else start if isinstance(start, list | tuple) else [start]
        check_limit("trials", len(given))
        starts = list(dict.fromkeys(knobs.encode(params, "start") for params in given))
        self._problem = Problem(knobs, measure, self._max_risk, worst, starts, check_count("seed", seed, 0))
        identity = {
            "space": knobs.identity(),
            "measure": measure._identity(),
            "max_risk": None if self._max_risk is None else self._max_risk.tolist(),
            "constraint": constraint,
            "start": [list(map(str, codes)) for codes in starts],
            "seed": self._problem.seed,
        }
        self._store = Store(storage, identity)
        self._store.records()  # Damage is reported now, not after an evaluation.
        self._interrupted = False
        self._cache: tuple[int, Belief] | None = None

    def ask(self) -> Trial:
        """The next trial to evaluate. It is pending, and later trials keep away from it, until it is told."""
        with self._store.database.transaction():
            record = self._begin(self._store.records(), None)
        if record is None:
            raise ValueError("there is nothing left to ask: every (theta, params) pair has been tried")
        return self._trial(record)

    def tell(self, trial: Trial | int, size: Any, risk: Any = None) -> None:
        """Record a result. NaN or infinity records a failure. Telling the same result again is harmless."""
        number = check_count("trial", trial.number if isinstance(trial, Trial) else trial, 0)
        outcome = check_outcome(size, risk, self._max_risk)
        with self._store.database.transaction():
            records = self._store.records()
            if number >= len(records):
                raise ValueError(f"there is no trial {number}: this study has {len(records)} trials")
            known = records[number]
            if isinstance(trial, Trial) and not self._is_own(trial, known):
                raise ValueError(f"this trial {number} was asked of another study")
            if known.state != "pending" and (known.size, known.risk) != (outcome.size, outcome.risk):
                raise ValueError(
                    f"trial {number} is already {known.state}, with size {known.size} and risk {known.risk}"
                )
            self._finish(number, outcome)

    def optimize(
        self,
        evaluate: Callable[[Any, dict[str, Any]], Any],
        budget: int,
        *,
        executor: Executor | None = None,
        timeout: float | None = None,
        workers: int | None = None,
        callback: Callable[[Trial], Any] | None = None,
    ) -> "Study":
        """Call `evaluate(theta, params) -> size or (size, risk)` until `budget` trials are finished.

        Stored trials count. After `timeout` seconds no trial starts. With an `executor`, `workers` trials
        are in flight at once; the default is the executor's size. `callback` gets each finished trial.
        """
        check_limit("trials", check_count("budget", budget, 0))
        for name, function in {"evaluate": evaluate, "callback": callback or print}.items():
            if not callable(function):
                raise TypeError(f"{name} must be a function, got {function!r}")
        if executor is not None and not isinstance(executor, Executor):
            raise TypeError(
                f"executor must be a concurrent.futures.Executor, got {executor!r}; "
                "for Dask, pass client.get_executor(pure=False)"
            )
        if workers is not None and check_count("workers", workers) > 1 and executor is None:
            raise ValueError(f"workers={workers} needs an executor")
        if timeout is not None and not isinstance(timeout, numbers.Real):
            raise TypeError(f"timeout must be a number of seconds, got {timeout!r}")
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout must be at least 0 seconds, got {timeout}")
        seconds = math.inf if timeout is None else timeout
        self._interrupted = False
        try:
            Run(self, evaluate, budget, executor, workers, seconds, callback).execute()
        except KeyboardInterrupt:
            self._interrupted = True
            warnings.warn("interrupted: finished trials are kept, and optimize can go on", stacklevel=2)
        return self

    @property
    def trials(self) -> list[Trial]:
        return [self._trial(record) for record in self._store.records()]

    @property
    def best(self) -> Best:
        """The tried params with the smallest posterior mean size among those that meet the constraints."""
        best = self._belief().best()
        if not best.feasible:
            warnings.warn(
                f"no params tried so far meet max_risk={np.asarray(self._max_risk).tolist()}; "
                f"the nearest has risk {np.asarray(best.risk).round(4).tolist()}, and best.feasible is False",
                stacklevel=2,
            )
        return best

    def plot(self, ax: Any = None) -> Any:
        """The size of each trial and the search's progress; with constraints and no `ax`, also the risks."""
        return plot_study(self._belief(), ax)

    def __repr__(self) -> str:
        return f"Study({list(self._problem.space.knobs)}, {len(self._store.records())} trials)"

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_cache": None}

    @property
    def _path(self) -> Path | None:
        return self._store.database.path

    def _snapshot(self) -> bytes:
        return self._store.database.snapshot()

    def _artifact(self, number: int) -> bytes | None:
        return self._store.artifact(number)

    def _predict(self, params: Sequence[Mapping[str, Any]]) -> Prediction:
        return self._belief().predict([self._problem.space.encode(point) for point in params])

    def _belief(self) -> Belief:
        with self._store.database.transaction():
            records, fit = self._store.records(), self._store.last_fit()
        if not any(record.state == "done" for record in records):
            causes = [f"; trial {record.number} failed: {record.error}" for record in records if record.error]
            raise ValueError(f"no trial has succeeded yet{''.join(causes[:1])}")
        changes = sum(1 + (record.state != "pending") for record in records)
        if self._cache is None or self._cache[0] != changes:
            self._cache = changes, Belief(self._problem, records, fit, final=True)
        return self._cache[1]

    def _begin(self, records: list[Record], owner: str | None) -> Record | None:
        """Choose and store the next trial, inside the transaction that read `records`."""
        check_limit("trials", len(records) + 1)
        proposal = propose(self._problem, records, self._store.last_fit())
        if proposal is None:
            return None
        return self._store.add(len(records), proposal.codes, proposal.node, owner, proposal.fit)

    def _finish(self, number: int, outcome: Outcome) -> None:
        with self._store.database.transaction():
            if self._max_risk is not None and outcome.error is None:
                earlier = next((record for record in self._store.records() if record.state == "done"), None)
                count = np.asarray(outcome.risk).size
                if earlier is not None and np.size(earlier.risk) != count:
                    raise ValueError(
                        f"expected {np.size(earlier.risk)} risks, as in trial {earlier.number}, got {count}"
                    )
            self._store.finish(number, outcome)

    def _is_own(self, trial: Trial, record: Record) -> bool:
        """Only numbers are compared: a user may have added to the params, or fitted an option."""
        own = self._trial(record)
        return np.array_equal(trial.theta, own.theta) and all(
            trial.params.get(name, value) == value
            for name, value in own.params.items()
            if type(value) is float
        )

    def _trial(self, record: Record) -> Trial:
        return Trial(
            record.number,
            self._problem.space.decode(record.codes),
            self._problem.theta(record.node),
            record.size,
            np.array(record.risk) if isinstance(record.risk, list) else record.risk,
            record.state,
            record.error,
        )
