"""The check of whether a model has changed: ask it again about a few rows, and compare its answers."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from sklearn.exceptions import NotFittedError

from bqcp.conformal.outputs import Outputs
from bqcp.predictors.arguments import table_length
from bqcp.predictors.fitted_model import FittedModel
from bqcp.tables.containers import TableLike, copy_rows

Ask = Callable[[TableLike], Outputs]

PROBE_ROWS = 16
_REPEATS = 4  # calls that measure the noise of a model whose answers vary
_ATTEMPTS = 3  # calls that must all disagree before a model is refused, so that one unlucky draw does not
_NOISE_FACTOR = 2.5  # of a random model's own noise; unchanged, its answers differ by about 1.1 times that
_TOLERANCE = 1e-4  # of the outputs' spread over the rows; float32 on another machine stays within it


def summarise(outputs: Outputs) -> np.ndarray:
    """(n, f) a few numbers a row that change if its outputs do."""
    columns = [outputs.prediction, outputs.scale, outputs.lower, outputs.upper]
    if outputs.probabilities is not None:
        columns.append(outputs.probabilities @ np.cos(np.arange(outputs.probabilities.shape[1])))
    if outputs.density is not None:
        columns.append(outputs.density.knots().mean(axis=1))
    table = np.column_stack([column for column in columns if column is not None])
    return np.nan_to_num(table.astype(float), posinf=0, neginf=0)


def agree(stored: np.ndarray, found: np.ndarray, noise: float = 0.0) -> bool:
    """Whether two summaries are the same but for rounding, and for the `noise` of a random model."""
    if stored.shape != found.shape:
        return False
    spreads = np.abs(stored - np.median(stored, axis=0)).mean(axis=0)
    # A column that hardly varies is allowed the widest spread, unless it is a target in a far smaller unit.
    spread = np.minimum(spreads.max(), np.maximum(spreads, np.abs(stored).mean(axis=0)))
    last_digits = 1e-6 if _is_float32(stored) or _is_float32(found) else 1e-12
    excess = np.abs(found - stored) - _TOLERANCE * spread - last_digits * np.abs(stored)
    return bool(np.maximum(excess, 0).mean() <= _NOISE_FACTOR * noise)


@dataclass(frozen=True, eq=False)
class Probe:
    """A few rows, and what the calibrated model said about them."""

    rows: TableLike
    answers: np.ndarray  # as `summarise` gives them; a random model's mean
    noise: float = 0.0  # a random model's mean absolute deviation from its mean

    @classmethod
    def take(cls, ask: Ask, X: TableLike, outputs: Outputs | None, scores: np.ndarray | None) -> Self | None:
        """Probe a model on some rows of X, whose `outputs` and (n, tails) `scores` may be known already.

        This calls the model once if it repeats the known outputs, and at most `_REPEATS` times otherwise.
        """
        chosen = _choose_rows(table_length(X), scores)
        try:
            rows = copy_rows(X, chosen)
            calls = [_answers(ask, rows)]
            earlier = _answers(ask, rows) if outputs is None else summarise(outputs[chosen])
            if agree(earlier, calls[0]):
                return cls(rows, calls[0])
            # The model is random, its answers depend on the batch, or it has altered X in place.
            calls += [earlier] if outputs is None else []
            calls += [_answers(ask, rows) for _ in range(_REPEATS - len(calls))]
        except Exception as error:  # any container and any model may be behind these calls
            warnings.warn(
                f"the model could not be asked about a few of the rows ({error!r}), so a later change of "
                "the model will go unnoticed",
                stacklevel=5,
            )
            return None
        mean = np.mean(calls, axis=0)
        deviation = np.abs(calls - mean).mean() * np.sqrt(_REPEATS / (_REPEATS - 1))
        return cls(rows, mean, float(deviation))

    def difference(self, ask: Ask) -> str | None:
        """How the model's answers differ from those that it gave, if they do."""
        for _ in range(_ATTEMPTS):
            try:
                found = _answers(ask, self.rows)
            except NotFittedError:
                return "it has not learned what that one had; is it fitted?"
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                return f"it fails on rows that it was calibrated on, with {error!r}"
            if agree(self.answers, found, self.noise):
                return None
        if found.shape != self.answers.shape:
            return "it gives other kinds of output"
        gap = np.abs(found - self.answers).max()
        return f"its outputs for {table_length(self.rows)} calibration rows differ by up to {gap:.3g}"


@dataclass(frozen=True, eq=False)
class BuiltinFits:
    """Knows built-in models without asking them, by the column encoder that each of their fits makes anew."""

    encoders: list

    @classmethod
    def of(cls, model: FittedModel) -> Self:
        estimators = [member.estimator for member in model.members]
        models = [each for whole in estimators for each in getattr(whole, "models", [whole])]
        return cls([getattr(each, "encoder_", None) for each in models])

    def difference(self, model: FittedModel) -> str | None:
        is_same = list(map(id, self.encoders)) == list(map(id, self.of(model).encoders))
        return None if is_same else "it was fitted again, or replaced"


def _answers(ask: Ask, rows: TableLike) -> np.ndarray:
    """The model gets a copy, since some models alter their input."""
    return summarise(ask(copy.deepcopy(rows)))


def _choose_rows(count: int, scores: np.ndarray | None) -> np.ndarray:
    """Evenly spaced rows, and those with the highest scores, on which two fits are likeliest to differ."""
    if count <= PROBE_ROWS:
        return np.arange(count)
    if scores is None or len(scores) != count:
        return np.linspace(0, count - 1, PROBE_ROWS).astype(np.intp)
    half = PROBE_ROWS // 2
    order = np.argpartition(scores.max(axis=1), -half)
    others = np.sort(order[:-half])[np.linspace(0, count - half - 1, half).astype(np.intp)]
    return np.sort(np.concatenate([others, order[-half:]]))


def _is_float32(values: np.ndarray) -> bool:
    with np.errstate(over="ignore"):
        return bool((values.astype(np.float32) == values).all())
