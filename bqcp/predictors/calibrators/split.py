"""Thresholds from rows that the model has not seen: split conformal prediction, and risk control."""

import warnings
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from bqcp.conformal.box_score import BoxScore
from bqcp.conformal.calibration import Calibration, at_confidence, calibrate, distributions, p_values
from bqcp.conformal.distributions import Distributions
from bqcp.conformal.guarantee import Guarantee
from bqcp.conformal.interval_scores import TwoTailed
from bqcp.conformal.nested import Score
from bqcp.conformal.outputs import Outputs
from bqcp.conformal.sets import Sets
from bqcp.conformal.targets import encode_targets
from bqcp.predictors.arguments import rows_hash
from bqcp.predictors.parts import Batch, Parts
from bqcp.tables.rows import one_per_cluster

# The share of the rows that find the proportions of a box, and the number past which more would gain little.
_SHAPING_SHARE, _MOST_SHAPING_ROWS = 0.25, 500


@dataclass(frozen=True, eq=False)
class SplitCalibrator:
    """Each threshold is an order statistic of the calibration scores."""

    name: ClassVar[str] = "split"
    supports: ClassVar[frozenset[str]] = frozenset(
        {"by", "weights", "clusters", "assurance", "multilabel", "boxes"}
    )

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
        kept: slice | np.ndarray = (
            slice(None) if batch.clusters is None else one_per_cluster(batch.clusters, guarantee.seed)
        )
        if isinstance(score, BoxScore) and not score.is_anchored:
            score, kept = _shape_box(score, outputs, targets, np.arange(len(targets))[kept], guarantee)
        calibration = calibrate(
            score,
            outputs if isinstance(kept, slice) else outputs[kept],
            targets[kept],
            guarantee,
            groups=None if batch.groups is None else batch.groups[kept],
            per_class=batch.per_class,
            weights=None if batch.weights is None else batch.weights[kept],
        )
        return parts.calibrated(model, score, cls(calibration, outputs.lower is not None), batch.X, outputs)

    def sets(self, parts: Parts, batch: Batch) -> list[Sets]:
        score, guarantee = parts.score, parts.guarantee
        each = [at_confidence(self.calibration, score, guarantee, c) for c in batch.confidences]
        outputs = self._outputs(parts, batch)
        thresholds = [found.thresholds_for(outputs, batch.groups, batch.weights) for found in each]
        return guarantee.nested_sets(score, outputs, thresholds)

    def p_values(self, parts: Parts, batch: Batch) -> np.ndarray:
        outputs = self._outputs(parts, batch)
        y = None if batch.y is None else encode_targets(batch.y, outputs)
        found = p_values(
            self.calibration, parts.score, outputs, y, parts.guarantee.seed, batch.groups, batch.weights
        )
        return parts.guarantee.rule_out(found, outputs, y)

    def distributions(self, parts: Parts, batch: Batch) -> Distributions:
        outputs = self._outputs(parts, batch)
        return distributions(
            self.calibration, parts.score, outputs, parts.guarantee, batch.groups, batch.weights
        )

    def to_state(self) -> dict[str, Any]:
        return self.calibration.to_state() | {"had_quantiles": self.had_quantiles}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls(Calibration.from_state(state), state["had_quantiles"])

    def _outputs(self, parts: Parts, batch: Batch) -> Outputs:
        if batch.per_class and self.calibration.by != "class":
            raise ValueError("by='class' must be given to conformalize, which sets the thresholds")
        outputs = parts.outputs(batch.X)
        if isinstance(parts.score, TwoTailed) and self.had_quantiles == (outputs.lower is None):
            raise ValueError("X must have the columns lower and upper if, and only if, conformalize had them")
        return outputs


class RiskCalibrator(SplitCalibrator):
    """Each threshold is the smallest whose calibration losses show the guarantee's loss to be controlled."""

    name = "risk"
    supports = frozenset({"by", "clusters", "assurance", "loss", "multilabel", "boxes"})


def _shape_box(
    score: BoxScore, outputs: Outputs, y: np.ndarray, rows: np.ndarray, guarantee: Guarantee
) -> tuple[Score, np.ndarray]:
    """The score with each target's unit from a random few of the rows, and the others, which calibrate.

    Units from the calibration rows themselves would make those rows' scores lower than a new row's.
    """
    count = min(int(_SHAPING_SHARE * len(rows)), _MOST_SHAPING_ROWS, len(rows) - guarantee.rows_needed)
    if count < 1:
        return score, rows
    shaping, others = np.split(np.random.default_rng(guarantee.seed).permutation(rows), [count])
    return score.anchored(outputs[shaping], y[shaping]), np.sort(others)
