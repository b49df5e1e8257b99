"""The report as one HTML page."""

import io
import warnings
from html import escape
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from bqcp.report.plots import FIGURE, draw
from bqcp.report.tables import TextTable

# What the page's words mean, and what each of its tables shows.

_TERMS = {
    "set": (
        "The values or classes that are predicted for a row. Its size is the width of an interval, the "
        "volume of a box, or the number of classes. Smaller is more useful."
    ),
    "coverage": "The share of rows whose set holds the true value.",
    "slice": (
        "A part of the rows whose coverage is watched. Slices are yours, or else they were found on the "
        "tuning rows. They may overlap."
    ),
    "tuning rows": "The rows that were used to fit the model and to choose the knobs.",
    "calibration rows": "The rows that were set aside from all of that, and that fix the threshold.",
    "score": "A measure of how far a value lies from what the model predicted.",
    "threshold": "A set holds every value whose score is at most this, so a higher one gives larger sets.",
    "knob": "A setting of the model or of the score that the search may change. Untuned sets use defaults.",
    "trial": "One setting of the knobs, tried on a part of the tuning rows. It is also called an evaluation.",
}
# These are listed only where the report uses the word.
_RARER_TERMS = {
    "true coverage": (
        "The share of all future rows that these sets will cover. It depends on which rows happened to "
        "calibrate, so it is given as a range."
    ),
    "loss": "What a set costs when it is wrong, as you defined it. Its mean is also called the risk.",
    "posterior": "The parameter values that a Bayesian model finds plausible. A draw is one of them.",
    "tail": "The share of simulated values that a trial's sets leave out. It stands for the threshold.",
    "solves": "Runs of your simulator, each for one row and one draw of its parameters.",
    "emulator": (
        "A cheap stand-in for the simulator, fitted to a few solves. A poor one makes sets larger, and never "
        "harms the guarantee."
    ),
    "fidelity": "How much of a full fit a trial was given.",
    "interval score": "The size of a set, plus a penalty if it misses. Lower is better.",
    "stream": "Predicts rows in time order, and corrects its threshold as their true values come in.",
}
CAPTIONS = {
    "By slice": (
        "The worst comes first. The range shows how far chance alone could move a figure from this many "
        "rows. A slice has no guarantee of its own: only by= (--by on the command line) gives one to a group."
    ),
    "By class": (
        "The share of a class's rows whose set holds that class, with the worst first. A class has the "
        'guarantee only with by="class".'
    ),
    "By group": "Each of these has a threshold of its own.",
    "By set size": "The guarantee says nothing about the sets of one size.",
    "Which knobs mattered": "Each knob's share in how much the size varied over the search.",
    "Trials": "A trial is judged on tuning rows, often only a part of them, so the lowest may be lucky.",
}


def glossary(text: str) -> dict[str, str]:
    """The terms for a report that holds this text."""
    return _TERMS | {term: meaning for term, meaning in _RARER_TERMS.items() if term in text}


_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse } svg { width: 100%; min-width: 40rem; height: auto; margin-top: 1rem }
th, td { text-align: left; padding: .2rem 1.2rem .2rem 0; border-bottom: 1px solid #ddd; vertical-align: top }
td { max-width: 46rem; overflow-wrap: break-word } li, .pairs td { overflow-wrap: anywhere }
h2 { margin: 2rem 0 .3rem } .wide { overflow-x: auto } .caption { color: #4a5568; margin: .4rem 0 }
.promise, .notes { padding: .8rem 1rem; border-left: 4px solid #2b6cb0; background: #ebf4ff }
.promise { font-size: 1.2rem } .notes { padding-left: 2rem; border-color: #dd6b20; background: #fffaf0 }
"""
_ROWS_SHOWN = 10
# With a fixed salt and no date, the same report gives the same page.
_SVG_SETTINGS: dict[Any, Any] = {"svg.fonttype": "none", "svg.hashsalt": "bqcp", "text.usetex": False}
_NO_METADATA = dict.fromkeys(["Creator", "Date", "Format", "Type"])
_EXCHANGEABLE = (
    "Sizes and coverage are those of the calibration rows. The guarantee is about new rows taken together, "
    "and says nothing about one row."
)
_IN_TIME = (
    "Sizes and coverage are those of a stream that was replayed on the latest rows, which no search saw."
)


def page(
    sentence: str,
    result: dict[str, str],
    method: dict[str, str],
    tables: dict[str, TextTable],
    notes: list[str],
    pictures: dict[str, Any],
    in_time: bool,
) -> str:
    """What the reader must know comes first, and how it was found comes last. Every text is escaped."""
    items = "".join(f"<li>{escape(note)}</li>" for note in notes)
    sections = {title: _section(title, rows) for title, rows in tables.items() if rows}
    search = [sections.pop(title, "") for title in ("Which knobs mattered", "Trials")]
    knobs = " ".join(row["knobs"] for row in tables["Trials"][:1])
    terms = glossary(" ".join([sentence, knobs, *result, *method, *method.values()]))
    parts = [
        '<!doctype html>\n<html lang="en"><meta charset="utf-8"><title>bqcp report</title>',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<style>{_STYLE}</style>",
        f'<h1>Prediction sets</h1><p class="promise">{escape(sentence)}</p>',
        _pairs(result),
        f'<p class="caption">{_IN_TIME if in_time else _EXCHANGEABLE} '
        '<a href="#terms">The terms are explained below.</a></p>',
        f'<h2>What deserves a look</h2><ul class="notes">{items}</ul>' if notes else "",
        *sections.values(),
        f"<h2>How the sets were made</h2>{_pairs(method)}",
        f'<div class="wide" role="img" aria-label="Size, coverage, trials and sets">{_svg(pictures)}</div>',
        *search,
        f'<h2 id="terms">Terms</h2>{_pairs(terms)}</html>\n',
    ]
    return "\n".join(filter(None, parts))


def _svg(pictures: dict[str, Any]) -> str:
    """The plots, with their text kept as text. The browser then finds a font for any script."""
    image = io.StringIO()
    with matplotlib.rc_context(_SVG_SETTINGS), warnings.catch_warnings():
        # matplotlib's own font is used only to measure the text.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        draw(Figure(**FIGURE), pictures).savefig(image, format="svg", metadata=_NO_METADATA)
    _, start, rest = image.getvalue().partition("<svg")  # a page has no place for the XML prologue
    return start + rest


def _pairs(lines: dict[str, str]) -> str:
    rows = (f"<tr><th>{escape(name)}</th><td>{escape(text)}</td></tr>" for name, text in lines.items())
    return f'<table class="pairs">{"".join(rows)}</table>'


def _section(title: str, rows: TextTable) -> str:
    """A table under its heading. The rows after the first few are folded away."""
    shown, folded = rows[:_ROWS_SHOWN], rows[_ROWS_SHOWN:]
    more = f"<details><summary>{len(folded):,} more</summary>{_table(folded)}</details>" if folded else ""
    return f'<h2>{title}</h2><p class="caption">{escape(CAPTIONS[title])}</p>{_table(shown)}{more}'


def _table(rows: TextTable) -> str:
    head = "".join(f"<th>{escape(name)}</th>" for name in rows[0])
    body = "".join(f"<tr>{''.join(f'<td>{escape(text)}</td>' for text in row.values())}</tr>" for row in rows)
    return f'<div class="wide"><table><tr>{head}</tr>{body}</table></div>'
