"""Whether a model that gives only a prediction gets a learned scale, from its out-of-fold errors."""

from dataclasses import replace

import numpy as np
import pandas as pd
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing

from bqcp.conformal.interval_scores import Normalized
from bqcp.models.learned_scale import LearnedScale
from bqcp.models.model import Model
from bqcp.models.protocols import UserModel
from bqcp.tables.containers import as_frame, column_names
from bqcp.tuning.data import HeldOut, TuningData
from bqcp.tuning.slice_floor import SlicedObjective

_POWERS = (0.5, 0.75, 1.0, 1.25)  # A power below 1 shrinks a noisy scale towards a constant.
_FEWEST_ROWS = 50  # of the tuning rows; fewer cannot show that a scale helps


def needs_scale(held: HeldOut) -> bool:
    """Whether the user asked for a score with a scale, which the model does not give."""
    return held.score_name == Normalized.name and _is_point(held)


def may_try_scale(data: TuningData, held: HeldOut) -> bool:
    """Whether the score is "auto", and free to become the normalized one."""
    candidates = data.settings.candidates
    is_free = candidates.score == "auto" and held.score_name is None and candidates.score_space is None
    has_features = not candidates.model.is_precomputed
    return is_free and has_features and _is_point(held) and len(data.rows) >= _FEWEST_ROWS


def learn_scale(data: TuningData, held: HeldOut, model: Model | None = None) -> tuple[LearnedScale, HeldOut]:
    """The scale for new rows, and the held-out outputs with a scale that did not see their own errors.

    It reads no column that the fitted `model` drops, since new rows may not have that one.
    """
    rows, outputs = data.rows.take(held.positions), held.outputs
    assert outputs.prediction is not None
    columns, names = _columns_read(model and model.estimator), list(column_names(rows.X) or ())
    is_picked = columns is not None and set(columns) < set(names)
    X = as_frame(rows.X)[columns] if is_picked else rows.X
    scale, own = LearnedScale.fit(X, outputs.prediction, rows.targets, data.settings.seed, rows.clusters)
    scale = replace(scale, names=names) if is_picked else scale
    return scale, HeldOut(held.positions, replace(outputs, scale=own), Normalized.name)


def learn_best_scale(
    data: TuningData, held: HeldOut, model: Model, objective: SlicedObjective
) -> tuple[LearnedScale, HeldOut]:
    """The same, raised to the power that gives the smallest sets."""
    scale, held = learn_scale(data, held, model)
    own = np.asarray(held.outputs.scale)
    raised = {power: replace(held, outputs=replace(held.outputs, scale=own**power)) for power in _POWERS}
    power = min(
        _POWERS, key=lambda power: objective.with_outputs(raised[power].outputs).expected_size(Normalized())
    )
    return replace(scale, power=power), raised[power]


def _columns_read(model: UserModel) -> list[str] | None:
    """The columns that a fitted pipeline's first step keeps, if it picks them from a table with names."""
    if isinstance(model, FrozenEstimator):
        return _columns_read(model.estimator)
    if isinstance(model, Pipeline):
        return _columns_read(model[0])
    for name in ("best_estimator_", "regressor_"):
        if hasattr(model, name):
            return _columns_read(getattr(model, name))
    if not (hasattr(model, "transformers_") and hasattr(model, "feature_names_in_")):
        return None
    names = pd.DataFrame([model.feature_names_in_], columns=model.feature_names_in_)
    kept = [
        np.ravel(_safe_indexing(names, own, axis=1)) for _, step, own in model.transformers_ if step != "drop"
    ]
    return [name for name in names if any(name in each for each in kept)]


def _is_point(held: HeldOut) -> bool:
    outputs = held.outputs
    has_spread = any(field is not None for field in (outputs.scale, outputs.lower, outputs.density))
    return outputs.prediction is not None and outputs.prediction.ndim == 1 and not has_spread
