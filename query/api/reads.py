"""The only door to stored data for routes and rules. Everything that passes it is guarded."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry

from promlake.common.errors import BadInputError, IncompleteAnswerError
from promlake.common.units import HOUR_MS, MINUTE_MS, now_ms
from promlake.query.cache.results import ResultCache
from promlake.query.engine.engine import Engine, Grid, QueryResult
from promlake.query.engine.provisional import ProvisionalResults
from promlake.query.guard.client import Client
from promlake.query.guard.guard import Guard
from promlake.query.guard.ledger import Ledger
from promlake.query.guard.metering import GuardedMeter
from promlake.query.guard.read import Kind, Plan, Read, Scan, Survey
from promlake.query.guard.refusals import check_scanned
from promlake.query.guard.reply import Reply
from promlake.query.guard.run import Observer
from promlake.query.guard.settings import GuardSettings
from promlake.query.meter import Cost, Meter
from promlake.query.promql.nodes import Expr

from .exemplars import Exemplars
from .expressions import FormatQuery, Query, QueryCost, scans_of
from .lookups import CardinalityLookup, LabelNamesLookup, LabelValuesLookup, MetadataLookup, SeriesLookup

if TYPE_CHECKING:
    from promlake.storage.read.reader import Readable, Reader

__all__ = ["Client", "Kind", "Reads", "Reply", "Scan", "require_complete"]

MAX_STEPS = 11_000


def range_grid(start_ms: int, end_ms: int, step_ms: int) -> Grid:
    """The steps of a range query, within Prometheus's limit."""
    if end_ms < start_ms:
        raise BadInputError('invalid parameter "end": end timestamp must not be before start time')
    if step_ms <= 0:
        raise BadInputError('invalid parameter "step": it must be positive, and at least one millisecond')
    if (end_ms - start_ms) // step_ms > MAX_STEPS:
        raise BadInputError(
            f"exceeded maximum resolution of {MAX_STEPS:,} points per timeseries. "
            "Lengthen the step or shorten the time range."
        )
    return Grid.range(start_ms, end_ms, step_ms)


def require_complete(warnings: Sequence[str]) -> None:
    """For an answer that cannot show the store's warnings: any of them makes it a failure."""
    if warnings:
        raise IncompleteAnswerError(f"The answer may be incomplete, so none is given. {' '.join(warnings)}")


class Reads:
    """Texts come unparsed, since parsing is work too. Time ranges include both ends. Limit 0 means none.

    Each coroutine returns a whole response body. Cancelling its task stops the work.
    """

    def __init__(
        self,
        store: Readable,
        engine: Engine,
        settings: GuardSettings | None = None,
        registry: CollectorRegistry | None = None,
        ingest_is_behind: Callable[[], bool] = lambda: False,
        is_remote: bool = False,
    ) -> None:
        """`is_remote`: the store's readers wait for other machines, as on a query node."""
        self._engine = engine
        self.provisional = ProvisionalResults()
        self._results = ResultCache(engine, registry)
        self._guard = Guard(store, settings or GuardSettings(), registry, ingest_is_behind, is_remote)

    @property
    def ledger(self) -> Ledger:
        return self._guard.ledger

    def reconfigure(self, settings: GuardSettings) -> None:
        self._guard.reconfigure(settings)

    def observe(self, observer: Observer) -> None:
        """Call `observer(kind, text, scans)` for every read that is parsed, off the event loop."""
        self._guard.observe(observer)

    def close(self) -> None:
        """Stop the reads in progress, and wait for their threads."""
        self._guard.close()

    async def series(
        self, client: Client, matches: Sequence[str], start_ms: int, end_ms: int, limit: int = 0
    ) -> Reply:
        return await self._guard.serve(client, SeriesLookup(matches, start_ms, end_ms, limit))

    async def label_names(
        self, client: Client, matches: Sequence[str], start_ms: int, end_ms: int, limit: int = 0
    ) -> Reply:
        return await self._guard.serve(client, LabelNamesLookup(matches, start_ms, end_ms, limit))

    async def label_values(
        self, client: Client, name: str, matches: Sequence[str], start_ms: int, end_ms: int, limit: int = 0
    ) -> Reply:
        return await self._guard.serve(client, LabelValuesLookup(name, matches, start_ms, end_ms, limit))

    async def metadata(self, client: Client, metric: str = "", limit: int = -1) -> Reply:
        """As in Prometheus, here it is a negative limit that means none."""
        return await self._guard.serve(client, MetadataLookup(metric, limit))

    async def cardinality(
        self, client: Client, limit: int = 10, start_ms: int | None = None, end_ms: int | None = None
    ) -> Reply:
        """By default over the last two hours, which is about what Prometheus's head holds."""
        if end_ms is None:
            # Rounded, so that requests at the same moment are identical.
            end_ms = (now_ms() // MINUTE_MS + 1) * MINUTE_MS
        if start_ms is None:
            start_ms = end_ms - 2 * HOUR_MS
        return await self._guard.serve(client, CardinalityLookup(start_ms, end_ms, limit))

    async def exemplars(self, client: Client, query: str, start_ms: int, end_ms: int) -> Reply:
        return await self._guard.serve(client, Exemplars(query, start_ms, end_ms))

    async def query(
        self,
        client: Client,
        query: str,
        time_ms: int,
        *,
        limit: int = 0,
        timeout_ms: int | None = None,
        lookback_ms: int | None = None,
        stats: bool = False,
    ) -> Reply:
        read = Query(self._results, self.provisional, query, Grid.instant(time_ms), lookback_ms, limit, stats)
        return await self._guard.serve(client, read, timeout_ms)

    async def query_range(
        self,
        client: Client,
        query: str,
        start_ms: int,
        end_ms: int,
        step_ms: int,
        *,
        limit: int = 0,
        timeout_ms: int | None = None,
        lookback_ms: int | None = None,
        stats: bool = False,
    ) -> Reply:
        read = Query(
            self._results,
            self.provisional,
            query,
            range_grid(start_ms, end_ms, step_ms),
            lookback_ms,
            limit,
            stats,
        )
        return await self._guard.serve(client, read, timeout_ms)

    async def query_cost(
        self, client: Client, query: str, grid: Grid, *, lookback_ms: int | None = None
    ) -> Reply:
        return await self._guard.serve(client, QueryCost(self._engine, query, grid, lookback_ms))

    async def format_query(self, client: Client, query: str) -> Reply:
        return await self._guard.serve(client, FormatQuery(query))

    async def run(
        self,
        client: Client,
        kind: Kind,
        text: str,
        work: Callable[[Reader, Meter], Iterable[bytes]],
        *,
        scans: Callable[[], Sequence[Scan]] = tuple,
        price: Callable[[Reader, Meter], Cost] | None = None,
        timeout_ms: int | None = None,
        compress: bool = True,
        can_warn: bool = True,
    ) -> Reply:
        """Any other read. `scans` is called first, to parse; then `price`; then `work`, for the body.

        A generator is pulled as the client reads, and closed at the end. Until its first piece is
        complete, `price` and `work` may be abandoned and called again.

        Without `can_warn`, the body has no place for the reader's warnings, so one raises
        IncompleteAnswerError, also if it appears while the body is being sent.
        """
        if not can_warn:
            work = partial(_complete_chunks, work)
        if not compress:
            client = replace(client, accepts_gzip=False)
        return await self._guard.serve(client, _CustomRead(kind, text, work, scans, price), timeout_ms)

    def evaluate(
        self,
        expr: Expr,
        time_ms: int,
        *,
        text: str,
        rule: str,
        timeout_ms: int | None = None,
        stopping: threading.Event | None = None,
        through: Callable[[Reader], Reader] = lambda reader: reader,
    ) -> AbstractContextManager[QueryResult]:
        """A rule's instant query, on the calling thread. The result is usable only inside the block.

        It reads `through` whatever is made of the store's reader, whose warnings are the caller's to judge.
        """
        grid = Grid.instant(time_ms)

        def work(reader: Reader, meter: GuardedMeter) -> QueryResult:
            reader.accept_partial()
            prepared = self._engine.prepare(through(reader), expr, grid, meter)
            check_scanned(prepared.estimate, self._guard.settings, is_estimate=True)
            meter.expect_memory(prepared.estimate.memory_bytes)
            return prepared.run()

        client = Client(identity="rules", rule=rule, is_alert=True)
        return self._guard.run_rule(client, text, self.scans_of(expr, time_ms), work, timeout_ms, stopping)

    def scans_of(self, expr: Expr, time_ms: int) -> list[Scan]:
        """What an instant query reads."""
        return scans_of(self._engine, expr, Grid.instant(time_ms))

    def inspect(
        self, work: Callable[[Reader, Meter], None], *, text: str, rule: str, stopping: threading.Event
    ) -> None:
        """Any other read for a rule, on the calling thread. `work` may be abandoned and called again."""

        def leniently(reader: Reader, meter: Meter) -> None:
            reader.accept_partial()
            work(reader, meter)

        client = Client(identity="rules", rule=rule, is_alert=True)
        with self._guard.run_rule(client, text, (), leniently, None, stopping):
            pass


def _complete_chunks(
    work: Callable[[Reader, Meter], Iterable[bytes]], reader: Reader, meter: Meter
) -> Iterator[bytes]:
    chunks = iter(work(reader, meter))
    try:
        for chunk in chunks:
            require_complete(reader.warnings)
            yield chunk
        require_complete(reader.warnings)
    finally:
        if isinstance(chunks, Generator):
            chunks.close()


class _CustomRead(Read):
    def __init__(
        self,
        kind: Kind,
        text: str,
        work: Callable[[Reader, Meter], Iterable[bytes]],
        scans: Callable[[], Sequence[Scan]],
        price: Callable[[Reader, Meter], Cost] | None,
    ) -> None:
        super().__init__(kind, text)
        self._work = work
        self._scans = scans
        self._price = price

    def parse(self) -> Sequence[Scan]:
        return self._scans()

    def plan(self, reader: Reader, meter: Meter, survey: Survey, settings: GuardSettings) -> Plan:
        estimate = self._price(reader, meter) if self._price else Cost(series=survey.series)
        return Plan(estimate, lambda: partial(self._work, reader, meter))
