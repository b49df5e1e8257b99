"""All that a search may see: the tuning rows, never the calibration rows, and how to fit on them."""

from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bqcp.conformal.labels import factorize
from bqcp.conformal.nested import Score
from bqcp.conformal.outputs import Outputs
from bqcp.conformal.targets import encode_targets
from bqcp.models.adapt import fit_model, model_outputs, with_classes
from bqcp.search.study import Study
from bqcp.tuning.objective import Aim, Objective, Sample
from bqcp.tuning.recipe import Params, Recipe
from bqcp.tuning.rows import Rows

MOST_ROWS = 5_000  # held-out rows past which candidates are ranked no better


@dataclass(frozen=True)
class HeldOut:
    """Outputs for the tuning rows at `positions`, from a model that has not seen them."""

    positions: np.ndarray
    outputs: Outputs
    score_name: str | None


@dataclass(frozen=True)
class Searched:
    """What a search hands to the correction. `thresholds` has one entry for each part of `objective`."""

    model: Any
    params: Params
    score: Score
    thresholds: np.ndarray
    objective: Objective
    study: Study
    size: float  # the study's estimate for the chosen params
    default_score: Score
    default_ratio: float | None = None  # the default's size over ours, if the default is another model


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    rows: Rows
    folds: np.ndarray
    task: str
    aim: Aim
    constraint: str
    seed: int

    @cached_property
    def fold_count(self) -> int:
        return int(self.folds.max()) + 1

    @cached_property
    def classes(self) -> np.ndarray | None:
        return list_classes(self.rows.y, self.task)

    def fit(self, params: Params, rows: Rows, executor: Executor | None = None) -> Any:
        return fit_model(
            self.recipe.build(params),
            rows.X,
            rows.y.to_numpy() if self.task == "multilabel" else rows.y,
            self.task,
            seed=self.seed,
            confidence=self.aim.guarantee.confidence,
            clusters=rows.clusters,
            executor=executor,
        )

    def outputs(self, model: Any, X: Any, score_name: str | None, classes: np.ndarray | None) -> Outputs:
        outputs = model_outputs(
            model, X, self.task, confidence=self.aim.guarantee.confidence, want=score_name
        )
        return outputs if classes is None else with_classes(outputs, classes)

    def hold_out(self, fold: int, params: Params) -> HeldOut:
        """One fit, on the other folds."""
        model = self.fit(params, self.rows[np.flatnonzero(self.folds != fold)])
        positions, name = self.thin(np.flatnonzero(self.folds == fold)), self.recipe.score_name(model)
        return HeldOut(positions, self.outputs(model, self.rows[positions].X, name, self.classes), name)

    def thin(self, positions: np.ndarray, most: int = MOST_ROWS) -> np.ndarray:
        if len(positions) <= most:
            return positions
        return np.sort(np.random.default_rng([self.seed, 1]).choice(positions, most, replace=False))

    def sample(self, held: HeldOut, targets: np.ndarray | None = None) -> Sample:
        """The held-out rows with their true targets, or with simulated ones."""
        rows = self.rows[held.positions]
        targets = encode_targets(rows.y, held.outputs)[None] if targets is None else targets
        weights = self.rows.importance()[held.positions]  # rows that all weigh nothing still rank candidates
        return Sample(held.outputs, targets, rows.groups, weights if weights.any() else np.ones(len(rows)))

    def default_score(self, held: HeldOut, sample: Sample) -> Score:
        return self.recipe.default_score(held.score_name, held.outputs).anchored(
            held.outputs, sample.targets[0]
        )


def list_classes(y: Any, task: str) -> np.ndarray | None:
    if task == "regression":
        return None
    return np.asarray(y.columns) if task == "multilabel" else pd.Series(factorize("y", y)[1]).to_numpy()
