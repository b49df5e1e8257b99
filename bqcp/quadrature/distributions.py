"""Reading SciPy's and torch's distributions: what kind each is, and the transport that gives it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy import stats
from torch import Tensor, distributions

from bqcp.checks import to_numpy
from bqcp.limits import check_limit
from bqcp.quadrature.transport import Elliptical, Product, Quantiles, StickBreaking, Transformed, Transport

# SciPy does not export the classes of its frozen multivariate distributions.
MULTIVARIATE_NORMAL = type(stats.multivariate_normal())
_MULTIVARIATE_T = type(stats.multivariate_t())
_DIRICHLET = type(stats.dirichlet([1, 1]))

# Torch has no quantile function for most of its distributions, so each is restated as SciPy's.
_TO_SCIPY: dict[type, tuple[tuple[str, ...], Callable[..., Any]]] = {
    distributions.Normal: (("loc", "scale"), stats.norm),
    distributions.Uniform: (("low", "high"), lambda low, high: stats.uniform(low, high - low)),
    distributions.Laplace: (("loc", "scale"), stats.laplace),
    distributions.Cauchy: (("loc", "scale"), stats.cauchy),
    distributions.Gumbel: (("loc", "scale"), stats.gumbel_r),
    distributions.StudentT: (("df", "loc", "scale"), stats.t),
    distributions.HalfNormal: (("scale",), lambda scale: stats.halfnorm(0, scale)),
    distributions.HalfCauchy: (("scale",), lambda scale: stats.halfcauchy(0, scale)),
    distributions.Exponential: (("rate",), lambda rate: stats.expon(0, 1 / rate)),
    distributions.Gamma: (("concentration", "rate"), lambda shape, rate: stats.gamma(shape, 0, 1 / rate)),
    distributions.Beta: (("concentration1", "concentration0"), stats.beta),
    distributions.FisherSnedecor: (("df1", "df2"), stats.f),
    distributions.Bernoulli: (("probs",), stats.bernoulli),
    distributions.Binomial: (("total_count", "probs"), stats.binom),
    distributions.Poisson: (("rate",), stats.poisson),
    distributions.Geometric: (("probs",), lambda probs: stats.geom(probs, loc=-1)),
    distributions.NegativeBinomial: (("total_count", "probs"), lambda n, probs: stats.nbinom(n, 1 - probs)),
    distributions.MultivariateNormal: (("mean", "covariance_matrix"), stats.multivariate_normal),
    distributions.LowRankMultivariateNormal: (("mean", "covariance_matrix"), stats.multivariate_normal),
    distributions.Dirichlet: (("concentration",), stats.dirichlet),
}


def without_events(distribution: Any) -> Any:
    """θ is one flat vector, so it does not matter which of its coordinates torch counts as one event."""
    while isinstance(distribution, distributions.Independent):
        distribution = distribution.base_dist
    return distribution


def device_of_distribution(distribution: object) -> torch.device | None:
    """Where a torch distribution keeps its parameters, or None for any other object."""
    if not isinstance(distribution, distributions.Distribution):
        return None
    for value in vars(distribution).values():
        if device := (value.device if isinstance(value, Tensor) else device_of_distribution(value)):
            return device
    return None


def as_scipy(distribution: Any) -> Any:
    """SciPy's form of a torch distribution, if it has one. Any other object is returned as it is."""
    distribution = without_events(distribution)
    if isinstance(distribution, stats.Normal):  # Pickling one of these turns it into the standard normal.
        return stats.norm(distribution.mu, distribution.sigma)
    if not isinstance(distribution, distributions.Distribution):
        return distribution
    shape = tuple(distribution.batch_shape + distribution.event_shape)
    if len(shape) > 1:
        raise ValueError(f"θ must be a number or a vector, but the distribution's draws have shape {shape}")
    check_limit("dimensions", max(shape, default=1))
    for kind, (names, make) in _TO_SCIPY.items():
        if isinstance(distribution, kind):
            return make(*(to_numpy(getattr(distribution, name).double()) for name in names))
    return distribution


def family(distribution: object) -> object:
    """The object that froze a SciPy distribution of one variable, such as `stats.norm`, or else None."""
    return getattr(distribution, "dist", None)


def as_transport(distribution: Any, name: str = "measure") -> Transport:
    """The transport of one distribution, or of a list of independent ones."""
    if isinstance(distribution, list | tuple) and distribution:
        check_limit("dimensions", len(distribution))
        return Product([as_transport(part, f"{name}[{i}]") for i, part in enumerate(distribution)])
    distribution = as_scipy(distribution)
    if isinstance(distribution, distributions.TransformedDistribution):
        transform = distributions.ComposeTransform(distribution.transforms)
        device = device_of_distribution(distribution) or torch.device("cpu")
        return Transformed(as_transport(distribution.base_dist, name), transform, device)
    if isinstance(distribution, MULTIVARIATE_NORMAL):
        return Elliptical(distribution.mean, distribution.cov)
    if isinstance(distribution, _MULTIVARIATE_T):
        return Elliptical(distribution.loc, distribution.shape, distribution.df)
    if isinstance(distribution, _DIRICHLET):
        return StickBreaking(np.asarray(distribution.alpha, dtype=float))
    if isinstance(distribution, stats.rv_continuous | stats.rv_discrete) and distribution.numargs:
        example = f"{distribution.name}({distribution.shapes})"
        raise TypeError(f"{name} is a family of distributions; give it its parameters, as in {example}")
    if not isinstance(distribution, type) and any(hasattr(distribution, each) for each in ("isf", "iccdf")):
        return Quantiles(distribution)
    kind = type(distribution).__name__
    if hasattr(distribution, "rvs") or hasattr(distribution, "sample"):
        raise TypeError(f"{name} is a {kind}, whose quantiles are unknown; pass Empirical(draws) of it")
    raise TypeError(
        "measure must be a Gaussian, GaussianMixture, Uniform, Empirical or Indices, a SciPy or torch "
        f"distribution, or a list of SciPy's or torch's; {name} is of type {kind}"
    )
