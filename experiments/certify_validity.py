"""How often `certify` gives a false certificate, when every setting is just over the limit."""

import warnings

import numpy as np

from bqcp import Integer, certify
from bqcp.certifying.calls import PipelineCalls
from bqcp.certifying.job import Allocation, CertifyJob, allocate
from bqcp.certifying.testing import PathStep, follow_path
from bqcp.runner import Runner
from experiments.common import options, publish

LIMIT, RISK, ASSURANCE = 0.1, 0.101, 0.95
ROWS, BUDGET = 3000, 3000


def whole_run(seed: int, is_misled: bool) -> tuple[bool, bool]:
    """Whether a setting was certified, and whether the search alone would have called one feasible.

    The two settings' losses are independent. To mislead the search, the rows that it gets lose half as often.
    """
    rows = np.random.default_rng([seed, 1]).random((ROWS, 2))
    space = {"n": Integer(0, 1)}

    def pipeline(rows, params):
        return np.full(len(rows), 2 - params["n"]), rows[:, params["n"]] < RISK

    if is_misled:
        job = CertifyJob(pipeline, rows, space, LIMIT, BUDGET, ASSURANCE, None, seed)
        rows[job.order[: allocate(job).first_test_row]] *= 2
    result = certify(pipeline, rows, space, max_risk=LIMIT, budget=BUDGET, seed=seed)
    return result.certified, result.study.best.feasible


def tests_alone(seed: int, risks: np.ndarray) -> bool:
    """Whether a false setting passes, on a given path of (settings, risks) with independent losses."""
    rows = np.random.default_rng([seed, 2]).random((1000, *risks.shape))

    def pipeline(rows, params):
        return np.ones(len(rows)), rows[:, params["n"]] < risks[params["n"]]

    job = CertifyJob(pipeline, rows, {"n": Integer(0, 9)}, LIMIT, BUDGET, ASSURANCE, None, seed)
    allocation = Allocation(trials=0, batches=1, batch_rows=0, test_batch_rows=500, spare_calls=0)
    path = [PathStep(codes=[number], horizon=1000, size=None, risk=None) for number in range(len(risks))]
    tests = follow_path(job, allocation, path, PipelineCalls(job, Runner(budget=job.budget)))
    return any(test.passed and risk.max() > LIMIT for test, risk in zip(tests, risks, strict=False))


def rate(events) -> str:
    share = np.mean(events)
    return f"{100 * share:.1f}% ± {100 * np.sqrt(share * (1 - share) / len(events)):.1f}"


def main(argv=None):
    args = options(__doc__, repeats=100).parse_args(argv)
    warnings.simplefilter("ignore")
    rows = []
    for name, is_misled in [
        ("two settings, both over the limit", False),
        ("the same, with a misled search", True),
    ]:
        false, feasible = np.transpose([whole_run(seed, is_misled) for seed in range(args.repeats)])
        figures = {"false certificates": rate(false), "`study.best.feasible`": rate(feasible)}
        rows.append({"simulation": name, "runs": f"{args.repeats:,}"} | figures)
    paths = {
        "tests alone: eight settings, all over the limit": [[RISK]] * 8,
        "tests alone: a safe setting, then seven over the limit": [[0.03]] + [[RISK]] * 7,
        "tests alone: two risks, of which one is over": [[0.03, RISK]] * 8,
    }
    for name, risks in paths.items():
        false = [tests_alone(seed, np.array(risks)) for seed in range(10 * args.repeats)]
        rows.append({"simulation": name, "runs": f"{len(false):,}", "false certificates": rate(false)})
    publish("certify_validity", rows, args.write)


if __name__ == "__main__":
    main()
