"""The models and scores to choose among: which one a set of params stands for, and the user's defaults."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from bqcp.checks import check_option
from bqcp.conformal.nested import Knobs, Score
from bqcp.conformal.outputs import Outputs
from bqcp.conformal.scores import CLASS_SCORES, REGRESSION_SCORES, make_score, resolve_score
from bqcp.limits import check_limit
from bqcp.models.adapt import adapt
from bqcp.models.builtin import NAMES, make_model
from bqcp.models.parameters import check_param_names, get_params
from bqcp.models.protocols import Params, UserModel
from bqcp.search.space import Choice, Dimension, Fidelity, Real, Space
from bqcp.tuning.fidelity import FidelityLike, check_fidelity

SCORE_PREFIX = "conformity_score__"


@dataclass(frozen=True)
class Candidates:
    """A model and a score, each with the knobs that may be searched."""

    model: UserModel  # unfitted, frozen, or a function of params
    model_space: dict[str, Dimension]
    score: str | Score | Callable
    score_space: dict[str, Dimension] | None  # None stands for the score's own ranges
    starts: list[Params]  # the user's, which may have keys of the model and of the score
    fidelity: dict[str, Fidelity]  # at most one knob
    has_row_fidelity: bool  # whether that knob is the share of rows, and no parameter of the model

    def build(self, params: Params) -> UserModel:
        """The unfitted model with those of the params that are its own."""
        return adapt(self.model).with_params(self.model_params(params))

    def model_params(self, params: Params) -> Params:
        """Those of the params that are the model's own."""
        names = [*self.model_space, *(() if self.has_row_fidelity else self.fidelity)]
        return {key: params[key] for key in names if key in params}

    def default_params(self) -> Params:
        """The model's defaults, for the active knobs whose range holds them."""
        return Space(self.model_space).active_params(within(self.model_space, adapt(self.model).get_params()))

    def model_starts(self) -> list[Params]:
        """The user's starts, completed by the model's defaults, and then those defaults. All are in full."""
        default = within(self.model_space, adapt(self.model).get_params())
        full = {name: knob.high for name, knob in self.fidelity.items()}
        return [default | own | full for own in [*self.starts_in(self.model_space), {}]]

    def starts_in(self, space: Mapping[str, Dimension]) -> list[Params]:
        """The parts of the user's starts that lie in a space."""
        return [own for start in self.starts if (own := within(space, start))]

    def score_name(self, fitted: UserModel) -> str | None:
        """The score to prepare a fitted model's outputs for; None if its outputs decide."""
        choice = adapt(fitted).default_score if self.score == "auto" else self.score
        if isinstance(choice, Score):
            return choice.name
        return choice if isinstance(choice, str) else None

    def default_score(self, name: str | None, outputs: Outputs) -> Score:
        return resolve_score((name or "auto") if isinstance(self.score, str) else self.score, outputs)

    def space_of_score(self, own_ranges: Knobs) -> dict[str, Dimension]:
        """The knobs that the user gave for the score, or else its own."""
        if self.score_space is not None:
            return self.score_space
        return {SCORE_PREFIX + name: Real(*bounds) for name, bounds in own_ranges.items()}


def check_candidates(
    model: UserModel,
    score: str | Score | Callable,
    space: Mapping[str, Dimension] | None,
    *,
    starts: Sequence[Params],
    fidelity: FidelityLike,
    row_count: int,
    task: str,
    seed: int,
) -> Candidates:
    """Divide the space between the model and the score, and refuse all that is wrong without a fit."""
    if isinstance(model, str) and model in NAMES:
        model = make_model(model, task, seed)
    adapter, knobs = adapt(model), {} if space is None else space
    starts = _check_starts(starts, Space(knobs))
    model_space = {key: knob for key, knob in knobs.items() if not key.startswith(SCORE_PREFIX)}
    score_space = {key: knob for key, knob in knobs.items() if key.startswith(SCORE_PREFIX)}
    if model_space and adapter.is_frozen:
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
    adapter.check_params([name for name in keys if name not in of_options])
    if isinstance(score, str):
        names = REGRESSION_SCORES if task == "regression" else CLASS_SCORES
        check_option("conformity_score", score, ("auto", *names))
    elif not (isinstance(score, Score) or callable(score)):
        raise TypeError(
            f"conformity_score must be a name, a result of make_score or a callable, got {score!r}"
        )

    searched = score_space if score_space or space == {} else None
    candidates = Candidates(model, model_space, score, searched, starts, levels, of_rows)
    # The outputs of a frozen regressor decide its score and cost no fit, so its keys are checked later.
    if not score_space or (score == "auto" and task == "regression" and adapter.is_frozen):
        return candidates
    if score == "auto":
        score = adapter.expected_score(task)
    check_score_keys(score_space, make_score(score) if isinstance(score, str) else score)
    return replace(candidates, score=score)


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
    check_param_names(space, score_params(score), f"the score {getattr(score, 'name', 'given')!r}")
    if isinstance(score, Score):
        for key, knob in space.items():
            for value in knob.options if isinstance(knob, Choice) else (knob.low, knob.high):
                with_params(score, {key: value})
