"""Which columns of a file a predictor reads, and as what: its features, or another model's outputs.

The `Layout` is saved with the predictor, so that one new row is read as the whole table was.
"""

import re
import warnings
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from bqcp.checks import name_rows
from bqcp.limits import check_limit
from bqcp.tables.files import unnamed_columns
from bqcp.tables.reading import Habits, Reading
from bqcp.tables.spelling import fold, loose_key, match_labels, quote, quote_all
from bqcp.tables.table import Table, read_table
from bqcp.tables.text import INTEGER

REGRESSION_OUTPUTS = ("prediction", "scale", "lower", "upper")
_DROP, _SHOW = "give it to --drop", "give other columns to --show or --drop"
_CLASS_PREFIX = re.compile(r"(?i)\.?(p|pred|prob|proba|probability|logit)[_. ](?=.)")


@dataclass(frozen=True)
class Layout:
    """Stored in a predictor's notes, so its fields are part of the saved format.

    Without `columns`, it stands for whichever of the `REGRESSION_OUTPUTS` a file has.
    """

    columns: list[str]
    kinds: list[str]  # "number", "date" or "category"
    names: list | None = None  # what the model calls each column, where that differs
    levels: dict[str, list[str]] = field(default_factory=dict)  # of the categories that have few
    target: str | list[str] | None = None  # a list only if there are several
    by: str | None = None
    habits: Habits = field(default_factory=Habits)

    @property
    def targets(self) -> list[str]:
        return [self.target] if isinstance(self.target, str) else self.target or []

    def read(self, path: Path, reading: Reading) -> Table:
        """New rows. Without a header, they have the first table's columns, with or without the target."""
        names = unnamed_columns(self.habits.get("unnamed_columns", 0))
        choices = [names, [name for name in names if name not in self.targets]] if names else []
        return read_table(path, reading, self.columns or REGRESSION_OUTPUTS, self.habits, choices)

    def features(self, table: Table) -> pd.DataFrame:
        """X, as the predictor takes it."""
        kinds = dict(zip(self.columns, self.kinds, strict=True))
        if not kinds:
            outputs = [name for name in REGRESSION_OUTPUTS if name in table]
            kinds = dict.fromkeys(outputs if "lower" in outputs else ["prediction", *outputs], "number")
        X = table.frame(kinds)
        if len(kinds) > 1 and (blank := X.isna().all(axis=1).to_numpy()).any():
            warnings.warn(
                f"{table.source} has no value in {name_rows(blank)} (counting from 0), in any column that "
                "the predictor reads; remove rows that hold units or notes",
                stacklevel=1,
            )
        for name, levels in self.levels.items():
            X[name] = X[name].astype(object).map(_known_levels(name, X[name], levels)).astype("category")
        return X if self.names is None else X.set_axis(self.names, axis=1)


def target_outputs(table: Table, targets: Sequence[Hashable]) -> list[str]:
    """The columns, such as price_prediction, in which a file has a model's outputs for several targets."""
    names = [f"{target}_{output}" for target in targets for output in REGRESSION_OUTPUTS]
    for target in targets:
        if f"{target}_prediction" not in table and f"{target}_lower" not in table:
            raise ValueError(
                f"{table.source} needs a column named {quote(f'{target}_prediction')}, or columns named "
                f"{quote(f'{target}_lower')} and {quote(f'{target}_upper')}; it has {quote_all(table.names)}"
            )
    return [name for name in names if name in table]


def read_groups(table: Table, name: str, known: Collection[Hashable]) -> np.ndarray:
    """(n,) groups, spelt as they were in calibration. A cell may be empty if None was a group then."""
    groups = table.groups(name, required=None not in known)
    return np.where(groups == "", np.array(None), respell(groups, known))


def respell(texts: np.ndarray, known: Collection[Hashable]) -> np.ndarray:
    """(n,) objects: `match_labels` for a whole column."""
    codes, distinct = pd.factorize(texts)
    return np.fromiter(match_labels(distinct, known), object, len(distinct))[codes]


def _known_levels(name: str, column: pd.Series, levels: list[str]) -> dict[str, Hashable]:
    """The known level that each of a column's values spells, with a warning about those that spell none."""
    found = column.cat.categories.tolist()
    spelt = match_labels(found, levels)
    if unseen := sorted(set(map(str, spelt)) - set(levels)):
        warnings.warn(
            f"column {quote(name)} has values that the labelled rows did not: {quote_all(unseen, 5)}",
            stacklevel=1,
        )
    return dict(zip(found, spelt, strict=True))


def regression_outputs(table: Table, among: Collection[str]) -> list[str]:
    """Those of the `REGRESSION_OUTPUTS` that name one of the given columns."""
    return [name for name in REGRESSION_OUTPUTS if name in table and table.find(name) in among]


def no_regression_outputs(table: Table) -> ValueError:
    """The error for a table in which `regression_outputs` finds nothing."""
    return ValueError(
        f"{table.source} needs a column named prediction (with scale, if the model gives one), or "
        f"columns named lower and upper; it has {quote_all(table.names)}. For draws from a sampler, "
        "use bqcp calibrate --model draws"
    )


def draw_columns(table: Table, among: Collection[str]) -> list[str]:
    """The columns whose names differ only in a number, such as y_rep[1] and y_rep[2]."""
    families: dict[str, list[str]] = {}
    for name in among:
        families.setdefault(re.sub(r"\d+(?=\D*$)", "#", fold(name)), []).append(name)
    numbered = sorted((names for names in families.values() if len(names) > 1), key=len, reverse=True)
    if not numbered:
        raise ValueError(
            f"{table.source} needs a numbered column for each draw, such as draw_1 and draw_2; "
            f"it has {quote_all(table.names)}"
        )
    if len(numbered) > 1 and 2 * len(numbered[1]) > len(numbered[0]):
        raise ValueError(
            f"{table.source} has two runs of numbered columns, from {quote(numbered[0][0])} and from "
            f"{quote(numbered[1][0])}; remove the one that does not hold the draws"
        )
    return numbered[0]


def _could_be_a_class(table: Table, name: str, logits: bool, advice: str = _DROP) -> bool:
    """Whether a column holds numbers from 0 to 1 or, for logits, numbers that are not all whole."""
    if table.kind(name, advice) != "number":
        return False
    values = table.numbers(name, advice=advice)
    values = values[~np.isnan(values)]
    return bool((values != values.round()).any() if logits else ((values >= 0) & (values <= 1)).all())


def _sum_to_one(table: Table, columns: Sequence[str]) -> bool:
    """Whether the typical row of these columns sums to about 1, as probabilities do."""
    totals = np.sum([np.nan_to_num(table.numbers(name)) for name in columns], axis=0)
    return bool(np.median(np.abs(totals - 1)) <= 0.1)


def _sort_classes(classes: dict[str, str]) -> tuple[list[str], list]:
    """From each column's class, the columns and the classes in order. Classes are integers if all can be."""
    whole = all(re.fullmatch(INTEGER, label) for label in classes.values())
    pairs = sorted((int(label) if whole else label, name) for name, label in classes.items())
    return [name for _, name in pairs], [label for label, _ in pairs]


def has_class_columns(table: Table, target: str, columns: list[str]) -> bool:
    """Whether a target of numbers holds classes, because columns of probabilities are named after them."""
    labels = set(table.text(target))
    classes = _classes_named(columns, labels)
    if labels <= set(classes.values()) and not regression_outputs(table, columns):
        return True
    of_labels = [name for name, label in classes.items() if label in labels]
    if 2 * len(of_labels) < len(labels):
        return False
    numeric = [name for name in classes if table.column(name).kind() == "number"]
    candidates = [name for name in numeric if _could_be_a_class(table, name, logits=False)]
    return len(candidates) > 1 and _sum_to_one(table, candidates)


def class_columns(table: Table, target: str, columns: list[str], logits: bool) -> tuple[list[str], list]:
    """The columns that hold each class's probability or logit, and the classes, in order."""
    if "unnamed_columns" in table.habits:
        raise ValueError(f"{table.source} needs a header line that names the class of each column")
    typed = table.text(target, required=True)
    labels = set(typed)
    classes = _classes_named(columns, labels)
    if (unknown := ~pd.Series(respell(typed, classes.values())).isin(classes.values()).to_numpy()).any():
        advice = f"each class needs one, named after it, and the columns are {quote_all(columns) or 'none'}"
        table.refuse(target, unknown, f"has no column of {'logits' if logits else 'probabilities'}", advice)
    absent = [
        name
        for name, label in classes.items()
        if label not in labels and _could_be_a_class(table, name, logits)
    ]
    if absent:
        warnings.warn(
            f"these columns are taken as classes, though no row has them: {quote_all(absent)}; "
            f"if one is not a class, {_DROP}",
            stacklevel=1,
        )
    present = [name for name, label in classes.items() if label in labels]
    return _sort_classes({name: classes[name] for name in (*present, *absent)})


def _prefix(columns: list[str], labels: set[str]) -> str:
    """What stands before the class in the names of most labels' columns, such as the p_ of p_cat."""
    spellings = {*map(fold, labels), *map(loose_key, labels)}
    names = [fold(name) for name in columns]
    found = Counter(name[:cut] for name in names for cut in range(len(name)) if name[cut:] in spellings)
    return max(found, key=lambda prefix: (found[prefix], -len(prefix)), default="")


def _classes_named(columns: list[str], labels: set[str]) -> dict[str, str]:
    """The columns that have the labels' prefix, and the class of each, spelt as in the target."""
    prefix = _prefix(columns, labels)
    chosen = [name for name in columns if fold(name).startswith(prefix) and fold(name) != prefix]
    classes = [name[len(prefix) :].strip() for name in chosen]
    # A label that names a column exactly is not also the look-alike of another, as 7 is not of 007.
    spelt = match_labels(classes, labels - set(classes))
    return {
        name: own if own in labels else str(label)
        for name, own, label in zip(chosen, classes, spelt, strict=True)
    }


def unlabelled_outputs(table: Table, others: set[str], task: str | None, logits: bool) -> Layout:
    """With no labels to go by, the columns' names and values must tell the task and the classes."""
    if not len(table):
        raise ValueError(f"{table.source} has column names but no rows")
    rest = [name for name in table.names if name not in others]
    named = regression_outputs(table, rest)
    prefixed = [name for name in rest if _CLASS_PREFIX.match(name)]
    if task is None:
        if named and len(prefixed) > 1 and not logits:
            raise ValueError(
                f"{table.source} has {quote_all(named)} and also {quote_all(prefixed)}; "
                "give --task regression or --task classification"
            )
        numeric = any(table.kind(name, _SHOW) == "number" for name in named)
        task = "regression" if numeric and not logits else "classification"
    if task == "regression":
        if not named:
            raise no_regression_outputs(table)
        return Layout(named, ["number"] * len(named), habits=table.habits)

    if len(prefixed) > 1:
        columns, labels = prefixed, [_CLASS_PREFIX.sub("", name, count=1) for name in prefixed]
    else:
        columns = labels = [name for name in rest if _could_be_a_class(table, name, logits, _SHOW)]
    if len(columns) < 2:
        raise ValueError(
            f"{table.source} needs a model's outputs: a column named prediction, or a column of "
            f"{'logits' if logits else 'probabilities'} for each class. It has {quote_all(table.names)}. "
            "If these are features, give the --predictor; if logits, --model logits"
        )
    check_limit("classes", len(columns))
    if not logits and not _sum_to_one(table, columns):
        raise ValueError(f"the columns {quote_all(columns)} are not probabilities that sum to 1; {_SHOW}")
    if logits and len(prefixed) < 2:
        warnings.warn(f"the classes are taken to be {quote_all(columns)}; {_SHOW}", stacklevel=1)
    columns, classes = _sort_classes(dict(zip(columns, labels, strict=True)))
    return Layout(columns, ["number"] * len(columns), classes, habits=table.habits)
