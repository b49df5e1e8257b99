"""A Pyro linear or multinomial logistic model, and a Gaussian approximation of its posterior.

Inputs and classes are rotated onto the principal axes of the likelihood's curvature, where the posterior's
covariance is taken as diagonal. That is the exact Laplace approximation for regression and for two classes.
For more it is the Kronecker-factored one, which takes d·K numbers instead of (d·K)².
"""

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy.linalg import helmert
from scipy.optimize import minimize
from scipy.special import softmax
from sklearn.utils.extmath import randomized_svd
from torch import Tensor

from bqcp.models.pyro_state import LOCK

_MAX_RANK = 2_048
_INTERCEPT_SCALE = 5.0


def linear_model(features: Tensor, axes: Tensor, prior: Tensor, noise: float | None, y: Tensor) -> None:
    """(n, r) features, (K, J) output axes and (r, J) prior scales. Without a noise, y holds classes."""
    coefficients = pyro.sample("coefficients", dist.Normal(torch.zeros_like(prior), prior).to_event(2))
    values = features @ coefficients @ axes.T
    with pyro.plate("rows", len(features)):
        pyro.sample(
            "obs", dist.Normal(values[:, 0], noise) if noise else dist.Categorical(logits=values), obs=y
        )


def fit_laplace(
    rows: np.ndarray, targets: np.ndarray, classes: int, prior_scale: float | None, seed: int
) -> dict:
    """Alternate the coefficients' mode with MacKay's evidence updates of the prior scale and the noise.

    With features [(x − centre)·basis, 1], the outputs are features·coefficients·axesᵀ, and the coefficients
    are independent normals of the given means and variances. `classes` is 0 for regression.
    """
    n, d = rows.shape
    span = None
    if d > min(n, _MAX_RANK):
        span = randomized_svd(rows, min(n, _MAX_RANK), n_iter=2, random_state=seed % 2**32)[2].T
        rows = rows @ span
    typical = (4.0 if classes else 1.0) / d  # the prior variance before any data, worth one coefficient
    scale, noise = prior_scale or np.sqrt(typical), None if classes else 0.5
    slopes, intercept = np.zeros((rows.shape[1], classes or 1)), np.zeros(classes or 1)

    for step in range(8 if classes else 50):
        if classes or step == 0:
            probabilities = softmax(rows @ slopes + intercept, axis=1) if classes else None
            centre, basis, axes, features, curvature = _principal_axes(rows, probabilities)
        prior = np.full(curvature.shape, scale)
        prior[-1] = _INTERCEPT_SCALE
        variances = 1 / (curvature / (noise or 1.0) ** 2 + prior**-2)
        start = np.vstack([basis.T @ slopes, intercept + centre @ slopes]) @ axes
        means = _mode(start, np.sqrt(variances), features, axes, prior, noise, targets)
        slopes = basis @ means[:-1] @ axes.T
        intercept = means[-1] @ axes.T - centre @ slopes
        fitted = {"centre": centre, "basis": basis, "axes": axes, "means": means, "variances": variances}
        settled = {"prior_scale": float(scale), "noise": noise}

        determined = 1 - variances / prior**2  # how far the data, not the prior, fix each coefficient
        if prior_scale is None:
            scale = np.sqrt(((means[:-1] ** 2).sum() + typical) / (determined[:-1].sum() + 1))
        freedom = max(n - determined.sum(), 0) + 1
        if noise:
            noise = float(np.sqrt((((targets - features @ means[:, 0]) ** 2).sum() + 1e-8) / freedom))
        change = max(abs(np.log(scale / prior[0, 0])), abs(np.log((noise or 1) / (settled["noise"] or 1))))
        if (
            step >= 2
            and change < (0.05 if classes else 1e-3)
            and np.abs((means - start) ** 2 / variances).mean() < 0.05
        ):
            break
    if span is not None:
        fitted |= {"centre": span @ centre, "basis": span @ basis}
    return (
        fitted | settled | {"log_noise_variance": float(0.5 / freedom), "squares": (features**2).mean(axis=0)}
    )


def _principal_axes(rows: np.ndarray, probabilities: np.ndarray | None) -> tuple[np.ndarray, ...]:
    """The centre, the input and output axes, the features, and the (r, J) curvature along each pair of axes."""
    if probabilities is None:
        axes, bends = np.ones((1, 1)), np.ones((len(rows), 1))
    else:
        # Adding one number to every logit changes nothing, so only contrasts between classes are kept.
        contrasts = helmert(probabilities.shape[1]).T if probabilities.shape[1] > 1 else np.zeros((1, 1))
        between = np.diag(probabilities.sum(axis=0)) - probabilities.T @ probabilities
        axes = contrasts @ np.linalg.eigh(contrasts.T @ between @ contrasts)[1]
        bends = np.maximum(probabilities @ axes**2 - (probabilities @ axes) ** 2, 1e-12)
    weights = bends.sum(axis=1)
    centre = weights @ rows / weights.sum()
    centred = rows - centre
    basis = np.linalg.eigh((centred.T * weights) @ centred)[1]
    features = np.column_stack([centred @ basis, np.ones(len(rows))])
    return centre, basis, axes, features, (features**2).T @ bends


def _mode(
    start: np.ndarray,
    widths: np.ndarray,
    features: np.ndarray,
    axes: np.ndarray,
    prior: np.ndarray,
    noise: float | None,
    targets: np.ndarray,
) -> np.ndarray:
    """Maximise the model's log joint density, in steps measured in posterior widths."""
    arguments = (*map(torch.from_numpy, (features, axes, prior)), noise, torch.from_numpy(targets))

    def loss(steps: np.ndarray) -> tuple[float, np.ndarray]:
        value = torch.tensor(start + widths * steps.reshape(start.shape), requires_grad=True)
        with torch.enable_grad():
            with LOCK:
                model = pyro.poutine.condition(linear_model, {"coefficients": value})
                trace = pyro.poutine.trace(model).get_trace(*arguments)
            negative = -trace.log_prob_sum()
            (gradient,) = torch.autograd.grad(negative, value)
        return negative.item(), (gradient.numpy() * widths).ravel()

    options = {"maxiter": 30, "gtol": 0.02 if noise is None else 1e-6, "ftol": 0}
    steps = minimize(loss, np.zeros(start.size), jac=True, method="L-BFGS-B", options=options).x
    return start + widths * steps.reshape(start.shape)
