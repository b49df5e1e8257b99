"""What a stream would have issued for rows whose labels are known, without its store and its alarm."""

from dataclasses import dataclass
from typing import cast

import numpy as np

from bqcp.conformal.label_scores import LabelScore
from bqcp.conformal.nested import Score
from bqcp.conformal.outputs import Outputs
from bqcp.conformal.sets import Sets
from bqcp.streaming.scoring import scoring_for, signed_scores
from bqcp.streaming.setup import StreamSetup
from bqcp.streaming.track import Ticket, Track


@dataclass(frozen=True)
class Schedule:
    """When n rows are predicted and when their labels come, in steps of time."""

    issued: np.ndarray  # (n,) rising
    labelled: np.ndarray  # (n,) the first step that is predicted with the row's label known


def stream_scores(score: Score, outputs: Outputs, y: np.ndarray, seed: int) -> np.ndarray:
    """(n,) what a stream ranks: the signed residuals of a real target, or else the scores."""
    if outputs.probabilities is None:
        return signed_scores(score.residual_map(outputs), y)
    return cast(LabelScore, score).scores(outputs, y, seed)


def replay(
    setup: StreamSetup, outputs: Outputs, y: np.ndarray, places: np.ndarray, schedule: Schedule
) -> Sets:
    """The sets of n rows with encoded targets y, each judged by the track at its (n,) `places`."""
    scores = stream_scores(setup.score, outputs, y, setup.guarantee.seed).tolist()
    by_class = setup.by == "class"
    used = range(len(setup.labels)) if by_class else np.unique(places).tolist()
    tracks: dict[int, Track] = {place: setup.start_track(place) for place in used}
    arrivals = np.argsort(schedule.labelled, kind="stable").tolist()
    labelled, owners = schedule.labelled.tolist(), places.tolist()
    tickets: list[Ticket] = []
    highs: list[list[float]] = []
    arrived = 0
    for step, place in zip(schedule.issued.tolist(), owners, strict=True):
        while labelled[row := arrivals[arrived]] <= step:
            ticket, score, arrived = tickets[row], scores[row], arrived + 1
            below, above = score < ticket.low, score > ticket.high
            tracks[owners[row]].judge(ticket, score, below, above, below or above)
        tickets.append(tracks[place].ticket())
        if by_class:
            highs.append([track.ticket().high for track in tracks.values()])
        for track in tracks.values() if by_class else [tracks[place]]:
            if by_class:
                track.waiting = len(tickets) - 1 - arrived
            track.issue(1)
    low, high = (np.array([getattr(ticket, end) for ticket in tickets])[:, None] for end in ("low", "high"))
    return scoring_for(setup).issue(outputs, low, np.array(highs) if by_class else high)[0]
