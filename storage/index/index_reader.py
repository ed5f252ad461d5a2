"""Loads the stored segments of each day on demand, under a cache budget. Nothing here changes a file.

Any thread may call it; a segment is loaded under the catalog's lock. Damage is recorded, and the segment
is read from its other file if that is intact. `SeriesIndex` adds the changes.
"""

import time
import weakref
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from promlake.common.cache import Cache
from promlake.common.errors import DamagedFileError
from promlake.common.units import DAY_MS
from promlake.storage.catalog.catalog_reader import CatalogReader
from promlake.storage.catalog.damage import NOTHING_LOST
from promlake.storage.catalog.manifest import Manifest
from promlake.storage.layout import HOURS, INDEX, PARQUET

from . import series_files
from .hours import ALL_HOURS
from .segment import Segment

# The cache grows by this for each active series, so that the index of live data is never evicted.
_BYTES_AN_ACTIVE_SERIES = 96
_WRITTEN_DAY_SECONDS = 300.0
UNREADABLE = "is damaged or missing"


class IndexReader:
    def __init__(self, catalog: CatalogReader, cache_bytes: int) -> None:
        self._catalog = catalog
        self._path = catalog.layout.segment_file
        self._base_cache_bytes = cache_bytes
        self.cache: Cache[Segment] = Cache(cache_bytes)
        # The day, name and suffix of each file for repair to verify: an index that could not be read, and
        # the public file of every loaded segment, which PromQL never reads, so its damage would go unnoticed.
        self.to_verify: set[tuple[int, str, str]] = set()
        # The number of series in the largest day that writes have lately looked through, and when.
        self._written_day = (0, 0.0)
        # At most one object for each segment, or new hours could go to one that is then dropped.
        self._loaded: weakref.WeakValueDictionary[str, Segment] = weakref.WeakValueDictionary()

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
        return self.cache.get(name) or self._load(day, name)

    def segments(self, manifest: Manifest) -> Iterator[Segment]:
        for file in manifest.series:
            if (segment := self.segment(manifest.day, file.name)) is not None:
                yield segment

    def of_day(self, day: int) -> Iterator[Segment]:
        with self._catalog.retirement.reading():
            self._fetch(day)
            yield from self.segments(self._catalog.manifest(day))

    def _fetch(self, day: int) -> None:
        """Only the directory's owner brings series files back to the disk."""

    def _read_in_bucket(self, day: int, name: str) -> Segment | None:
        return self._catalog.files.segment(day, name)

    def _load(self, day: int, name: str) -> Segment | None:
        segment = self._loaded.get(name)
        if segment is None:
            self._fetch(day)
            with self._catalog.lock:
                segment = self._loaded.get(name) or self._read(day, name)
                if segment is None:
                    return None
                self._loaded[name] = segment
        self.cache.put(name, segment, segment.size_bytes)
        return segment

    def _read(self, day: int, name: str) -> Segment | None:
        self.to_verify.add((day, name, PARQUET))
        if (segment := self._read_series(day, name)) is None:
            return None
        path = self._path(day, name, HOURS)
        try:
            segment.set_hours(self._catalog.read_file(path, series_files.read_hours))
        except (FileNotFoundError, DamagedFileError):
            self._catalog.damage.record(path, UNREADABLE, NOTHING_LOST)
            # Too many hours only make lookups less exact.
            segment.set_hours(np.full(len(segment), ALL_HOURS, np.uint32))
        return segment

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
