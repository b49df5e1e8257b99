"""Run Pyro code without disturbing its global state: the handler stack, the parameters and the generator."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import pyro
import torch

# Pyro keeps one handler stack for the whole process, so only one thread may be inside a model.
LOCK = threading.RLock()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's CPU generator, and put it back afterwards."""
    with LOCK, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def copy_parameters(state: dict | None = None) -> dict:
    """A copy of a parameter store's state, by default of the global store's."""
    if state is None:
        with LOCK:
            state = pyro.get_param_store().get_state()
    params = {name: value.detach().clone().requires_grad_() for name, value in state["params"].items()}
    return {"params": params, "constraints": dict(state["constraints"])}


@contextmanager
def isolated(parameters: dict, seed: int) -> Iterator[None]:
    """Inside, the store holds these parameters alone, the generator is seeded and no gradient is kept."""
    with seeded(seed), pyro.get_param_store().scope(copy_parameters(parameters)), torch.no_grad():
        yield
