"""How one call of `tune` runs: its budget, clock, workers and progress bar."""

import math
import numbers
from collections.abc import Callable
from concurrent.futures import Executor
from time import monotonic
from typing import Any

from tqdm.auto import tqdm

from bqcp.checks import check_count
from bqcp.limits import check_limit
from bqcp.search.study import Study


class Runner:
    def __init__(self, budget: int, timeout: float | None, executor: Executor | None, progress: bool) -> None:
        self.budget = check_count("budget", budget)
        check_limit("trials", self.budget)
        if timeout is not None and not (isinstance(timeout, numbers.Real) and timeout >= 0):
            raise ValueError(f"timeout must be a number of seconds, at least 0, got {timeout!r}")
        if executor is not None and not isinstance(executor, Executor):
            raise TypeError(
                f"executor must be a concurrent.futures.Executor, got {executor!r}; "
                "for Dask, pass client.get_executor(pure=False)"
            )
        self.executor, self._progress = executor, progress
        self._deadline = monotonic() + (math.inf if timeout is None else timeout)

    @property
    def seconds_left(self) -> float:
        return max(self._deadline - monotonic(), 0)

    def stop(self) -> None:
        """After Ctrl-C, which may have killed the executor's workers too."""
        self._deadline, self.executor = -math.inf, None

    def bar(self, name: str, total: int, done: int = 0) -> tqdm:
        return tqdm(desc=name, total=total, initial=done, disable=not self._progress)

    def optimize(
        self,
        name: str,
        study: Study,
        evaluate: Callable[..., Any],
        budget: int,
        *,
        local: bool = False,
        least: int = 1,
    ) -> None:
        """Run a study until its budget or the time is spent, but for `least` trials and one success."""
        executor = None if local else self.executor

        def count(*states: str) -> int:
            return sum(trial.state in states for trial in study.trials)

        with self.bar(name, budget, min(count("done", "failed"), budget)) as bar:
            study.optimize(
                evaluate,
                budget,
                executor=executor,
                timeout=self.seconds_left,
                callback=lambda _: bar.update(),
            )
            if study._interrupted:
                self.stop()
                if not count("done"):
                    raise KeyboardInterrupt
            elif not count("done") or count("done", "failed") < least:
                study.optimize(evaluate, least, executor=executor, callback=lambda _: bar.update())
            bar.total = bar.n  # a finite space or the clock may have ended it early
