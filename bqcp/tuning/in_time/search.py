"""The search in time. θ is a block, the size is the interval score, and the risk is the miss rate."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from bqcp.conformal.interval_scores import Normalized
from bqcp.conformal.nested import Score
from bqcp.conformal.outputs import Outputs
from bqcp.conformal.scores import make_score
from bqcp.models.protocols import Params
from bqcp.search.space import Choice, Dimension, Integer, Real, sobol_params
from bqcp.streaming.scoring import is_standardised
from bqcp.streaming.standardiser import WINDOWS
from bqcp.streaming.track import StreamKnobs
from bqcp.tables.labels import factorize
from bqcp.tables.rows import Rows
from bqcp.tuning.candidates import SCORE_PREFIX, score_params, with_params, within
from bqcp.tuning.data import HeldOut, TuningData
from bqcp.tuning.in_time.backtest import backtest
from bqcp.tuning.in_time.blocks import Block
from bqcp.tuning.in_time.schedule import ISSUED, LABELLED
from bqcp.tuning.settings import Settings
from bqcp.tuning.store import TuningStore

WINDOW, STEP = "stream__window", "stream__step"
_POWER = SCORE_PREFIX + "scale_power"
_LONGEST_IN_BATCHES = 2  # A window of at least this many batches is always offered.
_KEPT_MISSES = (5, 200)  # the range of a window of scores, by the misses that it is expected to hold
# As shares of α. The interval score hardly tells small steps apart, while the bound on the miss rate grows
# with 1 / step, and so does the time for which a stretch can stay poorly covered. So the ranges have a floor.
_STEPS = (0.02, 0.5)
# Standardised residuals leave the step little to follow. A larger one wins on short blocks, and loses later.
_STANDARDISED_STEPS = (0.04, 0.1)
_MISS_RATE_SLACK = 0.1  # as a share of α, and beyond the sampling error
_BATCH_CORRELATION = 0.2  # Rows that get the same thresholds tend to be missed together.


def split_space(space: Mapping[str, Dimension] | None) -> tuple[Mapping[str, Dimension] | None, dict]:
    """The user's space without the knobs of the stream, and those knobs."""
    if not isinstance(space, Mapping) or not (
        own := {key: space[key] for key in (WINDOW, STEP) if key in space}
    ):
        return space, {}
    for key, knob in own.items():
        ends = (
            knob.options if isinstance(knob, Choice) else [getattr(knob, end, 0) for end in ("low", "high")]
        )
        if not all(value >= 1 if key == WINDOW else 0 < value < 1 for value in ends):
            wanted = "at least 1 row" if key == WINDOW else "between 0 and 1"
            raise ValueError(f"space[{key!r}] must be a knob whose values are {wanted}, got {knob!r}")
    return {key: knob for key, knob in space.items() if key not in own} or None, own


def score_in_time(settings: Settings, rows: Rows) -> str | Score | Callable:
    """What "auto" stands for: a score with a scale to tune, since a stream issues one interval a row."""
    candidates, outputs = settings.candidates, rows.outputs
    if candidates.score != "auto":
        return candidates.score
    if not settings.task.is_real:
        return "lac"
    if outputs is None:
        name = candidates.model.expected_score
    else:
        name = (
            "quantile" if outputs.lower is not None else "absolute" if outputs.scale is None else "normalized"
        )
    if name == "absolute":
        return make_score("relative", scale_power=0)  # which is the absolute score until the search moves it
    return "normalized" if name == "density" else name


@dataclass(frozen=True)
class TimeSearch:
    """The knobs and the trials. It may be sent to a worker process."""

    data: TuningData
    blocks: list[Block]
    stream_space: dict[str, Dimension]  # the user's
    batch: int
    store: TuningStore | None = None  # keeps the fits, if the model has no knobs
    _held: dict[int, HeldOut] = field(default_factory=dict)

    @property
    def settings(self) -> Settings:
        return self.data.settings

    @property
    def space(self) -> dict[str, Dimension]:
        candidates, score = self.settings.candidates, self._plain_score()
        if candidates.score_space == {}:
            return {}
        # Other knobs of a real target's score shape its sets, but hardly the residuals that a stream follows.
        is_tunable = isinstance(score, Normalized) or not self.settings.task.is_real
        own = candidates.space_of_score(getattr(score, "knobs", {}) if is_tunable else {})
        return candidates.model_space | own | self._stream_ranges() | self.stream_space

    @property
    def defaults(self) -> Params:
        """The params of the score and the stream that stand unless others are clearly better."""
        knobs = StreamKnobs.default(self.settings.guarantee.target, self._is_standardised)
        window, step = max(knobs.window, self.batch), max(knobs.step, self._step_range.low)
        return score_params(self._plain_score()) | {WINDOW: window, STEP: step}

    def starts(self) -> list[Params]:
        """The defaults, and then the other kinds of scale, which a first design might not reach."""
        candidates, space = self.settings.candidates, self.space
        # A range that the user gave for the stream is kept to, even if it leaves out the default.
        default = next(iter(sobol_params(self.stream_space, 1, self.settings.seed)), {})
        default |= within(space, candidates.default_params() | self.defaults)
        scales = [within(space, {_POWER: power}) for power in (1.0, 0.5, 0.0)]
        return [default | own for own in [*candidates.starts, {}, *scales]]

    def max_risk(self) -> float:
        """A stream's miss rate is α in the long run. A block may pass that by chance, but not by much."""
        alpha, counts = self.settings.guarantee.target, [len(block.replayed) for block in self.blocks]
        rows = min(counts) if self.settings.constraint == "worst" else sum(counts)
        design_effect = 1 + (self.batch - 1) * _BATCH_CORRELATION
        return alpha * (1 + _MISS_RATE_SLACK) + 2 * math.sqrt(design_effect * alpha * (1 - alpha) / rows)

    def evaluate(self, block: int, params: Params) -> tuple[float, float]:
        held, first = self._outputs(block, params), len(self.blocks[block].warm_up)
        score = self.score(params, held.outputs[:first])
        found = backtest(
            self.settings, self.data.rows.take(held.positions), held.outputs, first, score, self.knobs(params)
        )
        return found.interval_score, float(found.missed.mean())

    def score(self, params: Params, outputs: Outputs) -> Score:
        """The score with these params. The outputs of some tuning rows give them their units."""
        candidates = self.settings.candidates
        name = candidates.score if isinstance(candidates.score, str) else None
        score = candidates.default_score(name, outputs).anchored(outputs)
        return with_params(score, params)

    def knobs(self, params: Params) -> StreamKnobs:
        params = self.defaults | params
        return StreamKnobs(round(params[WINDOW]), float(params[STEP]), self.batch)

    def _outputs(self, number: int, params: Params) -> HeldOut:
        """The model's outputs on a block. Without knobs of the model, each block is fitted once."""
        data, block, name = self.data, self.blocks[number], f"block {number}"
        if number in self._held:
            return self._held[number]
        if self.store is not None and (state := self.store.get(name)):
            return self._held.setdefault(number, HeldOut.from_state(state))
        model = self.settings.candidates.model
        if data.rows.outputs is None:
            model = data.fit(
                params, data.rows.take(block.train), self.settings.executor if self.store else None
            )
        held = data.outputs_at(model, np.concatenate([block.warm_up, block.replayed]))
        if self.store is not None:
            self._held[number] = held
            if data.rows.outputs is None:
                self.store.put(name, held.to_state)
        return held

    def _plain_score(self) -> Score:
        score = self.settings.candidates.score
        return make_score(score) if isinstance(score, str) else score  # type: ignore[return-value]

    @property
    def _is_standardised(self) -> bool:
        outputs, task = self.data.rows.outputs, self.settings.task
        if outputs is None:
            has_quantiles = self.settings.candidates.model.expected_score == "quantile"
        else:
            has_quantiles = outputs.lower is not None
        return is_standardised(task.kind, self._plain_score(), has_quantiles)

    @property
    def _step_range(self) -> Real:
        alpha = self.settings.guarantee.target
        low, high = _STANDARDISED_STEPS if self._is_standardised else _STEPS
        return Real(alpha * low, alpha * high, log=True)

    def _stream_ranges(self) -> dict[str, Dimension]:
        alpha = self.settings.guarantee.target
        low, high = max(WINDOWS[0], self.batch), max(WINDOWS[-1], _LONGEST_IN_BATCHES * self.batch)
        if not self._is_standardised:
            low, high = (round(misses / alpha) for misses in _KEPT_MISSES)
            high = max(high, _LONGEST_IN_BATCHES * self.batch)
        return {WINDOW: Integer(low, high, log=True), STEP: self._step_range}


def typical_batch(data: TuningData) -> int:
    """The size of the batches in which a group's labels would be as stale as they are under the schedule."""
    schedule = data.rows.schedule
    assert schedule is not None
    places = np.zeros(len(schedule), dtype=np.intp)
    if data.settings.by is not None:
        places = factorize("by", data.rows.y if data.settings.by == "class" else data.rows.groups)[0]
    batches = len(np.unique(np.column_stack([places, schedule[:, ISSUED]]), axis=0))
    delay = np.mean(schedule[:, LABELLED] - schedule[:, ISSUED] - 1)
    return max(1, round(len(schedule) / batches * (1 + 2 * delay)))
