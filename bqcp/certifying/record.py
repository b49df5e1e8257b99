"""One setting of the path, in the user's terms."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from bqcp.certifying.job import CertifyJob
from bqcp.certifying.path import PathStep
from bqcp.certifying.testing import SettingTest


@dataclass(frozen=True, eq=False)
class PathRecord:
    """A setting of the path, and what became of it.

    Attributes:
        params: The setting.
        outcome: "certified" for the one that was returned, "passed" for another that meets the limits,
            "failed" for the one that could not be shown to, and "untested" for those after it.
        rows: The test rows that it was given.
        size, risk: Their mean size and loss, or None if there were none.
        expected_size, expected_risk: What the search expected, or None if there was no search.
    """

    params: dict[str, Any]
    outcome: Literal["certified", "passed", "failed", "untested"]
    rows: int
    size: float | None
    risk: float | np.ndarray | None
    expected_size: float | None
    expected_risk: float | np.ndarray | None


def record_of(job: CertifyJob, step: PathStep, test: SettingTest | None, is_chosen: bool) -> PathRecord:
    params = job.space.decode(tuple(step["codes"]))
    expected = step["size"], None if step["risk"] is None else job.as_risk(np.array(step["risk"]))
    if test is None or len(test.outputs) == 0:
        return PathRecord(params, "untested", 0, None, None, *expected)
    means = test.outputs.mean(axis=0)
    return PathRecord(
        params,
        "certified" if is_chosen else "passed" if test.passed else "failed",
        len(test.outputs),
        float(means[0]),
        job.as_risk(means[1:]),
        *expected,
    )
