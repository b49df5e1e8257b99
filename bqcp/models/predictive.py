"""The posterior predictive of some rows, from their likelihoods under each draw.

The likelihoods come as the tables that `families.decompose` gives, stacked to (rows, S draws, C components).
"""

from collections.abc import Iterable

import numpy as np
from scipy.special import softmax

from bqcp.conformal.blocks import row_blocks
from bqcp.conformal.density import NormalMixture
from bqcp.conformal.outputs import Outputs
from bqcp.models.draw_mixture import draw_mixture
from bqcp.models.families import Family

Tables = list[np.ndarray]

# One observation tells roots of probabilities apart to within 0.5. Half of that is used, because users read
# the probabilities themselves, and not only the sets.
_CLASS_SCALE = 0.25


def mix_draws(family: Family | None, blocks: Iterable[Tables]) -> Outputs:
    """The mean of the likelihoods over the draws, for consecutive blocks of rows. Classes have no family."""
    if family is None:
        means = [softmax(logits.astype(float), axis=2).mean(axis=1) for (logits,) in blocks]
        probabilities = np.concatenate(means)
        return Outputs(probabilities=probabilities, classes=np.arange(probabilities.shape[1]))
    weights, *parameters = join_blocks(
        [first / first.sum((1, 2), float, keepdims=True), *others] for first, *others in blocks
    )
    if not family.is_normal:
        mixture = draw_mixture(family, weights, parameters)
        return Outputs(*mixture.centre_and_scale(), density=mixture)
    named = dict(zip(family.names, parameters, strict=True))
    density = NormalMixture.restore(weights, named["loc"], named["scale"])
    parts = [(density[block].mean(), density[block].std()) for block in row_blocks(*weights.shape)]
    prediction, scale = np.concatenate(parts, axis=1)
    return Outputs(prediction, scale, density=density)


def describe_draws(family: Family | None, tables: Tables) -> tuple[np.ndarray, np.ndarray]:
    """Where each likelihood lies, (rows, S, f), and the (rows, S) distance over which that matters.

    A likelihood over a number lies at one scale on either side of its centre, so that a change of width
    counts as a move. One over classes lies at the roots of its probabilities, so that rare classes count.
    """
    if family is None:
        probabilities = softmax(tables[0].astype(float), axis=2)
        return np.sqrt(probabilities * probabilities.shape[2]), np.full(probabilities.shape[:2], _CLASS_SCALE)
    rows, draws, components = tables[0].shape
    each = mix_draws(family, [[table.reshape(rows * draws, 1, components) for table in tables]])
    assert each.prediction is not None and each.scale is not None
    centre, scale = each.prediction.reshape(rows, draws), each.scale.reshape(rows, draws)
    return np.stack([centre - scale, centre + scale], axis=2), scale


def finite_rows(family: Family | None, tables: Tables) -> np.ndarray:
    """(rows, S) whether each likelihood's parameters are finite. The logit of a class may be -inf."""
    return np.all([(t < np.inf if family is None else np.isfinite(t)).all(axis=2) for t in tables], axis=0)


def join_blocks(blocks: Iterable[Tables]) -> Tables:
    """Blocks of (rows, S, C) tables as (n, S·C) in float64. A table that all rows share is held once."""
    kept = []
    for tables in blocks:
        flat = [table.reshape(len(table), -1) for table in tables]
        kept.append([np.broadcast_to(t[:1].copy(), t.shape) if (t == t[0]).all() else t for t in flat])
    joined = []
    for parts in zip(*kept, strict=True):
        first = parts[0][0]
        if all((part == first).all() for part in parts):
            joined.append(np.broadcast_to(first.astype(float), (sum(map(len, parts)), len(first))))
        else:
            joined.append(np.concatenate(parts, dtype=float))
    return joined
