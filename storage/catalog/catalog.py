"""The manifests of all days, and every change to the files that they list.

A change has one commit point, a rename or an exchange in the folder concerned. The manifest follows it,
and `reconcile` closes the gap after a crash.
"""

from __future__ import annotations

import logging
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from promlake.common import durable
from promlake.common.errors import DamagedFileError, RetryLaterError
from promlake.common.units import date_of
from promlake.model.tables import Table
from promlake.storage.index.series_files import HOURS, INDEX
from promlake.storage.layout import PARQUET, SERIES, Layout, day_named
from promlake.storage.parquet.parts import Part, PartFile

from .damage import NOTHING_LOST, DamageLog
from .manifest import Manifest, SeriesFile
from .reconcile import load_manifest, peek_manifest
from .retirement import Retirement

if TYPE_CHECKING:
    from promlake.storage.bucket.writer.tier import Tier

logger = logging.getLogger(__name__)

_CACHED_FILES = 64_000  # In all the manifests in memory. Each takes about 1 KB.
_Result = TypeVar("_Result")


class Catalog:
    def __init__(
        self, layout: Layout, damage: DamageLog, *, read_only: bool, tier: Tier | None = None
    ) -> None:
        self.layout = layout
        self.damage = damage
        self.read_only = read_only
        self.tier = tier
        self.fetchers: Executor | None = tier.objects.pool if tier else None
        self.retirement = Retirement()
        # Held through a change, fsyncs included. Readers of a cached manifest do not take it.
        self.lock = threading.RLock()
        self._manifests: OrderedDict[int, Manifest] = OrderedDict()
        self._cached_files = 0
        # Days whose manifest is ahead of the disk, with the private files to retire once it is saved.
        self._unsaved: dict[int, list[Path]] = {}
        self._day_bytes: dict[int, int] = {}
        self._recover()

    def manifest(self, day: int) -> Manifest:
        manifest = self._manifests.get(day)
        if manifest is not None:
            return manifest
        with self.lock:
            if day not in self._manifests:
                if day not in self.days:
                    return Manifest(day)
                self._load(day, interrupted=False)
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

    def forget_size(self, day: int) -> None:
        with self.lock:
            self._day_bytes.pop(day, None)

    def read_part(self, part: Part, read: Callable[[PartFile], _Result]) -> _Result:
        """Call `read` with wherever the part is now, which may be a bucket."""
        if self.tier is None or not part.location.is_sealed:
            return self.read_local_part(part, read)
        path = self.layout.folder_of(part.location) / part.name
        try:
            return self.read_file(path, read)
        except (FileNotFoundError, DamagedFileError) as error:
            if not self.tier.holds(part) and part in self.manifest(part.location.hour // 24).all_parts():
                return self.read_local_part(part, read)
            if isinstance(error, DamagedFileError):
                self.damage.set_aside(path, "is damaged, and is read from the bucket", NOTHING_LOST)
        return self.tier.read_part(part, read)

    def read_local_part(self, part: Part, read: Callable[[Path], _Result]) -> _Result:
        """A damaged one is set aside before the error passes."""
        path = self.layout.folder_of(part.location) / part.name
        try:
            return self.read_file(path, read)
        except (DamagedFileError, FileNotFoundError) as error:
            reason = "is missing" if isinstance(error, FileNotFoundError) else "is damaged"
            if self.read_only and isinstance(error, FileNotFoundError):
                raise RetryLaterError(
                    "The server rewrote a file while it was being read. Try again."
                ) from error
            with self.lock:
                self.damage.set_aside(path, reason, (part.min_ts_ms, part.max_ts_ms))
                self._commit(self.manifest(part.location.hour // 24).changed(removed=[part]))
            raise DamagedFileError(f"{path} {reason}") from error

    def read_file(self, path: Path, read: Callable[[Path], _Result]) -> _Result:
        try:
            return read(path)
        except FileNotFoundError:
            with self.lock:  # Wait out a change in progress.
                moved = self.retirement.moved.get(path.name)
            return read(moved if moved is not None and moved.exists() else path)

    @contextmanager
    def staging(self, day: int, partition: str = "work") -> Iterator[Path]:
        """A folder in which to write files that `add_` or `replace_` will then publish."""
        folder = self._staging_path(day, partition)
        folder.mkdir()
        try:
            yield folder
        finally:
            if not self.retirement.holds(folder):
                self.retirement.retire(folder)
            self._try_to_collect()

    @contextmanager
    def staging_hour(self, table: Table, hour: int) -> Iterator[Path]:
        with self.staging(hour // 24, f"{table}_{hour % 24:02d}") as folder:
            yield folder

    def replace_recent(
        self, day: int, staged: Path, added: Sequence[Part], removed: Sequence[Part] = ()
    ) -> None:
        with self.lock:
            manifest = self.manifest(day)
            self._move_in(staged, self.layout.recent(day), [part.name for part in added])
            self._commit(manifest.changed(added, removed), self._recent_paths(removed))

    def replace_sealed(
        self, table: Table, hour: int, staged: Path | None, added: Sequence[Part], removed: Sequence[Part]
    ) -> None:
        """Replace parts of an hour, sealed or recent. Without `staged` it is left empty, using no space."""
        with self.lock:
            manifest = self.manifest(hour // 24).changed(added, removed)
            live = self.layout.sealed(table, hour)
            names = [
                part.name
                for part in manifest.parts_of(table, hour)
                if part.location.is_sealed and not self.is_evicted(part)
            ]
            staged = staged or self._staging_path(hour // 24, f"{table}_{hour % 24:02d}")
            self._swap(staged, live, names, manifest, self._recent_paths(removed))

    def add_series(
        self, day: int, staged: Path, added: Sequence[SeriesFile], lost: Sequence[str] = ()
    ) -> None:
        with self.lock:
            manifest = self.manifest(day)
            self._move_in(staged, self.layout.series(day), [file.name + PARQUET for file in added])
            self._commit(replace(manifest, series=_series_with(manifest, added, lost)))

    def replace_series(
        self, day: int, staged: Path | None, added: Sequence[SeriesFile], removed: Sequence[str]
    ) -> None:
        with self.lock:
            manifest = self.manifest(day)
            manifest = replace(manifest, series=_series_with(manifest, added, removed))
            indexes = [
                self.layout.index(day) / (name + suffix) for name in removed for suffix in (INDEX, HOURS)
            ]
            names = [file.name + PARQUET for file in manifest.series]
            self._swap(
                staged or self._staging_path(day, SERIES), self.layout.series(day), names, manifest, indexes
            )

    def replace_manifest(self, manifest: Manifest) -> None:
        """For files that are already in place, or in the bucket."""
        with self.lock:
            self._commit(manifest)

    def forget_if_empty(self, day: int) -> None:
        """Once the bucket has none of it either."""
        with self.lock:
            if day in self.days and self.manifest(day).is_empty:
                self._unsaved.setdefault(day, [])
                self._save(day)

    def save(self) -> None:
        """Write the manifests that an earlier error left unsaved."""
        with self.lock:
            for day in list(self._unsaved):
                self._save(day)

    def collect(self, *, final: bool = False) -> None:
        self.retirement.collect(lambda day: day not in self._unsaved, final=final)

    def is_evicted(self, part: Part) -> bool:
        path = self.layout.folder_of(part.location) / part.name
        return self.tier is not None and self.tier.holds(part) and not path.exists()

    def _recover(self) -> None:
        leftovers = [] if self.read_only else durable.list_names(self.layout.staging)
        for name in leftovers:
            if name.endswith(durable.DISPLACED_SUFFIX) and (day := day_named(name)) is not None:
                _, table, *hour, _ = name.split("_")
                live = (
                    self.layout.sealed(Table(table), day * 24 + int(hour[0]))
                    if hour
                    else self.layout.series(day)
                )
                if not live.exists():
                    durable.move(self.layout.staging / name, live)
        self.days = frozenset(self.layout.stored_days())
        for day in {day for name in leftovers if (day := day_named(name)) is not None}:
            self._load(day, interrupted=True)
        for name in leftovers:
            self.retirement.retire(self.layout.staging / name)
        self._try_to_collect()

    def _try_to_collect(self) -> None:
        with suppress(OSError):  # The next `collect` reports it.
            self.collect()

    def _load(self, day: int, *, interrupted: bool) -> None:
        if self.read_only:
            self._remember(peek_manifest(self.layout, day, self.damage))
            return
        manifest, changed = load_manifest(self.layout, day, self.damage, interrupted=interrupted)
        if interrupted:
            listed = {file.name for file in manifest.series}
            for name in durable.list_names(self.layout.index(day)):
                if name.partition(".")[0] not in listed or name.endswith(".tmp"):
                    durable.remove(self.layout.index(day) / name)
        if changed:
            self._commit(manifest)
        self._remember(manifest)

    def _remember(self, manifest: Manifest) -> None:
        if (before := self._manifests.get(manifest.day)) is not None:
            self._cached_files -= before.file_count + 1
        self._cached_files += manifest.file_count + 1
        self._manifests[manifest.day] = manifest
        self._manifests.move_to_end(manifest.day)
        for day in list(self._manifests)[:-1] if self._cached_files > _CACHED_FILES else ():
            if day not in self._unsaved and self._cached_files > _CACHED_FILES:
                self._cached_files -= self._manifests.pop(day).file_count + 1

    def _staging_path(self, day: int, partition: str) -> Path:
        durable.make_folder(self.layout.staging)  # An operator short of space may have removed it.
        return self.layout.staging / f"{date_of(day)}_{partition}_{durable.unique_name()}"

    def _recent_paths(self, parts: Sequence[Part]) -> list[Path]:
        return [
            self.layout.folder_of(part.location) / part.name for part in parts if not part.location.is_sealed
        ]

    def _move_in(self, staged: Path, folder: Path, names: Sequence[str]) -> None:
        durable.make_folder(folder)
        try:
            for name in names:
                os.replace(staged / name, folder / name)
            durable.sync(folder)
        except OSError:
            for name in names:  # The caller will write them again.
                (folder / name).unlink(missing_ok=True)
            raise

    def _swap(
        self, staged: Path, live: Path, names: Sequence[str], manifest: Manifest, obsolete: list[Path]
    ) -> None:
        """Make `live` hold exactly `names`, those not in `staged` being already in it."""
        leaving = tuple(set(durable.list_names(live)) - set(names))
        if names:
            for name in set(names) - set(durable.list_names(staged)):
                durable.link_or_copy(live / name, staged / name)
            durable.sync(staged)
            durable.sync(staged.parent)
            durable.make_folder(live.parent)
        if not live.exists():
            if names:
                os.replace(staged, live)
        elif names:
            durable.exchange(staged, live)
        else:
            os.replace(live, staged)
        self.retirement.moved.update((name, staged / name) for name in leaving)
        # The change is visible, so memory follows it even if the syncs fail; `save` then repeats them.
        self._commit(manifest, obsolete, [staged.parent, live.parent])
        self.retirement.retire(staged, leaving, was_public=bool(leaving))

    def _commit(
        self, manifest: Manifest, obsolete: Sequence[Path] = (), folders: Sequence[Path] = ()
    ) -> None:
        day = manifest.day
        self._unsaved.setdefault(day, []).extend([*folders, *obsolete])
        self._remember(manifest)
        self._day_bytes.pop(day, None)
        self.days |= {day}
        if self.tier is not None:
            self.tier.note_change(day)
        if not self.read_only:
            try:
                self._save(day)
            except OSError as error:
                logger.warning(
                    "Could not save the manifest of %s, and will try again: %s", date_of(day), error
                )

    def _save(self, day: int) -> None:
        manifest, waiting = self._manifests[day], self._unsaved[day]
        for folder in filter(Path.is_dir, waiting):
            durable.sync(folder)
        # Without a manifest, the next start would take up again what the bucket still has.
        is_gone = manifest.is_empty and not self.layout.published(day).exists()
        try:
            if is_gone:
                self.layout.manifest(day).unlink(missing_ok=True)
            else:
                manifest.write(self.layout.manifest(day))
        finally:  # On a full disk, these files may be what has to go before the manifest fits.
            self._retire_files(day, [path for path in waiting if path.is_file()])
        for folder in filter(Path.is_dir, {path.parent for path in waiting if not path.exists()}):
            durable.sync(folder)
        del self._unsaved[day]
        for folder in self.layout.day_folders(day):
            if manifest.is_empty or folder != self.layout.index(day):
                durable.remove_if_empty(folder)
        if is_gone:
            self.days -= {day}

    def _retire_files(self, day: int, paths: Sequence[Path]) -> None:
        self._day_bytes.pop(day, None)
        for path in paths:
            target = self.layout.staging / f"{date_of(day)}_{path.name}"
            os.replace(path, target)
            self.retirement.moved[path.name] = target
            self.retirement.retire(target, (path.name,))


def _series_with(
    manifest: Manifest, added: Sequence[SeriesFile], removed: Sequence[str]
) -> tuple[SeriesFile, ...]:
    gone = {*removed, *(file.name for file in added)}
    return (*(file for file in manifest.series if file.name not in gone), *added)
