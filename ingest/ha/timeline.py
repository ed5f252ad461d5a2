"""Samples and histograms as one list of times, since the HA rule treats them alike."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from promlake.ingest.request import WriteRequest
from promlake.model.digests import value_digests
from promlake.model.rows import Assembled
from promlake.model.tables import Table


class Timeline(NamedTuple):
    """A cell holds a float's bits, or a histogram's digest."""

    series: NDArray[np.int32]
    ts_ms: NDArray[np.int64]
    cells: NDArray[np.int64]

    @classmethod
    def of_request(cls, request: WriteRequest) -> "Timeline":
        """The samples, and then the histograms."""
        samples = request.points[Table.SAMPLES]
        timeline = cls(samples.series, samples.ts_ms, np.asarray(samples.payload).view(np.int64))
        if not (histograms := request.points.get(Table.HISTOGRAMS)):
            return timeline
        return joined([timeline, cls(histograms.series, histograms.ts_ms, value_digests(histograms.payload))])

    @classmethod
    def of_stored(cls, tables: Mapping[Table, Assembled], series: NDArray[np.int32]) -> "Timeline":
        """`series` has a number for each series of the tables."""
        timelines = []
        for rows in tables.values():
            cells = rows.cells if rows.payload is None else value_digests(rows.payload_rows())
            timelines.append(cls(np.repeat(series, np.diff(rows.offsets)), rows.ts_ms, cells))
        return joined(timelines)

    def take(self, points: NDArray[Any]) -> "Timeline":
        return Timeline(self.series[points], self.ts_ms[points], self.cells[points])

    def order(self) -> NDArray[np.int64]:
        """The points by series and time."""
        return np.lexsort((self.ts_ms, self.series))


NO_POINTS = Timeline(np.empty(0, np.int32), np.empty(0, np.int64), np.empty(0, np.int64))


def joined(timelines: Sequence[Timeline]) -> Timeline:
    return Timeline(*(np.concatenate(columns) for columns in zip(*timelines, strict=True)))


def by_table(request: WriteRequest, marks: NDArray[Any]) -> dict[Table, NDArray[Any]]:
    """Splits an array that follows the request's timeline."""
    count = len(request.points[Table.SAMPLES])
    parts = {Table.SAMPLES: marks[:count], Table.HISTOGRAMS: marks[count:]}
    return {table: part for table, part in parts.items() if len(part)}
