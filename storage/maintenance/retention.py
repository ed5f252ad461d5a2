"""Removes old hours: by age, for all series or for some, and by the size of the directory."""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from promlake.common import durable
from promlake.common.errors import PromlakeError
from promlake.common.units import DAY_MS, HOUR_MS, date_of, format_bytes, format_time
from promlake.model.keys import unite
from promlake.storage.catalog.rollup_listing import hours_in, mask_of
from promlake.storage.index.segment import Segment
from promlake.storage.spares import SPARE

from .merge import Erasure
from .rollup_retention import RollupRetention, first_hours

logger = logging.getLogger(__name__)

_WARN_AT_SHARE = 0.9
_WARN_EVERY_SECONDS = 3600.0


class _Passed(NamedTuple):
    """How many of a day's hours are past each retention, and how many leave no rollups behind.

    Where samples expire and rollups stay, `change_count` makes late rows bring another look.
    """

    samples: list[int]
    rollups: int
    change_count: int


class _Listed(NamedTuple):
    """A day's files as of a `change_count`, on the disk or in the bucket."""

    change_count: int
    size_bytes: int
    hours: list[int]


@dataclass(eq=False)
class Retention(RollupRetention):
    limit_bytes: int  # 0 means no limit.

    def __post_init__(self) -> None:
        self._warned_at = -_WARN_EVERY_SECONDS
        # For each day, what had passed when it was last dealt with.
        self._settled: dict[int, _Passed] = {}
        # For each day, how many of its first hours were dropped, and may still be in its index.
        self._dropped: dict[int, int] = {}
        self._listed: dict[int, _Listed] = {}

    def enforce(self) -> bool:
        """True if there may be more to do at once."""
        with self.compactor.lock:
            # What frees space comes before what needs some, which fails on a full disk.
            unsettled = self._drop_expired_hours()
            self._enforce_size()
            if oldest := self.oldest_hours():
                self.metrics.oldest_seconds.set(oldest[0] * HOUR_MS / 1000)
            self._forget_dropped_hours()
            return any(self._settle(day, passed) for day, passed in unsettled.items())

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

    def announce_rollups(self) -> None:
        """Say what a new `rollup_retention` is about to delete."""
        if (cutoff_ms := self.policy.rollup_cutoff_ms()) is None:
            return
        days = (day for day in sorted(self.catalog.days) if day * DAY_MS < cutoff_ms)
        hours = [d * 24 + h for d in days for h in hours_in(self.catalog.manifest(d).rollups.expired_hours)]
        if hours := [hour for hour in hours if hour < cutoff_ms // HOUR_MS]:
            logger.warning(
                "Retention will now delete the rollups from %s to %s, whose samples have expired.",
                format_time(hours[0] * HOUR_MS),
                format_time((hours[-1] + 1) * HOUR_MS),
            )

    def _drop_expired_hours(self) -> dict[int, _Passed]:
        """Return the days of which more may have expired than whole hours with their rollups."""
        cutoffs_ms, rollup_cutoff_ms = self.policy.cutoffs_ms(), self.policy.rollup_cutoff_ms()
        self._settled = {day: passed for day, passed in self._settled.items() if day in self.catalog.days}
        unsettled = {}
        for day in sorted(self.catalog.days):
            if day * DAY_MS + HOUR_MS > max(*cutoffs_ms, rollup_cutoff_ms or cutoffs_ms[0]):
                break
            samples = [_hours_before(cutoff_ms, day) for cutoff_ms in cutoffs_ms]
            rollups = self._hours_without_rollups(day, rollup_cutoff_ms)
            passed = _Passed(samples, rollups, self.catalog.change_counts[day] * (max(samples) > rollups))
            count, is_settled = min(*samples, rollups), self._settled.get(day) == passed
            if not is_settled and self.give_up_rollups(day, rollups):
                self._forget_later(day, rollups)
            if count and (
                count == 24 or not is_settled or mask_of(self._listing(day).hours) & first_hours(count)
            ):
                self._drop_hours(day, count, "retention_age")
            if count == max(samples):
                self._settled[day] = passed
            elif not is_settled:
                unsettled[day] = passed
        return unsettled

    def _hours_without_rollups(self, day: int, rollup_cutoff_ms: int | None) -> int:
        """If rollups have outlived samples and no setting says for how long, that setting was lost."""
        if rollup_cutoff_ms is not None:
            return _hours_before(rollup_cutoff_ms, day)
        return 0 if self.catalog.manifest(day).rollups.expired_hours else 24

    def _settle(self, day: int, passed: _Passed) -> bool:
        """Take one step. False if the day has to wait for its rollups."""
        has_stepped, is_waiting = self.expire_samples(day, passed.samples, passed.rollups)
        if has_stepped or is_waiting:
            return has_stepped
        if min(passed.samples) >= passed.rollups or not self._expire_series(day, passed.rollups):
            self._settled[day] = passed
        return True

    def _drop_hours(self, day: int, count: int, reason: str) -> None:
        """Remove the first hours of a day. This needs no space; `_forget_dropped_hours` does the rest."""
        self.drop_samples(day, first_hours(count), reason)
        self._forget_later(day, count)

    def _forget_later(self, day: int, count: int) -> None:
        self._dropped[day] = max(count, self._dropped.get(day, 0))
        self.rollups.drop_unused(day)
        if not self.catalog.manifest(day).has_rows:
            with suppress(OSError):  # It needs space only if some series have rows in the head.
                self.prune_series(day)

    def _forget_dropped_hours(self) -> None:
        for day, count in list(self._dropped.items()):
            with self.index.changing(day):
                if (manifest := self.catalog.manifest(day)).has_rows:
                    stored = mask_of(hour for _, hour in manifest.parts) | manifest.rollups.expired_hours
                    self._clear_in_all(day, first_hours(count) & ~stored)
                self.prune_series(day)
            del self._dropped[day]

    def _clear_in_all(self, day: int, bits: int) -> None:
        self.clear_hours(day, lambda segment: np.full(len(segment), bits, np.uint32))

    def _expire_series(self, day: int, count: int) -> bool:
        """Rewrite the first of so many hours that holds series past their retention. False if none does."""
        expired = {
            segment: segment.hours & ((np.uint32(1) << self._hours_passed(segment, count)) - np.uint32(1))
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

    def _hours_passed(self, segment: Segment, most: int) -> NDArray[np.uint32]:
        cutoffs_ms = self.policy.series_cutoffs_ms(segment.labels(np.arange(len(segment))))
        return np.clip(cutoffs_ms // HOUR_MS - segment.day * 24, 0, most).astype(np.uint32)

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
        while used_bytes > usable_bytes and self._drop_oldest(usable_bytes):
            used_bytes = self._used_bytes()

    def _drop_oldest(self, usable_bytes: int) -> bool:
        """Samples go first, until the days that have only rollups take half the room. False if none may."""
        oldest = self.oldest_hours()
        days = [day for day in sorted(self.catalog.days) if not oldest or day < oldest[0] // 24]
        days = [day for day in days if self._listing(day).size_bytes]
        if days and (len(oldest) < 2 or 2 * sum(map(self._day_bytes, days)) > usable_bytes):
            logger.warning("Deleting the rollups of %s to stay within retention_size", date_of(days[0]))
            self.give_up_rollups(days[0], 24)
            self._forget_later(days[0], 24)
            return True
        if len(oldest) < 2:
            return False
        hour, rollup_cutoff_ms = oldest[0], self.policy.rollup_cutoff_ms()
        if hour % 24 < self._hours_without_rollups(hour // 24, rollup_cutoff_ms):
            self._drop_hours(hour // 24, hour % 24 + 1, "retention_size")
        elif not self.make_room(hour):
            return False
        logger.warning("Deleting the hour from %s to stay within retention_size", format_time(hour * HOUR_MS))
        return True

    def _used_bytes(self) -> int:
        """Without the log."""
        layout = self.catalog.layout
        used_bytes = sum(map(self.catalog.day_bytes, self.catalog.days))
        used_bytes += sum(
            map(durable.folder_bytes, (layout.state, layout.manifest(0).parent, layout.root / SPARE))
        )
        self.metrics.disk_bytes.set(used_bytes + durable.folder_bytes(layout.log))
        if self.catalog.files.has_bucket and self.limit_bytes:
            return sum(map(self._day_bytes, self.catalog.days))
        return used_bytes

    def _day_bytes(self, day: int) -> int:
        """As retention_size counts them."""
        return self._listing(day).size_bytes if self.catalog.files.has_bucket else self.catalog.day_bytes(day)

    def _listing(self, day: int) -> _Listed:
        """Only a day that has changed is counted again, so that its manifest need not stay in memory."""
        change_count = self.catalog.change_counts[day]
        if day not in self._listed or self._listed[day].change_count != change_count:
            manifest = self.catalog.manifest(day)
            size_bytes = sum(file.size_bytes for file in manifest.all_files())
            self._listed[day] = _Listed(change_count, size_bytes, sorted({h for _, h in manifest.parts}))
        return self._listed[day]

    def oldest_hours(self) -> list[int]:
        """Of those with samples: at least two, if there are."""
        hours: list[int] = []
        for day in sorted(self.catalog.days):
            hours += self._listing(day).hours
            if len(hours) > 1:
                break
        return hours


def _hours_before(cutoff_ms: int, day: int) -> int:
    return min(max(cutoff_ms // HOUR_MS - day * 24, 0), 24)
