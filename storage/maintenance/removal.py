"""Takes rows out of the files, and then the series that have none left."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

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
from promlake.storage.write.flush import Flusher
from promlake.storage.write.writer import Writer

from .compaction import Compactor
from .merge import Erasure
from .rollup_builder import RollupBuilder

_PRUNE_ATTEMPTS = 4


@dataclass(eq=False)
class Remover:
    """The steps that `Deleter` and `Retention` have in common."""

    catalog: Catalog
    index: SeriesIndex
    writer: Writer
    flusher: Flusher
    compactor: Compactor
    rollups: RollupBuilder
    policy: Policy
    metrics: StorageMetrics

    def rewrite(self, hour: int, erasures: Sequence[Erasure], reason: str) -> None:
        for table in Table:
            self.compactor.seal(table, hour, erasures, reason)
            self.writer.changes.note(hour * HOUR_MS)

    def clear_hours(self, day: int, bits_of: Callable[[Segment], NDArray[np.uint32]]) -> None:
        with self.index.changing(day):
            for segment in self.index.of_day(day):
                if (cleared := segment.hours & bits_of(segment)).any():
                    self.index.save_hours(segment, segment.hours & ~cleared)
                    self.writer.changes.note(day * DAY_MS)

    def prune_series(self, day: int, least_share: float = 0.25, erased: Sequence[Tombstone] = ()) -> None:
        """Remove the series without rows, from each segment of which they are at least this share.

        `erased` are pending tombstones whose rows have left the day's files.
        """
        with self.index.changing(day):
            # Any other has cleared hours whose rows are still in the files, and prunes the day later.
            if self.catalog.manifest(day).has_rows and any(
                tombstone not in erased and tombstone.overlaps(day * DAY_MS, (day + 1) * DAY_MS - 1)
                for tombstone in self.policy.pending_tombstones
            ):
                return
            for _ in range(_PRUNE_ATTEMPTS):
                if self._try_to_prune(day, least_share):
                    return

    def _try_to_prune(self, day: int, least_share: float) -> bool:
        """False if one of the series got a row meanwhile."""
        has_rows = self.catalog.manifest(day).has_rows
        # A flush that failed halfway knows by their names which segments it has already published.
        flushing = {
            segment.name
            for view in self.writer.views()[:-1]
            if day in view.new_series
            for segment in view.new_series[day].segments()
        }
        dead = {}
        for segment in self.index.of_day(day):
            unused = (segment.hours & ALL_HOURS == 0) if has_rows else np.ones(len(segment), np.bool_)
            unused &= ~self._in_heads(day, segment.ids)
            if unused.any() and unused.mean() >= least_share and segment.name not in flushing:
                dead[segment] = unused
        survivors = [
            merge_segments([(s, np.flatnonzero(~unused))]) for s, unused in dead.items() if not unused.all()
        ]
        if not survivors:
            return not dead or self._commit_prune(day, dead, lambda: self.index.publish(day, [], list(dead)))
        with self.catalog.staging(day, SERIES) as staged:
            files = self.index.stage(staged, survivors)
            if self._commit_prune(day, dead, lambda: self.index.commit(day, staged, files, list(dead))):
                return True
            self.index.unstage(survivors)
            return False

    def _commit_prune(
        self, day: int, dead: dict[Segment, NDArray[np.bool_]], commit: Callable[[], None]
    ) -> bool:
        # With writes paused, so that none is given the id of a series that is about to go.
        with self.writer.lock:
            if any(self._in_heads(day, segment.ids[unused]).any() for segment, unused in dead.items()):
                return False
            for segment, unused in dead.items():
                self.writer.forget_series(segment, unused)
            commit()
            return True

    def _in_heads(self, day: int, ids: NDArray[np.int64]) -> NDArray[np.bool_]:
        found = np.zeros(len(ids), np.bool_)
        for _, head in self.writer.heads():
            found |= head.activity(ids, day, ALL_HOURS, first_only=True) > 0
        return found
