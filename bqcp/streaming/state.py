"""Issuing sets and judging labels. Each call checks all that can fail before it changes a track."""

import warnings
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from bqcp.conformal.labels import factorize, matching_positions, name_labels
from bqcp.conformal.outputs import Outputs
from bqcp.conformal.sets import Sets
from bqcp.limits import check_limit
from bqcp.streaming.scoring import scoring_for
from bqcp.streaming.setup import StreamSetup
from bqcp.streaming.status import StreamStatus, figures_of
from bqcp.streaming.store import StreamStore
from bqcp.streaming.track import Ticket
from bqcp.tables.containers import TableLike
from bqcp.tables.spelling import closest_label

_FIELDS = len(Ticket._fields)
_LOW, _HIGH = Ticket._fields.index("low"), Ticket._fields.index("high")
_FLOAT = np.dtype("<f8")


def stored_labels(targets: np.ndarray) -> list[bytes]:
    """Encoded targets, as a store keeps them."""
    return [target.tobytes() for target in targets.astype(_FLOAT)]


class StreamState:
    """A waiting row is stored as its set's size, its tickets, and the record that its scoring made.

    A row has one ticket, from its group's track. If each class has a track, it has one from each of them,
    since only its label will tell which of them it belongs to.
    """

    def __init__(
        self, outputs: Callable[[TableLike], Outputs], setup: StreamSetup, store: StreamStore
    ) -> None:
        self.outputs, self.setup, self.store, self.scoring = outputs, setup, store, scoring_for(setup)
        self._tickets = len(setup.labels) if setup.by == "class" else 1

    def issue(self, outputs: Outputs, groups: ArrayLike | None) -> Sets:
        """The sets of new rows, with their numbers as `rows`."""
        count = len(outputs)
        with self.store.transaction():
            head = self.store.head
            codes, places, new_groups = self._places(groups, count)
            tracks = [self.store.track(place) for place in places]
            table = np.array([track.ticket() for track in tracks], dtype=float).reshape(-1, _FIELDS)
            tickets = table[None].repeat(count, axis=0) if codes is None else table[codes, None]
            sets, records = self.scoring.issue(outputs, tickets[:, :, _LOW], tickets[:, :, _HIGH])
            parts = [sets.size[:, None], tickets.reshape(count, self._tickets * _FIELDS), records]
            stored = np.concatenate(parts, axis=1, dtype=_FLOAT)

            rows = range(head.issued, head.issued + count)
            self.store.add(rows, [record.tobytes() for record in stored])
            counts = [count] * len(tracks) if codes is None else np.bincount(codes).tolist()
            for track, added in zip(tracks, counts, strict=True):
                if self.setup.by == "class":  # A row waits in every track, and its label reaches only one.
                    track.waiting = head.issued - head.history.count
                track.issue(added)
            head.issued += count
            head.new_groups += new_groups
        sets.rows = np.arange(rows.start, rows.stop)
        return sets

    def answer(self, targets: np.ndarray, rows: list[int]) -> int:
        """Judge encoded targets, the oldest row first, and return how many were new.

        A row that has a label keeps it.
        """
        labels = stored_labels(targets)
        with self.store.transaction():
            if rows and not 0 <= min(rows) <= max(rows) < self.store.head.issued:
                unknown = [row for row in rows if not 0 <= row < self.store.head.issued]
                raise ValueError(
                    f"no set was issued for row {name_labels(unknown)}; this stream has issued "
                    f"{self.store.head.issued:,}, numbered from 0"
                )
            records = self.store.records(rows)
            first = {row: at for at, row in reversed(list(enumerate(rows))) if records[at] is not None}
            new_rows = sorted(first)
            new = [first[row] for row in new_rows]
            if len(new) < len(rows):
                self._warn_of_other_labels(rows, labels, {row: labels[at] for row, at in first.items()})
            judged = self._judge([records[at] or b"" for at in new], targets[new])

            history = self.store.head.history
            for row, (size, ticket, score, below, above, missed) in zip(new_rows, judged, strict=True):
                track = self.store.track(int(ticket[0]))
                track.judge(Ticket(*ticket), score, below, above, missed)
                track.alarm.add(score, row)
                history.add(missed, size)
                if history.alarm_at is None and track.alarm.row is not None:
                    history.alarm_at = history.count
            self.store.close(new_rows, [labels[at] for at in new])
        return len(new)

    def status(self) -> StreamStatus:
        with self.store.transaction(write=False):
            head, tracks = self.store.head, [track for track in self.store.tracks() if track.answered]
            labels = self.setup.labels + head.new_groups
            by_group = {labels[track.place]: figures_of([track]) for track in tracks if self.setup.by}
            return StreamStatus(
                **figures_of(tracks),
                size=head.history.mean_size(),
                waiting=head.issued - head.history.count,
                by_group=by_group,
            )

    def _places(self, groups: ArrayLike | None, count: int) -> tuple[np.ndarray | None, list[int], list]:
        """Each row's position among the tracks that these rows use, their places, and the new groups."""
        if (groups is None) == (self.setup.by == "group"):
            raise ValueError(
                "calibration was by group, so pass by= with each row's group"
                if groups is None
                else "by= was given, but calibration was not by group"
            )
        if groups is None:
            return None, list(range(self._tickets)), []
        codes, labels = factorize("by", groups, count)
        known = self.setup.labels + self.store.head.new_groups
        places = matching_positions(labels, known)
        new = [label for label, place in zip(labels, places, strict=True) if place < 0]
        if new:
            check_limit("groups", len(known) + len(new))
            places[places < 0] = np.arange(len(known), len(known) + len(new))
            close = closest_label(new[0], known)
            hint = "" if close is None else f"; is {new[0]!r} a misspelling of {close!r}?"
            warnings.warn(
                f"the group {name_labels(new)} is new, so it starts from the scores of all groups{hint}",
                stacklevel=4,
            )
        return codes, places.tolist(), new

    def _judge(self, records: list[bytes], targets: np.ndarray) -> list[tuple]:
        """For each row: its set's size, its ticket, and its verdicts. Records of one length go together."""
        by_length: dict[int, list[int]] = {}
        for at, record in enumerate(records):
            by_length.setdefault(len(record), []).append(at)
        judged: list[tuple] = [()] * len(records)
        for members in by_length.values():
            stored = np.frombuffer(b"".join([records[at] for at in members]), _FLOAT).reshape(
                len(members), -1
            )
            y, end = targets[members], 1 + self._tickets * _FIELDS
            tickets = stored[:, 1:end]
            if self.setup.by == "class":
                tickets = tickets.reshape(len(y), -1, _FIELDS)[np.arange(len(y)), y]
            verdicts = self.scoring.judge(stored[:, end:], y, tickets[:, _HIGH])
            columns = [column.tolist() for column in (stored[:, 0], tickets, *verdicts)]
            for at, line in zip(members, zip(*columns, strict=True), strict=True):
                judged[at] = line
        return judged

    def _warn_of_other_labels(self, rows: list[int], labels: list[bytes], new: dict[int, bytes]) -> None:
        known = [new.get(row, label) for row, label in zip(rows, self.store.labels(rows), strict=True)]
        other = [
            row for row, *pair in zip(rows, labels, known, strict=True) if pair[1] not in (None, pair[0])
        ]
        if other:
            warnings.warn(f"row {name_labels(other)} already has another label, which stands", stacklevel=4)
