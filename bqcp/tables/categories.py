"""The levels of a column of categories as they were seen in fitting, and their one-hot encoding."""

import warnings
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from scipy import special

from bqcp.tables.frames import read_labels
from bqcp.tables.spelling import fold, match_labels, quote, quote_all

MAX_LEVELS = 2_000  # remembered for each column
_FALSE_ALARMS = 0.05  # a bound on the chance of a warning about rows that are like the fitted ones


@dataclass(frozen=True)
class Categories:
    """One column's commonest levels. The fields are part of a saved model."""

    name: str
    levels: list[str]  # commonest first
    width: int  # how many of the levels have a one-hot column
    shares: np.ndarray  # of the rows in each of those levels, and then in all others if there were any
    unseen_share: float  # of new rows that are expected in none of the levels
    match_spellings: bool = True

    @classmethod
    def fit(cls, column: pd.Series, width: int) -> Self:
        """Learn the levels, for at most `width` one-hot columns. If there are more, lone ones are dropped."""
        codes, labels = read_labels(column)
        counts = np.bincount(codes)
        order, lowest_count = np.lexsort((labels, -counts)), 1
        if len(order) > width:
            order, lowest_count = order[counts[order] > 1][:MAX_LEVELS], 2
            width = min(width - 1, len(order))
        shown = counts[order[:width]]
        rest = len(codes) - shown.sum()
        shares = np.append(shown, [rest] if rest else []) / len(codes)
        # Good-Turing: the rows whose level would be unknown, had they been left out of the fit.
        unseen = len(codes) - counts[order][counts[order] > lowest_count].sum()
        unseen_share = float((unseen + 1) / (len(codes) + 1))
        return cls(str(column.name), labels[order].tolist(), len(shown), shares, unseen_share)

    def codes(self, column: pd.Series, *, warn: bool = False) -> np.ndarray:
        """(n,) positions in `levels`, or -1. With `warn`, unusually many unseen values get a warning."""
        codes, labels = read_labels(column)
        spelt = match_labels(labels, self.levels) if self.match_spellings else list(labels)
        positions = pd.Index(self.levels, dtype=object).get_indexer(pd.Index(spelt, dtype=object))
        if warn:
            self._warn_of_unseen(labels, spelt, positions, np.bincount(codes, minlength=len(labels)))
        return positions[codes]

    def one_hot(self, codes: np.ndarray) -> np.ndarray:
        """(n, k) centred indicators. A level without a column joins the rest, or else is the average row."""
        count = len(self.shares)
        slots = np.where((codes < 0) | (codes >= self.width), self.width, codes)
        table = np.vstack([np.eye(count) - self.shares, np.zeros(count)])
        return table[slots, : count if count > 2 else count - 1]  # two levels need one column

    def _warn_of_unseen(
        self, labels: np.ndarray, spelt: list, positions: np.ndarray, counts: np.ndarray
    ) -> None:
        # Another letter case is surely the same level. That 501 means 00501 is a guess, so it is reported.
        guessed = [
            label != level and fold(label) != fold(level) for label, level in zip(labels, spelt, strict=True)
        ]
        unseen = np.flatnonzero((positions < 0) | np.array(guessed, bool))
        found, rows = counts[unseen].sum(), counts.sum()
        tolerated = min(2 * self.unseen_share, (1 + self.unseen_share) / 2)  # the share is an estimate
        if not found or special.bdtrc(found - 1, rows, tolerated) > _FALSE_ALARMS:
            return
        effect = "The model knows nothing of them, so the sets of these rows may cover less than they should"
        if matched := [label for label in unseen if positions[label] >= 0]:
            effect = (
                f"Those that look like a known value are read as it: {quote(labels[matched[0]])} as "
                f"{quote(spelt[matched[0]])}"
            )
        warnings.warn(
            f"in {found / rows:.0%} of the rows, column {quote(self.name)} has values that were unseen in "
            f"fitting: {quote_all(labels[unseen].tolist(), 3)}. {effect}",
            stacklevel=1,
        )
