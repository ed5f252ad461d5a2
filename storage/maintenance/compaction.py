"""Decides which recent files to merge and which hours to seal, and does it.

`Compactor.lock` is held by whoever replaces or removes parts: compaction, deletes and retention. Take it
before the index's lock.
"""

import functools
import itertools
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from promlake.common.errors import DamagedFileError
from promlake.common.units import HOUR_MS, MINUTE_MS
from promlake.model.tables import Table
from promlake.storage.catalog.catalog import Catalog
from promlake.storage.catalog.state import Clocks
from promlake.storage.layout import PartLocation
from promlake.storage.metrics import StorageMetrics
from promlake.storage.parquet.parts import Part
from promlake.storage.write.writer import Writer

from .merge import Erasure, MergeResult, merge_parts, runs_of
from .repair import take_out_damaged

# A full fleet flushes 240 times an hour. Two tiers of six leave seven runs to seal, and at most 17 to query.
_RUNS_A_MERGE = (6, 6, 12)
_MOST_RUNS_AT_ONCE = 32  # Each holds a decoded row group.
_STRAGGLERS_MS = 2 * MINUTE_MS
_QUIET_SECONDS = 60.0
# Late rows wait until rewriting their hour is worth it, but not for ever.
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


@dataclass(eq=False)
class Compactor:
    catalog: Catalog
    writer: Writer
    clocks: Clocks
    metrics: StorageMetrics
    checkpoint: Callable[[], None]

    def __post_init__(self) -> None:
        self._waiting: dict[Partition, _Waiting] = {}
        self._seals: list[Partition] = []
        self._failed_at: dict[Partition, float] = {}
        self.lock = threading.RLock()

    def step(self) -> bool:
        """Do the most pressing piece of work, if there is any."""
        with self.lock:
            take_out_damaged(self.catalog)
            recent = self._recent()
            seals = self._seals = self._due_for_sealing(recent)
            merges = _merges_beside(seals, recent)
            # Merges are short and help every query, but under backfill there is always another.
            work: list[tuple[Partition, Callable[[], None]]] = [
                (runs[0].location[:2], functools.partial(self._merge_recent, runs))
                for runs in sorted(merges, key=len, reverse=True)
            ]
            sealing = [(partition, functools.partial(self.seal, *partition)) for partition in seals]
            position = 0 if len(recent) > _MOST_WAITING_HOURS else len(work)
            work[position:position] = sealing
            if work:
                # An hour that keeps failing, on a bad disk or without its bucket, must not block the rest.
                partition, run = min(work, key=lambda item: self._failed_at.get(item[0], 0.0))
                self._failed_at[partition] = time.monotonic()
                run()
                del self._failed_at[partition]
            return bool(work)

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
        """Move an hour's recent rows into its public folder, rewriting only the files that they touch."""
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

    def _try_to_seal(self, table: Table, hour: int, erasures: Sequence[Erasure], reason: str) -> bool:
        parts = self.catalog.manifest(hour // 24).parts_of(table, hour)
        recent = [part for part in parts if not part.location.is_sealed]
        if len(runs := runs_of(recent)) > _MOST_RUNS_AT_ONCE:
            self._merge_recent([part for run in runs[:_MOST_RUNS_AT_ONCE] for part in run])
            return False
        touched = [part for part in parts if part in recent or any(_might_hold(part, e) for e in erasures)]
        if not touched:
            return True
        if recent:  # Small files join in, or each batch of new series would leave one of its own.
            touched += [part for part in parts if part.rows < CHEAP_TO_RESEAL_ROWS]
        first_key, last_key = min(part.first_key for part in touched), max(part.last_key for part in touched)
        inputs = [part for part in parts if part.first_key <= last_key and first_key <= part.last_key]
        with self.catalog.staging_hour(table, hour) as staged:
            merged = self.merge(inputs, PartLocation(table, hour), staged, erasures)
            if recent or merged.erased:
                self.catalog.replace_sealed(table, hour, staged, merged.parts, inputs)
        self._count(table, "seal", merged)
        self._waiting.pop((table, hour), None)  # Rows that came meanwhile start a wait of their own.
        if merged.erased:
            self.metrics.discarded.labels(table, reason).inc(merged.erased)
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
        parts = self.catalog.manifest(partition[1] // 24).parts_of(*partition)
        sealed_rows = sum(part.rows for part in parts if part.location.is_sealed)
        return sealed_rows <= max(CHEAP_TO_RESEAL_ROWS, 10 * self._waiting[partition].rows)


def _merges_beside(seals: Sequence[Partition], recent: dict[Partition, list[Part]]) -> list[list[Part]]:
    return [runs for key, parts in recent.items() if key not in seals and (runs := _due_for_merging(parts))]


def _due_for_merging(recent: Sequence[Part]) -> list[Part]:
    """Only neighbours in sequence may merge, or a later value could overtake an earlier one."""
    for level, group in itertools.groupby(runs_of(recent), key=lambda run: run[0].location.level):
        runs = list(group)
        if len(runs) >= _RUNS_A_MERGE[min(level, len(_RUNS_A_MERGE) - 1)]:
            return [part for run in runs[:_MOST_RUNS_AT_ONCE] for part in run]
    return []


def _might_hold(part: Part, erasure: Erasure) -> bool:
    keys = erasure.keys
    holds_a_key = keys.count_before(part.first_key) < keys.count_through(part.last_key)
    return holds_a_key and part.might_contain(erasure.start_ms, erasure.end_ms)
