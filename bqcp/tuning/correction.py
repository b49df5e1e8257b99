"""The last step, and the only one that the guarantee rests on: split conformal on untouched rows."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bqcp.conformal.calibration import calibrate
from bqcp.conformal.fitted import Calibration
from bqcp.conformal.scores import Score
from bqcp.conformal.splits import one_per_cluster
from bqcp.conformal.targets import encode_targets
from bqcp.tuning.data import outputs_for
from bqcp.tuning.objective import Sample
from bqcp.tuning.problem import Selection
from bqcp.tuning.rows import LabelledRows


@dataclass(frozen=True)
class Correction:
    """The final thresholds, and the calibration rows that were scored to find them."""

    calibration: Calibration
    untuned: Calibration | None  # the default score's, if the model is the default; it decides nothing
    rows: LabelledRows
    sample: Sample


def correct(selection: Selection, rows: LabelledRows, classes: np.ndarray | None) -> Correction:
    """Calibrate the selected model and score. `classes` lists every class, even one that only `rows` have."""
    objective, settings = selection.objective, selection.objective.settings
    outputs = outputs_for(settings, selection.model, rows, selection.score.name, classes)
    if selection.scale is not None:
        outputs = selection.scale.add_to(outputs, rows.X)
    if rows.clusters is not None:
        kept = one_per_cluster(rows.clusters, settings.seed)
        outputs, rows = outputs[kept], rows[kept]
    y = encode_targets(rows.y, outputs)

    def calibrate_score(
        score: Score, thresholds: np.ndarray, raised: float | None, warn: bool
    ) -> Calibration:
        searched = objective.by_label(thresholds)
        if isinstance(searched, dict):  # leave out the classes that the search had no rows of
            searched = {label: threshold for label, threshold in searched.items() if np.isfinite(threshold)}
        calibrate_for = partial(
            calibrate,
            score,
            outputs,
            y,
            groups=rows.groups,
            per_class=settings.per_class,
            weights=rows.weights,
            offsets=searched if settings.pooled and isinstance(searched, dict) else None,
        )
        floor = searched if settings.correction == "widen" else None
        if raised is not None:  # A higher threshold keeps the guarantee, whatever rows it comes from.
            higher = replace(settings.guarantee, confidence=raised, assurance=None)
            floor = _as_floor(calibrate_for(higher, floor=floor, warn=False))
        return calibrate_for(settings.guarantee, floor=floor, warn=warn)

    calibration = calibrate_score(
        selection.score, selection.thresholds, selection.raised_confidence, warn=True
    )
    untuned = calibration if selection.is_default_model else None
    is_tuned = selection.score != selection.default_score or selection.raised_confidence is not None
    if selection.is_default_model and is_tuned:
        default = selection.default_score
        untuned = calibrate_score(default, objective.thresholds(default), None, warn=False)
    weights = np.ones(len(rows)) if rows.weights is None else rows.weights
    return Correction(calibration, untuned, rows, Sample(outputs, y[None], rows.groups, weights))


def _as_floor(calibration: Calibration) -> float | dict:
    """The finite thresholds. Two tails share one floor, which is the larger of theirs."""
    floors = np.nan_to_num(calibration.table.max(axis=1), posinf=-np.inf, neginf=-np.inf).tolist()
    return floors[0] if calibration.by is None else dict(zip(calibration.labels, floors, strict=True))
