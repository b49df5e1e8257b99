"""The ways to make sets other than split calibration: CV+, full conformal Bayes and credible sets."""

import warnings
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
from scipy import sparse
from sklearn.base import clone
from sklearn.model_selection import KFold

from bqcp.checks import check_count, take_rows
from bqcp.conformal.credible import credible_sets
from bqcp.conformal.cross import cross_bounds, cross_mask
from bqcp.conformal.full_bayes import FittedRows, full_intervals, full_mask, warn_if_degenerate
from bqcp.conformal.labels import factorize
from bqcp.conformal.outputs import Outputs, concatenate
from bqcp.conformal.scores import resolve_score
from bqcp.conformal.sets import IntervalSets, LabelSets, Sets, fill_empty, join_intervals
from bqcp.conformal.splits import one_per_cluster
from bqcp.conformal.targets import check_targets, encode_targets
from bqcp.conformal.threshold import check_scores, conformal_rank, too_few_rows
from bqcp.models.adapt import fit_model, is_frozen, with_classes
from bqcp.models.builtin import model_name
from bqcp.predictors.arguments import table_length

if TYPE_CHECKING:
    from bqcp.predictors.base import ConformalPredictor

_OUTPUTS = 1 << 18  # test rows by folds, at one time


class Parts(NamedTuple):
    """What a predictor keeps of a method's calibration."""

    method: "Method"
    model: Any
    score: Any
    classes: np.ndarray | None


@dataclass(frozen=True, eq=False)
class CrossPlus:
    """The sorted scores of each fold's rows. The predictor's `model_` lists each fold's model."""

    name: ClassVar[str] = "cv+"
    held_out: list[np.ndarray]
    rank: int

    @classmethod
    def calibrate(cls, predictor: "ConformalPredictor", X: Any, y: Any, clusters: Any, folds: int) -> Parts:
        if is_frozen(predictor.model):
            raise ValueError("method='cv+' fits the model once a fold, so it cannot be frozen or precomputed")
        task, seed = predictor._task_of(y), predictor.seed
        X, y = _indexable(X), check_targets(y, task)
        classes = np.unique(y) if task == "classification" else None
        models, held_out, score = [], [], None
        for fitting, scored in _folds(len(y), clusters, folds, seed):
            model = fit_model(
                predictor.model,
                take_rows(X, fitting),
                y[fitting],
                task,
                seed=seed,
                confidence=predictor.confidence,
            )
            # A fitted "auto" picks its score by its rows, which the other folds are about to score.
            chooser = clone(model) if model_name(model) else model
            want = predictor._score_name(chooser) if score is None else score.name
            outputs = predictor._ask(model, take_rows(X, scored), task, want)
            outputs = outputs if classes is None else with_classes(outputs, classes)
            score = score or resolve_score(predictor._score_choice(chooser), outputs)
            models.append(model)
            held_out.append(
                np.sort(check_scores(score.scores(outputs, encode_targets(y[scored], outputs), seed)))
            )
        return Parts(cls(held_out, _rank(sum(map(len, held_out)), predictor)), models, score, classes)

    def sets(self, predictor: "ConformalPredictor", X: Any) -> Sets:
        if predictor._task == "regression":
            X, step = _indexable(X), max(1, _OUTPUTS // len(self.held_out))
            blocks = (slice(start, start + step) for start in range(0, table_length(X), step))
            return join_intervals([self._intervals(predictor, take_rows(X, rows)) for rows in blocks])
        total = np.zeros((table_length(X), len(predictor.classes_)))

        def label_scores(model: Any) -> np.ndarray:
            outputs: Any = self._outputs(predictor, model, X)
            total[:] += outputs.probabilities
            return predictor.score_.label_scores(outputs, predictor.seed)

        mask = cross_mask(self.held_out, map(label_scores, predictor.model_), self.rank)
        return _finish(predictor, LabelSets(mask, predictor.classes_), total)

    def mean_outputs(self, predictor: "ConformalPredictor", X: Any) -> Outputs:
        """The mean of the folds' predictions or probabilities."""
        name = "prediction" if predictor._task == "regression" else "probabilities"
        total: Any = sum(getattr(self._outputs(predictor, model, X), name) for model in predictor.model_)
        classes = getattr(predictor, "classes_", None)
        return replace(Outputs(classes=classes), **{name: total / len(self.held_out)})

    def to_state(self) -> dict[str, Any]:
        return {"held_out": self.held_out, "rank": self.rank}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls(**state)

    def _intervals(self, predictor: "ConformalPredictor", X: Any) -> Any:
        stacked: Any = concatenate([self._outputs(predictor, model, X) for model in predictor.model_])
        rows = np.arange(table_length(X))

        def hulls(folds: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
            return predictor.score_.sets(stacked[folds * len(rows) + rows], thresholds, predictor.seed).hull()

        sets = IntervalSets(cross_bounds(self.held_out, hulls, len(rows), self.rank))
        return _finish(predictor, sets, np.reshape(stacked.prediction, (-1, len(rows))).mean(axis=0))

    @staticmethod
    def _outputs(predictor: "ConformalPredictor", model: Any, X: Any) -> Outputs:
        outputs = predictor._ask(model, X, predictor._task, predictor.score_.name)
        return outputs if predictor._task == "regression" else with_classes(outputs, predictor.classes_)


@dataclass(frozen=True, eq=False)
class FullBayes:
    name: ClassVar[str] = "full"
    fitted: FittedRows

    @classmethod
    def calibrate(cls, predictor: "ConformalPredictor", X: Any, y: Any, clusters: None, folds: int) -> Parts:
        model, outputs, score = _posterior_predictive(cls.name, predictor, X, y)
        if not hasattr(model, "likelihoods"):
            raise TypeError(
                f"method='full' needs posterior draws, as a PyroPosterior has; got {type(model).__name__}"
            )
        if not is_frozen(model) and predictor._is_fitted_on(X, y, predictor._task_of(y)) is False:
            raise ValueError("method='full' needs the very rows that the model was fitted on")
        targets, likelihoods = encode_targets(y, outputs), model.likelihoods(X)
        if not likelihoods.exact:
            warnings.warn(
                "method='full' has its guarantee only for draws from the true posterior, such as MCMC's, and "
                "these come from an approximation; method='split' keeps its guarantee for any model",
                stacklevel=3,
            )
        fitted = FittedRows.of(likelihoods, targets, _rank(len(targets), predictor))
        return Parts(cls(fitted), model, score, outputs.classes)

    def sets(self, predictor: "ConformalPredictor", X: Any) -> Sets:
        outputs, likelihoods = predictor._outputs(X), predictor.model_.likelihoods(X)
        sets: Any
        if outputs.density is not None:
            sets, sizes = full_intervals(self.fitted, likelihoods, outputs.density)
            sets = _finish(predictor, sets, outputs.prediction)
        else:
            mask, sizes = full_mask(self.fitted, likelihoods, len(outputs.labels))
            sets = _finish(predictor, LabelSets(mask, outputs.labels), outputs.probabilities)
        warn_if_degenerate(sizes, self.fitted.relative.shape[1])
        sets.effective_sample_size = sizes
        return sets

    def to_state(self) -> dict[str, Any]:
        return dict(vars(self.fitted))

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls(FittedRows(**state))


@dataclass(frozen=True)
class Credible:
    name: ClassVar[str] = "credible"

    @classmethod
    def calibrate(cls, predictor: "ConformalPredictor", X: Any, y: Any, clusters: None, folds: int) -> Parts:
        model, outputs, score = _posterior_predictive(cls.name, predictor, X, y)
        return Parts(cls(), model, score, outputs.classes)

    def sets(self, predictor: "ConformalPredictor", X: Any) -> Sets:
        return credible_sets(predictor._outputs(X), predictor._guarantee().confidence)

    def to_state(self) -> dict[str, Any]:
        return {}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls()


Method = CrossPlus | FullBayes | Credible
METHODS: dict[str, type[Method]] = {"cv+": CrossPlus, "full": FullBayes, "credible": Credible}


def _posterior_predictive(
    method: str, predictor: "ConformalPredictor", X: Any, y: Any
) -> tuple[Any, Outputs, Any]:
    """The model, its outputs, and the score that ranks targets by their predictive density."""
    model, task = predictor._model_as_it_is(), predictor._task_of(y)
    name = "density" if task == "regression" else "lac"
    if predictor.conformity_score not in ("auto", name):
        raise ValueError(
            f"method={method!r} ranks targets by the posterior predictive: leave out conformity_score"
        )
    outputs = predictor._name_classes(predictor._ask(model, X, task, name), y)
    if outputs.density is None and outputs.probabilities is None:
        raise TypeError(f"method={method!r} needs a model with a predictive density, such as a PyroPosterior")
    return model, outputs, resolve_score(name, outputs)


def _folds(rows: int, clusters: Any, folds: int, seed: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each fold, the rows to fit on and the rows to score. A cluster lies in one fold and scores once."""
    units = np.arange(rows) if clusters is None else factorize("clusters", clusters)[0]
    scored = units if clusters is None else one_per_cluster(clusters, seed)
    if check_count("folds", folds, 2) > len(scored):
        raise ValueError(
            f"{folds} folds need as many {'rows' if clusters is None else 'clusters'}, got {len(scored)}"
        )
    fold_of = np.empty(len(scored), dtype=np.intp)
    for fold, (_, held) in enumerate(KFold(folds, shuffle=True, random_state=seed % 2**32).split(scored)):
        fold_of[held] = fold
    fold_of = fold_of[units]
    return [(np.flatnonzero(fold_of != fold), scored[fold_of[scored] == fold]) for fold in range(folds)]


def _indexable(X: Any) -> Any:
    return X.tocsr() if sparse.issparse(X) else X


def _rank(rows: int, predictor: "ConformalPredictor") -> int:
    confidence = predictor._guarantee().confidence
    rank = conformal_rank(rows, confidence)
    if rank > rows:
        warnings.warn(too_few_rows(rows, confidence, None), stacklevel=4)
    return rank


def _finish(predictor: "ConformalPredictor", sets: Sets, belief: Any) -> Sets:
    """Unless empty sets are allowed, fill them from (m,) predictions or (m, K) probabilities."""
    if predictor.allow_empty:
        return sets
    if isinstance(sets, IntervalSets):
        return fill_empty(sets, belief)
    empty = np.flatnonzero(~sets.mask.any(axis=1))
    sets.mask[empty, belief[empty].argmax(axis=1)] = True
    return sets
