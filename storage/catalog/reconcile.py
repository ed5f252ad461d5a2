"""Compares a day's manifest with its folders, which may differ after a crash, a loss or damage.

A file enters its folder whole and synced before the manifest names it, so any file found there is
adopted. At worst it repeats rows of another, which is harmless. This module changes no file.
"""

import logging
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import pyarrow.parquet as pq

from promlake.common import durable
from promlake.common.errors import DamagedFileError, DataDirectoryError, RetryLaterError
from promlake.common.units import DAY_MS, HOUR_MS, date_of
from promlake.model.tables import Table
from promlake.storage.layout import INDEX, PARQUET, ROLLUP_FOLDERS, Layout, PartLocation, day_named
from promlake.storage.parquet.columns import reporting_damage
from promlake.storage.parquet.parts import Part
from promlake.storage.spares import spare_of

from .damage import NO_GOOD_SPARE, NOTHING_LOST, DamageLog
from .manifest import Manifest, SeriesFile, path_of
from .rollup_listing import (
    STALE,
    ExpiryRule,
    RollupFile,
    RollupListing,
    RollupRun,
    hours_in,
    mask_of,
    read_run_entry,
)

logger = logging.getLogger(__name__)

_ATTEMPTS = 20


class Reconciled(NamedTuple):
    """`unusable` are damaged or foreign files in the day's folders, for maintenance to take out."""

    manifest: Manifest
    needs_saving: bool
    unusable: list[Path]


def reconcile(layout: Layout, day: int, damage: DamageLog, *, interrupted: bool) -> Reconciled:
    """The day as it is on disk. If a change to it was `interrupted`, a file that has gone was not lost."""
    path = layout.manifest(day)
    stored = _read_copy(path, day, damage)
    is_mirrored = stored is not None and _content(path) == _content(spare_of(path))
    spare = stored if is_mirrored else _read_copy(spare_of(path), day, damage)
    published = read_published(layout, day)
    known = stored or spare or published
    folders = _Folders(layout, published, damage, interrupted)
    found = replace(folders.with_parts_found(known), series=folders.series_found(known))
    found = found.with_rollups(folders.rollups_found(known))
    if stored is None and spare is None:
        found = found if interrupted or not published.is_empty else _with_expiries_guessed(found)
        if path.exists() or spare_of(path).exists():  # Nothing now says whether the folders have every file.
            damage.record(path, NO_GOOD_SPARE, (day * DAY_MS, (day + 1) * DAY_MS - 1))
        elif not found.is_empty and not interrupted:
            logger.warning("%s is missing, so the day's files are taken as they are", path)
    return Reconciled(found, not found == stored == spare, folders.unusable)


def _with_expiries_guessed(manifest: Manifest) -> Manifest:
    """Rollups of an hour without samples may be all that is left of it."""
    held = sum(run.hours for run in manifest.rollups.of(HOUR_MS))
    alone = held & ~mask_of(hour for _, hour in manifest.parts)
    return manifest.with_rollups(manifest.rollups.with_expiry(ExpiryRule(), alone)) if alone else manifest


def _read_copy(path: Path, day: int, damage: DamageLog) -> Manifest | None:
    try:
        return Manifest.read(path, day)
    except FileNotFoundError:
        return None
    except DamagedFileError:
        damage.record(path, "fails its checksum", NOTHING_LOST)
        return None


def read_published(layout: Layout, day: int) -> Manifest:
    """The day's files that are in a bucket, and so may be absent here."""
    try:
        return Manifest.read(layout.published(day), day)
    except FileNotFoundError:
        return Manifest(day)
    except DamagedFileError as error:
        raise DataDirectoryError(f"{error}. Remove it and restart: the bucket has the original.") from None


def read_if_sound(layout: Layout, day: int) -> Manifest | None:
    """None if anything is amiss, which a change that is under way can also make it seem."""
    damage = DamageLog(layout, with_notes=False)
    with suppress(FileNotFoundError):
        manifest, needs_saving, _ = reconcile(layout, day, damage, interrupted=False)
        if not needs_saving and not damage.findings:
            return manifest
    return None


def peek_manifest(layout: Layout, day: int, damage: DamageLog) -> Manifest:
    """The day as it is on disk, for a process beside which a server may be changing it."""
    for _ in range(_ATTEMPTS):
        before, is_changing = _content(layout.manifest(day)), is_being_changed(layout, day)
        interrupted = is_changing and not _has_displaced_folder(layout, day)
        attempt = DamageLog(layout, with_notes=False)
        with suppress(FileNotFoundError):
            manifest = reconcile(layout, day, attempt, interrupted=interrupted).manifest
            # A change shows in the staging folder from before its commit until the manifest is saved.
            has_begun = not is_changing and is_being_changed(layout, day)
            if not has_begun and _content(layout.manifest(day)) == before:
                for file, reason, start_ms, end_ms in attempt.findings.values():
                    damage.record(layout.root / file, reason, (start_ms, end_ms))
                if manifest.parts and not manifest.series and not is_changing:  # Series are stored first.
                    span_ms = (day * DAY_MS, (day + 1) * DAY_MS - 1)
                    damage.record(layout.series(day) / f"*{PARQUET}", "is missing", span_ms)
                return manifest
    raise RetryLaterError(f"The files of {date_of(day)} keep changing. Try again.")


def _content(path: Path) -> bytes | None:
    with suppress(FileNotFoundError):
        return path.read_bytes()
    return None


def _has_displaced_folder(layout: Layout, day: int) -> bool:
    """Between two renames, a folder is absent that has not been replaced. A crash can leave it so."""
    names = durable.list_names(layout.staging)
    return any(day_named(name) == day and name.endswith(durable.DISPLACED_SUFFIX) for name in names)


def is_being_changed(layout: Layout, day: int) -> bool:
    return any(day_named(name) == day for name in durable.list_names(layout.staging))


@dataclass
class _Folders:
    """One look at a day's folders, which records what is wrong in them."""

    layout: Layout
    published: Manifest
    damage: DamageLog
    interrupted: bool
    unusable: list[Path] = field(default_factory=list)

    def with_parts_found(self, manifest: Manifest) -> Manifest:
        layout, day = self.layout, manifest.day
        recent = durable.list_names(layout.recent(day))
        locations = {name: PartLocation.of_recent(day, name) for name in recent}
        for table in Table:
            folders = durable.list_names(layout.public_day(table, day))
            for hour in range(day * 24, day * 24 + 24) if folders else ():
                names = _parquet_names(layout.sealed(table, hour))
                locations.update({name: PartLocation.of_sealed(table, hour, name) for name in names})
        known = {part.name: part for part in manifest.all_parts()}
        uploaded = {part.name for part in self.published.all_parts()}
        gone = [part for name, part in known.items() if name not in locations and name not in uploaded]
        for part in () if self.interrupted else gone:
            path = layout.folder_of(part.location) / part.name
            self.damage.record(path, "is missing", (part.min_ts_ms, part.max_ts_ms))
        adopted = []
        for name, location in locations.items():
            if location is not None and name not in known:
                path = layout.folder_of(location) / name
                try:
                    adopted.append(Part.of_file(location, path))
                except DamagedFileError:
                    span_ms = (location.hour * HOUR_MS, (location.hour + 1) * HOUR_MS - 1)
                    self.damage.record(path, "is damaged or is not promlake's", span_ms)
                    self.unusable.append(path)
        # Sealed parts of a level never overlap, so one that a new part overlaps was among that part's inputs.
        # And whatever writes main parts also replaces the late ones.
        gone += [
            part
            for new in adopted
            for part in manifest.parts_of(new.location.table, new.location.hour)
            if part.name not in locations and part.location >= new.location
            if part.first_key <= new.last_key and new.first_key <= part.last_key
        ]
        return manifest.changed(adopted, gone) if adopted or gone else manifest

    def rollups_found(self, manifest: Manifest) -> RollupListing:
        """Nothing says that a run which is not listed has all its files, so it is adopted as stale."""
        rollups, uploaded = manifest.rollups, {file.name for file in self.published.rollups.files()}
        for width_ms in ROLLUP_FOLDERS:
            folder = self.layout.rollups(manifest.day, width_ms)
            present = set(_parquet_names(folder))
            listed = {file.name: file for file in rollups.files() if file.width_ms == width_ms}
            unlisted = [folder / name for name in sorted(present - listed.keys())]
            for run in self._runs_of(unlisted, manifest.day, width_ms):
                rivals = [old for old in rollups.of(width_ms, run.metric) if old.hours & run.hours]
                if any(file.name in present for old in rivals for file in old.files):
                    self._reject([path_of(self.layout, file) for file in run.files], "repeats another file")
                else:
                    rollups = rollups.changed([run], rivals)
            gone = [listed[name] for name in listed.keys() - present - uploaded]
            for file in gone:
                if not self.interrupted and (span_ms := rollups.span_lost_with(file)):
                    self.damage.record(folder / file.name, "is missing", span_ms)
            rollups = rollups.without_files(gone) if gone else rollups
        return rollups

    def _runs_of(self, paths: list[Path], day: int, width_ms: int) -> list[RollupRun]:
        runs: dict[tuple[str, str | None, int], list[RollupFile]] = {}
        for path in paths:
            try:
                file = RollupFile.at(path, day, width_ms)
                runs.setdefault(read_run_entry(path), []).append(file)
            except DamagedFileError:
                self._reject([path], "is damaged or is not promlake's")
        return [
            RollupRun(width_ms, metric, dict.fromkeys(hours_in(hours), STALE), tuple(by_key))
            for (_, metric, hours), files in runs.items()
            if (by_key := sorted(files, key=lambda file: file.first_key))
        ]

    def _reject(self, paths: list[Path], reason: str) -> None:
        for path in paths:
            self.damage.record(path, reason, NOTHING_LOST)
        self.unusable += paths

    def series_found(self, manifest: Manifest) -> tuple[SeriesFile, ...]:
        layout, day = self.layout, manifest.day
        names = {name.removesuffix(PARQUET) for name in _parquet_names(layout.series(day))}
        # One whose public file is lost stays listed: maintenance restores it from its index.
        # So does one in a bucket, unless a new file shows that all were here, and this one was replaced.
        is_unchanged = names <= {file.name for file in manifest.series}
        kept = names | {file.name for file in self.published.series if is_unchanged}
        files = [file for file in manifest.series if file.name in kept or not self.interrupted]
        for name in sorted(names - {file.name for file in files}):
            path = layout.segment_file(day, name, PARQUET)
            try:
                with reporting_damage(path):
                    files.append(SeriesFile(name, pq.read_metadata(path).num_rows, None))
            except DamagedFileError:
                restorable = layout.segment_file(day, name, INDEX).exists()
                span_ms = NOTHING_LOST if restorable else (day * DAY_MS, (day + 1) * DAY_MS - 1)
                self.damage.record(path, "is damaged or is not promlake's", span_ms)
                self.unusable.append(path)
                if restorable:
                    files.append(SeriesFile(name, 0, None))
        return tuple(files)


def _parquet_names(folder: Path) -> list[str]:
    return [name for name in durable.list_names(folder) if name.endswith(PARQUET)]
