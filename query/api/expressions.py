"""Reads that take a PromQL expression: its result, its price and its formatting."""

from __future__ import annotations

import time
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import orjson

from promlake.common.errors import BadInputError
from promlake.common.units import MINUTE_MS, milliseconds
from promlake.query.cache.results import CachedQuery, ResultCache
from promlake.query.engine.encoding import result_chunks
from promlake.query.engine.engine import Engine, Grid, QueryResult
from promlake.query.engine.provisional import PROVISIONAL_NOTE, Layer, ProvisionalResults, with_layers
from promlake.query.guard.prices import estimated_seconds
from promlake.query.guard.read import Answer, Kind, Plan, Read, Scan, Survey
from promlake.query.guard.refusals import check_bare_selector, check_listing, check_reply, expected_refusal
from promlake.query.guard.settings import GuardSettings
from promlake.query.meter import Cost, Meter
from promlake.query.promql.nodes import Expr, VectorSelector, unwrap
from promlake.query.promql.parser import parse
from promlake.query.promql.printer import pretty

from .envelope import enveloped, small_answer

if TYPE_CHECKING:
    from promlake.storage.read.reader import Reader


def parse_query(text: str) -> Expr:
    try:
        return parse(text)
    except BadInputError as error:
        raise BadInputError(f'invalid parameter "query": {error}') from None


def scans_of(engine: Engine, expr: Expr, grid: Grid, lookback_ms: int | None = None) -> list[Scan]:
    return [
        Scan(selector.matchers, start_ms, end_ms)
        for selector, start_ms, end_ms in engine.selector_ranges(expr, grid, lookback_ms)
    ]


class _Expression(Read):
    _expr: Expr

    def __init__(
        self, kind: Kind, engine: Engine, text: str, grid: Grid, lookback_ms: int | None, options: Hashable
    ) -> None:
        shape = (grid.step_ms, grid.size, grid.is_instant, lookback_ms, options)
        super().__init__(kind, text, key=(grid.start_ms, shape), topic=(grid.start_ms // MINUTE_MS, shape))
        self._engine = engine
        self._grid = grid
        self._lookback_ms = lookback_ms

    def parse(self) -> Sequence[Scan]:
        self._expr = parse_query(self.text)
        return scans_of(self._engine, self._expr, self._grid, self._lookback_ms)


class Query(_Expression):
    def __init__(
        self,
        cache: ResultCache,
        provisional: ProvisionalResults,
        text: str,
        grid: Grid,
        lookback_ms: int | None,
        limit: int,
        with_stats: bool,
    ) -> None:
        kind = Kind.QUERY if grid.is_instant else Kind.QUERY_RANGE
        super().__init__(kind, cache.engine, text, grid, lookback_ms, (limit, with_stats))
        self._cache = cache
        self._provisional = provisional
        self._layers: list[Layer] = []
        self._cached: CachedQuery | None = None
        self._limit = limit
        self._with_stats = with_stats
        self._arrived = time.monotonic()

    def parse(self) -> Sequence[Scan]:
        scans = super().parse()
        self._layers = self._provisional.layers_for(scans)
        # Stats describe the whole query, and provisional results change without a write.
        if not self._with_stats and not self._layers:
            self._cached = self._cache.query(self.text, self._expr, self._grid, self._lookback_ms)
        return scans

    def survey(self, reader: Reader, scans: Sequence[Scan], settings: GuardSettings) -> Survey:
        if self._cached is not None:
            _, steps = self._cached.look_up(reader)
            scans = scans_of(self._engine, self._expr, steps, self._lookback_ms)
        survey = super().survey(reader, scans, settings)
        # Only a bare selector's reply can be foreseen.
        if isinstance(unwrap(self._expr), VectorSelector) and not self._limit:
            lookback_ms = self._lookback_ms or milliseconds(self._engine.settings.lookback_delta)
            check_bare_selector(survey.series, scans[0], self._grid.size * lookback_ms, settings)
        return survey

    def plan(self, reader: Reader, meter: Meter, survey: Survey, settings: GuardSettings) -> Plan:
        planning = time.monotonic()
        prepared = (
            self._engine.prepare(
                with_layers(reader, self._layers), self._expr, self._grid, meter, self._lookback_ms
            )
            if self._cached is None
            else self._cached.prepare(reader, meter)
        )
        planning_seconds = time.monotonic() - planning

        def work() -> Answer:
            running = time.monotonic()
            result = prepared.run().limit(self._limit)
            check_reply(len(result), result.point_count, settings)
            check_listing(result.labels, settings.max_reply_size, result.point_count)
            stats = None
            if self._with_stats:
                queued_seconds = running - self._arrived - planning_seconds
                stats = _stats(meter, queued_seconds, planning_seconds, time.monotonic() - running)
            warnings = [*result.warnings, *reader.warnings]
            infos = [*result.infos, PROVISIONAL_NOTE] if self._layers else result.infos
            return lambda: enveloped(_data_chunks(result, stats), warnings, infos)

        return Plan(prepared.estimate, work)


def _data_chunks(result: QueryResult, stats: dict[str, Any] | None) -> Iterator[bytes]:
    yield b'{"resultType":"%b","result":' % result.kind.value.encode()
    yield from result_chunks(result)
    yield b"}" if stats is None else b',"stats":%b}' % orjson.dumps(stats)


def _stats(meter: Meter, queued: float, planning: float, running: float) -> dict[str, Any]:
    """Prometheus's fields, then the real cost under the names that the estimate has."""
    remote = meter.remote
    on_ray = {
        "tasks": remote.tasks,
        "taskSeconds": remote.seconds,
        "peakTaskMemoryBytes": remote.memory_bytes,
    }
    return {
        "timings": {
            "evalTotalTime": planning + running,
            "resultSortTime": 0,
            "queryPreparationTime": planning,
            "innerEvalTime": running,
            "execQueueTime": queued,
            "execTotalTime": queued + planning + running,
        },
        # Samples stream here, so the peak is the number of values that would fill the peak memory.
        "samples": {"totalQueryableSamples": meter.samples, "peakSamples": meter.peak_memory_bytes // 16},
        "seriesTouched": meter.series,
        "samplesScanned": meter.samples,
        "peakMemoryBytes": meter.peak_memory_bytes,
        **({"ray": on_ray} if remote.tasks else {}),
    }


class QueryCost(_Expression):
    def __init__(self, engine: Engine, text: str, grid: Grid, lookback_ms: int | None) -> None:
        super().__init__(Kind.QUERY_COST, engine, text, grid, lookback_ms, None)

    def plan(self, reader: Reader, meter: Meter, survey: Survey, settings: GuardSettings) -> Plan:
        def work() -> Answer:
            estimate = self._engine.prepare(reader, self._expr, self._grid, meter, self._lookback_ms).estimate
            counts = {"seriesTouched": estimate.series, "samplesScanned": estimate.samples}
            data: dict[str, Any] = {
                **counts,
                # Where the proposal for these routes in Prometheus puts them.
                "estimate": counts,
                "maxPoints": estimate.points,
                "memoryBytes": estimate.memory_bytes,
                "costSeconds": round(estimated_seconds(Kind.QUERY, estimate), 6),
            }
            is_bare_selector = isinstance(unwrap(self._expr), VectorSelector)
            if refusal := expected_refusal(estimate, is_bare_selector, settings):
                data["refusal"] = refusal
            return small_answer(data, reader.warnings)

        return Plan(Cost(series=survey.series), work)


class FormatQuery(Read):
    def __init__(self, text: str) -> None:
        super().__init__(Kind.FORMAT_QUERY, text)

    def plan(self, reader: Reader, meter: Meter, survey: Survey, settings: GuardSettings) -> Plan:
        return Plan(Cost(), lambda: small_answer(pretty(parse_query(self.text))))
