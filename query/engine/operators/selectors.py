"""The leaves of a plan: stored samples, and instant vectors picked from them."""

import functools
from collections.abc import Iterator

import numpy as np

from promlake.common.units import HOUR_MS
from promlake.model.tables import Table
from promlake.query.engine.blocks import POINT_BYTES, Rows, SampleBlock, stored_floats
from promlake.query.engine.cells import ABSENT, histogram_cells, present
from promlake.query.engine.context import HISTOGRAM_WEIGHT, Context, Source
from promlake.query.engine.grid import Grid
from promlake.query.engine.histograms.table import SUM, Histograms
from promlake.query.engine.timing import INSTANT_SELECTOR, Window
from promlake.storage.read.selection import Selection, as_rows, as_samples

from .base import Operator, RangeVector, SampleTask, Task, Windows
from .resets import with_reset_hints

# Storage decodes about this many series together, so a block should not hold far fewer.
_SERIES_PER_ROW_GROUP = 512
_SAMPLES_PER_SLICE_OF_A_ROW_GROUP = 1 << 20
_LARGEST_BLOCK_SAMPLES = 1 << 21
# Within either, it does not pay to find out which series are alive when.
_SHORT_RANGE_MS, _FEW_SERIES = 3 * HOUR_MS, 512
_PASS_ON_HINTS = (None, INSTANT_SELECTOR, *(f"{name}_over_time" for name in ("avg", "first", "last", "sum")))


def efficient_span_ms(samples: int, series_at_once: float, span_ms: int) -> int:
    """For how long to read so many samples at a time, so that their row groups are decoded once."""
    row_group_samples = samples * min(_SERIES_PER_ROW_GROUP / max(series_at_once, 1), 1)
    return max(int(_SAMPLES_PER_SLICE_OF_A_ROW_GROUP * span_ms / row_group_samples), 2 * HOUR_MS)


class Stored(RangeVector):
    """A selector's samples. Only instant selectors, which stale markers end, keep those.

    For `names_resets`, see `with_reset_hints`.
    """

    def __init__(self, context: Context, source: Source, window: Window, names_resets: bool) -> None:
        super().__init__(context, source.selection.labels, window)
        self._names_resets = names_resets
        self.may_hold_histograms = source.has_histograms
        self.read_from(source)

    def read_from(self, source: Source) -> None:
        """Each must have the same series."""
        self.source, wanted, window = source, source.wanted, self.window
        samples, span_ms = source.resolution.samples, wanted.end_ms - wanted.start_ms + 1
        self._minds_lives = span_ms > _SHORT_RANGE_MS and self.labels.size > _FEW_SERIES
        series_at_once = (
            source.selection.lives.mean_alive(*wanted[1:3]) if self._minds_lives else self.labels.size
        )
        self._row_group_samples_per_ms = (
            samples * min(_SERIES_PER_ROW_GROUP / max(series_at_once, 1), 1) / span_ms
        )
        if samples and window.at_ms is None:
            self.max_span_ms = max(efficient_span_ms(samples, series_at_once, span_ms), 4 * window.length_ms)

    def end_run(self) -> None:
        del self.source

    def tasks(self, grid: Grid) -> Iterator[SampleTask]:
        context, selection, wanted = self.context, self.source.selection, self.source.wanted
        start_ms, end_ms = self.window.span_ms(grid)
        start_ms, end_ms = max(start_ms, wanted.start_ms), min(end_ms, wanted.end_ms)
        if self._minds_lives:
            rows = selection.lives.rows_between(start_ms, end_ms)
        else:
            rows = np.arange(self.labels.size)
        if not len(rows) or start_ms > end_ms:
            return
        weight = HISTOGRAM_WEIGHT if self.may_hold_histograms else 1
        row_group_samples = int(self._row_group_samples_per_ms * (end_ms - start_ms))
        allowed = min(row_group_samples // 2, _LARGEST_BLOCK_SAMPLES, context.largest_block_cells)
        max_samples = max(context.block_cells, allowed)
        series_samples = -(-selection.estimate_samples(start_ms, end_ms) // len(rows))
        series_bytes = series_samples * weight * POINT_BYTES
        cells = max(series_samples, grid.size) * weight
        for first, end in context.row_ranges(0, len(rows), cells, max_samples):
            yield functools.partial(self._read, rows[first:end], (start_ms, end_ms), series_bytes)

    def _read(self, rows: Rows, span_ms: tuple[int, int], series_bytes: int) -> SampleBlock:
        selection, function = self.source.selection, self.source.wanted.function
        with self.context.meter.holding(len(rows) * series_bytes):
            samples = read_samples(
                self.context, selection, rows, span_ms, function == INSTANT_SELECTOR, self.may_hold_histograms
            )
            if samples.histograms is None or function not in _PASS_ON_HINTS:
                return samples
            return with_reset_hints(self.context, samples, self._names_resets)


def read_samples(
    context: Context,
    selection: Selection,
    rows: Rows,
    span_ms: tuple[int, int],
    keeps_stale: bool,
    with_histograms: bool,
) -> SampleBlock:
    floats = as_samples(selection.assembled_of(Table.SAMPLES, rows, *span_ms))
    if not with_histograms:
        context.meter.add_samples(len(floats.ts_ms))
        return stored_floats(rows, *floats, keeps_stale)
    offsets, ts_ms, payload = as_rows(
        selection.assembled_of(Table.HISTOGRAMS, rows, *span_ms), Table.HISTOGRAMS
    )
    table = Histograms.from_payload(payload)
    cells = np.where(present(table.totals[:, SUM]), histogram_cells(np.arange(table.size)), ABSENT)
    samples = _interleave(stored_floats(rows, *floats, True), SampleBlock(rows, offsets, ts_ms, cells, table))
    context.meter.add_samples(len(samples.cells))
    return samples if keeps_stale else samples.without_stale_markers()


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

    def __init__(self, source: Windows, want_time: bool = False) -> None:
        super().__init__(source.context, source.labels, source)
        self._source = source
        self._want_time = want_time
        self.may_hold_histograms &= not want_time

    def tasks(self, grid: Grid) -> Iterator[Task]:
        window = self._source.window
        return self._source.evaluated(
            grid,
            lambda samples, steps: samples.latest(window.ends_ms(steps), window.length_ms, self._want_time),
        )
