"""CV+: one model for each fold, each of which scores the rows that it was not fitted on."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import clone

from bqcp.conformal.blocks import row_blocks
from bqcp.conformal.cross import cross_bounds, cross_mask
from bqcp.conformal.outputs import Outputs
from bqcp.conformal.sets import IntervalSets, LabelSets, Sets, join_intervals
from bqcp.conformal.targets import check_targets, encode_targets
from bqcp.conformal.threshold import check_scores, checked_rank
from bqcp.models.adapt import adapt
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

    @classmethod
    def calibrate(cls, parts: Parts, batch: Batch) -> Parts:
        template = adapt(parts.template)
        if template.is_frozen:
            raise ValueError("method='cv+' fits the model once a fold, so it cannot be frozen or precomputed")
        task, seed, confidence = parts.task, parts.guarantee.seed, parts.guarantee.confidence
        X, y = batch.X, check_targets(batch.y, task)
        classes = np.unique(y) if task == "classification" else None
        estimators, held_out = [], []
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
        calibrator = cls(held_out, checked_rank(sum(map(len, held_out)), confidence))
        return parts.calibrated(FoldModels(estimators, task, classes), parts.score, calibrator, X)

    def sets(self, parts: Parts, batch: Batch) -> Sets:
        if parts.classes is not None:
            return self._label_sets(parts, parts.classes, batch.X)
        X = batch.X
        blocks = row_blocks(table_length(X), len(self.held_out), _OUTPUTS_AT_ONCE)
        return join_intervals([self._intervals(parts, take_rows(X, rows)) for rows in blocks])

    def to_state(self) -> dict[str, Any]:
        return {"held_out": self.held_out, "rank": self.rank}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls(**state)

    def _label_sets(self, parts: Parts, classes: np.ndarray, X: TableLike) -> Sets:
        score: Any = parts.score
        total = np.zeros((table_length(X), len(classes)))

        def label_scores() -> Iterator[np.ndarray]:
            """One fold at a time, so that memory does not grow with the folds."""
            for member in parts.model.members:
                outputs = member.outputs(X, parts.guarantee.confidence, score.name)
                total[:] += outputs.probabilities
                yield score.label_scores(outputs, parts.guarantee.seed)

        sets = LabelSets(cross_mask(self.held_out, label_scores(), self.rank), classes)
        return parts.guarantee.finish(sets, Outputs(), lambda rows: total[rows].argmax(axis=1))

    def _intervals(self, parts: Parts, X: TableLike) -> Any:
        stacked: Any = parts.member_outputs(X)
        count = table_length(X)

        def hulls(folds: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
            sets: Any = parts.score.sets(stacked[folds * count + np.arange(count)], thresholds)
            return sets.hull()

        sets = IntervalSets(cross_bounds(self.held_out, hulls, count, self.rank))
        return parts.guarantee.finish(
            sets, stacked, lambda rows: stacked.prediction.reshape(-1, count).mean(axis=0)[rows]
        )
