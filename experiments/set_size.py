"""Set size at equal labels: `tune("auto", ...)` beside recipes from MAPIE and crepes."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from catboost import CatBoostRegressor
from crepes import ConformalRegressor, WrapClassifier, WrapRegressor
from crepes.extras import DifficultyEstimator
from mapie.classification import CrossConformalClassifier, SplitConformalClassifier
from mapie.regression import ConformalizedQuantileRegressor, CrossConformalRegressor, SplitConformalRegressor
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.datasets import load_diabetes, load_digits
from sklearn.ensemble import (
    ExtraTreesClassifier,
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.svm import SVC

import bqcp
from bqcp.models.auto import AutoModel
from bqcp.models.encoding import TableEncoder
from experiments.banking import load_banking
from experiments.common import mean_and_error, options, publish, read_table

CONFIDENCE = 0.9
OURS = "bqcp auto"
OUR_MODEL = "given auto's model"  # marks the recipes that are not counted as peers
CATBOOST = ("MAPIE CV+, CatBoost", "crepes, CatBoost with uncertainty")
PARTS = {
    "regression": ["concrete", "energy", "power_plant", "wine_red", "yacht"],
    "other": ["bike_hour", "speed_flow", "diabetes"],
    "classes": ["letter", "digits", "banking77"],
}

Result = tuple[np.ndarray, np.ndarray]  # each test row's set size, and whether the set holds its target


class AutoRegressor(RegressorMixin, BaseEstimator):
    """The model of `auto` alone, in the form that the peers take."""

    def fit(self, X: np.ndarray, y: np.ndarray) -> "AutoRegressor":
        self.model_, self.n_features_in_ = AutoModel().fit(X, y), X.shape[1]
        return self

    def predict(self, X: np.ndarray) -> Any:
        return self.model_.predict_outputs(X).prediction


class AutoClassifier(ClassifierMixin, BaseEstimator):
    def fit(self, X: np.ndarray, y: np.ndarray) -> "AutoClassifier":
        self.model_, self.n_features_in_ = AutoModel("classification").fit(X, y), X.shape[1]
        self.classes_ = self.model_.classes_
        return self

    def predict_proba(self, X: np.ndarray) -> Any:
        return self.model_.predict_outputs(X).probabilities

    def predict(self, X: np.ndarray) -> Any:
        return self.model_.classes_[self.predict_proba(X).argmax(axis=1)]


def load(folder: Path, name: str) -> tuple[Any, np.ndarray]:
    if name == "banking77":
        return load_banking(folder)[1:]
    bundled = {"digits": load_digits, "diabetes": load_diabetes}
    return bundled[name](return_X_y=True) if name in bundled else read_table(folder, name)


def judge_intervals(bounds: np.ndarray, y: np.ndarray) -> Result:
    low, high = bounds.reshape(len(y), 2).T
    return np.maximum(high - low, 0), (low <= y) & (y <= high)


def regression_peers(
    X: np.ndarray, y: np.ndarray, X_test: np.ndarray, y_test: np.ndarray, seed: int
) -> Iterator[tuple[str, Result]]:
    cut = len(y) * 2 // 3
    fitting, calibration = (X[:cut], y[:cut]), (X[cut:], y[cut:])

    def judge(bounds: np.ndarray) -> Result:
        low, high = bounds.reshape(len(y_test), 2).T
        return np.maximum(high - low, 0), (low <= y_test) & (y_test <= high)

    def split(model: Any) -> Result:
        mapie = SplitConformalRegressor(model, CONFIDENCE).conformalize(*calibration)
        return judge(mapie.predict_interval(X_test)[1])

    yield "MAPIE split, boosting", split(HistGradientBoostingRegressor(random_state=seed).fit(*fitting))
    quantiles = HistGradientBoostingRegressor(loss="quantile", random_state=seed)
    cqr = ConformalizedQuantileRegressor(quantiles, CONFIDENCE).fit(*fitting).conformalize(*calibration)
    yield "MAPIE CQR, boosting", judge(cqr.predict_interval(X_test, symmetric_correction=True)[1])
    cross = CrossConformalRegressor(
        HistGradientBoostingRegressor(random_state=seed), CONFIDENCE, random_state=seed
    )
    yield "MAPIE CV+, boosting", judge(cross.fit_conformalize(X, y).predict_interval(X_test)[1])

    forest = WrapRegressor(RandomForestRegressor(random_state=seed))
    forest.fit(*fitting)
    forest.calibrate(
        *calibration, de=DifficultyEstimator().fit(fitting[0], learner=forest.learner, scaler=True)
    )
    yield "crepes, normalised forest", judge(forest.predict_int(X_test, confidence=CONFIDENCE))

    auto = AutoRegressor().fit(*fitting)
    yield f"MAPIE split, {OUR_MODEL}", split(auto)
    held, new = (auto.model_.predict_outputs(rows) for rows in (calibration[0], X_test))
    crepes = ConformalRegressor().fit(calibration[1] - held.prediction, held.scale)
    bounds = crepes.predict_int(new.prediction, new.scale, confidence=CONFIDENCE)
    yield f"crepes, {OUR_MODEL} and scale", judge(bounds)


def catboost_peers(
    X: np.ndarray, y: np.ndarray, X_test: np.ndarray, y_test: np.ndarray, seed: int
) -> Iterator[tuple[str, Result]]:
    """CV+ around CatBoost, and split conformal scaled by the standard deviation that CatBoost predicts."""
    settings = {"random_seed": seed, "thread_count": 1, "verbose": False, "allow_writing_files": False}
    cross = CrossConformalRegressor(CatBoostRegressor(**settings), CONFIDENCE, random_state=seed)
    yield CATBOOST[0], judge_intervals(cross.fit_conformalize(X, y).predict_interval(X_test)[1], y_test)

    cut = len(y) * 2 // 3
    model = CatBoostRegressor(loss_function="RMSEWithUncertainty", **settings).fit(X[:cut], y[:cut])
    (mean, variance), (test_mean, test_variance) = model.predict(X[cut:]).T, model.predict(X_test).T
    crepes = ConformalRegressor().fit(y[cut:] - mean, np.sqrt(variance))
    bounds = crepes.predict_int(test_mean, np.sqrt(test_variance), confidence=CONFIDENCE)
    yield CATBOOST[1], judge_intervals(bounds, y_test)


def class_peers(
    X: np.ndarray, y: np.ndarray, X_test: np.ndarray, y_test: np.ndarray, seed: int
) -> Iterator[tuple[str, Result]]:
    """Every recipe uses LAC. Columns are divided by one common spread, since they share a unit."""
    cut = len(y) * 2 // 3
    # The peers refuse a class that their model has not seen, so the fitting rows get one of each.
    order = np.argsort(~np.isin(np.arange(len(y)), np.unique(y, return_index=True)[1]), kind="stable")
    classes, y = np.unique(y[order], return_inverse=True)
    X, X_test = ((rows - X.mean(axis=0)) / np.sqrt(X.var(axis=0).sum()) for rows in (X[order], X_test))
    fitting, calibration = (X[:cut], y[:cut]), (X[cut:], y[cut:])
    folds = KFold(5, shuffle=True, random_state=seed)

    def judge(mask: np.ndarray) -> Result:
        mask = mask.reshape(len(y_test), -1).astype(bool)
        return mask.sum(axis=1), (mask & (y_test[:, None] == classes)).any(axis=1)

    def split(model: Any) -> Result:
        mapie = SplitConformalClassifier(model, CONFIDENCE).conformalize(*calibration)
        return judge(mapie.predict_set(X_test)[1])

    def best(model: Any, grid: dict) -> Any:
        search = GridSearchCV(model, grid, cv=KFold(3, shuffle=True, random_state=seed))
        return model.set_params(
            **search.set_params(refit=False).fit(X[:cut][:1000], y[:cut][:1000]).best_params_
        )

    logistic = best(LogisticRegression(max_iter=300), {"C": [3, 30, 300]})
    svm = best(SVC(C=10), {"gamma": [0.25, 0.5, 1, 2]}).set_params(probability=True, random_state=seed)
    models = {"logistic": logistic, "SVM": svm, "extra trees": ExtraTreesClassifier(random_state=seed)}
    narrow = X.shape[1] * len(classes) < 1_000  # the other recipes are slow on wide tables of many classes
    for name, model in models.items():
        yield f"MAPIE split, {name}", split(model.fit(*fitting))
        if narrow or name == "logistic":
            cross = CrossConformalClassifier(model, CONFIDENCE, cv=folds).fit_conformalize(X, y)
            yield f"MAPIE cross, {name}", judge(cross.predict_set(X_test)[1])
    if narrow:
        yield "MAPIE split, boosting", split(HistGradientBoostingClassifier(random_state=seed).fit(*fitting))
        forest = WrapClassifier(RandomForestClassifier(random_state=seed))
        forest.fit(*fitting)
        forest.calibrate(*calibration, seed=seed)
        yield "crepes, forest", judge(forest.predict_set(X_test, labels=False, confidence=CONFIDENCE))
    yield f"MAPIE split, {OUR_MODEL}", split(AutoClassifier().fit(*fitting))


def one_split(X: Any, y: np.ndarray, task: str, rows: int, seed: int) -> dict[str, Result]:
    """Every recipe on the same labelled rows, three quarters of `rows`, and the same test rows."""
    order = np.random.default_rng(seed).permutation(len(y))[:rows]
    labelled, test = np.split(order, [len(order) * 3 // 4])
    ours, new = (X.iloc[part] if hasattr(X, "iloc") else X[part] for part in (labelled, test))
    sets = bqcp.tune("auto", ours, y[labelled], task=task, confidence=CONFIDENCE, seed=seed).predict_set(new)

    encoder = TableEncoder().fit(ours)
    numbers: Callable = np.asarray if set(encoder.kinds.values()) == {"number"} else encoder.dense
    peers = regression_peers if task == "regression" else class_peers
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        results = dict(peers(numbers(ours), y[labelled], numbers(new), y[test], seed))
    return results | {OURS: (sets.size, sets.contains(y[test]))}


def summarise(runs: dict[str, list[dict[str, Result]]]) -> list[dict[str, str]]:
    """A row for each recipe and a column for each table, then the comparison with the best peer."""
    lines: dict[str, dict[str, str]] = {}
    notes: dict[str, dict[str, str]] = {}
    ratios: dict[str, list[float]] = {}
    for table, splits in runs.items():
        sizes = {name: np.array([split[name][0].mean() for split in splits]) for name in splits[0]}
        peer = min(
            (name for name in sizes if name != OURS and OUR_MODEL not in name),
            key=lambda name: sizes[name].mean(),
        )
        for name, values in sizes.items():
            lines.setdefault(name, {})[table] = f"{values.mean():.4g}"
            ratios.setdefault(name, []).append(values.mean() / sizes[peer].mean())
        paired = (sizes[OURS] - ratios[OURS][-1] * sizes[peer]) / sizes[peer].mean() + ratios[OURS][-1]
        notes.setdefault("**auto / best peer**", {})[table] = mean_and_error(paired)
        for label, name in (("auto", OURS), ("best peer", peer)):
            covered = [split[name][1].mean() for split in splits]
            empty = np.mean([np.mean((split[name][0] == 0) & ~split[name][1]) for split in splits])
            notes.setdefault(f"coverage, {label}", {})[table] = mean_and_error(covered)
            notes.setdefault(f"empty sets, {label}", {})[table] = f"{empty:.1%}"
    for name, values in ratios.items():
        if len(values) == len(runs):
            lines[name]["relative"] = f"{np.exp(np.mean(np.log(values))):.3f}"
    return [{"recipe": name, **cells} for name, cells in (lines | notes).items()]


def main(argv: Sequence[str] | None = None) -> None:
    parser = options(__doc__, repeats=8, data=True)
    parser.add_argument("--part", choices=PARTS, action="append", help="default: all")
    parser.add_argument("--rows", type=int, default=1_200, help="default: %(default)s")
    args = parser.parse_args(argv)
    for part in args.part or PARTS:
        task, runs = "classification" if part == "classes" else "regression", {}
        repeats = args.repeats * (4 if part == "classes" else 1)  # sizes of label sets vary much more
        for name in PARTS[part]:
            X, y = load(args.data, name)
            runs[name] = [one_split(X, y, task, args.rows, seed) for seed in range(repeats)]
        publish(f"set-size-{part}", summarise(runs), args.write)


if __name__ == "__main__":
    main()
