"""Divide the rows and the calls between the search and the tests, before any row is seen."""

import math
from typing import TypedDict

import numpy as np

from bqcp.certifying.job import CertifyJob
from bqcp.conformal.betting import NEVER, BettingTest

SEARCH_SHARE_OF_CALLS, SEARCH_SHARE_OF_ROWS = 1 / 2, 1 / 3  # at most
_TRIALS_PER_KNOB, _MOST_TRIALS, _FEWEST_TRIALS = 10, 100, 8
_TRIALS_PER_BATCH = 4  # Settings that share a batch can be compared without the noise between batches.
_LOSSES_PER_BATCH = 2  # A batch should expect this many at the limit, or most would show none.
_TEST_BATCHES = 100  # A test is looked at after each such part of the budget.
_LAST_TEST_SHARE = 0.6  # About this share of the tests' calls is left for the hardest one that passes.


class Allocation(TypedDict):
    """The first `batches` × `batch_rows` shuffled rows are the search's, and the others are the tests'."""

    trials: int
    batches: int
    batch_rows: int
    test_batch_rows: int
    spare_calls: int  # make up for one batch that a kill or an error loses, so that the result stays the same


def allocate(job: CertifyJob) -> Allocation:
    """There are no trials if there is only one setting, or if not even losses of 0 could be certified."""
    search_calls, search_rows = (
        int(SEARCH_SHARE_OF_CALLS * job.budget),
        int(SEARCH_SHARE_OF_ROWS * job.row_count),
    )
    affordable = max(int(search_calls * job.max_risk.min() / _LOSSES_PER_BATCH), _FEWEST_TRIALS)
    wanted = min(_TRIALS_PER_KNOB * (len(job.space) + 1), _MOST_TRIALS, _TRIALS_PER_BATCH * job.space.count)
    trials = max(int(min(wanted, affordable, search_calls, search_rows)), 1)
    batches = math.ceil(trials / min(_TRIALS_PER_BATCH, job.space.count))
    batch_rows = min(search_calls // trials, search_rows // batches)
    test_batch_rows = math.ceil(job.budget / _TEST_BATCHES)
    allocation = Allocation(
        trials=trials,
        batches=batches,
        batch_rows=batch_rows,
        test_batch_rows=test_batch_rows,
        spare_calls=max(batch_rows, test_batch_rows),
    )
    if job.space.count > 1 and batch_rows > 0 and could_pass(job, first_horizon(job, allocation)):
        return allocation
    return Allocation(
        trials=0, batches=1, batch_rows=0, test_batch_rows=test_batch_rows, spare_calls=test_batch_rows
    )


def first_test_row(allocation: Allocation) -> int:
    return allocation["batches"] * allocation["batch_rows"]


def calls_for_tests(job: CertifyJob, allocation: Allocation) -> int:
    """The calls that the search leaves."""
    return job.budget - allocation["spare_calls"] - allocation["trials"] * allocation["batch_rows"]


def first_horizon(job: CertifyJob, allocation: Allocation) -> int:
    """The most rows that the first test may use. It may use all, since everything else rests on it."""
    return min(job.row_count - first_test_row(allocation), calls_for_tests(job, allocation))


def later_horizon(job: CertifyJob, allocation: Allocation) -> int:
    """The most rows that any later test may use."""
    share = math.ceil(_LAST_TEST_SHARE * calls_for_tests(job, allocation))
    return min(first_horizon(job, allocation), share)


def could_pass(job: CertifyJob, rows: int) -> bool:
    """Whether a setting that never loses would pass a test on this many rows."""
    test = BettingTest(float(job.max_risk.min()), 1 - job.assurance, rows)
    return rows > 0 and test.rows_to_pass(np.zeros(rows)) != NEVER
