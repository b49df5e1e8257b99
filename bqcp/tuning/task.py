"""Whether a call of `tune` is about regression, classification or several labels a row."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from bqcp.checks import check_option, to_numpy
from bqcp.conformal.scores import CLASS_SCORES, REGRESSION_SCORES
from bqcp.conformal.tasks import REGRESSION, Task
from bqcp.models.model import Model, adapt
from bqcp.models.protocols import UserModel
from bqcp.tables.containers import TableLike

TASKS = ("regression", "classification", "multilabel")
# A target with up to this many different whole numbers could as well be classes as a quantity.
_MOST_AMBIGUOUS_VALUES = 20


def model_with_task(
    estimator: UserModel, X: TableLike, y: ArrayLike, score: object, task: str | None, *, has_support: bool
) -> Model:
    """The user's model, for the task that was asked for or that it, the score, a support or y implies."""
    model = adapt(estimator, REGRESSION)  # What a model shows of its task does not depend on this one.
    return replace(model, task=Task.of(_task_name(model, X, y, score, task, has_support), y))


def _task_name(
    model: Model, X: TableLike, y: ArrayLike, score: object, task: str | None, has_support: bool
) -> str:
    of_model = model.shown_task(X)
    if y is None:
        raise TypeError("y is required, got None")
    if task in (None, "regression") and _holds_several_numbers(to_numpy(y)):
        # Precomputed predictions may look like probabilities, but only a classifier's y must be labels.
        of_model = of_model if model.declared_task else "regression"
    if task is not None:
        check_option("task", task, TASKS)
        if of_model is not None and (of_model == "regression") != (task == "regression"):
            raise ValueError(f"task is {task!r}, but the model is for {of_model}")
    task, targets = task or of_model or _task_of_score(score), to_numpy(y)
    if task is None and has_support and targets.dtype.kind in "iuf":
        return "regression"
    if targets.ndim == 2 and targets.shape[1] > 1 and task != "regression":
        return "multilabel"
    return task or _task_of_targets(targets)


def _holds_several_numbers(targets: np.ndarray) -> bool:
    """Whether this is a table of targets with other numbers than the 0 and 1 of labels."""
    is_table = targets.ndim == 2 and targets.shape[1] > 1 and targets.dtype.kind in "iuf"
    return is_table and not (np.isin(targets, (0, 1)) | np.isnan(targets)).all()


def _task_of_score(score: object) -> str | None:
    name = getattr(score, "name", score)
    return "regression" if name in REGRESSION_SCORES else "classification" if name in CLASS_SCORES else None


def _task_of_targets(targets: np.ndarray) -> str:
    if targets.dtype == object:
        targets = np.array(targets.tolist())
    if targets.dtype.kind not in "iuf":
        return "classification"
    distinct = np.unique(targets)
    if len(distinct) <= _MOST_AMBIGUOUS_VALUES and (distinct == np.round(distinct)).all():
        raise ValueError(
            f"y holds {len(distinct)} different whole numbers, which may be classes or quantities: "
            "pass task='classification' or task='regression'"
        )
    return "regression"
