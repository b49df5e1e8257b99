"""The report for rows in time order. Its figures come from a stream replayed on the calibration rows."""

import math

import numpy as np

from bqcp.conformal.fitted import Calibration
from bqcp.conformal.nested import Score
from bqcp.models.model import Model
from bqcp.models.protocols import Params
from bqcp.report.report import Report, TableRow
from bqcp.search.study import Study
from bqcp.search.trials import Best
from bqcp.streaming.status import History
from bqcp.tables.labels import rows_by_code
from bqcp.tables.rows import Rows
from bqcp.tuning import plot_data
from bqcp.tuning.breakdown import Measured
from bqcp.tuning.candidates import with_params
from bqcp.tuning.in_time.backtest import Backtest, backtest
from bqcp.tuning.in_time.blocks import calibration_block
from bqcp.tuning.in_time.search import TimeSearch
from bqcp.tuning.objective import Sample
from bqcp.tuning.promise import describe_guarantee, describe_promise
from bqcp.tuning.reporting import knob_importance, list_trials, storable, storable_labels
from bqcp.tuning.slices import masks_of

_NEEDS_UPDATES = (
    "The promise is kept by predictor.stream(), or by bqcp predict with bqcp update, as long as labels are "
    "fed back. It is about the share of misses over many rows, and not about one row or one stretch of time."
)


def report_in_time(
    search: TimeSearch,
    study: Study,
    best: Best,
    model: Model,
    score: Score,
    calibration: Calibration,
    rows: Rows,
) -> Report:
    """`rows` are the calibration rows, with the model's outputs."""
    assert rows.schedule is not None
    settings, trials = search.settings, study.trials
    block = calibration_block(settings, rows.schedule)
    used, first = rows.take(np.concatenate([block.warm_up, block.replayed])), len(block.warm_up)

    def replayed(params: Params) -> Backtest:
        assert used.outputs is not None
        return backtest(settings, used, used.outputs, first, with_params(score, params), search.knobs(params))

    found, history = replayed(best.params), History()
    for missed, size in zip(found.missed.tolist(), found.sets.size.tolist(), strict=True):
        history.add(missed, size)
    # The model with its default knobs was never fitted on all tuning rows, unless it is the chosen one.
    is_default = settings.candidates.model_params(best.params) == settings.candidates.default_params()
    untuned = replayed(search.defaults) if is_default else None
    sample = Sample(found.outputs, found.targets[None], None, np.ones(len(found.missed)))
    breakdown = Measured(settings, found.sets, found.missed.astype(float), sample.weights)
    slices = {name: mask for name, mask in masks_of(rows.take(block.replayed).slices).items() if mask.any()}
    return Report(
        task=settings.task.name,
        model=model.name,
        score=score.name,
        params={name: storable(value) for name, value in best.params.items()},
        guarantee=describe_guarantee(settings, rows),
        promise=describe_promise(settings, rows),
        risk=settings.risk,
        tuning_rows=len(search.data.rows),
        calibration_rows=len(rows),
        evaluations=sum(trial.state != "pending" for trial in trials),
        failures=sum(trial.state == "failed" for trial in trials),
        searched_threshold=math.nan,
        threshold=storable_labels(calibration.thresholds),
        size=history.mean_size(),
        untuned_size=math.nan if untuned is None else _mean_size(untuned.sets.size),
        untuned_is_estimate=False,
        coverage_range=None,
        empty_share=float(found.sets.empty.mean()),
        by_group=_by_group(found) if settings.by == "group" else [],
        by_size=[],
        by_slice=breakdown.by_slice(slices),
        by_class=breakdown.by_class(found.targets),
        trials=list_trials(study),
        notes=[_NEEDS_UPDATES, *_coverage_notes(best), *breakdown.slice_notes(slices, in_time=True)],
        cost=_cost(search, study, model, rows),
        importance=knob_importance(search.data, study),
        replay={
            "rows": len(found.missed),
            "coverage": 1 - float(found.missed.mean()),
            "interval_score": found.interval_score,
            "untuned_interval_score": math.nan if untuned is None else untuned.interval_score,
        },
        _pictures={
            "rolling": history.rolling(settings.guarantee.target),
            "progress": plot_data.trial_sizes(study, best.size),
            "sets": plot_data.example_sets(found.sets, sample, rows.take(block.replayed).X),
        },
    )


def _coverage_notes(best: Best) -> list[str]:
    if best.feasible:
        return []
    return [
        f"No setting kept its coverage on the tuning rows; the nearest missed about {best.risk:.0%} of them. "
        "The errors change faster than a stream follows, so expect stretches of low coverage."
    ]


def _mean_size(sizes: np.ndarray) -> float:
    """Of the bounded sets."""
    bounded = sizes[np.isfinite(sizes)]
    return float(bounded.mean()) if len(bounded) else math.nan


def _by_group(found: Backtest) -> list[TableRow]:
    return [
        {
            "group": storable(label),
            "rows": len(rows),
            "size": _mean_size(found.sets.size[rows]),
            "coverage": 1 - float(found.missed[rows].mean()),
        }
        for label, rows in zip(found.labels, rows_by_code(found.places, len(found.labels)), strict=True)
        if len(rows)
    ]


def _cost(search: TimeSearch, study: Study, model: Model, calibration: Rows) -> dict[str, float]:
    data, finished = search.data, [trial for trial in study.trials if trial.state != "pending"]
    if data.rows.outputs is None:
        in_trials = finished if data.settings.candidates.model_space else {trial.theta for trial in finished}
        return {"fits": model.fits * (len(in_trials) + 1)}
    return model.cost([data.rows.outputs, calibration.outputs])
