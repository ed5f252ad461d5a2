"""Frees a writer's disk of the oldest files that the bucket also has."""

from contextlib import suppress

from promlake.common import durable
from promlake.common.units import DAY_MS
from promlake.model.tables import Table
from promlake.storage.catalog.catalog import Catalog
from promlake.storage.catalog.state import Clocks
from promlake.storage.index.index import SeriesIndex
from promlake.storage.layout import SERIES
from promlake.storage.write.writer import Writer

from .tier import Tier

# A day's series stay this long after their last use, so that none goes from under a read or a write.
SERIES_IDLE_SECONDS = 600.0


class Evictor:
    def __init__(
        self,
        tier: Tier,
        catalog: Catalog,
        index: SeriesIndex,
        writer: Writer,
        clocks: Clocks,
        budget_bytes: int,
    ) -> None:
        self._tier = tier
        self._catalog = catalog
        self._index = index
        self._writer = writer
        self._clocks = clocks
        self._budget_bytes = budget_bytes

    def evict(self) -> None:
        layout = self._catalog.layout
        days = sorted(layout.days_in(SERIES, *Table))
        excess_bytes = sum(map(self._catalog.day_bytes, days)) - self._budget_bytes
        for day in days:
            if excess_bytes > 0:
                excess_bytes -= self._evict_parts(day, excess_bytes)
            if excess_bytes > 0:
                excess_bytes -= self._evict_series(day)

    def _evict_parts(self, day: int, wanted_bytes: int) -> int:
        layout, freed_bytes = self._catalog.layout, 0
        with self._catalog.lock:
            for part in sorted(self._catalog.manifest(day).all_parts(), key=lambda part: part.location.hour):
                if freed_bytes < wanted_bytes and self._tier.holds(part):
                    folder = layout.folder_of(part.location)
                    with suppress(FileNotFoundError):
                        (folder / part.name).unlink()
                        freed_bytes += part.size_bytes
                        durable.remove_if_empty(folder)
                        durable.remove_if_empty(folder.parent)
            self._catalog.forget_size(day)
        return freed_bytes

    def _evict_series(self, day: int) -> int:
        """Never those that live writes or a flush need, which must go on while the bucket is away."""
        if day >= self._clocks.data_now_ms() // DAY_MS - 1:
            return 0
        with self._index.change_lock, self._writer.lock, self._catalog.lock:
            is_unflushed = any(day in generation.days() for generation in self._writer.generations)
            before_bytes = self._catalog.day_bytes(day)
            if is_unflushed or day in self._tier.changed_days():
                return 0
            if self._tier.evict_series(day, SERIES_IDLE_SECONDS):
                for file in self._catalog.manifest(day).series:
                    self._index.cache.discard(file.name)  # Its mapping would keep the disk's blocks.
            self._catalog.forget_size(day)
            return before_bytes - self._catalog.day_bytes(day)
