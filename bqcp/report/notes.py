"""Carry the warnings that were shown during a run into its report."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from bqcp.report.report import Report

_MOST_WARNINGS = 20  # a model may warn in other words at every fit


@contextmanager
def recorded_warnings() -> Iterator[list[str]]:
    """Yield a list that receives the text of each warning shown, in any thread. They are still shown.

    On exit the warning filters are as they were. That undoes the damage of `warnings.catch_warnings` in
    worker threads, where scikit-learn uses it: threads that overlap can leave every warning switched off.
    """
    texts: list[str] = []
    with warnings.catch_warnings():
        show = warnings.showwarning

        def record_and_show(message: Warning | str, *details: Any, **options: Any) -> None:
            texts.append(str(message))
            show(message, *details, **options)

        warnings.showwarning = record_and_show
        yield texts


def add_notes(report: Report, warned: Iterable[str]) -> None:
    """Add each different warning to the report's notes."""
    notes = dict.fromkeys(f"Warning: {' '.join(text.split())}" for text in warned)
    new = [note for note in notes if note not in report.notes]
    report.notes.extend(new[:_MOST_WARNINGS])
    if len(new) > _MOST_WARNINGS:
        report.notes.append(f"There were {len(new) - _MOST_WARNINGS:,} more warnings.")
