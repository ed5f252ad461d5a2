"""Which times are kept for which series: retention and deletes."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from .errors import BadInputError, DamagedFileError
from .labels import LabelTable
from .layout import Layout
from .matchers import Selector, matching_rows
from .settings import StoreSettings
from .state import Clocks
from .tombstones import Tombstone, read_tombstones, write_tombstones
from .units import DAY_MS, day_of, milliseconds

# Folders are named by date, and some readers know no earlier one.
EARLIEST_TS_MS = day_of("1700-01-01") * DAY_MS


class Policy:
    def __init__(
        self,
        settings: StoreSettings,
        parse_selector: Callable[[str], Selector] | None,
        layout: Layout,
        clocks: Clocks,
    ) -> None:
        self._clocks = clocks
        self._path = layout.tombstones
        self._default_ms = milliseconds(settings.retention)
        self._overrides: list[tuple[Selector, int]] = []
        for override in settings.retention_overrides:
            if parse_selector is None:
                raise TypeError("retention_overrides needs parse_selector")
            try:
                self._overrides.append((parse_selector(override.selector), milliseconds(override.retention)))
            except BadInputError as error:
                raise BadInputError(f"retention_overrides: {override.selector!r}: {error}") from error
        self.tombstones: tuple[Tombstone, ...] = ()
        with suppress(FileNotFoundError, DamagedFileError):  # `DamageLog.mend_state` reports damage.
            self.tombstones = read_tombstones(self._path)
        self.is_applied_in_bucket: Callable[[Tombstone], bool] = lambda tombstone: True

    @property
    def pending_tombstones(self) -> list[Tombstone]:
        return [tombstone for tombstone in self.tombstones if not tombstone.applied]

    def deletes_under_way(self, start_ms: int, end_ms: int) -> list[Tombstone]:
        """Those that would hide a row written now, here or on a query node."""
        overlapping = (tombstone for tombstone in self.tombstones if tombstone.overlaps(start_ms, end_ms))
        return [t for t in overlapping if not (t.applied and self.is_applied_in_bucket(t))]

    def set_tombstones(self, tombstones: Sequence[Tombstone]) -> None:
        """The caller holds the writer's lock."""
        write_tombstones(self._path, tombstones)
        self.tombstones = tuple(tombstones)

    def cutoffs_ms(self) -> list[int]:
        """The oldest time kept by each override, then by default."""
        now_ms = self._clocks.retention_now_ms()
        retentions_ms = [*(retention_ms for _, retention_ms in self._overrides), self._default_ms]
        return [
            max(now_ms - kept_ms, EARLIEST_TS_MS) if kept_ms else EARLIEST_TS_MS for kept_ms in retentions_ms
        ]

    def series_cutoffs_ms(self, labels: LabelTable) -> NDArray[np.int64]:
        *overridden, default = self.cutoffs_ms()
        cutoffs = np.full(labels.size, default, np.int64)
        for (selector, _), cutoff in reversed(list(zip(self._overrides, overridden, strict=True))):
            cutoffs[matching_rows(labels, selector)] = cutoff
        return cutoffs


def deleted_series(tombstone: Tombstone, labels: LabelTable) -> NDArray[np.bool_]:
    return np.logical_or.reduce([matching_rows(labels, selector) for selector in tombstone.selectors])
