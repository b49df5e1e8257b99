"""What each part of the model "auto" is worth: the size of its sets with that part switched off.

The members are fitted once for each split. Only the steps that combine them are repeated for each part.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from unittest.mock import patch

import numpy as np
import pandas as pd

from bqcp.conformal.scores import make_score
from bqcp.models.encoding import TableEncoder
from bqcp.models.stack import classification, members, pooling, regression, shape, warp
from bqcp.models.stack.training import MemberFit, TrainingSet
from experiments.common import mean_and_error, options, publish
from experiments.set_size import PARTS, load

TABLES = {"regression": PARTS["regression"] + PARTS["other"], "classes": PARTS["classes"]}
FIRST_SEED = 200  # These splits are not those of the comparison with peers.
MAX_TEST_ROWS = 1_000
COVERAGES = np.linspace(0.87, 0.93, 7)  # Sizes are averaged over these, since one quantile is noisy.


@dataclass
class StoredOutputs:
    """A member that is only ever asked about the test rows."""

    outputs: np.ndarray

    def predict(self, X: np.ndarray) -> np.ndarray:
        return self.outputs


def without_column(function: str, column: int) -> AbstractContextManager:
    """Zero one column of what this function of the regression stack returns."""
    original = getattr(regression, function)

    def zeroed(*args: object) -> np.ndarray:
        values = original(*args)
        values[:, column] = 0
        return values

    return patch.object(regression, function, zeroed)


def without_log_term() -> AbstractContextManager:
    original = classification.logit_terms
    return patch.object(classification, "logit_terms", lambda *args: original(*args)[:1])


# Each part is the name of a member to leave out, or a function that returns a patch.
Switch = str | Callable[[], AbstractContextManager]
SWITCHES: dict[str, dict[str, Switch]] = {
    "regression": {
        "boosting": "boosting",
        "elastic net": "linear",
        "GP with a lengthscale for each column": "ard_gp",
        "GP on ranks": "rank_gp",
        "power transform of the target": partial(patch.object, warp, "_MIN_ROWS", np.inf),
        "scale: the members' disagreement": partial(without_column, "_summarise", 1),
        "scale: the spread of the trees": partial(without_column, "_summarise", 2),
        "scale: the forest fitted to errors": partial(without_column, "_scale_features", 2),
        "density: the mixture of normals": partial(patch.object, shape, "_MAX_COMPONENTS", 1),
        "density: the forest over bins": partial(patch.object, shape, "_MIN_BIN_FOREST_ROWS", np.inf),
        "penalty on the scale's weights": partial(patch.object, pooling, "_SCALE_PENALTY", 0),
    },
    "classes": {
        "extra trees": "forest",
        "boosting": "boosting",
        "logistic regression": "linear",
        "nearest class mean": "centroids",
        "GP with one lengthscale": "isotropic_gp",
        "logarithm of the GP's estimates": without_log_term,
        "penalty on the logits' weights": partial(patch.object, pooling, "_LOGIT_PENALTY", 0),
    },
}


def prices() -> tuple[pd.DataFrame, np.ndarray]:
    """A simulated table whose effects and noise multiply, so that its target spans orders of magnitude."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2_000, 6))
    return pd.DataFrame(X), np.exp(X[:, :4] @ [0.8, 0.5, 0.4, 0.2] + 0.3 * rng.normal(size=len(X)))


def one_split(X: pd.DataFrame, y: np.ndarray, task: str, seed: int) -> dict[str, float]:
    """For each part, the size without it over the size with it."""
    order = np.random.default_rng(seed).permutation(len(y))
    count = min(len(y), 1_200) * 9 // 16  # about the rows that `tune` fits on in the comparison with peers
    fitting, test = order[:count], order[count : count + MAX_TEST_ROWS]
    rows = TableEncoder().fit(X.iloc[fitting]).dense(X.iloc[np.append(fitting, test)])
    y = pd.factorize(y)[0] if task == "classes" else y.astype(float)
    data = TrainingSet(rows[:count], y[fitting], int(y.max()) + 1 if task == "classes" else 0, seed)
    module = classification if data.classes else regression
    fit_stack = classification.fit_classification if data.classes else regression.fit_regression
    stored: dict[bytes, dict[str, MemberFit]] = {}

    def stored_members(left_out: Switch, part: TrainingSet, executor: None) -> dict[str, MemberFit]:
        key = part.y.tobytes()  # Another transform of the target needs other members.
        if key not in stored:
            stored[key] = {
                name: MemberFit(StoredOutputs(member.predict(rows[count:])), held_out)
                for name, (member, held_out) in members.fit_members(part).items()
            }
        return {name: fit for name, fit in stored[key].items() if name != left_out}

    def size(switch: Switch) -> tuple[float, bool]:
        """The mean size, and whether the stack has a forest over bins."""
        switched_off = nullcontext() if isinstance(switch, str) else switch()
        with switched_off, patch.object(module, "fit_members", partial(stored_members, switch)):
            stack, _ = fit_stack(data, None)
            outputs = stack.predict(rows[count:])
        score = make_score(
            "lac" if data.classes else "density" if stack.shape.is_asymmetric else "normalized"
        )
        thresholds = np.quantile(score.scores(outputs, y[test]), COVERAGES)
        return score.sizes(outputs, thresholds).mean(), not data.classes and stack.shape.bin_share > 0

    whole, has_bins = size(nullcontext)
    with ExitStack() as patches:
        if not has_bins:  # That forest is slow, so it is not tried again where the whole model rejected it.
            patches.enter_context(patch.object(shape, "_MIN_BIN_FOREST_ROWS", np.inf))
        return {part: size(switch)[0] / whole for part, switch in SWITCHES[task].items()}


def main(argv: Sequence[str] | None = None) -> None:
    parser = options(__doc__, repeats=3, data=True)
    parser.add_argument("--prices", action="store_true", help="use the simulated table of prices alone")
    args = parser.parse_args(argv)
    lines = []
    for task, names in ({"regression": ["prices"]} if args.prices else TABLES).items():
        tables = {name: prices() if args.prices else load(args.data, name) for name in names}
        seeds = range(FIRST_SEED, FIRST_SEED + args.repeats * (2 if task == "classes" else 1))
        runs = {name: [one_split(*tables[name], task, seed) for seed in seeds] for name in names}
        for part in SWITCHES[task]:
            ratios = np.array([[run[part] for run in runs[name]] for name in names])
            most = ratios.mean(axis=1).argmax()
            lines.append(
                {
                    "task": task,
                    "part switched off": part,
                    "mean over tables": mean_and_error(ratios.mean(axis=0)),
                    "table that misses it most": f"{names[most]}: {mean_and_error(ratios[most])}",
                }
            )
    publish("set-size-ablation", lines, args.write and not args.prices)


if __name__ == "__main__":
    main()
