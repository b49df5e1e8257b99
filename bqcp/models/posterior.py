"""A user's own Pyro model and its posterior, as a model that predictors and `tune` can use."""

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from typing import Any

import numpy as np
import pyro
import torch
from pyro.infer.autoguide import AutoGuide
from scipy.special import log_softmax, softmax
from torch import Tensor

from bqcp.checks import check_count, name_rows, to_numpy
from bqcp.conformal.blocks import row_blocks
from bqcp.conformal.density import NormalMixture
from bqcp.conformal.outputs import Outputs
from bqcp.limits import check_limit
from bqcp.models.base import check_theta
from bqcp.models.draw_mixture import DrawMixture
from bqcp.models.likelihoods import Likelihoods, LogProb, class_log_prob
from bqcp.models.pyro_runner import Draws, Runner, guide_draws, stack_draws
from bqcp.models.pyro_state import LOCK, copy_parameters, seeded
from bqcp.quadrature.measures import Empirical, Indices, Measure

_GUIDE_DRAWS = 512


class PyroPosterior:
    """The posterior predictive of `model(X, y=None)`.

    Draws and Pyro's parameters are copied now, so later training or `pyro.clear_param_store()` changes
    nothing. X reaches the model as one tensor in the draws' dtype. A Bernoulli or Categorical site makes
    this a classifier over 0 … K−1, and a continuous one a regressor.

    Args:
        model: a Pyro model that treats each row on its own.
        posterior: `mcmc.get_samples()`, or a fitted guide.
        site: the name of the observed site.
        max_draws: the predictive averages at most this many evenly spaced draws. Full conformal Bayes and
            the measure over θ use all of them.
        seed: for the draws of a guide, and of latents that have a value for each row.
    """

    def __init__(
        self, model: Callable, posterior: Any, *, site: str = "obs", max_draws: int = 256, seed: int = 0
    ) -> None:
        if not callable(model):
            raise TypeError(
                f"model must be a Pyro model, called as model(X, y=None); got {type(model).__name__}"
            )
        if not isinstance(site, str):
            raise TypeError(f"site must be the name of the observed site, got {site!r}")
        self._site = site
        self._max_draws = check_count("max_draws", max_draws)
        self._seed = check_count("seed", seed, minimum=0)
        self._model, self._parameters = _own_copy(model), copy_parameters()
        self._runner: Runner | None = None
        self._guide: Callable | None = None
        self._draws: Draws = {}
        self._columns: list = []
        self._count = max(_GUIDE_DRAWS, self._max_draws)
        if hasattr(posterior, "get_samples"):
            posterior = posterior.get_samples()
        self._exact = isinstance(posterior, Mapping)
        if self._exact:
            self._keep(posterior)
        elif isinstance(posterior, AutoGuide) and posterior.prototype_trace is None:
            raise ValueError("this guide has not been fitted: run SVI before building the PyroPosterior")
        elif isinstance(posterior, AutoGuide) and posterior.create_plates is None:
            store = pyro.get_param_store()
            with seeded(self._seed), store.scope(store.get_state()), torch.no_grad():
                self._keep(stack_draws([posterior() for _ in range(self._count)]))
        elif callable(posterior):
            self._guide = _own_copy(posterior)  # it needs an X, so it is sampled at the first one
        else:
            raise TypeError(
                f"posterior must be mcmc.get_samples() or a guide, got {type(posterior).__name__}"
            )

    def __repr__(self) -> str:
        name = getattr(self._model, "__name__", type(self._model).__name__)
        return f"PyroPosterior({name}, {'MCMC draws' if self._exact else 'a guide'}, site={self._site!r})"

    def predict_outputs(self, X: Any) -> Outputs:
        """The posterior predictive of each row: a density, or class probabilities."""
        runner, rows = self._prepare(X)
        # A per-row latent needs many levels even where the draws are few.
        count = self._max_draws if runner.per_row else min(self._count, self._max_draws)
        chosen = (2 * np.arange(count) + 1) * self._count // (2 * count)
        return _outputs(runner, {name: values[chosen] for name, values in self._draws.items()}, count, rows)

    def theta_measure(self) -> Measure:
        """The draws, each flattened in the order in which the model samples. Predict once beforehand."""
        if self._runner is None:
            raise ValueError("θ's layout is found by running the model: call predict_outputs(X) first")
        if self._count == 1:
            return Indices(1)
        flat = [values.reshape(self._count, -1).double() for values in self._draws.values()]
        return Empirical(to_numpy(torch.cat(flat, dim=1)))

    def outputs_at(self, theta: Any, X: Any) -> Outputs:
        """p(y | x, θ) for one θ of `theta_measure()`."""
        runner, rows = self._prepare(X)
        draws = self._draws
        if self._count > 1:
            sizes = [shape.numel() for shape in runner.shapes.values()]
            parts = torch.tensor(check_theta(theta, sum(sizes))).split(sizes)
            draws = {n: p.reshape(v[:1].shape).to(v) for (n, v), p in zip(draws.items(), parts, strict=True)}
        count = self._max_draws if runner.per_row else 1
        return _outputs(runner, {n: v.expand(count, *v.shape[1:]) for n, v in draws.items()}, count, rows)

    def likelihoods(self, X: Any) -> Likelihoods:
        """Each row's likelihood under every draw."""
        runner, rows = self._prepare(X)
        if runner.per_row:
            raise ValueError(
                f"a draw's likelihood needs {next(iter(runner.per_row))!r}, which has a value for each row, "
                "integrated out of the model; or use method='split'"
            )
        count = self._count

        def evaluate(positions: np.ndarray) -> LogProb:
            tables = _join(
                _finite_blocks(runner, self._draws, count, rows[torch.from_numpy(positions.copy())])
            )
            if runner.family is None:
                logits = tables[0].reshape(len(positions), count, -1)
                return class_log_prob(log_softmax(logits, axis=2).transpose(1, 0, 2))
            mixture = DrawMixture(runner.family, tables[0], tables[1:])
            return lambda y: mixture.group_log_prob(y, count)

        return Likelihoods(np.arange(len(rows)), evaluate, exact=self._exact)

    def _keep(self, draws: Mapping) -> None:
        self._draws = {name: _draw_table(name, draws[name]) for name in draws if name != self._site}
        counts = {name: len(values) for name, values in self._draws.items()}
        if len(set(counts.values())) > 1 or (self._exact and not counts):
            raise ValueError(f"the posterior needs the same number of draws of every latent, got {counts}")
        self._count = next(iter(counts.values()), 1)
        self._like = _like(list(self._draws.values()) or list(self._parameters["params"].values())[-1:])

    def _prepare(self, X: Any) -> tuple[Runner, Tensor]:
        table, columns = _as_table(X), list(getattr(X, "columns", ()))
        if columns != self._columns and set(columns) == set(self._columns):
            raise ValueError(f"the model takes X's columns by position, and they came as {self._columns}")
        with LOCK:
            if self._guide is not None:
                row = table[:1].to(_like(list(self._parameters["params"].values())[-1:]))
                self._keep(
                    guide_draws(self._guide, self._site, self._parameters, row, self._count, self._seed)
                )
                self._guide = None
            rows = table.to(self._like)
            bad = to_numpy(~rows.isfinite().reshape(len(rows), -1).all(dim=1))
            if bad.any():
                raise ValueError(f"X is missing or too large for {rows.dtype} in {name_rows(bad)}")
            if self._runner is None:
                runner = Runner(self._model, self._site, self._parameters, self._draws, rows[:1], self._seed)
                draws = {n: self._draws[n].reshape(self._count, *shape) for n, shape in runner.shapes.items()}
                if all((values == values[0]).all() for values in draws.values()):  # a point estimate
                    draws, self._count = {name: values[:1] for name, values in draws.items()}, 1
                self._draws, self._runner, self._row_shape = draws, runner, rows.shape[1:]
        if rows.shape[1:] != self._row_shape:
            raise ValueError(f"X has rows of shape {tuple(rows.shape[1:])}, but had {tuple(self._row_shape)}")
        self._columns = self._columns or columns
        return self._runner, rows


def _outputs(runner: Runner, draws: Draws, count: int, rows: Tensor) -> Outputs:
    blocks = _finite_blocks(runner, draws, count, rows)
    if runner.family is None:
        probabilities = np.concatenate([softmax(t[0].astype(float), axis=2).mean(axis=1) for t in blocks])
        return Outputs(probabilities=probabilities, classes=np.arange(probabilities.shape[1]))
    weights, *parameters = _join([t[0] / t[0].sum((1, 2), float, keepdims=True), *t[1:]] for t in blocks)
    if not runner.family.is_normal:
        mixture = DrawMixture(runner.family, weights, parameters)
        return Outputs(*mixture.centre_and_scale(), density=mixture)
    named = dict(zip(runner.family.names, parameters, strict=True))
    density = NormalMixture.restore(weights, named["loc"], named["scale"])
    parts = [(density[block].mean(), density[block].std()) for block in row_blocks(*weights.shape)]
    prediction, scale = np.concatenate(parts, axis=1)
    return Outputs(prediction, scale, density=density)


def _finite_blocks(runner: Runner, draws: Draws, count: int, rows: Tensor) -> Iterator[list[np.ndarray]]:
    for block, tables in runner.blocks(draws, count, rows):
        # A logit may be -inf, for a class that cannot occur.
        good = [table < np.inf if runner.family is None else np.isfinite(table) for table in tables]
        bad = ~np.all([mask.all(axis=(1, 2)) for mask in good], axis=0)
        if bad.any():
            raise ValueError(
                f"the model's likelihood is not finite in {name_rows(np.pad(bad, (block.start, 0)))}"
            )
        yield tables


def _join(blocks: Iterator[list[np.ndarray]]) -> list[np.ndarray]:
    """(rows, S, C) tables -> (n, S·C) in float64. A table that all rows share is held once."""
    kept = []
    for tables in blocks:
        flat = [table.reshape(len(table), -1) for table in tables]
        kept.append([np.broadcast_to(t[:1].copy(), t.shape) if (t == t[0]).all() else t for t in flat])
    joined = []
    for parts in zip(*kept, strict=True):
        first = parts[0][0]
        if all((part == first).all() for part in parts):
            joined.append(np.broadcast_to(first.astype(float), (sum(map(len, parts)), len(first))))
        else:
            joined.append(np.concatenate(parts, dtype=float))
    return joined


def _own_copy(function: Callable) -> Callable:
    """A module is copied and put in evaluation mode, so that dropout and batch norm leave rows apart."""
    if not isinstance(getattr(function, "__self__", function), torch.nn.Module):
        return function
    function = copy.deepcopy(function)
    module: Any = getattr(function, "__self__", function)
    module.eval()
    return function


def _draw_table(name: str, values: Any) -> Tensor:
    table = values.detach().clone() if isinstance(values, Tensor) else torch.tensor(np.asarray(values))
    if table.ndim == 0 or len(table) == 0:
        raise ValueError(f"the draws of {name!r} must have shape (draws, ...), got {tuple(table.shape)}")
    if not table.isfinite().all():
        raise ValueError(f"the draws of {name!r} are not all finite; the fit may have diverged")
    return table


def _like(tensors: list[Tensor]) -> Tensor:
    """An empty tensor with the device and the widest floating dtype of these."""
    dtypes = [t.dtype for t in tensors if t.is_floating_point()] or [torch.get_default_dtype()]
    return torch.empty(
        0, dtype=reduce(torch.promote_types, dtypes), device=tensors[0].device if tensors else None
    )


def _as_table(X: Any) -> Tensor:
    shape = X.shape if hasattr(X, "shape") else np.shape(X)
    if not shape or not shape[0]:
        raise ValueError(f"X must have at least one row, got shape {tuple(shape)}")
    check_limit("rows", shape[0])
    try:
        return torch.from_numpy(np.array(to_numpy(X), dtype=np.float64, order="C"))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"X reaches a Pyro model as one tensor, so must hold only numbers: {error}"
        ) from None
