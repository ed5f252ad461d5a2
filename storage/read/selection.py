"""The series that a query selected, and their rows."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from promlake.common.arrays import offsets_of
from promlake.model.labels import LabelTable
from promlake.model.rows import Assembled, Rows, Samples, assemble, erase
from promlake.model.tables import PAYLOADS, Table
from promlake.storage.catalog.policy import deleted_series
from promlake.storage.catalog.tombstones import Tombstone

from .matched_series import MatchedSeries
from .scanner import VALUE_TABLES, Scanner


class Selection(ABC):
    """Series are grouped by metric, and not sorted by their other labels.

    A series is here if it has rows in an hour that the selected range touches, so it may have none in the
    range itself. All ranges include both ends. Any thread may read.
    """

    labels: LabelTable

    def __init__(self) -> None:
        self._estimates: dict[tuple[int, int], int] = {}

    def __len__(self) -> int:
        return self.labels.size

    @property
    @abstractmethod
    def fingerprints(self) -> NDArray[np.uint64]: ...

    @abstractmethod
    def has_rows(self, table: Table) -> bool:
        """False only if there is none for certain."""

    @abstractmethod
    def assembled(self, table: Table, first: int, end: int, start_ms: int, end_ms: int) -> Assembled: ...

    @abstractmethod
    def _estimate_rows(self, table: Table, start_ms: int, end_ms: int) -> float: ...

    def estimate_samples(self, start_ms: int, end_ms: int) -> int:
        """Floats and histograms."""
        if len(self) and (start_ms, end_ms) not in self._estimates:
            rows = sum(self._estimate_rows(table, start_ms, end_ms) for table in VALUE_TABLES)
            self._estimates[start_ms, end_ms] = round(rows)
        return self._estimates.get((start_ms, end_ms), 0)

    def split(self, start_ms: int, end_ms: int, max_samples: int) -> list[tuple[int, int]]:
        """Consecutive ranges of series, each with about `max_samples` or fewer."""
        if not len(self):
            return []
        blocks = min(self.estimate_samples(start_ms, end_ms) // max_samples + 1, len(self))
        return list(itertools.pairwise(len(self) * block // blocks for block in range(blocks + 1)))

    def read(self, first: int, end: int, start_ms: int, end_ms: int) -> Samples:
        rows = self.assembled(Table.SAMPLES, first, end, start_ms, end_ms)
        return Samples(rows.offsets, rows.ts_ms, rows.cells.view(np.float64))

    def read_rows(self, table: Table, first: int, end: int, start_ms: int, end_ms: int) -> Rows:
        rows = self.assembled(table, first, end, start_ms, end_ms)
        if rows.payload is None:
            return Rows(rows.offsets, rows.ts_ms, pa.RecordBatch.from_pylist([], PAYLOADS[table]))
        return Rows(rows.offsets, rows.ts_ms, rows.payload_rows())


class StoredSelection(Selection):
    """Of one store."""

    def __init__(
        self,
        scanner: Scanner,
        matched: MatchedSeries,
        span_ms: tuple[int, int],
        tombstones: Sequence[Tombstone],
        limit: int | None,
    ) -> None:
        super().__init__()
        self._scanner = scanner
        self._span_ms = span_ms
        self._matched = matched
        series = matched.series()
        if series is None:
            self._series_of_key = None
            self.keys = matched.keys.take(slice(limit))
            self.labels = matched.labels(slice(limit))
        else:
            self._series_of_key, firsts = series
            self._keys_by_series = np.argsort(self._series_of_key, kind="stable")
            self._first_keys = offsets_of(np.bincount(self._series_of_key))
            self.keys = matched.keys
            self.labels = matched.labels(firsts[:limit])
        self._erased = [(t, deleted_series(t, self.labels)) for t in tombstones if t.overlaps(*span_ms)]

    @property
    def fingerprints(self) -> NDArray[np.uint64]:
        of_keys = self._matched.fingerprints()
        if self._series_of_key is None:
            return of_keys[: len(self)]
        return of_keys[self._keys_by_series[self._first_keys[: len(self)]]]

    def ids_of(self, marked: NDArray[np.bool_]) -> NDArray[np.int64]:
        return self.keys.ids[marked if self._series_of_key is None else marked[self._series_of_key]]

    def has_rows(self, table: Table) -> bool:
        return len(self) > 0 and self._scanner.might_hold(table, self.keys, *self._span_ms)

    def _estimate_rows(self, table: Table, start_ms: int, end_ms: int) -> float:
        return self._scanner.estimate_rows(table, self.keys, start_ms, end_ms)

    def assembled(self, table: Table, first: int, end: int, start_ms: int, end_ms: int) -> Assembled:
        if first == end or start_ms > end_ms:
            return assemble([], end - first)[0]
        if self._series_of_key is None:
            keys = self.keys if end - first == len(self.keys) else self.keys.take(slice(first, end))
            targets = np.arange(end - first)
        else:
            positions = np.sort(self._keys_by_series[self._first_keys[first] : self._first_keys[end]])
            keys, targets = self.keys.take(positions), self._series_of_key[positions] - first
        rows, _ = assemble(self._scanner.pieces(table, keys, targets, start_ms, end_ms), end - first)
        for tombstone, erased in self._erased:
            if erased[first:end].any():
                rows = erase(rows, erased[first:end], tombstone.start_ms, tombstone.end_ms)
        return rows
