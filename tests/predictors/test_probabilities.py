"""Venn-Abers probabilities equal their definition and a public implementation, and are calibrated."""

import numpy as np
import pytest
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from venn_abers import VennAbers as PublicVennAbers

from bqcp import ConformalClassifier, load
from bqcp.conformal import fitted
from bqcp.conformal.fitted import VennAbers


def too_sure(rng, rows, classes):
    """A model's probabilities, which are the true ones cubed and rescaled; labels; and the true ones."""
    true = rng.dirichlet(np.ones(classes), rows)
    labels = (true[:, :-1].cumsum(axis=1) < rng.random((rows, 1))).sum(axis=1)
    return true**3 / (true**3).sum(axis=1, keepdims=True), labels, true


@pytest.mark.parametrize("seed", range(12))
def test_the_bounds_are_isotonic_fits_with_the_new_row_labelled_each_way(seed):
    rng = np.random.default_rng(seed)
    p = rng.random(rng.integers(1, 25)).round(1)
    y = rng.random(len(p)) < [p, 1 - p, 0, 1][seed % 4]
    new = np.arange(-1, 22) / 20
    bounds = VennAbers(p[:, None], y[:, None]).bounds(0, new)
    for label, found in enumerate(bounds):
        fits = [IsotonicRegression().fit([*p, score], [*y, label]).predict([score])[0] for score in new]
        np.testing.assert_allclose(found, fits, atol=1e-12)


@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize("classes", [2, 4])
def test_the_probabilities_equal_the_venn_abers_packages(classes, tmp_path):
    p, labels, _ = too_sure(np.random.default_rng(0), 400, classes)
    ConformalClassifier("precomputed").conformalize(p[:300], labels[:300]).save(tmp_path)
    columns = []
    for column in range(classes):
        pair = np.column_stack([1 - p[:, column], p[:, column]])
        theirs = PublicVennAbers()
        theirs.fit(pair[:300], (labels[:300] == column).astype(int))
        columns.append(theirs.predict_proba(pair[300:])[0][:, 1])
    expected = np.transpose(columns / np.sum(columns, axis=0))
    np.testing.assert_allclose(load(tmp_path).predict_proba(p[300:], calibrated=True), expected, atol=1e-12)


def test_the_bound_that_goes_with_the_true_label_is_calibrated_with_few_rows():
    rng, chosen, truths = np.random.default_rng(0), [], []
    for _ in range(1500):
        p, labels, _ = too_sure(rng, 11, 2)
        chosen.append(VennAbers(p[1:], labels[1:]).bounds(1, p[:1, 1])[labels[0]][0])
        truths.append(labels[0])
    chosen, truths = np.array(chosen), np.array(truths)
    for rows in (chosen < 0.35, (chosen >= 0.35) & (chosen < 0.65), chosen >= 0.65):
        error = (truths - chosen)[rows]
        assert abs(error.mean()) < 3 * error.std() / np.sqrt(len(error))


def test_calibration_repairs_a_model_that_is_too_sure_even_from_a_thinned_table(monkeypatch):
    monkeypatch.setattr(fitted, "KEPT_PROBABILITIES", 3000)
    p, labels, true = too_sure(np.random.default_rng(0), 6000, 3)
    predictor = ConformalClassifier("precomputed").conformalize(p[:2000], labels[:2000])
    assert predictor.parts.calibration.venn_abers.probabilities.shape == (1000, 3)
    best, own, ours = (
        log_loss(labels[2000:], each[2000:])
        for each in (true, p, predictor.predict_proba(p, calibrated=True))
    )
    assert ours - best < (own - best) / 5


def test_each_label_of_a_multilabel_task_is_calibrated_on_its_own():
    rng = np.random.default_rng(0)
    p = rng.random((3000, 2))
    predictor = ConformalClassifier("precomputed").conformalize(p, rng.random(p.shape) < p ** [2, 0.5])
    np.testing.assert_allclose(
        predictor.predict_proba([[0.7, 0.7]], calibrated=True), [[0.49, 0.84]], atol=0.1
    )


def test_a_calibration_that_cannot_give_probabilities_says_why(monkeypatch):
    p, labels, _ = too_sure(np.random.default_rng(0), 100, 3)
    monkeypatch.setattr(fitted, "KEPT_PROBABILITIES", 200)
    for model, options, message in [
        ("precomputed", {"weights": np.ones(100)}, "without weights"),
        (LogisticRegression(), {"method": "cv+"}, "method='split'"),
        ("precomputed", {}, "rows times classes"),
    ]:
        with pytest.raises(ValueError, match=message):
            ConformalClassifier(model).conformalize(p, labels, **options).predict_proba(p, calibrated=True)
