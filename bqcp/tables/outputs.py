"""Finding a model's outputs among a file's columns: predictions, or a column for each class."""

import re
import warnings
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from bqcp.tables.layout import REGRESSION_OUTPUTS, respell
from bqcp.tables.patterns import INTEGER
from bqcp.tables.spelling import fold, loose_key, match_labels, quote, quote_all
from bqcp.tables.table import Table

_DROP = "give it to --drop"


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


def could_be_a_class(table: Table, name: str, logits: bool, advice: str = _DROP) -> bool:
    """Whether a column holds numbers from 0 to 1 or, for logits, numbers that are not all whole."""
    if table.kind(name, advice) != "number":
        return False
    values = table.numbers(name, advice=advice)
    values = values[~np.isnan(values)]
    return bool((values != values.round()).any() if logits else ((values >= 0) & (values <= 1)).all())


def sum_to_one(table: Table, columns: Sequence[str]) -> bool:
    """Whether the typical row of these columns sums to about 1, as probabilities do."""
    totals = np.sum([np.nan_to_num(table.numbers(name)) for name in columns], axis=0)
    return bool(np.median(np.abs(totals - 1)) <= 0.1)


def sort_classes(classes: dict[str, str]) -> tuple[list[str], list]:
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
    candidates = [name for name in numeric if could_be_a_class(table, name, logits=False)]
    return len(candidates) > 1 and sum_to_one(table, candidates)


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
        if label not in labels and could_be_a_class(table, name, logits)
    ]
    if absent:
        warnings.warn(
            f"these columns are taken as classes, though no row has them: {quote_all(absent)}; "
            f"if one is not a class, {_DROP}",
            stacklevel=1,
        )
    present = [name for name, label in classes.items() if label in labels]
    return sort_classes({name: classes[name] for name in (*present, *absent)})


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
