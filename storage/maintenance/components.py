"""Opens a data directory for writing: recovers it, and connects the parts of a store to each other.

The caller has locked the directory. Nothing here starts a thread; `schedule.py` does that.

Locks are taken in this order: the compactor's, the index's `change_lock`, the writer's, the catalog's.
"""

import functools
import logging
import math
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from promlake.common.background import StoppingError
from promlake.model.matchers import Selector
from promlake.storage.catalog.catalog import Catalog
from promlake.storage.catalog.damage import Quarantine
from promlake.storage.catalog.file_source import FileSource
from promlake.storage.catalog.policy import Policy
from promlake.storage.catalog.state import State
from promlake.storage.index.index import SeriesIndex
from promlake.storage.layout import Layout
from promlake.storage.metrics import StorageMetrics
from promlake.storage.read.caches import ReadCaches
from promlake.storage.read.narrowing import Narrowings
from promlake.storage.read.scanner import Scanner
from promlake.storage.read.stored_reader import StoredReader, StoreView
from promlake.storage.settings import StoreSettings
from promlake.storage.wal.log import LogWriter, opened_log
from promlake.storage.write.flush import Flusher
from promlake.storage.write.recovery import replay_log, tidy_log
from promlake.storage.write.registrar import Registrar
from promlake.storage.write.space import Space
from promlake.storage.write.writer import Writer

from .compaction import Compactor
from .deletion import Deleter
from .hot_copying import copy_a_part
from .repair import repair_segment, take_out_damaged
from .retention import Retention
from .rollup_builder import RollupBuilder
from .snapshot import take_snapshot

logger = logging.getLogger(__name__)


class Components:
    """`id_floor` is a writer's slot in its bucket, and the first id that the bucket has not seen."""

    def __init__(
        self,
        layout: Layout,
        settings: StoreSettings,
        metrics: StorageMetrics,
        files: FileSource,
        id_floor: tuple[int, int] = (0, 0),
    ) -> None:
        self.settings = settings
        self.metrics = metrics
        self.stopping = threading.Event()
        self.caches = ReadCaches(settings.sample_cache_size)
        self.narrowings = Narrowings()
        quarantine = Quarantine(layout)
        state = self.state = State(layout, *id_floor)
        policy = self.policy = Policy(layout, state.clocks)
        quarantine.mend_state()  # Only now, since a damaged retention means more than an absent one.
        catalog = self.catalog = Catalog(layout, quarantine, files)
        index = self.index = SeriesIndex(catalog, settings.index_cache_size)
        registrar = Registrar(settings, index, state)
        log = LogWriter(layout.log, with_receipts=True)
        writer = self.writer = Writer(log, settings.head_samples, registrar, policy, state, metrics)
        with opened_log(layout.log) as log_files:
            flaws = replay_log(log_files, writer.generations[-1], registrar, state, quarantine)
        tidy_log(flaws, quarantine, metrics)
        flusher = self.flusher = Flusher(catalog, index, writer, state, metrics)
        compactor = self.compactor = Compactor(catalog, writer, state.clocks, metrics, self.stop_if_closing)
        rollups = self.rollups = RollupBuilder(catalog, metrics, self.stop_if_closing)
        for_removal = (catalog, index, writer, flusher, compactor, rollups, policy, metrics)
        self.deleter = Deleter(*for_removal, self.reader)
        self.retention = Retention(*for_removal, settings.retention_size or 0)
        self.space = Space(catalog, writer, policy, metrics, settings.retention_size or math.inf)
        quarantine.on_loss = writer.changes.note
        flusher.on_flushed = self.space.measure
        catalog.is_short_of_space = self.space.is_short
        catalog.hot_copies.room_bytes = self.space.spare_bytes
        self._register_gauges()

    def apply_policy(
        self,
        parse_selector: Callable[[str], Selector] | None,
        published_retention: Mapping[str, Any] | None = None,
    ) -> None:
        """Settle the retention, and catch up with a bucket's deletes. Call it before any read or write."""
        if self.policy.choose_retention(
            self.settings, parse_selector, published_retention, self._oldest_hour
        ):
            self.retention.announce()
            self.retention.announce_rollups()
        with suppress(OSError):  # A full disk must not stop a start, and `tidy` tries again.
            self.policy.save_retention()
        self.deleter.sweep()
        self.space.measure()

    def reader(self, checkpoint: Callable[[], None] = lambda: None) -> StoredReader:
        catalog, changes = self.catalog, self.writer.changes
        change_count = changes.count  # Taken first, so that the snapshot holds every change up to it.
        release = catalog.retirement.begin_reading()
        tombstones, metadata = self.policy.pending_tombstones, self.state.metadata
        view = StoreView(
            Scanner(catalog, self.caches, self.writer.views(), checkpoint),
            self.index.segments,
            tombstones,
            metadata,
            catalog.damage.warnings,
            release,
            one_id_a_day=not catalog.files.has_bucket,
            note_demand=self.rollups.demand.note,
            offer_narrowing=self.narrowings.add,
        )
        return StoredReader(view, changes, change_count)

    def repair(self) -> None:
        """Deal with the damage that reads have recorded."""
        take_out_damaged(self.catalog)
        for day, name, suffix in self.index.to_verify.copy():
            repair_segment(self.catalog, self.index, day, name, [suffix])
            self.index.to_verify.discard((day, name, suffix))

    def copy_a_part(self) -> bool:
        return copy_a_part(self.catalog, self.caches.parts_to_copy, self.stop_if_closing)

    def snapshot(self, name: str | None = None) -> str:
        self.flusher.flush_all()
        return take_snapshot(self.catalog, self.index, name)

    def tidy(self) -> None:
        """Remove the files that nobody reads any more, and save what is not yet saved."""
        self.catalog.damage.refresh()
        self.compactor.report()
        self.catalog.hot_copies.trim()
        try:
            self.catalog.collect()
        finally:
            self.catalog.save()
        self.policy.save_retention()

    def stop(self) -> None:
        """Refuse writes, and make long work raise StoppingError."""
        self.stopping.set()
        self.writer.close()

    def stop_if_closing(self) -> None:
        if self.stopping.is_set():
            raise StoppingError

    def close(self) -> None:
        self.stop()
        self.catalog.hot_copies.drop_all()
        with self.compactor.lock, self.index.change_lock:
            try:
                take_out_damaged(self.catalog)
                self.catalog.save()
                self.catalog.collect(final=True)
                self.rollups.demand.save()
                self.state.save(self.writer.registrar.series.next_id)
            except OSError as error:
                logger.warning("Could not tidy up, which the next start will do: %s", error)

    def _oldest_hour(self) -> int | None:
        unflushed = (hour for _, hour in self.writer.unflushed_hours())
        return min([*unflushed, *self.retention.oldest_hours()], default=None)

    def _register_gauges(self) -> None:
        metrics, writer, policy, damage = self.metrics, self.writer, self.policy, self.catalog.damage
        series = writer.registrar.series
        metrics.watch("active_series", "Series seen lately and not marked stale.", lambda: series.active)
        metrics.watch("memory_series", "Series in memory, active or not.", lambda: series.size)
        metrics.watch(
            "head_rows", "Rows not yet in Parquet.", lambda: sum(g.rows for g in writer.generations)
        )
        metrics.watch("log_bytes", "Size of the log.", lambda: writer.log_bytes)
        metrics.watch(
            "hot_copy_bytes",
            "Disk used by copies of the last hours.",
            lambda: self.catalog.hot_copies.size_bytes,
        )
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
        sizes.labels("samples").set_function(lambda: self.caches.budget.size_bytes)
        sizes.labels("index").set_function(lambda: self.index.size_bytes)
