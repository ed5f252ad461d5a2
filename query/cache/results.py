"""Keeps the results of range queries, so that a refresh evaluates only the steps that are new or changed."""

from __future__ import annotations

import sys
from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge

from promlake.common.cache import Cache
from promlake.common.errors import ExecutionError, OverLimitError
from promlake.common.units import KIB, milliseconds
from promlake.model.labels import LabelTable
from promlake.query.engine.engine import Engine, Grid, PreparedQuery, QueryResult
from promlake.query.engine.kept_plans import LARGEST_SHARE, PlanKey
from promlake.query.engine.labelsets import detached
from promlake.query.engine.notes import MOST_SHOWN
from promlake.query.engine.plan import Overwritten
from promlake.query.meter import Meter
from promlake.query.promql.nodes import Expr
from promlake.storage.read.reader import Reader

from .reuse import agreeing, is_stepwise, lead_ms
from .splice import points_bytes, splice

# The Python objects around an entry's arrays.
_ENTRY_BYTES = 2 * KIB


class _Key(NamedTuple):
    text: str
    step_ms: int
    phase_ms: int
    lookback_ms: int | None
    view: Hashable


def _key_of(text: str, grid: Grid, lookback_ms: int | None, view: Hashable) -> _Key:
    return _Key(text, grid.step_ms, grid.start_ms % grid.step_ms, lookback_ms, view)


class _Entry(NamedTuple):
    """`result` includes every change up to `change_count`."""

    grid: Grid
    result: QueryResult
    label_bytes: int
    overwritten: Overwritten
    change_count: int


class ResultCache:
    """Thread-safe. It holds the latest range of each query, and entries never change or age."""

    def __init__(self, engine: Engine, registry: CollectorRegistry | None = None) -> None:
        self.engine = engine
        self.entries: Cache[_Entry] = Cache(engine.cache_budget)
        self._queries = Counter(
            "promlake_result_cache_queries",
            "Range queries, by whether they reused an earlier result.",
            ["outcome"],
            registry=registry,
        )
        self._steps = Counter(
            "promlake_result_cache_steps",
            "The steps of those queries, by where they came from.",
            ["source"],
            registry=registry,
        )
        for outcome in ("hit", "miss", "uncacheable"):
            self._queries.labels(outcome)
        for source in ("cache", "engine"):
            self._steps.labels(source)
        Gauge(
            "promlake_result_cache_bytes", "Memory that kept results and plans hold.", registry=registry
        ).set_function(lambda: self.entries.size_bytes)

    def has(self, text: str, grid: Grid, lookback_ms: int | None, view: Hashable) -> bool:
        """Whether any range of it is kept. Unlike `query`, this need not go through the expression."""
        return not grid.is_instant and self.entries.get(_key_of(text, grid, lookback_ms, view)) is not None

    def query(
        self, text: str, expr: Expr, grid: Grid, lookback_ms: int | None, view: Hashable = None
    ) -> CachedQuery | None:
        """None if the cache has no part to play. Only queries with the same `view` share results."""
        settings = self.engine.settings
        if grid.is_instant or not settings.result_cache_size:
            return None
        # The step is part of the key, but the range is not.
        knows_its_range, expr = expr.query_functions - {"step"}, grid.bind(expr)
        lead = lead_ms(expr, lookback_ms or milliseconds(settings.lookback_delta))
        # Under delayed removal, whether a name is dropped can depend on series anywhere in the range.
        if (
            lead is None
            or knows_its_range
            or settings.delayed_name_removal
            or not is_stepwise(expr, grid.step_ms, milliseconds(settings.default_subquery_step))
        ):
            self.count("uncacheable", 0, grid.size)
            return None
        return CachedQuery(self, _key_of(text, grid, lookback_ms, view), expr, grid, lead)

    def count(self, outcome: str, reused_steps: int, evaluated_steps: int) -> None:
        self._queries.labels(outcome).inc()
        self._steps.labels("cache").inc(reused_steps)
        self._steps.labels("engine").inc(evaluated_steps)


class CachedQuery(NamedTuple):
    cache: ResultCache
    key: _Key
    expr: Expr
    grid: Grid
    lead_ms: int

    def look_up(self, reader: Reader) -> tuple[_Entry | None, Grid]:
        """The entry to reuse, if any, and the steps to evaluate.

        Those begin with the last step that could be reused. The two parts then leave no time between them,
        where a subquery could have a warning or an error.
        """
        grid, entry = self.grid, self.cache.entries.get(self.key)
        if entry is None or entry.grid.start_ms > grid.start_ms:
            return None, grid
        unchanged_ms = reader.changes.earliest_ms_since(entry.change_count) - 1 - self.lead_ms
        reused = (min(unchanged_ms, entry.grid.end_ms, grid.end_ms) - grid.start_ms) // grid.step_ms
        if reused <= 0:
            return None, grid
        return entry, Grid(grid.start_ms + reused * grid.step_ms, grid.step_ms, grid.size - reused)


class Refresh:
    """Stands in for a `PreparedQuery`, with the estimate of the steps that it must evaluate."""

    def __init__(self, query: CachedQuery, reader: Reader, meter: Meter, plan_key: PlanKey | None) -> None:
        self._query, self._reader, self._meter, self._plan_key = query, reader, meter, plan_key
        self._entries = query.cache.entries
        self._prepare(*query.look_up(reader))
        if self._entry is not None and self._overwritten is None:
            self._start_over()

    def run(self) -> QueryResult:
        result = self._spliced()
        if result is None:
            result = self._prepared.run()
        outcome = "miss" if self._entry is None else "hit"
        if (kept := self._keep(result)) is None and self._entry is None:
            outcome = "uncacheable"
        self._query.cache.count(outcome, self._query.grid.size - self._steps.size, self._steps.size)
        return result if kept is None else kept  # Its labels are quicker to write.

    def _prepare(self, entry: _Entry | None, steps: Grid) -> None:
        query = self._query
        self._entry, self._steps = entry, steps
        # A whole range mostly has more series than its last steps, so its plan would serve no refresh.
        plan_key = None if entry is None else self._plan_key
        self._prepared: PreparedQuery = query.cache.engine.prepare(
            self._reader, query.expr, steps, self._meter, query.key.lookback_ms, plan_key
        )
        self.estimate = self._prepared.estimate
        self._overwritten = agreeing(self._prepared.overwritten, entry.overwritten if entry else {})

    def _start_over(self) -> None:
        # Should the guard now restart the read, it is priced in full.
        self._entries.discard(self._query.key)
        self._prepare(None, self._query.grid)

    def _spliced(self) -> QueryResult | None:
        """None if the whole range must be evaluated, which is then prepared."""
        if self._entry is None:
            return None
        old = self._entry.result
        try:
            new = self._prepared.run()
        except OverLimitError:
            raise
        except ExecutionError:
            pass  # The whole range fails too, but perhaps in other words.
        else:
            # Nothing says which steps an old note came from. If the new ones repeat it, that does not matter.
            if {*old.warnings, *old.infos} <= {*new.warnings, *new.infos}:
                self._meter.reserve(2 * self._entry.label_bytes)
                return splice(old, self._query.grid.start_ms, new, self._steps.start_ms, self._meter)
        self._start_over()
        self._reader.finish_selecting()
        return None

    def _keep(self, result: QueryResult) -> QueryResult | None:
        key, room_bytes = self._query.key, self._entries.budget_bytes * LARGEST_SHARE
        notes = (*result.warnings, *result.infos)
        size_bytes = (
            _ENTRY_BYTES + points_bytes(result) + sum(map(sys.getsizeof, (key.text, repr(key.view), *notes)))
        )
        is_complete = len(notes) <= MOST_SHOWN and not self._reader.warnings
        if is_complete and self._overwritten is not None and size_bytes <= room_bytes:
            old = self._entry
            if old is not None and result.labels is old.result.labels:
                copy: tuple[LabelTable, int] | None = (result.labels, old.label_bytes)
            else:
                copy = detached(result.labels, room_bytes - size_bytes)
            if copy is not None and (size_bytes := size_bytes + copy[1]) <= room_bytes:
                kept = replace(result, labels=copy[0])
                entry = _Entry(self._query.grid, kept, copy[1], self._overwritten, self._reader.change_count)
                self._entries.put(key, entry, size_bytes)
                return kept
        self._entries.discard(key)
        return None
