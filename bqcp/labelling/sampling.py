"""Choose the rows to label.

A uniform draw takes the next row of the shuffled pool. An active draw looks at the next few, labels one
of them, favouring rows whose loss is in doubt, and never returns to the others. Either way a draw uses
only fresh rows and what earlier draws showed, so its estimate is unbiased for the pool's source. It spends
unlabelled rows where a bound from the pool to its source would spend risk.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bqcp.labelling.draws import Draws, Terms, checkpoints
from bqcp.labelling.evidence import Evidence
from bqcp.labelling.guess import recalibrate

_WIDEST = 16  # rows looked at for one label
_RESERVE = 10_000  # without a budget, the labels that the pool must still be able to give
_OPEN_HORIZON = 1_000  # without a budget, the labels that the stakes are taken to aim at
_WORST_DRAW = 0.5  # of the wealth, at the usual stake: smaller keeps the sampling closer to uniform
_WORTHWHILE = 0.9  # the variance, relative to uniform draws, below which active draws are used


@dataclass(frozen=True)
class Plan:
    """How to draw actively until the next checkpoint."""

    expected: Callable[[np.ndarray], np.ndarray]  # (m,) rows -> (m,) expected losses
    width: int
    ceiling: float
    saving: float


class Sampler:
    """Draws from one pool. `guess(rows, threshold)` gives the model's (m,) guesses; None draws uniformly."""

    def __init__(
        self, terms: Terms, guess: Callable[[np.ndarray, float], np.ndarray] | None, seed: int
    ) -> None:
        self.terms, self.guess, self.seed = terms, guess, seed
        # Stored draws point into this order, and only RandomState's stream is fixed across NumPy versions.
        self.order = np.random.RandomState(np.random.PCG64(seed)).permutation(terms.pool)
        self._planned: tuple[int, Plan | None] = (0, None)

    def __getstate__(self) -> dict:
        return {**self.__dict__, "_planned": (0, None)}

    def room(self, draws: Draws) -> int:
        """How many more rows can be drawn."""
        unseen = self.terms.pool - (len(draws) if self.terms.pool_only else _seen(draws))
        return unseen if self.terms.budget is None else min(unseen, self.terms.budget - len(draws))

    def draw(self, count: int, draws: Draws, evidence: Evidence) -> Draws:
        """Up to `count` draws to follow `draws`, of which the first are answered in `evidence`."""
        count = min(count, self.room(draws))
        plan = self._plan(evidence) if count else None
        if plan is None or (width := min(plan.width, self._width(draws, count))) < 2:
            return self._uniform(count, draws)
        rng = np.random.default_rng([self.seed, 1, len(draws)])
        if self.terms.pool_only:
            return self._from_undrawn(count, draws, plan, rng)
        seen = _seen(draws) + width * np.arange(1, count + 1)
        return _choose(self.order[_seen(draws) : seen[-1]].reshape(count, width), seen, plan, rng)

    def expected_losses(self, guesses: np.ndarray, losses: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        return recalibrate(guesses, losses)

    def ceiling(self, variance: float) -> float:
        """The largest estimate that leaves room for the stakes, for estimates of this variance."""
        stake = np.sqrt(-1.5 * np.log(self.terms.error) / ((self.terms.budget or _OPEN_HORIZON) * variance))
        return max(1.0, self.terms.limit + _WORST_DRAW / stake)

    def _plan(self, evidence: Evidence) -> Plan | None:
        counts = checkpoints(len(evidence))
        if self.guess is None or not counts:
            return None
        if self._planned[0] != counts[-1]:
            self._planned = counts[-1], self._learn(evidence.first(counts[-1]), self.guess)
        return self._planned[1]

    def _learn(self, evidence: Evidence, guess: Callable[[np.ndarray, float], np.ndarray]) -> Plan | None:
        """Recalibrate the guess, and rehearse active draws on the labelled rows to see if they would pay."""
        draws, width = evidence.draws, self._width(evidence.draws, 1)
        if width < 2 or not np.isfinite(threshold := evidence.estimate(0.9 * self.terms.limit)):
            return None
        guesses, losses = guess(draws.row, threshold), evidence.losses(np.array([threshold]))[:, 0]
        to_loss = self.expected_losses(guesses, losses)
        expected, shares = to_loss(guesses), draws.weight / draws.weight.sum()
        noise = expected * (1 - expected)
        if not self.terms.binary:
            noise *= min(1, shares @ (losses - expected) ** 2 / (shares @ noise))
        plain = shares @ (noise + (expected - shares @ expected) ** 2)

        blocks = np.random.default_rng([self.seed, 2]).choice(len(draws), (256, width), p=shares)
        saving = 1.0
        for _ in range(2):
            ceiling = self.ceiling(max(saving * plain, 1e-6))
            chances = _chances(expected[blocks], ceiling)
            within = (noise[blocks] / chances).mean() / width
            saving = float((within + expected[blocks].mean(axis=1).var()) / max(plain, 1e-300))
        if not 0 < saving < _WORTHWHILE:
            return None
        return Plan(lambda rows: to_loss(guess(rows, threshold)), width, ceiling, saving)

    def _width(self, draws: Draws, count: int) -> int:
        """The most rows that each draw can use up, and still leave enough for the labels to come."""
        if self.terms.pool_only:
            return _WIDEST
        wanted = _RESERVE if self.terms.budget is None else self.terms.budget - len(draws)
        return min(_WIDEST, (self.terms.pool - _seen(draws)) // max(wanted, count))

    def _uniform(self, count: int, draws: Draws) -> Draws:
        start = _seen(draws)
        places = np.arange(start, start + count)
        if self.terms.pool_only:
            ahead = self.order[start : start + count + len(draws)]
            places = start + np.flatnonzero(~np.isin(ahead, draws.row))[:count]
        return Draws.uniform(self.order[places], places + 1)

    def _from_undrawn(self, count: int, draws: Draws, plan: Plan, rng: np.random.Generator) -> Draws:
        """For the pool's own risk, a row that was passed over goes back among the undrawn."""
        undrawn = np.delete(np.arange(self.terms.pool), draws.row)
        batch = Draws.none()
        while len(batch) < count:
            size = min(count - len(batch), 1 + int(np.sqrt(len(undrawn) / plan.width)))
            blocks = undrawn[rng.integers(len(undrawn), size=(size, plan.width))]
            part = _choose(blocks, np.full(size, _seen(draws)), plan, rng)
            # A block that holds a row chosen just before it is drawn again, with all that follow.
            rows = part.row.tolist()
            stale = (step for step in range(1, size) if set(blocks[step].tolist()).intersection(rows[:step]))
            part = part[: next(stale, size)]
            batch += part
            undrawn = np.delete(undrawn, undrawn.searchsorted(part.row))
        return batch


def _seen(draws: Draws) -> int:
    return int(draws.seen[-1]) if len(draws) else 0


def _chances(expected: np.ndarray, ceiling: float) -> np.ndarray:
    """(n, m) expected losses -> (n, m) chances that sum to 1 in each block of m rows.

    They follow each loss's standard deviation, as far as that keeps every estimate under the ceiling.
    """
    least = (1 - expected) / (expected.shape[1] * (ceiling - expected.mean(axis=1, keepdims=True)))
    best = np.sqrt(expected * (1 - expected))
    wanted = np.maximum(best / best.sum(axis=1, keepdims=True) - least, 1e-12)
    spare = np.maximum(1 - least.sum(axis=1, keepdims=True), 0)
    return least + spare * wanted / wanted.sum(axis=1, keepdims=True)


def _choose(blocks: np.ndarray, seen: np.ndarray, plan: Plan, rng: np.random.Generator) -> Draws:
    """One row from each of (n, m) blocks."""
    count, width = blocks.shape
    expected = plan.expected(blocks.ravel()).reshape(count, width)
    chances = _chances(expected, plan.ceiling)
    chosen = np.arange(count), (chances.cumsum(axis=1)[:, :-1] <= rng.random((count, 1))).sum(axis=1)
    weight = 1 / (width * chances[chosen])
    offset = expected.mean(axis=1) - weight * expected[chosen]
    return Draws(
        blocks[chosen], seen, offset, weight, np.full(count, plan.ceiling), np.full(count, plan.saving)
    )
