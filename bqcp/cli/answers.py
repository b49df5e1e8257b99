"""The columns that `bqcp predict` can write. Each function gives a few, by name, with a value a row."""

import json
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from bqcp.cli.output import finite
from bqcp.conformal.sets import LabelSets, Sets
from bqcp.conformal.tasks import MULTILABEL
from bqcp.predictors.assembly import Predictor
from bqcp.predictors.classifier import ConformalClassifier
from bqcp.predictors.regressor import ConformalRegressor
from bqcp.tables.layout import respell
from bqcp.tables.table import Table

Columns = dict[str, Iterable]


@dataclass(frozen=True)
class NewRows:
    """A predictor and the rows to ask it about. With no rows, it is not asked, and the columns are empty."""

    predictor: Predictor
    X: pd.DataFrame
    by: np.ndarray | None
    weights: np.ndarray | None

    @property
    def targets(self) -> list:
        return self.predictor.parts.model.targets

    @property
    def set_names(self) -> list[str]:
        """The names of the result of `set_columns`."""
        has_ends = isinstance(self.predictor, ConformalRegressor)
        return ["size", "set", *(self._for_each_target("lower", "upper") if has_ends else ())]

    def sets(self, confidences: Sequence[float]) -> Columns:
        """With several confidences, each column's name ends in its own."""
        names = self.set_names
        if len(confidences) > 1:
            names = [f"{name}_{level}" for level in confidences for name in names]
        if not len(self.X):
            return dict.fromkeys(names, ())
        ask = partial(self.predictor.predict_set, self.X, by=self.by, weights=self.weights)
        each = ask(confidence=confidences) if confidences else [ask()]
        return dict(zip(names, (column for sets in each for column in set_columns(sets)), strict=True))

    def points(self) -> Columns:
        return self._named(self._for_each_target("prediction"), lambda: self.predictor.predict(self.X))

    def p_values(self, y: np.ndarray) -> Columns:
        return self._named(
            ["p_value"], lambda: self.predictor.p_value(self.X, y, by=self.by, weights=self.weights)
        )

    def distribution(self, quantiles: Sequence[float], values: Sequence[float]) -> Columns:
        predictor = self.predictor
        if not isinstance(predictor, ConformalRegressor):
            raise ValueError("--quantile and --cdf are for regression; for classes, give --probabilities")

        def table() -> np.ndarray:
            found = predictor.predict_distribution(self.X, by=self.by, weights=self.weights)
            return np.hstack([found.quantile(quantiles), found.cdf([values])])

        names = [f"quantile_{q}" for q in quantiles] + [f"cdf_{value}".removesuffix(".0") for value in values]
        return self._named(names, table)

    def probabilities(self) -> Columns:
        predictor = self.predictor
        if not isinstance(predictor, ConformalClassifier):
            raise ValueError("--probabilities is for classes; for regression, give --quantile or --cdf")
        names = [f"probability_{label}" for label in predictor.classes_.tolist()]
        return self._named(names, lambda: predictor.predict_proba(self.X, calibrated=True))

    def _for_each_target(self, *names: str) -> list[str]:
        return [f"{target}_{name}" for target in self.targets for name in names] or list(names)

    def _named(self, names: list[str], table: Callable[[], np.ndarray]) -> Columns:
        if not len(self.X):
            return dict.fromkeys(names, ())
        values = table().reshape(len(self.X), -1)
        if values.shape[1] != len(names):
            raise ValueError("a multilabel predictor has no single prediction; give --probabilities")
        return dict(zip(names, values.T.tolist(), strict=True))


def read_targets(table: Table, columns: Sequence[str], predictor: Predictor) -> np.ndarray:
    """The values to test: numbers, classes spelt as the predictor has them, or (n, k) for several targets."""
    parts = predictor.parts
    wanted = [str(name) for name in parts.model.targets]
    if parts.task == MULTILABEL or len(columns) != max(len(wanted), 1):
        raise ValueError(
            f"give --p-value once for each target of a row: {', '.join(wanted) or 'one number or class'}"
        )
    if isinstance(predictor, ConformalClassifier):
        return respell(table.text(columns[0], required=True), predictor.classes_.tolist())
    found = in_order_of_targets(table, columns, wanted)
    return np.column_stack([table.numbers(name, required=True) for name in found])


def in_order_of_targets(table: Table, columns: Sequence[str], targets: Sequence[Hashable]) -> list[str]:
    """The targets' own columns may be named in any order. Any others stay as they were given."""
    found = [table.find(name) for name in columns]
    own = [table.find(str(name)) for name in targets if str(name) in table]
    return own if sorted(own) == sorted(found) else found


def set_columns(sets: Sets) -> list[Iterable]:
    ends = [] if isinstance(sets, LabelSets) else sets.hull().reshape(len(sets), -1).T.tolist()
    return [sets.size.tolist(), (json.dumps(finite(members), ensure_ascii=False) for members in sets), *ends]
