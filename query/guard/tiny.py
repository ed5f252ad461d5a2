"""Answers a tiny read at once, on the event loop, where a trip to a thread would cost more than the read.

That loop also takes the writes. So the attempt never waits, for a file or for a lock, and has a small budget.
Whatever it cannot finish starts again as a `Run`, which is also the only one to refuse a read.
"""

import asyncio
import time

from promlake.common import work
from promlake.common.errors import PromlakeError
from promlake.common.units import MIB
from promlake.query.meter import Cost, Meter

from .lanes import FairQueue
from .metering import CLOCK_TOLERANCE
from .pieces import PIECE_BYTES, Pieces
from .prices import estimated_seconds, work_seconds
from .read import Attempt, Read
from .refusals import check_blocked, check_scanned
from .requester import Requester
from .run import RunContext

_MOST_CHARACTERS = 4096
_MOST_PRICE_SECONDS = 0.003
_MOST_CPU_SECONDS = 0.01
_MOST_MEMORY_BYTES = 8 * MIB
_MOST_POINTS = PIECE_BYTES // 24
# For all tiny reads between two looks at the sockets. Any more go to the queues, where clients take turns.
_ROUND_SECONDS = 0.025
# A panel that is too large would be begun twice at each refresh.
_SPARED_SECONDS = 300
_MOST_SPARED = 1024


class TinyMeter(Meter):
    """It belongs to one thread, and raises TooLargeHere past its budget."""

    def __init__(self, context: RunContext) -> None:
        super().__init__()
        settings = context.settings
        self.max_samples, self.max_reply_bytes = settings.max_query_samples, settings.max_reply_size
        self.memory_limit_bytes = context.pool.max_read_bytes
        self.budget_bytes = min(_MOST_MEMORY_BYTES, self.memory_limit_bytes)
        self.started_cpu = time.thread_time()
        self._next_look = time.monotonic() + _MOST_CPU_SECONDS

    @property
    def max_threads(self) -> int:
        return 1

    def checkpoint(self) -> None:
        # The thread's own clock is a system call, and cannot be ahead of the other.
        if time.monotonic() > self._next_look:
            if (left := self.started_cpu + _MOST_CPU_SECONDS - time.thread_time()) <= 0:
                raise work.TooLargeHere
            self._next_look = time.monotonic() + left

    def reserve(self, size_bytes: int) -> None:
        self.memory_bytes += size_bytes
        if self.memory_bytes > self.peak_memory_bytes:
            self.peak_memory_bytes = self.memory_bytes
            if self.memory_bytes > self.budget_bytes:
                raise work.TooLargeHere

    def release(self, size_bytes: int) -> None:
        self.memory_bytes -= size_bytes


class TinyRun:
    """`pieces` is the whole reply, or None if it was given up. `seconds` is its cost either way."""

    pieces: Pieces | None = None
    seconds = 0.0
    cost = Cost()
    # Whether it was given up for a reason that will last.
    is_too_large = False

    def __init__(self, read: Read, client: Requester, context: RunContext) -> None:
        self._read, self._client, self._context = read, client, context

    def run(self) -> None:
        read, context, meter = self._read, self._context, TinyMeter(self._context)
        if not context.pool.try_take(meter.budget_bytes, may_use_reserve=True):
            return
        try:
            with work.working_for(meter, may_wait=False):
                self.pieces = self._answer(meter)
        except (work.TooSlowHere, PromlakeError) as error:
            self.is_too_large = isinstance(error, work.TooLargeHere)
        finally:
            context.pool.give_back(meter.budget_bytes)
        self.seconds = (time.thread_time() - meter.started_cpu) / CLOCK_TOLERANCE
        if self.pieces is not None:
            self.seconds = max(self.seconds, work_seconds(read.kind, self.cost))

    def _answer(self, meter: TinyMeter) -> Pieces:
        read, context, settings = self._read, self._context, self._context.settings
        read.ranges = read.parse()
        check_blocked(read, settings)
        if any(map(read.is_catch_all, read.ranges)):
            raise work.TooSlowHere
        attempt = Attempt(meter, settings, 0, 0)
        attempt.is_tiny = True
        with context.reader(self._client, meter) as attempt.reader:
            if read.kind.is_lookup:  # That is all its estimate. A query's selects its series anyway.
                attempt.series = read.count(attempt).series
            estimate = attempt.estimate = read.estimate(attempt)
            if (
                estimated_seconds(read.kind, estimate) > _MOST_PRICE_SECONDS
                or estimate.points > _MOST_POINTS
                or estimate.series > settings.max_reply_series
            ):
                raise work.TooLargeHere
            check_scanned(estimate, settings, is_estimate=True)
            may_gzip = self._client.accepts_gzip and read.may_compress
            pieces = Pieces(read.answer(attempt), may_gzip, meter.checkpoint, meter.max_reply_bytes)
            pieces.close()
        if not pieces.is_whole:
            raise work.TooLargeHere
        self.cost = meter.cost
        check_scanned(self.cost, settings, is_estimate=False)
        for observer in context.observers:
            observer(read.kind, read.text, read.ranges)
        return pieces


class TinyReads:
    """Decides which reads are tried at once. Used only on the event loop."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._round_seconds = 0.0
        # Until when each client's read, by their hash, goes straight to its lane. The oldest first.
        self._spared: dict[int, float] = {}

    @property
    def are_busy(self) -> bool:
        """Whether another has arrived at the same moment."""
        return self._round_seconds > 0

    def attempt(self, read: Read, client: Requester, queue: FairQueue) -> TinyRun | None:
        """`queue` is where it would wait, and it overtakes nobody there."""
        context, started = self._context, time.monotonic()
        key = hash((client.key, read.kind, read.text, read.step_ms))
        if (
            len(read.text) > _MOST_CHARACTERS
            or self._spared.get(key, 0) > started
            or context.is_remote
            or queue.queued
            or self._round_seconds > _ROUND_SECONDS
            or context.pacer.must_give_way(queue.priority)
        ):
            return None
        if not self.are_busy:
            asyncio.get_running_loop().call_soon(self._end_round)
        tiny = TinyRun(read, client, context)
        tiny.run()
        self._round_seconds += time.monotonic() - started
        if tiny.is_too_large:
            self._spared.pop(key, None)
            self._spared[key] = started + _SPARED_SECONDS
            if len(self._spared) > _MOST_SPARED:
                del self._spared[next(iter(self._spared))]
        return tiny

    def _end_round(self) -> None:
        self._round_seconds = 0.0
