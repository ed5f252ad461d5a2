"""The leaves of a plan: stored samples, and instant vectors picked from them."""

import functools
from collections.abc import Iterator

import numpy as np

from promlake.common.units import HOUR_MS
from promlake.model.tables import Table
from promlake.query.engine.blocks import POINT_BYTES, SampleBlock
from promlake.query.engine.cells import ABSENT, histogram_cells, holds_histogram, present
from promlake.query.engine.context import HISTOGRAM_WEIGHT, Context
from promlake.query.engine.grid import Grid
from promlake.query.engine.histograms.table import SUM, Histograms
from promlake.query.engine.timing import SelectorRange, Window

from .base import Operator, RangeVector, SampleTask, Task, then

# Storage decodes about this many series together, so a block should not hold far fewer.
_SERIES_PER_ROW_GROUP = 512
_SAMPLES_PER_SLICE_OF_A_ROW_GROUP = 1 << 20
_LARGEST_BLOCK_SAMPLES = 1 << 21


class Stored(RangeVector):
    """A selector's samples. Only instant selectors, which stale markers end, keep those."""

    def __init__(self, context: Context, wanted: SelectorRange, window: Window, keeps_stale: bool) -> None:
        self._selection = selection = context.select(wanted)
        super().__init__(context, selection.labels, window)
        self._wanted, self._keeps_stale = wanted, keeps_stale
        self.may_hold_histograms = selection.has_rows(Table.HISTOGRAMS)
        span_ms = wanted.end_ms - wanted.start_ms + 1
        row_group_share = _SERIES_PER_ROW_GROUP / max(len(selection), _SERIES_PER_ROW_GROUP)
        self._row_group_samples_per_ms = context.estimate_samples(wanted) * row_group_share / span_ms
        if self._row_group_samples_per_ms and window.at_ms is None:
            efficient_ms = int(_SAMPLES_PER_SLICE_OF_A_ROW_GROUP / self._row_group_samples_per_ms)
            self.max_span_ms = max(efficient_ms, 4 * window.length_ms, 2 * HOUR_MS)

    def tasks(self, grid: Grid) -> Iterator[SampleTask]:
        context = self.context
        start_ms, end_ms = self.window.span_ms(grid)
        start_ms, end_ms = max(start_ms, self._wanted.start_ms), min(end_ms, self._wanted.end_ms)
        if not self.labels.size or start_ms > end_ms:
            return
        weight = HISTOGRAM_WEIGHT if self.may_hold_histograms else 1
        row_group_samples = int(self._row_group_samples_per_ms * (end_ms - start_ms))
        allowed = min(row_group_samples // 2, _LARGEST_BLOCK_SAMPLES, context.largest_block_cells)
        max_samples = max(context.block_cells, allowed)
        series_bytes = (
            row_group_samples * weight * POINT_BYTES // min(self.labels.size, _SERIES_PER_ROW_GROUP)
        )
        for first, end in self._selection.split(start_ms, end_ms, max(max_samples // weight, 1)):
            for low, high in context.row_ranges(first, end, grid.size * weight, max_samples):
                yield functools.partial(self._read, low, high, start_ms, end_ms, series_bytes)

    def _read(self, first: int, end: int, start_ms: int, end_ms: int, series_bytes: int) -> SampleBlock:
        with self.context.meter.holding((end - first) * series_bytes):
            offsets, ts_ms, values = self._selection.read(first, end, start_ms, end_ms)
            samples = SampleBlock(np.arange(first, end), offsets, ts_ms, values)
            # A stored NaN must not pass for a histogram's cell. Most blocks have none, which `min` shows.
            nans = values[np.isnan(values)] if len(values) and np.isnan(values.min()) else values[:0]
            if len(nans) and holds_histogram(nans).any():
                samples = samples._replace(cells=np.where(holds_histogram(values), np.nan, values))
            if self.may_hold_histograms:
                samples = _interleave(samples, self._read_histograms(first, end, start_ms, end_ms))
            self.context.meter.add_samples(len(samples.cells))
            may_be_stale = samples.histograms is not None or (len(nans) and not present(nans).all())
            if may_be_stale and not self._keeps_stale:
                return samples.without_stale_markers()
            return samples

    def _read_histograms(self, first: int, end: int, start_ms: int, end_ms: int) -> SampleBlock:
        offsets, ts_ms, payload = self._selection.read_rows(Table.HISTOGRAMS, first, end, start_ms, end_ms)
        table = Histograms.from_payload(payload)
        cells = np.where(present(table.totals[:, SUM]), histogram_cells(np.arange(table.size)), ABSENT)
        return SampleBlock(np.arange(first, end), offsets, ts_ms, cells, table)


def _interleave(floats: SampleBlock, histograms: SampleBlock) -> SampleBlock:
    """One run of samples for each series. Where both kinds have the same time, the float stays."""
    if not len(histograms.cells):
        return floats
    if not len(floats.cells):
        return histograms
    positions = np.arange(len(floats.rows))
    series = np.concatenate([np.repeat(positions, floats.lengths), np.repeat(positions, histograms.lengths)])
    ts_ms = np.concatenate([floats.ts_ms, histograms.ts_ms])
    order = np.lexsort((ts_ms, series))
    series, ts_ms = series[order], ts_ms[order]
    cells = np.concatenate([floats.cells, histograms.cells])[order]
    merged = SampleBlock(
        floats.rows, floats.offsets + histograms.offsets, ts_ms, cells, histograms.histograms
    )
    return merged.where(np.append(True, (ts_ms[1:] != ts_ms[:-1]) | (series[1:] != series[:-1])))


class Latest(Operator):
    """An instant selector: each series' last sample within the lookback, or that sample's time."""

    def __init__(self, source: RangeVector, want_time: bool = False) -> None:
        super().__init__(source.context, source.labels, source)
        self._source = source
        self._want_time = want_time
        self.may_hold_histograms &= not want_time

    def tasks(self, grid: Grid) -> Iterator[Task]:
        window = self._source.window
        ends_ms = window.ends_ms(grid)
        return then(
            self._source.tasks(grid),
            lambda samples: samples.latest(ends_ms, window.length_ms, self._want_time),
        )
