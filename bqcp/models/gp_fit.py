"""Fit a Matérn GP to a table with `bqcp.gp`, for the model "gp" and the GP members of "auto"."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from bqcp.gp.fitting import fit, gp_mode
from bqcp.gp.kernels import ARDKernel, ManhattanKernel, RegressionKernel, normal_prior
from bqcp.gp.posterior import ExactGP
from bqcp.gp.sparse import SparseGP, select_inducing_points
from bqcp.models.gp_predict import FittedGP, MaternParameters

# Most steps of the optimiser are taken on a few rows, where they are cheap, and the last ones on full blocks.
_WARM_UP_ROWS = 300
_WARM_UP_ITERATIONS = 40
_BLOCK_ROWS = 1_000
_BLOCK_ITERATIONS = 12
_MAX_BLOCKS = 3
_ROWS_PER_BLOCK = 4_000  # A table gets one block for each this many rows.
_TOLERANCE = 2e-5  # The least gain in log posterior, for each target, that is worth another step.

# Normal priors on the logs of the kernel's variance and of the noise's, for standardised targets.
_LOG_VARIANCE_MEANS = (0.0, -2.0)
_LOG_VARIANCE_STDS = (2.0, 3.0)
_MIN_NOISE = 1e-6
_MAX_LOG_LENGTHSCALE_STD = 1.5

_CANDIDATES_PER_INDUCING_POINT = 2
_MIN_CANDIDATES = 2_048


class GPFit(NamedTuple):
    """A fitted GP, and what it predicts for each training row from the other rows."""

    gp: FittedGP
    held_out_means: np.ndarray  # (n, K)
    held_out_variances: np.ndarray  # (n,)


def fit_kernel(
    rows: np.ndarray,
    targets: np.ndarray,
    smoothness: float,
    rng: np.random.Generator,
    *,
    ard: bool = True,
    manhattan: bool = False,
) -> RegressionKernel:
    """The kernel at its posterior mode, given rows (n, d) and standardised targets (n, K) that share it.

    With `ard` each column has its own lengthscale, and otherwise all have the same. With `manhattan` the
    kernel is a `ManhattanKernel`, whose smoothness is 0.5.
    """
    # A row that repeats along with its target would be taken as proof that there is no noise at all.
    order = rng.permutation(len(rows))[: 2 * _MAX_BLOCKS * _ROWS_PER_BLOCK]
    order = order[~pd.DataFrame(np.hstack([rows[order], targets[order]])).duplicated().to_numpy()]
    n, d = len(order), rows.shape[1]
    count = d if ard else 1
    # Distances between standardised rows grow as the root of d, and Manhattan distances as d. With few rows
    # for each lengthscale, a narrower prior keeps the lengthscales from fitting noise.
    log_lengthscales = np.full(count, np.log(4 * d if manhattan else 2 * np.sqrt(d)))
    spread = min(_MAX_LOG_LENGTHSCALE_STD, 0.5 * np.sqrt(min(n, _BLOCK_ROWS) / count))
    block_count = int(np.clip(n // _ROWS_PER_BLOCK, 1, _MAX_BLOCKS))
    stages = [([order[:_WARM_UP_ROWS]], _WARM_UP_ITERATIONS)]
    if n > _WARM_UP_ROWS:
        stages.append((np.split(order[: block_count * _BLOCK_ROWS], block_count), _BLOCK_ITERATIONS))
    with gp_mode():
        prior, groups = normal_prior(log_lengthscales, spread), torch.arange(d) % count
        kernel = RegressionKernel(
            ManhattanKernel(prior, groups) if manhattan else ARDKernel(smoothness, prior, groups),
            normal_prior(_LOG_VARIANCE_MEANS, _LOG_VARIANCE_STDS),
            min_noise=_MIN_NOISE,
        )
        for parts, iterations in stages:
            blocks = [(torch.from_numpy(rows[part]), torch.from_numpy(targets[part])) for part in parts]
            fit(kernel, blocks, iterations=iterations, tolerance=_TOLERANCE)
    return kernel


def condition_exact(kernel: RegressionKernel, rows: np.ndarray, targets: np.ndarray) -> GPFit:
    """The exact posterior given rows (n, d) and targets (n, K)."""
    with gp_mode():
        posterior = ExactGP(kernel, torch.from_numpy(rows), torch.from_numpy(targets)).posterior
        errors, variances = posterior.leave_one_out()
        gp = FittedGP(_parameters(kernel), rows, np.ascontiguousarray(posterior.weights.numpy()))
    return GPFit(gp, targets - errors.numpy(), variances.numpy())


def condition_sparse(
    kernel: RegressionKernel,
    rows: np.ndarray,
    targets: np.ndarray,
    count: int,
    rng: np.random.Generator,
    *,
    with_variance: bool,
) -> GPFit:
    """The posterior through at most `count` inducing points. Its variances need `with_variance`."""
    candidates = rng.permutation(len(rows))[: max(_CANDIDATES_PER_INDUCING_POINT * count, _MIN_CANDIDATES)]
    with gp_mode():
        inducing = select_inducing_points(kernel, torch.from_numpy(rows[candidates]), count)
        sparse = SparseGP(kernel, torch.from_numpy(rows), torch.from_numpy(targets), inducing)
        errors, variances = sparse.leave_one_out()
        root = np.ascontiguousarray(sparse.variance_root().numpy()) if with_variance else None
        gp = FittedGP(
            _parameters(kernel), inducing.numpy(), np.ascontiguousarray(sparse.weights.numpy()), root
        )
    return GPFit(gp, targets - errors.numpy(), variances.numpy())


def _parameters(kernel: RegressionKernel) -> MaternParameters:
    stationary = kernel.stationary
    lengthscales = 1 / stationary.scaling.numpy()
    return MaternParameters(
        lengthscales,
        float(kernel.outputscale),
        float(kernel.noise),
        stationary.smoothness,
        stationary.product,
    )
