"""What is believed about one integral: a weighted mixture of GPs, each giving a Student t."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor

from bqcp.quadrature.contest import contest
from bqcp.quadrature.evidence import Fit, Solved
from bqcp.quadrature.families import jumps
from bqcp.quadrature.kernels import equal
from bqcp.quadrature.laws import Discrete, Law
from bqcp.quadrature.result import StudentMixture
from bqcp.quadrature.stationary import Stationary
from bqcp.quadrature.trends import trends

FEWEST = 8  # With fewer nodes, no kernel is fitted.
_FITTING_NODES = 256  # Hyperparameters are proposed from at most this many, and weighed on all.
_DRAWS = 12
_MARGIN = 1.5  # Nodes chosen to shrink a GP's variance shrink it more than they shrink the error.


class Design:
    """Nodes (n, d) under a law, with what all integrands and hyperparameters share.

    They are `fair` if they are the start of the measure's own sequence, so that they are an unbiased sample.
    """

    def __init__(self, law: Law, nodes: Tensor, noisy: bool, fair: bool) -> None:
        self.law, self.nodes, self.noisy, self.fair = law, nodes, noisy, fair
        self.discrete = isinstance(law, Discrete)
        # The sum over all draws gives the mean. The variance, a double sum, is taken over fewer.
        self.coarse = law.compress(max(512, 2 * len(nodes)))

    @cached_property
    def imbalance(self) -> float:
        """The factor, at least 1, by which nodes that stand for unequal shares raise a mean's variance."""
        proxies = self.law.proxies(self.nodes.unique(dim=0))
        return len(proxies) * float(proxies @ proxies)

    def fixed(self, a: Tensor, b: Tensor) -> Tensor:
        """(T, n, m), the kernels without a stretch, less the last and white one."""
        parts = trends(self.law, a, b)
        return torch.cat([parts, equal(a, b)[None]]) if self.noisy and self.discrete else parts

    @cached_property
    def grams(self) -> Tensor:
        identity = torch.diag(self.nodes.new_ones(len(self.nodes)))
        return torch.cat([self.fixed(self.nodes, self.nodes), identity[None]])

    def fixed_means(self, nodes: Tensor, law: Law) -> Tensor:
        """(T, n), their kernel means. Those of the trends are zero unless the law is a compressed one."""
        means = nodes.new_zeros(len(self.grams), len(nodes))
        means[-2 if self.noisy else -1] = self.law.mass(nodes)
        if isinstance(law, Discrete) and law is not self.law:
            sums = sum(trends(self.law, nodes, p) @ w for p, w in law.blocks(len(nodes)))
            means[: len(sums)] = sums  # type: ignore[arg-type]
        return means

    @cached_property
    def exact_means(self) -> Tensor:
        return self.fixed_means(self.nodes, self.law)

    @cached_property
    def coarse_means(self) -> Tensor:
        return self.fixed_means(self.nodes, self.coarse)

    @cached_property
    def coarse_variances(self) -> Tensor:
        variances = self.nodes.new_zeros(len(self.grams))
        if isinstance(self.coarse, Discrete) and self.coarse is not self.law:
            variances = self.fixed_means(self.coarse.points, self.coarse) @ self.coarse.weights
        variances[-2 if self.noisy else -1] = self.law.collision
        return variances


@dataclass(frozen=True, eq=False)
class Process:
    """One GP, given the values at a design's nodes."""

    design: Design
    kernel: Stationary
    multiples: Tensor  # (T,) of the fixed kernels
    solved: Solved
    fitted: float  # the number of hyperparameters that were fitted to the same values

    @cached_property
    def precisions(self) -> Tensor:
        return self.solved.precision().diagonal().clamp_min(1e-300)

    @cached_property
    def left_out(self) -> tuple[Tensor, Tensor]:
        """Each value's error when predicted from the others (n,), and that over its unit-scale spread."""
        alpha = self.solved.unwhiten(self.solved.residuals)
        return alpha / self.precisions, alpha / self.precisions.sqrt()

    def integral(self) -> tuple[float, float, float]:
        """The location, scale and degrees of freedom of the integral's Student t."""
        design, solved = self.design, self.solved
        means = design.coarse.mean(self.kernel, design.nodes)
        white = solved.whiten((means + self.multiples @ design.coarse_means)[:, None])[:, 0]
        missing = 1 - float(solved.ones @ white)
        prior = float(design.coarse.variance(self.kernel) + self.multiples @ design.coarse_variances)
        variance = prior - float(white @ white) + missing**2 / solved.certainty
        weights = solved.unwhiten(white + solved.ones * (missing / solved.certainty))
        variance = max(variance, solved.jitter * float(weights @ weights), 1e-15 * prior)
        if design.coarse is not design.law:
            means = design.law.mean(self.kernel, design.nodes) + self.multiples @ design.exact_means
            white = solved.whiten(means[:, None])[:, 0]
        scale, freedom = self._scale(weights)
        variance *= design.imbalance if design.fair else _MARGIN**2
        return solved.level + float(white @ solved.residuals), math.sqrt(scale * variance), freedom

    def _scale(self, weights: Tensor) -> tuple[float, float]:
        """σ², raised to what leave-one-out errors show, and the degrees of freedom that it rests on.

        The errors are averaged evenly, and by how far each node moves the integral, which is a jackknife.
        When a few nodes, on a peak or in a tail, hold most of the error, σ² rests on those few.
        """
        count, (errors, standard) = len(weights), self.left_out
        squares, influence = standard.square(), weights.square() / self.precisions
        moves = (weights * errors).square()
        jackknife = float(moves.sum() / influence.sum().clamp_min(1e-300))
        spare = max(count - 1 - self.fitted, (count - 1) / 3)
        scale = max(self.solved.energy / (count - 1), float(squares.mean()), jackknife) * (count - 1) / spare
        shares = [terms / terms.sum().clamp_min(1e-300) for terms in (squares, moves)]
        freedom = max(3.0, 1.5 / max(*(float(share @ share) for share in shares), 1e-300))
        return scale, min(spare, freedom)


def _fits(design: Design, values: Tensor, kernel: str) -> list[Fit]:
    rows: slice | Tensor = slice(None)
    if len(values) > _FITTING_NODES:  # A stride would pick one corner of a Sobol sequence.
        rows = torch.from_numpy(np.random.default_rng(0).permutation(len(values))[:_FITTING_NODES])
    grams = design.grams[:, rows][:, :, rows]
    return contest(design.law, design.nodes[rows], values[rows], grams, design.noisy, kernel)


@torch.inference_mode()
def processes(design: Design, values: Tensor, kernel: str, seed: int) -> tuple[list[Process], np.ndarray]:
    """GPs for standardised values (n,), and their weights: each family's mode, and draws around it."""
    rng = np.random.default_rng(seed)
    fits = _fits(design, values, kernel)
    found, log_weights = [], []
    for fit, share in zip(fits, softmax([fit.log_evidence for fit in fits]), strict=True):
        points = [(fit.parameters, fit.height)]
        for normal in rng.standard_normal((round(_DRAWS * share / 2), len(fit.parameters))):
            points += [fit.draw(values.new_tensor(sign * normal)) for sign in (1, -1)]
        ratios, updates = [], []
        for parameters, proposed in points:
            height, _, solved = fit.evaluate(parameters)
            stationary, multiples = fit.unpack(parameters)
            partial = solved.log_evidence
            if len(fit.nodes) < len(design.nodes):
                gram = stationary(design.nodes, design.nodes) + torch.tensordot(multiples, design.grams, 1)
                solved = Solved(gram, values)
            if math.isfinite(partial + solved.log_evidence):
                found.append(Process(design, stationary, multiples, solved, fit.fitted))
                ratios.append(min(height - proposed, 0.0))  # Truncated importance weights.
                updates.append(solved.log_evidence - partial)
        if ratios:
            log_weights.append(np.log(share * softmax(ratios) + 1e-300) + updates)
    weights = softmax(np.concatenate(log_weights))
    kept = np.flatnonzero(weights > 1e-3)
    return [found[i] for i in kept], weights[kept] / weights[kept].sum()


def _unrelated(design: Design, values: Tensor) -> StudentMixture:
    """The integral when no node says anything about another: a sample mean, exact where it was seen."""
    count, law = len(values), design.law
    seen, rows, repeats = design.nodes.unique(dim=0, return_inverse=True, return_counts=True)
    means = values.new_zeros(len(seen)).index_add_(0, rows, values) / repeats
    mass, proxies = law.mass(seen), law.proxies(seen)
    unseen = max(1 - float(mass.sum()), 0.0)
    location = float(mass @ means + unseen * proxies @ means)
    variance, freedom = 0.0, count - 1.0
    if unseen > 1e-12:
        effective = 1 / float(proxies @ proxies)
        between = float(means.var()) if len(seen) > 1 else math.inf
        variance += between * (unseen**2 / effective + max(law.collision - float(mass @ mass), 0.0))
        freedom = effective - 1
    if design.noisy:  # Without repeats, all the spread may be noise.
        spare = count - len(seen) or count - 1
        squares = (values - (means[rows] if count > len(seen) else values.mean())).square().sum()
        within = float(squares) / spare if spare else math.inf
        variance += (
            within * float((mass * (mass + 2 * unseen * proxies) / repeats).sum()) if mass.any() else 0
        )
        freedom = min(freedom, spare)
    return StudentMixture.of([1.0], [(location, math.sqrt(variance), max(freedom, 1))])


class Belief:
    """The posterior of the integral of one output, given its values (n,). `kernel` None relates no nodes."""

    def __init__(self, design: Design, values: Tensor, kernel: str | None, seed: int) -> None:
        self.design, self.centre = design, float(values.median())
        self.unit = float((values - self.centre).abs().max())
        self.values = (values - self.centre) / (self.unit or 1)
        self.processes: list[Process] = []
        exhausted = not design.noisy and float(design.law.mass(design.nodes).sum()) > 1 - 1e-12
        if kernel and self.unit and len(values) >= FEWEST and not exhausted:
            self.processes, self.weights = processes(design, self.values, kernel, seed)

    @cached_property
    def integral(self) -> StudentMixture:
        plain = _unrelated(self.design, self.values)
        if not self.processes:
            return plain.rescaled(self.centre, self.unit)
        fitted = StudentMixture.of(self.weights, [process.integral() for process in self.processes])
        # The GP corrects the quasi-Monte Carlo mean only as far as the correction stands out from its error.
        if self.design.fair and (gap := plain.mean - fitted.mean):
            fitted = fitted.shifted(gap * min(1.0, fitted.std / abs(gap)) ** 2)
        return fitted.rescaled(self.centre, self.unit)

    @property
    def best(self) -> Process:
        return self.processes[int(self.weights.argmax())]

    @property
    def unexplained(self) -> float:
        """The leave-one-out error as a share of the values' own spread."""
        if not self.processes or jumps(self.values):
            return 1.0
        return float(self.best.left_out[0].square().mean().sqrt() / self.values.std())
