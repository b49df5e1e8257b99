"""A column of text: what kind of values it holds, and the numbers that it spells."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bqcp.tables.dates import look_like_dates
from bqcp.tables.patterns import MISSING, THOUSANDS_MARKS, matches, number_pattern, other_mark

FEW_VALUES = 20  # a column with no more different whole numbers than this could hold codes or classes

_WITH_UNIT = r"[^\pL\d]{0,3}\d[\d.,\s]*[^\d]{0,8}"
_CLOCK = r"\+?\d+:\d\d:\d\d(?:\.\d+)?"
_DAYS = r"-?\d+ days?"


@dataclass(frozen=True, eq=False)
class TextColumn:
    """(n,) cells without outer spaces or nulls. Files and tables in memory are both typed by this class."""

    text: pa.Array

    def kind(self) -> str:
        """What most cells hold: "number", "date", "amount" (numbers with a unit), "category" or "empty"."""
        if self.are_numbers():
            return "category" if self.have_leading_zeros() or self._are_few_codes() else "number"
        if self._most(look_like_dates(self.text)):
            return "date"
        if self._most(matches(self.text, f"{_DAYS},? {_CLOCK}")):
            return "number"
        if self._are_amounts():
            return "amount"
        return "empty" if self.missing.all() and len(self.text.unique()) <= 1 else "category"

    @cached_property
    def missing(self) -> np.ndarray:
        """(n,) cells that are empty, or hold a usual mark for a missing number such as NA."""
        return matches(self.text, MISSING)

    @cached_property
    def valid(self) -> dict[str, np.ndarray]:
        """For each decimal mark, the (n,) cells that are numbers under it."""
        return {mark: matches(self.text, number_pattern(mark)) for mark in ".,"}

    @cached_property
    def numeric(self) -> np.ndarray:
        """(n,) cells that are numbers under either decimal mark."""
        return self.valid["."] | self.valid[","]

    @cached_property
    def mark(self) -> str | None:
        """The decimal mark under which more cells are numbers, unless a few would overrule many."""
        point, comma = (np.count_nonzero(self.valid[mark]) for mark in ".,")
        if point == comma:
            return None
        mark = "." if point > comma else ","
        return None if self.overruled_by(mark).sum() > abs(point - comma) else mark

    def overruled_by(self, mark: str) -> np.ndarray:
        """(n,) cells such as 1.250 that could be fractions, but are thousands under this decimal mark."""
        return self.valid["."] & self.valid[","] & matches(self.text, f".*[{other_mark(mark)}].*")

    def marked(self) -> np.ndarray:
        """(n,) numbers whose value depends on the decimal mark."""
        return matches(self.text, r".*[.,].*") & self.numeric

    def with_units(self) -> np.ndarray:
        """(n,) cells such as 12 kg or $5."""
        return matches(self.text, _WITH_UNIT) & ~self.numeric

    def are_numbers(self) -> bool:
        return self._most(self.numeric)

    def have_leading_zeros(self) -> bool:
        """Whether the numbers are codes such as 007: some start with a zero, and none has a fraction."""
        return matches(self.text, r"0\d+").sum() > 1 and bool(matches(self.text, r"\d+")[self.numeric].all())

    def values(self, mark: str) -> np.ndarray:
        """(n,) float64, NaN where a cell is not a number."""
        text = pc.if_else(self.valid[mark], self.text, None)
        if not matches(text.drop_null(), r"[-+\d.eE]*" if mark == "." else r"[-+\d]*").all():
            text = pc.replace_substring_regex(text, f"[{other_mark(mark)}{THOUSANDS_MARKS}]", "")
            text = pc.replace_substring(pc.replace_substring(text, ",", "."), "−", "-")
        return text.cast(pa.float64()).to_numpy(zero_copy_only=False, writable=True)

    def truth_values(self) -> np.ndarray | None:
        """(n,) ones, zeros and NaN if the column holds nothing but true and false; otherwise None."""
        true, false = matches(self.text, "(?i:true)"), matches(self.text, "(?i:false)")
        if not (true | false).any() or not (true | false | self.missing).all():
            return None
        return np.where(self.missing, np.nan, true)

    def seconds(self) -> np.ndarray | None:
        """(n,) seconds, NaN in other cells, if most are durations such as 1 days 02:30:00; otherwise None."""
        found = matches(self.text, f"{_DAYS}(?:,? {_CLOCK})?|{_CLOCK}")
        if not self._most(found):
            return None
        durations = pd.to_timedelta(pc.if_else(found, self.text, None).to_pandas(), errors="coerce")
        return durations.dt.total_seconds().to_numpy()

    def _most(self, found: np.ndarray) -> bool:
        """Whether these are at least half of the cells that hold a value."""
        return bool(found.any() and 2 * found.sum() >= np.count_nonzero(~self.missing))

    def _are_few_codes(self) -> bool:
        """Whether a few whole numbers stand beside words that are too frequent for typos: 1, 2, 3, 4+."""
        words = self.text.filter(~(self.numeric | self.missing))
        if len(words) <= len(words.unique()):
            return False
        numbers = self.text.filter(self.numeric).unique()
        return len(numbers) <= FEW_VALUES and bool(matches(numbers, r"-?\d+").all())

    def _are_amounts(self) -> bool:
        """Whether many different numbers share a unit. A few repeated names, such as 1.5Fin, do not."""
        found = self.with_units()
        if not self._most(found):
            return False
        cells = self.text.filter(found)
        units = pc.replace_substring_regex(cells, r"[-+−\d.,\s]", "").value_counts().field("counts")
        distinct, has_fraction = len(cells.unique()), matches(cells, r"\D*\d+[.,]\d+\D*").any()
        varied = distinct > FEW_VALUES or (has_fraction and 2 * distinct > len(cells))
        return bool(varied and 2 * pc.max(units).as_py() > len(cells))
