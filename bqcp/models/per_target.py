"""Several real targets: the outputs of a model that predicts them together, or of one model for each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.utils import get_tags

from bqcp.checks import name_rows
from bqcp.conformal.box_score import BOX_FIELDS
from bqcp.conformal.outputs import Outputs
from bqcp.conformal.targets import target_names
from bqcp.models.precomputed import as_floats
from bqcp.models.protocols import UserModel
from bqcp.tables.containers import TableLike, as_frame, column_names
from bqcp.tables.labels import name_labels, plain_list


@dataclass
class PerTargetModel:
    """What fitting gives for a model that takes one target: a fitted clone for each, in `models`."""

    models: list[UserModel]

    def held_out_outputs(self) -> Outputs:
        return stack_targets([model.held_out_outputs() for model in self.models])


def takes_several_targets(model: UserModel) -> bool:
    """Whether an estimator's tags say that it does. One without tags is given the targets as they are."""
    return get_tags(model).target_tags.multi_output if hasattr(model, "__sklearn_tags__") else True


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


def finite_table(values: TableLike, what: str, width: int) -> np.ndarray:
    """An (n, width) array of finite float64."""
    table = as_floats(values, what).astype(float, copy=False)
    if table.shape[1:] != (width,):
        raise ValueError(f"{what} must have a column for each of {width} targets, got shape {table.shape}")
    if (bad := ~np.isfinite(table).all(axis=1)).any():
        raise ValueError(f"{what} is missing or infinite in {name_rows(bad)}")
    return table


def read_target_predictions(X: TableLike, targets: np.ndarray) -> Outputs:
    """Outputs from an (n, k) array, from a dict of them by field, or from columns named after the targets.

    The columns of a target "price" are "price_prediction" or just "price", "price_scale", "price_lower" and
    "price_upper". Other columns are ignored.
    """
    names, width = column_names(X), len(targets)
    if names is None:
        return Outputs(prediction=finite_table(X, "the prediction", width))
    fields: dict
    if isinstance(X, Mapping) and np.ndim(X[names[0]]) == 2:
        fields = {field: finite_table(X[field], repr(field), width) for field in BOX_FIELDS if field in X}
    else:
        frame = as_frame(X).rename(columns=str)
        found = _columns_by_field(list(frame), plain_list(targets))
        fields = {field: finite_table(frame[own], f"the {field}", width) for field, own in found.items()}
    if ("lower" in fields) != ("upper" in fields) or not {"prediction", "lower"} & set(fields):
        raise ValueError(
            f"precomputed outputs for the targets {name_labels(list(targets))} need columns named after "
            f"them, such as '{targets[0]}_prediction', or '{targets[0]}_lower' with "
            f"'{targets[0]}_upper'; got {name_labels(names)}"
        )
    if len({len(values) for values in fields.values()}) > 1:
        raise ValueError(f"the tables {name_labels(list(fields))} differ in length")
    return Outputs(**fields)


def _columns_by_field(names: list[str], targets: list) -> dict[str, list[str]]:
    found = {}
    for field in BOX_FIELDS:
        columns = [f"{target}_{field}" for target in targets]
        missing = [column for column in columns if column not in names]
        if 0 < len(missing) < len(columns):
            raise ValueError(f"X has a {field} for some targets, but lacks {name_labels(missing)}")
        if not missing:
            found[field] = columns
    # Beside other predictions, a column with the target's own name is likelier to hold its true values.
    bare = list(map(str, targets))
    if set(found) <= {"scale"} and set(bare) <= set(names):
        found["prediction"] = bare
    return found
