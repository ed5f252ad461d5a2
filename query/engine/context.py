"""What the operators of one query share: its reader, its meter, its notes and its sizes of blocks.

Only the query's own thread selects series and plans. Tasks may use the meter and the notes from any thread.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from promlake.common.lazy import lazy
from promlake.common.units import MIB
from promlake.model.labels import LabelTable
from promlake.model.matchers import Selector
from promlake.model.tables import Table
from promlake.query.meter import Meter

from .notes import Notes
from .resolution import Resolution, choose_resolution
from .scheduler import Scheduler
from .timing import SelectorRange, Timing

if TYPE_CHECKING:
    from promlake.storage.read.reader import Reader
    from promlake.storage.read.selection import Selection

# What a selected series costs in the index's answer and in the plan's row numbers.
SERIES_BYTES = 80
# A block in flight holds samples, cells and some temporaries.
BYTES_PER_BLOCK_CELL = 40
# How many floats a typical histogram counts as, when sizing blocks and slices.
HISTOGRAM_WEIGHT = 64

# Large enough to hide Python's cost per block, small enough to stay in the processor's cache.
BLOCK_CELLS = 1 << 18
HELD_BYTES = 96 * MIB
_SMALLEST_BLOCK_CELLS = 1024


class Overwrite(NamedTuple):
    """At `position` in the query, series lose these labels' values, and must differ over the whole range."""

    position: tuple[int, int]
    labels: LabelTable
    names: tuple[str, ...]


class Source:
    """A selector's series, and how their rows will be read."""

    def __init__(self, wanted: SelectorRange, selection: Selection) -> None:
        self.wanted, self.selection = wanted, selection

    @lazy
    def resolution(self) -> Resolution:
        return choose_resolution(self.selection, self.wanted)

    @lazy
    def has_histograms(self) -> bool:
        return self.selection.has_rows(Table.HISTOGRAMS)


class Context:
    """`block_cells` bounds a block's cells and samples. `held_bytes` is what a time slice may keep whole."""

    def __init__(
        self, reader: Reader, meter: Meter, scheduler: Scheduler, timing: Timing, delays_name_removal: bool
    ) -> None:
        self.meter = meter
        self.timing = timing
        self.delays_name_removal = delays_name_removal
        self.notes = Notes()
        self.scheduler = scheduler
        self.in_order = scheduler.in_order
        self.checkpoint = scheduler.checkpoint
        share_bytes = meter.memory_limit_bytes // 4
        self.largest_block_cells = max(
            share_bytes // (BYTES_PER_BLOCK_CELL * scheduler.depth), _SMALLEST_BLOCK_CELLS
        )
        self.block_cells = min(BLOCK_CELLS, self.largest_block_cells)
        self.held_bytes = min(HELD_BYTES, share_bytes)
        # The planner fills these in, for the estimate.
        self.subquery_points = 0
        self.reads_histograms = False
        self.block_cell_bytes = BYTES_PER_BLOCK_CELL
        self.overwrites: list[Overwrite] = []
        self.reader = reader
        self._selections: dict[tuple[Selector, int, int], Selection] = {}
        # By the id of the selector, which the value keeps alive. Hashing a selector takes many calls.
        self._sources: dict[tuple[object, ...], Source] = {}

    def start_over(self) -> None:
        """After the scheduler has stopped a run that will be made again."""
        self.notes = Notes()
        self.scheduler.resume()

    def select(self, wanted: SelectorRange) -> Selection:
        selection = self._selections.get(key := (wanted.selector.matchers, wanted.start_ms, wanted.end_ms))
        if selection is None:
            self.checkpoint()
            selection = self._selections[key] = self.reader.select([key[0]], wanted.start_ms, wanted.end_ms)
            self.meter.add_series(selection.size)
            self.meter.reserve(selection.size * SERIES_BYTES)
        return selection

    def source(self, wanted: SelectorRange) -> Source:
        source = self._sources.get(key := (id(wanted.selector), *wanted[1:]))
        if source is None:
            source = self._sources[key] = Source(wanted, self.select(wanted))
        return source

    def estimate_samples(self, wanted: SelectorRange) -> int:
        return self.source(wanted).resolution.samples

    def row_ranges(self, first: int, end: int, steps: int, max_cells: int = 0) -> Iterable[tuple[int, int]]:
        """Cut some rows into ranges of about equal size, each of which fits a block."""
        count = -(-(end - first) // max((max_cells or self.block_cells) // steps, 1))
        if count <= 1:
            return [(first, end)] * count
        return itertools.pairwise(first + (end - first) * number // count for number in range(count + 1))
