"""The search with risk from tuning rows. θ is a fold, and each evaluation solves for its own λ."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bqcp.conformal.nested import Score
from bqcp.quadrature.measures import Indices
from bqcp.search.space import sobol_params
from bqcp.search.study import Study
from bqcp.search.trials import Evaluation
from bqcp.storage.state import pack, unpack
from bqcp.tuning import fits
from bqcp.tuning.cache import Cache
from bqcp.tuning.job import HeldOut, Job, Searched
from bqcp.tuning.objective import Objective
from bqcp.tuning.recipe import Params, score_params, with_params, within
from bqcp.tuning.runner import Runner

_RESAMPLES, _WINS_NEEDED = 20, 14


def search_model(job: Job, runner: Runner, cache: Cache) -> Searched:
    """Search the model's knobs at one fit a step, and then the score's on the winner's stored outputs."""
    default = job.recipe.default_params()
    study = Study(
        job.recipe.model_space, Indices(job.fold_count), start=default, storage=cache.path, seed=job.seed
    )
    runner.optimize("Searching", study, partial(_evaluate_model, job), runner.budget)
    best = study.best
    stored = {
        int(trial.theta): _artifact(study, trial.number)["held"]
        for trial in study.trials
        if trial.state == "done" and trial.params == best.params
    }
    parts = [
        fits.from_state(stored[fold]) if stored[fold] else job.hold_out(fold, best.params)
        for fold in sorted(stored)
    ]
    held = fits.join(job, parts)
    model, _ = fits.fit_final(job, best.params, runner, cache)
    found = search_score(job, model, held, runner, storage=None)
    ratio = None if best.params == default else _default_ratio(study, default, best.size)
    return replace(found, params=best.params | found.params, study=study, size=best.size, default_ratio=ratio)


def search_score(job: Job, model: Any, held: HeldOut, runner: Runner, storage: Any) -> Searched:
    """Search the score's knobs on held-out outputs, which costs no fit."""
    objective = Objective(job.aim, job.sample(held))
    default = job.default_score(held, objective.sample)
    space = job.recipe.knobs_of(objective.knobs(default))
    start = within(space, score_params(default))
    objective.risk_targets(default)  # fixed by the first score asked about, which a resumed study would skip
    study = Study(
        space,
        Indices(1),
        start=[start, *sobol_params(space, 3 * len(space), job.seed)],
        storage=storage,
        seed=job.seed,
    )

    def evaluate(_: int, params: Params) -> float:
        return objective.expected_size(with_params(default, params))

    least = 1 + 3 * len(space)
    steps = max(least, min(runner.budget, 10 + 7 * len(space)))
    runner.optimize("Tuning the score", study, evaluate, steps, local=True, least=least)
    params = study.best.params
    if params != start and not _beats(objective, with_params(default, params), default, job.seed):
        params = start
    score = with_params(default, params)
    thresholds = objective.thresholds(score)
    if job.constraint == "worst":
        thresholds = _worst_thresholds(objective, score, job.folds[held.positions], thresholds)
    return Searched(model, params, score, thresholds, objective, study, evaluate(0, params), default)


def _evaluate_model(job: Job, fold: int, params: Params) -> Evaluation:
    """A model is as good as its sets under the best of a few scores, which cost little beside its fit."""
    held = job.hold_out(fold, params)
    objective = Objective(job.aim, job.sample(held))
    default = job.default_score(held, objective.sample)
    space = job.recipe.knobs_of(objective.knobs(default))
    candidates = [{}, *sobol_params(space, 6 * len(space), job.seed)]
    sizes = [objective.expected_size(with_params(default, knobs)) for knobs in candidates]
    return Evaluation(min(sizes), artifact=pack({"held": fits.to_state(held), "untuned": sizes[0]}))


def _artifact(study: Study, number: int) -> dict[str, Any]:
    return unpack(study._artifact(number) or b"")


def _beats(objective: Objective, score: Score, default: Score, seed: int) -> bool:
    """Whether the score's sets are smaller under most reweightings of the rows, and so not by luck."""
    rng, weights = np.random.default_rng([seed, 2]), objective.sample.weights
    resamples = (weights * rng.exponential(size=len(weights)) for _ in range(_RESAMPLES))
    wins = sum(objective.expected_size(score, w) < objective.expected_size(default, w) for w in resamples)
    return wins >= _WINS_NEEDED


def _worst_thresholds(
    objective: Objective, score: Score, folds: np.ndarray, pooled: np.ndarray
) -> np.ndarray:
    """(P,) the thresholds that meet the constraint on every fold that has rows of the part."""
    worst = dict(zip(objective.labels or [None], pooled, strict=True))
    for fold in np.unique(folds):
        part = Objective(objective.aim, objective.sample[np.flatnonzero(folds == fold)])
        for label, threshold in zip(part.labels or [None], part.thresholds(score), strict=True):
            worst[label] = max(worst[label], threshold if np.isfinite(threshold) else -np.inf)
    return np.array(list(worst.values()))


def _default_ratio(study: Study, default: Params, best_size: float) -> float:
    """The untuned size over the tuned one, by the surrogate. NaN if the default could not be fitted."""
    first = study.trials[0]
    if first.state != "done" or not first.size or not best_size:
        return np.nan
    score_gain = _artifact(study, first.number)["untuned"] / first.size
    return float(study._predict([default]).size_mean[0] * score_gain / best_size)
