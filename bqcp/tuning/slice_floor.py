"""The constraint on the coverage of slices, as the held-out tuning rows measure it.

With `min_slice_coverage`, the search minimises the size over the knobs and the threshold, subject to the
guarantee and to the floor in every slice. Coverage only grows with the threshold, so each trial solves for
the least one that meets them all. That threshold is handed to the correction as a raised confidence, which
means the same for the final model as for those of the folds.

With "untuned" for a floor, the threshold is never raised. Knobs are only passed over if their worst slice is
worse than the default's. docs/benchmarks/slices.md shows why that is not done unasked.
"""

import copy
import warnings
from dataclasses import replace

import numpy as np

from bqcp.conformal.nested import Score
from bqcp.conformal.outputs import Outputs
from bqcp.tables.labels import name_labels
from bqcp.tuning.data import HeldOut, TuningData
from bqcp.tuning.objective import Objective
from bqcp.tuning.slice_finding import find_slices
from bqcp.tuning.slices import Masks, masks_of

FEWEST_ROWS = 20  # In a smaller slice, a floor would chase single rows.
_SLACK = 0.01  # Worst slices whose coverages are this close count as equal.
_NOTABLE_FALL = 0.03


class SlicedObjective(Objective):
    """An objective that knows the slices of its rows. Its sizes are those of sets that meet the floor."""

    def __init__(self, data: TuningData, held: HeldOut, default: Score) -> None:
        super().__init__(data.settings, data.calibration_count, data.objective(held).sample)
        rows = data.rows.take(held.positions)
        self.rules = find_slices(rows, self, default)
        self._given = list(masks_of(rows.slices))
        masks = self.rules.masks(rows, self)
        self.masks: Masks = {name: mask for name, mask in masks.items() if mask.sum() >= FEWEST_ROWS}

    def with_outputs(self, outputs: Outputs) -> "SlicedObjective":
        """The same rows and slices under other outputs."""
        other = copy.copy(self)
        Objective.__init__(
            other, self.settings, self.calibration_count, replace(self.sample, outputs=outputs)
        )
        return other

    def warn_of_unwatched_slices(self) -> None:
        """Say so if the user's floor cannot be applied to a slice, or to any."""
        if not self.settings.min_slice_coverage:
            return
        if small := [name for name in self._given if name not in self.masks]:
            problem = f"slices with fewer than {FEWEST_ROWS} held-out tuning rows: {name_labels(small)}"
            warnings.warn(f"min_slice_coverage is not applied to {problem}", stacklevel=1)
        elif not self.masks:
            warnings.warn(
                "min_slice_coverage has no effect, since no slice of the tuning rows stands out; give slices",
                stacklevel=1,
            )

    def is_no_worse(self, score: Score, untuned: "SlicedObjective", default: Score) -> bool:
        """Whether the score meets the floor "untuned", if that was asked for."""
        if not self.settings.keeps_worst_slice:
            return True
        return self._worst_coverage(score) >= untuned._worst_coverage(default) - _SLACK

    def expected_size(self, score: Score) -> float:
        raised = copy.copy(self)
        if (confidence := self.raised_confidence(score)) is not None:
            raised.guarantee = replace(self.guarantee, confidence=confidence, assurance=None)
        return Objective.expected_size(raised, score)

    def harm(self, score: Score, untuned: "SlicedObjective", default: Score) -> tuple[float, float] | None:
        """The worst slice's coverage before and after tuning, if it fell notably and no floor was set."""
        if self.settings.min_slice_coverage or self.guarantee.loss is not None or not self.masks:
            return None
        before, after = untuned._worst_coverage(default), self._worst_coverage(score)
        return (before, after) if after < before - _NOTABLE_FALL else None

    def raised_confidence(self, score: Score) -> float | None:
        """The overall coverage at which every slice meets the floor; None if the guarantee's is enough."""
        if not self.settings.min_slice_coverage or not self.masks:
            return None
        needed = min(self._needed_coverage(score), self._highest_confidence)
        return needed if needed > self._coverage(score) else None

    def warn_if_out_of_reach(self, score: Score) -> None:
        """Say so if the floor takes a higher confidence than the calibration rows can give."""
        floor = self.settings.min_slice_coverage
        if floor and self.masks and self._needed_coverage(score) > self._highest_confidence:
            warnings.warn(
                f"min_slice_coverage={floor:g} may not be met: it takes sets that cover more than "
                f"{self._highest_confidence:.1%} of all rows, for which there are too few calibration rows; "
                "the guarantee still holds",
                stacklevel=1,
            )

    @property
    def _highest_confidence(self) -> float:
        """Past this level, the calibration rows would give an infinite threshold."""
        return 1 - 1 / self.calibration_count

    def _needed_coverage(self, score: Score) -> float:
        floor = self.settings.min_slice_coverage
        assert floor is not None
        needed = max(
            np.quantile(ranks, floor, weights=weights, method="inverted_cdf")
            for ranks, weights in self._ranks_by_slice(score)
        )
        return float(needed) + 1 / len(self.sample.weights)

    def _worst_coverage(self, score: Score) -> float:
        """The lowest coverage of a slice when all rows together are covered as the guarantee asks."""
        level = self._coverage(score)
        by_slice = self._ranks_by_slice(score)
        return min([level, *(np.average(ranks < level, weights=weights) for ranks, weights in by_slice)])

    def _coverage(self, score: Score) -> float:
        return 1 - float(self.risk_targets(score).max())

    def _ranks_by_slice(self, score: Score) -> list[tuple[np.ndarray, np.ndarray]]:
        ranks = self.ranks(score)[0]
        return [(ranks[mask], self.sample.weights[mask]) for mask in self.masks.values()]
