"""The probability measures that θ can be averaged over."""

import hashlib
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from scipy.stats import qmc
from torch import Tensor

from bqcp.checks import check_count, name_rows, to_numpy
from bqcp.limits import check_limit
from bqcp.quadrature.arguments import as_tensor, check_covariance, check_weights, device_of
from bqcp.quadrature.laws import HALF_WIDTH, Box, Discrete, Law, Mixture, Normal
from bqcp.quadrature.whitening import Whitening


def sobol(count: int, dimension: int, seed: int) -> Tensor:
    """(count, dimension) scrambled Sobol points, strictly inside the unit cube, on the CPU."""
    points = qmc.Sobol(dimension, rng=seed).random_base2(max(count - 1, 0).bit_length())
    return torch.from_numpy(points[:count] + 2.0**-31)


class Measure(ABC):
    """A probability measure over θ. Inside bqcp, a θ is a node: a row of whitened coordinates."""

    _law: Law
    _whitening: Whitening
    _device: torch.device | None = None  # None if the measure was not built from tensors
    _count: int | None = None  # the number of distinct points, if the measure is discrete

    @abstractmethod
    def _nodes(self, n: int, seed: int) -> Tensor:
        """(n, d) low-discrepancy nodes on the CPU. A longer sequence starts with a shorter one."""

    @abstractmethod
    def _parameters(self) -> dict[str, Tensor]: ...

    @property
    def _dimension(self) -> int:
        """The length of θ. Nodes are shorter if the measure is singular."""
        return len(self._whitening.centre)

    def _thetas(self, nodes: Tensor) -> Tensor:
        """(n, d) -> (n, D), on the measure's device."""
        return self._whitening.thetas(nodes.to(self._whitening.centre))

    def _theta(self, node: Any) -> np.ndarray | int:
        """What a function of one θ is given at a node (d,)."""
        nodes = torch.as_tensor(node, dtype=torch.float64, device="cpu").reshape(1, -1)
        return to_numpy(self._thetas(nodes)[0])

    def _nodes_at(self, thetas: Tensor) -> Tensor:
        """(n, D) -> (n, d), refusing a θ that no node stands for."""
        nodes = self._whitening.nodes(thetas)
        slack = 1e-4 * self._whitening.scale + 1e-6 * thetas.abs() * (self._whitening.scale == 0)
        off = ((self._whitening.thetas(nodes) - thetas).abs() > slack + 1e-14 * thetas.abs()).any(1)
        if off.any():
            raise ValueError(f"nodes in {name_rows(to_numpy(off))} lie off the span of this singular measure")
        return nodes

    def _identity(self) -> dict[str, Any]:
        """JSON values that tell this measure from another, ignoring rounding below float32's."""
        identity: dict[str, Any] = {"kind": type(self).__name__, "dimension": self._dimension}
        for name, tensor in self._parameters().items():
            values = to_numpy(tensor).ravel() + 0.0
            if len(values) <= 16:
                identity[name] = [float(f"{value:.10g}") for value in values]
            else:
                digits, exponents = np.frexp(values)
                digest = hashlib.sha256(digits.astype("<f4").tobytes() + exponents.astype("<i2").tobytes())
                identity[name] = f"{len(values)} values, sha256 {digest.hexdigest()[:16]}"
        return identity

    def __repr__(self) -> str:
        points = "" if self._count is None else f", {self._count:,} points"
        return f"<{type(self).__name__} measure: dimension {self._dimension}{points}>"


def check_measure(measure: Any) -> Measure:
    if not isinstance(measure, Measure):
        kinds = "Gaussian, GaussianMixture, Uniform, Empirical or Indices"
        raise TypeError(f"measure must be a {kinds}, got {type(measure).__name__}")
    return measure


def _vector(name: str, values: Any, device: torch.device | None) -> Tensor:
    vector = torch.atleast_1d(as_tensor(name, values, device))
    if vector.ndim != 1 or not len(vector):
        raise ValueError(f"{name} must be a number or have shape (d,), got {tuple(vector.shape)}")
    check_limit("columns", len(vector))
    return vector


def _table(name: str, values: Any, device: torch.device | None) -> Tensor:
    for what, count in zip(("rows", "columns"), getattr(values, "shape", ()), strict=False):
        check_limit(what, count)
    table = as_tensor(name, values, device)
    if table.ndim not in (1, 2) or not table.numel():
        raise ValueError(f"{name} must have shape (n, d) or (n,) and not be empty, got {tuple(table.shape)}")
    table = table.reshape(len(table), -1)
    check_limit("rows", table.shape[0])
    check_limit("columns", table.shape[1])
    return table


class Gaussian(Measure):
    """N(mean, cov). `mean` is (d,); `cov` is (d, d) and may be singular, or is d variances, or one."""

    _law: Normal

    def __init__(self, mean: Any, cov: Any) -> None:
        self._device = device_of(mean, cov)
        self._mean = _vector("mean", mean, self._device)
        self._cov = check_covariance("cov", as_tensor("cov", cov, self._device), len(self._mean))
        self._whitening = Whitening.of(self._mean, self._cov)
        self._law = Normal(self._whitening.dimension)

    def _nodes(self, n: int, seed: int) -> Tensor:
        return self._law.quantile(sobol(n, self._law.dimension, seed))

    def _parameters(self) -> dict[str, Tensor]:
        return {"mean": self._mean, "cov": self._cov}


class GaussianMixture(Measure):
    """Σ weights[j]·N(means[j], covs[j]), with shapes (J,), (J, d) and (J, d, d), (J, d) or (J,)."""

    _law: Mixture

    def __init__(self, weights: Any, means: Any, covs: Any) -> None:
        self._device = device_of(weights, means, covs)
        self._means = _table("means", means, self._device)
        count, dimension = self._means.shape
        check_limit("components", count)
        self._weights = check_weights(weights, count, self._device)
        covs = as_tensor("covs", covs, self._device)
        if covs.shape[:1] != (count,):
            raise ValueError(f"covs must have shape {(count, dimension, dimension)}, got {tuple(covs.shape)}")
        self._covs = torch.stack([check_covariance(f"covs[{j}]", c, dimension) for j, c in enumerate(covs)])

        centre = self._means[0] + self._weights @ (self._means - self._means[0])
        overall = Mixture(self._weights, self._means - centre, self._covs).moment
        self._whitening = white = Whitening.of(centre, overall)
        covs = white.directions(white.directions(self._covs).mT)
        spectrum, axes = torch.linalg.eigh(covs)
        self._roots = axes * spectrum.clamp_min(0).sqrt()[:, None] @ axes.mT
        self._law = Mixture(self._weights, white.nodes(self._means), self._roots @ self._roots)

    def _nodes(self, n: int, seed: int) -> Tensor:
        unit = sobol(n, self._law.dimension + 1, seed)
        component = torch.searchsorted(self._weights.cumsum(0)[:-1].cpu(), unit[:, 0].contiguous())
        nodes = torch.special.ndtri(unit[:, 1:])
        for j, (mean, root) in enumerate(zip(self._law.means.cpu(), self._roots.cpu(), strict=True)):
            nodes[component == j] = mean + nodes[component == j] @ root
        return nodes

    def _parameters(self) -> dict[str, Tensor]:
        return {"weights": self._weights, "means": self._means, "covs": self._covs}


class Uniform(Measure):
    """The uniform probability on a box. `low` and `high` are (d,), or one of them is a number."""

    _law: Box

    def __init__(self, low: Any, high: Any) -> None:
        self._device = device_of(low, high)
        low, high = _vector("low", low, self._device), _vector("high", high, self._device)
        if len(low) != len(high) and 1 not in (len(low), len(high)):
            raise ValueError(f"low and high must have one shape, got ({len(low)},) and ({len(high)},)")
        self._low, self._high = low, high = torch.broadcast_tensors(low, high)
        if (low >= high).any():
            raise ValueError(f"low must be below high, but is not in {name_rows(to_numpy(low >= high))}")
        self._whitening = Whitening(low / 2 + high / 2, (high / 2 - low / 2) / HALF_WIDTH)
        self._law = Box(len(low))

    def _nodes(self, n: int, seed: int) -> Tensor:
        return self._law.quantile(sobol(n, self._law.dimension, seed))

    def _thetas(self, nodes: Tensor) -> Tensor:
        return super()._thetas(nodes).clamp(self._low, self._high)

    def _parameters(self) -> dict[str, Tensor]:
        return {"low": self._low, "high": self._high}


class _Finite(Measure):
    _law: Discrete

    def _nodes(self, n: int, seed: int) -> Tensor:
        """Stratified weighted draws, without repeats until every point has had its turn."""
        drawn = to_numpy(self._law.stratified(sobol(8_192, 1, seed)[:, 0]))
        weights = to_numpy(self._law.weights)
        with np.errstate(over="ignore"):
            rest = np.argsort(np.random.default_rng(seed).exponential(size=len(weights)) / weights)
        queue = np.concatenate([drawn, rest])
        rows = queue[np.sort(np.unique(queue, return_index=True)[1])]
        return self._law.points[torch.from_numpy(np.resize(rows, n))].cpu()


class Empirical(_Finite):
    """Weighted draws: `points` is (S, d) or (S,), and `weights` is (S,), on any scale.

    Repeated points, such as a sampler's rejections leave, are merged.
    """

    def __init__(self, points: Any, weights: Any = None) -> None:
        self._device = device_of(points, weights)
        points = _table("points", points, self._device)
        weights = check_weights(weights, len(points), self._device)
        if not weights.all():
            points, weights = points[weights > 0], weights[weights > 0]
        self._points, rows = points.unique(dim=0, return_inverse=True)
        self._weights = weights.new_zeros(len(self._points)).index_add_(0, rows, weights)
        self._count = len(self._points)
        del points

        centre = self._points[0] + self._weights @ (self._points - self._points[0])
        offsets = (self._points - centre).mul_(self._weights.sqrt()[:, None])
        self._whitening = Whitening(centre, torch.linalg.vector_norm(offsets, dim=0))
        if 1 / self._weights.square().sum() >= 10 * len(centre):  # Fewer draws cannot give correlations.
            cov = offsets.T @ offsets
            self._whitening = Whitening.of(centre, cov + 1e-6 * torch.diag(cov.diagonal()))
        del offsets
        nodes = torch.cat([self._whitening.nodes(block) for block in self._points.split(4_096)])
        self._law = Discrete(nodes, self._weights)

    def _thetas(self, nodes: Tensor) -> Tensor:
        return self._points[self._law.find(nodes)]

    def _nodes_at(self, thetas: Tensor) -> Tensor:
        nodes = super()._nodes_at(thetas)
        rows = self._law.find(nodes)
        return torch.where((self._points[rows] == thetas).all(1, keepdim=True), self._law.points[rows], nodes)

    def _parameters(self) -> dict[str, Tensor]:
        return {"points": self._points, "weights": self._weights}


class Indices(_Finite):
    """The categories 0 … n−1, in no order: folds, seeds or members of an ensemble. `weights` is (n,)."""

    def __init__(self, n: int, *, weights: Any = None) -> None:
        self._n = check_count("n", n)
        check_limit("rows", self._n)
        self._device = device_of(weights)
        self._weights = check_weights(weights, self._n, self._device)
        self._whitening = Whitening(self._weights.new_zeros(1), self._weights.new_ones(1))
        self._law = Discrete(self._weights.nonzero().double(), self._weights[self._weights > 0])
        self._count = len(self._law.points)

    def _thetas(self, nodes: Tensor) -> Tensor:
        """(n, 1) -> (n,) integers."""
        return nodes[:, 0].to(self._weights).round().long()

    def _theta(self, node: Any) -> int:
        return int(super()._theta(node))

    def _nodes_at(self, thetas: Tensor) -> Tensor:
        bad = to_numpy((thetas != thetas.round()) | (thetas < 0) | (thetas >= self._n))[:, 0]
        if bad.any():
            raise ValueError(f"nodes must be whole numbers from 0 to {self._n - 1}; see {name_rows(bad)}")
        return thetas

    def _parameters(self) -> dict[str, Tensor]:
        return {"weights": self._weights}

    def _identity(self) -> dict[str, Any]:
        return {"n": self._n} | super()._identity()
