"""The size and risk of one model's sets on some rows, as functions of the score and its thresholds.

Shapes: n rows, S targets a row, T thresholds tried, and P strata. A stratum is what has a threshold of its
own: a group, a class, or all rows together.
"""

import copy
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
from scipy import stats

from bqcp.conformal.calibration import calibrate, tail_levels
from bqcp.conformal.interval_scores import TwoTailed
from bqcp.conformal.label_scores import LabelScore
from bqcp.conformal.nested import Knobs, Score
from bqcp.conformal.outputs import Outputs
from bqcp.conformal.sets import Sets
from bqcp.conformal.threshold import conformal_rank
from bqcp.tables.labels import factorize, plain, rows_by_code
from bqcp.tuning.settings import Settings

# One order statistic of a hundred scores is too noisy to rank candidates by. So the size is averaged over
# these quantiles of the coverage's sampling distribution. docs/benchmarks/tuning.md measures the gain.
_CALIBRATION_QUANTILES = (np.arange(9) + 0.5) / 9
_LOSS_GRID = np.linspace(0, 1, 256)  # the quantiles of the scores among which a loss's threshold is found
_MOST_RESAMPLED_ROWS = 5_000  # past which a trial calibration of a loss is slow, and barely changes
_GROUP_COUNT_MARGIN = 3  # standard deviations by which a group may fall short of its expected count
_SHARE_MARGIN = 1e-6  # keeps a tail's share clear of the value at which its threshold becomes infinite


@dataclass(frozen=True)
class Sample:
    """A model's outputs for n rows. `targets` is (S, n, ...): one true target a row, or S simulated ones."""

    outputs: Outputs
    targets: np.ndarray
    groups: np.ndarray | None
    weights: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> "Sample":
        groups = None if self.groups is None else self.groups[rows]
        return Sample(self.outputs[rows], self.targets[:, rows], groups, self.weights[rows])


def weighted_mean(values: np.ndarray, weights: np.ndarray) -> float:
    """A row of no weight counts for nothing, even if its value is infinite. NaN if no row counts."""
    counted = weights > 0
    return float(np.average(values[counted], weights=weights[counted])) if counted.any() else np.nan


class Objective:
    """What a sample says of the sets that the correction will give. Of that step it knows only the row count.

    Attributes:
        labels: the name of each stratum, or None if all rows form one.
        members: for each stratum, the positions of its entries among the flattened (S, n) targets.
    """

    def __init__(self, settings: Settings, calibration_count: int, sample: Sample) -> None:
        self.settings, self.guarantee, self.sample = settings, settings.guarantee, sample
        self.calibration_count = calibration_count
        self._groups, self.labels = np.zeros(len(sample.weights), np.intp), None
        if sample.groups is not None:
            self._groups, self.labels = factorize("by", sample.groups)
        elif settings.per_class:
            self.labels = [plain(label) for label in sample.outputs.labels]
        self.stratum_count = 1 if self.labels is None else len(self.labels)
        self.members = rows_by_code(self._strata_of(sample.targets).ravel(), self.stratum_count)
        self._group_rows = rows_by_code(self._groups, self._groups.max() + 1)
        # These objects are kept because a score caches on them what it learns about a density.
        self._group_outputs = [sample.outputs]
        if len(self._group_rows) > 1:
            self._group_outputs = [sample.outputs[rows] for rows in self._group_rows]
        self._loss_targets: np.ndarray | None = None

    def on(self, sample: Sample) -> "Objective":
        """The same objective on other rows."""
        return Objective(self.settings, self.calibration_count, sample)

    def reweighted(self, factors: np.ndarray) -> "Objective":
        """The same objective and risk targets, with the rows' weights multiplied by (n,) factors."""
        other = copy.copy(self)
        other.sample = replace(self.sample, weights=self.sample.weights * factors)
        return other

    def expected_size(self, score: Score) -> float:
        """The mean size after calibration, averaged over the sampling of calibration rows and of these."""
        confidences, assurance = tail_levels(score, self.guarantee, self.settings.pooled)
        if self.guarantee.loss is not None:
            thresholds = self._loss_thresholds(score)[:, None]
        elif isinstance(score, TwoTailed) and len(confidences) > 1:
            scores = np.stack([score.tail_scores(self.sample.outputs, y) for y in self.sample.targets])
            tails = [
                self._quantiles_of(scores[..., tail], self._likely_coverages(confidence, assurance))
                for tail, confidence in enumerate(confidences)
            ]
            thresholds = np.stack(tails, axis=-1)
        else:
            thresholds = self.quantiles(score, self._likely_coverages(confidences[0], assurance))
        return float(self.sizes(score, thresholds).mean())

    def knobs(self, score: Score) -> Knobs:
        """The score's ranges, without the shares that leave one of two tails too few calibration rows."""
        confidences, assurance = tail_levels(score, self.guarantee, self.settings.pooled)
        if len(confidences) == 1 or not score.knobs:
            return score.knobs

        def least_share(rows: np.ndarray) -> np.ndarray:
            misses = 1 / (rows + 1) if assurance is None else 1 - (1 - assurance) ** (1 / rows)
            return misses / self.guarantee.target

        counts = self._calibration_counts()
        # A smaller stratum gets full sets whatever the share.
        counts = counts[least_share(counts) <= 0.5 + _SHARE_MARGIN]
        if self.stratum_count > 1:
            counts = np.maximum(counts - _GROUP_COUNT_MARGIN * np.sqrt(counts), 1)
        if np.ptp(self.sample.weights):  # a heavy row takes up more of a tail
            counts = counts * self.sample.weights.mean() / self.sample.weights.max()
        least = least_share(counts).max(initial=0) + _SHARE_MARGIN
        low, high, _ = score.knobs["lower_share"]
        return {"lower_share": (max(low, least), min(high, 1 - least), False)} if least < 0.5 else {}

    def thresholds(self, score: Score) -> np.ndarray:
        """(P,) the thresholds that these rows say the calibration will find."""
        if self.guarantee.loss is not None:
            return self._loss_thresholds(score)
        coverages = self._mean_coverages(self.guarantee.confidence, self.guarantee.assurance)
        return self.quantiles(score, coverages[:, None])[:, 0]

    def risk_targets(self, score: Score) -> np.ndarray:
        """(P,) the true risk that calibration will leave. An assurance puts it below the stated one."""
        guarantee = self.guarantee
        if guarantee.loss is not None:
            if self._loss_targets is None:
                self._loss_targets = self._risks_after_calibrating(score)
            return self._loss_targets
        if guarantee.assurance is None:
            return np.full(self.stratum_count, guarantee.target)
        return 1 - self._mean_coverages(guarantee.confidence, guarantee.assurance)

    def by_label(self, thresholds: np.ndarray) -> float | dict:
        """(P,) thresholds as one number, or as a dict from each stratum's label."""
        if self.labels is None:
            return float(thresholds[0])
        return dict(zip(self.labels, thresholds.tolist(), strict=True))

    def by_row(self, thresholds: np.ndarray) -> np.ndarray:
        """(P,) thresholds as a score takes them: one for each row, or one for each class."""
        return thresholds[None] if self.settings.per_class else thresholds[self._groups]

    def scores(self, score: Score) -> np.ndarray:
        """(S, n) the scores of the targets."""
        return np.stack(
            [score.scores(self.sample.outputs, y, self.settings.seed) for y in self.sample.targets]
        )

    def excess(self, score: Score, thresholds: np.ndarray) -> np.ndarray:
        """(S, n) how far each score lies above the threshold of its stratum."""
        own, scores = thresholds[self._strata_of(self.sample.targets)], self.scores(score)
        return np.subtract(scores, own, out=np.where(scores <= own, -np.inf, np.inf), where=np.isfinite(own))

    def quantiles(self, score: Score, levels: np.ndarray) -> np.ndarray:
        """(P, T) quantiles of each stratum's scores at (P, T) levels; infinite for one with no rows."""
        return self._quantiles_of(self.scores(score), levels)

    def ranks(self, score: Score) -> np.ndarray:
        """(S, n) the share of a target's stratum with a lower score. Any higher coverage includes it."""
        scores = self.scores(score)
        values, weights = scores.ravel(), np.broadcast_to(self.sample.weights, scores.shape).ravel()
        ranks = np.zeros(len(values))
        for members in self.members:
            ordered = members[np.argsort(values[members])]
            below = np.concatenate([[0], np.cumsum(weights[ordered])])
            ranks[members] = below[np.searchsorted(values[ordered], values[members])] / (below[-1] or 1)
        return ranks.reshape(scores.shape)

    def sets(self, score: Score, thresholds: np.ndarray) -> Sets:
        """The sets at (P,) thresholds."""
        return self.guarantee.sets(score, self.sample.outputs, self.by_row(thresholds))

    def sizes(self, score: Score, thresholds: np.ndarray) -> np.ndarray:
        """(T,) mean sizes at (P, T) thresholds, or at (P, T, 2) for two tails."""
        weights = self.sample.weights
        sizes = np.empty((len(weights), thresholds.shape[1]))
        if self.settings.per_class:
            sizes[:] = np.column_stack([self.sets(score, column).size for column in thresholds.T])
        else:
            for rows, outputs, own in zip(self._group_rows, self._group_outputs, thresholds, strict=True):
                sizes[rows] = self.guarantee.sizes(score, outputs, own)
        counted = weights > 0
        return weights[counted] @ sizes[counted] / weights.sum()

    def losses(self, sets: Sets, targets: np.ndarray) -> np.ndarray:
        """(S, n) the losses of the sets for (S, n, ...) targets."""
        return np.stack([self.guarantee.losses(sets, y) for y in targets])

    def risks(self, sets: Sets, targets: np.ndarray) -> np.ndarray:
        """(P,) the mean of those losses in each stratum; 0 for one with no rows."""
        losses = self.losses(sets, targets)
        weights, strata = (
            np.broadcast_to(self.sample.weights, losses.shape).ravel(),
            self._strata_of(targets).ravel(),
        )
        totals = np.bincount(strata, weights, self.stratum_count)
        return np.bincount(strata, weights * losses.ravel(), self.stratum_count) / np.where(
            totals > 0, totals, 1
        )

    def _strata_of(self, targets: np.ndarray) -> np.ndarray:
        """(S, n) the stratum of each target."""
        return targets if self.settings.per_class else np.broadcast_to(self._groups, targets.shape[:2])

    def _quantiles_of(self, scores: np.ndarray, levels: np.ndarray) -> np.ndarray:
        values, weights = scores.ravel(), np.broadcast_to(self.sample.weights, scores.shape).ravel()
        found = np.full(levels.shape, np.inf)
        for stratum, members in enumerate(self.members):
            if weights[members].any():
                found[stratum] = np.quantile(
                    values[members], levels[stratum], weights=weights[members], method="inverted_cdf"
                )
        return found

    def _calibration_counts(self) -> np.ndarray:
        """(P,) the calibration rows behind each threshold, judged by the strata's shares of this sample."""
        counts = np.array([len(members) for members in self.members], dtype=float)
        shares = np.ones(self.stratum_count) if self.settings.pooled else counts / counts.sum()
        return np.maximum(np.round(self.calibration_count * shares), 1)

    def _mean_coverages(self, confidence: float | Fraction, assurance: float | None) -> np.ndarray:
        """(P,) the expected coverages. A stratum too small for a finite threshold gets the confidence."""
        counts, index = np.unique(self._calibration_counts().astype(int), return_inverse=True)
        ranks = np.array([conformal_rank(n, confidence, assurance) for n in counts.tolist()])
        return np.where(ranks > counts, float(confidence), ranks / (counts + 1))[index]

    def _likely_coverages(self, confidence: float | Fraction, assurance: float | None) -> np.ndarray:
        """(P, T) quantiles of the share of this sample that the calibrated thresholds will cover.

        The share is taken to be beta distributed, with the variances from both samples added.
        """
        mean = self._mean_coverages(confidence, assurance)[:, None]
        rows = np.maximum([len(members) for members in self.members], 1)
        concentration = (1 / (1 / self._calibration_counts() + 1 / rows))[:, None] + 1
        return stats.beta.ppf(_CALIBRATION_QUANTILES, mean * concentration, (1 - mean) * concentration)

    def _risks_after_calibrating(self, score: Score) -> np.ndarray:
        """(P,) the risks left by a trial calibration on this sample, resampled to the calibration count.

        A stratum too small for a finite threshold gets the stated risk.
        """
        order = np.random.default_rng(self.settings.seed).permutation(len(self._groups))
        sample = self.sample[np.resize(order, min(self.calibration_count, _MOST_RESAMPLED_ROWS))]
        groups = None if self.settings.pooled else sample.groups
        y = sample.targets[0]
        found = calibrate(score, sample.outputs, y, self.guarantee, groups=groups, warn=False).thresholds
        if isinstance(found, dict):
            thresholds = np.array([found.get(label, np.inf) for label in self.labels or ()])
        else:
            thresholds = np.full(self.stratum_count, found)
        risks = self.risks(self.sets(score, thresholds), self.sample.targets)
        return np.where(np.isposinf(thresholds), self.guarantee.target, risks)

    def _loss_thresholds(self, score: Score) -> np.ndarray:
        """(P,) the smallest thresholds on a grid that meet each stratum's risk target, by bisection."""
        pools = [self.scores(score)]
        if isinstance(score, LabelScore):
            pools.append(score.label_scores(self.sample.outputs, self.settings.seed))
        grid = np.unique([np.quantile(pool, _LOSS_GRID, method="inverted_cdf") for pool in pools])
        targets = self.risk_targets(score)
        low, high = np.zeros(self.stratum_count, int), np.full(self.stratum_count, len(grid) - 1)
        while (low < high).any():
            middle = (low + high) // 2
            met = self.risks(self.sets(score, grid[middle]), self.sample.targets) <= targets
            low, high = np.where(met, low, np.minimum(middle + 1, high)), np.where(met, middle, high)
        return grid[high]
