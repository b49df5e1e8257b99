"""Sets from a posterior predictive with no held-out rows: full conformal Bayes, and credible sets."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bqcp.conformal.full_bayes import (
    FittedRows,
    LikelihoodTable,
    credible_sets,
    full_intervals,
    full_mask,
    warn_if_degenerate,
)
from bqcp.conformal.guarantee import Guarantee
from bqcp.conformal.nested import Score
from bqcp.conformal.outputs import Outputs
from bqcp.conformal.scores import resolve_score
from bqcp.conformal.sets import LabelSets, Sets
from bqcp.conformal.targets import encode_targets
from bqcp.conformal.threshold import checked_rank
from bqcp.models.model import Model
from bqcp.models.protocols import HasLikelihoods, implements
from bqcp.predictors.correction import Correction
from bqcp.predictors.parts import Calibrator, Parts, rows_hash
from bqcp.tables.rows import Rows


@dataclass(frozen=True, eq=False)
class FullBayesCalibrator(Calibrator):
    """Full conformal prediction on the rows that the posterior was fitted on, by reweighting its draws."""

    correction = Correction.FULL

    fitted: FittedRows

    @classmethod
    def calibrate(cls, parts: Parts, rows: Rows, folds: Any) -> Parts:
        model, outputs, score = _posterior_predictive(cls.correction.value, parts, rows)
        if not implements(model.estimator, HasLikelihoods):
            kind = type(model.estimator).__name__
            raise TypeError(f"method='full' needs posterior draws, as a PyroPosterior has; got {kind}")
        X = model.arrange(rows.X)
        if model.fitted_on is not None and model.fitted_on != rows_hash(X, rows.targets):
            raise ValueError("method='full' needs the very rows that the model was fitted on")
        targets, likelihoods = encode_targets(rows.y, outputs), model.estimator.likelihoods(X)
        parts.guarantee.support_of(outputs).check(targets)
        if not likelihoods.exact:
            warnings.warn(
                "method='full' has its guarantee only for draws from the true posterior, such as MCMC's, and "
                "these come from an approximation; method='split' keeps its guarantee for any model",
                stacklevel=3,
            )
        fitted = FittedRows.of(likelihoods, targets, checked_rank(len(targets), parts.guarantee.confidence))
        return parts.calibrated(model, score, cls(fitted), rows.X, outputs)

    def sets(self, parts: Parts, rows: Rows, confidences: Sequence[float]) -> list[Sets]:
        outputs = parts.outputs(rows.X)
        likelihoods = parts.model.estimator.likelihoods(parts.model.arrange(rows.X))
        return [self._sets(parts.guarantee, outputs, likelihoods, level) for level in confidences]

    def p_values(self, parts: Parts, rows: Rows) -> np.ndarray:
        outputs = parts.outputs(rows.X)
        likelihoods = parts.model.estimator.likelihoods(parts.model.arrange(rows.X))
        if rows.y is None:
            return self.fitted.p_values(
                likelihoods, np.tile(np.arange(len(outputs.labels)), (len(outputs), 1))
            )
        y = encode_targets(rows.y, outputs)
        return parts.guarantee.rule_out(self.fitted.p_values(likelihoods, y[:, None])[:, 0], outputs, y)

    def _sets(
        self, guarantee: Guarantee, outputs: Any, likelihoods: LikelihoodTable, confidence: float
    ) -> Sets:
        fitted = self.fitted
        if confidence != guarantee.confidence:
            fitted = replace(fitted, rank=checked_rank(len(fitted.peaks), confidence))
        sets: Any
        if outputs.density is not None:
            sets, sizes = full_intervals(fitted, likelihoods, outputs.density)
            sets = guarantee.finish(sets, outputs, lambda rows: outputs.prediction[rows])
        else:
            mask, sizes = full_mask(fitted, likelihoods, len(outputs.labels))
            sets = LabelSets(mask, outputs.labels)
            sets = guarantee.finish(sets, outputs, lambda rows: outputs.probabilities[rows].argmax(axis=1))
        warn_if_degenerate(sizes, fitted.relative.shape[1])
        sets.effective_sample_size = sizes
        return sets

    def to_state(self) -> dict[str, Any]:
        return dict(vars(self.fitted))

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls(FittedRows(**state))


@dataclass(frozen=True)
class CredibleCalibrator(Calibrator):
    """The model's own credible sets. They learn nothing from the rows, and carry no guarantee."""

    correction = Correction.CREDIBLE

    @classmethod
    def calibrate(cls, parts: Parts, rows: Rows, folds: Any) -> Parts:
        model, outputs, score = _posterior_predictive(cls.correction.value, parts, rows)
        return parts.calibrated(model, score, cls(), rows.X, outputs)

    def sets(self, parts: Parts, rows: Rows, confidences: Sequence[float]) -> list[Sets]:
        outputs = parts.outputs(rows.X)
        support = parts.guarantee.support_of(outputs)
        return [support.cut(credible_sets(outputs, confidence)) for confidence in confidences]


def _posterior_predictive(method: str, parts: Parts, rows: Rows) -> tuple[Model, Outputs, Score]:
    """The model, its outputs, and the score that ranks targets by their predictive density."""
    name = "density" if parts.task.is_real else "lac"
    if parts.conformity_score not in ("auto", name):
        raise ValueError(
            f"method={method!r} ranks targets by the posterior predictive: leave out conformity_score"
        )
    model, outputs = parts.model.on_calibration_rows(rows, parts.guarantee.confidence, name)
    if outputs.density is None and outputs.probabilities is None:
        raise TypeError(f"method={method!r} needs a model with a predictive density, such as a PyroPosterior")
    return model, outputs, resolve_score(name, outputs)
