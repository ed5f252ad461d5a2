"""What runs in a Ray worker process. It keeps its view of the bucket, and its caches, between tasks."""

import functools
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import pyarrow as pa

from promlake.common.allocator import keep_freed_memory
from promlake.common.errors import ExecutionError, OverLimitError, QueryCancelledError
from promlake.common.work import working_for
from promlake.query.engine.context import SERIES_BYTES
from promlake.query.engine.scheduler import Scheduler
from promlake.query.meter import Meter

from .shards import ShardContext, evaluate
from .tasks import ShardTask, TaskResult
from .worker_store import WorkerStore, claim_cache_folder

# A query's tasks follow each other closely. After this long, what they shared is dropped.
_IDLE_SECONDS = 5.0
_WAIT_SECONDS = 0.02


class _LimitReachedError(Exception):
    """The server puts it into words."""


class _TaskMeter(Meter):
    def __init__(self, task: ShardTask) -> None:
        super().__init__()
        self.stopped = threading.Event()
        self._task = task
        self.memory_limit_bytes = task.max_memory_bytes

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


class TaskRunner:
    """All work is on one other thread. Ray cancels by interrupting the main one, anywhere, even in a lock."""

    def __init__(self, cache_folder: Path) -> None:
        self._cache_folder = cache_folder
        self._thread = ThreadPoolExecutor(1, "promlake-task")
        self._store: WorkerStore | None = None
        self._idle_timer: threading.Timer | None = None

    def run(self, task: ShardTask) -> TaskResult:
        meter = _TaskMeter(task)
        try:
            outcome = self._thread.submit(self._work, task, meter)
            while not wait([outcome], _WAIT_SECONDS).done:
                pass
            return outcome.result()
        finally:
            meter.stopped.set()

    def _work(self, task: ShardTask, meter: _TaskMeter) -> TaskResult:
        meter.checkpoint()
        if self._idle_timer is not None:
            self._idle_timer.cancel()
        store, is_sound = self._store_for(task), False
        try:
            with working_for(meter):
                outcome = _outcome_of(task, store, meter)
            is_sound = not any(outcome.missing)
            return outcome
        finally:
            self._idle_timer = threading.Timer(_IDLE_SECONDS, self._thread.submit, [store.forget_query])
            self._idle_timer.daemon = True
            self._idle_timer.start()
            if not is_sound:  # A reader that has missed something would go on saying so.
                store.forget_query()

    def _store_for(self, task: ShardTask) -> WorkerStore:
        """Ray gives each server worker processes of its own, so this hardly ever changes."""
        if self._store is not None and self._store.access != task.access:
            self._store.close()
            self._store = None
        self._store = self._store or WorkerStore(task.access, self._cache_folder)
        return self._store


def _outcome_of(task: ShardTask, store: WorkerStore, meter: _TaskMeter) -> TaskResult:
    started = time.monotonic()
    shard, series = store.series_of(task, meter)
    # With one thread, a scheduler never uses its pool.
    context = ShardContext(shard, series, meter, Scheduler(ThreadPoolExecutor(1), 1, meter))
    partial, error = None, None
    try:
        meter.reserve(2 * shard.result_bytes + SERIES_BYTES * store.selected_series)
        with np.errstate(all="ignore"):
            partial = evaluate(shard, context)
    except _LimitReachedError:
        pass
    except OverLimitError:
        raise  # A writer's limit, not this query's.
    except ExecutionError as raised:
        error = raised
    cost = meter.cost.rows_by_width, meter.peak_memory_bytes, time.monotonic() - started
    return TaskResult(partial, error, context.notes.positions, store.missing(), *cost)


@functools.cache
def _runner() -> TaskRunner:
    pa.set_memory_pool(pa.system_memory_pool())
    keep_freed_memory()
    return TaskRunner(claim_cache_folder())


def run(task: bytes) -> bytes:
    """A pickled `ShardTask` in, a pickled `TaskResult` out."""
    return pickle.dumps(_runner().run(pickle.loads(task)), pickle.HIGHEST_PROTOCOL)
