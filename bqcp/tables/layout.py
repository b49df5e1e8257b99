"""Which columns of a file a saved predictor reads, and as what, so that one row is read as a table is."""

import warnings
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from bqcp.checks import name_rows
from bqcp.tables.cells import unnamed_columns
from bqcp.tables.reading import Habits, Reading
from bqcp.tables.spelling import match_labels, quote, quote_all
from bqcp.tables.table import Table, read_table

REGRESSION_OUTPUTS = ("prediction", "scale", "lower", "upper")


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
