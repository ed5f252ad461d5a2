"""A decoded request on its way to the store, losing the points that are refused or discarded."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from promlake.common.arrays import arrow_of
from promlake.model.batch import MetricMetadata, Points, Refusal, WriteBatch
from promlake.model.labels import LabelRows
from promlake.model.tables import Table

from .problems import refusal
from .settings import IngestSettings


@dataclass(slots=True)
class WriteRequest:
    """`labels_of` is valid only for series that still have points."""

    settings: IngestSettings
    fingerprints: NDArray[np.uint64]
    labels_of: Callable[[NDArray[np.int64]], LabelRows]
    points: dict[Table, Points]
    decompressed_bytes: int
    metadata: dict[str, MetricMetadata] = field(default_factory=dict)
    metadata_digests: NDArray[np.uint64] | None = None
    # Stale histograms travel on as float samples, but the sender counts them as histograms.
    stale_histograms: int = 0
    # For each series, a number for the HA replica that sent it, or 0.
    replicas: NDArray[np.int32] | None = None
    # An import's first and last time. Only the gaps in that range are filled.
    gaps_ms: tuple[int, int] | None = None
    _refusals: dict[int, Refusal] = field(default_factory=dict)
    discarded_by_reason: Counter[str] = field(default_factory=Counter)
    discarded_by_table: Counter[Table] = field(default_factory=Counter)

    @property
    def refusals(self) -> list[Refusal]:
        """One for each kind of problem."""
        return list(self._refusals.values())

    @property
    def point_count(self) -> int:
        return sum(map(len, self.points.values()))

    def copy(self) -> "WriteRequest":
        """One from which points can be discarded without a change to this."""
        return replace(
            self,
            points=self.points.copy(),
            discarded_by_reason=self.discarded_by_reason.copy(),
            discarded_by_table=self.discarded_by_table.copy(),
        )

    def series_with_points(self) -> NDArray[np.bool_]:
        present = np.zeros(len(self.fingerprints), np.bool_)
        for points in self.points.values():
            present[points.series] = True
        return present

    def refuse_series(self, problems: NDArray[np.uint8]) -> None:
        """`problems` has a code for each series; 0 for those to keep."""
        for table, points in self.points.items():
            self.points[table] = self.without_refused(points, problems[points.series])

    def without_refused(self, points: Points, problems: NDArray[np.uint8]) -> Points:
        """`problems` has a code for each point."""
        counts = np.bincount(problems)
        if len(counts) <= 1:
            return points
        for problem in (np.flatnonzero(counts[1:]) + 1).tolist():
            if problem not in self._refusals:
                example = self.labels_of(np.array([points.series[np.argmax(problems == problem)]], np.int64))
                self._refusals[problem] = refusal(problem, 0, example, self.settings)
            so_far = self._refusals[problem]
            self._refusals[problem] = so_far._replace(points=so_far.points + int(counts[problem]))
        return keep_points(points, problems == 0)

    def discard(self, reason: str, is_unwanted: Callable[[Points], NDArray[np.bool_]]) -> None:
        """Drop points because the operator's settings say so. The sender is not told."""
        for table, points in self.points.items():
            self.discard_from(table, reason, is_unwanted(points))

    def discard_from(self, table: Table, reason: str, is_unwanted: NDArray[np.bool_]) -> None:
        if count := int(np.count_nonzero(is_unwanted)):
            self.points[table] = keep_points(self.points[table], ~is_unwanted)
            self.discarded_by_reason[reason] += count
            self.discarded_by_table[table] += count

    def keep_between(self, start_ms: int, end_ms: int) -> None:
        for table, points in self.points.items():
            self.points[table] = keep_points(points, (points.ts_ms >= start_ms) & (points.ts_ms <= end_ms))

    def to_batch(self) -> WriteBatch:
        points = {table: points for table, points in self.points.items() if len(points)}
        return WriteBatch(self.fingerprints, self.labels_of, points, self.metadata)


def keep_points(points: Points, wanted: NDArray[np.bool_]) -> Points:
    rows = np.flatnonzero(wanted)
    payload = points.payload.take(arrow_of(rows) if isinstance(points.payload, pa.RecordBatch) else rows)
    return Points(points.series[rows], points.ts_ms[rows], payload)
