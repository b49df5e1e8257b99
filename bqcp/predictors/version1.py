"""Reading a predictor that was saved in format version 1. Nothing here is used for a newer one.

Such a folder holds no probe rows. It recognises a user's model by a few sums over the arrays that the
model has learned, which misses a change behind a library's own handle.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from sklearn.frozen import FrozenEstimator

from bqcp.checks import to_numpy

# The format fixes these: how many arrays are summed, how deep they are looked for, the longest list whose
# items are all visited, and how many numbers of an array are read.
_ARRAYS, _DEPTH, _ITEMS, _NUMBERS = 48, 8, 4, 512
_WEIGHTS = np.cos(np.arange(_NUMBERS))
_TOLERANCE = 1e-6  # the same fit on another machine differs in the last digits


def migrate(state: dict[str, Any]) -> dict[str, Any]:
    """The state of version 1 in the layout of version 2."""
    state = state | {"probe": None, "features": None}
    if state["method"] == "split":
        new_keys = ("scores", "codes", "offsets", "floors", "residuals", "venn_abers")
        state["calibration"] |= dict.fromkeys(new_keys) | {"had_quantiles": state["had_quantiles"]}
        if state["loss"] is not None or "loss" in state["own"]:
            state["method"] = "risk"
    elif state["method"] == "cv+":
        state["calibration"]["residuals"] = None
    return state


def gives_only_margins(model: Any) -> bool:
    has_margins = hasattr(model, "decision_function") and hasattr(model, "classes_")
    return has_margins and not hasattr(model, "predict_proba")


@dataclass(frozen=True)
class AttributeSums:
    """A model's class, and for some of its learned arrays the size and two sums."""

    kind: str
    sums: dict[str, list[float]]

    def difference(self, model: Any) -> str | None:
        """How `model` evidently differs from the one that was summed, if it does."""
        model = _unwrap(model)
        kind = f"list of {len(model)}" if isinstance(model, list | tuple) else type(model).__name__
        if kind != self.kind:
            return f"it is a {kind}, not a {self.kind}"
        # Another version of a library may keep other attributes, so only those on both sides are compared.
        learned = islice(_learned(model, "model", _DEPTH), _ARRAYS)
        shared = {path: _sums(values) for path, values in learned if path in self.sums}
        if self.sums and not shared and hasattr(model, "fit"):
            return "it has not learned what that one had; is it fitted?"
        for path, (new_size, new_total, new_mixed) in shared.items():
            size, total, mixed = self.sums[path]
            if size != new_size or abs(total - new_total) + abs(mixed - new_mixed) > _TOLERANCE * total:
                return f"{path} differs"
        return None


def _unwrap(model: Any) -> Any:
    if isinstance(model, FrozenEstimator):
        return _unwrap(model.estimator)
    return _unwrap(model.best_estimator_) if hasattr(model, "best_estimator_") else model


def _learned(obj: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Arrays and tensors of reals. Whole numbers are left out, since models count their calls in them."""
    if depth == 0 or obj is None or isinstance(obj, str | int | float | type):
        return
    if isinstance(obj, np.ndarray) and obj.dtype.kind != "O":
        if obj.dtype.kind == "f" or "value" in (obj.dtype.names or ()):  # a boosted tree's nodes
            yield path, obj["value"] if obj.dtype.names else obj
    elif hasattr(obj, "is_floating_point"):
        yield path, obj.detach()
    else:
        for name, part in _parts(_unwrap(obj)):
            if isinstance(part, float) and name.endswith("_"):
                yield path + name, np.array(part)
            else:
                yield from _learned(part, path + name, depth - 1)


def _parts(obj: Any) -> list[tuple[str, Any]]:
    library = type(obj).__module__.partition(".")[0]
    if hasattr(obj, "named_parameters"):
        obj = list(obj.parameters())
    if isinstance(obj, list | tuple | np.ndarray):
        count = len(obj) if getattr(obj, "ndim", 1) else 0
        chosen = range(count) if count <= _ITEMS else (0, -1)
        return [(f"[{index}]", obj[index]) for index in reversed(chosen)]
    if library == "bqcp" and type(obj).__name__ == "PyroPosterior":
        return [(f"[{site!r}]", draws[0]) for site, draws in sorted(vars(obj).get("_draws", {}).items())]
    if library == "sklearn" and type(obj).__name__ == "Tree":
        return [(".value", obj.value)]
    return [
        (f".{name}", part)
        for name, part in sorted(getattr(obj, "__dict__", {}).items())
        if library == "sklearn"
        or (name.endswith("_") and not name.startswith("_"))
        or hasattr(type(part), "fit")
        or hasattr(type(part), "named_parameters")
    ]


def _sums(values: Any) -> list[float]:
    flat = values.flat if isinstance(values, np.ndarray) else values.reshape(-1)
    sample = flat[:: len(flat) // _NUMBERS + 1]
    sample = to_numpy(sample if isinstance(sample, np.ndarray) else sample.cpu().double()).astype(float)
    sample[~(np.abs(sample) < 1e300)] = 0
    return [len(flat), float(np.abs(sample).sum()), float(sample @ _WEIGHTS[: len(sample)])]
