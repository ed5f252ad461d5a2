"""How a selector's samples are cut into tasks, by time and by series."""

import itertools
import math
from typing import NamedTuple

from promlake.common.units import HOUR_MS
from promlake.query.engine.grid import Grid

# Storage decodes an hour of about this many series together, so each cut decodes that much twice.
_SERIES_PER_ROW_GROUP = 512
# A time slice spans at least this many windows, since neighbours both read the one between them.
_WINDOWS_PER_SLICE = 4


class Extent(NamedTuple):
    """What is read for some steps: `span_ms` for them all, and `window_ms` for one."""

    series: int
    span_ms: int
    window_ms: int


class Cut(NamedTuple):
    """There is a task for each time slice and each range of series."""

    slices: list[Grid]
    ranges: list[tuple[int, int]]


def cut(grid: Grid, extent: Extent, tasks: int, min_slices: int = 1, min_ranges: int = 1) -> Cut:
    """About `tasks` tasks, in the shape that repeats the least work."""
    time_units = max(extent.span_ms / (extent.window_ms + HOUR_MS), 1)
    series_units = max(extent.series / _SERIES_PER_ROW_GROUP, 1)
    slices = max(round(math.sqrt(tasks * time_units / series_units)), math.ceil(tasks / extent.series))
    slices = min(
        slices, math.ceil(tasks / min_ranges), extent.span_ms // (_WINDOWS_PER_SLICE * extent.window_ms)
    )
    slices = min(max(slices, min_slices), grid.size)
    ranges = min(max(math.ceil(tasks / slices), min_ranges), extent.series)
    bounds = (extent.series * number // ranges for number in range(ranges + 1))
    return Cut(list(grid.slices(math.ceil(grid.size / slices))), list(itertools.pairwise(bounds)))
