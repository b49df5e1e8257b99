"""Fits outside a study, each paid for once: the final model, and held-out outputs of the default."""

import warnings
from concurrent.futures import as_completed
from typing import Any

import numpy as np

from bqcp.conformal.density import NormalMixture
from bqcp.conformal.outputs import Outputs, concatenate
from bqcp.models.adapt import complete_outputs, with_classes
from bqcp.models.builtin import model_from_state, model_name, model_to_state
from bqcp.storage.fingerprint import fingerprint
from bqcp.tuning.cache import Cache
from bqcp.tuning.job import MOST_ROWS, HeldOut, Job
from bqcp.tuning.recipe import Params
from bqcp.tuning.runner import Runner


def fit_final(job: Job, params: Params, runner: Runner, cache: Cache) -> tuple[Any, HeldOut | None]:
    """The model fitted on all tuning rows, and its held-out outputs if it has them for free.

    A user's model is code and cannot be stored, so a rerun fits it again.
    """
    name = f"model {fingerprint(params)}"
    if stored := cache.get(name):
        return model_from_state(stored["model"]), stored["held"] and from_state(stored["held"])
    with runner.bar("Fitting", 1) as bar:
        model = job.fit(params, job.rows, runner.executor)
        bar.update()
    held = _own_held_out(job, model)
    if model_name(model):
        cache.put(name, lambda: {"model": model_to_state(model), "held": held and to_state(held)})
    return model, held


def hold_out_default(job: Job, runner: Runner, cache: Cache) -> HeldOut:
    """The default model's outputs on as many folds as the search can use and the budget allows."""
    held: dict[int, HeldOut] = {}

    def keep(fold: int, part: HeldOut) -> None:
        held[fold] = part
        cache.put(f"fold {fold}", lambda: to_state(part))
        bar.update()

    enough = int(np.ceil(MOST_ROWS * job.fold_count / len(job.rows)))
    wanted = range(min(job.fold_count, runner.budget, enough))
    held.update({fold: from_state(state) for fold in wanted if (state := cache.get(f"fold {fold}"))})
    futures = {}
    with runner.bar("Fitting folds", len(wanted), len(held)) as bar:
        try:
            if not held:
                keep(0, job.hold_out(0, {}))
            first = next(iter(held.values()))
            missing = [fold for fold in wanted if fold not in held]
            knobs = job.recipe.knobs_of(job.default_score(first, job.sample(first)).knobs)
            if knobs or job.constraint == "worst" or job.aim.pooled:
                for fold in (fold for fold in missing if runner.seconds_left):
                    if runner.executor is None:
                        keep(fold, job.hold_out(fold, {}))
                    else:
                        futures[runner.executor.submit(job.hold_out, fold, {})] = fold
            for future in as_completed(futures):
                keep(futures[future], future.result())
        except KeyboardInterrupt:
            if not held:
                raise
            for future in futures:
                future.cancel()
            runner.stop()
            warnings.warn("interrupted: going on with the folds that are fitted", stacklevel=2)
        bar.total = bar.n
    return join(job, [held[fold] for fold in sorted(held)])


def join(job: Job, parts: list[HeldOut]) -> HeldOut:
    """The rows of several folds. A model that picks its own score may pick differently on each."""
    parts = [part for part in parts if _layout(part) == _layout(parts[0])]
    positions = np.concatenate([part.positions for part in parts])
    kept = job.thin(np.arange(len(positions)))
    return HeldOut(positions[kept], concatenate([part.outputs for part in parts])[kept], parts[0].score_name)


def to_state(held: HeldOut) -> dict[str, Any] | None:
    """None for a density that is code. Only a model that is kept as it is has one, so no fit is lost."""
    if not isinstance(held.outputs.density, NormalMixture | None):
        return None
    return {"positions": held.positions, "outputs": held.outputs.to_state(), "score": held.score_name}


def from_state(state: dict[str, Any]) -> HeldOut:
    return HeldOut(state["positions"], Outputs.from_state(state["outputs"]), state["score"])


def _layout(held: HeldOut) -> tuple:
    return held.score_name, list(held.outputs._by_row())


def has_own_held_out(job: Job, model: Any) -> bool:
    """Leave-one-out outputs leak where rows share a cluster, unless the model was told of the clusters."""
    return hasattr(model, "held_out_outputs") and (job.rows.clusters is None or model_name(model) == "auto")


def _own_held_out(job: Job, model: Any) -> HeldOut | None:
    if not has_own_held_out(job, model):
        return None
    positions, name = job.thin(np.arange(len(job.rows))), job.recipe.score_name(model)
    outputs = complete_outputs(
        model.held_out_outputs()[positions], confidence=job.aim.guarantee.confidence, want=name
    )
    return HeldOut(positions, outputs if job.classes is None else with_classes(outputs, job.classes), name)
