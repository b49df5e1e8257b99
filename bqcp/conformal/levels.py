"""What the scores of one calibration say beyond its own thresholds: other confidences, and p-values."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from bqcp.conformal.calibration import tail_levels, warn_if_infinite
from bqcp.conformal.distributions import Distributions, SplitSystem
from bqcp.conformal.fitted import Calibration, WeightedScores
from bqcp.conformal.guarantee import Guarantee
from bqcp.conformal.interval_scores import TwoTailed
from bqcp.conformal.label_scores import LabelScore
from bqcp.conformal.nested import Score
from bqcp.conformal.outputs import Outputs
from bqcp.conformal.targets import has_several_targets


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
