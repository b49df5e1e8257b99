"""How many calibration labels a guarantee needs, and what a number of labels gives."""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from scipy.special import betainc, betaincc, betaincinv, ndtr

from bqcp.checks import check_count, check_probability
from bqcp.conformal.threshold import conformal_rank, coverage_range, rows_needed
from bqcp.limits import check_limit

_MOST_LABELS = 10_000_000  # that `labels_needed` tries one by one, which takes a few seconds
_BLOCK = 1 << 16  # counts tried at a time


@dataclass(frozen=True)
class LabelPlan:
    """What calibration on `labels` rows gives. Coverage is that of new rows, if scores do not tie."""

    labels: int
    rank: int | None  # of the threshold among the scores; None if it is infinite
    mean_coverage: float  # over calibration sets
    coverage_range: tuple[float, float]  # holds the coverage of 90% of calibration sets
    assured_coverage: float  # reached with probability `assurance`, or 0.95 if that is None
    chance_of_confidence: float  # that coverage is at least `confidence`
    fewest_labels: int  # for a finite threshold


@dataclass(frozen=True)
class LabelsNeeded:
    """The chance is not monotone in the labels, because a rank is a whole number. Hence two counts."""

    first: int  # the fewest labels that are enough
    always: int  # this many, and any more, are enough


def plan_for_labels(labels: int, confidence: float = 0.9, *, assurance: float | None = None) -> LabelPlan:
    """What `conformal_threshold` gives with these arguments on this many labels."""
    n, confidence = check_count("labels", labels), check_probability("confidence", confidence)
    check_limit("rows", n)
    assurance = None if assurance is None else check_probability("assurance", assurance)
    rank, fewest = conformal_rank(n, confidence, assurance), rows_needed(confidence, assurance)
    if rank > n:
        return LabelPlan(n, None, 1.0, (1.0, 1.0), 1.0, 1.0, fewest)
    assured = float(betaincinv(rank, n + 1 - rank, 1 - (assurance or 0.95)))
    chance = float(betaincc(rank, n + 1 - rank, confidence))
    return LabelPlan(n, rank, rank / (n + 1), coverage_range(n, rank), assured, chance, fewest)


def labels_needed(min_coverage: float, confidence: float = 0.9, *, assurance: float = 0.95) -> LabelsNeeded:
    """Labels with which the plain threshold for `confidence` covers `min_coverage` with this probability."""
    lowest = check_probability("min_coverage", min_coverage)
    confidence, assurance = (
        check_probability("confidence", confidence),
        check_probability("assurance", assurance),
    )
    if lowest >= confidence:
        raise ValueError(
            f"min_coverage must be below the confidence, {confidence:g}, got {lowest:g}: the plain threshold "
            "falls short of its confidence about half the time, however many labels there are"
        )
    # Chernoff's bound on the binomial tail: from here on, every count is enough.
    divergence = confidence * math.log(confidence / lowest)
    divergence += (1 - confidence) * math.log((1 - confidence) / (1 - lowest))
    start = rows_needed(confidence)
    stop = max(start, -math.log1p(-assurance) / max(divergence, 1e-300))
    if stop > _MOST_LABELS:
        raise ValueError(f"this could take more labels than the limit of {_MOST_LABELS:,} rows")

    level, failures, first = Fraction(str(confidence)), start - 1, None
    for low in range(start, math.ceil(stop) + 1, _BLOCK):
        counts = np.arange(low, min(low + _BLOCK, math.ceil(stop) + 1))
        ranks = (-(-(counts + 1).astype(object) * level.numerator // level.denominator)).astype(np.int64)
        enough = _is_enough(counts, ranks, lowest, assurance)
        if first is None and enough.any():
            first = int(counts[enough][0])
        failures = int(counts[~enough].max(initial=failures))
    return LabelsNeeded(first or failures + 1, failures + 1)


def _is_enough(counts: np.ndarray, ranks: np.ndarray, lowest: float, assurance: float) -> np.ndarray:
    """Whether each rank covers `lowest` with this assurance, which is a binomial tail.

    The normal approximation settles the counts that are clear of its Berry-Esseen error bound.
    """
    spread = np.sqrt(counts * lowest * (1 - lowest))
    chance = ndtr((ranks - 0.5 - counts * lowest) / spread)
    close = np.abs(chance - assurance) <= 0.5 / spread
    chance[close] = 1 - betainc(ranks[close], (counts + 1 - ranks)[close], lowest)
    return chance >= assurance
