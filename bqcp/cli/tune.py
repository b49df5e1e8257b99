"""`bqcp tune`: from a labelled table to a saved predictor."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import bqcp
from bqcp.cli import options
from bqcp.cli.messages import note
from bqcp.cli.output import write_json
from bqcp.cli.workers import workers
from bqcp.limits import LIMITS
from bqcp.storage import PREDICTOR, REPORT, STUDY
from bqcp.tables.reading import Habits, Reading
from bqcp.tables.spelling import quote, quote_all

if TYPE_CHECKING:
    import numpy as np

    from bqcp.predictors.base import ConformalPredictor
    from bqcp.tables.labelled import LabelledTable
    from bqcp.tables.table import Table

# How often workers are started. A trial counts as failed once it has killed two pools of workers, so this
# gets past one such trial and one accident.
_POOLS = 4


@click.command(short_help="Fit a model to a table, tune its sets and calibrate them.")
@click.argument("data", type=options.TABLE)
@options.target_options()
@options.out_option
@click.option(
    "--model", type=click.Choice(["auto", "bayes", "gp", "mixture"]), default="auto", help="Default: auto."
)
@options.task_option
@options.confidence_option
@options.assurance_option
@options.support_option
@options.by_option
@click.option(
    "--slice", "slices", multiple=True, metavar="COL", help="Watch coverage in each value of it. Repeatable."
)
@click.option(
    "--min-slice-coverage",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    metavar="P",
    help="Aim to cover this share of every slice. Only --by guarantees a group.",
)
@options.cluster_option
@options.time_option
@click.option(
    "--delay", default=0, type=click.IntRange(0), metavar="N", help="With --time: labels come N times later."
)
@options.drop_option
@click.option("--categorical", multiple=True, metavar="COL", help="Read a column as categories. Repeatable.")
@click.option(
    "--budget",
    default=40,
    show_default=True,
    type=click.IntRange(1, LIMITS["trials"]),
    metavar="N",
    help="The most evaluations, stored ones included.",
)
@click.option(
    "--timeout", type=click.FloatRange(0, min_open=True), metavar="SECONDS", help="End the search after this."
)
@click.option("--jobs", default=1, type=click.IntRange(1, 256), metavar="N", help="Work in N processes.")
@click.option("--scheduler", metavar="ADDRESS", help="Work on this Dask cluster.")
@options.seed_option
@options.json_option
@options.reading_options
def tune(
    data: Path,
    target: tuple[str, ...],
    out: Path,
    task: str | None,
    by: str | None,
    slices: tuple[str, ...],
    cluster: str | None,
    time: str | None,
    drop: tuple[str, ...],
    categorical: tuple[str, ...],
    as_json: bool,
    reading: Reading,
    **settings: Any,
) -> None:
    """Fit a model to the table DATA, search for its smallest sets, and calibrate them on rows kept aside.

    DIR receives the predictor, the study and report.html. Run the same command again to resume.
    """
    from bqcp.report.report import recorded_warnings
    from bqcp.tables.labelled import Roles, with_features
    from bqcp.tables.table import read_times, time_kind

    if settings["scheduler"] and settings["jobs"] > 1:
        raise click.UsageError("give --jobs or --scheduler, not both")
    if settings["delay"] and time is None:
        raise click.UsageError("--delay needs --time")
    with recorded_warnings() as warned:
        names = [name for name in (*target, by, cluster, time, *slices, *drop, *categorical) if name]
        table = _read_as_stored(data, reading, names, out)
        roles = Roles.find(table, target, by, cluster, drop)
        kinds = {}
        if time is not None:
            if (time := table.find(time)) in roles.targets:
                raise ValueError(f"{quote(time)} is the target, so it cannot be given to --time")
            settings["time"], kinds[time] = read_times(table, time), time_kind(table, time)
            latest = float(settings["time"].max())
            settings["time_note"] = {"column": time, "kind": kinds[time], "latest": latest}
        kinds |= {table.find(name): "category" for name in categorical}
        if slices:
            settings["slices"] = _read_slices(table, slices)
        rows = with_features(table, roles, task, kinds)
    del table
    note(_describe(rows))
    with recorded_warnings() as later:
        predictor = tune_and_save(rows, out, warned, **settings)
    assert predictor.report is not None and predictor.study is not None
    if as_json:
        write_json(predictor.report.summary())
    else:
        click.echo(predictor.report)

    is_page_missing = any(text.startswith(str(out / REPORT)) for text in later)  # the user's file was kept
    note(f"Saved in {out}" + ("" if is_page_missing else f"; the plots are in {out / REPORT}"))
    if predictor.study.interrupted:
        raise click.exceptions.Exit(130)


def tune_and_save(
    rows: "LabelledTable",
    out: Path,
    warned: Sequence[str] = (),
    time_note: dict[str, Any] | None = None,
    **settings: Any,
) -> "ConformalPredictor":
    """The tuned predictor. The study lives in `out`, so finished evaluations outlast any failure.

    `warned` holds the warnings from reading the table, which the report repeats.
    """
    from bqcp.cli.ledger import TIME_NOTE
    from bqcp.cli.saved import output_folder, save_with_layout
    from bqcp.report.report import add_notes

    with output_folder(out):
        if (out / PREDICTOR).exists() and not (out / STUDY).exists():
            raise ValueError(f"{out} holds a predictor with no study to resume; choose another --out")
        predictor = _tune(rows, storage=out / STUDY, **settings)
        if time_note is not None:
            predictor.notes = {**predictor.notes, TIME_NOTE: time_note}
        assert predictor.report is not None
        add_notes(predictor.report, warned)
        save_with_layout(predictor, rows.layout, out)
    return predictor


def _tune(
    rows: "LabelledTable", *, model: str, jobs: int = 1, scheduler: str | None = None, **settings: Any
) -> "ConformalPredictor":
    """Call `bqcp.tune`, and resume it with new workers if one dies."""
    settings |= {"task": rows.task, "by": rows.by, "clusters": rows.clusters}
    simulates = model == "bayes" and rows.y.ndim == 1 and "time" not in settings
    simulates &= not settings.get("min_slice_coverage")  # which is measured on held-out targets
    settings |= {"risk": "posterior" if simulates else "data", "progress": True}
    pools = 0
    while True:
        pools += 1
        try:
            with workers(jobs, scheduler) as executor:
                return bqcp.tune(model, rows.X, rows.y, executor=executor, **settings)
        except RuntimeError as error:
            if not isinstance(error, BrokenExecutor) or pools == _POOLS:
                raise click.ClickException(str(error)) from error
            note("A worker died, perhaps for lack of memory; resuming with new workers")


def _read_as_stored(data: Path, reading: Reading, names: list[str], out: Path) -> "Table":
    """A search that began in format version 1 goes on with the table as that version read it."""
    from bqcp.storage.journal import stored_version
    from bqcp.tables.table import read_table

    if stored_version(out / STUDY, "tuning") != 1:
        return read_table(data, reading, names)
    table = read_table(data, reading, names, Habits(separator=None))
    del table.habits["version"]
    return table


def _read_slices(table: "Table", columns: Sequence[str]) -> dict[str, "np.ndarray"]:
    """A slice for each value of each column. Empty cells form one too."""
    slices: dict[str, np.ndarray] = {}
    for column in dict.fromkeys(map(table.find, columns)):
        cells = table.groups(column, required=False)
        if len(slices) + len(values := sorted(set(cells))) > LIMITS["slices"]:
            raise ValueError(
                f"--slice {quote(column)} has {len(values):,} different values, but there can be at most "
                f"{LIMITS['slices']} slices in all; name a column of a few categories"
            )
        slices |= {f"{column}={value}": cells == value for value in values}
    return slices


def _describe(rows: "LabelledTable") -> str:
    kinds = Counter(rows.layout.kinds)
    plural = {"number": "numeric", "category": "categorical", "date": "date"}
    columns = ", ".join(f"{kinds[kind]:,} {word}" for kind, word in plural.items() if kinds[kind])
    target = quote_all(rows.layout.targets)
    return f"Read {len(rows.y):,} rows for {rows.task} of {target}; columns: {columns}"
