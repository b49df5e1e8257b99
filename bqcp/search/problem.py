"""What a study is asked to solve, apart from its trials."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bqcp.quadrature.measures import Measure
from bqcp.search.space import Choice, Codes, Space
from bqcp.search.trials import TrialRecord

SUPPORT = 128  # the number of nodes that stand for the measure where a closed form cannot


@dataclass(eq=False)
class Problem:
    space: Space
    measure: Measure
    max_risk: np.ndarray | None
    worst: bool
    starts: list[Codes]
    seed: int
    _sequence: Tensor | None = field(default=None, repr=False)

    def identity(self) -> dict[str, Any]:
        """The JSON values that a stored study must share with this problem."""
        return {
            "space": self.space.identity(),
            "measure": self.measure._identity(),
            "max_risk": None if self.max_risk is None else self.max_risk.tolist(),
            "constraint": "worst" if self.worst else "mean",
            "start": [list(map(str, codes)) for codes in self.starts],
            "seed": self.seed,
        }

    def nodes(self, count: int) -> Tensor:
        """The first nodes (count, d) of the measure's low-discrepancy sequence."""
        if self._sequence is None or len(self._sequence) < count:
            self._sequence = self.measure._nodes(max(2 * count, 2 * SUPPORT), self.seed)
        return self._sequence[:count]

    def theta(self, node: np.ndarray) -> Any:
        return self.measure._theta(node.copy())

    @property
    def theta_count(self) -> float:
        return self.measure._count or math.inf

    @cached_property
    def support(self) -> tuple[Tensor, Tensor]:
        """Nodes (S, d) and weights (S,): the measure itself if it is small, else a sample of it."""
        law, nodes = self.measure._law, self.nodes(int(min(self.theta_count, SUPPORT)))
        mass = law.mass(nodes)
        if self.theta_count <= SUPPORT:
            return nodes, mass
        return nodes, mass + (1 - mass.sum()).clamp_min(0) * law.proxies(nodes)

    @cached_property
    def column_knobs(self) -> np.ndarray:
        """For each column of `features`, the knob whose lengthscale it has. Starts share one more."""
        widths = [len(knob.options) if isinstance(knob, Choice) else 1 for knob in self.space.knobs.values()]
        return np.repeat(np.arange(len(widths) + 1), [*widths, 1])

    def features(self, codes: Sequence[Codes] | np.ndarray) -> Tensor:
        """Codes (m, knobs) to the surrogate's inputs (m, columns).

        A Choice has a column an option, so that all options are equally far apart. An omitted knob sits
        at the centre, and the last column sets such a point apart from its neighbours there.
        """
        unit = self.space.to_unit(codes)
        omitted = np.isnan(unit)
        columns = []
        for values, missing, knob in zip(unit.T, omitted.T, self.space.knobs.values(), strict=True):
            if isinstance(knob, Choice):
                count = len(knob.options)
                columns.append((np.floor(values * count)[:, None] == np.arange(count)) * 0.35)
            else:
                columns.append(np.where(missing, 0.5, values)[:, None])
        return torch.from_numpy(np.hstack([*columns, np.sqrt(omitted.sum(axis=1, keepdims=True)) * 0.5]))


def by_codes(records: Sequence[TrialRecord]) -> dict[Codes, list[TrialRecord]]:
    groups = defaultdict(list)
    for record in records:
        groups[record.codes].append(record)
    return dict(groups)


def stack_nodes(records: Sequence[TrialRecord]) -> Tensor:
    return torch.from_numpy(np.stack([record.node for record in records]))
