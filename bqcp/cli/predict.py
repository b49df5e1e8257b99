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
@options.time_option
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
    time: str | None,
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

    For rows in time, the sets come from the stream in DIR, and row counts over all that it has predicted.
    """
    from bqcp.cli.answers import NewRows, read_targets
    from bqcp.cli.ledger import TimedRows, open_ledger, read_new_times, time_column
    from bqcp.cli.saved import check_flag, read_group_column, read_rows

    predictor = bqcp.load(folder)
    parts = predictor.parts
    table, layout = read_rows(predictor, new, reading)
    groups, time = read_group_column(table, by or layout.by, parts), time_column(predictor, folder, time)
    if time is None:
        is_weighted = parts.calibration is not None and parts.calibration.weighted is not None
        check_flag("--weights", weights, "weights", needed=is_weighted)
    elif weights or confidence or p_value or quantile or cdf or probabilities:
        raise ValueError(
            "for rows in time there is one set a row, so leave out --weights, --confidence, --p-value, "
            "--quantile, --cdf and --probabilities"
        )
    X, times = layout.features(table), None if time is None else read_new_times(predictor, table, time)
    row_weights = None if weights is None else table.numbers(weights, required=True)
    kept = {table.find(name): table.text(name) for name in keep}
    y = read_targets(table, p_value, predictor) if p_value else None
    del table

    rows = NewRows(predictor, X, groups, row_weights)
    answers, numbers = rows.points() if point else {}, list(range(len(X)))
    if times is None:
        answers |= rows.sets(confidence)
    else:
        with open_ledger(predictor, folder) as ledger:
            numbers, lines = ledger.predict(TimedRows(times, groups, X))
        answers |= {name: [line[at] for line in lines] for at, name in enumerate(rows.set_names)}
    answers |= {} if y is None else rows.p_values(y)
    answers |= rows.distribution(quantile, list(dict.fromkeys(cdf))) if quantile or cdf else {}
    answers |= rows.probabilities() if probabilities else {}
    header = ["row", *(f"input_{name}" if name in ("row", *answers) else name for name in kept), *answers]
    write_csv(header, zip(numbers, *kept.values(), *answers.values(), strict=True))
