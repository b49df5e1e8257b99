"""The last step, and the only one that the guarantee rests on: split conformal on untouched rows."""

import warnings
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bqcp.conformal.calibration import calibrate
from bqcp.conformal.fitted import Calibration
from bqcp.conformal.scores import Score
from bqcp.conformal.targets import encode_targets
from bqcp.tables.labels import name_labels
from bqcp.tables.rows import Rows
from bqcp.tuning.data import outputs_for
from bqcp.tuning.objective import Sample
from bqcp.tuning.problem import Selection


@dataclass(frozen=True)
class Corrected:
    """The final thresholds, and the calibration rows that were scored to find them."""

    calibration: Calibration
    untuned: Calibration | None  # the default score's, if the model is the default; it decides nothing
    rows: Rows
    sample: Sample


def correct(selection: Selection, rows: Rows, classes: np.ndarray | None) -> Corrected:
    """Calibrate the selected model and score. `classes` lists every class, even one that only `rows` have."""
    objective, settings = selection.objective, selection.objective.settings
    outputs = outputs_for(settings, selection.model, rows, selection.score.name, classes)
    if selection.scale is not None:
        outputs = selection.scale.add_to(outputs, rows.X)
    if rows.clusters is not None:
        kept = rows.scored(settings.seed)
        outputs, rows = outputs[kept], rows.take(kept)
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
        usual = calibrate_for(settings.guarantee, floor=floor, warn=warn)
        if raised is None:
            return usual
        # A higher threshold keeps the guarantee, whatever rows it comes from.
        higher = replace(settings.guarantee, confidence=raised, assurance=None)
        for_slices = calibrate_for(higher, floor=floor, warn=False)
        _warn_if_out_of_reach(for_slices, usual, raised)
        return calibrate_for(settings.guarantee, floor=_as_floor(for_slices), warn=False)

    calibration = calibrate_score(
        selection.score, selection.thresholds, selection.raised_confidence, warn=True
    )
    untuned = calibration if selection.is_default_model else None
    is_tuned = selection.score != selection.default_score or selection.raised_confidence is not None
    if selection.is_default_model and is_tuned:
        default = selection.default_score
        untuned = calibrate_score(default, objective.thresholds(default), None, warn=False)
    weights = np.ones(len(rows)) if rows.weights is None else rows.weights
    return Corrected(calibration, untuned, rows, Sample(outputs, y[None], rows.groups, weights))


def _as_floor(calibration: Calibration) -> float | dict:
    """The finite thresholds, and in place of an infinite one the floor that it already had.

    Two tails share one floor, which is the larger of theirs.
    """
    assert calibration.ranked is not None
    thresholds = calibration.table.max(axis=1)
    floors = np.where(np.isfinite(thresholds), thresholds, calibration.ranked.floors).tolist()
    return floors[0] if calibration.by is None else dict(zip(calibration.labels, floors, strict=True))


def _warn_if_out_of_reach(for_slices: Calibration, usual: Calibration, raised: float) -> None:
    """Name the thresholds that cannot be raised. Those that are infinite anyway have their own warning."""
    stuck = np.isposinf(for_slices.table).any(axis=1) & ~np.isposinf(usual.table).all(axis=1)
    if not stuck.any():
        return
    labels = [usual.labels[position] for position in np.flatnonzero(stuck)]
    where = "" if usual.by is None else f" to {usual.by} {name_labels(labels)}"
    warnings.warn(
        f"min_slice_coverage is not applied{where}: it takes a confidence of {raised:.4g}, for which there "
        "are too few calibration rows; the guarantee still holds",
        stacklevel=1,
    )
