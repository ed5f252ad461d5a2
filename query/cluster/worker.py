"""What runs in a Ray worker process. It keeps its view of the bucket, and its caches, between tasks."""

from __future__ import annotations

import functools
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pyarrow as pa

from promlake.common.allocator import keep_freed_memory
from promlake.common.errors import ExecutionError, OverLimitError, QueryCancelledError
from promlake.common.work import working_for
from promlake.query.engine.context import SERIES_BYTES
from promlake.query.engine.scheduler import Scheduler
from promlake.query.meter import Meter

from .pieces import PieceContext, evaluate
from .tasks import Outcome, Task
from .worker_store import WorkerStore

# A query's tasks follow each other closely. After this long, what they shared is dropped.
_IDLE_SECONDS = 5.0
_WAIT_SECONDS = 0.02


class _LimitReachedError(Exception):
    """The server puts it into words."""


class _TaskMeter(Meter):
    def __init__(self, task: Task) -> None:
        super().__init__()
        self.stopped = threading.Event()
        self._task = task

    @property
    def memory_limit_bytes(self) -> int:
        return self._task.max_memory_bytes

    def checkpoint(self) -> None:
        if self.stopped.is_set():
            raise QueryCancelledError("query was cancelled")

    def add_samples(self, count: int) -> None:
        super().add_samples(count)
        if self.samples > self._task.max_samples:
            raise _LimitReachedError

    def reserve(self, size_bytes: int) -> None:
        super().reserve(size_bytes)
        if self.memory_bytes > self.memory_limit_bytes:
            raise _LimitReachedError


class _Worker:
    """All work is on one other thread. Ray cancels by interrupting the main one, anywhere, even in a lock."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "promlake-task")
        self._lake: WorkerStore | None = None
        self._idle_timer: threading.Timer | None = None

    def run(self, task: Task) -> Outcome:
        meter = _TaskMeter(task)
        try:
            outcome = self._thread.submit(self._work, task, meter)
            while not wait([outcome], _WAIT_SECONDS).done:
                pass
            return outcome.result()
        finally:
            meter.stopped.set()

    def _work(self, task: Task, meter: _TaskMeter) -> Outcome:
        meter.checkpoint()
        if self._idle_timer is not None:
            self._idle_timer.cancel()
        lake, is_sound = self._lake_for(task), False
        try:
            with working_for(meter):
                outcome = _outcome_of(task, lake, meter)
            is_sound = not any(outcome.gaps)
            return outcome
        finally:
            self._idle_timer = threading.Timer(_IDLE_SECONDS, self._thread.submit, [lake.forget_query])
            self._idle_timer.daemon = True
            self._idle_timer.start()
            if not is_sound:  # A reader that has missed something would go on saying so.
                lake.forget_query()

    def _lake_for(self, task: Task) -> WorkerStore:
        """Ray gives each server worker processes of its own, so this hardly ever changes."""
        if self._lake is not None and self._lake.access != task.lake:
            self._lake.close()
            self._lake = None
        self._lake = self._lake or WorkerStore(task.lake)
        return self._lake


def _outcome_of(task: Task, lake: WorkerStore, meter: _TaskMeter) -> Outcome:
    started = time.monotonic()
    piece, series = lake.series_of(task, meter)
    # With one thread, a scheduler never uses its pool.
    context = PieceContext(piece, series, meter, Scheduler(ThreadPoolExecutor(1), 1, meter))
    partial, error = None, None
    try:
        meter.reserve(2 * piece.result_bytes + SERIES_BYTES * lake.selected_series)
        with np.errstate(all="ignore"):
            partial = evaluate(piece, context)
    except _LimitReachedError:
        pass
    except OverLimitError:
        raise  # A writer's limit, not this query's.
    except ExecutionError as raised:
        error = raised
    cost = meter.samples, meter.peak_memory_bytes, time.monotonic() - started
    return Outcome(partial, error, context.notes.positions, lake.gaps(piece), *cost)


@functools.cache
def _worker() -> _Worker:
    pa.set_memory_pool(pa.system_memory_pool())
    keep_freed_memory()
    return _Worker()


def run(task: bytes) -> bytes:
    """A pickled `Task` in, a pickled `Outcome` out."""
    return pickle.dumps(_worker().run(pickle.loads(task)), pickle.HIGHEST_PROTOCOL)
