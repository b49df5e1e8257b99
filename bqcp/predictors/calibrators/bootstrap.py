"""The jackknife+ after bootstrap (Kim, Xu and Barber 2020): the jackknife+ of a bagged model, with no refit.

The members that never saw row i stand in for the model fitted without it. Their mean scores row i, and with
that score as its threshold gives each new row one set. As in CV+, the result is a vote of those n sets.
"""

import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator

from bqcp.conformal.outputs import Outputs, concatenate, row_blocks
from bqcp.conformal.sets import IntervalSets, LabelSets, Sets
from bqcp.conformal.targets import encode_targets
from bqcp.conformal.threshold import check_scores, checked_rank, conformal_rank
from bqcp.models.adapt import adapt
from bqcp.models.estimators import SCORES_WITH_A_SCALE, is_bagged, last_step, member_predictions, out_of_bag
from bqcp.models.precomputed import complete_outputs
from bqcp.models.protocols import UserModel
from bqcp.predictors.arguments import rows_hash, table_length
from bqcp.predictors.fitted_model import FittedModel
from bqcp.predictors.parts import Batch, Parts
from bqcp.tables.containers import TableLike, take_rows

_PREDICTIONS_AT_ONCE = 1 << 22  # rows times members times classes
_PAIRS_AT_ONCE = 1 << 18  # new rows times fitted rows times classes


@dataclass(frozen=True, eq=False)
class BootstrapCalibrator:
    name: ClassVar[str] = "jackknife+ab"
    supports: ClassVar[frozenset[str]] = frozenset()
    calibration: ClassVar[None] = None

    unseen: np.ndarray  # (n, B) whether each member was fitted without each scored row
    scores: np.ndarray  # (n,)

    @classmethod
    def calibrate(cls, parts: Parts, batch: Batch) -> Parts:
        model = _fitted_on(parts, batch)
        ensemble, rows = last_step(model.estimator, model.arrange(batch.X))
        if not is_bagged(ensemble):
            raise TypeError(
                f"method={cls.name!r} needs scikit-learn's random forest, extra trees or bagging, got "
                f"{type(ensemble).__name__}; wrap it in a BaggingRegressor or BaggingClassifier, or use 'cv+'"
            )
        _warn_if_wrapped(model.estimator, ensemble)
        unseen = out_of_bag(ensemble, rows)
        is_scored = _rows_left_out(unseen)
        parts = replace(parts, model=model)
        outputs = concatenate(
            [
                _outputs(parts, np.einsum("nb,nbk->nk", _shares(unseen[block]), moments), centre)
                for block, moments, centre in _member_moments(parts, ensemble, rows)
            ]
        )
        targets, score = encode_targets(batch.y, outputs), parts.resolve_score(outputs)
        scores = check_scores(score.scores(outputs[is_scored], targets[is_scored], parts.guarantee.seed))
        checked_rank(len(scores), parts.guarantee.confidence)
        return parts.calibrated(model, score, cls(unseen[is_scored], scores), batch.X)

    def sets(self, parts: Parts, batch: Batch) -> list[Sets]:
        count, own = len(self.scores), parts.guarantee.confidence
        ranks = [
            (conformal_rank if level == own else checked_rank)(count, level) for level in batch.confidences
        ]
        each: list[Sets]
        if parts.classes is None:
            each = [IntervalSets(bounds) for bounds in self._bounds(parts, batch.X, ranks)]
        else:
            below = self._count_below_labels(parts, batch.X)
            each = [LabelSets(below < rank, parts.classes) for rank in ranks]

        def best(rows: np.ndarray) -> np.ndarray:
            return parts.score.best(parts.outputs(take_rows(batch.X, rows)), parts.guarantee.seed)

        return [parts.guarantee.finish(sets, Outputs(), best) for sets in each]

    def p_values(self, parts: Parts, batch: Batch) -> np.ndarray:
        count, rows = len(self.scores), table_length(batch.X)
        if parts.classes is not None:
            table = (count + 1 - self._count_below_labels(parts, batch.X)) / (count + 1)
            if batch.y is None:
                return table
            return table[
                np.arange(rows), encode_targets(batch.y, Outputs(probabilities=table, classes=parts.classes))
            ]
        y, below = encode_targets(batch.y, Outputs(prediction=np.zeros(rows))), np.empty(rows)
        for block, outputs in self._pairs(parts, batch.X):
            scores = parts.score.scores(outputs, np.repeat(y[block], count), parts.guarantee.seed)
            below[block] = np.count_nonzero(self.scores < scores.reshape(-1, count), axis=1)
        return parts.guarantee.rule_out((count + 1 - below) / (count + 1), Outputs(), y)

    def to_state(self) -> dict[str, Any]:
        return dict(vars(self))

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls(**state)

    def _bounds(self, parts: Parts, X: TableLike, ranks: list[int]) -> np.ndarray:
        """(ranks, m, 2) the rank-th highest of each new row's n lower ends, and lowest of its upper ends."""
        count, signs = len(self.scores), np.array([-1, 1])
        bounds = np.empty((len(ranks), table_length(X), 2))
        for block, outputs in self._pairs(parts, X):
            sets: Any = parts.score.sets(outputs, np.resize(self.scores, len(outputs)))
            reach = np.full((len(block), count + 1, 2), np.inf)  # the last is for a rank past n
            ends = signs * sets.hull().reshape(-1, count, 2)
            reach[:, :-1] = np.where(np.isnan(ends), -np.inf, ends)
            reach.sort(axis=1)
            bounds[:, block] = signs * reach[:, np.array(ranks, dtype=int) - 1].swapaxes(0, 1)
        return bounds

    def _count_below_labels(self, parts: Parts, X: TableLike) -> np.ndarray:
        """(m, K) how many fitted rows score below each label, each judged by the members without it."""
        score: Any = parts.score
        assert parts.classes is not None
        below = np.empty((table_length(X), len(parts.classes)), dtype=np.intp)
        for block, outputs in self._pairs(parts, X):
            table = score.label_scores(outputs, parts.guarantee.seed).reshape(
                len(block), len(self.scores), -1
            )
            below[block] = np.count_nonzero(self.scores[:, None] < table, axis=1)
        return below

    def _pairs(self, parts: Parts, X: TableLike) -> Iterator[tuple[np.ndarray, Outputs]]:
        """A few new rows' positions at a time, and each one's n outputs: one without each fitted row."""
        if not table_length(X):
            return
        features, shares = parts.model.features, _shares(self.unseen)
        with nullcontext(X) if features is None else features.matched(X) as arranged:
            for block, moments, centre in _member_moments(parts, *last_step(parts.model.estimator, arranged)):
                for few in row_blocks(len(moments), len(shares) * moments.shape[2], _PAIRS_AT_ONCE):
                    means = (shares @ moments[few]).reshape(-1, moments.shape[2])
                    positions = block.start + np.arange(few.start, few.stop)
                    yield positions, _outputs(parts, means, np.repeat(centre[few], len(shares)))


def _fitted_on(parts: Parts, batch: Batch) -> FittedModel:
    """The model as it is if it is fitted, and otherwise a clone that is fitted on these rows."""
    model, guarantee, task = parts.model, parts.guarantee, parts.task
    if model.fitted_on not in (None, rows_hash(model.arrange(batch.X), batch.y, task)):
        raise ValueError("method='jackknife+ab' needs the very rows that the model was fitted on")
    if not model.is_users:
        raise TypeError("method='jackknife+ab' needs a bagged scikit-learn model; use method='cv+'")
    try:
        adapt(model.estimator).outputs(take_rows(model.arrange(batch.X), slice(1)), task)
    except NotFittedError:
        estimator = adapt(model.estimator).fit(batch.X, batch.y, task, seed=guarantee.seed)
        model = FittedModel(estimator, task, fitted_on=rows_hash(batch.X, batch.y, task))
    return replace(model, classes=adapt(model.estimator).classes)


def _warn_if_wrapped(estimator: UserModel, ensemble: UserModel) -> None:
    if (estimator.estimator if isinstance(estimator, FrozenEstimator) else estimator) is not ensemble:
        warnings.warn(
            f"the {type(estimator).__name__} around the ensemble was fitted on all rows, so the guarantee is "
            "approximate, and lost if it learned from their targets; bag all of it, or use method='cv+'",
            stacklevel=4,
        )


def _rows_left_out(unseen: np.ndarray) -> np.ndarray:
    """(n,) whether some member never saw each row. The draws ignore the data, so others can be skipped."""
    is_left_out = unseen.max(axis=1)
    if not is_left_out.any():
        raise ValueError("every member saw every row, so none can be scored; set bootstrap=True")
    if not is_left_out.all():
        warnings.warn(
            f"every member saw {np.count_nonzero(~is_left_out):,} of the rows, which cannot be scored; more "
            "members would give smaller sets",
            stacklevel=4,
        )
    return is_left_out


def _shares(unseen: np.ndarray) -> np.ndarray:
    """(n, B) weights that average the members which never saw each row."""
    return unseen / np.maximum(unseen.sum(axis=1, keepdims=True), 1)


def _member_moments(
    parts: Parts, ensemble: UserModel, X: TableLike
) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """For each block of b rows, the (b, B, k) values to average over members, and their (b,) centres.

    They are probabilities, or else each prediction's offset from the centre and its square.
    """
    width = len(ensemble.estimators_) * (2 if parts.classes is None else len(parts.classes))
    for block in row_blocks(table_length(X), width, _PREDICTIONS_AT_ONCE):
        table = member_predictions(ensemble, take_rows(X, block))
        centre = table[:, :, 0].mean(axis=1)
        if parts.classes is None:
            table = (table - centre[:, None, None]) ** [1, 2]
        yield block, table, centre


def _outputs(parts: Parts, means: np.ndarray, centre: np.ndarray) -> Outputs:
    """Outputs from the (n, k) means of `_member_moments`. The scale is the members' standard deviation."""
    if parts.classes is not None:
        # Votes often tie exactly, and the order of a sum must not decide such a tie.
        return Outputs(probabilities=means.astype(np.float32), classes=parts.classes)
    name, offset = parts.score_name, means[:, 0]
    scale = np.sqrt(np.maximum(means[:, 1] - offset**2, 0)) if name in SCORES_WITH_A_SCALE else None
    return complete_outputs(
        Outputs(centre + offset, scale), confidence=parts.guarantee.confidence, score=name
    )
