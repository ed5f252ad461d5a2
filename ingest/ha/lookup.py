"""Reads the stored samples that lie near a request's. Any thread may do so."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from promlake.common.units import HOUR_MS, MAX_TIME_MS, MIN_TIME_MS
from promlake.ingest.request import WriteRequest
from promlake.model.ha_rule import LONGEST_SPACING_MS
from promlake.model.keys import group_fingerprints
from promlake.storage.store import Store

from .timeline import NO_POINTS, Timeline, joined

# A request is read hour by hour. One that spreads over more hours than this has few samples in each.
_MOST_READS = 64


class Lookup(NamedTuple):
    """`stored` is sorted by series and time. A series is numbered as in `distinct_series`."""

    is_read: NDArray[np.bool_]
    stored: Timeline


NOTHING_READ = Lookup(np.empty(0, np.bool_), NO_POINTS)


def distinct_series(request: WriteRequest, timeline: Timeline) -> NDArray[np.int32]:
    """For each series of the request, the position of one that stands for all with its labels."""
    group_of, positions = group_fingerprints(request.fingerprints)
    # Relabelling can make a series equal to one that has no points, and so no labels to ask for.
    positions[group_of[timeline.series]] = timeline.series
    return positions[group_of].astype(np.int32)


def look_up(
    store: Store, request: WriteRequest, wanted: NDArray[np.bool_], earlier: Lookup = NOTHING_READ
) -> Lookup:
    """What is stored within LONGEST_SPACING_MS of the points of the wanted series, added to `earlier`."""
    timeline = Timeline.of_request(request)
    distinct = distinct_series(request, timeline)
    is_read = np.isin(distinct, distinct[wanted])
    asked = timeline.take(
        is_read[timeline.series] & (timeline.ts_ms > MIN_TIME_MS) & (timeline.ts_ms < MAX_TIME_MS)
    )
    by_time = np.argsort(asked.ts_ms)
    hour_starts = np.flatnonzero(np.diff(asked.ts_ms[by_time] // HOUR_MS)) + 1
    found = [earlier.stored]
    for part in (
        np.split(by_time, hour_starts[:: len(hour_starts) // _MOST_READS + 1]) if len(by_time) else ()
    ):
        series = np.unique(distinct[asked.series[part]])
        start_ms = int(asked.ts_ms[part[0]]) - LONGEST_SPACING_MS
        end_ms = int(asked.ts_ms[part[-1]]) + LONGEST_SPACING_MS
        labels = request.labels_of(series.astype(np.int64))
        with store.reader() as reader:
            tables = reader.rows_of_series(request.fingerprints[series], labels, start_ms, end_ms)
        found.append(Timeline.of_stored(tables, series))
    stored = joined(found)
    if len(earlier.is_read):
        is_read |= earlier.is_read
    return Lookup(is_read, stored.take(stored.order()))
