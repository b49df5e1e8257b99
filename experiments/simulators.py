"""Set size against solves for expensive Bayesian models, and bqcp's own time and memory."""

import math
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pyro
import torch
from scipy import stats

import bqcp
from bqcp.conformal.guarantee import Guarantee
from experiments.common import mean_and_error, options, publish
from experiments.simulator_problems import CLEARANCE, PROBLEMS, saturable_clearance

CALIBRATION_ROWS, TEST_ROWS = 300, 100
TARGET_REPEATS = 24  # Each seed's rows get this many sets of targets, which steadies the ratio of sizes.


class Lookup:
    """A simulator whose solves were all made at once. Its rows are positions, and bqcp counts its calls."""

    def __init__(self, problem, draws, X):
        self.solves = dict(zip(map(bytes, draws), problem.simulate(draws, X), strict=True))

    def __call__(self, theta, rows):
        return self.solves[bytes(theta)][rows]


def size_and_coverage(posterior, targets):
    """Split conformal at 0.9, averaged over the (repeats, n) targets."""
    outputs, score = posterior.predict_outputs(np.arange(targets.shape[1])), bqcp.make_score("density")
    scores = np.array([score.scores(outputs, y) for y in targets])
    thresholds = np.array([bqcp.conformal_threshold(row[:CALIBRATION_ROWS], 0.9) for row in scores])
    sizes = Guarantee().sizes(score, outputs[CALIBRATION_ROWS:], thresholds)
    return sizes.mean(), np.mean(scores[:, CALIBRATION_ROWS:] <= thresholds[:, None])


def compare(problem, seed):
    rng = np.random.default_rng(seed)
    truth, draws, mode = problem.fit(rng)
    X = problem.rows(CALIBRATION_ROWS + TEST_ROWS, rng)
    truths = truth[np.arange(TARGET_REPEATS) % len(truth)]
    targets = problem.noise.sample(problem.simulate(truths, X), rng)
    simulate = Lookup(problem, np.vstack([draws, mode]), X)

    def run(some, nodes):
        posterior = bqcp.Posterior(simulate, problem.noise, some, nodes=nodes)
        return *size_and_coverage(posterior, targets.astype(float)), posterior.usage

    full, (size, coverage, usage) = run(draws, "all")[0], run(draws, "auto")
    return {
        "solves": usage.solves_per_row,
        "error": usage.emulator_error,
        "coverage": coverage,
        "auto": size / full,
        "random": run(draws[: math.ceil(usage.solves_per_row)], "all")[0] / full,
        "mode": run(mode, "all")[0] / full,
    }


def sizes(repeats, names):
    for name in names:
        runs = [compare(PROBLEMS[name], seed) for seed in range(repeats)]
        found = {key: np.array([run[key] for run in runs]) for key in runs[0]}

        def ratio(key, found=found):
            return f"{np.median(found[key]):.3f} ({mean_and_error(found[key])})"

        line = {
            "simulator": name,
            "parameters": len(PROBLEMS[name].prior_mean),
            "solves a row": f"{found['solves'].mean():.1f}",
            '`nodes="auto"`': ratio("auto"),
            "as many random draws": ratio("random"),
            "the mode alone": ratio("mode"),
            "coverage": mean_and_error(found["coverage"]),
            "leave-one-out error": f"{found['error'].mean():.0%}",
        }
        print(line, flush=True)
        yield line


def clearance_in_pyro(X, y=None):
    prior = pyro.distributions.Normal(torch.tensor(CLEARANCE.prior_mean), CLEARANCE.prior_std)
    mean = saturable_clearance(pyro.sample("theta", prior.to_event(1))[None], X, torch.exp)[0]
    pyro.sample("obs", pyro.distributions.Normal(mean, CLEARANCE.noise.scale).to_event(1), obs=y)


def tuning(repeats):
    found = {}
    for seed in range(repeats):
        rng = np.random.default_rng(seed)
        truth, draws, _ = CLEARANCE.fit(rng)
        X = CLEARANCE.rows(800, rng)
        y = CLEARANCE.noise.sample(CLEARANCE.simulate(truth, X)[0], rng)
        models = {
            "`PyroPosterior`, all draws": bqcp.PyroPosterior(clearance_in_pyro, {"theta": draws}),
            "`Posterior`": bqcp.Posterior(
                lambda theta, X: saturable_clearance(theta[None], X)[0], CLEARANCE.noise, draws
            ),
        }
        for name, model in models.items():
            predictor = bqcp.tune(model, X[:400], y[:400], risk="posterior", seed=seed)
            sets = predictor.predict_set(X[400:])
            run = predictor.report.cost["solves"], sets.size.mean(), sets.contains(y[400:]).mean()
            found.setdefault(name, []).append(run)
    baseline = np.array(next(iter(found.values())))
    for name, runs in found.items():
        solves, size, coverage = np.array(runs).T
        yield {
            "model": name,
            "solves": f"{solves.mean():,.0f}",
            "share of solves": f"{solves.mean() / baseline[:, 0].mean():.3f}",
            "relative size": mean_and_error(size / baseline[:, 1]),
            "coverage": mean_and_error(coverage),
        }


def scipy_normal(prediction, theta):
    return stats.norm(prediction, 0.05)


def scipy_counts(prediction, theta):
    return stats.nbinom(20, 20 / (20 + prediction))


def overhead(name, likelihood, rows):
    """CPU time and peak memory, in a process of its own."""
    problem, rng = PROBLEMS[name], np.random.default_rng(0)
    truth, draws, _ = problem.fit(rng)
    X, in_simulator = problem.rows(rows + CALIBRATION_ROWS, rng), []
    y = problem.noise.sample(problem.simulate(truth[:1], X)[0], rng)

    def simulate(theta, X):
        started = time.process_time()
        values = problem.simulate(theta[None], X)[0]
        in_simulator.append(time.process_time() - started)
        return values

    predictor = bqcp.ConformalRegressor(bqcp.Posterior(simulate, likelihood or problem.noise, draws))
    predictor.conformalize(X[rows:], y[rows:])
    seconds = []
    for count in (rows, 1):
        in_simulator.clear()
        started = time.process_time()
        predictor.predict_set(X[:count])
        seconds.append(time.process_time() - started - sum(in_simulator))
    return {
        "simulator": name,
        "likelihood": "SciPy" if likelihood else "torch",
        "rows": f"{rows:,}",
        "ms a row": f"{1000 * seconds[0] / rows:.2f}",
        "ms for one row alone": f"{1000 * seconds[1]:.0f}",
        "peak memory, MB": f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f}",
    }


def overheads():
    for case in [
        ("oral dose, 8 rows", scipy_normal, 2000),
        ("oral dose, 8 rows", None, 2000),
        ("oscillator", None, 2000),
        ("epidemic counts", scipy_counts, 10_000),
    ]:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            yield process.submit(overhead, *case).result()


def main():
    parser = options(__doc__, repeats=20)
    parser.add_argument("--only", choices=["sizes", "tuning", "overhead"], help="default: all three tables")
    parser.add_argument("--simulators", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--tuning-repeats", type=int, default=3, help="default: %(default)s")
    args = parser.parse_args()
    tables = {
        "overhead": overheads(),
        "tuning": tuning(args.tuning_repeats),
        "sizes": sizes(args.repeats, args.simulators),
    }
    for name in [args.only] if args.only else tables:
        publish(f"simulator {name}", list(tables[name]), args.write)


if __name__ == "__main__":
    main()
