"""A few sums over what a user's model has learned, to notice when it is no longer the calibrated one.

This needs no rows and no call to the model. It sees scikit-learn's own estimators, attributes that end in
an underscore, torch parameters and posterior draws; a change behind a library's own handle goes unnoticed.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
from sklearn.frozen import FrozenEstimator

from bqcp.checks import to_numpy

_ARRAYS, _DEPTH, _ITEMS, _NUMBERS = 48, 8, 4, 512
_WEIGHTS = np.cos(np.arange(_NUMBERS))
_TOLERANCE = 1e-6  # the same fit on another machine differs in the last digits


def sketch(model: Any) -> dict[str, Any]:
    """The model's class, and for some of its learned arrays the size and two sums."""
    model = _unwrap(model)
    sums = {path: _sums(values) for path, values in islice(_learned(model, "model", _DEPTH), _ARRAYS)}
    kind = f"list of {len(model)}" if isinstance(model, list | tuple) else type(model).__name__
    return {"class": kind, "sums": sums}


def difference(calibrated: dict[str, Any], model: Any) -> str | None:
    """How `model` evidently differs from the one that was sketched, if it does."""
    now = sketch(model)
    if now["class"] != calibrated["class"]:
        return f"it is a {now['class']}, not a {calibrated['class']}"
    # Another version of a library may keep other attributes, so only those on both sides are compared.
    shared = [path for path in calibrated["sums"] if path in now["sums"]]
    if calibrated["sums"] and not shared and hasattr(model, "fit"):
        return "it has not learned what that one had; is it fitted?"
    for path in shared:
        size, total, mixed = calibrated["sums"][path]
        new_size, new_total, new_mixed = now["sums"][path]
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
        return [(f"[{site!r}]", draws[0]) for site, draws in sorted(obj._draws.items())]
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
