"""Bayesian quadrature: the mean of a function under a measure, with an error bar."""

import os
import warnings
from collections.abc import Callable
from concurrent.futures import Executor, Future, as_completed
from contextlib import suppress
from functools import partial
from numbers import Real

from torch import Tensor

from bqcp.checks import check_count, check_executor
from bqcp.limits import check_limit
from bqcp.quadrature.evaluations import attach_on_error, export
from bqcp.quadrature.integrator import IntegralState
from bqcp.quadrature.measures import AnyMeasure, Array
from bqcp.quadrature.result import Integral

_RESULT = "the result of f"


def integrate(
    f: Callable[..., Array] | None,
    measure: AnyMeasure,
    *,
    budget: int = 64,
    seed: int = 0,
    tolerance: float | None = None,
    batch_size: int | None = None,
    nodes: Array | None = None,
    values: Array | None = None,
    noisy: bool = False,
    kernel: str = "auto",
    log: bool = False,
    storage: str | os.PathLike | None = None,
    executor: Executor | None = None,
) -> Integral:
    """Estimate the mean of f(θ) under a measure from few evaluations, by Bayesian quadrature.

    Args:
        f: maps (n, d) points to (n,) values, or to (n, m) for m outputs. It is given float64 NumPy arrays,
            or tensors if the measure was built from tensors. Under `Indices` it is given (n,) integers.
            With None, only `nodes` and `values` are used.
        measure: a `Gaussian`, `GaussianMixture`, `Uniform`, `Empirical` or `Indices`; a frozen SciPy
            distribution; a torch distribution; or a list of independent distributions.
        budget: the most evaluations, those in `nodes` included.
        seed: fixes the nodes, so that a run can be repeated.
        tolerance: stop once the 95% interval of every output is within this distance of its mean. With
            `log`, that is the interval of the log.
        batch_size: the most rows that `f` is given in one call. With `storage` or `executor` it is 1 by
            default, and otherwise a whole round.
        nodes, values: evaluations already made, (n, d) and (n,) or (n, m). Nodes without values are
            evaluated first.
        noisy: whether two calls at one θ may differ. The mean of their expectation is then estimated.
        kernel: "auto" averages over "rbf", "matern52", "matern32" and "matern12". Naming one is quicker.
        log: whether `f` returns the log of a positive integrand, such as a log likelihood. It may be −inf.
            Use it for any integrand that is sharply peaked, since the nodes then seek the peak.
        storage: a SQLite file that keeps each value as it arrives. The same call resumes from it.
        executor: a `concurrent.futures.Executor`, in which the calls of a round run side by side.

    Returns:
        An `Integral`, with `.mean`, `.std`, `.interval(level)`, `.covariance`, `.nodes`, `.values`,
        `.weights` and `.plot()`. With `log`, it also has `.log_mean` and `.log_interval(level)`.

    Raises:
        ValueError: if `f` returns NaN or an infinite value. This error, like any that `f` raises, has the
            evaluations that succeeded as `.nodes` and `.values`. Pass those back to continue.

    Example:
        >>> from bqcp import Uniform
        >>> result = integrate(lambda x: x[:, 0] ** 2, Uniform(0, 1), budget=16)
        >>> round(result.mean, 4)
        0.3333
    """
    budget = check_count("budget", budget)
    check_limit("nodes", budget)
    _check_tolerance(tolerance)
    check_executor(executor)
    if batch_size is None:
        batch_size = budget if storage is None and executor is None else 1
    batch_size = check_count("batch_size", batch_size)
    if not callable(f) and (f is not None or (values is None and storage is None)):
        raise TypeError(
            f"f must be a function, or None if nodes and values are given; got {type(f).__name__}"
        )
    if nodes is None and values is not None:
        raise ValueError("values were given without the nodes that they belong to")
    state = IntegralState(measure, storage, seed, log, noisy, kernel)

    with attach_on_error(lambda: state.refresh().arrays()):
        if nodes is not None:
            state.adopt(nodes, values, skip_known=True)
        while f is not None:
            _evaluate_pending(state, f, batch_size, executor)
            count = state.policy.next_round(budget, tolerance)
            if not count or not len(state.propose(count, state.policy.first_round(budget, tolerance))):
                break
        if not len(state.refresh()):
            raise ValueError("nodes is empty, and there is no f to evaluate")
        if tolerance is not None and (reach := state.policy.half_width()) > tolerance:
            message = f"was not met in {len(state.evaluations)} nodes: the 95% interval is ±{reach:.3g}"
            warnings.warn(f"tolerance {tolerance:g} {message}", stacklevel=2)
        return state.result(stacklevel=2)


def _check_tolerance(tolerance: object) -> None:
    if tolerance is not None and (isinstance(tolerance, bool) or not isinstance(tolerance, Real)):
        raise TypeError(f"tolerance must be a number, got {tolerance!r}")
    if tolerance is not None and not float(tolerance) > 0:
        raise ValueError(f"tolerance must be positive, got {tolerance}")


def _evaluate_pending(
    state: IntegralState, f: Callable[..., Array], rows: int, executor: Executor | None
) -> None:
    """Call `f` on every pending node, `rows` at a time, and store each result as it arrives."""
    seen = state.refresh()
    starts = range(0, len(seen.pending_numbers), rows)
    batches = [(seen.pending_numbers[i : i + rows], seen.pending_thetas[i : i + rows]) for i in starts]
    if executor is None:
        for numbers, thetas in batches:
            state.finish(_RESULT, numbers, thetas, f(export(state.measure, thetas)))
    else:
        _evaluate_in(executor, state, f, batches)
    state.refresh()


def _evaluate_in(
    executor: Executor, state: IntegralState, f: Callable[..., Array], batches: list[tuple[list[int], Tensor]]
) -> None:
    """A failure cancels the calls that have not begun. Those that have are paid for, and so are kept."""
    running: dict[Future, tuple[list[int], Tensor]] = {}

    def keep(batch: tuple[list[int], Tensor], future: Future) -> None:
        with suppress(Exception):  # The first failure is the one that is reported.
            state.finish(_RESULT, *batch, future.result())

    try:
        for batch in batches:
            running[executor.submit(f, export(state.measure, batch[1]))] = batch
        for future in as_completed(running):
            state.finish(_RESULT, *running[future], future.result())
    except BaseException as error:
        for future in [future for future in running if not future.cancel()]:
            if isinstance(error, Exception):
                keep(running[future], future)
            else:  # An interrupt does not wait. The result is stored whenever it comes.
                future.add_done_callback(partial(keep, running[future]))
        raise
