"""Target encoding: a category with too many levels for one-hot columns becomes each level's mean target.

Scikit-learn's `TargetEncoder` is not used: in some supported versions its folds cannot keep clusters whole.
"""

import numpy as np

from bqcp.models.stack.training import TrainingSet

_MAX_CLASSES = 8  # A level is described by its shares of this many of the commonest classes.
_PRIOR_ROWS = 3  # Each level's mean is shrunk towards the overall mean by this many rows.
_FOLDS = 10
_TARGET_STD = 2  # Means vary less than targets do, so this brings them near the other columns' spread of 1.


def fit_level_means(codes: np.ndarray, data: TrainingSet) -> tuple[list[np.ndarray], np.ndarray]:
    """A (levels + 1, t) table for each column of the (n, c) codes, and the rows' own (n, c·t) encoding.

    A row is encoded by the other folds alone, or its own target would leak into its features. The last
    row of a table, for rare and unseen levels, is that of code -1.
    """
    if data.classes:
        targets = (data.y[:, None] == np.argsort(-np.bincount(data.y), kind="stable")[:_MAX_CLASSES]) * 1.0
        targets = targets[:, :1] if data.classes == 2 else targets
    else:
        targets = np.searchsorted(np.sort(data.y), data.y)[:, None] / len(data)  # Ranks resist skew.
    targets = (targets - targets.mean(axis=0)) / (targets.std(axis=0) + 1e-12) * _TARGET_STD

    def tables(fitting: np.ndarray) -> list[np.ndarray]:
        return [_level_means(column[fitting], column.max() + 2, targets[fitting]) for column in codes.T]

    encoded = np.empty((len(data), codes.shape[1] * targets.shape[1]))
    for fitting, held in data.folds(_FOLDS):
        encoded[held] = apply_level_means(codes[held], tables(fitting))
    return tables(np.arange(len(data))), encoded


def apply_level_means(codes: np.ndarray, tables: list[np.ndarray]) -> np.ndarray:
    """The (n, c·t) encoding of new rows."""
    parts = [table[column] for column, table in zip(codes.T, tables, strict=True)]
    return np.hstack([np.empty((len(codes), 0)), *parts])


def _level_means(codes: np.ndarray, levels: int, targets: np.ndarray) -> np.ndarray:
    known = codes >= 0
    sums = np.zeros((levels, targets.shape[1]))
    np.add.at(sums, codes[known], targets[known])
    return sums / (np.bincount(codes[known], minlength=levels) + _PRIOR_ROWS)[:, None]
