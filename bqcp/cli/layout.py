"""Which columns a saved predictor reads, and as what, so that one new row is read as a whole table is."""

import warnings
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from bqcp.cli.cells import fold
from bqcp.cli.messages import quote, quote_all
from bqcp.cli.options import Reading
from bqcp.cli.table import Table, read_table

REGRESSION_OUTPUTS = ("prediction", "scale", "lower", "upper")


@dataclass(frozen=True)
class Layout:
    """Stored in a predictor's notes, so its fields are part of the saved format."""

    columns: list[str]
    kinds: list[str]  # "number", "date" or "category"
    names: list | None = None  # what the model calls each column, where that differs
    levels: dict[str, list[str]] = field(default_factory=dict)  # of the categories that have few
    target: str | None = None
    by: str | None = None
    habits: dict = field(default_factory=dict)

    def attach(self, predictor: Any) -> None:
        predictor._notes["table"] = asdict(self)

    @classmethod
    def of(cls, predictor: Any) -> Self:
        """The layout that a command stored, or else the one that a predictor saved from Python implies."""
        if "table" in predictor._notes:
            return cls(**predictor._notes["table"])
        model = predictor.model_[0] if isinstance(predictor.model_, list) else predictor.model_
        if isinstance(model, str) and hasattr(predictor, "classes_"):
            classes = predictor.classes_.tolist()
            return cls(list(map(str, classes)), ["number"] * len(classes), classes)
        if isinstance(model, str):
            return cls([], [])
        if model.encoder_.columns is None:
            raise ValueError("this predictor was fitted on unnamed columns; fit it on a DataFrame")
        return cls(list(model.encoder_.kinds), list(model.encoder_.kinds.values()))

    def features(self, table: Table) -> pd.DataFrame:
        """X, as the predictor takes it."""
        kinds = dict(zip(self.columns, self.kinds, strict=True))
        if not kinds:
            kinds = {name: "number" for name in REGRESSION_OUTPUTS if name in table or name == "prediction"}
            if "lower" in kinds and "prediction" not in table:
                del kinds["prediction"]
        X = table.frame(kinds)
        for name, levels in self.levels.items():
            X[name] = X[name].astype(object).map(_known_levels(name, X[name], levels)).astype("category")
        return X if self.names is None else X.set_axis(self.names, axis=1)

    def groups(self, table: Table, predictor: Any) -> np.ndarray | None:
        """(n,) values for `by`, spelt as they were in calibration."""
        if self.by is None:
            return None
        known = predictor.threshold_
        return respell(table.groups(self.by), known if isinstance(known, dict) else ())


def read_rows(predictor: Any, path: Path, reading: Reading) -> tuple[Table, Layout]:
    """New rows for a saved predictor."""
    layout = Layout.of(predictor)
    return read_table(path, reading, layout.columns or REGRESSION_OUTPUTS, layout.habits), layout


def respell(texts: np.ndarray, known: Iterable) -> np.ndarray:
    """(n,) each text as the known label that it spells, in any letter case; or as it is, if there is none."""
    exact = {str(label): label for label in known}
    loose: dict[str, list] = {}
    for text, label in exact.items():
        loose.setdefault(fold(text), []).append(label)

    def one(text: str) -> Any:
        near = loose.get(fold(text), [])
        return exact.get(text, near[0] if len(near) == 1 else text)

    codes, distinct = pd.factorize(texts)
    return np.array([one(text) for text in distinct], dtype=object)[codes]


def _known_levels(name: str, column: pd.Series, levels: list[str]) -> dict[str, str]:
    found = column.cat.categories.to_numpy(object)
    spelt = respell(found, levels)
    if unseen := sorted(set(spelt) - set(levels)):
        warnings.warn(
            f"column {quote(name)} has values that the labelled rows did not: {quote_all(unseen, 5)}",
            stacklevel=1,
        )
    return dict(zip(found, spelt, strict=True))
