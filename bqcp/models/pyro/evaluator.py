"""Run a user's Pyro model under many posterior draws, a block of rows at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from pyro.poutine.runtime import Message
from torch import Tensor

from bqcp.checks import to_numpy
from bqcp.models.families import Family, UnsupportedModel, decompose
from bqcp.models.predictive import Tables, finite_rows
from bqcp.models.pyro import passes
from bqcp.models.pyro.passes import PROBE_ROWS, Draws, NeedsRowCount, PredictionHandler
from bqcp.models.pyro.rows import ModelRows
from bqcp.models.pyro.snapshot import FrozenModel
from bqcp.models.simulators.emulator import Emulator
from bqcp.models.simulators.solves import EmulatedModel, Substitutes

_MAPPED_CELLS = 2**17  # Draws times rows in one mapped pass. A hidden layer multiplies this by its width.
_LOOPED_ROWS = 8_192  # Rows in one pass of a model that runs once for each draw.
_ROWS_TRIED_ALONE = 3  # Rows that the check of independence also runs without the others.
_ROUNDING = 1e-3  # The relative change in a row's likelihood parameters that float32 arithmetic may explain.
_INDEX = ""  # A key beside the latents that numbers the draws, since a model may have no latents at all.
_LOWEST_LOGIT = -700.0  # In a solve, it stands in for the -inf of a class that cannot occur.
_UNBOUNDED = ("loc", "logits", "gate_logits")  # The parameters whose emulated values may change sign.


class ModelEvaluator:
    """Finds the parameters of a model's likelihood for each row and draw.

    Attributes:
        structure: what a trial pass on the first X showed of the model.
    """

    def __init__(
        self,
        model: Callable,
        site: str,
        snapshot: FrozenModel,
        draws: Draws,
        X: ModelRows,
        like: Tensor,
        seed: int,
    ) -> None:
        self._model, self._site, self._snapshot, self._seed = model, site, snapshot, seed
        self._fixed_rows: int | None = None  # The block size that a subsampling plate insists on.
        self._like, self._is_mappable = like, True
        self._rows_checked = 0
        with snapshot.restored(seed):
            self.structure = passes.probe_model(model, site, draws, X)

    def blocks(self, draws: Draws, count: int, X: ModelRows) -> Iterator[list[np.ndarray]]:
        """For each block of rows, the finite tables that `decompose` gives, each (rows, draws, C)."""
        inputs = draws | self._quantile_levels(count) | {_INDEX: torch.arange(count)}
        first = {name: values[0] for name, values in inputs.items()}
        if self._rows_checked < min(len(X), PROBE_ROWS):
            passes.run_on_rows(partial(self._check_independence, first), X, PROBE_ROWS, "model")
            self._rows_checked = len(X)
        start = 0
        while start < len(X):
            size = self._fixed_rows or (max(_MAPPED_CELLS // count, 1) if self._is_mappable else _LOOPED_ROWS)
            block = X[start : start + size]
            padded = block[np.minimum(np.arange(size), len(block) - 1)] if self._fixed_rows else block
            try:
                with self._snapshot.restored(self._seed):
                    tables = self._all_draws(inputs, padded)
            except NeedsRowCount as needed:
                if self._fixed_rows:
                    raise UnsupportedModel(
                        "the model subsamples a plate other than that of its rows"
                    ) from None
                self._fixed_rows = needed.count
                continue
            except LookupError as error:
                passes.refuse_unseen_group(partial(self._run_alone, first), padded, error)
                raise
            arrays = [table[:, : len(block)].transpose(0, 1).cpu().numpy() for table in tables]
            if (bad := np.count_nonzero(~finite_rows(self.structure.family, arrays), axis=1) > 0).any():
                raise ValueError(f"the model's likelihood is not finite in {block.name(bad)}")
            yield arrays
            start += len(block)

    def emulated(self, draws: Draws, nodes: int | str) -> EmulatedModel:
        """The model as a simulator whose results, which `solve` gives, are the likelihood's parameters."""
        if per_row := self.structure.per_row:
            raise ValueError(
                f"nodes={nodes!r} cannot emulate {next(iter(per_row))!r}, which has a value for each row; "
                "use nodes='all', with a smaller max_draws to save time"
            )
        table, likelihood = flatten_draws(draws), _SideBySide(self.structure.family, self.structure.tables)
        return EmulatedModel(table, Emulator(table, self._seed), likelihood, nodes)

    def solve(self, draws: Draws, X: ModelRows, rows: np.ndarray, nodes: np.ndarray) -> np.ndarray:
        """(rows, nodes, k) the tables side by side, for some of the rows under some of the draws."""
        blocks = self.blocks(
            {name: values[nodes.tolist()] for name, values in draws.items()}, len(nodes), X[rows]
        )
        values = np.concatenate([np.concatenate(tables, axis=2, dtype=float) for tables in blocks])
        return np.where(np.isneginf(values), _LOWEST_LOGIT, values)

    def _all_draws(self, inputs: Draws, X: ModelRows) -> list[Tensor]:
        if self._is_mappable:
            try:
                return torch.vmap(lambda draw: self._one_draw(draw, X))(inputs)
            except NeedsRowCount:
                raise
            except Exception:  # If the fault is the model's own, the loop below raises it again.
                pass
        draws = ({name: values[index] for name, values in inputs.items()} for index in inputs[_INDEX])
        by_draw = [self._one_draw(draw, X) for draw in draws]
        self._is_mappable = False
        return [torch.stack(parts) for parts in zip(*by_draw, strict=True)]

    def _run_alone(self, draw: Draws, X: ModelRows) -> list[Tensor]:
        with self._snapshot.restored(self._seed):
            return self._one_draw(draw, X)

    def _one_draw(self, draw: Draws, X: ModelRows) -> list[Tensor]:
        def choose(msg: Message) -> Tensor:
            name = msg["name"]
            if name not in draw:
                raise UnsupportedModel(f"the model must sample {name!r} under every draw or under none")
            return passes.prior_quantile(msg, draw[name]) if name in self.structure.per_row else draw[name]

        handler = PredictionHandler(self._site, choose, self.structure.plate_sizes)
        family, tables = decompose(handler.run_model(self._model, X)["fn"], len(X))
        if family != self.structure.family:
            raise UnsupportedModel(
                "the observed site must have the same kind of distribution under every draw"
            )
        return tables

    def _quantile_levels(self, count: int) -> Draws:
        """Stratified quantile levels for the per-row latents: one set for each draw, shared by all rows."""
        rng, strata = np.random.default_rng(self._seed), (np.arange(count) + 0.5) / count
        levels = {}
        for name, shape in self.structure.per_row.items():
            table = rng.permuted(np.tile(strata[:, None], shape.numel()), axis=0)
            levels[name] = torch.from_numpy(table).reshape(count, *shape).to(self._like)
        return levels

    def _check_independence(self, draw: Draws, rows: ModelRows) -> None:
        """Refuse a model under which a row's likelihood changes when the other rows are taken away."""
        try:
            together = self._run_alone(draw, rows)
        except LookupError as error:  # The model has run before, so these rows are at fault.
            passes.refuse_unseen_group(partial(self._run_alone, draw), rows, error)
            raise
        for row in np.linspace(0, len(rows) - 1, _ROWS_TRIED_ALONE).astype(int).tolist():
            copies = self._run_alone(draw, rows[np.full(len(rows), row)])
            for table, alone in zip(together, copies, strict=True):
                slack = _ROUNDING * table.nan_to_num(0.0, 0.0, 0.0).abs().max().item()
                if not torch.allclose(table[row], alone[row], rtol=0, atol=slack, equal_nan=True):
                    raise UnsupportedModel(
                        "the model's likelihood for a row depends on the other rows of X, so calibration "
                        "would not carry over to new rows; standardise columns and number groups "
                        "before X reaches the model"
                    )


@dataclass(frozen=True)
class _SideBySide:
    """The `DrawLikelihood` of solves that are the observed site's tables, which it only takes apart."""

    family: Family | None
    tables: int

    def __call__(
        self, values: np.ndarray, draws: np.ndarray, rows: np.ndarray, substitutes: Substitutes | None = None
    ) -> tuple[Family | None, Tables]:
        return self.family, np.split(values, self.tables, axis=2)

    def limits(self, outputs: int) -> tuple[np.ndarray | bool, bool]:
        if self.family is None:
            return False, False
        unbounded = [place + 1 for place, name in enumerate(self.family.names) if name in _UNBOUNDED]
        return ~np.isin(np.arange(outputs) * self.tables // outputs, unbounded), False


def flatten_draws(draws: Draws) -> np.ndarray:
    """(S, D), with the latents in their order."""
    return to_numpy(torch.cat([values.reshape(len(values), -1).double() for values in draws.values()], dim=1))
