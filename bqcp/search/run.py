"""The loop behind `Study.optimize`: keep every worker busy, and store each result as it arrives."""

import os
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, CancelledError, Executor, Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from time import monotonic, sleep
from typing import Any

from bqcp.search.state import StudyState
from bqcp.search.trials import Trial, TrialRecord, TrialResult, check_returned

# With no success, this many failures mean a fault in `evaluate`, not a bad corner of the space.
_FAILURES_BEFORE_GIVING_UP = 20
_POLL_SECONDS = 0.2
_ERROR_CHARACTERS = 2_000  # of an exception's message that are stored


def count_workers(executor: Executor) -> int:
    """`Executor` has no public size, so read the attributes of the standard pools and of Dask's."""
    if threads := getattr(executor, "_max_workers", None):
        return threads
    if client := getattr(executor, "_client", None):
        return max(1, sum(client.nthreads().values()))
    return os.cpu_count() or 1


class SerialExecutor(Executor):
    """Evaluates in the calling thread, so that Ctrl-C reaches `evaluate`."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future:
        future: Future = Future()
        try:
            future.set_result(function(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


@dataclass
class TrialLoop:
    """One run: a call of `Study.optimize`, with its arguments and the trials that it has in flight."""

    state: StudyState
    evaluate: Callable[[Any, dict[str, Any]], object]
    budget: int
    executor: Executor | None
    workers: int | None
    timeout: float
    callback: Callable[[Trial], object] | None
    _in_flight: dict[Future, TrialRecord] = field(default_factory=dict)
    _errors: list[BaseException] = field(default_factory=list)

    def run(self) -> None:
        """Start and collect trials until the budget or the time is spent."""
        store, deadline = self.state.store, monotonic() + self.timeout
        with store.database.transaction():
            owner = store.locks.enter()
        try:
            while self._step(owner, deadline):
                pass
        except BaseException:
            # Evaluations that have begun are paid for, so each is stored now or whenever it ends.
            for future, record in self._in_flight.items():
                future.add_done_callback(partial(self._store_late_result, record.number))
                future.cancel()
            raise
        finally:
            store.locks.leave(owner)
        self._stop_if_all_failed()

    def _step(self, owner: str, deadline: float) -> bool:
        """Start one trial or wait for one. Return False when nothing is left to start or to wait for."""
        self._collect()
        should_wait = False
        if monotonic() < deadline and self._has_free_worker():
            record, should_wait = self._next_trial(owner)
            if record is not None:
                trial = self.state.trial(record)
                executor = self.executor or SerialExecutor()
                self._in_flight[executor.submit(self.evaluate, trial.theta, trial.params)] = record
                return True
        if self._in_flight:
            wait(self._in_flight, timeout=_POLL_SECONDS, return_when=FIRST_COMPLETED)
        elif should_wait:
            sleep(_POLL_SECONDS)
        return bool(self._in_flight) or should_wait

    def _has_free_worker(self) -> bool:
        if not self._in_flight or self.executor is None:
            return not self._in_flight
        if any(record.crashes for record in self._in_flight.values()):
            return False
        return len(self._in_flight) < (self.workers or count_workers(self.executor))

    def _next_trial(self, owner: str) -> tuple[TrialRecord | None, bool]:
        """A trial that a dead run left, or else a new one. If there is none, also whether to wait."""
        store = self.state.store
        with store.database.transaction():
            records, living = store.records(), store.locks.living()
            finished = self.state.cost(record for record in records if record.state != "pending")
            running = self.state.cost(record for record in records if record.owner in living)
            if finished + running >= self.budget:
                return None, finished < self.budget
            for record in records:
                if record.owner and record.owner not in living:
                    # A trial that was in flight when a pool broke runs alone, to show whether it is to blame.
                    if record.crashes and self._in_flight:
                        return None, True
                    store.claim(record.number, owner)
                    return record, True
        started = self.state.start_trial(owner, self.budget)
        return started, any(record.owner for record in store.records())

    def _collect(self) -> None:
        """Store every result that has arrived, and only then call back, which may be slow or raise."""
        numbers = [self._store_result(future) for future in list(self._in_flight) if future.done()]
        if self.callback is not None:
            for number in numbers:
                self.callback(self.state.trial(self.state.store.records()[number]))
        if len(self._errors) >= _FAILURES_BEFORE_GIVING_UP:
            self._stop_if_all_failed()

    def _store_result(self, future: Future) -> int:
        number = self._in_flight[future].number
        error = CancelledError() if future.cancelled() else future.exception()
        if self.executor is not None and isinstance(error, BrokenExecutor | CancelledError):
            self._raise_broken_executor(error)
        if error is None:
            result = check_returned(future.result(), self.state.problem.max_risk)
        elif isinstance(error, Exception):
            text = f"{type(error).__name__}: {error}".encode(errors="backslashreplace").decode()
            result = TrialResult(error=text[:_ERROR_CHARACTERS])
        else:
            raise error
        try:
            self.state.finish_trial(number, result)
        except OSError as failure:
            failure.add_note(f"Trial {number} gave size {result.size} and risk {result.risk}; tell it later.")
            raise
        del self._in_flight[future]
        if result.error is not None:
            # Only the first traceback is kept: each holds on to all that its evaluation had in memory.
            self._errors.append(error if error and not self._errors else ValueError(result.error))
        return number

    def _store_late_result(self, number: int, future: Future) -> None:
        """Store a success. Any other trial stays pending, since what ended the run may have made it fail."""
        if _succeeded(future):
            with suppress(TypeError, ValueError):
                self.state.finish_trial(number, check_returned(future.result(), self.state.problem.max_risk))

    def _raise_broken_executor(self, error: BaseException) -> None:
        lost = [record for future, record in self._in_flight.items() if not _succeeded(future)]
        if isinstance(error, BrokenExecutor):
            for record in lost:
                if record.crashes:
                    self.state.finish_trial(record.number, TrialResult(error="its worker process died twice"))
                else:
                    self.state.store.count_crash(record.number)
        kind = type(error) if isinstance(error, BrokenExecutor) else BrokenExecutor
        raise kind(
            f"the executor broke with trials {[record.number for record in lost]} in flight. Finished trials "
            "are kept: call optimize again with a new executor to go on"
        ) from error

    def _stop_if_all_failed(self) -> None:
        records = self.state.store.records()
        failed = [record for record in records if record.state == "failed"]
        if failed and not any(record.state == "done" for record in records):
            first = failed[-len(self._errors)] if self._errors else failed[0]
            message = f"all {len(failed)} finished trials failed; trial {first.number} with: {first.error}"
            if self.state.path:
                message += ". Stored failures are not retried: fix the cause, then use new storage"
            raise RuntimeError(message) from next(iter(self._errors), None)


def _succeeded(future: Future) -> bool:
    return future.done() and not future.cancelled() and future.exception() is None
