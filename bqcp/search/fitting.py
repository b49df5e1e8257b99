"""When the surrogate's hyperparameters are fitted, and how they are carried from one trial to the next.

They are stored with the trials, not held in memory, so that a resumed run goes on as an unbroken one would.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bqcp.gp.kernels import ARDKernel, Hyperparameters, normal_prior
from bqcp.gp.posterior import DiffusePosterior
from bqcp.quadrature.integrated import IntegratedGP, JointKernel
from bqcp.quadrature.kernels import FEW, default_theta_kernel, informative_columns
from bqcp.search.fidelity import FidelityKernel
from bqcp.search.problem import Problem
from bqcp.search.transforms import Standardizer, Warp
from bqcp.search.trials import StoredFit

_REFIT_GROWTH = 1.25  # A refit is due when the number of trials has grown by this factor.
_MAX_FIT_ROWS = 256  # Hyperparameters are fitted on at most this many trials.
_WARP_EVIDENCE = 1.0  # Another warp must beat the default by this much in log marginal likelihood.
# L-BFGS starts from the previous fit, so a few iterations are enough.
_ITERATIONS, _FINAL_ITERATIONS = 12, 25


class OutcomePrior(NamedTuple):
    """What is assumed of an outcome before any trial.

    Attributes:
        lengthscale: The median of each knob's lengthscale, as a share of the space's diagonal.
        log_lengthscale_std: How far the logarithm of a lengthscale may be from that.
        mean: The value expected far from every trial, in standard deviations above the trials' mean.
    """

    lengthscale: float
    log_lengthscale_std: float = 0.7
    mean: float = 0.0


def fit_outcome(
    problem: Problem,
    prior: OutcomePrior,
    nodes: Tensor,
    x: Tensor,
    values: Tensor,
    warps: Sequence[Warp],
    previous: StoredFit | None,
    final: bool,
) -> tuple[JointKernel, Warp, StoredFit]:
    """A kernel and a warp for values (n,) at nodes (n, d) and x (n, columns), refitted if that is due.

    Args:
        warps: The scales on which the GP may see the values. The first is the default.
        previous: What the last call returned, if there was one.
        final: Whether the kernel is for reporting, and so must be fitted to every trial.

    Returns:
        The kernel, the warp, and what the next call should get as `previous`.
    """
    rows, columns = len(values), previous["columns"] if previous else []
    theta = default_theta_kernel(problem.measure, columns)
    if problem.space.fidelity_column is None:
        kernel = JointKernel(theta, problem.space.column_knobs(), prior.lengthscale)
    else:
        kernel = FidelityKernel(theta, problem.space, prior.lengthscale)
    # `JointKernel` has one width for its prior on the lengthscales, and outcomes need their own.
    knobs = kernel.knob_kernel
    lengthscales = normal_prior(knobs.log_lengthscale_prior.loc, prior.log_lengthscale_std)
    kernel.knob_kernel = ARDKernel(knobs.smoothness, lengthscales, knobs.groups)
    hyperparameters = Hyperparameters(kernel)
    if previous and len(previous["values"]) == len(hyperparameters):
        hyperparameters.set(previous["values"])
        is_fresh = previous["rows"] == rows or (rows < _REFIT_GROWTH * previous["rows"] and not final)
        if is_fresh and previous.get("warp", len(warps)) < len(warps):
            return kernel, warps[previous["warp"]], previous

    if rows > _MAX_FIT_ROWS:
        kept = np.linspace(0, rows - 1, _MAX_FIT_ROWS).round().astype(int)
        nodes, x, values = nodes[kept], x[kept], values[kept]
    choice = _select_warp(kernel.gram(torch.cat([x, nodes], 1)), values, warps) if len(warps) > 1 else 0
    warped = warps[choice](values)
    y = Standardizer(warped, prior.mean)(warped)
    if problem.measure.dimension > FEW:
        # Only the coordinates of θ that explain what x leaves unexplained get a lengthscale.
        gp = IntegratedGP(kernel, nodes, x, y)
        informative = informative_columns(nodes, y - gp.sweep(x, gp.kernel_mean[None])[:, 0])
        if informative != columns:
            columns, kernel.theta = informative, default_theta_kernel(problem.measure, informative)
    kernel.fit(nodes, x, y, iterations=_FINAL_ITERATIONS if final else _ITERATIONS)
    fitted = Hyperparameters(kernel).get().tolist()
    return kernel, warps[choice], {"rows": rows, "columns": columns, "values": fitted, "warp": choice}


def _select_warp(covariance: Tensor, values: Tensor, warps: Sequence[Warp]) -> int:
    """The warp under which the values are most likely, as in a warped GP (Snelson et al. 2004).

    The kernel is held as it is, apart from its mean and overall variance.
    """
    scores = []
    for warp in warps:
        warped = warp(values)
        standardizer = Standardizer(warped)
        jacobian = float(warp.log_slope(values).mean()) - math.log(standardizer.scale)
        evidence = DiffusePosterior(covariance, standardizer(warped)).log_marginal_likelihood()
        scores.append(evidence + (len(values) - 1) * jacobian)
    return int(np.argmax(scores)) if max(scores) > scores[0] + _WARP_EVIDENCE and values.std() > 0 else 0
