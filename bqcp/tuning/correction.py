"""The last step, and the only one that the guarantee rests on: split conformal on untouched rows."""

from dataclasses import dataclass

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

    def calibrate_score(score: Score, thresholds: np.ndarray, warn: bool) -> Calibration:
        searched = objective.by_label(thresholds)
        if isinstance(searched, dict):  # leave out the classes that the search had no rows of
            searched = {label: threshold for label, threshold in searched.items() if np.isfinite(threshold)}
        return calibrate(
            score,
            outputs,
            y,
            settings.guarantee,
            groups=rows.groups,
            per_class=settings.per_class,
            weights=rows.weights,
            offsets=searched if settings.pooled and isinstance(searched, dict) else None,
            floor=searched if settings.correction == "widen" else None,
            warn=warn,
        )

    calibration = calibrate_score(selection.score, selection.thresholds, warn=True)
    untuned = calibration if selection.is_default_model else None
    if selection.is_default_model and selection.score != selection.default_score:
        default = selection.default_score
        untuned = calibrate_score(default, objective.thresholds(default), warn=False)
    weights = np.ones(len(rows)) if rows.weights is None else rows.weights
    return Correction(calibration, untuned, rows, Sample(outputs, y[None], rows.groups, weights))
