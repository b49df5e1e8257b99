"""Which rows calibrate, and how the others are divided into folds."""

import copy
import math
from numbers import Integral

import numpy as np
from sklearn.model_selection import GroupKFold, GroupShuffleSplit, LeaveOneGroupOut, LeavePGroupsOut

from bqcp.checks import check_count, check_probability
from bqcp.conformal.calibration import fewest_rows
from bqcp.conformal.guarantee import Guarantee
from bqcp.conformal.scores import SCORES, make_score
from bqcp.conformal.threshold import conformal_rank
from bqcp.tables.rows import Rows
from bqcp.tuning.cross_validation import DEFAULT_FOLDS, Fold, check_folds, read_folds, restrict
from bqcp.tuning.data import TuningData
from bqcp.tuning.settings import Settings

CALIBRATION = -1  # stands in place of the fold of a calibration row

# The default share of rows that calibrate. The less the tuning rows have to do, the fewer are needed.
_SHARE_IF_FITTED = 0.25
_SHARE_IF_FROZEN = {"data": 0.5, "posterior": 0.75}
_LARGEST_SHARE = 0.75  # up to which the share is raised so that the threshold is finite
_MOST_CALIBRATION_ROWS = 10_000  # past which a marginal threshold barely moves
_FEWEST_TUNING_UNITS = 2  # one to fit on and one to hold out
_GROUP_SPLITTERS = (GroupKFold, GroupShuffleSplit, LeaveOneGroupOut, LeavePGroupsOut)

# The split needs a random stream of its own. On that of `default_rng(seed)`, it would undo a user's shuffle
# with the same seed, and calibrate on the first rows of their sorted table.
_STREAM = int.from_bytes(b"bqcp")


def assign_folds(rows: Rows, calibration_count: int, seed: int, count: int = DEFAULT_FOLDS) -> np.ndarray:
    """(n,) the fold of each row, or CALIBRATION. The draw is uniform, and keeps each cluster together."""
    place = np.random.default_rng([seed, _STREAM]).permutation(rows.unit_count) - calibration_count
    return np.where(place < 0, CALIBRATION, place % count).astype(np.int8)[rows.units]


def make_folds(settings: Settings, rows: Rows, assigned: np.ndarray) -> list[Fold]:
    """The folds of the tuning rows, given the result of `assign_folds`. A splitter sees no other row."""
    cv, tuning = settings.cv, np.flatnonzero(assigned != CALIBRATION)
    if isinstance(cv, int):
        own = assigned[tuning]
        return [Fold(np.flatnonzero(own != fold), np.flatnonzero(own == fold)) for fold in np.unique(own)]
    rows = rows.take(tuning)
    if isinstance(cv, list):
        return check_folds(restrict(cv, tuning), rows.clusters)
    if rows.clusters is None and type(cv) in _GROUP_SPLITTERS:
        raise ValueError(f"cv={type(cv).__name__} needs a group for each row; give them as clusters=")
    pairs = copy.deepcopy(cv).split(rows.X, rows.targets, rows.clusters)
    return check_folds(read_folds(pairs, len(rows)), rows.clusters)


def split_rows(
    settings: Settings, rows: Rows, assigned: np.ndarray, folds: list[Fold]
) -> tuple[TuningData, Rows]:
    """The tuning rows with their folds, and the calibration rows."""
    tuning = np.flatnonzero(assigned != CALIBRATION)
    calibration = rows.take(np.flatnonzero(assigned == CALIBRATION))
    if calibration.weights is not None and not calibration.weights.any():
        raise ValueError(
            f"weights are zero in all {len(calibration):,} calibration rows; leave out the rows of no weight"
        )
    tuning_rows = rows.take(tuning)
    count = _effective_count(calibration.unit_count, tuning_rows.weights)
    return TuningData(settings, tuning_rows, folds, count), calibration


def calibration_count(settings: Settings, rows: Rows) -> int:
    """How many rows or clusters to set aside. It depends on their number alone, never on their values."""
    units, size, guarantee = rows.unit_count, settings.calibration_size, settings.guarantee
    most = units - _FEWEST_TUNING_UNITS
    if most < 1:
        raise ValueError(f"tune needs at least 3 rows or clusters, and in practice dozens; got {units}")
    if size is not None:
        if isinstance(size, Integral):
            count = check_count("calibration_size", size)
        else:
            count = math.ceil(check_probability("calibration_size", size) * units)
        if count > most:
            raise ValueError(
                f"calibration_size={size} leaves fewer than 2 of {units:,} rows or clusters to tune on"
            )
        return count

    share = _SHARE_IF_FITTED if rows.outputs is None else _SHARE_IF_FROZEN[settings.risk]
    count = min(math.ceil(share * units), most, units if settings.by else _MOST_CALIBRATION_ROWS)
    score = settings.candidates.score
    if isinstance(score, str) and score in SCORES:
        score = make_score(score)
    needed = fewest_rows(score, guarantee, settings.pooled)
    if count < needed <= min(_LARGEST_SHARE * units, most):
        return needed
    return count if guarantee.loss is not None else least_rounded_count(count, most, guarantee)


def least_rounded_count(count: int, most: int, guarantee: Guarantee) -> int:
    """The count, raised by up to a tenth and 100 rows, whose conformal rank is rounded up the least.

    Rounding up covers more than was asked for, which costs size.
    """
    nearby = range(count, min(count + min(count // 10, 100), most) + 1)
    return min(nearby, key=lambda n: conformal_rank(n, guarantee.confidence, guarantee.assurance) / (n + 1))


def _effective_count(count: int, weights: np.ndarray | None) -> int:
    """Kish's effective sample size of `count` rows whose weights are spread like these."""
    if weights is None or not weights.any():
        return count
    relative = weights / weights.max()
    return max(1, round(count * relative.mean() ** 2 / np.mean(relative**2)))
