"""The executors behind --jobs and --scheduler."""

import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext

from bqcp.cli.messages import note, plain_warnings


def workers(jobs: int, scheduler: str | None) -> AbstractContextManager[Executor | None]:
    if scheduler is not None:
        return _cluster(scheduler)
    return _processes(jobs) if jobs > 1 else nullcontext()


@contextmanager
def _processes(jobs: int) -> Iterator[Executor]:
    """Spawned, because torch's threads do not survive a fork."""
    others = set(multiprocessing.active_children())
    threads = max(1, (os.cpu_count() or 1) // jobs)
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _start, (threads,)) as pool:
        try:
            yield pool
        finally:  # after Ctrl-C or a timeout, nobody will read what is still running
            for process in set(multiprocessing.active_children()) - others:
                process.terminate()


def _start(threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    warnings.showwarning = plain_warnings()
    threading.Thread(target=_leave_with_parent, daemon=True).start()


def _leave_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


@contextmanager
def _cluster(address: str) -> Iterator[Executor]:
    try:
        from distributed import Client
    except ImportError:
        raise ValueError("--scheduler needs Dask: pip install distributed") from None
    try:
        client = Client(address, set_as_default=False)
    except OSError as error:
        raise ValueError(f"no Dask scheduler answers at {address} ({error})") from error
    with client:
        if not client.nthreads():
            note(f"Waiting for a worker to join {address}")
            client.wait_for_workers(1)
        yield client.get_executor(pure=False)
