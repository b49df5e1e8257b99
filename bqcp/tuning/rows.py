"""The user's rows as `tune` needs them, with the outputs of a frozen model."""

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from bqcp.conformal.box_score import check_box_score
from bqcp.conformal.outputs import Outputs
from bqcp.conformal.targets import encode_targets
from bqcp.limits import check_limit
from bqcp.models.encoding import typed_table
from bqcp.models.per_target import name_targets
from bqcp.models.precomputed import name_classes
from bqcp.models.protocols import Params
from bqcp.predictors.correction import Correction
from bqcp.tables.containers import TableLike, count_rows, take_rows
from bqcp.tables.labels import factorize
from bqcp.tables.rows import Rows
from bqcp.tables.suspects import find_suspects
from bqcp.tuning.candidates import check_score_keys
from bqcp.tuning.settings import Settings
from bqcp.tuning.slices import SlicesLike, check_slices


def check_table(X: TableLike) -> TableLike:
    """X in a form whose rows can be taken by position."""
    if sparse.issparse(X):
        X = X.tocsr()
    elif isinstance(X, dict) and not any(getattr(column, "ndim", 1) > 1 for column in X.values()):
        X = pd.DataFrame(X)
    check_limit("rows", count_rows(X))
    return X


def prepare_rows(
    settings: Settings,
    rows: Rows,
    y: ArrayLike,
    *,
    fit_params: Params,
    schedule: np.ndarray | None,
    slices: SlicesLike,
) -> Rows:
    """The checked rows as the search takes them. This precedes the split, so errors name the user's rows."""
    model, timed, clustered = settings.candidates.model, schedule is not None, rows.clusters is not None
    (Correction.STREAM if timed else Correction.held_out(settings.guarantee)).check(
        model.task,
        settings.guarantee,
        rows.by,
        called="a search in time" if timed else None,
        clusters=clustered,
        weights=rows.weights is not None,
        pooled=settings.pooled,
        widen=settings.correction == "widen",
        slice_floor=settings.min_slice_coverage is not None or settings.keeps_worst_slice,
    )
    settings.guarantee.support_of().check(rows.targets)
    if rows.groups is not None:
        check_limit("groups", len(pd.unique(rows.groups)))
    if rows.weights is not None and not rows.weights.any():
        raise ValueError("weights are all zero")
    rows = replace(
        rows,
        X=typed_table(rows.X) if model.is_builtin else rows.X,
        y=_targets_to_fit(settings, rows),
        fit_params=fit_params or None,
        schedule=schedule,
        slices=check_slices(slices, len(rows)),
    )
    if model.is_frozen:
        rows = replace(rows, outputs=_frozen_outputs(settings, rows))
    features = not model.is_precomputed
    for text in find_suspects(
        rows.X, y, model.task.name, features=features, clustered=clustered, timed=timed
    ):
        warnings.warn(text, stacklevel=3)
    return rows


def _targets_to_fit(settings: Settings, rows: Rows) -> np.ndarray | pd.DataFrame:
    """y in a form that any model takes. Stored files hold its hash."""
    model, score = settings.candidates.model, settings.candidates.score
    if model.task.is_single:  # Its labels may be objects, such as the intervals of `pandas.cut`.
        if rows.y.dtype != object:
            return rows.y
        codes, labels = factorize("y", rows.y)
        return pd.Series(labels).to_numpy()[codes]
    if not model.task.is_real:
        return rows.y.astype(int)
    if settings.risk == "posterior":
        raise ValueError("risk='posterior' simulates one target a row; for several, use risk='data'")
    check_box_score(
        None if score == "auto" else score if isinstance(score, str) else getattr(score, "name", "custom")
    )
    return rows.y.set_axis(name_targets(rows.y, rows.X if model.is_precomputed else None), axis=1)


def _frozen_outputs(settings: Settings, rows: Rows) -> Outputs:
    """The one pass of a model that nothing here can change."""
    candidates, task, confidence = settings.candidates, settings.task, settings.guarantee.confidence
    model = replace(candidates.model, classes=task.classes(rows) if task.is_real else None)
    name = model.score_name(candidates.score)
    if model.solver is None or model.targets:
        outputs = model.outputs(rows.X, confidence, name)
    else:
        # A y that the model cannot take is refused before the solves are paid for.
        _check_possible(
            rows, model.probe_outputs(take_rows(rows.X, slice(1)))[np.zeros(len(rows), int)], settings
        )
        solved = model.solver.outputs(rows.X, storage=settings.storage, executor=settings.executor)
        outputs = model.completed(solved, rows.X, confidence, name)
    if not task.is_real:
        outputs = name_classes(outputs, None, rows.y)
    _check_possible(rows, outputs, settings)
    check_score_keys(candidates.score_space or {}, candidates.default_score(name, outputs))
    return outputs


def _check_possible(rows: Rows, outputs: Outputs, settings: Settings) -> None:
    """Refuse a class that the model does not know, and a fraction where it gives whole numbers."""
    settings.guarantee.support_of(outputs).check(encode_targets(rows.y, outputs))
