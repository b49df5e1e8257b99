"""A predictor's view of the unlabelled rows: outputs, guesses and set sizes, computed when needed."""

import copy
import warnings
from typing import Any

import numpy as np
import pandas as pd

from bqcp.checks import take_rows
from bqcp.conformal.calibration import Calibration
from bqcp.conformal.labels import plain
from bqcp.conformal.outputs import Outputs
from bqcp.conformal.sets import Sets
from bqcp.labelling.guess import guess_misses
from bqcp.predictors.base import ConformalPredictor
from bqcp.storage.fingerprint import fingerprint

SAMPLE_ROWS = 20_000  # sizes are averaged over these; the model meets other rows only as they are drawn
_PROBE_ROWS = 2_000  # outputs stored to recognise the model
_CHECK_ROWS = 32  # outputs recomputed to notice a change under way


class Pool:
    """Rows by position, and a private copy of the predictor, which need not be calibrated."""

    def __init__(self, predictor: Any, rows: Any, seed: int) -> None:
        self._predictor = predictor = _private_copy(predictor)
        self.guarantee = predictor._guarantee()
        self._rows = pd.DataFrame(rows) if isinstance(rows, dict) else rows
        self.count = predictor._count(self._rows)
        if self.count == 0:
            raise ValueError("the pool has no rows")
        if self.count <= SAMPLE_ROWS:
            self._sampled = np.arange(self.count)
            self.sample = predictor._outputs(self._rows)[self._sampled]
        else:
            if isinstance(predictor._model_as_it_is(), str):
                predictor._outputs(self._rows)  # finds a bad row now, before labels are paid for
            shuffled = np.random.RandomState(np.random.PCG64([seed, 3])).permutation(self.count)
            self._sampled = shuffled[:SAMPLE_ROWS].copy()
            self.sample = predictor._outputs(take_rows(self._rows, self._sampled))
        self.score = predictor._resolved_score(self.sample)
        self.probe = _summarise(self.sample[:_PROBE_ROWS])
        self._sizes: dict[float, float] = {}
        self.size(np.inf)  # fails now if the score needs an output that the model does not give

    def identity(self) -> dict[str, Any]:
        """What must stay the same for stored labels to be used, beside `probe`."""
        classes, score = self.sample.classes, self.score
        return {
            "pool": {"rows": self.count, "hash": fingerprint(self._rows)},
            "classes": None if classes is None else [plain(label) for label in classes],
            "conformity_score": {"name": score.name, "hash": fingerprint([score, score._anchor])},
            "allow_empty": bool(self._predictor.allow_empty),
            "predictor's seed": self.guarantee.seed,
        }

    def matches(self, probe: np.ndarray) -> bool:
        """Whether these are the first rows of `self.probe`, but for another machine's rounding."""
        own = self.probe[: len(probe)]
        room = 1e-4 * self.probe.std(axis=0) + 1e-13 * np.abs(own)
        return probe.shape == own.shape and bool((np.abs(probe - own) <= room).all())

    def outputs(self, rows: np.ndarray) -> Outputs:
        if self.count <= SAMPLE_ROWS:
            return self.sample[rows]
        self._check_unchanged()
        return self._predictor._outputs(take_rows(self._rows, rows))

    def sets(self, outputs: Outputs, threshold: float) -> Sets:
        return self.score.sets(outputs, threshold, self.guarantee.seed, self._predictor.allow_empty)

    def guess(self, rows: np.ndarray, threshold: float) -> np.ndarray:
        """(m,) the model's own chance of a miss."""
        parts = (self.outputs(rows[at : at + SAMPLE_ROWS]) for at in range(0, len(rows), SAMPLE_ROWS))
        return np.concatenate([guess_misses(part, self.sets(part, threshold)) for part in parts])

    def size(self, threshold: float) -> float:
        """The mean size of the sample's sets."""
        if threshold not in self._sizes:
            self._sizes[threshold] = float(self.sets(self.sample, threshold).size.mean())
        return self._sizes[threshold]

    def calibrated(self, threshold: float, labels: int, assurance: float) -> ConformalPredictor:
        """A new predictor with this threshold."""
        model = self._predictor._model_as_it_is()
        if not isinstance(model, str):
            self._check_unchanged()
        predictor = copy.copy(self._predictor)
        predictor._notes = copy.deepcopy(self._predictor._notes)
        predictor.assurance = assurance
        return predictor._install(
            model=model,
            score=copy.deepcopy(self.score),
            calibration=Calibration.fixed(threshold, labels),
            classes=self.sample.classes,
            task=self._predictor._task,
        )

    def _check_unchanged(self) -> None:
        outputs = self._predictor._outputs(take_rows(self._rows, self._sampled[:_CHECK_ROWS]))
        if not self.matches(_summarise(outputs)):
            raise ValueError(
                "the model or the pool has changed since the loop began, or the model's outputs are random; "
                "the labels certify only the outputs that it had then"
            )


def _private_copy(predictor: Any) -> ConformalPredictor:
    if not isinstance(predictor, ConformalPredictor):
        raise TypeError(
            f"predictor must be a ConformalClassifier or ConformalRegressor, got {type(predictor).__name__}; "
            "wrap the model in one"
        )
    if predictor._method is not None:
        raise ValueError(
            f"a predictor calibrated with method={predictor._method.name!r} has no threshold to certify; "
            "pass one that is uncalibrated, or calibrated with method='split'"
        )
    if hasattr(predictor, "calibration_") and isinstance(predictor.threshold_, dict):
        warnings.warn(
            "the loop certifies one threshold for all rows, in place of this predictor's threshold for each "
            "group or class",
            stacklevel=4,
        )
    predictor = copy.copy(predictor)
    if predictor.loss == "false_negative_rate" and not hasattr(predictor, "model_"):
        predictor._task = "multilabel"
    return predictor


def _summarise(outputs: Outputs) -> np.ndarray:
    """(n, f) a few numbers a row that change if its outputs do."""
    columns = [outputs.prediction, outputs.scale, outputs.lower, outputs.upper]
    if outputs.probabilities is not None:
        columns.append(outputs.probabilities @ np.cos(np.arange(outputs.probabilities.shape[1])))
    if outputs.density is not None:
        columns.append(outputs.density.knots().mean(axis=1))
    table = np.column_stack([column for column in columns if column is not None])
    return np.nan_to_num(table.astype(float), posinf=0, neginf=0)
