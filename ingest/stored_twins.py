"""The rule of model/ha_rule.py for late and imported samples: their twins are looked for in the store."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from promlake.common.arrays import offsets_of
from promlake.common.jit import I32, I64, Bools, MutBools, kernel
from promlake.common.units import HOUR_MS, MAX_TIME_MS, MIN_TIME_MS
from promlake.model.ha_rule import LONGEST_SPACING_MS, SHARE_OF_ESTIMATED_SPACING
from promlake.model.keys import group_fingerprints
from promlake.model.rows import first_at_least

from .request import WriteRequest
from .timeline import Timeline

if TYPE_CHECKING:
    from promlake.storage.store import Store

# Each reads the store once. A request that spreads over more has few samples in any one.
_MOST_READS = 64


def find_stored_twins(
    store: "Store",
    request: WriteRequest,
    timeline: Timeline,
    asked: NDArray[np.bool_],
    assumed_spacing_ms: int,
) -> NDArray[np.bool_]:
    """Which of the asked points have a twin. An import is taken to bring each point's neighbours along."""
    series_of, positions = group_fingerprints(request.fingerprints)
    series = series_of[timeline.series]
    replicas = (
        np.zeros(len(series), np.int32) if request.replicas is None else request.replicas[timeline.series]
    )
    spacings_ms = _spacings_ms(series, replicas, timeline.ts_ms)
    # Relabelling can make a series equal to one that has no points, and so no labels to ask for.
    positions[series] = timeline.series

    has_twin = np.zeros(len(series), np.bool_)
    rows = np.flatnonzero(asked & (timeline.ts_ms > MIN_TIME_MS) & (timeline.ts_ms < MAX_TIME_MS))
    rows = rows[np.argsort(timeline.ts_ms[rows], kind="stable")]
    hour_starts = np.flatnonzero(np.diff(timeline.ts_ms[rows] // HOUR_MS)) + 1
    for part in np.split(rows, hour_starts[:: len(hour_starts) // _MOST_READS + 1]) if len(rows) else ():
        first_ms, last_ms = int(timeline.ts_ms[part[0]]), int(timeline.ts_ms[part[-1]])
        wanted, numbers = np.unique(positions[series[part]], return_inverse=True)
        span_ms = first_ms - LONGEST_SPACING_MS, last_ms + LONGEST_SPACING_MS
        with store.reader() as reader:
            tables = reader.rows_of_series(request.fingerprints[wanted], request.labels_of(wanted), *span_ms)
        stored = Timeline.of_stored(tables)
        order = np.argsort(numbers, kind="stable")
        part, found = part[order], np.zeros(len(part), np.bool_)
        _mark_twins(
            offsets_of(np.bincount(stored.series, minlength=len(wanted))), stored.ts_ms, stored.is_stale,
            numbers[order], replicas[part], timeline.ts_ms[part], timeline.is_stale[part], spacings_ms[part],
            request.gaps_ms is not None, assumed_spacing_ms, found,
        )  # fmt: skip
        has_twin[part] = found
    return has_twin


def _spacings_ms(
    series: NDArray[np.int64], replicas: NDArray[np.int32], ts_ms: NDArray[np.int64]
) -> NDArray[np.int64]:
    order = np.lexsort((ts_ms, replicas, series))
    gaps_ms = np.diff(ts_ms[order])
    are_neighbours = (np.diff(series[order]) == 0) & (np.diff(replicas[order]) == 0) & (gaps_ms > 0)
    gaps_ms = np.where(are_neighbours, np.minimum(gaps_ms, LONGEST_SPACING_MS), LONGEST_SPACING_MS)
    spacings_ms = np.empty(len(order), np.int64)
    spacings_ms[order] = np.minimum(
        np.append(LONGEST_SPACING_MS, gaps_ms), np.append(gaps_ms, LONGEST_SPACING_MS)
    )
    return spacings_ms


@kernel
def _mark_twins(
    offsets: I64,
    stored_ms: I64,
    is_stored_stale: Bools,
    series: I64,
    replicas: I32,
    ts_ms: I64,
    is_stale: Bools,
    spacings_ms: I64,
    is_import: bool,
    assumed_spacing_ms: int,
    has_twin: MutBools,
) -> None:
    """The offered points are sorted by series and time."""
    kept = -1
    for i in range(len(series)):
        first, end = offsets[series[i]], offsets[series[i] + 1]
        after = first_at_least(stored_ms, first, end, ts_ms[i])
        reach_ms = spacings_ms[i]
        if not is_import:  # Its nearest neighbour may be in another request.
            if after - 2 >= first:
                reach_ms = min(reach_ms, stored_ms[after - 1] - stored_ms[after - 2])
            if after + 1 < end:
                reach_ms = min(reach_ms, stored_ms[after + 1] - stored_ms[after])
            if reach_ms == LONGEST_SPACING_MS:
                reach_ms = min(reach_ms, assumed_spacing_ms)
            reach_ms = int(reach_ms * SHARE_OF_ESTIMATED_SPACING)
        for row in range(max(after - 2, first), min(after + 2, end)):
            distance_ms = abs(stored_ms[row] - ts_ms[i])
            if distance_ms == 0 or (distance_ms < reach_ms and (is_stale[i] or not is_stored_stale[row])):
                has_twin[i] = True
        if kept >= 0 and series[kept] == series[i] and replicas[kept] != replicas[i]:
            has_twin[i] |= ts_ms[i] - ts_ms[kept] < reach_ms
        if not has_twin[i] and not is_stale[i]:
            kept = i
