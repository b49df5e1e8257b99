"""Scores for classification and for multilabel tasks."""

from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.special import expit, logit

from bqcp.conformal.nested import Score, Thresholds, knob
from bqcp.conformal.outputs import Outputs, row_blocks
from bqcp.conformal.sets import LabelSets
from bqcp.conformal.support import REALS, Support

TAIL = 2.0**-33  # about 1e-10

# Read as integers, the bits of floats that are not negative rise as their logarithms do, on any machine.
_TAIL_BITS = float(np.float64(TAIL).view(np.int64))
_INFINITY_BITS = int(np.float64(np.inf).view(np.int64))

# With many classes, `RankScore` first looks for a row's set among this many of the likeliest.
_HEAD = 64


class LabelScore(Score):
    """A score for each of K labels. All work is done on blocks of rows, in float64."""

    # False only in a score from a folder of format version 1, whose thresholds are on the plain 1 - p.
    _resolves_tail = True

    @abstractmethod
    def _table(self, p: np.ndarray, seed: int) -> np.ndarray:
        """(b, K) probabilities -> (b, K) scores."""

    def label_scores(self, outputs: Outputs, seed: int = 0) -> np.ndarray:
        """(n, K) scores of every label."""
        table = np.empty(self._output(outputs, "probabilities").shape)
        for score, rows, p in self._blocks(outputs):
            table[rows] = score._table(p, seed)
        return table

    def scores(self, outputs: Outputs, y: np.ndarray, seed: int = 0) -> np.ndarray:
        scores = np.empty(len(y))
        for score, rows, p in self._blocks(outputs):
            scores[rows] = score._pick(p, y[rows], seed)
        return scores

    def sets(self, outputs: Outputs, thresholds: Thresholds, seed: int = 0) -> LabelSets:
        return self.nested_sets(outputs, [thresholds], seed)[0]

    def nested_sets(self, outputs: Outputs, levels: Sequence[Thresholds], seed: int = 0) -> list[LabelSets]:
        shape = self._output(outputs, "probabilities").shape
        masks = [np.empty(shape, dtype=bool) for _ in levels]
        limits = [_as_limits(thresholds, shape[0]) for thresholds in levels]
        for score, rows, p in self._blocks(outputs):
            blocks = score._masks(p, [each[rows] for each in limits], seed)
            for mask, block in zip(masks, blocks, strict=True):
                mask[rows] = block
        return [LabelSets(mask, outputs.labels, outputs.multilabel) for mask in masks]

    def best(self, outputs: Outputs, seed: int = 0) -> np.ndarray:
        return np.concatenate([score._best(p, seed) for score, _, p in self._blocks(outputs)])

    def sizes(
        self, outputs: Outputs, thresholds: np.ndarray, seed: int = 0, support: Support = REALS
    ) -> np.ndarray:
        sizes = np.empty((len(outputs), len(thresholds)))
        for score, rows, p in self._blocks(outputs):
            table = score._unordered(p, seed)
            for column, threshold in enumerate(thresholds):
                sizes[rows, column] = np.count_nonzero(table <= threshold, axis=1)
        return sizes

    def shown(self, threshold: float) -> float:
        if not (self._resolves_tail and self.name != "custom" and 1 - TAIL < threshold < 1):
            return threshold
        return float(1 - self._least_within(threshold))

    def to_state(self) -> dict[str, Any]:
        return super().to_state() | {"resolves_tail": self._resolves_tail}

    def restore(self, state: dict[str, Any]) -> Self:
        self._resolves_tail = state.get("resolves_tail", False)
        return super().restore(state)

    def _complement(self, p: np.ndarray) -> np.ndarray:
        return complement(p) if self._resolves_tail else 1 - p

    def _least_within(self, threshold: Thresholds) -> np.float64:
        """The least probability whose complement is within a threshold, to the last bit."""

        def is_within(bits: int) -> bool:
            return self._complement(np.array([bits]).view(float))[0] <= threshold

        return np.int64(bisect_left(range(_INFINITY_BITS), True, key=is_within)).view(np.float64)

    def _blocks(self, outputs: Outputs) -> Iterator[tuple[Self, slice, np.ndarray]]:
        probabilities, score = self._output(outputs, "probabilities"), self._for_classes_of(outputs)
        for rows in row_blocks(*probabilities.shape):
            yield score, rows, np.ascontiguousarray(probabilities[rows], dtype=np.float64)

    def _for_classes_of(self, outputs: Outputs) -> Self:
        return self

    def _pick(self, p: np.ndarray, y: np.ndarray, seed: int) -> np.ndarray:
        table = self._table(p, seed)
        return table[np.arange(len(y)), y] if y.ndim == 1 else worst_true(table, y)

    def _masks(self, p: np.ndarray, levels: list[np.ndarray], seed: int) -> Iterator[np.ndarray]:
        """(b, K) whether each label is within the (b, 1) or (b, K) limits of each level."""
        table = self._table(p, seed)
        return (table <= limits for limits in levels)

    def _unordered(self, p: np.ndarray, seed: int) -> np.ndarray:
        """Each row's scores in any order."""
        return self._table(p, seed)

    def _best(self, p: np.ndarray, seed: int) -> np.ndarray:
        return p.argmax(axis=1)


@dataclass(kw_only=True)
class LAC(LabelScore):
    """1 - p(y): the smallest sets on average, if the probabilities are right."""

    name = "lac"
    temperature: float = knob(1.0, 0.25, 4.0, log=True)

    def scores(self, outputs: Outputs, y: np.ndarray, seed: int = 0) -> np.ndarray:
        if self.temperature != 1:
            return super().scores(outputs, y, seed)
        return self._complement(
            self._output(outputs, "probabilities")[np.arange(len(y)), y].astype(np.float64)
        )

    def nested_sets(self, outputs: Outputs, levels: Sequence[Thresholds], seed: int = 0) -> list[LabelSets]:
        if self.temperature != 1 or any(np.ndim(threshold) or threshold >= 1 for threshold in levels):
            return super().nested_sets(outputs, levels, seed)
        # The scores need not be formed: one pass compares the probabilities with the least that is let in.
        p = self._output(outputs, "probabilities")
        return [LabelSets(p >= self._least_within(threshold), outputs.labels) for threshold in levels]

    def _table(self, p: np.ndarray, seed: int) -> np.ndarray:
        return self._complement(_temper(p, self.temperature))


@dataclass(kw_only=True)
class Multilabel(LabelScore):
    """1 - p(label) / (expected number of labels) ** count_power. A row's score is its worst true label's.

    A missed label costs a row with few labels more of its false-negative rate, hence the divisor.
    """

    name = "multilabel"
    temperature: float = knob(1.0, 0.25, 4.0, log=True)
    count_power: float = knob(0.0, 0.0, 1.0, most=1.0)

    def _table(self, p: np.ndarray, seed: int) -> np.ndarray:
        if self.temperature != 1:
            p = expit(logit(np.clip(p, 0, 1)) / self.temperature)
        return self._complement(p / np.maximum(p.sum(axis=1, keepdims=True), 1e-300) ** self.count_power)


@dataclass(kw_only=True)
class RankScore(LabelScore):
    """A score that does not fall with a label's rank. Labels of equal probability share the best rank."""

    randomized: bool = False

    @abstractmethod
    def _by_rank(self, ordered: np.ndarray, u: np.ndarray | None) -> np.ndarray:
        """(b, K) falling probabilities and (b, 1) uniforms, if randomised -> (b, K) scores."""

    def _ranked(self, p: np.ndarray, seed: int, head: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The falling probabilities and their scores, of all classes or of the `head` likeliest."""
        kept = p if head is None else np.partition(p, -head, axis=1)[:, -head:]
        ordered = np.sort(kept, axis=1)[:, ::-1]
        return ordered, self._by_rank(ordered, row_uniforms(p, seed)[:, None] if self.randomized else None)

    def _table(self, p: np.ndarray, seed: int) -> np.ndarray:
        table = np.empty(p.shape)
        np.put_along_axis(table, np.argsort(p, axis=1)[:, ::-1], self._unordered(p, seed), axis=1)
        return table

    def _unordered(self, p: np.ndarray, seed: int) -> np.ndarray:
        ordered, scores = self._ranked(p, seed)
        tied = ordered[:, 1:] == ordered[:, :-1]
        if not tied.any():
            return scores
        scores[:, 1:][tied] = -np.inf
        return np.maximum.accumulate(scores, axis=1)

    def _pick(self, p: np.ndarray, y: np.ndarray, seed: int) -> np.ndarray:
        rows = np.arange(len(y))
        return self._ranked(p, seed)[1][rows, np.count_nonzero(p > p[rows, y, None], axis=1)]

    def _masks(self, p: np.ndarray, levels: list[np.ndarray], seed: int) -> Iterator[np.ndarray]:
        if any(limits.shape[1] > 1 for limits in levels):
            return super()._masks(p, levels, seed)
        # Tempering needs the sum over all classes, so only an untempered score can be computed on the head.
        is_wide = p.shape[1] > 2 * _HEAD and self.get_params().get("temperature", 1) == 1
        ordered, scores = self._ranked(p, seed, _HEAD if is_wide else None)
        limits = np.reshape(levels, (len(levels), len(p), 1))
        least = _least_included(ordered, scores, limits)
        if is_wide:
            # A set may run on past the head, or into the tail, whose scores depend on the classes left out.
            last = ordered[:, -1]
            unsettled = (least <= last).any(axis=0) | ((last > 0) & (last < TAIL))
            if unsettled.any():
                least[:, unsettled] = _least_included(*self._ranked(p[unsettled], seed), limits[:, unsettled])
        return (p >= each[:, None] for each in least)


@dataclass(kw_only=True)
class APS(RankScore):
    """The mass of the strictly more probable classes; randomised, plus u * p(y)."""

    name = "aps"
    temperature: float = knob(1.0, 0.1, 4.0, log=True)

    def _by_rank(self, ordered: np.ndarray, u: np.ndarray | None) -> np.ndarray:
        tempered = _temper(ordered, self.temperature)
        own = _summable(tempered)
        before = np.cumsum(own, axis=1)
        before -= own
        mass = self._mass(before, own, u)
        if self._resolves_tail and (tempered[:, -1] < TAIL).any():
            # Near 1, a mass is known precisely only as the complement of the mass that is left.
            left = np.cumsum(tempered[:, ::-1], axis=1)[:, ::-1]
            mass = np.where(left < TAIL, complement(left if u is None else left - u * tempered), mass)
        return self._penalised(mass, np.arange(1, own.shape[1] + 1))

    def _pick(self, p: np.ndarray, y: np.ndarray, seed: int) -> np.ndarray:
        if self.temperature != 1:
            return super()._pick(p, y, seed)
        # The mass ahead of a label is a sum, which needs no sorting.
        own = p[np.arange(len(y)), y]
        ahead = np.flatnonzero(p > own[:, None])
        rows = ahead // p.shape[1]
        before = np.bincount(rows, _summable(p.ravel()[ahead]), len(y)).astype(np.float64)
        mass = self._mass(before, _summable(own), row_uniforms(p, seed) if self.randomized else None)
        scores = self._penalised(mass, 1 + np.bincount(rows, minlength=len(y)))
        if (in_tail := own < TAIL).any():
            scores[in_tail] = super()._pick(p[in_tail], y[in_tail], seed)
        return scores

    def _mass(self, before: np.ndarray, own: np.ndarray, u: np.ndarray | None) -> np.ndarray:
        mass = before if u is None else before + u * own
        return np.minimum(mass, 1 - TAIL) if self._resolves_tail else mass

    def _penalised(self, mass: np.ndarray, rank: np.ndarray) -> np.ndarray:
        return mass


@dataclass(kw_only=True)
class RAPS(APS):
    """APS plus a penalty for each rank past `free_ranks`."""

    name = "raps"
    penalty: float = knob(0.01, 0.0, 0.3)
    free_ranks: float = knob(1.0, 0.0, 8.0)

    def _penalised(self, mass: np.ndarray, rank: np.ndarray) -> np.ndarray:
        return mass + self.penalty * np.maximum(rank - self.free_ranks, 0)


@dataclass(kw_only=True)
class SAPS(RankScore):
    """APS with every probability but the highest replaced by `penalty`."""

    name = "saps"
    temperature: float = knob(1.0, 0.25, 4.0, log=True)
    penalty: float = knob(0.2, 0.01, 1.0, log=True)

    def _by_rank(self, ordered: np.ndarray, u: np.ndarray | None) -> np.ndarray:
        tempered, share = _temper(ordered, self.temperature), 0.0 if u is None else u
        top = tempered[:, :1]
        if self._resolves_tail:
            left = np.ascontiguousarray(tempered[:, 1:]).sum(axis=1, keepdims=True)
            top = np.where(left < TAIL, complement(left), np.minimum(top, 1 - TAIL))
        later = top + self.penalty * (np.arange(ordered.shape[1] - 1) + share)
        return np.hstack([share * top, later])


@dataclass(kw_only=True)
class TopK(RankScore):
    """The label's rank, from 1, so that the threshold is the number of labels; randomised, plus u."""

    name = "top_k"

    def _by_rank(self, ordered: np.ndarray, u: np.ndarray | None) -> np.ndarray:
        return np.arange(1, ordered.shape[1] + 1) + (np.zeros((len(ordered), 1)) if u is None else u)


def complement(p: np.ndarray) -> np.ndarray:
    """1 - p of float64 probabilities, with those below TAIL kept apart. It is 1 at p = 0.

    A model such as naive Bayes gives true classes probabilities like 1e-40. With a plain 1 - p the threshold
    becomes 1, and every set holds every class. So the million floats between 1 - TAIL and 1 are shared out
    evenly over the logarithms of all p below TAIL, which moves no score by as much as TAIL.
    """
    scores, in_tail = 1 - p, p < TAIL
    scores[in_tail] = 1 - TAIL * (np.abs(p[in_tail]).view(np.int64) / _TAIL_BITS)
    return scores


def worst_true(table: np.ndarray, y: np.ndarray) -> np.ndarray:
    """(n,) highest of (n, K) scores among each row's true labels; a row with none is always covered."""
    return table.max(axis=1, where=y, initial=-np.inf)


def row_uniforms(p: np.ndarray, seed: int) -> np.ndarray:
    """(b,) numbers in [0, 1] that depend on the seed and the row's probabilities alone.

    A random projection is folded back and forth over the unit interval. Unlike a hash of the bits, this
    is continuous, so a model whose last bits depend on the batch still gets the same sets.
    """
    rng = np.random.default_rng(seed)
    phase, direction = 2 * rng.random(), 512 * rng.standard_normal(p.shape[1])
    return np.abs((phase + (np.sqrt(np.abs(p)) * direction).sum(axis=1)) % 2 - 1)


def _as_limits(thresholds: Thresholds, rows: int) -> np.ndarray:
    """(rows, 1) thresholds, or (rows, K) if each class has its own."""
    limits = np.asarray(thresholds, dtype=np.float64)
    limits = limits if limits.ndim == 2 else limits.reshape(-1, 1)
    return np.broadcast_to(limits, (rows, limits.shape[1]))


def _least_included(ordered: np.ndarray, scores: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """(T, b) the least of each row's probabilities that score within (T, b, 1) limits; inf for none."""
    counts = np.count_nonzero(scores <= limits, axis=2)
    return np.where(counts > 0, ordered[np.arange(len(ordered)), counts - 1], np.inf)


def _summable(p: np.ndarray) -> np.ndarray:
    """Probabilities rounded to multiples of 2 ** -52, whose sums are exact and so the same in any order."""
    rounded = p + 1
    rounded -= 1
    return rounded


def _temper(p: np.ndarray, temperature: float) -> np.ndarray:
    """Probabilities as if their logits were divided by the temperature."""
    if temperature == 1:
        return p
    powers = np.abs(p / p.max(axis=1, keepdims=True), order="C") ** (1 / temperature)
    return powers / powers.sum(axis=1, keepdims=True)
