"""Guard the state that torch and Pyro keep for the whole process."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# Pyro has one handler stack and one parameter store, and torch one default generator. A thread must hold
# this lock while it uses any of them.
LOCK = threading.RLock()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Hold the lock and seed torch's CPU generator, then put the generator back as it was."""
    with LOCK, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
