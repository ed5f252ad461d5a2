"""The two shapes in which data flows: cells on a grid of steps, and samples at their own times."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from promlake.common.arrays import expand_ranges, offsets_of

from .cells import ABSENT, Cells, histogram_cells, holds_histogram, present
from .histograms.table import Histograms
from .kernels.moves import has_nan, keep_present, pick_latest

Rows = NDArray[np.int64]

POINT_BYTES = 16


class Block(NamedTuple):
    """`cells[i, step]` belongs to the series at `rows[i]` in its operator's labels."""

    rows: Rows
    cells: Cells
    histograms: Histograms | None = None

    def take(self, positions: NDArray[Any]) -> Block:
        return Block(self.rows[positions], self.cells[positions], self.histograms)

    def without_empty_rows(self) -> Block:
        filled = np.flatnonzero(present(self.cells).any(axis=1))
        return self if len(filled) == len(self.rows) else self.take(filled)

    def floats_only(self) -> Block:
        if self.histograms is None:
            return self
        return Block(self.rows, np.where(holds_histogram(self.cells), ABSENT, self.cells))

    def has_histograms(self) -> bool:
        return self.histograms is not None and bool(holds_histogram(self.cells).any())

    def to_samples(self, times_ms: NDArray[np.int64]) -> SampleBlock:
        offsets = np.arange(len(self.rows) + 1) * len(times_ms)
        return _keep_present(
            SampleBlock(self.rows, offsets, times_ms, self.cells.ravel(), self.histograms), True
        )


class SampleBlock(NamedTuple):
    """The series at `rows[i]` has the samples `offsets[i]:offsets[i + 1]`, by rising time."""

    rows: Rows
    offsets: NDArray[np.int64]
    ts_ms: NDArray[np.int64]
    cells: Cells
    histograms: Histograms | None = None

    @property
    def lengths(self) -> NDArray[np.int64]:
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def size_bytes(self) -> int:
        histogram_bytes = 0 if self.histograms is None else self.histograms.size_bytes
        return POINT_BYTES * (len(self.cells) + len(self.rows)) + histogram_bytes

    def part(self, first: int, end: int) -> SampleBlock:
        """A view of some consecutive series."""
        low, high = self.offsets[first], self.offsets[end]
        offsets = self.offsets[first : end + 1] - low
        return SampleBlock(
            self.rows[first:end], offsets, self.ts_ms[low:high], self.cells[low:high], self.histograms
        )

    def where(self, wanted: NDArray[np.bool_]) -> SampleBlock:
        offsets = offsets_of(wanted)[self.offsets]
        return SampleBlock(self.rows, offsets, self.ts_ms[wanted], self.cells[wanted], self.histograms)

    def without_stale_markers(self) -> SampleBlock:
        return _keep_present(self, False)

    def trimmed(self) -> SampleBlock:
        """Without empty series and unused histograms."""
        filled = self.lengths.nonzero()[0]
        if len(filled) == len(self.rows) and self.histograms is None:
            return self
        pool = HistogramPool()
        cells = pool.adopt(self.cells, self.histograms)
        offsets = np.append(self.offsets[filled], self.offsets[-1])
        return SampleBlock(self.rows[filled], offsets, self.ts_ms, cells, pool.table())

    def latest(self, ends_ms: NDArray[np.int64], lookback_ms: int, want_time: bool = False) -> Block:
        cells = np.empty((len(self.rows), len(ends_ms)))
        pick_latest(self.offsets, self.ts_ms, self.cells, ends_ms, lookback_ms, want_time, cells)
        return Block(self.rows, cells, None if want_time else self.histograms)


def stored_floats(
    rows: Rows, offsets: NDArray[np.int64], ts_ms: NDArray[np.int64], values: Cells, keeps_stale: bool
) -> SampleBlock:
    """A stored NaN must not pass for a histogram's cell. Most blocks have none."""
    samples = SampleBlock(rows, offsets, ts_ms, values)
    if not has_nan(values):
        return samples
    nans = values[np.isnan(values)]
    if holds_histogram(nans).any():
        samples = samples._replace(cells=np.where(holds_histogram(values), np.nan, values))
    return samples if keeps_stale or present(nans).all() else samples.without_stale_markers()


def _keep_present(samples: SampleBlock, shared_times: bool) -> SampleBlock:
    count = np.count_nonzero(present(samples.cells))
    offsets, ts_ms, cells = samples.offsets.copy(), np.empty(count + 1, np.int64), np.empty(count + 1)
    keep_present(samples.offsets, samples.ts_ms, shared_times, samples.cells, offsets, ts_ms, cells)
    return SampleBlock(samples.rows, offsets, ts_ms[:count], cells[:count], samples.histograms)


class HistogramPool:
    """Gathers the histograms of several blocks into one table."""

    def __init__(self) -> None:
        self._tables: list[Histograms] = []
        self._size = 0
        self.size_bytes = 0

    def adopt(self, cells: Cells, histograms: Histograms | None) -> Cells:
        """The same cells, referring to the pool."""
        if histograms is None:
            return cells
        table = histograms.of_cells(cells)
        adopted = cells.copy()
        adopted[holds_histogram(cells)] = histogram_cells(np.arange(table.size) + self._size)
        self._tables.append(table)
        self._size += table.size
        self.size_bytes += table.size_bytes
        return adopted

    def table(self) -> Histograms | None:
        return Histograms.concatenate(self._tables) if self._size else None


def join_samples(
    pieces: Sequence[SampleBlock], rows: Rows, row_count: int, checkpoint: Callable[[], None]
) -> SampleBlock:
    """The pieces' series, which are `rows`, in that order. A series' pieces must come by rising time."""
    cursors = np.zeros(row_count, np.int64)
    for piece in pieces:
        cursors[piece.rows] += piece.lengths
    offsets = offsets_of(cursors[rows])
    cursors[rows] = offsets[:-1]
    ts_ms, cells, pool = np.empty(offsets[-1], np.int64), np.empty(offsets[-1]), HistogramPool()
    for piece in pieces:
        checkpoint()
        places = expand_ranges(cursors[piece.rows], piece.lengths)
        cursors[piece.rows] += piece.lengths
        ts_ms[places] = piece.ts_ms
        cells[places] = pool.adopt(piece.cells, piece.histograms)
    return SampleBlock(rows, offsets, ts_ms, cells, pool.table())
