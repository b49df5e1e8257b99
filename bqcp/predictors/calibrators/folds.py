"""The folds of CV+, from a number or from a scikit-learn splitter."""

import copy

import numpy as np
from sklearn.model_selection import BaseCrossValidator, KFold

from bqcp.checks import check_count, name_rows
from bqcp.models.parameters import seed_model
from bqcp.predictors.parts import Batch
from bqcp.tables.labels import factorize
from bqcp.tables.rows import one_per_cluster


def assign_folds(batch: Batch, y: np.ndarray, seed: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each fold, the rows to fit on and the rows to score. A cluster lies in one fold and scores once."""
    clusters = batch.clusters
    units = np.arange(len(y)) if clusters is None else factorize("clusters", clusters)[0]
    scored = units if clusters is None else one_per_cluster(clusters, seed)
    if hasattr(batch.folds, "get_n_splits"):
        fold_of = _from_splitter(batch, y, units, seed)
    else:
        kind = "rows" if clusters is None else "clusters"
        fold_of = _at_random(check_count("folds", batch.folds, 2), len(scored), kind, seed)[units]
    return [(np.flatnonzero(fold_of != fold), scored[fold_of[scored] == fold]) for fold in np.unique(fold_of)]


def _at_random(folds: int, count: int, kind: str, seed: int) -> np.ndarray:
    """The fold of each of `count` rows or clusters."""
    if folds > count:
        raise ValueError(f"{folds} folds need as many {kind}, got {count}")
    fold_of = np.empty(count, dtype=np.intp)
    for fold, (_, held) in enumerate(KFold(folds, shuffle=True, random_state=seed % 2**32).split(fold_of)):
        fold_of[held] = fold
    return fold_of


def _from_splitter(batch: Batch, y: np.ndarray, units: np.ndarray, seed: int) -> np.ndarray:
    """The fold of each row. The user's splitter is copied, so that giving it a seed does not change it."""
    splitter: BaseCrossValidator = copy.deepcopy(batch.folds)
    name = type(splitter).__name__
    seed_model(splitter, seed)
    fold_of, times_held = np.zeros((2, len(y)), dtype=np.intp)
    groups = None if batch.clusters is None else units
    for fold, (fitting, held) in enumerate(splitter.split(np.empty((len(y), 0)), y, groups)):
        fold_of[held] = fold
        times_held[held] += 1 if len(fitting) + len(held) == len(y) else 2
    if (times_held != 1).any():
        raise ValueError(
            "CV+ needs folds that hold out each row once and fit on all the others, as KFold's do, but "
            f"{name} does not do so for {name_rows(times_held != 1)}"
        )
    fold_of_unit = np.empty(len(y), dtype=np.intp)
    fold_of_unit[units] = fold_of
    if (fold_of_unit[units] != fold_of).any():
        raise ValueError(f"{name} puts rows of one cluster into several folds; use GroupKFold, or a number")
    return fold_of
