"""The arrays behind the report's plots. A saved report holds them under these keys."""

from dataclasses import replace

import numpy as np
import pandas as pd

from bqcp.conformal.box_score import of_target
from bqcp.conformal.fitted import Calibration
from bqcp.conformal.scores import Score
from bqcp.conformal.sets import BoxSets, IntervalSets, LabelSets, Sets
from bqcp.report.report import PlotData
from bqcp.search.study import Study, state_of
from bqcp.tables.containers import TableLike
from bqcp.tuning.objective import Objective, Sample, weighted_mean
from bqcp.tuning.problem import Selection

_CURVE_POINTS = 31
_CURVE_MARGIN = 0.05  # on each side, as a share of the range
_WIDEST_LEVELS = (0.02, 0.99)  # the quantiles of the scores between which a loss is drawn
_MISS_RATE_RANGE = (5, 1 / 8)  # the multiples of the allowed miss rate between which coverage is drawn
_ROWS_SHOWN = 200
_MOST_CODES = 5  # a column with no more distinct numbers is taken for a category, which makes a poor axis


def threshold_curves(selection: Selection, measured: Objective, calibration: Calibration) -> PlotData:
    """Size and risk against the threshold. With several thresholds, against one shift of them all."""
    objective, score, settings = selection.objective, selection.score, measured.settings
    origin, measured_origin = _origin(objective, calibration), _origin(measured, calibration)
    if objective.labels is None:
        searched, corrected = float(selection.thresholds[0]), calibration.thresholds
    else:
        finite = np.isfinite(origin) & np.isfinite(selection.thresholds)
        searched = float(np.mean(selection.thresholds[finite] - origin[finite])) if finite.any() else np.nan
        corrected = 0.0
    grid = _grid(objective, objective.excess(score, origin), [searched, corrected])
    searched_risk = _risks(objective, score, origin, grid)
    feasible = grid >= searched
    if settings.constraint == "mean" and objective.labels is None:
        feasible |= searched_risk <= objective.risk_targets(score)[0]
    return {
        "grid": grid,
        "axis": "threshold" if objective.labels is None else "shift of every threshold from its final value",
        "size": measured.sizes(score, measured_origin[:, None] + grid),
        "searched_risk": searched_risk,
        "calibration_risk": _risks(measured, score, measured_origin, grid),
        "feasible": feasible,
        "searched": searched,
        "corrected": corrected,
        "target": settings.guarantee.target,
        "is_loss": settings.guarantee.loss is not None,
        "source": "under the posterior" if settings.risk == "posterior" else "tuning rows",
    }


def _origin(objective: Objective, calibration: Calibration) -> np.ndarray:
    """(P,) the threshold of each stratum at which the horizontal axis reads 0."""
    if objective.labels is None:
        return np.zeros(1)
    thresholds = calibration.thresholds
    return np.array([thresholds.get(label, np.inf) for label in objective.labels])


def _grid(objective: Objective, excess: np.ndarray, marks: list[float]) -> np.ndarray:
    """Points that span the interesting risks, and include the marks."""
    levels = np.array(_WIDEST_LEVELS)
    if objective.guarantee.loss is None:
        levels = np.maximum(1 - objective.guarantee.target * np.array(_MISS_RATE_RANGE), levels[0])
    ends = np.array([*np.quantile(excess, levels, method="inverted_cdf"), *marks])
    ends = ends[np.isfinite(ends)] if np.isfinite(ends).any() else np.zeros(1)
    margin = _CURVE_MARGIN * (np.ptp(ends) or 1.0)
    return np.unique([*np.linspace(ends.min() - margin, ends.max() + margin, _CURVE_POINTS), *ends])


def _risks(objective: Objective, score: Score, origin: np.ndarray, grid: np.ndarray) -> np.ndarray:
    sample = objective.sample
    if objective.guarantee.loss is None:
        excess = objective.excess(score, origin)
        losses = (excess > shift for shift in grid)
    else:
        losses = (objective.losses(objective.sets(score, origin + shift), sample.targets) for shift in grid)
    return np.array([weighted_mean(each.mean(axis=0), sample.weights) for each in losses])


def trial_sizes(study: Study, chosen: float) -> PlotData:
    """The size of each finished trial, and whether its risk was within the limit at its own θ."""
    trials = [trial for trial in study.trials if trial.state != "pending"]
    limit = state_of(study).problem.max_risk
    feasible = [limit is None or trial.risk is None or np.all(trial.risk <= limit) for trial in trials]
    return {
        "size": np.array([np.nan if trial.size is None else trial.size for trial in trials]),
        "feasible": np.array(feasible),
        "chosen": chosen,
    }


def example_sets(sets: Sets, sample: Sample, X: TableLike) -> PlotData:
    """The sets and the targets of some calibration rows."""
    if isinstance(sets, BoxSets):  # of which the first target stands for all
        first = replace(sample, outputs=of_target(sample.outputs, 0), targets=sample.targets[..., 0])
        return example_sets(sets.sides[0], first, X) | {"target": str(sets.targets[0])}
    shown = np.unique(np.linspace(0, len(sets) - 1, _ROWS_SHOWN).astype(int))
    y = sample.targets[0][shown]
    if isinstance(sets, LabelSets):
        return _label_sets(sets[shown], y)
    intervals: IntervalSets = sets[shown]
    axis, x = _horizontal_axis(X, sample)
    bounds = np.array([(row, *pair) for row, pairs in enumerate(intervals) for pair in pairs]).reshape(-1, 3)
    ends = {"row": bounds[:, 0].astype(int), "low": bounds[:, 1], "high": bounds[:, 2]}
    return {"x": x[shown], "axis": axis, "y": y, "covered": intervals.contains(y), **ends}


def _label_sets(sets: LabelSets, y: np.ndarray) -> PlotData:
    truth = y if y.ndim == 2 else y[:, None] == np.arange(len(sets.classes))
    order = np.argsort(truth.argmax(axis=1), kind="stable")
    return {"mask": sets.mask[order], "truth": truth[order], "classes": list(map(str, sets.classes.tolist()))}


def _horizontal_axis(X: TableLike, sample: Sample) -> tuple[str, np.ndarray]:
    """The name and values of X's column of numbers, if it has exactly one; otherwise the prediction."""
    if isinstance(X, np.ndarray | pd.DataFrame) and X.ndim <= 2:
        numbers = pd.DataFrame(X).select_dtypes("number")
        numbers = numbers.loc[:, numbers.iloc[:_ROWS_SHOWN].nunique() > _MOST_CODES]
        if numbers.shape[1] == 1:
            name = str(numbers.columns[0]) if isinstance(X, pd.DataFrame) else "x"
            return name, numbers.iloc[:, 0].to_numpy(float, na_value=np.nan)
    assert sample.outputs.prediction is not None
    return "prediction", np.asarray(sample.outputs.prediction, dtype=float)
