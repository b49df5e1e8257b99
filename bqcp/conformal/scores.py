"""Scores by name, from a user's object, or from a stored state."""

from collections.abc import Callable
from typing import Any, cast

from bqcp.checks import check_option
from bqcp.conformal.box_score import BoxScore, check_box_score, of_target
from bqcp.conformal.custom_score import CustomLabelScore, CustomRegressionScore
from bqcp.conformal.density_score import NegativeLogDensity
from bqcp.conformal.interval_scores import Absolute, IntervalScore, Normalized, Quantile, Relative, TwoTailed
from bqcp.conformal.label_scores import APS, LAC, RAPS, SAPS, LabelScore, Multilabel, TopK
from bqcp.conformal.nested import Score
from bqcp.conformal.outputs import Outputs
from bqcp.conformal.targets import has_several_targets

# A new score is a subclass of `Score` with a `name`, and an entry here under its task.
_BY_TASK: dict[str, tuple[type[Score], ...]] = {
    "regression": (Absolute, Normalized, Relative, Quantile, TwoTailed, NegativeLogDensity),
    "classification": (LAC, APS, RAPS, SAPS, TopK),
    "multilabel": (Multilabel,),
}
SCORES = {kind.name: kind for kinds in _BY_TASK.values() for kind in kinds}
REGRESSION_SCORES = tuple(kind.name for kind in _BY_TASK["regression"])
CLASS_SCORES = tuple(kind.name for kind in _BY_TASK["classification"])


def make_score(name: str, **knobs: float | bool) -> Score:
    """A built-in score with its parameters set, to pass as `conformity_score`.

    Args:
        name: the score's name, such as "normalized" or "raps".
        knobs: its parameters, by name.

    Returns:
        A `Score`.

    Example:
        >>> make_score("raps", penalty=0.05, randomized=True)
        RAPS(randomized=True, temperature=1.0, penalty=0.05, free_ranks=1.0)
    """
    return SCORES[check_option("conformity_score", name, SCORES)]().set_params(**knobs)


def resolve_score(score: str | Score | Callable, outputs: Outputs) -> Score:
    """The score that a name, a built-in score or a user's callable stands for, given a model's outputs."""
    if has_several_targets(outputs):
        return _box_score(score, outputs)
    if isinstance(score, BoxScore):
        raise ValueError(f"this score is for {score.target_count} targets, but there is one")
    if isinstance(score, str):
        check_option("conformity_score", score, ("auto", *SCORES))
        score = make_score(_automatic(outputs) if score == "auto" else score)
    elif not isinstance(score, Score):
        if not callable(score) or isinstance(score, type):
            raise TypeError(
                "conformity_score must be a name, a result of make_score, or a callable "
                f"score(outputs, y), got {score!r}"
            )
        if outputs.probabilities is None:
            return CustomRegressionScore(score)
        return CustomLabelScore(score)
    if outputs.multilabel and isinstance(score, LAC):
        return Multilabel(temperature=score.temperature)

    task = (
        "regression"
        if outputs.probabilities is None
        else "multilabel"
        if outputs.multilabel
        else "classification"
    )
    fitting = [kind.name for kind in _BY_TASK[task]]
    custom_fits = score.name == "custom" and isinstance(score, LabelScore) == (task != "regression")
    if score.name not in fitting and not custom_fits:
        raise ValueError(f"the score {score.name!r} is not for {task}; use {', '.join(map(repr, fitting))}")
    return score


def _box_score(score: str | Score | Callable, outputs: Outputs) -> BoxScore:
    """The box in which each target has this score."""
    count = len(outputs.labels)
    if isinstance(score, BoxScore):
        if score.target_count != count:
            raise ValueError(f"this score is for {score.target_count} targets, but there are {count}")
        return score
    side = resolve_score(score, of_target(outputs, 0))
    check_box_score(side.name)
    return BoxScore([cast(IntervalScore, side)] * count)


def score_from_state(state: dict[str, Any]) -> Score:
    if "sides" in state:
        sides: list = list(map(score_from_state, state["sides"]))
        return BoxScore(sides).set_params(**state["params"]).restore(state)
    return make_score(state["name"], **state["params"]).restore(state)


def shown_thresholds(score: Score, thresholds: float | dict) -> float | dict:
    """One threshold, or one for each label, as users see them."""
    if isinstance(thresholds, dict):
        return {label: score.shown(threshold) for label, threshold in thresholds.items()}
    return score.shown(thresholds)


def score_identity(score: Score) -> list:
    """What to fingerprint in order to recognise a score: its parameters, and what they are relative to."""
    return [score, {} if score.name == "custom" else score.to_state()["anchor"]]


def _automatic(outputs: Outputs) -> str:
    if outputs.probabilities is not None:
        return "lac"
    if outputs.density is not None:
        return "density"
    if outputs.lower is not None:
        return "quantile"
    return "absolute" if outputs.scale is None else "normalized"
