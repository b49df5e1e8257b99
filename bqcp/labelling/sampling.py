"""Choose the rows to label.

The pool is shuffled once. A uniform draw takes its next row. An active draw looks at a *block* of the next
few, labels one of them, favouring rows whose loss is in doubt, and never returns to the others. Either way a
draw uses only fresh rows and what earlier draws showed, so its estimate is unbiased for the pool's source.
With a proxy, a uniform draw sets a block aside too, for `control_variates.py` to use.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bqcp.labelling.draws import LoopSettings, RowDraws, shuffled_order
from bqcp.labelling.loss_model import LossLearner, LossModel
from bqcp.labelling.sample import LabelledSample

LARGEST_BLOCK = 16  # rows that are looked at for one label
WORTHWHILE_RATIO = 0.9  # predicted losses are used only if they cut the variance to less than this share

# Without a budget, blocks are narrow enough to leave rows for this many further labels. A proxy gains far
# more from a block than choosing rows does, so it leaves fewer.
_RESERVED_LABELS, _RESERVED_LABELS_WITH_PROXY = 10_000, 1_000
_ASSUMED_BUDGET = 1_000  # without a budget, the number of labels for which the usual stake is worked out
_LARGEST_LOSS_OF_WEALTH = 0.5  # at the usual stake; a smaller share keeps the sampling closer to uniform
_TRIAL_BLOCKS = 256  # blocks resampled from the labelled rows, to see whether active draws would pay


@dataclass(frozen=True)
class SamplingRule:
    """How to draw actively."""

    predict: Callable[[np.ndarray], np.ndarray]  # rows -> their predicted losses
    block_size: int
    max_estimate: float
    variance_ratio: float


class RowSampler:
    """Draws from one pool: actively where the learner's predicted losses pay, and uniformly without one."""

    def __init__(self, settings: LoopSettings, learner: LossLearner | None, seed: int) -> None:
        self.settings, self.learner, self.seed = settings, learner, seed
        self.order = shuffled_order(settings.pool_size, seed)

    def room(self, draws: RowDraws) -> int:
        """How many more rows can be drawn."""
        settings = self.settings
        unseen = settings.pool_size - (len(draws) if settings.pool_only else draws.rows_seen)
        return unseen if settings.budget is None else min(unseen, settings.budget - len(draws))

    def draw(self, count: int, draws: RowDraws, sample: LabelledSample) -> RowDraws:
        """Up to `count` draws to follow `draws`, of which the first are answered in `sample`."""
        count = min(count, self.room(draws))
        block_size = self.block_size(draws, count) if count else 1
        # With a proxy, a batch that outweighs all labels so far does better to leave its blocks for later.
        is_premature = self.settings.has_proxy and len(draws) + count > 2 * len(sample)
        rule = None if block_size < 2 or is_premature else self._rule(sample)
        if rule is None:
            return self._draw_uniformly(count, draws, block_size if self.settings.has_proxy else 1)
        rng = np.random.default_rng([self.seed, 1, len(draws)])
        if self.settings.pool_only:
            return self._draw_from_undrawn(count, draws, rule, rng)
        block_size = min(block_size, rule.block_size)
        seen = draws.rows_seen + block_size * np.arange(1, count + 1)
        blocks = self.order[draws.rows_seen : seen[-1]].reshape(count, block_size)
        return draw_from_blocks(blocks, seen, rule, rng)

    def block_size(self, draws: RowDraws, count: int) -> int:
        """The most rows that each of `count` draws can use up, and leave enough for the labels to come."""
        settings = self.settings
        if settings.pool_only:
            return LARGEST_BLOCK
        reserved = _RESERVED_LABELS_WITH_PROXY if settings.has_proxy else _RESERVED_LABELS
        wanted = reserved if settings.budget is None else settings.budget - len(draws)
        return int(np.clip((settings.pool_size - draws.rows_seen) // max(wanted, count), 1, LARGEST_BLOCK))

    def max_estimate(self, variance: float) -> float:
        """The largest estimate that leaves room for the usual stake, for estimates of this variance."""
        settings = self.settings
        stake = settings.test.usual_stake(settings.budget or _ASSUMED_BUDGET, variance)
        least = proxy_max_estimate(settings) if settings.has_proxy else 1.0
        return max(least, settings.limit + _LARGEST_LOSS_OF_WEALTH / stake)

    def _rule(self, sample: LabelledSample) -> SamplingRule | None:
        """A rule for active draws, if a trial on the labelled rows says that they would pay."""
        model = None if self.learner is None else self.learner.model(sample)
        if model is None or (block_size := self.block_size(sample.draws[: len(model.fitted)], 1)) < 2:
            return None
        max_estimate, ratio = self._try_blocks(model, block_size)
        return (
            SamplingRule(model.predict, block_size, max_estimate, ratio)
            if 0 < ratio < WORTHWHILE_RATIO
            else None
        )

    def _try_blocks(self, model: LossModel, block_size: int) -> tuple[float, float]:
        """The bound on an estimate, and the variance ratio. Each depends on the other, so iterate twice."""
        rng = np.random.default_rng([self.seed, 2])
        blocks = rng.choice(len(model.fitted), (_TRIAL_BLOCKS, block_size), p=model.shares)
        predicted, ratio = model.fitted[blocks], 1.0
        for _ in range(2):
            max_estimate = self.max_estimate(max(ratio * model.loss_variance, 1e-6))
            within = (
                model.noise[blocks] / sampling_probabilities(predicted, max_estimate)
            ).mean() / block_size
            ratio = float((within + predicted.mean(axis=1).var()) / max(model.loss_variance, 1e-300))
        return max_estimate, ratio

    def _draw_uniformly(self, count: int, draws: RowDraws, block_size: int) -> RowDraws:
        """The last row of each block. For the pool's own risk, the next rows that have not been drawn."""
        start = draws.rows_seen
        if self.settings.pool_only:
            ahead = self.order[start : start + count + len(draws)]
            seen = start + 1 + np.flatnonzero(~np.isin(ahead, draws.row))[:count]
        else:
            seen = start + block_size * np.arange(1, count + 1)
        return RowDraws.uniform(self.order[seen - 1], seen)

    def _draw_from_undrawn(
        self, count: int, draws: RowDraws, rule: SamplingRule, rng: np.random.Generator
    ) -> RowDraws:
        """For the pool's own risk, a row that was passed over goes back among the undrawn."""
        undrawn = np.delete(np.arange(self.settings.pool_size), draws.row)
        batch = RowDraws.none()
        while len(batch) < count:
            size = min(count - len(batch), 1 + int(np.sqrt(len(undrawn) / rule.block_size)))
            blocks = undrawn[rng.integers(len(undrawn), size=(size, rule.block_size))]
            part = draw_from_blocks(blocks, np.full(size, draws.rows_seen), rule, rng)
            # A block that holds a row chosen just before it is drawn again, with all that follow.
            rows = part.row.tolist()
            stale = (step for step in range(1, size) if set(blocks[step].tolist()).intersection(rows[:step]))
            part = part[: next(stale, size)]
            batch += part
            undrawn = np.delete(undrawn, undrawn.searchsorted(part.row))
        return batch


def proxy_max_estimate(settings: LoopSettings) -> float:
    """Room for a loss of 1 that the proxy did not foresee, in a block whose mean is four times the limit."""
    return 1 + min(1, 4 * settings.limit)


def sampling_probabilities(predicted: np.ndarray, max_estimate: float) -> np.ndarray:
    """(n, m) predicted losses -> (n, m) probabilities that sum to 1 in each block of m rows.

    They are proportional to each loss's standard deviation (Neyman allocation), as far as that keeps every
    possible estimate within `max_estimate`.
    """
    least = (1 - predicted) / (predicted.shape[1] * (max_estimate - predicted.mean(axis=1, keepdims=True)))
    best = np.sqrt(predicted * (1 - predicted))
    wanted = np.maximum(best / best.sum(axis=1, keepdims=True) - least, 1e-12)
    spare = np.maximum(1 - least.sum(axis=1, keepdims=True), 0)
    return least + spare * wanted / wanted.sum(axis=1, keepdims=True)


def draw_from_blocks(
    blocks: np.ndarray, seen: np.ndarray, rule: SamplingRule, rng: np.random.Generator
) -> RowDraws:
    """One row from each of (n, m) blocks."""
    count, block_size = blocks.shape
    predicted = rule.predict(blocks)
    probabilities = sampling_probabilities(predicted, rule.max_estimate)
    chosen = np.arange(count), (probabilities.cumsum(axis=1)[:, :-1] <= rng.random((count, 1))).sum(axis=1)
    weight = 1 / (block_size * probabilities[chosen])
    offset = predicted.mean(axis=1) - weight * predicted[chosen]
    return RowDraws(
        blocks[chosen],
        seen,
        offset,
        weight,
        np.full(count, rule.max_estimate),
        np.full(count, rule.variance_ratio),
    )
