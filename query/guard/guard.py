"""Takes each read through pricing, admission and a lane, and accounts for it."""

from __future__ import annotations

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import orjson
from prometheus_client import CollectorRegistry

from promlake.common.errors import OverLimitError, PromlakeError, QueryCancelledError
from promlake.common.units import milliseconds

from .blocklist import Blocklist
from .budgets import Budget, Budgets
from .client import Client
from .flights import Flight, Flights
from .lanes import Lanes
from .ledger import Ledger
from .memory import MemoryPool
from .metering import GuardedMeter, MemoryIsShort
from .metrics import GuardMetrics
from .prices import Price
from .read import Kind, Read, Scan
from .refusals import REFUSALS, SERVED, outcome_of
from .repeats import Repeats
from .reply import LongReply, Reply
from .run import Facilities, Observer, Run, is_cheap_lookup
from .settings import GuardSettings
from .ticket import Ticket, Timeouts, shown

if TYPE_CHECKING:
    from promlake.storage.read.reader import Readable, Reader

T = TypeVar("T")

logger = logging.getLogger(__name__)


class Guard:
    """`serve` must always be called on the same event loop. The other methods are for any thread."""

    def __init__(
        self,
        store: Readable,
        settings: GuardSettings,
        registry: CollectorRegistry | None,
        ingest_is_behind: Callable[[], bool],
        is_remote: bool = False,
    ) -> None:
        self.ledger = Ledger()
        pool, lanes = MemoryPool(settings), Lanes(settings, ingest_is_behind, is_remote)
        self._metrics = GuardMetrics(registry, lanes, pool, self.ledger)
        self._shared = Facilities(
            store, settings, Blocklist(settings.blocked_reads), pool, lanes, self._metrics
        )
        self._budgets = Budgets()
        self._repeats = Repeats()
        self._flights = Flights()
        self._is_closed = False

    @property
    def settings(self) -> GuardSettings:
        return self._shared.settings

    def reconfigure(self, settings: GuardSettings) -> None:
        """Reads in progress keep the caps that they began with."""
        self._shared.blocklist = Blocklist(settings.blocked_reads)
        self._shared.settings = settings
        self._shared.pool.reconfigure(settings)
        self._shared.lanes.reconfigure(settings)
        self._repeats.forget_verdicts()

    def observe(self, observer: Observer) -> None:
        self._shared.observers.append(observer)

    def close(self) -> None:
        self._is_closed = True
        for ticket in list(self.ledger.running.values()):
            if isinstance(ticket.work, Run):
                ticket.work.stop()
        self._shared.lanes.close()

    async def serve(self, client: Client, read: Read, timeout_ms: int | None = None) -> Reply:
        """Cancelling the calling task stops the work, unless an identical request still waits for it."""
        try:
            if not read.kind.is_lookup or read.topic is None:
                return await self._serve(client, read, timeout_ms)
            # Cheap lookups are never refused, so a crowd that loops on one is slowed down instead.
            with self._repeats.asking(client, read.topic) as is_crowd:
                is_slowed = is_crowd and not self.settings.rate_limits_observe_only
                if is_slowed:
                    await self._hold("repeated", in_step=True)
                return await self._serve(client, read, timeout_ms, is_slowed)
        except PromlakeError as error:
            is_refusal = outcome_of(error) in REFUSALS and read.kind is not Kind.FORWARDED
            if is_refusal and self._repeats.is_refused_often(client):
                await self._hold("refused")
            raise

    @contextmanager
    def run_rule(
        self,
        client: Client,
        text: str,
        scans: Sequence[Scan],
        work: Callable[[Reader, GuardedMeter], T],
        timeout_ms: int | None,
        stopping: threading.Event | None,
    ) -> Iterator[T]:
        """Runs on the calling thread, with no queue and no budget. The caps hold."""
        shared, lane = self._shared, self._shared.lanes.alert
        ticket = self._open(client, Kind.RULE, text, timeout_ms)
        ticket.lane = lane.name
        stopped = stopping or threading.Event()
        failure: BaseException | None = None
        try:
            shared.announce(Kind.RULE, text, scans)
            advance_bytes = 0
            while True:
                meter = GuardedMeter(
                    Kind.RULE, shared.settings, shared.pool, shared.lanes, stopped, ticket.check_wanted
                )
                ticket.work = meter
                with closing(meter), ExitStack() as resources:
                    try:
                        with meter.working(lane):
                            meter.wait_for_memory(advance_bytes)
                            reader = resources.enter_context(shared.store.reader(checkpoint=meter.checkpoint))
                            result = work(reader, meter)
                    except MemoryIsShort as short:
                        self._metrics.restarts.labels("memory").inc()
                        advance_bytes = max(short.needed_bytes, 2 * advance_bytes)
                        continue
                    meter.can_restart = False
                    yield result
                    return
        except BaseException as error:
            failure = error
            raise
        finally:
            if ticket.work is not None:
                self._metrics.count_scanned(ticket.work.cost)
            self._record(ticket, failure)

    async def _serve(
        self, client: Client, read: Read, timeout_ms: int | None, is_crowd: bool = False
    ) -> Reply:
        if self.ledger.running:
            # Even a refusal needs the event loop. If background work slows that down, connections pile up
            # unaccepted, and the cheap reads among them are never seen.
            self._shared.lanes.note_demand()
        ticket = self._open(client, read.kind, read.text, timeout_ms)
        flight = None
        try:
            price = self._repeats.recall(read.topic)
            if price is not None or not read.kind.is_lookup:
                self._check_budget(ticket, price or Price(0))
            flight = self._flights.join(
                read, client, partial(Run, read, client, self._shared, price, is_crowd)
            )
            ticket.work, ticket.is_follower = flight.run, flight.riders > 1
            ticket.follow(flight.run.running_seconds)
            if ticket.is_follower:
                self._metrics.shared.inc()
            async with ticket.waiting():
                reply = await self._fly(ticket, read, flight, is_remembered=price is not None)
        except BaseException as error:
            self._close(ticket, flight, error)
            raise
        if reply.body is not None:
            self._close(ticket, flight, None)
        return reply

    async def _fly(self, ticket: Ticket, read: Read, flight: Flight, is_remembered: bool) -> Reply:
        run, settings = flight.run, self.settings
        while not flight.is_answered:
            if run.price is not None:
                if not is_remembered and run.lane is not self._shared.lanes.quick:
                    self._repeats.remember(read.topic, run.price)
                self._admit(ticket, run.price)
                run.is_admitted = True
            ticket.lane = run.lane.name
            try:
                await flight.advance(ticket.client)
            except OverLimitError as error:
                if settings is self.settings:
                    self._repeats.remember(read.topic, error)
                raise

        assert run.pieces
        ticket.lane = run.lane.name
        if run.is_whole:
            ticket.reply_bytes = run.pieces.plain_bytes
            return Reply(run.pieces.current, run.pieces.is_gzip)
        pieces = flight.take_first_pieces()
        if pieces is None:
            start_copy = partial(run.more_pieces, None)
            pieces = await asyncio.wrap_future(run.lane.senders.submit(ticket.client.key, start_copy))
        return LongReply(
            run, pieces, ticket, self._shared.pool, settings, partial(self._close, ticket, flight)
        )

    def _open(self, client: Client, kind: Kind, text: str, timeout_ms: int | None) -> Ticket:
        if self._is_closed:
            raise QueryCancelledError("the server is shutting down")
        timeouts = Timeouts(
            milliseconds(self.settings.query_timeout), milliseconds(self.settings.queue_timeout)
        )
        if timeout_ms is not None:
            timeouts = timeouts._replace(request_ms=timeout_ms)
        ticket = Ticket(client, kind, text, timeouts)
        self.ledger.running[ticket.id] = ticket
        return ticket

    def _admit(self, ticket: Ticket, price: Price) -> None:
        """Charge the estimate now, so that many requests at once cannot all pass on the same tokens."""
        if ticket.charged is None:
            self._check_budget(ticket, price)
        self._charge(ticket, price)

    def _check_budget(self, ticket: Ticket, price: Price) -> None:
        settings, budget = self.settings, Budget.of(ticket.client, ticket.kind)
        if ticket.is_exempt or is_cheap_lookup(ticket.kind, price, settings):
            return
        refusal = self._budgets.refusal(ticket.client, budget, price, settings)
        if refusal is None:
            return
        if not settings.rate_limits_observe_only:
            self._metrics.over_budget.labels(budget, "refused").inc()
            raise refusal
        # It goes uncharged, as a refused read would, so that the log shows what enforcing would do.
        ticket.is_exempt = True
        self._metrics.over_budget.labels(budget, "observed").inc()
        if self._repeats.may_log():
            logger.warning("would refuse: %s", _json(ticket, error=str(refusal)))

    def _charge(self, ticket: Ticket, price: Price) -> None:
        """Replace the earlier charge, if any."""
        if ticket.is_exempt:
            return
        settings, budget = self.settings, Budget.of(ticket.client, ticket.kind)
        if earlier := ticket.charged:
            self._budgets.spend(ticket.client, budget, Price(-earlier.seconds, earlier.is_wide), settings)
            ticket.charged = None
        if not is_cheap_lookup(ticket.kind, price, settings):
            self._budgets.spend(ticket.client, budget, price, settings)
            ticket.charged = price

    def _close(self, ticket: Ticket, flight: Flight | None, error: BaseException | None) -> None:
        if flight is not None:
            ticket.prepaid_seconds, flight.paid_seconds = flight.paid_seconds, flight.run.seconds
            self._charge(ticket, Price(ticket.seconds, flight.run.is_wide))
            self._flights.leave(flight)
            if not flight.riders:
                self._metrics.count_scanned(flight.run.cost)
                if error is not None:
                    self.ledger.keep_listed(ticket, flight.run.is_running)
        self._record(ticket, error)

    def _record(self, ticket: Ticket, error: BaseException | None) -> None:
        del self.ledger.running[ticket.id]
        metrics, outcome, seconds = self._metrics, outcome_of(error), ticket.seconds
        message = shown(str(error)) if isinstance(error, PromlakeError) else ""
        metrics.reads.labels(ticket.kind, outcome).inc()
        if outcome == SERVED:
            metrics.by_lane.labels(ticket.lane).inc()
        if seconds:
            self.ledger.expensive.add(ticket, seconds, outcome, message)
            metrics.cost.labels(ticket.kind).inc(seconds)
            metrics.reply_bytes.inc(ticket.reply_bytes)

        elapsed_seconds = time.monotonic() - ticket.started
        if outcome in REFUSALS:
            self.ledger.refused.add(ticket, 1, outcome, message)
        else:
            metrics.duration.labels(ticket.kind).observe(elapsed_seconds)
        if 0 < self.settings.slow_query_threshold.total_seconds() < elapsed_seconds:
            metrics.slow.inc()
            logger.warning("slow query: %s", _json(ticket, outcome=outcome))

    async def _hold(self, reason: str, in_step: bool = False) -> None:
        """Requests that are held in step wake together, and so share one run."""
        if seconds := self.settings.repeat_delay.total_seconds():
            self._metrics.held.labels(reason).inc()
            await asyncio.sleep(seconds - time.monotonic() % seconds if in_step else seconds)


def _json(ticket: Ticket, **details: str) -> str:
    """One line, whatever the query and the headers hold."""
    return orjson.dumps(ticket.describe() | details).decode()
