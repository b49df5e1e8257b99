"""`bqcp demo`: the whole path on a simulator and on two tables, with no download."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from bqcp.cli import options
from bqcp.cli.messages import note
from bqcp.cli.output import write_fields
from bqcp.cli.tune import tune_and_save
from bqcp.tables.reading import Reading

if TYPE_CHECKING:
    import pandas as pd


@click.command(short_help="See bqcp work on a simulator and two small tables.")
@click.option(
    "--out",
    type=options.FOLDER,
    default="bqcp-demo",
    metavar="DIR",
    help="Where to save. Default: bqcp-demo.",
)
def demo(out: Path) -> None:
    """Tune and calibrate sets for a simulator, scikit-learn's diabetes data and a simulated table.

    Each is then tested on held-out rows, and gets a folder in DIR with its predictor and its report. The two
    tables are saved there as CSV.
    """
    from sklearn.datasets import load_diabetes

    from bqcp.cli.demo_simulator import show_simulator

    click.echo(
        "1. A drug's level in the blood, by an ODE with 4 uncertain parameters. Averaging over the posterior"
        "\n   would take a solve for every draw and every row; the four steps need only a few.\n"
    )
    show_simulator(out / "simulator")
    click.echo(
        "\n2. Diabetes progression, by a Bayesian linear model whose posterior gives the risk. Under its own"
        "\n   posterior a model's sets are already about the smallest, so expect the guarantee and no gain.\n"
    )
    diabetes = load_diabetes(as_frame=True, scaled=False).frame.sample(frac=1, random_state=0)
    _show(diabetes, 342, out / "diabetes", model="bayes", budget=24)
    click.echo(
        "\n3. Simulated costs whose noise grows with the order's size, by the auto model. Untuned widths"
        "\n   follow the noise; tuning moves width from the few largest orders to the many others.\n"
    )
    _show(_simulate(5000), 2000, out / "simulated", model="auto")
    click.echo(f"\nNext, try: bqcp predict {out / 'simulated'} {out / 'simulated' / 'held-out.csv'}")


def _simulate(rows: int) -> "pd.DataFrame":
    import numpy as np
    import pandas as pd

    rng = np.random.default_rng(0)
    size = rng.lognormal(0, 1.3, rows)
    return pd.DataFrame({"order_size": size, "target": size * rng.normal(2, 0.3, rows)}).round(4)


def _show(table: "pd.DataFrame", labelled: int, out: Path, **settings: Any) -> None:
    """Tune on the first rows as `bqcp tune` would, and measure on the others."""
    from bqcp.cli.saved import output_folder
    from bqcp.storage.files import write_safely
    from bqcp.tables.labelled import Roles, with_features
    from bqcp.tables.table import read_table

    held_out = table[labelled:]
    parts = {out / "labelled.csv": table[:labelled], out / "held-out.csv": held_out}
    files = {path: part.to_csv(index=False).encode() for path, part in parts.items()}
    with output_folder(out):
        write_safely(files, is_ours=lambda path: path.read_bytes() == files[path])
    read = read_table(out / "labelled.csv", Reading())
    rows = with_features(read, Roles.find(read, "target", None, None, ()), "regression", {})
    predictor = tune_and_save(rows, out, **settings)
    sets = predictor.predict_set(held_out)
    click.echo(f"{predictor.report}\n")
    write_fields(
        {
            "held-out rows": len(held_out),
            "held-out coverage": f"{sets.contains(held_out['target']).mean():.3f}",
            "held-out mean size": float(sets.size.mean()),
        }
    )
    note(f"The plots are in {out / 'report.html'}")
