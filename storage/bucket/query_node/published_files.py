"""One writer's files in the bucket, as one version of its document lists them."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import TypeVar

from promlake.common.cache import Cache, CacheBudget
from promlake.common.prefetch import awaited, read_ahead
from promlake.storage.bucket.object_store import keys
from promlake.storage.bucket.object_store.documents import PublishedDay
from promlake.storage.bucket.object_store.fetched_segment import FetchedSegment
from promlake.storage.bucket.object_store.object_cache import ObjectCache
from promlake.storage.catalog.manifest import Manifest
from promlake.storage.index.segment import Segment
from promlake.storage.parquet.parts import Part, PartFile

# In memory, a manifest takes about this many times its stored size.
_PARSED_SIZE_FACTOR = 4
_Result = TypeVar("_Result")


class PublishedCaches:
    def __init__(self, budget_bytes: int) -> None:
        self.budget = CacheBudget(budget_bytes)
        self.days: Cache[PublishedDay] = Cache(self.budget, protected=True)
        self.segments: Cache[Segment] = Cache(self.budget)


@dataclass(eq=False)
class PublishedFiles:
    """Everything that it loads is immutable, so the caches can be shared by all versions and writers."""

    _objects: ObjectCache
    _caches: PublishedCaches
    _writer_id: str
    _manifests: Mapping[int, str]
    _checkpoint: Callable[[], None]

    def __post_init__(self) -> None:
        self.days = frozenset(self._manifests)
        # Noted as manifests are handed out, since a read on the pool must not wait there for one.
        self._replaceable: set[str] = set()
        self.fetchers: Executor | None = self._objects.pool

    def emptied(self) -> "PublishedFiles":
        return replace(self, _manifests={})

    def published(self, day: int) -> PublishedDay:
        if day not in self._manifests:
            return PublishedDay(Manifest(day))
        found = self._caches.days.get(self._manifests[day])
        return found or awaited(self._objects.pool.submit(self._load_day, day), self._checkpoint)

    def manifest(self, day: int) -> Manifest:
        manifest = self.published(day).manifest
        self._replaceable.update(manifest.rollups.replaceable_names)
        return manifest

    def read_part(self, part: Part, read: Callable[[PartFile], _Result]) -> _Result:
        key, is_replaceable = keys.part_key(part), part.name in self._replaceable
        with self._objects.opened(self._writer_id, key, is_replaceable=is_replaceable) as file:
            return read(file)

    def segments(self, manifest: Manifest) -> Iterator[Segment]:
        indexes = self.published(manifest.day).indexes

        def load(name: str) -> Segment:
            segment = FetchedSegment(self._objects, self._writer_id, manifest.day, name, indexes[name])
            self._caches.segments.put((name, indexes[name].hours), segment, segment.size_bytes)
            return segment

        def cached(name: str) -> Segment | None:
            return self._caches.segments.get((name, indexes[name].hours))

        for _, segment in read_ahead(indexes, cached, load, self.fetchers, self._checkpoint):
            yield segment

    def _load_day(self, day: int) -> PublishedDay:
        key = keys.manifest_key(self._writer_id, self._manifests[day])
        with self._objects.opened(self._writer_id, key):
            content = self._objects.get(self._writer_id, key)
            published = PublishedDay.decode(content, key, day)
        self._caches.days.put(self._manifests[day], published, _PARSED_SIZE_FACTOR * len(content))
        return published
