"""What a query node has in place of a store: the bucket, and the writers that share it."""

import itertools
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

from prometheus_client import CollectorRegistry

from promlake.common.errors import BadInputError, RetryLaterError
from promlake.common.prefetch import awaited
from promlake.model.matchers import Selector
from promlake.storage.bucket.calls.messages import Message
from promlake.storage.bucket.object_store.bucket import Bucket
from promlake.storage.bucket.object_store.object_cache import ObjectCache
from promlake.storage.bucket.settings import BucketSettings
from promlake.storage.catalog.tombstones import selector_entries
from promlake.storage.read.caches import ReadCaches
from promlake.storage.settings import StoreSettings

from . import retired
from .merged_reader import MergedReader
from .published_files import PublishedCaches
from .writers import Writers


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
        self._settings = settings
        bucket = Bucket(settings, registry)
        self.objects = ObjectCache(bucket, self.directory / "cache", settings.object_cache_size)
        sizes = settings if isinstance(settings, StoreSettings) else StoreSettings()
        self.caches = ReadCaches(sizes.sample_cache_size)
        self.indexes = PublishedCaches(sizes.index_cache_size)
        self.writers = Writers(settings, self.objects, self.indexes, registry, only_writer)
        self._deleting = threading.Lock()
        self._is_closing = False
        self._counter = itertools.count()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def interrupt(self) -> None:
        """Before closing: admin calls under way raise RetryLaterError soon."""
        self._is_closing = True

    def close(self) -> None:
        self.objects.close()
        self.writers.close()

    @property
    def change_count(self) -> int:
        """Never the same twice, since a writer may take a write at any moment.

        Identical requests therefore share a run only until it starts reading.
        """
        return next(self._counter)

    def reader(self, checkpoint: Callable[[], None] = lambda: None) -> MergedReader:
        return MergedReader(self.writers, self.caches, checkpoint)

    def flush(self) -> None:
        self._tell_all("flush", {})

    def delete_series(self, selectors: Sequence[Selector], start_ms: int, end_ms: int) -> None:
        self._tell_all("delete", {"selectors": selector_entries(selectors), "span_ms": [start_ms, end_ms]})
        with self._deleting:
            for view in self.reader().writers_with(selectors, start_ms, end_ms):
                if view.is_retired:
                    folder, span_ms = self.directory / "cache", (start_ms, end_ms)
                    retired.delete_as(view.document, self._settings, folder, selectors, span_ms)

    def clean_tombstones(self) -> None:
        self._tell_all("clean", {})

    def snapshot(self) -> str:
        raise BadInputError("A query node stores nothing: ask each writer for its snapshot.")

    def _tell_all(self, operation: str, header: dict[str, Any]) -> None:
        views = self.writers.poll(self._stop_if_closing)
        for fault in filter(None, [self.writers.listing_fault, *(view.fault for view in views)]):
            raise RetryLaterError(f"Nothing was done, since it needs every writer: {fault}")
        for call in [view.client.start_long(operation, Message(header)) for view in views if view.client]:
            awaited(call, self._stop_if_closing)

    def _stop_if_closing(self) -> None:
        if self._is_closing:
            raise RetryLaterError("The server is shutting down. The writers finish what they were asked.")
