"""A decoded request on its way to the store, losing the points that are refused or discarded."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from promlake.model.batch import MetricMetadata, Points, Refusal, WriteBatch
from promlake.model.labels import LabelRows
from promlake.model.tables import Table
from promlake.storage.write.screening import take_points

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

    def refuse_series(self, problems: NDArray[np.uint8], details: Mapping[str, str] = {}) -> None:
        """`problems` has a code for each series; 0 for those to keep. `details` fill in its message."""
        for table, points in self.points.items():
            self.points[table] = self.without_refused(points, problems[points.series], details)

    def without_refused(
        self, points: Points, problems: NDArray[np.uint8], details: Mapping[str, str] = {}
    ) -> Points:
        """`problems` has a code for each point."""
        counts = np.bincount(problems)
        if len(counts) <= 1:
            return points
        for problem in (np.flatnonzero(counts[1:]) + 1).tolist():
            if problem not in self._refusals:
                example = self.labels_of(np.array([points.series[np.argmax(problems == problem)]], np.int64))
                self._refusals[problem] = refusal(problem, 0, example, self.settings, details)
            so_far = self._refusals[problem]
            self._refusals[problem] = so_far._replace(points=so_far.points + int(counts[problem]))
        return take_points(points, np.flatnonzero(problems == 0))

    def discard(self, table: Table, reason: str, is_unwanted: NDArray[np.bool_]) -> None:
        """Drop points because the operator's settings say so. The sender is not told."""
        if count := int(np.count_nonzero(is_unwanted)):
            self.points[table] = take_points(self.points[table], np.flatnonzero(~is_unwanted))
            self.discarded_by_reason[reason] += count
            self.discarded_by_table[table] += count

    def to_batch(self) -> WriteBatch:
        points = {table: points for table, points in self.points.items() if len(points)}
        return WriteBatch(self.fingerprints, self.labels_of, points, self.metadata)
