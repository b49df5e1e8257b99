"""The arguments by which LightGBM, XGBoost, CatBoost, Keras and scikit-learn take validation rows."""

from typing import Any

from bqcp.checks import to_numpy
from bqcp.models.protocols import Params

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
