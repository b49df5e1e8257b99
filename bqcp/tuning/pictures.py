"""The arrays behind the report's pictures."""

from typing import Any

import numpy as np
import pandas as pd

from bqcp.conformal.calibration import Calibration
from bqcp.conformal.nested import Score
from bqcp.conformal.sets import IntervalSets, LabelSets, Sets
from bqcp.search.study import Study
from bqcp.tuning.job import Job, Searched
from bqcp.tuning.objective import Objective, Sample, weighted_mean

_POINTS, _ROWS_SHOWN = 31, 200


def curve(
    job: Job, risk: str, searched: Searched, final: Objective, calibration: Calibration
) -> dict[str, Any]:
    """Size and risk against λ. With several thresholds, against one shift of them all."""
    objective, score, found = searched.objective, searched.score, calibration.thresholds
    if objective.labels is None:
        origins, marks = [np.zeros(1)] * 2, [float(searched.thresholds[0]), found]
    else:
        origins = [
            np.array([found.get(label, np.inf) for label in o.labels or ()]) for o in (objective, final)
        ]
        both = np.isfinite(origins[0]) & np.isfinite(searched.thresholds)
        marks = [float(np.mean(searched.thresholds[both] - origins[0][both])) if both.any() else np.nan, 0.0]
    excess = objective.excess(score, origins[0])
    target = job.aim.guarantee.target
    levels = (0.02, 0.99) if job.aim.guarantee.loss else (max(1 - 5 * target, 0.02), 1 - target / 8)
    ends = np.array([*np.quantile(excess, levels, method="inverted_cdf"), *marks])
    ends = ends[np.isfinite(ends)] if np.isfinite(ends).any() else np.zeros(1)
    margin = 0.05 * (np.ptp(ends) or 1.0)
    grid = np.unique([*np.linspace(ends.min() - margin, ends.max() + margin, _POINTS), *ends])
    searched_risk = _risks(objective, score, origins[0], grid)
    by_mean = job.constraint == "mean" and objective.labels is None
    return {
        "grid": grid,
        "axis": "λ" if objective.labels is None else "shift of every λ from its corrected value",
        "size": final.sizes(score, origins[1][:, None] + grid),
        "searched_risk": searched_risk,
        "calibration_risk": _risks(final, score, origins[1], grid),
        "feasible": (grid >= marks[0]) | (by_mean & (searched_risk <= objective.risk_targets(score)[0])),
        "searched": marks[0],
        "corrected": marks[1],
        "target": target,
        "is_loss": job.aim.guarantee.loss is not None,
        "source": "under the posterior" if risk == "posterior" else "tuning rows",
    }


def _risks(objective: Objective, score: Score, origin: np.ndarray, grid: np.ndarray) -> np.ndarray:
    sample = objective.sample
    if objective.aim.guarantee.loss is None:
        excess = objective.excess(score, origin)
        losses = (excess > shift for shift in grid)
    else:
        losses = (objective.losses(objective.sets(score, origin + shift), sample.targets) for shift in grid)
    return np.array([weighted_mean(each.mean(axis=0), sample.weights) for each in losses])


def progress(study: Study, chosen: float) -> dict[str, Any]:
    trials = [trial for trial in study.trials if trial.state != "pending"]
    limit = study._max_risk
    return {
        "size": np.array([np.nan if trial.size is None else trial.size for trial in trials]),
        "feasible": np.array(
            [limit is None or t.risk is None or bool(np.all(t.risk <= limit)) for t in trials]
        ),
        "chosen": chosen,
    }


def some_sets(sets: Sets, sample: Sample, X: Any) -> dict[str, Any]:
    shown = np.unique(np.linspace(0, len(sets) - 1, _ROWS_SHOWN).astype(int))
    if isinstance(sets, LabelSets):
        return _label_sets(sets[shown], sample.targets[0][shown])
    some: IntervalSets = sets[shown]
    y, (axis, x) = sample.targets[0][shown], _abscissa(X, sample)
    bounds = np.array([(row, *pair) for row, pairs in enumerate(some) for pair in pairs]).reshape(-1, 3)
    ends = {"row": bounds[:, 0].astype(int), "low": bounds[:, 1], "high": bounds[:, 2]}
    return {"x": x[shown], "axis": axis, "y": y, "covered": some.contains(y), **ends}


def _label_sets(sets: LabelSets, y: np.ndarray) -> dict[str, Any]:
    truth = y if y.ndim == 2 else y[:, None] == np.arange(len(sets.classes))
    order = np.argsort(truth.argmax(axis=1), kind="stable")
    return {"mask": sets.mask[order], "truth": truth[order], "classes": list(map(str, sets.classes.tolist()))}


def _abscissa(X: Any, sample: Sample) -> tuple[str, np.ndarray]:
    """The one column of numbers that X has, if so; otherwise the prediction."""
    if isinstance(X, np.ndarray | pd.DataFrame) and X.ndim <= 2:
        numbers = pd.DataFrame(X).select_dtypes("number")
        numbers = numbers.loc[:, numbers.iloc[:_ROWS_SHOWN].nunique() > 5]
        if numbers.shape[1] == 1:
            name = str(numbers.columns[0]) if isinstance(X, pd.DataFrame) else "x"
            return name, numbers.iloc[:, 0].to_numpy(float, na_value=np.nan)
    assert sample.outputs.prediction is not None
    return "prediction", np.asarray(sample.outputs.prediction, dtype=float)
