"""The pool of `bqcp label`: sheets to fill in, and labels as a person or a spreadsheet writes them."""

import codecs
import hashlib
import io
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal, InvalidOperation
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import bqcp
from bqcp.cli.output import unguard, write_csv
from bqcp.cli.saved import TIME_NOTE, NewTable
from bqcp.conformal.tasks import MULTILABEL
from bqcp.labelling.loop import ActiveCalibrator
from bqcp.labelling.pool import new_answers
from bqcp.labelling.store import Label
from bqcp.predictors.assembly import Predictor, assemble
from bqcp.predictors.base import KNOBS_NOTE
from bqcp.storage.files import is_free
from bqcp.storage.fingerprint import fingerprint
from bqcp.tables.layout import REGRESSION_OUTPUTS, Layout, unlabelled_outputs
from bqcp.tables.reading import Reading
from bqcp.tables.spelling import fold, quote, quote_all
from bqcp.tables.table import Table, read_table
from bqcp.tables.text import TextColumn

SKIP, QUIT = ":skip", ":quit"
_OWN = ("row", "label", "check")


def read_pool(
    path: Path, reading: Reading, saved: Path | None, others: Sequence[str], given: dict[str, Any]
) -> tuple[Predictor, Table, Layout]:
    """`others` are columns that hold no outputs, and `given` the flags that describe the predictor."""
    if saved is None:
        table = read_table(path, reading, [*others, *REGRESSION_OUTPUTS])
        model, task = given.pop("model", "precomputed"), given.pop("task", None)
        layout = unlabelled_outputs(table, set(map(table.find, others)), task, model == "logits")
        kind = bqcp.ConformalRegressor if layout.names is None else bqcp.ConformalClassifier
        return kind(model, **given), table, layout
    if fixed := sorted(given.keys() - {"confidence", "assurance"}):
        raise ValueError(f"--{fixed[0].replace('_', '-')} is settled by the --predictor; leave it out")
    file = NewTable(saved, path, reading)
    if file.parts.task == MULTILABEL:
        raise ValueError("bqcp label takes one label a row; use ActiveCalibrator for this predictor")
    # The loop certifies one threshold, which a stream would ignore, and it needs no groups.
    notes = {
        name: value for name, value in file.predictor.notes.items() if name not in (KNOBS_NOTE, TIME_NOTE)
    }
    parts = replace(file.parts, guarantee=replace(file.parts.guarantee, **given))
    return assemble(parts, notes), file.table, replace(file.layout, by=None)


class Sheets:
    """The loop over a pool, with the columns that a labeller sees. A label of None is a skip."""

    def __init__(
        self,
        predictor: Predictor,
        table: Table,
        layout: Layout,
        show: Sequence[str],
        drop: Sequence[str],
        proxy: str | None,
        **settings: Any,
    ) -> None:
        parts, X = predictor.current_parts(), layout.features(table)
        classes = layout.names if parts.classes is None else parts.classes.tolist()
        self.classes = {} if parts.task.is_real else {str(label): label for label in classes or ()}
        self.layout, self._names, self._job = layout, table.names, fingerprint(X)
        dropped = set(map(table.find, drop))
        kept = [name for name in table.names if name not in dropped]
        outputs = set(map(table.find, layout.columns or X)) if parts.model.is_precomputed else set()
        names = list(map(table.find, show)) or [name for name in kept if name not in outputs] or kept
        self.shown = {name: table.text(name) for name in names}
        if proxy is not None:
            cheap = table.text(proxy) if self.classes else table.numbers(proxy)
            settings["proxy"] = np.where(cheap == "", np.array(None), cheap) if self.classes else cheap
        self.loop = ActiveCalibrator(predictor, X, **settings)

    def render(self, rows: Sequence[int], labels: Mapping[int, Label | None]) -> bytes:
        """A sheet of these rows. It has a byte order mark, without which spreadsheets misread UTF-8."""
        answers = {row: SKIP if label is None else label for row, label in labels.items()}
        lines = (
            [row, answers.get(row), *(cells[row] for cells in self.shown.values()), self._check(row)]
            for row in rows
        )
        text = io.StringIO()
        write_csv(["row", "label", *map(_heading, self.shown), "check"], lines, text)
        return text.getvalue().encode("utf-8-sig")

    def read(self, path: Path) -> dict[int, Label | None]:
        """The answers that the loop does not have yet. One bad line refuses the file."""
        return self._new_answers(*self._open(path))

    def loss_if_replaced(self, path: Path, *, told: bool = False) -> str | None:
        """What writing over this file would lose, or None if it holds nothing that the loop lacks.

        Remarks beside stored answers count as a loss too, unless the file was just `told`.
        """
        if is_free(path):
            return None
        try:
            table, rows = self._open(path)
            unread = self._new_answers(table, rows)
        except ValueError as error:
            return f"it cannot be read as a sheet of this pool ({error})"
        if unread:
            return f"it holds {len(unread):,} labels that are not stored yet; add --tell {path}"
        if (rows < 0).any():
            return "it has lines that bqcp did not write"
        written = {fold(name) for name in (*_OWN, *map(_heading, self._names))}
        kept = ~np.isin(rows, list(self.loop.labels) if told else [])
        for name in table.names:
            if fold(unguard(name)) not in written and (table.text(name)[kept] != "").any():
                return f"it has a column {quote(name)} that bqcp did not write; answers go under 'label'"
        return None

    def _open(self, path: Path) -> tuple[Table, np.ndarray]:
        """The file, and for each line its row in the pool, or -1 if the loop never asked for it."""
        table = read_table(path, Reading(encoding=_encoding(path)), _OWN)
        asked = {self._check(row): row for row in (*self.loop.labels, *self.loop.pending.tolist())}
        return table, np.array([asked.get(cell.lower(), -1) for cell in table.text("check")], dtype=np.int64)

    def _new_answers(self, table: Table, rows: np.ndarray) -> dict[int, Label | None]:
        cells = table.text("label")
        filled = cells != ""
        if (strange := filled & (rows < 0)).any():
            table.refuse(
                "check", strange, "is not of a row that was asked for", "is this another pool's file?"
            )
        moved = filled & ~np.array(list(map(_spells, table.text("row"), rows.tolist())), dtype=bool)
        if moved.any():
            table.refuse(
                "row", moved, "does not belong with its check", "sort whole lines, not single columns"
            )
        return new_answers(
            rows[filled].tolist(), self._labels(table, np.flatnonzero(filled)), self.loop.labels
        )

    def means(self, text: str, command: str) -> bool:
        """The colon may be left out, unless a class has that name."""
        return fold(text) in (command, command[1:]) and fold(text) not in map(fold, self.classes)

    def parse(self, text: str) -> Label | None:
        """One typed label. Numbers have a decimal point."""
        if self.means(text, SKIP):
            return None
        if not self.classes:
            with suppress(ValueError):
                if math.isfinite(number := float(text)):
                    return number
            raise ValueError(f"{quote(text)} is not a number such as -1234.5")
        for spelling in (text, unguard(text)):
            if spelling in self.classes:
                return self.classes[spelling]
        alike = [name for name in self.classes if _likeness(name) == _likeness(unguard(text))]
        if len(alike) == 1:
            return self.classes[alike[0]]
        near = alike or get_close_matches(text, self.classes)
        hint = f"did you mean {quote_all(near)}?" if near else f"they are {quote_all(list(self.classes))}"
        raise ValueError(f"{quote(text)} is not one of the classes; {hint}")

    def _labels(self, table: Table, lines: np.ndarray) -> list:
        cells = table.text("label")
        if not self.classes:
            return _numbers(table, lines, np.array([self.means(cell, SKIP) for cell in cells], dtype=bool))
        parsed = {}
        for text in dict.fromkeys(cells[lines]):
            try:
                parsed[text] = self.parse(text)
            except ValueError as error:
                table.refuse("label", cells == text, "is not a class", str(error).rpartition("classes; ")[2])
        return [parsed[text] for text in cells[lines]]

    def _check(self, row: int) -> str:
        """Begins with a letter, so that no spreadsheet takes it for a number."""
        return "k" + hashlib.sha256(f"{self._job} {row}".encode()).hexdigest()[:11]


def _heading(name: str) -> str:
    return f"{name} (pool)" if fold(name) in _OWN else name


def _encoding(path: Path) -> str | None:
    """As spreadsheets save. A wrong guess is harmless: a label that it garbles matches no class."""
    data = path.read_bytes()
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    try:
        data.decode("utf-8")
    except UnicodeDecodeError:
        return "cp1252"
    return None


@lru_cache(maxsize=4096)
def _likeness(text: str) -> Decimal | str:
    """What a spreadsheet keeps of a cell: its number if it is one, or else its letters in any case."""
    with suppress(InvalidOperation):
        if (number := Decimal(re.sub(r",(?!\d{3}$)", ".", text))).is_finite():
            return number
    return fold(text)


def _spells(cell: str, row: int) -> bool:
    """Whether a cell is this whole number, perhaps with grouped thousands, decimals or an exponent."""
    digits = [re.sub(r"\D", "", text) for text in (cell, re.sub(r"[.,]0+$", "", cell))]
    return str(row) in digits or _likeness(cell) == row


def _numbers(table: Table, lines: np.ndarray, skipped: np.ndarray) -> list[float | None]:
    cells = np.where(skipped, "", table.text("label"))
    column = TextColumn(pa.array(cells.tolist(), pa.large_string()))
    plain = table.habits["separator"] in (",", None) and not any("," in cell for cell in cells)
    mark = column.mark or ("." if plain else None)
    if mark is None and (marked := column.marked()).any():
        advice = "add a 0 to the decimals, or remove the thousands mark"
        table.refuse("label", marked, "could hold a decimal mark or a thousands mark", advice)
    values = column.values(mark or ".")
    if (stray := (cells != "") & ~np.isfinite(values)).any():
        table.refuse("label", stray, "is not a finite number", f"correct it, clear it, or write {SKIP}")
    return [None if skipped[line] else float(values[line]) for line in lines]
