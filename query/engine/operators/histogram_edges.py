"""Anchored and smoothed windows that hold histograms."""

import numpy as np
from numpy.typing import NDArray

from promlake.model.labels import LabelTable
from promlake.query.engine import notes
from promlake.query.engine.blocks import Block, SampleBlock
from promlake.query.engine.cells import ABSENT, Cells, histogram_cells
from promlake.query.engine.context import Context
from promlake.query.engine.grid import Grid
from promlake.query.engine.histograms.algebra import Flags, Numbers, add_pairs, divide, multiply
from promlake.query.engine.histograms.table import Histograms
from promlake.query.engine.timing import Window
from promlake.query.promql.nodes import Expr

from .histogram_windows import HistogramWindows
from .resets import count_between


class HistogramEdges(HistogramWindows):
    """A window must hold no floats, even in its margins."""

    def __init__(
        self,
        context: Context,
        labels: LabelTable,
        argument: Expr,
        samples: SampleBlock,
        window: Window,
        grid: Grid,
    ) -> None:
        wide = window.with_margins()
        super().__init__(context, labels, argument, samples, wide.ends_ms(grid), wide.length_ms)
        self._window, self._edges_ms = window, window.ends_ms(grid)

    def evaluate_edges(self, function: str | None, lows: Numbers, highs: Numbers, of_floats: Cells) -> Block:
        """Each window uses the samples `low:high`. `of_floats` is overwritten where there are histograms."""
        out = of_floats.ravel()
        self._note(notes.MIXED_TYPES, self._is_mixed)
        out[self._sizes > 0] = ABSENT
        is_used = (self._sizes > 0) & ~self._is_mixed & (lows < highs)
        customs = count_between(self._table.is_custom[self._numbers], lows, highs)
        mixes_schemas = is_used & (customs > 0) & (customs < highs - lows)
        self._note(notes.MIXED_SCHEMAS, mixes_schemas)
        windows = np.flatnonzero(is_used & ~mixes_schemas)
        spans, ends_ms = (lows[windows], highs[windows]), self._edges_ms[windows % len(self._edges_ms)]
        if function is None:
            is_gauge = self._table.is_gauge[self._numbers]
            is_reset = self._breaks("resets") & ~(is_gauge & np.roll(is_gauge, 1))
            table = self._at(spans[1] - 1, ends_ms, is_reset)
        else:
            table = self._edge_change(function, windows, *spans, ends_ms)
        out[windows] = histogram_cells(np.arange(len(windows)))
        return Block(self._samples.rows, of_floats, table)

    def _edge_change(
        self, function: str, windows: Numbers, lows: Numbers, highs: Numbers, ends_ms: NDArray[np.int64]
    ) -> Histograms:
        is_reset = np.zeros(len(self._numbers), np.bool_) if function == "delta" else self._breaks("resets")
        starts_ms = ends_ms - self._window.length_ms
        is_cut = self._window.is_smoothed & (self._samples.ts_ms[lows] < starts_ms)
        lefts = self._at(lows + is_cut, np.where(is_cut, starts_ms, ends_ms), is_reset)
        rights = self._at(highs - 1, ends_ms, is_reset)
        if function == "delta":
            self._note(notes.NOT_A_GAUGE, windows[~(lefts.is_gauge & rights.is_gauge)])
        else:
            gauges = count_between(self._table.is_gauge[self._numbers], lows, highs)
            self._note(notes.NOT_A_COUNTER, windows[gauges > 0])
        table, numbers = Histograms.concatenate([self._table, lefts, rights]), np.arange(len(windows))
        ends = self._table.size + len(windows) + numbers, self._table.size + numbers
        # A left edge that was interpolated across a reset is past it.
        spans = lows + 1 + is_cut, highs
        change = self._difference(table, ends, np.full(len(windows), -1.0), is_reset, spans, False).finished()
        if function == "rate":
            change = divide(change, np.full(len(windows), self._window.length_ms / 1000))
        return change.as_gauges()

    def _at(self, places: Numbers, times_ms: NDArray[np.int64], is_reset: Flags) -> Histograms:
        """These samples; but for one that is past its time, the point on the line from the one before."""
        ts_ms, table = self._samples.ts_ms, self._table
        is_past = ts_ms[places] > times_ms
        later = places[is_past]
        shares = (times_ms[is_past] - ts_ms[later - 1]) / (ts_ms[later] - ts_ms[later - 1])
        # After a reset, the line starts at nothing.
        ends = table.take(self._numbers[later])
        starts = multiply(table.take(self._numbers[later - 1 + is_reset[later]]), 1.0 - is_reset[later])
        between = self._added(multiply(self._added(ends, starts, -1.0), shares), starts, 1.0)
        numbers = np.where(is_past, table.size + np.cumsum(is_past) - 1, self._numbers[places])
        return Histograms.concatenate([table, between]).take(numbers)

    def _added(self, left: Histograms, right: Histograms, sign: float) -> Histograms:
        numbers = np.arange(left.size)
        sums = add_pairs(
            self._context, Histograms.concatenate([left, right]), numbers, numbers + left.size, sign
        )
        self._context.notes.reconciled_buckets(sums.reconciling_operations, self._argument)
        return sums.finished()
