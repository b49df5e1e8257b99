"""A stream, replayed on a block of labelled rows."""

from dataclasses import dataclass

import numpy as np

from bqcp.conformal.nested import Score
from bqcp.conformal.outputs import Outputs
from bqcp.conformal.sets import IntervalSets, Sets
from bqcp.conformal.targets import encode_targets
from bqcp.streaming.scoring import (
    EarlierScores,
    Schedule,
    StreamSetup,
    is_standardised,
    replay,
    stream_scores,
)
from bqcp.streaming.track import StreamKnobs
from bqcp.tables.labels import factorize, plain_list
from bqcp.tables.rows import Rows
from bqcp.tuning.in_time.schedule import ISSUED, LABELLED
from bqcp.tuning.settings import Settings


@dataclass(frozen=True)
class Backtest:
    """Of the n replayed rows."""

    sets: Sets
    outputs: Outputs
    targets: np.ndarray  # encoded
    places: np.ndarray  # (n,) each row's position among `labels`
    labels: list  # of the groups or classes; [None] if there are none
    missed: np.ndarray
    interval_score: float


def backtest(
    settings: Settings, rows: Rows, outputs: Outputs, first: int, score: Score, knobs: StreamKnobs
) -> Backtest:
    """Start a stream from the rows before position `first`, and replay it on the others."""
    assert rows.schedule is not None
    y, guarantee = encode_targets(rows.y, outputs), settings.guarantee
    places, labels = _places(settings, rows, outputs, y)
    earlier, later = slice(first), slice(first, None)
    setup = StreamSetup(
        task=settings.task.kind,
        score=score,
        guarantee=guarantee,
        classes=outputs.labels,
        by=settings.by,
        labels=labels,
        earlier=EarlierScores(
            stream_scores(score, outputs[earlier], y[earlier], guarantee.seed), places[earlier]
        ),
        standardised=is_standardised(settings.task.kind, score, outputs.lower is not None),
        chosen_knobs=knobs,
    )
    outputs, y, places = outputs[later], y[later], places[later]
    schedule = Schedule(rows.schedule[later, ISSUED], rows.schedule[later, LABELLED])
    sets = replay(setup, outputs, y, places, schedule)
    missed = guarantee.losses(sets, y)
    if isinstance(sets, IntervalSets):
        scores = _interval_scores(sets, y, score.best(outputs, guarantee.seed), guarantee.target)
    else:
        scores = sets.size + missed / guarantee.target
    return Backtest(sets, outputs, y, places, labels, missed > 0, float(scores.mean()))


def _places(settings: Settings, rows: Rows, outputs: Outputs, y: np.ndarray) -> tuple[np.ndarray, list]:
    if settings.by == "class":
        return y, plain_list(outputs.labels)
    return (np.zeros(len(y), dtype=np.intp), [None]) if rows.groups is None else factorize("by", rows.groups)


def _interval_scores(sets: IntervalSets, y: np.ndarray, best: np.ndarray, alpha: float) -> np.ndarray:
    """(n,) the width plus 2 / α times the distance to the target (Gneiting and Raftery, 2007).

    An empty set counts as its best point. An unbounded end counts as lying one range of the targets beyond
    them all, so that a few full sets are costly and still leave the score finite.
    """
    span = np.ptp(y) or 1.0
    ends = np.where(sets.empty[:, None], best[:, None], sets.hull())
    low, high = np.nan_to_num(ends, neginf=y.min() - span, posinf=y.max() + span).T
    return high - low + 2 / alpha * (np.maximum(low - y, 0) + np.maximum(y - high, 0))
