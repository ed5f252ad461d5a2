"""Every change to the files of a data directory, and to the manifests that list them.

A change has one commit point, a rename or an exchange in the folder concerned. The manifest follows it,
and `reconcile` closes the gap after a crash. `lock` is held through a change, fsyncs included. Only the
directory's owner makes a `Catalog`, and only flushes, maintenance and the bucket's link change files.
"""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from promlake.common import durable, work
from promlake.common.units import date_of
from promlake.model.tables import Table
from promlake.storage.hot.copies import HotCopies, HotCopy
from promlake.storage.layout import HOURS, INDEX, PARQUET, ROLLUP_FOLDERS, SERIES, Layout, day_named
from promlake.storage.parquet.parts import Part
from promlake.storage.spares import spare_of

from .catalog_reader import CatalogReader
from .damage import Quarantine
from .file_source import FileSource
from .manifest import Manifest, SeriesFile
from .reconcile import read_if_sound, reconcile
from .rollup_listing import RollupListing, RollupRun

logger = logging.getLogger(__name__)


class Catalog(CatalogReader):
    damage: Quarantine

    def __init__(self, layout: Layout, damage: Quarantine, files: FileSource) -> None:
        super().__init__(layout, damage, files)
        # Days whose manifest is ahead of the disk, with the private files to retire once it is saved.
        self._unsaved: dict[int, list[Path]] = {}
        self.is_short_of_space: Callable[[], bool] = lambda: False
        self.hot_copies = HotCopies(layout.hot)
        # For each day, how often its manifest has changed since the start.
        self.change_counts: Counter[int] = Counter()
        self._recover()

    def manifest(self, day: int) -> Manifest:
        """A sound day is read without the lock, so that a long query does not hold up flushes."""
        if day not in self._manifests and day in self.days:
            work.before_waiting()
            change_count = self.change_counts[day]
            if (manifest := read_if_sound(self.layout, day)) is not None:
                with self.lock:
                    if (
                        day not in self._manifests
                        and day in self.days
                        and change_count == self.change_counts[day]
                    ):
                        self._remember(manifest)
        return super().manifest(day)

    def require_listed(self, day: int, name: str) -> None:
        """No file goes from under a reader of this process."""

    @contextmanager
    def staging(self, day: int, partition: str = "work") -> Iterator[Path]:
        """A folder in which to write files that `add_` or `replace_` will then publish."""
        if self.is_short_of_space():  # The room for this change may still hold what the last one replaced.
            self.retirement.wait_out_grace()
            self._try_to_collect()
        self.layout.mark_format()
        folder = self._staging_path(day, partition)
        folder.mkdir()
        try:
            yield folder
        finally:
            if not self.retirement.holds(folder):
                self.retirement.retire(folder)
            self._try_to_collect()

    def staging_hour(self, table: Table, hour: int) -> AbstractContextManager[Path]:
        return self.staging(hour // 24, f"{table}_{hour % 24:02d}")

    def staging_rollups(self, day: int, width_ms: int) -> AbstractContextManager[Path]:
        return self.staging(day, ROLLUP_FOLDERS[width_ms])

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
            sealed = (part for part in manifest.parts_of(table, hour) if part.location.is_sealed)
            names = {part.name: part in added for part in sealed}
            staged = staged or self._staging_path(hour // 24, f"{table}_{hour % 24:02d}")
            self._swap(staged, live, names, manifest, self._recent_paths(removed))

    def add_series(
        self, day: int, staged: Path, added: Sequence[SeriesFile], lost: Sequence[str] = ()
    ) -> None:
        with self.lock:
            manifest = self.manifest(day)
            self._move_in(staged, self.layout.series(day), [file.name + PARQUET for file in added])
            self._commit(manifest.with_series(added, lost))

    def replace_series(
        self, day: int, staged: Path | None, added: Sequence[SeriesFile], removed: Sequence[str]
    ) -> None:
        with self.lock:
            manifest = self.manifest(day).with_series(added, removed)
            indexes = [
                self.layout.segment_file(day, name, suffix) for name in removed for suffix in (INDEX, HOURS)
            ]
            names = {file.name + PARQUET: file in added for file in manifest.series}
            self._swap(
                staged or self._staging_path(day, SERIES), self.layout.series(day), names, manifest, indexes
            )

    def replace_rollups(
        self, day: int, width_ms: int, staged: Path, added: Sequence[RollupRun], removed: Sequence[RollupRun]
    ) -> None:
        with self.lock:
            rollups = self.manifest(day).rollups.changed(added, removed)
            new = {file.name for run in added for file in run.files}
            names = {file.name: file.name in new for file in rollups.files() if file.width_ms == width_ms}
            live = self.layout.rollups(day, width_ms)
            self._swap(staged, live, names, self.manifest(day).with_rollups(rollups), [])

    def relist_rollups(self, day: int, change: Callable[[RollupListing], RollupListing]) -> None:
        """A change that adds no file, and so needs no space. The files that it leaves out are removed."""
        with self.lock:
            manifest = self.manifest(day)
            if (rollups := change(manifest.rollups)) != manifest.rollups:
                gone = set(manifest.rollups.files()) - set(rollups.files())
                self._commit(manifest.with_rollups(rollups), [self.path_of(file) for file in gone])

    def replace_manifest(self, manifest: Manifest) -> None:
        """For files that are already in place, or in the bucket."""
        with self.lock:
            self._commit(manifest)

    def lacks_hot_copy(self, part: Part) -> bool:
        """Whether it is listed and on the disk, and has had no copy."""
        listed = self.manifest(part.location.hour // 24).parts_of(*part.location[:2])
        return any(each == part and each.hot_copy is None for each in listed) and not self.is_evicted(part)

    def attach_hot_copy(self, part: Part, copy: HotCopy) -> None:
        """Nothing changes on the disk."""
        with self.lock:
            if self.lacks_hot_copy(part):
                manifest = self.manifest(part.location.hour // 24)
                self._remember(manifest.changed([replace(part, hot_copy=copy)], [part]))

    def forget_if_empty(self, day: int) -> None:
        """Once the bucket has none of it either."""
        with self.lock:
            if day in self.days and self.manifest(day).is_empty:
                self._unsaved.setdefault(day, [])
                self._save(day)

    def save(self) -> None:
        """Write the manifests that were rebuilt, or that an error left unsaved."""
        with self.lock:
            for day in list(self._unsaved):
                self._save(day)

    def collect(self, *, final: bool = False) -> None:
        self.retirement.collect(self._is_saved, final=final)

    def _recover(self) -> None:
        leftovers = durable.list_names(self.layout.staging)
        for name in leftovers:
            if name.endswith(durable.DISPLACED_SUFFIX) and (day := day_named(name)) is not None:
                _, table, *hour, _ = name.split("_")
                live = self.layout.public_day(table, day)
                if hour:
                    live = self.layout.sealed(Table(table), day * 24 + int(hour[0]))
                if not live.exists():
                    durable.move(self.layout.staging / name, live)
        self.days = frozenset(self.layout.stored_days())
        for day in {day for name in leftovers if (day := day_named(name)) is not None}:
            self._load(day, interrupted=True)
            self._remove_stray_indexes(day)
            self._try_to_save(day)
        for name in leftovers:
            self.retirement.retire(self.layout.staging / name)
        self._try_to_collect()

    def _try_to_collect(self) -> None:
        with suppress(OSError):  # The next `collect` reports it.
            self.collect()

    def _load(self, day: int, *, interrupted: bool = False) -> None:
        """A query may be the first to need a day, so what differs is left for `save` and for repair."""
        manifest, needs_saving, unusable = reconcile(self.layout, day, self.damage, interrupted=interrupted)
        self.to_take_out.update(dict.fromkeys(unusable))
        if needs_saving:
            self._change(manifest)
        else:
            self._remember(manifest)

    def _is_saved(self, day: int) -> bool:
        return day not in self._unsaved

    def _remove_stray_indexes(self, day: int) -> None:
        listed = {file.name for file in self.manifest(day).series}
        for name in durable.list_names(self.layout.index(day)):
            if name.partition(".")[0] not in listed or name.endswith(".tmp"):
                durable.remove(self.layout.index(day) / name)

    def _staging_path(self, day: int, partition: str) -> Path:
        durable.make_folder(self.layout.staging)  # An operator short of space may have removed it.
        return self.layout.staging / f"{date_of(day)}_{partition}_{durable.unique_name()}"

    def _recent_paths(self, parts: Sequence[Part]) -> list[Path]:
        return [self.path_of(part) for part in parts if not part.location.is_sealed]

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
        self, staged: Path, live: Path, listed: Mapping[str, bool], manifest: Manifest, obsolete: list[Path]
    ) -> None:
        """Make `live` hold only the `listed` files, each of which is new, and in `staged`, or else is kept.

        One that is kept may be absent: it is in the bucket, or whoever reads it will report it.
        """
        present = set(durable.list_names(live))
        names = [name for name, is_new in listed.items() if is_new or name in present]
        leaving = tuple(present - set(names))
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
        self._change(manifest, [*folders, *obsolete])
        self._try_to_save(manifest.day)

    def _change(self, manifest: Manifest, waiting: Sequence[Path] = ()) -> None:
        day = manifest.day
        self._unsaved.setdefault(day, []).extend(waiting)
        self._remember(manifest)
        self._day_bytes.pop(day, None)
        self.days |= {day}
        self.change_counts[day] += 1
        self.files.note_change(day)

    def _try_to_save(self, day: int) -> None:
        try:
            if day in self._unsaved:
                self._save(day)
        except OSError as error:
            logger.warning("Could not save the manifest of %s, and will try again: %s", date_of(day), error)

    def _save(self, day: int) -> None:
        manifest, waiting = self._manifests[day], self._unsaved[day]
        for folder in filter(Path.is_dir, waiting):
            durable.sync(folder)
        # Without a manifest, the next start would take up again what the bucket still has.
        is_gone = manifest.is_empty and not self.layout.published(day).exists()
        try:
            if is_gone:
                spare_of(self.layout.manifest(day)).unlink(missing_ok=True)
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
