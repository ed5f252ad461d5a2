"""The HA rule for `promlake import`: the source is one more replica, which fills the store's gaps.

The operator asked for gaps only, so a stored sample counts as a twin whoever sent it. An import brings
each sample's neighbours along, so its spacing is known and not estimated.
"""

import numpy as np
from numpy.typing import NDArray

from promlake.common.jit import I32, I64, MutU8, kernel
from promlake.ingest.problems import COLLISION
from promlake.ingest.request import WriteRequest
from promlake.model.ha_rule import LONGEST_SPACING_MS
from promlake.model.rows import first_at_least
from promlake.model.tables import STALE_BITS
from promlake.storage.write.screening import take_points

from .lookup import Lookup, distinct_series
from .timeline import Timeline, by_table

_FILLS_A_GAP, _HAS_TWIN, _COLLIDES, _ONLY_A_NEIGHBOUR = range(4)


def keep_gaps_only(request: WriteRequest, lookup: Lookup, start_ms: int, end_ms: int) -> None:
    timeline = Timeline.of_request(request)
    replicas = np.zeros(len(request.fingerprints), np.int32) if request.replicas is None else request.replicas
    senders = replicas[timeline.series]
    timeline = timeline._replace(series=distinct_series(request, timeline)[timeline.series])
    verdicts = np.full(len(senders), _FILLS_A_GAP, np.uint8)
    verdicts[(timeline.ts_ms < start_ms) | (timeline.ts_ms > end_ms)] = _ONLY_A_NEIGHBOUR
    _judge(*lookup.stored, *timeline, senders, _spacings_ms(timeline, senders), timeline.order(), verdicts)
    for table, marks in by_table(request, verdicts).items():
        problems = np.where(marks == _COLLIDES, COLLISION, 0).astype(np.uint8)
        request.points[table] = request.without_refused(request.points[table], problems)
        request.discard(table, "ha_overlap", marks[marks != _COLLIDES] == _HAS_TWIN)
    for table, points in request.points.items():
        is_within = (points.ts_ms >= start_ms) & (points.ts_ms <= end_ms)
        request.points[table] = take_points(points, np.flatnonzero(is_within))


def _spacings_ms(timeline: Timeline, senders: NDArray[np.int32]) -> NDArray[np.int64]:
    order = np.lexsort((timeline.ts_ms, senders, timeline.series))
    gaps_ms = np.diff(timeline.ts_ms[order])
    are_neighbours = (np.diff(timeline.series[order]) == 0) & (np.diff(senders[order]) == 0) & (gaps_ms > 0)
    gaps_ms = np.where(are_neighbours, np.minimum(gaps_ms, LONGEST_SPACING_MS), LONGEST_SPACING_MS)
    spacings_ms = np.empty(len(order), np.int64)
    spacings_ms[order] = np.minimum(
        np.append(LONGEST_SPACING_MS, gaps_ms), np.append(gaps_ms, LONGEST_SPACING_MS)
    )
    return spacings_ms


@kernel
def _judge(
    stored_series: I32,
    stored_ms: I64,
    stored_cells: I64,
    series: I32,
    ts_ms: I64,
    cells: I64,
    senders: I32,
    spacings_ms: I64,
    order: I64,
    verdicts: MutU8,
) -> None:
    kept = -1
    first = end = 0
    for i in order:
        if verdicts[i] == _ONLY_A_NEIGHBOUR:
            continue
        if first == end or stored_series[first] != series[i]:
            first = np.searchsorted(stored_series, series[i])
            end = np.searchsorted(stored_series, series[i] + 1)
        is_marker = cells[i] == STALE_BITS
        # The source may itself hold two replicas.
        if kept >= 0 and series[kept] == series[i] and senders[kept] != senders[i]:
            verdicts[i] = _HAS_TWIN if ts_ms[i] - ts_ms[kept] < spacings_ms[i] else _FILLS_A_GAP
        near = first_at_least(stored_ms, first, end, ts_ms[i] - spacings_ms[i] + 1)
        while near < end and stored_ms[near] < ts_ms[i] + spacings_ms[i]:
            is_value, is_same_time = stored_cells[near] != STALE_BITS, stored_ms[near] == ts_ms[i]
            if is_same_time and is_value and not is_marker and stored_cells[near] != cells[i]:
                verdicts[i] = _COLLIDES
                break
            if is_same_time or is_value or is_marker:
                verdicts[i] = _HAS_TWIN
            near += 1
        if verdicts[i] == _FILLS_A_GAP and not is_marker:
            kept = i
