"""The size and risk of one model's sets on some rows, as functions of the score and its thresholds."""

import warnings
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from scipy import stats

from bqcp.conformal.calibration import Guarantee, calibrate, tail_levels
from bqcp.conformal.interval_scores import TwoTailed
from bqcp.conformal.label_scores import LabelScore
from bqcp.conformal.labels import factorize, plain, rows_by_code
from bqcp.conformal.nested import Knobs, Score
from bqcp.conformal.outputs import Outputs
from bqcp.conformal.sets import Sets
from bqcp.conformal.threshold import conformal_rank

_SMOOTHING = (np.arange(9) + 0.5) / 9
_MOST_RESAMPLED = 5_000


@dataclass(frozen=True)
class Aim:
    """The last step, as far as the search may know it: the guarantee, and how many rows will calibrate."""

    guarantee: Guarantee
    calibration_count: int
    per_class: bool
    pooled: bool
    allow_empty: bool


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
    """Each of P parts (the groups, the classes, or all rows as one) has its own threshold."""

    def __init__(self, aim: Aim, sample: Sample) -> None:
        self.aim, self.sample = aim, sample
        self._groups, self.labels = np.zeros(len(sample.weights), np.intp), None
        if sample.groups is not None:
            self._groups, self.labels = factorize("by", sample.groups)
        elif aim.per_class:
            self.labels = [plain(label) for label in sample.outputs.labels]
        self.parts = 1 if self.labels is None else len(self.labels)
        self.members = rows_by_code(self._part_of(sample.targets).ravel(), self.parts)
        self._rows = rows_by_code(self._groups, self._groups.max() + 1)
        # Kept, because scores cache what they learn about a density on the object.
        self._outputs = (
            [sample.outputs] if len(self._rows) == 1 else [sample.outputs[rows] for rows in self._rows]
        )
        self._loss_targets: np.ndarray | None = None

    def expected_size(self, score: Score, weights: np.ndarray | None = None) -> float:
        """The mean size after calibration, averaged over the luck of the calibration and of these rows.

        One order statistic of a hundred scores is too noisy to rank candidates by.
        """
        confidences, assurance = tail_levels(score, self.aim.guarantee, self.aim.pooled)
        if isinstance(score, TwoTailed) and len(confidences) > 1:
            scores = np.stack([score.tail_scores(self.sample.outputs, y) for y in self.sample.targets])
            tails = [
                self._quantiles(scores[..., tail], self._levels(_SMOOTHING, confidence, assurance), weights)
                for tail, confidence in enumerate(confidences)
            ]
            return float(self.sizes(score, np.stack(tails, axis=-1), weights).mean())
        return float(self.sizes(score, self._solve(score, _SMOOTHING, weights), weights).mean())

    def knobs(self, score: Score) -> Knobs:
        """The score's ranges, without the shares that leave one of two tails too few calibration rows."""
        confidences, assurance = tail_levels(score, self.aim.guarantee, self.aim.pooled)
        if len(confidences) == 1 or not score.knobs:
            return score.knobs

        def least_share(rows: np.ndarray) -> np.ndarray:
            misses = 1 / (rows + 1) if assurance is None else 1 - (1 - assurance) ** (1 / rows)
            return misses / self.aim.guarantee.target

        counts = self._counts()
        counts = counts[least_share(counts) <= 0.5 + 1e-9]  # the others get full sets whatever the share
        if self.parts > 1:  # a group's count is luck
            counts = np.maximum(counts - 3 * np.sqrt(counts), 1)
        if np.ptp(self.sample.weights):  # a heavy row takes up more of a tail
            counts = counts * self.sample.weights.mean() / self.sample.weights.max()
        least = least_share(counts).max(initial=0) + 1e-6
        low, high, _ = score.knobs["lower_share"]
        return {"lower_share": (max(low, least), min(high, 1 - least), False)} if least < 0.5 else {}

    def thresholds(self, score: Score) -> np.ndarray:
        """(P,) what these rows say that the calibration will find."""
        return self._solve(score, np.array([0.5]), None)[:, 0]

    def named(self, thresholds: np.ndarray) -> float | dict:
        if self.labels is None:
            return float(thresholds[0])
        return dict(zip(self.labels, thresholds.tolist(), strict=True))

    def scores(self, score: Score) -> np.ndarray:
        """(S, n)"""
        seed = self.aim.guarantee.seed
        return np.stack([score.scores(self.sample.outputs, y, seed) for y in self.sample.targets])

    def excess(self, score: Score, thresholds: np.ndarray) -> np.ndarray:
        """(S, n) how far each score is above its part's one of (P,) thresholds."""
        own = thresholds[self._part_of(self.sample.targets)]
        scores = self.scores(score)
        return np.subtract(scores, own, out=np.where(scores <= own, -np.inf, np.inf), where=np.isfinite(own))

    def quantiles(self, score: Score, levels: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        """(P, T) quantiles of each part's scores at (P, T) levels; infinite for a part with no rows."""
        return self._quantiles(self.scores(score), levels, weights)

    def sets(self, score: Score, thresholds: np.ndarray) -> Sets:
        """The sets at (P,) thresholds."""
        by_row = thresholds[None] if self.aim.per_class else thresholds[self._groups]
        return score.sets(self.sample.outputs, by_row, self.aim.guarantee.seed, self.aim.allow_empty)

    def sizes(self, score: Score, thresholds: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        """(T,) mean sizes at (P, T) thresholds, or at (P, T, 2) for two tails."""
        weights = self.sample.weights if weights is None else weights
        sizes = np.empty((len(weights), thresholds.shape[1]))
        if self.aim.per_class:
            sizes[:] = np.column_stack([self.sets(score, column).size for column in thresholds.T])
        else:
            for rows, outputs, own in zip(self._rows, self._outputs, thresholds, strict=True):
                sizes[rows] = score.sizes(outputs, own, self.aim.guarantee.seed, self.aim.allow_empty)
        counted = weights > 0
        return weights[counted] @ sizes[counted] / weights.sum()

    def risks(self, sets: Sets, targets: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        """(P,) mean losses of the sets for (S, n, ...) targets; 0 for a part with no rows."""
        losses = self.losses(sets, targets)
        flat = np.broadcast_to(self.sample.weights if weights is None else weights, losses.shape).ravel()
        parts = self._part_of(targets).ravel()
        totals = np.bincount(parts, flat, self.parts)
        return np.bincount(parts, flat * losses.ravel(), self.parts) / np.where(totals > 0, totals, 1)

    def losses(self, sets: Sets, targets: np.ndarray) -> np.ndarray:
        """(S, n)"""
        return np.stack([self.aim.guarantee.losses(sets, y) for y in targets])

    def risk_targets(self, score: Score) -> np.ndarray:
        """(P,) the true risk that calibration will aim for. An assurance puts it below the stated one."""
        guarantee = self.aim.guarantee
        if guarantee.loss is None:
            if guarantee.assurance is None:
                return np.full(self.parts, guarantee.target)
            return 1 - self._coverages(guarantee.confidence, guarantee.assurance)
        if self._loss_targets is None:
            self._loss_targets = self._rehearse(score)
        return self._loss_targets

    def _solve(self, score: Score, luck: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
        """(P, T) thresholds, at T quantiles of the sampling error of the coverage. With a loss, T is 1."""
        guarantee = self.aim.guarantee
        if guarantee.loss is not None:
            return self._bisect(score, weights)[:, None]
        return self.quantiles(score, self._levels(luck, guarantee.confidence, guarantee.assurance), weights)

    def _quantiles(self, scores: np.ndarray, levels: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
        flat = np.broadcast_to(self.sample.weights if weights is None else weights, scores.shape).ravel()
        values, found = scores.ravel(), np.full(levels.shape, np.inf)
        for part, members in enumerate(self.members):
            if flat[members].any():
                found[part] = np.quantile(
                    values[members], levels[part], weights=flat[members], method="inverted_cdf"
                )
        return found

    def _levels(self, luck: np.ndarray, confidence: float | Fraction, assurance: float | None) -> np.ndarray:
        """(P, T) coverages on these rows, at T quantiles of their sampling error."""
        coverage = self._coverages(confidence, assurance)[:, None]
        rows = np.maximum([len(members) for members in self.members], 1)
        count = (1 / (1 / self._counts() + 1 / rows))[:, None] + 1
        spread = stats.beta.ppf(luck, coverage * count, (1 - coverage) * count)
        return spread if len(luck) > 1 else coverage

    def _counts(self) -> np.ndarray:
        """(P,) the calibration rows behind each threshold, judged by the parts' shares here."""
        shares = np.array([len(members) for members in self.members], dtype=float)
        shares = np.ones(self.parts) if self.aim.pooled else shares / shares.sum()
        return np.maximum(np.round(self.aim.calibration_count * shares), 1)

    def _coverages(self, confidence: float | Fraction, assurance: float | None) -> np.ndarray:
        """(P,) expected coverages. A part too small for a finite threshold aims at its stated confidence."""
        counts, index = np.unique(self._counts().astype(int), return_inverse=True)
        ranks = np.array([conformal_rank(n, confidence, assurance) for n in counts.tolist()])
        return np.where(ranks > counts, float(confidence), ranks / (counts + 1))[index]

    def _rehearse(self, score: Score) -> np.ndarray:
        """The risk left by calibrating on these rows, repeated or thinned to the calibration count.

        A part too small for a finite threshold aims at its stated risk.
        """
        order = np.random.default_rng(self.aim.guarantee.seed).permutation(len(self._groups))
        sample = self.sample[np.resize(order, min(self.aim.calibration_count, _MOST_RESAMPLED))]
        groups = None if self.aim.pooled else sample.groups
        with warnings.catch_warnings(action="ignore"):
            calibration = calibrate(
                score,
                sample.outputs,
                sample.targets[0],
                self.aim.guarantee,
                groups=groups,
                allow_empty=self.aim.allow_empty,
            )
        found = calibration.thresholds
        thresholds = [
            found.get(label, np.inf) if isinstance(found, dict) else found for label in self.labels or [0]
        ]
        risks = self.risks(self.sets(score, np.array(thresholds)), self.sample.targets)
        return np.where(np.isposinf(thresholds), self.aim.guarantee.target, risks)

    def _bisect(self, score: Score, weights: np.ndarray | None) -> np.ndarray:
        """(P,) the smallest of some hundred scores at which each part's mean loss meets its target."""
        pools = [self.scores(score)]
        if isinstance(score, LabelScore):
            pools.append(score.label_scores(self.sample.outputs, self.aim.guarantee.seed))
        levels = np.linspace(0, 1, 256)
        grid = np.unique([np.quantile(pool, levels, method="inverted_cdf") for pool in pools])
        targets = self.risk_targets(score)
        low, high = np.zeros(self.parts, int), np.full(self.parts, len(grid) - 1)
        while (low < high).any():
            middle = (low + high) // 2
            met = self.risks(self.sets(score, grid[middle]), self.sample.targets, weights) <= targets
            low, high = np.where(met, low, np.minimum(middle + 1, high)), np.where(met, middle, high)
        return grid[high]

    def _part_of(self, targets: np.ndarray) -> np.ndarray:
        """(S, n)"""
        return targets if self.aim.per_class else np.broadcast_to(self._groups, targets.shape[:2])
