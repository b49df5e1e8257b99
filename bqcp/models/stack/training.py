"""The training set that every member of a stack is fitted on, and what a member is."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, Protocol, Self, TypeVar

import numpy as np

_MIN_CLUSTERS = 4  # With fewer clusters than this, folds ignore them.


class Member(Protocol):
    """A fitted model in a stack. It is a dataclass of plain values and arrays, which is how it is saved."""

    def predict(self, X: np.ndarray) -> np.ndarray:
        """(n, d) -> (n, K) class scores, or for regression (n, 1 or more) with the prediction first."""


MemberType = TypeVar("MemberType", bound=Member, covariant=True)


class MemberFit(NamedTuple, Generic[MemberType]):
    """A fitted member, and its output for each training row when fitted without that row."""

    member: MemberType
    held_out: np.ndarray


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """Encoded rows and their targets."""

    X: np.ndarray  # (n, d) standardised columns
    y: np.ndarray  # (n,) real targets, or class numbers
    classes: int  # the number of classes, or 0 for regression
    seed: int
    clusters: np.ndarray | None = None  # (n,) numbers that mark the rows which belong together

    def __len__(self) -> int:
        return len(self.y)

    def folds(self, count: int, repeat: int = 0) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each fold's fitting and held-out positions. Folds keep clusters whole, or are stratified by y."""
        rng, count = np.random.default_rng([self.seed, repeat]), min(count, len(self))
        if self.clusters is not None and len(distinct := np.unique(self.clusters)) >= _MIN_CLUSTERS:
            count = min(count, len(distinct))
            fold = rng.permutation(len(distinct))[np.searchsorted(distinct, self.clusters)] % count
        else:
            # Each run of `count` rows, in order of the target, is dealt to the folds in a random order.
            order = np.lexsort((rng.random(len(self)), self.y))
            deals = rng.permuted(np.tile(np.arange(count), (len(self) // count + 1, 1)), axis=1)
            fold = np.empty(len(self), int)
            fold[order] = deals.ravel()[: len(self)]
        for index in range(count):
            yield np.flatnonzero(fold != index), np.flatnonzero(fold == index)

    def sample(self, count: int) -> np.ndarray:
        """The positions of at most `count` rows, drawn uniformly."""
        return np.sort(np.random.default_rng(self.seed).permutation(len(self))[:count])

    def take(self, positions: np.ndarray) -> Self:
        """The training set of these rows alone."""
        clusters = None if self.clusters is None else self.clusters[positions]
        return replace(self, X=self.X[positions], y=self.y[positions], clusters=clusters)

    def target_matrix(self) -> np.ndarray:
        """(n, 1) targets, or (n, K) class indicators."""
        return (self.y[:, None] == np.arange(self.classes)).astype(float) if self.classes else self.y[:, None]

    def log_class_frequencies(self) -> np.ndarray:
        """(K,), with half a row added to each class so that none is impossible."""
        counts = np.bincount(self.y, minlength=self.classes) + 0.5
        return np.log(counts / counts.sum())
