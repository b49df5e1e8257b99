import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import stats

from bqcp import diagnose, loss_posterior
from bqcp.conformal.diagnostics import CoverageTable
from bqcp.conformal.sets import IntervalSets, LabelSets


def unit_sets(n):
    return IntervalSets(np.tile([-1.0, 1.0], (n, 1)))


def test_the_figures_of_a_small_example():
    sets = IntervalSets(np.array([[0.0, 1], [4, 5], [0, 2], [0, 3]]), np.array([0, 0, 1, 3]), 4)
    result = diagnose(sets, [3.5, 1, 0, 3], by=["a", "a", "b", "a"], confidence=0.8)
    assert (result.coverage, result.mean_size, result.empty_share) == (0.5, 1.75, 0.25)
    assert result.interval == pytest.approx(stats.binomtest(2, 4).proportion_ci())
    assert result.interval_score == pytest.approx((2 + 10 * 0.5 + 2 + 3) / 3)
    assert {label: part.coverage for label, part in result.by_group.items()} == {"a": 2 / 3, "b": 0}
    assert {size: part.coverage for size, part in result.by_size.items()} == {"0": 0, "2": 0.5, "3": 1}


def test_weighted_parts_may_overlap_and_ignore_rows_of_no_weight():
    table = CoverageTable(np.array([1, 0, 1, 0]), np.array([2, 5, 3, np.inf]), np.array([2.0, 1, 1, 0]))
    parts = table.by({"all": np.ones(4, bool), "even": np.array([1, 2]), "none": np.array([3])}.items())
    assert (parts["all"].rows, parts["all"].coverage, parts["all"].mean_size) == (4, 0.75, 3)
    assert parts["even"].interval == pytest.approx(stats.binomtest(1, 2).proportion_ci())
    assert parts["none"].interval == (0, 1) and np.isnan(parts["none"].coverage)


def test_the_interval_of_weighted_rows_holds_their_coverage():
    rng = np.random.default_rng(0)
    covered, weights = rng.random((400, 300)) < 0.8, rng.exponential(size=(400, 300)) ** 2
    found = [
        CoverageTable(row, np.ones(300), w).of().interval for row, w in zip(covered, weights, strict=True)
    ]
    assert sum(low <= 0.8 <= high for low, high in found) >= stats.binom.ppf(0.001, 400, 0.95)


def test_widths_that_differ_by_rounding_share_a_bin():
    centres = np.random.default_rng(0).normal(size=(100, 1))
    assert list(diagnose(IntervalSets(centres + [-0.3, 0.3]), centres).by_size) == ["0.6"]


def test_multilabel_sets_have_a_false_negative_rate_and_a_recall_by_class():
    sets = LabelSets(np.array([[1, 0], [1, 1], [0, 0]], bool), np.array(["a", "b"]), True)
    result = diagnose(sets, [[1, 1], [0, 1], [0, 0]], by="class")
    assert (result.coverage, result.false_negative_rate) == (2 / 3, 0.5 / 3)
    assert (result.by_group["a"].coverage, result.by_group["b"].coverage) == (1, 0.5)


def test_the_worst_slab_finds_a_badly_covered_region_in_a_mixed_table():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"age": 1e3 * rng.normal(size=3000), "noise": rng.normal(size=3000), "constant": 0.1})
    y = 2.0 * (rng.random(3000) < np.where(X.age > 1000, 0.5, 0.03))
    X = X.assign(site=rng.choice(["a", "b"], 3000), day=pd.date_range("2020", periods=3000))
    X.loc[::7, "noise"] = np.nan
    slab = diagnose(unit_sets(3000), y, X=X).worst_slab
    assert slab.interval[0] < 0.5 < slab.interval[1] < 0.65
    assert slab.direction == {"age": 1} and slab.bounds[0] == pytest.approx(1000, abs=250)


def test_the_worst_slab_raises_no_false_alarm():
    rng, found = np.random.default_rng(1), []
    for seed in range(40):
        y, X = 2.0 * (rng.random(600) < 0.1), rng.normal(size=(600, 8))
        found.append(diagnose(unit_sets(600), y, X=X, seed=seed).worst_slab.coverage)
    assert np.mean(found) == pytest.approx(0.9, abs=4 * stats.sem(found))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"by": [1]}, r"shape \(50,\)"),
        ({"by": "class"}, "one group a row"),
        ({"X": np.ones((3, 2))}, "3 rows"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        diagnose(unit_sets(50), np.zeros(50), **arguments)


@pytest.mark.filterwarnings("error")
def test_plots_draw_unbounded_and_empty_sets_and_keep_labels_as_text():
    names = np.array([r"$\bad{$", "b"])
    intervals = IntervalSets(np.array([[-np.inf, np.inf], [1, 0], [2, 2]]))
    labels = LabelSets(np.array([[1, 0], [0, 0]], bool), names)
    figures = [
        intervals.plot(y=pd.Series([1, 2, 3], name=names[0])),
        intervals.plot(x=names[[0, 1, 1]]),
        labels.plot(y=names),
        diagnose(intervals, [1, 2, 3], by=names[[0, 1, 1]]).plot(),
        loss_posterior([0, 0.5, 0.2]).plot(max_risk=0.5),
        loss_posterior([1, 1]).plot(),
    ]
    ax = plt.subplots()[1]
    assert diagnose(labels, names, by="class").plot(ax) is ax.figure
    for figure in (*figures, ax.figure):
        figure.canvas.draw()
        plt.close(figure)
    assert len(figures[0].axes[0].collections[0].get_segments()) == 2
    assert figures[2].axes[0].get_yticklabels()[0].get_text() == r"\$\bad{\$"
