import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from promlake.query.engine.scheduler import Scheduler
from promlake.query.meter import Meter

PATIENCE_SECONDS = 60


@pytest.fixture
def pool():
    with ThreadPoolExecutor(1) as pool:
        yield pool


def test_results_come_in_order_although_the_first_finishes_last(pool):
    second_is_done = threading.Event()

    def first():
        assert second_is_done.wait(PATIENCE_SECONDS)
        return "first"

    def second():
        second_is_done.set()
        return "second"

    assert list(Scheduler(pool, 2, Meter()).in_order([first, second])) == ["first", "second"]


def test_a_query_finishes_while_another_holds_every_pool_thread(pool):
    release = threading.Event()
    other = pool.submit(release.wait, PATIENCE_SECONDS)
    tasks = [functools.partial(int, number) for number in range(20)]
    assert list(Scheduler(pool, 2, Meter()).in_order(tasks)) == list(range(20))
    assert not other.done()
    release.set()


def test_a_read_allowed_one_thread_stays_on_its_own(pool):
    class Throttled(Meter):
        max_threads = 1

    assert set(Scheduler(pool, 2, Throttled()).in_order([threading.get_ident] * 50)) == {
        threading.get_ident()
    }


def test_no_task_outlives_a_stop(pool):
    scheduler, caller = Scheduler(pool, 2, Meter()), threading.get_ident()
    started, ended = threading.Event(), threading.Event()

    def task():
        if threading.get_ident() == caller:
            assert started.wait(PATIENCE_SECONDS)
            raise ZeroDivisionError
        started.set()
        try:
            while True:
                scheduler.checkpoint()
        finally:
            ended.set()

    with pytest.raises(ZeroDivisionError):
        list(scheduler.in_order([task] * 10))
    scheduler.stop()
    assert ended.is_set()
