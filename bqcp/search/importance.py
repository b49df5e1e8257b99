"""Which knobs mattered to the size."""

import numpy as np
from scipy import stats

from bqcp.search.space import Fidelity
from bqcp.search.surrogate import StudySurrogate
from bqcp.search.threads import single_threaded

_SAMPLES = 512  # Sobol's estimator needs a power of two. This many give each share to about 0.02.


@single_threaded()
def knob_importances(surrogate: StudySurrogate) -> dict[str, float]:
    """Each knob's share in how the size, on the GP's scale, varies over the space, largest first.

    These are the total Sobol indices of the posterior mean, scaled to sum to 1, so a knob also gets credit
    for its interactions. They are all 0 if the size never varied. They describe the surrogate, which after
    a few trials knows little of the space.
    """
    problem, gp = surrogate.problem, surrogate.size.gp
    space = problem.space
    names = [name for name in space.names if not isinstance(space.knobs[name], Fidelity)]
    if not names or gp.y.std(correction=0) < 1e-3:
        return dict.fromkeys(names, 0.0)

    def size(unit: np.ndarray) -> np.ndarray:
        blocks = np.split(space.from_unit(unit.T.copy()), unit.shape[1] // _SAMPLES)
        return np.concatenate(
            [gp.sweep(problem.features(codes), gp.kernel_mean[None])[:, 0] for codes in blocks]
        )

    uniform = [stats.uniform()] * len(space)
    totals = np.ravel(stats.sobol_indices(func=size, n=_SAMPLES, dists=uniform, rng=problem.seed).total_order)
    shares = dict(zip(space.knobs, (totals / (totals.sum() or 1)).tolist(), strict=True))
    return {name: shares[name] for name in sorted(names, key=lambda name: -shares[name])}
