"""The training set that every member of a stack is fitted on, with its folds and its target encoding."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, Protocol, Self, TypeVar

import numpy as np

_MIN_CLUSTERS = 4  # With fewer clusters than this, folds ignore them.

# Target encoding: a category with too many levels for one-hot columns also gets each level's mean target.
_ENCODED_CLASSES = 8  # A level is described by its shares of this many of the commonest classes.
_PRIOR_ROWS = 3  # Each level's mean is shrunk towards the overall mean by this many rows.
_ENCODING_FOLDS = 10
_TARGET_STD = 2  # Means vary less than targets do, so this brings them near the other columns' spread of 1.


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

    def out_of_fold(self, count: int, predict: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
        """(n, k) what `predict(fitting, held)` gives for the held-out rows of each of `count` folds."""
        folds = list(self.folds(count))
        outputs = np.vstack([predict(fitting, held) for fitting, held in folds])
        return outputs[np.argsort(np.concatenate([held for _, held in folds]))]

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


def fit_level_means(codes: np.ndarray, data: TrainingSet) -> tuple[list[np.ndarray], np.ndarray]:
    """A (levels + 1, t) table for each column of the (n, c) codes, and the rows' own (n, c·t) encoding.

    A row is encoded by the other folds alone, or its own target would leak into its features. The last row of
    a table, for rare and unseen levels, is that of code -1. Scikit-learn's `TargetEncoder` is not used,
    because in some supported versions its folds cannot keep clusters whole.
    """
    if data.classes:
        targets = (
            data.y[:, None] == np.argsort(-np.bincount(data.y), kind="stable")[:_ENCODED_CLASSES]
        ) * 1.0
        targets = targets[:, :1] if data.classes == 2 else targets
    else:
        targets = np.searchsorted(np.sort(data.y), data.y)[:, None] / len(data)  # Ranks resist skew.
    targets = (targets - targets.mean(axis=0)) / (targets.std(axis=0) + 1e-12) * _TARGET_STD

    def tables(fitting: np.ndarray) -> list[np.ndarray]:
        return [_level_means(column[fitting], column.max() + 2, targets[fitting]) for column in codes.T]

    encoded = data.out_of_fold(
        _ENCODING_FOLDS, lambda fitting, held: apply_level_means(codes[held], tables(fitting))
    )
    return tables(np.arange(len(data))), encoded


def apply_level_means(codes: np.ndarray, tables: list[np.ndarray]) -> np.ndarray:
    """The (n, c·t) encoding of new rows."""
    parts = [table[column] for column, table in zip(codes.T, tables, strict=True)]
    return np.hstack([np.empty((len(codes), 0)), *parts])


def _level_means(codes: np.ndarray, levels: int, targets: np.ndarray) -> np.ndarray:
    known = codes >= 0
    sums = np.zeros((levels, targets.shape[1]))
    np.add.at(sums, codes[known], targets[known])
    return sums / (np.bincount(codes[known], minlength=levels) + _PRIOR_ROWS)[:, None]
