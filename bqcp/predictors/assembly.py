"""Whole predictors from parts that were found elsewhere: by tuning, by labelling, or in a saved folder."""

from collections.abc import Mapping
from dataclasses import fields
from os import PathLike
from typing import TYPE_CHECKING, Any

from bqcp.conformal.calibration import Calibration, Guarantee
from bqcp.conformal.nested import Score
from bqcp.conformal.outputs import Outputs
from bqcp.predictors.base import with_parts
from bqcp.predictors.calibrators import split_calibrator
from bqcp.predictors.classifier import ConformalClassifier
from bqcp.predictors.fitted_model import FittedModel
from bqcp.predictors.parts import Parts
from bqcp.predictors.regressor import ConformalRegressor
from bqcp.predictors.saved_study import SavedStudy
from bqcp.predictors.saving import read_folder

if TYPE_CHECKING:
    from bqcp.models.learned_scale import LearnedScale
    from bqcp.report.report import Report
    from bqcp.search.study import Study

Predictor = ConformalRegressor | ConformalClassifier


def load(
    folder: str | PathLike, *, model: Any = None, conformity_score: Any = None, loss: Any = None
) -> Predictor:
    """The predictor that was saved in a folder. No code from the folder is run.

    Args:
        folder: what `save` or a command's `--out` wrote.
        model: the saved predictor's `model_`, if that was your own. It is asked about a few saved rows, and
            refused if it predicts differently.
        conformity_score: your own score object, if the predictor had one.
        loss: your own loss function, if the predictor had one.

    Returns:
        A calibrated `ConformalRegressor` or `ConformalClassifier`.

    Example:
        >>> from bqcp import ConformalRegressor, load
        >>> ConformalRegressor("precomputed").conformalize([0] * 9, range(1, 10)).save("saved")
        >>> load("saved").predict_interval([100]).tolist()
        [[91.0, 109.0]]
    """
    return assemble(*read_folder(folder, model, conformity_score, loss))


def build_predictor(
    model: Any,
    score: Score,
    calibration: Calibration,
    guarantee: Guarantee,
    *,
    task: str,
    X: Any,
    outputs: Outputs,
    template: Any = None,
    scale: "LearnedScale | None" = None,
    score_name: str | None = None,
    fitted_on: str | None = None,
    notes: Mapping[str, Any] | None = None,
    report: "Report | None" = None,
    study: "Study | None" = None,
) -> Predictor:
    """A predictor with thresholds that a workflow found. The score becomes its parameter, knobs and all.

    Args:
        model: the fitted model.
        X: rows as the model takes them, best the calibration rows. A few are kept to recognise the model.
        outputs: the model's outputs for X.
        template: the model that a later `fit` clones, if that is not `model`.
        scale: what gives the model's outputs their scale, if the model does not.
        score_name: the predictor's parameter in place of the score. A later `fit` drops a learned scale, so
            the score that reads one is left as "auto".
        fitted_on: the `rows_hash` of the rows that the model was fitted or the score tuned on.
    """
    fitted = FittedModel(model, task, outputs.classes, fitted_on, scale=scale)
    parts = Parts(
        model if template is None else template,
        fitted,
        guarantee,
        score_name or score,
        notes=dict(notes or {}),
    )
    calibrator = split_calibrator(guarantee.loss)(calibration, outputs.lower is not None)
    return assemble(parts.calibrated(fitted, score, calibrator, X, outputs), report, study)


def assemble(
    parts: Parts, report: "Report | None" = None, study: "Study | SavedStudy | None" = None
) -> Predictor:
    """The predictor that has these parts."""
    kind = ConformalRegressor if parts.task == "regression" else ConformalClassifier
    settings = {field.name: getattr(parts.guarantee, field.name) for field in fields(parts.guarantee)}
    if parts.task != "regression":
        del settings["support"]
    predictor = kind(parts.template, conformity_score=parts.conformity_score, **settings)
    return with_parts(predictor, parts, report, study)
