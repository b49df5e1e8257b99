"""CV+: every row is scored by the model of the fold that left it out, so no row is set aside.

At confidence 1 - α the guarantee is 1 - 2α, less a term that vanishes as the rows grow (Barber, Candès,
Ramdas and Tibshirani 2021). Below, `held_out[k]` holds the sorted scores of the rows of fold k, and `rank`
is the conformal rank among all n of them.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

# (m,) folds and (m,) thresholds -> (m, 2) hulls of each test row's set under that fold's model, NaN if empty
Hulls = Callable[[np.ndarray, np.ndarray], np.ndarray]


def count_below(held_out: Sequence[np.ndarray], scores: Iterable[np.ndarray]) -> np.ndarray:
    """How many rows score below each candidate, given the candidates' scores under each fold's model.

    A candidate is in the cross-conformal set if that is fewer than `rank`.
    """
    return np.asarray(sum(np.searchsorted(fold, found) for fold, found in zip(held_out, scores, strict=True)))


def cross_bounds(held_out: Sequence[np.ndarray], hulls: Hulls, rows: int, rank: int) -> np.ndarray:
    """(m, 2) intervals for m test `rows`; crossed where the set is empty.

    Each held-out score, as a threshold for its own fold's model, gives a test row one interval. The result
    runs from the `rank`-th highest of their lower ends to the `rank`-th lowest of their upper ends.
    """
    lower = cross_end(held_out, lambda folds, scores: hulls(folds, scores)[:, 0], rows, rank, -1)
    upper = cross_end(held_out, lambda folds, scores: hulls(folds, scores)[:, 1], rows, rank, 1)
    return np.column_stack([lower, upper])


def cross_end(held_out: Sequence[np.ndarray], ends: Hulls, rows: int, rank: int, sign: int) -> np.ndarray:
    """(m,) the `rank`-th lowest of the (m,) upper `ends` if `sign` is 1, or highest of lower ones if -1."""
    counts = np.array([len(fold) for fold in held_out])
    if rank > counts.sum():
        return np.full(rows, sign * np.inf)
    scores, stops = np.concatenate(held_out), np.cumsum(counts)

    def reach(folds: np.ndarray, depths: np.ndarray) -> np.ndarray:
        values = sign * ends(folds, scores[np.maximum(stops[folds] - 1 - depths, 0)])
        return np.where((depths >= counts[folds]) | np.isnan(values), -np.inf, values)

    return sign * _nth_largest(reach, rows, len(counts), len(scores) + 1 - rank)


def _nth_largest(
    item: Callable[[np.ndarray, np.ndarray], np.ndarray], rows: int, lists: int, nth: int
) -> np.ndarray:
    """For each row, the nth largest in several falling lists, of which `item(list, depth)` reads one item.

    It reads about 2 * lists * log2(nth) items a row, and never forms the table of test rows by held-out rows.
    """
    everyone = np.arange(rows)
    dropped = np.zeros((rows, lists), dtype=np.intp)
    step = 1 << max(1, nth // lists).bit_length() - 1
    while True:
        ahead = np.column_stack([item(np.full(rows, k), dropped[:, k] + step - 1) for k in range(lists)])
        # The list that is highest `step` items ahead has those among the top lists * (step - 1) + 1.
        while nth > lists * (step - 1) + 1:
            highest = ahead.argmax(axis=1)
            dropped[everyone, highest] += step
            ahead[everyone, highest] = item(highest, dropped[everyone, highest] + step - 1)
            nth -= step
        if step == 1:
            return ahead.max(axis=1)
        step //= 2
