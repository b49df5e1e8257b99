"""1 - p for probabilities so small that the subtraction would round them all to a tie at 1.

A model such as naive Bayes gives true classes probabilities like 1e-40. With a plain 1 - p the threshold
becomes 1, and every set holds every class. So the million floats between 1 - TAIL and 1 are shared out
evenly over the logarithms of all p below TAIL. The result still falls as p rises, and differs from 1 - p by
less than TAIL.
"""

from bisect import bisect_left
from collections.abc import Callable

import numpy as np

TAIL = 2.0**-33  # about 1e-10

# Read as integers, the bits of floats that are not negative rise as their logarithms do, on any machine.
_TAIL_BITS = float(np.float64(TAIL).view(np.int64))
_INFINITY_BITS = int(np.float64(np.inf).view(np.int64))


def complement(p: np.ndarray) -> np.ndarray:
    """1 - p of float64 probabilities, with those below TAIL kept apart. It is 1 at p = 0."""
    scores, in_tail = 1 - p, p < TAIL
    scores[in_tail] = 1 - TAIL * (np.abs(p[in_tail]).view(np.int64) / _TAIL_BITS)
    return scores


def plain_threshold(threshold: float) -> float:
    """The threshold on a plain 1 - p that lets in every p that this one on `complement` does."""
    if not 1 - TAIL < threshold < 1:
        return threshold
    return float(1 - least_float(lambda p: complement(p) <= threshold))


def least_float(holds: Callable[[np.ndarray], np.ndarray]) -> np.float64:
    """The least float from 0 up that passes a test, which takes a (1,) array and stays true from there on."""
    bits = bisect_left(range(_INFINITY_BITS), True, key=lambda bits: holds(np.array([bits]).view(float))[0])
    return np.int64(bits).view(np.float64)
