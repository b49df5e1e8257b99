"""A predictor's folder as the commands use it: locked while they work, and saved with its table's layout."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import numpy as np

from bqcp.predictors.base import ConformalPredictor
from bqcp.predictors.parts import Parts
from bqcp.storage import STREAM
from bqcp.storage.files import LOCK_FILE, lock_folder
from bqcp.tables.files import unnamed_columns
from bqcp.tables.layout import Layout, draw_columns, read_groups, target_outputs
from bqcp.tables.reading import Reading
from bqcp.tables.table import Table


@contextmanager
def output_folder(folder: Path) -> Iterator[None]:
    """Keep other commands out of a folder, refusing at once if one is there. A failure leaves no new one."""
    existed, created = folder.exists(), False
    try:
        with lock_folder(folder, wait_seconds=0):
            created = not existed
            if (folder / STREAM).exists():
                raise ValueError(
                    f"{folder} holds a stream, which needs its predictor as it is; choose another --out"
                )
            yield
    finally:
        if created and {path.name for path in folder.iterdir()} <= {LOCK_FILE}:
            (folder / LOCK_FILE).unlink(missing_ok=True)
            folder.rmdir()


def save_with_layout(predictor: ConformalPredictor, layout: Layout, folder: Path) -> None:
    predictor.notes = {**predictor.notes, "table": asdict(layout)}
    predictor.save(folder)


def read_rows(predictor: ConformalPredictor, path: Path, reading: Reading) -> tuple[Table, Layout]:
    """New rows for a saved predictor, and the layout by which to take its columns from them."""
    parts = predictor.parts
    if (
        "table" not in predictor.notes
        and parts.model.is_precomputed
        and (parts.model.targets or parts.model.name == "draws")
    ):
        table = Layout([], []).read(path, reading)  # which outputs there are, only the file can say
        targets = parts.model.targets
        columns = target_outputs(table, targets) if targets else draw_columns(table, table.names)
        return table, Layout(columns, ["number"] * len(columns))
    layout = _layout_of(predictor)
    return layout.read(path, reading), layout


def read_group_column(table: Table, column: str | None, parts: Parts) -> np.ndarray | None:
    """(n,) the groups of new rows, if the predictor has groups."""
    calibration = parts.calibration
    known = calibration.labels if calibration is not None and calibration.by == "group" else []
    check_flag("--by", column, "groups", needed=bool(known))
    return None if column is None else read_groups(table, column, known)


def check_flag(flag: str, column: str | None, what: str, *, needed: bool) -> None:
    if needed and column is None:
        raise ValueError(f"this predictor was calibrated with {what}; name their column with {flag}")
    if column is not None and not needed:
        raise ValueError(f"this predictor was calibrated without {what}; leave out {flag}")


def _layout_of(predictor: ConformalPredictor) -> Layout:
    """The layout that a command stored, or else the one that a predictor saved from Python implies."""
    parts = predictor.parts
    if "table" in predictor.notes:
        return Layout(**predictor.notes["table"])
    if parts.model.is_precomputed:
        classes = [] if parts.classes is None else parts.classes.tolist()
        return Layout(list(map(str, classes)), ["number"] * len(classes), classes or None)
    encoder = parts.model.innermost.encoder_
    kinds = list(encoder.kinds.values())
    if encoder.columns is not None:
        return Layout(encoder.columns, kinds, habits=encoder.habits)
    habits = encoder.habits.copy()
    habits["unnamed_columns"] = len(kinds)
    return Layout(unnamed_columns(len(kinds)), kinds, list(range(len(kinds))), habits=habits)
