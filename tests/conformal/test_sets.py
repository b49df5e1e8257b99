import numpy as np
import pandas as pd
import pytest

from bqcp.conformal.outputs import Outputs
from bqcp.conformal.sets import IntervalSets, LabelSets
from bqcp.conformal.targets import check_targets, encode_targets
from bqcp.tables.rows import one_per_cluster

GRADES = np.array(["low", "mid", "high"])


def test_unions_of_intervals():
    sets = IntervalSets(np.array([[0, 1], [3, 5], [2, 2], [0, np.inf]]), np.array([0, 0, 2, 3]), 4)
    assert list(sets) == [[(0, 1), (3, 5)], [], [(2, 2)], [(0, np.inf)]]
    assert sets.size.tolist() == [3, 0, 0, np.inf]
    assert sets.empty.tolist() == [False, True, False, False]
    assert sets.contains([2, 0, 2, 1e300]).tolist() == [False, False, True, True]
    np.testing.assert_array_equal(sets.hull(), [[0, 5], [np.nan, np.nan], [2, 2], [0, np.inf]])
    assert list(sets[[3, 1, 0]]) == [sets[-1], sets[1], sets[0]]
    assert list(sets[sets.empty]) == [[]]
    with pytest.raises(IndexError):
        sets[4]
    with pytest.raises(ValueError, match="4 sets but y has 1"):
        sets.contains([1])


def test_labels_are_matched_by_name_and_rows_by_position():
    y = pd.Series(["high", "low", "mid"], index=[2, 0, 1], dtype="category")
    assert encode_targets(y, Outputs(probabilities=np.eye(3), classes=GRADES)).tolist() == [2, 0, 1]
    sets = LabelSets(np.array([[0, 1, 1], [0, 1, 1], [1, 1, 1]], bool), GRADES)
    assert sets[0] == ["mid", "high"]
    assert sets.contains(y).tolist() == [True, False, True]
    assert not sets.contains(["other"] * 3).any()


def test_whole_floats_name_integer_classes():
    assert encode_targets([2.0, 0.0], Outputs(probabilities=np.eye(3)[:2])).tolist() == [2, 0]


def test_a_label_that_the_model_does_not_know_is_named():
    with pytest.raises(ValueError, match="-1 in row 1"):
        encode_targets([0, -1, 2], Outputs(probabilities=np.eye(3)))


def test_multilabel_columns_are_matched_by_name():
    y = pd.DataFrame({"high": [1, 0], "low": [0, 1], "mid": [0, 1]})
    assert LabelSets(np.array([[0, 0, 1], [1, 0, 1]], bool), GRADES, True).contains(y).tolist() == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("y", "task", "message"),
    [
        ([1, np.nan, 3], "regression", r"\(NaN\) in row 1"),
        (pd.array([1, None], dtype="Int64"), "regression", "missing"),
        ([1, 2, -np.inf], "regression", "infinite in row 2"),
        ([1, "n/a"], "regression", "'n/a' in row 1"),
        (np.ones((3, 2)), "regression", r"shape \(rows,\)"),
        (["a", None], "classification", "row 1"),
        ([[0, 1], [2, 0]], "multilabel", "only 0 and 1.*row 1"),
    ],
)
def test_bad_targets_are_named(y, task, message):
    with pytest.raises(ValueError, match=message):
        check_targets(y, task)


def test_one_row_is_drawn_uniformly_from_each_cluster():
    clusters = ["a", "b", "a", "a", "c", "b"]
    draws = np.array([one_per_cluster(clusters, seed) for seed in range(600)])
    assert all(sorted(clusters[row] for row in rows) == ["a", "b", "c"] for rows in draws)
    np.testing.assert_allclose(
        np.bincount(draws.ravel()) / 600, [1 / 3, 1 / 2, 1 / 3, 1 / 3, 1, 1 / 2], atol=0.08
    )
