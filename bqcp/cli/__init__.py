"""The `bqcp` command. Subcommands import what they need when they run, so that help is instant."""

from pathlib import Path
from typing import Any

import click

from bqcp import __version__
from bqcp.cli import calibrate, label, options, predict, tune
from bqcp.cli.output import plain_messages


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        with plain_messages():
            return super().invoke(ctx)


@click.group(
    "bqcp",
    cls=_Commands,
    commands=[calibrate.calibrate, label.label, calibrate.plan, predict.predict, predict.update, tune.tune],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, message="bqcp %(version)s")
def main() -> None:
    """Small prediction sets that hold the true value as often as you ask.

    Start with `bqcp demo`. Tables are CSV, Parquet or xlsx files. Results go to stdout, progress and
    warnings to stderr.
    """


@main.command("demo", short_help="See bqcp work on a simulator and two small tables.")
@options.folder("--out", default="bqcp-demo", help="Where to save. Default: bqcp-demo.")
def run_demo(out: Path) -> None:
    """Tune and calibrate sets for a simulator, scikit-learn's diabetes data and a simulated table.

    Each is then tested on held-out rows, and gets a folder in DIR with its predictor and its report. The two
    tables are saved there as CSV.
    """
    from bqcp.cli.demo import show_all

    show_all(out)
