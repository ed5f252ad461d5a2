"""Samples and histograms as one list of times, since the HA rule treats them alike."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from promlake.model.rows import Assembled
from promlake.model.tables import STALE_BITS, Table

from .request import WriteRequest

TIMED_TABLES = (Table.SAMPLES, Table.HISTOGRAMS)


class Timeline(NamedTuple):
    series: NDArray[np.int32]
    ts_ms: NDArray[np.int64]
    is_stale: NDArray[np.bool_]

    @classmethod
    def of_request(cls, request: WriteRequest) -> "Timeline":
        """The samples, and then the histograms."""
        samples = request.points[Table.SAMPLES]
        timeline = cls(samples.series, samples.ts_ms, samples.payload.view(np.int64) == STALE_BITS)
        if (histograms := request.points.get(Table.HISTOGRAMS)) is None:
            return timeline
        return _joined(
            timeline, cls(histograms.series, histograms.ts_ms, np.zeros(len(histograms), np.bool_))
        )

    @classmethod
    def of_stored(cls, tables: Mapping[Table, Assembled]) -> "Timeline":
        """Sorted by series and time."""

        def of_table(table: Table) -> Timeline:
            offsets, ts_ms, cells, _ = tables[table]
            series = np.repeat(np.arange(len(offsets) - 1, dtype=np.int32), np.diff(offsets))
            return cls(series, ts_ms, cells == STALE_BITS)

        samples, histograms = map(of_table, TIMED_TABLES)
        if not len(histograms.ts_ms):
            return samples
        both = _joined(samples, histograms)
        return both.take(np.lexsort((both.ts_ms, both.series)))

    def take(self, rows: NDArray[Any]) -> "Timeline":
        return Timeline(self.series[rows], self.ts_ms[rows], self.is_stale[rows])


def discard_marked(request: WriteRequest, reason: str, is_unwanted: NDArray[np.bool_]) -> None:
    """`is_unwanted` follows the request's timeline."""
    count = len(request.points[Table.SAMPLES])
    request.discard_from(Table.SAMPLES, reason, is_unwanted[:count])
    request.discard_from(Table.HISTOGRAMS, reason, is_unwanted[count:])


def _joined(first: Timeline, second: Timeline) -> Timeline:
    return Timeline(*(np.concatenate(columns) for columns in zip(first, second, strict=True)))
