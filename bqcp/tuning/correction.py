"""The last step, and the only one that the guarantee rests on: split conformal on untouched rows."""

import warnings
from dataclasses import dataclass

import numpy as np

from bqcp.conformal.calibration import Calibration, calibrate
from bqcp.conformal.nested import Score
from bqcp.conformal.outputs import Outputs
from bqcp.conformal.splits import one_per_cluster
from bqcp.conformal.targets import encode_targets
from bqcp.tuning.job import Searched
from bqcp.tuning.objective import Objective, Sample
from bqcp.tuning.rows import Rows


@dataclass(frozen=True)
class Corrected:
    """`untuned` is what the default score gets on the same rows. It is reported, and decides nothing."""

    calibration: Calibration
    untuned: Calibration
    rows: Rows
    sample: Sample
    widened: bool


def correct(searched: Searched, outputs: Outputs, rows: Rows, *, widen: bool) -> Corrected:
    objective, aim = searched.objective, searched.objective.aim
    if rows.clusters is not None:
        kept = one_per_cluster(rows.clusters, aim.guarantee.seed)
        outputs, rows = outputs[kept], rows[kept]
    y = encode_targets(rows.y, outputs)

    def calibrated(score: Score, thresholds: np.ndarray) -> Calibration:
        found = _finite(objective, thresholds)
        return calibrate(
            score,
            outputs,
            y,
            aim.guarantee,
            groups=rows.groups,
            per_class=aim.per_class,
            weights=rows.weights,
            offsets=found if aim.pooled and isinstance(found, dict) else None,
            floor=found if widen else None,
            allow_empty=aim.allow_empty,
        )

    calibration = untuned = calibrated(searched.score, searched.thresholds)
    if searched.score != searched.default_score:
        with warnings.catch_warnings(action="ignore"):
            untuned = calibrated(searched.default_score, objective.thresholds(searched.default_score))
    weights = np.ones(len(rows)) if rows.weights is None else rows.weights
    return Corrected(calibration, untuned, rows, Sample(outputs, y[None], rows.groups, weights), widen)


def _finite(objective: Objective, thresholds: np.ndarray) -> float | dict:
    """The searched thresholds, without those of classes that the search had no rows of."""
    found = objective.named(thresholds)
    return {label: t for label, t in found.items() if np.isfinite(t)} if isinstance(found, dict) else found
