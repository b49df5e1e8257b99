"""The search, on a `Study` whose θ is a batch of rows. It steers the tests, and certifies nothing."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from bqcp.certifying.allocation import Allocation, later_horizon
from bqcp.certifying.calls import PipelineCalls
from bqcp.certifying.job import CertifyJob
from bqcp.quadrature.measures import Indices
from bqcp.search.state import StudyState
from bqcp.search.study import Study, state_of
from bqcp.search.trials import TrialRecord

# If the first test fails, nothing is certified. So the first trials look for a setting far inside the limits.
SAFE_SHARE_OF_LIMIT, _SAFE_SHARE_OF_TRIALS = 0.5, 0.35
_CERTIFIABLE_MARGIN = (
    2.5  # A test passes about three times in four this many standard errors below its limit.
)


def open_study(job: CertifyJob, allocation: Allocation, storage: Path | None) -> Study:
    return Study(
        {name: job.space.knobs[name] for name in job.space.names},
        Indices(allocation["batches"]),
        max_risk=job.max_risk,
        start=None if job.start is None else job.space.decode(job.start),
        storage=storage,
        seed=job.seed,
    )


def run_search(job: CertifyJob, allocation: Allocation, study: Study, calls: PipelineCalls) -> None:
    """Evaluate one batch at one setting at a time. A trial that an earlier run left pending comes first."""
    state = state_of(study)
    for number in range(allocation["trials"]):
        record = next(iter(state.store.records()[number:]), None)
        if record is None:
            problem = replace(state.problem, max_risk=_aim(job, allocation, study, calls, number))
            record = StudyState(problem, state.store).start_trial(owner=None)
        if record is None or (outputs := _trial_outputs(allocation, record, calls)) is None:
            break  # every setting was tried on every batch, or failed calls have used up the budget
        if record.state == "pending":
            study.tell(number, outputs[:, 0].mean(), job.as_risk(outputs[:, 1:].mean(axis=0)))
    calls.report(f"Searched in {len(study.trials)} trials")


def standard_errors(
    job: CertifyJob, allocation: Allocation, study: Study, calls: PipelineCalls
) -> np.ndarray:
    """(risks,) the standard error with which a test will measure a risk that is near its limit."""
    done = [record for record in state_of(study).store.records() if record.state == "done"]
    outputs = [_trial_outputs(allocation, record, calls) for record in done]
    losses = np.stack([batch[:, 1:] for batch in outputs if batch is not None])  # (trials, rows, risks)
    # Losses between 0 and 1 vary less than losses of just 0 and 1 with the same mean, by about this factor.
    means, rows = losses.mean(axis=1), losses.shape[1]
    dispersion = (losses.var(axis=1).sum(axis=0) + 1 / rows) / ((means * (1 - means)).sum(axis=0) + 1 / rows)
    horizon = later_horizon(job, allocation)
    # However steady a loss is, a test must allow for a rare loss of 1, and that costs about one row.
    return np.maximum(np.sqrt(dispersion * job.max_risk * (1 - job.max_risk) / horizon), 1 / horizon)


def _aim(
    job: CertifyJob, allocation: Allocation, study: Study, calls: PipelineCalls, number: int
) -> np.ndarray:
    """The limits under which to choose a trial. A risk just within `max_risk` could never be certified."""
    safe = SAFE_SHARE_OF_LIMIT * job.max_risk
    if number < _SAFE_SHARE_OF_TRIALS * allocation["trials"]:
        return np.asarray(safe)
    return np.maximum(
        job.max_risk - _CERTIFIABLE_MARGIN * standard_errors(job, allocation, study, calls), safe
    )


def _trial_outputs(allocation: Allocation, record: TrialRecord, calls: PipelineCalls) -> np.ndarray | None:
    start = int(record.node[0]) * allocation["batch_rows"]
    return calls.outputs(record.codes, start, start + allocation["batch_rows"])
