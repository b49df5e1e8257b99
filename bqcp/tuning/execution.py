"""How one call of `tune` runs: its clock, its workers and its progress display."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from time import monotonic

from tqdm.auto import tqdm

from bqcp.search.study import Study, state_of
from bqcp.search.trials import Trial
from bqcp.tuning.problem import SearchProblem
from bqcp.tuning.settings import Settings


class Execution:
    """The clock starts when this is created."""

    def __init__(self, settings: Settings) -> None:
        self.executor, self._shows_progress = settings.executor, settings.progress
        self._deadline = monotonic() + (math.inf if settings.timeout is None else settings.timeout)

    @property
    def seconds_left(self) -> float:
        return max(self._deadline - monotonic(), 0)

    def stop(self) -> None:
        """Start no optional work after Ctrl-C, and none on the executor, whose workers it may have killed."""
        self._deadline, self.executor = -math.inf, None

    def search(
        self, problem: SearchProblem, study: Study, callback: Callable[[Trial], object] | None = None
    ) -> None:
        """Run trials until the problem's budget or the time is spent, or the callback ends the search."""
        executor = None if problem.is_cheap else self.executor
        state, space = state_of(study), state_of(study).problem.space

        def cost(*states: str) -> float:
            return state.cost(record for record in state.store.records() if record.state in states)

        with self.progress(problem.title, problem.budget, cost("done", "failed")) as advance:

            def run(budget: int, timeout: float | None, may_stop: bool) -> None:
                def on_trial(trial: Trial) -> None:
                    advance(space.cost(space.encode(trial.params)))
                    if callback is not None:
                        with nullcontext() if may_stop else suppress(StopIteration):
                            callback(trial)

                with suppress(StopIteration):
                    study.optimize(
                        problem.evaluate, budget, executor=executor, timeout=timeout, callback=on_trial
                    )

            run(problem.budget, self.seconds_left, may_stop=True)
            if state.interrupted:
                self.stop()
                if not cost("done"):
                    raise KeyboardInterrupt
            elif not cost("done") or cost("done", "failed") < problem.fewest_trials:
                run(problem.fewest_trials, None, may_stop=False)

    @contextmanager
    def progress(self, title: str, total: int, done: float = 0) -> Iterator[Callable[[float], None]]:
        """Yield a function to call with each step's cost. A terminal gets a bar, and a file one line."""
        done, started = min(done, total), monotonic()
        # With `disable=None`, tqdm draws nothing in a file.
        with tqdm(
            desc=title, total=total, initial=int(done), disable=None if self._shows_progress else True
        ) as bar:

            def advance(cost: float) -> None:
                nonlocal done
                done += cost
                bar.update(int(done) - bar.n)

            is_logged = self._shows_progress and bar.disable
            yield advance
            bar.total = int(done)  # a finite space or the clock may have ended the work early
        if is_logged:
            print(f"{title}: {done:.4g} done in {monotonic() - started:.1f} s", file=sys.stderr)
