"""The `cv` argument of `tune`: which tuning rows each fold is fitted on, and which it is judged on."""

import copy
import itertools
from collections.abc import Iterable
from numbers import Integral
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike
from sklearn.model_selection import PredefinedSplit

from bqcp.checks import check_count
from bqcp.models.estimators import seed_model
from bqcp.tables.containers import TableLike

DEFAULT_FOLDS = 5
MOST_FOLDS = 100  # A trial is judged on one fold, so the search gains nothing from more.


class Fold(NamedTuple):
    """The positions of the rows to fit on, and of those to judge the fit on."""

    train: np.ndarray
    test: np.ndarray


@runtime_checkable
class Splitter(Protocol):
    """A cross-validator of scikit-learn."""

    def split(self, X: TableLike, y: TableLike, groups: np.ndarray | None) -> Iterable[tuple]: ...

    def get_n_splits(self, X: TableLike, y: TableLike, groups: np.ndarray | None) -> int: ...


CVLike = int | Splitter | Iterable[tuple[ArrayLike, ArrayLike]] | None
CheckedCV = int | Splitter | list[Fold]  # a list holds positions among all the user's rows


def check_cv(cv: CVLike, row_count: int, seed: int) -> CheckedCV:
    """A number of folds, a seeded copy of the splitter, or a list of folds."""
    if cv is None:
        return DEFAULT_FOLDS
    if isinstance(cv, Integral):
        _check_fold_count(check_count("cv", cv, 2))
        return int(cv)
    if isinstance(cv, PredefinedSplit):  # it refers to all rows, and not to the tuning rows
        if len(cv.test_fold) != row_count:
            raise ValueError(f"cv has a fold for each of {len(cv.test_fold):,} rows, but X has {row_count:,}")
        cv = cv.split()
    if isinstance(cv, Splitter):
        splitter = copy.deepcopy(cv)
        if getattr(splitter, "shuffle", True):
            seed_model(splitter, seed)
        return splitter
    if isinstance(cv, str) or not isinstance(cv, Iterable):
        raise TypeError(f"cv must be a number of folds, a splitter or pairs (train, test), got {cv!r}")
    return read_folds(cv, row_count)


def read_folds(pairs: Iterable[tuple], row_count: int) -> list[Fold]:
    """Pairs of positions or of masks, as folds."""
    given = list(itertools.islice(pairs, MOST_FOLDS + 1))
    _check_fold_count(len(given))
    positions = np.arange(row_count)
    try:
        return [Fold(positions[np.asarray(train)], positions[np.asarray(test)]) for train, test in given]
    except (IndexError, TypeError, ValueError) as error:
        raise ValueError(
            f"cv must give pairs (train, test) of positions among {row_count:,} rows: {error}"
        ) from None


def restrict(folds: list[Fold], kept: np.ndarray) -> list[Fold]:
    """The folds without the rows that are not in `kept`, a sorted array, and as positions within it."""
    return [Fold(*(np.searchsorted(kept, rows[np.isin(rows, kept)]) for rows in fold)) for fold in folds]


def check_folds(folds: list[Fold], clusters: np.ndarray | None) -> list[Fold]:
    """Refuse a fold that would judge a fit on nothing, or on what it has seen."""
    for number, (train, test) in enumerate(folds):
        if not (len(train) and len(test)):
            raise ValueError(
                f"fold {number} of cv has {len(train):,} tuning rows to fit and {len(test):,} to test"
            )
        if np.isin(test, train).any():
            raise ValueError(f"fold {number} of cv tests on rows that it is fitted on")
        if clusters is not None and np.isin(clusters[test], clusters[train]).any():
            raise ValueError(f"fold {number} of cv divides a cluster; use a splitter such as GroupKFold")
    return folds


def _check_fold_count(count: int) -> None:
    if not 1 <= count <= MOST_FOLDS:
        raise ValueError(
            f"cv must give from 1 to {MOST_FOLDS} folds, but it gives {'more' if count else 'none'}"
        )
