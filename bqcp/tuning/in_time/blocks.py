"""Splits that follow time. Rows of one time stay together, and no fit sees a label that had not come yet."""

import math
from typing import NamedTuple

import numpy as np

from bqcp.streaming.track import fewest_scores
from bqcp.tables.rows import Rows
from bqcp.tuning.in_time.schedule import ISSUED, LABELLED
from bqcp.tuning.settings import Settings
from bqcp.tuning.split import calibration_count

_CALIBRATION_SHARE = 0.25
_FIRST_FIT_SHARE = 1 / 3  # of the tuning rows; the blocks divide the rest
_WARM_UP_SHARE = 1 / 3  # of the calibration rows, when the report replays a stream on them
_MOST_REPLAYED_ROWS = 20_000  # in a block, and again before it


class Block(NamedTuple):
    """Positions of rows, in time order: to fit on, to start a stream from, and to replay it on."""

    train: np.ndarray
    warm_up: np.ndarray
    replayed: np.ndarray


def split_in_time(settings: Settings, rows: Rows) -> tuple[np.ndarray, np.ndarray, list[Block]]:
    """The positions of the tuning rows and of the calibration rows, and the blocks of the tuning rows.

    The latest rows calibrate. A row whose label comes after they have begun belongs to neither part.
    """
    assert rows.schedule is not None and isinstance(settings.cv, int)
    order = np.argsort(rows.schedule[:, ISSUED], kind="stable")
    schedule, fewest = rows.schedule[order], _fewest(settings)
    count = max(math.ceil(_CALIBRATION_SHARE * len(rows)), 2 * fewest)
    count = count if settings.calibration_size is None else calibration_count(settings, rows)
    start = _start_of_step(schedule, max(len(rows) - count, 0))
    tuning = _known_at(schedule, start)
    blocks = _blocks(schedule[tuning], settings.cv, fewest, is_fitted=rows.outputs is None)
    if not blocks or len(rows) - start <= fewest:
        raise ValueError(
            f"{len(rows):,} rows at {schedule[-1, ISSUED] + 1:,} different times are too few to split in "
            f"time. At confidence {settings.guarantee.confidence:g}, that takes at least "
            f"{6 * (fewest + 1):,} rows at 8 or more times, of which {fewest + 1:,} or more calibrate. "
            "A delay takes more"
        )
    return order[tuning], order[start:], blocks


def calibration_block(settings: Settings, schedule: np.ndarray) -> Block:
    """The calibration rows as a block, for the report. The model has been fitted already."""
    first = max(math.ceil(_WARM_UP_SHARE * len(schedule)), _fewest(settings))
    first = max(first, len(schedule) - _MOST_REPLAYED_ROWS)
    start = _start_of_step(schedule, first)
    return Block(np.arange(0), _known_at(schedule, start), np.arange(start, len(schedule)))


def _blocks(schedule: np.ndarray, count: int, fewest: int, is_fitted: bool) -> list[Block]:
    """Each stretch of time is replayed once. The stretch before it starts the stream, as calibration will."""
    first = math.ceil(_FIRST_FIT_SHARE * len(schedule)) if is_fitted else 0
    stretches = min(count + 1, (len(schedule) - first) // (fewest + 1))
    cuts = np.linspace(first, len(schedule), stretches, endpoint=False).astype(int)
    edges = [*sorted({_start_of_step(schedule, cut) for cut in cuts}), len(schedule)]
    blocks = []
    for before, start, stop in zip(edges, edges[1:], edges[2:], strict=False):
        train, known = _known_at(schedule, before if is_fitted else 0), _known_at(schedule, start)
        warm_up = known[known >= before] if is_fitted else known
        if len(warm_up) >= fewest and (len(train) > 1 or not is_fitted):
            replayed = np.arange(start, min(stop, start + _MOST_REPLAYED_ROWS))
            blocks.append(Block(train, warm_up[-_MOST_REPLAYED_ROWS:], replayed))
    return blocks


def _fewest(settings: Settings) -> int:
    return fewest_scores(settings.guarantee.target, settings.task.is_real)


def _start_of_step(schedule: np.ndarray, position: int) -> int:
    """The first row that has the same time as the row at this position."""
    return int(np.searchsorted(schedule[:, ISSUED], schedule[position, ISSUED]))


def _known_at(schedule: np.ndarray, position: int) -> np.ndarray:
    """The rows whose labels are known when the row at this position is predicted."""
    return np.flatnonzero(schedule[:, LABELLED] <= schedule[position, ISSUED])
