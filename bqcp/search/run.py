"""The loop behind `Study.optimize`: keep every worker busy, and store each result as it arrives."""

import os
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, CancelledError, Executor, Future, wait
from dataclasses import dataclass, field
from time import monotonic, sleep
from typing import TYPE_CHECKING, Any

from bqcp.search.trials import Outcome, Record, Trial, check_returned

if TYPE_CHECKING:
    from bqcp.search.study import Study

# With no success, this many failures mean a fault in `evaluate`, not a bad corner of the space.
FAILURES_BEFORE_GIVING_UP = 20
_POLL_SECONDS = 0.2


def count_workers(executor: Executor) -> int:
    """`Executor` has no public size. These are the attributes of the standard pools and of Dask's."""
    if hasattr(executor, "_max_workers"):
        return executor._max_workers
    if hasattr(executor, "_client"):
        return max(1, sum(executor._client.nthreads().values()))
    return os.cpu_count() or 1


class _InPlace(Executor):
    """Evaluates in the calling thread, so that Ctrl-C reaches `evaluate`."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future:
        future: Future = Future()
        try:
            future.set_result(function(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


@dataclass
class Run:
    study: "Study"
    evaluate: Callable[..., Any]
    budget: int
    executor: Executor | None
    workers: int | None
    timeout: float
    callback: Callable[[Trial], Any] | None
    flying: dict[Future, Record] = field(default_factory=dict)
    errors: list[BaseException] = field(default_factory=list)

    def execute(self) -> None:
        store, deadline = self.study._store, monotonic() + self.timeout
        with store.database.transaction():
            owner = store.presence.enter()
        try:
            while self._step(owner, deadline):
                pass
        except BaseException:
            self._salvage()
            raise
        finally:
            store.presence.leave(owner)
        self._stop_if_all_failed()

    def _step(self, owner: str, deadline: float) -> bool:
        """Start one trial or wait for one. False when nothing is left to start or to wait for."""
        self._collect()
        others_busy = False
        if monotonic() < deadline and self._has_room():
            record, others_busy = self._next(owner)
            if record is not None:
                self._submit(record)
                return True
        if self.flying:
            wait(self.flying, timeout=_POLL_SECONDS, return_when=FIRST_COMPLETED)
        elif others_busy:
            sleep(_POLL_SECONDS)
        return bool(self.flying) or others_busy

    def _has_room(self) -> bool:
        if not self.flying or self.executor is None:
            return not self.flying
        if any(record.crashes for record in self.flying.values()):
            return False
        return len(self.flying) < (self.workers or count_workers(self.executor))

    def _next(self, owner: str) -> tuple[Record | None, bool]:
        """A trial that a dead run left, else a new one. Also whether living runs have trials in flight."""
        store = self.study._store
        with store.database.transaction():
            records, living = store.records(), store.presence.living()
            running = [record for record in records if record.state == "pending" and record.owner]
            finished = sum(record.state != "pending" for record in records)
            alive = sum(record.owner in living for record in running)
            if finished + alive >= self.budget:
                return None, finished < self.budget
            for record in running:
                if record.owner not in living:
                    # A trial that was in flight when a pool broke runs alone, to show whether it is to blame.
                    if record.crashes and self.flying:
                        return None, True
                    store.claim(record.number, owner)
                    return record, True
            return self.study._begin(records, owner), alive > 0

    def _submit(self, record: Record) -> None:
        trial = self.study._trial(record)
        future = (self.executor or _InPlace()).submit(self.evaluate, trial.theta, trial.params)
        self.flying[future] = record

    def _collect(self) -> None:
        for future in [future for future in self.flying if future.done()]:
            error = CancelledError() if future.cancelled() else future.exception()
            if self.executor is not None and isinstance(error, BrokenExecutor | CancelledError):
                self._executor_broke(error)
            number = self._record(future)
            if self.callback is not None:
                self.callback(self.study._trial(self.study._store.records()[number]))
            if len(self.errors) >= FAILURES_BEFORE_GIVING_UP:
                self._stop_if_all_failed()

    def _record(self, future: Future) -> int:
        number, error = self.flying[future].number, future.exception()
        if error is None:
            outcome = check_returned(future.result(), self.study._max_risk)
        elif isinstance(error, Exception):
            text = f"{type(error).__name__}: {error}"
            outcome = Outcome(error=text.encode(errors="backslashreplace").decode()[:2000])
        else:
            raise error
        self.study._finish(number, outcome)
        del self.flying[future]
        if outcome.error is not None:
            # Only the first traceback is kept: each holds on to all that its evaluation had in memory.
            self.errors.append(error if error and not self.errors else ValueError(outcome.error))
        return number

    def _executor_broke(self, error: BaseException) -> None:
        lost = [record for future, record in self.flying.items() if not _succeeded(future)]
        if isinstance(error, BrokenExecutor):
            for record in lost:
                if record.crashes:
                    self.study._finish(record.number, Outcome(error="its worker process died twice"))
                else:
                    self.study._store.count_crash(record.number)
        kind = type(error) if isinstance(error, BrokenExecutor) else BrokenExecutor
        raise kind(
            f"the executor broke with trials {[record.number for record in lost]} in flight. Finished trials "
            "are kept: call optimize again with a new executor to go on"
        ) from error

    def _salvage(self) -> None:
        """Keep the results that have arrived. The other trials stay pending, for the next run."""
        for future in [future for future in self.flying if not future.cancel() and _succeeded(future)]:
            try:
                self._record(future)
            except (TypeError, ValueError):
                continue

    def _stop_if_all_failed(self) -> None:
        records = self.study._store.records()
        failed = [record for record in records if record.state == "failed"]
        if failed and not any(record.state == "done" for record in records):
            first = failed[-len(self.errors)] if self.errors else failed[0]
            message = f"all {len(failed)} finished trials failed; trial {first.number} with: {first.error}"
            if self.study._path:
                message += ". Stored failures are not retried: fix the cause, then use new storage"
            raise RuntimeError(message) from next(iter(self.errors), None)


def _succeeded(future: Future) -> bool:
    return future.done() and not future.cancelled() and future.exception() is None
