"""Brings the bucket into line with a writer's sealed files.

An object that no manifest lists is named as `unlisted` in the writer's document, so that a crash cannot leave
it behind unnoticed. New objects are named there, uploaded and read back. The document then names a new
manifest, which commits them, and what they replaced stays `unlisted` until it has left the public folders.

`lock` lets one thread publish at a time: the upload thread, or an admin call. Heartbeats do not take it.
"""

import functools
import threading
import time
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from promlake.common import durable
from promlake.common.errors import DamagedFileError, PromlakeError
from promlake.common.units import MAX_TIME_MS, SECOND_MS, date_of, now_ms
from promlake.storage.bucket.object_store import keys
from promlake.storage.bucket.object_store.documents import (
    IN_FLIGHT_MS,
    INDEX_CHUNK_BYTES,
    REFRESH_MS,
    PublishedDay,
    PublishedIndex,
    WriterDocument,
)
from promlake.storage.bucket.object_store.gaps import Gap, with_absence
from promlake.storage.catalog.manifest import Manifest, SeriesFile
from promlake.storage.catalog.metadata import encode_metadata
from promlake.storage.catalog.rollup_listing import RollupFile
from promlake.storage.catalog.tombstones import Tombstone
from promlake.storage.index import series_files
from promlake.storage.layout import HOURS, INDEX, PARQUET
from promlake.storage.maintenance.components import Components
from promlake.storage.maintenance.repair import repair_segment
from promlake.storage.parquet.parts import Part

from .admission import Admission
from .claim import Claim
from .tier import Tier, chunk_checksums

RETIRED_SECONDS = 900.0


class Publisher:
    def __init__(self, claim: Claim, tier: Tier, store: Components) -> None:
        self._claim, self._tier, self._store = claim, tier, store
        self._bucket, self._catalog = tier.objects.bucket, store.catalog
        self._checkpoint = store.stop_if_closing
        self._published_metadata: object = None
        self._metadata_due_at = 0.0
        # Deletes whose rows are in no published file.
        self._applied = {tombstone for tombstone in claim.document.tombstones if tombstone.applied}
        self._published_tombstones: tuple[Tombstone, ...] | None = None
        self._retired_since: dict[str, float] = {}
        # Committed in the bucket, but not yet noted on the disk.
        self._unrecorded: PublishedDay | None = None
        self.lock = threading.RLock()
        newest_ts_ms = max(store.state.clocks.newest_ts_ms, claim.document.newest_ts_ms)
        self.admission = Admission(claim, tier, store.catalog, newest_ts_ms, self.heartbeat)
        for day in store.catalog.days:
            tier.note_change(day)

    def waiting_files(self) -> list[Part]:
        """The parts, sealed or recent, and the rollups that the bucket lacks."""
        manifests = map(self._catalog.manifest, self._tier.changed_days())
        return [part for manifest in manifests for part in manifest.all_files() if not self._tier.holds(part)]

    def current(self, document: WriterDocument | None = None) -> WriterDocument:
        """The writer's document as of now: its manifests hold every row outside its open hours.

        That is so because this looks in the order in which rows move.
        """
        views = self._store.writer.views()
        hours = {hour for view in views for head in view.heads.values() for hour in head.hours}
        hours.update(part.location.hour for part in self.waiting_files() if not isinstance(part, RollupFile))
        tombstones = tuple(replace(t, applied=t in self._applied) for t in self._store.policy.tombstones)
        document, admission = document or self._claim.document, self.admission
        losses = (finding for finding in self._catalog.damage.findings.values() if finding.loses_data)
        return replace(
            document,
            horizon_ms=now_ms() - IN_FLIGHT_MS,
            disk_id=self._claim.attachment.disk_id,
            first_write_ms=min(document.first_write_ms, admission.first_write_ms),
            gaps=tuple(Gap(each.file, each.reason, each.start_ms, each.end_ms) for each in losses),
            absences=with_absence(document.absences, admission.absence),
            next_id=self._store.writer.registrar.series.next_id,
            newest_ts_ms=self._store.state.clocks.newest_ts_ms,
            open_hours=tuple(sorted(hours | admission.expected_hours(hours))),
            tombstones=tombstones,
            retention=self._store.policy.retention.to_body(),
            rollup_demand=self._store.rollups.demand.to_body(),
        )

    def heartbeat(self, *, is_running: bool = True) -> None:
        stopped: dict[str, Any] = {} if is_running else {"is_running": False, "horizon_ms": MAX_TIME_MS}
        self._claim.update(lambda document: replace(self.current(document), **stopped))

    def publish(self, *, everything: bool = False) -> None:
        """New series wait for their hour to be sealed, unless `everything` is asked for."""
        with self.lock:
            tombstones, failure = self._store.policy.tombstones, None
            everything |= tombstones != self._published_tombstones
            for day, count in sorted(self._tier.changed_days().items()):
                try:
                    if self._publish_day(day, everything):
                        self._tier.settle(day, count)
                except (PromlakeError, OSError) as error:
                    if self._bucket.is_failing:
                        raise
                    failure = error  # One day's damage must not hold up the others.
            if failure is not None:
                raise failure
            if everything or time.monotonic() >= self._metadata_due_at:
                self._publish_metadata()
            self._applied = {tombstone for tombstone in tombstones if tombstone.applied}
            if everything or self._claim.document.unlisted:
                self.heartbeat()
                self._retire_unlisted()
            self._published_tombstones = tombstones

    def purge_retired(self, *, everything: bool = False) -> None:
        self._claim.require_held()
        now = time.monotonic()
        listed = self._bucket.keys(keys.retired_folder(self._tier.writer_id))
        self._retired_since = {key: self._retired_since.get(key, now) for key in listed}
        for key, since in self._retired_since.items():
            if everything or now - since >= RETIRED_SECONDS:
                self._checkpoint()
                self._bucket.delete(key)

    def _publish_metadata(self) -> None:
        """Seldom, since two exporters that describe one metric differently change it all the time."""
        metadata = self._store.state.metadata
        if metadata is not self._published_metadata and metadata != self._published_metadata:
            self.heartbeat()  # It fails if the name is no longer ours.
            self._bucket.put(keys.metadata_key(self._tier.writer_id), encode_metadata(metadata))
            self._metadata_due_at = time.monotonic() + REFRESH_MS / SECOND_MS if metadata else 0
        self._published_metadata = metadata

    def _publish_day(self, day: int, everything: bool) -> bool:
        """True if the bucket now lacks nothing of the day."""
        self._record()
        before = self._tier.published(day)
        with self._catalog.retirement.reading():
            local = self._catalog.manifest(day)
            if not everything and _has_same_rows(_sealed(local), before.manifest) and local != _sealed(local):
                return False
            with self._store.index.change_lock:
                local = self._catalog.manifest(day)
                manifest = _sealed(local)
                hours = {file.name: self._read_hours(day, file.name) for file in manifest.series}
            is_same = _has_same_rows(manifest, before.manifest)
            if not is_same or hours != {name: index.hours for name, index in before.indexes.items()}:
                name = f"{date_of(day)}-{durable.unique_name()}.json"
                self._commit(name, before, self._upload(name, manifest, hours, before))
        self._catalog.forget_if_empty(day)
        return local.parts == manifest.parts

    def _upload(
        self, manifest_name: str, manifest: Manifest, hours: dict[str, bytes], before: PublishedDay
    ) -> PublishedDay:
        """Series first, so that a glob never finds samples without theirs."""
        day, writer_id = manifest.day, self._tier.writer_id
        parts = [part for part in manifest.all_files() if not self._tier.holds(part)]
        new = [file.name for file in manifest.series if file.name not in before.indexes]
        self._announce(
            keys.manifest_key(writer_id, manifest_name),
            *map(keys.part_key, parts),
            *(keys.series_key(day, name) for name in new),
            *(keys.index_key(writer_id, day, name) for name in new),
        )
        uploaded = {file.name: (file, before.indexes[file.name]) for file in before.manifest.series}
        series = [uploaded.get(file.name) or self._upload_series(day, file) for file in manifest.series]
        for part in parts:
            self._checkpoint()
            upload = functools.partial(self._upload_file, keys.part_key(part), part.checksum)
            self._catalog.read_local_part(part, upload)
        indexes = {file.name: index._replace(hours=hours[file.name]) for file, index in series}
        return PublishedDay(replace(manifest, series=tuple(file for file, _ in series)), indexes)

    def _upload_file(self, key: str, expected_checksum: int | None, path: Path) -> tuple[int, int]:
        """Returns its size and checksum."""
        checksum = durable.file_checksum(path)
        if expected_checksum not in (None, checksum):
            raise DamagedFileError(f"{path} fails its checksum")
        self._bucket.upload(key, path, checksum, self._checkpoint)
        return path.stat().st_size, checksum

    def _upload_series(self, day: int, file: SeriesFile) -> tuple[SeriesFile, PublishedIndex]:
        def upload_index(path: Path) -> tuple[int, list[int]]:
            series_files.read_index(path, day)
            key, content = keys.index_key(self._tier.writer_id, day, file.name), path.read_bytes()
            self._bucket.upload(key, path, zlib.crc32(content), self._checkpoint)
            return len(content), chunk_checksums(content, INDEX_CHUNK_BYTES)

        self._checkpoint()
        layout, read_file = self._catalog.layout, self._catalog.read_file
        repair_segment(self._catalog, self._store.index, day, file.name)
        upload_public = functools.partial(self._upload_file, keys.series_key(day, file.name), file.checksum)
        series_bytes, checksum = read_file(layout.segment_file(day, file.name, PARQUET), upload_public)
        index_bytes, checksums = read_file(layout.segment_file(day, file.name, INDEX), upload_index)
        index = PublishedIndex(series_bytes, index_bytes, checksums, b"", INDEX_CHUNK_BYTES)
        return file._replace(checksum=checksum), index

    def _read_hours(self, day: int, name: str) -> bytes:
        path = self._catalog.layout.segment_file(day, name, HOURS)
        with suppress(FileNotFoundError, DamagedFileError):
            series_files.decode_hours(content := path.read_bytes(), path)
            return content
        segment = next((segment for segment in self._store.index.of_day(day) if segment.name == name), None)
        if segment is None:
            raise DamagedFileError(f"{path} is damaged, and so is its index")
        series_files.write_hours(path, segment.hours)
        return path.read_bytes()

    def _commit(self, manifest_name: str, before: PublishedDay, after: PublishedDay) -> None:
        day, writer_id = after.manifest.day, self._tier.writer_id
        manifests = dict(self._claim.document.manifests)
        replaced, listed = before.object_keys(writer_id), after.object_keys(writer_id)
        if day in manifests:
            replaced.add(keys.manifest_key(writer_id, manifests.pop(day)))
        if not after.manifest.is_empty:
            manifests[day], key = manifest_name, keys.manifest_key(writer_id, manifest_name)
            self._bucket.put(key, after.encode())
            listed.add(key)
        self._claim.update(
            lambda document: replace(
                self.current(document),
                manifests=manifests,
                commits=document.commits + 1,
                unlisted=_in_order_of_removal({*document.unlisted, *replaced} - listed),
            )
        )
        self._unrecorded = after
        self._record()

    def _record(self) -> None:
        """Nothing else is published before this works, or objects in use could be announced as unlisted."""
        if self._unrecorded is not None:
            self._tier.set_published(self._unrecorded)
            document = self._claim.document
            self._claim.remember(manifests=document.manifests, commits=document.commits)
            self._unrecorded = None

    def _announce(self, *new_keys: str) -> None:
        self._claim.update(
            lambda old: replace(old, unlisted=_in_order_of_removal({*old.unlisted, *new_keys}))
        )

    def _retire_unlisted(self) -> None:
        if unlisted := self._claim.document.unlisted:
            for key in unlisted:
                self._checkpoint()
                self._bucket.move(key, keys.retired_key(self._tier.writer_id, key), self._checkpoint)
            self._claim.update(lambda document: replace(document, unlisted=()))


def _sealed(manifest: Manifest) -> Manifest:
    sealed = manifest.changed(removed=[part for part in manifest.all_parts() if not part.location.is_sealed])
    return sealed if sealed.has_rows else Manifest(manifest.day)


def _has_same_rows(one: Manifest, other: Manifest) -> bool:
    return one.parts == other.parts and one.rollups == other.rollups


def _in_order_of_removal(object_keys: Iterable[str]) -> tuple[str, ...]:
    """That of their names, in which every table of rows comes before `series/`."""
    return tuple(sorted(object_keys))
