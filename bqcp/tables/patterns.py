"""Regular expressions for cells as people write them, in the syntax that both Python and Arrow accept."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

MISSING = r"|(?i:na|n/a|#n/a|<na>|[-+]?nan|nat|null|none|\\N|\?|-|\.)"
INTEGER = r"0|-?[1-9][0-9]{0,14}"  # written as Python would, and short enough to be exact as a float
THOUSANDS_MARKS = " '’\u00a0\u202f\u2009"  # besides the point or comma that is not the decimal mark


def other_mark(mark: str) -> str:
    return "," if mark == "." else "."


def number_pattern(mark: str) -> str:
    """A number with this decimal mark, perhaps with a sign, grouped thousands or an exponent."""
    grouped = rf"[1-9]\d{{0,2}}(?:[{other_mark(mark)}{THOUSANDS_MARKS}]\d{{3}})+"
    return rf"[-+−]?(?:(?:(?:\d+|{grouped})(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?|(?i:inf|infinity))"


NUMBER = f"(?:{number_pattern('.')}|{number_pattern(',')})"


def matches(text: pa.Array, pattern: str) -> np.ndarray:
    """(n,) which cells the pattern describes in full."""
    return pc.match_substring_regex(text, f"^(?:{pattern})$").to_numpy(zero_copy_only=False)
