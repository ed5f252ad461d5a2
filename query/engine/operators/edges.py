"""What `anchored` and `smoothed` do: they give a window values at its very edges, without extrapolating."""

import functools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from promlake.common.arrays import expand_ranges, offsets_of
from promlake.common.errors import ExecutionError
from promlake.query.engine.blocks import Block, SampleBlock
from promlake.query.engine.cells import ABSENT, holds_histogram
from promlake.query.engine.grid import Grid
from promlake.query.engine.kernels.edges import edge_changes, edge_values, find_edges
from promlake.query.engine.timing import Window
from promlake.query.promql.nodes import Expr

from .base import Operator, RangeVector, SampleTask, Task, Windows, then
from .histogram_edges import HistogramEdges
from .resets import count_between, find_breaks

_FUNCTIONS = {
    "anchored": ("changes", "delta", "increase", "rate", "resets"),
    "smoothed": ("delta", "increase", "rate"),
}
# A cell, the bounds of its samples, and a temporary.
_CELL_BYTES = 32


def check_function(edges: str, function: str) -> None:
    if function not in (allowed := _FUNCTIONS[edges]):
        raise ExecutionError(
            f"{edges} modifier can only be used with: {', '.join(allowed)} - not with {function}"
        )


def _used_samples(samples: SampleBlock, window: Window, grid: Grid) -> NDArray[np.int64]:
    """Where each cell's samples start, and where they end."""
    spans = np.empty((2, len(samples.rows), grid.size), np.int64)
    lengths_ms = window.length_ms, window.margin_ms
    find_edges(samples.offsets, samples.ts_ms, window.ends_ms(grid), *lengths_ms, window.is_smoothed, *spans)
    return spans


def evaluate_edges(
    source: Windows, function: str | None, argument: Expr, samples: SampleBlock, grid: Grid
) -> Block:
    """Without a function, the value at the end of each window."""
    context, window, ends_ms = source.context, source.window, source.window.ends_ms(grid)
    with context.meter.holding(samples.size_bytes + _CELL_BYTES * len(samples.rows) * grid.size):
        lows, highs = _used_samples(samples, window, grid)
        if function in ("changes", "resets"):
            counts = count_between(
                find_breaks(context, samples, function), np.minimum(lows + 1, highs), highs
            )
            return Block(samples.rows, np.where(lows < highs, counts, ABSENT))
        out, inputs = np.empty(lows.shape), (samples.ts_ms, samples.cells, lows, highs, ends_ms)
        if function is None:
            edge_values(*inputs, True, out)
        else:
            resets = np.flatnonzero(samples.cells[1:] < samples.cells[:-1]) + 1
            divisor = window.length_ms / 1000 if function == "rate" else 1.0
            edge_changes(
                *inputs, window.length_ms, window.is_smoothed, function != "delta", resets, divisor, out
            )
        if samples.histograms is None or not holds_histogram(samples.cells).any():
            return Block(samples.rows, out)
        mixed = HistogramEdges(context, source.labels, argument, samples, window, grid)
        return mixed.evaluate_edges(function, lows.ravel(), highs.ravel(), out)


class Smoothed(Operator):
    """An instant selector that interpolates between the samples around each step."""

    def __init__(self, source: Windows, node: Expr) -> None:
        super().__init__(source.context, source.labels, source)
        self._source, self._node = source, node

    def tasks(self, grid: Grid) -> Iterator[Task]:
        return self._source.evaluated(grid, functools.partial(evaluate_edges, self._source, None, self._node))


class WithEdges(RangeVector):
    """As the answer to a query: the samples inside the window, and one on each of its edges."""

    def __init__(self, source: RangeVector) -> None:
        super().__init__(source.context, source.labels, source.window, source)
        self._source = source

    def tasks(self, grid: Grid) -> Iterator[SampleTask]:
        return then(self._source.tasks(grid), functools.partial(self._extended, grid))

    def _extended(self, grid: Grid, samples: SampleBlock) -> SampleBlock:
        window = self.window
        if holds_histogram(samples.cells).any():
            raise ExecutionError(f"{window.edges} modifier is not supported with histograms")
        spans = _used_samples(samples, window, grid)
        filled = np.flatnonzero(spans[0] < spans[1])
        if not len(filled):
            return samples.where(np.zeros(len(samples.cells), np.bool_))
        lows, highs = spans[0, filled], spans[1, filled]
        ends_ms = window.ends_ms(grid)
        starts_ms, (lefts, rights) = ends_ms - window.length_ms, np.empty((2, len(filled), 1))
        edge_values(
            samples.ts_ms,
            samples.cells,
            lows,
            highs if window.is_smoothed else lows + 1,
            starts_ms,
            False,
            lefts,
        )
        edge_values(samples.ts_ms, samples.cells, lows, highs, ends_ms, True, rights)
        firsts = (lows + (samples.ts_ms[lows] <= starts_ms)).ravel()
        lengths = np.maximum((highs - (samples.ts_ms[highs - 1] >= ends_ms)).ravel() - firsts, 0)
        offsets = offsets_of(lengths + 2)
        ts_ms, cells = np.empty(offsets[-1], np.int64), np.empty(offsets[-1])
        places, inside = expand_ranges(offsets[:-1] + 1, lengths), expand_ranges(firsts, lengths)
        ts_ms[places], cells[places] = samples.ts_ms[inside], samples.cells[inside]
        ts_ms[offsets[:-1]], cells[offsets[:-1]] = starts_ms, lefts.ravel()
        ts_ms[offsets[1:] - 1], cells[offsets[1:] - 1] = ends_ms, rights.ravel()
        return SampleBlock(samples.rows[filled], offsets, ts_ms, cells)
