"""Maximising an acquisition function by an evolution strategy, on batches of candidates.

BoTorch's `optimize_acqf` is not used. A batch costs little more than one point here, so four batches take a
fraction of the time of its gradient steps, for the same regret (docs/benchmarks/search.md). Batches also
treat real, whole and unordered knobs alike, and need no process-wide seed or warning filter.
"""

from collections.abc import Callable

import numpy as np

from bqcp.search.space import Codes, Space

_BATCH, _PARENTS = 128, 4  # Each generation is a batch of mutations of the best few candidates so far.
_STEPS = (0.4, 0.25, 0.12, 0.05)  # The largest step of each generation, as a share of a knob's range.
_STEP_RANGE = 2.5  # Steps are spread evenly over this many natural logarithms below the largest.
_MUTATION_RATE, _MAX_MUTATED = 0.7, 7  # A mutation moves this share of the knobs, but about seven at most.


def maximize(
    score: Callable[[np.ndarray], np.ndarray],
    space: Space,
    centre: Codes,
    radius: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """The codes (1, knobs) of the best point found within `radius` of `centre` in the unit cube.

    `score` maps codes (m, knobs) to values (m,). The radius does not bind unordered knobs, nor those that
    have no value at the centre.
    """
    middle = space.to_unit([centre])[0]
    is_free = space.unordered | np.isnan(middle)
    low = np.where(is_free, 0, np.maximum(middle - radius, 0))
    high = np.where(is_free, 1, np.minimum(middle + radius, 1))

    def mutate(parents: np.ndarray, largest_step: float) -> np.ndarray:
        points, knobs = parents.repeat(_BATCH // len(parents), axis=0), len(space)
        points = np.where(np.isnan(points), rng.uniform(low, high, points.shape), points)
        sizes = largest_step * np.exp(rng.uniform(-_STEP_RANGE, 0, (_BATCH, 1)))
        moves = rng.random(points.shape) < max(min(_MUTATION_RATE, _MAX_MUTATED / knobs), 1 / knobs)
        stepped = np.clip(points + moves * sizes * rng.normal(size=points.shape), low, high)
        redraws = rng.random(points.shape) < _MUTATION_RATE / max(knobs, 2)
        return np.where(space.unordered, np.where(redraws, rng.random(points.shape), points), stepped)

    uniform = rng.uniform(low, high, (_BATCH, len(space)))
    codes = space.from_unit(np.vstack([uniform, mutate(middle[None], _STEPS[0])]))
    values = score(codes)
    for step in _STEPS[1:]:
        parents = space.to_unit(codes[np.argsort(-values, kind="stable")[:_PARENTS]])
        children = space.from_unit(mutate(parents, step))
        codes, values = np.vstack([codes, children]), np.concatenate([values, score(children)])
    return codes[[values.argmax()]]
