"""Cheap labels, such as a language model's, as features that predict each row's true loss."""

import warnings
from collections.abc import Callable

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bqcp.checks import to_numpy
from bqcp.conformal.outputs import Outputs
from bqcp.conformal.targets import label_table
from bqcp.labelling.pool import Pool
from bqcp.labelling.store import LabelStore
from bqcp.storage.fingerprint import fingerprint
from bqcp.tables.containers import TableLike
from bqcp.tables.labels import plain
from bqcp.tables.spelling import match_labels

ProxyLike = ArrayLike | Callable[[TableLike], ArrayLike]


class ProxyLabels:
    """A cheap label for each row of a pool.

    A function is asked about a row once, when the row's block is drawn, and its answer is stored. So it
    cannot have seen the true label yet, even if it goes on learning from the labels as they arrive.
    """

    def __init__(self, proxy: ProxyLike, pool: Pool) -> None:
        self._pool, self._function = pool, proxy if callable(proxy) else None
        columns = (len(pool.layout.labels),) if pool.layout.multilabel else ()
        self._targets = np.full((pool.count, *columns), np.nan)  # encoded, or NaN if unusable or not known
        self._is_known = np.zeros(pool.count, dtype=bool)
        self._is_stored = np.zeros(pool.count, dtype=bool)
        self._restored, self._has_warned = 0, False
        if not callable(proxy):
            self._keep(np.arange(pool.count), proxy)

    def identity(self) -> str:
        """Given labels must stay the same, or they could be corrected on just the rows that were bought."""
        return "a function" if self._function is not None else fingerprint(self._targets)

    def restore(self, store: LabelStore) -> None:
        """Take up the function's answers that were stored since the last call."""
        for row, target in store.proxy_labels[self._restored :]:
            self._targets[row], self._is_known[row], self._is_stored[row] = target, True, True
        self._restored = len(store.proxy_labels)

    def record(self, rows: np.ndarray, store: LabelStore) -> None:
        """Ask the function about these rows, and store all of its answers that are new."""
        if self._function is not None:
            self._fetch(rows)
            new = np.flatnonzero(self._is_known & ~self._is_stored)
            store.add_proxy_labels(new, self._targets[new])

    def loss_features(self, rows: np.ndarray, threshold: float) -> np.ndarray:
        """(m, 3) the model's probability of a miss, and the cheap label's conformity score and loss."""
        pool, features = self._pool, np.full((len(rows), 2), np.nan)
        self._fetch(rows)
        usable = ~np.isnan(self._targets[rows]).reshape(len(rows), -1).any(axis=1)
        if usable.any():
            outputs = pool.outputs(rows)[usable]
            kind = float if outputs.probabilities is None else bool if outputs.multilabel else np.intp
            targets = self._targets[rows[usable]].astype(kind)
            scores = pool.scores(outputs, targets)
            is_miss = pool.guarantee.loss is None
            losses = scores > threshold if is_miss else pool.losses(pool.sets(outputs, threshold), targets)
            features[usable] = np.column_stack([scores, losses])
        return np.hstack([pool.loss_features(rows, threshold), features])

    def _fetch(self, rows: np.ndarray) -> None:
        new = np.unique(rows[~self._is_known[rows]])  # sorted, so the order does not show which row is bought
        if self._function is not None and len(new):
            self._keep(new, self._function(self._pool.rows(new)))

    def _keep(self, rows: np.ndarray, labels: ArrayLike) -> None:
        layout = self._pool.layout
        values = np.array(labels, dtype=object) if isinstance(labels, list | tuple) else to_numpy(labels)
        if values.ndim == 2 and values.shape[1] == 1 and not layout.multilabel:
            values = values[:, 0]
        if values.shape != (expected := (len(rows), *self._targets.shape[1:])):
            raise ValueError(
                f"proxy must give one label for each row, of shape {expected}; got {values.shape}"
            )
        targets = label_table(labels, layout.labels) if layout.multilabel else _encode(values, layout)
        if not layout.multilabel:
            self._report_unusable(values, np.isnan(targets))
        self._targets[rows], self._is_known[rows] = targets, True

    def _report_unusable(self, values: np.ndarray, unusable: np.ndarray) -> None:
        """A missing label is a proxy's right. Any other that cannot be used may be a mistake."""
        strange = values[unusable & ~pd.isna(values)]
        wanted = "finite numbers" if self._pool.layout.probabilities is None else "classes of the model"
        example = f", such as {plain(strange[0])!r}," if len(strange) else ""
        if unusable.all() and self._function is None:
            raise ValueError(f"none of the proxy's labels{example} are {wanted}")
        if len(strange) and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{len(strange):,} of {len(values):,} labels from the proxy{example} are not {wanted}, "
                "and count as missing",
                stacklevel=2,
            )


def _encode(values: np.ndarray, layout: Outputs) -> np.ndarray:
    """(m,) floats: the target, or the column of the class; NaN where a label is neither."""
    if layout.probabilities is None:
        numbers = pd.to_numeric(pd.Series(values), errors="coerce").to_numpy(float, na_value=np.nan)
        return np.where(np.isfinite(numbers), numbers, np.nan)
    columns = {plain(label): column for column, label in enumerate(layout.labels)}
    codes, distinct = pd.factorize(values)
    matched = [columns.get(label, np.nan) for label in match_labels(map(plain, distinct), columns)]
    return np.array([*matched, np.nan])[codes]  # the code of a missing value is -1
