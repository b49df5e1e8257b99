"""Gradient boosting by LightGBM, kept in its documented text format."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import lightgbm
import numpy as np

from bqcp.models.stack.rows import Rows

_WORK = 2.5e9  # cells that one fit may visit, summed over its trees


@dataclass(frozen=True, eq=False)
class Boosting:
    text: str
    classes: int

    @cached_property
    def _booster(self) -> lightgbm.Booster:
        return lightgbm.Booster(model_str=self.text)

    def predict(self, X: np.ndarray) -> np.ndarray:
        """(n, 1) predictions, or (n, K) logits."""
        return _predict(self._booster, X, self.classes)


def _predict(booster: Any, X: np.ndarray, classes: int, rounds: int | None = None) -> np.ndarray:
    if len(X) == 0:
        return np.zeros((0, max(classes, 1)))
    raw = booster.predict(X, raw_score=True, num_iteration=rounds, num_threads=1).reshape(len(X), -1)
    return np.hstack([-raw, raw]) / 2 if classes == 2 else raw


def fit_boosting(rows: Rows) -> tuple[Boosting, np.ndarray] | None:
    """The model and its held-out outputs, or None where the budget allows too few rounds to be of use.

    All folds stop at one round, chosen by their mean loss, so that no fold's rows choose their own model.
    """
    n, width = rows.X.shape
    per_round = rows.classes if rows.classes > 2 else 1
    trees = min(_WORK / (n * width), max(1_500, n / 5)) / (1 + width / 100)
    rounds = int(min(trees / per_round, 1_500 if n > 5_000 else 600))
    if rounds < 40 or n < 40:
        return None
    params: dict[str, Any] = {
        "objective": "multiclass" if rows.classes > 2 else "binary" if rows.classes else "l2",
        "num_class": per_round,
        "learning_rate": float(np.clip(20 / rounds, 0.05, 0.15)),
        "num_leaves": int(np.clip(np.sqrt(n / per_round) / 2, 6, 63)),
        "min_data_in_leaf": int(np.clip(n // 150, 3, 30)),
        "lambda_l2": 1.0,
        "feature_fraction": float(np.clip(3 / np.sqrt(width), 0.1, 0.7)),
        "bagging_fraction": 0.7,
        "bagging_freq": 1,
        "max_bin": 255 if width <= 50 and not rows.classes else 63,
        "seed": rows.seed % 2**31,
        # One thread gives the same model on any machine, and leaves OpenMP's pool to torch.
        "num_threads": 1,
        "force_col_wise": True,
        "verbosity": -1,
    }
    table = lightgbm.Dataset(rows.X, rows.y, params=params, free_raw_data=False)
    splits = list(rows.splits(5 if n < 10_000 else 3))
    stop = lightgbm.early_stopping(max(rounds // 20, 10), verbose=False)
    folds: Any = lightgbm.cv(params, table, rounds, folds=splits, callbacks=[stop], return_cvbooster=True)
    best = folds["cvbooster"].best_iteration if folds["cvbooster"].best_iteration > 0 else rounds
    held_out = np.zeros((n, max(rows.classes, 1)))
    for booster, (_, held) in zip(folds["cvbooster"].boosters, splits, strict=True):
        held_out[held] = _predict(booster, rows.X[held], rows.classes, best)
    return Boosting(lightgbm.train(params, table, best).model_to_string(), rows.classes), held_out
