"""Gives each point the id of its series, and registers the series that are new to their day."""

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
from promlake.storage.settings import StoreSettings
from promlake.storage.wal.records import SeriesRecord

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
        ids, misses = self.series.touch(batch.fingerprints, points)
        if not misses or not len(unknown := np.flatnonzero(ids == outcome.MISSING)):
            return ids, misses
        missing = take_points(points, unknown)
        outcomes = self._register(batch, missing, generation)
        ids[unknown], still_missing = self.series.touch(batch.fingerprints, missing)
        if still_missing and len(refused := points.series[ids == outcome.MISSING]):
            result.over_limit.append(refused)
            for code, (setting, whose) in self._enforced.items():
                if len(over := refused[outcomes[refused] == code]):
                    unit = " active series fit in it" if setting == "memory_limit" else ""
                    cause = (
                        f"is a new series, and {whose} has reached {setting} "
                        f"({self.limits[setting]:,}{unit}). "
                        "Drop some series at the sender, or raise that setting"
                    )
                    result.refusals.append(refusal_of(batch, over[0], setting, len(over), cause))
        return ids, misses - len(unknown) + still_missing

    def replay(self, record: SeriesRecord, generation: Generation) -> None:
        # The flush that was cut short may have published some of them already.
        unknown = np.flatnonzero(self._stored_ids(record.day, record.fingerprints) < 0)
        self.series.next_id = max(self.series.next_id, int(record.ids.max()) + 1)
        if len(unknown) < len(record.ids):
            record = record.take(unknown)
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
                order = segment.ids[rows].argsort()  # That of their arrival, in which look-ups are quickest.
                metrics, jobs = (segment.column(name, rows).take(order) for name in (METRIC_NAME, JOB))
                rows = rows[order]
                ts_ms = np.full(len(rows), self._recently_ms(day))
                self.series.insert(segment.fingerprints[rows], metrics, jobs, ts_ms, segment.ids[rows], 0)
                self.index.make_room_for(self.series.active)
        self.is_warm = True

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
            labels = batch.labels_of(series.astype(np.int64))
            fingerprints, ts_ms = batch.fingerprints[series], missing.ts_ms[of_day[firsts]]
            ids = self._stored_ids(day, fingerprints)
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

    def _stored_ids(self, day: int, fingerprints: NDArray[np.uint64]) -> NDArray[np.int64]:
        ids = np.full(len(fingerprints), -1, np.int64)
        self.index.make_room_for_day(day, self.series.active)
        for segment in self.index.of_day(day):
            segment.look_up(fingerprints, ids)
        return ids

    def _recently_ms(self, day: int) -> int:
        """A stand-in for the time of a series' last sample, which is not stored."""
        return min(max(self._clocks.newest_ts_ms, day * DAY_MS), (day + 1) * DAY_MS - 1)
