"""A predictor's parts as a folder of plain data, and back. docs/formats.md describes the folder."""

import hashlib
import warnings
from dataclasses import fields, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import bqcp
from bqcp.conformal.box_score import BoxScore
from bqcp.conformal.calibration import Guarantee
from bqcp.conformal.nested import Score
from bqcp.conformal.outputs import Outputs
from bqcp.conformal.scores import CustomScore, resolve_score, score_from_state
from bqcp.models.adapt import adapt
from bqcp.models.builtin import model_from_state
from bqcp.predictors.calibrators import CALIBRATORS
from bqcp.predictors.features import Features
from bqcp.predictors.fitted_model import FittedModel, FoldModels
from bqcp.predictors.parts import Parts
from bqcp.predictors.probe import BuiltinFits, Probe
from bqcp.predictors.saved_study import SavedStudy
from bqcp.predictors.version1 import AttributeSums, gives_only_margins, migrate
from bqcp.report.report import Report, report_from_state, report_to_state
from bqcp.storage import PREDICTOR, REPORT, STUDY
from bqcp.storage.files import is_free, lock_folder, write_safely
from bqcp.storage.state import newer_format, pack, unpack
from bqcp.tables.labels import plain

if TYPE_CHECKING:
    from bqcp.search.study import Study

VERSION = 2

_USERS_CODE = {"model": "a model", "conformity_score": "a score", "loss": "a loss"}


def write_folder(
    folder: str | PathLike, parts: Parts, report: Report | None, study: "Study | SavedStudy | None"
) -> None:
    """All that `load` needs is one file, which is renamed into place last."""
    folder, state = Path(folder), _to_state(parts)
    if folder.is_file():
        raise NotADirectoryError(f"a predictor is saved as a folder, but {folder} is a file")
    state["report"] = None if report is None else report_to_state(report)
    files = {} if report is None else {REPORT: report.html().encode()}
    with lock_folder(folder):
        ours = _written_earlier(folder)
        state["study"] = None
        if study is not None:
            state["study"], study_file = _save_study(study, folder / STUDY, may_replace=STUDY in ours)
            files |= study_file
        if REPORT in files and REPORT not in ours and not is_free(folder / REPORT):
            warnings.warn(
                f"{folder / REPORT} holds other work and was kept; this page was not saved",
                stacklevel=3,
            )
            del files[REPORT]
        state["files"] = ours | {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
        files[PREDICTOR] = pack(state)
        write_safely({folder / name: data for name, data in files.items()}, is_ours=_may_replace)
        if REPORT in ours and REPORT not in files:  # it describes the predictor that was just replaced
            (folder / REPORT).unlink()


def read_folder(
    folder: str | PathLike, model: Any, conformity_score: Any, loss: Any
) -> tuple[Parts, Report | None, SavedStudy | None]:
    """The saved parts, completed with the user's own model, score and loss; the report; the study."""
    path = Path(folder) / PREDICTOR
    state = _read(path)
    _check_users_code(state, folder, {"model": model, "conformity_score": conformity_score, "loss": loss})
    try:
        state = migrate(state) if state["version"] == 1 else state
        parts = _from_state(state, model, conformity_score, loss)
        report = state["report"] and report_from_state(state["report"])
        study = _read_study(state, Path(folder) / STUDY, parts, report)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} cannot be loaded: it is damaged, or newer than this bqcp ({error!r})"
        ) from error
    if change := parts.model_change():
        raise ValueError(f"this is not the model that was calibrated ({change}); pass the predictor's model_")
    is_blind = parts.probe is None or (isinstance(parts.probe, AttributeSums) and not parts.probe.sums)
    if "model" in state["own"] and is_blind:
        warnings.warn(
            f"{folder} holds no rows to check the model on; the guarantee holds only if this is the very "
            "model that was calibrated",
            stacklevel=3,
        )
    return parts, report, study


def _to_state(parts: Parts) -> dict[str, Any]:
    assert parts.calibrator is not None
    score, loss, classes, own = parts.score, parts.guarantee.loss, parts.classes, {}
    if parts.model.is_users:
        own["model"] = type(parts.model.estimator).__name__
    if isinstance(score, CustomScore):
        own["conformity_score"] = _name(score.function)
    if callable(loss):
        own["loss"] = _name(loss)
    settings = [field.name for field in fields(Guarantee) if field.name != "loss"]
    sums = parts.probe if isinstance(parts.probe, AttributeSums) else None
    return {
        "format": "bqcp predictor",
        "version": VERSION,
        "written_by": bqcp.__version__,
        "task": parts.task,
        "settings": {name: getattr(parts.guarantee, name) for name in settings},
        "own": own,
        "models": None
        if "model" in own
        else [adapt(each.estimator).to_state() for each in parts.model.members],
        "features": parts.model.features and vars(parts.model.features),
        "scale": parts.model.scale and parts.model.scale.to_state(),
        "draws": parts.model.draws,
        "probe": _probe_to_state(parts),
        "sketch": sums and {"class": sums.kind, "sums": sums.sums},
        "classes": list(map(plain, classes)) if classes is not None and classes.dtype == object else classes,
        "score": _custom_state(score) if isinstance(score, CustomScore) else score.to_state(),
        "score_name": parts.conformity_score if isinstance(parts.conformity_score, str) else None,
        "keeps_units": isinstance(parts.conformity_score, BoxScore) and parts.conformity_score.is_anchored,
        "loss": None if "loss" in own else loss,
        "method": parts.calibrator.name,
        "calibration": parts.calibrator.to_state(),
        "fitted_on": parts.model.fitted_on,
        "notes": parts.notes,
    }


def _from_state(state: dict[str, Any], estimator: Any, function: Any, loss: Any) -> Parts:
    classes, by_fold = state["classes"], state["method"] == "cv+"
    if isinstance(classes, list):
        classes = np.fromiter(map(plain, classes), dtype=object)
    if "model" in state["own"]:
        estimator = [estimator] if by_fold and not isinstance(estimator, list | tuple) else estimator
        template = estimator[0] if by_fold else estimator
    else:
        estimators = [model_from_state(each) for each in state["models"]]
        estimator, template = estimators if by_fold else estimators[0], state["models"][0]["name"]
    features = state["features"] and Features.from_state(state["features"])
    model = (FoldModels if by_fold else FittedModel)(
        estimator, state["task"], classes, state["fitted_on"], features, draws=state.get("draws")
    )
    if state["sketch"] and state["task"] == "classification" and len(classes) == 3:
        model = replace(model, takes_any_margins=gives_only_margins(template))
    if state.get("scale"):
        from bqcp.models.learned_scale import LearnedScale  # loads scikit-learn's trees

        model = replace(model, scale=LearnedScale.from_state(state["scale"]))
    score = _score_from_state(state, model, function)
    return Parts(
        template=template,
        model=model,
        guarantee=Guarantee(loss=state["loss"] or loss, **state["settings"]),
        conformity_score=_chosen_score(state, score),
        resolved_score=score,
        calibrator=CALIBRATORS[state["method"]].from_state(state["calibration"]),
        probe=_probe_from_state(state) if "model" in state["own"] else BuiltinFits.of(model),
        notes=state["notes"],
    )


def _chosen_score(state: dict[str, Any], score: Score) -> str | Score:
    """The score that `conformalize` starts from. Units that it found itself are found anew each time."""
    if isinstance(score, BoxScore) and not state.get("keeps_units"):
        score = score.unanchored()
    return state["score_name"] or score


def _probe_to_state(parts: Parts) -> dict[str, Any] | None:
    """The probe, if the model still recognises its rows once they have been stored and read back."""
    if not isinstance(parts.probe, Probe):
        return None
    from bqcp.predictors.stored_rows import rows_from_state, rows_to_state  # loads Arrow

    try:
        rows = unpack(pack(rows_to_state(parts.probe.rows)))
        problem = replace(parts.probe, rows=rows_from_state(rows)).difference(parts.probe_outputs)
    except Exception as error:  # any container and any model may be behind these calls
        problem = str(error)
    if problem is None:
        return vars(parts.probe) | {"rows": rows}
    warnings.warn(
        f"rows like those of X cannot be saved ({problem}), so load will not be able to check that it is "
        "given the same model",
        stacklevel=5,
    )
    return None


def _probe_from_state(state: dict[str, Any]) -> Probe | AttributeSums | None:
    if state["probe"] is None:
        return state["sketch"] and AttributeSums(state["sketch"]["class"], state["sketch"]["sums"])
    from bqcp.predictors.stored_rows import rows_from_state  # loads Arrow

    return Probe(**state["probe"] | {"rows": rows_from_state(state["probe"]["rows"])})


def _custom_state(score: CustomScore) -> dict[str, Any]:
    """The plain parameters, which tuning may have changed, to be set on the object that `load` gets."""
    params = score.get_params().items()
    return {
        "params": {key: value for key, value in params if isinstance(value, int | float | str | np.number)}
    }


def _score_from_state(state: dict[str, Any], model: FittedModel, function: Any) -> Score:
    if "conformity_score" not in state["own"]:
        return score_from_state(state["score"])
    table = None if model.classes is None else np.empty((0, len(model.classes)))
    no_rows = Outputs(probabilities=table, classes=model.classes, multilabel=model.task == "multilabel")
    return resolve_score(function, no_rows).set_params(**state["score"]["params"])


def _save_study(
    study: "Study | SavedStudy", path: Path, may_replace: bool
) -> tuple[dict[str, Any] | None, dict[str, bytes]]:
    """The study's entry in the predictor's state, and its file unless that is in place already.

    There is neither if the study is gone, or would replace other work.
    """
    if isinstance(study, SavedStudy):
        origin, snapshot = study.origin, lambda: study.contents
        is_in_place = path.is_file() and path.read_bytes() == study.contents
    else:
        from bqcp.search.study import state_of  # loads torch, as the study has already

        stored = state_of(study)
        origin, snapshot = stored.origin, stored.snapshot
        is_in_place = stored.path is not None and Path(stored.path).resolve() == path.resolve()
    if is_in_place:
        return {"origin": origin}, {}
    if path.exists() and not may_replace:
        warnings.warn(f"{path} holds other work and was kept; this study was not saved", stacklevel=4)
        return None, {}
    try:
        return {"origin": origin}, {STUDY: snapshot()}
    except OSError as error:
        warnings.warn(
            f"the predictor is saved without its study, which cannot be read: {error}", stacklevel=4
        )
        return None, {}


def _read_study(state: dict[str, Any], path: Path, parts: Parts, report: Report | None) -> SavedStudy | None:
    """A folder of version 1 has no entry for its study, but it has a study if it has a report."""
    entry = state.get("study", {"origin": None})
    if entry is None or report is None or not path.is_file():
        return None
    return SavedStudy(
        path.read_bytes(), entry["origin"], parts.model.estimator if report.risk == "posterior" else None
    )


def _check_users_code(state: dict[str, Any], folder: str | PathLike, given: dict[str, Any]) -> None:
    """`load` must be given all of the user's code that the predictor had, and nothing else."""
    for name, value in given.items():
        if name in state["own"] and value is None:
            raise ValueError(
                f"this predictor has {_USERS_CODE[name]} of your own ({state['own'][name]}), which is code "
                f"and was not saved; pass it again, as load(folder, {name}=...)"
            )
        # Naming "precomputed" again, say, does no harm.
        if name not in state["own"] and value is not None and not _is_saved_name(state, name, value):
            raise ValueError(f"{folder} holds all that it needs as its {name}: leave out {name}=")


def _is_saved_name(state: dict[str, Any], name: str, value: Any) -> bool:
    saved = state["models"][0] if name == "model" else state["score"]
    return isinstance(value, str) and value == (state["loss"] if name == "loss" else saved["name"])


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
        case {"format": "bqcp predictor", "version": int(), "own": dict(), "files": dict()}:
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


def _may_replace(path: Path) -> bool:
    """The report and the study were checked already. A predictor's file is known by how it starts.

    That is a zip header of 30 bytes and the name of a state's first member, which a cut-off file still has.
    """
    if path.name != PREDICTOR:
        return True
    with path.open("rb") as file:
        return file.read(40)[30:] == b"state.json"


def _name(function: Any) -> str:
    return getattr(function, "__name__", type(function).__name__)
