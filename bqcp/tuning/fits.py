"""Fits outside a study, each paid for once: the final model, and one model on each fold."""

import math
import warnings
from collections.abc import Callable
from concurrent.futures import as_completed

import numpy as np

from bqcp.models.builtin import model_from_state
from bqcp.models.model import Model
from bqcp.models.precomputed import complete_outputs, with_classes
from bqcp.models.protocols import HasHeldOutOutputs, Params, implements
from bqcp.storage.fingerprint import fingerprint
from bqcp.tuning.data import MOST_SCORED_ROWS, HeldOut, TuningData
from bqcp.tuning.execution import Execution
from bqcp.tuning.scale import may_try_scale, needs_scale
from bqcp.tuning.store import TuningStore


def fit_final(
    data: TuningData, params: Params, execution: Execution, store: TuningStore
) -> tuple[Model, HeldOut | None]:
    """The model fitted on all tuning rows, and its held-out outputs if they come with the fit.

    A user's model is code and cannot be stored, so a resumed run fits it again.
    """
    if data.rows.outputs is not None:
        return data.settings.candidates.model, None
    name = f"model {fingerprint(params)}"
    data.fits.append(name)
    if stored := store.get(name):
        model = data.settings.candidates.model.holding(model_from_state(stored["model"]))
        return model, stored["held"] and HeldOut.from_state(stored["held"])
    with execution.progress("Fitting", 1) as advance:
        model = data.fit(params, data.rows, execution.executor)
        advance(1)
    held = _own_held_out(data, model) if _has_own_held_out(data, model) else None
    if model.is_builtin:
        store.put(name, lambda: {"model": model.to_state(), "held": held and held.to_state()})
    return model, held


def fit_default(data: TuningData, execution: Execution, store: TuningStore) -> tuple[Model, HeldOut]:
    """The default model fitted on all tuning rows, and held-out outputs from the cheapest source."""
    model = data.settings.candidates.build({})
    if data.rows.outputs is not None:
        return model, data.outputs_at(model, data.subsample(np.arange(len(data.rows))))
    of_folds = None if _has_own_held_out(data, model) else fit_folds(data, {}, {}, execution, store)
    model, own = fit_final(data, {}, execution, store)
    held = of_folds or own
    assert held is not None
    return model, held


def fit_folds(
    data: TuningData, params: Params, known: dict[int, HeldOut], execution: Execution, store: TuningStore
) -> HeldOut:
    """The outputs on the `known` folds, and on as many others as the search can use and the budget allows."""
    useful = math.ceil(MOST_SCORED_ROWS / np.mean([len(fold.test) for fold in data.folds]))
    count = min(len(data.folds), data.settings.budget, useful)
    wanted = [fold for fold in range(len(data.folds)) if fold not in known][: max(count - len(known), 0)]
    names = {fold: f"fold {fold}" + (f" {fingerprint(params)}" if params else "") for fold in wanted}
    held = known | {fold: HeldOut.from_state(state) for fold in wanted if (state := store.get(names[fold]))}
    with execution.progress("Fitting folds", len(wanted), len(held) - len(known)) as advance:

        def keep(fold: int, outputs: HeldOut) -> None:
            held[fold] = outputs
            store.put(names[fold], outputs.to_state)
            advance(1)

        if not held:
            keep(0, data.fit_fold(0, params))
        try:
            if _needs_more_folds(data, held[min(held)]):
                _fit_each(data, params, [fold for fold in wanted if fold not in held], execution, keep)
        except KeyboardInterrupt:
            execution.stop()
            warnings.warn("interrupted: going on with the folds that are fitted", stacklevel=2)
    data.fits.extend(names[fold] for fold in wanted if fold in held)
    return data.join([held[fold] for fold in sorted(held)])


def _needs_more_folds(data: TuningData, first: HeldOut) -> bool:
    """Whether anything that is searched on held-out rows can reach the final sets."""
    if data.settings.min_slice_coverage or needs_scale(first) or may_try_scale(data, first):
        return True
    settings, score = data.settings, data.default_score(first, data.objective(first))
    has_knobs = bool(settings.candidates.space_of_score(score.knobs))
    return has_knobs or settings.constraint == "worst" or settings.pooled


def _fit_each(
    data: TuningData,
    params: Params,
    folds: list[int],
    execution: Execution,
    keep: Callable[[int, HeldOut], None],
) -> None:
    """Fit the model for each fold, while there is time. One that fails loses no other's fit."""
    in_time = (fold for fold in folds if execution.seconds_left)
    if execution.executor is None:
        for fold in in_time:
            keep(fold, data.fit_fold(fold, params))
        return
    futures = {execution.executor.submit(data.fit_fold, fold, params): fold for fold in in_time}
    try:
        for future in as_completed(futures):
            if future.exception() is None:
                keep(futures[future], future.result())
    finally:
        for future in futures:
            future.cancel()
    for future in futures:
        future.result()  # raises the first failure, now that the other fits are kept


def _has_own_held_out(data: TuningData, model: Model) -> bool:
    """Leave-one-out outputs leak where rows share a cluster, unless the model was told of the clusters.

    Nor do they respect whatever made the user choose their own folds.
    """
    if not isinstance(data.settings.cv, int):
        return False
    return implements(model.innermost, HasHeldOutOutputs) and (
        data.rows.clusters is None or model.uses_clusters
    )


def _own_held_out(data: TuningData, model: Model) -> HeldOut:
    positions, name = (
        data.subsample(np.arange(len(data.rows))),
        model.score_name(data.settings.candidates.score),
    )
    confidence = data.settings.guarantee.confidence
    outputs = complete_outputs(
        model.estimator.held_out_outputs()[positions], confidence=confidence, score=name
    )
    return HeldOut(positions, outputs if data.classes is None else with_classes(outputs, data.classes), name)
