"""The meter that enforces the limits while a read runs.

Any of the read's threads may count and reserve memory. Only one inside `working` is timed and paused.
"""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from promlake.common import work
from promlake.common.errors import QueryCancelledError, RetryLaterError
from promlake.common.units import format_bytes
from promlake.query.meter import Meter

from .lanes import FairQueue, Lane, Size
from .memory import MemoryPool
from .pacing import Pacer, Priority
from .prices import work_seconds
from .read import Kind
from .refusals import check_scanned, over_cap
from .settings import GuardSettings

_TICK_SECONDS = 0.002
# Samples that are not cached take about this many times their price. The client should not pay for that.
CLOCK_TOLERANCE = 5
_STREAMING_MEMORY_WAIT_SECONDS = 5.0


class Overran(work.StartAgain):
    """The estimate was low. The read starts again among larger reads."""


class MemoryIsShort(work.StartAgain):
    """Other reads hold the memory. Waiting with some in hand could deadlock, so the read starts again."""

    def __init__(self, needed_bytes: int) -> None:
        self.needed_bytes = needed_bytes


class GuardedMeter(Meter):
    """Meters one attempt at a read. `check_wanted` raises once the read is no longer wanted."""

    _queue: FairQueue

    def __init__(
        self,
        kind: Kind,
        settings: GuardSettings,
        pool: MemoryPool,
        pacer: Pacer,
        is_remote: bool,
        stopped: threading.Event,
        check_wanted: Callable[[], object],
    ) -> None:
        super().__init__()
        self.max_samples, self.max_reply_bytes = settings.max_query_samples, settings.max_reply_size
        self.memory_limit_bytes = pool.max_read_bytes
        self._kind, self._settings, self._pool, self._pacer = kind, settings, pool, pacer
        self._is_remote, self._stopped, self._check_wanted = is_remote, stopped, check_wanted
        self._busy_seconds = 0.0
        self._can_restart = True
        # SQL runs in another process, so its thread's own CPU time says nothing.
        self._clock = time.monotonic if kind is Kind.SQL else work.cpu_seconds
        self._thread = threading.local()
        # Guards the next two. The pool is owed the larger of the advance and `memory_bytes`.
        self._memory_lock = threading.Lock()
        self._advance_bytes = self._taken_bytes = 0
        self._is_closed = False

    @property
    def seconds(self) -> float:
        """The clock catches what the counts miss, such as a costly regular expression."""
        tolerance = 1 if self._kind is Kind.SQL else CLOCK_TOLERANCE
        return max(work_seconds(self._kind, self.cost), self._busy_seconds / tolerance)

    @property
    def max_threads(self) -> int:
        # Only the read's own thread can be paused.
        if self._queue.lane is Lane.BACKGROUND or self._pacer.must_give_way(self._queue.priority):
            return 1
        return super().max_threads

    @contextmanager
    def working(self, queue: FairQueue) -> Iterator[None]:
        """Make the calling thread the read's own: it is timed and paced."""
        self._queue = queue
        self._start_tick(0.0)
        try:
            with work.working_for(self):
                yield
        finally:
            self._end_tick()
            self._thread.next_tick = math.inf

    def checkpoint(self) -> None:
        self._raise_if_unwanted()
        if time.monotonic() < getattr(self._thread, "next_tick", math.inf):
            return
        queue = self._queue
        self._end_tick()
        # A SQL process would run on through a pause, with nobody counting its memory.
        if queue.lane is not Lane.SQL:
            self._pacer.pause(queue.priority, self._stopped)
        self._start_tick(_TICK_SECONDS)
        self._raise_if_unwanted()
        is_in_the_way = self._can_restart and queue.queued
        if is_in_the_way and max(self.seconds, self._busy_seconds) > queue.overrun_seconds:
            raise Overran

    def _start_tick(self, seconds: float) -> None:
        thread, now = self._thread, time.monotonic()
        thread.clock, thread.tick_start, thread.next_tick = self._clock(), now, now + seconds

    def _end_tick(self) -> None:
        queue, worked_seconds = self._queue, self._clock() - self._thread.clock
        self._busy_seconds += worked_seconds
        if queue.lane is not Lane.BACKGROUND:
            if queue.priority is Priority.URGENT or queue.size is Size.MEDIUM:
                self._pacer.note_demand()
        elif self._is_remote:
            # While it waits, a writer works for it. That time is paced, though not charged.
            worked_seconds = time.monotonic() - self._thread.tick_start
        self._pacer.charge(queue.priority, worked_seconds)

    def _raise_if_unwanted(self) -> None:
        if self._stopped.is_set():
            raise QueryCancelledError("query was cancelled")
        self._check_wanted()

    @property
    def _may_use_reserve(self) -> bool:
        return self._queue.priority is Priority.URGENT

    def add_series(self, count: int) -> None:
        super().add_series(count)
        check_scanned(self.cost, self._settings, is_estimate=False)

    def add_samples(self, count: int) -> None:
        super().add_samples(count)
        check_scanned(self.cost, self._settings, is_estimate=False)

    def wait_for_memory(self, size_bytes: int) -> None:
        """Take this much in advance. Call it only while the read holds nothing."""
        size_bytes = min(size_bytes, self.memory_limit_bytes)
        self._pool.take(size_bytes, self._may_use_reserve, self._raise_if_unwanted)
        self._advance_bytes = self._taken_bytes = size_bytes

    def expect_memory(self, size_bytes: int) -> None:
        """Take this much in advance, so that the read does not run short halfway."""
        with self._memory_lock:
            self._advance_bytes = max(self._advance_bytes, min(size_bytes, self.memory_limit_bytes))
            self._take_up_to(self._advance_bytes)

    def commit(self) -> None:
        """The reply has begun: the read cannot start again, and needs no advance of memory."""
        self._can_restart = False
        self._advance_bytes = 0
        self.release(0)

    def reserve(self, size_bytes: int) -> None:
        with self._memory_lock:
            needed_bytes = self.memory_bytes + size_bytes
            if needed_bytes > self.memory_limit_bytes:
                raise over_cap(
                    f"needs at least {format_bytes(needed_bytes)} of memory",
                    "max_query_memory",
                    format_bytes(self.memory_limit_bytes),
                    "Aggregate before joining, add a label filter, lengthen the step",
                )
            self._take_up_to(needed_bytes)
            super().reserve(size_bytes)

    def release(self, size_bytes: int) -> None:
        with self._memory_lock:
            super().release(size_bytes)
            spare_bytes = self._taken_bytes - max(self.memory_bytes, self._advance_bytes, 0)
            if spare_bytes > 0:
                self._taken_bytes -= spare_bytes
                self._pool.give_back(spare_bytes)

    def close(self) -> None:
        self._is_closed = True
        self._advance_bytes = 0
        self.release(self.memory_bytes)

    def _take_up_to(self, total_bytes: int) -> None:
        missing_bytes = total_bytes - self._taken_bytes
        if missing_bytes <= 0:
            return
        if self._is_closed:
            # A straggling thread: nobody would give this memory back.
            raise QueryCancelledError("query was cancelled")
        if not self._pool.try_take(missing_bytes, self._may_use_reserve):
            if self._can_restart:
                raise MemoryIsShort(total_bytes)
            self._wait_while_streaming(missing_bytes)
        self._taken_bytes = total_bytes

    def _wait_while_streaming(self, size_bytes: int) -> None:
        give_up_at = time.monotonic() + _STREAMING_MEMORY_WAIT_SECONDS

        def check() -> None:
            self._raise_if_unwanted()
            if time.monotonic() > give_up_at:
                raise RetryLaterError("Other reads are using all of read_memory. Try again shortly.")

        self._pool.take(size_bytes, True, check)
