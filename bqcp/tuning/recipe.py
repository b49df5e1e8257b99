"""What is tuned: the model and score that each set of params stands for, and the user's defaults."""

import copy
import difflib
import inspect
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.pipeline import Pipeline

from bqcp.checks import check_option, take_rows, to_numpy
from bqcp.conformal.nested import Knobs, Score
from bqcp.conformal.outputs import Outputs
from bqcp.conformal.scores import CLASS_SCORES, REGRESSION_SCORES, make_score, resolve_score
from bqcp.models.adapt import GIVEN, is_frozen, model_task
from bqcp.models.builtin import NAMES, make_model, model_name
from bqcp.search.space import Dimension, Real, Space

SCORE_PREFIX = "conformity_score__"
TASKS = ("regression", "classification", "multilabel")
Params = dict[str, Any]


@dataclass(frozen=True)
class Recipe:
    """`model` is unfitted, frozen, or a function of params. No `score_space` means the score's own."""

    model: Any
    model_space: dict[str, Dimension]
    score: Any
    score_space: dict[str, Dimension] | None

    @classmethod
    def check(cls, model: Any, score: Any, space: Any, task: str, seed: int) -> "Recipe":
        """Everything that can be found wrong without a fit."""
        if isinstance(model, str) and model in NAMES:
            model = make_model(model, task, seed)
        knobs = {} if space is None else space
        Space(knobs)
        model_space = {key: knob for key, knob in knobs.items() if not key.startswith(SCORE_PREFIX)}
        score_space = {key: knob for key, knob in knobs.items() if key.startswith(SCORE_PREFIX)}
        if model_space and is_frozen(model):
            raise ValueError(
                f"space has {next(iter(model_space))!r}, but this model is kept as it is, so only keys that "
                f"start with {SCORE_PREFIX!r} can be tuned"
            )
        if not _takes_any_keyword(model):
            _check_keys(model_space, _model_defaults(model), "the model")
        if isinstance(score, str):
            names = REGRESSION_SCORES if task == "regression" else CLASS_SCORES
            check_option("conformity_score", score, ("auto", *names))
        elif not (isinstance(score, Score) or callable(score)):
            raise TypeError(
                f"conformity_score must be a name, a result of make_score or a callable, got {score!r}"
            )
        recipe = cls(model, model_space, score, score_space if score_space or space == {} else None)
        return recipe._with_checked_score(task) if score_space else recipe

    def build(self, params: Params) -> Any:
        if is_builder(self.model):
            return self.model(**params)
        return clone(self.model).set_params(**copy.deepcopy(params)) if params else self.model

    def default_params(self) -> Params:
        """The model's defaults, for the knobs whose range holds them."""
        return within(self.model_space, _model_defaults(self.model))

    def score_name(self, fitted: Any) -> str | None:
        """The score to prepare a fitted model's outputs for; None if its outputs decide."""
        choice = getattr(fitted, "default_score", None) if self.score == "auto" else self.score
        return (
            choice if isinstance(choice, str | None) else choice.name if isinstance(choice, Score) else None
        )

    def default_score(self, name: str | None, outputs: Outputs) -> Score:
        return resolve_score(name or "auto" if isinstance(self.score, str) else self.score, outputs)

    def knobs_of(self, own: Knobs) -> dict[str, Dimension]:
        """The space of the score, which has these ranges of its own."""
        if self.score_space is not None:
            return self.score_space
        return {SCORE_PREFIX + name: Real(*bounds) for name, bounds in own.items()}

    def _with_checked_score(self, task: str) -> "Recipe":
        """Keys for the score must be checked before any fit, so they settle what "auto" means."""
        score = self.score
        if score == "auto" and task == "regression" and is_frozen(self.model):
            return self  # its outputs decide, and cost no fit
        if score == "auto":
            score = _foreseen_score(self.build({}), task)
        known = make_score(score) if isinstance(score, str) else score
        assert self.score_space is not None
        check_score_keys(self.score_space, known)
        return Recipe(self.model, self.model_space, score, self.score_space)


def with_params(score: Score, params: Params) -> Score:
    """A copy of the score with those of the params that are its own."""
    own = {
        key.removeprefix(SCORE_PREFIX): value for key, value in params.items() if key.startswith(SCORE_PREFIX)
    }
    return copy.deepcopy(score).set_params(**own)


def score_params(score: Any) -> Params:
    own = score.get_params() if hasattr(score, "get_params") else {}
    return {SCORE_PREFIX + name: value for name, value in own.items()}


def within(space: Mapping[str, Dimension], params: Params) -> Params:
    return {key: params[key] for key, knob in space.items() if key in params and knob.contains(params[key])}


def check_score_keys(space: Mapping[str, Dimension], score: Any) -> None:
    _check_keys(space, score_params(score), f"the score {getattr(score, 'name', 'given')!r}")
    if isinstance(score, Score):
        for key, knob in space.items():
            for value in getattr(knob, "options", None) or (knob.low, knob.high):  # type: ignore[union-attr]
                with_params(score, {key: value})


def is_builder(model: Any) -> bool:
    """Whether `model` is a function, or a class, that builds a model from params."""
    is_model = any(
        hasattr(model, method) for method in ("fit", "predict", "predict_proba", "predict_outputs")
    )
    return isinstance(model, type) or (callable(model) and not is_model)


def describe_model(model: Any) -> str:
    if isinstance(model, str):
        return model
    if isinstance(model, tuple | list):
        return " and ".join(map(describe_model, model))
    return model_name(model) or type(model).__name__


def infer_task(model: Any, X: Any, y: Any, score: Any, task: str | None) -> str:
    """The task that was asked for, or else the one that the model, the score or the targets imply."""
    if isinstance(model, str):
        check_option("model", model, NAMES + GIVEN)
    if y is None:
        raise TypeError("y is required, got None")
    values = to_numpy(y)
    is_table = values.ndim == 2 and values.shape[1] > 1
    implied = _implied_task(model, X)
    if task is not None:
        check_option("task", task, TASKS)
        if implied is not None and (implied == "regression") != (task == "regression"):
            raise ValueError(f"task is {task!r}, but the model is for {implied}")
    name = getattr(score, "name", score)
    by_score = (
        "regression" if name in REGRESSION_SCORES else "classification" if name in CLASS_SCORES else None
    )
    task = task or implied or by_score or ("classification" if is_table else _task_of_targets(values))
    return "multilabel" if is_table and task == "classification" else task


def _implied_task(model: Any, X: Any) -> str | None:
    if model == "precomputed":
        is_vector = np.shape(X)[1:] in ((), (1,))
        is_named = {"prediction", "lower"} & set(getattr(X, "columns", ()))
        return "regression" if is_vector or is_named else None
    if is_builder(model):
        try:
            inspect.signature(model).bind()
        except TypeError as error:
            raise TypeError(
                f"a function given as the model needs a default for each parameter ({error})"
            ) from None
        return model_task(model())
    task = model_task(model)
    if task is None and is_frozen(model) and hasattr(model, "predict_outputs"):
        outputs = model.predict_outputs(take_rows(X, slice(2)))
        return "regression" if outputs.probabilities is None else "classification"
    return task


def _task_of_targets(values: np.ndarray) -> str:
    if values.dtype == object:
        values = np.array(values.tolist())
    if values.dtype.kind not in "iuf":
        return "classification"
    distinct = np.unique(values)
    if len(distinct) <= 20 and (distinct == np.round(distinct)).all():
        raise ValueError(
            f"y holds {len(distinct)} different whole numbers, which may be classes or quantities: "
            "pass task='classification' or task='regression'"
        )
    return "regression"


def _foreseen_score(model: Any, task: str) -> str:
    if hasattr(model, "default_score"):
        return model.default_score
    if task != "regression":
        return "lac"
    if isinstance(model, tuple | list):
        return "quantile"
    while isinstance(model, Pipeline):
        model = model[-1]
    return "normalized" if "return_std" in inspect.signature(model.predict).parameters else "absolute"


def _model_defaults(model: Any) -> Params:
    if is_builder(model):
        declared = {
            name: parameter.default for name, parameter in inspect.signature(model).parameters.items()
        }
        return declared | getattr(model, "keywords", {})  # what a partial binds into **kwargs
    return model.get_params() if hasattr(model, "get_params") else {}


def _takes_any_keyword(model: Any) -> bool:
    parameters = inspect.signature(model).parameters.values() if is_builder(model) else ()
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def _check_keys(space: Collection[str], known: Collection[str], owner: str) -> None:
    for key in space:
        if key not in known:
            close = difflib.get_close_matches(key, known, 1) or [
                name for name in known if name.endswith(f"__{key}")
            ]
            hint = (
                f"did you mean {close[0]!r}?" if close else f"it has {', '.join(list(known)[:30]) or 'none'}"
            )
            raise ValueError(f"space has {key!r}, which is no parameter of {owner}; {hint}")
