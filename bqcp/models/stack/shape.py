"""The shape of the predictive density: skew, heavy tails, several modes, and values that repeat."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import special

from bqcp.conformal.outputs import NormalMixture
from bqcp.models.stack.forest import Forest, fit_forest
from bqcp.models.stack.training import TrainingSet

_MAX_COMPARED_ROWS = 10_000  # Densities are compared on at most this many rows.
# A more flexible density must gain this many nats a row (about 6% of set size), by this many standard errors.
_MIN_GAIN = 0.06
_MIN_GAIN_STANDARD_ERRORS = 3

# The normal mixture for errors, which are in units of their mean absolute value.
_MAX_COMPONENTS = 4
_ROWS_PER_COMPONENT = 40
_EM_STEPS = 60
_MAX_ERROR = 30
_MIN_COMPONENT_SCALE = 0.1

# The forest that classifies the target into bins.
_MIN_BIN_FOREST_ROWS = 100
_BIN_TREES = 96
_MIN_BIN_LEAF = 3
_MIN_BINS, _MAX_BINS = 8, 24
_BIN_SMOOTHING = 1.5  # A bin's normal is this much wider than its targets, so that neighbours overlap.
_BIN_SHARES = np.linspace(0.1, 0.9, 9)


@dataclass(frozen=True, eq=False)
class DensityShape:
    """A mixture of two densities.

    One is a distribution of errors that all rows share, shifted to each row's prediction and stretched by its
    scale. The other, with weight `bin_share`, is a forest's probabilities for bins of the target.
    """

    errors: np.ndarray  # (3, M) weights, means and scales
    bins: np.ndarray  # (2, B) means and scales
    bin_forest: Forest | None
    bin_share: float
    is_asymmetric: bool  # whether held-out rows were clearly likelier under it than under a symmetric density

    def density(self, inputs: np.ndarray, prediction: np.ndarray, scale: np.ndarray) -> NormalMixture:
        """The density of each row, given the forest's inputs (n, d), its prediction and its scale."""
        return self.mix(
            prediction, scale, None if self.bin_forest is None else self.bin_forest.predict(inputs)
        )

    def mix(self, prediction: np.ndarray, scale: np.ndarray, bin_weights: np.ndarray | None) -> NormalMixture:
        """As `density`, given the forest's probabilities (n, B)."""
        weights, means, scales = self.errors
        parts = [
            np.tile(weights * (1 - self.bin_share), (len(scale), 1)),
            prediction[:, None] + scale[:, None] * means,
            scale[:, None] * scales,
        ]
        if bin_weights is not None:
            widths = np.minimum(self.bins[1], 2 * scale[:, None])
            more = (self.bin_share * bin_weights, np.tile(self.bins[0], (len(scale), 1)), widths)
            parts = [np.hstack(pair) for pair in zip(parts, more, strict=True)]
        return NormalMixture(*parts)

    @classmethod
    def from_state(cls, state: dict) -> Self:
        forest = state["bin_forest"] and Forest(**state["bin_forest"])
        return cls(state["errors"], state["bins"], forest, state["bin_share"], state["is_asymmetric"])


def fit_shape(
    data: TrainingSet, prediction: np.ndarray, scale: np.ndarray
) -> tuple[DensityShape, NormalMixture]:
    """The shape and the held-out densities, given each row's held-out prediction and scale."""
    compared = data.sample(_MAX_COMPARED_ROWS)
    y, values = data.y[compared, None], np.unique(data.y)
    # A value that repeats stands for the cell around it, so that a set's size counts the values in it.
    cell_std = np.median(np.diff(values)) / np.sqrt(12) if len(values) > 1 else 0.0
    errors = _fit_error_mixture(
        ((data.y - prediction) / scale)[compared], min(cell_std / np.median(scale), 1)
    )
    shape = DensityShape(errors, np.zeros((2, 0)), None, 0.0, False)
    density = shape.mix(prediction, scale, None)
    log_prob = density[compared].log_prob(y)
    mirrored = density[compared].log_prob(2 * prediction[compared, None] - y)
    symmetric_log_prob = np.logaddexp(log_prob, mirrored) - np.log(2)

    if len(data) >= _MIN_BIN_FOREST_ROWS and len(values) > 1:
        labels, bins = _bin_targets(data.y, cell_std)
        leaf = max(int(np.sqrt(len(data)) / 5), _MIN_BIN_LEAF)
        binned = replace(data, y=labels, classes=bins.shape[1])
        forest, bin_weights = fit_forest(binned, trees=_BIN_TREES, leaf=leaf)
        only_bins = DensityShape(errors, bins, forest, 1.0, False)
        bin_log_prob = only_bins.mix(prediction[compared], scale[compared], bin_weights[compared]).log_prob(y)
        blends = np.logaddexp(bin_log_prob + np.log(_BIN_SHARES), log_prob + np.log1p(-_BIN_SHARES))
        best = blends.mean(axis=0).argmax()
        if _is_gain(blends[:, [best]] - log_prob):
            shape, log_prob = replace(only_bins, bin_share=float(_BIN_SHARES[best])), blends[:, [best]]
            density = shape.mix(prediction, scale, bin_weights)
    return replace(shape, is_asymmetric=_is_gain(log_prob - symmetric_log_prob)), density


def _is_gain(gains: np.ndarray) -> bool:
    """Whether these differences in log density are both large and clear of sampling error."""
    standard_error = gains.std() / np.sqrt(len(gains))
    return bool(gains.mean() > max(_MIN_GAIN, _MIN_GAIN_STANDARD_ERRORS * standard_error))


def _fit_error_mixture(errors: np.ndarray, min_scale: float) -> np.ndarray:
    """The weights, means and scales (3, M) of a normal mixture, by EM, with M chosen by BIC.

    Scikit-learn's `GaussianMixture` has no floor on the scales, and warns when EM is cut short.
    """
    errors, min_scale = np.clip(errors, -_MAX_ERROR, _MAX_ERROR), max(min_scale, _MIN_COMPONENT_SCALE)
    fits = []
    for count in range(1, min(len(errors) // _ROWS_PER_COMPONENT + 1, _MAX_COMPONENTS) + 1):
        means = np.quantile(errors, (np.arange(count) + 0.5) / count)
        weights, scales = np.full(count, 1 / count), np.full(count, max(errors.std() / count**0.5, min_scale))
        for _ in range(_EM_STEPS):
            joint = np.log(weights / scales)[:, None] - ((errors - means[:, None]) / scales[:, None]) ** 2 / 2
            log_prob = special.logsumexp(joint, axis=0)
            responsibilities = np.exp(joint - log_prob)
            # A prior worth one error of typical size keeps each component from collapsing.
            counts = responsibilities.sum(axis=1) + 1
            weights, means = counts / counts.sum(), responsibilities @ errors / counts
            squares = (responsibilities * (errors - means[:, None]) ** 2).sum(axis=1) + 1
            scales = np.maximum(np.sqrt(squares / counts), min_scale)
        bic = 3 * count * np.log(len(errors)) - 2 * log_prob.sum()
        fits.append((bic, np.stack([weights, means, scales])))
    return min(fits, key=lambda fit: fit[0])[1]


def _bin_targets(y: np.ndarray, cell_std: float) -> tuple[np.ndarray, np.ndarray]:
    """Bin numbers (n,), and the bins' means and scales (2, B).

    Bins hold about equally many rows, and a value that would fill half a bin gets one of its own.
    """
    count = int(np.clip(np.sqrt(len(y)) / 1.5, _MIN_BINS, _MAX_BINS))
    values, labels, repeats = np.unique(y, return_inverse=True, return_counts=True)
    if len(values) > count:
        quantile_bins = (np.cumsum(repeats) - repeats / 2) * count // len(y)
        is_common = repeats * count > len(y) / 2
        starts_bin = (np.diff(quantile_bins) > 0) | is_common[1:] | is_common[:-1]
        labels = np.cumsum(np.append(False, starts_bin))[labels]
    sizes = np.bincount(labels)
    means = np.bincount(labels, y) / sizes
    spreads = np.sqrt(np.bincount(labels, (y - means[labels]) ** 2) / sizes)
    return labels, np.stack([means, np.hypot(_BIN_SMOOTHING * spreads, cell_std)])
