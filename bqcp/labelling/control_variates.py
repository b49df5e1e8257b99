"""Prediction-powered estimates for uniform draws: the loss, less its prediction, plus the block's mean one.

The labelled row and the rest of its block are exchangeable, so what is added has mean 0 whatever the proxy
says. Predictions come from the labels of earlier draws only. They are made once a draw counts, and not when
it is asked for, so that a large batch gains from its own earlier labels.
"""

from dataclasses import replace

import numpy as np

from bqcp.labelling.draws import RowDraws, checkpoints
from bqcp.labelling.loss_model import LossLearner, LossModel
from bqcp.labelling.sample import LabelledSample
from bqcp.labelling.sampling import LARGEST_BLOCK, WORTHWHILE_RATIO, RowSampler, proxy_max_estimate


def add_control_variates(
    sample: LabelledSample, adjusted: RowDraws, sampler: RowSampler, learner: LossLearner
) -> RowDraws:
    """All the sample's draws with their control variates, of which the first are already `adjusted`."""
    for stop in [*checkpoints(len(sample) - 1), len(sample)]:
        start = len(adjusted)
        if start < stop:
            model = learner.model(replace(sample.first(start), draws=adjusted))
            draws = sample.draws[:stop]
            adjusted += draws[start:] if model is None else _adjust(draws, start, sampler, model)
    return adjusted


def rows_of_blocks(earlier: RowDraws, new: RowDraws, sampler: RowSampler) -> np.ndarray:
    """Every row whose proxy label the control variates of the new draws may need."""
    if not sampler.settings.pool_only:
        return sampler.order[earlier.rows_seen : new.rows_seen]
    draws, uniform = earlier + new, len(earlier) + np.flatnonzero(new.variance_ratio == 1)
    return np.concatenate(
        [new.row, *(_block_of_undrawn(draws, number, sampler) for number in uniform.tolist())]
    )


def block_offsets(predicted: np.ndarray, max_estimate: float) -> np.ndarray:
    """(n, m) predicted losses -> (n, m) the offset that each row of a block would get as the labelled one.

    A block's offsets sum to 0. They are scaled down together if an estimate could exceed `max_estimate`.
    """
    offsets = predicted.mean(axis=1, keepdims=True) - predicted
    room = max_estimate - 1
    return offsets * room / np.maximum(offsets.max(axis=1, keepdims=True), room)


def _adjust(draws: RowDraws, start: int, sampler: RowSampler, model: LossModel) -> RowDraws:
    """The draws from `start` on. Active ones, which have their control variates already, stay as they are."""
    new = RowDraws(*(column.copy() for column in draws[start:].columns()))
    is_uniform, bound = new.variance_ratio == 1, proxy_max_estimate(sampler.settings)
    pool_only = sampler.settings.pool_only
    sizes = np.full(len(new), LARGEST_BLOCK) if pool_only else np.diff(draws.seen, prepend=0)[start:]
    noise_share = model.shares @ model.noise / max(model.loss_variance, 1e-300)
    for size in np.unique(sizes[is_uniform]):
        ratio = noise_share + (1 - noise_share) / size
        if not 0 < ratio < WORTHWHILE_RATIO:
            continue
        places = np.flatnonzero(is_uniform & (sizes == size))
        if pool_only:
            blocks = np.array([_block_of_undrawn(draws, start + place, sampler) for place in places.tolist()])
        else:
            blocks = sampler.order[new.seen[places, None] + np.arange(-size, 0)]
        new.offset[places] = block_offsets(model.predict(blocks), bound)[:, -1]
        new.max_estimate[places], new.variance_ratio[places] = bound, ratio
    return new


def _block_of_undrawn(draws: RowDraws, number: int, sampler: RowSampler) -> np.ndarray:
    """Rows drawn with replacement from those that were undrawn before this draw, and last its own row."""
    rng = np.random.default_rng([sampler.seed, 4, number])
    earlier = np.sort(draws.row[:number])
    ranks = rng.integers(sampler.settings.pool_size - number, size=LARGEST_BLOCK - 1)
    # The undrawn row of rank r is r plus the number of drawn rows before it.
    others = ranks + (earlier - np.arange(number)).searchsorted(ranks, "right")
    return np.append(others, draws.row[number])
