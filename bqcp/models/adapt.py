"""The kinds of model, and `adapt`, which tells them apart."""

import inspect
from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.utils.validation import has_fit_parameter

from bqcp.checks import check_option
from bqcp.conformal.outputs import Outputs
from bqcp.models.adapter import Adapter, FitSettings
from bqcp.models.builtin import NAMES, make_model, model_name, model_to_state
from bqcp.models.estimators import (
    LabelEncodedClassifier,
    classifier_outputs,
    estimator_task,
    needs_label_encoding,
    predicts_std,
    regressor_outputs,
)
from bqcp.models.parameters import default_arguments, takes_any_keyword
from bqcp.models.per_target import (
    PerTargetModel,
    finite_table,
    read_target_predictions,
    stack_targets,
    takes_several_targets,
)
from bqcp.models.precomputed import (
    precomputed_task,
    read_draws,
    read_logits,
    read_predictions,
    read_probabilities,
)
from bqcp.models.protocols import (
    Expensive,
    HasHeldOutOutputs,
    Params,
    Predictive,
    Solver,
    UserModel,
    implements,
)
from bqcp.tables.containers import TableLike, take_rows

PRECOMPUTED = ("precomputed", "logits", "draws")


def adapt(model: UserModel) -> Adapter:
    """The adapter for whatever was given as `model`. This is cheap, and neither copies nor calls the model.

    A new kind of model is a subclass of `Adapter` and a line here.
    """
    if isinstance(model, str):
        check_option("model", model, PRECOMPUTED + NAMES)
        return PrecomputedAdapter(model) if model in PRECOMPUTED else BuiltinNameAdapter(model)
    if _is_gp(model[0] if isinstance(model, tuple | list) and len(model) == 2 else model):
        return GPyTorchAdapter(model)
    if isinstance(model, tuple | list):
        return QuantilePairAdapter(model)
    if isinstance(model, PerTargetModel):
        return PerTargetAdapter(model)
    if isinstance(model, type):
        return FactoryAdapter(model)
    if implements(model, Predictive):
        return PredictiveAdapter(model)
    if callable(model) and not any(hasattr(model, name) for name in ("fit", "predict", "predict_proba")):
        return (
            NetworkAdapter(model)
            if "torch.nn.modules.module.Module" in _bases(model)
            else FactoryAdapter(model)
        )
    return EstimatorAdapter(model)


def _bases(model: UserModel) -> set[str]:
    """torch's models are known by the names of their bases, so that no other pays for importing torch."""
    return {f"{kind.__module__}.{kind.__name__}" for kind in type(model).__mro__}


def _is_gp(model: UserModel) -> bool:
    bases = _bases(model)
    is_wrapper = hasattr(model, "predict") or implements(model, Predictive)
    return not is_wrapper and not bases.isdisjoint({"botorch.models.model.Model", "gpytorch.models.gp.GP"})


class PrecomputedAdapter(Adapter):
    """The name "precomputed", "logits" or "draws": X holds the outputs of a model that ran elsewhere."""

    is_precomputed = True

    @property
    def name(self) -> str:
        return self.model

    @property
    def task(self) -> str | None:
        return {"logits": "classification", "draws": "regression"}.get(self.model)

    @property
    def default_score(self) -> str | None:
        return "density" if self.model == "draws" else None

    def infer_task(self, X: TableLike) -> str | None:
        return self.task or precomputed_task(X)

    def to_state(self) -> dict[str, Any] | None:
        return model_to_state(self.model)

    def _outputs(self, X: TableLike, task: str | None, score: str | None, confidence: float) -> Outputs:
        if self.model == "draws":
            if task not in (None, "regression"):
                raise ValueError("model='draws' is for regression; for classes, pass the share of each class")
            return read_draws(X, confidence)
        if task != "regression":
            read = read_logits if self.model == "logits" else read_probabilities
            return read(X, multilabel=task == "multilabel")
        if self.model == "logits":
            raise ValueError("model='logits' is for classification; for regression use model='precomputed'")
        return read_predictions(X)

    def _target_outputs(
        self, X: TableLike, targets: np.ndarray, score: str | None, confidence: float
    ) -> Outputs:
        if self.model != "precomputed":
            return super()._target_outputs(X, targets, score, confidence)
        return read_target_predictions(X, targets)


class BuiltinNameAdapter(Adapter):
    """The name of a built-in model, which becomes a `Predictive` model when it is fitted."""

    is_builtin = True
    is_frozen = False

    @property
    def name(self) -> str:
        return self.model

    def _outputs(self, X: TableLike, task: str | None, score: str | None, confidence: float) -> Outputs:
        raise NotFittedError(f"the built-in model {self.model!r} is not fitted: call fit first, or use tune")

    def _fit(self, X: TableLike, y: TableLike, settings: FitSettings) -> UserModel:
        model = make_model(self.model, settings.task, settings.seed)
        if "confidence" in model.get_params():
            model.set_params(confidence=settings.confidence)
        return PredictiveAdapter(model)._fit(X, y, settings)


class PredictiveAdapter(Adapter):
    """A model that gives its own outputs, such as a built-in model or a `PyroPosterior`."""

    def __init__(self, model: Predictive) -> None:
        super().__init__(model)
        self.is_builtin = model_name(model) is not None
        self.uses_clusters = self.is_builtin and has_fit_parameter(model, "clusters")

    @property
    def name(self) -> str:
        return model_name(self.model) or super().name

    @property
    def task(self) -> str | None:
        return getattr(self.model, "task", None)

    @property
    def is_frozen(self) -> bool:
        return isinstance(self.model, FrozenEstimator) or super().is_frozen

    @property
    def solver(self) -> Solver | None:
        return self.model.solver if implements(self.model, Expensive) else None

    def infer_task(self, X: TableLike) -> str | None:
        if self.task is not None or not self.is_frozen:
            return self.task
        ask = self.model.predict_outputs if self.solver is None else self.solver.probe_outputs
        outputs = ask(take_rows(X, slice(2)))
        return "regression" if outputs.probabilities is None else "classification"

    def to_state(self) -> dict[str, Any] | None:
        return model_to_state(self.model)

    def _outputs(self, X: TableLike, task: str | None, score: str | None, confidence: float) -> Outputs:
        return self.model.predict_outputs(X)

    def _fit(self, X: TableLike, y: TableLike, settings: FitSettings) -> UserModel:
        if not self.uses_clusters:
            return super()._fit(X, y, settings)
        model = self._seeded_clone(settings.seed)
        return model.fit(X, y, clusters=settings.clusters, executor=settings.executor)


class GPyTorchAdapter(Adapter):
    """A fitted BoTorch or GPyTorch model, or the pair `(model, likelihood)` if it holds no likelihood."""

    is_frozen = True

    def __init__(self, model: UserModel) -> None:
        super().__init__(model)
        self._gp, self._likelihood = model if isinstance(model, tuple | list) else (model, None)

    @property
    def name(self) -> str:
        return type(self._gp).__name__

    def infer_task(self, X: TableLike) -> str | None:
        outputs = self.outputs(take_rows(X, slice(2)), None)
        return "regression" if outputs.probabilities is None else "classification"

    def _outputs(self, X: TableLike, task: str | None, score: str | None, confidence: float) -> Outputs:
        from bqcp.models.gpytorch_models import gp_outputs  # loads torch, as the model has already

        return gp_outputs(self._gp, self._likelihood, X)


class NetworkAdapter(Adapter):
    """A trained `torch.nn.Module`. Its reader is imported on use, since that loads torch."""

    is_frozen = True

    def _outputs(self, X: TableLike, task: str | None, score: str | None, confidence: float) -> Outputs:
        from bqcp.models.networks import class_outputs, run_network

        if task != "regression":
            return class_outputs(self.model, X, task == "multilabel")
        found = run_network(self.model, X)
        return read_predictions(found if isinstance(found, dict) else {"prediction": found})

    def _target_outputs(
        self, X: TableLike, targets: np.ndarray, score: str | None, confidence: float
    ) -> Outputs:
        from bqcp.models.networks import run_network

        found = run_network(self.model, X)
        fields: dict = found if isinstance(found, dict) else {"prediction": found}
        fields = {name: finite_table(table, name, width=len(targets)) for name, table in fields.items()}
        return Outputs(**fields)


class EstimatorAdapter(Adapter):
    """An object with scikit-learn's methods, as LightGBM's, XGBoost's and CatBoost's models also have."""

    @property
    def name(self) -> str:
        is_wrapped = isinstance(self.model, LabelEncodedClassifier)
        return type(self.model.estimator).__name__ if is_wrapped else super().name

    @property
    def task(self) -> str | None:
        return estimator_task(self.model)

    @property
    def is_frozen(self) -> bool:
        predicts = any(hasattr(self.model, name) for name in ("predict", "predict_proba"))
        return isinstance(self.model, FrozenEstimator) or (predicts and super().is_frozen)

    @property
    def fits_targets_together(self) -> bool:
        return takes_several_targets(self.model)

    def expected_score(self, task: str) -> str:
        if self.default_score is None and task == "regression" and predicts_std(self.model):
            return "normalized"
        return super().expected_score(task)

    def _outputs(self, X: TableLike, task: str | None, score: str | None, confidence: float) -> Outputs:
        if (task or self.task) != "regression":
            return classifier_outputs(self.model, X, task == "multilabel")
        if self.task == "classification":
            raise TypeError(f"{self.name} is a classifier, but the task is regression")
        return regressor_outputs(self.model, X, score)

    def _target_outputs(
        self, X: TableLike, targets: np.ndarray, score: str | None, confidence: float
    ) -> Outputs:
        return regressor_outputs(self.model, X, score, partial(finite_table, width=len(targets)))

    def _fit(self, X: TableLike, y: TableLike, settings: FitSettings) -> UserModel:
        if not hasattr(self.model, "fit"):
            raise _not_a_model(self.model)
        if settings.task == "classification" and needs_label_encoding(self.model, y):
            return LabelEncodedClassifier(self._seeded_clone(settings.seed)).fit(X, y, **settings.fit_params)
        return super()._fit(X, y, settings)


class QuantilePairAdapter(Adapter):
    """Two regressors `(lower, upper)`, which predict a low and a high quantile."""

    task = "regression"

    def __init__(self, model: tuple | list) -> None:
        if len(model) != 2:
            raise ValueError(f"quantile models come as a pair (lower, upper), got {len(model)} models")
        super().__init__(model)
        self._members = [adapt(member) for member in model]

    @property
    def name(self) -> str:
        return " and ".join(member.name for member in self._members)

    @property
    def is_frozen(self) -> bool:
        return all(member.is_frozen for member in self._members)

    def expected_score(self, task: str) -> str:
        return "quantile"

    def get_params(self) -> Params:
        """A plain name sets both models, and one that starts with `lower__` or `upper__` sets that one."""
        lower, upper = (member.get_params() for member in self._members)
        shared = {name: value for name, value in lower.items() if name in upper}
        return (
            shared
            | {f"lower__{name}": value for name, value in lower.items()}
            | {f"upper__{name}": value for name, value in upper.items()}
        )

    def with_params(self, params: Params) -> UserModel:
        shared = {key: value for key, value in params.items() if not key.startswith(("lower__", "upper__"))}

        def own(prefix: str) -> Params:
            return {
                key.removeprefix(prefix): value for key, value in params.items() if key.startswith(prefix)
            }

        lower, upper = self._members
        return lower.with_params(shared | own("lower__")), upper.with_params(shared | own("upper__"))

    def _outputs(self, X: TableLike, task: str | None, score: str | None, confidence: float) -> Outputs:
        lower, upper = (each.outputs(X, self.task, score="absolute").prediction for each in self._members)
        return Outputs(lower=lower, upper=upper)

    def _target_outputs(
        self, X: TableLike, targets: np.ndarray, score: str | None, confidence: float
    ) -> Outputs:
        lower, upper = (
            each.outputs(X, self.task, score="absolute", targets=targets) for each in self._members
        )
        return Outputs(lower=lower.prediction, upper=upper.prediction)

    def _fit(self, X: TableLike, y: TableLike, settings: FitSettings) -> UserModel:
        return tuple(
            member.fit(X, y, settings.task, seed=settings.seed, fit_params=settings.fit_params)
            for member in self._members
        )


class PerTargetAdapter(Adapter):
    """The fitted clones, one for each of several real targets, of a model that takes one."""

    task = "regression"

    def __init__(self, model: PerTargetModel) -> None:
        super().__init__(model)
        self._members = [adapt(member) for member in model.models]
        self.is_builtin, self.uses_clusters = self._members[0].is_builtin, self._members[0].uses_clusters

    @property
    def name(self) -> str:
        return self._members[0].name

    @property
    def with_held_out(self) -> HasHeldOutOutputs | None:
        return None if self._members[0].with_held_out is None else self.model

    def to_state(self) -> dict[str, Any] | None:
        states = [member.to_state() for member in self._members]
        return {"name": self.name, "per_target": states} if self.is_builtin else None

    def _outputs(self, X: TableLike, task: str | None, score: str | None, confidence: float) -> Outputs:
        raise ValueError(f"the model predicts {len(self._members)} targets, but y has one")

    def _target_outputs(
        self, X: TableLike, targets: np.ndarray, score: str | None, confidence: float
    ) -> Outputs:
        if len(targets) != len(self._members):
            raise ValueError(f"the model predicts {len(self._members)} targets, but y has {len(targets)}")
        return stack_targets(
            [each.outputs(X, self.task, confidence=confidence, score=score) for each in self._members]
        )


class FactoryAdapter(Adapter):
    """A function or class that builds a model from keyword arguments. Only `tune` takes one."""

    is_factory = True
    is_frozen = False

    def infer_task(self, X: TableLike) -> str | None:
        return adapt(self.with_params({})).task

    def expected_score(self, task: str) -> str:
        return adapt(self.with_params({})).expected_score(task)

    def get_params(self) -> Params:
        # A `partial` may also bind names that its function takes through **kwargs.
        return default_arguments(self.model) | getattr(self.model, "keywords", {})

    def check_params(self, names: Collection[str]) -> None:
        if not takes_any_keyword(self.model):
            super().check_params(names)

    def with_params(self, params: Params) -> UserModel:
        try:
            inspect.signature(self.model).bind()
        except TypeError as error:
            raise TypeError(
                f"a function given as the model needs a default for each parameter ({error})"
            ) from None
        return self.model(**params)

    def _outputs(self, X: TableLike, task: str | None, score: str | None, confidence: float) -> Outputs:
        raise _not_a_model(self.model)

    def _fit(self, X: TableLike, y: TableLike, settings: FitSettings) -> UserModel:
        raise _not_a_model(self.model)


def _not_a_model(model: object) -> TypeError:
    return TypeError(
        f"model must be an estimator or one of {PRECOMPUTED + NAMES}, got {model!r}; for a model that "
        "runs elsewhere, pass its outputs as X, with model='precomputed'"
    )
