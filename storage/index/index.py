"""Changes to the segments of the series index: new ones, merged ones, and their hours.

`change_lock` is held by whoever changes hours or replaces segments: flushes, maintenance and the bucket's
link. Flushes need it, so nobody who holds it may wait for the bucket: take it through `changing`.
"""

import threading
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from promlake.common import durable
from promlake.common.errors import DamagedFileError
from promlake.model.matchers import Selector
from promlake.storage.catalog.catalog import Catalog
from promlake.storage.catalog.manifest import SeriesFile
from promlake.storage.layout import HOURS, INDEX, PARQUET, SERIES

from . import series_files
from .index_reader import IndexReader
from .segment import Segment


class SeriesIndex(IndexReader):
    _catalog: Catalog

    def __init__(self, catalog: Catalog, cache_bytes: int) -> None:
        super().__init__(catalog, cache_bytes)
        self.change_lock = threading.RLock()

    @contextmanager
    def changing(self, day: int) -> Iterator[None]:
        """Hold `change_lock`, having first fetched the day's series if they have left the disk."""
        self._fetch(day)
        with self.change_lock:
            yield

    def has_match(self, day: int, selectors: Sequence[Selector]) -> bool:
        """Of a day that has left the disk, this reads only the pieces of the index that it needs."""
        files = self._catalog.files
        if files.is_evicted(day):
            uploaded = [files.segment(day, file.name) for file in self._catalog.manifest(day).series]
            if not any(segment is None or len(segment.match(selectors)) for segment in uploaded):
                return False
        return any(len(segment.match(selectors)) for segment in self.of_day(day))

    def save_hours(self, segment: Segment, hours: NDArray[np.uint32]) -> None:
        if not np.array_equal(hours, segment.hours):
            series_files.write_hours(self._path(segment.day, segment.name, HOURS), hours)
            segment.set_hours(hours)
            self._note_change(segment.name)
            self._catalog.files.note_change(segment.day)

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
            self.forget(segment.name)

    def upgrade_a_day(self) -> None:
        """Give the indexes of the newest day in `to_upgrade` the checksums that format 1 lacks."""
        if not self.to_upgrade or self._catalog.is_short_of_space():
            return
        day = max(self.to_upgrade.copy())
        self.to_upgrade.discard(day)
        for path in self._catalog.layout.index(day).glob("*" + INDEX):
            # A file may have been replaced meanwhile, and damage is for reads and the scrubber to report.
            with suppress(FileNotFoundError, DamagedFileError):
                self._upgrade(day, path)

    def _upgrade(self, day: int, path: Path) -> None:
        is_large = path.stat().st_size >= series_files.LEAST_MAPPED_BYTES
        if is_large and series_files.read_chunk_checksums(path) is None:
            with self.change_lock:
                series_files.write_index(path, series_files.read_index(path, day))
                self._note_change(path.stem)

    def restore_parquet(self, segment: Segment) -> None:
        with self._catalog.staging(segment.day, SERIES) as staged:
            self._catalog.add_series(segment.day, staged, [self._stage_parquet(staged, segment)])

    def _stage_parquet(self, staged: Path, segment: Segment) -> SeriesFile:
        path = staged / (segment.name + PARQUET)
        if (checksum := self._share_parquet(path, segment)) is None:
            series_files.write_series_parquet(path, segment)
            checksum = durable.file_checksum(path)
        return SeriesFile(segment.name, len(segment), checksum)

    def _share_parquet(self, path: Path, segment: Segment) -> int | None:
        """Copy the day before's file if it is intact and has the same series, and return its checksum.

        A link would let one fault damage many days.
        """
        name, day = segment.same_series_as, segment.day - 1
        for file in self._catalog.manifest(day).series if name else ():
            if file.name == name:
                with suppress(FileNotFoundError):
                    content = self._path(day, name, PARQUET).read_bytes()
                    if zlib.crc32(content) == file.checksum:
                        durable.write_file(path, [content])
                        return file.checksum
        return None

    def _fetch(self, day: int) -> None:
        if day in self._catalog.days:
            holds_up_flushes = self.change_lock._is_owned()  # type: ignore[attr-defined]
            self._catalog.files.restore_series(day, 0 if holds_up_flushes else None)

    def _read_in_bucket(self, day: int, name: str) -> None:
        """Writes and merges need whole segments, which `_fetch` has brought to the disk."""
