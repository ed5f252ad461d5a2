"""A selector under a function that rollups answer. The samples are read only where they cannot."""

import functools
import itertools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from promlake.common.arrays import consecutive_ranges
from promlake.common.units import DAY_MS, HOUR_MS
from promlake.query.engine.blocks import POINT_BYTES, Block, Rows, stored_floats
from promlake.query.engine.context import BYTES_PER_BLOCK_CELL, Context, Source
from promlake.query.engine.grid import Grid
from promlake.query.engine.resolution import remedy_for
from promlake.query.engine.rollup_functions import ROLLUP_FUNCTIONS, find_unproved
from promlake.query.engine.timing import INSTANT_SELECTOR, Window
from promlake.storage.read.selection import SAMPLES
from promlake.storage.read.stored_rollups import Span

from .base import OfSamples, Task, Windows
from .selectors import efficient_span_ms, read_samples

# A block reads a row group of each day in its slice, and the next block may need them again.
_LONGEST_SLICE_MS = 16 * DAY_MS
# The samples of unproved cells are read for about this long at a time.
_UNPROVED_SLICE_MS = 6 * HOUR_MS
_CELL_BYTES = 8


class RolledUp(Windows):
    def __init__(self, context: Context, source: Source, window: Window) -> None:
        wanted = source.wanted
        self._selection = selection = source.selection
        super().__init__(context, selection.labels, window)
        self._wanted, self._resolution = wanted, source.resolution
        self._function = ROLLUP_FUNCTIONS[wanted.function or ""]
        tail_columns = self._function.tail_columns if self._resolution.has_tails else ()
        self._names = tuple(dict.fromkeys((*self._function.columns, *tail_columns)))
        # As it is decoded, and as it is joined to the other days'.
        self._row_bytes = 2 * _CELL_BYTES * (len(self._names) + 1)
        context.block_cell_bytes = max(context.block_cell_bytes, self._row_bytes + _CELL_BYTES)
        spans, rows = self._resolution.spans, self._resolution.rows
        series_hours = [selection.lives.series_hours(span.start_ms, span.end_ms) for span in spans]
        sampled = [
            (span, hours) for span, hours in zip(spans, series_hours, strict=True) if span.width_ms == SAMPLES
        ]
        sampled_hours = max(sum(hours for _, hours in sampled), 1)
        self._samples_an_hour = rows[SAMPLES] / sampled_hours
        # Every series that is alive in a slice has a cell at each of its steps.
        mean_life_ms = HOUR_MS * sum(series_hours) // len(selection)
        span_ms = min(max(2 * mean_life_ms, DAY_MS), _LONGEST_SLICE_MS)
        if rows[SAMPLES]:
            sampled_ms = sum(span.end_ms - span.start_ms + 1 for span, _ in sampled)
            efficient_ms = efficient_span_ms(rows[SAMPLES], sampled_hours * HOUR_MS / sampled_ms, sampled_ms)
            span_ms = min(span_ms, efficient_ms) if sampled_ms > 2 * efficient_ms else span_ms
        if window.at_ms is None:
            self.max_span_ms = max(span_ms, 4 * window.length_ms)

    def evaluated(self, grid: Grid, of_samples: OfSamples) -> Iterator[Task]:
        start_ms, end_ms = self.window.span_ms(grid)
        spans = [
            Span(width_ms, max(first_ms, start_ms), min(last_ms, end_ms))
            for width_ms, first_ms, last_ms in self._resolution.spans
            if first_ms <= end_ms and start_ms <= last_ms
        ]
        lives = self._selection.lives
        if not len(rows := lives.rows_between(start_ms, end_ms)):
            return
        # Samples are summarised a few series at a time, so they need threads but little memory.
        stored = sampled = 0.0
        for width_ms, first_ms, last_ms in spans:
            if width_ms == SAMPLES:
                sampled += lives.series_hours(first_ms, last_ms) * self._samples_an_hour
            else:
                stored += lives.series_hours(first_ms, last_ms) * (HOUR_MS // width_ms)
        cells = max(grid.size, int((stored + min(sampled, stored)) / len(rows)))
        series_bytes = self._row_bytes * int(stored / len(rows)) + _CELL_BYTES * grid.size
        ends_ms = self.window.ends_ms(grid)
        cuts_ms = np.union1d(ends_ms, ends_ms - self.window.length_ms)
        allowed = self.context.largest_block_cells * BYTES_PER_BLOCK_CELL * cells // series_bytes
        for first, end in self.context.row_ranges(
            0, len(rows), cells, min(allowed + 1, self.context.block_cells)
        ):
            yield functools.partial(
                self._evaluate, rows[first:end], grid, spans, cuts_ms, series_bytes, of_samples
            )

    def _evaluate(
        self,
        rows: Rows,
        grid: Grid,
        spans: list[Span],
        cuts_ms: NDArray[np.int64],
        series_bytes: int,
        of_samples: OfSamples,
    ) -> Block:
        meter, function, ends_ms = self.context.meter, self._function, self.window.ends_ms(grid)
        with meter.holding(len(rows) * series_bytes):
            rollups, counts = self._selection.read_rollups(rows, spans, cuts_ms, self._names)
            meter.add_rows(counts)
            if function.samples is not None:
                keeps_stale = self._wanted.function == INSTANT_SELECTOR
                block = of_samples(stored_floats(rows, *function.samples(rollups), keeps_stale), grid)
            else:
                assert function.cells is not None
                block = Block(rows, function.cells(rollups, ends_ms, self.window.length_ms))
            if function.tail_columns:
                unproved = find_unproved(rollups, ends_ms - self.window.length_ms)
                del rollups
                if unproved.any():
                    self._mend(block, unproved, grid, of_samples)
            return block

    def _mend(self, block: Block, unproved: NDArray[np.bool_], grid: Grid, of_samples: OfSamples) -> None:
        """Work out the marked cells from the samples."""
        most_steps = max(_UNPROVED_SLICE_MS, self.window.length_ms) // grid.step_ms + 1
        for first, end in consecutive_ranges(np.flatnonzero(unproved.any(axis=0))):
            for low, high in itertools.pairwise([*range(first, end, most_steps), end]):
                steps = Grid(grid.start_ms + low * grid.step_ms, grid.step_ms, high - low)
                positions = np.flatnonzero(unproved[:, low:high].any(axis=1))
                for some, mended in self._from_samples(block.rows, positions, steps, of_samples):
                    block.cells[some, low:high] = mended.cells

    def _from_samples(
        self, rows: Rows, positions: Rows, grid: Grid, of_samples: OfSamples
    ) -> Iterator[tuple[Rows, Block]]:
        selection, span_ms = self._selection, self.window.span_ms(grid)
        selection.require_samples(*span_ms, rows[positions], functools.partial(remedy_for, self._wanted))
        # How many fit a block is known once one has been read.
        done, count, series_bytes = 0, 1, 0
        while done < len(positions):
            some = positions[done : done + count]
            with self.context.meter.holding(len(some) * series_bytes):
                samples = read_samples(self.context, selection, rows[some], span_ms, False, False)
                yield some, of_samples(samples, grid)
            longest = int(samples.lengths.max()) + 1
            done, series_bytes = done + count, POINT_BYTES * longest
            count = min(max(self.context.block_cells // longest, 1), 16 * count)
