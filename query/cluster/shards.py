"""A shard of a query: some series at some steps. It gives the same result wherever it is evaluated."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from promlake.common.lazy import lazy
from promlake.model.ha_rule import LONGEST_SPACING_MS
from promlake.model.rows import Assembled
from promlake.model.tables import Table
from promlake.query.engine import labelsets
from promlake.query.engine.blocks import Block, Rows
from promlake.query.engine.cells import Cells, absent_cells
from promlake.query.engine.context import Context
from promlake.query.engine.grid import Grid
from promlake.query.engine.operators.aggregations import FOLDS, fold_into
from promlake.query.engine.planner import Planner
from promlake.query.engine.scheduler import Scheduler
from promlake.query.engine.timing import SelectorRange, Timing
from promlake.query.meter import Meter
from promlake.query.promql.nodes import Expr
from promlake.storage.read.lives import Lives
from promlake.storage.read.reader import Reader
from promlake.storage.read.selection import Selection
from promlake.storage.read.stored_rollups import Span, Unproved
from promlake.storage.rollups.reading import RollupPiece

from .states import might_overflow


class Shard(NamedTuple):
    """The per-series `expr`, for the selected series `first:end`.

    With an `aggregation`, the result is a fold's state for `size` groups, and `targets` has each series'
    group. Without, it is the cells of `size` series, and `targets` counts up. `whole_ms` is the time for
    which the server selected the series.
    """

    expr: Expr
    timing: Timing
    delays_name_removal: bool
    whole_ms: tuple[int, int]
    grid: Grid
    first: int
    end: int
    aggregation: str | None
    targets: Rows
    size: int
    watches_overflow: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        return (1 if self.aggregation is None else FOLDS[self.aggregation][1]), self.size, self.grid.size

    @property
    def result_bytes(self) -> int:
        parts, rows, steps = self.shape
        return 8 * parts * rows * steps

    @property
    def wanted(self) -> SelectorRange | None:
        """None if a subquery has no step here."""
        return next(iter(self.timing.selector_ranges(self.expr, self.grid)), None)

    @property
    def selected_ms(self) -> tuple[int, int]:
        """Wider than `wanted`: in an HA pair, samples just outside decide which are kept within."""
        wanted, (first_ms, last_ms) = self.wanted, self.whole_ms
        assert wanted is not None
        start_ms, end_ms = wanted.start_ms - LONGEST_SPACING_MS, wanted.end_ms + LONGEST_SPACING_MS
        return max(start_ms, first_ms), min(end_ms, last_ms)


class ShardResult(NamedTuple):
    """`might_overflow` says that the order in which its values are added may matter beyond rounding."""

    values: Cells
    might_overflow: bool


class SeriesRange(Selection):
    """Consecutive series of a selection, with their floats alone."""

    def __init__(self, selection: Selection, first: int, end: int) -> None:
        super().__init__()
        self._whole, self._first = selection, first
        self.labels = labelsets.take(selection.labels, np.arange(first, end))

    @property
    def fingerprints(self) -> NDArray[np.uint64]:
        return self._whole.fingerprints[self._first : self._first + len(self)]

    def has_rows(self, table: Table) -> bool:
        return table is Table.SAMPLES

    def assembled(self, table: Table, first: int, end: int, start_ms: int, end_ms: int) -> Assembled:
        return self._whole.assembled(table, self._first + first, self._first + end, start_ms, end_ms)

    def assembled_of(self, table: Table, rows: Rows, start_ms: int, end_ms: int) -> Assembled:
        return self._whole.assembled_of(table, self._first + rows, start_ms, end_ms)

    @lazy
    def lives(self) -> Lives:
        return self._whole.lives.take(slice(self._first, self._first + len(self)))

    def rollup_hours(self, width_ms: int, start_ms: int, end_ms: int) -> NDArray[np.int64]:
        return self._whole.rollup_hours(width_ms, start_ms, end_ms)

    def rollup_pieces(
        self, rows: Rows, span: Span, names: tuple[str, ...]
    ) -> Sequence[RollupPiece | Unproved]:
        return self._whole.rollup_pieces(self._first + rows, span, names)

    def expired_hours(self, start_ms: int, end_ms: int, rows: Rows | None = None) -> NDArray[np.int64]:
        rows = np.arange(len(self)) if rows is None else rows
        return self._whole.expired_hours(start_ms, end_ms, self._first + rows)

    def _estimate_rows(self, table: Table, start_ms: int, end_ms: int) -> float:
        if table is not Table.SAMPLES:
            return 0
        return self._whole.estimate_samples(start_ms, end_ms) * len(self) / len(self._whole)


class ShardContext(Context):
    """Its one selector's series are given, and already paid for."""

    def __init__(self, shard: Shard, series: SeriesRange, meter: Meter, scheduler: Scheduler) -> None:
        super().__init__(cast(Reader, None), meter, scheduler, shard.timing, shard.delays_name_removal)
        self._series = series

    def select(self, wanted: SelectorRange) -> Selection:
        return self._series


def blocks_of(shard: Shard, context: ShardContext) -> Iterator[tuple[slice, Block]]:
    """Each with its place among the shard's steps."""
    vector, done = Planner(context).vector(shard.expr, shard.grid), 0
    for grid in vector.slices(shard.grid):
        for block in vector.blocks(grid):
            yield slice(done, done + grid.size), block
        done += grid.size


def fold_steps(aggregation: str, state: Cells, steps: slice, cells: Cells, groups: NDArray[Any]) -> None:
    """Into some of a state's steps. The kernel takes only whole arrays."""
    if steps == slice(0, state.shape[2]):
        fold_into(aggregation, state, cells, groups)
        return
    touched, groups = np.unique(groups, return_inverse=True)
    part = np.ascontiguousarray(state[:, touched, steps])
    fold_into(aggregation, part, cells, groups)
    state[:, touched, steps] = part


def evaluate(shard: Shard, context: ShardContext) -> ShardResult:
    """The caller reserves the result's memory."""
    values = absent_cells(*shard.shape) if shard.aggregation is None else np.zeros(shard.shape)
    is_risky = False
    for steps, block in blocks_of(shard, context):
        if shard.aggregation is None:
            values[0, shard.targets[block.rows], steps] = block.cells
        else:
            fold_steps(shard.aggregation, values, steps, block.cells, shard.targets[block.rows])
            is_risky = is_risky or (shard.watches_overflow and might_overflow(block.cells))
    return ShardResult(values, is_risky)
