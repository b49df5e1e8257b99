"""`bqcp plan`: the labels that a guarantee needs, and what a number of labels gives."""

from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from bqcp.cli import options
from bqcp.cli.output import write_json
from bqcp.limits import LIMITS

if TYPE_CHECKING:
    from bqcp.conformal.threshold import LabelPlan


@click.command(short_help="Say how many labels a guarantee needs, and what they give.")
@options.confidence_option
@options.assurance_option
@click.option(
    "--labels",
    multiple=True,
    type=click.IntRange(1, LIMITS["rows"]),
    metavar="N",
    help="Say what N calibration labels give. Repeatable.",
)
@click.option(
    "--min-coverage",
    type=float,
    callback=options.probability,
    metavar="P",
    help="Find the labels that keep coverage above P, with probability --assurance (0.95).",
)
@options.json_option
def plan(
    confidence: float,
    assurance: float | None,
    labels: tuple[int, ...],
    min_coverage: float | None,
    as_json: bool,
) -> None:
    """Plan a calibration. The answers hold for any model and any data, and for each group under --by.

    Labels that fit or tune a model are extra.
    """
    from bqcp.conformal.threshold import labels_needed, plan_for_labels, rows_needed

    needed, raised_to = None, assurance
    if min_coverage is not None:  # the assurance is then about this bound, and the threshold is the plain one
        assurance, raised_to = assurance or 0.95, None
        needed = labels_needed(min_coverage, confidence, assurance=assurance)
    fewest = rows_needed(confidence, raised_to)
    usual = [needed.always] if needed else [fewest, *(n for n in (100, 300, 1000, 3000, 10000) if n > fewest)]
    plans = [plan_for_labels(n, confidence, assurance=raised_to) for n in labels or usual]
    if as_json:
        asked = {"confidence": confidence, "assurance": assurance, "min_coverage": min_coverage}
        found = {"fewest_labels": fewest, "labels_needed": needed and asdict(needed)}
        write_json(asked | found | {"plans": [_fields(item) for item in plans]})
        return
    promise = f"Confidence {confidence:g}" + (f" with assurance {raised_to:g}" if raised_to else "")
    click.echo(f"{promise} needs at least {fewest:,} calibration labels; fewer give full sets.")
    if needed:
        click.echo(
            f"Coverage of at least {min_coverage:g} with probability {assurance:g} is first reached at "
            f"{needed.first:,} labels, and for good from {needed.always:,}."
        )
    click.echo(
        f"\n    labels        rank  mean coverage  90% of calibrations  chance of {confidence:g} or more"
    )
    for item in plans:
        low, high = item.coverage_range
        rank = "full sets" if item.rank is None else f"{item.rank:,}"
        click.echo(
            f"{item.labels:>10,}  {rank:>10}  {item.mean_coverage:>13.4f}  {low:>9.4f} to {high:.4f}  "
            f"{item.chance_of_confidence:.3f}"
        )


def _fields(item: "LabelPlan") -> dict:
    names = ("labels", "rank", "mean_coverage", "coverage_range", "chance_of_confidence")
    return {name: getattr(item, name) for name in names}
