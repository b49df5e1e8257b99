"""The training rows that every member of the stack is fitted on."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Rows:
    X: np.ndarray  # (n, d) standardised
    y: np.ndarray  # (n,) standardised targets, or class numbers
    classes: int  # 0 for regression
    seed: int
    clusters: np.ndarray | None = None  # (n,) numbers that mark rows which belong together

    def __len__(self) -> int:
        return len(self.y)

    def splits(self, count: int, repeat: int = 0) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Fitting and held-out positions of folds that are balanced in the target, or keep clusters whole."""
        rng, count = np.random.default_rng([self.seed, repeat]), min(count, len(self))
        if self.clusters is not None and len(distinct := np.unique(self.clusters)) >= 4:
            count = min(count, len(distinct))
            fold = rng.permutation(len(distinct))[np.searchsorted(distinct, self.clusters)] % count
        else:
            order = np.lexsort((rng.random(len(self)), self.y))
            turns = rng.permuted(np.tile(np.arange(count), (len(self) // count + 1, 1)), axis=1)
            fold = np.empty(len(self), int)
            fold[order] = turns.ravel()[: len(self)]
        for index in range(count):
            yield np.flatnonzero(fold != index), np.flatnonzero(fold == index)

    def sample(self, count: int) -> np.ndarray:
        """The positions of at most `count` rows, drawn uniformly."""
        return np.sort(np.random.default_rng(self.seed).permutation(len(self))[:count])

    def take(self, positions: np.ndarray) -> "Rows":
        clusters = None if self.clusters is None else self.clusters[positions]
        return Rows(self.X[positions], self.y[positions], self.classes, self.seed, clusters)

    def targets(self) -> np.ndarray:
        """(n, 1) targets, or (n, K) class indicators."""
        return (self.y[:, None] == np.arange(self.classes)).astype(float) if self.classes else self.y[:, None]


def blocks(count: int, size: int) -> list[slice]:
    """Slices that cover `count` rows; one empty slice if there are none."""
    return [slice(start, start + size) for start in range(0, max(count, 1), size)]
