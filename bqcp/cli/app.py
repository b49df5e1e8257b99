"""The `bqcp` command. Subcommands import what they need when they run, so that help is instant."""

from typing import Any

import click

from bqcp import __version__
from bqcp.cli.calibrate import calibrate
from bqcp.cli.demo import demo
from bqcp.cli.label import label
from bqcp.cli.messages import plain_messages
from bqcp.cli.plan import plan
from bqcp.cli.predict import predict
from bqcp.cli.tune import tune
from bqcp.cli.update import update


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        with plain_messages():
            return super().invoke(ctx)


@click.group(
    "bqcp",
    cls=_Commands,
    commands=[calibrate, demo, label, plan, predict, tune, update],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, message="bqcp %(version)s")
def main() -> None:
    """Small prediction sets that hold the true value as often as you ask.

    Start with `bqcp demo`. Tables are CSV, Parquet or xlsx files. Results go to stdout, progress and
    warnings to stderr.
    """
