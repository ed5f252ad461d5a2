"""What a query node has in place of a store: the bucket, and the writers that share it."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, Gauge

from promlake.common.errors import BadInputError, RetryLaterError
from promlake.common.prefetch import awaited
from promlake.common.units import MIN_TIME_MS
from promlake.model.matchers import Selector
from promlake.storage.bucket.calls.messages import Message
from promlake.storage.bucket.calls.writer_client import Connections, WriterError
from promlake.storage.bucket.object_store import keys
from promlake.storage.bucket.object_store.bucket import Bucket, BucketError
from promlake.storage.bucket.object_store.object_cache import ObjectCache
from promlake.storage.bucket.settings import NAME, BucketSettings
from promlake.storage.bucket.writer import claim
from promlake.storage.catalog.tombstones import selector_entries
from promlake.storage.head.changes import Changes
from promlake.storage.read.caches import ReadCaches
from promlake.storage.settings import StoreSettings

from . import coverage, retired
from .merged_reader import MergedReader
from .published_files import PublishedCaches, PublishedFiles
from .writer_status import WriterPoller, WriterView

# A writer or bucket that failed last time gets this long to show that it is back.
_PATIENCE_SECONDS = 0.25
_ADMIN_SECONDS = 3600.0


class MergedStore:
    """Thread-safe. `directory` only holds a cache. With `only_writer`, it sees no other."""

    def __init__(
        self,
        settings: BucketSettings,
        directory: Path,
        registry: CollectorRegistry | None = None,
        only_writer: str | None = None,
    ) -> None:
        self.directory = Path(directory).absolute()
        self.changes = Changes()
        self._settings = settings
        self._only_writer = only_writer
        self._bucket = Bucket(settings, registry)
        self._connections = Connections(settings)
        self.objects = ObjectCache(self._bucket, self.directory / "cache", settings.object_cache_size)
        sizes = settings if isinstance(settings, StoreSettings) else StoreSettings()
        self.caches = ReadCaches(sizes.sample_cache_size)
        self.indexes = PublishedCaches(sizes.index_cache_size)
        self._lock = threading.Lock()
        self._deleting = threading.Lock()
        self._pollers: dict[str, WriterPoller] = {}
        self._listing: Future[None] | None = None
        self._listed_at = 0.0
        self._listing_fault: str | None = None
        self._counter = itertools.count()
        self._up = Gauge(
            "promlake_writer_up", "Whether a writer answered when last asked.", ["writer"], registry=registry
        )

    def __enter__(self) -> MergedStore:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.objects.close()
        self._connections.close()

    @property
    def change_count(self) -> int:
        """Never the same twice, since a writer may have taken a write at any moment."""
        return next(self._counter)

    def reader(self, checkpoint: Callable[[], None] = lambda: None) -> MergedReader:
        return MergedReader(self, checkpoint)

    def poll_writers(self, checkpoint: Callable[[], None] = lambda: None) -> list[WriterView]:
        """Every writer as it is now, in order of name."""
        self._find_writers(checkpoint)
        asked = [
            (poller, poller.start_asking(is_retired=name in self._settings.retired_writers))
            for name, poller in sorted(self._pollers.items())
        ]
        wait([asking for poller, asking in asked if poller.latest and poller.latest.fault], _PATIENCE_SECONDS)
        views = []
        for poller, asking in asked:
            status = poller.latest
            if status is None or not status.fault or asking.done():
                status = awaited(asking, checkpoint)
            self._up.labels(poller.name).set(not status.fault)
            manifests = status.document.manifests
            views.append(
                WriterView(
                    status, PublishedFiles(self.objects, self.indexes, poller.name, manifests, checkpoint)
                )
            )
        return views

    def warnings_for(
        self, views: Sequence[WriterView], start_ms: int, end_ms: int, *, accepts_partial: bool = False
    ) -> list[str]:
        """What an answer over this range may lack."""
        warnings = list(coverage.outage_warnings(views, start_ms, end_ms))
        if self._listing_fault:
            warnings.append(f"New writers may be missing, since they cannot be listed. {self._listing_fault}")
        if warnings and self._settings.unreachable_writers == "error" and not accepts_partial:
            raise WriterError(f"{warnings[0]} With unreachable_writers set to warn, the rest is served.")
        if not views:
            warnings.append(f"{self._bucket.url} has no writers yet. Check object_store.")
        return [*warnings, *coverage.gap_warnings(views, start_ms, end_ms)]

    def flush(self) -> None:
        self._tell_all("flush", {})

    def delete_series(self, selectors: Sequence[Selector], start_ms: int, end_ms: int) -> None:
        self._tell_all("delete", {"selectors": selector_entries(selectors), "span_ms": [start_ms, end_ms]})
        with self._deleting:
            for view in self.reader().writers_with(selectors, start_ms, end_ms):
                if view.is_retired:
                    folder = self.directory / "cache"
                    retired.delete_as(
                        view.status.document, self._settings, folder, selectors, (start_ms, end_ms)
                    )

    def clean_tombstones(self) -> None:
        self._tell_all("clean", {})

    def snapshot(self) -> str:
        raise BadInputError("A query node stores nothing: ask each writer for its snapshot.")

    def _tell_all(self, task: str, header: dict[str, Any]) -> None:
        views = self.poll_writers()
        for fault in filter(None, [self._listing_fault, *(view.status.fault for view in views)]):
            raise RetryLaterError(f"Nothing was done, since it needs every writer: {fault}")
        calls = [
            self._connections.pool.submit(view.client.call, task, Message(header), _ADMIN_SECONDS)
            for view in views
            if view.client is not None
        ]
        for call in calls:
            call.result()

    def _find_writers(self, checkpoint: Callable[[], None]) -> None:
        with self._lock:
            is_stale = time.monotonic() - self._listed_at >= claim.LISTING_SECONDS or self._listing_fault
            if self._listing is None or (self._listing.done() and is_stale):
                self._listed_at, self._listing = time.monotonic(), self._connections.pool.submit(self._list)
            listing = self._listing
        if self._listing_fault and self._pollers:
            wait([listing], _PATIENCE_SECONDS)
            return
        try:
            awaited(listing, checkpoint)
        except BucketError:
            if not self._pollers:
                raise

    def _list(self) -> None:
        try:
            if not self._pollers:
                claim.read_bucket_id(self._bucket)  # It refuses a newer format.
            names = [name for name in self._bucket.folders(keys.WRITERS) if NAME.fullmatch(name)]
            if self._pollers and not names:
                raise BucketError(f"{self._bucket.url} has become empty.")
        except (BucketError, FileNotFoundError) as error:
            self._listing_fault = str(error) if isinstance(error, BucketError) else f"There is no {error}."
            raise BucketError(self._listing_fault) from None
        pollers = {
            name: self._pollers.get(name) or WriterPoller(name, self._bucket, self._connections, self.changes)
            for name in names
            if self._only_writer in (None, name)
        }
        if pollers.keys() != self._pollers.keys():
            self.changes.note(MIN_TIME_MS)
        self._pollers, self._listing_fault = pollers, None
