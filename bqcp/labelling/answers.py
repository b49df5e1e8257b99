"""A user's answers: checked, stored as plain values, and scored in the order of drawing."""

from collections.abc import Container, Mapping, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from bqcp.checks import to_numpy
from bqcp.conformal.outputs import Outputs, concatenate
from bqcp.conformal.targets import encode_targets
from bqcp.labelling.draws import RowDraws
from bqcp.labelling.pool import Pool
from bqcp.labelling.sample import LabelledSample
from bqcp.labelling.store import Label
from bqcp.tables.labels import plain


def check_rows(rows: ArrayLike, asked: Container[int]) -> list[int]:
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


def check_labels(labels: Any, count: int, pool: Pool) -> list[Label]:
    """A plain value for each of `count` rows: a float, a class, or a list of 0 and 1."""
    layout = pool.layout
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
        pool.guarantee.support_of(layout).check(encoded)
    except ValueError as error:
        raise ValueError(
            f"{error} (counting within this call). Nothing was stored; use skip for a row that has no label"
        ) from error
    if layout.probabilities is None or layout.multilabel:
        return encoded.astype(int if layout.multilabel else float).tolist()
    return cast(list[Label], [plain(label) for label in layout.labels[encoded]])


def new_answers(
    rows: list[int], labels: Sequence[Label | None], stored: Mapping[int, Label | None]
) -> dict[int, Label | None]:
    """The answers that are new, with None for a skip. An old one is final: the test may have used it."""
    new: dict[int, Label | None] = {}
    for row, label in zip(rows, labels, strict=True):
        earlier = stored[row] if row in stored else new.setdefault(row, label)
        if earlier != label:
            was = "was skipped" if earlier is None else f"has the label {earlier!r}"
            now = "be skipped" if label is None else f"take the label {label!r}"
            raise ValueError(f"row {row} {was}, so it cannot {now}: answers are final. Nothing was stored")
    return new


class AnswerScorer:
    """Scores the draws before the first unanswered one. Later answers wait, since late ones may be misses."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._rows = np.zeros(0, dtype=np.int64)
        self._scores = np.zeros(0)
        self._is_labelled = np.zeros(0, dtype=bool)
        self._kept: tuple[Outputs, np.ndarray] | None = None  # the labelled rows, for a user's loss

    def sample(self, draws: RowDraws, answers: dict[int, Label | None]) -> LabelledSample:
        """The sample that these draws and answers give. Both may only grow from call to call."""
        start = stop = len(self._rows)
        while stop < len(draws) and int(draws.row[stop]) in answers:
            stop += 1
        if stop > start:
            self._extend(draws.row[start:stop], [answers[row] for row in draws.row[start:stop].tolist()])
        loss = None if self._pool.guarantee.loss is None else self._losses
        return LabelledSample(draws[:stop], self._scores, loss)

    def _extend(self, rows: np.ndarray, labels: list[Label | None]) -> None:
        is_labelled = np.array([label is not None for label in labels])
        scores, pool = np.full(len(labels), np.nan), self._pool
        if is_labelled.any():
            outputs = pool.outputs(rows[is_labelled])
            targets = encode_targets([label for label in labels if label is not None], outputs)
            scores[is_labelled] = pool.scores(outputs, targets)
            if self._kept is not None:
                self._kept = concatenate([self._kept[0], outputs]), np.concatenate([self._kept[1], targets])
            elif pool.guarantee.loss is not None:
                self._kept = outputs, targets
        self._rows = np.append(self._rows, rows)
        self._scores = np.append(self._scores, scores)
        self._is_labelled = np.append(self._is_labelled, is_labelled)

    def _losses(self, count: int, thresholds: np.ndarray) -> np.ndarray:
        """(count, T) losses as shares of the bound, checked not to rise along the thresholds."""
        pool, is_labelled = self._pool, self._is_labelled[:count]
        losses = np.ones((count, len(thresholds)))
        if self._kept is not None and is_labelled.any():
            kept = int(is_labelled.sum())
            outputs, targets = self._kept[0][:kept], self._kept[1][:kept]
            for column, threshold in enumerate(thresholds.tolist()):
                losses[is_labelled, column] = pool.losses(pool.sets(outputs, threshold), targets)
        if (rising := (np.diff(losses, axis=1) > 1e-9).any(axis=1)).any():
            row = self._rows[rising.argmax()]
            raise ValueError(f"the loss must not rise as sets grow, but it does for row {row} of the pool")
        return losses
