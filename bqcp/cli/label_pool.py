"""The pool of `bqcp label`: its predictor, the predictor's columns, and those that a labeller sees."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import bqcp
from bqcp.cli.ledger import forget_time
from bqcp.cli.saved import read_rows
from bqcp.conformal.tasks import MULTILABEL
from bqcp.limits import check_limit
from bqcp.predictors.base import ConformalPredictor
from bqcp.tables.layout import (
    REGRESSION_OUTPUTS,
    Layout,
    could_be_a_class,
    no_regression_outputs,
    regression_outputs,
    sort_classes,
    sum_to_one,
)
from bqcp.tables.reading import Reading
from bqcp.tables.spelling import quote_all
from bqcp.tables.table import Table, read_table

_PREFIX = re.compile(r"(?i)\.?(p|pred|prob|proba|probability|logit)[_. ](?=.)")
_ADVICE = "give other columns to --show or --drop"


@dataclass(frozen=True)
class PoolRows:
    """A pool as the command has read it."""

    predictor: ConformalPredictor
    layout: Layout
    X: pd.DataFrame
    classes: list | None
    shown: dict[str, np.ndarray]  # (n,) cells as typed
    names: list[str]  # of all the pool's columns
    proxy: np.ndarray | None  # (n,) cheap labels


def read_pool(
    path: Path,
    reading: Reading,
    saved: Path | None,
    show: Sequence[str],
    drop: Sequence[str],
    proxy: str | None,
    **choices: Any,
) -> PoolRows:
    """`choices` are the flags model, task, conformity_score, confidence and assurance, or None."""
    given = {name: value for name, value in choices.items() if value is not None}
    drop = drop if proxy is None else [*drop, proxy]  # a labeller who sees the cheap label tends to copy it
    if saved is None:
        table = read_table(path, reading, [*show, *drop, *REGRESSION_OUTPUTS])
        model, task = given.pop("model", "precomputed"), given.pop("task", None)
        layout, classes = _find_outputs(table, {*map(table.find, (*show, *drop))}, task, model == "logits")
        predictor = (bqcp.ConformalRegressor if classes is None else bqcp.ConformalClassifier)(model, **given)
    else:
        if fixed := sorted(given.keys() - {"confidence", "assurance"}):
            raise ValueError(f"--{fixed[0].replace('_', '-')} is settled by the --predictor; leave it out")
        predictor = bqcp.load(saved)
        forget_time(predictor)  # a stream would ignore the certified threshold
        parts = predictor.parts
        if parts.task == MULTILABEL:
            raise ValueError("bqcp label takes one label a row; use ActiveCalibrator for this predictor")
        table, layout = read_rows(predictor, path, reading)
        classes = None if parts.classes is None else parts.classes.tolist()
        if given and parts.calibration is not None:
            if isinstance(predictor.threshold_, dict):
                warnings.warn("the loop certifies one threshold for all rows, not one a group", stacklevel=1)
            predictor.set_params(conformity_score=predictor.score_, **given)
    X = layout.features(table)
    names = [table.find(name) for name in show]
    if not names:
        dropped = set(map(table.find, drop))
        kept = [name for name in table.names if name not in dropped]
        precomputed = saved is None or parts.model.is_precomputed
        outputs = {table.find(name) for name in layout.columns or X} if precomputed else set()
        names = [name for name in kept if name not in outputs] or kept
    shown = {name: table.text(name) for name in names}
    cheap_labels = None if proxy is None else _read_proxy(table, proxy, is_number=classes is None)
    return PoolRows(predictor, replace(layout, by=None), X, classes, shown, list(table.names), cheap_labels)


def _read_proxy(table: Table, name: str, is_number: bool) -> np.ndarray:
    """(n,) numbers or texts, with NaN or None for an empty cell."""
    if is_number:
        return table.numbers(name)
    cells = table.text(name).astype(object)
    cells[cells == ""] = None
    return cells


def _find_outputs(
    table: Table, others: set[str], task: str | None, logits: bool
) -> tuple[Layout, list | None]:
    """With no labels to go by, the columns' names and values must tell the task and the classes."""
    if not len(table):
        raise ValueError(f"{table.source} has column names but no rows")
    rest = [name for name in table.names if name not in others]
    named = regression_outputs(table, rest)
    prefixed = [name for name in rest if _PREFIX.match(name)]
    if task is None:
        if named and len(prefixed) > 1 and not logits:
            raise ValueError(
                f"{table.source} has {quote_all(named)} and also {quote_all(prefixed)}; "
                "give --task regression or --task classification"
            )
        numeric = any(table.kind(name, _ADVICE) == "number" for name in named)
        task = "regression" if numeric and not logits else "classification"
    if task == "regression":
        if not named:
            raise no_regression_outputs(table)
        return Layout(named, ["number"] * len(named), habits=table.habits), None

    if len(prefixed) > 1:
        columns, labels = prefixed, [_PREFIX.sub("", name, count=1) for name in prefixed]
    else:
        columns = labels = [name for name in rest if could_be_a_class(table, name, logits, _ADVICE)]
    if len(columns) < 2:
        raise ValueError(
            f"{table.source} needs a model's outputs: a column named prediction, or a column of "
            f"{'logits' if logits else 'probabilities'} for each class. It has {quote_all(table.names)}. "
            "If these are features, give the --predictor; if logits, --model logits"
        )
    check_limit("classes", len(columns))
    if not logits and not sum_to_one(table, columns):
        raise ValueError(f"the columns {quote_all(columns)} are not probabilities that sum to 1; {_ADVICE}")
    if logits and len(prefixed) < 2:
        warnings.warn(f"the classes are taken to be {quote_all(columns)}; {_ADVICE}", stacklevel=1)
    columns, classes = sort_classes(dict(zip(columns, labels, strict=True)))
    return Layout(columns, ["number"] * len(columns), classes, habits=table.habits), classes
