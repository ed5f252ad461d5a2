"""Functions of a range vector, for the windows that hold histograms."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from promlake.common.arrays import expand_ranges, offsets_of
from promlake.model.labels import LabelTable
from promlake.query.engine import notes
from promlake.query.engine.blocks import Block, SampleBlock
from promlake.query.engine.cells import ABSENT, Cells, histogram_cells, histogram_numbers, holds_histogram
from promlake.query.engine.context import Context
from promlake.query.engine.histograms.algebra import (
    MEAN_WEIGHT,
    Flags,
    Numbers,
    Sums,
    add_up,
    divide,
    find_resets,
    multiply,
)
from promlake.query.engine.histograms.table import COUNT, Histograms
from promlake.query.engine.kernels.windows import find_bounds, find_extrapolations
from promlake.query.promql.nodes import Expr

from .histogram_sums import note_aggregation
from .resets import count_between, find_breaks


class HistogramWindows:
    """A window is known by its place in the flattened output, and holds the samples `low:high`."""

    def __init__(
        self,
        context: Context,
        labels: LabelTable,
        argument: Expr,
        samples: SampleBlock,
        ends_ms: NDArray[np.int64],
        length_ms: int,
    ) -> None:
        assert samples.histograms is not None
        self._context, self._labels, self._argument = context, labels, argument
        self._samples, self._table = samples, samples.histograms
        self._ends_ms, self._length_ms = ends_ms, length_ms
        lows, highs = np.empty((2, len(samples.rows), len(ends_ms)), np.int64)
        find_bounds(samples.offsets, samples.ts_ms, ends_ms, length_ms, lows, highs)
        self._lows, self._highs = lows.ravel(), highs.ravel()
        self._is_histogram = holds_histogram(samples.cells)
        self._numbers = np.where(self._is_histogram, histogram_numbers(samples.cells), 0)
        self._sizes = count_between(self._is_histogram, self._lows, self._highs)
        self._is_mixed = (self._sizes > 0) & (self._sizes < self._highs - self._lows)

    def evaluate(self, function: str, of_floats: Cells) -> Block:
        """`of_floats` is the function of each window's floats alone. It is overwritten."""
        out, table = of_floats.ravel(), None
        if function in ("changes", "resets"):
            windows = np.flatnonzero(self._sizes)
            out[windows] = count_between(
                self._breaks(function), self._lows[windows] + 1, self._highs[windows]
            )
        elif function in ("irate", "idelta"):
            table = self._last_change(function == "irate", out)
        elif function in ("rate", "increase", "delta", "sum_over_time", "avg_over_time"):
            self._note(notes.MIXED_TYPES, self._is_mixed)
            out[self._is_mixed] = ABSENT
            is_sum = function.endswith("_over_time")
            windows = np.flatnonzero(~self._is_mixed & (self._sizes >= (1 if is_sum else 2)))
            table = self._sum(function, windows, out) if is_sum else self._change(function, windows, out)
        else:
            self._note(notes.HISTOGRAMS_IGNORED, self._is_mixed)
        return Block(self._samples.rows, of_floats, table)

    def _breaks(self, function: str) -> Flags:
        return find_breaks(self._context, self._samples, function)

    def _sum(self, function: str, windows: Numbers, out: Cells) -> Histograms:
        is_mean, spans = function == "avg_over_time", (self._lows[windows], self._highs[windows])
        weights = np.full(len(self._numbers), MEAN_WEIGHT if is_mean else 1.0)
        sums = add_up(self._context, self._table, self._numbers, *spans, weights)
        note_aggregation(self._context, sums, self._argument)
        table = self._place(sums, windows, out)
        return divide(table, self._sizes[windows] * MEAN_WEIGHT) if is_mean else table

    def _change(self, function: str, windows: Numbers, out: Cells) -> Histograms:
        lows, highs = self._lows[windows], self._highs[windows]
        is_gauge = self._table.is_gauge[self._numbers]
        if function == "delta":
            self._note(notes.NOT_A_GAUGE, windows[~(is_gauge[lows] & is_gauge[highs - 1])])
            is_reset = np.zeros(len(self._numbers), np.bool_)
        else:
            self._note(notes.NOT_A_COUNTER, windows[count_between(is_gauge, lows, highs) > 0])
            is_reset = self._breaks("resets")
        table = self._place(self._growth(lows, highs, is_reset, coarsens_first=True), windows, out)

        first_ms, last_ms = self._samples.ts_ms[lows], self._samples.ts_ms[highs - 1]
        ends_ms, factors = self._ends_ms[windows % len(self._ends_ms)], np.empty(len(windows))
        times_ms = first_ms - ends_ms + self._length_ms, last_ms - first_ms, ends_ms - last_ms
        initial, growth = self._table.totals[self._numbers[lows], COUNT], table.totals[:, COUNT]
        zero_shares = np.where(
            (function != "delta") & (growth > 0) & (initial >= 0), initial / growth, np.inf
        )
        find_extrapolations(*times_ms, highs - lows - 1, zero_shares, factors)
        return multiply(
            table, factors / (self._length_ms / 1000) if function == "rate" else factors
        ).as_gauges()

    def _last_change(self, is_rate: bool, out: Cells) -> Histograms:
        """`irate` and `idelta` see only the last two samples."""
        windows = np.flatnonzero((self._sizes > 0) & (self._highs - self._lows >= 2))
        lasts = self._highs[windows] - 1
        later, earlier = self._is_histogram[lasts], self._is_histogram[lasts - 1]
        self._note(notes.MIXED_TYPES, windows[later != earlier])
        out[windows[later | earlier]] = ABSENT
        windows, lasts = windows[later & earlier], lasts[later & earlier]
        gauges = count_between(self._table.is_gauge[self._numbers], lasts - 1, lasts + 1)
        self._note(
            notes.NOT_A_COUNTER if is_rate else notes.NOT_A_GAUGE,
            windows[gauges > 0 if is_rate else gauges < 2],
        )
        is_reset = np.zeros(len(self._numbers), np.bool_)
        if is_rate:
            is_reset[lasts] = find_resets(
                self._context, self._table, self._numbers[lasts], self._numbers[lasts - 1]
            )
        sums = self._growth(lasts - 1, lasts + 1, is_reset, coarsens_first=False)
        table = self._place(sums, windows, out)
        seconds = (self._samples.ts_ms[lasts] - self._samples.ts_ms[lasts - 1]) / 1000
        return (divide(table, seconds) if is_rate else table).as_gauges()

    def _growth(self, lows: Numbers, highs: Numbers, is_reset: Flags, coarsens_first: bool) -> Sums:
        """The last sample, less the first, plus each one that a reset follows.

        If a reset follows the first, its layout must not matter: none of the second is subtracted instead.
        """
        starts_anew = is_reset[lows + 1]
        ends = self._numbers[highs - 1], self._numbers[lows + starts_anew]
        weights = np.where(starts_anew, -0.0, -1.0)
        return self._difference(self._table, ends, weights, is_reset, (lows + 2, highs), coarsens_first)

    def _difference(
        self,
        table: Histograms,
        ends: tuple[Numbers, Numbers],
        first_weights: NDArray[np.float64],
        is_reset: Flags,
        spans: tuple[Numbers, Numbers],
        coarsens_first: bool,
    ) -> Sums:
        """The sum of two histograms, the second weighted, and of the sample before each reset in a span."""
        resets = np.flatnonzero(is_reset)
        first_resets = np.searchsorted(resets, spans[0])
        reset_counts = np.maximum(np.searchsorted(resets, spans[1]) - first_resets, 0)
        offsets = offsets_of(2 + reset_counts)
        starts = offsets[:-1]
        with self._context.meter.holding(48 * int(offsets[-1])):
            terms, weights = np.empty(offsets[-1], np.int64), np.ones(offsets[-1])
            (terms[starts], terms[starts + 1]), weights[starts + 1] = ends, first_weights
            lost = resets[expand_ranges(first_resets, reset_counts)] - 1
            terms[expand_ranges(starts + 2, reset_counts)] = self._numbers[lost]
            sums = add_up(self._context, table, terms, starts, offsets[1:], weights, coarsens_first)
        self._context.notes.reconciled_buckets(sums.reconciling_operations, self._argument)
        return sums

    def _place(self, sums: Sums, windows: Numbers, out: Cells) -> Histograms:
        self._note(notes.MIXED_SCHEMAS, windows[sums.failed])
        out[windows] = np.where(sums.failed, ABSENT, histogram_cells(np.arange(len(windows))))
        return sums.finished()

    def _note(self, message: str, windows: NDArray[Any]) -> None:
        """`windows` are places, or a flag for each place."""
        places = np.flatnonzero(windows) if windows.dtype == np.bool_ else windows
        rows = self._samples.rows[places // len(self._ends_ms)]
        self._context.notes.about_metrics(message, self._labels, rows, self._argument)
