"""What must be the same for stored work to be reused: the call's arguments, and what the user's code does.

A hash of a function's source misses the globals and helpers that it reads. So these are hashed too, and the
user's code is also run on a few fixed inputs, which reveals what reaches it by any other way.
"""

import copy
import os
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

from bqcp.conformal.outputs import NormalMixture, Outputs
from bqcp.conformal.scores import SCORES, make_score, resolve_score
from bqcp.conformal.targets import encode_targets
from bqcp.conformal.tasks import Task
from bqcp.models.model import Factory
from bqcp.predictors.probe import summarise
from bqcp.search.space import Space
from bqcp.storage.fingerprint import fingerprint, used_by
from bqcp.storage.identity import agree
from bqcp.tables.rows import Rows
from bqcp.tuning.candidates import Candidates
from bqcp.tuning.cross_validation import DEFAULT_FOLDS
from bqcp.tuning.fit_params import FitParams
from bqcp.tuning.settings import Settings

_ROW_FIELDS = ("X", "y", "groups", "clusters", "weights")
_GUARANTEE_FIELDS = ("confidence", "assurance", "max_risk", "max_loss", "risk_method", "seed")
_PROBE_ROWS = 256
_PROBE_POSITIONS = (0.25, 0.75)  # along every knob's range; a model function is called at each
_VERSION_1_PROBE_ROWS = 32


def describe_call(settings: Settings, rows: Rows, calibration_count: int) -> dict[str, Any]:
    """The arguments that a resumed call must repeat. The budget, workers and correction may change.

    Stored files hold these keys. A key that is added later must be None for the calls that they describe.
    """
    candidates, guarantee = settings.candidates, settings.guarantee
    is_frozen = rows.outputs is not None  # such a model is known by its outputs alone
    return {
        **{f"the hash of {name}": fingerprint(getattr(rows, name)) for name in _ROW_FIELDS},
        "the hash of the model": None if is_frozen else fingerprint([candidates.model.estimator]),
        "the hash of the score": fingerprint([candidates.score, candidates.score_space is None]),
        "space": Space(candidates.model_space | (candidates.score_space or {})).identity(),
        **{name: getattr(guarantee, name) for name in _GUARANTEE_FIELDS},
        "loss": guarantee.loss and fingerprint(guarantee.loss),
        "task": settings.task.name,
        "risk": settings.risk,
        "constraint": settings.constraint,
        "per class": settings.per_class,
        "pooled": settings.pooled,
        "allow_empty": guarantee.allow_empty,
        "support": guarantee.support and str(guarantee.support),
        "calibration rows": calibration_count,
        "the hash of fit_params": _hash_if(
            rows.fit_params or settings.fit_params != FitParams(), [rows.fit_params, settings.fit_params]
        ),
        "the hash of cv": _hash_if(settings.cv != DEFAULT_FOLDS, settings.cv),
        "the hash of start": _hash_if(candidates.starts, candidates.starts),
        "the hash of time": _hash_if(rows.schedule is not None, rows.schedule),
        "fidelity": Space(candidates.fidelity).identity() or None,
        "min_slice_coverage": settings.min_slice_coverage,
        # Without a floor, the slices change no trial.
        "the hash of slices": _hash_if(settings.min_slice_coverage and rows.slices is not None, rows.slices),
    }


def origin(settings: Settings, rows: Rows, assigned: np.ndarray) -> str:
    """A hash of all that a trial's result depends on, apart from its params. `assigned` is the split.

    Trials may be reused only where it is the same. With another split, they would have seen calibration rows.
    """
    call, score_space = describe_call(settings, rows, 0), settings.candidates.score_space
    call |= {"space": Space(score_space or {}).identity(), "the hash of start": None}
    call["fidelity"] = list(settings.candidates.fidelity) or None
    given = {name: value for name, value in call.items() if value is not None}
    return fingerprint([given, assigned, _hash_globals(settings)])


def _hash_if(is_given: object, argument: object) -> str | None:
    return fingerprint(argument) if is_given else None


def version_1(settings: Settings, rows: Rows) -> dict[str, str]:
    """The entry by which a file of version 1 knows a frozen model."""
    assert rows.outputs is not None
    said = rows.outputs.prediction if rows.outputs.probabilities is None else rows.outputs.probabilities
    first = np.asarray(said)[:_VERSION_1_PROBE_ROWS].astype(np.float32)
    model = settings.candidates.model.estimator
    if "draws_per_row" in getattr(model, "__dict__", ()):  # A PyroPosterior had no such attribute then.
        model = copy.copy(model)
        del model.draws_per_row
    return {"the hash of the model": fingerprint([model, first])}


def behaviour(settings: Settings, tuning_rows: Rows) -> dict[str, Any]:
    """What the user's model, score and loss do on fixed inputs. An entry is None where that is not known."""
    rows = tuning_rows.take(np.arange(min(len(tuning_rows), _PROBE_ROWS)))
    candidates, guarantee = settings.candidates, settings.guarantee
    found: dict[str, Any] = {
        "the globals or helpers that the model, score or loss reads": _hash_globals(settings)
    }
    if rows.outputs is not None:
        found["the model's outputs"] = summarise(rows.outputs)
    elif isinstance(candidates.model, Factory):
        found["the models that the function builds"] = _hash_built_models(candidates)

    is_own_score = not isinstance(candidates.score, (str, *SCORES.values()))
    if not is_own_score and not callable(guarantee.loss):
        return found
    outputs = _made_up_outputs(rows, settings.task.classes(tuning_rows), settings.task)
    y = encode_targets(rows.y, outputs)
    if is_own_score:
        score = resolve_score(candidates.score, outputs)
        found["the values of the score"] = _if_repeatable(lambda: _column(score.scores(outputs, y)))
    if callable(guarantee.loss):
        plain = resolve_score(make_score(settings.task.plain_score), outputs)
        sets = plain.sets(outputs, np.median(plain.scores(outputs, y)))
        found["the values of the loss"] = _if_repeatable(lambda: _column(guarantee.losses(sets, y)))
    return found


def check_behaviour(stored: dict[str, Any], found: dict[str, Any], path: str | os.PathLike) -> None:
    """Refuse to resume if anything that both runs could observe differs by more than rounding."""
    for name, now in found.items():
        before = stored.get(name)
        if before is None or now is None:
            continue
        if not (before == now if isinstance(now, str) else agree(before, now)):
            raise ValueError(
                f"{path} holds tuning storage for another job: {name} have changed. "
                "Use the same settings, or another file"
            )


def _hash_globals(settings: Settings) -> str:
    """An estimator counts by what its methods read and not by their source, so that a crash can be mended."""
    candidates, model = settings.candidates, settings.candidates.model
    code: list[object] = [candidates.score, settings.guarantee.loss]
    code += filter(callable, settings.fit_params.shared.values())  # such as a metric for early stopping
    if isinstance(model, Factory):
        code.append(model.estimator)
    elif not model.is_frozen:
        for part in (model.estimator, *model.get_params().values()):
            functions = [part, *used_by(type(part)).values()]
            code += filter(None, (used_by(each) for each in functions if isinstance(each, FunctionType)))
    return fingerprint(code, follow_globals=True)


def _hash_built_models(candidates: Candidates) -> str | None:
    """None if the function builds another model each time, as one with random initial weights does."""

    def hash_at(params: dict[str, Any]) -> str:
        return fingerprint(candidates.build(params).estimator)

    default = _if_repeatable(lambda: hash_at({}))
    if default is None:
        return None
    space = Space(candidates.model_space)
    positions = np.repeat(np.array(_PROBE_POSITIONS)[:, None], len(space), axis=1)
    # Single precision drops the last digits, which may differ between versions of NumPy.
    points = [space.decode(tuple(codes)) for codes in space.from_unit(positions).astype(np.float32).tolist()]
    return fingerprint([default, *(_attempt(partial(hash_at, params)) for params in points)])


def _if_repeatable(observe: Callable[[], Any]) -> Any:
    first = _attempt(observe)
    return first if np.array_equal(first, _attempt(observe)) else None


def _attempt(observe: Callable[[], Any]) -> Any:
    """The user's code may refuse made-up inputs. Its real faults are reported when the search meets them."""
    try:
        return observe()
    except Exception:
        return None


def _column(values: np.ndarray) -> np.ndarray:
    """(n,) values as the finite (n, 1) table that `agree` compares."""
    return np.nan_to_num(values, posinf=0, neginf=0)[:, None]


def _made_up_outputs(rows: Rows, classes: np.ndarray | None, task: Task) -> Outputs:
    """Outputs with every field that a score may read. They use no random generator, which could change."""
    width = 2 if classes is None else len(classes)
    noise = 1.01 + np.sin(np.arange(len(rows) * width).reshape(-1, width) ** 1.5)
    if classes is not None and task.is_real:
        y = rows.targets
        return Outputs(prediction=y + y.std(axis=0) * (noise - 1), classes=classes)
    if classes is not None:
        probabilities = noise / (noise.sum(axis=1, keepdims=True) if task.is_single else 2.02)
        return Outputs(probabilities=probabilities, classes=classes, multilabel=not task.is_single)
    unit = np.std(rows.y) or 1.0
    centre, scale = rows.y + unit * (noise[:, 0] - 1), unit * noise[:, 1]
    density = NormalMixture(np.ones((len(rows), 1)), centre[:, None], scale[:, None])
    return Outputs(centre, scale, centre - scale, centre + scale, density)
