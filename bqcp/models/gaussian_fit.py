"""A Pyro linear or multinomial logistic model, and a variational Gaussian for its posterior.

The best Gaussian has the mean that maximises the expected log joint density, and the expected curvature as
its precision. Iterating those two conditions takes a few rounds where SVI takes thousands of steps. The
covariance is diagonal along the curvature's principal axes of inputs and of classes. That loses nothing for
regression or two classes, and for more it takes d·K numbers instead of (d·K)².
"""

from typing import Any, NamedTuple

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy.linalg import helmert
from scipy.optimize import minimize
from scipy.special import softmax
from sklearn.utils.extmath import randomized_svd
from torch import Tensor

from bqcp.models.torch_state import LOCK

_MAX_RANK = 2_048  # A wider table is reduced to this many principal components.
_INTERCEPT_SCALE = 5.0
# Expectations over logits are simulated with antithetic pairs of draws, as many as fit in this many cells.
_SIMULATED_CELLS = 60_000
_MAX_PAIRS = 16

# Rounds end once the logs of the prior scale and the noise move by less than the tolerance, and the means
# by less than this share of their variances. Classes converge only up to the error of the simulation.
_REGRESSION_ROUNDS, _REGRESSION_TOLERANCE = 50, 1e-3
_CLASS_ROUNDS, _CLASS_TOLERANCE = 12, 0.05
_MEAN_TOLERANCE = 0.05
_MIN_ROUNDS = 3
_LBFGS_STEPS = 20  # in each round


class PrincipalAxes(NamedTuple):
    """Outputs are features·coefficients·axesᵀ, with features [(x − centre)·basis, 1]."""

    centre: np.ndarray  # (d,)
    basis: np.ndarray  # (d, d)
    axes: np.ndarray  # (K, J)
    features: np.ndarray  # (n, d + 1)
    curvature: np.ndarray  # (d + 1, J) of the log likelihood, at unit noise


def linear_model(
    features: Tensor, axes: Tensor, prior: Tensor, offsets: Tensor, y: Tensor, noise: float | None
) -> None:
    """Without a noise, y holds classes. (S, n, K) offsets simulate the outputs' posterior spread."""
    coefficients = pyro.sample("coefficients", dist.Normal(torch.zeros_like(prior), prior).to_event(2))
    values = features @ coefficients @ axes.T + offsets
    likelihood = dist.Normal(values[..., 0], noise) if noise else dist.Categorical(logits=values)
    with pyro.plate("rows", len(features)), pyro.poutine.scale(scale=1 / len(offsets)):
        pyro.sample("obs", likelihood, obs=y)


def fit_gaussian(
    rows: np.ndarray, y: np.ndarray, classes: int, prior_scale: float | None, seed: int
) -> dict[str, Any]:
    """The principal axes and the coefficients' means and variances. `classes` is 0 for regression.

    Each round ends with MacKay's evidence updates of the prior scale and the noise.
    """
    (n, d), width, span = rows.shape, classes or 1, None
    if d > min(n, _MAX_RANK):
        span = randomized_svd(rows, min(n, _MAX_RANK), n_iter=2, random_state=seed % 2**32)[2].T
        rows = rows @ span
    initial_variance = (4.0 if classes else 1.0) / d  # This prior guess is worth one coefficient.
    scale, noise = prior_scale or np.sqrt(initial_variance), None if classes else 0.5
    slopes, intercept = np.zeros((rows.shape[1], width)), np.zeros(width)
    pairs = min(_SIMULATED_CELLS // (2 * n * width), _MAX_PAIRS) if classes else 0
    normals = np.random.default_rng(seed).standard_normal((pairs or 1, n, max(width - 1, 1)))
    normals, offsets = np.vstack([normals, -normals]) if pairs else normals, np.zeros((1, n, width))

    tolerance = _CLASS_TOLERANCE if classes else _REGRESSION_TOLERANCE
    for step in range(_CLASS_ROUNDS if classes else _REGRESSION_ROUNDS):
        if classes or step == 0:
            frame = _principal_axes(
                rows, softmax(rows @ slopes + intercept + offsets, axis=2) if classes else None
            )
        prior = np.full(frame.curvature.shape, scale)
        prior[-1] = _INTERCEPT_SCALE
        variances = 1 / (frame.curvature / (noise or 1.0) ** 2 + prior**-2)
        if classes:
            offsets = (normals * np.sqrt(frame.features**2 @ variances)) @ frame.axes.T
        start = np.vstack([frame.basis.T @ slopes, intercept + frame.centre @ slopes]) @ frame.axes
        means = _maximise(start, np.sqrt(variances), (frame.features, frame.axes, prior, offsets, y), noise)
        slopes = frame.basis @ means[:-1] @ frame.axes.T
        intercept = means[-1] @ frame.axes.T - frame.centre @ slopes
        fitted = {"means": means, "variances": variances, "prior_scale": float(scale), "noise": noise}

        determined = 1 - variances / prior**2  # How far the data fix each coefficient, from 0 to 1.
        freedom, before = max(n - determined.sum(), 0) + 1, np.log([scale, noise or 1])
        if prior_scale is None:
            scale = np.sqrt(((means[:-1] ** 2).sum() + initial_variance) / (determined[:-1].sum() + 1))
        if noise:
            noise = float(np.sqrt((((y - frame.features @ means[:, 0]) ** 2).sum() + 1e-8) / freedom))
        change = np.abs(np.log([scale, noise or 1]) - before).max()
        moved = np.mean((means - start) ** 2 / variances)
        if step + 1 >= _MIN_ROUNDS and change < tolerance and moved < _MEAN_TOLERANCE:
            break
    centre, basis = (part if span is None else span @ part for part in (frame.centre, frame.basis))
    fitted |= {"centre": centre, "basis": basis, "axes": frame.axes, "squares": (frame.features**2).mean(0)}
    return fitted | {"log_noise_variance": float(0.5 / freedom)}


def _principal_axes(rows: np.ndarray, probabilities: np.ndarray | None) -> PrincipalAxes:
    """The principal axes of the curvature, averaged over (S, n, K) simulated class probabilities."""
    if probabilities is None:
        axes, row_curvatures = np.ones((1, 1)), np.ones((len(rows), 1))
    else:
        # Adding one number to every logit changes nothing, so only contrasts between classes are kept.
        flat = probabilities.reshape(-1, probabilities.shape[2])
        contrasts = helmert(flat.shape[1]).T if flat.shape[1] > 1 else np.zeros((1, 1))
        between = np.diag(flat.sum(axis=0)) - flat.T @ flat
        axes = contrasts @ np.linalg.eigh(contrasts.T @ between @ contrasts)[1]
        row_curvatures = np.maximum(
            (probabilities @ axes**2 - (probabilities @ axes) ** 2).mean(axis=0), 1e-12
        )
    weights = row_curvatures.sum(axis=1)
    centre = weights @ rows / weights.sum()
    centred = rows - centre
    basis = np.linalg.eigh((centred.T * weights) @ centred)[1]
    features = np.column_stack([centred @ basis, np.ones(len(rows))])
    return PrincipalAxes(centre, basis, axes, features, (features**2).T @ row_curvatures)


def _maximise(
    start: np.ndarray, widths: np.ndarray, arguments: tuple[np.ndarray, ...], noise: float | None
) -> np.ndarray:
    """The coefficients that maximise the model's log joint density, in steps measured in posterior widths."""
    tensors = [torch.from_numpy(argument) for argument in arguments]

    def loss(steps: np.ndarray) -> tuple[float, np.ndarray]:
        value = torch.tensor(start + widths * steps.reshape(start.shape), requires_grad=True)
        with torch.enable_grad():
            with LOCK:
                model = pyro.poutine.condition(linear_model, {"coefficients": value})
                trace = pyro.poutine.trace(model).get_trace(*tensors, noise)
            negative = -trace.log_prob_sum()
            (gradient,) = torch.autograd.grad(negative, value)
        return negative.item(), (gradient.numpy() * widths).ravel()

    options = {"maxiter": _LBFGS_STEPS, "gtol": 0.02 if noise is None else 1e-6, "ftol": 0}
    steps = minimize(loss, np.zeros(start.size), jac=True, method="L-BFGS-B", options=options).x
    return start + widths * steps.reshape(start.shape)
