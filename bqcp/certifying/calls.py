"""The only place that calls the user's pipeline: within the budget, and once for each row and setting."""

import sys
from collections import defaultdict
from concurrent.futures import CancelledError, Executor, Future, as_completed
from typing import Self

import numpy as np
from tqdm.auto import tqdm

from bqcp.certifying.job import CertifyJob
from bqcp.certifying.store import CallStore, StoredCall
from bqcp.checks import to_numpy
from bqcp.limits import check_limit
from bqcp.search.run import SerialExecutor, count_workers
from bqcp.search.space import Codes


class PipelineCalls:
    """The pipeline's outputs for stretches of the shuffled rows. As a context, it shows progress.

    Attributes:
        spent: The rows that were ever given to the pipeline, those of failed calls included.
        risks: The number of losses for each row, or None before the first call.
    """

    def __init__(self, job: CertifyJob, store: CallStore, executor: Executor | None, progress: bool) -> None:
        self._job, self._store, self._executor, self._shows_progress = job, store, executor, progress
        self._finished: dict[Codes, list[tuple[int, np.ndarray]]] = defaultdict(list)
        self.spent = 0
        self.risks: int | None = job.max_risk.size if job.max_risk.ndim else None
        for call in store.calls():
            self.spent += call.stop - call.start
            self._keep(call)

    def __enter__(self) -> Self:
        disable = None if self._shows_progress else True  # With None, tqdm draws no bar in a file.
        self._bar = tqdm(
            desc="certify", total=self._job.budget, initial=self.spent, unit="row", disable=disable
        )
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def report(self, message: str) -> None:
        """Show one line of progress."""
        if self._shows_progress:
            tqdm.write(f"{message} ({self.spent:,} of {self._job.budget:,} calls spent)", file=sys.stderr)

    def outputs(self, codes: Codes, start: int, stop: int) -> np.ndarray | None:
        """(rows, 1 + risks) each row's size and losses, or None if the budget cannot pay for them."""
        is_missing = np.isnan(self._known(codes, start, stop)[:, 0])
        if self.spent + is_missing.sum() > self._job.budget:
            return None
        if is_missing.any():
            self._call(codes, self._stretches(start + np.flatnonzero(is_missing)))
        return self._known(codes, start, stop)

    def _known(self, codes: Codes, start: int, stop: int) -> np.ndarray:
        """The outputs that were paid for, with NaN for the others."""
        known = np.full((stop - start, 1 + (self.risks or 1)), np.nan)
        for first, outputs in self._finished[codes]:
            low, high = max(first, start), min(first + len(outputs), stop)
            if low < high:
                known[low - start : high - start] = outputs[low - first : high - first]
        return known

    def _stretches(self, positions: np.ndarray) -> list[tuple[int, int]]:
        """A share of the positions for each worker, cut again wherever they are not consecutive."""
        workers = 1 if self._executor is None else count_workers(self._executor)
        return [
            (int(run[0]), int(run[-1]) + 1)
            for share in np.array_split(positions, min(workers, len(positions)))
            for run in np.split(share, np.flatnonzero(np.diff(share) > 1) + 1)
        ]

    def _call(self, codes: Codes, stretches: list[tuple[int, int]]) -> None:
        """Store each result as it arrives. An error is raised only once the other calls have ended."""
        job, executor = self._job, self._executor or SerialExecutor()
        running: dict[Future, tuple[int, int, int]] = {}
        for start, stop in stretches:
            rows, number = job.take(start, stop), self._store.begin_call(codes, start, stop)
            self.spent += stop - start
            running[executor.submit(job.pipeline, rows, job.space.decode(codes))] = number, start, stop
        errors = []
        for future in as_completed(running):
            number, start, stop = running[future]
            self._bar.update(stop - start)
            try:
                outputs = self._result(future, codes, job.order[start:stop])
            except (RuntimeError, ValueError) as error:
                errors.append(error)
            else:
                self._store.finish_call(number, outputs)
                self._keep(StoredCall(codes, start, stop, outputs))
        if errors:
            raise errors[0]

    def _result(self, future: Future, codes: Codes, rows: np.ndarray) -> np.ndarray:
        where = f"with params {self._job.space.decode(codes)}"
        try:
            returned = future.result()
        except (Exception, CancelledError) as error:
            raise RuntimeError(
                f"the pipeline failed on {len(rows):,} rows {where}: {type(error).__name__}: {error}. "
                "These rows will be tried again, never skipped; give a row that cannot be done a loss of 1"
            ) from error
        try:
            return check_outputs(returned, rows, self.risks)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{where}, the pipeline returned a wrong value: {error}") from None

    def _keep(self, call: StoredCall) -> None:
        if call.outputs is not None:
            self._finished[call.codes].append((call.start, call.outputs))
            self.risks = call.outputs.shape[1] - 1


def check_outputs(returned: object, rows: np.ndarray, risks: int | None) -> np.ndarray:
    """What the pipeline returned for these positions in the user's rows, as (rows, 1 + risks) floats."""
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        length = f" of {len(returned)}" if isinstance(returned, tuple | list) else ""
        raise ValueError(f"expected a pair (size, loss), got {type(returned).__name__}{length}")
    size, loss = (to_numpy(part).astype(float) for part in returned)
    count = len(rows)
    if size.shape != (count,):
        raise ValueError(f"the size must have shape ({count},), one for each row, but has shape {size.shape}")
    losses = loss[:, None] if loss.ndim == 1 else loss
    if losses.ndim != 2 or not losses.size or losses.shape != (count, risks or losses.shape[1]):
        wanted = (
            f"({count},)" if risks == 1 else f"({count}, {risks})" if risks else f"({count},) or ({count}, k)"
        )
        raise ValueError(f"the loss must have shape {wanted}, but has shape {loss.shape}")
    check_limit("risks", losses.shape[1])
    if (bad := ~np.isfinite(size)).any():
        raise ValueError(f"the size must be finite, but is {size[bad][0]} for row {rows[bad][0]}")
    if (bad := ~((losses >= 0) & (losses <= 1))).any():
        raise ValueError(
            f"the loss must lie between 0 and 1, but is {losses[bad][0]} for row {rows[bad.any(axis=1)][0]}; "
            "give a row that has no result a loss of 1, and divide a larger loss and its max_risk by the "
            "largest value that it can take"
        )
    return np.column_stack([size, losses])
