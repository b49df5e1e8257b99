"""What each heuristic of the tuning objective is worth, found by switching it off.

Candidates come from a fixed pool, so that two rules differ only in which candidate they choose. The size of
a choice is computed on many further rows, as its mean over calibration samples.
"""

import copy
from collections import defaultdict

import numpy as np
from scipy import stats
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import bqcp
from bqcp.conformal.outputs import Outputs
from bqcp.conformal.targets import encode_targets
from bqcp.conformal.threshold import conformal_rank
from bqcp.search.space import sobol_params
from experiments.common import options, publish, read_table
from experiments.tuning_fits import POWER, TABLES, gp, problem

CONFIDENCE = 0.9
TUNING_ROWS = (100, 400)
MODELS = 16


def levels(calibration_rows, rows, count):
    """`count` coverages, spread as the sampling of the calibration rows and of these `rows` spreads them."""
    coverage = conformal_rank(calibration_rows, CONFIDENCE) / (calibration_rows + 1)
    if count == 1:
        return np.array([coverage])
    cells = 1 / (1 / calibration_rows + 1 / rows) + 1
    return stats.beta.ppf((np.arange(count) + 0.5) / count, coverage * cells, (1 - coverage) * cells)


def mean_size(score, outputs, y, coverages, weights=None):
    weights = np.ones(len(y)) if weights is None else weights
    thresholds = np.quantile(score.scores(outputs, y), coverages, weights=weights, method="inverted_cdf")
    return np.average(score.sizes(outputs, thresholds).mean(axis=1), weights=weights)


def variants(default, per_knob, seed):
    """The default score, and `per_knob` other settings for each of its knobs."""
    space = {name: bqcp.Real(*bounds) for name, bounds in default.knobs.items()}
    settings = [{}, *sobol_params(space, per_knob * len(space), seed)]
    return [copy.deepcopy(default).set_params(**knobs) for knobs in settings]


def shuffled(folder, table, seed):
    X, y = read_table(folder, table)
    order = np.random.default_rng(seed).permutation(len(y))
    return X.to_numpy(float)[order], y[order]


def populations(folder):
    """(score name, outputs, encoded targets) of fitted models, on rows that they have not seen."""
    for table in TABLES:
        X, y = shuffled(folder, table, 0)
        fit, rest = np.split(np.arange(min(len(y), 1300)), [min(len(y) // 2, 300)])
        auto = bqcp.ConformalRegressor("auto").fit(X[fit], y[fit]).model_.predict_outputs(X[rest])
        yield "normalized", Outputs(prediction=auto.prediction, scale=auto.scale), y[rest]
        process = gp(**{f"length_{i}": 3.0 for i in range(X.shape[1])}).fit(X[fit], y[fit])
        yield "normalized", Outputs(*process.predict(X[rest], return_std=True)), y[rest]
    X, y = shuffled(folder, "letter", 0)
    logistic = make_pipeline(StandardScaler(), LogisticRegression(max_iter=500))
    for model in (logistic, ExtraTreesClassifier(50, min_samples_leaf=3, random_state=0)):
        model.fit(X[:1000], y[:1000])
        outputs = Outputs(probabilities=model.predict_proba(X[1000:2500]), classes=model.classes_)
        for name in ("lac", "aps", "raps"):
            yield name, outputs, encode_targets(y[1000:2500], outputs)


def choose_scores(folder, repeats):
    """{(kind of task, heuristic): log ratios of the size without the heuristic to the size with it}"""
    ratios = defaultdict(list)
    for case, (name, outputs, y) in enumerate(populations(folder)):
        kind = "a regression score" if name == "normalized" else "a class score"
        scores = variants(bqcp.make_score(name).anchored(outputs, y), 6, case)
        for rows in TUNING_ROWS:
            truth = [mean_size(score, outputs, y, levels(rows // 3, np.inf, 15)) for score in scores]
            nine, one = levels(rows // 3, rows, 9), levels(rows // 3, rows, 1)
            for seed in range(repeats):
                rng = np.random.default_rng([case, rows, seed])
                drawn = rng.integers(len(y), size=rows)
                sample = outputs[drawn], y[drawn]
                best, single = (np.argmin([mean_size(s, *sample, at) for s in scores]) for at in (nine, one))
                screened = best if best and wins(scores[best], scores[0], sample, nine, rng) >= 14 else 0
                ratios[kind, "nine thresholds"].append(np.log(truth[single] / truth[best]))
                ratios[kind, "14 wins in 20 reweightings"].append(np.log(truth[best] / truth[screened]))
    return ratios


def wins(score, default, sample, coverages, rng):
    """In how many of 20 random reweightings of the rows the score's sets are smaller than the default's."""
    return sum(
        mean_size(score, *sample, coverages, weights) < mean_size(default, *sample, coverages, weights)
        for weights in rng.exponential(size=(20, len(sample[1])))
    )


def choose_models(folder, repeats):
    """The same for GP regressors, each fitted once and judged on one of five folds of other rows."""
    ratios = defaultdict(list)
    for table in TABLES:
        for seed in range(repeats):
            X, y = shuffled(folder, table, seed)
            fit, rest = np.split(np.arange(min(len(y), 900)), [min(len(y) // 3, 200)])
            folds = np.array_split(np.arange(min(len(rest), 500)), 5)
            space = {key: knob for key, knob in problem("gp", X.shape[1])[1].items() if key != POWER}
            nine, one = (levels(150, len(folds[0]), count) for count in (9, 1))
            truth, seen = [], defaultdict(list)
            for params in sobol_params(space, MODELS, seed):
                outputs = Outputs(*gp(**params).fit(X[fit], y[fit]).predict(X[rest], return_std=True))
                scores = variants(bqcp.make_score("normalized").anchored(outputs, y[rest]), 6, seed)
                truth.append(min(mean_size(s, outputs, y[rest], levels(150, np.inf, 15)) for s in scores))
                rules = {"both": (scores, nine), "one": (scores, one), "default": (scores[:1], nine)}
                for rule, (tried, at) in rules.items():
                    samples = [(outputs[fold], y[rest][fold]) for fold in folds]
                    seen[rule].append([min(mean_size(s, *rows, at) for s in tried) for rows in samples])
            size = {rule: np.log(truth)[np.argmin(sizes, axis=0)].mean() for rule, sizes in seen.items()}
            ratios["a model", "nine thresholds"].append(size["one"] - size["both"])
            ratios["a model", "six score settings a knob"].append(size["default"] - size["both"])
    return ratios


def main(argv=None):
    args = options(__doc__, repeats=12, data=True).parse_args(argv)
    ratios = choose_scores(args.data, 2 * args.repeats) | choose_models(args.data, args.repeats)
    rows = [
        {
            "choosing": kind,
            "heuristic": heuristic,
            "runs": len(values),
            "change in size without it": f"{np.mean(values):+.2%} ± {stats.sem(values):.2%}",
        }
        for (kind, heuristic), values in ratios.items()
    ]
    publish("tuning-heuristics", rows, args.write)


if __name__ == "__main__":
    main()
