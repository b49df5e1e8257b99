"""Passes of a user's guide or model over new rows, with fixed parameters and given latents.

Trial passes on the first rows find the model's structure, and sample a guide that needs rows.
"""

import itertools
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import pyro
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bqcp.models.families import Family, UnsupportedModel, check_same_density, decompose, unwrap
from bqcp.models.pyro.rows import ModelRows

Draws = dict[str, Tensor]  # For each latent, its values with the draws along the first dimension.
Result = TypeVar("Result")

PROBE_ROWS = 32  # Enough rows to differ from one another, and few enough to cost nothing.
_ROWS_TRIED = 8  # If a model fails on each of so many rows, the fault is its own.


class NeedsRowCount(Exception):
    """A plate subsamples, and keeps every row in order only when it is given exactly this many."""

    def __init__(self, count: int) -> None:
        self.count = count


class _ReachedSite(Exception):
    """Ends a pass at the observed site, and carries that site's message."""


class PredictionHandler(Messenger):
    """Runs a guide or a model up to the observed site, without subsampling, and records the latents.

    Args:
        site: the name of the observed site.
        choose: gives the value of each latent; by default they are sampled.
        plate_sizes: sizes that replace those which the model computes for these plates.
    """

    def __init__(
        self,
        site: str,
        choose: Callable[[Message], Tensor] | None = None,
        plate_sizes: Mapping[str, int] | None = None,
    ) -> None:
        super().__init__()
        self.site, self.choose, self.plate_sizes = site, choose, plate_sizes or {}
        self.latents: dict[str, Message] = {}
        self._swapped: list[tuple[Tensor, Tensor]] = []

    def run(self, function: Callable, X: ModelRows) -> Message | None:
        """The observed site's message, which holds its distribution and plates; None if there is none."""
        self._row_count = len(X)
        try:
            with self, _RefuseNegativeIndices(len(X)):
                X.call(function)
        except _ReachedSite as reached:
            return reached.args[0]
        finally:
            for parameter, data in reversed(self._swapped):
                parameter.data = data
        return None

    def run_model(self, model: Callable, X: ModelRows) -> Message:
        """As `run`, for a model, which must have the observed site."""
        if observed := self.run(model, X):
            return observed
        names = ", ".join(map(repr, list(self.latents)[:10])) or "none"
        raise UnsupportedModel(
            f"the model has no sample site {self.site!r} when y is None; its sites are {names}. "
            "Name the observed one with site="
        )

    def _pyro_param(self, msg: Message) -> None:
        store = pyro.get_param_store()
        if msg["fn"] != store.get_param:
            return
        name, own = msg["args"][0], msg["args"][1] if len(msg["args"]) > 1 else None
        if isinstance(own, torch.nn.Parameter):
            # A module computes with its own tensors, whatever the store holds, and may have trained on.
            stored = store[name].unconstrained() if name in store else own
            if stored.shape == own.shape and not torch.equal(stored, own):
                self._swapped.append((own, own.data))
                own.data = stored.data
        elif name not in store and name.endswith(f".{self.site}"):
            raise _ReachedSite(None)  # A guide that runs the model takes the unobserved site for a latent.
        elif name not in store:
            raise UnsupportedModel(
                f"the parameter {name!r} was not in Pyro's store when the PyroPosterior was built; build "
                "it after fitting and before pyro.clear_param_store()"
            )

    def _pyro_sample(self, msg: Message) -> None:
        if site_is_subsample(msg):
            self._fill_plate(msg)
        elif msg["name"] == self.site:
            raise _ReachedSite(msg)
        elif not msg["is_observed"]:
            self.latents[msg["name"]] = msg
            if self.choose is not None:
                msg["value"] = self.choose(msg)

    def _fill_plate(self, msg: Message) -> None:
        """Choose a plate's indices, whose number Pyro then takes as the plate's size."""
        size, subsample_size = msg["fn"].size, msg["fn"].subsample_size
        if msg["value"] is not None:
            if not torch.equal(torch.as_tensor(msg["value"]).cpu(), torch.arange(len(msg["value"]))):
                raise UnsupportedModel(
                    f"the plate {msg['name']!r} picks its own rows; give it subsample_size instead"
                )
        elif msg["name"] in self.plate_sizes:
            msg["value"] = torch.arange(self.plate_sizes[msg["name"]], device=msg["fn"].device)
        elif subsample_size == self._row_count:
            msg["value"] = torch.arange(subsample_size, device=msg["fn"].device)
        elif subsample_size is not None and (subsample_size < size or size == self._row_count):
            raise NeedsRowCount(subsample_size)


def _site_shape(msg: Message) -> torch.Size:
    """The shape of one value of a sample site."""
    return msg["fn"].batch_shape + msg["fn"].event_shape


def prior_quantile(msg: Message, level: Tensor) -> Tensor:
    """A latent's value at these quantiles of its prior, which makes a draw a function of its row alone."""
    prior = unwrap(msg["fn"])
    if isinstance(prior, torch.distributions.Categorical):
        value = (level[..., None] > prior.probs.cumsum(-1)[..., :-1]).sum(-1)
    elif isinstance(prior, torch.distributions.Bernoulli):
        value = (level < prior.probs).to(level.dtype)
    else:
        try:
            value = prior.icdf(level)
        except NotImplementedError:
            raise UnsupportedModel(
                f"the latent {msg['name']!r} has a value for each row, and its {type(prior).__name__} "
                "prior has no quantile function to give new rows theirs; integrate it into the likelihood"
            ) from None
    return value.expand(_site_shape(msg))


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


def refuse_unseen_group(run: Callable[[ModelRows], object], rows: ModelRows, error: Exception) -> None:
    """If a failed lookup is the fault of some rows and not of all, raise an error that names the first."""

    def fails(some: np.ndarray) -> bool:
        try:
            run(rows[np.resize(some, len(rows))])  # A model may insist on its number of rows.
        except LookupError:
            return True
        return False

    suspects = every = np.arange(len(rows))
    while len(suspects) > 1:
        first, second = np.array_split(suspects, 2)
        suspects = first if fails(first) else second
    if fails(suspects):
        raise UnsupportedModel(
            f"the model cannot look up {rows.name(every == suspects[0])} of X ({error!r}). If the row has a "
            "group that the fit never saw, the posterior has no draws for it: fit with a spare group for new "
            "ones. Otherwise check X's columns"
        ) from error


class _RefuseNegativeIndices(TorchFunctionMode):
    """pandas codes an unknown category as -1, which torch would silently read as the last group."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self._rows = rows

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if function is Tensor.__getitem__:
            for index in args[1] if isinstance(args[1], tuple) else args[1:]:
                if isinstance(index, str):  # torch would take it for a sequence, and warn before it fails.
                    raise TypeError(f"a tensor has no column named {index!r}")
                if self._is_negative(index):
                    raise IndexError("a group's index is negative")
        return function(*args, **(kwargs or {}))

    def _is_negative(self, index: object) -> bool:
        if isinstance(index, Tensor | np.ndarray) and index.shape[:1] == (self._rows,):
            with suppress(RuntimeError):  # An index that differs between draws is a latent, and not a group.
                return bool(torch.as_tensor(index).lt(0).any())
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
        needed, drawn = _site_shape(msg), self.draws[msg["name"]].shape[1:]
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
        name, shape = msg["name"], list(_site_shape(msg))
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
