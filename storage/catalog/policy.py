"""Which times are kept for which series: retention and deletes."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from promlake.common.errors import DamagedFileError
from promlake.common.units import DAY_MS, HOUR_MS, day_of, format_time, milliseconds, now_ms
from promlake.model.labels import LabelTable
from promlake.model.matchers import Selector, matching_rows
from promlake.storage.layout import Layout
from promlake.storage.settings import StoreSettings

from .remembered_retention import (
    FOR_EVER,
    RetentionRules,
    read_retention,
    write_retention,
)
from .rollup_listing import ExpiryRule
from .state import Clocks
from .tombstones import Tombstone, read_tombstones, write_tombstones

logger = logging.getLogger(__name__)

# Folders are named by date, and some readers know no earlier one.
EARLIEST_TS_MS = day_of("1700-01-01") * DAY_MS


class Policy:
    """Nothing expires until `choose_retention` is called."""

    def __init__(self, layout: Layout, clocks: Clocks) -> None:
        self._clocks = clocks
        self._layout = layout
        self._saved_retention = read_retention(layout.retention)
        self.retention = RetentionRules(FOR_EVER)
        self.tombstones: tuple[Tombstone, ...] = ()
        with suppress(FileNotFoundError, DamagedFileError):  # `DamageLog.mend_state` reports damage.
            self.tombstones = read_tombstones(layout.tombstones)
        self.pending_tombstones = [tombstone for tombstone in self.tombstones if not tombstone.applied]
        # Without those seen to be finished, of which a bucket keeps many. The writer's lock guards it.
        self._under_way = list(self.tombstones)
        self.is_applied_in_bucket: Callable[[Tombstone], bool] = lambda tombstone: True

    def choose_retention(
        self,
        settings: StoreSettings,
        parse_selector: Callable[[str], Selector] | None,
        published: Mapping[str, Any] | None,
        find_oldest_hour: Callable[[], int | None],
    ) -> bool:
        """What is set, or else what the disk or its bucket remembers. True if that is a change."""
        known = [self._saved_retention, RetentionRules.from_body(published) if published else None]
        before = max(filter(None, known), key=lambda rules: rules.changed_ms, default=None)
        rules = before or self._first_retention(settings, find_oldest_hour())
        rules = rules.changed_by(settings, parse_selector)
        remembered = {name for name, value in rules.as_settings().items() if value is not None}
        if rules.is_lost:
            logger.warning(
                "The remembered retention was lost to damage, and may have had overrides. Everything is kept "
                "until you set both retention and retention_overrides, which may be []. Set rollup_retention "
                "again too, if you had one."
            )
        elif rules != before:
            rules = replace(rules, changed_ms=max(now_ms(), before.changed_ms + 1 if before else 0))
            if before:
                logger.warning("Retention was %s, and is now %s", before, rules)
        elif remembered - settings.model_fields_set:
            logger.info("Retention is %s, as the data directory remembers", rules)
        self.retention = rules
        return rules != before

    def _first_retention(self, settings: StoreSettings, oldest_hour: int | None) -> RetentionRules:
        kept_ms = milliseconds(settings.retention)
        if "retention" in settings.model_fields_set or oldest_hour is None:
            return RetentionRules(kept_ms)
        if (oldest_hour + 1) * HOUR_MS > self._clocks.retention_now_ms() - kept_ms:
            return RetentionRules(kept_ms)
        logger.warning(
            "The data goes back to %s, past the default retention, and does not say what retention it had. "
            "All of it is kept until you set retention.",
            format_time(oldest_hour * HOUR_MS),
        )
        return RetentionRules(FOR_EVER)

    def save_retention(self) -> None:
        if self._saved_retention != self.retention or not self._layout.retention.exists():
            write_retention(self._layout.retention, self.retention)
            self._saved_retention = self.retention

    def deletes_under_way(self, start_ms: int, end_ms: int) -> list[Tombstone]:
        """Those that would hide a row written now, here or on a query node."""
        self._under_way = [t for t in self._under_way if not (t.applied and self.is_applied_in_bucket(t))]
        return [tombstone for tombstone in self._under_way if tombstone.overlaps(start_ms, end_ms)]

    def set_tombstones(self, tombstones: Sequence[Tombstone]) -> None:
        """The caller holds the writer's lock."""
        write_tombstones(self._layout.tombstones, tombstones)
        finished = set(self.tombstones).difference(self._under_way)
        self._under_way = [tombstone for tombstone in tombstones if tombstone not in finished]
        self.pending_tombstones = [tombstone for tombstone in tombstones if not tombstone.applied]
        self.tombstones = tuple(tombstones)

    def cutoffs_ms(self) -> list[int]:
        """The oldest time kept by each override, then by default."""
        present_ms = self._clocks.retention_now_ms()
        return [_cutoff_ms(present_ms, kept_ms) for kept_ms in self.retention.all_kept_ms]

    def rollup_cutoff_ms(self) -> int | None:
        """The oldest time of which hourly rollups outlive the samples. None if that was never asked for."""
        kept_ms = self.retention.rollups_kept_ms
        return None if kept_ms is None else _cutoff_ms(self._clocks.retention_now_ms(), kept_ms)

    def oldest_kept_ms(self) -> int:
        """Of any series, in samples or in rollups."""
        oldest_ms, rollups_ms = min(self.cutoffs_ms()), self.rollup_cutoff_ms()
        return oldest_ms if rollups_ms is None else min(oldest_ms, rollups_ms)

    def expiry_rules(self) -> list[ExpiryRule]:
        """In the order of `cutoffs_ms`."""
        selectors = [*(override.selector for override in self.retention.overrides), ()]
        return [
            ExpiryRule(selectors[position], tuple(selectors[:position]), kept_ms)
            for position, kept_ms in enumerate(self.retention.all_kept_ms)
        ]

    def series_cutoffs_ms(self, labels: LabelTable) -> NDArray[np.int64]:
        *overridden, default = self.cutoffs_ms()
        cutoffs = np.full(labels.size, default, np.int64)
        for override, cutoff in reversed(list(zip(self.retention.overrides, overridden, strict=True))):
            cutoffs[matching_rows(labels, override.selector)] = cutoff
        return cutoffs


def _cutoff_ms(present_ms: int, kept_ms: int) -> int:
    return max(present_ms - kept_ms, EARLIEST_TS_MS) if kept_ms else EARLIEST_TS_MS


def deleted_series(tombstone: Tombstone, labels: LabelTable) -> NDArray[np.bool_]:
    return np.logical_or.reduce([matching_rows(labels, selector) for selector in tombstone.selectors])
