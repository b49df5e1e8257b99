"""From a model and labelled rows to tuned sets with a guarantee."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bqcp.checks import check_count
from bqcp.conformal.guarantee import Guarantee
from bqcp.conformal.scores import Score
from bqcp.conformal.support import SupportChoice
from bqcp.models.protocols import Params, UserModel
from bqcp.predictors.assembly import Predictor, assemble
from bqcp.predictors.classifier import ConformalClassifier
from bqcp.predictors.parts import Parts, rows_hash
from bqcp.predictors.regressor import ConformalRegressor
from bqcp.predictors.split import with_thresholds
from bqcp.report.report import add_notes, recorded_warnings
from bqcp.search.space import Dimension
from bqcp.search.study import Study
from bqcp.search.trials import Trial
from bqcp.tables.containers import TableLike
from bqcp.tables.rows import Rows
from bqcp.tuning.candidates import check_candidates
from bqcp.tuning.cross_validation import CVLike, check_cv
from bqcp.tuning.fidelity import FidelityLike
from bqcp.tuning.fit_params import check_fit_params
from bqcp.tuning.in_time.schedule import check_schedule
from bqcp.tuning.in_time.search import split_space
from bqcp.tuning.in_time.steps import tune_in_time
from bqcp.tuning.reporting import build_report
from bqcp.tuning.rows import check_table, prepare_rows
from bqcp.tuning.settings import Settings, slice_floor
from bqcp.tuning.slices import SlicesLike
from bqcp.tuning.steps import run_steps
from bqcp.tuning.store import open_store
from bqcp.tuning.task import model_with_task


def tune(
    model: UserModel,
    X: TableLike,
    y: ArrayLike,
    *,
    space: Mapping[str, Dimension] | None = None,
    conformity_score: str | Score | Callable = "auto",
    task: str | None = None,
    confidence: float = 0.9,
    assurance: float | None = None,
    by: ArrayLike | str | None = None,
    clusters: ArrayLike | None = None,
    risk: str = "data",
    constraint: str = "mean",
    correction: str = "exact",
    budget: int = 40,
    timeout: float | None = None,
    storage: str | os.PathLike | None = None,
    executor: Executor | None = None,
    seed: int = 0,
    pooled: bool = False,
    weights: ArrayLike | None = None,
    loss: str | Callable | None = None,
    max_risk: float | None = None,
    max_loss: float = 1.0,
    risk_method: str = "bq",
    allow_empty: bool = True,
    calibration_size: float | int | None = None,
    progress: bool = False,
    fit_params: Mapping[str, object] | None = None,
    cv: CVLike = None,
    start: Params | Study | Sequence[Params | Study] | None = None,
    callback: Callable[[Trial], object] | None = None,
    fidelity: FidelityLike = None,
    support: SupportChoice = None,
    time: ArrayLike | None = None,
    delay: ArrayLike = 0,
    min_slice_coverage: float | str | None = None,
    slices: SlicesLike = None,
) -> ConformalRegressor | ConformalClassifier:
    """Search for small prediction sets on some rows, and calibrate them on the others.

    Args:
        model: the name of a built-in model, a scikit-learn estimator, or a function called as
            `model(**params)`, all of which are fitted here. A FrozenEstimator, a torch module, a fitted GP,
            a Posterior, a PyroPosterior, "precomputed", "logits" and "draws" are kept as they are, and must
            not have seen these rows.
        X: n rows, in any container that the model accepts.
        y: their (n,) targets, an (n, K) table of zeros and ones for a multilabel task, or an (n, k) table of
            real targets for boxes.
        space: the knobs to search. Keys that start with "conformity_score__" go to the score, the others to
            the model. Without keys for the score, its own knobs are searched; `{}` searches nothing.
        conformity_score: the name of a score, a result of `make_score`, or your own function.
        task: "regression" or "classification", where the model and y leave it open.
        confidence: the coverage to guarantee.
        assurance: the probability, over calibration samples, that the guarantee holds. With None it holds
            on average.
        by: (n,) groups that each get a threshold and the guarantee, or "class" for each class.
        clusters: (n,) labels of rows that belong together. They never straddle a split.
        risk: "data" measures risk on tuning rows, and "posterior" on targets simulated from the posterior.
        constraint: whether the searched threshold bounds the "mean" risk over θ, or the "worst".
        correction: "exact" replaces the searched threshold with the conformal one; "widen" takes the larger.
        budget: the most evaluations that need a fit or a pass of the model. The final fit is one more.
        timeout: the seconds after which no further evaluation starts.
        storage: a SQLite file. The same call resumes from it, and any other is refused.
        executor: runs evaluations in parallel.
        seed: fixes the splits, the search and every unset `random_state`.
        pooled: with `by`, shift all searched thresholds by one amount. The guarantee is then marginal.
        weights: (n,) likelihood ratios of test rows to these rows, for a known covariate shift.
        loss: "false_negative_rate" or a function `loss(sets, y)`, to control in place of coverage.
        max_risk: the limit on the expected loss; by default 1 - confidence.
        max_loss: the largest value that the loss can take.
        risk_method: the rule that turns calibration losses into a threshold, as in the predictors.
        allow_empty: False gives a row whose set would be empty its most plausible target.
        calibration_size: the share or the count of rows (or of clusters) that calibrate.
        progress: whether to show progress on stderr.
        fit_params: keyword arguments for your model's `fit`. Those with a value for each row follow the
            splits. For early stopping, give "eval_set", "eval_X", "X_val" or "validation_data" a share such
            as 0.2, which each fit takes from its own rows, or rows that are not in X.
        cv: the folds of the tuning rows: a number (by default 5), a scikit-learn splitter, which gets the
            clusters as its groups, or pairs (train, test) of positions in X.
        start: params from the space, or a list of them, to try first. The first of a model's is kept unless
            another is clearly better. The `study` of an earlier call on the same rows, with a narrower
            space, may be given too: its trials are reused, and count toward the budget.
        callback: is called with each finished trial. It may raise StopIteration to end the search.
        fidelity: lets trials be cheaper than a full fit. "rows" fits them on a share of the rows, and
            `{name: (low, high)}` lowers one parameter of the model, such as its epochs. `budget` then counts
            a trial by its share of a full fit. The final model is fitted in full.
        support: what a real target can be: (low, high), with None for no bound, or "counts".
        time: (n,) dates or numbers, for rows that arrive in time. Splits then follow time, and the search
            chooses the knobs of `predictor.stream()` too. Rows of one time are predicted together.
        delay: with `time`, how many further times pass before a row's label comes; one number, or (n,).
        min_slice_coverage: the coverage that every slice must keep on the held-out tuning rows. If no knobs
            reach it, all sets grow. It is an aim and no guarantee: only `by` gives one to a group. With
            "untuned", tuning the score may not leave the worst slice worse. With None, the report only warns.
        slices: the parts of the rows whose coverage is watched: (n,) labels, or a dict or a frame from each
            name to (n,) booleans, which may overlap. By default they are found on the tuning rows.

    Returns:
        A calibrated predictor. Its `report` describes the outcome, and its `study` holds the trials.

    Example:
        >>> import bqcp
        >>> from sklearn.datasets import load_diabetes
        >>> from sklearn.linear_model import Ridge
        >>> X, y = load_diabetes(return_X_y=True)
        >>> space = {"alpha": bqcp.Real(0.001, 10, log=True)}
        >>> predictor = bqcp.tune(Ridge(), X[:400], y[:400], space=space, budget=5)
        >>> predictor.report.evaluations
        5
        >>> predictor.predict_interval(X[400:]).shape
        (42, 2)
    """
    seed = check_count("seed", seed, 0)
    table = check_table(X)
    adapted = model_with_task(model, table, y, conformity_score, task, has_support=support is not None)
    labelled = adapted.task.labelled_rows(table, y, by=by, clusters=clusters, weights=weights)
    given: Sequence[Any] = [] if start is None else start if isinstance(start, list | tuple) else [start]
    if support is not None and not adapted.task.is_real:
        raise ValueError(f"support is for regression, but the task is {adapted.task.name}")
    if time is None and np.any(delay):
        raise ValueError("delay is counted in steps of time, so it needs time")
    schedule = None if time is None else check_schedule(time, delay, len(labelled))
    space, stream_space = (space, {}) if time is None else split_space(space)
    candidates = check_candidates(
        adapted,
        conformity_score,
        space,
        starts=[each for each in given if not isinstance(each, Study)],
        fidelity=fidelity,
        row_count=len(labelled),
        seed=seed,
    )
    for_every_fit, for_each_row = check_fit_params(fit_params, candidates.model, table, y)
    settings = Settings(
        candidates=candidates,
        fit_params=for_every_fit,
        cv=check_cv(cv, len(labelled), seed),
        earlier=[each for each in given if isinstance(each, Study)],
        guarantee=Guarantee(
            confidence, assurance, loss, max_risk, max_loss, risk_method, seed, allow_empty, support
        ),
        by=labelled.by,
        pooled=pooled,
        calibration_size=calibration_size,
        min_slice_coverage=slice_floor(min_slice_coverage),
        keeps_worst_slice=isinstance(min_slice_coverage, str),
        risk=risk,
        constraint=constraint,
        correction=correction,
        budget=budget,
        timeout=timeout,
        storage=storage,
        executor=executor,
        progress=progress,
        callback=callback,
    )
    with recorded_warnings() as warned:
        rows = prepare_rows(settings, labelled, y, fit_params=for_each_row, schedule=schedule, slices=slices)
        hash_rows = partial(rows_hash, X, labelled.targets)
        if schedule is None:
            predictor = _tune_exchangeable(settings, rows, hash_rows)
        else:
            predictor = tune_in_time(settings, rows, stream_space, hash_rows)
    assert predictor.report is not None
    add_notes(predictor.report, warned)
    return predictor


def _tune_exchangeable(settings: Settings, rows: Rows, hash_rows: Callable[[], str]) -> Predictor:
    with open_store(settings, rows) as store:
        data, selection, corrected = run_steps(settings, rows, store)
    # With the hash of these rows, the predictor notices if it is later calibrated on them again.
    has_learned = selection.model.fits or selection.score != selection.default_score or selection.scale
    model = replace(selection.model, scale=selection.scale, fitted_on=hash_rows() if has_learned else None)
    parts = Parts(
        settings.candidates.build(selection.params), model, settings.guarantee, settings.candidates.score
    )
    parts = with_thresholds(
        parts, selection.score, corrected.calibration, corrected.rows.X, corrected.sample.outputs
    )
    return assemble(parts, {}, build_report(rows, data, selection, corrected), selection.study)
