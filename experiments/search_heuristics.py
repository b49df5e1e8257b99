"""Switch off each heuristic of the search in turn, and compare its maximiser with BoTorch's."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from unittest import mock

import numpy as np
import torch
from botorch.optim import optimize_acqf

import bqcp
from bqcp.quadrature.integrated import IntegratedGP
from bqcp.search import acquisition, design, maximizer, proposal, surrogate, transforms
from bqcp.search.fitting import OutcomePrior
from bqcp.search.study import state_of
from bqcp.search.threads import single_threaded
from experiments.common import mean_and_error, options, publish
from experiments.search_problems import ALPHA, BAND_SPACE, FoldProblem, band, band_regret

FIRST_SEED = 200  # The heuristics were chosen on smaller seeds.
NEVER = 10**9
REDUCTION = IntegratedGP.reduction

# Each switch replaces one attribute of a module or class.
Switch = tuple[object, str, object]
NO_TRUST_REGION = (acquisition, "_TRUST_RADIUS", 1.0)
NO_GREEDY = (acquisition, "_GREEDY_EVERY", NEVER)
NO_PAIRING = (IntegratedGP, "reduction", lambda gp, x, nodes, rival: REDUCTION(gp, x, nodes))
ON_FOLDS: dict[str, Switch] = {
    "trust region": NO_TRUST_REGION,
    "greedy trials": NO_GREEDY,
    "θ paired with the incumbent's": NO_PAIRING,
    "logarithms": (surrogate, "size_warps", lambda sizes: [transforms.Warp()]),
    "pessimistic prior mean": (surrogate, "_SIZE_PRIOR", OutcomePrior(0.25)),
    "design moved towards the start": (design, "_TOWARDS_START", 0.0),
    "design on one fold": (proposal, "design_node", design.sobol_node),
}
ON_OPTIONS: dict[str, Switch] = {"turns for challengers": (acquisition, "_CHALLENGER_EVERY", 1)}
ON_BAND: dict[str, Switch] = {
    "trust region": NO_TRUST_REGION,
    "greedy trials": NO_GREEDY,
    "logarithms": (surrogate, "risk_warps", lambda risks, limit: [transforms.Warp()]),
    "wide prior for a constrained size": (surrogate, "_CONSTRAINED_SIZE_PRIOR", OutcomePrior(0.25)),
}


def band_study(seed: int) -> bqcp.Study:
    return bqcp.Study(BAND_SPACE, bqcp.Gaussian(np.zeros(3), 1.0), max_risk=ALPHA, seed=seed)


def on_band(seed: int) -> float:
    """The regret at 32 calls, in percent."""
    return 100 * band_regret(band_study(seed).optimize(band, 32).best.params)


def on_folds(seed: int) -> float:
    """The log of the width at 30 fits, times 100, so that differences are percentages."""
    problem = FoldProblem(seed)
    study = bqcp.Study(problem.space, bqcp.Indices(5), start=problem.start, seed=seed)
    return 100 * np.log(problem.true_size(study.optimize(problem, 30).best.params))


def on_options(seed: int) -> float:
    """The regret, in percent, after 20 trials of five options whose sizes are noisy over many seeds."""
    rng = np.random.default_rng(seed)
    means, noise = 1 + 0.1 * rng.permutation(5), np.exp(rng.normal(0, 0.2, (1_000, 5)))
    study = bqcp.Study({"option": bqcp.Choice(range(5))}, bqcp.Indices(1_000), seed=seed)
    study.optimize(lambda theta, params: (means * noise[theta])[params["option"]], 20)
    return 100 * (means[study.best.params["option"]] - 1)


def ablate(run: Callable[[int], float], switches: Mapping[str, Switch], repeats: int) -> dict[str, str]:
    """For each switch, the mean change that it brings on the same seeds."""

    def results(*active: Switch) -> np.ndarray:
        with ExitStack() as stack:
            for switch in active:
                stack.enter_context(mock.patch.object(*switch))
            return np.array([run(seed) for seed in range(FIRST_SEED, FIRST_SEED + repeats)])

    baseline = results()
    return {name: mean_and_error(results(switch) - baseline, 1) for name, switch in switches.items()}


def compare_maximizers() -> list[dict[str, str]]:
    """Both maximise the same acquisition functions, at ten steps of one search."""
    study, found = band_study(FIRST_SEED), []
    space = state_of(study).problem.space
    # The last input only marks knobs that a start left out.
    bounds = torch.tensor([[0.0] * 5, [1.0] * 4 + [0.0]], dtype=torch.float64)
    torch.manual_seed(0)
    for trials in range(12, 32, 2):
        fitted = state_of(study.optimize(band, trials)).surrogate()
        tried, model, features = (
            [r.codes for r in fitted.done],
            fitted.botorch_model(),
            fitted.problem.features,
        )
        with single_threaded():
            row, best = acquisition.find_incumbent(model, features(tried), 1)
            function = acquisition.acquisition_function(model, best)

            def score(codes: np.ndarray, function: Callable = function, features: Callable = features):
                return function(features(codes)[:, None]).numpy()

            start = time.process_time()
            _, ours = maximizer.maximize(score, space, tried, tried[row], 1.0, np.random.default_rng(trials))
            middle = time.process_time()
            with torch.enable_grad():
                _, theirs = optimize_acqf(function, bounds, 1, 4, 256, retry_on_optimization_warning=False)
        found.append([middle - start, time.process_time() - middle, np.exp(ours.max() - theirs.item())])
    ours, theirs, share = np.median(found, axis=0)
    cells = {"differential evolution": (ours, share), "BoTorch's optimize_acqf": (theirs, 1)}
    return [
        {"maximiser": name, "seconds": f"{seconds:.3f}", "expected improvement found": f"{value:.2f}"}
        for name, (seconds, value) in cells.items()
    ]


def main(argv: list[str] | None = None) -> None:
    args = options(__doc__, repeats=10).parse_args(argv)
    publish("search_maximizers", compare_maximizers(), args.write)
    columns = {
        "width on folds, %": ablate(on_folds, ON_FOLDS, args.repeats),
        "regret on the first problem, points": ablate(on_band, ON_BAND, args.repeats),
        "regret on options, points": ablate(on_options, ON_OPTIONS, 2 * args.repeats),
    }
    rows = [
        {"switched off": name} | {title: cells.get(name, "") for title, cells in columns.items()}
        for name in ON_FOLDS | ON_BAND | ON_OPTIONS
    ]
    publish("search_heuristics", rows, args.write)


if __name__ == "__main__":
    main()
