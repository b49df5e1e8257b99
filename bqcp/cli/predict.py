"""`bqcp predict`: the set of each new row, as CSV."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

import bqcp
from bqcp.cli import options
from bqcp.cli.output import finite, write_csv
from bqcp.tables.reading import Reading

if TYPE_CHECKING:
    from bqcp.conformal.sets import Sets


@click.command(short_help="Write the prediction set of each new row.")
@click.argument("folder", metavar="DIR", type=options.SAVED)
@click.argument("new", type=options.TABLE)
@click.option("--by", metavar="COL", help="The column of groups, if the predictor has groups.")
@click.option("--weights", metavar="COL", help="The column of weights, if the predictor has weights.")
@options.reading_options
def predict(folder: Path, new: Path, by: str | None, weights: str | None, reading: Reading) -> None:
    """Write the set of each row of the table NEW, by the predictor saved in DIR.

    The output is CSV with the columns row (from 0), size and set, and for regression lower and upper.
    A set is JSON: a list of labels, or of [low, high] pairs with null for an unbounded end.
    """
    from bqcp.cli.saved import read_rows
    from bqcp.predictors.base import parts_of
    from bqcp.tables.layout import read_groups

    predictor = bqcp.load(folder)
    parts = parts_of(predictor)
    table, layout = read_rows(predictor, new, reading)
    calibration, by = parts.calibration, by or layout.by
    known_groups = calibration.labels if calibration is not None and calibration.by == "group" else []
    _check_flag("--by", by, "groups", needed=bool(known_groups))
    _check_flag(
        "--weights", weights, "weights", needed=calibration is not None and calibration.weighted is not None
    )
    X = layout.features(table)
    groups = None if by is None else read_groups(table, by, known_groups)
    row_weights = None if weights is None else table.numbers(weights, required=True)
    del table
    regression = parts.task == "regression"
    lines = _lines(predictor.predict_set(X, by=groups, weights=row_weights)) if len(X) else ()
    write_csv(["row", "size", "set", *["lower", "upper"] * regression], lines)


def _check_flag(flag: str, column: str | None, what: str, *, needed: bool) -> None:
    if needed and column is None:
        raise ValueError(f"this predictor was calibrated with {what}; name their column with {flag}")
    if column is not None and not needed:
        raise ValueError(f"this predictor was calibrated without {what}; leave out {flag}")


def _lines(sets: "Sets") -> Iterator[list]:
    from bqcp.conformal.sets import IntervalSets

    sizes = sets.size.tolist()
    hull = sets.hull() if isinstance(sets, IntervalSets) else None
    for row, members in enumerate(sets):
        ends = [] if hull is None else hull[row].tolist()
        yield [row, sizes[row], json.dumps(finite(members), ensure_ascii=False), *ends]
