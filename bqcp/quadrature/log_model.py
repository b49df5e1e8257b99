"""The posterior of the log of an integral, from the logs of a positive integrand."""

import math
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from bqcp.quadrature.averaging import effective_freedom, sample_mean
from bqcp.quadrature.design import Design
from bqcp.quadrature.discrete import DiscreteMeasure
from bqcp.quadrature.importance import ImportanceSampler, all_points, systematic_sample
from bqcp.quadrature.log_surrogate import LogSurrogate
from bqcp.quadrature.result import Estimate, StudentMixture, StudentT

FEWEST_POSITIVE = 4  # A GP needs this many finite values.
_AS_ZERO = 1e15  # A log this far below the largest stands for −∞, as −1e300 does in some programs.
# The final sample has this many points for each component and replicate. In up to three dimensions its error
# is larger than the GP's, and so it has more.
_SAMPLE, _SAMPLE_IN_FEW = 128, 512
_REPRESENTATIVES = 512  # The GP's error is averaged over this many draws from the mass.
_MARGIN = 1.5  # Nodes chosen to shrink a GP's variance shrink it more than they shrink the error.


class LogIntegrandModel:
    """One output of a positive integrand, given its logs (n,), of which some may be −∞.

    A GP is fitted to the finite logs, and a support vector machine finds where the integrand is 0. With too
    few finite logs, or on categories, there is no `surrogate`. It all happens on the CPU.
    """

    def __init__(self, design: Design, values: Tensor, seed: int) -> None:
        self.design, self.measure, self.seed = design, design.measure, seed
        self.nodes, self.values, self.highest = design.nodes.cpu(), values.cpu(), float(values.max())
        self.positive = self.values - self.highest > -_AS_ZERO
        self.surrogate: LogSurrogate | None = None
        if design.is_exact or not self.measure.is_ordered or self.positive.sum() < FEWEST_POSITIVE:
            return
        nodes, values = self.nodes[self.positive], self.values[self.positive]
        self.surrogate = LogSurrogate(nodes, values, self.measure.relative_log_density(nodes), design.noisy)
        if not self.positive.all():
            from sklearn.svm import SVC

            self._boundary = SVC(C=1e5, gamma=0.1 / self.measure.dimension)
            self._boundary.fit(self._standard(self.nodes), self.positive.numpy())

    def _standard(self, nodes: Tensor) -> np.ndarray:
        assert self.surrogate is not None
        return self.surrogate.frame(nodes)[:, : nodes.shape[1]].numpy()

    def inside(self, nodes: Tensor) -> Tensor:
        """(m, d) -> (m,), the chance that the integrand is not 0. It rises across the classifier's margin."""
        if self.positive.all():
            return nodes.new_ones(len(nodes))
        return torch.from_numpy(0.5 + 0.5 * self._boundary.decision_function(self._standard(nodes))).clamp(
            0, 1
        )

    def log_integrand(self, nodes: Tensor) -> Tensor:
        """(m, d) -> (m,), the predicted logs less the largest value."""
        assert self.surrogate is not None
        return self.surrogate.cautious_mean(nodes) + self.inside(nodes).clamp_min(1e-30).log()

    @cached_property
    def sampler(self) -> ImportanceSampler:
        return ImportanceSampler(self.measure, self.log_integrand, self.seed)

    @cached_property
    def estimate(self) -> Estimate:
        """Its posterior is that of the log of the integral, and its weights are that log's derivatives."""
        if (gp := self.surrogate) is None:
            return self._sample_mean()
        measure, size = self.measure, _SAMPLE if self.measure.dimension > 3 else _SAMPLE_IN_FEW
        sample = all_points(measure) if isinstance(measure, DiscreteMeasure) else self.sampler.sample(size)
        mean, inside = gp.cautious_mean(sample.nodes), self.inside(sample.nodes)
        logs = mean + inside.clamp_min(1e-30).log()
        total, sampling_error, freedom = sample.log_mean(logs)
        doubtful = float(
            (sample.log_weights + mean + inside.minimum(1 - inside).log() - total).logsumexp(0).exp()
        )

        # To first order, the error of the log integral is the GP's error averaged over the mass.
        nodes = sample.nodes[systematic_sample((sample.log_weights + logs).softmax(0), _REPRESENTATIVES)]
        cross = gp.cross(nodes)
        weights, (errors, variances) = (
            gp.posterior.target_weights(cross.mean(0)),
            gp.posterior.leave_one_out(),
        )
        moves, expected = weights * errors, gp.signal * weights.square() @ variances
        jackknife = max(1.0, float(moves @ moves / expected.clamp_min(1e-300)))
        covariance = _MARGIN**2 * jackknife * gp.covariance(nodes, cross)
        first_order = math.sqrt(max(float(covariance.mean()), 0.0))
        second_order = float((covariance.diagonal() / 2).clamp(0, 3).expm1().mean().log1p())
        # While the best nodes are far apart in height, the peak may be as far above them again.
        unresolved = min(gp.frame.shortfall, 3 * float(covariance.diagonal().clamp_min(0).mean().sqrt()))
        scale = math.hypot(first_order, second_order, unresolved, sampling_error, doubtful, 1e-9)
        student = StudentT(gp.highest + total, scale, min(freedom, float(effective_freedom(moves.square()))))
        weights, moves = (
            torch.zeros_like(self.values).masked_scatter(self.positive, x) for x in (weights, moves)
        )
        return Estimate(StudentMixture.of([1.0], [student]), weights, moves)

    def _sample_mean(self) -> Estimate:
        """The log of the sample mean. Its error is known only for a sum, or for a sample of categories."""
        if not self.positive.any():
            nothing = StudentT(-math.inf, 0.0 if self.design.is_exact else math.inf, 3.0)
            return Estimate(StudentMixture.of([1.0], [nothing]), *self.values.new_zeros(2, len(self.values)))
        ratios = (self.values - self.highest).exp()
        (mean, scale, freedom), weights = sample_mean(self.design, ratios.to(self.design.nodes))
        error = math.inf if self.measure.is_ordered and not self.design.is_exact else scale / mean
        posterior = StudentMixture.of([1.0], [StudentT(self.highest + math.log(mean), error, freedom)])
        return Estimate(posterior, weights.cpu() * ratios / mean, weights.cpu() * (ratios / mean - 1))
