"""`bqcp tune`: from a labelled table to a saved predictor."""

from collections import Counter
from concurrent.futures import BrokenExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import bqcp
from bqcp.cli import options
from bqcp.cli.messages import note, quote
from bqcp.cli.output import write_json
from bqcp.cli.workers import workers
from bqcp.limits import LIMITS

if TYPE_CHECKING:
    from bqcp.cli.labelled import Labelled

_POOLS = 4  # a study records a trial as failed once it has killed two pools


@click.command(short_help="Fit a model to a table, tune its sets and calibrate them.")
@click.argument("data", type=options.TABLE)
@options.target_option
@options.out_option
@click.option(
    "--model", type=click.Choice(["auto", "bayes", "gp", "mixture"]), default="auto", help="Default: auto."
)
@options.task_option
@options.confidence_option
@options.assurance_option
@options.by_option
@options.cluster_option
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
    target: str,
    out: Path,
    task: str | None,
    by: str | None,
    cluster: str | None,
    drop: tuple[str, ...],
    categorical: tuple[str, ...],
    as_json: bool,
    reading: options.Reading,
    **settings: Any,
) -> None:
    """Fit a model to the table DATA, search for its smallest sets, and calibrate them on rows kept aside.

    DIR receives the predictor, the study and report.html. Run the same command again to resume.
    """
    from bqcp.cli.labelled import Roles, with_features
    from bqcp.cli.suspects import warn_of_suspects
    from bqcp.cli.table import read_table

    if settings["scheduler"] and settings["jobs"] > 1:
        raise click.UsageError("give --jobs or --scheduler, not both")
    table = read_table(data, reading, [name for name in (target, by, cluster, *drop, *categorical) if name])
    rows = with_features(table, Roles.find(table, target, by, cluster, drop), task, categorical)
    del table
    note(_describe(rows))
    warn_of_suspects(rows, features=True)
    predictor = tune_and_save(rows, out, **settings)
    if as_json:
        write_json(predictor.report.summary())
    else:
        click.echo(predictor.report)
    note(f"Saved in {out}; the plots are in {out / 'report.html'}")
    if predictor.study._interrupted:
        raise click.exceptions.Exit(130)


def tune_and_save(
    rows: "Labelled", out: Path, *, model: str, jobs: int = 1, scheduler: str | None = None, **settings: Any
) -> Any:
    """The tuned predictor. The study lives in `out`, so finished evaluations outlast any failure."""
    from bqcp.predictors.saving import PREDICTOR, STUDY

    if (out / PREDICTOR).exists() and not (out / STUDY).exists():
        raise ValueError(f"{out} holds a predictor with no study to resume; choose another --out")
    settings |= {"task": rows.task, "by": rows.by, "clusters": rows.clusters, "storage": out / STUDY}
    settings |= {"risk": "posterior" if model == "bayes" else "data", "progress": True}
    for pools_left in reversed(range(_POOLS)):
        try:
            with workers(jobs, scheduler) as executor:
                predictor = bqcp.tune(model, rows.X, rows.y, executor=executor, **settings)
            break
        except RuntimeError as error:
            if not (isinstance(error, BrokenExecutor) and pools_left):
                raise click.ClickException(str(error)) from error
            note("A worker died, perhaps for lack of memory; resuming with new workers")
    rows.layout.attach(predictor)
    predictor.save(out)
    return predictor


def _describe(rows: "Labelled") -> str:
    kinds = Counter(rows.layout.kinds)
    plural = {"number": "numeric", "category": "categorical", "date": "date"}
    columns = ", ".join(f"{kinds[kind]:,} {word}" for kind, word in plural.items() if kinds[kind])
    target = quote(str(rows.layout.target))
    return f"Read {len(rows.y):,} rows for {rows.task} of {target}; columns: {columns}"
