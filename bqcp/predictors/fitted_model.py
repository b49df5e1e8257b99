"""A model as a predictor holds it: with its task, its classes, and what it was fitted on."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from sklearn.exceptions import NotFittedError

from bqcp.conformal.outputs import Outputs
from bqcp.models.adapt import adapt
from bqcp.models.per_target import name_targets
from bqcp.models.precomputed import complete_outputs, read_logits, with_classes
from bqcp.models.protocols import UserModel
from bqcp.predictors.features import Features
from bqcp.tables.containers import TableLike, as_frame

if TYPE_CHECKING:
    from bqcp.models.learned_scale import LearnedScale


@dataclass(frozen=True, eq=False)
class FittedModel:
    """One model, whose outputs always have the classes in the same order."""

    estimator: UserModel  # the user's object, a built-in model, "precomputed" or "logits"
    task: str
    classes: np.ndarray | None = None  # or the names of several real targets
    fitted_on: str | None = None  # the hash of the rows that `fit` or `tune` had
    features: Features | None = None  # the named columns that a user's model is given
    scale: "LearnedScale | None" = None  # from `tune`, for a model that gives only a prediction
    draws: int | None = None  # how many each calibration row had, for the model "draws"
    # Format version 1 calibrated any margins as logits, also those for the three pairs of three classes.
    takes_any_margins: bool = False

    @property
    def members(self) -> list["FittedModel"]:
        return [self]

    @property
    def targets(self) -> list:
        """The names of several real targets; empty for any other task."""
        return self.classes.tolist() if self.task == "regression" and self.classes is not None else []

    @property
    def is_users(self) -> bool:
        """Whether this is the user's own code, which can change and cannot be saved."""
        adapter = adapt(self.members[0].estimator)
        return not (adapter.is_precomputed or adapter.is_builtin)

    def outputs(self, X: TableLike, confidence: float, want: str | None) -> Outputs:
        """What the model says about the rows. `want` names the score that will read it."""
        outputs = self._ask(X, confidence, want)
        if self.draws is not None and (draws := as_frame(X).shape[1]) != self.draws:
            raise ValueError(
                f"X has {draws:,} draws a row, but the calibration rows had {self.draws:,}; the guarantee "
                "needs as many, one in each column"
            )
        if self.classes is None or self.task == "regression":
            return outputs
        is_positional = isinstance(self.estimator, str) or outputs.multilabel
        if is_positional and len(outputs.labels) != len(self.classes):
            raise ValueError(f"expected {len(self.classes)} class columns, got {len(outputs.labels)}")
        return with_classes(outputs, self.classes)

    def on_calibration_rows(
        self, X: TableLike, y: Any, confidence: float, want: str | None
    ) -> tuple[Self, Outputs]:
        """This model with its classes settled by calibration rows, and its outputs for those rows."""
        # A model that was fitted elsewhere may have been fitted anew, on other columns.
        model = self if self.fitted_on is not None else replace(self, features=None)
        model = replace(model, draws=None, takes_any_margins=False)
        if self.task == "regression":
            model = replace(model, classes=self._targets_of(X, y))
        outputs = model._ask(X, confidence, want)
        if outputs.probabilities is not None:
            outputs = self._name_classes(outputs, y)
        return replace(model, classes=outputs.classes), outputs

    def remembering(self, X: TableLike) -> Self:
        """This model, which from now on is given its columns as X has them, unless it knows some already."""
        if isinstance(self.estimator, str) and self.estimator == "draws":
            return replace(self, draws=as_frame(X).shape[1])
        if self.features is not None or not self.is_users:
            return self
        return replace(self, features=Features.of(X))

    def arrange(self, X: TableLike) -> TableLike:
        return X if self.features is None else self.features.arrange(X)

    def _ask(self, X: TableLike, confidence: float, want: str | None) -> Outputs:
        try:
            with nullcontext(X) if self.features is None else self.features.matched(X) as rows:
                targets = self.classes if self.task == "regression" else None
                model = adapt(self.estimator)
                if self.takes_any_margins:
                    return read_logits(model.model.decision_function(rows), classes=model.model.classes_)
                if self.scale is not None:
                    outputs = self.scale.add_to(model.outputs(rows, self.task, score="absolute"), rows)
                    return complete_outputs(outputs, confidence=confidence, score=want)
                return model.outputs(rows, self.task, confidence=confidence, score=want, targets=targets)
        except NotFittedError as error:
            raise NotFittedError(
                "the model is not fitted: call fit on other rows first, pass a fitted model (in a "
                "FrozenEstimator if the predictor is cloned), or conformalize with method='cv+'"
            ) from error

    def _targets_of(self, X: TableLike, y: Any) -> np.ndarray | None:
        """The names of several real targets. Those that are known keep their order, which is the model's."""
        names = name_targets(y, X if isinstance(self.estimator, str) else None)
        is_known = self.fitted_on is not None or (names is not None and set(names) == set(self.targets))
        return self.classes if is_known else names

    def _name_classes(self, outputs: Outputs, y: Any) -> Outputs:
        """Keep the classes of an earlier fit, and name unnamed labels after the columns of a multilabel y."""
        earlier = () if self.classes is None or isinstance(self.estimator, str) else self.classes
        if len(earlier) and (outputs.multilabel or set(outputs.labels) <= set(earlier)):
            return with_classes(outputs, earlier)
        if outputs.multilabel and outputs.labels.tolist() == list(range(len(getattr(y, "columns", ())))):
            return replace(outputs, classes=np.asarray(y.columns))
        return replace(outputs, classes=outputs.labels)


@dataclass(frozen=True, eq=False)
class FoldModels(FittedModel):
    """The models of CV+, whose `estimator` is a list with one for each fold. Together they give the mean."""

    @property
    def members(self) -> list[FittedModel]:
        return [
            FittedModel(
                estimator,
                self.task,
                self.classes,
                features=self.features,
                takes_any_margins=self.takes_any_margins,
            )
            for estimator in self.estimator
        ]

    def outputs(self, X: TableLike, confidence: float, want: str | None) -> Outputs:
        field = "prediction" if self.task == "regression" else "probabilities"
        total: Any = sum(getattr(member.outputs(X, confidence, want), field) for member in self.members)
        return replace(Outputs(classes=self.classes), **{field: total / len(self.estimator)})
