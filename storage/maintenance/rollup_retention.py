"""Removes samples and leaves their hourly rollups, with the series and the index that those need.

An hour's samples go only once its rollups have been read back, and the manifest says that they now stand
alone. The caller holds the compactor's lock.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from promlake.common.errors import PromlakeError
from promlake.common.units import DAY_MS, HOUR_MS
from promlake.model.keys import unite
from promlake.model.tables import Table
from promlake.storage.catalog.rollup_listing import ExpiryRule, hours_in, mask_of
from promlake.storage.rollups.plan import DayPlan

from .merge import Erasure
from .removal import Remover

logger = logging.getLogger(__name__)

_ALL_SERIES = ExpiryRule()


def first_hours(count: int) -> int:
    return (1 << count) - 1


@dataclass(eq=False)
class RollupRetention(Remover):
    def drop_samples(self, day: int, hours: int, reason: str) -> None:
        """Of all series, and whatever becomes of their rollups. This needs no space."""
        with self.index.change_lock:
            for (table, hour), parts in self.catalog.manifest(day).parts.items():
                if hours >> hour % 24 & 1:
                    self.catalog.replace_sealed(table, hour, None, [], parts)
                    self.writer.changes.note(hour * HOUR_MS)
                    self.metrics.discarded.labels(table, reason).inc(sum(part.rows for part in parts))

    def expire_samples(self, day: int, passed: Sequence[int], first_kept: int) -> tuple[bool, bool]:
        """Take a step, from the hour `first_kept` on. `passed` counts the hours past each retention.

        Return whether it took one, and whether some samples have to wait for their rollups.
        """
        manifest = self.catalog.manifest(day)
        stored = mask_of(hour for _, hour in manifest.parts) & ~first_hours(first_kept)
        whole = stored & first_hours(min(passed))
        if ready := self._leave_to_rollups(day, _ALL_SERIES, whole):
            self.drop_samples(day, ready, "retention_age")
            return True, False
        is_waiting = bool(whole)
        for rule, count in zip(self.policy.expiry_rules(), passed, strict=True):
            due = stored & ~whole & first_hours(count) & ~manifest.rollups.erased_hours(rule)
            rolled_up = due & DayPlan(manifest).rolled_up_hours() & ~self._unready_hours(day)
            if rolled_up and self._erase_first_hour(day, rule, rolled_up):
                return True, False
            is_waiting |= due != rolled_up
        return False, is_waiting

    def make_room(self, hour: int) -> bool:
        """Drop an hour's samples now. Its rollups stay, if they exist or can be written.

        With a bucket there is no hurry: this returns False until the rollups are there.
        """
        day, bit = hour // 24, 1 << hour % 24
        try:
            if not DayPlan(self.catalog.manifest(day)).rolled_up_hours() & bit:
                self.compactor.seal(Table.SAMPLES, hour)
                self.rollups.catch_up([day], is_patient=False)
            if not self.rollups.uploaded_hours(day) & bit:
                return False
            self._mark(day, _ALL_SERIES, is_kept := self.rollups.sound_hours(day, bit))
        except (OSError, PromlakeError) as error:
            logger.warning("Could not keep the rollups of an hour that has to go: %s", error)
            is_kept = self.catalog.manifest(day).rollups.expired_hours & bit
        if not is_kept and self.catalog.files.has_bucket:
            return False
        if not is_kept:
            self.catalog.damage.record(
                self.catalog.layout.sealed(Table.SAMPLES, hour),
                "went to stay within retention_size, without its rollups",
                (hour * HOUR_MS, (hour + 1) * HOUR_MS - 1),
            )
        self.drop_samples(day, bit, "retention_size")
        self.rollups.drop_unused(day)
        return True

    def give_up_rollups(self, day: int, count: int) -> bool:
        """Let the rollups of a day's first hours go with their samples. False if none had outlived those."""
        if not self.catalog.manifest(day).rollups.expired_hours & first_hours(count):
            return False
        self.catalog.relist_rollups(day, lambda rollups: rollups.without_expired(first_hours(count)))
        self.writer.changes.note(day * DAY_MS)
        return True

    def _unready_hours(self, day: int) -> int:
        unflushed = mask_of(hour for _, hour in self.writer.unflushed_hours() if hour // 24 == day)
        return unflushed | ~self.rollups.uploaded_hours(day)

    def _leave_to_rollups(self, day: int, rule: ExpiryRule, hours: int) -> int:
        """Return the hours from which the rule's samples may now go."""
        hours &= ~self._unready_hours(day)
        ready = hours and self.rollups.sound_hours(day, hours)
        self._mark(day, rule, ready)
        return ready

    def _mark(self, day: int, rule: ExpiryRule, hours: int) -> None:
        if hours:
            self.catalog.relist_rollups(day, lambda rollups: rollups.with_expiry(rule, hours))
            self.writer.changes.note(day * DAY_MS)
            self.catalog.save()

    def _erase_first_hour(self, day: int, rule: ExpiryRule, hours: int) -> bool:
        """False if the rule's series have rows in none of the hours."""
        bits = {
            segment: segment.hours * rule.marks(segment.labels(np.arange(len(segment)))) & np.uint32(hours)
            for segment in self.index.of_day(day)
        }
        if not (hours := int(np.bitwise_or.reduce([0, *map(np.bitwise_or.reduce, bits.values())]))):
            return False
        hour = day * 24 + hours_in(hours)[0]
        if bit := self._leave_to_rollups(day, rule, 1 << hour % 24):
            keys, _ = unite([segment.keys(np.flatnonzero(own & bit)) for segment, own in bits.items()])
            self.rewrite(hour, [Erasure(keys, hour * HOUR_MS, (hour + 1) * HOUR_MS - 1)], "retention_age")
            self.catalog.relist_rollups(day, lambda rollups: rollups.with_expiry(rule, bit, bit))
        return True
