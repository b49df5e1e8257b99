"""A calibrated predictor as a folder of plain data, and back. docs/formats.md describes the folder."""

import hashlib
import warnings
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import bqcp
from bqcp.conformal.calibration import Calibration
from bqcp.conformal.custom_score import CustomScore
from bqcp.conformal.labels import plain
from bqcp.conformal.outputs import Outputs
from bqcp.conformal.scores import resolve_score, score_from_state
from bqcp.models.builtin import model_from_state, model_to_state
from bqcp.predictors import sketch
from bqcp.predictors.base import ConformalPredictor
from bqcp.predictors.classifier import ConformalClassifier
from bqcp.predictors.methods import METHODS, CrossPlus
from bqcp.predictors.regressor import ConformalRegressor
from bqcp.storage.files import write_together
from bqcp.storage.state import newer_format, pack, unpack

VERSION = 1
PREDICTOR, REPORT, STUDY = "predictor.npz", "report.html", "study.sqlite"

_SETTINGS = ("confidence", "assurance", "seed", "allow_empty", "max_risk", "max_loss", "risk_method")
_OWN = {"model": "a model", "conformity_score": "a score", "loss": "a loss"}


def save(predictor: ConformalPredictor, folder: str | PathLike) -> None:
    """All that `load` needs is one file, which is renamed into place last."""
    predictor._check_calibrated()
    folder, state = Path(folder), _to_state(predictor)
    if folder.is_file():
        raise NotADirectoryError(f"a predictor is saved as a folder, but {folder} is a file")
    ours, files = _written_earlier(folder), {}
    if predictor.report is not None:
        files[REPORT] = predictor.report.html().encode()
    study, path = predictor.study, (folder / STUDY).resolve()
    if study is not None and (study._path is None or Path(study._path).resolve() != path):
        if STUDY in ours or not path.exists():
            files[STUDY] = study._snapshot()
        else:
            warnings.warn(f"{path} holds other work and was kept; this study was not saved", stacklevel=3)
    state["files"] = ours | {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    files[PREDICTOR] = pack(state)
    folder.mkdir(parents=True, exist_ok=True)
    write_together({folder / name: data for name, data in files.items()})
    if REPORT in ours and REPORT not in files:  # it describes the predictor that was just replaced
        (folder / REPORT).unlink()


def load(
    folder: str | PathLike, *, model: Any = None, conformity_score: Any = None, loss: Any = None
) -> ConformalRegressor | ConformalClassifier:
    """The predictor that was saved in a folder. No code from the folder is run.

    Args:
        folder: what `save` or a command's `--out` wrote.
        model: the saved predictor's `model_`, if that was your own. One that evidently differs is refused.
        conformity_score, loss: your own score object and loss function, if the predictor had them.
    """
    path = Path(folder) / PREDICTOR
    state = _read(path)
    given = {"model": model, "conformity_score": conformity_score, "loss": loss}
    for name, value in given.items():
        if name in state["own"] and value is None:
            raise ValueError(
                f"this predictor has {_OWN[name]} of your own ({state['own'][name]}), which is code and was "
                f"not saved; pass it again, as load(folder, {name}=...)"
            )
        # Naming "precomputed" again, say, does no harm.
        if name not in state["own"] and value is not None and not _is_named(state, name, value):
            raise ValueError(f"{folder} holds all that it needs as its {name}: leave out {name}=")
    if "model" in state["own"] and state["sketch"] and (change := sketch.difference(state["sketch"], model)):
        raise ValueError(f"this is not the model that was calibrated ({change}); pass the predictor's model_")
    try:
        return _from_state(state, model, conformity_score, loss)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} cannot be loaded: it is damaged, or newer than this bqcp ({error!r})"
        ) from error


def _to_state(predictor: ConformalPredictor) -> dict[str, Any]:
    method, score, own = predictor._method, predictor.score_, {}
    models = predictor.model_ if isinstance(method, CrossPlus) else [predictor.model_]
    model_states = [model_to_state(model) for model in models]
    if model_states[0] is None:
        own["model"] = type(predictor.model_).__name__
    if isinstance(score, CustomScore):
        own["conformity_score"] = _name(score.function)
    if callable(predictor.loss):
        own["loss"] = _name(predictor.loss)
    guarantee, classes = predictor._guarantee(), getattr(predictor, "classes_", None)
    return {
        "format": "bqcp predictor",
        "version": VERSION,
        "written_by": bqcp.__version__,
        "task": predictor._task,
        "settings": {
            name: _setting(getattr(predictor, name), getattr(guarantee, name, None)) for name in _SETTINGS
        },
        "own": own,
        "models": None if "model" in own else model_states,
        "sketch": predictor._sketch,
        "classes": [plain(label) for label in classes]
        if classes is not None and classes.dtype == object
        else classes,
        "score": _custom_state(score) if isinstance(score, CustomScore) else score.to_state(),
        "score_name": predictor.conformity_score if isinstance(predictor.conformity_score, str) else None,
        "loss": None if "loss" in own else predictor.loss,
        "method": "split" if method is None else method.name,
        "calibration": (method or predictor.calibration_).to_state(),
        "fitted_on": predictor._fitted_on,
        "had_quantiles": predictor._had_quantiles,
        "report": None if predictor.report is None else predictor.report._to_state(),
        "notes": predictor._notes,
    }


def _from_state(state: dict[str, Any], model: Any, function: Any, loss: Any) -> Any:
    task, classes, is_cross = state["task"], state["classes"], state["method"] == CrossPlus.name
    if isinstance(classes, list):
        classes = pd.Series([plain(label) for label in classes], dtype=object).to_numpy()
    if "model" in state["own"]:
        unfitted = model[0] if is_cross else model
    else:
        models = [model_from_state(part) for part in state["models"]]
        model, unfitted = models if is_cross else models[0], state["models"][0]["name"]
    if "conformity_score" in state["own"]:
        table = None if classes is None else np.empty((0, len(classes)))
        layout = Outputs(probabilities=table, classes=classes, multilabel=task == "multilabel")
        score = resolve_score(function, layout).set_params(**state["score"]["params"])
    else:
        score = score_from_state(state["score"])
    predictor = (ConformalRegressor if task == "regression" else ConformalClassifier)(
        unfitted,
        conformity_score=state["score_name"] or score,
        loss=state["loss"] or loss,
        **state["settings"],
    )
    if state["method"] == "split":
        predictor._adopt(model, score, Calibration.from_state(state["calibration"]), classes, task)
    else:
        predictor._adopt(
            model, score, None, classes, task, METHODS[state["method"]].from_state(state["calibration"])
        )
    predictor._fitted_on, predictor._notes = state["fitted_on"], state["notes"]
    predictor._sketch, predictor._had_quantiles = state["sketch"], state["had_quantiles"]
    if state["report"] is not None:
        from bqcp.report.report import Report

        predictor.report = Report._from_state(state["report"])
    return predictor


def _read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"{path.parent} is not a saved predictor: it has no {PREDICTOR}")
    try:
        state = unpack(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} cannot be loaded: {error}") from error
    match state:
        case {"format": "bqcp predictor", "version": int(version)} if version > VERSION:
            raise ValueError(newer_format(str(path), version, VERSION))
        case {"format": "bqcp predictor", "own": dict(), "files": dict(), "sketch": dict() | None}:
            return state
    raise ValueError(f"{path} is damaged, or is not a saved predictor")


def _written_earlier(folder: Path) -> dict[str, str]:
    """The hashes of the report and the study, where they are still as the last save left them."""
    try:
        recorded = _read(folder / PREDICTOR)["files"]
    except (FileNotFoundError, ValueError):
        return {}
    present = [name for name in (REPORT, STUDY) if name in recorded and (folder / name).is_file()]
    hashes = {name: hashlib.sha256((folder / name).read_bytes()).hexdigest() for name in present}
    return {name: digest for name, digest in hashes.items() if digest == recorded[name]}


def _custom_state(score: CustomScore) -> dict[str, Any]:
    """The plain parameters, which tuning may have changed, to be set on the object that `load` gets."""
    params = score.get_params().items()
    return {
        "params": {key: value for key, value in params if isinstance(value, int | float | str | np.number)}
    }


def _setting(given: Any, checked: Any) -> Any:
    """A float32 confidence is stored as the decimal that it was read as."""
    return given if given is None or checked is None else checked


def _is_named(state: dict[str, Any], name: str, value: Any) -> bool:
    saved = state["models"][0] if name == "model" else state["score"]
    return isinstance(value, str) and value == (state["loss"] if name == "loss" else saved["name"])


def _name(function: Any) -> str:
    return getattr(function, "__name__", type(function).__name__)
