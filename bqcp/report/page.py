"""The report as one HTML page."""

import base64
import io
from html import escape
from typing import Any

from matplotlib.figure import Figure

from bqcp.report.plots import FIGURE, draw

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse } img { max-width: 100% }
th, td { text-align: left; padding: .2rem 1.2rem .2rem 0; border-bottom: 1px solid #ddd; vertical-align: top }
"""


def page(
    lines: dict[str, str], tables: dict[str, list[dict[str, Any]]], notes: list[str], pictures: dict[str, Any]
) -> str:
    image = io.BytesIO()
    draw(Figure(**FIGURE), pictures).savefig(image, format="png", dpi=110, metadata={"Software": None})
    parts = [
        '<!doctype html>\n<html lang="en"><meta charset="utf-8"><title>bqcp report</title>',
        f"<style>{_STYLE}</style>",
        "<h1>Prediction sets</h1><table>",
        *(f"<tr><th>{escape(name)}</th><td>{escape(text)}</td></tr>" for name, text in lines.items()),
        "</table>",
        *(f"<p>{escape(note)}</p>" for note in notes),
        '<p><img alt="Size and coverage against the threshold, the search, and some sets" '
        f'src="data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"></p>',
        *(f"<h2>{title}</h2>{_table(rows)}" for title, rows in tables.items() if rows),
        "<p>Sizes and coverage are those of the calibration rows. The guarantee is for new rows that are "
        "exchangeable with them, and promises nothing for one row or for sets of one size.</p></html>\n",
    ]
    return "\n".join(parts)


def _table(rows: list[dict[str, Any]]) -> str:
    def cell(value: Any) -> str:
        return f"{value:.4g}" if isinstance(value, float) else escape(str(value))

    head = "".join(f"<th>{escape(name.replace('_', ' '))}</th>" for name in rows[0])
    body = "".join(f"<tr>{''.join(f'<td>{cell(value)}</td>' for value in row.values())}</tr>" for row in rows)
    return f"<table><tr>{head}</tr>{body}</table>"
