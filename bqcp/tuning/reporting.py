"""The figures of the report, measured on the calibration rows once everything is frozen."""

import numpy as np

from bqcp.conformal.fitted import Calibration
from bqcp.conformal.guarantee import Guarantee
from bqcp.conformal.scores import Score
from bqcp.conformal.sets import Sets
from bqcp.conformal.threshold import conformal_rank, coverage_range
from bqcp.report.report import Report, TableRow
from bqcp.search.recommendation import knob_importances
from bqcp.search.study import Study, state_of
from bqcp.tables.labels import rows_by_code
from bqcp.tables.rows import Rows
from bqcp.tuning import plot_data
from bqcp.tuning.breakdown import Measured
from bqcp.tuning.calls import count_calls
from bqcp.tuning.correction import Corrected
from bqcp.tuning.data import TuningData
from bqcp.tuning.notes import find_notes
from bqcp.tuning.objective import Objective, weighted_mean
from bqcp.tuning.problem import Selection
from bqcp.tuning.promise import describe_guarantee, describe_promise

_SIZE_BINS = 5
_TRIALS_PER_KNOB = 2  # With fewer, the importance of the knobs would be mostly the prior's.
_TIE_TOLERANCE = 1e-9  # scores whose relative difference is smaller differ only by rounding


def build_report(rows: Rows, data: TuningData, selection: Selection, correction: Corrected) -> Report:
    kept = data.subsample(np.arange(len(correction.rows)))
    measured, calibration = selection.objective.on(correction.sample[kept]), correction.calibration
    sample, trials = measured.sample, selection.study.trials
    sets = _sets(measured, selection.score, calibration)
    losses = measured.losses(sets, sample.targets)[0]
    size, untuned_size, untuned_losses = weighted_mean(sets.size, sample.weights), np.nan, None
    if correction.untuned is calibration:
        untuned_size = size
    elif correction.untuned is not None:
        untuned = _sets(measured, selection.default_score, correction.untuned)
        untuned_size = weighted_mean(untuned.size, sample.weights)
        untuned_losses = measured.losses(untuned, sample.targets)[0]
    breakdown = Measured(data.settings, sets, losses, sample.weights, untuned_losses)
    slices = selection.slices.masks(correction.rows.take(kept), measured)
    overcovers = _may_overcover(selection, calibration, measured)
    return Report(
        task=data.settings.task.name,
        model=selection.model.name,
        score=selection.score.name,
        params={name: storable(value) for name, value in selection.params.items()},
        guarantee=describe_guarantee(data.settings, data.rows),
        promise=describe_promise(data.settings, data.rows),
        risk=data.settings.risk,
        tuning_rows=len(data.rows),
        calibration_rows=len(correction.rows),
        evaluations=sum(trial.state != "pending" for trial in trials),
        failures=sum(trial.state == "failed" for trial in trials),
        searched_threshold=storable_labels(selection.objective.by_label(selection.thresholds)),
        threshold=storable_labels(calibration.thresholds),
        size=size,
        untuned_size=untuned_size,
        untuned_is_estimate=False,
        coverage_range=_overall_coverage_range(data, correction, overcovers),
        empty_share=weighted_mean(sets.empty, sample.weights),
        by_group=_by_group(measured, calibration, sets, losses, overcovers),
        by_size=_by_size(measured, sets, losses),
        by_slice=breakdown.by_slice(slices),
        by_class=breakdown.by_class(sample.targets[0]),
        min_slice_coverage=data.settings.min_slice_coverage,
        trials=list_trials(selection.study),
        notes=find_notes(selection, calibration, measured, sets, untuned_size)
        + breakdown.slice_notes(slices),
        cost=count_calls(rows, data, selection),
        importance=knob_importance(data, selection.study),
        _pictures={
            "curve": plot_data.threshold_curves(selection, measured, calibration),
            "progress": plot_data.trial_sizes(selection.study, selection.size),
            "sets": plot_data.example_sets(sets, sample, correction.rows.take(kept).X),
        },
    )


def list_trials(study: Study) -> list[TableRow]:
    """The finished trials, as plain values."""
    return [
        {
            "number": trial.number,
            "params": {name: storable(value) for name, value in trial.params.items()},
            "size": trial.size,
            "error": trial.error,
        }
        for trial in study.trials
        if trial.state != "pending"
    ]


def knob_importance(data: TuningData, study: Study) -> dict[str, float]:
    """Under posterior risk the size mostly follows the threshold, which is no knob of the user's."""
    state, fidelity = state_of(study), data.settings.candidates.fidelity
    knobs = [name for name in state.problem.space.names if name not in fidelity]
    successes = sum(trial.state == "done" for trial in study.trials)
    if data.settings.risk == "posterior" or not 1 < len(knobs) <= successes / _TRIALS_PER_KNOB:
        return {}
    return {name: share for name, share in knob_importances(state.surrogate()).items() if name in knobs}


def _sets(measured: Objective, score: Score, calibration: Calibration) -> Sets:
    """The sets that the predictor would give for the measured rows."""
    sample = measured.sample
    weights = None if calibration.weighted is None else sample.weights
    thresholds = calibration.thresholds_for(sample.outputs, sample.groups, weights, warn=False)
    return measured.guarantee.sets(score, sample.outputs, thresholds)


def storable(value: object) -> str | int | float | None:
    value = value.item() if isinstance(value, np.generic) else value
    return value if value is None or isinstance(value, str | int | float) else repr(value)


def storable_labels(thresholds: float | dict) -> float | dict:
    if isinstance(thresholds, dict):
        return {storable(label): threshold for label, threshold in thresholds.items()}
    return thresholds


def _is_one_rank(guarantee: Guarantee, calibration: Calibration) -> bool:
    """Whether each threshold is one order statistic of the scores. Its coverage is then beta distributed."""
    return guarantee.loss is None and calibration.weighted is None and calibration.table.shape[1] == 1


def _coverage_range(guarantee: Guarantee, count: int, overcovers: bool) -> tuple[float, float]:
    low, high = coverage_range(count, conformal_rank(count, guarantee.confidence, guarantee.assurance))
    return low, 1.0 if overcovers else high


def _overall_coverage_range(
    data: TuningData, correction: Corrected, overcovers: np.ndarray
) -> tuple[float, float] | None:
    settings = data.settings
    if not _is_one_rank(settings.guarantee, correction.calibration) or (settings.by and not settings.pooled):
        return None
    return _coverage_range(settings.guarantee, len(correction.rows), bool(overcovers.any()))


def _may_overcover(selection: Selection, calibration: Calibration, measured: Objective) -> np.ndarray:
    """(P,) whether each stratum's coverage can be far above its rank's, which then only bounds it below.

    It is so if the threshold was raised or is infinite, if scores tie at it, or if empty sets were filled.
    """
    settings, score, found = measured.settings, selection.score, calibration.thresholds
    thresholds = np.array([found] if measured.labels is None else [found[label] for label in measured.labels])
    overcovers = np.isinf(thresholds) | (selection.raised_confidence is not None)
    if settings.correction == "widen":
        overcovers |= np.isin(thresholds, selection.thresholds)

    scores = measured.scores(score)[0]
    ties = np.array(
        [
            np.isclose(scores[rows], threshold, rtol=_TIE_TOLERANCE, atol=0).sum()
            for rows, threshold in zip(measured.members, thresholds, strict=True)
        ]
    )
    overcovers |= (ties.sum() if settings.pooled else ties) > 1
    # A tie that is too rare to show twice here may still show among the tuning rows.
    overcovers |= np.isin(thresholds, selection.objective.scores(score))

    if not settings.guarantee.allow_empty:
        unfilled = score.sets(measured.sample.outputs, measured.by_row(thresholds), settings.seed)
        overcovers |= np.array([unfilled.empty[rows].any() for rows in measured.members])
    return overcovers


def _size_and_loss(measured: Objective, sets: Sets, losses: np.ndarray, rows: np.ndarray) -> TableRow:
    weights = measured.sample.weights[rows]
    size, loss = weighted_mean(sets.size[rows], weights), weighted_mean(losses[rows], weights)
    return (
        {"size": size, "coverage": 1 - loss}
        if measured.guarantee.loss is None
        else {"size": size, "loss": loss}
    )


def _by_group(
    measured: Objective, calibration: Calibration, sets: Sets, losses: np.ndarray, overcovers: np.ndarray
) -> list[TableRow]:
    table, counts, thresholds = [], calibration.counts, calibration.thresholds
    has_range = _is_one_rank(measured.guarantee, calibration) and not measured.settings.pooled
    for stratum, label in enumerate(measured.labels or []):
        line = {"group": storable(label), "rows": counts[label], "threshold": thresholds[label]}
        line |= _size_and_loss(measured, sets, losses, measured.members[stratum])
        if has_range:
            low, high = _coverage_range(measured.guarantee, counts[label], overcovers[stratum])
            line |= {"true_coverage_from": low, "true_coverage_to": high}
        table.append(line)
    return table


def _by_size(measured: Objective, sets: Sets, losses: np.ndarray) -> list[TableRow]:
    """Bins of about equal counts. Sizes that differ only by rounding share a bin."""
    sizes = sets.size.astype(np.float32)
    edges = np.unique(sizes)
    if len(edges) > _SIZE_BINS:
        levels = np.linspace(0, 1, _SIZE_BINS + 1)[1:]
        edges = np.unique(np.quantile(sizes, levels, method="inverted_cdf"))
    return [
        {"from": float(sizes[rows].min()), "to": float(sizes[rows].max()), "rows": len(rows)}
        | _size_and_loss(measured, sets, losses, rows)
        for rows in rows_by_code(np.searchsorted(edges, sizes), len(edges))
    ]
