"""Scores for classification and for multilabel tasks."""

from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import expit, logit

from bqcp.conformal.blocks import row_blocks
from bqcp.conformal.nested import Score, Thresholds, knob
from bqcp.conformal.outputs import Outputs
from bqcp.conformal.sets import LabelSets


class LabelScore(Score):
    """A score for each of K labels. All work is done on blocks of rows, in float64."""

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
        mask = np.empty(self._output(outputs, "probabilities").shape, dtype=bool)
        limits = np.asarray(thresholds, dtype=np.float64)
        limits = limits if limits.ndim == 2 else limits.reshape(-1, 1)
        limits = np.broadcast_to(limits, (len(mask), limits.shape[1]))
        for score, rows, p in self._blocks(outputs):
            mask[rows] = score._mask(p, limits[rows], seed)
        return LabelSets(mask, outputs.labels, outputs.multilabel)

    def best(self, outputs: Outputs, seed: int = 0) -> np.ndarray:
        return np.concatenate([score._best(p, seed) for score, _, p in self._blocks(outputs)])

    def sizes(self, outputs: Outputs, thresholds: np.ndarray, seed: int = 0) -> np.ndarray:
        sizes = np.empty((len(outputs), len(thresholds)))
        for score, rows, p in self._blocks(outputs):
            table = score._unordered(p, seed)
            for column, threshold in enumerate(thresholds):
                sizes[rows, column] = np.count_nonzero(table <= threshold, axis=1)
        return sizes

    def _blocks(self, outputs: Outputs) -> Iterator[tuple[Self, slice, np.ndarray]]:
        probabilities, score = self._output(outputs, "probabilities"), self._for_classes_of(outputs)
        for rows in row_blocks(*probabilities.shape):
            yield score, rows, np.ascontiguousarray(probabilities[rows], dtype=np.float64)

    def _for_classes_of(self, outputs: Outputs) -> Self:
        return self

    def _pick(self, p: np.ndarray, y: np.ndarray, seed: int) -> np.ndarray:
        table = self._table(p, seed)
        return table[np.arange(len(y)), y] if y.ndim == 1 else worst_true(table, y)

    def _mask(self, p: np.ndarray, limits: np.ndarray, seed: int) -> np.ndarray:
        return self._table(p, seed) <= limits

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
        return 1 - self._output(outputs, "probabilities")[np.arange(len(y)), y].astype(np.float64)

    def sets(self, outputs: Outputs, thresholds: Thresholds, seed: int = 0) -> LabelSets:
        if self.temperature != 1 or np.ndim(thresholds) or thresholds >= 1:
            return super().sets(outputs, thresholds, seed)
        # One pass over the probabilities, against the least whose rounded score is within the threshold.
        # Floats that are not negative are ordered as their bits are.
        everything = range(np.float64(np.inf).view(np.int64))
        bits = bisect_left(
            everything, True, key=lambda bits: 1 - np.int64(bits).view(np.float64) <= thresholds
        )
        mask = self._output(outputs, "probabilities") >= np.int64(bits).view(np.float64)
        return LabelSets(mask, outputs.labels)

    def _table(self, p: np.ndarray, seed: int) -> np.ndarray:
        return 1 - _temper(p, self.temperature)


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
        return 1 - p / np.maximum(p.sum(axis=1, keepdims=True), 1e-300) ** self.count_power


@dataclass(kw_only=True)
class RankScore(LabelScore):
    """A score that does not fall with a label's rank. Labels of equal probability share the best rank."""

    randomized: bool = False

    @abstractmethod
    def _by_rank(self, ordered: np.ndarray, u: np.ndarray | None) -> np.ndarray:
        """(b, K) falling probabilities and (b, 1) uniforms, if randomised -> (b, K) scores."""

    def _ranked(self, p: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
        ordered = np.sort(p, axis=1)[:, ::-1]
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

    def _mask(self, p: np.ndarray, limits: np.ndarray, seed: int) -> np.ndarray:
        if limits.shape[1] > 1:
            return super()._mask(p, limits, seed)
        ordered, scores = self._ranked(p, seed)
        counts = np.count_nonzero(scores <= limits, axis=1)
        return p >= np.where(counts > 0, ordered[np.arange(len(p)), counts - 1], np.inf)[:, None]


@dataclass(kw_only=True)
class APS(RankScore):
    """The mass of the strictly more probable classes; randomised, plus u * p(y)."""

    name = "aps"
    temperature: float = knob(1.0, 0.1, 4.0, log=True)

    def _by_rank(self, ordered: np.ndarray, u: np.ndarray | None) -> np.ndarray:
        own = _summable(_temper(ordered, self.temperature))
        before = np.cumsum(own, axis=1)
        before -= own
        return self._combine(before, own, np.arange(1, own.shape[1] + 1), u)

    def _pick(self, p: np.ndarray, y: np.ndarray, seed: int) -> np.ndarray:
        if self.temperature != 1:
            return super()._pick(p, y, seed)
        own = p[np.arange(len(y)), y]
        ahead, u = p > own[:, None], row_uniforms(p, seed) if self.randomized else None
        return self._combine(np.vecdot(_summable(p), ahead), _summable(own), 1 + ahead.sum(axis=1), u)

    def _combine(
        self, before: np.ndarray, own: np.ndarray, rank: np.ndarray, u: np.ndarray | None
    ) -> np.ndarray:
        return before if u is None else before + u * own


@dataclass(kw_only=True)
class RAPS(APS):
    """APS plus a penalty for each rank past `free_ranks`."""

    name = "raps"
    penalty: float = knob(0.01, 0.0, 0.3)
    free_ranks: float = knob(1.0, 0.0, 8.0)

    def _combine(
        self, before: np.ndarray, own: np.ndarray, rank: np.ndarray, u: np.ndarray | None
    ) -> np.ndarray:
        return super()._combine(before, own, rank, u) + self.penalty * np.maximum(rank - self.free_ranks, 0)


@dataclass(kw_only=True)
class SAPS(RankScore):
    """APS with every probability but the highest replaced by `penalty`."""

    name = "saps"
    temperature: float = knob(1.0, 0.25, 4.0, log=True)
    penalty: float = knob(0.2, 0.01, 1.0, log=True)

    def _by_rank(self, ordered: np.ndarray, u: np.ndarray | None) -> np.ndarray:
        top, share = _temper(ordered, self.temperature)[:, :1], 0.0 if u is None else u
        later = top + self.penalty * (np.arange(ordered.shape[1] - 1) + share)
        return np.hstack([share * top, later])


@dataclass(kw_only=True)
class TopK(RankScore):
    """The label's rank, from 1, so that the threshold is the number of labels; randomised, plus u."""

    name = "top_k"

    def _by_rank(self, ordered: np.ndarray, u: np.ndarray | None) -> np.ndarray:
        return np.arange(1, ordered.shape[1] + 1) + (np.zeros((len(ordered), 1)) if u is None else u)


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
