"""The PromQL engine's public face: prepare a query, read its price, run it."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Gauge

from promlake.common import work
from promlake.common.cache import Cache, CacheBudget
from promlake.common.container import usable_cores
from promlake.common.units import milliseconds
from promlake.query.meter import Meter
from promlake.query.promql.nodes import Expr

from .context import Context
from .grid import Grid
from .kept_plans import Kept, PlanKey, PlanSlot
from .planner import NewPlanner, local_planner
from .prepared import PreparedQuery
from .result import QueryResult
from .scheduler import Scheduler
from .settings import EngineSettings
from .timing import SelectorRange, Timing

if TYPE_CHECKING:
    from promlake.storage.read.reader import Reader

__all__ = ["Engine", "Grid", "PreparedQuery", "QueryResult"]


class Engine:
    """Any number of threads may use one engine. A query runs on its caller's, helped by a shared pool."""

    def __init__(
        self,
        settings: EngineSettings | None = None,
        registry: CollectorRegistry | None = None,
        new_planner: NewPlanner = local_planner,
    ) -> None:
        self._new_planner = new_planner
        self.settings = settings or EngineSettings()
        self._lookback_ms = milliseconds(self.settings.lookback_delta)
        self._subquery_step_ms = milliseconds(self.settings.default_subquery_step)
        # Plans share it with results.
        self.cache_budget = CacheBudget(self.settings.result_cache_size)
        self._plans: Cache[Kept] = Cache(self.cache_budget)
        self._threads = self.settings.query_threads or usable_cores()
        self._pool = ThreadPoolExecutor(max(self._threads - 1, 1), "promlake-engine")
        Gauge("promlake_query_threads", "Threads that one query can keep busy.", registry=registry).set(
            self._threads
        )

    def selector_ranges(self, expr: Expr, grid: Grid, lookback_ms: int | None = None) -> list[SelectorRange]:
        """Every selector that the expression reads, in source order. It needs no index."""
        return self._timing(grid, lookback_ms).selector_ranges(grid.bind(expr), grid)

    def prepare(
        self,
        reader: Reader,
        expr: Expr,
        grid: Grid,
        meter: Meter,
        lookback_ms: int | None = None,
        plan_key: PlanKey | None = None,
        wanted: Sequence[SelectorRange] | None = None,
    ) -> PreparedQuery:
        """Select the query's series. No sample is read yet.

        With `plan_key`, its plan may serve again. `wanted` is for a caller that has its `selector_ranges`.
        """
        scheduler = Scheduler(self._pool, self._threads, meter)
        timing = self._timing(grid, lookback_ms)
        context = Context(reader, meter, scheduler, timing, self.settings.delayed_name_removal)
        if expr.query_functions:  # It becomes another tree at each call.
            expr, plan_key, wanted = grid.bind(expr), None, None
        slot = (
            PlanSlot(self._plans, plan_key, expr, timing)
            if plan_key and self.cache_budget.limit_bytes
            else None
        )
        wanted = timing.selector_ranges(expr, grid) if wanted is None else wanted
        with work.working_for(meter):
            return PreparedQuery(context, expr, wanted, self._new_planner, slot)

    def close(self) -> None:
        self._pool.shutdown()

    def _timing(self, grid: Grid, lookback_ms: int | None) -> Timing:
        return Timing(grid, lookback_ms or self._lookback_ms, self._subquery_step_ms)
