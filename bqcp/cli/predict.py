"""`bqcp predict`: the set of each new row, as CSV."""

from pathlib import Path

import click

import bqcp
from bqcp.cli import options
from bqcp.cli.output import write_csv
from bqcp.tables.reading import Reading


@click.command(short_help="Write the prediction set of each new row.")
@click.argument("folder", metavar="DIR", type=options.SAVED)
@click.argument("new", type=options.TABLE)
@click.option("--by", metavar="COL", help="The column of groups, if the predictor has groups.")
@click.option("--weights", metavar="COL", help="The column of weights, if the predictor has weights.")
@click.option("--keep", multiple=True, metavar="COL", help="Copy a column, such as an id. Repeatable.")
@click.option("--point", is_flag=True, help="Add the model's own prediction.")
@click.option(
    "--confidence",
    multiple=True,
    type=float,
    callback=options.probabilities,
    metavar="P",
    help="Another confidence than the predictor's. Repeatable.",
)
@click.option(
    "--p-value", multiple=True, metavar="COL", help="Test the values in this column; one for each target."
)
@click.option(
    "--quantile",
    multiple=True,
    type=float,
    callback=options.probabilities,
    metavar="P",
    help="Add the value that the target stays below with this probability. Repeatable.",
)
@click.option(
    "--cdf",
    multiple=True,
    type=float,
    metavar="VALUE",
    help="Add the probability that the target is at most this. Repeatable.",
)
@click.option("--probabilities", is_flag=True, help="Add the calibrated probability of each class.")
@options.reading_options
def predict(
    folder: Path,
    new: Path,
    by: str | None,
    weights: str | None,
    keep: tuple[str, ...],
    point: bool,
    confidence: list[float],
    p_value: tuple[str, ...],
    quantile: list[float],
    cdf: tuple[float, ...],
    probabilities: bool,
    reading: Reading,
) -> None:
    """Write the set of each row of the table NEW, by the predictor saved in DIR.

    The output is CSV with the columns row (from 0), size and set, and for regression lower and upper.
    A set is JSON: a list of labels, or of [low, high] pairs with null for an unbounded end.
    """
    from bqcp.cli.answers import NewRows, read_targets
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
    kept = {table.find(name): table.text(name) for name in keep}
    y = read_targets(table, p_value, predictor) if p_value else None
    del table

    rows = NewRows(predictor, X, groups, row_weights)
    answers = (rows.points() if point else {}) | rows.sets(confidence)
    answers |= {} if y is None else rows.p_values(y)
    answers |= rows.distribution(quantile, list(dict.fromkeys(cdf))) if quantile or cdf else {}
    answers |= rows.probabilities() if probabilities else {}
    header = ["row", *(f"input_{name}" if name in ("row", *answers) else name for name in kept), *answers]
    write_csv(header, zip(range(len(X)), *kept.values(), *answers.values(), strict=True))


def _check_flag(flag: str, column: str | None, what: str, *, needed: bool) -> None:
    if needed and column is None:
        raise ValueError(f"this predictor was calibrated with {what}; name their column with {flag}")
    if column is not None and not needed:
        raise ValueError(f"this predictor was calibrated without {what}; leave out {flag}")
