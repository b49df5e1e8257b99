"""From a model and labelled rows to tuned sets with a guarantee."""

import os
from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import numpy as np

from bqcp.checks import check_count, check_option
from bqcp.conformal.calibration import Guarantee, fewest_rows
from bqcp.conformal.outputs import Outputs
from bqcp.conformal.scores import SCORES, make_score
from bqcp.conformal.targets import check_targets, encode_targets
from bqcp.models.adapt import is_frozen, model_outputs
from bqcp.models.builtin import model_name
from bqcp.models.encoding import typed_table
from bqcp.predictors.classifier import ConformalClassifier
from bqcp.predictors.regressor import ConformalRegressor
from bqcp.search.space import Dimension, Space
from bqcp.storage.fingerprint import fingerprint
from bqcp.tuning import fits, posterior_search
from bqcp.tuning.cache import Cache
from bqcp.tuning.correction import correct
from bqcp.tuning.data_search import search_model, search_score
from bqcp.tuning.describe import describe
from bqcp.tuning.job import HeldOut, Job, Searched, list_classes
from bqcp.tuning.objective import Aim
from bqcp.tuning.recipe import Recipe, check_score_keys, describe_model, infer_task
from bqcp.tuning.rows import CALIBRATION, Rows, assign_folds, calibration_count, check_table
from bqcp.tuning.runner import Runner


def tune(
    model: Any,
    X: Any,
    y: Any,
    *,
    space: Mapping[str, Dimension] | None = None,
    conformity_score: Any = "auto",
    task: str | None = None,
    confidence: float = 0.9,
    assurance: float | None = None,
    by: Any = None,
    clusters: Any = None,
    risk: str = "data",
    constraint: str = "mean",
    correction: str = "exact",
    budget: int = 40,
    timeout: float | None = None,
    storage: str | os.PathLike | None = None,
    executor: Executor | None = None,
    seed: int = 0,
    pooled: bool = False,
    weights: Any = None,
    loss: Any = None,
    max_risk: float | None = None,
    max_loss: float = 1.0,
    risk_method: str = "bq",
    allow_empty: bool = True,
    calibration_size: float | int | None = None,
    progress: bool = False,
) -> ConformalRegressor | ConformalClassifier:
    """Search for small sets on some rows, and calibrate them on the others.

    Args:
        model: a built-in name, a scikit-learn estimator, or a function called as `model(**params)`, all of
            which are fitted here. A FrozenEstimator, a PyroPosterior, "precomputed" and "logits" are kept
            as they are, and must not have seen these rows.
        X, y: n rows and their targets.
        space: knobs to search. Keys that start with "conformity_score__" go to the score, the others to
            the model. Without keys for the score, its own knobs are searched; `{}` searches nothing.
        conformity_score: a name, a result of `make_score`, or your own.
        task: "regression" or "classification", where the model and y leave it open.
        confidence: the coverage to guarantee.
        assurance: the probability, over calibration rows, that the guarantee holds; None for on average.
        by: (n,) groups that each get a threshold and the guarantee, or "class" for each class.
        clusters: (n,) labels of rows that belong together. They never straddle a split.
        risk: "data" measures risk on tuning rows; "posterior" on targets simulated from the posterior.
        constraint: the searched threshold bounds the "mean" risk over θ, or the "worst".
        correction: "exact" replaces the searched threshold with the conformal one; "widen" takes the larger.
        budget: the most evaluations that need a fit or a pass of the model. The final fit is one more.
        timeout: seconds after which no further evaluation starts.
        storage: a SQLite file. The same call resumes from it, and any other is refused.
        executor: runs evaluations in parallel.
        seed: fixes the splits, the search and every unset `random_state`.
        pooled: with `by`, shift all searched thresholds by one amount. The guarantee is then marginal.
        weights: (n,) likelihood ratios of test rows to these rows, for a known covariate shift.
        loss, max_risk, max_loss, risk_method: control a loss in place of coverage, as in the predictors.
        allow_empty: False gives a row whose set would be empty its most plausible target.
        calibration_size: the share or the count of rows (or clusters) that calibrate.
        progress: show progress bars on stderr.

    Returns:
        A calibrated predictor, with `.report` and `.study`.
    """
    runner = Runner(budget, timeout, executor, progress)
    guarantee = Guarantee(
        confidence, assurance, loss, max_risk, max_loss, risk_method, check_count("seed", seed, 0)
    )
    check_option("risk", risk, ("data", "posterior"))
    check_option("constraint", constraint, ("mean", "worst"))
    check_option("correction", correction, ("exact", "widen"))
    X, as_given = check_table(X), X
    task = infer_task(model, X, y, conformity_score, task)
    recipe = Recipe.check(model, conformity_score, space, task, seed)
    per_class = _check_combination(recipe, task, guarantee, risk, by, pooled, weights, allow_empty)
    rows = Rows.check(X, y, task, None if per_class else by, clusters, weights)
    if model_name(recipe.model):
        rows = replace(rows, X=typed_table(X))
    given = _frozen_outputs(recipe, rows, task, confidence)
    share = 0.25 if given is None else 0.5 if risk == "data" else 0.75
    is_named = isinstance(recipe.score, str) and recipe.score in SCORES
    needed = fewest_rows(make_score(recipe.score) if is_named else recipe.score, guarantee, pooled)
    count = calibration_count(rows.units, calibration_size, share, guarantee, needed, by is not None)

    settings = {
        "task": task,
        "risk": risk,
        "constraint": constraint,
        "per class": per_class,
        "pooled": pooled,
    }
    settings |= {"allow_empty": allow_empty, "calibration rows": count}
    cache = Cache(storage, lambda: _identity(recipe, rows, given, guarantee) | settings)
    folds = cache.get("folds")
    if folds is None:
        folds = assign_folds(rows, count, seed)
        cache.put("folds", lambda: folds)
    tuning, calibration = np.flatnonzero(folds != CALIBRATION), np.flatnonzero(folds == CALIBRATION)
    if rows.weights is not None and not rows.weights[calibration].any():
        raise ValueError(
            f"weights are zero in all {len(calibration):,} calibration rows; leave out the rows of no weight"
        )

    aim = Aim(guarantee, _effective(count, rows[tuning].weights), per_class, pooled, allow_empty)
    job = Job(recipe, rows[tuning], folds[tuning], task, aim, constraint, seed)
    searched = _search(job, risk, None if given is None else given[tuning], runner, cache)

    # The model and the score are now frozen. Only from here on are the calibration rows read.
    if given is None:
        outputs = job.outputs(
            searched.model, rows[calibration].X, searched.score.name, list_classes(rows.y, task)
        )
    else:
        outputs = given[calibration]
    corrected = correct(searched, outputs, rows[calibration], widen=correction == "widen")

    kind = ConformalRegressor if task == "regression" else ConformalClassifier
    unfitted = recipe.build(
        {key: searched.params[key] for key in recipe.model_space if key in searched.params}
    )
    predictor = kind(unfitted, allow_empty=allow_empty, **vars(guarantee))
    predictor._install(
        model=searched.model,
        score=searched.score,
        calibration=corrected.calibration,
        classes=outputs.classes,
        task=task,
    )
    predictor._had_quantiles = outputs.lower is not None
    if not is_frozen(searched.model) or searched.score != searched.default_score:
        # So that calibrating on these rows again is noticed.
        predictor._fitted_on = fingerprint([as_given, check_targets(y, task)])
    predictor.study, predictor.report = searched.study, describe(job, risk, searched, corrected)
    return predictor


def _search(job: Job, risk: str, given: Outputs | None, runner: Runner, cache: Cache) -> Searched:
    """Surrogate, quadrature and search, by way of a `Study`. `given` holds a frozen model's outputs."""
    if job.recipe.model_space:
        return search_model(job, runner, cache)
    model, held, everything = job.recipe.model, None, np.arange(len(job.rows))
    if given is None:
        if risk == "data" and not fits.has_own_held_out(job, job.recipe.build({})):
            held = fits.hold_out_default(job, runner, cache)
        model, own = fits.fit_final(job, {}, runner, cache)
        held = held or own
    name = job.recipe.score_name(model)
    if risk == "posterior":
        groups = 1 if job.rows.groups is None else len(set(job.rows.groups.tolist()))
        kept = job.thin(everything, posterior_search.ROWS * min(groups, 4))
        outputs = job.outputs(model, job.rows[kept].X, name, job.classes) if given is None else given[kept]
        return posterior_search.search_posterior(job, model, HeldOut(kept, outputs, name), runner, cache.path)
    if given is not None:
        held = HeldOut(job.thin(everything), given[job.thin(everything)], name)
    assert held is not None
    return search_score(job, model, held, runner, cache.path)


def _frozen_outputs(recipe: Recipe, rows: Rows, task: str, confidence: float) -> Outputs | None:
    """One pass of a model that nothing here can change, so that errors name the user's own rows."""
    if not is_frozen(recipe.model):
        return None
    name = recipe.score_name(recipe.model)
    outputs = model_outputs(recipe.model, rows.X, task, confidence=confidence, want=name)
    if outputs.multilabel and outputs.labels.tolist() == list(range(rows.y.shape[1])):
        outputs = replace(outputs, classes=np.asarray(rows.y.columns))
    encode_targets(rows.y, outputs)
    check_score_keys(recipe.score_space or {}, recipe.default_score(name, outputs))
    return outputs


def _check_combination(
    recipe: Recipe,
    task: str,
    guarantee: Guarantee,
    risk: str,
    by: Any,
    pooled: Any,
    weights: Any,
    allow_empty: Any,
) -> bool:
    """Refuse before any fit what the correction would refuse after. Returns whether by is "class"."""
    for name, value in {"pooled": pooled, "allow_empty": allow_empty}.items():
        if not isinstance(value, bool | np.bool_):
            raise TypeError(f"{name} must be True or False, got {value!r}")
    per_class = isinstance(by, str)
    if per_class and (by != "class" or task == "regression"):
        raise ValueError(f"by must hold one group a row, such as X[{by!r}], or be 'class' for classification")
    if per_class and task == "multilabel":
        raise ValueError(
            "tune cannot aim at each label's recall: tune with loss='false_negative_rate', or call "
            "conformalize(X, y, by='class') on other rows"
        )
    if per_class and callable(guarantee.loss) and not pooled:
        raise ValueError("a loss cannot be controlled by class, since it depends on the whole set")
    if weights is not None and (guarantee.assurance is not None or guarantee.loss is not None):
        raise ValueError("weights cannot be combined with an assurance or a loss")
    if pooled and by is None:
        raise ValueError("pooled=True shifts the thresholds of groups or classes, so it needs by")
    if risk == "posterior":
        if not hasattr(model := recipe.build({}), "theta_measure"):
            able = "'bayes', 'gp' or 'mixture'" if task == "regression" else "or 'bayes'"
            raise ValueError(
                f"for {task}, risk='posterior' needs a PyroPosterior, {able}: {describe_model(model)!r} has "
                "no posterior to simulate these targets from; use risk='data'"
            )
        if recipe.model_space:
            raise ValueError(
                f"space has {next(iter(recipe.model_space))!r}, but under its own posterior every model "
                "looks right; tune a model's knobs with risk='data'"
            )
    return per_class


def _identity(recipe: Recipe, rows: Rows, given: Outputs | None, guarantee: Guarantee) -> dict[str, Any]:
    """What must be the same for stored work to be reused. The budget and the correction may change."""
    model = [recipe.model]
    if given is not None:  # a frozen model is known by what it says
        said = given.prediction if given.probabilities is None else given.probabilities
        model.append(np.asarray(said)[:32].astype(np.float32))
    spaces = recipe.model_space | (recipe.score_space or {})
    return {
        **{f"the hash of {name}": fingerprint(value) for name, value in vars(rows).items()},
        "the hash of the model": fingerprint(model),
        "the hash of the score": fingerprint([recipe.score, recipe.score_space is None]),
        "space": Space(spaces).identity(),
        **vars(guarantee),
        "loss": guarantee.loss and fingerprint(guarantee.loss),
    }


def _effective(count: int, weights: np.ndarray | None) -> int:
    """Unequal weights make calibration rows count for fewer."""
    if weights is None or not weights.any():
        return count
    relative = weights / weights.max()
    return max(1, round(count * relative.mean() ** 2 / np.mean(relative**2)))
