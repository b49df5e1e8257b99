import numpy as np
import pytest
import torch
from pyro import poutine

from experiments.sparse_posterior import _log_posterior, pyro_model


@pytest.mark.parametrize("c", [0.5, None])
def test_the_experiments_sampler_targets_the_pyro_models_posterior(c):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(9, 2)), rng.integers(0, 2, 9).astype(float)
    points = rng.normal(0, 0.5, (3, 4 if c is None else 5))
    values, gradients = _log_posterior(np.tile(np.c_[X, np.ones(9)], (3, 1, 1)), np.tile(y, (3, 1)), c)(
        points
    )
    constants = []
    for point, value, gradient in zip(points, values, gradients, strict=True):
        z = torch.tensor(point, requires_grad=True)
        sites = {"beta": z[:2], "intercept": z[2], "b": z[3].exp(), "noise": z[-1].exp()}
        trace = poutine.trace(poutine.condition(pyro_model(c), sites)).get_trace(*map(torch.tensor, (X, y)))
        joint = trace.log_prob_sum() + z[3:].sum()
        np.testing.assert_allclose(gradient, torch.autograd.grad(joint, z)[0])
        constants.append(value - joint.item())
    assert np.ptp(constants) < 1e-9
