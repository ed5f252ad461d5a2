"""Operators that evaluate their input at other times: subqueries, and expressions pinned by `@`."""

import functools
from collections.abc import Iterator

import numpy as np

from promlake.model.labels import LabelTable
from promlake.query.engine.blocks import POINT_BYTES, Block, SampleBlock
from promlake.query.engine.context import Context
from promlake.query.engine.grid import Grid
from promlake.query.engine.histograms.table import UNKNOWN
from promlake.query.engine.timing import Window

from .base import Operator, RangeVector, SampleTask, Task, ready, then
from .gather import collect, replay


class SubquerySamples(RangeVector):
    def __init__(self, inner: Operator, window: Window, step_ms: int, outer_step_ms: int) -> None:
        super().__init__(inner.context, inner.labels, window, inner)
        self._inner = inner
        self._step_ms = step_ms
        self.held_bytes_per_step = inner.held_bytes_per_step * outer_step_ms // step_ms
        self.max_span_ms = max(inner.max_span_ms, 4 * window.length_ms)

    def tasks(self, grid: Grid) -> Iterator[SampleTask]:
        tasks = self._tasks(grid)
        return then(tasks, _without_reset_hints) if self.may_hold_histograms else tasks

    def _tasks(self, grid: Grid) -> Iterator[SampleTask]:
        inner, context = self._inner, self.context
        steps = self.window.inner_grid(grid, self._step_ms)
        if not steps.size:
            return
        # Slicing the inner steps means holding every point, so it is done only where needed or cheap.
        is_small = 2 * POINT_BYTES * steps.size * inner.labels.size <= context.held_bytes
        must_slice = steps.size > min(inner.steps_that_fit(), context.block_cells)
        if must_slice or (is_small and steps.end_ms - steps.start_ms > inner.max_span_ms):
            points = collect(inner, steps, counts_as_samples=True)
            for first, end in context.row_ranges(0, len(points.rows), max(steps.size, grid.size)):
                yield ready(points.part(first, end))
            context.meter.release(points.size_bytes)
            return
        tasks = then(inner.tasks(steps), functools.partial(self._to_samples, steps))
        if steps.size >= grid.size:
            yield from tasks
            return
        # With more outer steps than inner ones, a block's rows would no longer fit a block.
        for samples in context.in_order(tasks):
            for first, end in context.row_ranges(0, len(samples.rows), grid.size):
                yield ready(samples.part(first, end))

    def _to_samples(self, steps: Grid, block: Block) -> SampleBlock:
        self.context.meter.add_samples(block.cells.size)
        return block.to_samples(steps.times_ms())


def _without_reset_hints(samples: SampleBlock) -> SampleBlock:
    """Its steps may skip or repeat the samples that the hints were about."""
    if (table := samples.histograms) is None:
        return samples
    return samples._replace(
        histograms=table._replace(hints=np.full_like(table.hints, UNKNOWN)).as_gauges(table.is_gauge)
    )


class Pinned(Operator):
    """An expression that is the same at every step, evaluated once."""

    def __init__(self, inner: Operator, time_ms: int) -> None:
        super().__init__(inner.context, inner.labels)
        self.inputs = (inner,)
        self._inner = inner
        self._after_start_ms = time_ms - inner.context.timing.grid.start_ms  # A kept plan moves on.
        self.may_hold_histograms = inner.may_hold_histograms
        self.max_rows_per_step = inner.max_rows_per_step
        self._points: SampleBlock | None = None

    def end_run(self) -> None:
        self._points = None

    def tasks(self, grid: Grid) -> Iterator[Task]:
        time_ms = self.context.timing.grid.start_ms + self._after_start_ms
        if self._points is None:
            self._points = collect(self._inner, Grid.instant(time_ms))
        return replay(self.context, self._points, np.full(grid.size, time_ms))


class Recorded(Operator):
    """Points worked out while planning, by a function whose output labels depend on its input's values."""

    def __init__(self, context: Context, labels: LabelTable, points: SampleBlock) -> None:
        super().__init__(context, labels)
        self._points = points
        self.may_hold_histograms = points.histograms is not None

    def tasks(self, grid: Grid) -> Iterator[Task]:
        return replay(self.context, self._points, grid.times_ms())
