"""Rows to label as a CSV file, and labels as a person or a spreadsheet writes them."""

import codecs
import hashlib
import io
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from difflib import get_close_matches
from pathlib import Path

import numpy as np
import pyarrow as pa

from bqcp.cli.label_pool import PoolRows
from bqcp.cli.output import unguard, write_csv
from bqcp.labelling.loop import ActiveCalibrator
from bqcp.labelling.pool import new_answers
from bqcp.labelling.store import Label
from bqcp.storage.files import is_free
from bqcp.storage.fingerprint import fingerprint
from bqcp.tables.reading import Reading
from bqcp.tables.spelling import fold, quote, quote_all
from bqcp.tables.table import Table, read_table
from bqcp.tables.text import TextColumn

SKIP, QUIT = ":skip", ":quit"
_OWN = ("row", "label", "check")


class Sheets:
    """The files of one pool. A label of None is a skip."""

    def __init__(self, rows: PoolRows) -> None:
        self.rows, self._job = rows, fingerprint(rows.X)
        self._exact = {str(label): label for label in rows.classes or ()}
        self._alike: dict[Decimal | str, list] = {}
        for text, label in self._exact.items():
            self._alike.setdefault(_likeness(text), []).append(label)

    def render(self, rows: Sequence[int], labels: Mapping[int, Label | None]) -> bytes:
        """A sheet of these rows. It has a byte order mark, without which spreadsheets misread UTF-8."""
        shown = self.rows.shown
        answers = {row: SKIP if label is None else label for row, label in labels.items()}
        lines = (
            [row, answers.get(row), *(cells[row] for cells in shown.values()), self._check(row)]
            for row in rows
        )
        text = io.StringIO()
        write_csv(["row", "label", *map(_heading, shown), "check"], lines, text)
        return text.getvalue().encode("utf-8-sig")

    def read(self, path: Path, loop: ActiveCalibrator) -> dict[int, Label | None]:
        """The answers that the loop does not have yet. One bad line refuses the file."""
        table, rows = self._open(path, loop)
        return self._new_answers(table, rows, loop)

    def loss_if_replaced(self, path: Path, loop: ActiveCalibrator, *, told: bool = False) -> str | None:
        """What writing over this file would lose, or None if it holds nothing that the loop lacks.

        Remarks beside stored answers count as a loss too, unless the file was just `told`.
        """
        if is_free(path):
            return None
        try:
            table, rows = self._open(path, loop)
            unread = self._new_answers(table, rows, loop)
        except ValueError as error:
            return f"it cannot be read as a sheet of this pool ({error})"
        if unread:
            return f"it holds {len(unread):,} labels that are not stored yet; add --tell {path}"
        if (rows < 0).any():
            return "it has lines that bqcp did not write"
        written = {fold(name) for name in (*_OWN, *map(_heading, self.rows.names))}
        kept = ~np.isin(rows, list(loop.labels) if told else [])
        for name in table.names:
            if fold(unguard(name)) not in written and (table.text(name)[kept] != "").any():
                return f"it has a column {quote(name)} that bqcp did not write; answers go under 'label'"
        return None

    def _open(self, path: Path, loop: ActiveCalibrator) -> tuple[Table, np.ndarray]:
        """The file, and for each line its row in the pool, or -1 if the loop never asked for it."""
        table = read_table(path, Reading(encoding=_encoding(path)), _OWN)
        asked = {self._check(row): row for row in (*loop.labels, *loop.pending.tolist())}
        return table, np.array([asked.get(cell.lower(), -1) for cell in table.text("check")], dtype=np.int64)

    def _new_answers(self, table: Table, rows: np.ndarray, loop: ActiveCalibrator) -> dict[int, Label | None]:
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
        return new_answers(rows[filled].tolist(), self._labels(table, np.flatnonzero(filled)), loop.labels)

    def means(self, text: str, command: str) -> bool:
        """The colon may be left out, unless a class has that name."""
        return fold(text) in (command, command[1:]) and _likeness(text) not in self._alike

    def parse(self, text: str) -> Label | None:
        """One typed label. Numbers have a decimal point."""
        if self.means(text, SKIP):
            return None
        if self.rows.classes is None:
            with suppress(ValueError):
                if math.isfinite(number := float(text)):
                    return number
            raise ValueError(f"{quote(text)} is not a number such as -1234.5")
        for spelling in (text, unguard(text)):
            if spelling in self._exact:
                return self._exact[spelling]
        alike = self._alike.get(_likeness(unguard(text)), [])
        if len(alike) == 1:
            return alike[0]
        near = list(map(str, alike)) or get_close_matches(text, self._exact)
        hint = f"did you mean {quote_all(near)}?" if near else f"they are {quote_all(list(self._exact))}"
        raise ValueError(f"{quote(text)} is not one of the classes; {hint}")

    def _labels(self, table: Table, lines: np.ndarray) -> list:
        cells = table.text("label")
        if self.rows.classes is None:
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
