"""Gives each point the id of its series, and registers the series that are new to their day."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from promlake.common.units import DAY_MS, milliseconds
from promlake.model.batch import Points, WriteBatch, WriteResult
from promlake.model.labels import METRIC_NAME
from promlake.storage.catalog.state import State
from promlake.storage.head import active_kernels as outcome
from promlake.storage.head.active import ActiveSeries
from promlake.storage.head.generation import Generation
from promlake.storage.index.hours import LIVE_BIT, hour_bits
from promlake.storage.index.index_reader import IndexReader
from promlake.storage.index.segment import Segment
from promlake.storage.settings import StoreSettings
from promlake.storage.wal.records import CarriedRecord, Registration, SeriesRecord

from .lag import Lag
from .screening import refusal_of, take_points

JOB = "job"
_NO_LIMIT = np.iinfo(np.int64).max
# Each limit on active series, and the label within whose values it counts them.
_LIMIT_LABELS = {
    "max_active_series": "",
    "max_active_series_per_job": JOB,
    "max_active_series_per_metric": METRIC_NAME,
    "memory_limit": "",
}


class LimitUse(NamedTuple):
    """The active series with one label value, or in all if `label` is empty, and the limit on them."""

    setting: str
    limit: int
    label: str
    value: str
    series: int


class Registrar:
    """The writer's lock guards it."""

    def __init__(self, settings: StoreSettings, index: IndexReader, state: State) -> None:
        self.series = ActiveSeries(state.first_id)
        self.lag = Lag()
        self.index = index
        self._clocks = state.clocks
        self.is_warm = False
        # The segment from which series were last carried, and so mostly will be next.
        self._last_source = ""
        self.configure(settings)

    def configure(self, settings: StoreSettings) -> None:
        self.limits = {
            "max_active_series": settings.max_active_series,
            "max_active_series_per_job": settings.max_active_series_per_job,
            "max_active_series_per_metric": settings.max_active_series_per_metric,
            "memory_limit": settings.max_series_in_memory,
        }
        total = min("max_active_series", "memory_limit", key=lambda name: self.limits[name] or _NO_LIMIT)
        self._enforced = {
            outcome.OVER_TOTAL: (total, "the server"),
            outcome.OVER_JOB: ("max_active_series_per_job", "its job"),
            outcome.OVER_METRIC: ("max_active_series_per_metric", "its metric"),
        }
        self._limits = np.array([self.limits[name] or _NO_LIMIT for name, _ in self._enforced.values()])
        self.window_ms = milliseconds(settings.active_series_window)

    def share_used(self, limit: str) -> float:
        series = self.series
        used = {"": series.active, JOB: series.jobs.most, METRIC_NAME: series.metrics.most}
        return used[_LIMIT_LABELS[limit]] / self.limits[limit] if self.limits[limit] else 0.0

    def limit_uses(self, count: int) -> list[LimitUse]:
        """For each limit that is set, the `count` jobs or metrics that are nearest to it."""
        series = self.series
        largest = {
            "": [("", series.active)],
            JOB: series.jobs.largest(count),
            METRIC_NAME: series.metrics.largest(count),
        }
        return [
            LimitUse(setting, self.limits[setting], label, *use)
            for setting, label in _LIMIT_LABELS.items()
            for use in (largest[label] if self.limits[setting] else ())
        ]

    def resolve(
        self, batch: WriteBatch, points: Points, generation: Generation, result: WriteResult
    ) -> tuple[NDArray[np.int64], int]:
        """Each point's id, or a negative number that says why it has none; and how many have none."""
        ids, misses = self.series.touch(batch.fingerprints, points, self._limits)
        if misses and len(unknown := np.flatnonzero(ids == outcome.MISSING)):
            missing = take_points(points, unknown)
            outcomes = self._register(batch, missing, generation)
            found, still_missing = self.series.touch(batch.fingerprints, missing, self._limits)
            if still_missing:
                found = np.where(found == outcome.MISSING, outcome.REFUSED - outcomes[missing.series], found)
            ids[unknown] = found
            misses += still_missing - len(unknown)
        if misses and len(refused := np.flatnonzero(ids <= outcome.REFUSED)):
            self._refuse(batch, points.series[refused], outcome.REFUSED - ids[refused], result)
        return ids, misses

    def _refuse(
        self, batch: WriteBatch, series: NDArray[np.int32], outcomes: NDArray[np.int64], result: WriteResult
    ) -> None:
        result.over_limit.append(series)
        for code, (setting, whose) in self._enforced.items():
            if len(over := series[outcomes == code]):
                unit = " active series fit in it" if setting == "memory_limit" else ""
                cause = (
                    f"is a new or returning series, and {whose} has reached {setting} "
                    f"({self.limits[setting]:,}{unit}). Drop some series at the sender, or raise that setting"
                )
                result.refusals.append(refusal_of(batch, over[0], setting, len(over), cause))

    def replay(self, record: Registration, generation: Generation) -> None:
        # The flush that was cut short may have published some of them already.
        unknown = np.flatnonzero(self._stored_ids(record.day, record.fingerprints) < 0)
        self.series.next_id = max(self.series.next_id, int(record.ids.max()) + 1)
        if isinstance(record, SeriesRecord):
            self._restore(record.take(unknown) if len(unknown) < len(record.ids) else record, generation)
            return
        # Those that the day before has lost since were logged again, with their labels.
        ids, fingerprints = record.ids[unknown], record.fingerprints[unknown]
        lacking = len(ids)
        for source, found, rows in self._find_in_day(record.day - 1, fingerprints):
            lacking -= len(found)
            if np.array_equal(source.ids[rows], ids[found]):
                if len(added := self._activate(source, np.sort(rows), record.day, generation.number)):
                    generation.carry_series(source, added)
            else:  # Rejoining a bucket gave them other ids.
                self._restore(replace(source.record_of(rows), day=record.day, ids=ids[found]), generation)
        if lacking:
            self.index.record_loss_of_carried(record.day)

    def _restore(self, record: SeriesRecord, generation: Generation) -> None:
        metrics, jobs = record.labels.column(METRIC_NAME), record.labels.column(JOB)
        ts_ms = np.full(len(record.ids), self._recently_ms(record.day))
        outcomes = self.series.insert(
            record.fingerprints, metrics, jobs, ts_ms, record.ids.copy(), generation.number
        )
        if len(added := np.flatnonzero(outcomes != outcome.PRESENT)):
            generation.add_series(record if len(added) == len(outcomes) else record.take(added))

    def warm(self) -> None:
        """Count again the series that were active before a restart, so that the limits still hold."""
        now_ms = self._clocks.data_now_ms()
        for day in sorted({(now_ms - self.window_ms) // DAY_MS, now_ms // DAY_MS}):
            lately = hour_bits(day, now_ms - self.window_ms, now_ms)
            for segment in self.index.of_day(day):
                rows = np.flatnonzero(((segment.hours & LIVE_BIT) > 0) & ((segment.hours & lately) > 0))
                self._activate(segment, rows, day, 0)
        self.is_warm = True

    def _activate(
        self, segment: Segment, rows: NDArray[np.int64], day: int, generation: int
    ) -> NDArray[np.int64]:
        """Return the rows that had no entry for that day yet."""
        order = segment.ids[rows].argsort()  # That of their arrival, in which look-ups are quickest.
        metrics, jobs = (segment.column(name, rows).take(order) for name in (METRIC_NAME, JOB))
        rows, ts_ms = rows[order], np.full(len(rows), self._recently_ms(day))
        outcomes = self.series.insert(
            segment.fingerprints[rows], metrics, jobs, ts_ms, segment.ids[rows], generation
        )
        self.index.make_room_for(self.series.active)
        return rows[outcomes != outcome.PRESENT]

    def expire(self, flushed_generation: int) -> None:
        # Senders that are catching up never would, if each of their samples were looked up in the index.
        now_ms, window_ms = self._clocks.data_now_ms(), self.window_ms
        behind_ms = now_ms - self.lag.typical_ms(window_ms // 2)
        self.series.expire(
            now_ms - window_ms, (behind_ms - window_ms, behind_ms + window_ms), flushed_generation
        )
        self.index.make_room_for(self.series.active)

    def _register(self, batch: WriteBatch, missing: Points, generation: Generation) -> NDArray[np.int8]:
        """Return the worst outcome for each of the batch's series."""
        outcomes = np.zeros(len(batch.fingerprints), np.int8)
        days = missing.ts_ms // DAY_MS
        for day in [int(days[0])] if days.min() == days.max() else np.unique(days).tolist():
            of_day = np.flatnonzero(days == day)
            series, firsts = np.unique(missing.series[of_day], return_index=True)
            fingerprints, ts_ms = batch.fingerprints.take(series, axis=0), missing.ts_ms[of_day[firsts]]
            ids = self._stored_ids(day, fingerprints)
            if not len(left := np.flatnonzero(~self._carry(day, fingerprints, ids < 0, generation))):
                continue
            series, fingerprints, ts_ms, ids = series[left], fingerprints[left], ts_ms[left], ids[left]
            labels = batch.labels_of(series.astype(np.int64))
            metrics, jobs = labels.column(METRIC_NAME), labels.column(JOB)
            found = self.series.insert(
                fingerprints, metrics, jobs, ts_ms, ids, generation.number, self._limits
            )
            if len(created := np.flatnonzero(found == outcome.CREATED)):
                record = SeriesRecord(day, ids, fingerprints, labels)
                record = record if len(created) == len(ids) else record.take(created)
                generation.unlogged.append(record)
                generation.add_series(record)
            outcomes[series] = np.maximum(outcomes[series], found)
        self.index.make_room_for(self.series.active)
        return outcomes

    def _carry(
        self, day: int, fingerprints: NDArray[np.uint64], is_new: NDArray[np.bool_], generation: Generation
    ) -> NDArray[np.bool_]:
        """Register, without their labels, the active series that the day before has. Return which."""
        is_carried = np.zeros(len(fingerprints), np.bool_)
        if day < self._clocks.data_now_ms() // DAY_MS:  # The series of an earlier day may leave the disk.
            return is_carried
        entries, ids = self.series.find_flushed(fingerprints, day - 1)
        wanted = np.flatnonzero(is_new & (entries >= 0))
        for source, found, rows in self._find_in_day(day - 1, fingerprints.take(wanted, axis=0)):
            has_same_id = source.ids[rows] == ids[wanted[found]]
            if len(carried := wanted[found[has_same_id]]):
                record = CarriedRecord(day, ids[carried], fingerprints.take(carried, axis=0))
                generation.unlogged.append(record)
                generation.carry_series(source, rows[has_same_id])
                self.series.move(entries[carried], day, generation.number)
                is_carried[carried] = True
        return is_carried

    def _find_in_day(
        self, day: int, fingerprints: NDArray[np.uint64]
    ) -> Iterator[tuple[Segment, NDArray[np.int64], NDArray[np.int64]]]:
        """Each stored segment that has some of them, their positions, and their rows in it."""
        if not len(left := np.arange(len(fingerprints))):
            return
        self.index.make_room_for_day(day, self.series.active)
        for segment in sorted(self.index.of_day(day), key=lambda segment: segment.name != self._last_source):
            rows = segment.rows_of(fingerprints)
            if len(found := np.flatnonzero(rows >= 0)):
                if 2 * len(found) > len(left):
                    self._last_source = segment.name
                yield segment, left[found], rows[found]
                if len(found) == len(left):
                    return
                left, fingerprints = left[rows < 0], fingerprints[rows < 0]

    def _stored_ids(self, day: int, fingerprints: NDArray[np.uint64]) -> NDArray[np.int64]:
        ids = np.full(len(fingerprints), -1, np.int64)
        self.index.make_room_for_day(day, self.series.active)
        for segment in self.index.of_day(day):
            segment.look_up(fingerprints, ids)
        return ids

    def _recently_ms(self, day: int) -> int:
        """A stand-in for the time of a series' last sample, which is not stored."""
        return min(max(self._clocks.newest_ts_ms, day * DAY_MS), (day + 1) * DAY_MS - 1)
