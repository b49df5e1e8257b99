"""What a study is asked to solve, apart from its trials."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from bqcp.quadrature.base import Measure
from bqcp.search.space import Codes, Space
from bqcp.search.trials import TrialRecord

SUPPORT_SIZE = 128  # This many nodes stand for the measure where there is no closed form.


@dataclass(eq=False)
class Problem:
    """The checked arguments of a `Study`. `worst` says that the limits are on the worst risk over θ."""

    space: Space
    measure: Measure
    max_risk: np.ndarray | None
    worst: bool
    starts: list[Codes]
    seed: int
    _sequence: Tensor | None = field(default=None, repr=False)

    def identity(self) -> dict[str, object]:
        """The JSON values that a stored study must share with this problem, apart from its measure."""
        return {
            "space": self.space.identity(),
            "max_risk": None if self.max_risk is None else self.max_risk.tolist(),
            "constraint": "worst" if self.worst else "mean",
            "start": [list(map(str, codes)) for codes in self.starts],
            "seed": self.seed,
        }

    @property
    def theta_count(self) -> float:
        """The number of distinct θ, which is infinite under a density."""
        return self.measure.count or math.inf

    def nodes(self, count: int) -> Tensor:
        """The first nodes (count, d) of the measure's low-discrepancy sequence, or all if there are fewer."""
        count = int(min(count, self.theta_count))
        if self._sequence is None or len(self._sequence) < count:
            self._sequence = self.measure.nodes(2 * max(count, SUPPORT_SIZE), self.seed)
        return self._sequence[:count]

    @cached_property
    def support(self) -> tuple[Tensor, Tensor]:
        """Nodes (S, d) and weights (S,): the measure itself if it is small, and otherwise a sample of it."""
        nodes = self.nodes(SUPPORT_SIZE)
        mass = self.measure.mass(nodes)
        if self.theta_count <= SUPPORT_SIZE:
            return nodes, mass
        return nodes, mass + (1 - mass.sum()).clamp_min(0) * self.measure.unseen_shares(nodes)

    def features(self, codes: Sequence[Codes] | np.ndarray) -> Tensor:
        """Codes (m, knobs) to x (m, columns), the surrogate's inputs."""
        return torch.from_numpy(self.space.features(codes))


def stack_nodes(records: Sequence[TrialRecord]) -> Tensor:
    """The nodes (n, d) of some trials."""
    return torch.from_numpy(np.stack([record.node for record in records]))
