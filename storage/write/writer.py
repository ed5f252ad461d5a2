"""The write path: resolve ids, make them durable in the log, then make them visible in the head.

`Writer.lock` guards the registrar, the log and `generations`, and is held through each fsync. The store
calls `append`; the flusher calls `cut` and `release`. Readers take `views`, which needs no lock.
"""

import logging
import threading
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from promlake.common.errors import RetryLaterError, open_files_remedy
from promlake.common.units import MAX_TIME_MS
from promlake.model.batch import WriteBatch, WriteResult
from promlake.model.refusals import RefusalLog
from promlake.model.tables import Table
from promlake.storage.catalog.policy import Policy
from promlake.storage.catalog.state import State
from promlake.storage.head.active_kernels import COLLIDING, NEEDLESS
from promlake.storage.head.changes import Changes
from promlake.storage.head.generation import Generation, GenerationView
from promlake.storage.head.head import ROW_BYTES, HeadView
from promlake.storage.index.segment import Segment
from promlake.storage.metrics import StorageMetrics
from promlake.storage.wal.log import LogWriter
from promlake.storage.wal.records import MetadataRecord, PointsRecord, Record

from .collisions import CollisionReporter
from .crowding import Crowding
from .recovery import apply_record
from .registrar import LimitUse, Registrar
from .screening import screen, take_points, time_span

logger = logging.getLogger(__name__)

# Senders time out after as little as 5 s.
MOST_WAIT_FOR_FLUSH_SECONDS = 3.0
_RETRY_AFTER_FAULT_SECONDS = 2.0
# A flush that is on time ends before the next generation is a quarter full.
_USUAL_GENERATIONS = 1.25


@dataclass(eq=False)
class Writer:
    log: LogWriter
    head_samples: int
    registrar: Registrar
    policy: Policy
    state: State
    metrics: StorageMetrics

    def __post_init__(self) -> None:
        self._failing = False
        self._closed = False
        self.lock = threading.Condition()
        self.flush_wanted = threading.Event()
        # The last takes writes. One before it is being flushed. Replaced whole, so readers need no lock.
        self.generations: tuple[Generation, ...] = (Generation(1, self.head_samples),)
        # The rows of flushed heads, which last until their last reader ends, and how many each has.
        self._flushed_rows: list[tuple[weakref.ref[NDArray[np.int64]], int]] = []
        self.changes = Changes()
        self.crowding = Crowding()
        self.collisions = CollisionReporter(self.registrar.index, self.metrics)
        self._refusal_log = RefusalLog()
        # What `changes.count` is if nothing but complete appends has happened since the last one began.
        self._expected_change_count: int | None = 0

    def views(self) -> list[GenerationView]:
        return [generation.view() for generation in self.generations]

    def heads(self) -> list[tuple[Table, HeadView]]:
        return [item for view in self.views() for item in view.heads.items()]

    def unflushed_hours(self) -> set[tuple[Table, int]]:
        return {(table, hour) for table, head in self.heads() for hour in head.hours}

    @property
    def log_bytes(self) -> int:
        return sum(generation.log_bytes for generation in self.generations)

    @property
    def overdue_head_bytes(self) -> int:
        """What heads take beyond the usual, because a flush is late or slow reads still hold flushed ones."""
        generations = self.generations
        rows = sum(generation.rows for generation in generations)
        rows += sum(count for held, count in self._flushed_rows if held() is not None)
        return max(int(rows - _USUAL_GENERATIONS * generations[0].capacity_rows), 0) * ROW_BYTES

    def append(self, batches: Sequence[WriteBatch]) -> list[WriteResult]:
        with self.lock:
            try:
                self._warm()
                self.crowding.start()
                self._wait_for_room()
                if self._failing:  # Before taking on any more series that cannot be logged.
                    self._commit([])
                records: list[Record] = []
                change_count = self.changes.count
                if change_count != self._expected_change_count:  # A delete, or a write that failed.
                    self.registrar.series.forget_values()
                self._expected_change_count = None
                results = [self._prepare(batch, records) for batch in batches]
                self._expected_change_count = change_count + self._commit(records)
            except OSError as error:
                raise self._failed(error) from error
            if self._failing:
                self._failing = False
                logger.warning("Writing works again")
            if self.generations[-1].fullness >= 1:
                self.cut()
            return results

    def cut(self) -> Generation | None:
        """The generation to flush: the one that is waiting, or else the current one unless it is empty."""
        with self.lock:
            if len(self.generations) == 1:
                (current,) = self.generations
                if current.is_empty:
                    return None
                self.log.close()
                self.generations = (current, Generation(current.number + 1, self._capacity_rows()))
                self.flush_wanted.set()
            return self.generations[0]

    def release(self) -> None:
        """Drop the generation that `cut` gave, which is now in the files."""
        with self.lock:
            heads, self.generations = self.generations[0].view().heads.values(), self.generations[1:]
            self._flushed_rows = [
                *((held, count) for held, count in self._flushed_rows if held() is not None),
                *((weakref.ref(head.rows), head.size) for head in heads),
            ]
            self.lock.notify_all()

    def expire_series(self) -> None:
        with self.lock:
            self._warm()
            self.registrar.expire(self.generations[0].number - 1)

    def forget_series(self, segment: Segment, is_gone: NDArray[np.bool_]) -> None:
        """Call it, holding the lock, before these series leave their day's files.

        The log may refer to those files for the labels of series that it carried into the next day.
        """
        records = [
            carried.record_of(rows)
            for generation in self.generations
            for carried in generation.carried_from(segment.day)
            if len(rows := np.flatnonzero(carried.is_carried & np.isin(carried.ids, segment.ids[is_gone])))
        ]
        if records:
            size_bytes = self.log.append(records)
            self.generations[-1].add_log(self.log.path, size_bytes)
        self.registrar.series.forget(segment.fingerprints[is_gone], segment.day)

    def limit_uses(self, count: int) -> list[LimitUse]:
        with self.lock:
            self._warm()
            return self.registrar.limit_uses(count)

    def close(self) -> None:
        with self.lock:
            self._closed = True
            self.log.close()
            self.lock.notify_all()

    def _capacity_rows(self) -> int:
        """A flush and the merge after it cost more for each series than for each row."""
        return min(max(2 * self.registrar.series.active, self.head_samples), 4 * self.head_samples)

    def _warm(self) -> None:
        if not self.registrar.is_warm:
            self.registrar.warm()
            # Or a large fleet's replayed log would count as several generations, and hold up writes.
            for generation in self.generations:
                generation.capacity_rows = self._capacity_rows()

    def _wait_for_room(self) -> None:
        """Two generations' worth is the most that a restart should replay, however often it is cut short."""

        def has_room() -> bool:
            if self.generations[-1].fullness >= 1:
                self.cut()
            return self._closed or sum(generation.fullness for generation in self.generations) < 2

        if not self.lock.wait_for(has_room, MOST_WAIT_FOR_FLUSH_SECONDS):
            raise RetryLaterError(
                "Samples are arriving faster than they can be written to Parquet. "
                "If this lasts, look in the server's log for a failing or full disk."
            )
        if self._closed:
            raise RetryLaterError("The server is shutting down.")

    def _prepare(self, batch: WriteBatch, records: list[Record]) -> WriteResult:
        result = WriteResult()
        for table, given in batch.points.items():
            if not len(given):
                continue
            points = screen(batch, given, self.policy, result.refusals)
            ids, left_out = self.registrar.resolve(batch, points, self.generations[-1], result)
            if left_out:
                if len(colliding := np.flatnonzero(ids == COLLIDING)):
                    colliding_points = take_points(points, colliding)
                    result.collisions.append(self.collisions.in_write(table, batch, colliding_points))
                result.written[table] += int(np.count_nonzero(ids == NEEDLESS))
                kept = np.flatnonzero(ids >= 0)
                points, ids = take_points(points, kept), ids[kept]
            result.written[table] += len(points)
            if len(points):
                ts_ms = points.ts_ms
                records.append(PointsRecord(table, ids, ts_ms, points.payload, *time_span(ts_ms)))
        for refusal in result.refusals:
            self._refusal_log.note(refusal.reason, refusal.metric, refusal.message)
        known = self.state.metadata
        if batch.metadata and not batch.metadata.items() <= known.items():
            changed = {name: entry for name, entry in batch.metadata.items() if known.get(name) != entry}
            records.append(MetadataRecord(changed))
        return result

    def _commit(self, records: Sequence[Record]) -> bool:
        """Whether there was anything to commit."""
        current = self.generations[-1]
        series = [record for generation in self.generations for record in generation.unlogged]
        if not series and not records:
            return False
        started = time.monotonic()
        size_bytes = self.log.append([*series, *records])
        self.metrics.log_seconds.observe(log_seconds := time.monotonic() - started)
        current.add_log(self.log.path, size_bytes)
        for generation in self.generations:
            generation.unlogged.clear()
        for record in records:
            apply_record(record, current, self.registrar, self.state)
        # Exemplars are often old, and no expression reads them.
        points = [r for r in records if isinstance(r, PointsRecord) and r.table is not Table.EXEMPLARS]
        self.crowding.finish(points, log_seconds)
        self.changes.note(min((record.min_ts_ms for record in points), default=MAX_TIME_MS))
        return True

    def _failed(self, error: OSError) -> RetryLaterError:
        self.metrics.log_failures.inc()
        if not self._failing:
            logger.error(
                "Cannot write to the data directory; writes are refused until it works again: %s", error
            )
        self._failing = True
        remedy = open_files_remedy(error) or "Free some space or repair the disk"
        return RetryLaterError(
            f"The write was not stored: {error.strerror or error}. {remedy}; writing then resumes by itself.",
            _RETRY_AFTER_FAULT_SECONDS,
        )
