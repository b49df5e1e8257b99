"""The report as one HTML page."""

import io
import warnings
from html import escape
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from bqcp.report.plots import FIGURE, draw

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse } svg { width: 100%; height: auto; overflow: visible }
th, td { text-align: left; padding: .2rem 1.2rem .2rem 0; border-bottom: 1px solid #ddd; vertical-align: top }
"""
# With a fixed salt and no date, the same report gives the same page.
_SVG_SETTINGS: dict[Any, Any] = {"svg.fonttype": "none", "svg.hashsalt": "bqcp", "text.usetex": False}
_NO_METADATA = dict.fromkeys(["Creator", "Date", "Format", "Type"])
_EXCHANGEABLE = (
    "Sizes and coverage are those of the calibration rows. The guarantee is for new rows that are "
    "exchangeable with them, and says nothing about one row or about sets of one size."
)
_IN_TIME = (
    "Sizes and coverage are those of a stream that was replayed on the latest rows, which no search saw."
)


def page(
    lines: dict[str, str],
    tables: dict[str, list[dict[str, Any]]],
    notes: list[str],
    pictures: dict[str, Any],
    in_time: bool,
) -> str:
    parts = [
        '<!doctype html>\n<html lang="en"><meta charset="utf-8"><title>bqcp report</title>',
        f"<style>{_STYLE}</style>",
        "<h1>Prediction sets</h1><table>",
        *(f"<tr><th>{escape(name)}</th><td>{escape(text)}</td></tr>" for name, text in lines.items()),
        "</table>",
        *(f"<p>{escape(note)}</p>" for note in notes),
        f'<p role="img" aria-label="Size, coverage, trials and some sets">{_svg(pictures)}</p>',
        *(f"<h2>{title}</h2>{_table(rows)}" for title, rows in tables.items() if rows),
        f"<p>{_IN_TIME if in_time else _EXCHANGEABLE}</p></html>\n",
    ]
    return "\n".join(parts)


def _svg(pictures: dict[str, Any]) -> str:
    """The plots, with their text kept as text. The browser then finds a font for any script."""
    image = io.StringIO()
    with matplotlib.rc_context(_SVG_SETTINGS), warnings.catch_warnings():
        # matplotlib's own font is used only to measure the text.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        draw(Figure(**FIGURE), pictures).savefig(image, format="svg", metadata=_NO_METADATA)
    _, start, rest = image.getvalue().partition("<svg")  # a page has no place for the XML prologue
    return start + rest


def _table(rows: list[dict[str, Any]]) -> str:
    def cell(value: object) -> str:
        return f"{value:.4g}" if isinstance(value, float) else escape(str(value))

    head = "".join(f"<th>{escape(name.replace('_', ' '))}</th>" for name in rows[0])
    body = "".join(f"<tr>{''.join(f'<td>{cell(value)}</td>' for value in row.values())}</tr>" for row in rows)
    return f"<table><tr>{head}</tr>{body}</table>"
