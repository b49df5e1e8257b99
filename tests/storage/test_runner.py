import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from bqcp.runner import Call, Runner


class NeedsTwoArguments(Exception):
    def __init__(self, first, second):
        super().__init__(first)


def fail_unpicklably():
    raise NeedsTwoArguments("solver diverged", 2)


def noise():
    return np.random.default_rng().normal()


@pytest.fixture(scope="module")
def dask():
    from distributed import Client

    with Client(processes=False, n_workers=1, threads_per_worker=4, dashboard_address=None) as client:
        yield client.get_executor()


@pytest.fixture(params=["threads", "dask"])
def executor(request):
    if request.param == "dask":
        yield request.getfixturevalue("dask")
    else:
        with ThreadPoolExecutor(4) as pool:
            yield pool


def test_results_come_back_in_order_and_are_counted(executor):
    runner = Runner(executor)
    assert runner.map(partial(pow, number, 2) for number in range(30)) == [n**2 for n in range(30)]
    assert (runner.calls, runner.spent, runner.workers) == (30, 30, 4)


def test_equal_calls_are_never_merged(executor):
    assert len(set(Runner(executor).map([noise] * 8))) == 8


def test_a_failure_loses_no_call_that_was_running(executor, tmp_path):
    def work(number):
        if number == 2:
            raise OSError("disk")
        time.sleep(0.2)
        (tmp_path / str(number)).touch()

    kept = []
    with pytest.raises(OSError, match="disk"):
        Runner(executor).run(
            [Call(partial(work, n), n) for n in range(40)], lambda call, _: kept.append(call.key)
        )
    assert 2 <= len(kept) < 20
    assert sorted(kept) == sorted(int(file.name) for file in tmp_path.iterdir())


def test_a_call_that_ends_after_ctrl_c_is_kept():
    release, started, kept = threading.Event(), threading.Event(), []

    def calls():
        yield Call(lambda: started.set() or release.wait(10))
        started.wait(10)
        raise KeyboardInterrupt

    with ThreadPoolExecutor(2) as pool:
        with pytest.raises(KeyboardInterrupt):
            Runner(pool).run(calls(), lambda _, result: kept.append(result))
        assert kept == []
        release.set()
    assert kept == [True]


def test_a_retry_that_succeeds_is_kept_and_paid_for():
    outcomes = iter([0, 0, 2])
    runner = Runner(retries=2)
    assert runner.map([lambda: 1 / next(outcomes)]) == [0.5]
    assert runner.spent == 3
    with pytest.raises(ZeroDivisionError):
        runner.map([lambda: 1 / 0])


def test_a_generator_is_asked_only_when_it_can_see_every_finished_result():
    kept = []
    Runner().run((Call(partial(int, len(kept))) for _ in range(4)), lambda _, result: kept.append(result))
    assert kept == [0, 1, 2, 3]


def test_an_error_that_cannot_be_unpickled_does_not_break_the_pool():
    errors = []
    with ProcessPoolExecutor(1) as pool:
        Runner(pool).run([Call(fail_unpicklably)], print, lambda _, error: errors.append(error))
        assert Runner(pool).map([partial(abs, -1)]) == [1]
    assert "solver diverged" in str(errors[0])


def test_workers_bounds_the_calls_in_flight_on_a_larger_pool():
    running, most = set(), []

    def work(number):
        running.add(number)
        time.sleep(0.01)
        most.append(len(running))
        running.remove(number)

    with ThreadPoolExecutor(8) as pool:
        Runner(pool, workers=2).map(partial(work, number) for number in range(12))
    assert max(most) <= 2
