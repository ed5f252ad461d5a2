"""The threads that reads run on, and the order in which reads get them.

A read's lane says how much it matters, and its size how much it costs. It waits only for reads of its own
lane and size, so a small read never waits for a large one. Each queue has its own lock, and any thread may
call anything here.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from enum import StrEnum
from functools import partial
from typing import Any, TypeVar

from promlake.common import work
from promlake.common.container import usable_cores
from promlake.common.errors import QueryCancelledError, RetryLaterError

from .pacing import Priority
from .read import Kind
from .settings import GuardSettings

T = TypeVar("T")
_Task = tuple[Future[Any], Callable[[], Any]]


class Lane(StrEnum):
    NORMAL = "normal"
    ALERT = "alert"
    SQL = "sql"
    BACKGROUND = "background"


class Size(StrEnum):
    SMALL = "small"
    MEDIUM = "medium"
    LARGE = "large"
    # Not a read, but the next piece of a long reply, which must not wait behind whole reads.
    PIECE = "piece"


SMALL_LOOKUP_SECONDS = 0.05
# Lower than for lookups, since samples that are not cached take several times their price.
_SMALL_SECONDS = 0.02
_MEDIUM_SECONDS = 0.25
# A read that has taken this long while others wait was priced too low. Each is a price of the next size.
_OVERRUN_SECONDS = {Size.SMALL: _MEDIUM_SECONDS, Size.MEDIUM: 3.0}
# Small reads are mostly Python, and more threads would only contend for the GIL.
_SMALL_THREADS = 4
# On a query node, a small read waits for the network for most of its time.
_REMOTE_SMALL_THREADS = 16
_NO_THREAD_LIMIT = 2**16


def size_of(kind: Kind, price_seconds: float) -> Size:
    # SQL cannot be priced. A rule has a thread of its own, which it never needs to give up.
    if kind in (Kind.SQL, Kind.RULE) or price_seconds > _MEDIUM_SECONDS:
        return Size.LARGE
    is_small = price_seconds <= (SMALL_LOOKUP_SECONDS if kind.is_lookup else _SMALL_SECONDS)
    return Size.SMALL if is_small else Size.MEDIUM


def lane_of(kind: Kind, size: Size, is_alert: bool, must_give_way: bool) -> Lane:
    if kind is Kind.SQL:
        return Lane.SQL
    # A writer cannot tell which of a query node's calls serve its alerts.
    if (is_alert and not kind.is_lookup) or (kind is Kind.FORWARDED and size is Size.SMALL):
        return Lane.ALERT
    return Lane.BACKGROUND if must_give_way else Lane.NORMAL


class FairQueue:
    """Runs up to `max_running` tasks at once. The owners of the waiting ones take turns."""

    def __init__(self, lane: Lane, size: Size, max_running: int = 1, max_queued: float = math.inf) -> None:
        self.lane, self.size = lane, size
        self.max_running, self.max_queued = max_running, max_queued
        self.overrun_seconds = _OVERRUN_SECONDS.get(size, math.inf)
        if lane is Lane.BACKGROUND:
            self.priority = Priority.BACKGROUND
        else:
            self.priority = Priority.URGENT if lane is Lane.ALERT or size is Size.SMALL else Priority.ORDINARY
        self.running = self.queued = 0
        # The memory of each of its reads whose reply is being sent. Each operation on it is atomic.
        self.unsent_bytes: dict[object, int] = {}
        # It starts a thread only when none is idle, so `max_running` is what bounds them.
        self.threads = ThreadPoolExecutor(_NO_THREAD_LIMIT, f"read-{lane}-{size}")
        self._lock = threading.Lock()
        self._waiting: dict[Hashable, deque[_Task]] = {}
        self._is_closed = False

    @property
    def has_room(self) -> bool:
        return self.running < self.max_running

    def submit(self, owner: Hashable, function: Callable[[], T]) -> Future[T]:
        """When the queue is full, the newest task of the owner with the most in it fails."""
        future: Future[T] = Future()
        task, evicted = (future, function), None
        with self._lock:
            if self._is_closed:
                raise QueryCancelledError("the server is shutting down")
            if self.has_room:
                self.threads.submit(self._work, [task])
                self.running += 1
                return future
            self._waiting.setdefault(owner, deque()).append(task)
            self.queued += 1
            if self.queued > self.max_queued:
                busiest = max(self._waiting, key=lambda each: (len(self._waiting[each]), each == owner))
                evicted, _ = self._remove(busiest, self._waiting[busiest][-1])
        future.add_done_callback(lambda _: self._withdraw(owner, task))
        if evicted is not None and evicted.set_running_or_notify_cancel():
            evicted.set_exception(
                RetryLaterError(
                    f"The server is busy: {self.max_queued} {self.size} reads are waiting in its {self.lane} "
                    "lane (max_queued_reads). Try again shortly, with fewer requests at once."
                )
            )
        return future

    def close(self) -> None:
        """Wait for the tasks that were submitted, and end the threads."""
        with self._lock:
            self._is_closed = True
        self.threads.shutdown()

    def _withdraw(self, owner: Hashable, task: _Task) -> None:
        if task[0].cancelled():
            with self._lock:
                if task in self._waiting.get(owner, ()):
                    self._remove(owner, task)

    def _remove(self, owner: Hashable, task: _Task) -> _Task:
        self._waiting[owner].remove(task)
        self.queued -= 1
        if not self._waiting[owner]:
            del self._waiting[owner]
        return task

    def _work(self, inbox: list[_Task]) -> None:
        """Tasks come in a list so that a thread does not keep the result of a finished one alive."""
        while inbox:
            _run(*inbox.pop())
            with self._lock:
                if self._waiting and self.running <= self.max_running:
                    owner = next(iter(self._waiting))
                    # To the back of the line.
                    tasks = self._waiting[owner] = self._waiting.pop(owner)
                    inbox.append(self._remove(owner, tasks[0]))
                else:
                    self.running -= 1


def _run(future: Future[Any], function: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)


class Turns:
    """Small reads finish sooner one after another than by sharing the GIL, which triples their cost."""

    def __init__(self, turn_seconds: float = _SMALL_SECONDS) -> None:
        self._turn_seconds = turn_seconds
        self._changed = threading.Condition()
        self._line: deque[object] = deque()
        self._holder: object = None
        self._ends_at = 0.0

    @contextmanager
    def taken(self) -> Iterator[None]:
        """In the order of arrival. Once a read waits for a file or overruns its turn, the next one starts."""
        own = object()
        with self._changed:
            self._line.append(own)
            self._changed.wait_for(lambda: self._line[0] is own)
            self._changed.wait_for(lambda: self._holder is None, self._ends_at - time.monotonic())
            self._holder, self._ends_at = self._line.popleft(), time.monotonic() + self._turn_seconds
            self._changed.notify_all()
        try:
            with work.noting_waits(partial(self._end, own)):
                yield
        finally:
            self._end(own)

    def _end(self, own: object) -> None:
        with self._changed:
            if self._holder is own:
                self._holder = None
                self._changed.notify_all()


class Lanes:
    def __init__(self, settings: GuardSettings, is_remote: bool) -> None:
        self._is_remote = is_remote
        self.queues = {(lane, size): FairQueue(lane, size) for lane in Lane for size in Size}
        # Reads that wait for the network must overlap instead.
        self.turns = {} if is_remote else {self.queues[Lane.NORMAL, Size.SMALL]: Turns()}
        self.reconfigure(settings)

    def reconfigure(self, settings: GuardSettings) -> None:
        threads = settings.max_concurrent_reads or max(usable_cores(), 2) * (2 if self._is_remote else 1)
        small_threads = _REMOTE_SMALL_THREADS if self._is_remote else _SMALL_THREADS
        for (lane, size), queue in self.queues.items():
            queue.max_queued = math.inf if size is Size.PIECE else settings.max_queued_reads
            if lane is Lane.BACKGROUND:
                queue.max_running = 1
            elif lane is Lane.SQL and size is not Size.PIECE:
                queue.max_running = min(threads, settings.max_sql_processes or threads)
            elif size is Size.SMALL:
                queue.max_running = small_threads if lane is Lane.NORMAL else max(small_threads, threads)
            else:
                queue.max_running = threads

    def close(self) -> None:
        for queue in self.queues.values():
            queue.close()
