"""Takes each read through admission and its lanes, and accounts for it.

`serve` must always be called on the same event loop, which owns the budgets and the shared runs. The other
public methods are for any thread.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial

import orjson
from prometheus_client import CollectorRegistry

from promlake.common.errors import PromlakeError, QueryCancelledError
from promlake.storage.read.reader import Readable

from .budgets import Budgets
from .lanes import Lanes, Size, lane_of
from .ledger import Ledger
from .loops import FloodKeys, Loops, flood_keys
from .memory import MemoryPool
from .metrics import GuardMetrics
from .pacing import Pacer
from .prices import Price, is_cheap_lookup, reply_seconds
from .read import Kind, Read
from .refusals import REFUSALS, outcome_of
from .reply import LongReply, Reply
from .request import ReadRequest, shown
from .requester import Requester
from .run import Observer, Run, RunContext, RunState
from .settings import GuardSettings
from .sharing import SharedRun
from .tiny import TinyReads, TinyRun

logger = logging.getLogger(__name__)

_FREE = Price(0)


class Guard:
    """`is_remote`: the store's readers wait for other machines, as on a query node."""

    def __init__(
        self,
        store: Readable,
        settings: GuardSettings,
        registry: CollectorRegistry | None,
        ingest_is_behind: Callable[[], bool],
        is_remote: bool,
    ) -> None:
        self.settings, self.ledger = settings, Ledger()
        pool, lanes = MemoryPool(settings), Lanes(settings, is_remote)
        pacer = Pacer(settings.wide_read_share, ingest_is_behind)
        self._metrics = GuardMetrics(registry, lanes, pacer, pool, self.ledger)
        self._context = RunContext(store, is_remote, settings, pool, lanes, pacer, self._metrics.restarts)
        self._budgets, self._loops = Budgets(), Loops()
        self._tiny_reads = TinyReads(self._context)
        self._latest_runs: dict[Hashable, SharedRun] = {}
        self._is_closed = False

    def reconfigure(self, settings: GuardSettings) -> None:
        """Reads in progress keep the caps that they began with."""
        context = self._context
        self.settings = context.settings = settings
        context.pacer.background_share = settings.wide_read_share
        context.pool.reconfigure(settings)
        context.lanes.reconfigure(settings)

    def observe(self, observer: Observer) -> None:
        """Call `observer(kind, text, ranges)` for every read that is parsed. It must not wait."""
        self._context.observers.append(observer)

    def close(self) -> None:
        """Stop the reads that are being served, and wait for their threads. Rules stop their own."""
        self._is_closed = True
        for request in list(self.ledger.running.values()):
            if request.run is not None and request.kind is not Kind.RULE:
                request.run.stop()
        self._context.lanes.close()

    async def serve(self, client: Requester, read: Read, timeout_ms: int | None = None) -> Reply:
        """Cancelling the calling task stops the work, unless an identical request still waits for it."""
        keys = flood_keys(client, read) if read.kind.is_lookup else ()
        is_flood = bool(keys) and self._loops.begin_lookup(keys)
        try:
            try:
                if is_flood := is_flood and not self.settings.rate_limits_observe_only:
                    await self._hold("repeated", in_step=True)
                return await self._serve(client, read, timeout_ms, keys, is_flood)
            finally:
                self._loops.end_lookup(keys)
        except PromlakeError as error:
            is_refusal = outcome_of(error) in REFUSALS and not read.kind.is_internal
            if is_refusal and self._loops.is_refused_often(client):
                await self._hold("refused")
            raise

    @contextmanager
    def run_here(
        self, client: Requester, read: Read, timeout_ms: int | None, stopping: threading.Event | None
    ) -> Iterator[None]:
        """A rule's read, on the calling thread and in no queue. Unless tiny, it holds memory in the block."""
        request = self._open(client, read, timeout_ms)

        def check_wanted() -> None:
            if stopping is not None and stopping.is_set():
                raise QueryCancelledError("query was cancelled")
            request.check_wanted()

        failure: BaseException | None = None
        try:
            check_wanted()
            if not (read.may_be_tiny and self._answer_rule_at_once(request, read)):
                request.follow(run := Run(read, client, self._context))
                run.check_rule = check_wanted
                while run.advance() is not RunState.ANSWERED:
                    pass
            yield
        except BaseException as error:
            failure = error
            raise
        finally:
            if request.run is not None:
                request.run.stop(may_block=True)
                self._metrics.count_scanned(request.run.cost)
            self._record(request, failure)
            # Left in a cycle, the read would keep flushed heads until the garbage collector came by.
            request.run = failure = None

    async def _serve(
        self, client: Requester, read: Read, timeout_ms: int | None, keys: FloodKeys, is_flood: bool
    ) -> Reply:
        if self.ledger.running:
            # Even a refusal needs the event loop. If background work slows that down, connections pile up
            # unaccepted, and the cheap reads among them are never seen.
            self._context.pacer.note_demand()
        request, shared = self._open(client, read, timeout_ms), None
        request.flood_keys = keys
        try:
            # A lookup may turn out to be cheap, and so pass on an empty budget.
            if not read.kind.is_lookup:
                self._check_budget(request, _FREE)
            if read.may_be_tiny and not is_flood and (reply := self._answer_at_once(request, read)):
                self._record(request, None)
                return reply
            shared = self._join(request, read, is_flood)
            run, state = shared.run, None
            while state is not RunState.ANSWERED:
                if run.price is not None:
                    # The estimate is charged now, so that many at once cannot all pass on the same tokens.
                    if request.charged is None:
                        self._check_budget(request, run.price)
                    self._charge(request, run.price)
                    run.is_admitted = True
                state = await request.wait_for(shared.next_step(client), request.check_wanted)

            assert run.pieces
            if not run.pieces.is_whole:
                shared.release_latecomers()
                return LongReply(request, run, partial(self._close, request, shared))
        except BaseException as error:
            self._close(request, shared, error)
            raise
        request.reply_bytes = run.pieces.plain_bytes
        self._close(request, shared, None)
        return Reply(run.pieces.current, run.pieces.is_gzip, request.settings)

    def _answer_at_once(self, request: ReadRequest, read: Read) -> Reply | None:
        """It is charged afterwards."""
        client, kind, context = request.client, read.kind, self._context
        if kind.is_lookup and self._tiny_reads.are_busy and not self._loops.is_calm(request.flood_keys):
            return None
        queue = context.lanes.queues[lane_of(kind, Size.SMALL, client.is_alert, False), Size.SMALL]
        if (tiny := self._tiny_reads.attempt(read, client, queue)) is None:
            return None
        context.pacer.note_demand()
        request.first_lane, request.tiny_seconds = queue.lane, tiny.seconds
        request.check_wanted()
        if tiny.pieces is None:
            return None
        price = Price(tiny.seconds + reply_seconds(tiny.pieces.plain_bytes))
        if is_cheap_lookup(kind, price, self.settings):
            self._loops.count_cheap_lookup(request.flood_keys, price.seconds)
        else:
            if kind.is_lookup:
                self._check_budget(request, price)
            self._charge(request, price)
        request.reply_bytes = tiny.pieces.plain_bytes
        self._metrics.count_scanned(tiny.cost, is_tiny=True)
        return Reply(tiny.pieces.current, tiny.pieces.is_gzip, request.settings)

    def _answer_rule_at_once(self, request: ReadRequest, read: Read) -> bool:
        """The steps of a `Run` would cost a small rule half as much again as its query."""
        context = self._context
        queue = context.lanes.queues[lane_of(read.kind, Size.SMALL, True, False), Size.SMALL]
        if context.is_remote or context.pacer.must_give_way(queue.priority):
            return False
        tiny = TinyRun(read, request.client, context)
        tiny.run()
        context.pacer.note_demand()
        request.first_lane, request.tiny_seconds = queue.lane, tiny.seconds
        self._metrics.count_scanned(tiny.cost)
        return tiny.pieces is not None

    def _open(self, client: Requester, read: Read, timeout_ms: int | None) -> ReadRequest:
        if self._is_closed:
            raise QueryCancelledError("the server is shutting down")
        read.view = client.view
        request = ReadRequest(client, read.kind, read.text, self.settings, timeout_ms)
        self.ledger.running[request.id] = request
        return request

    def _join(self, request: ReadRequest, read: Read, is_flood: bool) -> SharedRun:
        """The run of an identical request if that is still current, or else a new one."""
        client = request.client
        key = (read.key or object(), client.view, client.is_alert, client.accepts_gzip)
        shared = self._latest_runs.get(key)
        if shared is None or not shared.run.is_current:
            shared = self._latest_runs[key] = SharedRun(
                key, Run(read, client, self._context, is_flood), shared
            )
        else:
            self._metrics.shared.inc()
        request.follow(shared.run, is_follower=shared.request_count > 0)
        shared.request_count += 1
        return shared

    def _check_budget(self, request: ReadRequest, price: Price) -> None:
        settings, budget = self.settings, request.budget
        if request.is_exempt or is_cheap_lookup(request.kind, price, settings):
            return
        refusal = self._budgets.refusal(request.client, budget, price, settings)
        if refusal is None:
            return
        if not settings.rate_limits_observe_only:
            self._metrics.over_budget.labels(budget, "refused").inc()
            raise refusal
        # It goes uncharged, as a refused read would, so that the log shows what enforcing would do.
        request.is_exempt = True
        self._metrics.over_budget.labels(budget, "observed").inc()
        if self._loops.may_log():
            logger.warning("would refuse: %s", _json(request, error=str(refusal)))

    def _charge(self, request: ReadRequest, price: Price) -> None:
        """Replace the earlier charge, if any."""
        if request.is_exempt:
            return
        settings, budget = self.settings, request.budget
        if earlier := request.charged:
            self._budgets.spend(request.client, budget, Price(-earlier.seconds, earlier.is_wide), settings)
            request.charged = None
        if not is_cheap_lookup(request.kind, price, settings):
            self._budgets.spend(request.client, budget, price, settings)
            request.charged = price

    def _close(self, request: ReadRequest, shared: SharedRun | None, error: BaseException | None) -> None:
        if shared is not None:
            run = shared.run
            request.prepaid_seconds, shared.paid_seconds = shared.paid_seconds, run.seconds
            price = Price(request.seconds, run.is_wide)
            self._charge(request, price)
            # Catch-alls give way in any case, and their storm must not count against other lookups.
            is_particular = run.state is not RunState.NEW and not run.has_catch_all
            if is_particular and is_cheap_lookup(request.kind, price, self.settings):
                self._loops.count_cheap_lookup(request.flood_keys, price.seconds)
            shared.request_count -= 1
            if not shared.request_count:
                shared.end()
                if self._latest_runs.get(shared.key) is shared:
                    del self._latest_runs[shared.key]
                self._metrics.count_scanned(run.cost)
                if error is not None:
                    self.ledger.keep_listed(request)
        self._record(request, error)

    def _record(self, request: ReadRequest, error: BaseException | None) -> None:
        del self.ledger.running[request.id]
        outcome, seconds, elapsed_seconds = (
            outcome_of(error),
            request.seconds,
            time.monotonic() - request.started,
        )
        message = shown(str(error)) if isinstance(error, PromlakeError) else ""
        self._metrics.count_read(request, outcome, seconds, elapsed_seconds)
        if seconds:
            self.ledger.expensive.add(request, seconds, outcome, message)
        if outcome in REFUSALS:
            self.ledger.refused.add(request, 1, outcome, message)
        if 0 < self.settings.slow_query_threshold.total_seconds() < elapsed_seconds:
            self._metrics.slow.inc()
            logger.warning("slow query: %s", _json(request, outcome=outcome))

    async def _hold(self, reason: str, in_step: bool = False) -> None:
        """Requests that are held in step wake together, and so share one run."""
        if seconds := self.settings.repeat_delay.total_seconds():
            self._metrics.held.labels(reason).inc()
            await asyncio.sleep(seconds - time.monotonic() % seconds if in_step else seconds)


def _json(request: ReadRequest, **details: str) -> str:
    """One line, whatever the query and the headers hold."""
    return orjson.dumps(request.describe() | details).decode()
