"""When the surrogate's hyperparameters are fitted, and how they are carried from one trial to the next.

They are stored with the trials, not held in memory, so that a resumed run goes on as an unbroken one would.
"""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from bqcp.gp.priors import Hyperparameters
from bqcp.quadrature.integrated import IntegratedGP, JointKernel
from bqcp.quadrature.kernels import FEW, default_theta_kernel, informative_columns
from bqcp.search.problem import Problem
from bqcp.search.trials import StoredFit

_REFIT_GROWTH = 1.15  # A refit is due when the number of trials has grown by this factor.
_MAX_FIT_ROWS = 256  # Hyperparameters are fitted on at most this many trials.
# L-BFGS starts from the previous fit, so a few iterations are enough.
_ITERATIONS, _FINAL_ITERATIONS = 12, 25


def fitted_kernel(
    problem: Problem,
    lengthscale: float,
    nodes: Tensor,
    x: Tensor,
    y: Tensor,
    previous: StoredFit | None,
    final: bool,
) -> tuple[JointKernel, StoredFit]:
    """A kernel for values y (n,) at nodes (n, d) and x (n, columns), refitted if that is due.

    Args:
        lengthscale: The prior median of the knobs' lengthscales, as a share of the space's diagonal.
        previous: What the last call returned, if there was one.
        final: Whether the kernel is for reporting, and so must be fitted to every trial.

    Returns:
        The kernel, and what the next call should get as `previous`.
    """

    def build(theta_columns: Sequence[int]) -> JointKernel:
        theta = default_theta_kernel(problem.measure, theta_columns)
        return JointKernel(theta, problem.space.column_knobs(), lengthscale)

    rows, columns = len(y), previous["columns"] if previous else []
    kernel = build(columns)
    hyperparameters = Hyperparameters(kernel)
    if previous and len(previous["values"]) == len(hyperparameters):
        hyperparameters.set(previous["values"])
        if previous["rows"] == rows or (rows < _REFIT_GROWTH * previous["rows"] and not final):
            return kernel, previous

    if rows > _MAX_FIT_ROWS:
        kept = np.linspace(0, rows - 1, _MAX_FIT_ROWS).round().astype(int)
        nodes, x, y = nodes[kept], x[kept], y[kept]
    if problem.measure.dimension > FEW:
        # Only the coordinates of θ that explain what x leaves unexplained get a lengthscale.
        gp = IntegratedGP(kernel, nodes, x, y)
        informative = informative_columns(nodes, y - gp.sweep(x, gp.kernel_mean[None])[:, 0])
        if informative != columns:
            columns, kernel.theta = informative, default_theta_kernel(problem.measure, informative)
    kernel.fit(nodes, x, y, iterations=_FINAL_ITERATIONS if final else _ITERATIONS)
    return kernel, {"rows": rows, "columns": columns, "values": Hyperparameters(kernel).get().tolist()}
