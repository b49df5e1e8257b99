"""Numbers as people write them, with either decimal mark and with grouped thousands."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_MISSING = r"|(?i:na|n/a|#n/a|<na>|[-+]?nan|nat|null|none|\\N|\?|-|\.)"
_GROUPING = r" '’\x{a0}\x{202f}\x{2009}"
_WITH_UNIT = r"[^\pL\d]{0,3}\d[\d.,\s]*[^\d]{0,8}"


def matches(text: pa.Array, pattern: str) -> np.ndarray:
    """(n,) which cells the pattern describes in full."""
    return pc.match_substring_regex(text, f"^(?:{pattern})$").to_numpy(zero_copy_only=False)


def _other(mark: str) -> str:
    return "," if mark == "." else "."


def _number(mark: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}(?:[{_other(mark)}{_GROUPING}]\d{{3}})+"
    return rf"[-+−]?(?:(?:(?:\d+|{grouped})(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?|(?i:inf|infinity))"


@dataclass(frozen=True, eq=False)
class Numerals:
    """Which cells of a column are numbers, under each decimal mark."""

    text: pa.Array

    @cached_property
    def missing(self) -> np.ndarray:
        return matches(self.text, _MISSING)

    @cached_property
    def valid(self) -> dict[str, np.ndarray]:
        return {mark: matches(self.text, _number(mark)) for mark in ".,"}

    @cached_property
    def mark(self) -> str | None:
        """The decimal mark under which more cells are numbers, unless a few would overrule many."""
        point, comma = (np.count_nonzero(self.valid[mark]) for mark in ".,")
        if point == comma:
            return None
        mark = "." if point > comma else ","
        overruled = self.valid["."] & self.valid[","] & matches(self.text, f".*[{_other(mark)}].*")
        return None if overruled.sum() > abs(point - comma) else mark

    def most(self, found: np.ndarray) -> bool:
        """Whether these are at least half of the cells that hold a value."""
        return bool(found.any() and 2 * found.sum() >= np.count_nonzero(~self.missing))

    def are_numbers(self) -> bool:
        return self.most(self.valid["."] | self.valid[","])

    def are_codes(self) -> bool:
        """Digits with leading zeros, such as 007, and no fractions."""
        numeric = self.valid["."] | self.valid[","]
        return matches(self.text, r"0\d+").sum() > 1 and bool(matches(self.text, r"\d+")[numeric].all())

    def with_units(self) -> np.ndarray:
        """(n,) cells such as 12 kg or $5, in a column of measurements written that way; else all false."""
        found = matches(self.text, _WITH_UNIT)
        measured = len(self.text.unique()) > 20 or matches(self.text, r"\D*\d+[.,]\d+\D*").any()
        return found & (self.most(found) and measured)

    def marked(self) -> np.ndarray:
        """(n,) numbers whose value depends on the decimal mark."""
        return matches(self.text, r".*[.,].*") & (self.valid["."] | self.valid[","])

    def values(self, mark: str) -> np.ndarray:
        """(n,) float64, NaN where a cell is not a number."""
        text = pc.if_else(self.valid[mark], self.text, None)
        if not matches(text.drop_null(), r"[-+\d.eE]*" if mark == "." else r"[-+\d]*").all():
            text = pc.replace_substring_regex(text, f"[{_other(mark)}{_GROUPING}]", "")
            text = pc.replace_substring(pc.replace_substring(text, ",", "."), "−", "-")
        return text.cast(pa.float64()).to_numpy(zero_copy_only=False, writable=True)
