"""Clone an estimator, list its parameters, and seed what is random in it."""

import difflib
import inspect
import itertools
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

from sklearn.base import clone
from sklearn.frozen import FrozenEstimator

from bqcp.checks import to_numpy
from bqcp.models.protocols import Params, UserModel

SEED_NAMES = ("random_state", "random_seed", "seed")


def clone_model(model: UserModel) -> UserModel:
    """An unfitted copy, as from scikit-learn's `clone`. An object without `get_params` is copied whole."""
    if type(model) in (list, tuple):
        return type(model)(map(clone_model, model))
    try:
        return clone(model, safe=False)
    except RuntimeError:
        # scikit-learn insists that `get_params` returns the very objects that the constructor was given.
        # CatBoost returns copies, which fails that check for a list such as `cat_features`.
        if not _has_params(model):
            raise
        params = model.get_params(deep=False)
        return type(model)(**{name: clone_model(value) for name, value in params.items()})


def get_params(model: UserModel) -> Params:
    """Every parameter that `set_params` accepts, with its value. Nested ones are named `step__name`.

    CatBoost's `get_params` lists only what was set, so the constructors' arguments are added.
    """
    if not _has_params(model):
        return {}
    params = model.get_params()
    parts = {"": model} | {f"{key}__": value for key, value in params.items() if _has_params(value)}
    unlisted = {
        prefix + name: default
        for prefix, part in parts.items()
        for name, default in default_arguments(type(part)).items()
    }
    return params | {key: default for key, default in unlisted.items() if key not in params}


def default_arguments(function: UserModel) -> Params:
    """The arguments of a function or constructor that have defaults."""
    arguments = inspect.signature(function).parameters.values()
    return {item.name: item.default for item in arguments if item.default is not item.empty}


def takes_any_keyword(function: UserModel) -> bool:
    """Whether a function or constructor has **kwargs."""
    return any(item.kind is item.VAR_KEYWORD for item in inspect.signature(function).parameters.values())


def check_param_names(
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


def seed_model(model: UserModel, seed: int) -> None:
    """Give every unset seed in a clone its own value, in place. Seeds that the user set are kept."""
    _seed(model, ((seed + offset) % 2**32 for offset in itertools.count()))


def _seed(part: UserModel, seeds: Iterator[int]) -> None:
    if isinstance(part, type | FrozenEstimator):
        return  # A clone shares these with the user's own model.
    if isinstance(part, dict | list | tuple):
        for item in part.values() if isinstance(part, dict) else part:
            _seed(item, seeds)
    elif _has_params(part):
        _seed_estimator(part, seeds)
    else:  # A cross-validation splitter, for example, keeps its seed in a plain attribute.
        for name in SEED_NAMES:
            if getattr(part, "__dict__", {}).get(name, 0) is None:
                setattr(part, name, next(seeds))


def _seed_estimator(estimator: UserModel, seeds: Iterator[int]) -> None:
    params = estimator.get_params()
    unset = [key for key, value in params.items() if key.split("__")[-1] in SEED_NAMES and value is None]
    updates: Params = {key: next(seeds) for key in unset}
    for key, value in params.items():
        if _is_unseeded_function(value):
            updates[key] = partial(value, random_state=next(seeds))
    if updates:
        estimator.set_params(**updates)
    _seed(estimator.get_params(deep=False), seeds)


def _is_unseeded_function(value: object) -> bool:
    """Whether this is a function such as `mutual_info_regression`, whose `random_state` is None."""
    is_function = inspect.isfunction(value.func if isinstance(value, partial) else value)
    return is_function and default_arguments(value).get("random_state", 0) is None


def _has_params(value: object) -> bool:
    return hasattr(value, "get_params") and not isinstance(value, type)


# The arguments by which LightGBM, XGBoost, CatBoost, Keras and scikit-learn take validation rows.

# Some take pairs (X, y), and the others take X and name a second argument for y.
TAKE_PAIRS = ("eval_set", "validation_data")
TARGET_ARGUMENT = {"X_val": "y_val", "eval_X": "eval_y"}


def unprefixed(name: str) -> str:
    """The name without the step of a pipeline."""
    return name.rpartition("__")[2]


def for_one_target(fit_params: Params, column: int) -> Params:
    """The arguments of a fit on one of several real targets, whose validation rows have that target alone."""

    def in_pairs(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(in_pairs, value))
        return (value[0], in_targets(value[1]), *value[2:]) if isinstance(value, tuple) else value

    def in_targets(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(in_targets, value))
        return None if value is None else to_numpy(value)[:, column]

    readers = dict.fromkeys(TAKE_PAIRS, in_pairs) | dict.fromkeys(TARGET_ARGUMENT.values(), in_targets)
    return {
        name: readers[unprefixed(name)](value) if unprefixed(name) in readers else value
        for name, value in fit_params.items()
    }
