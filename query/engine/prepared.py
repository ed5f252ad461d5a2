"""A query whose series are selected: it can be priced, and then run."""

import traceback
from collections.abc import Sequence

import numpy as np

from promlake.common import work
from promlake.common.errors import BadInputError
from promlake.common.lazy import lazy
from promlake.common.units import HOUR_MS
from promlake.model.labels import MOST_PACKED_SETS, LabelTable
from promlake.model.rollups import FIVE_MINUTES_MS
from promlake.query.meter import Cost
from promlake.query.promql.functions import ValueType
from promlake.query.promql.literals import valid_utf8
from promlake.query.promql.nodes import Expr, StringLiteral, unwrap

from .blocks import Rows, SampleBlock
from .context import BYTES_PER_BLOCK_CELL, HISTOGRAM_WEIGHT, SERIES_BYTES, Context
from .kept_plans import PlanSlot
from .labelsets import DROP_MARK, NO_LABELS
from .operators.base import Operator, RangeVector
from .operators.gather import collect, collect_block, fits_a_block, gather
from .operators.renaming import drop_marked_metadata, rename
from .operators.scalars import OneSeries
from .plan import LabelsForgotten, Overwritten, Plan
from .planner import NewPlanner, reads_samples_to_plan
from .result import QueryResult
from .timing import SelectorRange


class PreparedQuery:
    """It runs once, while its reader is open."""

    def __init__(
        self,
        context: Context,
        expr: Expr,
        wanted: Sequence[SelectorRange],
        new_planner: NewPlanner,
        slot: PlanSlot | None,
    ) -> None:
        grid = context.timing.grid
        if not grid.is_instant and expr.type not in (ValueType.SCALAR, ValueType.VECTOR):
            raise BadInputError(
                f'invalid parameter "query": invalid expression type "{expr.type.description}" '
                "for range query, must be Scalar or instant Vector"
            )
        self._context, self._root, self._expr, self._grid = context, expr, unwrap(expr), grid
        self._new_planner = new_planner
        self._sources = list(map(context.source, wanted))
        self._kind = expr.type if grid.is_instant else ValueType.MATRIX
        self._slot = slot
        self._kept: Plan | None = None
        if slot is not None:
            slot.sources = self._sources

    @property
    def stored(self) -> Cost:
        """The part of the `estimate` that needs no plan. The caller works for its meter."""
        series = sum([source.selection.size for source in self._sources])
        return Cost(series, sum([source.resolution.samples for source in self._sources]))

    @lazy
    def estimate(self) -> Cost:
        """From the index alone. `points` is an upper bound, and `memory_bytes` leaves out the reply."""
        with work.working_for(self._context.meter):
            return self._estimate()

    def _estimate(self) -> Cost:
        context, grid = self._context, self._grid
        series = samples = hourly_rows = five_minute_rows = 0
        for source in self._sources:
            resolution = source.resolution
            series, samples = series + source.selection.size, samples + resolution.samples
            hourly_rows += resolution.rows.get(HOUR_MS, 0)
            five_minute_rows += resolution.rows.get(FIVE_MINUTES_MS, 0)
        reads_histograms = False
        if self._expr.type is ValueType.STRING:
            points, held_bytes = 1, 0
        elif reads_samples_to_plan(self._expr):
            points, held_bytes = max(series, 1) * grid.size, min(context.held_bytes, 16 * samples)
        else:
            root, reads_histograms = self._plan.root, self._plan.reads_histograms
            samples += self._plan.subquery_points
            points = root.max_rows_per_step * grid.size if isinstance(root, Operator) else samples
            held_bytes = root.held_bytes_per_step * min(root.steps_that_fit(context), grid.size)
        cells = max(samples, series * grid.size) * (HISTOGRAM_WEIGHT if reads_histograms else 1)
        depth = context.scheduler.depth
        in_flight_bytes = min(
            min(cells, context.block_cells * depth) * context.block_cell_bytes,
            context.largest_block_cells * depth * BYTES_PER_BLOCK_CELL,
        )
        memory_bytes = series * SERIES_BYTES + in_flight_bytes + held_bytes
        return Cost(series, samples, points, memory_bytes, hourly_rows, five_minute_rows)

    @property
    def overwritten(self) -> Overwritten | None:
        """For a range query whose planning reads no samples."""
        return self._plan.overwritten

    def run(self) -> QueryResult:
        """The answer's memory stays reserved."""
        try:
            # NaN and infinity are ordinary values in PromQL.
            with np.errstate(all="ignore"), work.working_for(self._context.meter):
                return self._evaluate()
        except BaseException as error:
            self._context.scheduler.stop()
            # The frames hold the query's arrays for as long as anyone holds the error.
            traceback.clear_frames(error.__traceback__)
            raise
        finally:
            self.__dict__.pop("_plan", None)

    @lazy
    def _plan(self) -> Plan:
        self._kept = self._slot.kept() if self._slot else None
        return self._kept or self._new_plan()

    def _new_plan(self) -> Plan:
        planner = self._new_planner(self._context, self._root)
        root: Operator | RangeVector
        if self._expr.type is ValueType.SCALAR:
            root = OneSeries(planner.scalar(self._expr, self._grid))
        elif self._expr.type is ValueType.MATRIX:
            root = planner.matrix(self._expr, self._grid)
        elif DROP_MARK in (root := planner.vector(self._expr, self._grid)).labels.names:
            root = rename(root, drop_marked_metadata(root.labels))
        return Plan(root, is_sorted=self._kind is ValueType.MATRIX)

    def _evaluate(self) -> QueryResult:
        if isinstance(self._expr, StringLiteral):
            ts_ms, text = self._grid.times_ms(), valid_utf8(self._expr.value)
            return QueryResult(ValueType.STRING, NO_LABELS, np.arange(2), ts_ms, np.zeros(1), text=text)
        plan = self._plan
        if plan is self._kept:
            if (result := self._result_of_kept(plan)) is not None:
                return result
            plan = self._new_plan()
        result = self._result_of(plan)
        if self._slot is not None:
            self._slot.offer(plan, self._context.meter)
        return result

    def _result_of_kept(self, plan: Plan) -> QueryResult | None:
        """None if the query must be planned after all."""
        context, meter = self._context, self._context.meter
        samples_before, bytes_before = meter.samples, meter.memory_bytes
        with plan.running_for(context, self._sources) as is_free:
            try:
                return self._result_of(plan) if is_free else None
            except BaseException as error:
                # No task may be left in the plan when the next run gets it.
                context.scheduler.stop()
                if not isinstance(error, LabelsForgotten):
                    raise
        assert self._slot is not None
        self._slot.refuse()
        context.start_over()
        # Nothing must count twice against the query's limits.
        meter.add_samples(samples_before - meter.samples)
        meter.release(meter.memory_bytes - bytes_before)
        return None

    def _result_of(self, plan: Plan) -> QueryResult:
        labels, points = self._collect(plan)
        notes = self._context.notes
        return QueryResult(self._kind, labels, *points[1:], "", notes.warnings, notes.infos)

    def _collect(self, plan: Plan) -> tuple[LabelTable, SampleBlock]:
        context, grid, root = self._context, self._grid, plan.root
        if plan.labels.size <= MOST_PACKED_SETS and isinstance(root, Operator) and fits_a_block(root, grid):
            points = collect_block(root, grid, plan.order)
            return plan.answer(points.rows, are_in_order=True)[0], points
        labels = plan.labels

        def arrange(rows: Rows) -> Rows:
            nonlocal labels
            context.meter.reserve(24 * len(rows))
            labels, rows = plan.answer(rows, are_in_order=False)
            return rows

        if isinstance(root, Operator):
            points = collect(root, grid, arrange)
        else:
            points = gather(context, [root.tasks(grid)], labels.size, arrange)
        return labels, points
