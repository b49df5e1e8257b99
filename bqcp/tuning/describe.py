"""The numbers of the report, from a finished search and its correction."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from bqcp.conformal.calibration import Calibration
from bqcp.conformal.labels import rows_by_code
from bqcp.conformal.nested import Score
from bqcp.conformal.sets import Sets
from bqcp.conformal.threshold import conformal_rank, coverage_range
from bqcp.report.report import Report
from bqcp.tuning import pictures
from bqcp.tuning.correction import Corrected
from bqcp.tuning.job import Job, Searched
from bqcp.tuning.objective import Objective, Sample, weighted_mean
from bqcp.tuning.recipe import describe_model


def describe(job: Job, risk: str, searched: Searched, corrected: Corrected) -> Report:
    kept = job.thin(np.arange(len(corrected.rows)))
    final, calibration = Objective(job.aim, corrected.sample[kept]), corrected.calibration
    sample = final.sample
    sets = _sets(job, searched.score, calibration, sample)
    size = untuned = weighted_mean(sets.size, sample.weights)
    if searched.default_ratio is not None:
        untuned = size * searched.default_ratio
    elif corrected.untuned is not calibration:
        untuned = weighted_mean(
            _sets(job, searched.default_score, corrected.untuned, sample).size, sample.weights
        )
    losses, trials = final.losses(sets, sample.targets)[0], searched.study.trials
    above = _covers_more(searched, corrected, final)
    return Report(
        task=job.task,
        model=describe_model(searched.model),
        score=searched.score.name,
        params={name: _storable(value) for name, value in searched.params.items()},
        guarantee=_guarantee(job),
        risk=risk,
        tuning_rows=len(job.rows),
        calibration_rows=len(corrected.rows),
        evaluations=sum(trial.state != "pending" for trial in trials),
        failures=sum(trial.state == "failed" for trial in trials),
        searched_threshold=_named(searched.objective.named(searched.thresholds)),
        threshold=_named(calibration.thresholds),
        size=size,
        untuned_size=float(untuned),
        untuned_is_estimate=searched.default_ratio is not None,
        coverage_range=_coverage_range(job, corrected, above),
        empty_share=weighted_mean(sets.empty, sample.weights),
        by_group=_by_group(final, calibration, sets, losses, above),
        by_size=_by_size(final, sets, losses),
        notes=_notes(searched, corrected, sets, size > 1.005 * untuned),
        _pictures={
            "curve": pictures.curve(job, risk, searched, final, calibration),
            "progress": pictures.progress(searched.study, searched.size),
            "sets": pictures.some_sets(sets, sample, corrected.rows[kept].X),
        },
    )


def _sets(job: Job, score: Score, calibration: Calibration, sample: Sample) -> Sets:
    weights = None if calibration.weighted is None else sample.weights
    with warnings.catch_warnings(action="ignore"):
        thresholds = calibration.thresholds_for(sample.outputs, sample.groups, weights)
    return score.sets(sample.outputs, thresholds, job.seed, job.aim.allow_empty)


def _storable(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    return value if value is None or isinstance(value, str | int | float) else repr(value)


def _named(thresholds: Any) -> float | dict:
    return (
        {_storable(label): t for label, t in thresholds.items()}
        if isinstance(thresholds, dict)
        else thresholds
    )


def _guarantee(job: Job) -> str:
    guarantee, aim = job.aim.guarantee, job.aim
    text, assurance = f"coverage at least {guarantee.confidence:g}", guarantee.assurance
    if guarantee.loss is not None:
        text = f"expected loss at most {guarantee.target:g}"
        assurance = None if guarantee.risk_method == "crc" else guarantee.risk_rule[2]
    if not aim.pooled:
        text += " in each class" * aim.per_class + " in each group" * (job.rows.groups is not None)
    text += " for a row of a new cluster" * (job.rows.clusters is not None)
    text += " under the given shift" * (job.rows.weights is not None)
    if assurance is None:
        return f"{text}, on average over calibration samples"
    is_credible = guarantee.loss is not None and guarantee.risk_method == "bq"
    return f"{text}, with {'posterior ' * is_credible}probability {assurance:g}"


def _coverage_range(job: Job, corrected: Corrected, above: np.ndarray) -> tuple[float, float] | None:
    """Coverage follows a beta law when one rank of the calibration scores sets the threshold."""
    guarantee, calibration = job.aim.guarantee, corrected.calibration
    several = (calibration.by is not None and not job.aim.pooled) or calibration.table.shape[1] > 1
    if guarantee.loss is not None or calibration.weighted is not None or several:
        return None
    return _rank_range(guarantee, len(corrected.rows), bool(above.any()))


def _rank_range(guarantee: Any, count: int, above: bool) -> tuple[float, float]:
    low, high = coverage_range(count, conformal_rank(count, guarantee.confidence, guarantee.assurance))
    return low, 1.0 if above else high


def _covers_more(searched: Searched, corrected: Corrected, final: Objective) -> np.ndarray:
    """(P,) whether each part's coverage can be far above its rank's, which then bounds it below only.

    It is so if the threshold was widened or is infinite, if scores tie at it, or if empty sets were filled.
    """
    found, score, sample = corrected.calibration.thresholds, searched.score, final.sample
    thresholds = np.array([found] if final.labels is None else [found[label] for label in final.labels])
    above = np.isinf(thresholds) | (corrected.widened & np.isin(thresholds, searched.thresholds))
    scores = final.scores(score)[0]
    ties = np.array(
        [
            np.isclose(scores[rows], t, 1e-9, 0).sum()
            for rows, t in zip(final.members, thresholds, strict=True)
        ]
    )
    above |= (ties.sum() if final.aim.pooled else ties) > 1
    above |= np.isin(thresholds, searched.objective.scores(score))  # a tie too rare to show twice here
    if not final.aim.allow_empty:
        unfilled = Objective(replace(final.aim, allow_empty=True), sample).sets(score, thresholds)
        above |= np.array([unfilled.empty[rows].any() for rows in final.members])
    return above


def _was_widened(searched: Searched, corrected: Corrected) -> bool:
    return corrected.widened and bool(np.isin(corrected.calibration.table, searched.thresholds).any())


def _outcome(final: Objective, sets: Sets, losses: np.ndarray, rows: np.ndarray) -> dict[str, float]:
    weights = final.sample.weights[rows]
    loss = weighted_mean(losses[rows], weights)
    outcome = {"coverage": 1 - loss} if final.aim.guarantee.loss is None else {"loss": loss}
    return {"size": weighted_mean(sets.size[rows], weights), **outcome}


def _by_group(
    final: Objective, calibration: Calibration, sets: Sets, losses: np.ndarray, above: np.ndarray
) -> list[dict]:
    table, guarantee = [], final.aim.guarantee
    has_range = guarantee.loss is None and calibration.weighted is None and calibration.table.shape[1] == 1
    counts, thresholds = calibration.counts, calibration.thresholds
    for label, rows, more in zip(final.labels or [], final.members, above.tolist(), strict=False):
        line = {"group": _storable(label), "rows": counts[label], "threshold": thresholds[label]}
        line |= _outcome(final, sets, losses, rows)
        if has_range and not final.aim.pooled:
            line["true_coverage_from"], line["true_coverage_to"] = _rank_range(guarantee, counts[label], more)
        table.append(line)
    return table


def _by_size(final: Objective, sets: Sets, losses: np.ndarray) -> list[dict]:
    """Up to five bins of about equal counts. Sizes that differ only by rounding share a bin."""
    sizes = sets.size.astype(np.float32)
    edges = np.unique(sizes)
    if len(edges) > 5:
        edges = np.unique(np.quantile(sizes, np.linspace(0.2, 1, 5), method="inverted_cdf"))
    return [
        {"from": float(sizes[rows].min()), "to": float(sizes[rows].max()), "rows": len(rows)}
        | _outcome(final, sets, losses, rows)
        for rows in rows_by_code(np.searchsorted(edges, sizes), len(edges))
    ]


def _notes(searched: Searched, corrected: Corrected, sets: Sets, grew: bool) -> list[str]:
    notes = []
    if np.isposinf(corrected.calibration.table).any():
        notes.append(
            "A threshold is infinite, so its sets are full: this guarantee needs more calibration rows."
        )
    elif corrected.calibration.weighted is not None and np.isposinf(sets.size).any():
        notes.append("Rows of a large weight get full sets: too few calibration rows weigh as much.")
    if _was_widened(searched, corrected):
        notes.append("The searched threshold was the larger and is kept, so coverage is higher than needed.")
    if grew:
        notes.append(
            "The tuned sets are the larger on these calibration rows, whose luck can outweigh a small gain. "
            "Choosing by them would void the guarantee."
        )
    if sets.empty.mean() > 0.01:
        notes.append("Empty sets lower the mean size and always miss. allow_empty=False forbids them.")
    if searched.study._interrupted:
        notes.append("The search was interrupted. The guarantee holds; the sets may not be the smallest.")
    return notes
