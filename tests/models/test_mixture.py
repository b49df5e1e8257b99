import numpy as np
import pytest

import bqcp
from bqcp.models.mixture import MixtureModel
from experiments.densities import smallest_size, two_modes


def test_two_separate_modes_get_two_intervals_of_nearly_the_smallest_size():
    X, y = two_modes(7_500, np.random.default_rng(10))
    model = MixtureModel().fit(X[:1_500], y[:1_500])
    sets = bqcp.ConformalRegressor(model).conformalize(X[1_500:6_500], y[1_500:6_500]).predict_set(X[6_500:])
    assert sets.size.mean() < 1.2 * smallest_size()
    assert np.mean([len(parts) == 2 for parts in sets]) > 0.9
    assert sets.contains(y[6_500:]).mean() == pytest.approx(0.9, abs=4 * np.sqrt(0.09 / 5_000 + 0.09 / 1_000))


def test_a_small_table_of_noise_is_not_overfitted_and_held_out_rows_show_it():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(2_080, 5)), rng.normal(size=(2_080, 1))
    model = MixtureModel().fit(X[:80], y[:80, 0])
    entropy = 0.5 * np.log(2 * np.pi * np.e)
    assert -model.predict_outputs(X[80:]).density.log_prob(y[80:]).mean() < entropy + 0.15
    held_out = model.held_out_outputs().density.log_prob(y[:80])[:, 0]
    members = np.hstack([model.outputs_at(k, X[:80]).density.log_prob(y[:80]) for k in range(5)])
    assert np.bincount(np.abs(members - held_out[:, None]).argmin(axis=1)).tolist() == [16] * 5
    assert held_out.mean() < members.mean()
