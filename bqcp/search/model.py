"""The integrated surrogate as a BoTorch model."""

from collections.abc import Sequence

import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.models.model import Model
from botorch.posteriors import GPyTorchPosterior, Posterior
from gpytorch import settings
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator.operators import DenseLinearOperator
from torch import Tensor

from bqcp.search.outcomes import IntegratedOutcome

SAFETY_MARGIN = 0.5  # A point counts as feasible if it meets its limits by this many standard deviations.
_GREEDY_VARIANCE = 0.05  # A greedy model keeps this share of its variance.
_JITTER = 1e-12  # added to each variance, so that a covariance of nearby points can be factorised


class IntegratedModel(Model):
    """Independent outputs over x, with θ integrated out, each on its GP's scale and less its offset.

    A `greedy` model adds the safety margin to its means and drops most of its variance. Expected improvement
    then peaks at the best params that are already believed to be feasible.
    """

    def __init__(
        self, outcomes: Sequence[IntegratedOutcome], offsets: Sequence[float], greedy: bool = False
    ) -> None:
        super().__init__()
        self.outcomes, self.offsets, self.greedy = outcomes, offsets, greedy

    @property
    def num_outputs(self) -> int:
        return len(self.outcomes)

    @property
    def batch_shape(self) -> torch.Size:
        return torch.Size()

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
    ) -> Posterior:
        """The joint posterior at X (..., q, columns). An integral is never observed, so it has no noise."""
        chosen = range(self.num_outputs) if output_indices is None else output_indices
        moments = [self.outcomes[index].moments(X) for index in chosen]
        mean = torch.stack([mean - self.offsets[i] for i, (mean, _) in zip(chosen, moments, strict=True)], -1)
        blocks = torch.stack([covariance for _, covariance in moments], -1)
        if self.greedy:
            std = blocks.diagonal(dim1=-3, dim2=-2).mT.clamp_min(0).sqrt()
            mean, blocks = mean + SAFETY_MARGIN * std, _GREEDY_VARIANCE * blocks
        # The blocks (..., q, q, outputs) become one matrix (..., q·outputs, q·outputs), zero between outputs.
        covariance = torch.diag_embed(blocks).transpose(-3, -2).flatten(-4, -3).flatten(-2)
        # A well-known point's variance can fall below GPyTorch's floor, of which it would warn the user.
        floor = settings.min_variance.value(covariance.dtype)
        variances = (covariance.diagonal(dim1=-2, dim2=-1) + _JITTER).clamp_min(floor)
        covariance = DenseLinearOperator(covariance.diagonal_scatter(variances, dim1=-2, dim2=-1))
        if len(moments) == 1:
            posterior = GPyTorchPosterior(MultivariateNormal(mean[..., 0], covariance))
        else:
            posterior = GPyTorchPosterior(MultitaskMultivariateNormal(mean, covariance))
        return posterior if posterior_transform is None else posterior_transform(posterior)
