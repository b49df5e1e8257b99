"""The built-in models by name. Each is imported on first use, since most of them load torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bqcp.checks import check_option
from bqcp.models.per_target import PerTargetModel

if TYPE_CHECKING:
    from bqcp.models.base import BuiltinModel

_CLASSES = {"auto": "AutoModel", "bayes": "BayesModel", "gp": "GPModel", "mixture": "MixtureModel"}
NAMES = tuple(_CLASSES)


def _model_class(name: str) -> "type[BuiltinModel]":
    check_option("model", name, NAMES)
    return getattr(import_module(f"bqcp.models.{name}"), _CLASSES[name])


def make_model(name: str, task: str, seed: int = 0) -> "BuiltinModel":
    """The unfitted built-in model of this name."""
    return _model_class(name)(task, seed=seed)


def model_name(model: object) -> str | None:
    """The name of a built-in model object; None for a user's model, a subclass included."""
    for name, class_name in _CLASSES.items():
        if (type(model).__module__, type(model).__name__) == (f"bqcp.models.{name}", class_name):
            return name
    return None


def model_to_state(model: "BuiltinModel | str") -> dict[str, Any] | None:
    """Plain values and arrays for a fitted built-in model, "precomputed" or "logits"; otherwise None."""
    if isinstance(model, str):
        return {"name": model}
    name = model_name(model)
    return None if name is None else {"name": name, "model": model.to_state()}


def model_from_state(state: dict[str, Any]) -> "BuiltinModel | PerTargetModel | str":
    """The model that `model_to_state` described."""
    if state["name"] in ("precomputed", "logits", "draws"):
        return state["name"]
    if "per_target" in state:
        return PerTargetModel(list(map(model_from_state, state["per_target"])))
    return _model_class(state["name"]).from_state(state["model"])
