"""Maximising an acquisition function by differential evolution, on batches of candidates.

BoTorch's `optimize_acqf` is not used. A batch costs little more than one point here, so a few batches take a
fraction of the time of its gradient steps (docs/benchmarks/search.md). Batches also treat real, whole,
unordered and conditional knobs alike, and need no process-wide seed or warning filter.
"""

from collections.abc import Callable, Sequence

import numpy as np

from bqcp.search.space import Codes, Space

_SAMPLES = 128  # So many candidates are drawn uniformly, and as many again near the centre.
_SMALLEST_STEP, _LARGEST_STEP = 1e-3, 0.4  # Steps from the centre are log-uniform, as shares of a range.
_MOVED_SHARE, _MAX_MOVED = 0.7, 7  # A step moves this share of the knobs, but about seven at most.
_PARENTS, _CHILDREN, _GENERATIONS = 12, 96, 3
_MULTIPLES = (0.05, 1.5)


def maximize(
    score: Callable[[np.ndarray], np.ndarray],
    space: Space,
    tried: Sequence[Codes],
    centre: Codes,
    radius: float,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Candidates (m, knobs) and their scores: the `tried` points, then new ones within `radius` of `centre`.

    `score` maps codes (m, knobs) to values (m,). The radius does not bind unordered knobs, nor those that
    have no value at the centre.
    """
    middle, shape = space.to_unit([centre])[0], (_SAMPLES, len(space))
    is_free = space.unordered | np.isnan(middle)
    low = np.where(is_free, 0, np.maximum(middle - radius, 0))
    high = np.where(is_free, 1, np.minimum(middle + radius, 1))

    steps = np.exp(rng.uniform(np.log(_SMALLEST_STEP), np.log(_LARGEST_STEP), (_SAMPLES, 1)))
    moves = rng.random(shape) < min(_MOVED_SHARE, _MAX_MOVED / len(space))
    near = middle + moves * steps * rng.normal(size=shape)
    redraws = np.isnan(near) | (space.unordered & (rng.random(shape) < _MOVED_SHARE / max(len(space), 2)))
    samples = np.vstack([rng.uniform(low, high, shape), np.where(redraws, rng.random(shape), near)])

    points = samples.clip(low, high)
    codes = np.vstack([tried, space.from_unit(points)])
    values = score(codes)
    for _ in range(_GENERATIONS):
        # A child is one of the best points plus a multiple of the difference between two good ones. Such
        # steps shrink as the parents close in, and follow the narrow ridge along a constraint's boundary.
        parents = points[np.argsort(-values[len(tried) :], kind="stable")[:_PARENTS]]
        first, second = parents[rng.integers(_PARENTS, size=(2, _CHILDREN))]
        bases = parents[(rng.geometric(0.5, _CHILDREN) - 1) % _PARENTS]
        least, most = np.log(_MULTIPLES)
        multiples = np.exp(rng.uniform(least, most, (_CHILDREN, 1))) * rng.uniform(0.7, 1.3, first.shape)
        children = (bases + multiples * (first - second)).clip(low, high)
        points, codes = np.vstack([points, children]), np.vstack([codes, space.from_unit(children)])
        values = np.concatenate([values, score(codes[-_CHILDREN:])])
    return codes, values
