"""Keeps out the points of a write whose times cannot be stored."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from promlake.common.arrays import arrow_of
from promlake.common.jit import I64, brief_kernel
from promlake.common.units import MINUTE_MS, format_time, now_ms
from promlake.model.batch import Points, Refusal, WriteBatch
from promlake.model.labels import LabelTable
from promlake.model.refusals import name_and_metric
from promlake.storage.catalog.policy import Policy, deleted_series

MOST_AHEAD_MS = 10 * MINUTE_MS


def take_points(points: Points, rows: NDArray[Any]) -> Points:
    given = points.payload
    payload = given[rows] if isinstance(given, np.ndarray) else given.take(arrow_of(rows))
    return Points(points.series[rows], points.ts_ms[rows], payload)


@brief_kernel
def time_span(ts_ms: I64) -> tuple[int, int]:
    """The earliest and the latest of one or more."""
    earliest_ms = latest_ms = ts_ms[0]
    for i in range(len(ts_ms)):
        earliest_ms, latest_ms = min(earliest_ms, ts_ms[i]), max(latest_ms, ts_ms[i])
    return earliest_ms, latest_ms


def refusal_of(batch: WriteBatch, series: int, reason: str, points: int, cause: str) -> Refusal:
    name, metric = name_and_metric(batch.labels_of(np.array([series], np.int64)))
    return Refusal(reason, points, f"{name} {cause}", metric)


def screen(batch: WriteBatch, points: Points, policy: Policy, refusals: list[Refusal]) -> Points:
    """The points to store."""
    min_ts_ms, max_ts_ms = time_span(points.ts_ms)
    latest_ms = now_ms() + MOST_AHEAD_MS
    tombstones = policy.deletes_under_way(min_ts_ms, max_ts_ms)
    might_have_expired = min_ts_ms < max(policy.cutoffs_ms())
    if max_ts_ms <= latest_ms and not might_have_expired and not tombstones:
        return points

    def refuse(reason: str, refused: NDArray[np.bool_], cause: str) -> None:
        first = int(refused.argmax())
        cause = f"at {format_time(int(points.ts_ms[first]))} {cause}"
        refusals.append(refusal_of(batch, points.series[first], reason, int(refused.sum()), cause))

    ahead = points.ts_ms > latest_ms
    if ahead.any():
        refuse("too_far_ahead", ahead, "is over 10 minutes ahead of the server. Check both clocks")
    kept = ~ahead
    if might_have_expired or tombstones:
        series, positions = np.unique(points.series, return_inverse=True)
        labels = LabelTable.from_rows(batch.labels_of(series.astype(np.int64)))
        cutoffs_ms = policy.series_cutoffs_ms(labels)[positions]
        if (expired := points.ts_ms < cutoffs_ms).any():
            oldest = format_time(int(cutoffs_ms[expired.argmax()]))
            refuse(
                "too_old", expired, f"is too old: retention starts at {oldest}. Raise retention to keep it"
            )
            kept &= ~expired
        for tombstone in tombstones:
            inside = (points.ts_ms >= tombstone.start_ms) & (points.ts_ms <= tombstone.end_ms)
            if (deleted := kept & inside & deleted_series(tombstone, labels)[positions]).any():
                remedy = "Call admin/tsdb/clean_tombstones, then send it again"
                refuse("being_deleted", deleted, f"is in a range that is being deleted. {remedy}")
                kept &= ~deleted
    return take_points(points, np.flatnonzero(kept))
