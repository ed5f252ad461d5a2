"""Removes old hours: by age, for all series or for some, and by the size of the directory."""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from promlake.common import durable
from promlake.common.errors import PromlakeError
from promlake.common.units import HOUR_MS, format_bytes, format_time
from promlake.model.keys import unite
from promlake.storage.index.segment import Segment
from promlake.storage.spares import SPARE

from .merge import Erasure
from .removal import Remover

logger = logging.getLogger(__name__)

_WARN_AT_SHARE = 0.9
_WARN_EVERY_SECONDS = 3600.0


@dataclass(eq=False)
class Retention(Remover):
    limit_bytes: int  # 0 means no limit.

    def __post_init__(self) -> None:
        self._warned_at = -_WARN_EVERY_SECONDS
        # For each day, how many of its hours each retention had passed when it was last dealt with.
        self._settled: dict[int, list[int]] = {}
        # For each day, how many of its first hours were dropped, and may still be in its index.
        self._dropped: dict[int, int] = {}
        self._listed: dict[int, tuple[object, int]] = {}

    def enforce(self) -> bool:
        """True if there may be more to do at once."""
        with self.compactor.lock:
            # What frees space comes before what needs some, which fails on a full disk.
            unsettled = self._drop_expired_hours()
            self._enforce_size()
            if oldest := self.oldest_hours():
                self.metrics.oldest_seconds.set(oldest[0] * HOUR_MS / 1000)
            self._forget_dropped_hours()
            if unsettled and not self._expire_series(day := min(unsettled)):
                self._settled[day] = unsettled[day]
            return bool(unsettled)

    def announce(self) -> None:
        """Say what a new retention is about to delete."""
        overrides = self.policy.retention.overrides
        whose = [f"of {override.text}" for override in overrides]
        whose.append("of the other series" if overrides else "of all series")
        for series, cutoff_ms in zip(whose, self.policy.cutoffs_ms(), strict=True):
            end_hour = cutoff_ms // HOUR_MS
            manifests = (self.catalog.manifest(day) for day in self.catalog.days if day * 24 < end_hour)
            parts = [p for manifest in manifests for p in manifest.all_parts() if p.location.hour < end_hour]
            logged = [hour for _, hour in self.writer.unflushed_hours() if hour < end_hour]
            if hours := {*logged, *(part.location.hour for part in parts)}:
                logger.warning(
                    "Retention will now delete the samples %s from %s to %s. The files of those hours hold "
                    "%s rows in %s.",
                    series,
                    format_time(min(hours) * HOUR_MS),
                    format_time((max(hours) + 1) * HOUR_MS),
                    f"{sum(part.rows for part in parts):,}",
                    format_bytes(sum(part.size_bytes for part in parts)),
                )

    def _drop_expired_hours(self) -> dict[int, list[int]]:
        """Return the days in which only some series may have expired, as `_settled` will then list them."""
        cutoffs_ms = self.policy.cutoffs_ms()
        self._settled = {day: passed for day, passed in self._settled.items() if day in self.catalog.days}
        unsettled = {}
        for day in sorted(self.catalog.days):
            passed = [min(max(cutoff_ms // HOUR_MS - day * 24, 0), 24) for cutoff_ms in cutoffs_ms]
            if not any(passed):
                break
            count, is_settled = min(passed), self._settled.get(day) == passed
            if count and (
                count == 24
                or not is_settled
                or any(hour % 24 < count for _, hour in self.catalog.manifest(day).parts)
            ):
                self._drop_hours(day, count, "retention_age")
            if count == max(passed):
                self._settled[day] = passed
            elif not is_settled:
                unsettled[day] = passed
        return unsettled

    def _drop_hours(self, day: int, count: int, reason: str) -> None:
        """Remove the first hours of a day. This needs no space; `_forget_dropped_hours` does the rest."""
        with self.index.change_lock:
            self._dropped[day] = max(count, self._dropped.get(day, 0))
            for (table, hour), parts in self.catalog.manifest(day).parts.items():
                if hour % 24 < count:
                    self.catalog.replace_sealed(table, hour, None, [], parts)
                    self.writer.changes.note(hour * HOUR_MS)
                    self.metrics.discarded.labels(table, reason).inc(sum(part.rows for part in parts))
        if not self.catalog.manifest(day).parts:
            with suppress(OSError):  # It needs space only if some series have rows in the head.
                self.prune_series(day)

    def _forget_dropped_hours(self) -> None:
        for day, count in list(self._dropped.items()):
            with self.index.changing(day):
                if parts := self.catalog.manifest(day).parts:
                    self._clear_in_all(day, ((1 << count) - 1) & ~sum({1 << hour % 24 for _, hour in parts}))
                self.prune_series(day)
            del self._dropped[day]

    def _clear_in_all(self, day: int, bits: int) -> None:
        self.clear_hours(day, lambda segment: np.full(len(segment), bits, np.uint32))

    def _expire_series(self, day: int) -> bool:
        """Rewrite the first hour that holds series past their retention. False if there is none left."""
        expired = {
            segment: segment.hours & ((np.uint32(1) << self._hours_passed(segment)) - np.uint32(1))
            for segment in self.index.of_day(day)
        }
        hours = int(np.bitwise_or.reduce([0, *(np.bitwise_or.reduce(bits) for bits in expired.values())]))
        if not hours:
            self.prune_series(day)
            return False
        bit = hours & -hours
        hour = day * 24 + bit.bit_length() - 1
        keys = [segment.keys(np.flatnonzero(bits & bit)) for segment, bits in expired.items()]
        erasure = Erasure(unite(keys)[0], hour * HOUR_MS, (hour + 1) * HOUR_MS - 1)
        self.rewrite(hour, [erasure], "retention_age")
        with self.index.change_lock:
            # Rows flushed meanwhile were not part of the rewrite. Which series they belong to is unknown.
            parts = self.catalog.manifest(day).all_parts()
            if not any(part.location.hour == hour and not part.location.is_sealed for part in parts):
                self.clear_hours(day, lambda segment: np.isin(segment.ids, erasure.keys.ids) * np.uint32(bit))
        return True

    def _hours_passed(self, segment: Segment) -> NDArray[np.uint32]:
        cutoffs_ms = self.policy.series_cutoffs_ms(segment.labels(np.arange(len(segment))))
        return np.clip(cutoffs_ms // HOUR_MS - segment.day * 24, 0, 24).astype(np.uint32)

    def _enforce_size(self) -> None:
        limit_bytes = self.limit_bytes
        # Sealing holds an hour twice for a while.
        largest_bytes = max(self.catalog.hour_bytes(sorted(self.catalog.days)[-2:]).values(), default=0)
        usable_bytes = limit_bytes - min(largest_bytes, limit_bytes // 4)
        self.metrics.disk_limit_bytes.set(usable_bytes)
        used_bytes = self._used_bytes()
        # The log is many times larger than its rows will be, so it is flushed, and never costs history.
        log_bytes = 0 if self.catalog.files.has_bucket else durable.folder_bytes(self.catalog.layout.log)
        if limit_bytes and used_bytes + log_bytes > usable_bytes:
            with suppress(OSError, PromlakeError):  # On a full disk, hours must go first.
                self.flusher.flush_all()
            used_bytes = self._used_bytes()
        if not limit_bytes or used_bytes < _WARN_AT_SHARE * usable_bytes:
            return
        if time.monotonic() - self._warned_at >= _WARN_EVERY_SECONDS:
            self._warned_at = time.monotonic()
            logger.warning(
                "The data takes %s, and above %s the oldest hours are deleted (retention_size is %s, "
                "less room for compaction). Raise retention_size, or shorten retention.",
                *map(format_bytes, (used_bytes, usable_bytes, limit_bytes)),
            )
        while used_bytes > usable_bytes and len(oldest := self.oldest_hours()) > 1:
            logger.warning(
                "Deleting the hour from %s to stay within retention_size", format_time(oldest[0] * HOUR_MS)
            )
            self._drop_hours(oldest[0] // 24, oldest[0] % 24 + 1, "retention_size")
            used_bytes = self._used_bytes()

    def _used_bytes(self) -> int:
        """Without the log."""
        layout = self.catalog.layout
        used_bytes = sum(map(self.catalog.day_bytes, self.catalog.days))
        used_bytes += sum(
            map(durable.folder_bytes, (layout.state, layout.manifest(0).parent, layout.root / SPARE))
        )
        self.metrics.disk_bytes.set(used_bytes + durable.folder_bytes(layout.log))
        if self.catalog.files.has_bucket and self.limit_bytes:
            return sum(map(self._listed_bytes, self.catalog.days))
        return used_bytes

    def _listed_bytes(self, day: int) -> int:
        """Of a day's parts, on the disk or in the bucket. Only a day that has changed is counted again."""
        status = self.catalog.layout.manifest(day).stat()
        version = (status.st_ino, status.st_mtime_ns, status.st_size)
        if day not in self._listed or self._listed[day][0] != version:
            self._listed[day] = version, sum(p.size_bytes for p in self.catalog.manifest(day).all_parts())
        return self._listed[day][1]

    def oldest_hours(self) -> list[int]:
        """At least two, if there are."""
        hours: set[int] = set()
        for day in sorted(self.catalog.days):
            hours.update(hour for _, hour in self.catalog.manifest(day).parts)
            if len(hours) > 1:
                break
        return sorted(hours)
