"""CV+: one model for each fold, each of which scores the rows that it was not fitted on."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import clone

from bqcp.conformal.calibration import lacking, signed_residuals
from bqcp.conformal.distributions import CrossSystem, Distributions, count_below, cross_bounds
from bqcp.conformal.nested import ResidualMap, Score
from bqcp.conformal.outputs import Outputs, row_blocks
from bqcp.conformal.sets import IntervalSets, LabelSets, Sets, join_intervals
from bqcp.conformal.targets import check_targets, encode_targets
from bqcp.conformal.threshold import check_scores, checked_rank
from bqcp.models.adapt import adapt
from bqcp.models.protocols import UserModel
from bqcp.predictors.arguments import table_length
from bqcp.predictors.calibrators.folds import assign_folds
from bqcp.predictors.fitted_model import FittedModel, FoldModels
from bqcp.predictors.parts import Batch, Parts
from bqcp.tables.containers import TableLike, take_rows

_OUTPUTS_AT_ONCE = 1 << 18  # new rows times folds


@dataclass(frozen=True, eq=False)
class CrossCalibrator:
    name: ClassVar[str] = "cv+"
    supports: ClassVar[frozenset[str]] = frozenset({"clusters"})
    calibration: ClassVar[None] = None

    held_out: list[np.ndarray]  # the sorted scores of each fold's rows
    rank: int  # the conformal rank among all of them
    residuals: list[np.ndarray] | None  # the sorted signed residuals of each fold, for a real target

    @classmethod
    def calibrate(cls, parts: Parts, batch: Batch) -> Parts:
        template = adapt(parts.template)
        if template.is_frozen:
            raise ValueError("method='cv+' fits the model once a fold, so it cannot be frozen or precomputed")
        task, seed, confidence = parts.task, parts.guarantee.seed, parts.guarantee.confidence
        X, y = batch.X, check_targets(batch.y, task)
        classes = np.unique(y) if task == "classification" else None
        estimators: list[UserModel] = []
        held_out, residuals = [], []
        for fitting, scored in assign_folds(batch, y, seed):
            estimator = template.fit(
                take_rows(X, fitting), y[fitting], task, seed=seed, confidence=confidence
            )
            if not estimators:
                # A fitted "auto" picks its score by its rows, which the other folds are about to score.
                chooser = clone(estimator) if template.is_builtin else estimator
                parts = replace(parts, model=FittedModel(chooser, task))
            model = FittedModel(estimator, task, classes)
            outputs = model.outputs(take_rows(X, scored), confidence, parts.score_name)
            parts = replace(parts, resolved_score=parts.resolve_score(outputs))
            targets = encode_targets(y[scored], outputs)
            parts.guarantee.support_of(outputs).check(targets)
            scores = parts.score.scores(outputs, targets, seed)
            estimators.append(estimator)
            held_out.append(np.sort(check_scores(scores)))
            if (signed := signed_residuals(parts.score, outputs, targets)) is not None:
                residuals.append(np.sort(signed))
        calibrator = cls(held_out, checked_rank(sum(map(len, held_out)), confidence), residuals or None)
        return parts.calibrated(FoldModels(estimators, task, classes), parts.score, calibrator, X)

    def sets(self, parts: Parts, batch: Batch) -> list[Sets]:
        own, count = parts.guarantee.confidence, sum(map(len, self.held_out))
        ranks = [self.rank if level == own else checked_rank(count, level) for level in batch.confidences]
        if parts.classes is not None:
            below, outputs = self._count_below_labels(parts, batch.X)
            likeliest = np.argmax(outputs.probabilities, axis=1)
            each = [LabelSets(below < rank, parts.classes) for rank in ranks]
            return [parts.guarantee.finish(sets, outputs, likeliest.take) for sets in each]
        blocks = row_blocks(table_length(batch.X), len(self.held_out), _OUTPUTS_AT_ONCE)
        found = [self._intervals(parts, take_rows(batch.X, rows), ranks) for rows in blocks]
        return [join_intervals([block[level] for block in found]) for level in range(len(ranks))]

    def p_values(self, parts: Parts, batch: Batch) -> np.ndarray:
        count = sum(map(len, self.held_out))
        if parts.classes is not None:
            below, outputs = self._count_below_labels(parts, batch.X)
            table = (count + 1 - below) / (count + 1)
            return (
                table if batch.y is None else table[np.arange(len(table)), encode_targets(batch.y, outputs)]
            )
        y, possible = check_targets(batch.y, parts.task), np.ones(table_length(batch.X))

        def scores(outputs: Outputs) -> np.ndarray:
            possible[:] = parts.guarantee.rule_out(possible, outputs, encode_targets(y, outputs))
            return parts.score.scores(outputs, y, parts.guarantee.seed)

        below = count_below(self.held_out, map(scores, _each_fold(parts, batch.X)))
        return possible * (count + 1 - below) / (count + 1)

    def distributions(self, parts: Parts, batch: Batch) -> Distributions:
        if self.residuals is None:
            raise lacking("signed residuals", "distributions")
        stacked, count = parts.member_outputs(batch.X), table_length(batch.X)
        system = CrossSystem(self.residuals, partial(_residual_map, parts.score, stacked), count)
        return Distributions(system, count, parts.guarantee.support_of(stacked))

    def to_state(self) -> dict[str, Any]:
        return dict(vars(self))

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls(**state)

    def _count_below_labels(self, parts: Parts, X: TableLike) -> tuple[np.ndarray, Any]:
        """(n, K) how many rows score below each label, and outputs with the sums of the probabilities."""
        score: Any = parts.score
        assert parts.classes is not None
        total = np.zeros((table_length(X), len(parts.classes)))

        def label_scores(outputs: Outputs) -> np.ndarray:
            assert outputs.probabilities is not None
            total[:] += outputs.probabilities
            return score.label_scores(outputs, parts.guarantee.seed)

        below = count_below(self.held_out, map(label_scores, _each_fold(parts, X)))
        return below, Outputs(probabilities=total, classes=parts.classes)

    def _intervals(self, parts: Parts, X: TableLike, ranks: list[int]) -> list[Any]:
        stacked: Any = parts.member_outputs(X)
        count = table_length(X)

        def hulls(folds: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
            sets: Any = parts.score.sets(_under_folds(stacked, folds), thresholds)
            return sets.hull()

        def mean_prediction(rows: np.ndarray) -> np.ndarray:
            return stacked.prediction.reshape(-1, count).mean(axis=0)[rows]

        each = [IntervalSets(cross_bounds(self.held_out, hulls, count, rank)) for rank in ranks]
        return [parts.guarantee.finish(sets, stacked, mean_prediction) for sets in each]


def _each_fold(parts: Parts, X: TableLike) -> Iterator[Outputs]:
    """One fold's outputs at a time, so that memory does not grow with the folds."""
    return (member.outputs(X, parts.guarantee.confidence, parts.score_name) for member in parts.model.members)


def _under_folds(stacked: Outputs, folds: np.ndarray) -> Outputs:
    """From the stacked outputs of all folds' models for n rows, each row's under one of (n,) folds."""
    return stacked[folds * len(folds) + np.arange(len(folds))]


def _residual_map(score: Score, stacked: Outputs, folds: np.ndarray) -> ResidualMap:
    return score.residual_map(_under_folds(stacked, folds))
