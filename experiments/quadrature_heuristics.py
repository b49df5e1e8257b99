"""What each heuristic of `integrate` is worth: runs without it, beside runs with it on the same seeds."""

import math
from collections.abc import Callable
from functools import cache
from unittest.mock import patch

import numpy as np

from bqcp.quadrature import averaging, candidates, design, kernels, policies
from bqcp.quadrature.result import StudentMixture
from experiments import quadrature_problems as problems
from experiments.common import mean_and_error, options, publish
from experiments.quadrature_peers import ours

FIRST_SEED = 200  # The other benchmarks have the lower seeds.


def without(module, name: str, unwanted: Callable):
    """A patch that drops the unwanted items from what a function lists."""
    listed = getattr(module, name)
    return patch.object(module, name, lambda *given: [item for item in listed(*given) if not unwanted(item)])


def without_trend(trend: Callable):
    return without(design, "all_trends", lambda item: getattr(item, "func", item) is trend)


def without_kernels(unwanted: Callable):
    return without(candidates, "axis_candidates", unwanted)


# Each has a patch that switches it off, and an integrand, dimension and budget that it is meant for.
HEURISTICS = {
    "Matérn kernels": (without_kernels(lambda c: c.stationary.smoothness < math.inf), "hinge", 1, 16),
    "products over axes": (without_kernels(lambda c: c.stationary.product), "kink", 2, 32),
    "learned directions": (without(candidates, "direction_candidates", bool), "even_wave", 4, 32),
    "quadratic trend": (without_trend(kernels.quadratic), "miscoverage", 4, 32),
    "Hermite trends": (without_trend(kernels.hermite), "miscoverage", 2, 16),
    "radial trend": (without_trend(kernels.radial), "bell", 2, 16),
    "chosen nodes": (patch.object(policies, "_TRUSTED", 0), "miscoverage", 2, 16),
    "candidates in the tails": (patch.object(policies, "_TAIL_REACH", 0), "bell", 2, 16),
    "shrinking to the Sobol mean": (patch.object(StudentMixture, "shifted", lambda s, _: s), "step", 2, 16),
    "hyperparameter draws": (patch.object(averaging, "_DRAWS", 0), "hinge", 1, 16),
    "jackknife": (patch.object(averaging, "_jackknife", lambda *_: 0), "step", 2, 16),
}


def runs(name: str, dimension: int, budget: int, repeats: int) -> np.ndarray:
    """(repeats, 3): the error, and the ends of the 95% interval less the truth."""
    seeds = range(FIRST_SEED, FIRST_SEED + repeats)
    drawn = {seed: problems.draw(getattr(problems, name), dimension, seed) for seed in seeds}
    return np.array([ours(p.f, p.measure, p.truth, seed, p.noisy, budget) for seed, p in drawn.items()])


def log_losses(estimates: np.ndarray) -> np.ndarray:
    """(2, repeats): the logs of the absolute error and of the 95% interval score."""
    error, low, high = estimates.T
    score = high - low + 2 / 0.05 * np.maximum(0, np.maximum(low, -high))
    return np.log(np.maximum([np.abs(error), score], 1e-15))


def main(argv=None):
    args = options(__doc__, repeats=10).parse_args(argv)
    baseline, rows = cache(runs), []
    for heuristic, (switch_off, *case) in HEURISTICS.items():
        with switch_off:
            off = runs(*case, args.repeats)
        error, score = log_losses(off) - log_losses(baseline(*case, args.repeats))
        described = dict(zip(("switched off", "integrand", "d", "nodes"), (heuristic, *case), strict=True))
        rows.append(described | {"error": mean_and_error(error, 2), "interval": mean_and_error(score, 2)})
    publish("quadrature_heuristics", rows, args.write)


if __name__ == "__main__":
    main()
