"""A user's answers: checked, stored as plain values, and turned into evidence in the order of drawing."""

from typing import Any

import numpy as np

from bqcp.checks import to_numpy
from bqcp.conformal.labels import plain
from bqcp.conformal.outputs import Outputs, concatenate
from bqcp.conformal.targets import encode_targets
from bqcp.labelling.draws import Draws
from bqcp.labelling.evidence import Evidence
from bqcp.labelling.pool import Pool


def check_rows(rows: Any, asked: dict[int, int]) -> list[int]:
    """Positions in the pool, each of which was asked for."""
    values = np.atleast_1d(to_numpy(rows))
    if values.ndim != 1 or (len(values) and values.dtype.kind not in "iu"):
        raise TypeError(
            f"rows must be positions from ask, as whole numbers; got {values.dtype} of shape {values.shape}"
        )
    if strangers := [row for row in values.tolist() if row not in asked]:
        more = f" and {len(strangers) - 5:,} more" if len(strangers) > 5 else ""
        raise ValueError(
            f"the loop never asked for row {', '.join(map(str, strangers[:5]))}{more}; only rows that it "
            "chose itself can count, by their position in the pool. Nothing was stored"
        )
    return values.tolist()


def check_labels(labels: Any, count: int, layout: Outputs) -> list:
    """A plain value for each of `count` rows: a float, a class, or a list of 0 and 1."""
    if isinstance(labels, str) or not hasattr(labels, "__len__") or getattr(labels, "ndim", 1) == 0:
        labels = [labels.item() if hasattr(labels, "item") else labels]
    elif layout.multilabel and count == 1 and np.ndim(labels) == 1:
        labels = to_numpy(labels)[None]
    if len(labels) != count:
        raise ValueError(f"got {count:,} rows but {len(labels):,} labels")
    if count == 0:
        return []
    try:
        encoded = encode_targets(labels, layout[np.zeros(count, dtype=int)])
    except ValueError as error:
        raise ValueError(
            f"{error} (counting within this call). Nothing was stored; use skip for a row that has no label"
        ) from error
    if layout.probabilities is None or layout.multilabel:
        return encoded.astype(int if layout.multilabel else float).tolist()
    return [plain(label) for label in layout.labels[encoded]]


def unstored(rows: list[int], labels: list, stored: dict[int, Any]) -> dict[int, Any]:
    """The answers that are new, with None for a skip. An old one is final: its bet may be settled."""
    new: dict[int, Any] = {}
    for row, label in zip(rows, labels, strict=True):
        earlier = stored[row] if row in stored else new.setdefault(row, label)
        if earlier != label:
            was = "was skipped" if earlier is None else f"has the label {earlier!r}"
            now = "be skipped" if label is None else f"take the label {label!r}"
            raise ValueError(f"row {row} {was}, so it cannot {now}: answers are final. Nothing was stored")
    return new


class Settled:
    """The draws before the first one without an answer. Later answers wait, since late ones may be misses."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._draws = Draws.none()
        self._scores = np.zeros(0)
        self._labelled = np.zeros(0, dtype=bool)
        self._kept: tuple[Outputs, np.ndarray] | None = None  # of the labelled rows, for a user's loss

    def evidence(self, draws: Draws, answers: dict[int, Any]) -> Evidence:
        start = stop = len(self._draws)
        while stop < len(draws) and int(draws.row[stop]) in answers:
            stop += 1
        if stop > start:
            self._extend(draws[:stop], [answers[row] for row in draws.row[start:stop].tolist()])
        return Evidence(
            self._draws, self._scores, None if self._pool.guarantee.loss is None else self._losses
        )

    def _extend(self, draws: Draws, labels: list) -> None:
        labelled = np.array([label is not None for label in labels])
        scores, pool = np.full(len(labels), np.nan), self._pool
        if labelled.any():
            outputs = pool.outputs(draws.row[len(self._draws) :][labelled])
            targets = encode_targets([label for label in labels if label is not None], outputs)
            scores[labelled] = pool.score.scores(outputs, targets, pool.guarantee.seed)
            if self._kept is not None:
                self._kept = concatenate([self._kept[0], outputs]), np.concatenate([self._kept[1], targets])
            elif pool.guarantee.loss is not None:
                self._kept = outputs, targets
        self._draws = draws
        self._scores = np.append(self._scores, scores)
        self._labelled = np.append(self._labelled, labelled)

    def _losses(self, count: int, thresholds: np.ndarray) -> np.ndarray:
        """(count, T) losses as shares of the bound, checked not to rise along the thresholds."""
        guarantee, labelled = self._pool.guarantee, self._labelled[:count]
        losses = np.ones((count, len(thresholds)))
        if self._kept is not None and labelled.any():
            kept = int(labelled.sum())
            outputs, targets = self._kept[0][:kept], self._kept[1][:kept]
            for column, threshold in enumerate(thresholds.tolist()):
                sets = self._pool.sets(outputs, threshold)
                losses[labelled, column] = guarantee.losses(sets, targets) / guarantee.max_loss
        if (rising := (np.diff(losses, axis=1) > 1e-9).any(axis=1)).any():
            row = self._draws.row[rising.argmax()]
            raise ValueError(f"the loss must not rise as sets grow, but it does for row {row} of the pool")
        return losses
