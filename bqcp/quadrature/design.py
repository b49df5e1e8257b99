"""The nodes of an integral, with what every output and every candidate kernel share about them."""

from collections.abc import Sequence
from functools import cached_property

from torch import Tensor

from bqcp.quadrature.base import Measure
from bqcp.quadrature.kernels import FixedKernels, Trend, all_trends

_SUPPORT = 512  # A kernel variance is a double sum, so it is taken over about this many draws.


class _CachedFixedKernels(FixedKernels):
    """Fitting asks about the same tensors hundreds of times. A tensor is a key by its identity."""

    def __init__(self, measure: Measure, trends: Sequence[Trend], support: Measure) -> None:
        super().__init__(measure, trends, support)
        self._matrices: dict[tuple[Tensor, Tensor], Tensor] = {}
        self._means: dict[Tensor, Tensor] = {}

    def matrices(self, a: Tensor, b: Tensor) -> Tensor:
        if (a, b) not in self._matrices:
            self._matrices[a, b] = super().matrices(a, b)
        return self._matrices[a, b]

    def means(self, nodes: Tensor) -> Tensor:
        if nodes not in self._means:
            self._means[nodes] = super().means(nodes)
        return self._means[nodes]


class Design:
    """Nodes (n, d) under a measure.

    `is_sample` says that they are the start of the measure's own sequence, so that the values' mean is
    unbiased. `noisy` says that two values at one node may differ.
    """

    def __init__(self, measure: Measure, nodes: Tensor, *, noisy: bool, is_sample: bool) -> None:
        self.measure, self.nodes, self.noisy, self.is_sample = measure, nodes, noisy, is_sample

    @cached_property
    def is_exact(self) -> bool:
        """Whether the nodes hold all of the measure's mass, so that the integral is a sum of known values."""
        return not self.noisy and float(self.measure.mass(self.nodes).sum()) > 1 - 1e-12

    @cached_property
    def support(self) -> Measure:
        return self.measure.compress(max(_SUPPORT, 2 * len(self.nodes)))

    @cached_property
    def fixed(self) -> FixedKernels:
        return _CachedFixedKernels(self.measure, all_trends(self.measure), self.support)
