"""A stream from a predictor's parts: its model, its score and its calibration scores."""

import os
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from bqcp.conformal.fitted import Calibration
from bqcp.conformal.interval_scores import Absolute
from bqcp.conformal.outputs import Outputs
from bqcp.predictors.calibrators.cross import CrossCalibrator
from bqcp.predictors.calibrators.split import SplitCalibrator
from bqcp.predictors.parts import Parts
from bqcp.streaming.scoring import EarlierScores, StreamSetup, check_streamable, is_standardised
from bqcp.streaming.stream import Stream
from bqcp.streaming.track import StreamKnobs
from bqcp.tables.containers import TableLike

KNOBS_NOTE = "stream"  # the key, among a predictor's notes, of the knobs that `tune` chose


def open_stream(parts: Parts, storage: str | os.PathLike | None) -> Stream:
    calibration, knobs = parts.calibration, parts.notes.get(KNOBS_NOTE)
    by = None if calibration is None else calibration.by
    check_streamable(parts.guarantee, parts.task, by)
    task = "boxes" if parts.model.targets else parts.task
    had_quantiles = isinstance(parts.calibrator, SplitCalibrator) and bool(parts.calibrator.had_quantiles)
    setup = StreamSetup(
        task=task,
        score=parts.score,
        guarantee=parts.guarantee,
        classes=parts.classes,
        by=by,
        labels=[None] if calibration is None else calibration.labels,
        earlier=_cross_scores(parts) if calibration is None else _split_scores(calibration, task),
        standardised=is_standardised(task, parts.score, had_quantiles),
        chosen_knobs=knobs and StreamKnobs(**knobs),
    )
    return Stream(_model_of(parts), setup, storage)


def _model_of(parts: Parts) -> Callable[[TableLike], Outputs]:
    """The folds of CV+ have a mean prediction, but no mean scale or density. One fold gives those."""
    if parts.task != "regression" or isinstance(parts.score, Absolute) or len(parts.model.members) == 1:
        return parts.outputs
    return replace(parts, model=parts.model.members[0]).outputs


def _split_scores(calibration: Calibration, task: str) -> EarlierScores:
    ranked = calibration.ranked
    if ranked is None or (task == "regression" and calibration.residuals is None):
        return EarlierScores()
    # Where the labels share a correction, scores are stored less their label's offset, and without the label.
    values = calibration.residuals if task == "regression" else ranked.scores[:, 0] + ranked.offsets.mean()
    assert values is not None
    places = np.zeros(len(values), dtype=np.intp) if calibration.by is None else ranked.codes
    return EarlierScores(values, places, is_held_out=calibration.weighted is None)


def _cross_scores(parts: Parts) -> EarlierScores:
    """CV+ keeps each fold's scores sorted, so they are shuffled. Other methods keep none."""
    calibrator = parts.calibrator
    if not isinstance(calibrator, CrossCalibrator):
        return EarlierScores()
    folds = calibrator.residuals if parts.task == "regression" else calibrator.held_out
    values = np.concatenate(folds or [np.empty(0)])
    return EarlierScores(np.random.default_rng(parts.guarantee.seed).permutation(values))
