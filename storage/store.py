"""The store: one data directory, open for writing and reading."""

from __future__ import annotations

import functools
import logging
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prometheus_client import CollectorRegistry

from promlake.common.background import StoppingError, Task, Worker
from promlake.common.cache import Cache
from promlake.common.errors import BadInputError, DataDirectoryError, RetryLaterError
from promlake.model.batch import WriteBatch, WriteResult
from promlake.model.matchers import Selector

from .bucket.settings import BucketSettings
from .catalog.catalog import Catalog
from .catalog.damage import DamageLog
from .catalog.policy import Policy
from .catalog.state import State
from .index.index import SeriesIndex
from .layout import Layout
from .maintenance.compaction import Compactor
from .maintenance.deletion import Deleter
from .maintenance.removal import Remover
from .maintenance.retention import Retention
from .maintenance.scrub import Scrubber
from .maintenance.snapshot import take_snapshot
from .metrics import StorageMetrics
from .read.scanner import Scanner
from .read.stored_reader import StoredReader, StoreView
from .settings import StoreSettings
from .wal.log import opened_log
from .write.flush import Flusher
from .write.recovery import replay_log
from .write.registrar import LimitUse, Registrar
from .write.space import Space
from .write.writer import Writer

if TYPE_CHECKING:
    from .bucket.writer.link import BucketLink
    from .bucket.writer.tier import Tier

logger = logging.getLogger(__name__)

_MOST_HEAD_AGE_SECONDS = 300.0
# Writes go first when the cores are short. Any lower, and it could be left waiting with the GIL in hand.
_COMPACTION_NICENESS = 12


class Store:
    """Opening it locks the directory and recovers from any crash. All methods are thread-safe.

    A `read_only` store takes no lock and writes nothing, so it can open beside a server. It sees what was
    acknowledged before it opened, and raises RetryLaterError if that server takes a file away.
    Without `background`, nothing is flushed, merged or expired unless asked for.
    """

    def __init__(
        self,
        directory: Path,
        settings: StoreSettings | None = None,
        registry: CollectorRegistry | None = None,
        *,
        parse_selector: Callable[[str], Selector] | None = None,
        lake: BucketSettings | None = None,
        read_only: bool = False,
        background: bool = True,
    ) -> None:
        self.directory = Path(directory).absolute()
        self._settings = settings or StoreSettings()
        self._read_only = read_only
        self._stopping = threading.Event()
        self._workers: list[Worker] = []
        self.bucket_link: BucketLink | None = None
        self.tier: Tier | None = None
        layout = Layout(self.directory)
        if read_only:
            layout.require_readable()
        self._lock_descriptor = None if read_only else layout.claim()
        try:
            self._join_bucket(layout, lake, registry)
            self._open(layout, StorageMetrics(registry), lake, parse_selector)
        except BaseException as error:
            self._unlock()
            if isinstance(error, OSError):
                raise DataDirectoryError(f"Cannot open the data in {self.directory}: {error}") from error
            raise
        self._report()
        if background and not read_only:
            self._start_workers()

    def __enter__(self) -> Store:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def active_series(self) -> int:
        return self._writer.registrar.series.active

    @property
    def change_count(self) -> int:
        """Rises before any write or delete is acknowledged."""
        return self._writer.changes.count

    def oldest_accepted_ms(self) -> int:
        """For a series without a retention override."""
        return self._policy.cutoffs_ms()[-1]

    def retention_settings(self) -> dict[str, Any]:
        """Those in force, which the directory may have remembered."""
        return self._policy.retention.as_settings()

    def append(self, batches: Sequence[WriteBatch]) -> list[WriteResult]:
        """On return, what was not refused is durable and visible. The batches share one fsync."""
        with self._changing("The write"):
            self._space.require_room(batches)
            if self.bucket_link is not None:
                self.bucket_link.claim.require_held()
                self.bucket_link.tier.prepare_for_write(batches, self._catalog.days)
            return self._writer.append(batches)

    def reader(self, checkpoint: Callable[[], None] = lambda: None) -> StoredReader:
        catalog, changes = self._catalog, self._writer.changes
        change_count = changes.count  # Taken first, so that the snapshot holds every change up to it.
        release = functools.partial(catalog.retirement.leave, catalog.retirement.enter())
        tombstones, metadata = self._policy.pending_tombstones, self._state.metadata
        scanner = Scanner(catalog, self._cache, self._writer.views(), checkpoint)
        view = StoreView(
            scanner,
            self._index.segments,
            tombstones,
            metadata,
            catalog.damage.warnings,
            release,
            self.tier is None,
        )
        return StoredReader(view, changes, change_count)

    def reconfigure(self, settings: StoreSettings) -> None:
        """Take on new limits on active series. The other settings need a restart."""
        with self._writer.lock:
            self._writer.registrar.configure(settings)

    def limit_uses(self, count: int) -> list[LimitUse]:
        return self._writer.limit_uses(count)

    def flush_head(self) -> None:
        """Move what the log holds into recent files."""
        with self._changing("The flush"):
            self._flusher.flush_all()

    def flush(self) -> None:
        """Publish all that was acknowledged before this call in the public folders, and in the bucket."""
        with self._changing("The flush"):
            self._flusher.flush_all()
            self._deleter.apply()
            self._compactor.seal_all()
            self._upload()

    def maintain(self) -> None:
        """Do now the merges, seals, deletes and expiry that are due."""
        with self._changing("Maintenance"):
            self._deleter.apply()
            while self._compactor.step():
                pass
            while self._retention.enforce():
                pass
            self._writer.expire_series()
            self._tidy()
            self._space.measure()
            self._space.forecast()
            if self.bucket_link is not None:
                self.bucket_link.publisher.publish()
                self.bucket_link.evictor.evict()

    def delete_series(self, selectors: Sequence[Selector], start_ms: int, end_ms: int) -> None:
        """On return the delete is durable, and readers no longer see the rows."""
        if not selectors:
            raise BadInputError("A delete needs at least one selector.")
        with self._changing("The delete"):
            self._deleter.delete(selectors, start_ms, end_ms)
            self._upload()

    def clean_tombstones(self) -> None:
        """Remove deleted rows from the files now, rather than soon."""
        with self._changing("Cleaning"):
            self._deleter.apply()
            self._upload()

    def snapshot(self) -> str:
        """Make a data directory of its own under `snapshots/`, and return its name."""
        with self._changing("The snapshot"):
            self._flusher.flush_all()
            return take_snapshot(self._catalog, self._index)

    def close(self) -> None:
        """The log holds all that was acknowledged, so this waits for no more than a flush under way."""
        if self._stopping.is_set():
            return
        self._stopping.set()
        self._writer.close()
        for worker in self._workers:
            worker.join()
        if self.bucket_link is not None:
            self.bucket_link.close()
        if not self._read_only:
            with self._compactor.lock, self._index.change_lock:
                try:
                    self._catalog.save()
                    self._catalog.collect(final=True)
                    self._state.save(self._writer.registrar.series.next_id)
                except OSError as error:
                    logger.warning("Could not tidy up, which the next start will do: %s", error)
        self._unlock()

    def _join_bucket(
        self, layout: Layout, lake: BucketSettings | None, registry: CollectorRegistry | None
    ) -> None:
        if lake is not None and lake.object_store is not None and not self._read_only:
            from .bucket.writer.link import BucketLink

            self.bucket_link = BucketLink(layout, lake, registry)
            self.tier = self.bucket_link.tier
        elif layout.attachment.exists():
            from .bucket.writer.link import read_only_tier

            self.tier = read_only_tier(layout, is_read_only=self._read_only)

    def _upload(self) -> None:
        if self.bucket_link is not None:
            self.bucket_link.publish_everything()

    def _open(
        self,
        layout: Layout,
        metrics: StorageMetrics,
        lake: BucketSettings | None,
        parse_selector: Callable[[str], Selector] | None,
    ) -> None:
        settings, self._metrics = self._settings, metrics
        damage = DamageLog(layout, read_only=self._read_only)
        state = self._state = State(layout, *(self.bucket_link.id_floor if self.bucket_link else ()))
        policy = self._policy = Policy(layout, state.clocks)
        damage.mend_state()
        self._cache: Cache[Any] = Cache(settings.sample_cache_size)
        with opened_log(layout.log) as log_files:
            catalog = self._catalog = Catalog(layout, damage, read_only=self._read_only, tier=self.tier)
            index = self._index = SeriesIndex(catalog, settings.index_cache_size)
            writer = self._writer = Writer(
                layout, settings, Registrar(settings, index, state), policy, state, metrics
            )
            replay_log(log_files, writer, damage, metrics, read_only=self._read_only)
        damage.on_loss = writer.changes.note
        flusher = self._flusher = Flusher(catalog, index, writer, state, metrics)
        compactor = self._compactor = Compactor(catalog, writer, state.clocks, metrics, self._stop_if_closing)
        remover = Remover(catalog, index, writer, compactor, policy, metrics)
        self._deleter = Deleter(catalog, index, writer, flusher, compactor, remover, policy, self.reader)
        self._retention = Retention(
            catalog, index, flusher, compactor, remover, policy, metrics, settings.retention_size
        )
        most_bytes = (
            lake.object_cache_size if lake and self.bucket_link else settings.retention_size or math.inf
        )
        self._space = Space(catalog, writer, policy, metrics, most_bytes)
        flusher.on_flushed = self._space.measure
        if not self._read_only:  # Before the bucket is told of the retention and the deletes.
            self._take_charge(parse_selector)
        if self.bucket_link is not None:
            claim = self.bucket_link.claim
            policy.is_applied_in_bucket = lambda tombstone: tombstone in claim.document.tombstones
            self.bucket_link.connect(catalog, index, writer, policy, state, metrics, self._stop_if_closing)

    def _take_charge(self, parse_selector: Callable[[str], Selector] | None) -> None:
        published = self.bucket_link.claim.document.retention if self.bucket_link else None
        if self._policy.choose_retention(self._settings, parse_selector, published, self._oldest_hour):
            self._retention.announce()
        with suppress(OSError):  # A full disk must not stop a start, and `_tidy` tries again.
            self._policy.save_retention()
        self._deleter.sweep()
        self._space.measure()

    def _oldest_hour(self) -> int | None:
        return min([*self._flusher.unflushed_hours(), *self._retention.oldest_hours()], default=None)

    def _start_workers(self) -> None:
        expire_every_seconds = min(self._settings.active_series_window.total_seconds() / 4, 60.0)
        # Flushes have a thread of their own, since writes wait for them and a seal can take minutes.
        flushing = [
            Task("flush", self._flush_if_due, 0),
            Task("expire_series", self._writer.expire_series, expire_every_seconds),
            Task("tidy", self._tidy, 1),
            Task("measure_disk", self._space.measure, 2),
        ]
        compacting = [
            Task("compact", self._compactor.step, 1),
            Task("delete", self._deleter.step, 2),
            Task("retention", self._retention.enforce, 5),
            Task("forecast", self._space.forecast, 30),
        ]
        if self.tier is None:  # With a bucket, each file is verified as it is uploaded.
            compacting.append(Task("scrub", Scrubber(self._catalog).step, 0))
        self._workers = [
            Worker("promlake-flush", flushing, self._writer.flush_wanted, self._stopping, self._metrics),
            Worker(
                "promlake-compact",
                compacting,
                threading.Event(),
                self._stopping,
                self._metrics,
                _COMPACTION_NICENESS,
            ),
            *(self.bucket_link.start(self._stopping, self._metrics) if self.bucket_link else ()),
        ]

    def _flush_if_due(self) -> bool:
        oldest, *others = self._writer.generations
        is_due = others or oldest.fullness >= 1 or oldest.age_seconds >= _MOST_HEAD_AGE_SECONDS
        return bool(is_due or self._space.wants_flush) and self._flusher.flush_next()

    def _tidy(self) -> None:
        self._catalog.damage.refresh()
        self._compactor.report()
        try:
            self._catalog.collect()
        finally:
            self._catalog.save()
        self._policy.save_retention()

    def _report(self) -> None:
        metrics, writer, policy, damage = self._metrics, self._writer, self._policy, self._catalog.damage
        series = writer.registrar.series
        metrics.watch("active_series", "Series seen lately and not marked stale.", lambda: series.active)
        metrics.watch("memory_series", "Series in memory, active or not.", lambda: series.size)
        metrics.watch(
            "head_rows", "Rows not yet in Parquet.", lambda: sum(g.rows for g in writer.generations)
        )
        metrics.watch("log_bytes", "Size of the log.", lambda: sum(g.log_bytes for g in writer.generations))
        metrics.watch("storage_damaged_files", "Files noted in the quarantine.", lambda: len(damage.findings))
        metrics.watch(
            "pending_tombstones", "Deletes not yet in the files.", lambda: len(policy.pending_tombstones)
        )
        ratios = metrics.gauge(
            "active_series_limit_ratio", "How near each limit is; 1 refuses new series.", "limit"
        )
        for limit in writer.registrar.limits:
            ratios.labels(limit).set_function(functools.partial(writer.registrar.share_used, limit))
        sizes = metrics.gauge("cache_bytes", "Memory that each cache holds.", "cache")
        sizes.labels("samples").set_function(lambda: self._cache.size_bytes)
        sizes.labels("index").set_function(lambda: self._index.cache.size_bytes)

    @contextmanager
    def _changing(self, what: str) -> Iterator[None]:
        if self._read_only:
            raise DataDirectoryError(f"{what} needs a writable store, and this one was opened read-only.")
        try:
            self._stop_if_closing()
            yield
        except StoppingError:
            raise RetryLaterError("The server is shutting down.") from None
        except OSError as error:
            raise RetryLaterError(
                f"{what} did not finish: {error}. Check the disk, then try again."
            ) from error

    def _stop_if_closing(self) -> None:
        if self._stopping.is_set():
            raise StoppingError

    def _unlock(self) -> None:
        if self._lock_descriptor is not None:
            os.close(self._lock_descriptor)
            self._lock_descriptor = None
