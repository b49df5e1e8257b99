"""Sets hold only what the target can be, and cover exactly as they would without that."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

from bqcp import ConformalRegressor, load, make_score, tune
from bqcp.conformal.guarantee import Guarantee
from bqcp.conformal.outputs import NormalMixture, Outputs
from bqcp.conformal.scores import REGRESSION_SCORES
from bqcp.conformal.sets import IntervalSets
from bqcp.conformal.support import Support

RNG = np.random.default_rng(0)
RATE = RNG.gamma(1.5, 2, 600)
COUNTS = RNG.poisson(RATE).astype(float)
TABLE = pd.DataFrame({"prediction": RATE, "scale": np.sqrt(RATE)})


@pytest.mark.parametrize("score", REGRESSION_SCORES)
@pytest.mark.parametrize("support", ["counts", (0, None), (0, COUNTS.max())])
def test_a_set_is_the_possible_part_of_the_plain_set(score, support, tmp_path):
    plain, cut = (
        ConformalRegressor("precomputed", conformity_score=score, support=choice).conformalize(TABLE, COUNTS)
        for choice in (None, support)
    )
    cut.save(tmp_path)
    before, after = plain.predict_set(TABLE), load(tmp_path).predict_set(TABLE)
    assert np.nanmin(before.hull()) < 0 == np.nanmin(after.hull())
    np.testing.assert_array_equal(after.contains(COUNTS), before.contains(COUNTS))
    if support == "counts":
        held = sum(before.contains(np.full(600, count)) for count in range(60))
        np.testing.assert_array_equal(after.size, held)
        assert not after.contains(COUNTS + 0.5).any() and after[:9].size.tolist() == held[:9].tolist()
    else:
        np.testing.assert_array_equal(after.hull(), np.clip(before.hull(), *support))


@pytest.mark.parametrize("name", REGRESSION_SCORES)
@pytest.mark.parametrize("support", ["counts", (0, 6)])
@pytest.mark.parametrize("allow_empty", [True, False])
def test_the_sizes_that_a_search_sees_are_those_of_the_sets(name, support, allow_empty):
    centre = RATE[:100] - 3
    outputs = Outputs(centre, np.ones(100), centre - 1, centre + 1)
    outputs = replace(outputs, density=NormalMixture([2, 1], centre[:, None] + [0, 5], 1))
    guarantee, score = Guarantee(support=support, allow_empty=allow_empty), make_score(name)
    thresholds = np.array([-np.inf, 0.3, 2, 4, np.inf])
    sets = [guarantee.sets(score, outputs, threshold) for threshold in thresholds]
    error = guarantee.sizes(score, outputs, thresholds)[:, :-1].T - [each.size for each in sets[:-1]]
    assert np.abs(error).mean() < (0.05 if name == "density" else 1e-12)  # its sizes are interpolated
    assert (guarantee.sizes(score, outputs, thresholds)[:, -1] == sets[-1].size).all()
    assert sets[0].empty.all() == allow_empty and np.nanmin(sets[1].hull(), initial=0) == 0


def test_runs_of_counts_that_touch_are_joined_and_those_without_a_count_are_dropped():
    bounds = np.array([[-3, -1], [0.2, 3.4], [3.6, 6], [7.2, 7.8], [9, 9.5], [0.1, 0.9], [10, 11]])
    sets = Support.of("counts").cut(IntervalSets(bounds, np.array([0, 0, 0, 0, 0, 1, 2]), 3))
    assert list(sets) == [[(1, 6), (9, 9)], [], [(10, 11)]] and sets.size.tolist() == [7, 0, 2]


def test_cv_plus_and_point_predictions_respect_the_support():
    predictor = ConformalRegressor(Ridge(), support="counts", allow_empty=False)
    predictor.conformalize(RATE[:, None], COUNTS, method="cv+")
    assert list(predictor.predict_set([[-50.0], [0.5]])) == [[(0, 0)], [(0, 3)]]
    assert predictor.predict([[-50.0]]).tolist() == [0]


@pytest.mark.parametrize(
    "support, y, message",
    [
        ((0, None), [1, -2], "y is -2 in row 1, which is outside the support"),
        ("counts", [1.5, 2], "y is 1.5 in row 0.*whole numbers"),
        ((1, 1), [1, 1], "must be below its high end"),
        ((0, np.nan), [1, 1], "must be below its high end"),
        ("positive", [1, 1], "'counts' or .low, high."),
        (0, [1, 1], "'counts' or .low, high."),
    ],
)
def test_a_wrong_support_is_named(support, y, message):
    with pytest.raises(ValueError, match=message):
        ConformalRegressor("precomputed", support=support).conformalize([0, 0], y)


def test_tune_searches_for_the_smallest_possible_part_and_will_not_resume_with_another(tmp_path):
    options = {"storage": tmp_path / "study.sqlite", "budget": 7}
    tuned = tune("precomputed", TABLE, COUNTS, support="counts", **options)
    sets = tuned.predict_set(TABLE)
    assert np.nanmin(sets.hull()) == 0 and sets.contains(COUNTS).mean() > 0.85
    assert tuned.study.best.size == pytest.approx(sets.size.mean(), rel=0.15)
    with pytest.raises(ValueError, match="support"):
        tune("precomputed", TABLE, COUNTS, **options)
    with pytest.raises(ValueError, match="y is -1 in row 600"):
        tune("precomputed", TABLE.iloc[[*range(600), 0]], [*COUNTS, -1], support=(0, None))
    with pytest.raises(ValueError, match="support is for regression"):
        tune("auto", TABLE, COUNTS > 2, support="counts")
