"""Runs one query's tasks on shared threads, and hands back their results in order."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from promlake.common import work
from promlake.common.errors import QueryCancelledError
from promlake.query.meter import Meter

_Result = TypeVar("_Result")
_WAIT_SECONDS = 0.02


@dataclass(slots=True)
class _Job(Generic[_Result]):
    task: Callable[[], _Result]
    future: Future[_Result]


class Scheduler:
    """The calling thread takes any task that the pool has not started, so it never queues behind others.

    Tasks must not wait for other tasks. Since results are consumed in order, timing changes no answer.
    It has no lock: the pool's threads call only `checkpoint`, and the rest is for the query's own thread.
    """

    def __init__(self, pool: ThreadPoolExecutor, threads: int, meter: Meter) -> None:
        self._pool = pool
        self._threads = threads
        self._meter = meter
        self._submitted: set[Future[Any]] = set()
        self._stopped = False

    @property
    def depth(self) -> int:
        """How many tasks may be under way or waiting to be consumed."""
        allowed = self._meter.max_threads
        return 2 * self._threads if 1 < self._threads <= allowed else min(allowed, self._threads)

    def checkpoint(self) -> None:
        if self._stopped:
            raise QueryCancelledError("the query has ended")
        self._meter.checkpoint()

    def in_order(self, tasks: Iterable[Callable[[], _Result]]) -> Iterator[_Result]:
        """The caller works for the query's meter, and ignores NumPy's errors, as tasks on the pool do."""
        if (depth := self.depth) > 1:
            tasks = iter(tasks)
            first = list(itertools.islice(tasks, 2))
            depth, tasks = depth if len(first) > 1 else 1, itertools.chain(first, tasks)
            del first
        if depth == 1:
            return map(self._run_here, tasks)
        return self._side_by_side(tasks, depth)

    def _side_by_side(self, tasks: Iterable[Callable[[], _Result]], depth: int) -> Iterator[_Result]:
        jobs: deque[_Job[_Result]] = deque()
        for task in tasks:
            jobs.append(_Job(task, self._pool.submit(self._run, task)))
            self._submitted.add(jobs[-1].future)
            if len(jobs) == depth:
                yield self._finish_first(jobs)
        while jobs:
            yield self._finish_first(jobs)

    def stop(self) -> None:
        """Returns once no task is running."""
        self._stopped = True
        if self._submitted:
            wait([future for future in self._submitted if not future.cancel()])
            self._submitted.clear()

    def resume(self) -> None:
        self._stopped = False

    def _run_here(self, task: Callable[[], _Result]) -> _Result:
        self.checkpoint()
        return task()

    def _run(self, task: Callable[[], _Result]) -> _Result:
        # NaN and infinity are ordinary values in PromQL.
        with np.errstate(all="ignore"), work.working_for(self._meter):
            return self._run_here(task)

    def _finish_first(self, jobs: deque[_Job[_Result]]) -> _Result:
        while not jobs[0].future.done():
            job = next((job for job in jobs if job.future in self._submitted and job.future.cancel()), None)
            if job is None:
                wait([jobs[0].future], _WAIT_SECONDS)
                self.checkpoint()
            else:
                self._submitted.remove(job.future)
                job.future = Future()
                job.future.set_result(self._run_here(job.task))
        self._submitted.discard(jobs[0].future)
        return jobs.popleft().future.result()
