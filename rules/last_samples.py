"""Reads when each of some series last had samples."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from promlake.common.units import MIN_TIME_MS
from promlake.model.rows import assemble
from promlake.model.tables import STALE_BITS, Table
from promlake.query.meter import Meter
from promlake.storage.read.selection import Selection

_MOST_RUNS = 32
_BLOCK_SERIES = 8192
_STALE_CELL = np.uint64(STALE_BITS).astype(np.int64)

# The columns of the table that `read_newest` fills, one row a series. A cell is a value's bits.
FIRST_MS, NEWEST_MS, SPACING_MS, LONGEST_GAP_MS, SAMPLE_COUNT, LAST_CELL = range(6)


def runs_of(rows: NDArray[np.int64]) -> Iterator[tuple[int, int]]:
    """A few ranges, without their ends, that cover the sorted rows."""
    gaps = np.diff(rows)
    cuts = np.flatnonzero(gaps > 1)
    cuts = np.sort(cuts[np.argsort(-gaps[cuts])[:_MOST_RUNS]]) + 1
    for run in np.split(rows, cuts) if len(rows) else ():
        yield from blocks_of(int(run[0]), int(run[-1]) + 1)


def blocks_of(first: int, end: int) -> Iterator[tuple[int, int]]:
    return ((low, min(low + _BLOCK_SERIES, end)) for low in range(first, end, _BLOCK_SERIES))


def no_samples(series_count: int) -> NDArray[np.int64]:
    found = np.zeros((series_count, LAST_CELL + 1), np.int64)
    found[:, NEWEST_MS] = MIN_TIME_MS
    return found


def is_ended(found: NDArray[np.int64]) -> NDArray[np.bool_]:
    return np.asarray(found[:, LAST_CELL] == _STALE_CELL)


def read_newest(
    selection: Selection,
    runs: Iterator[tuple[int, int]],
    span_ms: tuple[int, int],
    meter: Meter,
    found: NDArray[np.int64],
) -> None:
    """Fill in the rows of `found` for these runs of series, where they have samples in the span."""
    has_histograms = selection.has_rows(Table.HISTOGRAMS)
    for first, end in runs:
        meter.checkpoint()
        rows = selection.assembled(Table.SAMPLES, first, end, *span_ms)
        if has_histograms:
            others = selection.assembled(Table.HISTOGRAMS, first, end, *span_ms)._replace(payload=None)
            rows = assemble([each.between(*span_ms) for each in (rows, others)], end - first)[0]
        filled = np.flatnonzero(np.diff(rows.offsets))
        starts, last = rows.offsets[filled], rows.offsets[filled + 1] - 1
        newest_ms, second_ms, third_ms = (rows.ts_ms[np.maximum(last - back, starts)] for back in range(3))
        gap_ms, earlier_gap_ms = newest_ms - second_ms, second_ms - third_ms
        # The shorter of the last two gaps, so that a missed scrape is not taken for the interval.
        spacing_ms = np.where(earlier_gap_ms > 0, np.minimum(gap_ms, earlier_gap_ms), gap_ms)
        longest_ms = np.maximum(gap_ms, earlier_gap_ms)
        columns = (rows.ts_ms[starts], newest_ms, spacing_ms, longest_ms, last - starts + 1, rows.cells[last])
        found[first + filled] = np.column_stack(columns)
