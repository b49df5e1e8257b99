"""Thresholds from rows that the model has not seen: split conformal prediction, and risk control."""

import warnings
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from bqcp.conformal.calibration import Calibration, calibrate
from bqcp.conformal.interval_scores import TwoTailed
from bqcp.conformal.sets import Sets
from bqcp.conformal.splits import one_per_cluster
from bqcp.conformal.targets import encode_targets
from bqcp.predictors.arguments import rows_hash
from bqcp.predictors.parts import Batch, Parts


@dataclass(frozen=True, eq=False)
class SplitCalibrator:
    """Each threshold is an order statistic of the calibration scores."""

    name: ClassVar[str] = "split"
    supports: ClassVar[frozenset[str]] = frozenset({"by", "weights", "clusters", "assurance", "multilabel"})

    calibration: Calibration
    had_quantiles: bool | None  # whether the model gave `lower` and `upper`; None if that was not recorded

    @classmethod
    def calibrate(cls, parts: Parts, batch: Batch) -> Parts:
        guarantee = parts.guarantee
        model, outputs = parts.model.on_calibration_rows(
            batch.X, batch.y, guarantee.confidence, parts.score_name
        )
        targets, score = encode_targets(batch.y, outputs), parts.resolve_score(outputs)
        if model.fitted_on is not None and model.fitted_on == rows_hash(
            model.arrange(batch.X), batch.y, parts.task
        ):
            warnings.warn(
                "these are the rows that the model was fitted on, or the score tuned on, so the sets will be "
                "too small and have no guarantee; conformalize on other rows, or use method='cv+'",
                stacklevel=3,
            )
        kept = slice(None) if batch.clusters is None else one_per_cluster(batch.clusters, guarantee.seed)
        calibration = calibrate(
            score,
            outputs if batch.clusters is None else outputs[kept],
            targets[kept],
            guarantee,
            groups=None if batch.groups is None else batch.groups[kept],
            per_class=batch.per_class,
            weights=None if batch.weights is None else batch.weights[kept],
        )
        return parts.calibrated(model, score, cls(calibration, outputs.lower is not None), batch.X, outputs)

    def sets(self, parts: Parts, batch: Batch) -> Sets:
        if batch.per_class and self.calibration.by != "class":
            raise ValueError("by='class' must be given to conformalize, which sets the thresholds")
        outputs = parts.outputs(batch.X)
        if isinstance(parts.score, TwoTailed) and self.had_quantiles == (outputs.lower is None):
            raise ValueError("X must have the columns lower and upper if, and only if, conformalize had them")
        thresholds = self.calibration.thresholds_for(outputs, batch.groups, batch.weights)
        return parts.guarantee.sets(parts.score, outputs, thresholds)

    def to_state(self) -> dict[str, Any]:
        return self.calibration.to_state() | {"had_quantiles": self.had_quantiles}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls(Calibration.from_state(state), state["had_quantiles"])


class RiskCalibrator(SplitCalibrator):
    """Each threshold is the smallest whose calibration losses show the guarantee's loss to be controlled."""

    name = "risk"
    supports = frozenset({"by", "clusters", "assurance", "loss", "multilabel"})
