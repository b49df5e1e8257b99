"""Effect handlers that run a user's guide or model on new rows, with fixed parameters and given latents."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyro
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bqcp.models.families import UnsupportedModel, unwrap
from bqcp.models.pyro.rows import ModelRows

# Notice a row whose group the model was not fitted on, and name it.


class RefuseNegativeIndices(TorchFunctionMode):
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
            with self, RefuseNegativeIndices(len(X)):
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


def site_shape(msg: Message) -> torch.Size:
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
    return value.expand(site_shape(msg))
