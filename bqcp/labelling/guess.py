"""The model's guess of each row's loss, and its recalibration. A bad guess costs labels, never validity."""

from collections.abc import Callable

import numpy as np
from scipy.special import expit, logit, ndtr, ndtri

from bqcp.conformal.outputs import Outputs
from bqcp.conformal.sets import LabelSets, Sets


def guess_misses(outputs: Outputs, sets: Sets) -> np.ndarray:
    """(n,) the share of the model's belief that lies outside each set; 0 if it states no uncertainty."""
    if isinstance(sets, LabelSets):
        belief = np.asarray(outputs.probabilities, dtype=float)
        return (belief * ~sets.mask).sum(axis=1) / np.maximum(belief.sum(axis=1), 1e-300)
    if outputs.prediction is not None and outputs.scale is not None:
        centre, scale = outputs.prediction, outputs.scale
    elif outputs.lower is not None and outputs.upper is not None:
        centre, scale = (outputs.lower + outputs.upper) / 2, (outputs.upper - outputs.lower) / 3.3
    else:
        return np.zeros(len(outputs))
    with np.errstate(over="ignore"):
        ends = (sets.hull() - centre[:, None]) / np.maximum(scale, 1e-300)[:, None]
    return np.nan_to_num(ndtr(ends[:, 0]) + ndtr(-ends[:, 1]), nan=1.0)


def recalibrate(guesses: np.ndarray, losses: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """A map from guesses to expected losses, learned from (n,) of each.

    It is a logistic regression on the guess's rank, so an overconfident model does as well as a calibrated
    one, and it is flat until the labels show a slope.
    """
    known = np.sort(guesses)

    def normal_score(values: np.ndarray) -> np.ndarray:
        rank = (known.searchsorted(values, "left") + known.searchsorted(values, "right")) / 2
        return ndtri((rank + 1) / (len(known) + 2))

    features = np.column_stack([np.ones(len(guesses)), normal_score(guesses)])
    prior = np.array([logit((losses.sum() + 0.5) / (len(losses) + 1)), 0])
    precision = np.diag([0.25, 1.0])
    line = prior
    for _ in range(6):
        fitted = expit(features @ line)
        covariance = np.linalg.inv((features.T * (fitted * (1 - fitted))) @ features + precision)
        line = line + np.clip(
            covariance @ (features.T @ (losses - fitted) - precision @ (line - prior)), -1, 1
        )
    trust = max(0.0, 1 - covariance[1, 1] / max(line[1] ** 2, 1e-300))
    intercept, slope = prior + trust * (line - prior)
    return lambda values: expit(np.clip(intercept + slope * normal_score(values), -9, 9))
