"""Sets from thresholds, and the numbers kept of each row, by which its label is judged without the model."""

from typing import NamedTuple, Protocol, cast

import numpy as np
from numpy.typing import ArrayLike

from bqcp.conformal.box_score import BOX_FIELDS
from bqcp.conformal.density import NormalMixture
from bqcp.conformal.label_scores import LabelScore, worst_true
from bqcp.conformal.outputs import Outputs
from bqcp.conformal.residuals import BandResiduals, MixtureResiduals, ResidualMap, ScaledResiduals
from bqcp.conformal.sets import BoxSets, CountSets, IntervalSets, LabelSets, Sets
from bqcp.conformal.support import Support
from bqcp.conformal.targets import check_targets, encode_targets, target_table
from bqcp.streaming.setup import StreamSetup

_LARGEST_RESIDUAL = 1e100  # so that sums of them stay finite
_SCALED, _BAND, _MIXTURE = range(3)


class Verdicts(NamedTuple):
    """What n labels showed."""

    scores: np.ndarray
    below: np.ndarray  # whether each fell short of the lower threshold
    above: np.ndarray
    missed: np.ndarray  # whether it was outside the set, which may have been given a best target


class Scoring(Protocol):
    def issue(self, outputs: Outputs, low: np.ndarray, high: np.ndarray) -> tuple[Sets, np.ndarray]:
        """The sets at (n, 1) thresholds, or at (n, K) for K classes, and an (n, width) record of the rows."""

    def no_sets(self) -> Sets:
        """The sets of no rows."""

    def encode(self, y: ArrayLike) -> np.ndarray:
        """Checked targets, as `targets.py` encodes them."""

    def judge(self, records: np.ndarray, y: np.ndarray, high: np.ndarray) -> Verdicts:
        """Compare encoded targets with the sets of these records, whose upper thresholds were (n,) `high`."""


def scoring_for(setup: StreamSetup) -> Scoring:
    if setup.task == "boxes":
        return BoxScoring(setup)
    return IntervalScoring(setup) if setup.task == "regression" else LabelScoring(setup)


class IntervalScoring:
    """One interval a row, between two thresholds on the signed residual.

    A record is the ends at those thresholds, the ends of the set, whether it holds only whole numbers, and
    the map from a target to its residual.
    """

    def __init__(self, setup: StreamSetup) -> None:
        self._score, self._guarantee = setup.score, setup.guarantee

    def issue(self, outputs: Outputs, low: np.ndarray, high: np.ndarray) -> tuple[Sets, np.ndarray]:
        residuals = self._score.residual_map(outputs)
        parameters = _flatten(residuals)
        records = np.empty((len(outputs), 5 + parameters.shape[1]))
        records[:, 0], records[:, 1] = residuals.targets(low[:, 0]), residuals.targets(high[:, 0])

        def best(rows: np.ndarray) -> np.ndarray:
            return self._score.best(outputs[rows], self._guarantee.seed)

        sets = cast(IntervalSets, self._guarantee.finish(IntervalSets(records[:, :2].copy()), outputs, best))
        records[:, 2:4], records[:, 4], records[:, 5:] = sets.hull(), isinstance(sets, CountSets), parameters
        return sets, records

    def no_sets(self) -> Sets:
        return IntervalSets(np.empty((0, 2)))

    def encode(self, y: ArrayLike) -> np.ndarray:
        targets = check_targets(y, "regression")
        if targets.ndim != 1:
            raise ValueError(f"y must have shape (rows,), got {targets.shape}")
        self._guarantee.support_of().check(targets)
        return targets + 0.0  # which turns -0 into 0

    def judge(self, records: np.ndarray, y: np.ndarray, high: np.ndarray) -> Verdicts:
        if records[:, 4].any():
            Support.of(self._guarantee.support, whole=True).check(y)
        scores = signed_scores(_unflatten(records[:, 5:]), y)
        covered = (records[:, 2] <= y) & (y <= records[:, 3])
        return Verdicts(scores, y < records[:, 0], y > records[:, 1], ~covered)


class BoxScoring:
    """A box for several real targets, at one threshold on its score.

    A record has a line for each target: the ends of its side, and the model's outputs, NaN where it has none.
    """

    def __init__(self, setup: StreamSetup) -> None:
        assert setup.classes is not None
        self._score, self._guarantee, self._names = setup.score, setup.guarantee, setup.classes

    def issue(self, outputs: Outputs, low: np.ndarray, high: np.ndarray) -> tuple[Sets, np.ndarray]:
        sets = cast(BoxSets, self._guarantee.sets(self._score, outputs, high[:, 0]))
        absent = np.full((len(outputs), len(self._names)), np.nan)
        fields = [absent if (table := getattr(outputs, name)) is None else table for name in BOX_FIELDS]
        records = np.dstack([sets.hull(), *fields])
        return sets, records.reshape(len(outputs), len(self._names) * records.shape[2])

    def no_sets(self) -> Sets:
        return BoxSets([IntervalSets(np.empty((0, 2))) for _ in self._names], self._names)

    def encode(self, y: ArrayLike) -> np.ndarray:
        targets = target_table(y, self._names)
        self._guarantee.support_of().check(targets)
        return targets + 0.0

    def judge(self, records: np.ndarray, y: np.ndarray, high: np.ndarray) -> Verdicts:
        lows, highs, *fields = np.moveaxis(records.reshape(*y.shape, -1), 2, 0)
        given = {
            name: table for name, table in zip(BOX_FIELDS, fields, strict=True) if not np.isnan(table).any()
        }
        scores = self._score.scores(Outputs(**given), y)
        covered = ((lows <= y) & (y <= highs)).all(axis=1)
        return Verdicts(scores, np.zeros(len(y), dtype=bool), scores > high, ~covered)


class LabelScoring:
    """The labels whose scores are within a threshold. A record is each label's score, and then the set."""

    def __init__(self, setup: StreamSetup) -> None:
        assert setup.classes is not None
        self._score, self._guarantee = cast(LabelScore, setup.score), setup.guarantee
        self._classes, self._is_multilabel = setup.classes, setup.task == "multilabel"

    def issue(self, outputs: Outputs, low: np.ndarray, high: np.ndarray) -> tuple[Sets, np.ndarray]:
        seed = self._guarantee.seed
        table = self._score.label_scores(outputs, seed)
        plain = LabelSets(table <= high, outputs.labels, outputs.multilabel)
        sets = self._guarantee.finish(plain, outputs, lambda rows: self._score.best(outputs[rows], seed))
        return sets, np.hstack([table, cast(LabelSets, sets).mask])

    def no_sets(self) -> Sets:
        return LabelSets(np.empty((0, len(self._classes)), dtype=bool), self._classes, self._is_multilabel)

    def encode(self, y: ArrayLike) -> np.ndarray:
        table = np.broadcast_to(0.0, (len(check_targets(y, self._task)), len(self._classes)))
        outputs = Outputs(probabilities=table, classes=self._classes, multilabel=self._is_multilabel)
        return encode_targets(y, outputs).astype(bool if self._is_multilabel else np.int64)

    def judge(self, records: np.ndarray, y: np.ndarray, high: np.ndarray) -> Verdicts:
        table, mask = np.hsplit(records, 2)
        if self._is_multilabel:
            scores, missed = worst_true(table, y), (y & (mask == 0)).any(axis=1)
        else:
            scores, missed = table[np.arange(len(y)), y], mask[np.arange(len(y)), y] == 0
        return Verdicts(scores, np.zeros(len(y), dtype=bool), scores > high, missed)

    @property
    def _task(self) -> str:
        return "multilabel" if self._is_multilabel else "classification"


def signed_scores(residuals: ResidualMap, y: np.ndarray) -> np.ndarray:
    return np.minimum(np.maximum(residuals.residuals(y), -_LARGEST_RESIDUAL), _LARGEST_RESIDUAL)


def _flatten(residuals: ResidualMap) -> np.ndarray:
    """(n, width) numbers: the kind of the map, and then its parameters."""
    if isinstance(residuals, MixtureResiduals):
        mixture = residuals.mixture
        kinds = np.full(len(mixture.means), _MIXTURE)
        return np.column_stack([kinds, mixture.weights, mixture.means, mixture.scales])
    assert isinstance(residuals, ScaledResiduals | BandResiduals)
    table = np.empty((len(residuals.centre), 3))
    table[:, 1] = residuals.centre
    if isinstance(residuals, BandResiduals):
        table[:, 0], table[:, 2] = _BAND, residuals.half_width
    else:
        table[:, 0], table[:, 2] = _SCALED, residuals.unit
    return table


def _unflatten(table: np.ndarray) -> ResidualMap:
    if table[0, 0] == _MIXTURE:
        return MixtureResiduals(NormalMixture.restore(*np.hsplit(table[:, 1:], 3)))
    return (BandResiduals if table[0, 0] == _BAND else ScaledResiduals)(table[:, 1], table[:, 2])
