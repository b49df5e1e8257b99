import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from bqcp import ActiveCalibrator, ConformalClassifier, ConformalRegressor
from bqcp.labelling.proxy import block_offsets

pytestmark = pytest.mark.filterwarnings("error")
FIXTURE = Path(__file__).parents[1] / "fixtures" / "labelling_proxy_v1.sqlite"


def label(loop, y, batch=100):
    while len(rows := loop.ask(batch)):
        loop.tell(rows, y[rows])
    return loop


def regressor(count, confidence=0.9, assurance=None, **options):
    """Predictions of about 0, whose last digits give each row's position to a proxy function."""
    predictor = ConformalRegressor("precomputed", confidence=confidence, assurance=assurance)
    return ActiveCalibrator(predictor, np.arange(count) * 2.0**-60, **options)


def positions(rows):
    return (rows * 2.0**60).astype(int)


def exact_targets(count):
    """From exact arithmetic, so that the fixture fits them on any machine."""
    return np.arange(count) * 389 % 1009 / 1024


@pytest.mark.parametrize("seed", range(5))
def test_the_offsets_of_a_block_sum_to_nothing_and_respect_the_bound(seed):
    predicted = np.random.default_rng(seed).beta(0.2, 0.2, size=(50, 2 + seed))
    offsets = block_offsets(predicted, 1.3)
    assert offsets.sum(axis=1) == pytest.approx(0, abs=1e-12) and offsets.max() == pytest.approx(0.3)


@pytest.mark.parametrize("kind", ["too hopeful", "learns the bought labels"])
def test_a_hostile_proxy_does_not_raise_false_certificates(kind):
    runs, coverage = 100, []
    for seed in range(runs):
        y = np.random.default_rng(seed).normal(size=1200)
        cheap = np.where(np.arange(1200) % 3, y, 0)  # hides a third of the misses
        proxy = cheap.copy() if kind == "too hopeful" else lambda rows, cheap=cheap: cheap[positions(rows)]
        loop = regressor(1200, 0.7, 0.8, budget=200, proxy=proxy, seed=seed)
        while len(rows := loop.ask(100)):
            cheap[rows] = y[rows]
            loop.tell(rows, y[rows])
        coverage.append(2 * stats.norm.cdf(loop.status.threshold) - 1)
    assert 0.03 < np.mean(np.array(coverage) < 0.7) < 0.2 + 2.5 * np.sqrt(0.2 * 0.8 / runs)


@pytest.mark.parametrize("pool_only", [False, True])
def test_a_good_proxy_certifies_more_of_the_limit_and_a_random_one_no_less(pool_only):
    risks = []
    for seed in range(8):
        y, noise = np.random.default_rng(seed).normal(size=(2, 8000))
        options = {"budget": 500, "seed": seed, "pool_only": pool_only}
        loops = [regressor(8000, 0.8, proxy=proxy, **options) for proxy in (y + 0.05 * noise, noise, None)]
        risks.append([2 * stats.norm.sf(label(loop, y, 250).status.threshold) for loop in loops])
    good, random, none = np.transpose(risks)
    assert np.abs(0.2 - good).mean() < 0.75 * np.abs(0.2 - none).mean()
    assert random.mean() >= none.mean() - 3 * stats.sem(random - none)


@pytest.mark.parametrize("pool_only", [False, True])
def test_a_function_meets_each_row_once_before_its_label_even_when_the_loop_is_reopened(tmp_path, pool_only):
    y, asked, told = exact_targets(3000), [], set()

    def proxy(rows):
        asked.extend(positions(rows).tolist())
        assert told.isdisjoint(positions(rows).tolist())
        return y[positions(rows)]

    options = {"budget": 300, "pool_only": pool_only}
    while len(rows := regressor(3000, proxy=proxy, storage=tmp_path / "labels", **options).ask(100)):
        told.update(rows.tolist())
        regressor(3000, proxy=proxy, storage=tmp_path / "labels", **options).tell(rows, y[rows])
    resumed = regressor(3000, proxy=proxy, storage=tmp_path / "labels", **options)
    assert resumed.status == label(regressor(3000, proxy=y, **options), y).status
    assert len(asked) == len(set(asked)) > 1000


def test_a_function_that_fails_costs_no_rows():
    def proxy(rows):
        raise ConnectionError("the service is down")

    loop = regressor(3000, budget=100, proxy=proxy)
    with pytest.raises(ConnectionError):
        loop.ask(10)
    assert len(loop.pending) == 0


def test_the_first_format_still_opens_and_goes_on(tmp_path):
    y, path = exact_targets(2000), shutil.copy(FIXTURE, tmp_path)
    loop = regressor(2000, budget=400, proxy=lambda rows: y[positions(rows)], storage=path)
    assert (loop.status.counted, len(loop.pending)) == (100, 10)
    loop.tell(loop.pending, y[loop.pending])
    assert 0.9 <= (y <= label(loop, y).status.threshold).mean() < 0.93
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("DELETE FROM proxy_labels WHERE arrival = 3")
    with pytest.raises(ValueError, match="damaged"):
        regressor(2000, budget=400, proxy=lambda rows: rows, storage=path)


def test_a_stored_loop_refuses_another_proxy_or_none(tmp_path):
    y = exact_targets(1000)
    regressor(1000, budget=100, proxy=y, storage=tmp_path / "labels").ask(5)
    for other in (None, y[::-1], lambda rows: rows):
        with pytest.raises(ValueError, match="proxy was"):
            regressor(1000, budget=100, proxy=other, storage=tmp_path / "labels")


def test_bad_cheap_labels_are_named():
    pool, predictor = pd.DataFrame({"ham": [0.7] * 400, "spam": 0.3}), ConformalClassifier("precomputed")
    ActiveCalibrator(predictor, pool, budget=100, proxy=["HAM ", None, "spam", np.nan] * 100)
    with pytest.warns(UserWarning, match="100 of 400 labels from the proxy, such as 'unsure'"):
        ActiveCalibrator(predictor, pool, budget=100, proxy=["ham", "unsure", "spam", None] * 100)
    with pytest.raises(ValueError, match="none of the proxy's labels, such as 0,"):
        ActiveCalibrator(predictor, pool, budget=100, proxy=[0] * 400)
    with pytest.raises(ValueError, match="one label for each row"):
        ActiveCalibrator(predictor, pool, budget=100, proxy=["ham"])
    with pytest.warns(UserWarning, match="needs unlabelled rows to spare"):
        ActiveCalibrator(predictor, pool, budget=300, proxy=["ham"] * 400)
