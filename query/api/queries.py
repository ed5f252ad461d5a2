"""A PromQL query, at an instant or over a range."""

import sys
import time
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import orjson

from promlake.common import work
from promlake.common.units import milliseconds
from promlake.model.labels import MOST_PACKED_SETS
from promlake.model.matchers import intersect
from promlake.query.cache.results import CachedQuery, Refresh, ResultCache
from promlake.query.engine.encoding import result_chunks
from promlake.query.engine.engine import Grid, QueryResult
from promlake.query.engine.kept_plans import PlanKey
from promlake.query.engine.provisional import (
    PARTIAL_WARNING,
    PROVISIONAL_NOTE,
    Layer,
    ProvisionalResults,
    with_layers,
)
from promlake.query.guard.read import Attempt, Kind, SelectorRange, SeriesCount
from promlake.query.guard.refusals import check_bare_selector, check_listing, check_reply
from promlake.query.meter import Cost, Meter

from .envelope import Envelope
from .expressions import ExpressionRead, ranges_of

# Keeping the result of fewer, and splicing it later, costs more than computing it again.
_SAMPLES_NOT_WORTH_KEEPING = 100_000
_TREE_BYTES_A_CHARACTER = 200
_OTHER_STATS = (
    'value {} for parameter "stats" is deprecated and will be rejected in the next major release, '
    'use "true" or "all"'
)


class Query(ExpressionRead):
    """Limit 0 means none."""

    may_be_tiny = True

    def __init__(
        self,
        cache: ResultCache,
        provisional: ProvisionalResults,
        text: str,
        grid: Grid,
        lookback_ms: int | None = None,
        limit: int = 0,
        stats: str = "",
    ) -> None:
        kind = Kind.QUERY if grid.is_instant else Kind.QUERY_RANGE
        super().__init__(kind, cache.engine, text, grid, lookback_ms, (limit, stats))
        self._cache, self._provisional = cache, provisional
        self._limit, self._stats = limit, stats
        self._layers: list[Layer] = []
        self._cached: CachedQuery | None = None
        self._arrived = time.monotonic()
        self._planning_seconds = 0.0

    def parse(self) -> Sequence[SelectorRange]:
        ranges = super().parse()
        self._layers = self._provisional.layers_for(ranges)
        if self._layers:
            work.before_waiting()
        if self._layers and self.view:
            seen = intersect([each.selector for each in ranges], self.view.selectors)
            self._layers = [layer for layer in self._layers if layer.has_any(seen)]
        return ranges

    def count(self, attempt: Attempt) -> SeriesCount:
        ranges, self._cached = self.ranges, self._cached_query()
        if self._cached is not None:
            _, steps = self._cached.look_up(attempt.reader)
            ranges = ranges_of(self._engine, self._expr, steps, self._lookback_ms)
        counted = self.count_ranges(attempt, ranges)
        if self._is_bare_selector and not self._limit:
            lookback_ms = self._lookback_ms or milliseconds(self._engine.settings.lookback_delta)
            check_bare_selector(counted.series, ranges[0], self._grid.size * lookback_ms, attempt.settings)
        return counted

    def estimate(self, attempt: Attempt) -> Cost:
        start, meter, cached = time.monotonic(), attempt.meter, self._cached
        plan_key = self._plan_key()
        if self._stats:
            attempt.reader.will_show_costs()
        if attempt.is_tiny and self._cache.has(self.text, self._grid, self._lookback_ms, self._view_key):
            cached = self._cached_query()
        if cached is None or (attempt.is_tiny and cached.look_up(attempt.reader)[0] is None):
            reader = with_layers(attempt.reader, self._layers)
            attempt.prepared = self._engine.prepare(
                reader, self._expr, self._grid, meter, self._lookback_ms, plan_key, self._wanted
            )
            stored = attempt.prepared.stored
            if attempt.is_tiny and stored.samples > _SAMPLES_NOT_WORTH_KEEPING and self._cached_query():
                # The refreshes of a few series will be tiny.
                raise work.TooLargeHere if stored.series > MOST_PACKED_SETS else work.TooSlowHere
        else:
            attempt.prepared = Refresh(cached, attempt.reader, meter, plan_key)
        self._planning_seconds = time.monotonic() - start
        return attempt.prepared.estimate

    def answer(self, attempt: Attempt) -> Envelope:
        start = time.monotonic()
        if not attempt.is_tiny:
            attempt.reader.finish_selecting()
        result = attempt.prepared.run().limit(self._limit)
        check_reply(len(result), result.point_count, attempt.settings)
        if not (attempt.is_tiny and result.labels.packed):  # That reply is whole before a byte is sent.
            check_listing(result.labels, attempt.settings.max_reply_size, result.point_count)
        stats = None
        if self._stats:
            queued_seconds = start - self._arrived - self._planning_seconds
            stats = _stats(attempt.meter, queued_seconds, self._planning_seconds, time.monotonic() - start)
        warnings = [*result.warnings, *attempt.reader.warnings]
        if any(layer.is_partial for layer in self._layers):
            warnings.append(PARTIAL_WARNING)
        if self._stats not in ("", "true", "all"):
            warnings.append(_OTHER_STATS.format(orjson.dumps(self._stats).decode()))
        infos = [*result.infos, PROVISIONAL_NOTE] if self._layers else result.infos
        return Envelope(lambda: _data_chunks(result, stats), warnings, infos)

    @property
    def _view_key(self) -> Hashable:
        return self.view and self.view.key

    def _plan_key(self) -> PlanKey | None:
        if self._stats:
            return None
        view = self._view_key
        return PlanKey(
            (self.text, view), _TREE_BYTES_A_CHARACTER * len(self.text) + sys.getsizeof(repr(view))
        )

    def _cached_query(self) -> CachedQuery | None:
        # Stats describe the whole query, and provisional results change without a write.
        if self._stats or self._layers:
            return None
        return self._cache.query(self.text, self._expr, self._grid, self._lookback_ms, self._view_key)


def _data_chunks(result: QueryResult, stats: dict[str, Any] | None) -> Iterator[bytes]:
    yield b'{"resultType":"%b","result":' % result.kind.encode()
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
        "samples": {
            "totalQueryableSamples": meter.samples,
            "samplesRead": meter.samples,
            # Samples stream here, so the peak is the number of values that would fill the peak memory.
            "peakSamples": meter.peak_memory_bytes // 16,
        },
        "seriesTouched": meter.series,
        "samplesScanned": meter.samples,
        "samplesByResolution": meter.cost.rows_by_resolution,
        "peakMemoryBytes": meter.peak_memory_bytes,
        **({"ray": on_ray} if remote.tasks else {}),
    }
