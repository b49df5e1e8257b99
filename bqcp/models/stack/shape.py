"""The shape of the predictive density: skew, heavy tails, several modes, and values that repeat."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import special

from bqcp.conformal.density import NormalMixture
from bqcp.models.stack.forest import Forest, fit_forest
from bqcp.models.stack.rows import Rows

_JUDGED_ROWS = 10_000
_WORTH = 0.06  # nats a row, about as many percent of size, for which sets may stop being symmetric intervals


@dataclass(frozen=True, eq=False)
class Shape:
    """A mixture of two densities.

    One is a shape of error that all rows share, moved to each row's prediction and stretched by its scale.
    The other, with weight `share`, is a forest's probabilities for bins of the target.
    """

    errors: np.ndarray  # (3, M) weights, means and scales
    bins: np.ndarray  # (2, B) means and scales
    forest: Forest | None
    share: float
    pays: bool  # whether held-out rows were much likelier under it than under a symmetric density

    def density(self, inputs: np.ndarray, prediction: np.ndarray, scale: np.ndarray) -> NormalMixture:
        return self._mix(prediction, scale, None if self.forest is None else self.forest.predict(inputs))

    def _mix(self, prediction: np.ndarray, scale: np.ndarray, binned: np.ndarray | None) -> NormalMixture:
        weights, means, scales = self.errors
        parts = [
            np.tile(weights * (1 - self.share), (len(scale), 1)),
            prediction[:, None] + scale[:, None] * means,
            scale[:, None] * scales,
        ]
        if binned is not None:
            widths = np.minimum(self.bins[1], 2 * scale[:, None])
            more = (self.share * binned, np.tile(self.bins[0], (len(scale), 1)), widths)
            parts = [np.hstack(pair) for pair in zip(parts, more, strict=True)]
        return NormalMixture(*parts)

    @classmethod
    def from_state(cls, state: dict) -> Self:
        parts: dict = {"forest": state["forest"] and Forest(**state["forest"])}
        return cls(**state | parts)


def fit_shape(rows: Rows, prediction: np.ndarray, scale: np.ndarray) -> tuple[Shape, NormalMixture]:
    """The shape and the held-out densities, from each row's held-out prediction and scale."""
    judged = rows.sample(_JUDGED_ROWS)
    y = rows.y[judged, None]
    values = np.unique(rows.y)
    # A value that repeats stands for the cell around it, so that a set's size counts the values it holds.
    cell = np.median(np.diff(values)) / np.sqrt(12) if len(values) > 1 else 0.0
    errors = _fit_errors(((rows.y - prediction) / scale)[judged], min(cell / np.median(scale), 1))
    shape = Shape(errors, np.zeros((2, 0)), None, 0.0, False)
    density = shape._mix(prediction, scale, None)
    best = density[judged].log_prob(y)
    symmetric = np.logaddexp(best, density[judged].log_prob(2 * prediction[judged, None] - y)) - np.log(2)
    if len(rows) >= 100 and len(values) > 1:
        labels, bins = _cut(rows.y, cell)
        leaf = max(int(np.sqrt(len(rows)) / 5), 3)
        forest, binned, _ = fit_forest(replace(rows, y=labels, classes=bins.shape[1]), trees=96, leaf=leaf)
        richer = Shape(errors, bins, forest, 1.0, False)
        alone = richer._mix(prediction[judged], scale[judged], binned[judged]).log_prob(y)
        shares = np.linspace(0.1, 0.9, 9)
        blends = np.logaddexp(alone + np.log(shares), best + np.log1p(-shares))
        pick = [blends.mean(axis=0).argmax()]
        if _is_gain(blends[:, pick] - best):
            shape, best = replace(richer, share=float(shares[pick[0]])), blends[:, pick]
            density = shape._mix(prediction, scale, binned)
    return replace(shape, pays=_is_gain(best - symmetric)), density


def _is_gain(gains: np.ndarray) -> bool:
    return bool(gains.mean() > max(_WORTH, 3 * gains.std() / np.sqrt(len(gains))))


def _fit_errors(errors: np.ndarray, floor: float) -> np.ndarray:
    """(3, M) a normal mixture for errors in units of their mean size, by EM, with M chosen by BIC."""
    errors, floor = np.clip(errors, -30, 30), max(floor, 0.1)
    fits = []
    for count in range(1, min(len(errors) // 40, 3) + 2):
        means = np.quantile(errors, (np.arange(count) + 0.5) / count)
        weights, scales = np.full(count, 1 / count), np.full(count, max(errors.std() / count**0.5, floor))
        for _ in range(60):
            joint = np.log(weights / scales)[:, None] - ((errors - means[:, None]) / scales[:, None]) ** 2 / 2
            totals = special.logsumexp(joint, axis=0)
            owned = np.exp(joint - totals)
            counts = owned.sum(axis=1) + 1  # one imagined error of typical size keeps a component alive
            weights, means = counts / counts.sum(), owned @ errors / counts
            squares = (owned * (errors - means[:, None]) ** 2).sum(axis=1) + 1
            scales = np.maximum(np.sqrt(squares / counts), floor)
        fits.append((totals.sum() - 1.5 * count * np.log(len(errors)), np.stack([weights, means, scales])))
    return max(fits, key=lambda fit: fit[0])[1]


def _cut(y: np.ndarray, cell: float) -> tuple[np.ndarray, np.ndarray]:
    """(n,) bin numbers and the (2, B) bins' means and scales. A common value gets a bin of its own."""
    count = int(np.clip(np.sqrt(len(y)) / 1.5, 8, 24))
    values, labels, repeats = np.unique(y, return_inverse=True, return_counts=True)
    if len(values) > count:
        slots, common = (np.cumsum(repeats) - repeats / 2) * count // len(y), repeats * count > len(y) / 2
        labels = np.cumsum(np.append(False, (np.diff(slots) > 0) | common[1:] | common[:-1]))[labels]
    sizes = np.bincount(labels)
    means = np.bincount(labels, y) / sizes
    spreads = np.sqrt(np.bincount(labels, (y - means[labels]) ** 2) / sizes)
    return labels, np.stack([means, np.hypot(1.5 * spreads, cell)])
