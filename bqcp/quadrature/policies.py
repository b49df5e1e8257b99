"""How an integral is estimated from its evaluations, and which nodes come next.

Both depend only on the evaluations and the settings, so a resumed run continues as an unbroken one would.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor

from bqcp.gp.fitting import gp_mode
from bqcp.quadrature.averaging import FEWEST_SAMPLED, IntegrandModel
from bqcp.quadrature.cautions import caution_about_logs, caution_about_values
from bqcp.quadrature.continuous import GaussianMeasure
from bqcp.quadrature.evaluations import Evaluations
from bqcp.quadrature.kernels import equal
from bqcp.quadrature.log_model import LogIntegrandModel
from bqcp.quadrature.log_selection import select_log_nodes
from bqcp.quadrature.result import Estimate, Integral, LogIntegral
from bqcp.quadrature.selection import sample_nodes, select_nodes

_FEWEST_TO_STOP = 16  # No tolerance is believed on fewer usable values than this.
# Chosen nodes are no fair sample, and bias the result of a GP that is wrong. So nodes are chosen only when
# the leave-one-out error is below this share of the values' spread.
_TRUSTED = 0.1
# A round adds this share of the nodes so far, and then the GP is fitted again. Under log=True the rounds are
# shorter, and shortest while the nodes still climb towards the peak.
_GROWTH, _LOG_GROWTH, _CLIMBING_GROWTH = 0.5, 0.3, 0.15
# Under a Gaussian the best nodes lie further out than a sample's, so some candidates are moved out this far.
_TAIL_REACH = 0.5
_SPARE_CANDIDATES = 192  # A batch is chosen among this many nodes, and two more for each of its own.
_MOST_OUTPUTS = 8  # This many of the worst predicted outputs choose the nodes for all.


class Policy(ABC):
    """What follows from some evaluations. Models are fitted when they are first needed."""

    result_type: type[Integral] = Integral

    def __init__(self, evaluations: Evaluations, noisy: bool, kernel: str, seed: int) -> None:
        self.evaluations, self.measure = evaluations, evaluations.measure
        self.noisy, self.kernel, self.seed = noisy, kernel, seed
        self.device, self._revisits = evaluations.nodes.device, noisy and self.measure.count is not None
        self._checked_tolerance = False  # If so, the full models exist, and there is no need for quick ones.

    @property
    @abstractmethod
    def models(self) -> list[IntegrandModel] | list[LogIntegrandModel]:
        """One for each output."""

    @abstractmethod
    def first_round(self, budget: int, tolerance: float | None) -> int:
        """How many nodes of the measure's sequence come before any is chosen."""

    @abstractmethod
    def growth(self) -> float:
        """The size of the next round, as a share of the nodes so far."""

    @abstractmethod
    def choose(self, count: int, pending: Tensor, queue: Tensor) -> Tensor | None:
        """Up to `count` nodes, or None if the `queue` of the measure's own nodes should go on."""

    @abstractmethod
    def caution(self) -> str | None:
        """A warning, if there is a known reason to doubt the result."""

    @contextmanager
    def _computing(self) -> Iterator[None]:
        with gp_mode(self.device), torch.inference_mode():
            yield

    @cached_property
    def estimates(self) -> list[Estimate]:
        with self._computing():
            return [model.estimate for model in self.models]

    def result(self) -> Integral:
        seen, rows = self.evaluations, self.evaluations.usable_rows(self.noisy)[0].cpu()
        weights, moves = seen.values.new_zeros(2, *seen.values.shape, device="cpu")
        for column, estimate in enumerate(self.estimates):
            weights[rows, column], moves[rows, column] = estimate.weights.cpu(), estimate.moves.cpu()
        posteriors = [estimate.posterior for estimate in self.estimates]
        return self.result_type(
            **seen.arrays(), _posteriors=posteriors, _weights=weights.numpy(), _moves=moves.numpy()
        )

    def half_width(self) -> float:
        """The furthest that any output's 95% interval reaches from its mean."""
        posteriors = [estimate.posterior for estimate in self.estimates]
        return max(each.half_width(0.95) for each in posteriors)

    def next_round(self, budget: int, tolerance: float | None) -> int:
        """How many nodes to evaluate before the next fit. It is 0 once the run is over."""
        done = len(self.evaluations)
        if done < (first := self.first_round(budget, tolerance)):
            return first - done
        if done >= budget or self._has_converged(tolerance):
            return 0
        count = min(budget - done, math.ceil(self.growth() * done))
        if tolerance is not None and done < _FEWEST_TO_STOP:
            return min(count, _FEWEST_TO_STOP - done)
        return count

    def propose(self, count: int, pending: Tensor, sample_until: int) -> tuple[Tensor, bool]:
        """Up to `count` new nodes, and whether they are sampled, as all are up to `sample_until` values."""
        queue = self._untried(2 * count + _SPARE_CANDIDATES, pending)
        if len(self.evaluations) >= sample_until and len(queue) > count and not self._revisits:
            with self._computing():
                chosen = self.choose(count, pending, queue)
            if chosen is not None and len(chosen):
                return chosen.to(queue), False
        return queue[:count], True

    def _untried(self, count: int, pending: Tensor) -> Tensor:
        """The next `count` nodes of the measure's sequence, or all that are left."""
        seen = torch.cat([self.evaluations.nodes, pending])
        sequence = sample_nodes(self.measure, count + len(seen), self.seed).to(seen)
        if self._revisits:
            return sequence[len(seen) :]
        sequence = sequence[: self.measure.count]
        return sequence[self.evaluations.sampled :][~equal(sequence[self.evaluations.sampled :], seen).any(1)]

    def _has_converged(self, tolerance: float | None) -> bool:
        """Values that are all equal may only have missed a rare event, so they never end a run early."""
        values = self.evaluations.values[self.evaluations.usable_rows(self.noisy)[0]]
        if tolerance is None or len(values) < _FEWEST_TO_STOP or (values == values[0]).all():
            return False
        self._checked_tolerance = True
        return self.half_width() <= tolerance


class PlainPolicy(Policy):
    """A GP on the integrand's values."""

    @cached_property
    def models(self) -> list[IntegrandModel]:
        return self._fit(best_only=False)

    def _fit(self, best_only: bool) -> list[IntegrandModel]:
        kernel = self.kernel if self.measure.is_ordered else None
        with self._computing():
            design, values = self.evaluations.design(self.noisy)
            return [
                IntegrandModel(design, column, kernel, self.seed, best_only=best_only) for column in values.T
            ]

    def first_round(self, budget: int, tolerance: float | None) -> int:
        """Half of the budget. A small one keeps only a quarter back, for nodes that check the tails."""
        soonest = budget if tolerance is None else min(budget, _FEWEST_TO_STOP)
        small = min(_FEWEST_TO_STOP, math.ceil(0.75 * soonest))
        return min(budget, max(FEWEST_SAMPLED, small, math.ceil(soonest / 2)))

    def growth(self) -> float:
        return _GROWTH

    def choose(self, count: int, pending: Tensor, queue: Tensor) -> Tensor | None:
        models = self.models if self._checked_tolerance else self._fit(best_only=True)
        varying = sorted((model for model in models if model.unit), key=lambda model: -model.unexplained)
        if not varying or varying[0].unexplained >= _TRUSTED:
            return None
        candidates = queue[: 2 * count + _SPARE_CANDIDATES]
        if isinstance(self.measure, GaussianMeasure):
            stretch = 1 + _TAIL_REACH / math.sqrt(self.measure.dimension)
            candidates = torch.cat([candidates, stretch * candidates[: _SPARE_CANDIDATES // 2]])
        gps = [model.expecting(pending) for model in varying[:_MOST_OUTPUTS]]
        return select_nodes(gps, candidates[:1, :0], candidates, count)

    def caution(self) -> str | None:
        if not self.evaluations.values.any() and self.measure.count is None:
            return "every value is 0. If a likelihood is too small for a float, give its log with log=True"
        with self._computing():
            return next(filter(None, map(caution_about_values, self.models)), None)


class LogPolicy(Policy):
    """A GP on the logs of a positive integrand."""

    result_type = LogIntegral

    def __init__(self, evaluations: Evaluations, noisy: bool, kernel: str, seed: int) -> None:
        super().__init__(evaluations, noisy, kernel, seed)
        self.device = torch.device("cpu")

    @cached_property
    def models(self) -> list[LogIntegrandModel]:
        with self._computing():
            design, values = self.evaluations.design(self.noisy)
            return [LogIntegrandModel(design, column, self.seed) for column in values.T]

    def first_round(self, budget: int, tolerance: float | None) -> int:
        """A quarter of the budget. With a tolerance, the budget says little about how many will be needed."""
        quarter = budget // 4 if tolerance is None else min(budget // 4, 10 * self.measure.dimension + 10)
        return min(budget, max(FEWEST_SAMPLED, quarter))

    def growth(self) -> float:
        is_climbing = any(model.surrogate and model.surrogate.frame.shortfall for model in self.models)
        return _CLIMBING_GROWTH if is_climbing else _LOG_GROWTH

    def choose(self, count: int, pending: Tensor, queue: Tensor) -> Tensor | None:
        """The outputs share the nodes equally, and take turns to get those that are left over."""
        models, chosen = [model for model in self.models if model.surrogate], pending.cpu()
        for place in range(min(count, len(models))):
            model = models[(place + len(self.evaluations)) % len(models)]
            chosen = torch.cat(
                [chosen, select_log_nodes(model, len(range(place, count, len(models))), chosen)]
            )
        return chosen[len(pending) :]

    def caution(self) -> str | None:
        with self._computing():
            return next(filter(None, map(caution_about_logs, self.models)), None)
