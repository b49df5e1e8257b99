"""Where to evaluate a positive integrand next: climb to its peak, cover its mass, and seek other peaks."""

import math

import numpy as np
import torch
from torch import Tensor

from bqcp.quadrature.base import sobol
from bqcp.quadrature.design import Design
from bqcp.quadrature.discrete import DiscreteMeasure
from bqcp.quadrature.importance import all_points
from bqcp.quadrature.kernels import equal
from bqcp.quadrature.log_model import FEWEST_POSITIVE, LogIntegrandModel
from bqcp.quadrature.log_surrogate import peak_depth

_CANDIDATES = 512
_OPTIMISM = 2.0  # On a resolved peak, every other node believes this many standard deviations more.
_FLATTENING = 0.5  # Nodes follow this power of the mass, which spreads them to its edges.
_SURPRISE = 2.0  # A log value this far above the GP's mean belongs to a peak that the GP does not know.
_GENERATIONS, _POPULATION, _PARENTS = 12, 128, 8  # These are for the random search for the GP's peak.


def select_log_nodes(model: LogIntegrandModel, count: int, pending: Tensor) -> Tensor:
    """Up to `count` nodes, given those that are pending (p, d).

    The GP takes the flank of a peak that it has not found for noise. So once its own peak is resolved, the
    values far above its mean get a GP of their own, which chooses half of the nodes.
    """
    gp, design = model.surrogate, model.design
    assert gp is not None
    higher = model.positive & (model.values - gp.highest > gp.predict(model.nodes)[0] + _SURPRISE)
    if gp.frame.shortfall or count == 1 or higher.sum() < max(FEWEST_POSITIVE, model.measure.dimension):
        return _Selector(model, model.nodes).select(count, pending)
    flank = Design(design.measure, design.nodes[higher], noisy=design.noisy, is_sample=False)
    scout = LogIntegrandModel(flank, model.values[higher], model.seed)
    far = _Selector(scout, model.nodes).select(count // 2, pending)
    return torch.cat([far, _Selector(model, model.nodes).select(count - len(far), torch.cat([pending, far]))])


class _Selector:
    """Until the peak is resolved, logs are divided by a temperature, so that the nodes close in by stages."""

    def __init__(self, model: LogIntegrandModel, seen: Tensor) -> None:
        assert model.surrogate is not None
        self.model, self.gp, self.measure, self.seen = model, model.surrogate, model.measure, seen
        self.seed, frame = model.seed + len(seen), self.gp.frame
        self.normals = torch.special.ndtri(sobol(_CANDIDATES, self.measure.dimension, self.seed))
        origins = torch.stack([frame.best[:count].mean(0) for count in (1, 2, 4, self.measure.dimension + 1)])
        moves = frame.steps(self.normals[:_POPULATION], (0.3, 0.5, 0.8))
        self.near = self.measure.clip(origins.repeat(_POPULATION // 4, 1) + moves)
        self.doubt = max(1.0, float(self.gp.predict(self.near)[1].median()) / 2)
        self.temperature = (
            max(self.doubt, 1 + frame.shortfall / peak_depth(len(frame.centre))) if frame.shortfall else 1.0
        )

    def _log_prior(self, nodes: Tensor) -> Tensor:
        return self.measure.relative_log_density(nodes)

    def _climb(self) -> Tensor:
        """(d,), the node at which the integrand is most surely large."""
        nodes = self.near
        for step in range(_GENERATIONS):
            mean, std = self.gp.predict(nodes)
            outside = self.model.inside(nodes) < 0.5
            bounds = ((mean - std) / self.doubt + self._log_prior(nodes)).masked_fill(outside, -math.inf)
            best = nodes[bounds.topk(_PARENTS).indices]
            moves = self.gp.frame.steps(self.normals.roll(37 * step, 0)[:_POPULATION], (0.03, 0.1, 0.3, 1.0))
            nodes = self.measure.clip(torch.cat([best, best.mean(0) + moves]))
        return best[0]

    def _candidates(self, count: int) -> Tensor:
        """At least `count` nodes, if there are so many. While climbing, the first is the GP's best."""
        if isinstance(self.measure, DiscreteMeasure):
            points = all_points(self.measure)
            logs = points.log_weights + self.model.log_integrand(points.nodes)
            best = points.nodes[logs.topk(min(len(logs), count + len(self.seen))).indices]
            return torch.cat([best, self.measure.nodes(count, self.seed)])
        if self.gp.frame.shortfall:
            normals = torch.special.ndtri(sobol(count, self.measure.dimension, self.seed))
            return self.measure.clip(self._climb() + self.gp.frame.steps(normals, (0.0, 0.15, 0.3, 0.6)))
        *earlier, last = self.model.sampler.visited
        rows = torch.from_numpy(np.random.default_rng(self.seed).permutation(len(last)))
        on_the_way = [nodes[rows[: count // 2 // len(earlier)]] for nodes in earlier]
        return torch.cat([self.near, last[rows[: count // 2]], *on_the_way])

    def select(self, count: int, pending: Tensor) -> Tensor:
        """Each node goes where mass and doubt meet. The doubt then falls, as in a pivoted Cholesky factor."""
        gp, is_climbing = self.gp, bool(self.gp.frame.shortfall)
        nodes = torch.cat([pending, self._candidates(max(_CANDIDATES, 2 * count))])
        cross, inside = gp.cross(nodes), self.model.inside(nodes)
        covariance = gp.covariance(nodes, cross) / self.temperature**2
        logs = (gp.posterior.mean(cross) if is_climbing else gp.cautious_mean(nodes)) / self.temperature
        logs += self._log_prior(nodes) + inside.clamp_min(1e-30).log()
        variances, noise = (
            covariance.diagonal().clamp_min(1e-300),
            gp.signal * gp.kernel.noise / self.temperature**2,
        )
        on_edge, standard = 2 * inside.minimum(1 - inside), gp.frame(nodes)[:, : nodes.shape[1]]

        is_open = self.measure.is_near(nodes) & (torch.arange(len(nodes)) >= len(pending))
        if not self.model.design.noisy:
            is_open &= ~(equal(nodes, self.seen).any(1) | equal(nodes, nodes).tril(-1).any(1))
        rows = list(range(len(pending) + int(is_climbing and is_open[len(pending)])))
        factor = nodes.new_zeros(len(pending) + min(count, int(is_open.sum())), len(nodes))
        for step in range(len(factor)):
            stds = variances.sqrt()
            if step == len(rows):
                hoped = logs if is_climbing or step % 2 == 0 else logs + _OPTIMISM * stds
                scores = _FLATTENING * hoped + (on_edge - (-stds).expm1()).log()
                rows.append(int(scores.masked_fill(~is_open, -math.inf).argmax()))
            row = rows[step]
            is_open[row] = False
            column = (covariance[row] - factor[:step, row] @ factor[:step]) / (variances[row] + noise).sqrt()
            factor[step] = column = column.clamp(-stds, stds)
            variances = (variances - column.square()).maximum(1e-6 * variances).clamp_min(1e-300)
            on_edge = on_edge * -(-(standard - standard[row]).square().mean(1)).expm1()
        return nodes[rows[len(pending) :]]
