"""A generation: all that was written between two flushes, held in memory and in its own log files."""

import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from promlake.common import work
from promlake.common.units import MIB
from promlake.model.tables import Table
from promlake.storage.index.carried_segment import CarriedSegment
from promlake.storage.index.segment import TARGET_SERIES, Segment, merge_segments, worth_merging
from promlake.storage.wal.records import PointsRecord, Registration, SeriesRecord

from .head import Head, HeadView

# Together with the number of rows, these bound the work of a restart.
_MOST_NEW_SERIES = 4 * TARGET_SERIES
# Series that go on past midnight cost far less, since their labels are already encoded.
_MOST_CARRIED_SERIES = 16 * TARGET_SERIES
_LOG_BYTES_A_SAMPLE = 24  # Its id, time and value.
_LOG_BYTES_A_ROW = 32
_LEAST_LOG_BYTES = 16 * MIB
_SMALL_SEGMENTS_IN_MEMORY = 4


class NewSeries:
    """One day's series that are not yet on disk. They are indexed when a query or a flush needs them."""

    def __init__(self) -> None:
        self._records: list[SeriesRecord] = []
        self._waiting = 0
        self._segments: list[Segment] = []
        # By the name of their source. Replaced whole.
        self.carried: dict[str, CarriedSegment] = {}
        self._is_final = False
        self._records_lock = threading.Lock()
        self._build_lock = threading.Lock()

    def add(self, record: SeriesRecord) -> None:
        count = len(record.ids)
        if count > TARGET_SERIES:
            for rows in np.array_split(np.arange(count), count // TARGET_SERIES + 1):
                self.add(record.take(rows))
            return
        with self._records_lock:
            self._records.append(record)
            self._waiting += count
        if self._waiting >= TARGET_SERIES:
            self.segments()

    def carry(self, source: Segment, rows: NDArray[np.int64]) -> None:
        if source.name not in self.carried:
            self.carried = {**self.carried, source.name: CarriedSegment(source)}
        self.carried[source.name].is_carried[rows] = True

    def segments(self) -> list[Segment]:
        """For reads."""
        if not self._build_lock.acquire(blocking=False):
            work.before_waiting()
            self._build_lock.acquire()
        try:
            if self._is_final:
                return self._segments
            if self._records:
                self._build(_SMALL_SEGMENTS_IN_MEMORY)
            return [*self._segments, *self.carried.values()]
        finally:
            self._build_lock.release()

    def final_segments(self) -> list[Segment]:
        """To be published, once no more series can come."""
        with self._build_lock:
            if not self._is_final:
                self._segments = [
                    *self._build(1),
                    *(segment.compacted() for segment in self.carried.values()),
                ]
                self._is_final = True
            return self._segments

    def _build(self, allowed_small: int) -> list[Segment]:
        if records := self._records[:]:
            work.before_waiting()
            segment = Segment.build(records)
            self._segments = [*self._segments, segment]
            with self._records_lock:
                del self._records[: len(records)]
                self._waiting -= len(segment)
        while chosen := worth_merging([len(segment) for segment in self._segments], allowed_small):
            merged = merge_segments([(self._segments[i], None) for i in chosen])
            self._segments = [*(s for i, s in enumerate(self._segments) if i not in chosen), merged]
        return self._segments


class GenerationView(NamedTuple):
    heads: Mapping[Table, HeadView]
    new_series: Mapping[int, NewSeries]
    number: int


class Generation:
    """The writer's lock guards changes. Its mappings are replaced whole, so `view` needs no lock."""

    def __init__(self, number: int, capacity_rows: int) -> None:
        self.number = number
        self.capacity_rows = capacity_rows
        self._replayed_rows = 0
        self.heads: dict[Table, Head] = {}
        self.new_series: dict[int, NewSeries] = {}
        # Series that are in memory although the write that brought them failed.
        self.unlogged: list[Registration] = []
        self.log_paths: set[Path] = set()
        self.log_bytes = 0
        self.rows = 0
        # For each day that a flush has finished, its rows that are in the files or were repeats.
        self.flushed_rows: dict[int, int] = {}
        self._new_series_count = self._carried_count = self._wide_rows = 0
        self._first_write: float | None = None

    @property
    def fullness(self) -> float:
        """It is due for a flush at 1."""
        most_log_bytes = max(_LOG_BYTES_A_ROW * self.capacity_rows, _LEAST_LOG_BYTES)
        return max(
            (self.rows + self._wide_rows) / self.capacity_rows,
            self.log_bytes / most_log_bytes,
            self._new_series_count / _MOST_NEW_SERIES + self._carried_count / _MOST_CARRIED_SERIES,
        )

    @property
    def is_empty(self) -> bool:
        return self._first_write is None

    @property
    def age_seconds(self) -> float:
        return 0.0 if self._first_write is None else time.monotonic() - self._first_write

    def view(self) -> GenerationView:
        heads = {table: head.view for table, head in self.heads.items()}
        # Series second: every row in the heads has its own.
        return GenerationView(heads, self.new_series, self.number)

    def days(self) -> list[int]:
        return sorted(
            {*self.new_series, *(hour // 24 for head in self.heads.values() for hour in head.view.hours)}
        )

    def carried_from(self, day: int) -> list[CarriedSegment]:
        """The series of the day after, for whose labels the log refers to this day's files."""
        return [*self.new_series[day + 1].carried.values()] if day + 1 in self.new_series else []

    def expect_replay(self, log_bytes: int) -> None:
        """Make room for a whole log at once. Growing the head by copies took half of a large restart."""
        self._replayed_rows = log_bytes // _LOG_BYTES_A_SAMPLE

    def add_log(self, path: Path, size_bytes: int) -> None:
        self._first_write = self._first_write or time.monotonic()
        self.log_paths.add(path)
        self.log_bytes += size_bytes

    def add_series(self, record: SeriesRecord) -> None:
        self._series_of(record.day).add(record)
        self._new_series_count += len(record.ids)

    def carry_series(self, source: Segment, rows: NDArray[np.int64]) -> None:
        """Register these rows of a stored segment for the day after its own."""
        self._series_of(source.day + 1).carry(source, rows)
        self._carried_count += len(rows)

    def add_points(self, record: PointsRecord) -> None:
        if record.table not in self.heads:
            share = 1 if record.table == Table.SAMPLES else 8
            expected_rows = max(self.capacity_rows, self._replayed_rows) // share + 1
            self.heads = {**self.heads, record.table: Head(expected_rows)}
        self.heads[record.table].append(record)
        self.rows += len(record.ids)
        self._wide_rows = sum(head.wide_rows for head in self.heads.values())

    def _series_of(self, day: int) -> NewSeries:
        self._first_write = self._first_write or time.monotonic()
        if day not in self.new_series:
            self.new_series = {**self.new_series, day: NewSeries()}
        return self.new_series[day]
