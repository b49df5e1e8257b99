"""What a stream starts from, and the tracks that it makes of that."""

from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from bqcp.conformal.guarantee import Guarantee
from bqcp.conformal.interval_scores import Quantile, TwoTailed
from bqcp.conformal.labels import plain_list
from bqcp.conformal.nested import Score
from bqcp.storage.fingerprint import fingerprint
from bqcp.streaming.alarm import DriftAlarm
from bqcp.streaming.thresholds import AdaptiveThresholds, StreamKnobs, fewest_scores
from bqcp.streaming.track import Track


@dataclass(frozen=True, eq=False)
class EarlierScores:
    """The calibration rows' scores, or for a real target their signed residuals, oldest first."""

    values: np.ndarray = field(default_factory=lambda: np.empty(0))
    places: np.ndarray | None = None  # (n,) each one's track; None if that is not known
    is_held_out: bool = True  # whether they come from the very model that new rows get

    def of(self, place: int) -> np.ndarray:
        return self.values[:0] if self.places is None else self.values[self.places == place]


@dataclass(frozen=True, eq=False, kw_only=True)
class StreamSetup:
    task: str  # as a predictor has it, but "boxes" for several real targets
    score: Score
    guarantee: Guarantee
    classes: np.ndarray | None
    by: str | None  # None, "group" or "class"
    labels: list  # of the tracks that are known from the start; [None] if there is only one
    earlier: EarlierScores
    standardised: bool  # as `is_standardised` says
    chosen_knobs: StreamKnobs | None = None

    @cached_property
    def alpha(self) -> float:
        return self.guarantee.target

    @property
    def two_tailed(self) -> bool:
        return self.task == "regression"

    @property
    def fewest_scores(self) -> int:
        return fewest_scores(self.alpha, self.two_tailed)

    @property
    def knobs(self) -> StreamKnobs:
        return self.chosen_knobs or StreamKnobs.default(self.alpha, self.standardised)

    def blank_track(self, place: int) -> Track:
        thresholds = AdaptiveThresholds(self.knobs, self.alpha, self.two_tailed, self.standardised)
        alarm = DriftAlarm(place, self.guarantee.seed)
        return Track(place, self.alpha, self.guarantee.allow_empty, thresholds, alarm)

    def start_track(self, place: int) -> Track:
        """A track before its first row. With too few scores of its own, it starts from everyone's."""
        track, own = self.blank_track(place), self.earlier.of(place)
        scores = own if len(own) >= self.fewest_scores else self.earlier.values
        track.thresholds.warm_up(scores)
        if self.earlier.is_held_out:
            track.alarm.warm_up(own)
        return track

    def identity(self) -> dict[str, Any]:
        """What must be the same for a stored stream to go on. Stored files hold these keys."""
        names = ("confidence", "allow_empty", "support", "seed")
        classes = None if self.classes is None else plain_list(self.classes)
        return {
            "task": self.task,
            "score": self.score.name,
            **{name: getattr(self.guarantee, name) for name in names},
            "by": self.by,
            **asdict(self.knobs),
            "the hash of the labels": fingerprint(repr([classes, self.labels])),
            "the hash of the calibration": fingerprint(self.earlier.values),
        }


def check_streamable(guarantee: Guarantee, task: str, by: str | None) -> None:
    if guarantee.loss is not None:
        raise ValueError("a stream bounds the miss rate and no other loss; calibrate without a loss")
    if task == "multilabel" and by == "class":
        raise ValueError(
            "a stream cannot track each label of a multilabel task; calibrate without by='class'"
        )


def is_standardised(task: str, score: Score, has_quantiles: bool) -> bool:
    """Whether scores have a centre and a spread to follow. Residuals from two quantiles mix two units."""
    has_band = isinstance(score, Quantile) or (isinstance(score, TwoTailed) and has_quantiles)
    return task == "regression" and not has_band
