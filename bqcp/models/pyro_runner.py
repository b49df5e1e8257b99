"""Run a user's Pyro model under many posterior draws, a block of rows at a time."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bqcp.models.families import Family, Refusal, take_apart
from bqcp.models.pyro_handlers import Fixed, NeedsRows, ToSite, prior_quantile, site_shape
from bqcp.models.pyro_state import isolated

_CELLS = 2**17  # draws × rows in one mapped pass; a hidden layer multiplies this by its width
_LOOP_ROWS = 8_192

Draws = dict[str, Tensor]


class Runner:
    """What one trial pass shows of a model, and the passes that rest on it.

    Attributes:
        shapes: the shape of each latent that all rows share, in the model's order.
        per_row: for each latent with a value a row, its shape for one row.
        family: the likelihood's family; None for classes.
    """

    def __init__(
        self, model: Callable, site: str, parameters: dict, draws: Draws, row: Tensor, seed: int
    ) -> None:
        self.model, self.site, self.parameters, self.seed = model, site, parameters, seed
        self.fixed_rows: int | None = None
        self.mappable = True
        # A count that no draw has as a dimension, so that no shape can match by chance.
        sizes = {size for values in draws.values() for size in values.shape[1:]}
        count = next(count for count in itertools.count(3) if count not in sizes)
        with isolated(parameters, seed):
            _on_copies(lambda X: self._try(draws, X), row, count, "model")

    def blocks(self, draws: Draws, count: int, X: Tensor) -> Iterator[tuple[slice, list[np.ndarray]]]:
        """For each block of rows, the likelihood's tables as `take_apart` orders them, each (rows, S, C)."""
        inputs = draws | self._levels(count, X) | {"": torch.arange(count)}  # a model may have no latents
        start = 0
        while start < len(X):
            size = self.fixed_rows or (max(_CELLS // count, 1) if self.mappable else _LOOP_ROWS)
            block = X[start : start + size]
            padded = torch.cat([block, block[[-1] * (size - len(block))]]) if self.fixed_rows else block
            try:
                with isolated(self.parameters, self.seed):
                    tables = self._all_draws(inputs, padded)
            except NeedsRows as needs:
                if self.fixed_rows:
                    raise Refusal("the model subsamples a plate other than that of its rows") from None
                self.fixed_rows = needs.count
                continue
            tables = [table[:, : len(block)].transpose(0, 1).cpu() for table in tables]
            yield slice(start, start + len(block)), [table.numpy() for table in tables]
            start += len(block)

    def _all_draws(self, inputs: Draws, X: Tensor) -> list[Tensor]:
        if self.mappable:
            try:
                return torch.vmap(lambda draw: self._one_draw(draw, X))(inputs)
            except NeedsRows:
                raise
            except Exception:  # if the fault is the model's own, the loop raises it again
                pass
        draws = ({name: values[s] for name, values in inputs.items()} for s in inputs[""])
        tables = [torch.stack(parts) for parts in zip(*(self._one_draw(d, X) for d in draws), strict=True)]
        self.mappable = False
        return tables

    def _one_draw(self, draw: Draws, X: Tensor) -> list[Tensor]:
        def choose(msg: Any) -> Tensor:
            name = msg["name"]
            if name not in draw:
                raise Refusal(f"the model samples {name!r} under some draws only, which is not supported")
            return prior_quantile(msg, draw[name]) if name in self.per_row else draw[name]

        family, tables = take_apart(ToSite(self.site, choose).reach(self.model, X)["fn"], len(X))
        if family != self.family:
            raise Refusal("the observed site must have the same kind of distribution under every draw")
        return tables

    def _levels(self, count: int, like: Tensor) -> Draws:
        """Stratified quantile levels for the per-row latents: one set a draw, shared by all rows."""
        rng, strata = np.random.default_rng(self.seed), (np.arange(count) + 0.5) / count
        levels = {}
        for name, shape in self.per_row.items():
            table = rng.permuted(np.tile(strata[:, None], shape.numel()), axis=0)
            levels[name] = torch.from_numpy(table).reshape(count, *shape).to(like)
        return levels

    def _try(self, draws: Draws, X: Tensor) -> None:
        def fits(msg: Any) -> bool:
            return msg["name"] in draws and _long(draws[msg["name"]].shape[1:]) == _long(site_shape(msg))

        def choose(msg: Any) -> Tensor:
            return draws[msg["name"]][0].reshape(site_shape(msg)) if fits(msg) else msg["fn"].sample()

        handler = ToSite(self.site, choose)
        observed = handler.reach(self.model, X)
        self.family: Family | None = take_apart(observed["fn"], len(X))[0]
        plates = {frame.name for frame in observed["cond_indep_stack"] if frame.size > 1}
        self.shapes: dict[str, torch.Size] = {}
        self.per_row: dict[str, torch.Size] = {}
        for name, msg in handler.sites.items():
            over_rows = [frame.dim for frame in msg["cond_indep_stack"] if frame.name in plates]
            if over_rows:
                shape = list(site_shape(msg))
                shape[len(msg["fn"].batch_shape) + over_rows[0]] = 1
                self.per_row[name] = torch.Size(shape)
            elif fits(msg):
                self.shapes[name] = site_shape(msg)
            elif name in draws:
                raise Refusal(
                    f"the draws of {name!r} have shape {tuple(draws[name].shape)}, but the model needs "
                    f"{('draws', *site_shape(msg))} for X of shape {tuple(X.shape)}. Check X's columns, "
                    "do not group draws by chain, and put a per-row latent in the observed site's plate"
                )
            else:
                raise Refusal(f"the posterior has no draws of {name!r}; it has {str(list(draws)[:10])[1:-1]}")


def guide_draws(guide: Callable, site: str, parameters: dict, row: Tensor, count: int, seed: int) -> Draws:
    """Draws from a guide that takes the model's arguments."""

    def run(X: Tensor) -> Draws:
        handler = Fixed(site)
        handler.call(guide, X)
        return {name: msg["value"] for name, msg in handler.sites.items()}

    with isolated(parameters, seed):
        return _on_copies(lambda X: stack_draws([run(X) for _ in range(count)]), row, 2, "guide")


def stack_draws(draws: list[Draws]) -> Draws:
    return {name: torch.stack([draw[name] for draw in draws]).detach() for name in draws[0]}


def _on_copies(run: Callable[[Tensor], Any], row: Tensor, count: int, what: str) -> Any:
    """Runs on `count` copies of a row, or on as many as a subsampling plate asks for."""
    for _ in range(2):
        X = row[[0] * count]
        try:
            return run(X)
        except NeedsRows as needs:
            count = needs.count
        except Refusal:
            raise
        except Exception as error:
            raise ValueError(
                f"the {what} cannot be used on X of shape {tuple(X.shape)} and dtype {X.dtype}. It must "
                f"accept y=None and take its number of rows from X. {type(error).__name__}: {error}"
            ) from error
    raise Refusal(f"the {what} subsamples a plate other than that of its rows")


def _long(shape: torch.Size) -> list[int]:
    return [size for size in shape if size != 1]
