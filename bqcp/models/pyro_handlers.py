"""Effect handlers that run a user's guide or model on new rows, with fixed parameters and given latents."""

import inspect
from collections.abc import Callable
from typing import Any

import pyro
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from bqcp.models.families import Refusal, unwrap


class NeedsRows(Exception):
    """A plate subsamples, and keeps every row in order only when given exactly this many."""

    def __init__(self, count: int) -> None:
        self.count = count


class _Reached(Exception):
    pass


class Fixed(Messenger):
    """Turns subsampling off, holds modules' parameters at their stored values, and records the latents."""

    def __init__(self, site: str) -> None:
        super().__init__()
        self.site = site
        self.sites: dict[str, Any] = {}
        self._swapped: list[tuple[Tensor, Tensor]] = []

    def call(self, function: Callable, X: Tensor) -> Any:
        """Stops at the observed site, and returns its message; None if there is no such site."""
        self._rows = len(X)
        try:
            with self:
                function(X, None) if _needs_y(function) else function(X)
        except _Reached as reached:
            return reached.args[0]
        finally:
            for parameter, data in reversed(self._swapped):
                parameter.data = data
        return None

    def _pyro_param(self, msg: Any) -> None:
        store = pyro.get_param_store()
        if msg["fn"] != store.get_param:
            return
        name, own = msg["args"][0], msg["args"][1] if len(msg["args"]) > 1 else None
        if not isinstance(own, torch.nn.Parameter):
            if name not in store and name.endswith(f".{self.site}"):
                raise _Reached(None)  # a guide that runs the model takes the unobserved site for a latent
            if name not in store:
                raise Refusal(
                    f"the parameter {name!r} was not in Pyro's store when the PyroPosterior was built; build "
                    "it after fitting and before pyro.clear_param_store()"
                )
        elif name in store:
            # A module computes with its own tensors, whatever the store holds, and may have trained on.
            kept = store[name].unconstrained()
            if kept.shape == own.shape and not torch.equal(kept, own):
                self._swapped.append((own, own.data))
                own.data = kept.data

    def _pyro_sample(self, msg: Any) -> None:
        if site_is_subsample(msg):
            self._keep_every_row(msg)
        elif msg["name"] == self.site:
            raise _Reached(msg)
        elif not msg["is_observed"]:
            self.sites[msg["name"]] = msg

    def _keep_every_row(self, msg: Any) -> None:
        size, wanted = msg["fn"].size, msg["fn"].subsample_size
        if msg["value"] is not None:
            if not torch.equal(torch.as_tensor(msg["value"]).cpu(), torch.arange(len(msg["value"]))):
                raise Refusal(f"the plate {msg['name']!r} picks its own rows; give it subsample_size instead")
        elif wanted == self._rows:
            msg["value"] = torch.arange(wanted, device=msg["fn"].device)
        elif wanted is not None and (wanted < size or size == self._rows):
            raise NeedsRows(wanted)


class ToSite(Fixed):
    """Runs a model up to its observed site. `choose` gives the value of each latent on the way."""

    def __init__(self, site: str, choose: Callable[[Any], Tensor]) -> None:
        super().__init__(site)
        self.choose = choose

    def reach(self, model: Callable, X: Tensor) -> Any:
        """The observed site's message, which holds its distribution and its plates."""
        if observed := self.call(model, X):
            return observed
        names = ", ".join(map(repr, list(self.sites)[:10])) or "none"
        raise Refusal(
            f"the model has no sample site {self.site!r} when y is None; its sites are {names}. "
            "Name the observed one with site="
        )

    def _pyro_sample(self, msg: Any) -> None:
        super()._pyro_sample(msg)
        if msg["name"] in self.sites and not site_is_subsample(msg):
            msg["value"] = self.choose(msg)


def site_shape(msg: Any) -> torch.Size:
    return msg["fn"].batch_shape + msg["fn"].event_shape


def prior_quantile(msg: Any, level: Tensor) -> Tensor:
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
            raise Refusal(
                f"the latent {msg['name']!r} has a value for each row, and its {type(prior).__name__} "
                "prior has no quantile function to give new rows theirs; integrate it into the likelihood"
            ) from None
    return value.expand(site_shape(msg))


def _needs_y(function: Callable) -> bool:
    try:
        inspect.signature(getattr(function, "forward", function)).bind(None)
    except TypeError:
        return True
    return False
