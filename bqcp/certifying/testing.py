"""Fixed-sequence testing (Angelopoulos et al., Learn then Test). This alone gives the guarantee.

The path and its horizons are frozen before any test row is seen, and testing stops at the first setting that
does not pass. So a false certificate needs the path's first false setting to pass the test of a risk that it
breaks. That is one betting test, fixed in advance, which passes with probability at most 1 - assurance. What
earlier tests saw decides only how soon it is cut short, and that can never make it pass.
"""

from typing import NamedTuple, TypedDict

import numpy as np
from scipy.special import rel_entr

from bqcp.certifying.calls import PipelineCalls
from bqcp.certifying.job import Allocation, CertifyJob
from bqcp.conformal.betting import NEVER, BettingTest

# A test gives up on losses that a risk within the limit would give with at most this chance.
_HOPELESS = 1e-3


class PathStep(TypedDict):
    """A setting to test, the most rows that its test may use, and what the surrogate expected of it."""

    codes: list[float]
    horizon: int
    size: float | None
    risk: list[float] | None


class SettingTest(NamedTuple):
    """The test of one setting, with the size and losses (rows, 1 + risks) of the test rows that it used."""

    outputs: np.ndarray
    passed: bool


def follow_path(
    job: CertifyJob, allocation: Allocation, path: list[PathStep], calls: PipelineCalls
) -> list[SettingTest]:
    """Test the path's settings in order, up to the first that fails."""
    tests: list[SettingTest] = []
    calls_left = allocation.test_calls(job)
    for step in path:
        tests.append(test := _test_setting(job, allocation, step, calls, calls_left))
        calls_left -= len(test.outputs)
        outcome = "passed" if test.passed else "did not pass"
        calls.say(f"Setting {len(tests)} of {len(path)} {outcome} on {len(test.outputs):,} rows")
        if not test.passed:
            break
    return tests


def _test_setting(
    job: CertifyJob, allocation: Allocation, step: PathStep, calls: PipelineCalls, calls_left: int
) -> SettingTest:
    """Take the test rows in their fixed order, a batch at a time, until every risk passes or one cannot."""
    first, most = allocation.first_test_row, min(step["horizon"], calls_left)
    outputs = np.zeros((0, 1 + (calls.risks or 1)))
    while len(outputs) < most and _has_hope(job, step["horizon"], outputs[:, 1:], most):
        count = min(len(outputs) + allocation.test_batch_rows, most)
        if (more := calls.outputs(tuple(step["codes"]), first, first + count)) is None:
            break
        outputs = more
        if _passes(job, step["horizon"], outputs[:, 1:]):
            return SettingTest(outputs, passed=True)
    return SettingTest(outputs, passed=False)


def _passes(job: CertifyJob, horizon: int, losses: np.ndarray) -> bool:
    """Whether each column of (rows, risks) losses passes. All must, so the error is not split."""
    return all(
        BettingTest(limit, 1 - job.assurance, horizon).rows_to_pass(column) != NEVER
        for limit, column in zip(job.limits(losses.shape[1]).tolist(), losses.T, strict=True)
    )


def _has_hope(job: CertifyJob, horizon: int, losses: np.ndarray, most: int) -> bool:
    """False if a risk is clearly too high, or if even losses of 0 on the remaining rows would not pass."""
    if len(losses):
        mean = np.maximum(losses.mean(axis=0), job.max_risk)
        divergence = rel_entr(mean, job.max_risk) + rel_entr(1 - mean, 1 - job.max_risk)
        if np.exp(-len(losses) * divergence.max()) < _HOPELESS:  # the Chernoff-Hoeffding bound
            return False
    return _passes(job, horizon, np.pad(losses, [(0, most - len(losses)), (0, 0)]))
