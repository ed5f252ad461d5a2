"""Holding an operator's whole output, densely or as samples."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from promlake.common.lazy import lazy
from promlake.query.engine.blocks import POINT_BYTES, Block, HistogramPool, Rows, SampleBlock, join_samples
from promlake.query.engine.cells import Cells, absent_cells
from promlake.query.engine.context import HISTOGRAM_WEIGHT, Context
from promlake.query.engine.grid import Grid
from promlake.query.engine.histograms.table import Histograms
from promlake.query.engine.kernels.moves import list_points

from .base import Operator, SampleTask, Task, then

CELL_BYTES = 8
_COLLECTED_BYTES = 2 * CELL_BYTES + POINT_BYTES
_NO_ROWS = np.empty(0, np.int64)


class Holding:
    """Memory that an operator keeps until its `with` block ends."""

    def __init__(self, context: Context) -> None:
        self._meter = context.meter
        self._size_bytes = 0

    @lazy
    def _pool(self) -> HistogramPool:
        return HistogramPool()

    def __enter__(self) -> Holding:
        return self

    def __exit__(self, *exception: object) -> None:
        self._meter.release(self._size_bytes)

    def reserve(self, size_bytes: int) -> None:
        self._meter.reserve(size_bytes)
        self._size_bytes += size_bytes

    def release(self, size_bytes: int) -> None:
        self._meter.release(size_bytes)
        self._size_bytes -= size_bytes

    def cells(self, rows: int, steps: int) -> Cells:
        self.reserve(rows * steps * CELL_BYTES)
        return absent_cells(rows, steps)

    def zeros(self, dtype: Any, *shape: int) -> Any:
        self.reserve(math.prod(shape) * np.dtype(dtype).itemsize)
        return np.zeros(shape, dtype)

    def adopt(self, block: Block) -> Cells:
        """The block's cells, referring to `histograms()`."""
        if block.histograms is None:
            return block.cells
        before = self._pool.size_bytes
        cells = self._pool.adopt(block.cells, block.histograms)
        self.reserve(2 * (self._pool.size_bytes - before))
        return cells

    def histograms(self) -> Histograms | None:
        return self._pool.table()


def held_cell_bytes(operator: Operator) -> int:
    """What one of its cells costs to hold; a guess, for histograms."""
    return HISTOGRAM_WEIGHT * CELL_BYTES if operator.may_hold_histograms else CELL_BYTES


@contextmanager
def materialised(operator: Operator, grid: Grid) -> Iterator[Block]:
    """Every row, in place."""
    with Holding(operator.context) as holding:
        cells = holding.cells(operator.labels.size, grid.size)
        for block in operator.blocks(grid):
            cells[block.rows] = holding.adopt(block)
        yield Block(np.arange(len(cells)), cells, holding.histograms())


def fits_a_block(operator: Operator, grid: Grid) -> bool:
    return (
        operator.labels.size * grid.size <= operator.context.block_cells
        and grid.size <= operator.steps_in_a_slice(grid)
        and not operator.may_hold_histograms
    )


def collect_block(operator: Operator, grid: Grid, order: Rows | None) -> SampleBlock:
    """`collect` for an operator that `fits_a_block`. `order`, if given, has all its rows."""
    meter, size, blocks = operator.context.meter, operator.labels.size, list(operator.blocks(grid))
    meter.reserve(most_bytes := size * (grid.size + 1) * _COLLECTED_BYTES)
    if len(blocks) == 1:
        rows, cells = np.ascontiguousarray(blocks[0].rows), np.ascontiguousarray(blocks[0].cells)
    else:
        rows = np.concatenate([_NO_ROWS, *(block.rows for block in blocks)])
        cells = np.concatenate([np.empty((0, grid.size)), *(block.cells for block in blocks)])
    filled, offsets = np.empty(size, np.int64), np.empty(size + 1, np.int64)
    both, steps = np.empty((2, cells.size + 1), np.int64), (grid.start_ms, grid.step_ms)
    count = list_points(
        cells, rows, rows if order is None else order, *steps, np.zeros(size, np.int64), filled, offsets, both
    )
    if (end := offsets.item(count)) < cells.size:  # Or a kept result would hold more than it counts.
        both = both[:, :end].copy()
    points = SampleBlock(filled[:count], offsets[: count + 1], both[0, :end], both[1, :end].view(np.float64))
    meter.release(most_bytes - points.size_bytes)
    return points


def collect(
    operator: Operator,
    grid: Grid,
    arrange: Callable[[Rows], Rows] | None = None,
    counts_as_samples: bool = False,
) -> SampleBlock:
    """Every point, slice by slice. See `gather`."""

    def to_points(times_ms: NDArray[np.int64], block: Block) -> SampleBlock:
        if counts_as_samples:
            operator.context.meter.add_samples(block.cells.size)
        return block.to_samples(times_ms)

    slices = (
        then(operator.tasks(part), functools.partial(to_points, part.times_ms()))
        for part in operator.slices(grid)
    )
    return gather(operator.context, slices, operator.labels.size, arrange)


def gather(
    context: Context,
    slices: Iterable[Iterator[SampleTask]],
    row_count: int,
    arrange: Callable[[Rows], Rows] | None,
) -> SampleBlock:
    """The tasks' series, as they first came unless `arrange` reorders them. Their memory stays reserved."""
    pieces, new_rows = [], [np.empty(0, np.int64)]
    seen = np.zeros(row_count, np.bool_)
    with Holding(context) as holding:
        for tasks in slices:
            context.checkpoint()
            for piece in context.in_order(then(tasks, SampleBlock.trimmed)):
                holding.reserve(piece.size_bytes)
                if not len(piece.rows):
                    continue
                pieces.append(piece)
                new_rows.append(piece.rows[~seen[piece.rows]])
                seen[piece.rows] = True
        rows = np.concatenate(new_rows)
        if arrange is not None:
            rows = arrange(rows)
        size_bytes = sum(piece.size_bytes for piece in pieces)
        context.meter.reserve(size_bytes)
        if len(pieces) == 1 and np.array_equal(rows, pieces[0].rows):
            return pieces[0]
        joined = join_samples(pieces, rows, row_count, context.checkpoint)
        context.meter.release(size_bytes - joined.size_bytes)
        return joined


def replay(context: Context, points: SampleBlock, times_ms: NDArray[np.int64]) -> Iterator[Task]:
    """Put points back on the steps that they came from."""
    for first, end in context.row_ranges(0, len(points.rows), len(times_ms)):
        yield functools.partial(points.part(first, end).latest, times_ms, 1)
