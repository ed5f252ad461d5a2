"""Deletes series: at once for readers, by a tombstone, and then in the files, an hour at a time.

The writer's lock guards the tombstones, and the compactor's the rewriting.
"""

import functools
import math
import operator
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from promlake.common import durable
from promlake.common.errors import DamagedFileError
from promlake.common.units import DAY_MS, HOUR_MS, MAX_TIME_MS, now_ms
from promlake.model.keys import unite
from promlake.model.matchers import Selector
from promlake.model.tables import Table
from promlake.storage.catalog.tombstones import Tombstone
from promlake.storage.index.hours import hour_bits
from promlake.storage.index.segment import Segment
from promlake.storage.parquet.parts import Part
from promlake.storage.read.stored_reader import StoredReader

from .merge import Erasure
from .removal import Remover

_BLOCK_ROWS = 1_000_000
# Deletes often come from a script, one series at a time, so rewriting waits for a pause in them.
_QUIET_SECONDS, _MOST_WAIT_SECONDS = 5.0, 300.0


@dataclass(eq=False)
class Deleter(Remover):
    open_reader: Callable[[], StoredReader]
    _under_way: Iterator[bool] | None = None
    # When deletes will have paused for long enough, and when those since the last pass stop waiting for that.
    _quiet_at: float = -math.inf
    _overdue_at: float = math.inf

    def delete(self, selectors: Sequence[Selector], start_ms: int, end_ms: int) -> Tombstone | None:
        """Make the delete durable and hide its rows. Label lookups list the series until `hide`."""
        end_ms = self._present_end_ms(selectors, end_ms)
        tombstone = Tombstone(tuple(map(tuple, selectors)), start_ms, end_ms, name=durable.unique_name())
        if tombstone.start_ms > tombstone.end_ms:
            return None
        with self.writer.lock:
            self.policy.set_tombstones([*self.policy.tombstones, tombstone])
            self._quiet_at = math.inf
            self._overdue_at = min(self._overdue_at, time.monotonic() + _MOST_WAIT_SECONDS)
            self.writer.changes.deletes += 1
            self.writer.registrar.series.forget_values()  # Or a correction would collide with them.
            self.writer.changes.note(tombstone.start_ms)
        return tombstone

    def hide(self, tombstone: Tombstone) -> None:
        try:
            self._hide_from_lookups(tombstone)
        finally:
            self._quiet_at = time.monotonic() + _QUIET_SECONDS
        self.writer.changes.note(tombstone.start_ms)

    def apply(self) -> None:
        """Take out of the files all that was deleted before this call."""
        with self.compactor.lock:
            while self._under_way is not None:
                self.step()
            while self.step():
                pass

    def sweep(self) -> None:
        """Give an older disk the deletes that its bucket has applied. Call before any read or write."""
        unswept = [tombstone for tombstone in self.policy.tombstones if tombstone.is_unswept]
        if not unswept:
            return
        self.flusher.flush_all()
        for tombstone in unswept:
            for day in self._days(tombstone):
                self._sweep_day(tombstone, day)
        self.catalog.save()
        with self.writer.lock:
            self.policy.set_tombstones([replace(t, is_unswept=False) for t in self.policy.tombstones])

    def _sweep_day(self, tombstone: Tombstone, day: int) -> None:
        if not (erasures := self._erasures([tombstone], day)):
            return
        for hour in range(day * 24, day * 24 + 24):
            start_ms, end_ms = hour * HOUR_MS, (hour + 1) * HOUR_MS - 1
            if tombstone.overlaps(start_ms, end_ms):
                self._erase_unpublished(hour, erasures)
                self._hide_day(replace(tombstone, start_ms=start_ms, end_ms=end_ms), day)
        touched_hours = hour_bits(day, tombstone.start_ms, tombstone.end_ms)
        self.rollups.purge(day, touched_hours, [], self.compactor.checkpoint)
        self.prune_series(day, least_share=0)

    def _erase_unpublished(self, hour: int, erasures: Sequence[Erasure]) -> None:
        """Leave alone the files that the bucket has, unless this disk alone has sealed the hour since."""
        catalog, day = self.catalog, hour // 24
        for table in Table:
            own = [p for p in catalog.manifest(day).parts_of(table, hour) if not catalog.files.holds(p)]
            if any(part.location.is_sealed for part in own):
                self.compactor.seal(table, hour, erasures, "deleted")
                continue
            for part in own:
                with suppress(DamagedFileError), catalog.staging(day) as staged:  # Repair takes it out.
                    merged = self.compactor.merge([part], part.location, staged, erasures)
                    catalog.replace_recent(day, staged, merged.parts, [part])

    def step_if_due(self) -> bool:
        is_due = self._under_way is not None or time.monotonic() >= min(self._quiet_at, self._overdue_at)
        return is_due and self.step()

    def step(self) -> bool:
        """Rewrite one hour, so that a long delete starves no other work. False once a pass is over."""
        with self.compactor.lock:
            steps, self._under_way = self._under_way or self._steps(), None
            if next(steps, False):
                self._under_way = steps
            return self._under_way is not None

    def _steps(self) -> Iterator[bool]:
        with self.writer.lock:
            pending, self._overdue_at = self.policy.pending_tombstones, math.inf
        days: dict[int, list[Tombstone]] = {}
        for tombstone in pending:
            for day in self._hide_from_lookups(tombstone):  # Again, in case a crash came first.
                days.setdefault(day, []).append(tombstone)
        for day, tombstones in days.items():
            yield from self._rewrite_day(tombstones, day)
        yield from self._purge_rollups(pending, days)
        for day in days:
            self.prune_series(day, least_share=0, erased=pending)
            yield True
        if pending:
            self.catalog.save()
        self._settle(set(pending))

    def _erasures(self, tombstones: Sequence[Tombstone], day: int) -> list[Erasure]:
        """One for each range of the day in which some series are deleted."""
        selectors: dict[tuple[int, int], list[Selector]] = {}
        for tombstone in tombstones:
            span_ms = max(tombstone.start_ms, day * DAY_MS), min(tombstone.end_ms, (day + 1) * DAY_MS - 1)
            selectors.setdefault(span_ms, []).extend(tombstone.selectors)
        erasures = []
        for span_ms, of_span in selectors.items():
            keys, _ = unite([segment.keys(segment.match(of_span)) for segment in self.index.of_day(day)])
            if len(keys):
                erasures.append(Erasure(keys, *span_ms))
        return erasures

    def _rewrite_day(self, tombstones: Sequence[Tombstone], day: int) -> Iterator[bool]:
        erasures = self._erasures(tombstones, day)
        for hour in sorted({hour for _, hour in self.catalog.manifest(day).parts}):
            if of_hour := [e for e in erasures if e.start_ms // HOUR_MS <= hour <= e.end_ms // HOUR_MS]:
                self.rewrite(hour, of_hour, "deleted")
                yield True

    def _purge_rollups(
        self, tombstones: Sequence[Tombstone], matched: Mapping[int, Sequence[Tombstone]]
    ) -> Iterator[bool]:
        """Also of days whose index has no match, where stale rollups may have outlasted their series."""
        for day in sorted(self.catalog.days) if tombstones else ():
            hours = functools.reduce(operator.or_, (hour_bits(day, t.start_ms, t.end_ms) for t in tombstones))
            if hours and (rollups := self.catalog.manifest(day).rollups).runs:
                erasures = (
                    self._erasures(matched[day], day) if rollups.expired_hours and day in matched else []
                )
                self.rollups.purge(day, hours, erasures, self.compactor.give_way)
                yield True

    def _settle(self, applied: set[Tombstone]) -> None:
        """Mark these as applied. Only a bucket needs them then, since an older disk may come back to it."""
        oldest_ms = self.policy.oldest_kept_ms() if self.catalog.files.has_bucket else MAX_TIME_MS
        with self.writer.lock:
            settled = [replace(t, applied=True) if t in applied else t for t in self.policy.tombstones]
            settled = [t for t in settled if not t.applied or t.end_ms >= oldest_ms]
            if tuple(settled) != self.policy.tombstones:
                self.policy.set_tombstones(settled)

    def _present_end_ms(self, selectors: Sequence[Selector], end_ms: int) -> int:
        """A delete covers what exists, samples from fast clocks included, and not what is still to come."""
        present_ms = now_ms()
        if end_ms <= present_ms:
            return end_ms
        with self.open_reader() as reader:
            selection, start_ms = reader.select(selectors, present_ms, end_ms), present_ms
            for table in Table:
                for first, end in selection.split(start_ms, end_ms, _BLOCK_ROWS):
                    ts_ms = selection.assembled(table, first, end, start_ms, end_ms).ts_ms
                    present_ms = int(ts_ms.max(initial=present_ms))
        return present_ms

    def _days(self, tombstone: Tombstone) -> list[int]:
        return [
            day
            for day in sorted(self.catalog.days)
            if tombstone.overlaps(day * DAY_MS, (day + 1) * DAY_MS - 1)
            and self.index.has_match(day, tombstone.selectors)
        ]

    def _hide_from_lookups(self, tombstone: Tombstone) -> list[int]:
        """Clear the hours in which the series have no rows left, and return the days that have the series."""
        self.flusher.flush_all()
        days = self._days(tombstone)
        for day in days:
            self._hide_day(tombstone, day)
        return days

    def _hide_day(self, tombstone: Tombstone, day: int) -> None:
        while not self._try_to_hide_day(tombstone, day):
            pass

    def _try_to_hide_day(self, tombstone: Tombstone, day: int) -> bool:
        """Hours that may be in the bucket are read without holding up flushes. False if one then changed."""
        edges = {ms // HOUR_MS for ms in (tombstone.start_ms, tombstone.end_ms) if ms // DAY_MS == day}

        def parts_of(hour: int) -> list[Part]:
            return [part for part in self.catalog.manifest(day).all_parts() if part.location.hour == hour]

        before = {hour: parts_of(hour) for hour in edges}
        survivors = {
            hour: self._ids_with_rows(tombstone.selectors, hour)
            for hour, parts in before.items()
            if self.catalog.files.has_bucket and any(part.location.is_sealed for part in parts)
        }
        with self.index.changing(day):
            if any(parts_of(hour) != before[hour] for hour in survivors):
                return False
            for hour in edges - survivors.keys():
                survivors[hour] = self._ids_with_rows(tombstone.selectors, hour)
            self._clear_hours(tombstone, day, survivors)
        return True

    def _clear_hours(self, tombstone: Tombstone, day: int, survivors: dict[int, NDArray[np.int64]]) -> None:
        touched = hour_bits(day, tombstone.start_ms, tombstone.end_ms)

        def bits_of(segment: Segment) -> NDArray[np.uint32]:
            bits, rows = np.zeros(len(segment), np.uint32), segment.match(tombstone.selectors)
            bits[rows] = touched
            for hour, ids in survivors.items():
                bits[rows[np.isin(segment.ids[rows], ids)]] &= ~np.uint32(1 << hour % 24)
            return bits

        self.clear_hours(day, bits_of)

    def _ids_with_rows(self, selectors: Sequence[Selector], hour: int) -> NDArray[np.int64]:
        span_ms = (hour * HOUR_MS, (hour + 1) * HOUR_MS - 1)
        with self.open_reader() as reader:
            selection = reader.select(selectors, *span_ms)
            has_rows = np.zeros(len(selection), np.bool_)
            for table in filter(selection.has_rows, Table):
                for first, end in selection.split(*span_ms, _BLOCK_ROWS):
                    offsets = selection.assembled(table, first, end, *span_ms).offsets
                    has_rows[first:end] |= np.diff(offsets) > 0
            return selection.ids_of(has_rows)
