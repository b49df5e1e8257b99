"""The unlabelled rows as a predictor sees them. The model meets a row only when it is needed, and once."""

import copy
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd

from bqcp.checks import name_rows
from bqcp.conformal.calibration import Calibration
from bqcp.conformal.outputs import Outputs, concatenate
from bqcp.conformal.scores import score_identity
from bqcp.conformal.sets import Sets
from bqcp.conformal.tasks import MULTILABEL
from bqcp.labelling.draws import shuffled_order
from bqcp.labelling.loss_model import miss_probability
from bqcp.models.model import Calls
from bqcp.predictors.assembly import assemble
from bqcp.predictors.base import ConformalPredictor
from bqcp.predictors.correction import Correction
from bqcp.predictors.parts import Parts
from bqcp.predictors.probe import PROBE_ROWS, summarise
from bqcp.predictors.split import SplitCalibrator, with_thresholds
from bqcp.storage.fingerprint import fingerprint
from bqcp.storage.identity import agree
from bqcp.tables.containers import TableLike, count_rows, take_rows
from bqcp.tables.labels import plain

# Set sizes are means over the first rows of the shuffled pool. Precomputed outputs are free, so many count.
# For a model, the rows that the loop has drawn count, and more only if a target size must be judged.
_SIZE_ROWS_PRECOMPUTED, _MOST_SIZE_ROWS, _SIZE_ROWS_FOR_TARGET = 20_000, 2_000, 1_000
_STORED_ROWS = 128  # rows whose outputs a new store keeps, to recognise the model
_LARGE_POOL = 20_000  # the format takes those rows from the top of a pool up to this size, and else at random
_ROWS_BETWEEN_CHECKS = 256  # the model is checked for a change whenever it has met this many new rows


class Pool:
    """Rows by position, with the parts of a predictor, which need not be calibrated.

    Attributes:
        layout: the outputs of a few rows, which show the classes and what the model gives.
    """

    def __init__(self, predictor: ConformalPredictor, rows: TableLike, seed: int, has_target: bool) -> None:
        self._parts, self._notes = _usable_parts(predictor), predictor.notes
        self._rows = pd.DataFrame(rows) if _is_flat_table(rows, self._parts) else rows
        self.guarantee, self.count = self._parts.guarantee, count_rows(self._rows)
        if self.count == 0:
            raise ValueError("the pool has no rows")
        self._seed, self._size_rows = seed, shuffled_order(self.count, seed)[:_SIZE_ROWS_PRECOMPUTED].copy()
        self._fewest_size_rows = _SIZE_ROWS_FOR_TARGET if has_target else PROBE_ROWS
        self._sizes: dict[tuple[float, int], float] = {}
        # The outputs of each call of the model, and for each row its call and its place there, or -1.
        self._batches: list[Outputs] = []
        self._batch_of, self._place_of = np.full((2, self.count), -1)
        self._unchecked_rows = 0

        if self._parts.model.is_precomputed:  # this finds a bad row now, before any label is paid for
            self._keep(np.arange(self.count), self._parts.outputs(self._rows))
        self.layout = self.outputs(self._size_rows[:PROBE_ROWS])
        self.score = self._parts.resolve_score(self.layout)
        self.sets(self.layout, np.inf)  # fails now if the score needs an output that the model does not give
        nothing, probe_rows = Calibration.fixed(np.inf, 0), self.rows(self._size_rows[:PROBE_ROWS])
        self._parts = with_thresholds(self._parts, self.score, nothing, probe_rows, self.layout)

    @property
    def model_calls(self) -> int:
        """How many rows the model has been given."""
        return self._parts.model.calls.rows

    def identity(self) -> dict[str, object]:
        """What must stay the same for stored labels to be used, apart from the model."""
        classes, guarantee = self.layout.classes, self.guarantee
        return {
            "pool": {"rows": self.count, "hash": fingerprint(self._rows)},
            "classes": None if classes is None else [plain(label) for label in classes],
            "conformity_score": {"name": self.score.name, "hash": fingerprint(score_identity(self.score))},
            "allow_empty": bool(guarantee.allow_empty),
            "predictor's seed": guarantee.seed,
        }

    def model_summary(self, rows: int = _STORED_ROWS) -> np.ndarray:
        """A few numbers for each of some rows, by which a store recognises the model."""
        large = self.count > _LARGE_POOL
        order = shuffled_order(self.count, [self._seed, 3]) if large else np.arange(self.count)
        return summarise(self.outputs(order[:rows]))

    def has_model_of(self, stored: np.ndarray) -> bool:
        """Whether the model predicts as the one did whose summary was stored."""
        assert self._parts.recogniser is not None
        return agree(stored, self.model_summary(len(stored)), self._parts.recogniser.noise)

    def rows(self, positions: np.ndarray) -> TableLike:
        return take_rows(self._rows, positions)

    def outputs(self, rows: np.ndarray) -> Outputs:
        """The model's outputs for these positions, of which there is at least one."""
        self.evaluate(rows)
        by_batch = np.argsort(self._batch_of[rows], kind="stable")
        groups = np.split(rows[by_batch], np.flatnonzero(np.diff(self._batch_of[rows[by_batch]])) + 1)
        parts = [self._batches[self._batch_of[group[0]]][self._place_of[group]] for group in groups]
        return parts[0] if len(parts) == 1 else concatenate(parts)[np.argsort(by_batch)]

    def evaluate(self, rows: np.ndarray) -> None:
        """Call the model on those of these positions that it has not met."""
        new = np.unique(rows[self._batch_of[rows] < 0])
        if len(new) == 0:
            return
        if self._unchecked_rows + len(new) >= _ROWS_BETWEEN_CHECKS:
            self._check_model()
        else:
            self._unchecked_rows += len(new)
        try:
            self._keep(new, self._parts.outputs(self.rows(new)))
        except ValueError as error:
            if isinstance(named := getattr(error, "rows", None), np.ndarray):  # those of a failed solve
                vars(error)["rows"] = new[named]
                is_named = np.isin(np.arange(self.count), new[named])
                error.add_note(f"X was a part of the pool. In the pool, that is {name_rows(is_named)}.")
            raise

    def sets(self, outputs: Outputs, threshold: float) -> Sets:
        return self.guarantee.sets(self.score, outputs, threshold)

    def scores(self, outputs: Outputs, targets: np.ndarray) -> np.ndarray:
        """(m,) the conformity scores of encoded targets."""
        return self.score.scores(outputs, targets, self.guarantee.seed)

    def losses(self, sets: Sets, targets: np.ndarray) -> np.ndarray:
        """(m,) the predictor's own loss for encoded targets, as a share of its bound."""
        return self.guarantee.losses(sets, targets) / self.guarantee.max_loss

    def loss_features(self, rows: np.ndarray, threshold: float) -> np.ndarray:
        """(m, 1) the model's own probability of a miss."""
        outputs = self.outputs(rows)
        return miss_probability(outputs, self.sets(outputs, threshold))[:, None]

    def mean_size(self, threshold: float, rows_drawn: int) -> float:
        """The mean set size over a random sample of the pool, which grows with the rows drawn."""
        count = min(max(rows_drawn, self._fewest_size_rows), _MOST_SIZE_ROWS)
        count = _SIZE_ROWS_PRECOMPUTED if self._parts.model.is_precomputed else count
        if (threshold, count) not in self._sizes:
            outputs = self.outputs(np.sort(self._size_rows[:count]))
            self._sizes[threshold, count] = float(self.sets(outputs, threshold).size.mean())
        return self._sizes[threshold, count]

    def predictor(self, threshold: float, labels: int, assurance: float) -> ConformalPredictor:
        """A new predictor with this threshold."""
        self._check_model()
        parts, score = self._parts, copy.deepcopy(self.score)
        assert isinstance(parts.calibrator, SplitCalibrator)
        certified = replace(
            parts,
            model=replace(parts.model, calls=Calls()),
            guarantee=replace(self.guarantee, assurance=assurance),
            conformity_score=score if parts.conformity_score is self.score else parts.conformity_score,
            resolved_score=score,
            calibrator=replace(parts.calibrator, calibration=Calibration.fixed(threshold, labels)),
        )
        return assemble(certified, self._notes)

    def _keep(self, rows: np.ndarray, outputs: Outputs) -> None:
        self._batch_of[rows], self._place_of[rows] = len(self._batches), np.arange(len(rows))
        self._batches.append(outputs)

    def _check_model(self) -> None:
        if self._parts.model_change():
            raise ValueError(
                "the model has changed since the loop began, and the labels certify only the outputs that it "
                "had then; go back to that model"
            )
        self._unchecked_rows = 0


def _is_flat_table(rows: TableLike, parts: Parts) -> bool:
    """Whether this dict of columns goes to the model as a frame. A simulator gets the user's own arrays."""
    if not isinstance(rows, dict) or parts.model.solver is not None:
        return False
    return all(getattr(column, "ndim", 1) <= 1 for column in rows.values())


def _usable_parts(predictor: ConformalPredictor) -> Parts:
    if not isinstance(predictor, ConformalPredictor):
        raise TypeError(
            "predictor must be a ConformalClassifier or a ConformalRegressor, "
            f"got {type(predictor).__name__}; wrap the model in one"
        )
    parts = predictor.current_parts()
    is_new_multilabel = predictor.loss == "false_negative_rate" and not hasattr(predictor, "model_")
    task = MULTILABEL if is_new_multilabel and not parts.task.is_real else parts.task
    Correction.BETTING.check(task, parts.guarantee, None)
    if parts.calibrator is not None:
        parts.calibrator.correction.require("threshold")
    if parts.calibration is not None and isinstance(predictor.threshold_, dict):
        warnings.warn(
            "the loop certifies one threshold for all rows, in place of this predictor's threshold for each "
            "group or class",
            stacklevel=4,
        )
    return replace(parts, model=replace(parts.model, task=task, calls=Calls()))
