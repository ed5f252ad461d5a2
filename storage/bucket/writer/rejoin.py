"""Brings a data directory that is empty, or older than the bucket, up to what its writer has published.

The bucket's files are taken as they are. What only the disk has is kept too, and is merged in like late rows.
Each step can be repeated, so a crash only means starting over.
"""

import logging
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from promlake.common import durable
from promlake.common.errors import DamagedFileError
from promlake.common.units import date_of
from promlake.storage.bucket.object_store import keys
from promlake.storage.bucket.object_store.documents import PublishedDay, WriterDocument
from promlake.storage.catalog.catalog import Catalog
from promlake.storage.catalog.damage import Quarantine
from promlake.storage.catalog.manifest import Manifest
from promlake.storage.catalog.metadata import decode_metadata, read_metadata, write_metadata
from promlake.storage.catalog.tombstones import read_tombstones, write_tombstones
from promlake.storage.index import series_files
from promlake.storage.index.index import SeriesIndex
from promlake.storage.index.segment import Segment, merge_segments
from promlake.storage.layout import HOURS, INDEX, PARQUET, Layout
from promlake.storage.parquet.parts import Part
from promlake.storage.wal.records import Registration

from .renumbering import Renumbering, logged_series, renumber_rows
from .tier import Tier

logger = logging.getLogger(__name__)


def days_behind(known: Mapping[int, str], found: WriterDocument) -> list[int]:
    return sorted(day for day in {*known, *found.manifests} if known.get(day) != found.manifests.get(day))


def adopt_state(layout: Layout, tier: Tier, found: WriterDocument, *, is_behind: bool) -> None:
    """Deletes and metric metadata. Rows from before a delete may be coming back, from either side."""
    damage = Quarantine(layout)
    own = damage.read_state(layout.tombstones, read_tombstones) or ()
    has_files = bool(layout.stored_days() or durable.folder_bytes(layout.log))
    theirs = {tombstone.as_issued(): tombstone for tombstone in found.tombstones}
    ours = {tombstone.as_issued(): tombstone for tombstone in own}
    merged = []
    for issued in ours | theirs:
        here, there = ours.get(issued, issued), theirs.get(issued, issued)
        if there.applied:  # The bucket may have newer rows in its range, which must stay.
            merged.append(here if here.applied else replace(there, is_unswept=has_files))
        else:
            merged.append(issued if is_behind else here)
    if tuple(merged) != own:
        write_tombstones(layout.tombstones, merged)
    if is_behind:
        with suppress(FileNotFoundError, DamagedFileError):
            key = keys.metadata_key(tier.writer_id)
            published = decode_metadata(tier.objects.bucket.get(key), key)
            stored = damage.read_state(layout.metadata, read_metadata) or {}
            write_metadata(layout.metadata, published | stored)


def adopt_days(
    layout: Layout, tier: Tier, found: WriterDocument, days: list[int], known_days: Container[int]
) -> None:
    logger.info("Taking %d days from %s that this directory lacks", len(days), tier.objects.bucket.url)

    def fetch(day: int) -> PublishedDay:
        if day not in found.manifests:
            return PublishedDay(Manifest(day))
        key = keys.manifest_key(tier.writer_id, found.manifests[day])
        with tier.objects.opened(tier.writer_id, key):
            return PublishedDay.decode(tier.objects.get(tier.writer_id, key), key, day)

    damage = Quarantine(layout)
    for day in days:
        try:
            PublishedDay.read(layout, day)
        except DamagedFileError:
            layout.published(day).unlink()
        if not layout.published(day).exists() and day in known_days:  # Only its copy was lost.
            tier.set_published(fetch(day))
    catalog = Catalog(layout, damage, tier)
    logged = logged_series(layout.log)
    for published in tier.objects.pool.map(fetch, days):
        # After a crash, this folder tells recovery that the files which have gone were not lost.
        with catalog.staging(published.manifest.day) as staged:
            durable.sync(staged.parent)
            _adopt_files(catalog, tier, published)
        drop_repeated_series(catalog, SeriesIndex(catalog, 0), published, logged)
    catalog.save()
    catalog.collect(final=True)


def _adopt_files(catalog: Catalog, tier: Tier, published: PublishedDay) -> None:
    layout, day = catalog.layout, published.manifest.day
    own, wanted = catalog.manifest(day), {part.name for part in published.manifest.all_files()}
    recent = []
    for part in own.all_parts():
        if not part.location.is_sealed:
            recent.append(part)
        elif part.name not in wanted:
            path = layout.folder_of(part.location) / part.name
            if not tier.holds(part):
                recent.append(_unsealed(layout, part))
            path.unlink(missing_ok=True)
    for rollups in own.rollups.files():  # No samples expire before the bucket has their rollups.
        if rollups.name not in wanted:
            catalog.path_of(rollups).unlink(missing_ok=True)
    series = []
    for file in own.series:
        if file.name in published.indexes:
            continue
        paths = [layout.segment_file(day, file.name, suffix) for suffix in (PARQUET, INDEX)]
        if any(path.exists() for path in paths):
            series.append(file)
        else:
            layout.segment_file(day, file.name, HOURS).unlink(missing_ok=True)
    for name, index in published.indexes.items():
        path = layout.segment_file(day, name, HOURS)
        durable.write_file(path, [_merged_hours(index.hours, path)])
    tier.set_published(published)
    tier.recheck_series(day)
    catalog.replace_manifest(
        replace(published.manifest.changed(recent), series=(*published.manifest.series, *series))
    )


def _merged_hours(published: bytes, path: Path) -> bytes:
    hours = series_files.decode_hours(published, path)
    with suppress(FileNotFoundError, DamagedFileError):
        if (own := series_files.read_hours(path) & ~hours).any():
            return series_files.encode_hours(hours | own)
    return published


def _unsealed(layout: Layout, part: Part) -> Part:
    location = part.location._replace(sequence=1)
    unsealed = replace(part, location=location, name=location.new_name())
    folder = layout.folder_of(location)
    durable.make_folder(folder)
    durable.link_or_copy(layout.folder_of(part.location) / part.name, folder / unsealed.name)
    durable.sync(folder)
    return unsealed


def drop_repeated_series(
    catalog: Catalog, index: SeriesIndex, published: PublishedDay, logged: Sequence[Registration]
) -> None:
    """The bucket may have the disk's series in other files or under other ids. Each is listed only once."""
    day = published.manifest.day
    logged = [record for record in logged if record.day == day]
    if not logged and all(file.name in published.indexes for file in catalog.manifest(day).series):
        return
    segments = list(index.of_day(day))
    theirs = [segment for segment in segments if segment.name in published.indexes]
    ours = [segment for segment in segments if segment.name not in published.indexes]
    if not ours and not logged:  # They were damaged.
        return
    renumbering = Renumbering.between(day, [*ours, *logged], theirs)
    if len(renumbering.old):
        logger.info("Giving %d series of %s their ids in the bucket", len(renumbering.old), date_of(day))
        renumber_rows(catalog, renumbering)
    for own in ours:
        is_new = np.ones(len(own), np.bool_)
        for other in theirs:
            is_new &= ~_give_hours(index, own, renumbering.of(own.ids), other)
        if not is_new.all():
            rest = [merge_segments([(own, np.flatnonzero(is_new))])] if is_new.any() else []
            index.publish(day, rest, [own])


def _give_hours(
    index: SeriesIndex, own: Segment, ids: NDArray[np.int64], other: Segment
) -> NDArray[np.bool_]:
    """Returns which of its own series, by these `ids`, the other has."""
    is_shared, by_id = np.isin(ids, other.ids), np.argsort(other.ids)
    hours = other.hours.copy()
    np.bitwise_or.at(hours, by_id[other.ids.searchsorted(ids[is_shared], sorter=by_id)], own.hours[is_shared])
    index.save_hours(other, hours)
    return is_shared
