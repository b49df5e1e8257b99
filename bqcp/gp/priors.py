"""Hyperparameters and their priors.

Every hyperparameter is an unconstrained float64 vector, usually a logarithm, with a Gaussian prior.
"""

from collections.abc import Sequence
from functools import partial
from typing import TypeAlias

import numpy as np
import torch
from gpytorch import Module
from gpytorch.priors import MultivariateNormalPrior, NormalPrior
from torch import Tensor

GaussianPrior: TypeAlias = NormalPrior | MultivariateNormalPrior
Vector: TypeAlias = Sequence[float] | np.ndarray | Tensor


def normal_prior(mean: Vector, std: Vector | float, *, shared_std: float = 0.0) -> GaussianPrior:
    """A prior on a vector. With `shared_std`, all entries also share one offset of that size."""
    centre = torch.as_tensor(mean, dtype=torch.float64)
    spread = torch.as_tensor(std, dtype=torch.float64).expand_as(centre).clone()
    if not shared_std:
        return NormalPrior(centre, spread)
    root = torch.linalg.cholesky(torch.diag(spread.square()) + shared_std**2)
    return MultivariateNormalPrior(centre, scale_tril=root)


def add_hyperparameter(module: Module, name: str, prior: GaussianPrior) -> None:
    """Give a module the parameter `name`, which starts at the mean of its prior."""
    module.register_parameter(name, torch.nn.Parameter(prior.loc.clone(), requires_grad=False))
    module.register_prior(f"{name}_prior", prior, partial(_get, name))  # A bare name would not pickle.


def _get(name: str, module: Module) -> Tensor:
    return getattr(module, name)


class Hyperparameter(Module):
    """A vector with a prior. A kernel's own parameters come before those of its parts; this one is a part."""

    def __init__(self, prior: GaussianPrior) -> None:
        super().__init__()
        add_hyperparameter(self, "value", prior)


class Hyperparameters:
    """All the hyperparameters of a kernel as one vector (P,), in the order of `kernel.parameters()`."""

    def __init__(self, kernel: Module) -> None:
        self.tensors = list(kernel.parameters())
        self._sizes = [len(tensor) for tensor in self.tensors]
        by_tensor = {id(get(module)): prior for _, module, prior, get, _ in kernel.named_priors()}
        priors = [by_tensor[id(tensor)] for tensor in self.tensors]
        self.prior_mean = torch.cat([prior.loc for prior in priors])
        # The prior is that of prior_mean + prior_root @ z, for a standard normal z.
        self.prior_root = torch.block_diag(*(_root(prior) for prior in priors))

    def __len__(self) -> int:
        return len(self.prior_mean)

    def get(self) -> Tensor:
        return torch.cat([tensor.detach() for tensor in self.tensors])

    def set(self, vector: Vector) -> None:
        values = torch.as_tensor(vector, dtype=torch.float64, device=self.prior_mean.device).clone()
        for tensor, part in zip(self.tensors, values.split(self._sizes), strict=True):
            tensor.data = part

    def get_standardized(self) -> Tensor:
        """The vector in the coordinates in which the prior is a standard normal."""
        offset = (self.get() - self.prior_mean)[:, None]
        return torch.linalg.solve_triangular(self.prior_root, offset, upper=False)[:, 0]

    def set_standardized(self, z: Tensor) -> None:
        self.set(self.prior_mean + self.prior_root @ z)


def _root(prior: GaussianPrior) -> Tensor:
    """A lower triangular square root of the covariance."""
    return torch.diag(prior.scale) if isinstance(prior, NormalPrior) else prior.scale_tril
