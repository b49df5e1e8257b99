"""Checks that turn the arrays given to a measure into float64 tensors on their own device."""

from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from bqcp.checks import name_rows, to_numpy
from bqcp.limits import check_limit

Array: TypeAlias = ArrayLike | Tensor
_WIDEST = 1e150  # The square of a wider spread is near the largest float64.


def device_of(*arrays: Array | None) -> torch.device | None:
    """Where the tensors among some arguments lie, or None if there are none."""
    devices = {array.device for array in arrays if isinstance(array, Tensor)}
    if len(devices) > 1:
        raise ValueError(f"tensors must share a device, got {' and '.join(sorted(map(str, devices)))}")
    return devices.pop() if devices else None


def as_tensor(name: str, values: Array | None, device: torch.device | None, *, finite: bool = True) -> Tensor:
    """A float64 copy, so that later changes to the argument have no effect."""
    if isinstance(values, Tensor) and not values.is_complex():
        tensor = values.detach().to(device or "cpu", torch.float64, copy=True)
    else:
        try:
            array = to_numpy(values)
            if array.dtype.kind not in "biufO" or values is None:
                raise TypeError(f"got {values!r}" if array.ndim == 0 else f"got dtype {array.dtype}")
            tensor = torch.from_numpy(np.array(array, dtype=float, order="C")).to(device or "cpu")
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} must be an array of real numbers: {error}") from None
    if finite and not tensor.isfinite().all():
        bad = ~torch.atleast_1d(tensor).isfinite()
        rows = name_rows(to_numpy(bad.reshape(len(bad), -1).any(1)))
        raise ValueError(f"{name} has NaN or infinite values in {rows}")
    return tensor


def as_vector(name: str, values: Array, device: torch.device | None) -> Tensor:
    vector = torch.atleast_1d(as_tensor(name, values, device))
    if vector.ndim != 1 or not len(vector):
        raise ValueError(f"{name} must be a number or have shape (d,), got {tuple(vector.shape)}")
    check_limit("dimensions", len(vector))
    return vector


def as_table(name: str, values: Array, device: torch.device | None) -> Tensor:
    """(n, d) points, whose squares are finite. A table past the limits is refused before it is copied."""
    for what, count in zip(("rows", "dimensions"), getattr(values, "shape", ()), strict=False):
        check_limit(what, count)
    table = as_tensor(name, values, device)
    if table.ndim not in (1, 2) or not table.numel():
        raise ValueError(f"{name} must have shape (n, d) or (n,) and not be empty, got {tuple(table.shape)}")
    table = table.reshape(len(table), -1)
    check_limit("rows", table.shape[0])
    check_limit("dimensions", table.shape[1])
    if (spread := float((table.amax(0) - table.amin(0)).max())) > _WIDEST:
        raise ValueError(f"{name} spread over {spread:.3g}, so that their variance overflows; rescale them")
    return table


def check_weights(weights: Array | None, count: int, device: torch.device | None) -> Tensor:
    """(count,) probabilities, equal if `weights` is None."""
    if weights is None:
        return torch.full((count,), 1 / count, dtype=torch.float64, device=device or "cpu")
    given = as_tensor("weights", weights, device)
    if given.shape != (count,):
        raise ValueError(f"weights must have shape ({count},), got {tuple(given.shape)}")
    if (given < 0).any():
        raise ValueError(f"weights are negative in {name_rows(to_numpy(given < 0))}")
    if not given.any():
        raise ValueError("weights are all zero")
    scaled = given / given.max()
    return scaled / scaled.sum()


def check_covariance(name: str, cov: Tensor, dimension: int) -> Tensor:
    """A symmetric (d, d) matrix, from one variance, d variances or a matrix that may be singular.

    The slack forgives the rounding of a matrix that was computed in float32.
    """
    if cov.shape in ((), (dimension,)):
        cov = torch.diag(cov.expand(dimension))
    if cov.shape != (dimension, dimension):
        raise ValueError(f"{name} must have shape ({dimension}, {dimension}), got {tuple(cov.shape)}")
    if (cov.diagonal() < 0).any():
        rows = name_rows(to_numpy(cov.diagonal() < 0))
        raise ValueError(f"{name} is not positive semi-definite: it has a negative variance in {rows}")
    if cov.count_nonzero() == cov.diagonal().count_nonzero():
        return cov
    scale = cov.diagonal().sqrt()
    scale = torch.where(scale > 0, scale, 1e-8 * scale.max().clamp_min(1e-100))
    correlation = cov / scale / scale[:, None]
    if (correlation - correlation.T).abs().max() > 1e-4:
        raise ValueError(f"{name} is not symmetric")
    spectrum = torch.linalg.eigvalsh(correlation)
    if spectrum[0] < -1e-6 * spectrum[-1]:
        lowest = float(torch.linalg.eigvalsh(cov)[0])
        raise ValueError(f"{name} is not positive semi-definite: its smallest eigenvalue is {lowest:.3g}")
    return (cov + cov.T) / 2
