"""One execution of a read, on the lanes' threads. Several identical requests may wait for it."""

from __future__ import annotations

import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from promlake.common.errors import PromlakeError, QueryCancelledError
from promlake.query.meter import Cost

from .blocklist import Blocklist
from .client import Client
from .lanes import QUICK_LOOKUP_SECONDS, Lane, Lanes
from .memory import MemoryPool
from .metering import GuardedMeter, MemoryIsShort, OutgrewLane
from .metrics import GuardMetrics
from .pieces import Pieces
from .prices import Price, estimated_seconds
from .read import Answer, Kind, Plan, Read, Scan, Survey
from .refusals import check_scanned
from .settings import GuardSettings

if TYPE_CHECKING:
    from promlake.storage.read.reader import Readable, Reader

Observer = Callable[[Kind, str, Sequence[Scan]], None]

# A long text takes long to parse, so it is kept out of the quick lane.
_QUICK_TEXT_CHARACTERS = 16_384
_POLL_SECONDS = 0.02


@dataclass(slots=True)
class Facilities:
    """What all runs share."""

    store: Readable
    settings: GuardSettings
    blocklist: Blocklist
    pool: MemoryPool
    lanes: Lanes
    metrics: GuardMetrics
    observers: list[Observer] = field(default_factory=list)

    def announce(self, kind: Kind, text: str, scans: Sequence[Scan]) -> None:
        for observer in self.observers:
            observer(kind, text, scans)


def is_cheap_lookup(kind: Kind, price: Price, settings: GuardSettings) -> bool:
    return kind.is_lookup and not price.is_wide and price.seconds < settings.cheap_lookup_cost


class Run:
    """Each call of `advance` either answers, or leaves a higher `price` and the `lane` to continue in.

    A cheap read is parsed, priced and answered in one call. Any other waits to be admitted.
    """

    def __init__(
        self, read: Read, client: Client, facilities: Facilities, known_price: Price | None, is_crowd: bool
    ) -> None:
        self.kind = read.kind
        self.price = known_price
        self.is_admitted = False
        # It will wait for an identical run to end, even if its lane has room.
        self.must_wait = False
        self.meter: GuardedMeter | None = None
        # Set once answered: the whole reply, or its start.
        self.pieces: Pieces | None = None
        self.is_whole = False
        self._read = read
        self._client = client
        self._facilities = facilities
        self._settings = facilities.settings
        self._scans: Sequence[Scan] | None = None
        self._has_catch_all = False
        self._survey: Survey | None = None
        self._memory_hint_bytes = 0
        # Of abandoned attempts.
        self._unmetered_seconds = 0.0

        # The current attempt.
        self._resources = ExitStack()
        self._reader: Reader | None = None
        self._plan: Plan | None = None
        self._answer: Answer | None = None
        self._change_count: int | None = None

        self._lock = threading.Lock()
        self._threads_inside = 0
        self._entered_at = self._earlier_running_seconds = 0.0
        self._stopped = threading.Event()

        lanes = facilities.lanes
        self._entrance = lanes.entrance_for(read.kind)
        if read.kind is Kind.FORWARDED:
            self.lane = self._entrance
        elif known_price is not None:
            self.lane = lanes.lane_for(read.kind, known_price, client.is_alert)
        elif is_crowd:
            self.lane = lanes.lookup
        else:
            self.lane = lanes.quick if len(read.text) <= _QUICK_TEXT_CHARACTERS else lanes.medium

    @property
    def seconds(self) -> float:
        """What it has cost so far."""
        return self._unmetered_seconds + (meter.seconds if (meter := self.meter) else 0)

    @property
    def cost(self) -> Cost:
        return meter.cost if (meter := self.meter) else Cost()

    @property
    def is_wide(self) -> bool:
        """A read with a catch-all selector counts as wide until a survey shows that it is not."""
        if self._survey is not None:
            return self._survey.catch_all_series > self._settings.wide_read_series
        return self._has_catch_all

    @property
    def is_current(self) -> bool:
        """Whether its answer will include every write acknowledged until now."""
        return self._change_count in (None, self._facilities.store.change_count)

    def is_running(self) -> bool:
        return self._threads_inside > 0

    def running_seconds(self) -> float:
        """For how long it has had a thread, pauses included."""
        with self._lock:
            latest_seconds = time.monotonic() - self._entered_at if self._threads_inside else 0
            return self._earlier_running_seconds + latest_seconds

    def advance(self) -> None:
        lane = self.lane
        with self._facilities.lanes.turn_in(lane), self._inside():
            try:
                self._advance(lane)
            except OutgrewLane:
                self._restart("slow", lane.overrun_seconds)
            except MemoryIsShort as short:
                self._memory_hint_bytes = max(short.needed_bytes, 2 * self._memory_hint_bytes)
                self._restart("memory", 2 * QUICK_LOOKUP_SECONDS)

    def more_pieces(self, pieces: Pieces | None) -> Pieces:
        """The next piece of a long reply. With None, the start of another copy of it."""
        with self._inside():
            assert self.meter and self._answer
            with self.meter.working(self.lane):
                self.meter.checkpoint()
                if pieces is None:
                    return self._first_piece(self._answer, self.meter)
                pieces.advance()
                return pieces

    def stop(self) -> None:
        """Never blocks. The last thread to leave frees what the run holds."""
        with self._lock:
            if self._stopped.is_set():
                return
            self._stopped.set()
            if not self._threads_inside and self.meter is not None and not self.is_whole:
                self._facilities.lanes.cleaner.submit(None, self._free)

    def _advance(self, lane: Lane) -> None:
        read, lanes = self._read, self._facilities.lanes
        meter = self.meter or self._new_meter()
        if self._scans is None:
            with meter.working(lane):
                self._scans = self._parse()
            if self._has_catch_all and lane is lanes.quick and not self._client.is_alert:
                # Even counting may mean a pass over the whole index.
                self.lane = lanes.pricing
                return
        while lane.is_backed_up and not self._stopped.wait(_POLL_SECONDS):
            pass
        with meter.working(lane):
            meter.checkpoint()
            reader = self._reader or self._open_reader(meter)
            if self._survey is None:
                self._survey = read.survey(reader, self._scans, self._settings)
                self._reprice(Cost(series=self._survey.series))
            if self._plan is None and (self.lane is self._entrance or self._may_work_in(lane)):
                self._plan = read.plan(reader, meter, self._survey, self._settings)
                self._reprice(self._plan.estimate)
            if self._plan is not None and self._may_work_in(lane):
                self._work(self._plan, meter)
                return
        if self._plan is None or self.must_wait or not self.lane.workers.has_room:
            # A waiting read holds nothing.
            self._abandon()

    def _parse(self) -> Sequence[Scan]:
        read = self._read
        scans = read.parse()
        if read.kind is not Kind.FORWARDED:
            self._facilities.blocklist.check(read.text, scans)
        self._facilities.announce(read.kind, read.text, scans)
        self._has_catch_all = any(map(read.is_catch_all, scans))
        return scans

    def _new_meter(self) -> GuardedMeter:
        shared = self._facilities
        self.meter = GuardedMeter(self._read.kind, self._settings, shared.pool, shared.lanes, self._stopped)
        self._resources.callback(self.meter.close)
        return self.meter

    def _open_reader(self, meter: GuardedMeter) -> Reader:
        if self._memory_hint_bytes:
            meter.wait_for_memory(self._memory_hint_bytes)
        store = self._facilities.store
        self._change_count = store.change_count
        reader = self._reader = self._resources.enter_context(store.reader(checkpoint=meter.checkpoint))
        return reader

    def _reprice(self, estimate: Cost) -> None:
        check_scanned(estimate, self._settings, is_estimate=True)
        self._raise_price(estimated_seconds(self._read.kind, estimate))

    def _raise_price(self, seconds: float) -> None:
        """It never falls, so a read cannot go back and forth between lanes."""
        self.price = Price(max(seconds, self.price.seconds if self.price else 0), self.is_wide)
        self.lane = self._facilities.lanes.lane_for(self._read.kind, self.price, self._client.is_alert)

    def _may_work_in(self, lane: Lane) -> bool:
        if self.price is None or self.lane is not self._entrance:
            return self.is_admitted and self.lane is lane
        # A query's budget was checked on arrival.
        kind = self._read.kind
        return self.is_admitted or not kind.is_lookup or is_cheap_lookup(kind, self.price, self._settings)

    def _work(self, plan: Plan, meter: GuardedMeter) -> None:
        meter.expect_memory(plan.estimate.memory_bytes)
        self._answer = plan.work()
        pieces = self._first_piece(self._answer, meter)
        self._resources.callback(pieces.close)
        self._plan = None
        meter.can_restart = False
        meter.return_advance()
        self.is_whole = pieces.is_finished
        if self.is_whole:
            self._free()
        else:
            self.lane.unsent_bytes[self] = meter.memory_bytes
            self._resources.callback(self.lane.unsent_bytes.pop, self)
        self.pieces = pieces

    def _first_piece(self, answer: Answer, meter: GuardedMeter) -> Pieces:
        return Pieces(answer(), self._client.accepts_gzip, meter.checkpoint, meter.max_reply_bytes)

    def _restart(self, reason: str, at_least_seconds: float) -> None:
        self._facilities.metrics.restarts.labels(reason).inc()
        self._abandon()
        self._raise_price(at_least_seconds)

    def _abandon(self) -> None:
        self._free()
        self._unmetered_seconds, self.meter = self.seconds, None
        self._change_count = None

    def _free(self) -> None:
        self._reader = self._plan = self._answer = None
        self._resources.close()

    @contextmanager
    def _inside(self) -> Iterator[None]:
        with self._lock:
            if self._stopped.is_set():
                raise QueryCancelledError("query was cancelled")
            if not self._threads_inside:
                self._entered_at = time.monotonic()
            self._threads_inside += 1
        try:
            yield
        except PromlakeError as error:
            # The frames hold the read's arrays, and an error can outlive the read by far.
            traceback.clear_frames(error.__traceback__)
            raise
        finally:
            with self._lock:
                self._threads_inside -= 1
                if not self._threads_inside:
                    self._earlier_running_seconds += time.monotonic() - self._entered_at
                is_last = self._stopped.is_set() and not self._threads_inside
            if is_last:
                self._free()
