"""The report's tables with their cells as text, for the terminal and for the page alike."""

import math
from collections.abc import Sequence
from typing import Any

TextTable = list[dict[str, str]]

_HEADINGS = {
    "size": "mean size",
    "from": "sizes from",
    "true_coverage_from": "true coverage from",
    "true_coverage_to": "true coverage to",
    "untuned_coverage": "untuned coverage",
}
_MOST_ENTRIES_PRINTED, _LONGEST_CELL = 6, 70


def as_text(value: object) -> str:
    """A number to four digits, a dict as its first few entries, and anything else as it is."""
    if isinstance(value, dict):
        shown = [f"{label}: {as_text(number)}" for label, number in value.items()][:_MOST_ENTRIES_PRINTED]
        return ", ".join(shown) + (f" and {len(value) - len(shown)} more" if len(value) > len(shown) else "")
    if not isinstance(value, float):
        return str(value)
    rounded = float(f"{value:.4g}")
    return f"{rounded:,.0f}" if 1e4 <= abs(rounded) < 1e12 else f"{value:.4g}"


def params_as_text(params: dict[str, Any]) -> str:
    return ", ".join(f"{name}={as_text(value)}" for name, value in params.items()) or "defaults"


def percent(share: float) -> str:
    return "unknown" if math.isnan(share) else f"{share:.1%}"


def printable(text: str) -> str:
    """The text with line breaks and a terminal's control characters written as escapes."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def coverage_table(rows: Sequence[dict[str, Any]]) -> TextTable:
    """One of the report's tables by slice, class, group or size."""
    table = []
    for row in rows:
        cells = {}
        for name, value in row.items():
            if name == "coverage_from":
                cells["95% range"] = f"{value:.0%} to {row['coverage_to']:.0%}"
            elif name != "coverage_to":
                text = f"{value:,}" if name == "rows" else percent(value) if "coverage" in name else None
                cells[_HEADINGS.get(name, name)] = text or as_text(value)
        table.append(cells)
    return table


def trial_table(trials: Sequence[dict[str, Any]], objective: str) -> TextTable:
    """The trials, numbered from 1 as in the plot. `objective` names what the search minimised."""
    has_failures = any(trial["error"] for trial in trials)
    return [
        {
            "trial": str(trial["number"] + 1),
            objective: "failed" if trial["error"] else as_text(trial["size"]),
            "knobs": params_as_text(trial["params"]),
        }
        | ({"error": trial["error"] or ""} if has_failures else {})
        for trial in trials
    ]


def aligned(table: TextTable) -> list[str]:
    """The lines of a table for a terminal, with its first column on the left and the others on the right."""
    rows = [list(table[0]), *([_shorten(printable(cell)) for cell in row.values()] for row in table)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows
    ]


def _shorten(text: str) -> str:
    return text if len(text) <= _LONGEST_CELL else text[: _LONGEST_CELL - 3] + "..."
