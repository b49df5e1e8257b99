"""Predictors from parts that were made elsewhere: by tuning, by labelling, or in a saved folder."""

from collections.abc import Mapping
from os import PathLike
from typing import TYPE_CHECKING, Any

from bqcp.predictors.classifier import ConformalClassifier
from bqcp.predictors.parts import Parts
from bqcp.predictors.regressor import ConformalRegressor
from bqcp.predictors.saving import SavedStudy, read_folder
from bqcp.report.report import Report

if TYPE_CHECKING:
    from bqcp.search.study import ProblemStudy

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


def assemble(
    parts: Parts,
    notes: Mapping[str, Any],
    report: Report | None = None,
    study: "ProblemStudy | SavedStudy | None" = None,
) -> Predictor:
    """The predictor that has these calibrated parts."""
    predictor = (ConformalRegressor if parts.task.is_real else ConformalClassifier).from_parts(parts)
    predictor.notes, predictor.report, predictor.study = notes, report, study
    return predictor
