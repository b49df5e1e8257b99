"""Outputs from ready-made draws of each row's target, such as a sampler's posterior predictive."""

import numpy as np
from scipy import special

from bqcp.checks import name_rows
from bqcp.conformal.blocks import row_blocks
from bqcp.conformal.density import NormalMixture
from bqcp.conformal.outputs import Outputs
from bqcp.limits import check_limit
from bqcp.models.precomputed import as_floats
from bqcp.tables.containers import TableLike, as_frame, column_names

_COMPONENTS = 32  # A row's density has one for each of this many equal shares of its draws.
_NORMAL_IQR = 2 * special.ndtri(0.75)


def read_draws(X: TableLike, confidence: float) -> Outputs:
    """From (n, S) draws: their mean, standard deviation, central quantiles and a smoothed density."""
    draws = as_floats(X if column_names(X) is None else as_frame(X), "the draws")
    if draws.ndim != 2 or draws.shape[1] < 2:
        raise ValueError(
            f"model='draws' needs X of shape (rows, draws) with at least 2 draws, got {draws.shape}; "
            "samplers give (chains, draws, rows), so use .reshape(-1, rows).T"
        )
    check_limit("rows", len(draws))
    if (bad := ~np.isfinite(draws).all(axis=1)).any():
        raise ValueError(f"the draws are missing or infinite in {name_rows(bad)}")
    count = min(_COMPONENTS, draws.shape[1])
    summary, (means, scales) = np.empty((4, len(draws))), np.empty((2, len(draws), count))
    for rows in row_blocks(*draws.shape):
        ordered = np.sort(draws[rows].astype(float, order="C"), axis=1)
        summary[:2, rows] = ordered.mean(axis=1), ordered.std(axis=1, ddof=1)
        summary[2:, rows] = np.quantile(ordered, [(1 - confidence) / 2, (1 + confidence) / 2], axis=1)
        means[rows], scales[rows] = _components(ordered, count, summary[1, rows])
    prediction, scale, lower, upper = summary
    return Outputs(prediction, scale, lower, upper, NormalMixture(np.ones((1, count)), means, scales))


def _components(ordered: np.ndarray, count: int, std: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The means and scales of a kernel density estimate on evenly spaced quantiles.

    The bandwidth is Silverman's, widened to the gap to the nearer neighbour so that tails have no holes.
    """
    means = np.quantile(ordered, (np.arange(count) + 0.5) / count, axis=1).T
    low, high = np.quantile(ordered, [0.25, 0.75], axis=1)
    spread = np.where(high > low, np.minimum(std, (high - low) / _NORMAL_IQR), std)
    bandwidth = 0.9 * spread * ordered.shape[1] ** -0.2
    gaps = np.pad(np.diff(means, axis=1), ((0, 0), (1, 1)), "edge")
    scales = np.maximum(np.minimum(gaps[:, :-1], gaps[:, 1:]), bandwidth[:, None])
    floor = 1e-9 * (np.abs(means) + (spread == 0)[:, None])  # All of a row's draws may be equal.
    return means, np.maximum(scales, floor)
