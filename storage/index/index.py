"""The persisted segments of each day: loaded on demand, healed when damaged, and published."""

import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from promlake.common import durable
from promlake.common.cache import Cache
from promlake.common.errors import DamagedFileError, RetryLaterError
from promlake.common.units import DAY_MS
from promlake.model.matchers import Selector
from promlake.storage.catalog.catalog import Catalog
from promlake.storage.catalog.damage import NOTHING_LOST
from promlake.storage.catalog.manifest import Manifest, SeriesFile
from promlake.storage.head.head import ALL_HOURS
from promlake.storage.layout import PARQUET, SERIES

from . import series_files
from .segment import Segment
from .series_files import HOURS, INDEX

# The cache grows by this for each active series, so that the index of live data is never evicted.
_BYTES_AN_ACTIVE_SERIES = 96
_WRITTEN_DAY_SECONDS = 300.0


class SeriesIndex:
    def __init__(self, catalog: Catalog, cache_bytes: int) -> None:
        self._catalog = catalog
        self._layout = catalog.layout
        self._base_cache_bytes = cache_bytes
        self.cache: Cache[Segment] = Cache(cache_bytes)
        # The number of series in the largest day that writes have lately looked through, and when.
        self._written_day = (0, 0.0)
        # At most one object for each segment, or new hours could go to one that is then dropped.
        self._loaded: weakref.WeakValueDictionary[str, Segment] = weakref.WeakValueDictionary()
        # Held by whoever changes hours or replaces segments. Flushes need it, so nobody who holds it
        # may wait for the bucket: take it through `changing`.
        self.change_lock = threading.RLock()

    def make_room_for(self, active_series: int) -> None:
        series, written_at = self._written_day
        series *= time.monotonic() - written_at < _WRITTEN_DAY_SECONDS
        self.cache.budget_bytes = (
            self._base_cache_bytes + max(active_series, series) * _BYTES_AN_ACTIVE_SERIES
        )

    def make_room_for_day(self, day: int, active_series: int) -> None:
        """Old samples make no series active, yet each of their requests looks through the whole day."""
        series = sum(file.series for file in self._catalog.manifest(day).series)
        largest, written_at = self._written_day
        if series >= largest or time.monotonic() - written_at >= _WRITTEN_DAY_SECONDS:
            self._written_day = (series, time.monotonic())
        self.make_room_for(active_series)

    def segments(self, manifest: Manifest) -> Iterator[Segment]:
        """Those that can be read; the rest are recorded as damage."""
        for file in manifest.series:
            segment = self.cache.get(file.name) or self._load(manifest.day, file.name)
            if segment is not None:
                yield segment

    def of_day(self, day: int) -> Iterator[Segment]:
        ticket = self._catalog.retirement.enter()
        try:
            self._restore(day)
            yield from self.segments(self._catalog.manifest(day))
        finally:
            self._catalog.retirement.leave(ticket)

    @contextmanager
    def changing(self, day: int) -> Iterator[None]:
        """Hold `change_lock`, having first fetched the day's series if they have left the disk."""
        self._restore(day)
        with self.change_lock:
            yield

    def has_match(self, day: int, selectors: Sequence[Selector]) -> bool:
        """Of a day that has left the disk, this reads only the pieces of the index that it needs."""
        tier = self._catalog.tier
        if tier is not None and tier.is_evicted(day):
            uploaded = [tier.segment(day, file.name) for file in self._catalog.manifest(day).series]
            if not any(segment is None or len(segment.match(selectors)) for segment in uploaded):
                return False
        return any(len(segment.match(selectors)) for segment in self.of_day(day))

    def save_hours(self, segment: Segment, hours: NDArray[np.uint32]) -> None:
        if not np.array_equal(hours, segment.hours):
            series_files.write_hours(self._path(segment.day, segment.name, HOURS), hours)
            segment.set_hours(hours)
            if self._catalog.tier is not None:
                self._catalog.tier.note_change(segment.day)

    def publish(self, day: int, added: Sequence[Segment], removed: Sequence[Segment] = ()) -> None:
        if not added and len(removed) == len(self._catalog.manifest(day).series):
            self.commit(day, None, [], removed)  # This needs no space.
            return
        with self._catalog.staging(day, SERIES) as staged:
            self.commit(day, staged, self.stage(staged, added), removed)

    def stage(self, staged: Path, segments: Sequence[Segment]) -> list[SeriesFile]:
        durable.sync(staged.parent)  # Only if the staging folder survives does recovery clear stray indexes.
        try:
            for segment in segments:
                series_files.write_index(self._path(segment.day, segment.name, INDEX), segment)
                series_files.write_hours(self._path(segment.day, segment.name, HOURS), segment.hours)
            return [self._stage_parquet(staged, segment) for segment in segments]
        except BaseException:
            self.unstage(segments)
            raise

    def unstage(self, segments: Sequence[Segment]) -> None:
        for segment in segments:
            for suffix in (INDEX, HOURS):
                self._path(segment.day, segment.name, suffix).unlink(missing_ok=True)

    def commit(
        self, day: int, staged: Path | None, files: Sequence[SeriesFile], removed: Sequence[Segment]
    ) -> None:
        if staged is not None and not removed:
            self._catalog.add_series(day, staged, files)
            return
        self._catalog.replace_series(day, staged, files, [segment.name for segment in removed])
        for segment in removed:
            self.cache.discard(segment.name)

    def restore_parquet(self, segment: Segment) -> None:
        with self._catalog.staging(segment.day, SERIES) as staged:
            self._catalog.add_series(segment.day, staged, [self._stage_parquet(staged, segment)])

    def _stage_parquet(self, staged: Path, segment: Segment) -> SeriesFile:
        path = staged / (segment.name + PARQUET)
        series_files.write_series_parquet(path, segment)
        return SeriesFile(segment.name, len(segment), durable.file_checksum(path))

    def _path(self, day: int, name: str, suffix: str) -> Path:
        folder = self._layout.series(day) if suffix == PARQUET else self._layout.index(day)
        return folder / (name + suffix)

    def _restore(self, day: int) -> None:
        if self._catalog.tier is not None and day in self._catalog.days and not self._catalog.read_only:
            holds_up_flushes = self.change_lock._is_owned()  # type: ignore[attr-defined]
            self._catalog.tier.restore_series(day, 0 if holds_up_flushes else None)

    def _load(self, day: int, name: str) -> Segment | None:
        segment = self._loaded.get(name)
        if segment is None:
            self._restore(day)
            with self._catalog.lock:
                segment = self._loaded.get(name) or self._read(day, name)
                if segment is None:
                    return None
                self._loaded[name] = segment
        self.cache.put(name, segment, segment.size_bytes)
        return segment

    def _read(self, day: int, name: str) -> Segment | None:
        catalog, index_path = self._catalog, self._path(day, name, INDEX)
        listed = next((file for file in catalog.manifest(day).series if file.name == name), None)
        try:
            segment: Segment | None = catalog.read_file(
                index_path, lambda path: series_files.read_index(path, day)
            )
        except (FileNotFoundError, DamagedFileError):
            segment = self._rebuild(day, name)
        if segment is None:
            return None
        hours_path = self._path(day, name, HOURS)
        try:
            segment.set_hours(catalog.read_file(hours_path, series_files.read_hours))
        except (FileNotFoundError, DamagedFileError):
            catalog.damage.set_aside(hours_path, "is damaged or missing", NOTHING_LOST)
            # Too many hours only make lookups less exact.
            segment.set_hours(np.full(len(segment), ALL_HOURS, np.uint32))
        if listed is not None and not catalog.read_only:
            self._verify_parquet(segment, listed)
        return segment

    def _rebuild(self, day: int, name: str) -> Segment | None:
        catalog, index_path, public_path = (
            self._catalog,
            self._path(day, name, INDEX),
            self._path(day, name, PARQUET),
        )
        if catalog.read_only and catalog.tier is not None and (uploaded := catalog.tier.segment(day, name)):
            return uploaded
        try:
            segment = catalog.read_file(public_path, lambda path: series_files.read_series_parquet(path, day))
        except (FileNotFoundError, DamagedFileError) as error:
            if catalog.read_only and isinstance(error, FileNotFoundError):
                raise RetryLaterError(
                    "The server rewrote a file while it was being read. Try again."
                ) from error
            span_ms = (day * DAY_MS, (day + 1) * DAY_MS - 1)
            catalog.damage.set_aside(public_path, "and its index are both damaged or missing", span_ms)
            catalog.damage.set_aside(index_path, "is damaged or missing", NOTHING_LOST)
            if not catalog.read_only:
                with catalog.staging(day, SERIES) as staged:
                    catalog.add_series(day, staged, [], [name])
            return None
        if not catalog.read_only:
            catalog.damage.set_aside(index_path, "is damaged or missing", NOTHING_LOST)
            series_files.write_index(index_path, segment)
        return segment

    def _verify_parquet(self, segment: Segment, listed: SeriesFile) -> None:
        """PromQL never reads the public file, so this is where its damage is noticed."""
        path = self._path(segment.day, segment.name, PARQUET)
        if not path.exists() or listed.checksum not in (None, durable.file_checksum(path)):
            self._catalog.damage.set_aside(path, "is damaged or missing", NOTHING_LOST)
            self.restore_parquet(segment)
