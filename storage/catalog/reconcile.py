"""Brings a day's manifest into line with its folders, after a crash, a loss or damage.

A file enters its folder whole and synced before the manifest names it, so any file found there is
adopted. At worst it repeats rows of another, which is harmless.
"""

import logging
from contextlib import suppress
from dataclasses import replace

import pyarrow.parquet as pq

from promlake.common import durable
from promlake.common.errors import DamagedFileError, DataDirectoryError, RetryLaterError
from promlake.common.units import DAY_MS, HOUR_MS, date_of
from promlake.model.tables import Table
from promlake.storage.index.series_files import INDEX
from promlake.storage.layout import PARQUET, Layout, PartLocation, day_named
from promlake.storage.parquet.columns import reporting_damage
from promlake.storage.parquet.parts import Part

from .damage import NOTHING_LOST, DamageLog
from .manifest import Manifest, SeriesFile

logger = logging.getLogger(__name__)

_ATTEMPTS = 20


def load_manifest(layout: Layout, day: int, damage: DamageLog, *, interrupted: bool) -> tuple[Manifest, bool]:
    """The day as it is on disk, and whether that differs from the stored manifest.

    If a change to the day was `interrupted`, a file that has gone was replaced, not lost.
    """
    path = layout.manifest(day)
    try:
        stored = Manifest.read(path, day)
    except FileNotFoundError:
        stored = None
    except DamagedFileError:
        damage.set_aside(path, "fails its checksum", NOTHING_LOST)
        stored = None
    published = read_published(layout, day)
    known = stored or published
    found = _with_parts_on_disk(layout, known, published, damage, interrupted)
    found = replace(found, series=_series_on_disk(layout, known, published, damage, interrupted))
    if stored is None and not found.is_empty and not interrupted:
        logger.warning("%s was missing, and was rebuilt from the files", path)
    return found, found != stored


def read_published(layout: Layout, day: int) -> Manifest:
    """The day's files that are in a bucket, and so may be absent here."""
    try:
        return Manifest.read(layout.published(day), day)
    except FileNotFoundError:
        return Manifest(day)
    except DamagedFileError as error:
        raise DataDirectoryError(f"{error}. Remove it and restart: the bucket has the original.") from None


def peek_manifest(layout: Layout, day: int, damage: DamageLog) -> Manifest:
    """The day as it is on disk, for a process beside which a server may be changing it."""

    def stored() -> bytes | None:
        with suppress(FileNotFoundError):
            return layout.manifest(day).read_bytes()
        return None

    for _ in range(_ATTEMPTS):
        before, interrupted = stored(), is_being_changed(layout, day)
        attempt = DamageLog(layout, read_only=True)
        attempt.findings = {}
        with suppress(FileNotFoundError):
            manifest, _ = load_manifest(layout, day, attempt, interrupted=interrupted)
            # A change shows in the staging folder from before its commit until the manifest is saved.
            if (interrupted or not is_being_changed(layout, day)) and stored() == before:
                for file, reason, start_ms, end_ms in attempt.findings.values():
                    damage.record(layout.root / file, reason, (start_ms, end_ms))
                return manifest
    raise RetryLaterError(f"The files of {date_of(day)} keep changing. Try again.")


def is_being_changed(layout: Layout, day: int) -> bool:
    return any(day_named(name) == day for name in durable.list_names(layout.staging))


def _with_parts_on_disk(
    layout: Layout, manifest: Manifest, published: Manifest, damage: DamageLog, interrupted: bool
) -> Manifest:
    day = manifest.day
    locations = {name: PartLocation.of_recent(day, name) for name in durable.list_names(layout.recent(day))}
    for table in Table:
        folders = durable.list_names(layout.public_day(table, day))
        for hour in range(day * 24, day * 24 + 24) if folders else ():
            names = durable.list_names(layout.sealed(table, hour))
            locations.update((name, PartLocation(table, hour)) for name in names if name.endswith(PARQUET))
    known = {part.name: part for part in manifest.all_parts()}
    uploaded = {part.name for part in published.all_parts()}
    gone = [part for name, part in known.items() if name not in locations and name not in uploaded]
    for part in () if interrupted else gone:
        damage.record(
            layout.folder_of(part.location) / part.name, "is missing", (part.min_ts_ms, part.max_ts_ms)
        )
    adopted = []
    for name, location in locations.items():
        if location is not None and name not in known:
            path = layout.folder_of(location) / name
            try:
                adopted.append(Part.of_file(location, path))
            except DamagedFileError:
                span_ms = (location.hour * HOUR_MS, (location.hour + 1) * HOUR_MS - 1)
                damage.set_aside(path, "is damaged or is not promlake's", span_ms)
    # Sealed parts never overlap, so one that a new part overlaps was among that part's inputs.
    gone += [
        part
        for new in adopted
        for part in manifest.parts_of(new.location.table, new.location.hour)
        if part.name not in locations and part.location == new.location
        if part.first_key <= new.last_key and new.first_key <= part.last_key
    ]
    return manifest.changed(adopted, gone) if adopted or gone else manifest


def _series_on_disk(
    layout: Layout, manifest: Manifest, published: Manifest, damage: DamageLog, interrupted: bool
) -> tuple[SeriesFile, ...]:
    day = manifest.day
    names = {
        name.removesuffix(PARQUET)
        for name in durable.list_names(layout.series(day))
        if name.endswith(PARQUET)
    }
    # One whose public file is lost stays listed: the index restores it when it is loaded.
    # So does one in a bucket, unless a new file shows that all were here, and that this one was replaced.
    is_unchanged = names <= {file.name for file in manifest.series}
    kept = names | {file.name for file in published.series if is_unchanged}
    files = [file for file in manifest.series if file.name in kept or not interrupted]
    for name in sorted(names - {file.name for file in files}):
        path = layout.series(day) / (name + PARQUET)
        try:
            with reporting_damage(path):
                files.append(SeriesFile(name, pq.read_metadata(path).num_rows, None))
        except DamagedFileError:
            restorable = (layout.index(day) / (name + INDEX)).exists()
            span_ms = NOTHING_LOST if restorable else (day * DAY_MS, (day + 1) * DAY_MS - 1)
            damage.set_aside(path, "is damaged or is not promlake's", span_ms)
            if restorable:
                files.append(SeriesFile(name, 0, None))
    return tuple(files)
