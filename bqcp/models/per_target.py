"""Several real targets, for a model that takes one: a clone is fitted for each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bqcp.checks import to_numpy
from bqcp.conformal.box_score import BOX_FIELDS
from bqcp.conformal.outputs import Outputs
from bqcp.conformal.targets import target_names
from bqcp.models.protocols import Params, UserModel
from bqcp.tables.containers import TableLike, column_names
from bqcp.tables.labels import plain_list

# The arguments by which LightGBM, XGBoost, CatBoost, Keras and scikit-learn take validation rows. Some take
# pairs (X, y), and the others take X and name a second argument for y.
TAKE_PAIRS = ("eval_set", "validation_data")
TARGET_ARGUMENT = {"X_val": "y_val", "eval_X": "eval_y"}


@dataclass
class PerTargetModel:
    """What fitting gives for a model that takes one target: a fitted clone for each, in `models`."""

    models: list[UserModel]

    def held_out_outputs(self) -> Outputs:
        return stack_targets([model.held_out_outputs() for model in self.models])


def name_targets(y: TableLike, precomputed: TableLike | None = None) -> np.ndarray | None:
    """(k,) names of several real targets: y's own, or else those of k columns of precomputed predictions."""
    names = target_names(y, "regression")
    if names is None or precomputed is None or column_names(y) is not None:
        return names
    own = column_names(precomputed) or []
    is_one_each = len(own) == len(names) and set(own).isdisjoint(BOX_FIELDS)
    return np.fromiter(plain_list(own), dtype=object) if is_one_each else names


def stack_targets(each: Sequence[Outputs]) -> Outputs:
    """Outputs with (n, k) fields, from those of each target. A box has no use for their densities."""
    given = [name for name in BOX_FIELDS if all(getattr(own, name) is not None for own in each)]
    fields: dict = {name: np.column_stack([getattr(own, name) for own in each]) for name in given}
    return Outputs(**fields)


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
