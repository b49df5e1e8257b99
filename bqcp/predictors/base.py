"""What both predictors share: a model, a score, and the threshold that calibration gives them."""

import warnings
from dataclasses import replace
from functools import cached_property
from os import PathLike
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from bqcp.checks import check_option
from bqcp.conformal.calibration import Calibration, Guarantee, calibrate
from bqcp.conformal.labels import as_labels
from bqcp.conformal.nested import Score
from bqcp.conformal.outputs import Outputs
from bqcp.conformal.scores import resolve_score
from bqcp.conformal.sets import Sets
from bqcp.conformal.splits import one_per_cluster
from bqcp.conformal.targets import check_targets, encode_targets
from bqcp.conformal.threshold import check_weights
from bqcp.models.adapt import fit_model, is_frozen, model_outputs, with_classes
from bqcp.models.builtin import model_name
from bqcp.predictors import sketch
from bqcp.predictors.arguments import check_labelled, read_groups, table_length
from bqcp.predictors.methods import METHODS, CrossPlus, Method
from bqcp.storage.fingerprint import fingerprint

_CALIBRATED = ("score_", "calibration_", "_method", "_sketch", "_had_quantiles", "report", "study")
_FITTED = ("model_", "classes_", "_task", "_fitted_on", *_CALIBRATED)


class ConformalPredictor(BaseEstimator):
    """The base of `ConformalRegressor` and `ConformalClassifier`, which document the parameters."""

    report: Any = None
    study: Any = None
    _task: str
    _method: Method | None = None  # None for split calibration
    _sketch: dict | None = None
    _fitted_on: str | None = None
    _had_quantiles: bool | None = None
    _count = staticmethod(table_length)

    def __init__(
        self,
        model: Any,
        *,
        conformity_score: Any = "auto",
        confidence: float = 0.9,
        assurance: float | None = None,
        seed: int = 0,
        allow_empty: bool = True,
        loss: Any = None,
        max_risk: float | None = None,
        max_loss: float = 1.0,
        risk_method: str = "bq",
    ) -> None:
        self.model = model
        self.conformity_score = conformity_score
        self.confidence = confidence
        self.assurance = assurance
        self.seed = seed
        self.allow_empty = allow_empty
        self.loss = loss
        self.max_risk = max_risk
        self.max_loss = max_loss
        self.risk_method = risk_method

    def fit(self, X: Any, y: Any) -> Self:
        """Fit a clone of the model, and discard any calibration. Keep other rows for `conformalize`."""
        task = self._task_of(y)
        check_labelled(self.model, X, y, task)
        model = fit_model(self.model, X, y, task, seed=self._guarantee().seed, confidence=self.confidence)
        self._forget(_FITTED)
        self.model_, self._task = model, task
        if not is_frozen(model):
            self._fitted_on = fingerprint([X, check_targets(y, task)])
        if task == "multilabel" and hasattr(y, "columns") and not is_frozen(model):
            self.classes_ = np.asarray(y.columns)
        elif task == "classification" and hasattr(model, "classes_"):
            self.classes_ = np.asarray(model.classes_)
        return self

    def conformalize(
        self,
        X: Any,
        y: Any,
        *,
        by: Any = None,
        clusters: Any = None,
        method: str = "split",
        weights: Any = None,
        folds: int = 5,
    ) -> Self:
        """Calibrate on labelled rows, with the model as it is. If this fails, nothing has changed.

        Args:
            X, y: n rows and their targets.
            by: (n,) groups that each get the guarantee, or "class" for each class.
            clusters: (n,) labels of rows that belong together. One row of each cluster is scored.
            method: "split" needs rows that the model has not seen. "cv+" fits `folds` clones on these rows,
                for a weaker guarantee. "full" is full conformal Bayes, on the rows that the posterior was
                fitted on. "credible" gives the model's own credible sets, which have no guarantee.
            weights: (n,) likelihood ratios of test rows to these rows, for a known covariate shift.
            folds: the number of folds of "cv+".
        """
        check_option("method", method, ("split", *METHODS))
        guarantee, task = self._guarantee(), self._task_of(y)
        rows = check_labelled(self.model, X, y, task)
        if clusters is not None:
            clusters = as_labels("clusters", clusters, rows)
        if method != "split":
            options = {"by": by, "weights": weights, "assurance": self.assurance, "loss": self.loss}
            options |= {"clusters": None if method == "cv+" else clusters}
            for name in (name for name, value in options.items() if value is not None):
                raise ValueError(f"method={method!r} has no guarantee with {name}; use method='split'")
            if task == "multilabel":
                raise ValueError(f"method={method!r} takes one label a row; use method='split'")
            parts = METHODS[method].calibrate(self, X, y, clusters, folds)
            return self._adopt(parts.model, parts.score, None, parts.classes, task, parts.method)

        groups, per_class = read_groups(by, rows, task)
        weights = None if weights is None else check_weights("weights", weights, rows)
        model = self._model_as_it_is()
        outputs = self._ask(model, X, task, self._score_name(model))
        outputs = self._name_classes(outputs, y)
        targets = encode_targets(y, outputs)
        score = resolve_score(self._score_choice(model), outputs)
        if self._is_fitted_on(X, y, task):
            warnings.warn(
                "these are the rows that the model was fitted on, or the score tuned on, so the sets will be "
                "too small and have no guarantee; conformalize on other rows, or use method='cv+'",
                stacklevel=2,
            )
        if clusters is not None:
            kept = one_per_cluster(clusters, self.seed)
            outputs, targets = outputs[kept], targets[kept]
            groups, weights = (None if values is None else values[kept] for values in (groups, weights))
        calibration = calibrate(
            score,
            outputs,
            targets,
            guarantee,
            groups=groups,
            per_class=per_class,
            weights=weights,
            allow_empty=self.allow_empty,
        )
        self._adopt(model, score, calibration, outputs.classes, task)
        self._had_quantiles = outputs.lower is not None
        return self

    def predict_set(self, X: Any, *, by: Any = None, weights: Any = None) -> Sets:
        """The prediction set of each row. Give `by` and `weights` only if `conformalize` had them."""
        self._check_calibrated()
        rows = table_length(X)
        if self._method is not None:
            if by is not None or weights is not None:
                raise ValueError(f"method={self._method.name!r} takes neither by nor weights")
            return self._method.sets(self, X)
        groups, per_class = read_groups(by, rows, self._task)
        if per_class and self.calibration_.by != "class":
            raise ValueError("by='class' must be given to conformalize, which sets the thresholds")
        weights = None if weights is None else check_weights("weights", weights, rows)
        outputs = self._outputs(X)
        if self.score_.name == "two_tailed" and self._had_quantiles == (outputs.lower is None):
            raise ValueError("X must have the columns lower and upper if, and only if, conformalize had them")
        thresholds = self.calibration_.thresholds_for(outputs, groups=groups, weights=weights)
        return self.score_.sets(outputs, thresholds, self.seed, allow_empty=self.allow_empty)

    def save(self, folder: str | PathLike) -> None:
        """Write what `bqcp.load` reads. A user's model, score object and loss are not saved."""
        from bqcp.predictors.saving import save

        save(self, folder)

    @property
    def threshold_(self) -> Any:
        """The split threshold on the score: a float, or a dict with one for each group or class."""
        self._check_calibrated()
        if self._method is not None:
            raise AttributeError(f"method={self._method.name!r} has no single threshold")
        return self.calibration_.thresholds

    def set_params(self, **params: Any) -> Self:
        """As in scikit-learn. The calibration is discarded, and the fit too if the model changes."""
        super().set_params(**params)
        for name in params:
            self._forget_after(name.partition("__")[0])
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        # A threshold must not outlive the settings that it was computed for.
        if vars(self).get(name, value) is not value and name in self._get_param_names():
            self._forget_after(name)
        super().__setattr__(name, value)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    @cached_property
    def _notes(self) -> dict:
        """Plain values that are saved and loaded with the predictor, for the command line."""
        return {}

    def _guarantee(self) -> Guarantee:
        if not isinstance(self.allow_empty, bool | np.bool_):
            raise TypeError(f"allow_empty must be True or False, got {self.allow_empty!r}")
        return Guarantee(
            self.confidence,
            self.assurance,
            self.loss,
            self.max_risk,
            self.max_loss,
            self.risk_method,
            self.seed,
        )

    def _outputs(self, X: Any) -> Outputs:
        """What the model says about these rows, with the classes in the order of `classes_`."""
        if isinstance(self._method, CrossPlus):
            return self._method.mean_outputs(self, X)
        model = self._model_as_it_is()
        want = self.score_.name if hasattr(self, "score_") else self._score_name(model)
        outputs = self._ask(model, X, self._task, want)
        if not hasattr(self, "classes_"):
            return outputs
        if (isinstance(model, str) or outputs.multilabel) and len(outputs.labels) != len(self.classes_):
            raise ValueError(f"expected {len(self.classes_)} class columns, got {len(outputs.labels)}")
        return with_classes(outputs, self.classes_)

    def _resolved_score(self, outputs: Outputs) -> Score:
        if hasattr(self, "score_"):
            return self.score_
        return resolve_score(self._score_choice(self._model_as_it_is()), outputs)

    def _install(
        self,
        *,
        model: Any,
        score: Score,
        calibration: Calibration,
        classes: Any = None,
        task: str | None = None,
    ) -> Self:
        """Become calibrated from parts. The score becomes the parameter, so a clone keeps its knobs."""
        self.conformity_score = score
        self._forget(["_fitted_on"])
        return self._adopt(model, score, calibration, classes, task or self._task)

    def _adopt(
        self, model: Any, score: Any, calibration: Any, classes: Any, task: str, method: Method | None = None
    ) -> Self:
        self._forget(["classes_", *_CALIBRATED] if model is getattr(self, "model_", None) else _FITTED)
        self.model_, self.score_, self.calibration_ = model, score, calibration
        self._task, self._method = task, method
        if classes is not None:
            self.classes_ = np.asarray(classes)
        first = model[0] if isinstance(method, CrossPlus) else model
        if not isinstance(first, str) and model_name(first) is None:
            self._sketch = sketch.sketch(model)
        return self

    def _forget(self, names: Any) -> None:
        for name in names:
            if name in vars(self):
                delattr(self, name)

    def _forget_after(self, parameter: str) -> None:
        self._forget(_FITTED if parameter == "model" or isinstance(self._method, CrossPlus) else _CALIBRATED)

    def _model_as_it_is(self) -> Any:
        return self.model if isinstance(self._method, CrossPlus) else getattr(self, "model_", self.model)

    def _is_fitted_on(self, X: Any, y: Any, task: str) -> bool | None:
        """Whether `fit` or `tune` had these very rows; None if the model was fitted elsewhere."""
        if self._fitted_on is None:
            return None
        return self._fitted_on == fingerprint([X, check_targets(y, task)])

    def _ask(self, model: Any, X: Any, task: str, want: str | None) -> Outputs:
        try:
            return model_outputs(model, X, task, confidence=self.confidence, want=want)
        except NotFittedError as error:
            raise NotFittedError(
                "the model is not fitted: call fit on other rows first, pass a fitted model (in a "
                "FrozenEstimator if the predictor is cloned), or conformalize with method='cv+'"
            ) from error

    def _score_choice(self, model: Any) -> Any:
        is_auto = isinstance(self.conformity_score, str) and self.conformity_score == "auto"
        return getattr(model, "default_score", "auto") if is_auto else self.conformity_score

    def _score_name(self, model: Any) -> str | None:
        choice = self._score_choice(model)
        name = choice.name if isinstance(choice, Score) else choice
        return name if isinstance(name, str) and name != "auto" else None

    def _name_classes(self, outputs: Outputs, y: Any) -> Outputs:
        """Keep the classes of an earlier fit, and name unnamed labels after the columns of a multilabel y."""
        if outputs.probabilities is None:
            return outputs
        earlier = () if isinstance(self._model_as_it_is(), str) else getattr(self, "classes_", ())
        if len(earlier) and (outputs.multilabel or set(outputs.labels) <= set(earlier)):
            return with_classes(outputs, earlier)
        if outputs.multilabel and outputs.labels.tolist() == list(range(len(getattr(y, "columns", ())))):
            return replace(outputs, classes=np.asarray(y.columns))
        return replace(outputs, classes=outputs.labels)

    def _task_of(self, y: Any) -> str:
        return type(self)._task

    def _check_calibrated(self) -> None:
        if not hasattr(self, "calibration_"):
            raise NotFittedError(
                f"this {type(self).__name__} is not calibrated: call conformalize first, and again after "
                "fit or a change of parameters"
            )
        if self._sketch is not None and (change := sketch.difference(self._sketch, self.model_)):
            raise ValueError(
                f"the model has changed since it was calibrated ({change}), so the guarantee no longer "
                "holds: call conformalize again, on rows that it has not seen"
            )
