"""The one interface through which the rest of bqcp uses a model, whatever its kind."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Collection
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bqcp.conformal.box_score import check_box_score
from bqcp.conformal.outputs import Outputs
from bqcp.conformal.targets import target_names, target_table
from bqcp.models.parameters import (
    check_param_names,
    clone_model,
    for_one_target,
    get_params,
    seed_model,
    takes_any_keyword,
)
from bqcp.models.per_target import PerTargetModel
from bqcp.models.precomputed import complete_outputs
from bqcp.models.protocols import (
    Bayesian,
    HasHeldOutOutputs,
    HasLikelihoods,
    Params,
    Solver,
    Trainable,
    UserModel,
    implements,
)
from bqcp.tables.containers import TableLike, count_rows, dataset_of, is_dataset, take_rows


@dataclass(frozen=True)
class FitSettings:
    """What a fit may use besides X and y. Each kind of model takes what applies to it."""

    task: str
    seed: int
    confidence: float
    clusters: np.ndarray | None
    executor: Executor | None
    fit_params: Params  # keyword arguments for the `fit` of a user's model


class Adapter(ABC):
    """A view of a model that holds no state of its own. Make one with `adapt`.

    A kind of model implements `_outputs`, and overrides whichever defaults do not suit it.

    Attributes:
        model: the object that was adapted.
    """

    is_precomputed = False  # X holds the outputs, so there is no model to call.
    is_builtin = False
    is_factory = False  # The object builds models from parameters, and is not a model itself.
    uses_clusters = False  # Its fit holds out whole clusters, so its held-out outputs respect them.

    def __init__(self, model: UserModel) -> None:
        self.model = model

    @property
    def name(self) -> str:
        """What messages and reports call the model."""
        return type(self.model).__name__

    @property
    def task(self) -> str | None:
        """The task that the model declares, if any."""
        return None

    def infer_task(self, X: TableLike) -> str | None:
        """The task that the model declares, or else that its outputs show without a fit."""
        return self.task

    @property
    def is_frozen(self) -> bool:
        """Whether fitting leaves the model as it is."""
        return not implements(self.model, Trainable)

    @property
    def fits_targets_together(self) -> bool:
        """Whether one fit takes several real targets. If not, a clone is fitted for each."""
        return False

    @property
    def classes(self) -> np.ndarray | None:
        """The labels of a fitted classifier, if it lists them."""
        return np.asarray(self.model.classes_) if hasattr(self.model, "classes_") else None

    @property
    def default_score(self) -> str | None:
        """The conformity score that the model asks for; None if its outputs decide."""
        return getattr(self.model, "default_score", None)

    def expected_score(self, task: str) -> str:
        """The score that "auto" will stand for, as far as that can be told before a fit."""
        return self.default_score or ("absolute" if task == "regression" else "lac")

    @property
    def bayesian(self) -> Bayesian | None:
        """The model, if it has a posterior over θ."""
        return self.model if implements(self.model, Bayesian) else None

    @property
    def with_likelihoods(self) -> HasLikelihoods | None:
        """The model, if it has a likelihood for each posterior draw."""
        return self.model if implements(self.model, HasLikelihoods) else None

    @property
    def with_held_out(self) -> HasHeldOutOutputs | None:
        """The model, if its fit yields held-out outputs."""
        return self.model if implements(self.model, HasHeldOutOutputs) else None

    @property
    def solver(self) -> Solver | None:
        """What makes the model's calls, if it is an expensive one."""
        return None

    @property
    def draws_per_row(self) -> int | None:
        """The posterior draws under which the model runs each row, if it says so."""
        return getattr(self.model, "draws_per_row", None)

    def to_state(self) -> dict[str, Any] | None:
        """Plain data for `model_from_state`; None for a user's model, which is code and is not saved."""
        return None

    def get_params(self) -> Params:
        """The parameters that a search may set, with their present values."""
        return get_params(self.model)

    def check_params(self, names: Collection[str]) -> None:
        """Refuse a key of a search space that is not among the parameters."""
        is_open = hasattr(self.model, "get_params") and takes_any_keyword(type(self.model))
        check_param_names(names, self.get_params(), "the model", is_open)

    def with_params(self, params: Params) -> UserModel:
        """An unfitted model with these parameters, or the model itself if there are none."""
        if not params:
            return self.model
        model = clone_model(self.model)
        model.set_params(**copy.deepcopy(params))
        return model

    def fit(
        self,
        X: TableLike,
        y: TableLike,
        task: str,
        *,
        seed: int,
        confidence: float = 0.9,
        clusters: np.ndarray | None = None,
        executor: Executor | None = None,
        fit_params: Params | None = None,
    ) -> UserModel:
        """A fitted clone, in which every unset seed was set. A frozen model is returned as it is."""
        if self.is_frozen:
            return self.model
        settings = FitSettings(task, seed, confidence, clusters, executor, fit_params or {})
        if (names := target_names(y, task)) is None:
            return self._fit(X, y, settings)
        table = target_table(y, names)
        if self.fits_targets_together:
            return self._fit(X, table, settings)
        each = [
            replace(settings, fit_params=for_one_target(settings.fit_params, j)) for j in range(len(names))
        ]
        return PerTargetModel([self._fit(X, column, own) for column, own in zip(table.T, each, strict=True)])

    def outputs(
        self,
        X: TableLike,
        task: str | None,
        *,
        confidence: float = 0.9,
        score: str | None = None,
        targets: np.ndarray | None = None,
    ) -> Outputs:
        """What the fitted model says about the rows, in one pass, with all that the named score reads.

        Given the (k,) names of several real `targets`, each of the outputs is (n, k).
        """
        if is_dataset(X) and dataset_of(X) is not X:  # A loader may shuffle, or drop its last batch.
            X = take_rows(X, slice(None))
        if targets is None:
            outputs = self._outputs(X, task, score, confidence)
        else:
            check_box_score(None if score == self.default_score else score)
            outputs = replace(self._target_outputs(X, targets, score, confidence), classes=targets)
        return self.check_outputs(outputs, X, task, confidence, score)

    def check_outputs(
        self, outputs: Outputs, X: TableLike, task: str | None, confidence: float, score: str | None
    ) -> Outputs:
        """The model's own outputs for X, checked against the task and completed for the score."""
        if task is not None and (outputs.probabilities is None) != (task == "regression"):
            raise TypeError(f"the model's outputs are not those of a {task} model")
        if not (self.is_precomputed or isinstance(X, dict)) and len(outputs) != count_rows(X):
            raise ValueError(f"the model gave {len(outputs)} outputs for {count_rows(X)} rows")
        return complete_outputs(outputs, confidence=confidence, score=score)

    @abstractmethod
    def _outputs(self, X: TableLike, task: str | None, score: str | None, confidence: float) -> Outputs:
        """The model's own outputs, which `outputs` then checks and completes."""

    def _target_outputs(
        self, X: TableLike, targets: np.ndarray, score: str | None, confidence: float
    ) -> Outputs:
        """As `_outputs`, for several real targets."""
        if self.is_builtin:
            self._outputs(X, "regression", score, confidence)  # which says so if the model is not fitted
        raise ValueError(f"the model {self.name!r} predicts one target, but y has {len(targets)} columns")

    def _fit(self, X: TableLike, y: TableLike, settings: FitSettings) -> UserModel:
        model = self._seeded_clone(settings.seed)
        model.fit(X, y, **settings.fit_params)
        return model

    def _seeded_clone(self, seed: int) -> UserModel:
        model = clone_model(self.model)
        seed_model(model, seed)
        return model
