"""The models and scores to choose among: which one a set of params stands for, and the user's defaults."""

import copy
import difflib
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from bqcp.checks import check_option
from bqcp.conformal.nested import Knobs, Score
from bqcp.conformal.outputs import Outputs
from bqcp.conformal.scores import CLASS_SCORES, REGRESSION_SCORES, make_score, resolve_score
from bqcp.limits import check_limit
from bqcp.models.builtin import make_model
from bqcp.models.estimators import get_params
from bqcp.models.model import Factory, Model
from bqcp.models.protocols import Params
from bqcp.search.space import Choice, Dimension, Fidelity, Real, Space
from bqcp.tuning.fidelity import FidelityLike, check_fidelity

SCORE_PREFIX = "conformity_score__"


@dataclass(frozen=True)
class Candidates:
    """A model and a score, each with the knobs that may be searched."""

    model: Model  # unfitted, frozen, or a function of params
    model_space: dict[str, Dimension]
    score: str | Score | Callable
    score_space: dict[str, Dimension] | None  # None stands for the score's own ranges
    starts: list[Params]  # the user's, which may have keys of the model and of the score
    fidelity: dict[str, Fidelity]  # at most one knob
    has_row_fidelity: bool  # whether that knob is the share of rows, and no parameter of the model

    def build(self, params: Params) -> Model:
        """The unfitted model with those of the params that are its own."""
        return self.model.with_params(self.model_params(params))

    def model_params(self, params: Params) -> Params:
        """Those of the params that are the model's own."""
        names = [*self.model_space, *(() if self.has_row_fidelity else self.fidelity)]
        return {key: params[key] for key in names if key in params}

    def default_params(self) -> Params:
        """The model's defaults, for the active knobs whose range holds them."""
        return Space(self.model_space).active_params(within(self.model_space, self.model.get_params()))

    def model_starts(self) -> list[Params]:
        """The user's starts, completed by the model's defaults, and then those defaults. All are in full."""
        default = within(self.model_space, self.model.get_params())
        full = {name: knob.high for name, knob in self.fidelity.items()}
        return [default | own | full for own in [*self.starts_in(self.model_space), {}]]

    def starts_in(self, space: Mapping[str, Dimension]) -> list[Params]:
        """The parts of the user's starts that lie in a space."""
        return [own for start in self.starts if (own := within(space, start))]

    def default_score(self, name: str | None, outputs: Outputs) -> Score:
        return resolve_score((name or "auto") if isinstance(self.score, str) else self.score, outputs)

    def space_of_score(self, own_ranges: Knobs) -> dict[str, Dimension]:
        """The knobs that the user gave for the score, or else its own."""
        if self.score_space is not None:
            return self.score_space
        return {SCORE_PREFIX + name: Real(*bounds) for name, bounds in own_ranges.items()}


def check_candidates(
    model: Model,
    score: str | Score | Callable,
    space: Mapping[str, Dimension] | None,
    *,
    starts: Sequence[Params],
    fidelity: FidelityLike,
    row_count: int,
    seed: int,
) -> Candidates:
    """Divide the space between the model and the score, and refuse all that is wrong without a fit."""
    if model.is_builtin and isinstance(model.estimator, str):
        model = model.holding(make_model(model.estimator, model.task.name, seed))
    knobs = {} if space is None else space
    starts = _check_starts(starts, Space(knobs))
    model_space = {key: knob for key, knob in knobs.items() if not key.startswith(SCORE_PREFIX)}
    score_space = {key: knob for key, knob in knobs.items() if key.startswith(SCORE_PREFIX)}
    if model_space and model.is_frozen:
        raise ValueError(
            f"space has {next(iter(model_space))!r}, but this model is kept as it is, so only keys that "
            f"start with {SCORE_PREFIX!r} can be tuned"
        )
    _check_conditions(model_space, score_space)
    levels, of_rows = check_fidelity(fidelity, row_count), isinstance(fidelity, str)
    if levels and not model_space:
        raise ValueError("fidelity makes the trials of a model's knobs cheaper, but space has no such knob")
    for name in levels.keys() & model_space.keys():
        raise ValueError(f"{name!r} is the fidelity, so it cannot also be in space")
    keys, of_options = [*model_space, *(() if of_rows else levels)], _params_of_options(model_space)
    _check_model_keys(model, [name for name in keys if name not in of_options])
    if isinstance(score, str):
        names = REGRESSION_SCORES if model.task.is_real else CLASS_SCORES
        check_option("conformity_score", score, ("auto", *names))
    elif not (isinstance(score, Score) or callable(score)):
        raise TypeError(
            f"conformity_score must be a name, a result of make_score or a callable, got {score!r}"
        )

    searched = score_space if score_space or space == {} else None
    candidates = Candidates(model, model_space, score, searched, starts, levels, of_rows)
    # The outputs of a frozen regressor decide its score and cost no fit, so its keys are checked later.
    if not score_space or (score == "auto" and model.task.is_real and model.is_frozen):
        return candidates
    if score == "auto":
        score = model.expected_score
    check_score_keys(score_space, make_score(score) if isinstance(score, str) else score)
    return replace(candidates, score=score)


def _check_model_keys(model: Model, names: Collection[str]) -> None:
    """Refuse a key of a search space that is not among the model's parameters."""
    estimator = model.estimator
    if isinstance(model, Factory):
        if not _takes_any_keyword(estimator):
            _check_param_names(names, model.get_params(), "the model")
        return
    is_open = hasattr(estimator, "get_params") and _takes_any_keyword(type(estimator))
    _check_param_names(names, model.get_params(), "the model", is_open)


def _takes_any_keyword(function: Callable) -> bool:
    """Whether a function or constructor has **kwargs."""
    return any(item.kind is item.VAR_KEYWORD for item in inspect.signature(function).parameters.values())


def _check_param_names(
    names: Collection[str], known: Collection[str], owner: str, is_open: bool = False
) -> None:
    """Refuse a key of a search space that `owner` does not have, and suggest the nearest one.

    An open model, as LightGBM's is, has any parameter that its constructor was given.
    """
    for name in names:
        if name in known:
            continue
        nested = [key for key in known if key.endswith(f"__{name}")]
        close = difflib.get_close_matches(name, known, 1) or nested
        hint = f"did you mean {close[0]!r}?" if close else f"it has {', '.join(list(known)[:30]) or 'none'}"
        if is_open:
            hint += f" (if the constructor takes {name} as a further keyword, give it a value there first)"
        raise ValueError(f"space has {name!r}, which is no parameter of {owner}; {hint}")


def _params_of_options(space: Mapping[str, Dimension]) -> set[str]:
    """The nested keys that a `Choice` among estimators brings, as for a step of a pipeline."""
    choices = {key: knob.options for key, knob in space.items() if isinstance(knob, Choice)}
    return {
        f"{key}__{name}" for key, options in choices.items() for each in options for name in get_params(each)
    }


def _check_conditions(*spaces: Mapping[str, Dimension]) -> None:
    for space in spaces:
        for name, knob in space.items():
            for parent in (knob.when or {}).keys() - space.keys():
                raise ValueError(
                    f"space[{name!r}] depends on {parent!r}, but the model and the score are searched one "
                    "after the other, so a knob of one cannot depend on a knob of the other"
                )


def _check_starts(starts: Sequence[Params], space: Space) -> list[Params]:
    check_limit("trials", len(starts))
    return [space.decode(space.encode(params, "start")) for params in starts]


def with_params(score: Score, params: Params) -> Score:
    """A copy of the score with those of the params that are its own."""
    own = {
        key.removeprefix(SCORE_PREFIX): value for key, value in params.items() if key.startswith(SCORE_PREFIX)
    }
    return copy.deepcopy(score).set_params(**own)


def score_params(score: Score | Callable) -> Params:
    own = score.get_params() if hasattr(score, "get_params") else {}
    return {SCORE_PREFIX + name: value for name, value in own.items()}


def within(space: Mapping[str, Dimension], params: Params) -> Params:
    """Those of the params that lie in the space."""
    return {key: params[key] for key, knob in space.items() if key in params and knob.contains(params[key])}


def check_score_keys(space: Mapping[str, Dimension], score: Score | Callable) -> None:
    """Refuse a key that the score does not have, and a range that it would not accept."""
    _check_param_names(space, score_params(score), f"the score {getattr(score, 'name', 'given')!r}")
    if isinstance(score, Score):
        for key, knob in space.items():
            for value in knob.options if isinstance(knob, Choice) else (knob.low, knob.high):
                with_params(score, {key: value})
