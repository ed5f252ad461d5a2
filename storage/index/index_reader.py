"""Loads the stored segments of each day on demand, under a cache budget. Nothing here changes a file.

Writes and maintenance get whole segments. Queries get one that is read in pieces, unless the whole is in
memory, and have a cache of their own, so that no long range evicts what writes need. Any thread may call it,
and no lock is held while a file is read. Damage is recorded, and the segment is read from its other file if
that is intact. `SeriesIndex` adds the changes.
"""

import functools
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from promlake.common import work
from promlake.common.cache import Cache
from promlake.common.errors import DamagedFileError
from promlake.common.units import DAY_MS
from promlake.model.labels import METRIC_NAME
from promlake.storage.catalog.catalog_reader import CatalogReader
from promlake.storage.catalog.damage import NOTHING_LOST
from promlake.storage.catalog.manifest import Manifest, SeriesFile
from promlake.storage.layout import HOURS, INDEX, PARQUET

from . import series_files
from .hours import ALL_HOURS
from .mapped_segment import MappedFile, MappedSegment
from .segment import Segment

# The cache grows by this for each active series, so that the index of live data is never evicted.
_BYTES_AN_ACTIVE_SERIES = 96
_WRITTEN_DAY_SECONDS = 300.0
_OPENED_AHEAD = 64  # Segments. Each takes about 2 ms and 50 KB.
UNREADABLE = "is damaged or missing"


class IndexReader:
    def __init__(self, catalog: CatalogReader, cache_bytes: int) -> None:
        self._catalog = catalog
        self._path = catalog.layout.segment_file
        self._base_cache_bytes = cache_bytes // 2
        self.cache: Cache[Segment] = Cache(self._base_cache_bytes)
        self._queried: Cache[Segment] = Cache(cache_bytes // 2)
        # The day, name and suffix of each file for repair to verify: an index that could not be read, and
        # the public file of every segment that is read whole. The scrubber sees to the others.
        self.to_verify: set[tuple[int, str, str]] = set()
        # The number of series in the largest day that writes have lately looked through, and when.
        self._written_day = (0, 0.0)
        # At most one object for each segment, or new hours could go to one that is then dropped.
        self._loaded: weakref.WeakValueDictionary[str, Segment] = weakref.WeakValueDictionary()
        # It rises when hours change, so that a load which may have read the old ones is not kept.
        self._change_count = 0
        self._lock = threading.Lock()  # For both of those.
        # Days whose indexes may be of format 1, and so cannot be read in pieces.
        self.to_upgrade = set(catalog.days)

    @property
    def size_bytes(self) -> int:
        return self.cache.size_bytes + self._queried.size_bytes

    def make_room_for(self, active_series: int) -> None:
        series, written_at = self._written_day
        series *= time.monotonic() - written_at < _WRITTEN_DAY_SECONDS
        self.cache.budget.limit_bytes = (
            self._base_cache_bytes + max(active_series, series) * _BYTES_AN_ACTIVE_SERIES
        )

    def make_room_for_day(self, day: int, active_series: int) -> None:
        """Old samples make no series active, yet each of their requests looks through the whole day."""
        series = sum(file.series for file in self._catalog.manifest(day).series)
        largest, written_at = self._written_day
        if series >= largest or time.monotonic() - written_at >= _WRITTEN_DAY_SECONDS:
            self._written_day = (series, time.monotonic())
        self.make_room_for(active_series)

    def segment(self, day: int, name: str) -> Segment | None:
        """None if it is lost, which is then recorded as damage."""
        segment = self.cache.get(name)
        if segment is None and (segment := self._load(day, name)) is not None:
            self.cache.put(name, segment, segment.size_bytes)
        return segment

    def of_day(self, day: int) -> Iterator[Segment]:
        with self._catalog.retirement.reading():
            self._fetch(day)
            for file in self._catalog.manifest(day).series:
                if (segment := self.segment(day, file.name)) is not None:
                    yield segment

    def segments(self, manifest: Manifest) -> Iterator[Segment]:
        """For queries."""
        files = manifest.series
        for file, segment in zip(files, self.cache.get_all([file.name for file in files]), strict=True):
            if segment is not None:
                yield segment
                continue
            change_count = self._change_count
            if (segment := self._queried.get(file.name)) is None:
                if (segment := self._load_for_query(manifest.day, file)) is None:
                    continue
                self._keep_for_queries(segment, change_count)
            yield segment
            if segment.size_bytes != segment.cached_bytes:  # It has read more pieces.
                self._keep_for_queries(segment, change_count)

    def open_recent(self) -> Iterator[bool]:
        """After a start, open the newest segments, a day at each step, ahead of the first long query."""
        left = _OPENED_AHEAD
        for day in sorted(self._catalog.days, reverse=True)[:_OPENED_AHEAD]:
            with self._catalog.retirement.reading():
                files = self._catalog.manifest(day).series
                if (left := left - len(files)) < 0:
                    return
                for file in files:
                    change_count = self._change_count
                    is_open = file.name in self._loaded or self._queried.get(file.name) is not None
                    if file.series and not is_open and (segment := self._open_mapped(day, file)) is not None:
                        segment.values(METRIC_NAME)
                        self._keep_for_queries(segment, change_count)
            yield True

    def record_loss_of_carried(self, day: int) -> None:
        """If the day before has lost a segment. Until a flush, that alone had their labels."""
        if any(self.segment(day - 1, file.name) is None for file in self._catalog.manifest(day - 1).series):
            self._catalog.damage.record(
                self._path(day, "*", PARQUET),
                "lacks the series whose labels were lost with those of the day before",
                (day * DAY_MS, (day + 1) * DAY_MS - 1),
            )

    def forget(self, name: str) -> None:
        self.cache.discard(name)
        self._note_change(name)

    def _keep_for_queries(self, segment: Segment, change_count: int) -> None:
        with self._lock:
            if change_count == self._change_count:
                segment.cached_bytes = segment.size_bytes
                self._queried.put(segment.name, segment, segment.cached_bytes)

    def _note_change(self, name: str) -> None:
        with self._lock:
            self._change_count += 1
            self._queried.discard(name)

    def _fetch(self, day: int) -> None:
        """Only the directory's owner brings series files back to the disk."""

    def _read_in_bucket(self, day: int, name: str) -> Segment | None:
        return self._catalog.files.segment(day, name)

    def _load_for_query(self, day: int, file: SeriesFile) -> Segment | None:
        work.before_waiting()
        name, files = file.name, self._catalog.files
        if file.series and name not in self._loaded and (day, name, INDEX) not in self.to_verify:
            if files.is_evicted(day) and (uploaded := files.segment(day, name)) is not None:
                return uploaded
            if (mapped := self._open_mapped(day, file)) is not None:
                return mapped
        return self._load(day, name)

    def _open_mapped(self, day: int, file: SeriesFile) -> Segment | None:
        name = file.name
        with suppress(FileNotFoundError, DamagedFileError):  # Reading it whole deals with those.
            path = self._path(day, name, INDEX)
            if mapped := self._catalog.read_file(path, functools.partial(self._map, day)):
                hours = self._read_hours(day, name, file.series)
                read_whole = functools.partial(self._load_in_place_of_damaged, day, name)
                return MappedSegment(name, day, mapped, hours, read_whole)
        return None

    def _map(self, day: int, path: Path) -> MappedFile | None:
        if path.stat().st_size < series_files.LEAST_MAPPED_BYTES:
            return None
        if (checksums := series_files.read_chunk_checksums(path)) is None:
            self.to_upgrade.add(day)  # It may have come back from a bucket.
            return None
        return MappedFile(path, *checksums)

    def _load_in_place_of_damaged(self, day: int, name: str) -> Segment | None:
        self.to_verify.add((day, name, INDEX))
        self._note_change(name)
        return self._load(day, name)

    def _load(self, day: int, name: str) -> Segment | None:
        if (segment := self._loaded.get(name)) is not None:
            return segment
        self._fetch(day)
        self.to_verify.add((day, name, PARQUET))
        if (segment := self._read_series(day, name)) is None:
            return None
        while True:
            change_count = self._change_count
            segment.set_hours(self._read_hours(day, name, len(segment)))
            with self._lock:
                if change_count == self._change_count:
                    return self._loaded.setdefault(name, segment)

    def _read_hours(self, day: int, name: str, series: int) -> NDArray[np.uint32]:
        path = self._path(day, name, HOURS)
        try:
            return self._catalog.read_file(path, series_files.read_hours)
        except (FileNotFoundError, DamagedFileError):
            self._catalog.damage.record(path, UNREADABLE, NOTHING_LOST)
            return np.full(series, ALL_HOURS, np.uint32)  # Too many hours only make lookups less exact.

    def _read_series(self, day: int, name: str) -> Segment | None:
        catalog = self._catalog
        index_path, public_path = self._path(day, name, INDEX), self._path(day, name, PARQUET)
        with suppress(FileNotFoundError, DamagedFileError):
            return catalog.read_file(index_path, lambda path: series_files.read_index(path, day))
        self.to_verify.add((day, name, INDEX))
        if (uploaded := self._read_in_bucket(day, name)) is not None:
            return uploaded
        catalog.damage.record(index_path, UNREADABLE, NOTHING_LOST)
        try:
            return catalog.read_file(public_path, lambda path: series_files.read_series_parquet(path, day))
        except FileNotFoundError:
            catalog.require_listed(day, name)
        except DamagedFileError:
            pass
        span_ms = (day * DAY_MS, (day + 1) * DAY_MS - 1)
        catalog.damage.record(public_path, "and its index are both damaged or missing", span_ms)
        return None
