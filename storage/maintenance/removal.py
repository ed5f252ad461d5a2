"""Takes rows out of the files, and then the series that have none left."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from promlake.common.errors import DamagedFileError
from promlake.common.units import DAY_MS, HOUR_MS
from promlake.model.tables import Table
from promlake.storage.catalog.catalog import Catalog
from promlake.storage.catalog.policy import Policy
from promlake.storage.catalog.tombstones import Tombstone
from promlake.storage.index.hours import ALL_HOURS
from promlake.storage.index.index import SeriesIndex
from promlake.storage.index.segment import Segment, merge_segments
from promlake.storage.layout import SERIES
from promlake.storage.metrics import StorageMetrics
from promlake.storage.write.writer import Writer

from .compaction import Compactor
from .merge import Erasure, merge_parts

_PRUNE_ATTEMPTS = 4


class Remover:
    def __init__(
        self,
        catalog: Catalog,
        index: SeriesIndex,
        writer: Writer,
        compactor: Compactor,
        policy: Policy,
        metrics: StorageMetrics,
    ) -> None:
        self._catalog = catalog
        self._index = index
        self._writer = writer
        self._compactor = compactor
        self._policy = policy
        self._metrics = metrics
        # For each day, how many of its first hours were dropped, and may still be in its index.
        self._dropped: dict[int, int] = {}

    def drop_hours(self, day: int, count: int, reason: str) -> None:
        """Remove the first hours of a day. This needs no space; `forget_dropped_hours` does the rest."""
        with self._compactor.lock, self._index.change_lock:
            self._dropped[day] = max(count, self._dropped.get(day, 0))
            for (table, hour), parts in self._catalog.manifest(day).parts.items():
                if hour % 24 < count:
                    self._catalog.replace_sealed(table, hour, None, [], parts)
                    self._writer.changes.note(hour * HOUR_MS)
                    self._metrics.discarded.labels(table, reason).inc(sum(part.rows for part in parts))
        if not self._catalog.manifest(day).parts:
            with suppress(OSError):  # It needs space only if some series have rows in the head.
                self.prune_series(day)

    def forget_dropped_hours(self) -> None:
        with self._compactor.lock:
            for day, count in list(self._dropped.items()):
                self._forget_hours(day, count)
                del self._dropped[day]

    def rewrite(self, hour: int, erasure: Erasure, reason: str) -> None:
        for table in Table:
            self._compactor.seal(table, hour, [erasure], reason)
            self._writer.changes.note(hour * HOUR_MS)

    def erase_unpublished(self, hour: int, erasure: Erasure) -> None:
        """Leave alone the files that the bucket has, unless this disk alone has sealed the hour since."""
        catalog, day = self._catalog, hour // 24
        for table in Table:
            own = [p for p in catalog.manifest(day).parts_of(table, hour) if not catalog.files.holds(p)]
            if any(part.location.is_sealed for part in own):
                self._compactor.seal(table, hour, [erasure], "deleted")
                continue
            for part in own:
                with suppress(DamagedFileError), catalog.staging(day) as staged:  # Repair takes it out.
                    merged = merge_parts(
                        catalog,
                        [part],
                        part.location,
                        staged,
                        [erasure],
                        lambda: None,
                        self._writer.collisions,
                    )
                    catalog.replace_recent(day, staged, merged.parts, [part])

    def clear_hours(self, day: int, bits_of: Callable[[Segment], NDArray[np.uint32]]) -> None:
        with self._index.changing(day):
            for segment in self._index.of_day(day):
                if (cleared := segment.hours & bits_of(segment)).any():
                    self._index.save_hours(segment, segment.hours & ~cleared)
                    self._writer.changes.note(day * DAY_MS)

    def prune_series(self, day: int, least_share: float = 0.25, erased: Sequence[Tombstone] = ()) -> None:
        """Remove the series without rows, from each segment of which they are at least this share.

        `erased` are pending tombstones whose rows have left the day's files.
        """
        with self._index.changing(day):
            # Any other has cleared hours whose rows are still in the files, and prunes the day later.
            if self._catalog.manifest(day).parts and any(
                tombstone not in erased and tombstone.overlaps(day * DAY_MS, (day + 1) * DAY_MS - 1)
                for tombstone in self._policy.pending_tombstones
            ):
                return
            for _ in range(_PRUNE_ATTEMPTS):
                if self._try_to_prune(day, least_share):
                    return

    def _forget_hours(self, day: int, count: int) -> None:
        with self._index.changing(day):
            if parts := self._catalog.manifest(day).parts:
                bits = ((1 << count) - 1) & ~sum({1 << hour % 24 for _, hour in parts})
                self.clear_hours(day, lambda segment: np.full(len(segment), bits, np.uint32))
            self.prune_series(day)

    def _try_to_prune(self, day: int, least_share: float) -> bool:
        """False if one of the series got a row meanwhile."""
        has_rows = bool(self._catalog.manifest(day).parts)
        # A flush that failed halfway knows by their names which segments it has already published.
        flushing = {
            segment.name
            for view in self._writer.views()[:-1]
            if day in view.new_series
            for segment in view.new_series[day].segments()
        }
        dead = {}
        for segment in self._index.of_day(day):
            unused = (segment.hours & ALL_HOURS == 0) if has_rows else np.ones(len(segment), np.bool_)
            unused &= ~self._in_heads(day, segment.ids)
            if unused.any() and unused.mean() >= least_share and segment.name not in flushing:
                dead[segment] = unused
        survivors = [
            merge_segments([(s, np.flatnonzero(~unused))]) for s, unused in dead.items() if not unused.all()
        ]
        if not survivors:
            return not dead or self._commit_prune(day, dead, lambda: self._index.publish(day, [], list(dead)))
        with self._catalog.staging(day, SERIES) as staged:
            files = self._index.stage(staged, survivors)
            if self._commit_prune(day, dead, lambda: self._index.commit(day, staged, files, list(dead))):
                return True
            self._index.unstage(survivors)
            return False

    def _commit_prune(
        self, day: int, dead: dict[Segment, NDArray[np.bool_]], commit: Callable[[], None]
    ) -> bool:
        # With writes paused, so that none is given the id of a series that is about to go.
        with self._writer.lock:
            if any(self._in_heads(day, segment.ids[unused]).any() for segment, unused in dead.items()):
                return False
            for segment, unused in dead.items():
                self._writer.registrar.series.forget(segment.fingerprints[unused], day)
            commit()
            return True

    def _in_heads(self, day: int, ids: NDArray[np.int64]) -> NDArray[np.bool_]:
        found = np.zeros(len(ids), np.bool_)
        for view in self._writer.views():
            for head in view.heads.values():
                found |= head.activity(ids, day, ALL_HOURS, first_only=True) > 0
        return found
