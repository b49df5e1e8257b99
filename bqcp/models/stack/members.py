"""Which model families are fitted to a table, and how the fitted parts are stored."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import fields
from typing import Any

import numpy as np

from bqcp.models.stack.boosting import Boosting, fit_boosting
from bqcp.models.stack.forest import Forest, fit_forest
from bqcp.models.stack.kernel import KernelRidge, fit_kernel
from bqcp.models.stack.linear import Linear, fit_linear
from bqcp.models.stack.network import Networks, fit_networks
from bqcp.models.stack.process import Process, fit_process
from bqcp.models.stack.rows import Rows

KINDS = {
    "forest": Forest,
    "kernel": KernelRidge,
    "linear": Linear,
    "boosting": Boosting,
    "networks": Networks,
    "gp": Process,
}


def fit_members(rows: Rows, executor: Executor | None = None) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The fitted members and their held-out outputs, by name. The choice depends on the table's shape.

    With an executor each member is one job, and the result is the same.
    """
    n, width = rows.X.shape
    features = max(0.3 * (width < 100), width**-0.5) if rows.classes else 0.7
    submit: Callable = _run_now if executor is None else executor.submit
    jobs: dict[str, Future] = {}
    try:
        jobs["forest"] = submit(fit_forest, rows, trees=240 if n < 10_000 else 96, features=features)
        if n >= 2_000:
            jobs["networks"] = submit(fit_networks, rows)
        jobs["boosting"] = submit(fit_boosting, rows)
        jobs["linear"] = submit(fit_linear, rows)
        importance = jobs["forest"].result()[2]
        jobs["kernel"] = submit(_by_cluster, fit_kernel, rows, importance)
        if not rows.classes and 10 <= n <= 10_000:
            jobs["gp"] = submit(_by_cluster, fit_process, rows, importance)
        fits = {name: fit for name in KINDS if name in jobs and (fit := jobs[name].result())}
    finally:
        for job in jobs.values():
            job.cancel()
    return {name: fit[0] for name, fit in fits.items()}, {name: fit[1] for name, fit in fits.items()}


def _run_now(function: Callable, /, *args: Any, **kwargs: Any) -> Future:
    done: Future = Future()
    done.set_result(function(*args, **kwargs))
    return done


def _by_cluster(fit: Callable, rows: Rows, importance: np.ndarray) -> tuple[Any, np.ndarray]:
    """Leaving one row out hides nothing if its cluster stays in, so clustered rows get real folds."""
    member, held_out = fit(rows, importance)
    if rows.clusters is not None:
        for fitting, held in rows.splits(4):
            held_out[held] = fit(rows.take(fitting), importance)[0].predict(rows.X[held])
    return member, held_out


def to_state(part: Any) -> Any:
    """The fields of a dataclass, and of those inside it, as plain values and arrays."""
    if hasattr(part, "__dataclass_fields__"):
        return {field.name: to_state(getattr(part, field.name)) for field in fields(part)}
    return {name: to_state(value) for name, value in part.items()} if isinstance(part, dict) else part


def members_from_state(state: dict) -> dict[str, Any]:
    return {name: KINDS[name](**member) for name, member in state.items()}
