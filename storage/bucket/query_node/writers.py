"""A query node's list of the writers in its bucket, and what it must warn of when one is down.

Any thread may call `Writers`. Its lock only decides who starts the next listing; the requests themselves
run on the pool of `WriterConnections`, so that a read can be stopped while it waits for them.
"""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait

from prometheus_client import CollectorRegistry, Gauge

from promlake.common.prefetch import awaited
from promlake.common.units import MIN_TIME_MS
from promlake.storage.bucket.calls.writer_client import WriterConnections, WriterError
from promlake.storage.bucket.object_store import keys
from promlake.storage.bucket.object_store.bucket import BucketError
from promlake.storage.bucket.object_store.object_cache import ObjectCache
from promlake.storage.bucket.settings import NAME, BucketSettings
from promlake.storage.bucket.writer import claim
from promlake.storage.head.changes import Changes

from . import coverage
from .published_files import PublishedCaches, PublishedFiles
from .writer_status import WriterPoller, WriterView

# A writer or bucket that failed last time gets this long to show that it is back.
_PATIENCE_SECONDS = 0.25


class Writers:
    """`changes` learns what they have stored each time that they are polled."""

    def __init__(
        self,
        settings: BucketSettings,
        objects: ObjectCache,
        indexes: PublishedCaches,
        registry: CollectorRegistry | None,
        only_writer: str | None,
    ) -> None:
        self.objects, self.changes = objects, Changes()
        self.listing_fault: str | None = None
        self._settings, self._indexes, self._only_writer = settings, indexes, only_writer
        self._bucket, self._connections = objects.bucket, WriterConnections(settings)
        self._lock = threading.Lock()
        self._pollers: dict[str, WriterPoller] = {}
        self._listing: Future[None] | None = None
        self._listed_at = 0.0
        self._up = Gauge(
            "promlake_writer_up", "Whether a writer answered when last asked.", ["writer"], registry=registry
        )

    def close(self) -> None:
        self._connections.close()

    def poll(self, checkpoint: Callable[[], None] = lambda: None) -> list[WriterView]:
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
            files = PublishedFiles(self.objects, self._indexes, poller.name, manifests, checkpoint)
            views.append(WriterView(*status, files))
        return views

    def warnings_for(
        self, views: Sequence[WriterView], start_ms: int, end_ms: int, *, accepts_partial: bool = False
    ) -> list[str]:
        """What an answer over this range may lack."""
        warnings = list(coverage.outage_warnings(views, start_ms, end_ms))
        if self.listing_fault:
            warnings.append(f"New writers may be missing, since they cannot be listed. {self.listing_fault}")
        if warnings and self._settings.unreachable_writers == "error" and not accepts_partial:
            raise WriterError(f"{warnings[0]} With unreachable_writers set to warn, the rest is served.")
        if not views:
            warnings.append(f"{self._bucket.url} has no writers yet. Check object_store.")
        return [*warnings, *coverage.gap_warnings(views, start_ms, end_ms)]

    def _find_writers(self, checkpoint: Callable[[], None]) -> None:
        with self._lock:
            is_stale = time.monotonic() - self._listed_at >= claim.LISTING_SECONDS or self.listing_fault
            if self._listing is None or (self._listing.done() and is_stale):
                self._listed_at, self._listing = time.monotonic(), self._connections.pool.submit(self._list)
            listing = self._listing
        if self.listing_fault and self._pollers:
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
            self.listing_fault = str(error) if isinstance(error, BucketError) else f"There is no {error}."
            raise BucketError(self.listing_fault) from None
        pollers = {
            name: self._pollers.get(name) or WriterPoller(name, self._bucket, self._connections, self.changes)
            for name in names
            if self._only_writer in (None, name)
        }
        if pollers.keys() != self._pollers.keys():
            self.changes.note(MIN_TIME_MS)
        self._pollers, self.listing_fault = pollers, None
