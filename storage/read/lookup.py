"""Reads the rows of series that are known by their fingerprints, as those of a write are."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from promlake.common.units import DAY_MS, MIN_TIME_MS
from promlake.model.keys import Keys
from promlake.model.labels import METRIC_NAME, LabelRows, LabelTable
from promlake.model.rows import Assembled, Piece, assemble, erase
from promlake.model.tables import Table
from promlake.storage.catalog.policy import deleted_series
from promlake.storage.catalog.tombstones import Tombstone
from promlake.storage.index.segment import Segment

from .scanner import Scanner

_TABLES = (Table.SAMPLES, Table.HISTOGRAMS)


def rows_of_series(
    scanner: Scanner,
    segments_of: Callable[[int], Iterable[Segment]],
    tombstones: Sequence[Tombstone],
    fingerprints: NDArray[np.uint64],
    labels: LabelRows,
    start_ms: int,
    end_ms: int,
) -> dict[Table, Assembled]:
    """The samples and histograms. The fingerprints must differ from each other."""
    pieces: dict[Table, list[Piece]] = {table: [] for table in _TABLES}
    metrics = labels.column(METRIC_NAME)
    for day in filter(scanner.has_series, scanner.days(start_ms, end_ms)):
        ids = np.full(len(fingerprints), -1, np.int64)
        for segment in segments_of(day):
            segment.look_up(fingerprints, ids)
        if len(known := np.flatnonzero(ids >= 0)):
            known = known[np.lexsort((ids[known], metrics.codes[known]))]
            span_ms = max(start_ms, day * DAY_MS), min(end_ms, (day + 1) * DAY_MS - 1)
            for table, found in pieces.items():
                found += scanner.pieces(table, Keys(metrics.take(known), ids[known]), known, *span_ms)
    rows = {table: assemble(found, len(fingerprints))[0] for table, found in pieces.items()}
    for tombstone in tombstones:
        if tombstone.overlaps(start_ms, end_ms):
            erased, span_ms = (
                deleted_series(tombstone, LabelTable.from_rows(labels)),
                (tombstone.start_ms, tombstone.end_ms),
            )
            rows = {table: erase(found, erased, *span_ms) for table, found in rows.items()}
    return rows


def newest_ts_ms(scanner: Scanner, until_ms: int) -> int:
    """Of all samples and histograms, but at most `until_ms`."""
    found = [head.max_ts_ms for table in _TABLES for head in scanner.heads(table, MIN_TIME_MS, until_ms)]
    for day in reversed(scanner.days(MIN_TIME_MS, until_ms)):
        if parts := [part for table in _TABLES for part in scanner.parts(table, day * DAY_MS, until_ms)]:
            found += (part.max_ts_ms for part in parts)
            break
    return min(max(found), until_ms) if found else MIN_TIME_MS
