"""Operators whose input is evaluated shard by shard, on Ray."""

import math
from collections.abc import Iterator
from contextlib import closing

import numpy as np

from promlake.common.units import MAX_TIME_MS
from promlake.query.engine import labelsets
from promlake.query.engine.blocks import Block, Rows
from promlake.query.engine.cells import Cells
from promlake.query.engine.context import Context
from promlake.query.engine.grid import Grid
from promlake.query.engine.operators.aggregations import Folded
from promlake.query.engine.operators.base import Operator, Task, in_blocks
from promlake.query.engine.operators.gather import CELL_BYTES
from promlake.query.engine.operators.histogram_sums import GroupSums
from promlake.query.engine.timing import SelectorRange
from promlake.query.promql.nodes import Aggregate, Expr

from .dispatch import Dispatcher
from .shards import Shard, blocks_of, fold_steps
from .splitting import Cut, Extent, cut
from .states import depends_on_order, merged

# At least this many results fit in the dispatcher's room, so that some tasks run side by side.
_RESULTS_IN_ROOM = 8
# Each task finds its series among all that are selected, which must stay a small part of its work.
_LEAST_TASK_SAMPLES_PER_SERIES = 10


class Operand:
    """A per-series expression with a row for each selected series. It reads `samples` for all of `wanted`."""

    def __init__(
        self, context: Context, dispatcher: Dispatcher, expr: Expr, wanted: SelectorRange, samples: int
    ) -> None:
        self.dispatcher = dispatcher
        self.selection = context.select(wanted)
        self._context, self._expr = context, expr
        self._whole_ms = wanted.start_ms, wanted.end_ms
        self._samples_per_ms = samples / _length_ms(wanted)

    def cut(self, grid: Grid, state_bytes: int = 0, cells_bytes: int = 0) -> Cut:
        """Results shrink with the time slice if they are a state, and with the range of series if cells."""
        span_ms = self._span_ms(grid)
        # A subquery may have no step in the first window, but then its windows are short.
        window_ms = self._span_ms(Grid(grid.start_ms, grid.step_ms, 1))
        extent = Extent(len(self.selection), span_ms, window_ms)
        task_samples = max(self.dispatcher.task_samples, _LEAST_TASK_SAMPLES_PER_SERIES * extent.series)
        tasks = math.ceil(self._samples_per_ms * span_ms / task_samples)
        largest_bytes = max(self.dispatcher.room_bytes // _RESULTS_IN_ROOM, 1)
        min_slices, min_ranges = (
            max(math.ceil(size / largest_bytes), 1) for size in (state_bytes, cells_bytes)
        )
        return cut(grid, extent, max(tasks, 1), min_slices, min_ranges)

    def shard(
        self, grid: Grid, first: int, end: int, aggregation: str | None, targets: Rows, size: int
    ) -> Shard:
        timing, delays = self._context.timing, self._context.delays_name_removal
        return Shard(self._expr, timing, delays, self._whole_ms, grid, first, end, aggregation, targets, size)

    def _span_ms(self, grid: Grid) -> int:
        return max(map(_length_ms, self._context.timing.selector_ranges(self._expr, grid)), default=1)


def _length_ms(wanted: SelectorRange) -> int:
    return max(wanted.end_ms - wanted.start_ms + 1, 1)


def _steps_of(part: Grid, whole: Grid) -> slice:
    first = (part.start_ms - whole.start_ms) // whole.step_ms
    return slice(first, first + part.size)


class RemoteFolded(Folded):
    """Each task folds its series, and the states are merged in the order of the series."""

    can_be_kept = False

    def __init__(self, node: Aggregate, vector: Operator, operand: Operand) -> None:
        super().__init__(node, vector)
        self._operand = operand
        # Each shard slices its own steps further, as its input needs.
        self.held_bytes_per_step -= vector.held_bytes_per_step
        self.max_span_ms = MAX_TIME_MS

    def _fill(self, state: Cells, sums: GroupSums | None, grid: Grid) -> None:
        operand, shards = self._operand, self._shards(grid, state.nbytes)
        is_sequential = False
        with closing(operand.dispatcher.results(operand.selection, shards)) as results:
            for shard, partial in results:
                steps, groups = _steps_of(shard.grid, grid), self._groups.ids[shard.first : shard.end]
                touched = np.empty(shard.size, np.int64)
                touched[shard.targets] = groups
                if shard.first == 0:
                    state[:, touched, steps] = partial.values
                    is_sequential = partial.might_overflow
                elif is_sequential := is_sequential or partial.might_overflow:
                    self._fold_one_by_one(shard, state, steps, groups)
                else:
                    state[:, touched, steps] = merged(self._fold, state[:, touched, steps], partial.values)

    def _shards(self, grid: Grid, state_bytes: int) -> Iterator[Shard]:
        slices, ranges = self._operand.cut(grid, state_bytes=state_bytes)
        watches_overflow = len(ranges) > 1 and depends_on_order(self._fold)
        for part in slices:
            for first, end in ranges:
                groups = labelsets.group_keys(self._groups.ids[first:end], self._groups.size)
                shard = self._operand.shard(part, first, end, self._node.op, groups.ids, groups.size)
                yield shard._replace(watches_overflow=watches_overflow)

    def _fold_one_by_one(self, shard: Shard, state: Cells, steps: slice, groups: Rows) -> None:
        """Whether a sum overflows depends on the order of its terms, which only this keeps."""
        with self._operand.dispatcher.here(shard, self._operand.selection, counts_samples=False) as context:
            for own, block in blocks_of(shard, context):
                place = slice(steps.start + own.start, steps.start + own.stop)
                fold_steps(self._node.op, state, place, block.cells, groups[block.rows])


class RemoteSeries(Operator):
    """Tasks return each series' values at the steps, for an operator that needs them all, such as `topk`."""

    can_be_kept = False

    def __init__(self, vector: Operator, operand: Operand) -> None:
        super().__init__(vector.context, vector.labels)
        self._operand = operand
        self.max_rows_per_step = vector.max_rows_per_step

    def tasks(self, grid: Grid) -> Iterator[Task]:
        operand = self._operand
        slices, ranges = operand.cut(grid, cells_bytes=self.labels.size * grid.size * CELL_BYTES)
        shards = (
            operand.shard(part, first, end, None, np.arange(end - first), end - first)
            for first, end in ranges
            for part in slices
        )
        with closing(operand.dispatcher.results(operand.selection, shards)) as results:
            for first, end in ranges:
                with self.context.meter.holding((end - first) * grid.size * CELL_BYTES):
                    cells = np.empty((end - first, grid.size))
                    for part in slices:
                        cells[:, _steps_of(part, grid)] = next(results)[1].values[0]
                    yield from in_blocks(self.context, Block(np.arange(first, end), cells))
