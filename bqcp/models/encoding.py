"""Turn a table of numbers, categories, dates and missing values into a matrix of bounded width."""

from typing import Any, Self

import numpy as np
import pandas as pd

from bqcp.models.columns import as_frame, find_kind, read_dates, read_labels, read_numbers

MAX_LEVELS = 2_000  # remembered for each category
MAX_ONE_HOT = 32  # columns for each category
ONE_HOT_BUDGET = 512  # columns shared by all categories, though each gets at least two
_FAR = 1e6  # standard deviations; squares of anything further out could overflow in float32 models


class TableEncoder:
    """Standardised numbers and dates, their missing-value indicators, then centred one-hot categories.

    Only a category's commonest levels get a column. The rest, and levels never seen, share one more; where
    there was no rest, an unseen level is encoded as the average row. Constant columns are left out.
    """

    columns: list[str] | None
    kinds: dict[str, str]

    def fit(self, X: Any) -> Self:
        frame = as_frame(X)
        if 0 in frame.shape:
            raise ValueError(f"X needs at least one row and one column, got shape {frame.shape}")
        _refuse_repeats(frame.columns)
        self.columns = list(frame.columns) if _has_names(X) else None
        found = {str(name): find_kind(column) for name, column in frame.items()}
        self.kinds = {name: kind for name, (kind, _) in found.items()}
        self._formats = {name: date_format for name, (_, date_format) in found.items() if date_format}
        self._fit_numbers(self._numbers(frame))
        names = self._named("category")
        width = int(np.clip(ONE_HOT_BUDGET // max(len(names), 1), 2, MAX_ONE_HOT))
        self._categories = [_fit_category(frame[name], width) for name in names]
        return self

    def dense(self, X: Any) -> np.ndarray:
        """(n, d) float64, all finite, with d at least 1."""
        frame = self._select(X)
        numbers = self._numbers(frame)
        with np.errstate(over="ignore"):
            standard = np.clip((numbers[:, self._varying] - self._centre) / self._spread, -_FAR, _FAR)
        blocks = [np.nan_to_num(standard, copy=False), np.isnan(numbers[:, self._gappy])]
        blocks += [_one_hot(_codes(frame, category), category) for category in self._categories]
        matrix = np.hstack(blocks, dtype=float)
        return np.ascontiguousarray(matrix) if matrix.shape[1] else np.zeros((len(frame), 1))

    def wide_codes(self, X: Any) -> np.ndarray:
        """(n, c) level numbers of the categories too wide for one-hot columns; -1 if rare or unseen."""
        frame = self._select(X)
        wide = [category for category in self._categories if len(category["levels"]) > category["width"]]
        return np.array([_codes(frame, category) for category in wide], int).reshape(len(wide), len(frame)).T

    def to_state(self) -> dict:
        return {name.lstrip("_"): value for name, value in vars(self).items()} | {
            "kinds": [list(pair) for pair in self.kinds.items()],
            "formats": [list(pair) for pair in self._formats.items()],
        }

    @classmethod
    def from_state(cls, state: dict) -> Self:
        self = cls()
        self.columns, self.kinds = state["columns"], dict(state["kinds"])
        self._formats, self._categories = dict(state["formats"]), state["categories"]
        self._varying, self._gappy = state["varying"], state["gappy"]
        self._centre, self._spread = state["centre"], state["spread"]
        return self

    def _named(self, kind: str) -> list[str]:
        return [name for name, found in self.kinds.items() if found == kind]

    def _select(self, X: Any) -> pd.DataFrame:
        """Columns by name where both tables have names, otherwise by position."""
        frame = as_frame(X)
        if self.columns is None or not _has_names(X):
            if frame.shape[1] != len(self.kinds):
                raise ValueError(f"X has {frame.shape[1]} columns; the model was fitted on {len(self.kinds)}")
            return frame.set_axis(list(self.kinds), axis=1)
        if absent := [name for name in self.columns if name not in frame.columns]:
            raise ValueError(f"X lacks columns that the model was fitted on: {str(absent[:10])[1:-1]}")
        _refuse_repeats(frame.columns[frame.columns.isin(self.columns)])
        return frame

    def _numbers(self, frame: pd.DataFrame) -> np.ndarray:
        dates = [_calendar(read_dates(frame[name], form)) for name, form in self._formats.items()]
        return np.hstack([read_numbers(frame[self._named("number")]), *dates])

    def _fit_numbers(self, numbers: np.ndarray) -> None:
        missing = np.isnan(numbers)
        self._gappy = np.flatnonzero(missing.any(axis=0) & ~missing.all(axis=0))
        self._varying = np.flatnonzero(np.fmax.reduce(numbers) > np.fmin.reduce(numbers))
        unit = np.fmax.reduce(np.abs(numbers))[self._varying]  # keeps squares finite, and above zero
        scaled = numbers[:, self._varying] / unit
        self._centre, self._spread = np.nanmean(scaled, axis=0) * unit, np.nanstd(scaled, axis=0) * unit


def typed_table(X: Any) -> Any:
    """A whole table with its cells checked and its categories marked, to be called before it is split.

    Errors then name rows of the table that the user knows, and every part agrees on each column's kind.
    """
    encoder = TableEncoder().fit(X)
    if set(encoder.kinds.values()) == {"number"}:
        return X
    frame = as_frame(X).astype(dict.fromkeys(encoder._named("category"), "category"))
    return frame if encoder.columns else frame.set_axis(range(frame.shape[1]), axis=1)


def _has_names(X: Any) -> bool:
    return isinstance(X, dict) or (isinstance(X, pd.DataFrame) and list(X.columns) != list(range(X.shape[1])))


def _refuse_repeats(names: pd.Index) -> None:
    if names.has_duplicates:
        raise ValueError(f"X has more than one column named {names[names.duplicated()][0]!r}")


def _calendar(dates: np.ndarray) -> np.ndarray:
    """(n,) dates -> (n, 6): the time, the weekday, and the phases of the year and of the day."""
    seconds = (dates - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    days = seconds / 86_400
    year, day = 2 * np.pi * days / 365.2425, 2 * np.pi * (seconds % 86_400 / 86_400)
    weekday = (np.floor(days) + 3) % 7
    hour = np.round([np.sin(day), np.cos(day)], 12)  # or standardising would blow up the error in sin(π)
    return np.column_stack([days, weekday, np.sin(year), np.cos(year), *hour])


def _fit_category(column: pd.Series, width: int) -> dict:
    codes, labels = read_labels(column)
    counts = np.bincount(codes)
    order = np.lexsort((labels.to_numpy(), -counts))
    if len(order) > width:
        order = order[counts[order] > 1][:MAX_LEVELS]
        width = min(width - 1, len(order))
    shown = counts[order[:width]]
    rest = len(codes) - shown.sum()
    return {
        "name": column.name,
        "levels": labels.iloc[order].tolist(),
        "width": len(shown),
        "shares": np.append(shown, [rest] if rest else []) / len(codes),
    }


def _codes(frame: pd.DataFrame, category: dict) -> np.ndarray:
    codes, labels = read_labels(frame[category["name"]])
    return pd.Index(category["levels"], dtype=object).get_indexer(labels)[codes]


def _one_hot(codes: np.ndarray, category: dict) -> np.ndarray:
    shares, width = category["shares"], category["width"]
    slots = np.where((codes < 0) | (codes >= width), width, codes)
    table = np.vstack([np.eye(len(shares)) - shares, np.zeros(len(shares))])
    return table[slots, : len(shares) if len(shares) > 2 else len(shares) - 1]  # two levels need one column
