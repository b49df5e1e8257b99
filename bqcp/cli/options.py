"""The arguments and flags that several commands share. Nothing here loads a numerical library."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from bqcp.tables.reading import Reading

Command = Callable[..., None]

TABLE = click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path)
SAVED = click.Path(exists=True, file_okay=False, path_type=Path)
FOLDER = click.Path(file_okay=False, writable=True, path_type=Path)


def _separator(_: click.Context, __: click.Parameter, value: str | None) -> str | None:
    if value is None:
        return None
    value = {"tab": "\t", "\\t": "\t", "space": " "}.get(value, value)
    if len(value) != 1 or value in '"\r\n':
        raise click.BadParameter("give one character, or 'tab' or 'space'")
    return value


def _encoding(_: click.Context, __: click.Parameter, value: str | None) -> str | None:
    try:
        "a".encode(value or "utf-8")
    except LookupError:
        raise click.BadParameter(f"{value!r} is not a known text encoding") from None
    return value


def probability(_: click.Context, parameter: click.Parameter, value: float | None) -> float | None:
    from bqcp.checks import check_probability

    return None if value is None else check_probability(parameter.opts[0], value)


def probabilities(context: click.Context, parameter: click.Parameter, values: tuple[float, ...]) -> list:
    return list(dict.fromkeys(probability(context, parameter, value) for value in values))


def _support(_: click.Context, __: click.Parameter, value: str | None) -> str | tuple | None:
    if value is None or value == "counts":
        return value
    try:
        low, high = (float(end) if end.strip() else None for end in value.split(":"))
    except ValueError:
        raise click.BadParameter("give counts, or LOW:HIGH with either end left out, such as 0:") from None
    return low, high


_READING = [
    click.option("--separator", metavar="CHAR", callback=_separator, help="Between cells; or tab, space."),
    click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark."),
    click.option("--date-order", type=click.Choice(["dmy", "mdy", "ymd"]), help="How to read 01/02/03."),
    click.option("--encoding", metavar="NAME", callback=_encoding, help="Of a file that is not UTF-8."),
    click.option("--header-line", type=click.IntRange(1), metavar="N", help="The line of column names."),
    click.option("--no-header", is_flag=True, help="There are no names; call them column1, column2, ..."),
    click.option("--missing", multiple=True, metavar="TEXT", help="Marks a missing value. Repeatable."),
    click.option("--sheet", metavar="NAME", help="The sheet of a workbook that has several."),
]


def reading_options(command: Command) -> Command:
    """Add the flags that settle how a table is read, and pass them as one argument, `reading`."""

    @functools.wraps(command)
    def gathered(**arguments: Any) -> None:
        reading = Reading(**{field.name: arguments.pop(field.name) for field in fields(Reading)})
        if reading.no_header and reading.header_line:
            raise click.UsageError("give --no-header or --header-line, not both")
        command(reading=reading, **arguments)

    for option in reversed(_READING):
        option(gathered)
    return gathered


def target_options(required: bool = True) -> Callable[[Command], Command]:
    """Add the flags that name the columns of true values, and pass them as one tuple, `target`."""
    text = "The column of true values." if required else "The true values. Default: the predictor's."

    def add(command: Command) -> Command:
        @click.option("--target", required=required, multiple=True, metavar="COL", help=text)
        @click.option(
            "--extra-target",
            multiple=True,
            metavar="COL",
            help="A further number to predict, which makes the sets boxes. Repeatable.",
        )
        @functools.wraps(command)
        def gathered(target: tuple[str, ...], extra_target: tuple[str, ...], **arguments: Any) -> None:
            if extra_target and not target:
                raise click.UsageError("--extra-target needs --target")
            # As with any flag of one value, a script may override --target by giving it again.
            if len(set(target)) > 1:
                message = "only the last --target counts. To predict several columns, use --extra-target"
                warnings.warn(message, stacklevel=1)
            command(target=target[-1:] + extra_target, **arguments)

        return gathered

    return add


support_option = click.option(
    "--support",
    callback=_support,
    metavar="RANGE",
    help="What the target can be: counts, or LOW:HIGH, such as 0: or 0:100.",
)
out_option = click.option("--out", required=True, type=FOLDER, metavar="DIR", help="Where to save.")
task_option = click.option(
    "--task", type=click.Choice(["regression", "classification"]), help="Default: from the columns."
)
confidence_option = click.option(
    "--confidence",
    default=0.9,
    show_default=True,
    callback=probability,
    metavar="P",
    help="The share of sets that hold the true value.",
)
assurance_option = click.option(
    "--assurance",
    type=float,
    callback=probability,
    metavar="P",
    help="Reach the confidence with this probability, not only on average.",
)
by_option = click.option(
    "--by", metavar="COL", help="Cover each group of this column. Name the target to cover each class."
)
cluster_option = click.option(
    "--cluster", metavar="COL", help="Marks rows that belong together, such as one patient's."
)
time_option = click.option(
    "--time", metavar="COL", help="Puts rows in time order; the sets then follow drift."
)
drop_option = click.option("--drop", multiple=True, metavar="COL", help="Leave a column out. Repeatable.")
seed_option = click.option(
    "--seed",
    default=0,
    show_default=True,
    type=click.IntRange(0, 2**32 - 1),
    metavar="N",
    help="Fixes every random choice.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
