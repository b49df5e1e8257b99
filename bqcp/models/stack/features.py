"""Categories with too many levels for one-hot columns, encoded by the mean target of each level."""

import numpy as np

from bqcp.models.stack.rows import Rows

_CLASSES = 8  # the commonest classes, whose shares describe a level
_PRIOR_ROWS = 3


def fit_level_means(codes: np.ndarray, rows: Rows) -> tuple[list[np.ndarray], np.ndarray]:
    """A (levels + 1, t) table for each column of the (n, c) codes, and the rows' own (n, c·t) encoding.

    A row is encoded by the other folds alone, or its own target would leak into its features. The last
    row of a table, for rare and unseen levels, is that of code -1.
    """
    if rows.classes:
        targets = (rows.y[:, None] == np.argsort(-np.bincount(rows.y), kind="stable")[:_CLASSES]) * 1.0
        targets = targets[:, :1] if rows.classes == 2 else targets
    else:
        targets = np.searchsorted(np.sort(rows.y), rows.y)[:, None] / len(rows)  # ranks resist skew
    targets = (targets - targets.mean(axis=0)) / (targets.std(axis=0) + 1e-12) * 2

    def tables(fitting: np.ndarray) -> list[np.ndarray]:
        return [_level_means(column[fitting], column.max() + 2, targets[fitting]) for column in codes.T]

    encoded = np.empty((len(rows), codes.shape[1] * targets.shape[1]))
    for fitting, held in rows.splits(10):
        encoded[held] = apply_level_means(codes[held], tables(fitting))
    return tables(np.arange(len(rows))), encoded


def apply_level_means(codes: np.ndarray, tables: list[np.ndarray]) -> np.ndarray:
    parts = [table[column] for column, table in zip(codes.T, tables, strict=True)]
    return np.hstack([np.empty((len(codes), 0)), *parts])


def _level_means(codes: np.ndarray, levels: int, targets: np.ndarray) -> np.ndarray:
    known = codes >= 0
    sums = np.zeros((levels, targets.shape[1]))
    np.add.at(sums, codes[known], targets[known])
    return sums / (np.bincount(codes[known], minlength=levels) + _PRIOR_ROWS)[:, None]
