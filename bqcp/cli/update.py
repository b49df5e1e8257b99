"""`bqcp update`: give labels to the stream in a predictor's folder."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import bqcp
from bqcp.cli import options
from bqcp.cli.output import write_fields, write_json
from bqcp.tables.reading import Reading

if TYPE_CHECKING:
    import numpy as np

    from bqcp.predictors.parts import Parts
    from bqcp.streaming.status import StreamStatus
    from bqcp.tables.table import Table

_ADVICE = "correct it, or empty the cell to leave the row waiting"


@click.command(short_help="Give the true values of predicted rows, so that later sets adapt.")
@click.argument("folder", metavar="DIR", type=options.SAVED)
@click.argument("labelled", type=options.TABLE)
@options.target_options(required=False)
@options.time_option
@click.option("--by", metavar="COL", help="The column of groups, if the predictor has groups.")
@click.option("--rows", metavar="COL", help="Find the rows by the numbers that predict wrote.")
@options.json_option
@options.reading_options
def update(
    folder: Path,
    labelled: Path,
    target: tuple[str, ...],
    time: str | None,
    by: str | None,
    rows: str | None,
    as_json: bool,
    reading: Reading,
) -> None:
    """Judge the labels in the table LABELLED against the sets that were issued by the predictor in DIR.

    A row is recognised by its time, group and features. One that was never predicted gets its set first.
    Rows without a label go on waiting, and giving a label again changes nothing.
    """
    from bqcp.cli.ledger import TIME_NOTE, TimedRows, open_ledger, read_new_times, time_column
    from bqcp.cli.saved import read_group_column, read_rows

    predictor = bqcp.load(folder)
    parts = predictor.parts
    table, layout = read_rows(predictor, labelled, reading)
    y, has_label = _read_labels(table, list(target) or layout.targets, parts)
    if rows is not None:
        numbers = table.numbers(rows, required=True)
        if (numbers % 1).any():
            table.refuse(rows, numbers % 1 != 0, "is not a row's number")
        with open_ledger(predictor, folder) as ledger:
            counts = ledger.update_by_number(numbers[has_label].astype(int), y[has_label])
    else:
        if (time := time_column(predictor, folder, time)) is None:
            raise ValueError("name the column that puts the rows in time order with --time")
        has_features = all(name in table for name in layout.columns)
        has_features &= bool(layout.columns) or "prediction" in table or "lower" in table
        X = layout.features(table) if has_features else None
        times = read_new_times(predictor, table, time)
        timed = TimedRows(times, read_group_column(table, by or layout.by, parts), X)
        latest = predictor.notes.get(TIME_NOTE, {}).get("latest", -math.inf)
        with open_ledger(predictor, folder) as ledger:
            counts = ledger.update(timed, y, has_label, latest)
    status = ledger.stream.status
    if as_json:
        write_json(counts | asdict(status))
    else:
        write_fields(_fields(counts, status, parts.guarantee.confidence))


def _read_labels(table: "Table", names: list[str], parts: "Parts") -> "tuple[np.ndarray, np.ndarray]":
    """The labels, and (n,) whether each row has one."""
    import numpy as np

    from bqcp.cli.answers import in_order_of_targets
    from bqcp.conformal.tasks import MULTILABEL
    from bqcp.tables.labels import name_labels, positions
    from bqcp.tables.layout import respell

    if parts.task == MULTILABEL:
        raise ValueError("a multilabel predictor is updated from Python, by stream.update")
    if len(names) != max(len(parts.model.targets), 1):
        raise ValueError("name the column of true values with --target, and any others with --extra-target")
    if not parts.task.is_real:
        assert parts.classes is not None
        cells = table.text(names[0])
        labels = respell(cells, classes := parts.classes.tolist())
        if (unknown := (cells != "") & (positions(labels.tolist(), classes) < 0)).any():
            table.refuse(names[0], unknown, f"is none of the classes {name_labels(classes)}", _ADVICE)
        return labels, cells != ""
    names = in_order_of_targets(table, names, parts.model.targets)
    values = np.column_stack([table.numbers(name) for name in names])
    for name, column in zip(names, values.T, strict=True):
        if (outside := ~(parts.guarantee.support_of().contains(column) | np.isnan(column))).any():
            table.refuse(name, outside, "is outside the support", _ADVICE)
    return values if len(names) > 1 else values[:, 0], ~np.isnan(values).any(axis=1)


def _fields(counts: dict[str, int], status: "StreamStatus", confidence: float) -> dict[str, Any]:
    labels = f"{counts['new_labels']:,}"
    if counts["predicted_now"]:
        labels += f", of which {counts['predicted_now']:,} for rows that had not been predicted"
    fields: dict[str, Any] = {"new labels": labels}
    if counts["passed_over"]:
        fields["passed over"] = f"{counts['passed_over']:,}, which the predictor has had before"
    fields |= {"rows with labels": status.answered, "rows waiting": status.waiting}
    if status.answered:
        fields["coverage"] = (
            f"{status.coverage:.3f}, and certain to be within {status.bound:.3f} of {confidence:g}"
        )
        fields["mean size"] = status.size
    if status.by_group:
        fields["coverage by group"] = {label: line["coverage"] for label, line in status.by_group.items()}
    return fields | {"drift alarm": f"yes, since row {status.alarm_row}" if status.alarm else "no"}
