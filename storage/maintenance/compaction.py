"""Decides which recent files to merge and which hours to seal, and does it.

`Compactor.lock` is held by whoever replaces or removes parts: compaction, deletes and retention. Take it
before the index's lock. A seal holds it for minutes, so it pauses to do the merges that fall due meanwhile.
"""

import functools
import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from promlake.common.errors import DamagedFileError, PromlakeError
from promlake.common.units import HOUR_MS, MINUTE_MS
from promlake.model.tables import Table
from promlake.storage.catalog.catalog import Catalog
from promlake.storage.catalog.state import Clocks
from promlake.storage.layout import PartLocation
from promlake.storage.metrics import StorageMetrics
from promlake.storage.parquet.parts import Part, runs_of
from promlake.storage.write.writer import Writer

from .merge import Erasure, MergeResult, merge_parts
from .repair import take_out_damaged

logger = logging.getLogger(__name__)

# A full fleet flushes 240 times an hour. Two tiers of six leave seven runs to seal, and at most 17 to query.
_RUNS_A_MERGE = (6, 6, 12)
_MOST_RUNS_AT_ONCE = 32  # Each holds a decoded row group.
_STRAGGLERS_MS = 2 * MINUTE_MS
_QUIET_SECONDS = 60.0
# Late rows get files of their own beside main files that have over this many rows, and ten times theirs.
MOST_ROWS_REWRITTEN_FOR_FEW = 100_000
# Sealing them still reads much of a large hour, so they wait until that is worth it, but not for ever.
CHEAP_TO_RESEAL_ROWS = 8_000_000
_MOST_WAIT_SECONDS = 3600.0
_MOST_WAITING_HOURS = 72

Partition = tuple[Table, int]


@dataclass
class _Waiting:
    """When an hour that is over was first seen unsealed, and when it last got rows."""

    since: float
    changed: float
    rows: int


class _Rewrite(NamedTuple):
    inputs: Sequence[Part]
    location: PartLocation
    beside: Sequence[Part] = ()


@dataclass(eq=False)
class Compactor:
    catalog: Catalog
    writer: Writer
    clocks: Clocks
    metrics: StorageMetrics
    checkpoint: Callable[[], None]

    def __post_init__(self) -> None:
        self._waiting: dict[Partition, _Waiting] = {}
        self._seals: frozenset[Partition] = frozenset()
        self._failed_at: dict[Partition, float] = {}
        # Planning looks at every recent file, so a plan is followed until it is done or a flush outdates it.
        self._plan: deque[Partition] = deque()
        self._planned_at_flush = self._merged_at_flush = self._flushes
        self.lock = threading.RLock()

    def step(self) -> bool:
        """Do the most pressing piece of work, if there is any."""
        with self.lock:
            take_out_damaged(self.catalog)
            if not self._plan or self._planned_at_flush != self._flushes:
                self._make_plan()
            if not self._plan:
                return False
            partition = self._plan.popleft()
            self._failed_at[partition] = time.monotonic()
            if partition in self._seals:
                self.seal(*partition)
            elif due := _due_for_merging(_recent_of(self._parts_of(partition))):
                self._merge_recent(due)
            del self._failed_at[partition]
            return True

    def give_way(self, inputs: Collection[Part] = ()) -> None:
        """A checkpoint for long work. After each flush it merges what is due, leaving `inputs` alone."""
        self.checkpoint()
        if self._merged_at_flush == self._flushes or not self.lock.acquire(blocking=False):
            return
        try:
            self._merged_at_flush = self._flushes
            others = {key: [p for p in parts if p not in inputs] for key, parts in self._recent().items()}
            for due in _merges_beside(self._seals - {part.location[:2] for part in inputs}, others):
                if not self.catalog.is_short_of_space():  # The room that is held back is the long work's.
                    self._merge_recent(due)
        except (OSError, PromlakeError) as error:
            logger.warning("A merge of recent files failed, and will be tried again: %s", error)
        finally:
            self.lock.release()

    def report(self) -> None:
        """Takes no lock, so that the gauges also move during a long seal."""
        recent, seals = self._recent(), self._seals
        due = [*(recent.get(partition, []) for partition in seals), *_merges_beside(seals, recent)]
        self.metrics.backlog_rows.set(sum(part.rows for parts in due for part in parts))
        self.metrics.recent_files.set(sum(map(len, recent.values())))

    def seal_all(self) -> None:
        with self.lock:
            for table, hour in self._recent():
                self.seal(table, hour)
            self.catalog.save()

    def seal(self, table: Table, hour: int, erasures: Sequence[Erasure] = (), reason: str = "") -> None:
        """Move an hour's recent rows into its public folder, rewriting as little as is reasonable."""
        with self.lock:
            done = False
            while not done:
                try:
                    done = self._try_to_seal(table, hour, erasures, reason)
                except DamagedFileError:
                    take_out_damaged(self.catalog)  # The next try is without that file.

    def merge(
        self, parts: Sequence[Part], location: PartLocation, staged: Path, erasures: Sequence[Erasure]
    ) -> MergeResult:
        collisions = self.writer.collisions
        return merge_parts(self.catalog, parts, location, staged, erasures, self.checkpoint, collisions)

    @property
    def _flushes(self) -> int:
        return self.writer.generations[0].number

    def _make_plan(self) -> None:
        self._planned_at_flush = self._merged_at_flush = self._flushes
        recent = self._recent()
        seals = self._due_for_sealing(recent)
        self._seals = frozenset(seals)
        due = sorted(_merges_beside(self._seals, recent), key=len, reverse=True)
        merges = [parts[0].location[:2] for parts in due]
        # Merges are short and help every query, but under backfill there is always another.
        work = seals + merges if len(recent) > _MOST_WAITING_HOURS else merges + seals
        # An hour that keeps failing, on a bad disk or without its bucket, must not block the rest.
        self._plan = deque(sorted(work, key=lambda partition: self._failed_at.get(partition, 0.0)))

    def _try_to_seal(self, table: Table, hour: int, erasures: Sequence[Erasure], reason: str) -> bool:
        parts = self._parts_of((table, hour))
        recent = _recent_of(parts)
        if len(runs := runs_of(recent)) > _MOST_RUNS_AT_ONCE:
            self._merge_recent([part for run in runs[:_MOST_RUNS_AT_ONCE] for part in run])
            return False
        if not (rewrites := _rewrites(parts, erasures)):
            return True
        checkpoint, collisions = functools.partial(self.give_way, set(recent)), self.writer.collisions
        with self.catalog.staging_hour(table, hour) as staged:
            results = [
                merge_parts(self.catalog, inputs, location, staged, erasures, checkpoint, collisions, beside)
                for inputs, location, beside in rewrites
            ]
            erased = sum(merged.erased for merged in results)
            if recent or erased:
                added = [part for merged in results for part in merged.parts]
                removed = [part for rewrite in rewrites for part in rewrite.inputs]
                self.catalog.replace_sealed(table, hour, staged, added, removed)
        for merged in results:
            self._count(table, "seal", merged)
        self._waiting.pop((table, hour), None)  # Rows that came meanwhile start a wait of their own.
        if erased:
            self.metrics.discarded.labels(table, reason).inc(erased)
        return True

    def _merge_recent(self, parts: Sequence[Part]) -> None:
        location = parts[0].location._replace(level=max(part.location.level for part in parts) + 1)
        with self.catalog.staging(location.hour // 24) as staged:
            merged = self.merge(parts, location, staged, ())
            self.catalog.replace_recent(location.hour // 24, staged, merged.parts, parts)
        self._count(location.table, "merge", merged)

    def _count(self, table: Table, stage: str, merged: MergeResult) -> None:
        self.metrics.written_rows.labels(stage).inc(sum(part.rows for part in merged.parts))
        self.metrics.discarded.labels(table, "repeat").inc(merged.repeats)

    def _parts_of(self, partition: Partition) -> Sequence[Part]:
        return self.catalog.manifest(partition[1] // 24).parts_of(*partition)

    def _recent(self) -> dict[Partition, list[Part]]:
        recent: dict[Partition, list[Part]] = {}
        for part in self.catalog.recent_parts():
            recent.setdefault((part.location.table, part.location.hour), []).append(part)
        return recent

    def _due_for_sealing(self, recent: dict[Partition, list[Part]]) -> list[Partition]:
        now, over_before_ms = time.monotonic(), self.clocks.data_now_ms() - _STRAGGLERS_MS
        unflushed = self.writer.unflushed_hours()
        waiting = {}
        for (table, hour), parts in recent.items():
            if (hour + 1) * HOUR_MS <= over_before_ms:
                rows = sum(part.rows for part in parts)
                state = waiting[table, hour] = self._waiting.get((table, hour)) or _Waiting(now, now, rows)
                if rows > state.rows or (table, hour) in unflushed:
                    state.changed = now
                state.rows = rows
        self._waiting = waiting
        stalest_first = sorted(waiting, key=lambda partition: (waiting[partition].changed, partition[1]))
        return [
            partition
            for rank, partition in enumerate(stalest_first)
            if len(waiting) - rank > _MOST_WAITING_HOURS
            or now - waiting[partition].since >= _MOST_WAIT_SECONDS
            or (now - waiting[partition].changed >= _QUIET_SECONDS and self._is_worth_sealing(partition))
        ]

    def _is_worth_sealing(self, partition: Partition) -> bool:
        sealed_rows = sum(part.rows for part in self._parts_of(partition) if part.location.is_sealed)
        return sealed_rows <= max(CHEAP_TO_RESEAL_ROWS, 10 * self._waiting[partition].rows)


def _recent_of(parts: Sequence[Part]) -> list[Part]:
    return [part for part in parts if not part.location.is_sealed]


def _merges_beside(seals: frozenset[Partition], recent: dict[Partition, list[Part]]) -> list[list[Part]]:
    return [runs for key, parts in recent.items() if key not in seals and (runs := _due_for_merging(parts))]


def _due_for_merging(recent: Sequence[Part]) -> list[Part]:
    """Only neighbours in sequence may merge, or a later value could overtake an earlier one."""
    for level, group in itertools.groupby(runs_of(recent), key=lambda run: run[0].location.level):
        runs = list(group)
        if len(runs) >= _RUNS_A_MERGE[min(level, len(_RUNS_A_MERGE) - 1)]:
            return [part for run in runs[:_MOST_RUNS_AT_ONCE] for part in run]
    return []


def _rewrites(parts: Sequence[Part], erasures: Sequence[Erasure]) -> list[_Rewrite]:
    """The merges that seal an hour's parts and erase from them.

    The late parts are always among the inputs, so an hour has one run of them, and `reconcile` relies on it.
    """
    touched = [part for part in parts if any(erasure.might_touch(part) for erasure in erasures)]
    if not touched and not _recent_of(parts):
        return []
    location = PartLocation(*parts[0].location[:2])
    main = [part for part in parts if part.location == location]
    added = [part for part in parts if part.location != location]
    main_rows, added_rows = (sum(part.rows for part in some) for some in (main, added))
    if added and main_rows > max(MOST_ROWS_REWRITTEN_FOR_FEW, 10 * added_rows):
        erased = _spanned(main, [part for part in touched if part.location == location])
        late = _Rewrite(added, location._replace(level=1), main)
        return [_Rewrite(erased, location), late] if erased else [late]
    if added:  # Small files join in, or each batch of new series would leave one of its own.
        touched += added + [part for part in main if part.rows < CHEAP_TO_RESEAL_ROWS]
    return [_Rewrite(_spanned(parts, touched), location)]


def _spanned(parts: Sequence[Part], touched: Sequence[Part]) -> list[Part]:
    """The parts that reach into the range of keys from the first touched one to the last."""
    if not touched:
        return []
    first_key, last_key = min(part.first_key for part in touched), max(part.last_key for part in touched)
    return [part for part in parts if part.first_key <= last_key and first_key <= part.last_key]
