"""Lay out the settings to test, from safe to bold, along the surrogate's front of size against risk.

The surrogate is better at ranking settings than at placing their risks, since all trials share a few batches.
So the path runs on past the limits, in small steps, and the tests find out how far along it is safe to go.
"""

from typing import TypedDict

import numpy as np

from bqcp.certifying.allocation import Allocation, calls_for_tests, could_pass, first_horizon, later_horizon
from bqcp.certifying.calls import PipelineCalls
from bqcp.certifying.job import CertifyJob
from bqcp.certifying.search import SAFE_SHARE_OF_LIMIT, standard_errors
from bqcp.search.space import Codes, Space
from bqcp.search.study import Study, state_of

# A setting's margin is how far its risks lie below their limits, in the tests' standard errors.
_SAFE_MARGIN, _BOLDEST_MARGIN = 8, -6
_TRUSTED_MARGIN = 4  # The user's start opens the path if it seems to have this margin.
# A whole step along the front spends this much margin, or this share of the size, or part of each. The first
# figure is for calls that pay for only one test on all its rows, and falls as they pay for more.
_MARGIN_STEP, _SMALLEST_MARGIN_STEP, _SIZE_STEP = 4.4, 0.6, 0.8
_WIDENING_MARGIN = 3  # Beyond this margin, where tests are easy and tell little, steps grow in proportion.
_SMALLEST_GAIN = 0.01  # A step must be expected to lower the size by this share.
_PESSIMISM = 2  # Sizes and risks are taken this many standard deviations above their posterior means.
_SPREAD_CANDIDATES, _NEARBY_CANDIDATES, _NEARBY_SCALES = 256, 1536, (0.02, 0.05, 0.12)


class PathStep(TypedDict):
    """A setting to test, the most rows that its test may use, and what the surrogate expected of it."""

    codes: list[float]
    horizon: int
    size: float | None
    risk: list[float] | None


def plan_path(job: CertifyJob, allocation: Allocation, study: Study, calls: PipelineCalls) -> list[PathStep]:
    """Without a search, the path holds at most the start or the space's one setting."""
    state = state_of(study)
    done = [record.codes for record in state.store.records() if record.state == "done"]
    first, later = first_horizon(job, allocation), later_horizon(job, allocation)
    if not done:
        only = job.start if job.space.count > 1 else job.space.grid(1)[0].tolist()
        if only is None or not could_pass(job, first):
            return []
        return [PathStep(codes=list(only), horizon=first, size=None, risk=None)]

    candidates = _candidates(job.space, done, job.seed)
    size, size_std, risk, risk_std = state.surrogate().predict(candidates)
    errors = standard_errors(job, allocation, study, calls)
    margins = ((job.max_risk - risk - _PESSIMISM * risk_std) / errors).min(axis=1)
    safe = max(_SAFE_MARGIN, ((1 - SAFE_SHARE_OF_LIMIT) * job.max_risk / errors).min())
    step = max(_MARGIN_STEP * later / calls_for_tests(job, allocation), _SMALLEST_MARGIN_STEP)
    places = walk_front(size + _PESSIMISM * size_std, margins, min(safe, margins.max()), step)

    if job.start is not None:
        start, expected = candidates.index(job.start), ((job.max_risk - risk) / errors).min(axis=1)
        if expected[start] >= min(_TRUSTED_MARGIN, expected[places[0]]):
            places = [start, *(place for place in places if size[place] < size[start])]
    return [
        PathStep(
            codes=list(candidates[place]),
            horizon=later if number else first,
            size=float(size[place]),
            risk=risk[place].tolist(),
        )
        for number, place in enumerate(places)
    ]


def walk_front(sizes: np.ndarray, margins: np.ndarray, safe_margin: float, margin_step: float) -> list[int]:
    """Candidates on the Pareto front, about a step apart, from the cheapest safe one to the boldest."""
    order = np.argsort(-margins, kind="stable")
    front = order[sizes[order] < np.append(np.inf, np.minimum.accumulate(sizes[order])[:-1])]
    places = [int(front[margins[front] >= safe_margin][-1])]
    while True:
        size, margin = sizes[places[-1]], margins[places[-1]]
        gains = (size - sizes[front]) / max(abs(size), 1e-300)
        ahead = np.flatnonzero((gains > _SMALLEST_GAIN) & (margins[front] > _BOLDEST_MARGIN))
        if len(ahead) == 0:
            return places
        step = margin_step * max(1, margin / (_WIDENING_MARGIN + margin_step))
        distances = (margin - margins[front[ahead]]) / step + gains[ahead] / _SIZE_STEP
        places.append(int(front[ahead[max((distances <= 1).sum() - 1, 0)]]))


def _candidates(space: Space, tried: list[Codes], seed: int) -> list[Codes]:
    """The settings that were tried, random ones near them, and some from all over the space."""
    rng, shape = np.random.default_rng([seed, 1]), (_NEARBY_CANDIDATES, len(space))
    centres = space.to_unit(tried)[rng.integers(len(tried), size=_NEARBY_CANDIDATES)]
    moves = rng.choice(_NEARBY_SCALES, size=(_NEARBY_CANDIDATES, 1)) * rng.normal(size=shape)
    nearby = np.where(np.isnan(centres), rng.random(shape), np.clip(centres + moves * ~space.unordered, 0, 1))
    others = np.vstack([space.from_unit(nearby), space.sobol(_SPREAD_CANDIDATES, seed)])
    return list(dict.fromkeys([*tried, *map(tuple, others.tolist())]))
