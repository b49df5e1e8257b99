"""The report's notes: what in the outcome of `tune` deserves a look."""

import numpy as np
from scipy import stats

from bqcp.conformal.fitted import Calibration
from bqcp.conformal.sets import LabelSets, Sets
from bqcp.search.study import state_of
from bqcp.tables.labels import plain
from bqcp.tuning.objective import Objective, weighted_mean
from bqcp.tuning.problem import Selection

_NOTABLE_GROWTH = 1.005  # of the tuned size over the untuned one
_NOTABLE_EMPTY_SHARE = 0.01
_NOTABLE_SHORTFALL = 0.1  # of a class's coverage below the confidence
_FALSE_ALARM_RATE = 0.05  # the chance that any class is named although all are covered as asked
_MOST_CLASSES_NAMED = 3


def find_notes(
    selection: Selection, calibration: Calibration, measured: Objective, sets: Sets, untuned_size: float
) -> list[str]:
    """`sets` are those of the calibration rows in `measured`."""
    notes = []
    if np.isposinf(calibration.table).any():
        notes.append(
            "A threshold is infinite, so its sets are full: this guarantee needs more calibration rows."
        )
    elif calibration.weighted is not None and np.isposinf(sets.size).any():
        notes.append("Rows of a large weight get full sets: too few calibration rows weigh as much.")
    notes += _slice_notes(selection)
    if measured.settings.correction == "widen" and np.isin(calibration.table, selection.thresholds).any():
        notes.append("The searched threshold was the larger and is kept, so coverage is higher than needed.")
    if (
        weighted_mean(sets.size, measured.sample.weights) > _NOTABLE_GROWTH * untuned_size
        and not measured.settings.min_slice_coverage
    ):
        notes.append(
            "The tuned sets are the larger on these calibration rows, whose sampling error can outweigh a "
            "small gain. Choosing by them would void the guarantee."
        )
    if sets.empty.mean() > _NOTABLE_EMPTY_SHARE:
        notes.append("Empty sets lower the mean size and always miss. allow_empty=False forbids them.")
    outputs = measured.sample.outputs
    if outputs.lower is not None and np.mean(outputs.lower > outputs.upper) > 0.5:
        notes.append("The lower quantile is above the upper one in most rows. Are they swapped?")
    if isinstance(sets, LabelSets):
        notes += _poorly_covered_classes(measured, sets)
    if state_of(selection.study).interrupted:
        notes.append("The search was interrupted. The guarantee holds; the sets may not be the smallest.")
    return notes


def _slice_notes(selection: Selection) -> list[str]:
    """What the constraint on slices did to the search."""
    notes = []
    if selection.raised_confidence is not None:
        notes.append(
            f"To bring every slice up to the floor, all sets were made larger: they aim to cover "
            f"{selection.raised_confidence:.1%} of all rows. Giving the slices as by= may cost less."
        )
    if selection.is_held_back:
        notes.append(
            "Knobs with smaller sets were passed over, because they covered the worst slice less often than "
            "the defaults do. A number for min_slice_coverage may allow them."
        )
    if selection.slice_harm is not None:
        before, after = selection.slice_harm
        notes.append(
            f"On the tuning rows, the smaller sets took the worst slice from {before:.0%} to {after:.0%} "
            'coverage. min_slice_coverage="untuned" prevents that, and a number sets a floor.'
        )
    return notes


def _poorly_covered_classes(measured: Objective, sets: LabelSets) -> list[str]:
    """A note on the classes that a binomial test, with Bonferroni's correction, finds covered too rarely."""
    settings, y = measured.settings, measured.sample.targets[0]
    if y.ndim > 1 or settings.guarantee.loss is not None or (settings.per_class and not settings.pooled):
        return []
    confidence = settings.guarantee.confidence
    rows = np.bincount(y)
    covered = np.bincount(y, sets.mask[np.arange(len(y)), y]).astype(int)
    p_values = stats.binom.cdf(covered, rows, confidence)
    coverage = covered / np.maximum(rows, 1)
    is_poor = (p_values < _FALSE_ALARM_RATE / np.count_nonzero(rows)) & (
        coverage < confidence - _NOTABLE_SHORTFALL
    )
    poor = sorted(np.flatnonzero(is_poor), key=coverage.__getitem__)
    if not poor:
        return []
    named = [
        f"{plain(sets.classes[k])!r} in {covered[k]} of {rows[k]} rows" for k in poor[:_MOST_CLASSES_NAMED]
    ]
    if len(poor) > len(named):
        named.append(f"and {len(poor) - len(named)} more")
    remedy = "pooled=False" if settings.per_class else 'by="class"'
    return [
        f"Some classes are covered far less often than the average: {', '.join(named)}. "
        f"{remedy} gives each class the guarantee."
    ]
