"""Coverage in slices of the bike data under a floor, and what the floor "untuned" costs in size."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from joblib import Memory

import bqcp
from experiments.common import mean_and_error, options, publish
from experiments.slices_fits import SMALL_TABLES, cached_fits, split

FLOOR, UNTUNED = 0.87, {"space": {}}
APART = "`by`, tuned"


def time_of_day(X: pd.DataFrame) -> np.ndarray:
    hour = X["hr"]
    is_rush = hour.isin([7, 8, 9, 16, 17, 18, 19]) & (X["workingday"] == 1)
    return np.select([is_rush, (hour < 7) | (hour > 21)], ["rush hour", "night"], "day")


def bike_split(data: Path, seed: int) -> dict[str, dict[str, float]]:
    """Each recipe's size and coverages on the test rows."""
    X, y, labelled, test = split(data, "bike_hour", seed)
    given, part = time_of_day(X.iloc[labelled]), time_of_day(X.iloc[test])
    recipes = {
        "untuned": UNTUNED,
        "tuned for size alone": {},
        "no worse than untuned": {"min_slice_coverage": "untuned"},
        f"floor of {FLOOR}, slices found": {"min_slice_coverage": FLOOR},
        f"floor of {FLOOR}, slices given": {"min_slice_coverage": FLOOR, "slices": given},
        "`by`, untuned": {"by": given} | UNTUNED,
        APART: {"by": given},
    }
    found = {}
    for name, recipe in recipes.items():
        predictor = bqcp.tune("auto", X.iloc[labelled], y[labelled], task="regression", seed=seed, **recipe)
        sets = predictor.predict_set(X.iloc[test], by=part if "by" in recipe else None)
        covered = sets.contains(y[test])
        found[name] = {"size": sets.size.mean(), "all": covered.mean()}
        found[name] |= {each: covered[part == each].mean() for each in ("night", "day", "rush hour")}
    return found


def bike(data: Path, repeats: int) -> list[dict[str, str]]:
    splits, table = [bike_split(data, seed) for seed in range(repeats)], []
    apart = np.array([each[APART]["size"] for each in splits])
    for recipe in splits[0]:
        found = pd.DataFrame([each[recipe] for each in splits])
        size = found.pop("size").to_numpy()
        line = {
            "recipe": recipe,
            "size": mean_and_error(size, 1),
            f"size / {APART}": mean_and_error(size / apart),
        }
        table.append(line | {name: mean_and_error(values.to_numpy()) for name, values in found.items()})
    return table


def cost_on_split(data: Path, name: str, seed: int) -> tuple[float, bool]:
    """The size with the floor "untuned" over that with none, and whether the constraint changed the knobs."""
    X, y, labelled, test = split(data, name, seed)

    def tuned(floor: str | None) -> bqcp.ConformalRegressor | bqcp.ConformalClassifier:
        rows = X.iloc[labelled]
        return bqcp.tune("auto", rows, y[labelled], task="regression", seed=seed, min_slice_coverage=floor)

    constrained = tuned("untuned")
    if not any("passed over" in note for note in constrained.report.notes):
        return 1.0, False  # The search is the same with and without the constraint, and so is its choice.
    with_constraint, without = (
        each.predict_set(X.iloc[test]).size.mean() for each in (constrained, tuned(None))
    )
    return with_constraint / without, True


def cost(data: Path, repeats: int) -> list[dict[str, str]]:
    found = {
        name: np.array([cost_on_split(data, name, seed) for seed in range(repeats)]) for name in SMALL_TABLES
    }
    found["all five"] = np.concatenate(list(found.values()))
    return [
        {
            "table": name,
            "size / size without the constraint": mean_and_error(own[:, 0]),
            "splits in which it changed the knobs": f"{own[:, 1].sum():.0f} of {len(own)}",
        }
        for name, own in found.items()
    ]


def main(argv: Sequence[str] | None = None) -> None:
    parser = options(__doc__, repeats=8, data=True)
    parser.add_argument("--cache", type=Path, help="a folder that keeps the fits for another run")
    parser.add_argument("--only", choices=["bike", "cost"], help="run one of the two parts")
    args = parser.parse_args(argv)
    warnings.simplefilter("ignore", UserWarning)
    with TemporaryDirectory() as scratch, cached_fits(Memory(args.cache or scratch, verbose=0)):
        for part in (bike, cost):
            if args.only in (None, part.__name__):
                publish(f"slices-{part.__name__}", part(args.data, args.repeats), args.write)


if __name__ == "__main__":
    main()
