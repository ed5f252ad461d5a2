"""Frees a writer's disk of the oldest files that the bucket also has."""

from contextlib import suppress
from dataclasses import dataclass

from promlake.common import durable
from promlake.common.units import DAY_MS
from promlake.model.tables import Table
from promlake.storage.layout import ROLLUP_FOLDERS, SERIES
from promlake.storage.maintenance.components import Components

from .tier import Tier

# A day's series stay this long after their last use, so that none goes from under a read or a write.
SERIES_IDLE_SECONDS = 600.0


@dataclass(frozen=True)
class Evictor:
    _tier: Tier
    _store: Components
    _budget_bytes: int

    def evict(self) -> None:
        catalog = self._store.catalog
        days = sorted(catalog.layout.days_in(SERIES, *Table, *ROLLUP_FOLDERS.values()))
        excess_bytes = sum(map(catalog.day_bytes, days)) - self._budget_bytes
        for day in days:
            if excess_bytes > 0:
                excess_bytes -= self._evict_parts(day, excess_bytes)
            if excess_bytes > 0:
                excess_bytes -= self._evict_series(day)

    def _evict_parts(self, day: int, wanted_bytes: int) -> int:
        catalog, freed_bytes = self._store.catalog, 0
        with catalog.lock:
            manifest = catalog.manifest(day)
            oldest_first = sorted(manifest.all_parts(), key=lambda part: part.location.hour)
            for part in (*oldest_first, *manifest.rollups.files()):
                if freed_bytes < wanted_bytes and self._tier.holds(part):
                    folder = catalog.path_of(part).parent
                    with suppress(FileNotFoundError):
                        (folder / part.name).unlink()
                        freed_bytes += part.size_bytes
                        durable.remove_if_empty(folder)
                        durable.remove_if_empty(folder.parent)
            catalog.forget_size(day)
        return freed_bytes

    def _evict_series(self, day: int) -> int:
        """Never those that live writes or a flush need, which must go on while the bucket is away."""
        if day >= self._store.state.clocks.data_now_ms() // DAY_MS - 1:
            return 0
        catalog, index, writer = self._store.catalog, self._store.index, self._store.writer
        with index.change_lock, writer.lock, catalog.lock:
            is_unflushed = any(
                day in generation.days() or generation.carried_from(day) for generation in writer.generations
            )
            before_bytes = catalog.day_bytes(day)
            if is_unflushed or day in self._tier.changed_days():
                return 0
            if self._tier.evict_series(day, SERIES_IDLE_SECONDS):
                for file in catalog.manifest(day).series:
                    index.forget(file.name)  # Its mapping would keep the disk's blocks.
            catalog.forget_size(day)
            return before_bytes - catalog.day_bytes(day)
