"""The manifests of a data directory, and reads of the files that they list. Nothing here changes a file.

Any thread may call it. `lock` guards the loading of a manifest; one that is in memory is read without it.
By itself it suits a process beside the directory's server. `Catalog` adds the changes.
"""

import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from promlake.common import durable, work
from promlake.common.errors import DamagedFileError, RetryLaterError
from promlake.storage.layout import Layout
from promlake.storage.parquet.parts import Part, PartFile

from .damage import NOTHING_LOST, DamageLog
from .file_source import FileSource
from .manifest import Manifest, path_of
from .reconcile import peek_manifest
from .retirement import Retirement
from .rollup_listing import RollupFile

_CACHED_FILES = 64_000  # In all the manifests in memory. Each takes about 1 KB.
_Result = TypeVar("_Result")


class CatalogReader:
    def __init__(self, layout: Layout, damage: DamageLog, files: FileSource) -> None:
        self.layout = layout
        self.damage = damage
        self.files = files
        self.fetchers = files.fetchers
        self.retirement = Retirement()
        self.lock = threading.RLock()
        self.days = frozenset(layout.stored_days())
        # Damaged files that repair has yet to deal with, each with the part that is lost with it, if any.
        self.to_take_out: dict[Path, Part | None] = {}
        self._manifests: OrderedDict[int, Manifest] = OrderedDict()
        self._cached_files = 0
        self._day_bytes: dict[int, int] = {}

    def manifest(self, day: int) -> Manifest:
        manifest = self._manifests.get(day)
        if manifest is not None:
            return manifest
        if day not in self.days:  # Writes ask for a new day until its first flush.
            return Manifest(day)
        work.before_waiting()
        with self.lock:
            if day not in self._manifests:
                if day not in self.days:
                    return Manifest(day)
                self._load(day)
            return self._manifests[day]

    def recent_parts(self) -> list[Part]:
        days = sorted(self.layout.days_in("recent"))
        return [
            part for day in days for part in self.manifest(day).all_parts() if not part.location.is_sealed
        ]

    def day_bytes(self, day: int) -> int:
        """Measured on disk, so that it needs no manifest."""
        with self.lock:
            if day not in self._day_bytes:
                self._day_bytes[day] = sum(map(durable.folder_bytes, self.layout.day_folders(day)))
            return self._day_bytes[day]

    def hour_bytes(self, days: Iterable[int]) -> Counter[int]:
        sizes: Counter[int] = Counter()
        for day in days:
            for part in self.manifest(day).all_parts():
                sizes[part.location.hour] += part.size_bytes
        return sizes

    def forget_size(self, day: int) -> None:
        with self.lock:
            self._day_bytes.pop(day, None)

    def path_of(self, part: Part) -> Path:
        return path_of(self.layout, part)

    def is_evicted(self, part: Part) -> bool:
        return self.files.holds(part) and not self.path_of(part).exists()

    def read_part(self, part: Part, read: Callable[[PartFile], _Result]) -> _Result:
        """Call `read` with wherever the part is now. A loss is recorded, and raises DamagedFileError."""
        try:
            return self.read_file(path := self.path_of(part), read)
        except (FileNotFoundError, DamagedFileError) as error:
            if not self._may_be_in_bucket(part):
                raise self._record_loss(part, error) from error
            if isinstance(error, DamagedFileError):
                self.damage.record(path, "is damaged, and is read from the bucket", NOTHING_LOST)
                self.to_take_out[path] = None
        return self.read_uploaded_part(part, read)

    def read_uploaded_part(self, part: Part, read: Callable[[PartFile], _Result]) -> _Result:
        try:
            return self.files.read_part(part, read)
        except DamagedFileError as error:  # Only for rollups that the bucket's samples could rebuild.
            if self.manifest(part.location.hour // 24).rollups.span_lost_with(part):
                raise RetryLaterError(
                    f"{error}. Restore it from the bucket's versions or a backup."
                ) from error
            if (path := self.path_of(part)).exists():
                self.damage.record(path, "is missing or damaged in the bucket", NOTHING_LOST)
            self.to_take_out[path] = part
            raise

    def read_local_part(self, part: Part, read: Callable[[Path], _Result]) -> _Result:
        try:
            return self.read_file(self.path_of(part), read)
        except (FileNotFoundError, DamagedFileError) as error:
            raise self._record_loss(part, error) from error

    def read_file(self, path: Path, read: Callable[[Path], _Result]) -> _Result:
        """Follows a file that has been replaced to where it waits for its readers."""
        try:
            return read(path)
        except FileNotFoundError:
            with self.lock:  # Wait out a change in progress.
                moved = self.retirement.moved.get(path.name)
            return read(moved if moved is not None and moved.exists() else path)

    def require_listed(self, day: int, name: str) -> None:
        """Call it for a part or segment whose files are absent. It returns only if they were lost."""
        now = peek_manifest(self.layout, day, DamageLog(self.layout, with_notes=False))
        if name not in {file.name for file in now.series} | {part.name for part in now.all_files()}:
            raise RetryLaterError("The server rewrote a file while it was being read. Try again.")

    def _may_be_in_bucket(self, part: Part) -> bool:
        """A bucket also keeps, for a while, the parts that have been replaced."""
        if not (self.files.has_bucket and part.location.is_sealed):
            return False
        return self.files.holds(part) or part not in self.manifest(part.location.hour // 24).all_files()

    def _record_loss(self, part: Part, error: Exception) -> DamagedFileError:
        path, reason = self.path_of(part), "is damaged"
        if isinstance(error, FileNotFoundError):
            self.require_listed(part.location.hour // 24, part.name)
            reason = "is missing"
        span_ms: tuple[int, int] | None = (part.min_ts_ms, part.max_ts_ms)
        if isinstance(part, RollupFile):
            span_ms = self.manifest(part.location.hour // 24).rollups.span_lost_with(part)
        if span_ms or not isinstance(error, FileNotFoundError):  # Anyone may remove what can be rebuilt.
            self.damage.record(path, reason, span_ms or NOTHING_LOST)
        self.to_take_out[path] = part
        return DamagedFileError(f"{path} {reason}")

    def _load(self, day: int) -> None:
        self._remember(peek_manifest(self.layout, day, self.damage))

    def _is_saved(self, day: int) -> bool:
        return True

    def _remember(self, manifest: Manifest) -> None:
        if (before := self._manifests.get(manifest.day)) is not None:
            self._cached_files -= before.file_count + 1
        self._cached_files += manifest.file_count + 1
        self._manifests[manifest.day] = manifest
        self._manifests.move_to_end(manifest.day)
        for day in list(self._manifests)[:-1] if self._cached_files > _CACHED_FILES else ():
            if self._is_saved(day) and self._cached_files > _CACHED_FILES:
                self._cached_files -= self._manifests.pop(day).file_count + 1
