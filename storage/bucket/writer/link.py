"""A store's tie to its bucket: joining it at the start, and the work that then keeps the two alike."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from prometheus_client import CollectorRegistry

from promlake.common.background import Task, TaskThread
from promlake.common.errors import DamagedFileError, DataDirectoryError, PromlakeError
from promlake.common.units import DAY_MS, now_ms
from promlake.model.batch import WriteBatch
from promlake.model.matchers import Selector
from promlake.storage.bucket.object_store.bucket import Bucket, BucketError
from promlake.storage.bucket.object_store.documents import PublishedDay, WriterDocument
from promlake.storage.bucket.object_store.object_cache import ObjectCache
from promlake.storage.bucket.settings import BucketSettings
from promlake.storage.layout import Layout
from promlake.storage.maintenance.components import Components
from promlake.storage.metrics import StorageMetrics
from promlake.storage.settings import StoreSettings

from . import claim, losses, rejoin
from .eviction import Evictor
from .publisher import Publisher
from .rollup_audit import RollupAudit
from .tier import WRITE_WAITS_SECONDS, Tier, days_of

logger = logging.getLogger(__name__)


class BucketLink:
    """Making it claims the writer's name and catches up with the bucket. `open` then opens the directory."""

    def __init__(self, layout: Layout, settings: BucketSettings, registry: CollectorRegistry | None) -> None:
        if settings.object_store is None and (attachment := claim.read_attachment(layout)) is not None:
            raise DataDirectoryError(
                f"{layout.root} keeps its history in a bucket. "
                f"Start it with --object-store {attachment.url} --writer-id {attachment.writer_id}."
            )
        self._layout = layout
        # What the last run published, until it has been compared with this directory.
        self._found: WriterDocument | None = None
        # Half is for files that were uploaded, and half for ranges that were read back.
        self._budget_bytes = settings.object_cache_size // 2
        bucket = Bucket(settings, registry)
        self.tier = Tier(ObjectCache(bucket, layout.cache, self._budget_bytes), layout, settings.writer_id)
        with _needing_bucket():
            self.claim = claim.Claim(bucket, layout, settings)
            self._is_original = self.claim.attachment.joined_inode == layout.state.stat().st_ino
            self._join()

    def open(
        self,
        settings: StoreSettings,
        metrics: StorageMetrics,
        parse_selector: Callable[[str], Selector] | None = None,
    ) -> Components:
        found = self.claim.document
        store = self._store = Components(
            self._layout, settings, metrics, self.tier, (found.slot, found.next_id)
        )
        store.space.most_bytes = 2 * self._budget_bytes
        store.apply_policy(parse_selector, found.retention)  # Before the bucket is told of it.
        store.rollups.demand.adopt(found.rollup_demand)  # Or a new disk would drop what was built for it.
        store.policy.is_applied_in_bucket = lambda tombstone: tombstone in self.claim.document.tombstones
        self.publisher = Publisher(self.claim, self.tier, store)
        self.admission = self.publisher.admission
        self._note_losses()
        # Live writes need these, also if the bucket then goes away.
        newest_ms = min(self.claim.document.newest_ts_ms, now_ms())
        days = {time_ms // DAY_MS for time_ms in (newest_ms, store.state.clocks.data_now_ms(), now_ms())}
        with _needing_bucket():
            for day in (days | {day - 1 for day in days}) & set(self.claim.document.manifests):
                if self.claim.has_joined:
                    self.tier.restore_series(day)
        if self.claim.attachment.joined_inode != (inode := self._layout.state.stat().st_ino):
            self.claim.remember(joined_inode=inode)
        with suppress(BucketError):  # From now on there may be rows that the bucket lacks.
            self.publisher.heartbeat()
        self.evictor = Evictor(self.tier, store, self._budget_bytes)
        self.rollup_audit = RollupAudit(self.tier, store.catalog)
        metrics.watch(
            "upload_backlog_bytes",
            "Sealed files that the bucket does not have yet.",
            lambda: sum(p.size_bytes for p in self.publisher.waiting_files() if p.location.is_sealed),
        )
        metrics.watch(
            "writer_id_lost", "1 if another server has taken this name.", lambda: bool(self.claim.refusal)
        )
        return store

    def prepare_for_write(self, batches: Sequence[WriteBatch]) -> None:
        """Call it under no lock. A sender's write has done its waiting before it joined a group."""
        self.claim.require_held()
        for day in days_of(batches) & self._store.catalog.days:
            self.tier.restore_series(day, WRITE_WAITS_SECONDS)

    def run_due_work(self) -> None:
        self.publisher.publish()
        self.evictor.evict()

    def start_threads(self) -> list[TaskThread]:
        stopping, metrics = self._store.stopping, self._store.metrics.tasks
        uploading = [
            Task("upload", self._unless_refused(self.publisher.publish), 1),
            Task("evict", self.evictor.evict, 2),
            Task("purge_retired", self._unless_refused(self.publisher.purge_retired), 60),
            Task("audit_rollups", self._unless_refused(self.rollup_audit.step), 60),
        ]
        # It is never put off, since others take a silent writer for dead.
        every_seconds = claim.HEARTBEAT_SECONDS
        beating = [Task("heartbeat", self._unless_refused(self._beat), every_seconds, every_seconds)]
        return [
            TaskThread("promlake-upload", uploading, stopping, metrics),
            TaskThread("promlake-heartbeat", beating, stopping, metrics),
        ]

    def current_document(self) -> WriterDocument:
        """For query nodes, which tell from `written_ms` whether this writer is cut off from the bucket."""
        self.claim.require_held()
        return replace(self.publisher.current(), unlisted=(), written_ms=self.claim.confirmed_ms)

    def publish_everything(self) -> None:
        if not self.claim.has_joined:
            self._beat()
        self.publisher.publish(everything=True)

    def close(self) -> None:
        if not self.tier.objects.bucket.is_failing:
            with suppress(PromlakeError), self.publisher.lock:
                self.publisher.heartbeat(is_running=False)
        self.admission.close()
        self.tier.objects.close()

    def _join(self) -> None:
        attachment = self.claim.attachment
        known = {day: name for day, name in attachment.manifests.items() if self._has_copy(day)}
        try:
            found = self._found = self.claim.join()
        except BucketError as error:
            # Any other directory would answer from a part of its history, as if that were all.
            if not self._is_original or known != attachment.manifests:
                raise
            logger.warning("Starting without the bucket, which will be tried again: %s", error)
            return
        behind = rejoin.days_behind(known, found)
        rejoin.adopt_state(self._layout, self.tier, found, is_behind=bool(behind))
        if behind:
            self.claim.remember(joined_inode=None)
            rejoin.adopt_days(self._layout, self.tier, found, behind, self.claim.attachment.manifests)
            self.claim.remember(manifests=found.manifests, commits=found.commits)

    def _note_losses(self) -> None:
        if self._found is not None:
            own = self.publisher.current()
            losses.note_losses(self._store.catalog, self._found, own, is_original=self._is_original)
            self._found = None

    def _has_copy(self, day: int) -> bool:
        """Only the latest days are read, so that a start takes no longer with more history."""
        if day < max(self.claim.attachment.manifests) - 1:
            return self._layout.published(day).exists()
        with suppress(DamagedFileError):
            return not PublishedDay.read(self._layout, day).manifest.is_empty
        return False

    def _beat(self) -> None:
        if not self.claim.has_joined:
            try:
                found = self._found = self.claim.join(expected=self.claim.attachment.manifests)
            except DataDirectoryError as error:
                self.claim.give_up(str(error))
            else:
                logger.info("The bucket is back, with %d days of this writer", len(found.manifests))
                self._note_losses()
        self.publisher.heartbeat()

    def _unless_refused(self, work: Callable[[], object]) -> Callable[[], object]:
        return lambda: None if self.claim.refusal else work()


@contextmanager
def _needing_bucket() -> Iterator[None]:
    try:
        yield
    except BucketError as error:
        raise DataDirectoryError(
            f"{error} A new or restored data directory cannot start without its bucket: "
            "check object_store, its options and the credentials."
        ) from None


def attached_tier(layout: Layout, given: Mapping[str, Any]) -> Tier:
    """For a directory that is read beside its server. The credentials come from the environment."""
    attachment = claim.read_attachment(layout)
    assert attachment is not None
    settings = BucketSettings(
        **{"object_store_options": attachment.options, **given}, object_store=attachment.url
    )
    return Tier(ObjectCache(Bucket(settings), layout.cache, 0), layout, attachment.writer_id)
