"""The setting in which the surrogate computes: one thread of the CPU, and no autograd history."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from threadpoolctl import ThreadpoolController

from bqcp.gp.fitting import gp_mode

_controller = cache(ThreadpoolController)
_lock = threading.RLock()  # Two threads that overlapped here would restore each other's limits.


@contextmanager
def single_threaded() -> Iterator[None]:
    """On matrices this small, threads only wait for each other: eight times slower when workers are busy."""
    torch.get_num_threads()  # The first call in a thread sets its count, and would undo the limit.
    with _lock, _controller().limit(limits=1), gp_mode():
        yield
