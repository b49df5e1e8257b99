"""Trial passes on a user's real rows, which find a model's structure and sample a guide."""

import itertools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch
from pyro.poutine.runtime import Message
from torch import Tensor

from bqcp.models.families import Family, UnsupportedModel, check_same_density, decompose
from bqcp.models.pyro.handlers import NeedsRowCount, PredictionHandler, refuse_unseen_group, site_shape
from bqcp.models.pyro.rows import ModelRows

Draws = dict[str, Tensor]  # For each latent, its values with the draws along the first dimension.
Result = TypeVar("Result")

PROBE_ROWS = 32  # Enough rows to differ from one another, and few enough to cost nothing.
_ROWS_TRIED = 8


@dataclass
class ModelStructure:
    """What a trial pass shows of a model.

    Attributes:
        family: the likelihood's family; None for classes.
        tables: the number of tables that `decompose` gives for it.
        shared: the shape of each latent that all rows share, in the order in which the model samples.
        per_row: for each latent with a value for each row, its shape for one row.
        plate_sizes: the fitted size of each plate of shared latents. A size that the model counts from the
            rows, such as `len(group.unique())`, would be too small whenever a batch lacks some group.
    """

    family: Family | None = None
    tables: int = 0
    shared: dict[str, torch.Size] = field(default_factory=dict)
    per_row: dict[str, torch.Size] = field(default_factory=dict)
    plate_sizes: dict[str, int] = field(default_factory=dict)


class _PlateTooSmall(Exception):
    """Ends a trial pass, which starts again with the plate at its fitted size."""


def probe_model(model: Callable, site: str, draws: Draws, X: ModelRows) -> ModelStructure:
    """Run the model under the first draw, and refuse it if it does not suit the draws."""
    # With a number of rows that is no dimension of any draw, no shape can match by chance.
    sizes = {size for values in draws.values() for size in values.shape[1:]}
    count = next(count for count in itertools.count(PROBE_ROWS + 1) if count not in sizes)
    return run_on_rows(lambda rows: _Probe(site, draws, rows).run(model), X, count, "model")


def sample_guide(guide: Callable, site: str, X: ModelRows, count: int) -> Draws:
    """Draws from a guide that takes the model's arguments."""

    def draw(rows: ModelRows) -> Draws:
        handler = PredictionHandler(site)
        handler.run(guide, rows)
        return {name: msg["value"] for name, msg in handler.latents.items()}

    def sample(rows: ModelRows) -> Draws:
        return stack_draws([draw(rows) for _ in range(count)])

    # Most guides ignore the rows, so two suffice. One that counts the groups in them needs them all.
    try:
        return run_on_rows(sample, X[:1], 2, "guide")
    except ValueError:
        return run_on_rows(sample, X, len(X), "guide")


def stack_draws(draws: list[Draws]) -> Draws:
    """Single draws as one table for each latent."""
    return {name: torch.stack([draw[name] for draw in draws]).detach() for name in draws[0]}


def run_on_rows(run: Callable[[ModelRows], Result], X: ModelRows, count: int, what: str) -> Result:
    """Run on `count` evenly spaced rows of X, or on as many as a subsampling plate asks for."""
    for _ in range(2):
        rows = X[np.arange(count) * len(X) // count]
        try:
            return run(rows)
        except NeedsRowCount as needed:
            count = needed.count
        except UnsupportedModel:
            raise
        except Exception as error:
            if isinstance(error, LookupError) and _runs_on_some(run, rows):
                refuse_unseen_group(run, rows, error)
            raise ValueError(
                f"the {what} cannot be used on {rows}. Check "
                "X's columns; it must also accept y=None and take its number of rows from X. "
                f"{type(error).__name__}: {error}"
            ) from error
    raise UnsupportedModel(f"the {what} subsamples a plate other than that of its rows")


def _runs_on_some(run: Callable[[ModelRows], object], rows: ModelRows) -> bool:
    """Whether the model runs on copies of any one of a few rows, so that it is not at fault itself."""
    for row in np.unique(np.linspace(0, len(rows) - 1, _ROWS_TRIED).astype(int)):
        with suppress(Exception):
            run(rows[np.full(len(rows), row)])
            return True
    return False


class _Probe:
    """One trial pass, repeated for each plate that proves too small."""

    def __init__(self, site: str, draws: Draws, rows: ModelRows) -> None:
        self.site, self.draws, self.rows = site, draws, rows
        self.structure = ModelStructure()

    def run(self, model: Callable) -> ModelStructure:
        handler = PredictionHandler(self.site, self._choose, self.structure.plate_sizes)
        try:
            observed = handler.run_model(model, self.rows)
        except _PlateTooSmall:
            return self.run(model)
        self.structure.family, tables = decompose(observed["fn"], len(self.rows))
        check_same_density(
            observed["fn"], self.structure.family, tables, tables[min(1, len(tables) - 1)].dtype
        )
        self.structure.tables = len(tables)
        row_plates = {frame.name for frame in observed["cond_indep_stack"] if frame.size > 1}
        for msg in handler.latents.values():
            self._record(msg, row_plates)
        return self.structure

    def _choose(self, msg: Message) -> Tensor:
        """The latent's first draw if that suits the site, and otherwise a sample from its prior."""
        shape = self._fitted_shape(msg)
        if shape is None:
            return msg["fn"].sample()
        for frame in msg["cond_indep_stack"]:
            size = shape[len(msg["fn"].batch_shape) + frame.dim] if frame.vectorized else frame.size
            if size > max(frame.size, self.structure.plate_sizes.get(frame.name, 0)):
                self.structure.plate_sizes[frame.name] = size
                raise _PlateTooSmall
        return self.draws[msg["name"]][0].reshape(shape)

    def _fitted_shape(self, msg: Message) -> torch.Size | None:
        """The shape in which a draw stands in for this latent; None if no draw suits it."""
        if msg["name"] not in self.draws:
            return None
        needed, drawn = site_shape(msg), self.draws[msg["name"]].shape[1:]
        if _squeezed(needed) == _squeezed(drawn):
            return needed
        # The site may be smaller than its draws because these rows lack some of the fitted groups.
        extra = len(drawn) - len(needed)
        if extra < 0 or _squeezed(drawn[:extra]) or len(self.rows) in needed:
            return None
        if not msg["cond_indep_stack"] and self.rows.is_one_column and not _squeezed(needed):
            return None  # Draws for several columns would broadcast against X's one column unnoticed.
        drawn = drawn[extra:]
        return drawn if all(size <= full for size, full in zip(needed, drawn, strict=True)) else None

    def _record(self, msg: Message, row_plates: set[str]) -> None:
        name, shape = msg["name"], list(site_shape(msg))
        if row_dims := [frame.dim for frame in msg["cond_indep_stack"] if frame.name in row_plates]:
            shape[len(msg["fn"].batch_shape) + row_dims[0]] = 1
            self.structure.per_row[name] = torch.Size(shape)
        elif (fitted := self._fitted_shape(msg)) is not None:
            self.structure.shared[name] = fitted
            plates = [frame for frame in msg["cond_indep_stack"] if frame.vectorized]
            self.structure.plate_sizes.update({frame.name: frame.size for frame in plates})
        elif name in self.draws:
            raise UnsupportedModel(
                f"the draws of {name!r} have shape {tuple(self.draws[name].shape)}, but the model needs "
                f"{('draws', *shape)} for {self.rows}. Check X's columns, do not "
                "group draws by chain, and put a per-row latent in the observed site's plate"
            )
        else:
            known = ", ".join(map(repr, list(self.draws)[:10]))
            raise UnsupportedModel(f"the posterior has no draws of {name!r}; it has {known}")


def _squeezed(shape: torch.Size) -> list[int]:
    return [size for size in shape if size != 1]
