"""Final set width against training cost: `tune` beside Optuna's samplers, with and without Hyperband."""

import itertools
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from joblib import Memory
from scipy import stats

import bqcp
from bqcp.tuning.split import CALIBRATION
from experiments.common import options, publish
from experiments.tuning_cost_models import Stepwise
from experiments.tuning_cost_peers import (
    COSTS,
    FAST_PEERS,
    MODELS,
    PEERS,
    SLOW_PEERS,
    TABLES,
    Case,
    run_peers,
)

OUR_COSTS = COSTS[:2]
SAME_SPLITS, NOISELESS = "bqcp, first split only", "the same, judged on the test rows"


def run_ours(folder, table, model, seed, has_fidelity):
    """{cost: width}, and the CPU seconds a trial that `tune` takes apart from fitting."""
    case, result, trials, seconds = Case(folder, table, model, seed), {}, 0, 0.0
    rungs = case.model.RUNGS
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        for cost in OUR_COSTS:
            started = time.process_time() - Stepwise.seconds
            predictor = bqcp.tune(
                case.model(),
                case.X,
                case.y,
                space=case.model.SPACE,
                fidelity={"steps": (rungs[0], rungs[-1])} if has_fidelity else None,
                budget=cost,
                calibration_size=case.calibration_size,
                storage=Path(scratch, "study"),
                seed=seed,
            )
            seconds += time.process_time() - Stepwise.seconds - started
            result[cost], trials = case.width_of(predictor.model_), predictor.report.evaluations
    return result | {"seconds": seconds / trials}


def run_without_noise(folder, table, model, seed):
    """The same search, if each fit could be judged on all the rows that measure the final width."""
    case = Case(folder, table, model, seed)

    def evaluate(fold, params):
        train = (case.folds != fold) & (case.folds != CALIBRATION)
        return case.width_of(case.model(**params).fit(case.X[train], case.y[train]))

    default = {name: case.model().get_params()[name] for name in case.model.SPACE}
    study = bqcp.Study(case.model.SPACE, bqcp.Indices(5), start=default, seed=seed)
    return {cost: case.width(study.optimize(evaluate, cost).best.params) for cost in OUR_COSTS}


def run_case(memory, case, has_extras):
    """{method: result} on one split. `case` holds the arguments of `Case`."""
    ours, peers = memory.cache(run_ours), memory.cache(run_peers)
    results = {"bqcp": ours(*case, False), "bqcp, fidelity": ours(*case, True)}
    if has_extras:
        results |= peers(*case, SLOW_PEERS) | {NOISELESS: memory.cache(run_without_noise)(*case)}
        results[SAME_SPLITS] = results["bqcp"]
    return results | peers(*case, FAST_PEERS)


def log_ratios(runs, method, cost, reference):
    """The method's log width less the reference's at the largest cost, for each split that has both."""
    found = {case: run for case, run in runs.items() if cost in run.get(method, ())}
    return {case: np.log(run[method][cost] / run[reference][COSTS[-1]]) for case, run in found.items()}


def best_peer(runs):
    return min(FAST_PEERS, key=lambda peer: sum(np.log(run[peer][COSTS[-1]]) for run in runs.values()))


def cell(ratios):
    values = list(ratios.values())
    return f"{np.exp(np.mean(values)):.3f} ± {stats.sem(values):.3f}" if values else ""


def by_method(runs):
    """A line for each method. Widths are relative to the best peer at the largest cost."""
    reference, lines = best_peer(runs), []
    for method in ("bqcp", "bqcp, fidelity", *PEERS, "untuned", SAME_SPLITS, NOISELESS):
        results = [run[method] for run in runs.values() if method in run]
        line = {"method": method, "runs": len(results)}
        line |= {f"cost {cost}": cell(log_ratios(runs, method, cost, reference)) for cost in COSTS}
        seconds = [result["seconds"] for result in results if "seconds" in result]
        lines.append(line | {"own ms a trial": f"{1000 * np.median(seconds):.0f}" if seconds else ""})
    return lines


def by_table(runs):
    """Our widths at half the cost, relative to each model's best peer at the largest cost."""
    lines = {table: {"table": table} for table in (*TABLES, "median over tables", "all")}
    for model in MODELS:
        own = {case: run for case, run in runs.items() if case[1] == model}
        print(f"The best peer for {model} is {best_peer(own)}.")
        for method in ("bqcp", "bqcp, fidelity"):
            ratios, column = log_ratios(own, method, COSTS[1], best_peer(own)), f"{model}: {method}"
            means = [
                np.mean([value for case, value in ratios.items() if case[0] == table]) for table in TABLES
            ]
            for table, mean in zip(lines, [*means, np.median(means)], strict=False):
                lines[table][column] = f"{np.exp(mean):.3f}"
            lines["all"][column] = cell(ratios)
    return list(lines.values())


def main(argv=None):
    parser = options(__doc__, repeats=12, data=True)
    parser.add_argument(
        "--slow-repeats", type=int, default=1, help="splits for the slow peers and the noiseless search"
    )
    parser.add_argument(
        "--keep", type=Path, help="a folder that keeps finished runs; empty it if bqcp changes"
    )
    args = parser.parse_args(argv)
    memory, runs = Memory(args.keep, verbose=0), {}
    for seed, table, model in itertools.product(range(args.repeats), TABLES, MODELS):
        runs[table, model, seed] = run_case(memory, (args.data, table, model, seed), seed < args.slow_repeats)
    publish("tuning-cost", by_method(runs), args.write)
    publish("tuning-cost-tables", by_table(runs), args.write)


if __name__ == "__main__":
    main()
