"""When the surrogate's hyperparameters are fitted, and how they are carried from one trial to the next.

They are stored with the trials, not held in memory, so that a resumed run goes on as an unbroken one would.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from bqcp.quadrature.joint import JointKernel, Surrogate
from bqcp.quadrature.kernels import FEW, SmoothThetaKernel, theta_kernel
from bqcp.search.problem import Problem

_GROWTH = 1.15  # a refit is due when the trials have grown by this factor
_FIT_ROWS = 256  # hyperparameters are fitted on at most this many trials


def fitted_kernel(
    problem: Problem,
    reach: float,
    nodes: Tensor,
    x: Tensor,
    y: Tensor,
    previous: dict[str, Any] | None,
    final: bool,
) -> tuple[JointKernel, dict[str, Any]]:
    """A kernel for values y (n,), and what the next call should get as `previous`."""
    previous = previous or {"rows": 0, "columns": [], "values": []}
    kernel = _build(problem, reach, previous["columns"])
    if len(previous["values"]) == len(kernel.flat()):
        kernel.set_flat(np.array(previous["values"]))
        if previous["rows"] == len(y) or (len(y) < _GROWTH * previous["rows"] and not final):
            return kernel, previous

    rows, columns = len(y), previous["columns"]
    if rows > _FIT_ROWS:
        kept = np.linspace(0, rows - 1, _FIT_ROWS).round().astype(int)
        nodes, x, y = nodes[kept], x[kept], y[kept]
    if _has_many_coordinates(problem):
        surrogate = Surrogate(kernel, nodes, x, y)
        residuals = y - surrogate.sweep(x, surrogate.kernel_mean[None])[:, 0]
        columns = theta_kernel(problem.measure, nodes, residuals).columns.tolist()
        if columns != previous["columns"]:
            kernel.theta = SmoothThetaKernel(problem.measure, torch.tensor(columns, dtype=torch.long))
    kernel.requires_grad_(True).fit(nodes, x, y, iterations=25 if final else 12)
    return kernel, {"rows": rows, "columns": columns, "values": kernel.flat().tolist()}


def _has_many_coordinates(problem: Problem) -> bool:
    return problem.measure._law.dimension > FEW


def _build(problem: Problem, reach: float, columns: list[int]) -> JointKernel:
    if _has_many_coordinates(problem):
        theta = SmoothThetaKernel(problem.measure, torch.tensor(columns, dtype=torch.long))
    else:
        theta = theta_kernel(problem.measure)
    return JointKernel(theta, problem.column_knobs, reach)
