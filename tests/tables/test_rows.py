import numpy as np
import pandas as pd
import pytest

from bqcp.tables.rows import Rows

CLUSTERS = np.random.default_rng(0).choice(list("abcdefghij"), 60)


def test_every_column_follows_the_rows_that_are_taken():
    numbers = np.arange(60)
    rows = Rows.checked(pd.DataFrame({"x": numbers}), numbers, by=numbers, weights=numbers, clusters=numbers)
    taken = rows.take(np.array([7, 3]))
    columns = [taken.X["x"], taken.y, taken.groups, taken.weights, taken.clusters]
    assert [list(column) for column in columns] == [[7, 3]] * 5
    assert (len(taken), taken.by, taken.units.tolist()) == (2, "group", [1, 0])


def test_a_split_draws_whole_clusters_and_each_as_often_as_any_other():
    rows = Rows.checked(np.zeros(60), clusters=CLUSTERS)
    masks = np.array([rows.split(3, seed) for seed in range(1000)])
    for mask in masks[:20]:
        assert len(set(CLUSTERS[mask])) == 3 and set(CLUSTERS[mask]).isdisjoint(CLUSTERS[~mask])
    assert np.abs(masks.mean(axis=0) - 0.3).max() < 4 * np.sqrt(0.3 * 0.7 / 1000)


@pytest.mark.parametrize("name", ["y", "by", "clusters", "weights"])
def test_a_column_of_another_length_is_named(name):
    with pytest.raises(ValueError, match=f"{name} (has 2|must have shape)"):
        Rows.checked(np.zeros(3), **{name: np.ones(2)})
