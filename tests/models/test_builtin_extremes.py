import numpy as np
import pytest

import bqcp
from bqcp.models.builtin import NAMES

RNG = np.random.default_rng(0)
X = RNG.normal(size=(160, 2))
Y = 3 + X[:, 0] + 0.3 * RNG.normal(size=160)


def intervals(name, unit):
    predictor = bqcp.ConformalRegressor(name).fit(X[:60], unit * Y[:60])
    return predictor.conformalize(X[60:140], unit * Y[60:140]).predict_interval(X[140:]) / unit


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_targets_whose_squares_overflow_give_the_same_sets_in_their_units(name):
    expected = intervals(name, 1.0)
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(intervals(name, 2.0**532), expected, rtol=1e-3)  # a unit of about 1e160
