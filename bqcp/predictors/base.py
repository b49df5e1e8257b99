"""What both predictors share: scikit-learn's interface around a model, a score and a calibrator."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from os import PathLike
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags, get_tags

from bqcp.conformal.calibration import Calibration, Guarantee
from bqcp.conformal.nested import Score
from bqcp.conformal.scores import shown_thresholds
from bqcp.conformal.threshold import check_weights
from bqcp.models.adapt import adapt
from bqcp.models.per_target import name_targets
from bqcp.models.protocols import UserModel
from bqcp.predictors.arguments import check_by, check_confidences, check_labelled, rows_hash, table_length
from bqcp.predictors.calibrators import choose_calibrator
from bqcp.predictors.fitted_model import FittedModel, FoldModels
from bqcp.predictors.parts import Batch, Calibrator, HasPValues, Parts, ScoreChoice
from bqcp.predictors.saved_study import SavedStudy
from bqcp.predictors.saving import write_folder
from bqcp.predictors.streams import open_stream
from bqcp.streaming.stream import Stream
from bqcp.tables.containers import TableLike
from bqcp.tables.labels import as_labels
from bqcp.tables.suspects import find_time_order

if TYPE_CHECKING:
    from sklearn.model_selection import BaseCrossValidator

    from bqcp.report.report import Report
    from bqcp.search.study import Study


class ConformalPredictor(BaseEstimator):
    """The base of `ConformalRegressor` and `ConformalClassifier`, which document the parameters."""

    report: "Report | None" = None
    _study: "Study | SavedStudy | None" = None
    model: UserModel
    conformity_score: ScoreChoice
    _default_task: ClassVar[str]
    _fitted: FittedModel | None = None  # set by `fit` or by calibration, and outlives a change of settings
    _calibrated: Parts | None = None
    _notes: Mapping[str, Any] = {}  # replaced, and never changed in place

    @property
    def study(self) -> "Study | None":
        """The study of `tune`, or None. After `load` it is a copy in memory of the one in the folder."""
        return self._study.opened if isinstance(self._study, SavedStudy) else self._study

    @study.setter
    def study(self, study: "Study | None") -> None:
        self._study = study

    def fit(self, X: TableLike, y: ArrayLike) -> Self:
        """Fit a clone of the model, and discard any calibration. Keep other rows for `conformalize`.

        Args:
            X: n rows, in any form that the model takes.
            y: their targets.

        Returns:
            This predictor.

        Example:
            >>> from sklearn.linear_model import LinearRegression
            >>> from bqcp import ConformalRegressor
            >>> predictor = ConformalRegressor(LinearRegression()).fit([[0], [1], [2]], [0, 2, 4])
            >>> predictor.predict([[3]]).round(6).tolist()
            [6.0]
        """
        task, guarantee = self._task_of(y), self._guarantee()
        check_labelled(self.model, X, y, task, guarantee.support_of())
        model = adapt(self.model)
        fitted_on = None if model.is_frozen else rows_hash(X, y, task)
        estimator = model.fit(X, y, task, seed=guarantee.seed, confidence=guarantee.confidence)
        classes = None
        if task == "regression":
            classes = name_targets(y, X if model.is_precomputed else None)
        elif task == "multilabel" and fitted_on is not None:
            classes = getattr(y, "columns", None)
        elif task == "classification":
            classes = adapt(estimator).classes
        classes = None if classes is None else np.asarray(classes)
        fitted = FittedModel(estimator, task, classes, fitted_on)
        self._become(fitted if model.is_frozen else fitted.remembering(X))
        return self

    def conformalize(
        self,
        X: TableLike,
        y: ArrayLike,
        *,
        by: ArrayLike | str | None = None,
        clusters: ArrayLike | None = None,
        method: str = "split",
        weights: ArrayLike | None = None,
        folds: "int | BaseCrossValidator" = 5,
    ) -> Self:
        """Calibrate on labelled rows, with the model as it is. If this fails, nothing has changed.

        Args:
            X: n rows, in any form that the model takes.
            y: their targets.
            by: (n,) groups that each get the guarantee, or "class" for each class.
            clusters: (n,) labels of rows that belong together. One row of each cluster is scored.
            method: "split" needs rows that the model has not seen. "cv+" fits `folds` clones on these rows,
                for a weaker guarantee. "jackknife+ab" does much the same for a bagged model with no further
                fit, and "full" is full conformal Bayes; both take the rows that the model was fitted on.
                "credible" gives the model's own credible sets, which have no guarantee.
            weights: (n,) likelihood ratios of test rows to these rows, for a known covariate shift.
            folds: the number of folds of "cv+", or a scikit-learn splitter that holds out each row once.

        Returns:
            This predictor.

        Example:
            >>> from bqcp import ConformalRegressor
            >>> predictions, targets = [0] * 9, [1, 2, 3, 4, 5, 6, 7, 8, 9]
            >>> predictor = ConformalRegressor("precomputed", confidence=0.8)
            >>> predictor.conformalize(predictions, targets).threshold_
            8.0
        """
        parts = self._uncalibrated(self._task_of(y))
        rows = check_labelled(self.model, X, y, parts.task, parts.guarantee.support_of())
        batch = replace(
            _check_batch(X, by, weights, parts.task),
            y=y,
            clusters=None if clusters is None else as_labels("clusters", clusters, rows),
            folds=folds,
        )
        parts = choose_calibrator(method, parts, batch).calibrate(parts, batch)
        # A table of class probabilities is wide, and cannot hold a time.
        columns = None if parts.is_precomputed and parts.task != "regression" else X
        for text in find_time_order(columns, y, parts.task, clustered=clusters is not None):
            warnings.warn(text, stacklevel=2)
        self._become(parts.model, parts)
        return self

    def predict_set(
        self,
        X: TableLike,
        *,
        by: ArrayLike | str | None = None,
        weights: ArrayLike | None = None,
        confidence: float | Sequence[float] | None = None,
    ) -> Any:
        """The prediction set of each row.

        Args:
            X: m new rows.
            by: (m,) their groups, if `conformalize` had groups.
            weights: (m,) their likelihood ratios, if `conformalize` had weights.
            confidence: another confidence than the predictor's, or a list of them. The model runs once.

        Returns:
            `IntervalSets` or `BoxSets` from a regressor, and `LabelSets` from a classifier. For a list of
            confidences, a list of those.

        Example:
            >>> from bqcp import ConformalClassifier
            >>> predictor = ConformalClassifier("precomputed").conformalize([[0.6, 0.4]] * 9, [0] * 8 + [1])
            >>> list(predictor.predict_set([[0.9, 0.1], [0.5, 0.5]]))
            [[0], [0, 1]]
            >>> [sets[0] for sets in predictor.predict_set([[0.6, 0.4]], confidence=[0.8, 0.9])]
            [[0], [0, 1]]
        """
        parts, calibrator, batch = self._prepare(X, by, weights)
        batch = replace(batch, confidences=check_confidences(confidence, parts.guarantee))
        each = calibrator.sets(parts, batch)
        return each if confidence is not None and np.ndim(confidence) else each[0]

    def p_value(
        self,
        X: TableLike,
        y: ArrayLike | None = None,
        *,
        by: ArrayLike | str | None = None,
        weights: ArrayLike | None = None,
    ) -> np.ndarray:
        """How well each target fits its row: the share of calibration rows that fit no better, itself too.

        A true target's p-value is at most a with probability at most a. The set at a confidence of 1 - a
        holds the targets whose p-value is above a.

        Args:
            X: m new rows.
            y: their targets. A classifier may leave this out, to test every class.
            by: (m,) their groups, if `conformalize` had groups.
            weights: (m,) their likelihood ratios, if `conformalize` had weights.

        Returns:
            (m,) p-values; without y, (m, K) in the order of `classes_`.

        Example:
            >>> from bqcp import ConformalRegressor
            >>> predictor = ConformalRegressor("precomputed").conformalize([0] * 9, range(1, 10))
            >>> predictor.p_value([0, 0, 0], [1, -8, 50]).tolist()
            [1.0, 0.3, 0.1]
        """
        parts, calibrator, batch = self._prepare(X, by, weights)
        if not isinstance(calibrator, HasPValues):
            raise ValueError(f"method={calibrator.name!r} gives no p-values; use method='split'")
        if y is None and parts.task == "regression":
            raise TypeError("y is required: a regressor tests one target a row")
        return calibrator.p_values(parts, replace(batch, y=y))

    def stream(self, storage: str | PathLike | None = None) -> Stream:
        """Sets for rows that arrive in time, which adapt as their labels come. This predictor stays as it is.

        Args:
            storage: a SQLite file that keeps the stream. If it holds one already, that goes on.

        Returns:
            A `Stream`, with `predict_set`, `predict_interval`, `update`, `status` and `plot`.

        Example:
            >>> from bqcp import ConformalRegressor
            >>> stream = ConformalRegressor("precomputed").conformalize([0] * 40, [-1, 1] * 20).stream()
            >>> sets = stream.predict_set([10, 20])
            >>> stream.update([10.5, 25], rows=sets.rows)
            >>> stream.status.coverage
            0.5
        """
        return open_stream(replace(self._calibrated_parts(), notes=self._notes), storage)

    def save(self, folder: str | PathLike) -> None:
        """Write what `bqcp.load` reads. A user's model, score object and loss are not saved.

        With a model of your own, the folder holds up to 16 calibration rows, by which `load` recognises it.

        Args:
            folder: where to write. It is made if need be, and an earlier predictor in it is replaced.

        Example:
            >>> from bqcp import ConformalRegressor, load
            >>> ConformalRegressor("precomputed").conformalize([0] * 9, range(1, 10)).save("saved")
            >>> load("saved").threshold_
            9.0
        """
        write_folder(folder, replace(self._unchanged_parts(), notes=self._notes), self.report, self._study)

    def set_params(self, **params: Any) -> Self:
        """As in scikit-learn. The calibration is discarded, and the fit too if the model changes.

        Args:
            params: parameters of the predictor, or of its model as `model__name`.

        Returns:
            This predictor.

        Example:
            >>> from bqcp import ConformalRegressor
            >>> ConformalRegressor("precomputed").set_params(confidence=0.8).confidence
            0.8
        """
        super().set_params(**params)
        for name in params:
            self._discard_after(name.partition("__")[0])
        return self

    @property
    def threshold_(self) -> float | dict:
        """The split threshold on the score: a float, or a dict with one for each group or class."""
        parts = self._calibrated_parts()
        if parts.calibration is None:
            assert parts.calibrator is not None
            raise AttributeError(f"method={parts.calibrator.name!r} has no single threshold")
        return shown_thresholds(parts.score, parts.calibration.thresholds)

    @property
    def model_(self) -> Any:
        """The fitted model; after "cv+", a list with one for each fold."""
        if self._fitted is None:
            raise NotFittedError(f"this {type(self).__name__} is not fitted: call fit or conformalize first")
        return self._fitted.estimator

    @model_.setter
    def model_(self, estimator: Any) -> None:
        self._fitted = replace(self._parts().model, estimator=estimator)
        self._calibrated = self._calibrated and replace(self._calibrated, model=self._fitted)

    @property
    def n_features_in_(self) -> int:
        """The number of columns of X, if the fitted model records it, as scikit-learn's models do."""
        if self._fitted is None:
            raise AttributeError("n_features_in_ is not known yet: call fit or conformalize first")
        return self._fitted.members[0].estimator.n_features_in_

    @property
    def score_(self) -> Score:
        """The score that was calibrated."""
        return self._calibrated_parts().score

    @property
    def calibration_(self) -> Calibration | None:
        """The thresholds and the calibration scores, or None for a method that has no threshold."""
        return self._calibrated_parts().calibration

    def __setattr__(self, name: str, value: Any) -> None:
        # A threshold must not outlive the settings that it was computed for.
        if vars(self).get(name, value) is not value and name in self._get_param_names():
            self._discard_after(name)
        super().__setattr__(name, value)

    def __sklearn_is_fitted__(self) -> bool:
        return self._fitted is not None

    def __sklearn_tags__(self) -> Tags:
        """X goes to the model as it is, so the predictor takes what the model takes."""
        tags = super().__sklearn_tags__()
        if isinstance(self.model, BaseEstimator):
            tags.input_tags = get_tags(self.model).input_tags
        return tags

    def _prepare(self, X: TableLike, by: Any, weights: Any) -> tuple[Parts, Calibrator, Batch]:
        """What every question about new rows starts with: an unchanged model, and checked arguments."""
        parts = self._unchanged_parts()
        batch, calibrator = _check_batch(X, by, weights, parts.task), parts.calibrator
        assert calibrator is not None
        if (by is not None or weights is not None) and calibrator.supports.isdisjoint({"by", "weights"}):
            raise ValueError(f"method={calibrator.name!r} takes neither by nor weights")
        return parts, calibrator, batch

    def _become(self, fitted: FittedModel | None, calibrated: Parts | None = None) -> None:
        """Replace all that was learned. The report and the study describe what was there before."""
        self._fitted, self._calibrated = fitted, calibrated
        self.__dict__.pop("report", None)
        self.__dict__.pop("_study", None)

    def _discard_after(self, parameter: str) -> None:
        self._become(None if parameter == "model" or isinstance(self._fitted, FoldModels) else self._fitted)

    def _task_of(self, y: Any) -> str:
        return self._default_task

    def _guarantee(self) -> Guarantee:
        names = {field.name for field in fields(Guarantee)}
        return Guarantee(**{name: value for name, value in vars(self).items() if name in names})

    def _parts(self, task: str | None = None) -> Parts:
        if self._calibrated is not None:
            return replace(self._calibrated, notes=self._notes)
        return self._uncalibrated(self._fitted.task if self._fitted else task or self._default_task)

    def _uncalibrated(self, task: str) -> Parts:
        """The parts that calibration starts from: the fitted model if there is one, or else the given one."""
        if self._fitted is None or isinstance(self._fitted, FoldModels):
            model = FittedModel(self.model, task)
        else:
            model = replace(self._fitted, task=task)
        return Parts(self.model, model, self._guarantee(), self.conformity_score, notes=self._notes)

    def _calibrated_parts(self) -> Parts:
        if self._calibrated is None:
            raise NotFittedError(
                f"this {type(self).__name__} is not calibrated: call conformalize first, and again after "
                "fit or a change of parameters"
            )
        return self._calibrated

    def _unchanged_parts(self) -> Parts:
        parts = self._calibrated_parts()
        if change := parts.model_change():
            raise ValueError(
                f"the model has changed since it was calibrated ({change}), so the guarantee no longer "
                "holds: call conformalize again, on rows that it has not seen"
            )
        return parts


AnyPredictor = TypeVar("AnyPredictor", bound=ConformalPredictor)


def parts_of(predictor: ConformalPredictor, task: str | None = None) -> Parts:
    """A predictor's parts, calibrated or not. `task` is for one that has not yet seen any targets."""
    return predictor._parts(task)


def with_parts(
    predictor: AnyPredictor,
    parts: Parts,
    report: "Report | None" = None,
    study: "Study | SavedStudy | None" = None,
) -> AnyPredictor:
    """A copy of a predictor, calibrated with parts that were made for its parameters."""
    new = with_notes(predictor, **parts.notes)
    new._become(parts.model, parts)
    new.report, new._study = report, study
    return new


def with_notes(predictor: AnyPredictor, **notes: Any) -> AnyPredictor:
    """A copy of a predictor with further plain values, which are saved with it and outlive a calibration."""
    new = copy.copy(predictor)
    new._notes = {**predictor._notes, **notes}
    return new


def _check_batch(X: TableLike, by: Any, weights: Any, task: str) -> Batch:
    rows = table_length(X)
    weights = None if weights is None else check_weights("weights", weights, rows)
    return Batch(X, by=check_by(by, rows, task), weights=weights)
