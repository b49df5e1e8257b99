"""`bqcp calibrate`: sets for a model from anywhere, given its outputs on labelled rows."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import bqcp
from bqcp.cli import options
from bqcp.cli.label import STORAGE as LABELS
from bqcp.cli.messages import note
from bqcp.cli.output import write_fields, write_json
from bqcp.tables.reading import Reading

if TYPE_CHECKING:
    from bqcp.conformal.sets import Sets
    from bqcp.predictors.base import ConformalPredictor

# Named here so that the help loads no numerical library. A test compares them with the library's.
_SCORES = [
    "absolute",
    "normalized",
    "relative",
    "quantile",
    "two_tailed",
    "density",
    "lac",
    "aps",
    "raps",
    "saps",
    "top_k",
]


@click.command(short_help="Calibrate the outputs of a model written in any language.")
@click.argument("data", type=options.TABLE)
@options.target_options()
@options.out_option
@click.option(
    "--model",
    type=click.Choice(["precomputed", "logits", "draws"]),
    default="precomputed",
    help="logits, if the class columns hold those; draws, for numbered columns of predictive draws.",
)
@options.task_option
@click.option(
    "--conformity-score",
    type=click.Choice(["auto", *_SCORES]),
    default="auto",
    metavar="NAME",
    help=f"One of {', '.join(_SCORES)}. Default: from the columns.",
)
@options.confidence_option
@options.assurance_option
@options.support_option
@options.by_option
@options.cluster_option
@options.drop_option
@options.seed_option
@options.json_option
@options.reading_options
def calibrate(
    data: Path,
    target: tuple[str, ...],
    out: Path,
    model: str,
    task: str | None,
    by: str | None,
    cluster: str | None,
    drop: tuple[str, ...],
    as_json: bool,
    reading: Reading,
    **settings: Any,
) -> None:
    """Calibrate a model's outputs in the table DATA, on rows that the model was not fitted or tuned on.

    For regression, name the columns prediction (with scale, if the model gives one), or lower and upper.
    With several targets, put each one's name in front: price_prediction, price_scale and so on.
    For classification, give one column of probabilities for each class, named after it: cat, or p_cat.
    For draws from a sampler, number the columns, as in y_rep_1, y_rep_2, and give --model draws.
    Then run `bqcp predict DIR` on a table of outputs for new rows.
    """
    from bqcp.tables.labelled import Roles, with_draws, with_outputs
    from bqcp.tables.layout import REGRESSION_OUTPUTS
    from bqcp.tables.suspects import find_suspects
    from bqcp.tables.table import read_table

    names = [name for name in (*target, by, cluster, *drop) if name]
    table = read_table(data, reading, [*names, *REGRESSION_OUTPUTS])
    roles = Roles.find(table, target, by, cluster, drop)
    if model == "draws" and task == "classification":
        raise ValueError("--model draws is for regression; for classes, give the share of each class")
    rows = (
        with_draws(table, roles) if model == "draws" else with_outputs(table, roles, task, model == "logits")
    )
    del table
    for message in find_suspects(rows.X, rows.y, rows.task, features=False, clustered=cluster is not None):
        warnings.warn(message, stacklevel=1)

    # Imported only now, so that a bad file is refused without waiting for scikit-learn.
    from bqcp.cli.saved import output_folder, save_with_layout
    from bqcp.storage import STUDY

    if rows.task != "regression" and settings.pop("support") is not None:
        raise ValueError("--support is for regression, but the target holds classes")
    kind = bqcp.ConformalRegressor if rows.task == "regression" else bqcp.ConformalClassifier
    with output_folder(out):
        if (out / STUDY).exists() or (out / LABELS).exists():
            raise ValueError(f"{out} holds the work of `bqcp tune` or `bqcp label`; choose another --out")
        predictor = kind(model, **settings).conformalize(rows.X, rows.y, by=rows.by, clusters=rows.clusters)
        sets = predictor.predict_set(rows.X, by=None if rows.layout.by is None else rows.by)
        save_with_layout(predictor, rows.layout, out)
    summary = _summary(predictor, rows.task, sets)
    if as_json:
        write_json(summary)
    else:
        write_fields(_lines(summary))
    note(f"Saved in {out}")


def _summary(predictor: "ConformalPredictor", task: str, sets: "Sets") -> dict[str, Any]:
    """What `--json` prints, under the names that the report of `tune` has."""
    from bqcp.conformal.threshold import conformal_rank, coverage_range

    calibration = predictor.parts.calibration
    assert calibration is not None
    counts = calibration.counts
    fewest = min(counts.values()) if isinstance(counts, dict) else counts
    rank = conformal_rank(fewest, predictor.confidence, predictor.assurance)
    return {
        "task": task,
        "score": predictor.score_.name,
        "confidence": predictor.confidence,
        "assurance": predictor.assurance,
        "calibration_rows": counts,
        "threshold": predictor.threshold_,
        "size": float(sets.size.mean()),
        "empty_share": float(sets.empty.mean()),
        "coverage_range": coverage_range(fewest, rank),
    }


def _lines(summary: dict[str, Any]) -> dict[str, Any]:
    grouped, assurance = isinstance(summary["threshold"], dict), summary["assurance"]
    low, high = summary["coverage_range"]
    return {
        "guarantee": f"coverage of at least {summary['confidence']:g}"
        + " in each group" * grouped
        + (f", with probability {assurance:g}" if assurance else ", on average"),
        "score": summary["score"],
        "rows": summary["calibration_rows"],
        "threshold": summary["threshold"],
        "mean size": summary["size"],
        "empty sets": f"{summary['empty_share']:.1%}",
        "true coverage": f"{low:.3f} to {high:.3f}{' in the smallest group' * grouped}, "
        "for 90% of calibration samples of this size",
    }
