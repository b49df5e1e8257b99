"""The thresholds that calibration found, and which of them a new row gets."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from bqcp.conformal.nested import Thresholds, raise_until
from bqcp.conformal.outputs import Outputs
from bqcp.conformal.threshold import WeightedQuantiles, check_weights, warn_if_outweighed
from bqcp.conformal.venn_abers import VennAbers
from bqcp.tables.labels import factorize, matching_positions, name_labels, plain, positions, rows_by_code
from bqcp.tables.spelling import closest_label


@dataclass(frozen=True, eq=False)
class WeightedScores:
    """Calibration scores with their weights, in which new rows are looked up. L is the number of labels."""

    scores: np.ndarray  # (n, tails), less their offsets
    weights: np.ndarray  # (n,)
    confidences: list[float]  # one a tail
    floors: np.ndarray  # (L,)
    codes: np.ndarray | None  # (n,) each row's label, if each label has its own threshold
    offsets: np.ndarray  # (L,)

    @cached_property
    def _quantiles(self) -> list[list[WeightedQuantiles]]:
        """One for each tail of each label that has its own threshold."""
        strata = [slice(None)] if self.codes is None else rows_by_code(self.codes, len(self.floors))
        return [
            [WeightedQuantiles(tail, self.weights[rows]) for tail in self.scores[rows].T] for rows in strata
        ]

    def to_state(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def at(self, confidences: list[float], keep_floors: bool) -> Self:
        """The same scores for other confidences. They are not sorted again."""
        floors = self.floors if keep_floors else np.full(len(self.floors), -np.inf)
        other = replace(self, confidences=confidences, floors=floors)
        vars(other)["_quantiles"] = self._quantiles
        return other

    def strata(self, codes: np.ndarray) -> Iterator[tuple[list[WeightedQuantiles], np.ndarray]]:
        """The sorted tails behind each threshold, with the test rows that it serves. None serves code -1."""
        strata = np.minimum(codes, 0) if self.codes is None else codes
        pairs = zip(self._quantiles, rows_by_code(strata, len(self._quantiles)), strict=True)
        return ((tails, rows) for tails, rows in pairs if len(rows))

    def thresholds(self, codes: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """(m, tails) thresholds of test rows with (m,) label codes and weights."""
        found = np.empty((len(codes), len(self.confidences)))
        for tails, rows in self.strata(codes):
            for tail, confidence in enumerate(self.confidences):
                found[rows, tail] = tails[tail].thresholds(weights[rows], confidence)
        return np.maximum(add_offsets(found, self.offsets[codes]), self.floors[codes, None])

    def typical_thresholds(self) -> np.ndarray:
        """(L, tails) thresholds of a test row of mean weight."""
        return self.thresholds(np.arange(len(self.floors)), np.full(len(self.floors), self.weights.mean()))

    def order_statistics(self, confidences: list, assurance: float | None) -> np.ndarray:
        """(L, tails) thresholds without weights."""
        found = [
            [tail.order_statistic(level, assurance) for tail, level in zip(tails, confidences, strict=True)]
            for tails in self._quantiles
        ]
        deltas = np.broadcast_to(found, (len(self.floors), len(confidences)))
        return np.maximum(add_offsets(deltas, self.offsets), self.floors[:, None])

    def p_values(
        self, scores: np.ndarray, codes: np.ndarray, weights: np.ndarray, tail: int = 0
    ) -> np.ndarray:
        """(m,) p-values of test rows with these scores, label codes and weights; 1 for an unknown label."""
        found, shifted = np.ones(len(scores)), scores - self.offsets[codes]
        for tails, rows in self.strata(codes):
            found[rows] = tails[tail].p_values(shifted[rows], weights[rows])
        return found


@dataclass(frozen=True, eq=False)
class Calibration:
    """Thresholds for all rows, or for each of L groups or classes."""

    by: str | None  # None, "group" or "class"
    labels: list  # (L,); [None] if there is one threshold
    table: np.ndarray  # (L, tails); with weights, the thresholds of a row of mean weight
    rows: np.ndarray  # (L,) calibration rows
    weighted: WeightedScores | None = None
    # Without weights, the scores behind the thresholds, less any offsets. None if they were not kept.
    scores: np.ndarray | None = None  # (n, tails)
    codes: np.ndarray | None = None  # (n,) each score's label, if each label has its own threshold
    offsets: np.ndarray | None = None  # (L,) if the labels share one correction
    floors: np.ndarray | None = None  # (L,) that the thresholds were raised to
    residuals: np.ndarray | None = None  # (n,) signed, for the distributions of a real target
    venn_abers: VennAbers | None = None  # for the calibrated probabilities of classes

    @classmethod
    def fixed(cls, threshold: float, count: int) -> Self:
        """One threshold that was found some other way, from `count` rows."""
        return cls(None, [None], np.array([[float(threshold)]]), np.array([count]))

    @property
    def thresholds(self) -> Any:
        """A float, or one for each label. For two tails, the mean of the two."""
        return self._by_label(self.table.mean(axis=1))

    @property
    def counts(self) -> Any:
        """The number of calibration rows, or the number for each label."""
        return self._by_label(self.rows)

    @property
    def is_shared(self) -> bool:
        """Whether the labels have thresholds of their own, but one correction and a marginal guarantee."""
        return self.by is not None and (self.weighted or self).codes is None

    @cached_property
    def ranked(self) -> WeightedScores | None:
        """The scores, with equal weights if they have none. None if they were not kept."""
        if self.scores is None:
            return self.weighted
        floors = np.full(len(self.labels), -np.inf) if self.floors is None else self.floors
        offsets = np.zeros(len(self.labels)) if self.offsets is None else self.offsets
        return WeightedScores(self.scores, np.ones(len(self.scores)), [], floors, self.codes, offsets)

    @cached_property
    def ranked_residuals(self) -> WeightedScores:
        """The negated and the plain residuals, as two tails."""
        assert self.ranked is not None and self.residuals is not None
        return replace(self.ranked, scores=np.column_stack([-self.residuals, self.residuals]))

    def codes_for(
        self, outputs: Outputs, groups: ArrayLike | None, weights: ArrayLike | None, warn: bool = True
    ) -> np.ndarray:
        """Where each of n rows, or each of K classes, stands among the labels; -1 if it is not there."""
        self._check_options(groups, weights)
        if self.by == "class":
            return positions([plain(label) for label in outputs.labels], self.labels)
        if groups is not None:
            return self._group_codes(groups, len(outputs), warn)
        return np.zeros(len(outputs), dtype=np.intp)

    def thresholds_for(
        self,
        outputs: Outputs,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        *,
        warn: bool = True,
    ) -> Thresholds:
        """The thresholds of these rows, as `Score.sets` takes them. `warn` is for sets that are full."""
        if self.by is None and self.weighted is None:
            self._check_options(groups, weights)
            return self.thresholds if self.table.shape[1] == 1 else self.table
        n, codes = len(outputs), self.codes_for(outputs, groups, weights, warn)
        weights = None if weights is None else check_weights("weights", weights, n)
        if self.by != "class":
            found = self._look_up(codes, weights, warn)
            return found[:, 0] if found.shape[1] == 1 else found
        if weights is None:
            return self._look_up(codes, None, warn).T
        return self._look_up(np.tile(codes, n), np.repeat(weights, len(codes)), warn).reshape(n, len(codes))

    def to_state(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)} | {
            "labels": [_as_json(label) for label in self.labels],
            "weighted": self.weighted and self.weighted.to_state(),
            "venn_abers": self.venn_abers and self.venn_abers.to_state(),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        labels, table = [plain(label) for label in state["labels"]], np.asarray(state["table"], dtype=float)
        if table.shape not in ((len(labels), 1), (len(labels), 2)) or np.isnan(table).any():
            raise ValueError("the stored thresholds are damaged")
        return cls(
            state["by"],
            labels,
            table,
            np.asarray(state["rows"]),
            state["weighted"] and WeightedScores(**state["weighted"]),
            **{name: state[name] for name in ("scores", "codes", "offsets", "floors", "residuals")},
            venn_abers=state["venn_abers"] and VennAbers(**state["venn_abers"]),
        )

    def _check_options(self, groups: ArrayLike | None, weights: ArrayLike | None) -> None:
        if (groups is None) == (self.by == "group"):
            raise ValueError(
                "calibration was by group, so pass by= with each row's group"
                if groups is None
                else "by= was given, but calibration was not by group"
            )
        if (weights is None) != (self.weighted is None):
            raise ValueError(
                "calibration was weighted, so pass weights= with each row's weight"
                if weights is None
                else "weights= was given, but calibration was not weighted"
            )

    def _by_label(self, values: np.ndarray) -> Any:
        return values[0].item() if self.by is None else dict(zip(self.labels, values.tolist(), strict=True))

    def _group_codes(self, groups: ArrayLike, n: int, warn: bool) -> np.ndarray:
        codes, labels = factorize("by", groups, n)
        known = matching_positions(labels, self.labels)
        unseen = [label for label, code in zip(labels, known, strict=True) if code < 0]
        if unseen and warn:
            close = closest_label(unseen[0], self.labels)
            hint = "" if close is None else f"; is {unseen[0]!r} a misspelling of {close!r}?"
            warnings.warn(
                f"calibration saw no row of group {name_labels(unseen)}, so its sets are full{hint}",
                stacklevel=5,
            )
        return known[codes]

    def _look_up(self, codes: np.ndarray, weights: np.ndarray | None, warn: bool) -> np.ndarray:
        """(m, tails) thresholds for (m,) codes, infinite for the code -1."""
        found, known = np.full((len(codes), self.table.shape[1]), np.inf), codes >= 0
        if self.weighted is None or weights is None:
            found[known] = self.table[codes[known]]
            return found
        found[known] = self.weighted.thresholds(codes[known], weights[known])
        surprising = known.copy()
        surprising[known] = (np.isposinf(found[known]) & np.isfinite(self.table[codes[known]])).any(axis=1)
        by_row = surprising.reshape(-1, len(self.labels) if self.by == "class" else 1)
        if warn:
            warn_if_outweighed(by_row.max(axis=1), stacklevel=6)
        return found


def add_offsets(deltas: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """(m, tails) thresholds that let in every score s with s - offset <= delta, rounding and all."""
    if not offsets.any():
        return deltas
    deltas, offsets = np.broadcast_arrays(deltas, offsets[:, None])
    shape, deltas, offsets = deltas.shape, deltas.ravel(), offsets.ravel()
    return raise_until(deltas + offsets, lambda t: np.isfinite(t) & (t - offsets <= deltas)).reshape(shape)


def _as_json(label: Any) -> Any:
    return [_as_json(part) for part in label] if isinstance(label, tuple) else label
