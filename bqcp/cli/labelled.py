"""A labelled table, split by the flags into features or model outputs, target, groups and clusters."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bqcp.cli.cells import fold
from bqcp.cli.layout import REGRESSION_OUTPUTS, Layout, respell
from bqcp.cli.messages import quote, quote_all
from bqcp.cli.table import Table
from bqcp.limits import check_limit

_FEW_VALUES = 20  # a target with no more whole numbers than this could be classes
_FEW_LEVELS = 500  # a category with no more is remembered, to point out new values later
_AS_CATEGORIES = "give --categorical if the column holds categories"
_AS_CLASSES = "give --task classification if the column holds classes"


@dataclass(frozen=True)
class Roles:
    """The columns that flags name, in the file's spelling, and the rest."""

    target: str
    by: str | None
    cluster: str | None
    rest: list[str]  # sorted, so that the order of a file's columns changes nothing

    @classmethod
    def find(
        cls, table: Table, target: str, by: str | None, cluster: str | None, drop: Sequence[str]
    ) -> "Roles":
        target = table.find(target)
        by, cluster = (None if name is None else table.find(name) for name in (by, cluster))
        dropped = {table.find(name) for name in drop}
        if target in (*dropped, cluster):
            raise ValueError(f"{quote(target)} is the target, so it cannot be given to --drop or --cluster")
        if not len(table):
            raise ValueError(f"{table.source} has column names but no rows")
        rest = [name for name in table.names if name not in {target, cluster, *dropped}]
        return cls(target, by, cluster, sorted(rest, key=lambda name: (fold(name), name)))


@dataclass(frozen=True)
class Labelled:
    X: pd.DataFrame
    y: np.ndarray
    task: str
    by: np.ndarray | str | None
    clusters: np.ndarray | None
    layout: Layout


def with_features(table: Table, roles: Roles, task: str | None, categorical: Sequence[str]) -> Labelled:
    """Rows to fit a model on."""
    task = task or _task_of(table, roles.target)
    y = _target(table, roles.target, task)
    forced = {table.find(name) for name in categorical}
    kinds = {name: "category" if name in forced else table.kind(name, _AS_CATEGORIES) for name in roles.rest}
    if empty := [name for name, kind in kinds.items() if kind == "empty"]:
        warnings.warn(f"columns with no values are left out: {quote_all(empty)}", stacklevel=1)
    kinds = {name: kind for name, kind in kinds.items() if kind != "empty"}
    if not kinds:
        raise ValueError(f"{table.source} has no column left to predict {quote(roles.target)} from")
    if (y == y[0]).all():
        raise ValueError(f"{quote(roles.target)} is the same in every row, so there is nothing to predict")
    X = table.frame(kinds, _AS_CATEGORIES)
    levels = {name: X[name].cat.categories.tolist() for name, kind in kinds.items() if kind == "category"}
    few = {name: values for name, values in levels.items() if len(values) <= _FEW_LEVELS}
    return _assemble(table, roles, X, y, task, list(kinds), list(kinds.values()), None, few)


def with_outputs(table: Table, roles: Roles, task: str | None, logits: bool) -> Labelled:
    """Rows that hold another model's predictions, or its probabilities or logits in a column a class."""
    rest = [name for name in roles.rest if name != roles.by]
    typed = table.text(roles.target, required=True)
    named = [name for name in REGRESSION_OUTPUTS if name in table and table.find(name) in rest]
    if task is None:
        numeric = table.kind(roles.target, _AS_CLASSES) == "number"
        by_class = logits or not numeric or _has_a_column_a_label(rest, typed)
        task = "classification" if by_class else "regression" if named else _task_of(table, roles.target)
    names: list
    if task == "regression":
        y = _target(table, roles.target, task)
        if not named and len(rest) != 1:
            raise ValueError(
                f"{table.source} needs a column named prediction (with scale, if the model gives one), or "
                f"columns named lower and upper; it has {quote_all(table.names)}"
            )
        columns, names = named or rest, named or ["prediction"]
    else:
        check_limit("classes", len(set(typed)))
        columns, names = _class_columns(table, roles.target, rest, typed, logits)
        y = respell(typed, names)
    X = pd.DataFrame(
        {name: table.numbers(column, required=True) for name, column in zip(names, columns, strict=True)}
    )
    return _assemble(table, roles, X, y, task, columns, ["number"] * len(columns), names, {})


def _assemble(
    table: Table,
    roles: Roles,
    X: pd.DataFrame,
    y: np.ndarray,
    task: str,
    columns: list[str],
    kinds: list[str],
    names: list | None,
    levels: dict[str, list[str]],
) -> Labelled:
    by: np.ndarray | str | None = None
    if roles.by == roles.target:
        if task == "regression":
            raise ValueError("--by names the target, which asks for each class, but the task is regression")
        by = "class"
    elif roles.by is not None:
        by = table.groups(roles.by)
        check_limit("groups", len(set(by)))
    clusters = None if roles.cluster is None else table.groups(roles.cluster)
    group = None if roles.by == roles.target else roles.by
    layout = Layout(columns, kinds, names, levels, roles.target, group, table.habits)
    return Labelled(X, y, task, by, clusters, layout)


def _task_of(table: Table, target: str) -> str:
    kind = table.kind(target, _AS_CLASSES)
    if kind == "date":
        raise ValueError(f"the target {quote(target)} holds dates; use a number of days, or {_AS_CLASSES}")
    if kind != "number":
        return "classification"
    values = table.numbers(target, advice=_AS_CLASSES)
    distinct = np.unique(values[~np.isnan(values)])
    if len(distinct) <= _FEW_VALUES and (distinct == distinct.round()).all():
        raise ValueError(
            f"the target {quote(target)} holds {len(distinct)} different whole numbers, which could be "
            "classes or amounts; give --task classification or --task regression"
        )
    return "regression"


def _target(table: Table, target: str, task: str) -> np.ndarray:
    if task == "regression":
        return table.numbers(target, required=True, advice=_AS_CLASSES)
    y = table.labels(target)
    count = len(pd.unique(y))
    check_limit("classes", count)
    if count > max(_FEW_VALUES, len(y) / 2):
        raise ValueError(
            f"the target {quote(target)} has {count:,} different values in {len(y):,} rows, too many to be "
            "classes; if they are amounts, give --task regression"
        )
    return y


def _prefix(columns: list[str], labels: set[str]) -> str:
    """What stands before the class in the names of most labels' columns, such as the p_ of p_cat."""
    folded = set(map(fold, labels))
    names = [fold(name) for name in columns]
    found = Counter(name[:cut] for name in names for cut in range(len(name)) if name[cut:] in folded)
    return max(found, key=lambda prefix: (found[prefix], -len(prefix)), default="")


def _classes_named(columns: list[str], labels: set[str]) -> dict[str, str]:
    """The columns that have the labels' prefix, and the class of each, spelt as in the target."""
    prefix = _prefix(columns, labels)
    chosen = [name for name in columns if fold(name).startswith(prefix) and fold(name) != prefix]
    classes = respell(np.array([name[len(prefix) :].strip() for name in chosen], dtype=object), labels)
    return dict(zip(chosen, classes, strict=True))


def _has_a_column_a_label(columns: list[str], typed: np.ndarray) -> bool:
    return set(typed) <= set(_classes_named(columns, set(typed)).values())


def _class_columns(
    table: Table, target: str, columns: list[str], typed: np.ndarray, logits: bool
) -> tuple[list[str], list]:
    labels = set(typed)
    classes = _classes_named(columns, labels)
    spelt = respell(typed, classes.values())
    if (unknown := ~pd.Series(spelt).isin(classes.values()).to_numpy()).any():
        advice = f"each class needs one, named after it, and the columns are {quote_all(columns) or 'none'}"
        table.refuse(target, unknown, f"has no column of {'logits' if logits else 'probabilities'}", advice)

    def could_be_a_class(name: str) -> bool:
        if table.kind(name, "give it to --drop") != "number":
            return False
        values = table.numbers(name, advice="give it to --drop")
        return bool((values != values.round()).any() if logits else ((values >= 0) & (values <= 1)).all())

    classes = {name: label for name, label in classes.items() if label in labels or could_be_a_class(name)}
    if absent := [name for name, label in classes.items() if label not in labels]:
        warnings.warn(
            f"these columns are taken as classes, though no row has them: {quote_all(absent)}; "
            "if one is not a class, give it to --drop",
            stacklevel=1,
        )
    whole = all(
        label.removeprefix("-").isdecimal() and str(int(label)) == label for label in classes.values()
    )
    pairs = sorted((int(label) if whole else label, name) for name, label in classes.items())
    return [name for _, name in pairs], [label for label, _ in pairs]
