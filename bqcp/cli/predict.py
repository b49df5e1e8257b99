"""`bqcp predict`: the set of each new row, as CSV."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

import bqcp
from bqcp.cli import options
from bqcp.cli.output import finite, write_csv


@click.command(short_help="Write the prediction set of each new row.")
@click.argument("folder", metavar="DIR", type=options.SAVED)
@click.argument("new", type=options.TABLE)
@options.reading_options
def predict(folder: Path, new: Path, reading: options.Reading) -> None:
    """Write the set of each row of the table NEW, by the predictor saved in DIR.

    The output is CSV with the columns row (from 0), size and set, and for regression lower and upper.
    A set is JSON: a list of labels, or of [low, high] pairs with null for an unbounded end.
    """
    from bqcp.cli.layout import read_rows

    predictor = bqcp.load(folder)
    table, layout = read_rows(predictor, new, reading)
    X, by = layout.features(table), layout.groups(table, predictor)
    del table
    regression = predictor._task == "regression"
    lines = _lines(predictor.predict_set(X, by=by), regression) if len(X) else ()
    write_csv(["row", "size", "set", *["lower", "upper"] * regression], lines)


def _lines(sets: Any, regression: bool) -> Iterator[list]:
    sizes = sets.size.tolist()
    hull = sets.hull() if regression else None
    for row, members in enumerate(sets):
        ends = [] if hull is None else hull[row].tolist()
        yield [row, sizes[row], json.dumps(finite(members), ensure_ascii=False), *ends]
