"""All that a search may see: the tuning rows, and how to fit on them. No calibration row is here."""

from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from bqcp.conformal.outputs import NormalMixture, Outputs, concatenate
from bqcp.conformal.scores import Score
from bqcp.conformal.targets import encode_targets
from bqcp.models.model import Model
from bqcp.models.protocols import Params
from bqcp.tables.rows import Rows
from bqcp.tuning.cross_validation import Fold
from bqcp.tuning.fidelity import ROWS, share_of_rows
from bqcp.tuning.objective import Objective, Sample
from bqcp.tuning.settings import Settings

MOST_SCORED_ROWS = 5_000  # past which candidates are ranked no better, and the report is no more exact


@dataclass(frozen=True)
class HeldOut:
    """Outputs for the tuning rows at `positions`, from a model that has not seen their targets."""

    positions: np.ndarray
    outputs: Outputs
    score_name: str | None

    def to_state(self) -> dict[str, Any] | None:
        """None for a density that is code. Only a model that needs no fit has one, so no fit is lost."""
        if not isinstance(self.outputs.density, NormalMixture | None):
            return None
        return {"positions": self.positions, "outputs": self.outputs.to_state(), "score": self.score_name}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "HeldOut":
        return cls(state["positions"], Outputs.from_state(state["outputs"]), state["score"])


@dataclass(frozen=True)
class TuningData:
    """The tuning rows, their folds, and the effective number of rows that will calibrate."""

    settings: Settings
    rows: Rows
    folds: list[Fold]
    calibration_count: int
    fits: list[str] = field(default_factory=list)  # names each fit outside a study's trials, for the report

    @cached_property
    def classes(self) -> np.ndarray | None:
        return self.settings.task.classes(self.rows)

    def fit(self, params: Params, rows: Rows, executor: Executor | None = None) -> Model:
        """Every fit that `tune` makes goes through here."""
        rows, validation = self._hold_out_validation(rows)
        arguments = self.settings.fit_params.shared_arguments() | (rows.fit_params or {}) | validation
        model = self.settings.candidates.build(params)
        return model.fit(replace(rows, y=rows.targets), self.settings.seed, arguments, executor)

    def _hold_out_validation(self, rows: Rows) -> tuple[Rows, Params]:
        """The rows to fit on, and the arguments of `fit` that hold the others, if the user asked for any."""
        settings = self.settings
        if settings.fit_params.validation_name is None:
            return rows, {}
        labels = rows.targets if settings.task.has_one_class else None
        mask = settings.fit_params.validation_mask(rows, labels, settings.seed)
        held = rows.take(np.flatnonzero(mask))
        arguments = settings.fit_params.validation_arguments(held.X, held.targets, labels)
        return rows.take(np.flatnonzero(~mask)), arguments

    def fit_fold(self, fold: int, params: Params) -> HeldOut:
        """The outputs for one fold, from a fit on the others."""
        train, test = self.folds[fold]
        if self.settings.candidates.has_row_fidelity:
            labels = self.rows.targets if self.settings.task.has_one_class else None
            train = share_of_rows(train, params[ROWS], labels, self.settings.seed)
        return self.outputs_at(self.fit(params, self.rows.take(train)), self.subsample(test))

    def folds_of(self, held: HeldOut) -> list[np.ndarray]:
        """For each fold that has any of the held-out rows, their positions among those rows."""
        found = (np.flatnonzero(np.isin(held.positions, fold.test)) for fold in self.folds)
        return [rows for rows in found if len(rows)]

    def outputs_at(self, model: Model, positions: np.ndarray) -> HeldOut:
        name = model.score_name(self.settings.candidates.score)
        outputs = outputs_for(self.settings, model, self.rows.take(positions), name, self.classes)
        return HeldOut(positions, outputs, name)

    def join(self, folds: list[HeldOut]) -> HeldOut:
        """The rows of several folds. A model that picks its own score may pick another on some, which go.

        A row that several folds hold out is kept once. A copy would reveal its error to a learned scale.
        """
        folds = [fold for fold in folds if _layout(fold) == _layout(folds[0])]
        positions = np.concatenate([fold.positions for fold in folds])
        kept = self.subsample(np.sort(np.unique(positions, return_index=True)[1]))
        outputs = concatenate([fold.outputs for fold in folds])
        return HeldOut(positions[kept], outputs[kept], folds[0].score_name)

    def subsample(self, positions: np.ndarray, most: int = MOST_SCORED_ROWS) -> np.ndarray:
        if len(positions) <= most:
            return positions
        return np.sort(np.random.default_rng([self.settings.seed, 1]).choice(positions, most, replace=False))

    def objective(self, held: HeldOut, simulated: np.ndarray | None = None) -> Objective:
        """The objective on held-out rows, with their true targets or with (S, n) simulated ones."""
        rows = self.rows.take(held.positions)
        targets = encode_targets(rows.y, held.outputs)[None] if simulated is None else simulated
        weights = self.rows.importance()[held.positions]
        if not weights.any():  # rows that all weigh nothing can still rank candidates
            weights = np.ones(len(rows))
        sample = Sample(held.outputs, targets, rows.groups, weights)
        return Objective(self.settings, self.calibration_count, sample)

    def default_score(self, held: HeldOut, objective: Objective) -> Score:
        """The user's score, with the units of its knobs taken from the held-out rows."""
        score = self.settings.candidates.default_score(held.score_name, held.outputs)
        return score.anchored(held.outputs, objective.sample.targets[0])


def outputs_for(
    settings: Settings,
    model: Model,
    rows: Rows,
    score_name: str | None,
    classes: np.ndarray | None,
) -> Outputs:
    """A fitted model's outputs, with a column for each of the classes. A frozen model is not run again."""
    if rows.outputs is not None:
        return rows.outputs
    return replace(model, classes=classes).outputs(rows.X, settings.guarantee.confidence, score_name)


def _layout(held: HeldOut) -> tuple:
    return held.score_name, [name for name, values in vars(held.outputs).items() if values is not None]
