"""A query whose series are selected: it can be priced, and then run."""

import traceback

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

from . import labelsets
from .blocks import Rows, SampleBlock
from .context import BYTES_PER_BLOCK_CELL, HISTOGRAM_WEIGHT, SERIES_BYTES, Context, Overwrite
from .grid import Grid
from .labelsets import DROP_MARK, NO_LABELS
from .operators.base import Operator, RangeVector
from .operators.gather import collect, collect_block, fits_a_block, gather
from .operators.renaming import drop_marked_metadata, rename
from .operators.scalars import OneSeries
from .planner import NewPlanner, reads_samples_to_plan
from .result import QueryResult


class PreparedQuery:
    """It runs once, while its reader is open."""

    def __init__(self, context: Context, expr: Expr, grid: Grid, new_planner: NewPlanner) -> None:
        if not grid.is_instant and expr.type not in (ValueType.SCALAR, ValueType.VECTOR):
            raise BadInputError(
                f'invalid parameter "query": invalid expression type "{expr.type.description}" '
                "for range query, must be Scalar or instant Vector"
            )
        self._context, self._root, self._expr, self._grid = context, expr, unwrap(expr), grid
        self._new_planner = new_planner
        self._sources = list(map(context.source, context.timing.selector_ranges(expr, grid)))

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
            series, samples = series + source.selection.labels.size, samples + resolution.samples
            hourly_rows += resolution.rows.get(HOUR_MS, 0)
            five_minute_rows += resolution.rows.get(FIVE_MINUTES_MS, 0)
        if self._expr.type is ValueType.STRING:
            points, held_bytes = 1, 0
        elif reads_samples_to_plan(self._expr):
            points, held_bytes = max(series, 1) * grid.size, min(context.held_bytes, 16 * samples)
        else:
            plan = self._plan
            samples += context.subquery_points
            points = plan.max_rows_per_step * grid.size if isinstance(plan, Operator) else samples
            steps = min(plan.steps_that_fit(), grid.size)
            held_bytes = plan.held_bytes_per_step * steps
        cells = max(samples, series * grid.size) * (HISTOGRAM_WEIGHT if context.reads_histograms else 1)
        depth = context.scheduler.depth
        in_flight_bytes = min(
            min(cells, context.block_cells * depth) * context.block_cell_bytes,
            context.largest_block_cells * depth * BYTES_PER_BLOCK_CELL,
        )
        memory_bytes = series * SERIES_BYTES + in_flight_bytes + held_bytes
        return Cost(series, samples, points, memory_bytes, hourly_rows, five_minute_rows)

    @property
    def overwrites(self) -> list[Overwrite]:
        """Known once `estimate` is, unless planning reads samples."""
        return self._context.overwrites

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
    def _plan(self) -> Operator | RangeVector:
        planner = self._new_planner(self._context, self._root)
        if self._expr.type is ValueType.SCALAR:
            return OneSeries(planner.scalar(self._expr, self._grid))
        if self._expr.type is ValueType.MATRIX:
            return planner.matrix(self._expr, self._grid)
        vector = planner.vector(self._expr, self._grid)
        if DROP_MARK in vector.labels.names:
            return rename(vector, drop_marked_metadata(vector.labels))
        return vector

    def _evaluate(self) -> QueryResult:
        context, grid = self._context, self._grid
        if isinstance(self._expr, StringLiteral):
            ts_ms, text = grid.times_ms(), valid_utf8(self._expr.value)
            return QueryResult(ValueType.STRING, NO_LABELS, np.arange(2), ts_ms, np.zeros(1), text=text)
        kind = self._expr.type if grid.is_instant else ValueType.MATRIX
        labels, points = self._collect(self._plan, is_sorted=kind is ValueType.MATRIX)
        return QueryResult(kind, labels, *points[1:], "", context.notes.warnings, context.notes.infos)

    def _collect(self, plan: Operator | RangeVector, is_sorted: bool) -> tuple[LabelTable, SampleBlock]:
        context, grid = self._context, self._grid
        labels = drop_marked_metadata(plan.labels) if DROP_MARK in plan.labels.names else plan.labels
        if labels.size <= MOST_PACKED_SETS and isinstance(plan, Operator) and fits_a_block(plan, grid):
            points = collect_block(plan, grid, labelsets.sorted_order(labels) if is_sorted else None)
            return labelsets.take(labels, points.rows), points
        answer = labels

        def arrange(rows: Rows) -> Rows:
            nonlocal answer
            context.meter.reserve(16 * len(rows))
            answer = labelsets.take(labels, rows)
            if not is_sorted:
                return rows
            order = labelsets.sorted_order(answer)
            answer = answer.take(order)
            return rows[order]

        if isinstance(plan, Operator):
            points = collect(plan, grid, arrange)
        else:
            points = gather(context, [plan.tasks(grid)], labels.size, arrange)
        return answer, points
