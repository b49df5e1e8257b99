"""The correction: from rows that nothing was fitted or tuned on to thresholds that carry a guarantee."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bqcp.conformal.distributions import Distributions, SplitSystem
from bqcp.conformal.fitted import Calibration, WeightedScores, add_offsets
from bqcp.conformal.guarantee import Guarantee
from bqcp.conformal.interval_scores import TwoTailed
from bqcp.conformal.label_scores import LabelScore, worst_true
from bqcp.conformal.nested import Score
from bqcp.conformal.outputs import Outputs
from bqcp.conformal.risk import is_controlled, no_threshold_holds, smallest_threshold
from bqcp.conformal.targets import has_several_targets
from bqcp.conformal.threshold import check_scores, check_weights, order_statistic, rows_needed, too_few_rows
from bqcp.conformal.venn_abers import VennAbers
from bqcp.limits import check_limit
from bqcp.tables.labels import factorize, name_labels, plain, positions, rows_by_code

__all__ = ["Calibration", "Guarantee", "calibrate", "fewest_rows", "tail_levels"]


@dataclass(frozen=True)
class _Strata:
    """The L groups or classes, and the entries that belong to them. A multilabel row may have several."""

    by: str | None
    labels: list
    codes: np.ndarray  # (m,) each entry's label
    rows: np.ndarray | slice  # each entry's row
    offsets: np.ndarray | None  # (L,) if one correction is shared

    @property
    def shared(self) -> bool:
        return self.offsets is not None

    @property
    def separate(self) -> bool:
        return self.by is not None and not self.shared

    @property
    def shifts(self) -> np.ndarray:
        return np.zeros(len(self.labels)) if self.offsets is None else self.offsets

    def members(self) -> list:
        """The entries behind each correction."""
        return rows_by_code(self.codes, len(self.labels)) if self.separate else [slice(None)]


def calibrate(
    score: Score,
    outputs: Outputs,
    y: np.ndarray,
    guarantee: Guarantee,
    *,
    groups: ArrayLike | None = None,
    per_class: bool = False,
    weights: ArrayLike | None = None,
    offsets: Mapping | None = None,
    floor: float | Mapping | None = None,
    warn: bool = True,
) -> Calibration:
    """Thresholds with which the score's sets meet the guarantee.

    Args:
        y: (n,) encoded targets, or the (n, K) table of a multilabel task.
        groups, per_class: give each of the (n,) group labels, or each class, a threshold of its own.
        weights: (n,) likelihood ratios under covariate shift.
        offsets: a threshold for each group or class, all moved by one shared correction, so that the
            guarantee is marginal. A label that is left out takes the median offset.
        floor: a number, or one for each label, that thresholds are raised to.
        warn: whether to warn of an infinite threshold.
    """
    if len(y) != len(outputs):
        raise ValueError(f"X has {len(outputs):,} rows but y has {len(y):,}")
    guarantee.support_of(outputs).check(y)
    strata = _strata(outputs, y, groups, per_class, offsets)
    floors = _per_label(floor, strata.labels, -math.inf)
    counts = np.bincount(strata.codes, minlength=len(strata.labels)) if strata.by else np.array([len(y)])
    scores, weighted = _scores(score, outputs, y, guarantee.seed, strata), None
    if weights is not None:
        weighted = _weighted(
            score, scores, guarantee, strata, check_weights("weights", weights, len(y)), floors
        )
        table = weighted.typical_thresholds()
    else:
        if guarantee.loss is None:
            deltas = _cover(score, scores, guarantee, strata)
        else:
            deltas = _control_risk(score, outputs, y, scores.max(axis=1), guarantee, strata)
        deltas = np.broadcast_to(deltas, (len(counts), deltas.shape[1]))
        table = np.maximum(add_offsets(deltas, strata.shifts), floors[:, None])
    calibration = Calibration(strata.by, strata.labels, table, counts, weighted)
    if weighted is None:  # otherwise that holds the scores itself
        codes = strata.codes if strata.separate else None
        calibration = replace(calibration, scores=scores, codes=codes, offsets=strata.offsets, floors=floors)
    if warn:
        warn_if_infinite(score, guarantee, calibration)
    if outputs.probabilities is not None:
        return replace(calibration, venn_abers=None if weighted else VennAbers.of(outputs, y))
    return replace(calibration, residuals=signed_residuals(score, outputs, y))


def signed_residuals(score: Score, outputs: Outputs, y: np.ndarray) -> np.ndarray | None:
    """(n,) residuals of one real target; None if the outputs have no centre to measure them from."""
    has_centre = outputs.prediction is not None
    return score.residual_map(outputs).residuals(y) if has_centre and y.ndim == 1 else None


def _strata(
    outputs: Outputs, y: np.ndarray, groups: ArrayLike | None, per_class: bool, offsets: Mapping | None
) -> _Strata:
    rows: np.ndarray | slice = slice(None)
    if per_class:
        if groups is not None or outputs.probabilities is None:
            raise ValueError("calibration by class needs a classifier, and cannot be combined with groups")
        by, labels, codes = "class", [plain(label) for label in outputs.labels], y
        if outputs.multilabel:
            rows, codes = np.nonzero(y)
    elif groups is not None:
        by, (codes, labels) = "group", factorize("by", groups, len(y))
        check_limit("groups", len(labels))
        extra = [plain(label) for label in offsets or ()]
        labels += [label for label, code in zip(extra, positions(extra, labels), strict=True) if code < 0]
    else:
        return _Strata(None, [None], np.zeros(len(y), dtype=np.intp), rows, None)
    if offsets is None:
        return _Strata(by, labels, codes, rows, None)
    usable = {label: value for label, value in offsets.items() if math.isfinite(value)}
    typical = float(np.median(list(usable.values()))) if usable else 0.0
    return _Strata(by, labels, codes, rows, _per_label(usable, labels, typical))


def _per_label(values: float | Mapping | None, labels: list, default: float) -> np.ndarray:
    if not isinstance(values, Mapping):
        return np.full(len(labels), default if values is None else values, dtype=np.float64)
    return np.array([*values.values(), default], dtype=np.float64)[positions(labels, values)]


def tail_levels(score: Any, guarantee: Guarantee, shared: bool) -> tuple[list, float | None]:
    """The confidence of each threshold of a row, and the assurance of each.

    Two tails have one each, unless a loss is controlled or one correction is `shared` among offsets.
    """
    if not isinstance(score, TwoTailed) or shared or guarantee.loss is not None:
        return [guarantee.confidence], guarantee.assurance
    return score.tail_confidences(guarantee.confidence), guarantee.assurance and (1 + guarantee.assurance) / 2


def fewest_rows(score: Any, guarantee: Guarantee, shared: bool) -> int:
    """The fewest calibration rows with which all of a row's thresholds can be finite."""
    confidences, assurance = tail_levels(score, guarantee, shared)
    return guarantee.rows_needed if len(confidences) == 1 else rows_needed(max(confidences), assurance)


def _scores(score: Score, outputs: Outputs, y: np.ndarray, seed: int, strata: _Strata) -> np.ndarray:
    """(m, tails) scores of the entries, or of the rows if the correction is shared, less their offsets."""
    if isinstance(score, TwoTailed) and strata.offsets is None:
        return np.column_stack([check_scores(tail) for tail in score.tail_scores(outputs, y).T])
    if isinstance(score, LabelScore) and outputs.multilabel and strata.by == "class":
        table = score.label_scores(outputs, seed)
        return check_scores(table[y] if strata.separate else worst_true(table - strata.shifts, y))[:, None]
    scores = check_scores(score.scores(outputs, y, seed))
    return (scores if strata.offsets is None else scores - strata.offsets[strata.codes])[:, None]


def _cover(score: Score, scores: np.ndarray, guarantee: Guarantee, strata: _Strata) -> np.ndarray:
    """(L, tails) order statistics, or (1, tails) if shared."""
    confidences, assurance = tail_levels(score, guarantee, strata.shared)
    found = [
        order_statistic(scores[members, tail], confidence, assurance)
        for members in strata.members()
        for tail, confidence in enumerate(confidences)
    ]
    return np.reshape(found, (-1, len(confidences)))


def _weighted(
    score: Score,
    scores: np.ndarray,
    guarantee: Guarantee,
    strata: _Strata,
    weights: np.ndarray,
    floors: np.ndarray,
) -> WeightedScores:
    if guarantee.assurance is not None or guarantee.loss is not None:
        raise ValueError("weights cannot be combined with an assurance or a loss")
    if not weights.any():
        raise ValueError("weights are all zero")
    return WeightedScores(
        scores=scores,
        weights=np.array(weights[strata.rows] if strata.separate else weights),
        confidences=[float(confidence) for confidence in tail_levels(score, guarantee, strata.shared)[0]],
        floors=floors,
        codes=strata.codes if strata.separate else None,
        offsets=strata.shifts,
    )


def _control_risk(
    score: Score, outputs: Outputs, y: np.ndarray, scores: np.ndarray, guarantee: Guarantee, strata: _Strata
) -> np.ndarray:
    """(L, 1) smallest thresholds that control the loss, or (1, 1) if shared."""
    if strata.by == "class" and strata.separate and (callable(guarantee.loss) or outputs.multilabel):
        raise ValueError("a loss cannot be controlled by class, since it depends on the whole set")
    shifts: Any = 0.0
    if strata.offsets is not None:
        shifts = strata.offsets[None] if strata.by == "class" else strata.offsets[strata.codes]
    # With a threshold a class, filling only the empty sets is not nested. Leaving them errs on the safe side.
    if strata.by == "class":
        guarantee = replace(guarantee, allow_empty=True)

    def solve(members: Any) -> float:
        part, targets = outputs[members], y[members]
        if len(targets) < guarantee.rows_needed:
            return math.inf
        return smallest_threshold(
            lambda t: guarantee.losses(guarantee.sets(score, part, t + shifts), targets),
            lambda losses: is_controlled(losses, *guarantee.risk_rule),
            scores[members],
            guarantee.max_loss,
        )

    return np.array([solve(members) for members in strata.members()]).reshape(-1, 1)


def warn_if_infinite(score: Score, guarantee: Guarantee, calibration: Calibration) -> None:
    if np.isposinf(calibration.table).any():
        warnings.warn(_why_infinite(score, guarantee, calibration), stacklevel=5)


def _why_infinite(score: Score, guarantee: Guarantee, calibration: Calibration) -> str:
    assert calibration.ranked is not None
    where, fewest = "", len(calibration.ranked.scores)
    if calibration.by is not None and not calibration.is_shared:
        infinite = np.flatnonzero(np.isposinf(calibration.table).any(axis=1))
        where = f"{calibration.by} {name_labels([calibration.labels[i] for i in infinite])}: "
        fewest = int(calibration.rows[infinite].min())
    if guarantee.loss is not None:
        return where + no_threshold_holds(fewest, *guarantee.risk_rule)
    confidences, assurance = tail_levels(score, guarantee, calibration.is_shared)
    if fewest < rows_needed(max(confidences), assurance):
        tail = "in one tail, " * (len(confidences) > 1)
        return where + tail + too_few_rows(fewest, max(confidences), assurance)
    cause = "the rows weigh too little" if calibration.weighted else "too many scores are infinite"
    return f"{where}{cause}; the threshold is infinite, so sets are full"


# What the scores of one calibration say beyond its own thresholds: other confidences, and p-values.


def at_confidence(
    calibration: Calibration, score: Score, guarantee: Guarantee, confidence: float
) -> Calibration:
    """The thresholds that calibrating the same rows at another confidence would have given.

    A floor was searched for the guarantee's own confidence, so it applies from that confidence up.
    """
    if confidence == guarantee.confidence:
        return calibration
    ranked, wanted = _ranked(calibration, "another confidence"), replace(guarantee, confidence=confidence)
    confidences, assurance = tail_levels(score, wanted, calibration.is_shared)
    ranked = ranked.at(list(map(float, confidences)), keep_floors=confidence > guarantee.confidence)
    if calibration.weighted is None:
        other = replace(calibration, table=ranked.order_statistics(confidences, assurance))
    else:
        other = replace(calibration, table=ranked.typical_thresholds(), weighted=ranked)
    warn_if_infinite(score, wanted, other)
    return other


def p_values(
    calibration: Calibration,
    score: Score,
    outputs: Outputs,
    y: np.ndarray | None,
    seed: int,
    groups: ArrayLike | None,
    weights: np.ndarray | None,
) -> np.ndarray:
    """(n,) p-values of encoded targets, or with no targets the (n, K) p-values of every class."""
    ranked = _ranked(calibration, "p-values")
    codes = calibration.codes_for(outputs, groups, weights)
    weights = np.ones(len(outputs)) if weights is None else weights
    if isinstance(score, LabelScore) and (y is None or outputs.multilabel):
        scores, codes, weights = np.broadcast_arrays(
            score.label_scores(outputs, seed),
            codes if calibration.by == "class" else codes[:, None],
            weights[:, None],
        )
        table = ranked.p_values(scores.ravel(), codes.ravel(), weights.ravel()).reshape(scores.shape)
        return table if y is None else table.min(axis=1, where=y, initial=1)
    assert y is not None
    if isinstance(score, TwoTailed) and ranked.scores.shape[1] == 2:
        # Each tail is tested at its own share of the misses.
        tails = zip(score.tail_scores(outputs, y).T, (score.lower_share, 1 - score.lower_share), strict=True)
        each = [
            ranked.p_values(found, codes, weights, tail) / share for tail, (found, share) in enumerate(tails)
        ]
        return np.minimum(np.minimum(*each), 1)
    codes = codes[y] if calibration.by == "class" else codes
    return ranked.p_values(score.scores(outputs, y, seed), codes, weights)


def distributions(
    calibration: Calibration,
    score: Score,
    outputs: Outputs,
    guarantee: Guarantee,
    groups: ArrayLike | None,
    weights: np.ndarray | None,
) -> Distributions:
    """The predictive distribution of each row."""
    if has_several_targets(outputs):
        raise ValueError("a distribution is for one target; calibrate a predictor for that target alone")
    residual_map = score.residual_map(outputs)
    if calibration.residuals is None:
        raise lacking("signed residuals", "distributions")
    codes = calibration.codes_for(outputs, groups, weights)
    weights = np.ones(len(outputs)) if weights is None else weights
    system = SplitSystem(residual_map, calibration.ranked_residuals, codes, weights)
    return Distributions(system, len(outputs), guarantee.support_of(outputs))


def lacking(what: str, wanted: str) -> ValueError:
    """The error for a predictor that has its thresholds, but not what else was asked of it."""
    return ValueError(
        f"this predictor holds no {what}, as it was saved in format version 1 or certified by labelling, "
        f"so it cannot give {wanted}. It still gives its own sets; for more, conformalize on held-out rows"
    )


def _ranked(calibration: Calibration, wanted: str) -> WeightedScores:
    if calibration.ranked is None:
        raise lacking("calibration scores", wanted)
    return calibration.ranked
