"""One execution of a read, which several identical requests may wait for.

`advance` is called by one thread at a time. Once the read is answered, several may make pieces of its reply.
`stop` and the properties are for any thread: `_lock` settles who frees what the run holds.
"""

import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from enum import IntEnum, auto

from prometheus_client import Counter

from promlake.common import work
from promlake.common.errors import PromlakeError, QueryCancelledError, RetryLaterError, UnreachableError
from promlake.common.units import MIB
from promlake.query.meter import Cost, Meter
from promlake.storage.read.reader import Readable, Reader
from promlake.storage.read.restricted_reader import RestrictedReader
from promlake.storage.read.team_reader import TeamReader

from .lanes import SMALL_LOOKUP_SECONDS, FairQueue, Lane, Lanes, Size, lane_of, size_of
from .memory import MemoryPool
from .metering import GuardedMeter, MemoryIsShort, Overran
from .pacing import Pacer
from .pieces import Pieces
from .prices import Price, estimated_seconds, is_cheap_lookup
from .read import Attempt, Kind, Read, SelectorRange
from .refusals import check_blocked, check_scanned
from .requester import Requester
from .settings import GuardSettings

Observer = Callable[[Kind, str, Sequence[SelectorRange]], None]

_UNREACHABLE = "Some of the data cannot be reached. Try again shortly, or ask this server's operator."
# A longer text takes too long to parse among the small reads.
_SMALL_TEXT_CHARACTERS = 16_384
# Paced replies leave slowly, and would pile up if new background reads kept starting.
_BACKGROUND_UNSENT_BYTES = 32 * MIB
_POLL_SECONDS = 0.02
# A refusal tells its estimate, and a query adds up those of several selectors.
_SELECTORS_TO_REACH_CAP = 16


class RunState(IntEnum):
    """A run takes these in order. If it lets go of its attempt, it goes back from ESTIMATED to COUNTED."""

    NEW = auto()
    PARSED = auto()
    COUNTED = auto()
    ESTIMATED = auto()
    ANSWERED = auto()


@dataclass(slots=True)
class RunContext:
    """What all runs share. `is_remote`: the store's readers wait for other machines."""

    _store: Readable
    is_remote: bool
    settings: GuardSettings
    pool: MemoryPool
    lanes: Lanes
    pacer: Pacer
    restarts: Counter
    observers: list[Observer] = field(default_factory=list)

    @property
    def change_count(self) -> int:
        return self._store.change_count

    def reader(self, client: Requester, meter: Meter) -> Reader:
        """The only way to the store, so that no read can forget its client's view."""
        within = client.view.selectors if client.view else ()
        reader = self._store.reader(checkpoint=meter.checkpoint)
        if client.view and client.view.is_of_team:
            return TeamReader(reader, within, self.settings.max_query_samples // _SELECTORS_TO_REACH_CAP)
        return RestrictedReader(reader, within) if within else reader


class Run:
    """`is_flood`: it is one of a flood of lookups."""

    def __init__(self, read: Read, client: Requester, context: RunContext, is_flood: bool = False) -> None:
        self.read, self.client, self.context = read, client, context
        self._settings, self._is_flood = context.settings, is_flood
        # Raises to stop a rule. Other requests watch their own time on the event loop, and call `stop`.
        self.check_rule: Callable[[], object] = lambda: None
        self.state = RunState.NEW
        # None until its series are counted. It never falls, so a run cannot move back and forth.
        self.price: Price | None = None
        # A read with a catch-all selector counts as wide until its count shows that it is not.
        self.has_catch_all = self.is_wide = False
        self.is_admitted = read.kind.is_internal
        self.queue = self._choose_queue()
        # Once answered: the whole reply, or its start.
        self.pieces: Pieces | None = None

        self._series = 0
        self._answer: Iterable[bytes] = ()
        self._attempt: Attempt | None = None
        self._meter: GuardedMeter | None = None
        self._abandoned_seconds = 0.0
        self._memory_hint_bytes = 0

        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._threads_inside = 0
        self._entered_at = self._earlier_running_seconds = 0.0

    @property
    def seconds(self) -> float:
        """What it has cost so far, in seconds of work."""
        return self._abandoned_seconds + (meter.seconds if (meter := self._meter) else 0)

    @property
    def cost(self) -> Cost:
        return meter.cost if (meter := self._meter) else Cost()

    @property
    def is_current(self) -> bool:
        """Whether its answer is still to come, and will include every write acknowledged until now."""
        attempt = self._attempt
        is_fresh = attempt is None or attempt.change_count == self.context.change_count
        return is_fresh and self.state is not RunState.ANSWERED and not self._stopped.is_set()

    @property
    def is_running(self) -> bool:
        return self._threads_inside > 0

    def running_seconds(self) -> float:
        """For how long it has had a thread, pauses included."""
        with self._lock:
            latest_seconds = time.monotonic() - self._entered_at if self._threads_inside else 0
            return self._earlier_running_seconds + latest_seconds

    def advance(self, will_wait: bool = False) -> RunState:
        """Take steps until it is answered, belongs in another `queue`, or must be admitted at its `price`.

        A small read takes them all in one call. With `will_wait`, the next call will not follow at once.
        """
        queue = self.queue
        turns = self.context.lanes.turns.get(queue)
        with turns.taken() if turns else nullcontext(), self._inside():
            try:
                self._take_steps(queue)
            except Overran:
                self._restart("slow", queue.overrun_seconds)
            except work.ViewLost:
                self._restart("slow", 0)
            except MemoryIsShort as short:
                self._memory_hint_bytes = max(short.needed_bytes, 2 * self._memory_hint_bytes)
                # At a price that keeps it from waiting for memory among the small reads.
                self._restart("memory", 2 * SMALL_LOOKUP_SECONDS)
            if self.state is RunState.ANSWERED:
                return self.state
            # A read that waits holds nothing. An estimate is costly, so one that need not wait is kept.
            if self.state is not RunState.ESTIMATED or will_wait or not self.queue.has_room:
                self._abandon_attempt()
            return self.state

    def next_piece(self, pieces: Pieces | None) -> Pieces:
        """The next piece of a long reply. With None, the start of another copy of it."""
        with self._inside():
            assert self._meter
            with self._meter.working(self.queue):
                self._meter.checkpoint()
                if pieces is None:
                    return self._first_piece(self._meter)
                pieces.advance()
                return pieces

    def stop(self, may_block: bool = False) -> None:
        """If threads are at work on it, the last one to leave frees what it holds."""
        with self._lock:
            must_free = not self._stopped.is_set() and not self._threads_inside and self._attempt is not None
            self._stopped.set()
            if must_free and not may_block:
                # Freeing may close files or end a process.
                self.queue.threads.submit(self._free)
        if must_free and may_block:
            self._free()

    def _take_steps(self, queue: FairQueue) -> None:
        if queue.lane is Lane.BACKGROUND and queue.size is not Size.SMALL:
            while sum(list(queue.unsent_bytes.values())) > _BACKGROUND_UNSENT_BYTES:
                if self._stopped.wait(_POLL_SECONDS):
                    break
        meter = self._meter = self._meter or self._new_meter()
        with meter.working(queue):
            while self.state is not RunState.ANSWERED and self.queue is queue and self._may_go_on():
                meter.checkpoint()
                match self.state:
                    case RunState.NEW:
                        self._parse()
                    case RunState.PARSED:
                        self._count(self._current_attempt(meter))
                    case RunState.COUNTED:
                        self._estimate(self._current_attempt(meter))
                    case RunState.ESTIMATED:
                        self._work(self._current_attempt(meter), meter)
                self.state = RunState(self.state + 1)
                self.queue = self._choose_queue()

    def _may_go_on(self) -> bool:
        """Admission is a trip to the event loop, which small reads are spared."""
        if self.price is None or self.is_admitted:
            return True
        if self.read.kind.is_lookup:
            return is_cheap_lookup(self.read.kind, self.price, self._settings)
        # Its budget was checked on arrival, and is charged at the end.
        return self.queue.size is Size.SMALL and not self.is_wide

    def _choose_queue(self) -> FairQueue:
        kind = self.read.kind
        must_give_way = self._is_flood or (self.has_catch_all if kind.is_lookup else self.is_wide)
        if self.price is not None or kind is Kind.RULE:
            size = size_of(kind, self.price.seconds if self.price else 0)
            must_give_way |= kind.is_lookup and size is not Size.SMALL
        else:
            is_long = len(self.read.text) > _SMALL_TEXT_CHARACTERS and kind is not Kind.FORWARDED
            size = Size.MEDIUM if is_long else Size.SMALL
        return self.context.lanes.queues[lane_of(kind, size, self.client.is_alert, must_give_way), size]

    def _parse(self) -> None:
        read = self.read
        read.ranges = read.parse()
        if not read.kind.is_internal:
            check_blocked(read, self.context.settings)
            # Even counting a catch-all may mean a pass over the whole index, so that gives way too.
            self.has_catch_all = self.is_wide = any(map(read.is_catch_all, read.ranges))
        for observer in self.context.observers:
            observer(read.kind, read.text, read.ranges)

    def _count(self, attempt: Attempt) -> None:
        self._series, catch_all_series = self.read.count(attempt)
        attempt.series = self._series
        self.is_wide &= catch_all_series > self._settings.wide_read_series
        self._reprice(Cost(series=self._series))

    def _estimate(self, attempt: Attempt) -> None:
        attempt.estimate = self.read.estimate(attempt)
        self._reprice(attempt.estimate)

    def _work(self, attempt: Attempt, meter: GuardedMeter) -> None:
        meter.expect_memory(attempt.estimate.memory_bytes)
        self._answer = self.read.answer(attempt)
        self.pieces = self._first_piece(meter)
        attempt.resources.callback(self.pieces.close)
        attempt.prepared = None
        meter.commit()
        if not self.pieces.is_whole:
            self.queue.unsent_bytes[self] = meter.memory_bytes
            attempt.resources.callback(self.queue.unsent_bytes.pop, self)

    def _first_piece(self, meter: GuardedMeter) -> Pieces:
        may_gzip = self.client.accepts_gzip and self.read.may_compress
        return Pieces(self._answer, may_gzip, meter.checkpoint, meter.max_reply_bytes)

    def _new_meter(self) -> GuardedMeter:
        pool, pacer, is_remote = self.context.pool, self.context.pacer, self.context.is_remote
        return GuardedMeter(
            self.read.kind, self._settings, pool, pacer, is_remote, self._stopped, self.check_rule
        )

    def _current_attempt(self, meter: GuardedMeter) -> Attempt:
        if self._attempt is None:
            if self._memory_hint_bytes:
                meter.wait_for_memory(self._memory_hint_bytes)
            attempt = self._attempt = Attempt(meter, self._settings, self._series, self.context.change_count)
            attempt.reader = attempt.resources.enter_context(self.context.reader(self.client, meter))
        return self._attempt

    def _reprice(self, estimate: Cost) -> None:
        check_scanned(estimate, self._settings, is_estimate=True)
        self._raise_price(estimated_seconds(self.read.kind, estimate))

    def _raise_price(self, seconds: float) -> None:
        self.price = Price(max(seconds, self.price.seconds if self.price else 0), self.is_wide)

    def _restart(self, reason: str, least_price_seconds: float) -> None:
        self.context.restarts.labels(reason).inc()
        self._abandon_attempt()
        self._raise_price(least_price_seconds)
        self.queue = self._choose_queue()

    def _abandon_attempt(self) -> None:
        self._free()
        self._abandoned_seconds, self._meter = self.seconds, None
        self.state = min(self.state, RunState.COUNTED)

    def _free(self) -> None:
        attempt, self._attempt, self._answer = self._attempt, None, ()
        try:
            if attempt is not None:
                attempt.close()
        finally:
            if self._meter is not None:
                self._meter.close()

    @contextmanager
    def _inside(self) -> Iterator[None]:
        """Counts the threads at work on it."""
        with self._lock:
            if self._stopped.is_set():
                raise QueryCancelledError("query was cancelled")
            if not self._threads_inside:
                self._entered_at = time.monotonic()
            self._threads_inside += 1
        try:
            yield
        except BaseException as error:
            if isinstance(error, PromlakeError):
                # The frames hold the read's arrays, and an error can outlive the read by far.
                traceback.clear_frames(error.__traceback__)
            # A piece that fails is one client's loss. Before the answer, a failure is everybody's.
            if self.state is not RunState.ANSWERED:
                self._stopped.set()
            if isinstance(error, UnreachableError) and self.client.view and self.client.view.is_of_team:
                raise RetryLaterError(_UNREACHABLE, error.retry_after_seconds) from error
            raise
        finally:
            with self._lock:
                self._threads_inside -= 1
                if is_last := not self._threads_inside:
                    self._earlier_running_seconds += time.monotonic() - self._entered_at
                # A rule goes on using its result.
                if self.pieces and self.pieces.is_whole and self.read.kind is not Kind.RULE:
                    self._stopped.set()
                must_free = is_last and self._stopped.is_set()
            if must_free:
                self._free()
