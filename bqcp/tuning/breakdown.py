"""The report's tables by slice and by class, and its notes on slices. Nothing here decides anything."""

from dataclasses import dataclass

import numpy as np
from scipy import stats

from bqcp.conformal.diagnostics import coverage_interval
from bqcp.conformal.sets import LabelSets, Sets
from bqcp.report.report import TableRow
from bqcp.tables.labels import plain, rows_by_code
from bqcp.tuning.objective import weighted_mean
from bqcp.tuning.settings import Settings
from bqcp.tuning.slices import Masks

_FALSE_ALARM_RATE = 0.05  # the chance that any slice is named although all are covered as asked
_NOTABLE_SHORTFALL = 0.03  # Slices always differ a little from the average.
_MOST_SLICES_NAMED = 3
_ONLY_BY = "Only by= (--by on the command line) gives a group the guarantee."


@dataclass(frozen=True)
class Measured:
    """The sets of n rows that no search saw, with their (n,) losses and weights."""

    settings: Settings
    sets: Sets
    losses: np.ndarray
    weights: np.ndarray
    untuned_losses: np.ndarray | None = None

    def by_slice(self, masks: Masks) -> list[TableRow]:
        """A line for each slice, the worst first."""
        table, sizes = [], self._sizes()
        for name, mask in sorted(masks.items(), key=lambda item: -self._mean(self.losses, item[1])):
            line: TableRow = {"slice": name, "rows": int(mask.sum()), "size": self._mean_size(sizes, mask)}
            if self.settings.guarantee.loss is not None:
                line["loss"] = self._mean(self.losses, mask)
            else:
                line |= self._coverage(1 - self.losses[mask], self.weights[mask])
                if self.untuned_losses is not None:
                    line["untuned_coverage"] = 1 - self._mean(self.untuned_losses, mask)
            table.append(line)
        return table

    def by_class(self, y: np.ndarray) -> list[TableRow]:
        """For each class that has rows, the share of them whose set holds it; the worst first."""
        if not isinstance(self.sets, LabelSets):
            return []
        classes, mask, sizes = self.sets.classes, self.sets.mask, self._sizes()
        members = rows_by_code(y, len(classes)) if y.ndim == 1 else map(np.flatnonzero, y.T)
        table = [
            {"class": plain(classes[column]), "rows": len(rows), "size": self._mean_size(sizes, rows)}
            | self._coverage(mask[rows, column], self.weights[rows])
            for column, rows in enumerate(members)
            if self.weights[rows].any()
        ]
        for line in table:  # A label of several parts would come back from storage as a list.
            line["class"] = repr(line["class"]) if isinstance(line["class"], tuple) else line["class"]
        return sorted(table, key=lambda line: line["coverage"])

    def slice_notes(self, masks: Masks, in_time: bool = False) -> list[str]:
        """Name the slices that are covered too rarely, and those that tuning harmed, beyond chance."""
        if self.settings.guarantee.loss is not None or not masks:
            return []
        floor, confidence = self.settings.min_slice_coverage, self.settings.guarantee.confidence
        limit = confidence - _NOTABLE_SHORTFALL if floor is None else floor
        level, short, harmed = _FALSE_ALARM_RATE / len(masks), [], []
        for line in self.by_slice(masks):
            mask, coverage = masks[line["slice"]], line["coverage"]
            count = _effective_rows(self.weights[mask])
            if coverage_interval(coverage * count, count, level)[1] < limit:
                short.append(f"{line['slice']!r} in {coverage:.0%} of {line['rows']:,} rows")
            before = line.get("untuned_coverage", 0)
            if coverage < min(limit, before - _NOTABLE_SHORTFALL) and self._harm_p_value(mask) < level:
                harmed.append(f"{line['slice']!r} from {before:.0%} to {coverage:.0%}")
        notes = []
        if short:
            missed = "less often than the confidence" if floor is None else "less often than the floor"
            can_set_floor = floor is None and self.settings.risk == "data" and not in_time
            remedy = "min_slice_coverage makes the search look after them. " if can_set_floor else ""
            notes.append(f"Some slices are covered {missed}: {_first_few(short)}. {remedy}{_ONLY_BY}")
        if harmed:
            notes.append(
                f"Tuning lowered the coverage of some slices: {_first_few(harmed)}. If they matter, set "
                f"min_slice_coverage. {_ONLY_BY}"
            )
        return notes

    def _harm_p_value(self, mask: np.ndarray) -> float:
        """McNemar's exact test of the rows that only one of the tuned and the untuned sets covers."""
        assert self.untuned_losses is not None
        change = (self.losses - self.untuned_losses)[mask]
        return float(stats.binom.cdf(np.sum(change < 0), np.count_nonzero(change), 0.5))

    def _coverage(self, covered: np.ndarray, weights: np.ndarray) -> TableRow:
        coverage, count = weighted_mean(covered, weights), _effective_rows(weights)
        low, high = coverage_interval(coverage * count, count)
        return {"coverage": coverage, "coverage_from": low, "coverage_to": high}

    def _sizes(self) -> np.ndarray:
        return self.sets.size.astype(float)

    def _mean_size(self, sizes: np.ndarray, rows: np.ndarray) -> float:
        return weighted_mean(sizes[rows], self.weights[rows])

    def _mean(self, values: np.ndarray, rows: np.ndarray) -> float:
        return weighted_mean(values[rows], self.weights[rows])


def _effective_rows(weights: np.ndarray) -> float:
    """Kish's effective sample size."""
    relative = weights / weights.max()
    return float(relative.sum() ** 2 / np.sum(relative**2))


def _first_few(texts: list[str]) -> str:
    more = len(texts) - _MOST_SLICES_NAMED
    return "; ".join(texts[:_MOST_SLICES_NAMED]) + f"; and {more:,} more" * (more > 0)
