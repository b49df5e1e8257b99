"""Gradient boosting by LightGBM, kept in its documented text format."""

from dataclasses import dataclass
from functools import cached_property
from typing import cast

import lightgbm
import numpy as np

from bqcp.models.stack.training import MemberFit, TrainingSet

# The number of rounds follows from the table's shape, and never from a clock.
_MAX_CELLS = 2.5e9  # rows × columns, summed over the trees of one fit
_MIN_ROUNDS = 40
_MIN_ROWS = 40
_SMALL_TABLE_ROWS = 5_000
_SMALL_TABLE_ROUNDS = 600
_MAX_ROUNDS = 1_500
_FOLDS = 5
_LARGE_TABLE_FOLDS = 3
_LARGE_TABLE_ROWS = 10_000


@dataclass(frozen=True, eq=False)
class Boosting:
    """A LightGBM model."""

    text: str
    classes: int

    @cached_property
    def _booster(self) -> lightgbm.Booster:
        return lightgbm.Booster(model_str=self.text)

    def predict(self, X: np.ndarray) -> np.ndarray:
        """(n, 1) predictions, or (n, K) logits."""
        return _predict(self._booster, X, self.classes)


def _predict(booster: lightgbm.Booster, X: np.ndarray, classes: int, rounds: int | None = None) -> np.ndarray:
    if len(X) == 0:
        return np.zeros((0, max(classes, 1)))
    raw = np.asarray(booster.predict(X, raw_score=True, num_iteration=rounds, num_threads=1))
    raw = raw.reshape(len(X), -1)
    return np.hstack([-raw, raw]) / 2 if classes == 2 else raw


def fit_boosting(data: TrainingSet) -> MemberFit[Boosting] | None:
    """The boosting member, or None where too few rounds are affordable for it to be of use.

    All folds stop at the same round, chosen by their mean loss, so no fold's rows choose their own model.
    """
    rounds = _affordable_rounds(data)
    if rounds < _MIN_ROUNDS or len(data) < _MIN_ROWS:
        return None
    params = _parameters(data, rounds)
    table = lightgbm.Dataset(data.X, data.y, params=params, free_raw_data=False)
    folds = list(data.folds(_FOLDS if len(data) < _LARGE_TABLE_ROWS else _LARGE_TABLE_FOLDS))
    stop = lightgbm.early_stopping(max(rounds // 20, 10), verbose=False)
    result = lightgbm.cv(params, table, rounds, folds=folds, callbacks=[stop], return_cvbooster=True)
    models = cast(lightgbm.CVBooster, result["cvbooster"])
    best = models.best_iteration if models.best_iteration > 0 else rounds
    held_out = np.zeros((len(data), max(data.classes, 1)))
    for booster, (_, held) in zip(models.boosters, folds, strict=True):
        held_out[held] = _predict(booster, data.X[held], data.classes, best)
    return MemberFit(Boosting(lightgbm.train(params, table, best).model_to_string(), data.classes), held_out)


def _trees_per_round(data: TrainingSet) -> int:
    return data.classes if data.classes > 2 else 1


def _affordable_rounds(data: TrainingSet) -> int:
    """The most rounds to try. Wide tables get fewer trees, because each costs more and gains less."""
    n, width = data.X.shape
    trees = min(_MAX_CELLS / (n * width), max(_MAX_ROUNDS, n / 5)) / (1 + width / 100)
    most = _MAX_ROUNDS if n > _SMALL_TABLE_ROWS else _SMALL_TABLE_ROUNDS
    return int(min(trees / _trees_per_round(data), most))


def _parameters(data: TrainingSet, rounds: int) -> dict[str, object]:
    """LightGBM's settings. Trees grow with the rows, and fewer rounds take larger steps."""
    n, width = data.X.shape
    return {
        "objective": "multiclass" if data.classes > 2 else "binary" if data.classes else "l2",
        "num_class": _trees_per_round(data),
        "learning_rate": float(np.clip(20 / rounds, 0.05, 0.15)),
        "num_leaves": int(np.clip(np.sqrt(n / _trees_per_round(data)) / 2, 6, 63)),
        "min_data_in_leaf": int(np.clip(n // 150, 3, 30)),
        "lambda_l2": 1.0,
        "feature_fraction": float(np.clip(3 / np.sqrt(width), 0.1, 0.7)),
        "bagging_fraction": 0.7,
        "bagging_freq": 1,
        "max_bin": 255 if width <= 50 and not data.classes else 63,
        "seed": data.seed % 2**31,
        # One thread gives the same model on any machine, and leaves OpenMP's pool to torch.
        "num_threads": 1,
        "force_col_wise": True,
        "verbosity": -1,
    }
