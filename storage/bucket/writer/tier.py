"""A writer's files that are in the bucket, and so need not stay on its disk.

Sealed parts are read in place, by range. A day's series and index files leave and come back together,
since writes and merges need all of them.
"""

import functools
import os
import threading
import time
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import numpy as np

from promlake.common import durable
from promlake.common.cache import Cache
from promlake.common.errors import DamagedFileError
from promlake.common.prefetch import in_background
from promlake.common.units import DAY_MS, date_of
from promlake.model.batch import WriteBatch
from promlake.storage.bucket.object_store import keys
from promlake.storage.bucket.object_store.bucket import PIECE_BYTES, BucketError
from promlake.storage.bucket.object_store.documents import PublishedDay
from promlake.storage.bucket.object_store.fetched_segment import FetchedSegment
from promlake.storage.bucket.object_store.object_cache import ObjectCache
from promlake.storage.catalog.file_source import FileSource
from promlake.storage.catalog.manifest import Manifest
from promlake.storage.index.segment import Segment
from promlake.storage.layout import INDEX, PARQUET, Layout
from promlake.storage.parquet.parts import Part, PartFile

_CACHED_DAYS = 16
WRITE_WAITS_SECONDS = 2.0
_Result = TypeVar("_Result")


class Tier(FileSource):
    """The catalog's `FileSource` for a directory with a bucket. Any thread may call it."""

    has_bucket = True

    def __init__(self, objects: ObjectCache, layout: Layout, writer_id: str) -> None:
        self.objects = objects
        self.fetchers: Executor | None = objects.pool
        self.writer_id = writer_id
        self._layout = layout
        self._published: Cache[tuple[PublishedDay, frozenset[str]]] = Cache(_CACHED_DAYS)
        self._lock = threading.RLock()
        # When each day whose series files are all on the disk was last needed.
        self._needed_at: dict[int, float] = {}
        self._restoring: dict[int, Future[None]] = {}
        self._changed_days: dict[int, int] = {}

    def published(self, day: int) -> PublishedDay:
        return self._entry(day)[0]

    def holds(self, part: Part) -> bool:
        return part.name in self._entry(part.location.hour // 24)[1]

    def set_published(self, published: PublishedDay) -> None:
        day = published.manifest.day
        with self._lock:
            if published.manifest.is_empty:
                self._layout.published(day).unlink(missing_ok=True)
            else:
                durable.write_file(self._layout.published(day), [published.encode()])
            self._published.discard(day)

    def recheck_series(self, day: int) -> None:
        with self._lock:
            self._needed_at.pop(day, None)

    def note_change(self, day: int) -> None:
        with self._lock:
            self._changed_days[day] = self._changed_days.get(day, 0) + 1

    def changed_days(self) -> dict[int, int]:
        """The days that may differ from what is published, each with a count to give to `settle`."""
        with self._lock:
            return dict(self._changed_days)

    def settle(self, day: int, count: int) -> None:
        with self._lock:
            if self._changed_days.get(day) == count:
                del self._changed_days[day]

    def read_part(self, part: Part, read: Callable[[PartFile], _Result]) -> _Result:
        rollups = self.published(part.location.hour // 24).manifest.rollups
        is_replaceable = part.name in rollups.replaceable_names
        with self.objects.opened(self.writer_id, keys.part_key(part), is_replaceable=is_replaceable) as file:
            return read(file)

    def segment(self, day: int, name: str) -> Segment | None:
        """Read in place, for a process that may not write to the directory."""
        index = self.published(day).indexes.get(name)
        return index and FetchedSegment(self.objects, self.writer_id, day, name, index)

    def is_evicted(self, day: int) -> bool:
        """Whether any of its series files would have to be fetched."""
        with self._lock:
            return day not in self._needed_at and bool(self._absent_series(day))

    def restore_series(self, day: int, wait_seconds: float | None = None) -> None:
        """Returns once the day's series files are on the disk, where they then stay for a while.

        If that takes too long, the download goes on while the caller tries again.
        """
        if (restoring := self.start_restoring(day)) is not None:
            try:
                restoring.result(wait_seconds)
            except TimeoutError:
                raise BucketError(f"The series of {date_of(day)} are being fetched.") from None

    def evict_series(self, day: int, idle_seconds: float) -> bool:
        """The caller has seen that the day is published as it is, and keeps it from changing."""
        with self._lock:
            unused_seconds = time.monotonic() - self._needed_at.get(day, -idle_seconds)
            if unused_seconds < idle_seconds or day in self._restoring:
                return False
            self._needed_at.pop(day, None)
            for name in self.published(day).indexes:
                for path in self._series_paths(day, name):
                    path.unlink(missing_ok=True)
            durable.remove_if_empty(self._layout.series(day))
            return True

    def start_restoring(self, day: int) -> Future[None] | None:
        with self._lock:
            if day in self._needed_at or not self._absent_series(day):
                self._needed_at[day] = time.monotonic()
                return None
            if day not in self._restoring:
                if self.objects.bucket.is_failing:  # The heartbeat will notice when it is back.
                    raise BucketError(
                        f"The series of {date_of(day)} are in {self.objects.bucket.url}, which is failing."
                    )
                self._restoring[day] = in_background(lambda: self._restore(day), "promlake-restore")
            return self._restoring[day]

    def _absent_series(self, day: int) -> list[str]:
        """Of those that are published and that no local change has replaced since."""
        indexes = self.published(day).indexes
        absent = [name for name in indexes if not all(map(Path.exists, self._series_paths(day, name)))]
        if absent and self._layout.manifest(day).exists():
            with suppress(DamagedFileError):  # The catalog reports that.
                listed = {file.name for file in Manifest.read(self._layout.manifest(day), day).series}
                return [name for name in absent if name in listed]
        return absent

    def _restore(self, day: int) -> None:
        try:
            published = self.published(day)
            checksums = {file.name: file.checksum for file in published.manifest.series}
            for name in self._absent_series(day):
                index, (series_path, index_path) = published.indexes[name], self._series_paths(day, name)
                key = keys.index_key(self.writer_id, day, name)
                measure = functools.partial(chunk_checksums, chunk_bytes=index.chunk_bytes)
                self._download(key, index_path, index.index_bytes, measure, index.chunk_checksums)
                key = keys.series_key(day, name)
                self._download(key, series_path, index.series_bytes, zlib.crc32, checksums[name])
            with self._lock:
                self._needed_at[day] = time.monotonic()
        finally:
            with self._lock:
                del self._restoring[day]

    def _download(
        self, key: str, path: Path, size_bytes: int, check: Callable[[bytes], object], expected: object
    ) -> None:
        with self.objects.opened(self.writer_id, key):
            content = b"".join(
                self.objects.fetch(self.writer_id, key, start, min(start + PIECE_BYTES, size_bytes))
                for start in range(0, size_bytes, PIECE_BYTES)
            )
            if check(content) != expected:
                raise DamagedFileError(key)
        # Not beside its place, where a reader's listing could find it unfinished.
        unfinished = self._layout.staging / f"fetched_{path.name}"
        durable.write_file(unfinished, [content])
        durable.make_folder(path.parent)
        os.replace(unfinished, path)
        durable.sync(path.parent)

    def _series_paths(self, day: int, name: str) -> tuple[Path, Path]:
        return self._layout.segment_file(day, name, PARQUET), self._layout.segment_file(day, name, INDEX)

    def _entry(self, day: int) -> tuple[PublishedDay, frozenset[str]]:
        with self._lock:
            entry = self._published.get(day)
            if entry is None:
                published = PublishedDay.read(self._layout, day)
                entry = published, frozenset(part.name for part in published.manifest.all_files())
                self._published.put(day, entry, 1)
            return entry


def days_of(batches: Sequence[WriteBatch]) -> set[int]:
    days: set[int] = set()
    for points in (points for batch in batches for points in batch.points.values() if len(points)):
        first, last = int(points.ts_ms.min()) // DAY_MS, int(points.ts_ms.max()) // DAY_MS
        days.update([first] if first == last else np.unique(points.ts_ms // DAY_MS).tolist())
    return days


def chunk_checksums(content: bytes, chunk_bytes: int) -> list[int]:
    view = memoryview(content)
    return [zlib.crc32(view[at : at + chunk_bytes]) for at in range(0, len(view), chunk_bytes)]
